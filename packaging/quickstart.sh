#!/usr/bin/env bash
# Takes a Debian or Ubuntu machine that has Rust to a running node, and runs the README's example on it.
# Run it again at any time: it does only what is missing. With --stop it pauses all sandboxes and ends the node.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=packaging/common.sh
. "$here/common.sh"
cd "$here/.."

home=${AENV_HOME:-/var/lib/aenv}
aenv=target/release/aenv
export AENV_USER=${AENV_USER:-aenv} AENV_ALLOW_EMULATION=${AENV_ALLOW_EMULATION:-true}

case "$*" in
'') ;;
--stop)
    as_root "$here/node.sh" stop
    say "Stopped. Sandboxes, templates and the API key are kept in $home."
    exit
    ;;
-h | --help)
    echo "usage: $0 [--stop]"
    exit
    ;;
*) die "usage: $0 [--stop]" ;;
esac

"$here/build.sh"
id "$AENV_USER" >/dev/null 2>&1 ||
    as_root useradd --system --user-group --home-dir /nonexistent --shell /usr/sbin/nologin "$AENV_USER"

# What cannot be loaded is reported below, with the node's choice and its reason.
[ -e /dev/fuse ] || as_root modprobe -q fuse || true
[ -e /dev/net/tun ] || as_root modprobe -q tun || true
[ -e /dev/ublk-control ] || as_root modprobe -q ublk_drv ublks_max=4096 || true
kvm=$({ as_root "$aenv" doctor --json || true; } | jq -r '.[] | select(.name == "kvm") | .verdict')
if [ "$kvm" = ok ] && [ -z "${AENV_FIRECRACKER_DIR:-}" ] && [ "${AENV_VMM:-}" != qemu ]; then
    as_root "$here/firecracker.sh" "$home/firecracker"
fi

start_node() {
    as_root "$here/node.sh" install target
    as_root "$here/node.sh" start
}

install_sdk() { once target/sdk "$(stamp_of examples/requirements.txt)" python_env examples/requirements.txt; }

side_by_side start_node install_sdk target/sdk.log
as_root cat "$home/server/api-key" | "$aenv" auth --url "http://${AENV_LISTEN:-127.0.0.1:8000}"

say "Running examples/hello.py with E2B's own SDK"
# The SDK would send even loopback traffic, key and all, through a proxy.
unset E2B_API_URL E2B_API_KEY {http,all}_proxy {HTTP,ALL}_PROXY
eval "$("$aenv" env)"
target/sdk/bin/python examples/hello.py

cat <<END

The node is running at $E2B_API_URL. From here:
  eval "\$($aenv env)"     point E2B's SDKs at it
  $aenv start base        open a shell in a new sandbox
  packaging/quickstart.sh --stop        stop it
END

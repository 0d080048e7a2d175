#!/usr/bin/env bash
# run.sh debian|ubuntu [COMMAND...]: boots a clean host with systemd in the lab, and installs, upgrades, restarts, reboots and
# removes a node there, and then runs the container. It takes about an hour, or with AENV_LAB_TESTS=few a third of that.
#
# The host finds the releases, Firecracker and a prepared cache in /media/lab. "$AENV_ON_HOST" TEXT runs shell text on it.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=integration-tests/common.sh
. "$here/../common.sh"
[[ ${1:-} =~ ^(debian|ubuntu)$ ]] || die "usage: $0 debian|ubuntu [COMMAND...]"
[ -n "${AENV_FIRECRACKER_DIR:-}" ] || die "set AENV_FIRECRACKER_DIR to a folder with firecracker and jailer"
releases=$repo/target/lab-releases

if [ -z "${AENV_ISOLATED:-}" ]; then
    "$tests/setup.sh"
    as_root "$here/image.sh" "$1"
    rm -rf "$releases"
    mkdir "$releases"
    "$repo/packaging/release.sh" --container
    mv "$repo/target/dist" "$releases/first"
    AENV_REVISION=2 "$repo/packaging/release.sh"
    mv "$repo/target/dist" "$releases/second"
fi
isolate "$@"
image=$AENV_CACHE/lab-$1
shift
[ $# != 0 ] || set -- "$repo/target/test-env/bin/python" -B -m pytest -p no:cacheprovider -x -v --durations 0 --timeout 3600 "$here"
trap '[ ! -e "$scratch/qemu" ] || kill "$(cat "$scratch/qemu")"; wait; rm -rf --one-file-system "$scratch"' EXIT
# shellcheck source=integration-tests/lab/emulator.sh
. "$tests/lab/emulator.sh"

mkdir -p "$scratch"/media/{cache,firecracker}
cp -a "$releases"/* "$scratch/media/"
cp -a "$AENV_CACHE"/{kernel,images} "$scratch/media/cache/"
cp "$AENV_FIRECRACKER_DIR"/{firecracker,jailer} "$scratch/media/firecracker/"
small=$scratch/media/small/base
mkdir "$(dirname "$small")"
umoci init --layout "$small"
umoci new --image "$small:base"
umoci insert --image "$small:base" "$repo/LICENSE" /LICENSE
chmod -R a+rX "$small"
cp "$scratch/key.pub" "$scratch/media/authorized_keys"
mke2fs -q -t ext4 -O ^has_journal -d "$scratch/media" "$scratch/disk" 8G >/dev/null
rm -rf "${scratch:?}/media"

say "Booting the lab"
emulate "$image"/{vmlinuz,initrd,root} systemd.show_status=1 &
keep_awake $!
export AENV_ON_HOST=$scratch/on-host
printf '#!/bin/bash\nexec %s -o ConnectTimeout=30 root@127.0.0.1 "$@"\n' "${ssh[*]}" >"$AENV_ON_HOST"
chmod +x "$AENV_ON_HOST"
"$@" || {
    "$AENV_ON_HOST" journalctl --no-pager -n 60 >&2 || tail -n 60 "$scratch/console" >&2
    die "that failed in the lab; above is the end of its journal"
}

#!/usr/bin/env bash
# Installs the servers, clients and SDKs that the tests use.
set -euo pipefail
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"
cd "$repo"

# Ubuntu has it only as a snap.
command -v chromium >/dev/null || grep -qx ID=ubuntu /etc/os-release || install_packages chromium fonts-dejavu-core
install_packages attr e2fsprogs iproute2 libcap2-bin nftables openssh-client skopeo tmux umoci xfsprogs
if ! command -v docker-registry >/dev/null; then
    install_packages docker-registry
    # The package's service listens on every address. The tests start their own, on loopback.
    if as_root invoke-rc.d docker-registry status >/dev/null 2>&1; then as_root invoke-rc.d docker-registry stop; fi
    as_root update-rc.d docker-registry disable
fi

# from_conda FOLDER PACKAGE...
from_conda() {
    local micromamba
    micromamba=$(command -v micromamba) || return 0
    say "Installing ${*:2} from conda-forge"
    as_root rm -rf --one-file-system "$1"
    as_root "$micromamba" create -q -y -p "$1" -c conda-forge "${@:2}"
}
find_weed || from_conda "$SEAWEEDFS" seaweedfs
find_grpcurl || from_conda "$GRPCURL" grpcurl
find_kubernetes || from_conda "$KUBERNETES" etcd kubernetes-client kubernetes-server
command -v npm >/dev/null || install_packages nodejs npm
[ "$(node -p 'parseInt(process.versions.node)')" -ge 20 ] ||
    die "E2B's TypeScript SDK needs Node.js 20 or later, and this is $(node --version); put a newer one on PATH"
once target/test-env "$(stamp_of "$tests/sdk/requirements.txt")" python_env "$tests/sdk/requirements.txt"
[ "$tests/sdk/node_modules" -nt "$tests/sdk/package-lock.json" ] || npm --prefix "$tests/sdk" ci --no-audit --no-fund

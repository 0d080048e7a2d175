#!/usr/bin/env bash
# Installs and builds all that the tests and benchmarks need. Only this, and the lab's image, use the network.
set -euo pipefail
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"
cd "$repo"

packaging/build.sh
# Ubuntu has it only as a snap.
command -v chromium >/dev/null || grep -qx ID=ubuntu /etc/os-release || install_packages chromium fonts-dejavu-core
install_packages attr e2fsprogs iproute2 libcap2-bin openssh-client skopeo tmux umoci xfsprogs
if ! command -v docker-registry >/dev/null; then
    install_packages docker-registry
    # The package's service listens on every address. The tests start their own, on loopback.
    if as_root invoke-rc.d docker-registry status >/dev/null 2>&1; then as_root invoke-rc.d docker-registry stop; fi
    as_root update-rc.d docker-registry disable
fi
if ! find_weed && micromamba=$(command -v micromamba); then
    say "Installing SeaweedFS from conda-forge"
    as_root rm -rf --one-file-system "$SEAWEEDFS"
    as_root "$micromamba" create -q -y -p "$SEAWEEDFS" -c conda-forge seaweedfs
fi
if ! find_grpcurl && micromamba=$(command -v micromamba); then
    say "Installing grpcurl from conda-forge"
    as_root rm -rf --one-file-system "$GRPCURL"
    as_root "$micromamba" create -q -y -p "$GRPCURL" -c conda-forge grpcurl
fi
command -v npm >/dev/null || install_packages nodejs npm
[ "$(node -p 'parseInt(process.versions.node)')" -ge 20 ] ||
    die "E2B's TypeScript SDK needs Node.js 20 or later, and this is $(node --version); put a newer one on PATH"
once target/test-env "$(stamp_of "$tests/sdk/requirements.txt")" python_env "$tests/sdk/requirements.txt"
[ "$tests/sdk/node_modules" -nt "$tests/sdk/package-lock.json" ] || npm --prefix "$tests/sdk" ci --no-audit --no-fund

# The test programs that need root, under names that stay the same.
cargo test --release --locked --workspace --target-dir target --no-run --message-format json-render-diagnostics |
    jq -r 'select(.profile.test and (.target.name | IN("node", "store", "aenv-guest-agent"))) | .target.name, .executable' |
    while read -r name && read -r program; do cp "$program" "target/$name-tests"; done

#!/usr/bin/env bash
# Installs and builds all that the tests and benchmarks need. Only this, and the lab's image, use the network.
set -euo pipefail
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"
cd "$repo"

packaging/build.sh
install_packages e2fsprogs iproute2 openssh-client
command -v npm >/dev/null || install_packages nodejs npm
once target/test-env "$(stamp_of "$tests/sdk/requirements.txt")" python_env "$tests/sdk/requirements.txt"
[ "$tests/sdk/node_modules" -nt "$tests/sdk/package-lock.json" ] || npm --prefix "$tests/sdk" ci --no-audit --no-fund
program=$(cargo test --release --locked --workspace --target-dir target --no-run --message-format json-render-diagnostics |
    jq -r 'select(.target.name == "node" and .executable) | .executable')
cp "$program" target/node-tests

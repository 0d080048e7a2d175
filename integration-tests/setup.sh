#!/usr/bin/env bash
# Installs and builds all that the tests and benchmarks need. Only this, and the lab's image, use the network.
set -euo pipefail
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"
cd "$repo"

packaging/build.sh
install_packages e2fsprogs iproute2 openssh-client
command -v npm >/dev/null || install_packages nodejs npm
[ "$(node -p 'parseInt(process.versions.node)')" -ge 20 ] ||
    die "E2B's TypeScript SDK needs Node.js 20 or later, and this is $(node --version); put a newer one on PATH"
once target/test-env "$(stamp_of "$tests/sdk/requirements.txt")" python_env "$tests/sdk/requirements.txt"
[ "$tests/sdk/node_modules" -nt "$tests/sdk/package-lock.json" ] || npm --prefix "$tests/sdk" ci --no-audit --no-fund

# The test programs that need root, under names that stay the same.
cargo test --release --locked --workspace --target-dir target --no-run --message-format json-render-diagnostics |
    jq -r 'select(.profile.test and (.target.name | IN("node", "aenv-guest-agent"))) | .target.name, .executable' |
    while read -r name && read -r program; do cp "$program" "target/$name-tests"; done

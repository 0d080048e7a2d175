#!/usr/bin/env bash
# Installs and builds all that the tests and benchmarks need. Only this, and the lab's image, use the network.
set -euo pipefail
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"
cd "$repo"

packaging/build.sh
"$tests/tools.sh"

# The test programs that need root, under names that stay the same.
cargo test --release --locked --workspace --target-dir target --no-run --message-format json-render-diagnostics |
    jq -r 'select(.profile.test and (.target.name | IN("node", "store", "aenv-guest-agent"))) | .target.name, .executable' |
    while read -r name && read -r program; do cp "$program" "target/$name-tests"; done

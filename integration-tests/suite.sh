#!/usr/bin/env bash
# The tests that need a node. machine.sh and lab.sh run this same script.
set -euo pipefail
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"
cd "$tests/sdk"

aenv doctor
selection=() skipped=()
if "$AENV_ON_NODE" test -e /lab-init && [ "${AENV_FULL_LAB:-}" != 1 ]; then
    say "!!! THE LAB LEAVES OUT TESTS THAT ARE THE SAME ON THE MACHINE, AND HALF OF THE RANDOM CHAIN: AENV_FULL_LAB=1 runs all !!!"
    selection=(-m 'not machine_only')
    skipped=(--skip a_damaged_snapshot --skip a_damaged_chunk --skip what_the_catalog_refuses --skip a_full_node --skip outlive_the_node)
    [ -n "${AENV_FIRECRACKER_DIR:-}" ] || skipped+=(--skip on_a_full_disk)
    export AENV_CHAIN_STEPS=${AENV_CHAIN_STEPS:-17} AENV_SKIP_MACHINE_ONLY=1
fi
say "Python SDK and CLI"
PYTHONDONTWRITEBYTECODE=1 "$repo/target/test-env/bin/python" -m pytest -p no:cacheprovider --timeout 600 --durations 5 -q \
    "${selection[@]}"
say "TypeScript SDK"
npm test
say "The node, from its host"
"$AENV_ON_NODE" node-tests --ignored --test-threads 1 --nocapture "${skipped[@]}"

#!/usr/bin/env bash
# The tests that need a node. machine.sh and lab.sh run this same script.
set -euo pipefail
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"
cd "$tests/sdk"

aenv doctor
selection=() skipped=() tests_here=all
if "$AENV_ON_NODE" test -e /lab-init; then tests_here=${AENV_LAB_TESTS:-few}; fi
if [ "$tests_here" != all ]; then
    say "!!! THE LAB RUNS ${tests_here^^} OF THE TESTS, AND THE MACHINE RUNS ALL: set AENV_LAB_TESTS to most or all for more !!!"
    selection=(-m 'not full and not soak and not machine_only')
    [ "$tests_here" = most ] || selection=(-m 'not full and not soak and not machine_only and not slow_in_lab')
    skipped=(--skip a_damaged_snapshot --skip a_damaged_chunk --skip what_the_catalog_refuses --skip a_full_node --skip outlive_the_node
        --skip any_step_of_any --skip fsck_finds --skip runs_wild --skip a_drain_takes --skip short_of_memory --skip freed_memory --skip a_failure_is_listed)
    [ "$tests_here" = most ] || skipped+=(--skip dies_in_a_capture --skip an_image_becomes --skip keep_to_their_rates --skip are_compacted
        --skip pools_follow --skip an_idle_sandbox)
    [ "$tests_here" = most ] && [ -n "${AENV_FIRECRACKER_DIR:-}" ] || skipped+=(--skip on_a_full_disk)
    export AENV_CHAIN_STEPS=${AENV_CHAIN_STEPS:-17} AENV_SKIP_MACHINE_ONLY=1
fi
say "Python SDK and CLI"
PYTHONDONTWRITEBYTECODE=1 "$repo/target/test-env/bin/python" -m pytest -p no:cacheprovider --timeout 600 --durations 5 -q \
    "${selection[@]}"
if [ "$tests_here" != few ]; then
    say "TypeScript SDK"
    npm test
fi
say "The node, from its host"
"$AENV_ON_NODE" node-tests --ignored --test-threads 1 --nocapture "${skipped[@]}"

#!/usr/bin/env bash
# suite.sh [python] [cluster] [rest]: the tests that need a node, or some of them. machine.sh and lab.sh run this same script.
set -euo pipefail
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"
cd "$tests/sdk"

[ $# != 0 ] || set -- python cluster rest
aenv doctor
selection=() node_selection=() tests_here=all
if "$AENV_ON_NODE" test -e /lab-init; then tests_here=${AENV_LAB_TESTS:-few}; fi
case $tests_here in
few)
    selection=(-m always_in_lab)
    node_selection=(each_vmm_has direct_io a_vmm_has_limits loses_no_write a_stop_leaves a_damaged_disk siblings_map reads_nothing)
    ;;
some | most)
    selection=(-m 'not full and not soak and not machine_only')
    skipped=(a_damaged_snapshot a_damaged_chunk what_the_catalog_refuses a_full_node outlive_the_node any_step_of_any fsck_finds
        runs_wild a_drain_takes short_of_memory freed_memory a_failure_is_listed)
    if [ "$tests_here" = some ]; then
        selection[1]+=' and not slow_in_lab'
        skipped+=(dies_in_a_capture an_image_becomes keep_to_their_rates are_compacted pools_follow an_idle_sandbox)
    fi
    [[ $tests_here = most && -n ${AENV_FIRECRACKER_DIR:-} ]] || skipped+=(on_a_full_disk)
    node_selection=("${skipped[@]/#/--skip=}")
    ;;
esac
if [ "$tests_here" != all ]; then
    say "!!! THE LAB RUNS ${tests_here^^} OF THE TESTS, AND THE MACHINE RUNS ALL: AENV_LAB_TESTS may be few, some, most or all !!!"
    export AENV_CHAIN_STEPS=${AENV_CHAIN_STEPS:-17} AENV_SKIP_MACHINE_ONLY=1
fi

pytest() {
    PYTHONDONTWRITEBYTECODE=1 "$repo/target/test-env/bin/python" -m pytest -p no:cacheprovider --timeout 600 --durations 5 -q "${selection[@]}" "$@"
}

python() {
    say "Python SDK and CLI"
    pytest --ignore store --ignore cluster
}

cluster() {
    [ "$tests_here" = all ] || return 0
    say "A cluster"
    pytest cluster
}

rest() {
    if [ "$tests_here" = all ]; then
        say "Nodes on one store"
        pytest store
    fi
    if [[ $tests_here =~ most|all ]]; then
        say "TypeScript SDK"
        npm test
    fi
    say "The node, from its host"
    # A stack trace of this build has no line numbers, and only buries the error.
    "$AENV_ON_NODE" env RUST_LIB_BACKTRACE=0 node-tests --ignored --test-threads 1 --nocapture "${node_selection[@]}"
}

for part; do
    case $part in
    python) python ;;
    cluster) cluster ;;
    rest) rest ;;
    *) die "usage: $0 [python] [cluster] [rest]" ;;
    esac
done

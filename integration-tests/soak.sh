#!/usr/bin/env bash
# soak.sh machine|lab [chains] [fork] [chaos] [lifecycles] [requests]: what takes too long for the suite. By default, all.
#
#   AENV_CHAINS        how many random chains, each with a seed of its own (3)
#   AENV_CHAIN_STEPS   the length of each (400)
#   AENV_KILLS         how often the chaos kills a service (500)
#   AENV_LIFECYCLES    how many sandboxes come and go (5000)
#   AENV_EXAMPLES      how many requests are made up for each operation of the API (200)
#   AENV_SEED          repeats one chain, or the choices of the chaos
set -euo pipefail
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"

usage() { die "usage: $0 machine|lab [chains] [fork] [chaos] [lifecycles] [requests]"; }
parts=("${@:2}")
[ $# -gt 1 ] || parts=(chains fork chaos lifecycles requests)
for part in "${parts[@]}"; do [[ $part =~ ^(chains|fork|chaos|lifecycles|requests)$ ]] || usage; done

case ${1:-} in
machine | lab)
    "$tests/setup.sh"
    exec "$tests/$1.sh" "$tests/soak.sh" --on-node "${parts[@]}"
    ;;
--on-node) ;;
*) usage ;;
esac

cd "$tests/sdk"
pytest() { PYTHONDONTWRITEBYTECODE=1 "$repo/target/test-env/bin/python" -m pytest -p no:cacheprovider -q "$@"; }

chains() {
    local chain count=${AENV_CHAINS:-3}
    [ -z "${AENV_SEED:-}" ] || count=1
    export AENV_CHAIN_STEPS=${AENV_CHAIN_STEPS:-400}
    for chain in $(seq "$count"); do
        say "Chain $chain of $count, of $AENV_CHAIN_STEPS steps"
        pytest --timeout $((600 + 30 * AENV_CHAIN_STEPS)) test_chains.py
    done
}

fork() {
    # An emulated guest costs about 60 MiB.
    local children=256 available needed
    needed=$((children * 60 + 2048))
    available=$("$AENV_ON_NODE" cat /proc/meminfo | awk '$1 == "MemAvailable:" { print int($2 / 1024) }')
    if [ "$available" -ge $needed ]; then
        say "A fork of $children"
        AENV_FORK_COUNT=$children pytest --timeout 1800 test_fork.py -k wide_fork
    else
        say "!!! THE FORK OF $children WAS NOT TESTED: it needs $needed MiB, and the node has $available available !!!"
    fi
}

chaos() { AENV_KILLS=${AENV_KILLS:-500} pytest --timeout 0 -s test_chaos.py; }

lifecycles() { pytest --timeout 0 -s -m soak test_endurance.py; }

requests() { AENV_EXAMPLES=${AENV_EXAMPLES:-200} pytest --timeout 0 test_generated.py; }

for part in "${parts[@]}"; do "$part"; done

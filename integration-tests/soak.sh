#!/usr/bin/env bash
# soak.sh machine|lab: what takes too long for the suite: long random chains, and a fork of 256.
#
#   AENV_CHAINS        how many chains, each with a seed of its own (3)
#   AENV_CHAIN_STEPS   the length of each (400)
#   AENV_SEED          repeats one chain
set -euo pipefail
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"

case ${1:-} in
machine | lab)
    "$tests/setup.sh"
    exec "$tests/$1.sh" "$tests/soak.sh" --on-node
    ;;
--on-node) ;;
*) die "usage: $0 machine|lab" ;;
esac

cd "$tests/sdk"
pytest() { PYTHONDONTWRITEBYTECODE=1 "$repo/target/test-env/bin/python" -m pytest -p no:cacheprovider -q "$@"; }

chains=${AENV_CHAINS:-3}
[ -z "${AENV_SEED:-}" ] || chains=1
export AENV_CHAIN_STEPS=${AENV_CHAIN_STEPS:-400}
for chain in $(seq "$chains"); do
    say "Chain $chain of $chains, of $AENV_CHAIN_STEPS steps"
    pytest --timeout $((600 + 30 * AENV_CHAIN_STEPS)) test_chains.py
done

# An emulated guest costs about 60 MiB.
children=256
needed=$((children * 60 + 2048))
available=$("$AENV_ON_NODE" cat /proc/meminfo | awk '$1 == "MemAvailable:" { print int($2 / 1024) }')
if [ "$available" -ge $needed ]; then
    say "A fork of $children"
    AENV_FORK_COUNT=$children pytest --timeout 1800 test_fork.py -k wide_fork
else
    say "!!! THE FORK OF $children WAS NOT TESTED: it needs $needed MiB, and the node has $available available !!!"
fi

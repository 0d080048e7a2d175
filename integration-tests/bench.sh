#!/usr/bin/env bash
# bench.sh machine|lab [OPTION...]: times a node beside its baselines. `bench.sh machine --help` lists the options.
# bench.sh layers: times the layer index and a read through a stack.
# bench.sh all: the machine, the layers and the lab, one after the other. That takes hours.
# bench.sh store [OPTION...]: measures cold starts from S3, the cache's limit and the cost of one more layer.
# bench.sh interfaces|gateway [OPTION...]: times the features through the SDKs, gRPC and aenv, at a node or at a gateway.
# bench.sh cluster: simulates 1,000 nodes, and measures a gateway and three real ones.
#
#   AENV_BENCH_STORE   a folder that keeps the store, so that the large image is converted only once
set -euo pipefail
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"

[[ $* =~ ^((machine|lab|store|interfaces|gateway)( .*)?|layers|cluster|all)$ ]] || die "usage: $0 machine|lab|store|interfaces|gateway [OPTION...] | layers | cluster | all"
case $1 in
layers) cd "$repo" && exec cargo bench --locked -p overlaybd --bench lookups --bench depth ;;
all)
    "$0" machine
    "$0" layers
    exec "$0" lab --restores 5 --boots 1 --rounds 3 --heavy-rounds 1 --write-mib 256
    ;;
esac
"$tests/setup.sh"
if [ "$1" = cluster ]; then
    (cd "$repo" && cargo bench --locked --workspace --bench placements)
    exec "$tests/machine.sh" env PYTHONPATH="$tests/sdk" "$repo/target/test-env/bin/python" -B "$tests/gateways.py"
fi
if [[ $1 =~ interfaces|gateway ]]; then
    command=(env PYTHONPATH="$tests:$tests/sdk" "$repo/target/test-env/bin/python" -B -m interfaces "${@:2}")
    [ "$1" = interfaces ] || exec "$tests/gateway.sh" -- "${command[@]}"
    exec "$tests/machine.sh" "${command[@]}"
fi
if [ "$1" = store ]; then
    command=(env PYTHONPATH="$tests:$tests/sdk" "$repo/target/test-env/bin/python" -B -m cold_starts "${@:2}")
    [[ $* != *--help* ]] || exec "${command[@]}"
    find_weed || die "this needs SeaweedFS: put micromamba on PATH, or name a weed program in AENV_WEED"
    as_root "$tests/large-image.sh"
    exec "$tests/machine.sh" "${command[@]}"
fi
[[ $* != *--help* ]] || exec "$repo/target/release/aenv-baselines" --help
(cd "$repo" && cargo build --release --locked --workspace --target-dir target --bin aenv-baselines \
    --config profile.release.package.aenv-integration-tests.opt-level=3)
install_packages fio qemu-utils
[ "$1" != lab ] || [ -e "$RUBLK" ] || cargo install --locked --no-default-features --root "${RUBLK%/bin/*}" rublk@0.2.15
# shellcheck disable=SC2016
AENV_LAB_TESTS=${AENV_LAB_TESTS:-all} "$tests/$1.sh" sh -c '"$AENV_ON_NODE" aenv-baselines "$@"' sh "${@:2}"

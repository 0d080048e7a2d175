#!/usr/bin/env bash
# bench.sh machine|lab [OPTION...]: times a node beside its baselines. `bench.sh machine --help` lists the options.
set -euo pipefail
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"

[[ ${1:-} =~ ^(machine|lab)$ ]] || die "usage: $0 machine|lab [OPTION...]"
"$tests/setup.sh"
[[ $* != *--help* ]] || exec "$repo/target/release/aenv-baselines" --help
# shellcheck disable=SC2016
"$tests/$1.sh" sh -c '"$AENV_ON_NODE" aenv-baselines "$@"' sh "${@:2}"

#!/usr/bin/env bash
# setup.sh [lab] [acceptance]: installs and builds all that the tests and benchmarks need. The lab's image and the
# acceptance's frameworks are made at their first use, or here if they are named. Only these steps use the network.
set -euo pipefail
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"
cd "$repo"
extras=" $* "
[[ $extras =~ ^\ ((lab|acceptance)\ )*\ ?$ ]] || die "usage: $0 [lab] [acceptance]"

build_programs() {
    packaging/build.sh
    # The tests that run on a node's host get a name that stays the same.
    local program
    program=$(cargo build --release --locked --workspace --target-dir target --bin aenv-baselines --bin xtask --test node \
        --message-format json-render-diagnostics | jq -r 'select(.profile.test and .target.name == "node") | .executable')
    cp "$program" target/node-tests
}

install_tools() {
    "$tests/tools.sh"
    # If one of these fails, its group tries again and reports the failure, and the other groups still run.
    if [[ $extras = *" lab "* ]]; then as_root "$tests/lab/image.sh" || true; fi
    if [[ $extras = *" acceptance "* ]]; then "$tests/acceptance/run.sh" setup || true; fi
}

# This comes first, because only one process can install packages at a time.
install_build_packages
side_by_side build_programs install_tools target/tools.log

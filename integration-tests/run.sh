#!/usr/bin/env bash
# run.sh [unit] [machine] [lab] [acceptance]: runs these groups of tests, or all of them.
set -euo pipefail
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"
cd "$repo"

[ $# != 0 ] || set -- unit machine lab acceptance
for group; do
    [[ $group =~ ^(unit|machine|lab|acceptance)$ ]] || die "usage: $0 [unit] [machine] [lab] [acceptance]"
done
groups=("$@")
"$tests/setup.sh"
find_weed || s3_untested
wanted() { [[ " ${groups[*]} " == *" $1 "* ]]; }

unit() {
    say "Tests: unit"
    offline "$(id -u)" cargo test --release --frozen --workspace --target-dir target --no-fail-fast
    offline 0 target/aenv-guest-agent-tests --ignored
    local skipped=()
    find_weed || skipped=(--skip on_seaweedfs)
    offline 0 target/store-tests --ignored "${skipped[@]}"
}

# Each lane keeps about one CPU busy, and both take about as long.
first_lane() {
    if wanted machine; then
        say "Tests: machine, first half"
        "$tests/machine.sh" "$tests/suite.sh" python
    fi
    if wanted unit; then unit; fi
    if wanted lab; then
        say "Tests: lab"
        "$tests/lab.sh"
    fi
}

second_lane() {
    local -x AENV_FIRST_UID=$((0x7f000000))
    if wanted machine; then
        say "Tests: machine, second half"
        "$tests/machine.sh" "$tests/suite.sh" cluster rest
    fi
    if wanted acceptance; then "$tests/acceptance/run.sh" quick; fi
}

if wanted machine; then
    # This makes the templates that all start from.
    "$tests/machine.sh" true
    say "The other tests run in the background; their output is in target/tests.log"
    second_lane >target/tests.log 2>&1 &
    status=0 second=$!
    first_lane &
    wait $! || status=$?
    wait $second || status=$?
    cat target/tests.log
    [ $status = 0 ] || die "tests failed; see above"
else
    first_lane
    second_lane
fi
find_weed || s3_untested
say "All passed: $*"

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

if wanted unit; then unit; fi
status=0
if wanted machine && wanted lab; then
    # Each keeps about one CPU busy. This makes the templates that both start from.
    "$tests/machine.sh" true
    say "Tests: lab, in the background; its output is in target/lab.log"
    "$tests/lab.sh" >target/lab.log 2>&1 &
    lab=$!
    say "Tests: machine"
    "$tests/machine.sh" || status=$?
    wait $lab || status=$?
    cat target/lab.log
    [ $status = 0 ] || die "tests failed on the machine or in the lab; see above"
elif wanted machine; then
    "$tests/machine.sh"
elif wanted lab; then
    "$tests/lab.sh"
fi
if wanted acceptance; then "$tests/acceptance/run.sh" quick; fi
find_weed || s3_untested
say "All passed: $*"

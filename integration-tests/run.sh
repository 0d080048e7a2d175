#!/usr/bin/env bash
# run.sh [unit] [machine] [lab]: runs these groups of tests, or all three.
set -euo pipefail
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"
cd "$repo"

[ $# != 0 ] || set -- unit machine lab
for group; do
    [[ $group =~ ^(unit|machine|lab)$ ]] || die "usage: $0 [unit] [machine] [lab]"
done
"$tests/setup.sh"
find_weed || s3_untested
for group; do
    say "Tests: $group"
    case $group in
    unit)
        offline "$(id -u)" cargo test --release --frozen --workspace --target-dir target
        offline 0 target/aenv-guest-agent-tests --ignored
        skipped=()
        find_weed || skipped=(--skip on_seaweedfs)
        offline 0 target/store-tests --ignored "${skipped[@]}"
        ;;
    *) "$tests/$group.sh" ;;
    esac
done
find_weed || s3_untested
say "All passed: $*"

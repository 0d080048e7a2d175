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
for group; do
    say "Tests: $group"
    case $group in
    unit)
        cargo test --release --locked --workspace --target-dir target
        as_root target/aenv-guest-agent-tests --ignored
        ;;
    *) "$tests/$group.sh" ;;
    esac
done
say "All passed: $*"

#!/usr/bin/env bash
# run.sh [lint] [unit] [machine] [lab] [acceptance]: runs these groups, or by default all but `lint`.
# It goes on after a failure, and ends with a list of all that failed or did not run. xtask/ holds the logic.
set -euo pipefail
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"
exec_xtask test "$@"

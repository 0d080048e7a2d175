#!/usr/bin/env bash
# suite.sh [python] [cluster] [rest] [pool]: runs these parts of the tests that need a node, or by default all but `pool`.
# `rest` stands for `store typescript host`. machine.sh and lab.sh run this script, once setup.sh has built xtask.
set -euo pipefail
cd "$(dirname "$0")/.."
exec target/release/xtask suite "$@"

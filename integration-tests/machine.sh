#!/usr/bin/env bash
# machine.sh [COMMAND...]: starts a throwaway node on this machine, with QEMU and FUSE and no route out, and runs
# COMMAND against it (by default, the test suite). "$AENV_ON_NODE" PROGRAM... runs something with the node's settings.
set -euo pipefail
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"
isolate "$@"
[ $# != 0 ] || set -- "$tests/suite.sh"

export AENV_ON_NODE=$scratch/node/run
trap '[ ! -x "$AENV_ON_NODE" ] || "$AENV_ON_NODE" node.sh kill; rm -rf --one-file-system "$scratch"' EXIT
stage "$scratch/node" AENV_VMM=qemu AENV_DISKS=fuse AENV_ALLOW_EMULATION=true
with_node "$@"

#!/usr/bin/env bash
# record-docker.sh [GROUP...]: records again what a real Docker engine does with the scripts of docs/reference/docker-differences.md.
set -euo pipefail
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"

"$tests/setup.sh"
as_root "$tests/systemd-image.sh"
"$tests/machine.sh" env -C "$tests/sdk" "$repo/target/test-env/bin/python" -B -m docker_parity.record "$@"

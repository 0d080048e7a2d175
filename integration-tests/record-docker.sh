#!/usr/bin/env bash
# record-docker.sh [GROUP...]: records again what a real Docker engine does with the scripts of docs/reference/docker-differences.md.
# record-docker.sh builds: records again what it builds from the Dockerfiles in sdk/build_parity.
set -euo pipefail
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"

"$tests/setup.sh"
as_root "$tests/systemd-image.sh"
if [ "$*" = builds ]; then set -- build_parity.record; else set -- docker_parity.record "$@"; fi
"$tests/machine.sh" env -C "$tests/sdk" "$repo/target/test-env/bin/python" -B -m "$@"

#!/usr/bin/env bash
# release.sh [upgrade] [speed] [volumes]: builds the last release from this repository's history, and sets it beside today's code.
#
#   upgrade   the release stores sandboxes and snapshots with their memory, and today's node or cluster goes on with them
#   speed     times a command, a create and a snapshot on both, in turns
#   volumes   does the same for work on a volume
set -euo pipefail
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"
RELEASE=280a7e9

[ $# != 0 ] || set -- upgrade speed volumes
[[ "$* " =~ ^((upgrade|speed|volumes)\ )+$ ]] || die "usage: $0 [upgrade] [speed] [volumes]"

build_release() {
    mkdir "$1/source"
    git -C "$repo" archive $RELEASE | tar -x -C "$1/source"
    "$1/source/packaging/build.sh"
    as_root env AENV_HOME="$1" AENV_RUN_DIR="$1/run" "$1/source/packaging/node.sh" install "$1/source/target"
    rm -rf "$1/source"
}

"$tests/setup.sh"
export AENV_RELEASE=$repo/target/last-release
once "$AENV_RELEASE" $RELEASE build_release
python=(env -C "$tests/sdk" PYTHONPATH=. "$repo/target/test-env/bin/python" -B)
for part; do
    case $part in
    upgrade) "$tests/machine.sh" "${python[@]}" -m pytest -p no:cacheprovider -m full test_released{,_volumes,_cluster}.py ;;
    speed) "$tests/machine.sh" "${python[@]}" "$tests/against_release.py" ;;
    volumes) "$tests/machine.sh" "${python[@]}" "$tests/volume_speed.py" ;;
    esac
done

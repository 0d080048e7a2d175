#!/usr/bin/env bash
# run.sh quick|full|setup [SCENARIO...]: runs the frameworks that train on E2B against a node; see docs/how-to/run-acceptance.md.
# `setup` only installs them. Inside machine.sh it installs nothing, and uses the node that is there.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=integration-tests/common.sh
. "$here/../common.sh"

# Each scenario is test_<name>.py, and runs in the environment of requirements/<framework>.txt.
declare -A frameworks=([clients]=e2b-1 [tasks]=harbor [step]=smolagents [resume]=openai-agents [fork]=smolagents
    [parity]=inspect [rewards]=smolagents [harbor]=harbor [gym]=nemo-gym)
# These scenarios restart the node, which removes any VM that an earlier one has leaked. So they run first by default.
restarting='^(tasks|resume)$'
envs=$repo/target/acceptance

usage() { die "usage: $0 quick|full|setup [SCENARIO...], where the scenarios are ${!frameworks[*]}"; }
form=${1:-}
[[ $form =~ ^(quick|full|setup)$ ]] || usage
shift
[ $# != 0 ] || set -- tasks resume clients step fork parity rewards harbor gym
for scenario; do [ -n "${frameworks[${scenario:-none}]:-}" ] || usage; done

# uv, and with it Python 3.12 and 3.13 if those can be had from conda-forge. Otherwise uv finds or fetches them.
tools() {
    if command -v micromamba >/dev/null; then
        micromamba create -q -y --no-pyc -p "$1/env" -c conda-forge python=3.12 uv
        micromamba create -q -y --no-pyc -p "$1/newer" -c conda-forge 'python>=3.13.14,<3.14'
    else
        python_env <(echo uv) "$1/env"
    fi
}

uv() {
    PATH=$envs/tools/env/bin:$envs/tools/newer/bin:$PATH UV_PYTHON_INSTALL_DIR=$envs/pythons UV_SYSTEM_CERTS=1 \
        "$envs/tools/env/bin/uv" -q "$@"
}

# framework_env REQUIREMENTS FOLDER
framework_env() {
    local python=3.12 more=()
    case $1 in
    */harbor.txt) more=(-e "$repo/python") ;;
    # Its sandbox API needs little of its dependencies, which take gigabytes.
    */nemo-gym.txt) python=3.13 more=(-e "$repo/python" nemo-gym==0.7.0) ;;
    esac
    uv venv --no-project --relocatable --python "$python" "$2"
    uv pip install --python "$2" --no-deps -r "$1" "${more[@]}"
}

if [ -z "${AENV_ON_NODE:-}" ]; then
    once "$envs/tools" 2 tools
    if ! uv venv --no-project --clear --python 3.12 "$envs/trial"; then
        say "!!! NO ACCEPTANCE SCENARIO IS RUN: there is no Python 3.12. Put micromamba or python3.12 on PATH !!!"
        rm -r "$envs/tools"
        # By convention, this status means that a test was skipped.
        exit 77
    fi
    for scenario; do
        requirements=$here/requirements/${frameworks[$scenario]}.txt
        once "$envs/${frameworks[$scenario]}" "$(stamp_of "$requirements" "$repo/python/pyproject.toml")" framework_env "$requirements"
    done
    [ "$form" != setup ] || exit 0
    [[ $form != full || " $* " != *" parity "* ]] || as_root "$tests/systemd-image.sh"
    # The check for leaks waits until the pool is empty.
    AENV_POOL_SIZE=${AENV_POOL_SIZE:-64} AENV_POOL_SECONDS=30 exec "$tests/machine.sh" "$here/run.sh" "$form" "$@"
fi

# The node's network has no route out. These keep the frameworks from trying it.
export OPENAI_AGENTS_DISABLE_TRACING=1 HARBOR_TELEMETRY=off HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=1 \
    LITELLM_LOCAL_MODEL_COST_MAP=True
unset INSPECT_TELEMETRY OPENAI_API_KEY PYTHONDONTWRITEBYTECODE
# Only what is imported gets compiled, and outside the checkout.
export PYTHONPYCACHEPREFIX=$AENV_CACHE/acceptance-bytecode AENV_ACCEPT_FORM=$form
cd "$here"
failed=() upcoming=("$@")
for scenario; do
    # A leaked VM stays, so it is enough to look for one before a restart and at the end.
    upcoming=("${upcoming[@]:1}")
    export AENV_ACCEPT_LEAK_CHECK=later
    if [[ ${#upcoming[@]} = 0 || ${upcoming[0]} =~ $restarting ]]; then AENV_ACCEPT_LEAK_CHECK=now; fi
    say "Acceptance, $form: $scenario, with ${frameworks[$scenario]}"
    "$envs/${frameworks[$scenario]}/bin/python" -m pytest "test_$scenario.py" || failed+=("$scenario")
done
if [[ $form = full && " $* " = *" parity "* ]]; then
    say "Acceptance, full: a busybox image, a guest with systemd and Docker, and 500 commands at once"
    cd "$tests/sdk"
    "$repo/target/test-env/bin/python" -m pytest -p no:cacheprovider -q -m '' test_guests.py test_ingress.py \
        test_images.py::test_commands_get_the_settings_of_the_image || failed+=(guests)
    say "Acceptance, full: the other tests that are too heavy for every run"
    "$repo/target/test-env/bin/python" -m pytest -p no:cacheprovider -q -m full --ignore test_guests.py --ignore test_ingress.py ||
        failed+=(heavy)
fi
[ ${#failed[@]} = 0 ] || die "failed: ${failed[*]}"

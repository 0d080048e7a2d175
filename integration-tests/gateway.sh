#!/usr/bin/env bash
# gateway.sh [PYTEST OPTION...]: runs the single node's Python tests through a gateway, in front of three nodes with default
# pools. Each node holds only AENV_NODE_CAPACITY sandboxes, so that the tests' sandboxes spread. It is not part of CI.
# gateway.sh -- COMMAND...: runs COMMAND against that gateway instead.
set -euo pipefail
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"
[ -n "${AENV_ON_NODE:-}" ] || exec "$tests/machine.sh" "$tests/gateway.sh" "$@"

home=$("$AENV_ON_NODE" printenv AENV_HOME)
others=(2 3)

# on_other NUMBER COMMAND...: runs it with the settings of that node, which differ from the first one's only in its folders and ports.
on_other() {
    "$AENV_ON_NODE" env "AENV_HOME=$home-$1" "AENV_RUN_DIR=$home-$1/run" "AENV_NODE_NAME=node-$1" \
        "AENV_LISTEN=127.0.0.1:801$1" "AENV_CLUSTER_LISTEN=127.0.0.1:802$1" \
        "AENV_FIRST_UID=$((${AENV_FIRST_UID:-0x70000000} + $1 * 0x10000))" "${@:2}"
}

clean_up() {
    local status=$? number
    [ -z "${gateway:-}" ] || kill "$gateway"
    for number in "${others[@]}"; do
        [ $status = 0 ] || tail -n 30 "$home-$number"/log/* >&2 || true
        on_other "$number" node.sh kill
    done
}

"$AENV_ON_NODE" node.sh stop
openssl rand -hex 32 >"$home/secret"
# The tests reach the first node's host through this script.
sed -i -e '/AENV_POOL_SIZE/d' -e "2i export AENV_LISTEN=127.0.0.1:8011 AENV_CLUSTER_LISTEN=127.0.0.1:8021 AENV_NODE_NAME=node-1 \
    AENV_DOMAIN=sbx.localhost:8000 AENV_CLUSTER_SECRET_FILE=$home/secret AENV_STORE=$home/server/store \
    AENV_KEY_FILE=$home/server/api-key AENV_TEAMS_FILE=$home/server/teams.toml AENV_MAX_SANDBOXES=${AENV_NODE_CAPACITY:-8}" "$AENV_ON_NODE"
trap clean_up EXIT
"$AENV_ON_NODE" node.sh start
for number in "${others[@]}"; do
    mkdir "$home-$number"
    ln -s "$home/bin" "$home/guest" "$home-$number/"
    on_other "$number" node.sh start
done
"$AENV_ON_NODE" setpriv --reuid=nobody --regid=nogroup --clear-groups --pdeathsig=KILL "$home/bin/aenv-server" \
    --config /dev/null --listen 127.0.0.1:8000 --state-dir "$home/server" \
    gateway --nodes 127.0.0.1:8021,127.0.0.1:8022,127.0.0.1:8023 &>"$home/log/gateway.log" &
gateway=$!
curl -fs --retry 30 --retry-delay 1 --retry-all-errors "$E2B_API_URL/ready"

if [ "${1:-}" = -- ]; then
    "${@:2}"
    exit
fi
cd "$tests/sdk"
# These are about one node's own port, processes or files.
of_one_node=(feed_the_dashboard an_upload_that_breaks_off secret_is_logged)
selection=$(printf ' and not %s' "${of_one_node[@]}")
PYTHONDONTWRITEBYTECODE=1 "$repo/target/test-env/bin/python" -m pytest -p no:cacheprovider --timeout 600 -q \
    --ignore store --ignore cluster -k "${selection# and }" "$@"

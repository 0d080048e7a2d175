#!/usr/bin/env bash
# Runs the two processes of a node in the background, without a service manager. Needs root.
#
#   node.sh install BUILD   copy the programs from a cargo target folder, and assemble the guest's files
#   node.sh start           start whichever process is missing, and wait until the templates are ready
#   node.sh stop            pause the sandboxes to disk; leave no process, mount, device or rule
#   node.sh kill            the same, but the running sandboxes are lost
#
# Their state and guest folders are always in AENV_HOME. They read their other settings from AENV_* variables; see docs/reference/settings.md.
set -euo pipefail
umask 022
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=packaging/common.sh
. "$here/common.sh"

home=$(realpath -m "${AENV_HOME:-/var/lib/aenv}")
export AENV_RUN_DIR=${AENV_RUN_DIR:-/run/aenv} AENV_USER=${AENV_USER:-aenv} AENV_LISTEN=${AENV_LISTEN:-127.0.0.1:8000}
# The settings of an installed node are not for this one.
export AENV_CONFIG=${AENV_CONFIG:-/dev/null}
export AENV_DAEMON_STATE_DIR=$home/daemon AENV_SERVER_STATE_DIR=$home/server AENV_GUEST_DIR=$home/guest
export AENV_IMAGES_DIR=${AENV_IMAGES_DIR:-$AENV_CACHE/images} AENV_FIRECRACKER_DIR=${AENV_FIRECRACKER_DIR:-$home/firecracker}
# The processes start in another working directory.
AENV_IMAGES_DIR=$(realpath -m "$AENV_IMAGES_DIR") AENV_FIRECRACKER_DIR=$(realpath -m "$AENV_FIRECRACKER_DIR")
key_file=${AENV_KEY_FILE:-$home/server/api-key}
DAEMON=uvm-ublk-daemon
SERVER=aenv-server

# Prints the id of a running process of ours. An id in a file may be another program's by now.
pid_of() {
    local pid program
    pid=$(cat "$AENV_RUN_DIR/$1.pid" 2>/dev/null) && program=$(readlink "/proc/$pid/exe") &&
        [[ ${program% (deleted)} == */bin/$1 ]] && echo "$pid"
}

# Acting on a node from the wrong home would lose track of it.
check_home() {
    local running
    running=$(cat "$AENV_RUN_DIR/home" 2>/dev/null) || return 0
    [ "$running" = "$home" ] || die "the node in $AENV_RUN_DIR was started with AENV_HOME=$running; set that again"
}

halt() {
    local pid
    pid=$(pid_of "$1") || return 0
    kill "$pid"
    for _ in {1..600}; do
        pid_of "$1" >/dev/null || return 0
        sleep 0.05
    done
    kill -KILL "$pid"
    while pid_of "$1" >/dev/null; do sleep 0.05; done
}

# A process that has just ended holds its locks until its last thread has gone.
await_unlocked() {
    local folder
    for folder; do [ ! -d "$folder" ] || flock --wait 30 "$folder" true || true; done
}

# launch NAME COMMAND...
launch() {
    local name=$1 pid
    shift
    if [ "$name" = $DAEMON ]; then await_unlocked "$AENV_RUN_DIR" "$home/daemon"; else await_unlocked "$home/server"; fi
    say "Starting $name; its log is $home/log/$name.log"
    (cd / && exec setsid "$@") </dev/null >>"$home/log/$name.log" 2>&1 &
    pid=$!
    echo "$pid" >"$AENV_RUN_DIR/$name.pid"
    until pid_of "$name" >/dev/null; do
        kill -0 "$pid" 2>/dev/null || give_up "$name"
        sleep 0.02
    done
}

give_up() {
    tail -n 5 "$home/log/$1.log" >&2
    die "$1 has stopped; above is the end of its log"
}

install_node() {
    local build=$1 name before
    mkdir -p "$home/bin"
    before=$(cat "$home/guest/.stamp" 2>/dev/null || true)
    "$here/guest.sh" "$build/$AGENT" "$home/guest"
    for name in $SERVER $DAEMON; do
        if ! cmp -s "$build/release/$name" "$home/bin/$name" || [ "$before" != "$(cat "$home/guest/.stamp")" ]; then
            # Sandboxes go on running, and the next process adopts them.
            halt "$name"
            install "$build/release/$name" "$home/bin/"
        fi
    done
}

# call PATH [OPTION...]. The key goes through a pipe, where no other user can see it.
call() {
    sed 's/^\xef\xbb\xbf//; s/^/X-API-Key: /; q' "$key_file" 2>/dev/null |
        curl -fs --noproxy '*' -H @- "${@:2}" "http://$AENV_LISTEN$1"
}

describe() { call /node --max-time 5; }

# A node that is half down, or answers at another address, cannot pause its sandboxes.
drain() {
    local drained
    pid_of $DAEMON >/dev/null || pid_of $SERVER >/dev/null || return 0
    drained=$(describe >/dev/null && call /node/drain -d '{"waitFor": "disk"}') ||
        die "no answer at http://$AENV_LISTEN, so the sandboxes cannot be paused; start the node first, or give them up with: $0 kill"
    jq -r '.failed | to_entries[] | "sandbox \(.key): \(.value)"' <<<"$drained" >&2
    [ "$(jq '.failed | length' <<<"$drained")" = 0 ] ||
        die "these sandboxes are not safe on disk; remove the cause and try again, or give them up with: $0 kill"
    say "Sandboxes paused: $(jq '.paused | length' <<<"$drained")"
}

start() {
    local node name state shown='' answered=$SECONDS
    mkdir -p "$AENV_RUN_DIR" "$home/log"
    install -d -m 700 "$home/daemon"
    install -d -m 700 -o "$AENV_USER" "$home/server"
    echo "$home" >"$AENV_RUN_DIR/home"
    # The server reads its key and its images, and tries a template's build, only when it starts.
    if [ ! -e "$key_file" ] || [ -n "$(find "$AENV_IMAGES_DIR" -maxdepth 2 -newer "$AENV_RUN_DIR/$SERVER.pid" 2>&1)" ] ||
        [[ $(describe) == *'"status":"error"'* ]]; then
        halt $SERVER
    fi
    pid_of $DAEMON >/dev/null || launch $DAEMON "$home/bin/$DAEMON" serve
    pid_of $SERVER >/dev/null || launch $SERVER setpriv --reuid="$AENV_USER" --regid="$(id -g "$AENV_USER")" \
        --clear-groups --inh-caps=-all --bounding-set=-all --no-new-privs "$home/bin/$SERVER"
    while :; do
        for name in $DAEMON $SERVER; do pid_of "$name" >/dev/null || give_up "$name"; done
        if node=$(describe); then
            state=$(jq -r 'first(.templates[] | select(.status == "building") | "\(.name): \(.detail)")' <<<"$node")
            [ -n "$state" ] || break
            [ "$state" = "$shown" ] || say "Template $state"
            shown=$state answered=$SECONDS
            sleep 1
        fi
        [ $((SECONDS - answered)) -lt 180 ] ||
            die "no answer at http://$AENV_LISTEN; was the node started with another AENV_LISTEN? Its logs are in $home/log"
        sleep 0.1
    done
    state=$(jq -r '.templates[] | select(.status == "error") | "template \(.name): \(.detail)"' <<<"$node")
    [ -z "$state" ] || die "$state"
    say "$(jq -r '"Guests run on \(.vmm) \(.vmmVersion), because \(.vmmReason)"' <<<"$node")"
    say "$(jq -r '"Disks are served by \(.disks), because \(.disksReason)"' <<<"$node")"
    [ "$(jq .emulated <<<"$node")" = false ] || say "EMULATING the guests' CPU: this is slow, and no security boundary"
}

stop() {
    halt $SERVER
    halt $DAEMON
    await_unlocked "$AENV_RUN_DIR" "$home/daemon"
    [ ! -x "$home/bin/$DAEMON" ] || "$home/bin/$DAEMON" teardown
    rm -f "$AENV_RUN_DIR"/{"$DAEMON.pid","$SERVER.pid",home}
    [ ! -d "$AENV_RUN_DIR" ] || rmdir --ignore-fail-on-non-empty "$AENV_RUN_DIR"
}

[ "$(id -u)" = 0 ] || die "$0 needs root"
check_home
case ${1:-} in
install) install_node "${2:?name the target folder}" ;;
start) start ;;
stop) drain; stop ;;
kill) stop ;;
*) die "usage: $0 install BUILD | start | stop | kill" ;;
esac

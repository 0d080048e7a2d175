#!/usr/bin/env bash
# Runs both services in a container, and starts one again if it dies. Guests cannot outlive a container, so SIGTERM pauses them.
set -uo pipefail
lib=/usr/lib/aenv cgroups=/sys/fs/cgroup
# A service that ends sooner than this cannot start.
SHORTEST_RUN=10
as_server=(setpriv --reuid=aenv --regid=aenv --clear-groups --inh-caps=-all --bounding-set=-all --no-new-privs)

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

# Only a cgroup without processes can hand controllers on.
take_cgroups() {
    local name pid
    [ "$(cat /proc/self/cgroup)" = 0::/ ] && [ -e $cgroups/cgroup.type ] || return 0
    mkdir -p $cgroups/services
    for pid in 1 $$; do echo "$pid" >$cgroups/services/cgroup.procs; done
    for name in cpu memory pids; do echo "+$name" >$cgroups/cgroup.subtree_control; done
}

start_daemon() {
    $lib/uvm-ublk-daemon serve &
    daemon=$! daemon_began=$SECONDS
}

start_server() {
    "${as_server[@]}" $lib/aenv-server &
    server=$! server_began=$SECONDS
}

runs() { kill -0 "$1" 2>/dev/null; }

halt() {
    kill "$1" 2>/dev/null
    wait "$1" 2>/dev/null
}

stop() {
    local status=$1
    trap '' TERM INT
    halt "$server"
    if runs "$daemon"; then "${as_server[@]}" $lib/aenv-server --drain || status=1; fi
    halt "$daemon"
    $lib/uvm-ublk-daemon teardown || status=1
    exit "$status"
}

# /run/aenv would otherwise keep what a killed container left.
mkdir -p /run/aenv
mount -t tmpfs -o mode=755 aenv /run/aenv 2>/dev/null || die "this container needs: --privileged -v /dev:/dev"
take_cgroups
install -d -m 700 /var/lib/aenv/daemon
install -d -m 700 -o aenv -g aenv /var/lib/aenv/server
# The host's udev would read guests' disks, and can be told not to only through its own folders.
export AENV_DISKS=${AENV_DISKS:-fuse}

start_daemon
start_server
trap 'stop 0' TERM INT
while :; do
    wait -n
    if ! runs "$daemon"; then
        [ $((SECONDS - daemon_began)) -ge $SHORTEST_RUN ] || stop 1
        start_daemon
    fi
    if ! runs "$server"; then
        [ $((SECONDS - server_began)) -ge $SHORTEST_RUN ] || stop 1
        start_server
    fi
done

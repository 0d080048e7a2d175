#!/usr/bin/env bash
# lab.sh [COMMAND...]: boots the lab, starts a node in it and runs COMMAND against that (by default, the test suite).
#
# The lab is an emulated machine with what a production host has: KVM, ublk, cgroup v2 and udev. COMMAND runs outside
# it, at full speed; "$AENV_ON_NODE" PROGRAM... runs something inside. Neither has a route out. A server
# that COMMAND starts at 127.0.0.1:$AENV_LAB_PORT has the same address inside, and "$AENV_FORWARD_PORT" PORT does
# the same for another port until the lab ends. "$AENV_CUT_POWER" kills the lab, boots
# it again and starts the node.
#
#   AENV_FIRECRACKER_DIR   a folder with firecracker and jailer, statically linked; without it the node uses QEMU
#   AENV_LAB_KERNEL        `backports` (the default) or `stable`: which of Debian's kernels the lab boots
#   AENV_LAB_TESTS         `few` (the default), `some`, `most` or `all`. With the first two there is no interpreter template
#   AENV_DISKS             `ublk` (the default) or `fuse`
set -euo pipefail
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"
[[ ${AENV_LAB_TESTS:=few} =~ ^(few|some|most|all)$ ]] || die "AENV_LAB_TESTS must be few, some, most or all"
[ -n "${AENV_ISOLATED:-}" ] || as_root "$tests/lab/image.sh"
isolate "$@"
[ $# != 0 ] || set -- "$tests/suite.sh"
image=$AENV_CACHE/lab
kernel=${AENV_LAB_KERNEL:-backports}
boot_loop=''
trap '[ -z "$boot_loop" ] || { rm -f "$scratch/again"; kill "$(cat "$scratch/qemu")"; wait "$boot_loop"; } 2>/dev/null || true; rm -rf --one-file-system "$scratch"' EXIT

vmm=firecracker
untested() { [ $vmm = firecracker ] || say "!!! FIRECRACKER WAS NOT TESTED: AENV_FIRECRACKER_DIR is not set, so the lab uses QEMU !!!"; }
[ -n "${AENV_FIRECRACKER_DIR:-}" ] || vmm=qemu
untested

stage /aenv AENV_VMM=$vmm "AENV_DISKS=${AENV_DISKS:-ublk}" AENV_LISTEN=0.0.0.0:8000
# See "The lab" in docs/how-to/run-tests.md. KVM then hides the instruction from guests too.
options=init=/lab-init
[[ $AENV_LAB_TESTS =~ most|all ]] || options+=' clearcpuid=cx16'
# Warming it up takes five minutes here.
[[ $AENV_LAB_TESTS =~ most|all ]] || rm -r "$scratch/node/images/code-interpreter-v1"
[ $vmm = qemu ] || install -D -t "$scratch/node/home/firecracker" "$AENV_FIRECRACKER_DIR"/{firecracker,jailer}
# shellcheck source=integration-tests/lab/emulator.sh
. "$tests/lab/emulator.sh"
cp "$scratch/key.pub" "$scratch/node/authorized_keys"
mke2fs -q -t ext4 -E lazy_journal_init=1 -d "$scratch/node" "$scratch/disk" 32G >/dev/null
rm -rf "$scratch/node"

await_lab() {
    until grep -qs 'the lab is up' "$scratch/console"; do
        if ! kill -0 "$boot_loop" 2>/dev/null || [ $SECONDS -gt 600 ]; then
            tail -n 30 "$scratch/console" >&2
            die "the lab did not come up; above is the end of its console"
        fi
        sleep 0.5
    done
    # This one ends with the lab, whose SSH server may not be listening yet.
    local deadline=$((SECONDS + 120))
    until "${ssh[@]}" -f -N -o ExitOnForwardFailure=yes -R "127.0.0.1:$AENV_LAB_PORT:127.0.0.1:$AENV_LAB_PORT" root@127.0.0.1 \
        >/dev/null 2>&1; do
        [ $SECONDS -lt $deadline ] || die "could not forward port $AENV_LAB_PORT out of the lab"
        sleep 1
    done
}

cut_power() {
    touch "$scratch/again"
    rm "$scratch/console"
    kill -KILL "$(cat "$scratch/qemu")"
    await_lab
    # A real host has this folder on a tmpfs.
    "$AENV_ON_NODE" rm -r /aenv/sockets
    "$AENV_ON_NODE" node.sh start
}

say "Booting the lab"
touch "$scratch/again"
while rm "$scratch/again" 2>/dev/null; do
    emulate "$image/$kernel".{vmlinuz,initrd} "$image/root" "$options" -no-reboot || true
done &
boot_loop=$!
keep_awake "$boot_loop"

export AENV_ON_NODE=$scratch/on-node AENV_CUT_POWER=$scratch/cut-power AENV_LAB_PORT=5000
await_lab
printf '%s\n' '#!/bin/bash -e' "$(declare -p scratch boot_loop ssh)" "$(declare -f die await_lab cut_power)" cut_power >"$AENV_CUT_POWER"
cat >"$AENV_ON_NODE" <<END
#!/bin/bash
exec ${ssh[*]} root@127.0.0.1 "/aenv/run \$(printf '%q ' "\$@")"
END
export AENV_FORWARD_PORT=$scratch/forward-port
# SSH only warns of a port that is forwarded already.
cat >"$AENV_FORWARD_PORT" <<END
#!/bin/bash
exec ${ssh[*]} -f -R "127.0.0.1:\$1:127.0.0.1:\$1" root@127.0.0.1 sleep infinity >/dev/null 2>&1
END
chmod +x "$AENV_ON_NODE" "$AENV_CUT_POWER" "$AENV_FORWARD_PORT"
with_node "$@" || {
    tail -n 60 "$scratch/console" >&2
    die "that failed in the lab; above is the end of its console"
}
untested

#!/usr/bin/env bash
# lab.sh [COMMAND...]: boots the lab, starts a node in it and runs COMMAND against that (by default, the test suite).
#
# The lab is an emulated machine with what a production host has: KVM, ublk, cgroup v2 and udev. COMMAND runs outside
# it, at full speed; "$AENV_ON_NODE" PROGRAM... runs something inside. Neither has a route out. A server
# that COMMAND starts at 127.0.0.1:$AENV_LAB_PORT has the same address inside. "$AENV_CUT_POWER" kills the lab, boots
# it again and starts the node.
#
#   AENV_FIRECRACKER_DIR   a folder with firecracker and jailer, statically linked; without it the node uses QEMU
#   AENV_LAB_KERNEL        `backports` (the default) or `stable`: which of Debian's kernels the lab boots
#   AENV_LAB_TESTS         `few` (the default), `most` or `all`. With `few` there is no interpreter template
#   AENV_DISKS             `ublk` (the default) or `fuse`
set -euo pipefail
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"
[[ ${AENV_LAB_TESTS:=few} =~ ^(few|most|all)$ ]] || die "AENV_LAB_TESTS must be few, most or all"
[ -n "${AENV_ISOLATED:-}" ] || as_root "$tests/lab/image.sh"
isolate "$@"
[ $# != 0 ] || set -- "$tests/suite.sh"
image=$AENV_CACHE/lab
kernel=${AENV_LAB_KERNEL:-backports}
power=''
trap '[ -z "$power" ] || { rm -f "$scratch/again"; kill "$(cat "$scratch/qemu")"; wait "$power"; } 2>/dev/null || true; rm -rf --one-file-system "$scratch"' EXIT

vmm=firecracker
untested() { [ $vmm = firecracker ] || say "!!! FIRECRACKER WAS NOT TESTED: AENV_FIRECRACKER_DIR is not set, so the lab uses QEMU !!!"; }
[ -n "${AENV_FIRECRACKER_DIR:-}" ] || vmm=qemu
untested

stage /aenv AENV_VMM=$vmm "AENV_DISKS=${AENV_DISKS:-ublk}" AENV_LISTEN=0.0.0.0:8000
# Warming it up takes five minutes here.
[ "$AENV_LAB_TESTS" != few ] || rm -r "$scratch/node/images/code-interpreter-v1"
[ $vmm = qemu ] || install -D -t "$scratch/node/home/firecracker" "$AENV_FIRECRACKER_DIR"/{firecracker,jailer}
ssh-keygen -q -t ed25519 -N '' -f "$scratch/key"
cp "$scratch/key.pub" "$scratch/node/authorized_keys"
mke2fs -q -t ext4 -E lazy_journal_init=1 -d "$scratch/node" "$scratch/disk" 32G >/dev/null
rm -rf "$scratch/node"

# One CPU: with more, QEMU now and then runs a stale translation of kernel code that another CPU has patched, and the
# lab panics. KVM patches the scheduler each time its first VM starts or its last one ends.
# With ERMS, Linux and glibc copy memory by an instruction that QEMU emulates a byte at a time.
boot() {
    TMPDIR=$scratch qemu-system-x86_64 -nodefaults -display none -no-reboot -M q35 -accel tcg -smp 1 -m 6G \
        -cpu max,la57=off,erms=off -kernel "$image/$kernel.vmlinuz" -initrd "$image/$kernel.initrd" \
        -append 'console=ttyS0 quiet panic=-1 mitigations=off tsc=reliable norandmaps net.ifnames=0 root=/dev/vda rw init=/lab-init' \
        -drive "file=$image/root,format=raw,if=virtio,snapshot=on" \
        -drive "file=$scratch/disk,format=raw,if=virtio,cache=unsafe" \
        -netdev user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:22-:22,hostfwd=tcp:127.0.0.1:8000-:8000,hostfwd=udp:127.0.0.1:9-:9 \
        -device virtio-net-pci,netdev=net,romfile= -serial "file:$scratch/console" -pidfile "$scratch/qemu" </dev/null
}

await_lab() {
    until grep -qs 'the lab is up' "$scratch/console"; do
        if ! kill -0 "$power" 2>/dev/null || [ $SECONDS -gt 600 ]; then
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
while rm "$scratch/again" 2>/dev/null; do boot || true; done &
power=$!
# Under nested emulation the lab has been seen to stand still until a packet came in, so some always do.
while kill -0 "$power" && sleep 0.5; do echo >/dev/udp/127.0.0.1/9 || true; done >/dev/null 2>&1 &

ssh=(ssh -F none -q -i "$scratch/key" -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o BatchMode=yes
    -o KexAlgorithms=curve25519-sha256)
export AENV_ON_NODE=$scratch/on-node AENV_CUT_POWER=$scratch/cut-power AENV_LAB_PORT=5000
await_lab
printf '%s\n' '#!/bin/bash -e' "$(declare -p scratch power ssh)" "$(declare -f die await_lab cut_power)" cut_power >"$AENV_CUT_POWER"
cat >"$AENV_ON_NODE" <<END
#!/bin/bash
exec ${ssh[*]} root@127.0.0.1 "/aenv/run \$(printf '%q ' "\$@")"
END
chmod +x "$AENV_ON_NODE" "$AENV_CUT_POWER"
with_node "$@" || {
    tail -n 60 "$scratch/console" >&2
    die "that failed in the lab; above is the end of its console"
}
untested

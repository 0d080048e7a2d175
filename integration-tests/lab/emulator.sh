# shellcheck shell=bash
# The emulated machine of the lab. Source it after common.sh and `isolate`.
# shellcheck disable=SC2154

# emulate KERNEL INITRD ROOT ARGUMENTS [OPTION...]: runs until the machine is off. $scratch/disk is its second disk.
#
# One CPU: with more, QEMU now and then runs a stale translation of kernel code that another CPU has patched, and the
# lab panics. KVM patches the scheduler each time its first VM starts or its last one ends.
# With ERMS, Linux and glibc copy memory by an instruction that QEMU emulates a byte at a time.
emulate() {
    TMPDIR=$scratch qemu-system-x86_64 -nodefaults -display none -M q35 -accel tcg -smp 1 -m 6G \
        -cpu max,la57=off,erms=off -kernel "$1" -initrd "$2" \
        -append "console=ttyS0 quiet panic=-1 mitigations=off tsc=reliable norandmaps net.ifnames=0 root=/dev/vda rw $4" \
        -drive "file=$3,format=raw,if=virtio,snapshot=on" \
        -drive "file=$scratch/disk,format=raw,if=virtio,cache=unsafe" \
        -netdev user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:22-:22,hostfwd=tcp:127.0.0.1:8000-:8000,hostfwd=udp:127.0.0.1:9-:9 \
        -device virtio-net-pci,netdev=net,romfile= -serial "file:$scratch/console" -pidfile "$scratch/qemu" "${@:5}" </dev/null
}

# keep_awake PID: sends packets while PID lives, as under nested emulation the lab can stall until one comes in.
keep_awake() {
    while kill -0 "$1" && sleep 0.5; do echo >/dev/udp/127.0.0.1/9 || true; done >/dev/null 2>&1 &
}

ssh-keygen -q -t ed25519 -N '' -f "$scratch/key"
# shellcheck disable=SC2034
ssh=(ssh -F none -q -i "$scratch/key" -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o BatchMode=yes
    -o KexAlgorithms=curve25519-sha256)

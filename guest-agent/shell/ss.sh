#!/.aenv/bash -p
# shellcheck shell=bash
if [[ ! $* =~ ^-Htuln\ sport\ =\ :([0-9]{1,5})$ ]]; then
    echo 'ss: the image has no ss, and this stand-in takes only: ss -Htuln sport = :PORT' >&2
    exit 2
fi
printf -v port %04X "$((10#${BASH_REMATCH[1]}))"
# State 0A is a TCP listener, and 07 a UDP socket with no peer.
/.aenv/busybox grep -hsE "^ *[0-9]+: [0-9A-F]+:$port [0-9A-F:]+ 0[A7] " /proc/net/{tcp,udp}{,6}
exit 0

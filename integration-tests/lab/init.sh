#!/bin/sh
# Process 1 of the lab. The initramfs has mounted /proc, /sys, /dev and /run.
set -eu
export PATH=/usr/sbin:/usr/bin
mount -t cgroup2 none /sys/fs/cgroup
echo '+cpu +memory +pids' >/sys/fs/cgroup/cgroup.subtree_control
mount -o noatime,noinit_itable /dev/vdb /aenv
modprobe -a virtio_net kvm_amd fuse tun
modprobe ublk_drv ublks_max=4096
/usr/lib/systemd/systemd-udevd --daemon
ip link set lo up
# The address that QEMU's user networking forwards ports to.
ip address add 10.0.2.15/24 dev eth0
ip link set eth0 up
mkdir -p /run/sshd
/usr/sbin/sshd -o AuthorizedKeysFile=/aenv/authorized_keys -o StrictModes=no -o UsePAM=no
echo 'the lab is up'
# While it waits, the shell also reaps the orphans that it inherits.
while :; do sleep 3600; done

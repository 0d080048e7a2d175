#!/usr/bin/env bash
# image.sh debian|ubuntu: builds a host that boots with systemd, in $AENV_CACHE/lab-NAME. Needs root.
# It has no route out, so it comes with the packages that aenv's depends on, and with Docker.
set -euo pipefail
umask 022
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=packaging/common.sh
. "$here/../../packaging/common.sh"
system=$1

build() {
    local tree=$1/tree packages
    packages=$(IFS=,; echo "${PREPARING_PACKAGES[*]}"),dbus,docker.io,initramfs-tools,iproute2,openssh-server,procps,sudo,systemd-sysv,udev
    # The hooks are shell text for mmdebstrap, which passes the new root as $1.
    # shellcheck disable=SC2016
    local options=(--variant=minbase --setup-hook='mkdir -p "$1/etc/initramfs-tools/conf.d" "$1/media/lab"'
        --setup-hook='echo MODULES=list >"$1/etc/initramfs-tools/conf.d/lab"'
        --setup-hook='printf "virtio_pci\nvirtio_blk\next4\n" >"$1/etc/initramfs-tools/modules"')
    say "Building the lab's $system host"
    if [ "$system" = debian ]; then
        debian_tree "$tree" "${options[@]}" --include="$packages,docker-cli,linux-image-amd64"
    else
        debian_tree "$1/keys" --variant=extract --include=ubuntu-keyring
        DEBIAN_SUITE=noble AENV_DEBIAN_MIRROR=${AENV_UBUNTU_MIRROR:-http://archive.ubuntu.com/ubuntu} debian_tree "$tree" "${options[@]}" \
            --keyring="$1/keys/usr/share/keyrings/ubuntu-archive-keyring.gpg" --components=main,universe \
            --include="$packages,linux-image-generic"
    fi
    printf '%s\n' '[Match]' Name=eth0 '[Network]' Address=10.0.2.15/24 >"$tree/etc/systemd/network/lab.network"
    printf '%s\n' 'AuthorizedKeysFile /media/lab/authorized_keys' 'StrictModes no' 'UsePAM no' >"$tree/etc/ssh/sshd_config.d/lab.conf"
    printf '%s\n' '/dev/vda / ext4 noatime,noinit_itable' '/dev/vdb /media/lab ext4 ro' >"$tree/etc/fstab"
    echo lab >"$tree/etc/hostname"
    echo '127.0.0.1 localhost lab' >"$tree/etc/hosts"
    systemctl() { chroot "$tree" systemctl --quiet "$@"; }
    systemctl enable systemd-networkd
    systemctl mask docker containerd docker.socket apt-daily.timer apt-daily-upgrade.timer
    cp "$tree"/boot/vmlinuz-* "$1/vmlinuz"
    cp "$tree"/boot/initrd.img-* "$1/initrd"
    mke2fs -q -t ext4 -E lazy_journal_init=1 -d "$tree" "$1/root" 40G >/dev/null
    rm -rf --one-file-system "$tree" "$1/keys"
}

once "$AENV_CACHE/lab-$system" "$(stamp_of "$0" <(echo "${PREPARING_PACKAGES[*]}"))" build

#!/usr/bin/env bash
# Builds the lab's root disk, with Debian's stable and backported kernels, in $AENV_CACHE/lab. Needs root.
set -euo pipefail
umask 022
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=packaging/common.sh
. "$here/../../packaging/common.sh"

# The hooks are shell text for mmdebstrap, which passes the new root as $1.
# shellcheck disable=SC2016
build() {
    local tree=$1/tree release kernel=stable
    say "Building the lab's machine from Debian packages"
    debian_tree "$tree" --variant=minbase \
        --include=curl,fio,initramfs-tools,iproute2,jq,kmod,linux-image-amd64,openssh-server,procps,qemu-system-x86,qemu-utils,udev,zstd \
        --setup-hook='mkdir -p "$1/etc/initramfs-tools/conf.d" "$1/aenv"' \
        --setup-hook='echo MODULES=list >"$1/etc/initramfs-tools/conf.d/lab"' \
        --setup-hook='printf "virtio_pci\nvirtio_blk\next4\n" >"$1/etc/initramfs-tools/modules"' \
        --setup-hook="sed -i -n 'p; 1s/ $DEBIAN_SUITE / $DEBIAN_SUITE-backports /p' \"\$1/etc/apt/sources.list\"" \
        --customize-hook="APT_CONFIG=\$MMDEBSTRAP_APT_CONFIG apt-get -qq -o DPkg::Chroot-Directory=\"\$1\" \
            install -t $DEBIAN_SUITE-backports linux-image-amd64"
    install "$here/init.sh" "$tree/lab-init"
    for release in $(find "$tree/usr/lib/modules" -mindepth 1 -maxdepth 1 -printf '%f\n' | sort -V); do
        mv "$tree/boot/vmlinuz-$release" "$1/$kernel.vmlinuz"
        mv "$tree/boot/initrd.img-$release" "$1/$kernel.initrd"
        kernel=backports
    done
    mke2fs -q -t ext4 -d "$tree" "$1/root" 3G >/dev/null
    rm -rf --one-file-system "$tree"
}

once "$AENV_CACHE/lab" "$(stamp_of "$0" "$here/init.sh")" build

#!/usr/bin/env bash
# guest.sh [AGENT FOLDER]: makes the kernel (vmlinux) and initramfs (initrd) that every guest boots. Needs root.
# With no arguments it only fetches the parts, after which it needs no network.
set -euo pipefail
umask 022
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=packaging/common.sh
. "$here/common.sh"
agent=${1:-}

# The ELF inside a bzImage. Offsets are those of the x86 boot protocol; the payload ends in its unpacked size.
unpack_kernel() {
    local sectors offset length
    sectors=$(od -An -tu1 -j$((0x1f1)) -N1 "$1")
    read -r offset length < <(od -An -tu4 -j$((0x248)) -N8 "$1")
    dd if="$1" iflag=skip_bytes,count_bytes skip=$(((sectors + 1) * 512 + offset)) count=$((length - 4)) \
        bs=1M status=none | zstd -dq
}

# All of a guest that comes from Debian: the kernel, and an initramfs that still lacks the agent.
debian_parts() {
    local tree=$1/tree root=$1/root release library applet
    say "Fetching Debian's cloud kernel"
    debian_tree "$tree" --variant=extract --include=linux-image-cloud-amd64,busybox-static,bash-static,e2fsprogs
    unpack_kernel "$tree"/boot/vmlinuz-* >"$1/vmlinux"

    mkdir -p "$root"/{proc,sys,dev,newroot,etc,sbin,lib,lib64,.aenv/modules,.aenv/applets}
    mknod -m 600 "$root/dev/console" c 5 1
    release=$(ls "$tree/usr/lib/modules")
    mv "$tree/usr/lib/modules/$release" "$root/.aenv/modules/"
    # Relative, so that depmod can follow it from outside.
    ln -s ../.aenv/modules "$root/lib/modules"
    depmod -b "$root" "$release"
    cp "$tree/usr/bin/busybox" "$root/.aenv/"
    cp "$tree/usr/bin/bash-static" "$root/.aenv/bash"
    ln -s busybox "$root/.aenv/modprobe"
    ln -s .aenv/agent "$root/init"
    # The commands of an image that has no shell.
    for applet in $(chroot "$tree" /usr/bin/busybox --list); do
        ln -s ../busybox "$root/.aenv/applets/$applet"
    done
    ln -s ../bash "$root/.aenv/applets/bash"

    cp "$tree/usr/sbin/mke2fs" "$root/sbin/"
    cp "$tree/etc/mke2fs.conf" "$root/etc/"
    cp "$tree/usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2" "$root/lib64/"
    for library in $(chroot "$tree" /usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2 --list /usr/sbin/mke2fs |
        awk '$2 == "=>" && $1 ~ /^lib/ { print $3 }'); do
        cp "$tree$library" "$root/lib/"
    done
    rm -rf --one-file-system "$tree"
}

# An agent from `cargo install` is linked dynamically, and can count on no library of an image. So it gets this host's.
bring_libraries() {
    local libraries
    libraries=$(ldd "$1/agent" 2>/dev/null | grep -o '/[^ ]*') || return 0
    install_packages patchelf
    mkdir "$1/lib"
    xargs cp -t "$1/lib" <<<"$libraries"
    patchelf --set-interpreter /.aenv/lib/ld-linux-x86-64.so.2 --force-rpath --set-rpath /.aenv/lib "$1/agent"
}

assemble() {
    say "Assembling the guest's initramfs"
    cp "$parts/vmlinux" "$1/"
    cp -a "$parts/root" "$1/root"
    install "$agent" "$1/root/.aenv/agent"
    bring_libraries "$1/root/.aenv"
    # Left uncompressed: most of it is compressed modules, and unpacking is slow under emulation.
    (cd "$1/root" && find . | LC_ALL=C sort | cpio --quiet -o -H newc -R 0:0) >"$1/initrd"
    # QEMU loads it as high as it fits, over the ACPI tables in the last page of memory, unless it is whole pages.
    truncate --size %4096 "$1/initrd"
    rm -rf "$1/root"
}

parts=$AENV_CACHE/kernel
once "$parts" "$(stamp_of "$0")" debian_parts
[ $# = 0 ] || once "$2" "$(stamp_of "$0" "$agent" "$parts/vmlinux")" assemble

#!/usr/bin/env bash
# Installs, upgrades or removes an aenv node on Debian 12, Ubuntu 24.04 or later. Running it again does only what is missing.
# It stands alone, so that it can be downloaded by itself.
set -euo pipefail
umask 022

usage() {
    cat <<END
usage: sudo $0 [OPTION...] [RELEASE]
       sudo $0 --uninstall [--purge]

RELEASE is the path or URL of an archive (.tar.gz) or a package (.deb). By default it is the archive beside this script.

  --sha256 HASH       the release's checksum; by default it is read from SHA256SUMS beside the release
  --firecracker DIR   take firecracker and jailer from DIR, instead of downloading the official ones
  --no-images         make no default templates
  --uninstall         pause the sandboxes and remove the programs; settings, key and data stay
  --purge             remove those too
END
}

say() { printf '==> %s\n' "$*" >&2; }
die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}
apt_get() { DEBIAN_FRONTEND=noninteractive apt-get -qq -y -o DPkg::Lock::Timeout=600 "$@"; }

# The lists are fetched only if what is there does not do.
apt_install() {
    local options=(--no-install-recommends -o Dpkg::Options::=--force-confold install "$@")
    apt_get --download-only "${options[@]}" >/dev/null 2>&1 || apt_get update
    apt_get "${options[@]}"
}

# obtain SOURCE FILE
obtain() {
    [[ $1 =~ ^https?:// ]] || { cp -- "$1" "$2"; return; }
    command -v curl >/dev/null || apt_install ca-certificates curl
    curl --fail --location --retry 3 --silent --show-error --output "$2" "$1"
}

# Leaves the checked release in $work/aenv.deb. An archive is the package's tree, so dpkg keeps track of either.
fetch_package() {
    obtain "$release" "$work/release" || die "cannot get $release"
    if [ -z "$sha256" ]; then
        obtain "$(dirname "$release")/SHA256SUMS" "$work/sums" || die "there is no SHA256SUMS beside $release; give --sha256"
        sha256=$(sed 's/^\xef\xbb\xbf//; s/\r$//' "$work/sums" | name=$(basename "$release") awk 'substr($0, 67) == ENVIRON["name"] { print $1 }')
        [ -n "$sha256" ] || die "SHA256SUMS does not list $(basename "$release"); give --sha256"
    fi
    [ "$(sha256sum <"$work/release")" = "${sha256,,}  -" ] || die "$release does not have the checksum $sha256; nothing was changed"
    case $release in
    *.deb) mv "$work/release" "$work/aenv.deb" ;;
    *)
        tar -C "$work" -xzf "$work/release" --strip-components=1 || die "$release is neither a .tar.gz nor a .deb"
        dpkg-deb --root-owner-group -Znone --build "$work/root" "$work/aenv.deb" >/dev/null
        ;;
    esac
}

# Ubuntu has ublk_drv in a package of its own, which its cloud images leave out. The second package follows the kernel
# through its upgrades. Without the driver the node still works, on FUSE, and `aenv doctor` says so.
install_ublk_driver() {
    local release package
    release=$(uname -r)
    if [ -e /dev/ublk-control ] || modinfo ublk_drv >/dev/null 2>&1; then return; fi
    local of_next_kernels=linux-modules-extra-${release##*-}
    [ "${release##*-}" != generic ] || of_next_kernels=linux-image-extra-virtual
    apt-cache show "linux-modules-extra-$release" >/dev/null 2>&1 || return 0
    for package in "linux-modules-extra-$release" "$of_next_kernels"; do
        apt_install "$package" || say "Could not install $package, which has the driver for ublk disks"
    done
    modprobe -q ublk_drv || true
}

install_node() {
    local parts=guest$images kvm version state
    fetch_package
    if [ -n "$firecracker" ]; then install -D -t /var/lib/aenv/firecracker "$firecracker"/{firecracker,jailer}; fi
    version=$(dpkg-deb --field "$work/aenv.deb" Version)
    state=$(dpkg-query -W -f '${db:Status-Status} ${Version}' aenv 2>/dev/null || true)
    # A build of the same version may still differ. Minimal hosts leave documents out.
    if [ "$state" = "installed $version" ] &&
        dpkg-deb --info "$work/aenv.deb" md5sums | grep " usr/lib/" | (cd / && md5sum --check --status 2>/dev/null); then
        say "aenv $version is installed already"
    elif [[ $state =~ ^(half|unpacked) ]]; then
        # apt cannot reinstall such a package from a file.
        say "Finishing an install of aenv that was cut short"
        dpkg --unpack "$work/aenv.deb"
        AENV_INSTALLING=1 apt_install --fix-broken
    else
        say "Installing aenv $version"
        AENV_INSTALLING=1 apt_install --reinstall "$work/aenv.deb"
    fi

    install_ublk_driver
    kvm=$({ aenv doctor --json || true; } | jq -r '.[] | select(.name == "kvm") | .verdict')
    if [ "$kvm" = ok ]; then parts+=,firecracker; else apt_install qemu-system-x86; fi
    aenv prepare --only "$parts"
    mkdir -p /var/cache/aenv/images
    if systemctl is-active --quiet aenv.service; then
        say "The node runs this release. Its sandboxes were not stopped."
        return
    fi
    [ "$kvm" = ok ] || say "KVM does not work here. To emulate instead, set allow_emulation = true in /etc/aenv/aenv.toml"
    cat <<END

Next:
  sudo systemctl start aenv
  sudo cat /var/lib/aenv/server/api-key | aenv auth
  aenv doctor
END
}

release='' sha256='' firecracker='' images=,images uninstall='' purge=''
while [ $# != 0 ]; do
    case $1 in
    --sha256) sha256=${2:?needs a hash} && shift ;;
    --firecracker) firecracker=${2:?needs a folder} && shift ;;
    --no-images) images='' ;;
    --uninstall) uninstall=remove ;;
    --purge) purge=purge ;;
    -h | --help) usage && exit ;;
    -*) usage >&2 && exit 2 ;;
    *) [ -z "$release" ] || die "name one release"; release=$1 ;;
    esac
    shift
done
[ "$(id -u)" = 0 ] || die "this needs root; use sudo"
[ "$(uname -sm)" = "Linux x86_64" ] || die "aenv runs on x86-64 Linux; this is $(uname -sm)"
command -v apt-get >/dev/null || die "this needs Debian or Ubuntu"
[ -z "$purge" ] || [ -n "$uninstall" ] || die "--purge goes with --uninstall"
if [ -n "$uninstall" ]; then
    if dpkg-query --status aenv >/dev/null 2>&1; then dpkg "--${purge:-remove}" aenv; else say "aenv is not installed"; fi
    exit
fi
[ -d /run/systemd/system ] || die "systemd does not run here; use the container image or the quick start"
[ -z "$firecracker" ] || { [ -f "$firecracker/firecracker" ] && [ -f "$firecracker/jailer" ]; } ||
    die "$firecracker must hold firecracker and jailer"
if [ -z "$release" ]; then
    archives=("$(dirname "$0")"/aenv-*.tar.gz)
    [[ -f ${archives[0]} && ${#archives[@]} = 1 ]] || die "name a release; packaging/release.sh builds one into target/dist"
    release=${archives[0]}
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# apt reads it as an account of its own.
chmod 755 "$work"
install_node

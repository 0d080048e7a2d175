#!/usr/bin/env bash
# release.sh [--container]: builds the package, the archive and SHA256SUMS into target/dist. With --container, also the image.
#
#   AENV_REVISION          the package's revision, 1 by default
#   AENV_FIRECRACKER_DIR   a firecracker and a jailer for the image, instead of the official ones
set -euo pipefail
umask 022
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=packaging/common.sh
. "$here/common.sh"
cd "$here/.."

[[ $* =~ ^(--container)?$ ]] || die "usage: $0 [--container]"
"$here/build.sh"
version=$(target/release/aenv --version | cut -d' ' -f2)-${AENV_REVISION:-1}
dist=target/dist name=aenv-$version-x86_64 work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/$name/root

install -D -s -t "$root/usr/lib/aenv" target/release/{aenv,aenv-server,uvm-ublk-daemon} "target/$AGENT"
install "$here"/systemd/{at-shutdown,pause-waiting-guests} "$root/usr/lib/aenv/"
mkdir -p "$root"/usr/{bin,lib/modprobe.d,lib/modules-load.d,share/bash-completion/completions}
ln -s -t "$root/usr/bin" ../lib/aenv/{aenv,aenv-server,uvm-ublk-daemon}
install -D -m 644 -t "$root/usr/lib/systemd/system" "$here"/systemd/*.service
install -D -m 644 -t "$root/etc/aenv" service/aenv.toml
install -D -m 644 -t "$root/usr/share/aenv" "$here/grafana.json" examples/*.py
find docs -type f -printf '%P\n' | while read -r page; do install -D -m 644 "docs/$page" "$root/usr/share/doc/aenv/$page"; done
install -m 644 LICENSE "$root/usr/share/doc/aenv/copyright"
printf '%s\n' fuse tun ublk_drv >"$root/usr/lib/modules-load.d/aenv.conf"
echo 'options ublk_drv ublks_max=16384' >"$root/usr/lib/modprobe.d/aenv.conf"
target/release/aenv completions bash >"$root/usr/share/bash-completion/completions/aenv"

install -D -t "$root/DEBIAN" "$here"/debian/{postinst,prerm,postrm}
echo /etc/aenv/aenv.toml >"$root/DEBIAN/conffiles"
libc=$(objdump -T "$root"/usr/bin/* | grep -oP 'GLIBC_\K[0-9.]+' | sort -V | tail -n 1)
sed -e "s/\$VERSION/$version/; s/\$SIZE/$(du -sk "$root" | cut -f1)/; s/\$LIBC/$libc/" \
    -e "s/\$PREPARING/$(IFS=,; echo "${PREPARING_PACKAGES[*]}")/" "$here/debian/control" >"$root/DEBIAN/control"
(cd "$root" && find usr -type f -exec md5sum {} + >DEBIAN/md5sums)

rm -rf $dist
install -D -t $dist "$here/install.sh"
dpkg-deb --root-owner-group -Zzstd -z9 --build "$root" "$dist/aenv_${version}_amd64.deb" >/dev/null
tar -C "$work" --owner=0 --group=0 -czf "$dist/$name.tar.gz" "$name"
[ $# = 0 ] || as_root "$here/container/build.sh" "$root" "$version" "$dist/aenv-$version-container.tar"
(cd $dist && sha256sum -- * >SHA256SUMS)
say "Built in $dist:" "$(cd $dist && echo *)"

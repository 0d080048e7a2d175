#!/usr/bin/env bash
# build.sh ROOT VERSION FILE: writes the container image, for `docker load`, from the package's tree. Needs root, and no engine.
set -euo pipefail
umask 022
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=packaging/common.sh
. "$here/../common.sh"
root=$1 version=$2 file=$(realpath -m "$3") work=$(mktemp -d /var/tmp/aenv-image.XXXXXX)
trap 'rm -rf --one-file-system "$work"' EXIT
tree=$work/tree
chmod 755 "$work"

say "Building the container image"
install_packages umoci skopeo
if [ -n "${AENV_FIRECRACKER_DIR:-}" ]; then
    install -D -t "$work/firecracker" "$AENV_FIRECRACKER_DIR"/{firecracker,jailer}
else
    "$here/../firecracker.sh" "$work/firecracker"
fi
debian_tree "$tree" --variant=minbase --include=ca-certificates,curl,kmod,passwd,qemu-system-x86,tini
chroot "$tree" useradd --system --uid 990 --user-group --home-dir /nonexistent --shell /usr/sbin/nologin aenv
rm "$tree"/etc/{hostname,resolv.conf} "$tree/etc/apt/apt.conf.d/99mmdebstrap" -f
cp -r "$root"/{etc,usr} "$tree/"
install "$here/entrypoint.sh" "$tree/usr/lib/aenv/entrypoint"
# Outside the volume, so that they change with the image.
mv "$work/firecracker" "$tree/usr/lib/aenv/"
"$here/../guest.sh" "$root/usr/lib/aenv/aenv-guest-agent" "$tree/usr/lib/aenv/guest"
mkdir -p "$tree/var/cache/aenv"
cp -a "$AENV_CACHE/images" "$tree/var/cache/aenv/"

image=$work/layout:aenv
umoci init --layout "$work/layout"
umoci new --image "$image"
umoci insert --image "$image" "$tree" /
umoci config --image "$image" --config.entrypoint=/usr/bin/tini --config.entrypoint=-- --config.cmd=/usr/lib/aenv/entrypoint \
    --config.exposedports=8000/tcp --config.volume=/var/lib/aenv --config.env=PATH=/usr/sbin:/usr/bin \
    --config.env=AENV_LISTEN=0.0.0.0:8000 --config.env=AENV_GUEST_DIR=/usr/lib/aenv/guest \
    --config.env=AENV_FIRECRACKER_DIR=/usr/lib/aenv/firecracker
skopeo copy --quiet --additional-tag aenv:latest "oci:$image" "docker-archive:$file:aenv:$version"

#!/usr/bin/env bash
# firecracker.sh FOLDER: puts Firecracker's official release and its jailer there, unless they are there already.
# AENV_FIRECRACKER_URL names a mirror of the same archive; the checksum applies to it too.
set -euo pipefail
umask 022
# shellcheck source=packaging/common.sh
. "$(dirname "$0")/common.sh"

VERSION=v1.16.1
SHA256=382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6
url=${AENV_FIRECRACKER_URL:-https://github.com/firecracker-microvm/firecracker/releases/download/$VERSION/firecracker-$VERSION-x86_64.tgz}

folder=${1:?name the folder to put them in}
[ ! -x "$folder/firecracker" ] || [ ! -x "$folder/jailer" ] || exit 0
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

say "Downloading Firecracker $VERSION"
curl --fail --location --retry 3 --progress-bar --output "$work/release.tgz" "$url" ||
    die "cannot download $url; set AENV_FIRECRACKER_DIR to a folder with firecracker and jailer, or AENV_VMM=qemu"
sha256sum --check --status <<<"$SHA256  $work/release.tgz" || die "$url does not have the checksum $SHA256"
for name in firecracker jailer; do
    tar -xzOf "$work/release.tgz" "release-$VERSION-x86_64/$name-$VERSION-x86_64" >"$work/$name"
done
install -D -t "$folder" "$work"/{firecracker,jailer}

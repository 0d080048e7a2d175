#!/usr/bin/env bash
# Makes the one layer of a Debian with systemd, Docker, iptables, FUSE and tmux, for test_guests.py. Needs root.
set -euo pipefail
umask 022
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"
PACKAGES=bindfs,ca-certificates,dbus,docker-buildx,docker-cli,docker.io,ethtool,fuse3,iproute2,iptables,procps,systemd-resolved
PACKAGES+=,systemd-sysv,systemd-timesyncd,tmux,udev,xz-utils

layer() {
    say "Building the tests' image with systemd and Docker from Debian packages"
    debian_tree "$1/layer.tar" --variant=minbase --include="$PACKAGES" --dpkgopt=force-unsafe-io
    sha256sum <"$1/layer.tar" | cut -d' ' -f1 >"$1/diff-id"
    zstd -q -1 -T0 --rm "$1/layer.tar"
}

once "$AENV_CACHE/systemd-image" "$DEBIAN_SUITE $PACKAGES" layer

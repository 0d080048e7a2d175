#!/usr/bin/env bash
# prepare.sh AGENT GUEST_FOLDER FIRECRACKER_FOLDER PART...: what `aenv prepare` runs. A part that is up to date needs no network.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=packaging/common.sh
. "$here/common.sh"
agent=$1 guest=$2 firecracker=$3

[ "$(id -u)" = 0 ] || die "this needs root; use sudo"
command -v apt-get >/dev/null || die "this builds from Debian's packages, so it needs Debian or Ubuntu"
install_packages "${PREPARING_PACKAGES[@]}"
for part in "${@:4}"; do
    case $part in
    guest)
        [ -f "$agent" ] || die "there is no $agent; install the crate aenv-guest-agent too, or name it with --agent"
        bash "$here/guest.sh" "$agent" "$guest"
        ;;
    images) bash "$here/images.sh" ;;
    firecracker) bash "$here/firecracker.sh" "$firecracker" ;;
    esac
    say "Ready: $part"
done

#!/usr/bin/env bash
# build.sh [--images-only]: installs the packages that a node needs, builds its programs and makes the default images.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=packaging/common.sh
. "$here/common.sh"
cd "$here/.."

[[ $* =~ ^(--images-only)?$ ]] || die "usage: $0 [--images-only]"
[ "$(uname -sm)" = "Linux x86_64" ] || die "aenv runs on x86-64 Linux; this is $(uname -sm)"
command -v apt-get >/dev/null || die "this script installs packages with apt, so it needs Debian or Ubuntu"
command -v cargo >/dev/null || die "cargo is not on PATH; install Rust, and run this as the user who has it"

install_packages "${PREPARING_PACKAGES[@]}" build-essential libclang-dev python3-venv qemu-system-x86

if [ $# = 0 ]; then
    say "Building (the first time, this takes some minutes)"
    cargo build --release --locked --workspace --target-dir target
    # Static, because it runs in any image. Naming the target keeps the flag away from build scripts and macros.
    RUSTFLAGS="${RUSTFLAGS:-} -C target-feature=+crt-static" \
        cargo build --release --locked -p aenv-guest-agent --target x86_64-unknown-linux-gnu --target-dir target
fi
as_root "$here/guest.sh"
as_root "$here/images.sh"

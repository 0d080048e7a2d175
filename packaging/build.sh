#!/usr/bin/env bash
# Installs the packages that a node needs, builds its programs and makes the default images.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=packaging/common.sh
. "$here/common.sh"
cd "$here/.."

[ $# = 0 ] || die "usage: $0"

build_programs() {
    # Selecting the whole workspace gives the dependencies the features that the tests use, so both share one build.
    cargo build --release --locked --workspace --target-dir target --bin aenv --bin aenv-server --bin uvm-ublk-daemon
}

make_guests() {
    as_root "$here/guest.sh"
    as_root "$here/images.sh"
    # The agent is static, because it runs in any image. Naming the target keeps the flag away from build scripts and macros.
    # With a target folder of its own, this build does not wait for the other one.
    RUSTFLAGS="${RUSTFLAGS:-} -C target-feature=+crt-static" \
        cargo build --release --locked -p aenv-guest-agent --target x86_64-unknown-linux-gnu --target-dir target/agent
}

install_build_packages
say "Building the programs and the images. The first time, this takes some minutes. The guests' log is target/guests.log"
side_by_side build_programs make_guests target/guests.log

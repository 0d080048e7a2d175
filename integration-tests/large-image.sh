#!/usr/bin/env bash
# Makes the one layer of the benchmark's large image: 2 GiB of compilers and libraries, from Debian packages. Needs root.
set -euo pipefail
umask 022
# shellcheck source=integration-tests/common.sh
. "$(dirname "$0")/common.sh"
PACKAGES=build-essential,ca-certificates,clang,cmake,default-jdk-headless,git,golang-go,nodejs,rustc
PACKAGES+=,python3,python3-dev,python3-matplotlib,python3-pandas,python3-scipy,python3-sympy

# shellcheck disable=SC2016
layer() {
    say "Building the benchmark's large image from Debian packages"
    # Java's package fails without the folder for its manual pages.
    debian_tree "$1/layer.tar" --variant=minbase --include="$PACKAGES" --dpkgopt=force-unsafe-io \
        --setup-hook='mkdir -p "$1/usr/share/man/man1"'
    sha256sum <"$1/layer.tar" | cut -d' ' -f1 >"$1/diff-id"
    zstd -q -1 -T0 --rm "$1/layer.tar"
}

once "$AENV_CACHE/large-image" "$DEBIAN_SUITE $PACKAGES" layer

#!/usr/bin/env bash
# Builds the images of the two default templates, as OCI image layouts under $AENV_CACHE/images. Needs root.
# The Python requirements are a complete, pinned set, so the host's pip only downloads and resolves nothing.
set -euo pipefail
umask 022
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=packaging/common.sh
. "$here/common.sh"
images=$AENV_CACHE/images
requirements=$here/interpreter-requirements.txt
OCI=application/vnd.oci.image

# add_blob LAYOUT MEDIA_TYPE: stores standard input and prints its descriptor.
add_blob() {
    local file=$1/blobs/sha256/new digest
    mkdir -p "$1/blobs/sha256"
    cat >"$file"
    digest=$(sha256sum <"$file" | cut -d' ' -f1)
    jq -cn --arg type "$2" --arg digest "sha256:$digest" --argjson size "$(stat -c%s "$file")" \
        '{mediaType: $type, digest: $digest, size: $size}'
    mv "$file" "$1/blobs/sha256/$digest"
}

# add_layer LAYOUT TAR
add_layer() {
    echo "\"sha256:$(sha256sum <"$2" | cut -d' ' -f1)\"" >>"$1/.diff-ids"
    zstd -q -T0 <"$2" | add_blob "$1" "$OCI.layer.v1.tar+zstd" >>"$1/.layers"
    rm "$2"
}

# finish_image LAYOUT LABELS_AS_JSON
finish_image() {
    local config manifest
    config=$(jq -cs --argjson labels "$2" '{architecture: "amd64", os: "linux", rootfs: {type: "layers", diff_ids: .},
        config: {Env: ["LANG=C.UTF-8"], Labels: $labels}}' "$1/.diff-ids" | add_blob "$1" "$OCI.config.v1+json")
    manifest=$(jq -cs --arg type "$OCI.manifest.v1+json" --argjson config "$config" \
        '{schemaVersion: 2, mediaType: $type, config: $config, layers: .}' "$1/.layers" |
        add_blob "$1" "$OCI.manifest.v1+json")
    jq -c '{schemaVersion: 2, manifests: [.]}' <<<"$manifest" >"$1/index.json"
    echo '{"imageLayoutVersion":"1.0.0"}' >"$1/oci-layout"
}

# download_packages ROOT FOLDER PACKAGE...: what ROOT lacks of these, from its own sources, into FOLDER/archives.
download_packages() {
    local root=$1 folder=$2
    shift 2
    mkdir -p "$folder"/{lists,archives}/partial
    cat >"$folder/apt.conf" <<END
Dir "$root";
Dir::State::status "$root/var/lib/dpkg/status";
Dir::State::lists "$folder/lists";
Dir::Cache "$folder";
Acquire::Languages "none";
APT::Sandbox::User "root";
END
    APT_CONFIG=$folder/apt.conf apt-get -qq --error-on=any update
    APT_CONFIG=$folder/apt.conf apt-get -qq --download-only --no-install-recommends install "$@"
}

# unpack LAYOUT ROOT: the layers so far, none of which removes a file.
unpack() {
    local digest
    mkdir -p "$2/downloads"
    for digest in $(jq -r .digest "$1/.layers"); do tar -C "$2" --zstd --numeric-owner -xf "$1/blobs/${digest/://}"; done
}

# install_layer LAYOUT ROOT SCRIPT: makes a layer of what SCRIPT writes in ROOT, and removes ROOT.
install_layer() {
    touch "$2/downloads/before"
    env -i PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive chroot "$2" /bin/sh -ec "$3"
    (cd "$2" && find etc usr var/lib/dpkg -cnewer downloads/before -print0) | LC_ALL=C sort -z |
        tar -C "$2" --numeric-owner --no-recursion --null -T - -cf "$1/layer.tar"
    rm -rf --one-file-system "$2"
    add_layer "$1" "$1/layer.tar"
}

# The hooks are shell text for mmdebstrap, which passes the new root as $1. Java's and PostgreSQL's packages fail to
# install without the folders for manual pages.
# shellcheck disable=SC2016
base() {
    say "Building the image of 'base' from Debian packages"
    debian_tree "$1/layer.tar" --variant=minbase \
        --include=ca-certificates,curl,git,iproute2,less,procps,python-is-python3,python3,python3-pip,sudo \
        --customize-hook='chroot "$1" useradd --create-home --shell /bin/bash --groups sudo user' \
        --customize-hook='echo "user ALL=(ALL:ALL) NOPASSWD: ALL" >"$1/etc/sudoers.d/user"' \
        --customize-hook='chmod 440 "$1/etc/sudoers.d/user"' \
        --customize-hook='mkdir -p "$1/usr/share/man/man1" "$1/usr/share/man/man7"' \
        --customize-hook='rm "$1"/usr/lib/python3*/EXTERNALLY-MANAGED "$1/etc/hostname" "$1/etc/resolv.conf"'
    add_layer "$1" "$1/layer.tar"
    say "Adding Node and the compilers"
    local root
    root=$(realpath "$1")/root
    unpack "$1" "$root"
    download_packages "$root" "$root/downloads" g++ make nodejs npm
    install_layer "$1" "$root" 'dpkg --force-unsafe-io --install /downloads/archives/*.deb >/dev/null'
    finish_image "$1" '{}'
}

interpreter() {
    say "Building the image of 'code-interpreter-v1' from Debian packages and PyPI"
    local root version minor platforms=(--platform manylinux2014_x86_64)
    root=$(realpath "$1")/root
    cp -al "$images/base/blobs" "$1/"
    cp "$images/base"/{.layers,.diff-ids} "$1/"
    unpack "$1" "$root"
    version=$(chroot "$root" /usr/bin/python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])')
    for minor in {17..39}; do platforms+=(--platform "manylinux_2_${minor}_x86_64"); done
    python3 -m pip download --quiet --disable-pip-version-check --no-deps --only-binary=:all: \
        --python-version "$version" "${platforms[@]}" -r "$requirements" -d "$root/downloads"
    download_packages "$root" "$root/downloads" esbuild
    say "Byte-compiling $(find "$root/downloads" -name '*.whl' | wc -l) wheels"
    # Half of esbuild's package is a second copy, for browsers.
    install_layer "$1" "$root" \
        'dpkg --force-unsafe-io --path-exclude="*/esbuild-wasm/*" --install /downloads/archives/*.deb >/dev/null
        pip install --quiet --no-index --no-warn-script-location --root-user-action=ignore --ignore-installed \
            /downloads/*.whl'
    finish_image "$1" '{"aenv.interpreter": "true"}'
}

once "$images/base" "$(stamp_of "$0")" base
once "$images/code-interpreter-v1" "$(stamp_of "$requirements" "$images/base/index.json")" interpreter

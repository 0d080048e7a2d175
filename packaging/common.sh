# shellcheck shell=bash
# Shared by the scripts that prepare and run a node. Source it; it changes nothing by itself.

# Downloads and images that take minutes to make, and never change afterwards.
export AENV_CACHE=${AENV_CACHE:-/var/cache/aenv}
DEBIAN_SUITE=trixie
# Where build.sh leaves the guest agent, below the target folder.
# shellcheck disable=SC2034
AGENT=agent/x86_64-unknown-linux-gnu/release/aenv-guest-agent
# What making the guests' files and the images needs.
PREPARING_PACKAGES=(ca-certificates cpio curl debian-archive-keyring jq kmod mmdebstrap python3-pip zstd)
# What building the programs and running a node from a checkout needs besides.
BUILDING_PACKAGES=(build-essential libclang-dev python3-venv qemu-system-x86)

say() { printf '==> %s\n' "$*" >&2; }

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

# Runs a command as root, with the caller's aenv, proxy and pip settings.
as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    else
        local keep
        keep=$(compgen -e | grep -E '^(AENV_.*|AWS_.*|AZURE_.*|GOOGLE_.*|SSL_CERT_FILE|PIP_.*|.*_(proxy|PROXY)|CI)$' | paste -sd,)
        sudo --preserve-env="$keep" "$@"
    fi
}

install_packages() {
    local package missing=()
    for package; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
    done
    [ ${#missing[@]} != 0 ] || return 0
    say "Installing ${missing[*]}"
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

install_build_packages() {
    [ "$(uname -sm)" = "Linux x86_64" ] || die "aenv runs on x86-64 Linux; this is $(uname -sm)"
    command -v apt-get >/dev/null || die "this script installs packages with apt, so it needs Debian or Ubuntu"
    command -v cargo >/dev/null || die "cargo is not on PATH; install Rust, and run this as the user who has it"
    install_packages "${PREPARING_PACKAGES[@]}" "${BUILDING_PACKAGES[@]}"
}

# side_by_side FIRST SECOND LOG: runs two functions at once, and fails if either does. The second has a lower priority,
# so it uses the CPUs that the first leaves idle. Its output goes to LOG, and is shown at the end if it fails.
side_by_side() {
    mkdir -p "$(dirname "$3")"
    # If sudo wants a password, it asks here, before any other output.
    as_root true
    (
        log=$3
        trap '[ "${PIPESTATUS[0]}" = 0 ] || cat "$log" >&2' EXIT
        # No data flows through this pipeline. Unlike a background job, it lets Ctrl-C stop both functions.
        { renice 10 $BASHPID >/dev/null || true; "$2"; } >"$log" 2>&1 | "$1"
    )
}

# debian_tree TARGET [OPTION...]: a minimal Debian as a folder or a tar file, signatures checked.
debian_tree() {
    local target=$1
    shift
    mmdebstrap --keyring=/usr/share/keyrings/debian-archive-keyring.gpg --architectures=amd64 \
        --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-include=/usr/share/doc/*/copyright' \
        "$@" "$DEBIAN_SUITE" "$target" ${AENV_DEBIAN_MIRROR:+"$AENV_DEBIAN_MIRROR"}
}

# once TARGET STAMP COMMAND...: has COMMAND fill the folder named by its added last argument, unless TARGET was
# already made for this STAMP. An interrupted run leaves no TARGET that looks finished.
once() {
    local target=$1 stamp=$2
    shift 2
    [ "$(cat "$target/.stamp" 2>/dev/null)" != "$stamp" ] || return 0
    local partial
    partial=$(dirname "$target")/.$(basename "$target").partial
    rm -rf --one-file-system "$partial"
    mkdir -p "$partial"
    "$@" "$partial"
    printf '%s\n' "$stamp" >"$partial/.stamp"
    rm -rf --one-file-system "$target"
    mv "$partial" "$target"
}

# A stamp for `once` that changes with the content of these files.
stamp_of() { cat "$@" | sha256sum | cut -c1-32; }

# python_env REQUIREMENTS FOLDER
python_env() {
    python3 -m venv "$2"
    "$2/bin/python" -m pip install --quiet --disable-pip-version-check -r "$1"
}

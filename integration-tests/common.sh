# shellcheck shell=bash
# Shared by the test scripts. Source it.

tests=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
repo=$(dirname "$tests")
# shellcheck source=packaging/common.sh
. "$repo/packaging/common.sh"

SEAWEEDFS=$AENV_CACHE/seaweedfs
GRPCURL=$AENV_CACHE/grpcurl
KUBERNETES=$AENV_CACHE/kubernetes
RUBLK=$repo/target/peers/bin/rublk

# exec_xtask ARGUMENT...: builds xtask and replaces this shell with it. `cargo run` would pass variables on to the builds
# that xtask starts, and some build scripts run again whenever those change.
exec_xtask() {
    cd "$repo" || exit
    command -v cargo >/dev/null || die "cargo is not on PATH; install Rust, and run this as the user who has it"
    command -v cc >/dev/null || install_packages build-essential
    cargo build --quiet --release --locked --package xtask --target-dir target
    exec target/release/xtask "$@"
}

# Names the S3 server of the tests in AENV_WEED, and fails if there is none.
find_weed() {
    AENV_WEED=${AENV_WEED:-$(PATH=$SEAWEEDFS/bin:$PATH command -v weed)} && export AENV_WEED
}

s3_untested() {
    say "!!! S3 IS NOT TESTED: there is no SeaweedFS. Put micromamba on PATH, or name a weed program in AENV_WEED !!!"
}

# Names the gRPC client of the tests in AENV_GRPCURL, and fails if there is none.
find_grpcurl() {
    AENV_GRPCURL=${AENV_GRPCURL:-$(PATH=$GRPCURL/bin:$PATH command -v grpcurl)} && export AENV_GRPCURL
}

grpc_untested() {
    say "!!! gRPC IS NOT TESTED: there is no grpcurl. Put it or micromamba on PATH, or name it in AENV_GRPCURL !!!"
}

# Names the folder with etcd, kube-apiserver and kubectl in AENV_KUBERNETES, and fails if there is none.
find_kubernetes() {
    AENV_KUBERNETES=${AENV_KUBERNETES:-$KUBERNETES/bin}
    [ -x "$AENV_KUBERNETES/kube-apiserver" ] && export AENV_KUBERNETES
}

# offline UID COMMAND...: runs COMMAND as that user, with mounts of its own and a network that has only loopback.
offline() {
    local name kept=()
    for name in HOME PATH CARGO_HOME RUSTUP_HOME RUSTUP_TOOLCHAIN RUSTFLAGS; do
        [ ! -v $name ] || kept+=("$name=${!name}")
    done
    as_root unshare --net --mount sh -c 'ip link set lo up && exec "$@"' sh \
        setpriv --reuid "$1" --regid "$(id -g "$1")" --init-groups \
        env --unset={{http,https,all}_proxy,{HTTP,HTTPS,ALL}_PROXY} "${kept[@]}" "${@:2}"
}

# isolate ARGUMENT...: runs the calling script again as root, with mounts of its own and a network that has only
# loopback. In that second run it returns, with an empty folder in $scratch.
isolate() {
    if [ -z "${AENV_ISOLATED:-}" ]; then
        find_weed || s3_untested
        find_grpcurl || grpc_untested
        find_kubernetes || say "!!! THE CLUSTER IS NOT TESTED: put micromamba on PATH, or set AENV_KUBERNETES !!!"
        as_root env PATH="$PATH:/usr/sbin:/sbin" AENV_ISOLATED=1 unshare --net --mount "$0" "$@"
        exit
    fi
    unset AENV_ISOLATED "${!E2B_@}" {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
    # A test node is none of the operator's, whatever the shell says.
    unset AENV_HOME AENV_RUN_DIR AENV_LISTEN AENV_USER AENV_DOMAIN AENV_STORE AENV_CACHE_MB AENV_FETCH_TIMEOUT \
        AENV_IMAGE_METADATA_KEY AENV_INSECURE_REGISTRIES AENV_DOCKER_CONFIG AENV_BUILD_STEP_TIMEOUT "${!AWS_@}" \
        "${!AZURE_@}" "${!GOOGLE_@}" AENV_CLOSED AENV_HOST_ADDRESSES AENV_PRIVATE_REGISTRIES AENV_REGISTRY_MIRRORS \
        AENV_CONFIG AENV_OTLP_ENDPOINT AENV_OPEN AENV_TLS_CERT AENV_TLS_KEY AENV_REQUIRE_TLS
    umask 022
    ip link set lo up
    scratch=$(mktemp -d /var/tmp/aenv-test.XXXXXX)
    chmod 755 "$scratch"
    export XDG_CONFIG_HOME=$scratch/config DOCKER_CONFIG=$scratch/docker
    trap 'exit 130' INT TERM
}

# A node's home with both default templates built. Converting their images in the lab would take ten minutes.
first_start() {
    local status=0
    local -x AENV_HOME=$1 AENV_RUN_DIR=$scratch/first AENV_USER=nobody AENV_VMM=qemu AENV_DISKS=fuse AENV_ALLOW_EMULATION=true
    "$repo/packaging/node.sh" install "$repo/target"
    "$repo/packaging/node.sh" start || status=$?
    # Or every test node would begin by uploading them.
    while [ $status = 0 ] && [ "$(sed 's/^/X-API-Key: /' "$1/server/api-key" | curl -fs -H @- http://127.0.0.1:8000/node |
        jq .store.pendingRecords)" != 0 ]; do
        [ $SECONDS -lt 1800 ] || status=1
        sleep 0.5
    done
    "$repo/packaging/node.sh" stop
    rm -r "$1/log" "$1/server/api-key"
    return "$status"
}

# stage FOLDER_AS_THE_NODE_SEES_IT SETTING...: puts into $scratch/node all that a test node runs from, with a script
# `run` that gives a command the node's settings and the test programs.
stage() {
    local node=$scratch/node seen=$1
    shift
    mkdir -p "$node/bin"
    cp -r "$repo/packaging" "$node/"
    cp "$repo"/target/release/{aenv,aenv-baselines} "$node/bin/"
    [ ! -e "$RUBLK" ] || cp "$RUBLK" "$node/bin/"
    [ ! -e "$repo/target/node-tests" ] || cp "$repo/target/node-tests" "$node/bin/"
    once "$AENV_CACHE/test-node" "$(stamp_of "$repo"/target/release/{aenv-server,uvm-ublk-daemon} "$repo/packaging/guest.sh" \
        "$repo/target/$AGENT" "$AENV_CACHE"/images/*/index.json)" first_start
    cp -a "$AENV_CACHE/test-node" "$node/home"
    cp -a "$AENV_CACHE/images" "$node/"
    # The certificate and key of the tests' mock servers, and all that the node trusts.
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=example.test -keyout - -out - \
        -addext 'subjectAltName=DNS:*.example.test' -addext basicConstraints=CA:FALSE >"$node/mocks.pem" 2>/dev/null
    {
        echo '#!/bin/bash'
        printf 'export %q\n' "AENV_HOME=$seen/home" "AENV_RUN_DIR=$seen/sockets" AENV_USER=nobody \
            "AENV_POOL_SIZE=${AENV_POOL_SIZE:-0}" "AENV_CONSOLE_DIR=$seen/consoles" \
            AENV_MIN_PAUSED_RETENTION=1 "SSL_CERT_FILE=$seen/mocks.pem" \
            AENV_OPEN=trainer.internal=127.0.0.1:18001,10.9.0.3:80,registry.internal=127.0.0.1:5000 \
            AENV_PRIVATE_REGISTRIES=127.0.0.1 AENV_REGISTRY_MIRRORS=127.0.0.1:18004=127.0.0.1:5000/mirrored \
            AWS_ENDPOINT_URL_ECR=http://127.0.0.1:18003 \
            "AENV_IMAGES_DIR=$seen/images" "AENV_NODE_SCRIPT=$seen/packaging/node.sh" "$@"
        # shellcheck disable=SC2016
        printf 'PATH=%q:$PATH exec "$@"\n' "$seen/bin:$seen/packaging"
    } >"$node/run"
    chmod +x "$node/run"
}

# Copies the last output of the test node's VMs to target/consoles. Some tests end a VMM on purpose.
keep_consoles() {
    local consoles_kept=$repo/target/consoles/${scratch##*.}
    # shellcheck disable=SC2016
    "$AENV_ON_NODE" sh -c 'test -d "$AENV_CONSOLE_DIR"' </dev/null || return 0
    mkdir -p "$consoles_kept"
    # shellcheck disable=SC2016
    "$AENV_ON_NODE" sh -c 'tar -C "$AENV_CONSOLE_DIR" -c .' </dev/null | tar -C "$consoles_kept" -x || true
    chown -R --reference="$repo" "$repo/target/consoles"
    say "The last output of VMs that printed anything or ended unasked is in $consoles_kept"
}

# with_node COMMAND...: starts the node through $AENV_ON_NODE, and runs COMMAND with the SDKs pointed at it.
with_node() {
    "$AENV_ON_NODE" node.sh start || return
    # shellcheck disable=SC2016
    "$AENV_ON_NODE" sh -c 'cat "$AENV_HOME/server/api-key"' </dev/null | "$repo/target/release/aenv" auth
    eval "$("$repo/target/release/aenv" env)"
    local status=0
    PATH=$repo/target/release:$PATH "$@" || status=$?
    keep_consoles
    [ $status != 0 ] || return 0
    # shellcheck disable=SC2016
    "$AENV_ON_NODE" sh -c 'tail -n 30 "$AENV_HOME"/log/*' >&2
    return "$status"
}

#!/usr/bin/env bash
# run.sh [SECONDS] [TARGET...]: fuzzes each target, by default all for a minute. Needs a nightly Rust and cargo-fuzz.
set -euo pipefail
cd "$(dirname "$0")/.."
seconds=${1:-60} targets=("${@:2}")
[ ${#targets[@]} != 0 ] || mapfile -t targets < <(cargo +nightly fuzz list)
for target in "${targets[@]}"; do
    mkdir -p "target/fuzz/corpus/$target"
    # No input here is near the size of one such allocation.
    cargo +nightly fuzz run --features libfuzzer --target-dir target/fuzz --codegen-units 16 "$target" \
        "target/fuzz/corpus/$target" -- \
        -max_total_time="$seconds" -timeout=20 -malloc_limit_mb=64 -verbosity=0 -print_final_stats=1
done

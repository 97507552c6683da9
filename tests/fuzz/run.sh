#!/usr/bin/env bash
# run.sh SECONDS  Runs libFuzzer on each of targets.rs for that long. These are cargo-fuzz's
# coverage flags, without its sanitizer, which needs a nightly compiler and unsafe code to watch.
set -euo pipefail
cd "$(dirname "$0")"
host="$(rustc -vV | sed -n 's/^host: //p')"
RUSTFLAGS="--cfg fuzzing -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table
    -Cllvm-args=-sanitizer-coverage-trace-compares"
RUSTFLAGS="${RUSTFLAGS//$'\n'/}" cargo build --release --target "$host" --target-dir target --example fuzz

mkdir -p artifacts
for name in $(grep -A1 -E '^    \(' targets.rs | grep -oE '^ +\(?"[a-z]+",' | tr -dc 'a-z\n'); do
    mkdir -p "corpus/$name"
    TARGET="$name" "target/$host/release/examples/fuzz" "corpus/$name" -max_total_time="$1" \
        -timeout=20 -artifact_prefix="artifacts/$name-" 2>artifacts/log || { tail -n 40 artifacts/log; exit 1; }
    echo "$name: $(tail -n 1 artifacts/log)"
done

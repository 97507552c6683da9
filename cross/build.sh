#!/usr/bin/env bash
# build.sh ARCH...  Builds dist/edge-kube-proxy-ARCH, a static musl binary, for each of
# aarch64, armv7 and x86_64 that is named.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=cross/tools.sh
. cross/tools.sh

ZIG=0.17.1
ZIGBUILD=0.24.1

has_container_engine() { docker info >/dev/null 2>&1 || podman info >/dev/null 2>&1; }

build_with_cross() {
    have cross || cargo install --locked cross
    CROSS_CONFIG=cross/Cross.toml cross build --locked --release --target "$1"
}

# zig is the C compiler for ring, the linker, and the source of musl.
build_with_zig() {
    local target="$1" venv="$CACHE/zig-$ZIG" version sources
    if [ ! -x "$venv/bin/cargo-zigbuild" ]; then
        say "installing zig $ZIG"
        python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
        python3 -m venv "$venv"
        "$venv/bin/pip" install -q "ziglang==$ZIG" "cargo-zigbuild==$ZIGBUILD"
    fi
    local PATH="$venv/bin:$PATH" trim="'-Clink-arg=-Wl,-T,$PWD/cross/no-unwind.ld'"
    if [ -d "$(rustc --print target-libdir --target "$target")" ] ||
        rustup target add "$target" >/dev/null 2>&1; then
        cargo zigbuild --locked --release --target "$target" --config "target.$target.rustflags=[$trim]"
        return
    fi
    # No prebuilt standard library can be had, so build that too. Only this route is unstable.
    version="$(rustc --version | cut -d' ' -f2)"
    sources="$CACHE/rust-src-$version"
    conda_install "$sources" --no-deps "rust-src=$version" ||
        die "building for $target needs Docker or Podman, 'rustup target add', or micromamba"
    RUSTC_BOOTSTRAP=1 __CARGO_TESTS_ONLY_SRC_ROOT="$sources/lib/rustlib/src/rust/library" \
        cargo zigbuild --locked --release --target "$target" -Zbuild-std=std,panic_abort \
        -Zbuild-std-features= --config "target.$target.rustflags=[$trim,'-Clink-self-contained=no']"
}

mkdir -p dist
for arch in "$@"; do
    case "$arch" in
        aarch64 | x86_64) target="$arch-unknown-linux-musl" ;;
        armv7) target=armv7-unknown-linux-musleabihf ;;
        *) die "unknown architecture $arch; choose aarch64, armv7 or x86_64" ;;
    esac
    if has_container_engine; then build_with_cross "$target"; else build_with_zig "$target"; fi
    install -m 755 "${CARGO_TARGET_DIR:-target}/$target/release/edge-kube-proxy" \
        "dist/edge-kube-proxy-$arch"
done

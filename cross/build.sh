#!/usr/bin/env bash
# build.sh ARCH...  Builds dist/edge-kube-proxy-ARCH, a static musl binary, for each of
# aarch64, armv7 and x86_64 that is named.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=cross/tools.sh
. cross/tools.sh

ZIG=0.17.1
ZIGBUILD=0.24.1

CROSS=0.2.5
TARGET_DIR="${CARGO_TARGET_DIR:-target}"

# The linker runs in this folder, in a container too.
trim_flag="'-Clink-arg=-Wl,-T,cross/no-unwind.ld'"

has_target() {
    [ -d "$(rustc --print target-libdir --target "$1")" ] || rustup target add "$1" >/dev/null 2>&1
}

# cross mounts the host's toolchain into an x86-64 image, and cannot install one on an ARM host.
can_use_cross() {
    [ "$(uname -m)" = x86_64 ] && have rustup &&
        { docker info >/dev/null 2>&1 || podman info >/dev/null 2>&1; }
}

# build_with_cross TARGET FOLDER
build_with_cross() {
    have cross || cargo install --locked "cross@$CROSS" || return
    has_target "$1" || return
    # cross takes docker if that is installed, even when only podman answers.
    docker info >/dev/null 2>&1 || export CROSS_CONTAINER_ENGINE="${CROSS_CONTAINER_ENGINE:-podman}"
    # As a custom toolchain, ours gets no components added that the build does not need.
    PATH="$PWD/cross/shim:$PATH" CROSS_CUSTOM_TOOLCHAIN=1 CROSS_CONFIG=cross/Cross.toml CARGO_TARGET_DIR="$2" \
        cross build --locked --release --target "$1" --features no-unwind \
        --config "target.$1.rustflags=[$trim_flag]"
}

# build_with_zig TARGET  Sets `built` to the folder that it has built in.
# zig is the C compiler for ring, the linker, and the source of musl.
build_with_zig() {
    local target="$1" venv="$CACHE/zig-$ZIG" version sources
    if [ ! -x "$venv/bin/cargo-zigbuild" ]; then
        say "installing zig $ZIG"
        python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
        python3 -m venv "$venv"
        "$venv/bin/pip" install -q "ziglang==$ZIG" "cargo-zigbuild==$ZIGBUILD"
    fi
    local PATH="$venv/bin:$PATH"
    if has_target "$target"; then
        built="$TARGET_DIR"
        cargo zigbuild --locked --release --target "$target" --features no-unwind \
            --config "target.$target.rustflags=[$trim_flag]"
        return
    fi
    # No prebuilt standard library can be had, so build that too. Only this route is unstable.
    version="$(rustc --version | cut -d' ' -f2)"
    sources="$CACHE/rust-src-$version"
    conda_install "$sources" --no-deps "rust-src=$version" ||
        die "building for $target needs Docker or Podman, 'rustup target add', or micromamba"
    # Some build scripts run again whenever RUSTC_BOOTSTRAP changes. In a shared folder, each route
    # would make the other build and link everything anew.
    built="$TARGET_DIR/with-std"
    CARGO_TARGET_DIR="$built" RUSTC_BOOTSTRAP=1 __CARGO_TESTS_ONLY_SRC_ROOT="$sources/lib/rustlib/src/rust/library" \
        cargo zigbuild --locked --release --target "$target" -Zbuild-std=std,panic_abort \
        -Zbuild-std-features= --config "target.$target.rustflags=[$trim_flag,'-Clink-self-contained=no']"
}

mkdir -p dist
for arch in "$@"; do
    case "$arch" in
        aarch64 | x86_64) target="$arch-unknown-linux-musl" ;;
        armv7) target=armv7-unknown-linux-musleabihf ;;
        *) die "unknown architecture $arch; choose aarch64, armv7 or x86_64" ;;
    esac
    # Build scripts are linked against the C library of the host or the image that made them, so
    # each of those has a folder of its own.
    built="$TARGET_DIR/cross/$arch"
    if ! can_use_cross; then
        build_with_zig "$target"
    elif ! build_with_cross "$target" "$built"; then
        say "cross failed for $arch; building with zig instead"
        build_with_zig "$target"
    fi
    install -m 755 "$built/$target/release/edge-kube-proxy" "dist/edge-kube-proxy-$arch"
done

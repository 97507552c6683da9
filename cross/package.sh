#!/usr/bin/env bash
# package.sh ARCH...  Makes a tarball and a .deb of each binary in dist/, and dist/SHA256SUMS.
set -euo pipefail
cd "$(dirname "$0")/.."
umask 022

version="$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml | head -n 1)"
SOURCE_DATE_EPOCH="${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}"
export SOURCE_DATE_EPOCH
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT

tarball() {
    local name="edge-kube-proxy-$version-$1"
    mkdir -p "$work/$name/cross"
    cp -r README.md LICENSE docs kernel-config "$work/$name"
    cp -r cross/package "$work/$name/cross"
    rm -r "$work/$name/cross/package/debian"
    cp "dist/edge-kube-proxy-$1" "$work/$name/edge-kube-proxy"
    ln -s cross/package/install.sh "$work/$name/install.sh"
    tar -C "$work" --sort=name --owner=0 --group=0 --mtime="@$SOURCE_DATE_EPOCH" \
        -czf "dist/$name.tar.gz" "$name"
}

deb() {
    local root="$work/deb-$1" arch
    case "$1" in aarch64) arch=arm64 ;; armv7) arch=armhf ;; x86_64) arch=amd64 ;; esac
    DESTDIR="$root" PREFIX=/usr UNITDIR=/lib/systemd/system \
        cross/package/install.sh "dist/edge-kube-proxy-$1"
    gzip -9n "$root/usr/share/man/man8/edge-kube-proxy.8"
    mv "$root"/usr/share/doc/edge-kube-proxy/{LICENSE,copyright}
    install -D -m 755 -t "$root/DEBIAN" cross/package/debian/{postinst,prerm,postrm}
    sed "s/@VERSION@/$version/; s/@ARCH@/$arch/; s/@SIZE@/$(du -sk "$root" | cut -f1)/" \
        cross/package/debian/control >"$root/DEBIAN/control"
    echo /etc/default/edge-kube-proxy >"$root/DEBIAN/conffiles"
    # gzip, because the dpkg of Ubuntu 16.04 knows neither zstd nor an xz control file.
    dpkg-deb --root-owner-group -Zgzip --build "$root" "dist/edge-kube-proxy_${version}_$arch.deb" >/dev/null
}

for arch in "$@"; do
    tarball "$arch"
    if command -v dpkg-deb >/dev/null; then deb "$arch"; else echo "no dpkg-deb, so no .deb" >&2; fi
done
(cd dist && sha256sum edge-kube-proxy* >SHA256SUMS)

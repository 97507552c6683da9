#!/usr/bin/env bash
# image.sh ARCH...  Makes one OCI archive in dist/, with an image around each of these binaries.
set -euo pipefail
shopt -s inherit_errexit
cd "$(dirname "$0")/.."
umask 022
# shellcheck source=cross/tools.sh
. cross/tools.sh
# shellcheck source=cross/oci.sh
. cross/oci.sh

MOST_BYTES=15000000
version="$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml | head -n 1)"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT

# add_licences FROM ROOT  Those of Debian's packages, with the versions that name their sources.
add_licences() {
    local docs="$2/usr/share/doc" dir
    install -D -m 644 LICENSE "$docs/edge-kube-proxy/LICENSE"
    install -D -m 644 -t "$2/usr/share/common-licenses" "$1"/usr/share/common-licenses/{,L}GPL-?*
    echo "The sources of these Debian packages are in Debian's archive, under these versions:" >"$docs/SOURCES"
    for dir in "$1"/usr/share/doc/*; do
        [[ ${dir##*/} != @(base-files|*awk) ]] || continue
        install -D -m 644 -t "$docs/${dir##*/}" "$dir/copyright"
        zcat "$dir"/changelog*.gz | sed -n '1s/) .*/)/p'
    done | sort -u >>"$docs/SOURCES"
}

images=()
for arch in "$@"; do
    root="$work/$arch" packages="$(unpacked "$arch" iptables,busybox,base-files)"
    install -D "dist/edge-kube-proxy-$arch" "$root/usr/local/bin/edge-kube-proxy"
    ln -s edge-kube-proxy "$root/usr/local/bin/kube-proxy"
    add_iptables "$packages" "$root"
    # kmod's modprobe would bring 5 MB of OpenSSL.
    install "$packages/bin/busybox" "$root/usr/sbin/modprobe"
    add_libraries "$packages" "$root"
    add_licences "$packages" "$root"
    mkdir -p "$root"/{etc,run,var/lib/edge-kube-proxy}

    bytes="$(steady_tar "$root" | wc -c)"
    say "the image for $arch is $bytes bytes unpacked"
    [ "$bytes" -le $MOST_BYTES ] || die "that is more than $MOST_BYTES"
    images+=("$(add_image "$work/layout" "$arch" "$root" '"Entrypoint":["/usr/local/bin/kube-proxy"],
        "Env":["PATH=/usr/local/bin:/usr/sbin"],"Labels":{"org.opencontainers.image.version":"'"$version"'"}')")
done
write_archive "$work/layout" "localhost/edge-kube-proxy:$version" "dist/edge-kube-proxy-$version-image.tar" "${images[@]}"
(cd dist && sha256sum edge-kube-proxy* >SHA256SUMS)

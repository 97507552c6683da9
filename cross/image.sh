#!/usr/bin/env bash
# image.sh ARCH...  Makes two OCI archives in dist/, each with an image around each of these
# binaries: one with iptables, and one of the binary alone, which serves through native nftables.
set -euo pipefail
shopt -s inherit_errexit
cd "$(dirname "$0")/.."
umask 022
# shellcheck source=cross/tools.sh
. cross/tools.sh
# shellcheck source=cross/oci.sh
. cross/oci.sh

# These catch a library or a file that gets in by mistake. The binary itself varies with the toolchain.
MOST_BYTES=15000000
MOST_BARE_BYTES=4500000
version="$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml | head -n 1)"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT

# add_licences FROM ROOT  Those of Debian's packages, with the versions that name their sources.
add_licences() {
    local docs="$2/usr/share/doc" dir
    install -D -m 644 -t "$2/usr/share/common-licenses" "$1"/usr/share/common-licenses/{,L}GPL-?*
    echo "The sources of these Debian packages are in Debian's archive, under these versions:" >"$docs/SOURCES"
    for dir in "$1"/usr/share/doc/*; do
        [[ ${dir##*/} != @(base-files|*awk) ]] || continue
        install -D -m 644 -t "$docs/${dir##*/}" "$dir/copyright"
        zcat "$dir"/changelog*.gz | sed -n '1s/) .*/)/p'
    done | sort -u >>"$docs/SOURCES"
}

# pack ARCH ROOT MOST_BYTES LAYOUT  Prints the image's descriptor.
pack() {
    local bytes
    bytes="$(steady_tar "$2" | wc -c)"
    say "the $4 image for $1 is $bytes bytes unpacked"
    [ "$bytes" -le "$3" ] || die "that is more than $3"
    add_image "$work/$4" "$1" "$2" '"Entrypoint":["/usr/local/bin/kube-proxy"],
        "Env":["PATH=/usr/local/bin:/usr/sbin"],"Labels":{"org.opencontainers.image.version":"'"$version"'"}'
}

images=() bare_images=()
for arch in "$@"; do
    root="$work/$arch" packages="$(unpacked "$arch" iptables,busybox,base-files)"
    install -D "dist/edge-kube-proxy-$arch" "$root/usr/local/bin/edge-kube-proxy"
    ln -s edge-kube-proxy "$root/usr/local/bin/kube-proxy"
    install -D -m 644 LICENSE "$root/usr/share/doc/edge-kube-proxy/LICENSE"
    mkdir -p "$root"/{etc,run,var/lib/edge-kube-proxy}
    bare_images+=("$(pack "$arch" "$root" $MOST_BARE_BYTES bare)")

    add_iptables "$packages" "$root"
    # kmod's modprobe would bring 5 MB of OpenSSL.
    install "$packages/bin/busybox" "$root/usr/sbin/modprobe"
    add_libraries "$packages" "$root"
    add_licences "$packages" "$root"
    images+=("$(pack "$arch" "$root" $MOST_BYTES full)")
done
name="localhost/edge-kube-proxy:$version" file="dist/edge-kube-proxy-$version-image"
write_archive "$work/full" "$name" "$file.tar" "${images[@]}"
write_archive "$work/bare" "$name-nftables" "$file-nftables.tar" "${bare_images[@]}"
(cd dist && sha256sum edge-kube-proxy* >SHA256SUMS)

#!/usr/bin/env bash
# parts.sh  Prints a folder with the nodes' root file system, and the images that their
# pods run. The packages are only unpacked, so no service is installed on this machine.
set -euo pipefail
shopt -s inherit_errexit
cd "$(dirname "$0")/../.."
umask 022
# shellcheck source=cross/tools.sh
. cross/tools.sh
# shellcheck source=cross/oci.sh
. cross/oci.sh

PACKAGES=systemd,containerd,runc,containernetworking-plugins,iptables,iproute2,busybox-static
PACKAGES+=,dnsmasq-base,dash,coreutils,util-linux,mount,sed,grep,tar,gzip,jq
arch="$(uname -m)"
kube_proxy="$CACHE/kubernetes-1.34.3/bin/kube-proxy"
parts="$CACHE/cluster-$(cat tests/cluster/parts.sh cross/oci.sh | cksum | cut -d' ' -f1)"
echo "$parts"
[ ! -d "$parts" ] || exit 0
packages="$(unpacked "$arch" "$PACKAGES")"
work="$parts.part"
rm -rf "$work" && mkdir "$work"
cp -al "$packages" "$work/root"
mkdir -p "$work"/root/{proc,sys,dev,run,tmp,opt,mnt,usr/local,lib/modules}

# pack NAME TAG CONFIG
pack() {
    add_libraries "$packages" "$work/$1"
    write_archive "$work/$1.layout" "localhost/$1:$2" "$work/$1.tar" \
        "$(add_image "$work/$1.layout" "$arch" "$work/$1" "\"Env\":[\"PATH=/usr/sbin:/bin\"]$3")"
    rm -r "${work:?}/$1" "$work/$1.layout"
}

# This one is the pause image too.
install -D -t "$work/tools/bin" "$packages/bin/busybox" "$packages/usr/sbin/dnsmasq"
for name in sh sleep httpd hostname; do ln -s busybox "$work/tools/bin/$name"; done
mkdir "$work/tools/etc" && echo 'root:x:0:0::/:/bin/sh' >"$work/tools/etc/passwd"
pack tools 1 ',"Cmd":["sleep","1000000"]'

# Like the official image, this one has plain names for the backend that kubelet has marked.
install -D -t "$work/kube-proxy/usr/local/bin" "$kube_proxy"
add_iptables "$packages" "$work/kube-proxy"
install -D -t "$work/kube-proxy/bin" "$packages/bin/busybox"
for name in sh grep; do ln -s busybox "$work/kube-proxy/bin/$name"; done
cat >"$work/kube-proxy/usr/sbin/wrapper" <<'END'
#!/bin/sh
backend=nft
! iptables-legacy-save | grep -q KUBE-IPTABLES-HINT || backend=legacy
exec "xtables-$backend-multi" "${0##*/}" "$@"
END
chmod +x "$work/kube-proxy/usr/sbin/wrapper"
for name in ip{,6}tables{,-save,-restore}; do ln -s wrapper "$work/kube-proxy/usr/sbin/$name"; done
pack kube-proxy v1.34.3 ""
mv "$work" "$parts"

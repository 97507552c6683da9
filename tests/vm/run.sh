#!/usr/bin/env bash
# run.sh NAME...  Boots Debian's arm64 kernel once for each named line of `boards`, without that
# board's modules, and runs `packets.sh` in it. `systemd` runs `systemd.sh` instead; `all` is both.
set -euo pipefail
cd "$(dirname "$0")/../.."
# shellcheck source=cross/tools.sh
. cross/tools.sh

PACKAGES=linux-image-arm64,iptables,iproute2,kmod,busybox-static,systemd,dpkg,dash,coreutils
BASE="$CACHE/vm-$(echo "$PACKAGES" | cksum | cut -d' ' -f1)"

install_qemu() {
    have qemu-system-aarch64 && return
    apt_install qemu-system-arm 2>/dev/null && return
    # Where qemu-utils came from backports, the emulator must too.
    local suite mirror list="$CACHE/backports.list"
    suite="$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)-backports"
    # shellcheck disable=SC2016
    mirror="$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' "Codename: ${suite%-*}" | head -n 1)"
    echo "deb $mirror $suite main" >"$list"
    as_root apt-get update -qq -o "Dir::Etc::SourceList=$list" || true
    as_root apt-get install -y -qq --no-install-recommends --no-remove \
        -o "Dir::Etc::SourceList=$list" -t "$suite" qemu-system-arm >/dev/null
}

# Unpacks the packages without running any ARM code, and so does their scripts' work by hand.
build_base() {
    [ ! -e "$BASE/initrd" ] || return 0
    need mmdebstrap:mmdebstrap cpio:cpio depmod:kmod
    say "building the VM's root file system"
    local root="$BASE/root" modules
    rm -rf "$BASE" && mkdir -p "$BASE"
    mmdebstrap --quiet --variant=extract --arch=arm64 --include="$PACKAGES" bookworm "$root"
    mv "$root"/boot/vmlinuz-* "$BASE/kernel"
    modules="$(echo "$root"/lib/modules/*)"
    mv "$modules/kernel/drivers/net/veth.ko" "$modules/kernel/net"
    rm -rf "$modules"/kernel/{drivers,fs,sound,net/{wireless,mac80211,bluetooth,sunrpc}} \
        "$root"/usr/share/{doc,locale,man} "$root"/usr/lib/linux-image-* "$root"/boot/System.map-*
    depmod -b "$root" "${modules##*/}"
    mkdir -p "$root"/{proc,sys,run,tmp,dev,var/log,var/lib/dpkg/{info,updates}}
    touch "$root/var/lib/dpkg/status"
    echo 'root:x:0:0::/:/bin/sh' >"$root/etc/passwd"
    echo 'root:x:0:' >"$root/etc/group"
    echo 0123456789abcdef0123456789abcdef >"$root/etc/machine-id"
    (cd "$root" && find . | cpio --quiet -o -H newc -R 0:0) >"$BASE/initrd.part"
    rm -rf "$root"
    mv "$BASE/initrd.part" "$BASE/initrd"
}

# boot NAME  The kernel unpacks a second archive over the first.
boot() {
    local work="$SCRATCH/$1" options=""
    [ "$1" != no-ipv6 ] || options=ipv6.disable=1
    mkdir -p "$work/lab"
    cp tests/vm/{boards,init.sh,node.sh,packets.sh,systemd.sh,objects.yaml} "$work/lab"
    cp dist/edge-kube-proxy-aarch64 "$work/lab/edge-kube-proxy"
    [ "$1" != systemd ] || cp dist/edge-kube-proxy_*_arm64.deb "$work/lab/package.deb"
    { cat "$BASE/initrd" && (cd "$work" && find lab | cpio --quiet -o -H newc -R 0:0); } >"$work/initrd"
    timeout 900 qemu-system-aarch64 -M virt -cpu cortex-a57 -m 1024 -nographic -nic none -no-reboot \
        -kernel "$BASE/kernel" -initrd "$work/initrd" \
        -append "console=ttyAMA0 quiet panic=-1 rdinit=/lab/init.sh board=$1 $options" </dev/null |
        sed -u 's/\r//' | tee "$work/log" | grep --line-buffered -v -e 'reboot: Power down' -e 'prefer different parity' -e '^$' || true
    grep -qx "PASS $1" "$work/log" || die "the VM test failed for $1"
    rm -rf "$work"
}

names=("$@")
[ "$*" != all ] || mapfile -t names < <(awk '!/^#/ {print $1}' tests/vm/boards; echo systemd)
install_qemu
build_base
need cpio:cpio
SCRATCH="$(mktemp -d)"
trap 'rm -rf "$SCRATCH"' EXIT
for name in "${names[@]}"; do boot "$name"; done

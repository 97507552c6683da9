#!/usr/bin/env bash
# run.sh NAME...  Boots a VM for each name, and runs `packets.sh` in it.
#   a line of `boards`   Debian's kernel, without that board's modules
#   systemd              runs `systemd.sh` instead
#   ipvs                 runs `ipvs.sh` instead
#   all                  all of the above
#   own                  KERNEL, MODULES and IPTABLES; Debian's stand in for those not given
# BINARY names the static binary under test. The VM is arm64, unless KERNEL or BINARY is x86-64 or the board armv7-kernel;
# `run.sh --arch` prints which.
set -euo pipefail
shopt -s inherit_errexit
for name in KERNEL MODULES IPTABLES BINARY; do
    [ -z "${!name:-}" ] || declare "$name=$(realpath -ms "${!name}")"
done
cd "$(dirname "$0")/../.."
# shellcheck source=cross/tools.sh
. cross/tools.sh
# shellcheck source=tests/vm/images.sh
. tests/vm/images.sh

install_qemu() {
    local package=qemu-system-arm suite mirror list="$CACHE/backports.list"
    [ "$arch" = aarch64 ] || package=qemu-system-x86
    have "qemu-system-$arch" && return
    apt_install "$package" 2>/dev/null && return
    # Where qemu-utils came from backports, the emulator must too.
    suite="$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)-backports"
    # shellcheck disable=SC2016
    mirror="$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' "Codename: ${suite%-*}" | head -n 1)"
    echo "deb $mirror $suite main" >"$list"
    as_root apt-get update -qq -o "Dir::Etc::SourceList=$list" || true
    as_root apt-get install -y -qq --no-install-recommends --no-remove \
        -o "Dir::Etc::SourceList=$list" -t "$suite" "$package" >/dev/null
}

# copy_package TO  The .deb in dist/, or one made around BINARY.
copy_package() {
    local from=.
    if [ -n "${BINARY:-}" ]; then
        from="$SCRATCH/package"
        mkdir -p "$from/dist"
        cp -r Cargo.toml LICENSE README.md cross docs kernel-config "$from"
        cp "$BINARY" "$from/dist/edge-kube-proxy-$arch"
        "$from/cross/package.sh" "$arch"
    fi
    cp "$from"/dist/edge-kube-proxy_*_"$(debian_arch "$arch")".deb "$1"
}

# boot NAME  The kernel unpacks a second archive, which holds /lab, over the first.
boot() {
    local emulator="qemu-system-$arch"
    local work="$SCRATCH/$1" arch="$arch" suite=bookworm options=""
    local base kernel initrd machine=(-M virt -cpu cortex-a57) console=ttyAMA0
    local lab="$work/root/lab" program="$binary"
    [ "$arch" = aarch64 ] || machine=(-M pc) console=ttyS0
    case "$1" in
        bullseye | trixie) suite="$1" ;;
        no-ipv6) options=ipv6.disable=1 ;;
        armv7-kernel) arch=armv7 emulator=qemu-system-arm machine=(-M "virt,highmem=off" -cpu cortex-a15) ;;
    esac
    base="$(debian "$suite" "$arch")"
    kernel="$base/kernel" initrd="$base/initrd"
    [[ $1 != armv7* ]] || initrd="$(debian "$suite" armv7)/initrd" program=dist/edge-kube-proxy-armv7
    mkdir -p "$lab"
    cp tests/vm/{boards,init.sh,node.sh,tools.sh,packets.sh,native.sh,failover.sh,systemd.sh,ipvs.sh,objects.yaml} "$lab"
    install -m 755 "$program" "$lab/edge-kube-proxy"
    [ "$1" != systemd ] || copy_package "$lab/package.deb"
    if [ "$1" = own ] && [ -n "${KERNEL:-}" ]; then
        kernel="$KERNEL"
        [ -z "${MODULES:-}" ] || copy_modules "$MODULES" "$lab"
    else
        cp -r "$base/lib" "$lab"
    fi
    [ "$1" != own ] || [ -z "${IPTABLES:-}" ] || copy_iptables "$IPTABLES" "$arch" "$lab/iptables"
    { cat "$initrd" && archive "$work/root"; } >"$work/initrd"
    timeout 1500 "$emulator" "${machine[@]}" -m 1024 -display none -monitor none -serial stdio \
        -nic none -no-reboot -kernel "$kernel" -initrd "$work/initrd" \
        -append "console=$console quiet panic=-1 rdinit=/lab/init.sh board=$1 $options" </dev/null |
        sed -u 's/\r//' | tee "$work/log" | grep --line-buffered -v -e ' reboot: ' -e 'prefer different parity' -e '^$' || true
    [ -s "$work/log" ] || die "the kernel printed nothing on $console; docs/kernels.md says what it needs"
    grep -qx "PASS $1" "$work/log" || die "the VM test failed for $1"
    rm -rf "$work"
}

arch=aarch64
[ -z "${BINARY:-}" ] || arch="$(program_arch "$BINARY")"
if [[ " $* " =~ \ (own|--arch)\  ]]; then
    [ -z "${KERNEL:-}" ] || arch="$(kernel_arch "$KERNEL")"
    [ -z "${MODULES:-}" ] || [ -n "${KERNEL:-}" ] || die "MODULES needs the KERNEL that they were built for"
    [ -z "${MODULES:-}" ] || [ -d "$MODULES/kernel" ] || die "MODULES=$MODULES is not a lib/modules/RELEASE folder"
fi
[ "$*" != --arch ] || { echo "$arch" && exit; }
binary="${BINARY:-dist/edge-kube-proxy-$arch}"
[ "$(program_arch "$binary")" = "$arch" ] || die "the VM needs a binary for $arch"

names=("$@")
[ "$*" != all ] || mapfile -t names < <(awk '!/^#/ {print $1}' tests/vm/boards; echo systemd; echo ipvs)
# These boards take a binary of their own, so they are left out if BINARY names one.
if [[ " ${names[*]}" == *" armv7"* ]]; then
    if [ -z "${BINARY:-}" ]; then cross/build.sh armv7; else mapfile -t names < <(printf '%s\n' "${names[@]}" | grep -v ^armv7); fi
fi
install_qemu
need cpio:cpio depmod:kmod
SCRATCH="$(mktemp -d)"
trap 'rm -rf "$SCRATCH"' EXIT
[ ${#names[@]} != 1 ] || { boot "${names[0]}"; exit; }

# A VM uses one core, so two run at once. Their lines are printed afterwards.
started=() status=0
for name in "${names[@]}"; do
    while [ "$(jobs -rp | wc -l)" -ge 2 ]; do sleep 1; done
    boot "$name" >"$SCRATCH/$name.out" 2>&1 &
    started+=("$!:$name")
done
for job in "${started[@]}"; do
    wait "${job%:*}" || status=1
    cat "$SCRATCH/${job#*:}.out"
done
exit $status

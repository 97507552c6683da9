#!/usr/bin/env bash
# kconfig.sh BINARY  Runs the fragments through the real Kconfig of Debian's kernel source. Each
# symbol must survive, and the probe must judge a defconfig as it judges the finished .config.
set -euo pipefail
binary="$(realpath "$1")"
cd "$(dirname "$0")/.."
fragments="$PWD/kernel-config"
# shellcheck source=cross/tools.sh
. cross/tools.sh

# The symbols of our fragments that exist only in some versions.
DATED='NF_CONNTRACK_IPV[46]|NFT_CHAIN_NAT_IPV[46]|NFT_COUNTER|.*_LEGACY'
tree="$CACHE/kconfig"
need flex:flex bison:bison xz:xz-utils
if [ ! -d "$tree" ]; then
    apt-cache show linux-source >/dev/null 2>&1 || as_root apt-get update -qq
    package="$(apt-cache depends linux-source | sed -n 's/.*Depends: //p' | head -n 1)"
    unpack_package "$package" "$CACHE/linux-source" || die "cannot get Debian's linux-source"
    mkdir -p "$tree.part"
    tar -C "$tree.part" --strip-components=1 --wildcards -xf "$CACHE"/linux-source/usr/src/linux-source-*.tar.* \
        '*/Kconfig*' '*/Makefile' '*/scripts/*' '*/arch/arm64/configs/*'
    rm -r "$CACHE/linux-source"
    mv "$tree.part" "$tree"
fi
out="$(mktemp -d)"
trap 'rm -rf "$out"' EXIT
configure() { make -s -C "$tree" O="$out" ARCH=arm64 "$@" >/dev/null 2>"$out/log" || die "$(cat "$out/log")"; }

# survives BASE FRAGMENT...
survives() {
    local base="$1" symbol
    shift
    "$tree/scripts/kconfig/merge_config.sh" -m -O "$out" "$out/$base" "$@" >/dev/null
    configure olddefconfig
    while read -r symbol; do
        grep -q "^CONFIG_$symbol=[ym]" "$out/.config" && continue
        [[ $symbol =~ ^($DATED)$ ]] && ! grep -rqx "config $symbol" "$tree/net" && continue
        die "CONFIG_$symbol of ${*##*/} does not survive on $base"
    done < <(sed -n 's/^CONFIG_\(.*\)=.*/\1/p' "$@")
    echo "  ok  ${*##*/} on $base"
}

# Nothing but modules, IPv4 and IPv6, so that every other dependency must come from the fragments.
printf 'CONFIG_%s=y\n' MODULES NET INET IPV6 >"$out/modules"
configure allnoconfig KCONFIG_ALLCONFIG="$out/modules"
cp "$out/.config" "$out/nothing"
configure defconfig
cp "$out/.config" "$out/defconfig"
echo "Kconfig of $(sed -n 's/^# \(Linux.*\) Kernel Configuration/\1/p' "$out/defconfig")"

for name in proxy linux-6.17 flannel calico weave kube-router; do survives nothing "$fragments/$name.config"; done
for name in ipv6 nft; do survives nothing "$fragments/proxy.config" "$fragments/$name.config"; done
# A board's fragment leaves out what its vendor's configs have.
{ cat "$out/defconfig" && echo CONFIG_VXLAN=y; } >"$out/vendor"
for board in "$fragments"/{jetson,raspberry}-*; do survives vendor "$board"; done

plugins=--for=flannel,calico,weave,kube-router
lacking() { "$binary" probe --fragment "$plugins" --kernel-config "$@" || true; }
version="$(make -s -C "$tree" ARCH=arm64 kernelversion)"
diff <(lacking "$out/defconfig") <(lacking "$tree/arch/arm64/configs/defconfig" --kernel-version "$version") ||
    die "the probe reads the defconfig and its .config differently"
for base in nothing defconfig; do
    lacking "$out/$base" >"$out/printed"
    [ -s "$out/printed" ] || die "the probe finds nothing lacking in $base"
    survives "$base" "$out/printed"
    [ -z "$(lacking "$out/.config")" ] || die "the printed fragment does not mend $base"
done

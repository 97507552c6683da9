# shellcheck shell=bash
# Sourced by run.sh: the kernel, modules, tools and root file system that a VM boots.

PACKAGES=iptables,nftables,netbase,iproute2,kmod,busybox-static,dash,coreutils,util-linux,socat

archive() { (cd "$1" && find . -mindepth 1 | cpio --quiet -o -H newc -R 0:0); }

# bytes_at FILE OFFSET COUNT  In hexadecimal, looking through gzip.
bytes_at() { { gzip -dcf <"$1" 2>/dev/null || true; } | od -An -tx1 -j "$2" -N "$3" 2>/dev/null | tr -d ' '; }

kernel_arch() {
    [ -f "$1" ] || die "KERNEL=$1 is not a file"
    if [ "$(bytes_at "$1" 514 4)" = 48647253 ]; then
        echo x86_64
    # The second form is a compressed EFI image.
    elif [ "$(bytes_at "$1" 56 4)" = 41524d64 ] || [ "$(bytes_at "$1" 4 4)" = 7a696d67 ]; then
        echo aarch64
    else
        die "KERNEL=$1 is neither an arm64 Image nor an x86-64 bzImage"
    fi
}

program_arch() {
    [ -f "$1" ] || die "$1 is not a file"
    case "$(bytes_at "$1" 18 2)" in
        b700) echo aarch64 ;;
        3e00) echo x86_64 ;;
        *) die "$1 is neither an arm64 nor an x86-64 program" ;;
    esac
}

# copy_modules FROM ROOT  Puts what networking needs into ROOT/lib/modules, under FROM's own name.
copy_modules() {
    local to="$2/lib/modules/${1##*/}"
    mkdir -p "$to/kernel/net"
    tar -C "$1" -c --anchored --exclude=./{build,source,kernel/{drivers,fs,sound}} \
        --exclude=./kernel/net/{wireless,mac80211,bluetooth,sunrpc} . | tar -C "$to" -x
    find "$1/" -name 'veth.ko*' -exec cp {} "$to/kernel/net" \;
    depmod -b "$2" "${1##*/}"
}

# debian SUITE ARCH  Prints a folder that holds `initrd`, `kernel` and `lib/modules`.
# The packages are unpacked without running any of their code, so their scripts' work is done by hand.
debian() {
    local packages="$PACKAGES" base root dir
    if [ "$2" = armv7 ]; then packages+=,linux-image-armmp; else packages+=",linux-image-$(debian_arch "$2")"; fi
    [ "$1" != bookworm ] || [ "$2" = armv7 ] || packages+=,systemd,dpkg,ipvsadm,ipset
    base="$CACHE/vm-$1-$2-$(echo "$packages" | cksum | cut -d' ' -f1)"
    root="$base/root"
    echo "$base"
    # Two VMs may start at once. This runs in a subshell, whose end releases the lock.
    exec 9>"$CACHE/vm.lock" && flock 9
    [ ! -e "$base/initrd" ] || return 0
    say "building the root file system of $1 for $2"
    rm -rf "$base" && mkdir -p "$base"
    debian_root "$1" "$2" "$packages" "$root"
    for dir in bin sbin lib lib64; do
        [ -e "$root/$dir" ] || [ ! -d "$root/usr/$dir" ] || ln -s "usr/$dir" "$root/$dir"
    done
    cp "$root"/boot/vmlinuz-* "$base/kernel"
    copy_modules "$(echo "$root"/lib/modules/*)" "$base"
    rm -rf "$root"/{lib/modules,boot/{vmlinuz,System.map}-*,usr/share/{doc,locale,man},usr/lib/linux-image-*}
    mkdir -p "$root"/{proc,sys,run,tmp,dev,var/log,var/lib/dpkg/{info,updates}}
    touch "$root/var/lib/dpkg/status"
    echo 'root:x:0:0::/:/bin/sh' >"$root/etc/passwd"
    echo 'root:x:0:' >"$root/etc/group"
    echo 0123456789abcdef0123456789abcdef >"$root/etc/machine-id"
    archive "$root" >"$base/initrd.part"
    rm -rf "$root"
    mv "$base/initrd.part" "$base/initrd"
}

# first_in ROOT PATH...  The first that exists. An absolute link leads into ROOT, not out of it.
first_in() {
    local root="$1" path link
    shift
    for path in "${@/#/$root/}"; do
        for _ in 1 2 3 4 5; do
            link="$(readlink "$path")" || break
            if [[ $link = /* ]]; then path="$root$link"; else path="${path%/*}/$link"; fi
        done
        [ ! -e "$path" ] || { echo "$path" && return; }
    done
    return 1
}

# copy_iptables ROOT ARCH TO  Takes the tools out of a root file system, with their extensions and
# with the loader and libraries that ROOT has for them. The VM's own stand in for the others.
copy_iptables() {
    local root="$1" to="$3" dirs=({usr/local/,usr/,}{"lib/$2-linux-gnu",lib64,lib}) name path count=0
    need readelf:binutils
    mkdir -p "$to/xtables"
    for name in xtables{,-legacy,-nft}-multi; do
        path="$(first_in "$root" {usr/local/,usr/,}{sbin,bin}/"$name" "$name")" || continue
        [ "$(program_arch "$path")" = "$2" ] || die "$path is not for $2, as the kernel is"
        cp "$path" "$to/$name"
        name="$(readelf -l "$path" | sed -n 's|.*interpreter: /\(.*\)]|\1|p')"
        if [ -n "$name" ] && path="$(first_in "$root" "$name" "${dirs[@]/%//${name##*/}}")"; then
            cp "$path" "$to/loader"
        fi
    done
    compgen -G "$to/xtables*-multi" >/dev/null || die "IPTABLES=$root holds no xtables-multi of any kind"
    if path="$(first_in "$root" "${dirs[@]/%//xtables}")"; then cp -a "$path/." "$to/xtables"; fi
    # Before 2.34, glibc loads this to name protocols, and no program lists it.
    if path="$(first_in "$root" "${dirs[@]/%//libnss_files.so.2}")"; then cp "$path" "$to/libnss_files.so.2"; fi
    # Libraries need libraries, so go on until no file is added.
    while [ "$count" != "$(find "$to" | wc -l)" ]; do
        count="$(find "$to" | wc -l)"
        for name in $(find "$to" -type f -exec readelf -d {} + 2>/dev/null |
            sed -n 's/.*(NEEDED).*\[\(.*\)]/\1/p' | sort -u); do
            if path="$(first_in "$root" "${dirs[@]/%//$name}")"; then cp "$path" "$to/$name"; fi
        done
    done
}

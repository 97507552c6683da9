# shellcheck shell=bash
# Sourced after tools.sh: makes container images from Debian's packages, with no container engine.

SOURCE_DATE_EPOCH="${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}"
OCI_TYPE=application/vnd.oci.image

# unpacked ARCH PACKAGES  Prints a folder that holds these packages and what they depend on. None
# of their code is run. Delete the folder to get Debian's latest fixes.
unpacked() {
    local root
    root="$CACHE/packages-$1-$(echo "$2" | cksum | cut -d' ' -f1)"
    echo "$root"
    [ ! -d "$root" ] || return 0
    say "unpacking $2 for $1"
    debian_root bookworm "$1" "$2" "$root.part"
    mv "$root.part" "$root"
}

# add_libraries FROM ROOT  Copies the loader and libraries that the programs in ROOT need.
add_libraries() {
    local count=0 name path
    need readelf:binutils
    # Libraries need libraries, so go on until no file is added.
    while [ "$count" != "$(find "$2" | wc -l)" ]; do
        count="$(find "$2" | wc -l)"
        for name in $({ find "$2" -type f -exec readelf -dl {} + 2>/dev/null || true; } |
            sed -n 's/.*(NEEDED).*\[\(.*\)]/\1/p; s/.*interpreter: \(.*\)]/\1/p' | sort -u); do
            path="$(cd "$1" && find {usr/,}lib/*-linux-* -maxdepth 1 -name "${name##*/}" -print -quit)"
            [ -n "$path" ] || die "no package holds $name"
            [ -e "$2/$path" ] || install -D "$1/$path" "$2/$path"
            [[ $name != /* || -L $2$name ]] || { mkdir -p "$2${name%/*}" && ln -s "/$path" "$2$name"; }
        done
    done
}

# add_iptables FROM ROOT  Both backends, under names that say which. Every extension is there,
# because iptables-save fails on a neighbour's rule that it has none for.
add_iptables() {
    local backend name extensions
    for backend in legacy nft; do
        install -D -t "$2/usr/sbin" "$1/usr/sbin/xtables-$backend-multi"
        for name in ip{,6}tables-"$backend"{,-save,-restore}; do
            ln -s "xtables-$backend-multi" "$2/usr/sbin/$name"
        done
    done
    extensions="$(cd "$1" && echo usr/lib/*/xtables)"
    mkdir -p "$2/$extensions"
    cp -a "$1/$extensions"/lib{xt,ipt,ip6t}_* "$2/$extensions"
}

# add_blob LAYOUT TYPE  Stores standard input, and prints the fields that refer to it.
add_blob() {
    local digest
    mkdir -p "$1/blobs/sha256"
    cat >"$1/blob"
    digest="$(sha256sum <"$1/blob" | cut -d' ' -f1)"
    printf '"mediaType":"%s","digest":"sha256:%s","size":%s' "$OCI_TYPE.$2" "$digest" "$(wc -c <"$1/blob")"
    mv "$1/blob" "$1/blobs/sha256/$digest"
}

steady_tar() { tar --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" -C "$1" -c .; }

# add_image LAYOUT ARCH ROOT CONFIG  CONFIG is JSON fields, such as Entrypoint. Prints a descriptor.
add_image() {
    local platform layer config
    case "$2" in
        armv7) platform='"os":"linux","architecture":"arm","variant":"v7"' ;;
        *) platform="\"os\":\"linux\",\"architecture\":\"$(debian_arch "$2")\"" ;;
    esac
    layer="$(steady_tar "$3" | gzip -n | add_blob "$1" layer.v1.tar+gzip)"
    config="$(printf '{%s,"created":"%s","config":{%s},"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
        "$platform" "$(date -u -d "@$SOURCE_DATE_EPOCH" +%FT%TZ)" "$4" "$(steady_tar "$3" | sha256sum | cut -d' ' -f1)" |
        add_blob "$1" config.v1+json)"
    printf '{%s,"platform":{%s}}' "$(
        printf '{"schemaVersion":2,"mediaType":"%s","config":{%s},"layers":[{%s}]}' \
            "$OCI_TYPE.manifest.v1+json" "$config" "$layer" | add_blob "$1" manifest.v1+json
    )" "$platform"
}

# write_archive LAYOUT NAME FILE DESCRIPTOR...  One image, with a variant for each descriptor.
write_archive() {
    local IFS=, list='{"schemaVersion":2,"mediaType":"'$OCI_TYPE'.index.v1+json","manifests":[%s]}' index
    # shellcheck disable=SC2059
    index="$(printf "$list" "${*:4}" | add_blob "$1" index.v1+json)"
    # shellcheck disable=SC2059
    printf "$list" "{$index,\"annotations\":{\"io.containerd.image.name\":\"$2\",\"org.opencontainers.image.ref.name\":\"$2\"}}" \
        >"$1/index.json"
    echo '{"imageLayoutVersion":"1.0.0"}' >"$1/oci-layout"
    steady_tar "$1" >"$3.part" && mv "$3.part" "$3"
}

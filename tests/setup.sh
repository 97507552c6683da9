#!/usr/bin/env bash
# setup.sh PART...  Installs what the tests need and is not there yet.
#   network   iptables and what the lab's namespaces need
#   cluster   etcd, kube-apiserver and kube-proxy
#   nodes     the rest of Kubernetes, for nodes with kubelets
#   firewalls ufw, firewalld and three Debian releases' nft, in root file systems of their own
#   packaging helm, zsh and fish
#   released  the binaries of earlier releases
#   checks    linters, promtool, qemu-user, and an API server from before EndpointSlices
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=cross/tools.sh
. cross/tools.sh

KUBERNETES=1.34.3
OLD_KUBERNETES=1.17.5
HELM=4.2.0
RELEASES=(85f3786 506b132)

provided() { have "$1" || [ -x "${KUBEBUILDER_ASSETS:-/nonexistent}/$1" ]; }

# download_kubernetes VERSION PROGRAM...
download_kubernetes() {
    local dir="$CACHE/kubernetes-$1/bin" arch base program
    case "$(uname -m)" in x86_64) arch=amd64 ;; aarch64) arch=arm64 ;; *) return 1 ;; esac
    base="https://dl.k8s.io/release/v$1/bin/linux/$arch"
    shift
    need curl:curl && mkdir -p "$dir" || return 1
    for program in "$@"; do
        say "downloading $base/$program"
        curl -fsSL -o "$dir/$program.part" "$base/$program" &&
            echo "$(curl -fsSL "$base/$program.sha256")  $dir/$program.part" | sha256sum -c --quiet &&
            chmod +x "$dir/$program.part" && mv "$dir/$program.part" "$dir/$program" || return 1
    done
    touch "$dir/../.complete"
}

network() {
    need iptables-legacy:iptables nft:nftables ip:iproute2 openssl:openssl unshare:util-linux cc:build-essential
}

# kubernetes PROGRAM...
kubernetes() {
    local program missing=()
    for program in "$@"; do
        "${provided:-provided}" "$program" || [ -x "$CACHE/kubernetes-$KUBERNETES/bin/$program" ] || missing+=("$program")
    done
    [ ${#missing[@]} != 0 ] || return 0
    conda_install "$CACHE/kubernetes-$KUBERNETES" kubernetes-{server,node,client}="$KUBERNETES" || true
    [ -x "$CACHE/kubernetes-$KUBERNETES/bin/${missing[0]}" ] || download_kubernetes "$KUBERNETES" "$@" ||
        die "cannot get ${missing[*]}; put them on PATH or in KUBEBUILDER_ASSETS"
}

cluster() {
    provided etcd || unpack_package etcd-server "$CACHE/etcd" || die "cannot get etcd"
    kubernetes kube-apiserver kube-proxy kubectl kube-controller-manager
}

# The nodes take kubelet, kubeadm and kubectl from one folder, so these are always our own copies.
nodes() {
    provided=false kubernetes kubelet kubeadm kubectl kube-proxy kube-scheduler
}

# Installed, these would take over this machine's firewall. Unpacking runs none of their scripts, so
# what those would do is done here.
firewalls() {
    local root="$CACHE/firewalls" tool
    [ ! -d "$root" ] || return 0
    say "unpacking ufw, firewalld and nftables"
    debian_root bookworm "$(uname -m)" ufw,firewalld,nftables,dash,coreutils,grep,sed,procps "$root.part"
    mkdir -p "$root.part"/{dev,proc,run,tmp,etc/alternatives}
    cp "$root.part"/usr/share/ufw/{ufw.conf,iptables/*.rules} "$root.part/etc/ufw"
    for tool in ip{,6}tables{,-save,-restore}; do ln -s "/etc/alternatives/$tool" "$root.part/usr/sbin"; done
    echo 'root:x:0:0::/:/bin/sh' >"$root.part/etc/passwd"
    mv "$root.part" "$root"
}

nft_releases() {
    local release root dir
    for release in bullseye bookworm trixie; do
        root="$CACHE/nft-$release"
        [ ! -d "$root" ] || continue
        say "unpacking the nft of $release"
        debian_root "$release" "$(uname -m)" nftables,netbase "$root.part"
        for dir in bin sbin lib lib64; do [ -e "$root.part/$dir" ] || ln -s "usr/$dir" "$root.part/$dir"; done
        mv "$root.part" "$root"
    done
}

# Each released binary, from this repository's own history, for the upgrade test.
released() {
    local commit dir work="$CACHE/released.part"
    for commit in "${RELEASES[@]}"; do
        dir="$CACHE/released-$commit"
        [ ! -x "$dir/edge-kube-proxy" ] || continue
        git cat-file -e "$commit" 2>/dev/null || { say "this checkout lacks the release $commit"; continue; }
        say "building the release $commit"
        rm -rf "$work/source" && mkdir -p "$dir" "$work/source"
        # The builds share their dependencies. With the commit's old dates on its files, cargo would
        # take the previous release's binary for up to date.
        git archive "$commit" | tar -x --touch -C "$work/source"
        (cd "$work/source" && CARGO_TARGET_DIR=../target CARGO_PROFILE_DEV_DEBUG=false cargo build --locked --quiet)
        cp "$work/target/debug/edge-kube-proxy" "$work" && mv "$work/edge-kube-proxy" "$dir"
    done
    rm -rf "$work"
}

packaging() {
    need zsh:zsh fish:fish
    have helm || conda_install "$CACHE/helm" "kubernetes-helm=$HELM" || say "cannot get helm; put it on PATH"
}

checks() {
    need shellcheck:shellcheck qemu-aarch64-static:qemu-user-static strace:strace xz:xz-utils faketime:faketime
    if have rustup; then cargo clippy --version >/dev/null 2>&1 || rustup component add clippy rustfmt; fi
    have promtool || unpack_package prometheus "$CACHE/prometheus" || say "cannot get promtool"
    conda_install "$CACHE/kubernetes-$OLD_KUBERNETES" "kubernetes-server=$OLD_KUBERNETES" ||
        download_kubernetes "$OLD_KUBERNETES" kube-apiserver ||
        say "cannot get kube-apiserver $OLD_KUBERNETES"
}

for part in "$@"; do
    case "$part" in
        network) network ;;
        cluster) cluster ;;
        nodes) nodes ;;
        firewalls) firewalls; nft_releases ;;
        released) released ;;
        checks) checks ;;
        packaging) packaging ;;
        *) die "unknown part $part" ;;
    esac
done

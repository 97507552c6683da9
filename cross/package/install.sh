#!/bin/sh
# install.sh [BINARY]  Installs edge-kube-proxy under $DESTDIR$PREFIX, and starts nothing.
# It runs from the source tree and from the tarball, which has the same layout.
set -eu
here="$(dirname "$(readlink -f "$0")")"
root="$(readlink -f "$here/../..")"
binary="${1:-$root/edge-kube-proxy}"
PREFIX="${PREFIX:-/usr/local}"
to="${DESTDIR:-}$PREFIX"
# Where systemd looks. Debian packages keep units in /lib.
units="${DESTDIR:-}${UNITDIR:-$PREFIX/lib/systemd/system}"
share="$to/share/edge-kube-proxy"

install -D -m 755 -t "$to/bin" "$here/edge-kube-proxy-kubeconfig"
install -m 755 "$binary" "$to/bin/edge-kube-proxy"
install -D -m 644 -t "$share" "$here/rbac.yaml" "$here/daemonset.yaml"
install -D -m 644 -t "$share/chart" "$here"/chart/*.yaml
install -D -m 644 -t "$share/chart/templates" "$here"/chart/templates/*
install -D -m 644 -t "$share/environment" "$here"/environment/*
install -D -m 644 -t "$share/kernel-config" "$root"/kernel-config/*
install -D -m 644 -t "$to/share/doc/edge-kube-proxy" "$root/README.md" "$root/LICENSE"
install -D -m 644 -t "$to/share/doc/edge-kube-proxy/docs" "$root"/docs/*
install -D -m 644 -t "$to/share/man/man8" "$here/edge-kube-proxy.8"
# The binary prints the completions, so they always match its flags.
completion() { printf '%s\n' "$2" | install -D -m 644 /dev/stdin "$to/share/$1"; }
# shellcheck disable=SC2016
completion bash-completion/completions/edge-kube-proxy 'eval "$(edge-kube-proxy completions bash)"'
completion fish/vendor_completions.d/edge-kube-proxy.fish 'edge-kube-proxy completions fish | source'
# Debian's zsh looks for a package's completions in a folder of its own.
if [ "$PREFIX" = /usr ]; then zsh=vendor-completions; else zsh=site-functions; fi
# shellcheck disable=SC2016
completion "zsh/$zsh/_edge-kube-proxy" '#compdef edge-kube-proxy
eval "$(edge-kube-proxy completions zsh)"'
install -D -m 644 "$here/modules-load.conf" "$to/lib/modules-load.d/edge-kube-proxy.conf"
install -D -m 644 -t "$units" "$here/edge-kube-proxy.service"
sed -i "s|=/usr/bin/|=$PREFIX/bin/|" "$units/edge-kube-proxy.service"

settings="${DESTDIR:-}/etc/default/edge-kube-proxy"
if [ -e "$settings" ]; then
    echo "keeping $settings"
elif ! install -D -m 644 "$here/environment/kubeadm" "$settings" 2>/dev/null; then
    echo "cannot write $settings; as root, copy it from $share/environment" >&2
fi

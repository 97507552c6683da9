# shellcheck shell=bash
# Sourced by the build and test scripts: installs tools, outside the checkout, once.

CACHE="${EDGE_KUBE_PROXY_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/edge-kube-proxy}"
mkdir -p "$CACHE"
PATH="$PATH:/usr/local/sbin:/usr/sbin:/sbin"

say() { printf '%s\n' "$*" >&2; }
die() { say "error: $*"; exit 1; }
have() { command -v "$1" >/dev/null 2>&1; }

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# apt_install ARGUMENT...
apt_install() {
    have apt-get || { say "please install the equivalent of these Debian packages: $*"; return 1; }
    say "installing $*"
    as_root apt-get update -qq >&2 || say "some package lists could not be updated"
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends --no-remove "$@" >/dev/null
}

# need COMMAND:PACKAGE...  Installs the Debian package of each command that is missing.
need() {
    local pair missing=()
    for pair in "$@"; do
        have "${pair%%:*}" || missing+=("${pair#*:}")
    done
    [ ${#missing[@]} = 0 ] || apt_install "${missing[@]}"
}

# unpack_package PACKAGE DIR  For programs whose package would also start a service.
unpack_package() {
    [ ! -d "$2" ] || return 0
    have apt-get || return 1
    say "unpacking $1"
    local work
    work="$(mktemp -d "$CACHE/unpack.XXXXXX")"
    (
        cd "$work" || exit
        apt-get download -qq "$1" 2>/dev/null ||
            { as_root apt-get update -qq >&2; apt-get download -qq "$1"; }
    ) && dpkg-deb -x "$work"/*.deb "$work/tree" && mv "$work/tree" "$2"
    rm -rf "$work"
    [ -d "$2" ]
}

debian_arch() {
    case "$1" in
        aarch64) echo arm64 ;;
        armv7 | armv7l) echo armhf ;;
        x86_64) echo amd64 ;;
        *) die "unknown architecture $1; choose aarch64, armv7 or x86_64" ;;
    esac
}

# debian_root RELEASE ARCH PACKAGES DIR  Unpacks them with all that they need, and runs none of their code.
debian_root() {
    local attempt pins=() mode=auto
    need mmdebstrap:mmdebstrap >&2
    # Ubuntu does not come with Debian's keys.
    compgen -G '/usr/share/keyrings/debian-archive-keyring.*' >/dev/null || apt_install debian-archive-keyring
    # Unpacking needs no chroot, and so neither root nor a range of user IDs.
    [ "$(id -u)" = 0 ] || mode=chrootless
    # Its security archive still lists packages that it no longer holds.
    [ "$1" != bullseye ] || pins=('--aptopt=APT::Default-Release "bullseye"')
    for attempt in 1 2 3; do
        rm -rf "$4" && mkdir "$4"
        # When it fails, it hangs up on its whole process group.
        setsid -w mmdebstrap --quiet --mode="$mode" --variant=extract --arch="$(debian_arch "$2")" --include="$3" "${pins[@]}" "$1" - |
            tar -C "$4" -x --no-same-owner --exclude='./dev/*' --exclude=./usr/share/{locale,man} && return
        say "attempt $attempt to unpack $3 has failed"
    done
    return 1
}

# conda_install DIR ARGUMENT...
conda_install() {
    local dir="$1"
    shift
    [ ! -e "$dir/.complete" ] || return 0
    have micromamba || return 1
    say "installing $* from conda-forge"
    rm -rf "$dir"
    micromamba create -q -y -p "$dir" -c conda-forge "$@" >/dev/null && touch "$dir/.complete"
}

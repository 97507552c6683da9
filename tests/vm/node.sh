# shellcheck shell=sh
# Sourced inside the VM: a node with three pods and an outside client, and how to check on them.

fail() {
    echo "FAIL ${board:?}: $*"
    cat /tmp/proxy.log 2>/dev/null
    exit 1
}

# check WHAT COMMAND...
check() {
    what="$1"
    shift
    "$@" || fail "$what"
    echo "  ok  $what"
}

# expect WHAT COMMAND...  A check that later ones do not build on, so the run goes on without it.
expect() {
    what="$1"
    shift
    if "$@"; then echo "  ok  $what"; else echo "  NO  $what" && failures=$((failures + 1)); fi
}
failures=0

eventually() {
    for _ in $(seq 100); do
        "$@" && return
        sleep 0.5
    done
    return 1
}

not() { ! "$@"; }

# ask CLIENT ADDRESS [PORT [SOURCE_PORT]]  Prints the name of the pod that answers.
ask() {
    # busybox's nc cannot choose its source port, so the kernel is left no choice.
    ip netns exec "$1" sh -c "echo ${4:-20000} ${4:-29999} >/proc/sys/net/ipv4/ip_local_port_range
        exec nc -w 3 $2 ${3:-80}" </dev/null 2>&1
}

answers() {
    expected="$1"
    shift
    [ "$(ask "$@")" = "$expected" ]
}

is_healthy() { wget -q -O /dev/null http://127.0.0.1:10256/healthz 2>/dev/null; }

has_ipv6() { [ -d /proc/sys/net/ipv6 ]; }

# attach NAME ADDRESS
attach() {
    ip netns add "$1"
    ip link add "veth-$1" up type veth peer name eth0 netns "$1"
    ip -n "$1" addr add "$2/24" dev eth0
    ip -n "$1" link set eth0 up
}

build_node() {
    echo 1 >/proc/sys/net/ipv4/ip_forward
    ip link set lo up
    ip link add cni0 up type bridge
    ip addr add 10.244.1.1/24 dev cni0
    if has_ipv6; then
        echo 1 >/proc/sys/net/ipv6/conf/all/forwarding
        ip addr add fd00:244::1/64 dev cni0 nodad
    fi
    for pod in a:11 b:12 c:13; do
        name="${pod%:*}"
        attach "$name" "10.244.1.${pod#*:}"
        ip link set "veth-$name" master cni0
        ip link set "veth-$name" type bridge_slave hairpin on
        # Pods know no way to the outside client, so its requests work only if masqueraded.
        ip -n "$name" route add 10.96.0.0/16 via 10.244.1.1
        if has_ipv6; then
            ip -n "$name" addr add "fd00:244::${pod#*:}/64" dev eth0 nodad
            ip -n "$name" route add fd00:96::/112 via fd00:244::1
        fi
        ip netns exec "$name" nc -ll -p 8080 -e echo "$name" &
    done
    attach outside 192.0.2.100
    ip addr add 192.0.2.1/24 dev veth-outside
}

PROXY_FLAGS="--from-file=/lab/objects.yaml --hostname-override=board --cluster-cidr=10.244.0.0/16,fd00:244::/48"
export PROXY_FLAGS

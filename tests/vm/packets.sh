# shellcheck shell=sh
# Runs inside the VM: removes the board's modules, and then, on each backend that the kernel has,
# takes the proxy from its first probe through real packets to `cleanup`.
# shellcheck source=tests/vm/node.sh
. /lab/node.sh
# shellcheck source=tests/vm/tools.sh
. /lab/tools.sh
# shellcheck source=tests/vm/native.sh
. /lab/native.sh
# shellcheck source=tests/vm/failover.sh
. /lab/failover.sh
PATH="/lab:$PATH"
modules="/lib/modules/$(uname -r)"
dmesg -c >/dev/null

lacks() { case " $lacking " in *" $1 "*) true ;; *) false ;; esac }

# is_empty COMMAND...  It prints nothing. What it does print is shown.
is_empty() { ! "$@" | head -n 20 | sed 's/^/      /' | grep .; }
leftovers() {
    # shellcheck disable=SC2086
    rules_in $backends
    ip route show table all | grep -e 10.96. -e fd00:96:
}
kernel_warnings() { dmesg -c | grep -E -A 2 'cut here|BUG:|Oops' | grep -v -e 'cut here' -e '^--'; }

# as_under_the_unit COMMAND...  Without this capability there is no throwaway namespace.
as_under_the_unit() { exec setpriv --bounding-set=-sys_admin "$@"; }

probe() { ("$@" edge-kube-proxy probe --json) >/tmp/probe.json; }
probe_said() {
    grep -q "$1" /tmp/probe.json || { grep -E '"(verdict|backend|why)": "' /tmp/probe.json | sort -u && false; }
}
probe_says() { probe; probe_said "$1"; }
probe_was_right() {
    probe_said "\"verdict\": \"$verdict\"" && { [ "$verdict" = unusable ] || probe_said "\"backend\": \"$backend\""; }
}

kube_proxy_style_rule_loads() {
    printf '*nat\n:T - [0:0]\n-A T -m recent --name T --rcheck --seconds 10800 --reap -j RETURN\nCOMMIT\n' |
        iptables-legacy-restore --noflush
}

# Other programs fail on a held lock unless they pass -w. This is a figure, since some tools must lock.
probe_beside_a_neighbour() {
    while [ ! -e /tmp/enough ]; do "$iptables" -L -n >/dev/null 2>&1; echo $?; done >/tmp/codes &
    probe
    touch /tmp/enough
    wait $!
    rm /tmp/enough
    echo "  lock: $(grep -cx 4 /tmp/codes) of $(wc -l </tmp/codes) calls of iptables -L failed during a probe"
}

check_probe() {
    if [ "$board $backend" = "own legacy" ]; then
        probe_beside_a_neighbour
    elif [ -n "$hinted" ]; then
        probe
    fi
    expect "the probe says $verdict, on $backend" probe_was_right
    probe as_under_the_unit
    expect "it says the same without CAP_SYS_ADMIN" probe_was_right
    if "$iptables" -t nat -A OUTPUT -p 254 -j RETURN 2>/dev/null; then
        probe as_under_the_unit
        expect "it leaves another program's nat rule alone" "$iptables" -t nat -D OUTPUT 1
    fi

    expect "it leaves nothing behind" is_empty leftovers
}

# start [as_under_the_unit]
start() {
    # shellcheck disable=SC2086
    "$@" edge-kube-proxy $PROXY_FLAGS --iptables-sync-period="$period" 2>/tmp/proxy.log &
    proxy=$!
}
stop() { kill "$proxy" && wait "$proxy"; }
uses_backend() { grep -q "using the $backend backend" /tmp/proxy.log; }

# spread CLIENT ADDRESS PORT  Which pods answer from all over the port range? No port comes twice.
spread() {
    first_port=$((first_port + 1))
    seen="$(for step in $(seq 0 19); do ask "$@" $((first_port + step * 1177)); done | sort -u | tr -d '\n')"
}
first_port=33000
spreads() { spread "$@" && [ "$seen" = bc ]; }
sticks() { spread a 10.96.0.11 80 && case "$seen" in b | c) true ;; *) false ;; esac }
node_reaches() { [ "$(nc -w 3 10.96.0.12 80 </dev/null)" = a ]; }
is_turned_away() { ask a 10.96.0.13 | grep -q "$1"; }
sctp_reaches_b() { [ "$(ip netns exec "$1" socat -u -T 5 "SCTP4-CONNECT:$2,connect-timeout=5" -)" = b ]; }
# udp_reaches POD [SOURCE_PORT]  Datagrams from one source port are one flow, which each of them renews.
udp_reaches() {
    [ "$(echo | ip netns exec b socat -t 1 - "UDP4:10.96.0.12:53${2:+,sourceport=$2}" 2>&1)" = "$1" ]
}

set_policy() { lacks iptable_filter || [ "$backend" = native ] || "$iptables" -w -P FORWARD "$1"; }

check_packets() {
    check "a ClusterIP spreads over its pods" spreads a 10.96.0.10 80
    expect "affinity holds" sticks
    expect "a pod reaches itself" answers a a 10.96.0.12
    expect "UDP reaches a ClusterIP" eventually udp_reaches a
    expect "the node reaches a ClusterIP without a default route" eventually node_reaches
    if lacks ipt_REJECT; then outcome="timed out"; else outcome=refused; fi
    expect "a Service without endpoints: $outcome" is_turned_away "$outcome"
    { lacks ip6table_nat && [ "$backend" != native ]; } || ! has_ipv6 || expect "IPv6 works" eventually answers b a fd00:96::10
    set_policy DROP
    under=" under a DROP policy"
    [ "$backend" != native ] || under=""
    expect "a node port works from outside$under" spreads outside 192.0.2.1 30010
    if lacks xt_sctp || lacks sctp; then
        echo "  SCTP is not tried: it takes xt_sctp, and the sctp module for the pods"
    else
        expect "so does one for SCTP" sctp_reaches_b outside 192.0.2.1:30090
    fi
    set_policy ACCEPT
    lacks xt_sctp || lacks sctp || expect "SCTP reaches a ClusterIP" sctp_reaches_b a 10.96.0.10:90
    echo "  memory: $(grep VmHWM /proc/$proxy/status | tr -s ' \t' ' ')"
}

repairs() { metric edge_kube_proxy_repairs_total; }
has_not_repaired() { [ "$(repairs)" = 0 ] || { grep repaired /tmp/proxy.log && false; }; }
has_repaired() { [ "$(repairs)" -gt 0 ]; }
comes_to_reach() { eventually answers "$1" a 10.96.0.12; }

# A rule that these tools list otherwise than it was written would be repaired at every audit.
check_upkeep() {
    udp_port=$((${udp_port:-5000} + 1))
    check "a UDP flow begins" eventually udp_reaches a $udp_port
    sed -i 's/ip: 10.244.1.11/ip: 10.244.1.13/' /lab/objects.yaml
    expect "an endpoint update takes effect" comes_to_reach c
    if has_conntrack_netlink; then
        expect "the UDP flow follows it" eventually udp_reaches c $udp_port
    else
        expect "a new UDP flow follows it" eventually udp_reaches c
    fi
    expect "nothing has counted as a repair" has_not_repaired
    check "the proxy stops" stop
    period=1s
    start as_under_the_unit
    check "it starts again without CAP_SYS_ADMIN" eventually is_healthy
    expect "it stays on $backend" uses_backend
    sleep 4
    expect "the restart and its audits count no repair" has_not_repaired
    if [ "$backend" = native ]; then nft flush ruleset; else "$iptables" -w -t nat -F PREROUTING; fi
    expect "real damage does count" eventually has_repaired
    expect "and is repaired" comes_to_reach c
    check "the proxy stops" stop
    sed -i 's/addresses: \[{ip: 10.244.1.13}]/addresses: [{ip: 10.244.1.11}]/' /lab/objects.yaml
}

# The kernel runs this program for each module that is asked for and not loaded.
asks_for_no_module() {
    printf '#!/bin/sh\necho "$*" >>/tmp/requests\nexit 1\n' >/tmp/modprobe
    chmod +x /tmp/modprobe
    : >/tmp/requests
    usual="$(cat /proc/sys/kernel/modprobe)"
    echo /tmp/modprobe >/proc/sys/kernel/modprobe
    sleep 4
    echo "$usual" >/proc/sys/kernel/modprobe
    is_empty cat /tmp/requests
}

cleans_up() { edge-kube-proxy cleanup >/dev/null; }

check_backend() {
    iptables="$(tool "$backend")"
    if [ "$board" = own ]; then
        lacking="$(find_lacking "$backend")$without_sockets"
        verdict=full
        for module in $lacking; do
            case $module in ip6table_nat | xt_sctp | sctp) ;; *) verdict=degraded ;; esac
        done
    fi
    echo "$board: $("$iptables" --version), without: ${lacking:-nothing}"
    if [ -n "$hinted" ]; then
        # Plain iptables speaks for the other backend, so only kubelet's hint leads to this one.
        if [ "$backend" = nft ]; then make_plain legacy; else make_plain nft; fi
        check "kubelet's hint is put there" "$iptables" -w -t mangle -N KUBE-IPTABLES-HINT
    fi
    check_probe

    period=30s
    start
    if [ "$verdict" = unusable ]; then
        check "the proxy names what to build" eventually grep -q CONFIG_IP_NF_NAT /tmp/proxy.log
        check "it is not healthy" not is_healthy
        mv /removed/iptable_nat.ko "$modules/kernel/net/ipv4/netfilter"
    fi
    check "the proxy becomes healthy" eventually is_healthy
    check "it uses $backend" uses_backend
    check_packets
    # This board lacks only nf_tables, so no probe is due that might ask for something else.
    [ "$board" != jetson ] || expect "at rest it asks the kernel for no module" asks_for_no_module
    if [ "$board" = tx2 ]; then
        mv /removed/xt_recent.ko "$modules/kernel/net/netfilter"
        touch "$modules/modules.dep"
        uses_recent() { iptables-legacy-save -t nat | grep -q -e '-m recent'; }
        check "xt_recent is used as soon as it is installed" eventually uses_recent
    fi
    check_failover
    check_upkeep

    # Beside kubelet, cleanup would spare KUBE-FIREWALL, which they share.
    [ -z "$hinted" ] || "$iptables" -w -t mangle -X KUBE-IPTABLES-HINT
    expect "cleanup succeeds" cleans_up
    check "it leaves nothing" is_empty leftovers
}

echo "${board:?}: Linux $(uname -r) $(uname -m)"
[ ! -d /lab/iptables ] || install_own_iptables
# Debian's default, which is wrong for most of these boards.
make_plain legacy
! shares_nat_hooks || make_plain nft
if [ "$board" = own ]; then
    [ ! -d /lab/lib/modules ] || [ -d "$modules" ] || fail "MODULES is for $(ls /lab/lib/modules), another kernel"
else
    grep "^$board " /lab/boards >/tmp/board || fail "no such board"
    read -r _ verdict lacking </tmp/board
    mkdir /removed
    for module in $lacking; do
        find "$modules/" -name "$module.ko" -exec mv {} /removed \;
        [ -e "/removed/$module.ko" ] || fail "Debian's kernel has no $module"
    done
fi

# This comes before any other use of iptables, so that it is the probe that loads the modules.
probe
sleep 1
expect "the first probe causes no kernel warning" is_empty kernel_warnings
if [ "$board" = tx2 ]; then
    check "kube-proxy's affinity rule is refused" not kube_proxy_style_rule_loads
    check "a module that the config builds is called not installed" probe_said '"cause": "not-installed"'
    sed -i '/XT_MATCH_RECENT\|IP6_NF_NAT\|CONFIG_NF_TABLES=/d' /boot/config-*
    check "one that it does not is called not built" probe_says '"cause": "not-built"'
    edge-kube-proxy probe
fi

can_be_native() { edge-kube-proxy probe --json --proxy-mode=nftables | grep -q '"backend": "native"'; }
if [ "$board" = own ]; then
    backends=""
    ! can_serve legacy || backends=legacy
    if [ -e /usr/sbin/iptables-nft ] && { [ -z "$backends" ] || shares_nat_hooks; } && can_serve nft; then
        backends="nft${backends:+ $backends}"
    fi
    [ -n "$backends" ] || can_be_native || { edge-kube-proxy probe; fail "no backend has a nat table, DNAT and conntrack"; }
elif lacks nf_tables; then
    backends=legacy
elif lacks nft_compat; then
    backends=""
else
    backends="nft legacy"
fi
case "$backends" in *" "*) hinted=yes ;; *) hinted="" ;; esac

if ! { ip link add trial type bridge && ip link del trial && ip link add trial type veth peer name other; }; then
    fail "the pods need veth and bridge"
fi
ip link del trial
build_node
for pod in b c; do
    echo $pod >/tmp/$pod
    # The backlog of busybox's nc is too short for clients that come at once.
    ip netns exec $pod socat -U TCP4-LISTEN:8081,fork,backlog=128 OPEN:/tmp/$pod &
done
for pod in a c; do ip netns exec $pod socat UDP4-RECVFROM:5353,fork "SYSTEM:read -r _; echo $pod" & done
ip netns exec b socat -U SCTP4-LISTEN:9090,fork OPEN:/tmp/b 2>/dev/null &
without_sockets=""
modprobe -q sctp || [ -d /proc/net/sctp ] || without_sockets=sctp

for backend in $backends; do check_backend; done
if [ "$board" = own ]; then
    verdict="$(edge-kube-proxy probe --json --proxy-mode=nftables | sed -n 's/.*"verdict": "\(.*\)".*/\1/p')"
    lacking="$without_sockets"
    if can_be_native; then check_native --proxy-mode=nftables; else echo "own: native nftables is not possible"; fi
elif [ -z "$backends" ]; then
    check_native
elif ! lacks nf_tables; then
    check_native --proxy-mode=nftables
fi
expect "the kernel has not warned since" is_empty kernel_warnings
[ "$failures" = 0 ] || fail "$failures of the checks"
echo "PASS $board"

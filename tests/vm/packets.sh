# shellcheck shell=sh
# Runs inside the VM: removes the board's modules, starts the proxy, and sends real packets.
# shellcheck source=tests/vm/node.sh
. /lab/node.sh
PATH="/lab:$PATH"
modules="/lib/modules/$(uname -r)"

grep "^${board:?} " /lab/boards >/tmp/board || fail "no such board"
read -r _ verdict lacking </tmp/board
lacks() { case " $lacking " in *" $1 "*) true ;; *) false ;; esac }
echo "$board: Linux $(uname -r) $(uname -m) without: ${lacking:-nothing}"
mkdir /removed
for module in $lacking; do
    find "$modules" -name "$module.ko" -exec mv {} /removed \;
    [ -e "/removed/$module.ko" ] || fail "Debian's kernel has no $module"
done
# Debian's default, which is wrong for most of these boards.
for tool in iptables ip6tables; do
    for job in "" -save -restore; do ln -s xtables-nft-multi "/usr/sbin/$tool$job"; done
done
backend=nft
! lacks nf_tables || backend=legacy

kube_proxy_style_rule_loads() {
    printf '*nat\n:T - [0:0]\n-A T -m recent --name T --rcheck --seconds 10800 --reap -j RETURN\nCOMMIT\n' |
        iptables-legacy-restore --noflush
}
probe_says() { edge-kube-proxy probe --json >/tmp/proxy.log; grep -q "$1" /tmp/proxy.log; }
if [ "$board" = tx2 ]; then
    check "kube-proxy's affinity rule is refused" not kube_proxy_style_rule_loads
    check "a module that the config builds is called not installed" probe_says '"cause": "not-installed"'
    sed -i '/XT_MATCH_RECENT\|IP6_NF_NAT\|CONFIG_NF_TABLES=/d' /boot/config-*
    check "one that it does not is called not built" probe_says '"cause": "not-built"'
    edge-kube-proxy probe
fi
check "the probe's verdict is $verdict" probe_says "\"verdict\": \"$verdict\""

build_node
# shellcheck disable=SC2086
edge-kube-proxy $PROXY_FLAGS 2>/tmp/proxy.log &
proxy=$!
if [ "$verdict" = unusable ]; then
    check "the proxy names what to build" eventually grep -q CONFIG_IP_NF_NAT /tmp/proxy.log
    check "it is not healthy" not is_healthy
    mv /removed/iptable_nat.ko "$modules/kernel/net/ipv4/netfilter"
fi
check "the proxy becomes healthy" eventually is_healthy
check "it uses $backend" grep -q "using the $backend backend" /tmp/proxy.log

# spread CLIENT ADDRESS PORT FIRST_SOURCE_PORT  Which pods answer from all over the port range?
spread() { for step in $(seq 0 19); do ask "$1" "$2" "$3" $(($4 + step * 1177)); done | sort -u | tr -d '\n'; }
check "a ClusterIP spreads over its pods" [ "$(spread a 10.96.0.10 80 33000)" = bc ]
sticks() { case "$(spread a 10.96.0.11 80 33001)" in b | c) true ;; *) false ;; esac }
check "affinity holds" sticks
check "a pod reaches itself" answers a a 10.96.0.12
node_reaches() { [ "$(nc -w 3 10.96.0.12 80 </dev/null)" = a ]; }
check "the node reaches a ClusterIP without a default route" eventually node_reaches
if lacks ipt_REJECT; then outcome="timed out"; else outcome=refused; fi
is_turned_away() { ask a 10.96.0.13 | grep -q "$outcome"; }
check "a Service without endpoints: $outcome" is_turned_away
lacks ip6table_nat || ! has_ipv6 || check "IPv6 works" eventually answers b a fd00:96::10
"iptables-$backend" -w -P FORWARD DROP
check "a node port works from outside under a DROP policy" [ "$(spread outside 192.0.2.1 30010 33002)" = bc ]
echo "  memory: $(grep VmHWM /proc/$proxy/status | tr -s ' \t' ' ')"

if [ "$board" = tx2 ]; then
    mv /removed/xt_recent.ko "$modules/kernel/net/netfilter"
    touch "$modules/modules.dep"
    uses_recent() { iptables-legacy-save -t nat | grep -q -e '-m recent'; }
    check "xt_recent is used as soon as it is installed" eventually uses_recent
fi
echo "PASS $board"

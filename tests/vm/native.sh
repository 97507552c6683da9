# shellcheck shell=sh
# Sourced by packets.sh: the same round, with native nftables.

has_no_table() { is_empty sh -c 'nft list tables | grep kube-proxy'; }
metric() { wget -q -O - http://127.0.0.1:10249/metrics | awk "/^$1/ {n += \$2} END {print n}"; }
wrote_nothing() { [ "$(metric kubeproxy_sync_proxy_rules_iptables_last)" = 0 ]; }
is_in_mode() { [ "$(wget -q -O - http://127.0.0.1:10249/proxyMode)" = "$1" ]; }
finds_rules_right() { edge-kube-proxy doctor --json >/tmp/doctor.json; grep -q '"healthy"' /tmp/doctor.json && ! grep '"check": "rules"' /tmp/doctor.json; }
loads_again() {
    for family in $(nft list tables | awk '$3 == "kube-proxy" {print $2}'); do
        nft list table "$family" kube-proxy >/tmp/saved && nft delete table "$family" kube-proxy &&
            nft -f /tmp/saved || return
    done
}

# check_native [FLAG]
check_native() {
    usual_flags="$PROXY_FLAGS"
    PROXY_FLAGS="$PROXY_FLAGS $* --nodeport-addresses=all"
    # shellcheck disable=SC2034
    backend=native period=30s
    echo "${board:?}: native nftables, beside $(nft --version)"
    # The package's modules-load list does this. The proxy cannot, since it starts no process.
    modprobe br_netfilter
    edge-kube-proxy probe --json "$@" >/tmp/probe.json
    expect "the probe says ${verdict:?}, on native" probe_was_right
    expect "it leaves no table" has_no_table
    start as_under_the_unit
    check "the proxy becomes healthy" eventually is_healthy
    check "it uses native" uses_backend
    check_packets

    check "the proxy stops" stop
    start
    check "it starts again" eventually is_healthy
    expect "this kernel lists every rule as it was written, so the restart writes nothing" wrote_nothing
    expect "doctor finds these rules right" finds_rules_right
    check_failover
    check_upkeep

    expect "nft prints the table and loads it again" loads_again
    expect "the loaded rules serve" spreads outside 192.0.2.1 30010
    if [ $# != 0 ] && [ "$board" != own ]; then
        start
        check "the proxy takes them over" eventually is_healthy
        make_plain legacy
        iptables-legacy -w -P FORWARD DROP
        expect "a DROP policy moves it to iptables" eventually is_in_mode iptables
        expect "a node port works there" eventually spreads outside 192.0.2.1 30010
        iptables-legacy -w -P FORWARD ACCEPT
        check "the proxy stops" stop
    fi
    expect "cleanup succeeds" cleans_up
    check "it leaves no table" has_no_table
    PROXY_FLAGS="$usual_flags"
}

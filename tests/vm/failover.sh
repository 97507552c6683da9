# shellcheck shell=sh
# Sourced by packets.sh: one of a Service's two endpoints goes silent, and no connection fails.

has_conntrack_events() { has_conntrack_netlink && [ -e /proc/sys/net/netfilter/nf_conntrack_events ]; }

# Begins a connection that is prepared to wait. Without xt_statistic its source port picks the
# endpoint, so the ports lie far apart.
begin_connection() {
    source_port=$((1024 + (source_port + 1177) % 18000))
    { ip netns exec a socat -u -T 120 "TCP4:10.96.0.14:80,sourceport=$source_port" - || echo failed; } >>/tmp/answers 2>&1 &
    clients="$clients $!"
}
source_port=0

# with_traffic METRIC VALUE
with_traffic() { begin_connection && [ "$(metric "edge_kube_proxy_failover_$1")" = "$2" ]; }

# all_answered_by PODS  Waits for the connections that were begun. Any other answer is shown.
all_answered_by() {
    # shellcheck disable=SC2086
    wait $clients
    is_empty grep -vx "[$1]" /tmp/answers && [ "$(wc -l </tmp/answers)" = "$(echo "$clients" | wc -w)" ]
}

forget_connections() { clients="" && : >/tmp/answers; }

check_failover() {
    if ! has_conntrack_events; then
        expect "the log says that failover lacks conntrack events" eventually grep -q "failover does not notice" /tmp/proxy.log
        return
    fi
    forget_connections
    check "failover probes both endpoints" eventually with_traffic 'probed_endpoints.answered="true"' 2
    check "they serve meanwhile" all_answered_by bc

    forget_connections
    # Nobody has this MAC address. The entry is permanent, so no ARP failure ends a client's wait.
    ip neigh replace 10.244.1.13 dev cni0 lladdr 02:00:00:00:00:99 nud permanent
    expect "a silent endpoint is left out" eventually with_traffic 'endpoints.state="left_out"' 1
    expect "every connection begun meanwhile reaches the other one" all_answered_by b
    ip neigh del 10.244.1.13 dev cni0
}

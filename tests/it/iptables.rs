//! The iptables rules beside NetworkPolicies and firewalls, on a slow node, and without the tools.

use lab::*;

on_both_backends!(Lab::with_file:
    network_policies_also_apply_to_node_ports,
);

/// Runs `iptables` with each line's arguments, in both families. `$barred` is a client, `$vip` an
/// address that no Service has, and `$icmp` the family's ICMP.
fn in_both_families(lines: &str) {
    for (tool, ipv6, icmp) in [("iptables", false, "icmp"), ("ip6tables", true, "ipv6-icmp")] {
        let (barred, vip) = (OUTSIDE.alias(1).ip(ipv6), NODE1.alias(9).ip(ipv6));
        let commands: String = lines.lines().map(|line| format!("{tool} -w {line}\n")).collect();
        sh(&format!("barred={barred} vip={vip} icmp={icmp}\n{commands}"));
    }
}

/// Each program's rules have its own shape, and deny one client. A firewall follows them.
fn network_policies_also_apply_to_node_ports(lab: &Lab) {
    let kube_router = "-N KUBE-ROUTER-FORWARD
        -N KUBE-ROUTER-INPUT
        -A KUBE-ROUTER-FORWARD -s $barred -j DROP
        -A KUBE-ROUTER-INPUT -s $barred -j DROP
        -A FORWARD -m comment --comment 'kube-router netpol' -j KUBE-ROUTER-FORWARD
        -A INPUT -m comment --comment 'kube-router netpol' -j KUBE-ROUTER-INPUT
        -A FORWARD -j REJECT";
    // Calico accepts what pods send, so our refusals must still come first.
    let calico = "-N cali-FORWARD
        -N cali-INPUT
        -A cali-FORWARD -s $barred -j DROP
        -A cali-FORWARD -i cni0 -j ACCEPT
        -A cali-INPUT -s $barred -j DROP
        -A FORWARD -s $vip -j ACCEPT
        -A FORWARD -j cali-FORWARD
        -A INPUT -j cali-INPUT
        -P FORWARD DROP";
    let weave = "-N WEAVE-NPC
        -N WEAVE-NPC-EGRESS
        -A WEAVE-NPC ! -s $barred -j ACCEPT
        -A WEAVE-NPC-EGRESS -s $barred -j DROP
        -A INPUT -j WEAVE-NPC-EGRESS
        -A FORWARD -i cni0 -j WEAVE-NPC-EGRESS
        -A FORWARD -o cni0 -j WEAVE-NPC
        -A FORWARD -o cni0 -m state --state NEW
        -A FORWARD -o cni0 -j DROP
        -A FORWARD -j DROP";
    let (web, empty) = (Service::new("web", 10).with_node_port().on([B]), Service::new("empty", 11));
    let remote = Service::new("remote", 12).with_node_port().on([X]);
    let balancer = Service::new("lb", 13).with_load_balancer("VIP").externally_local().on([B]);
    [&web, &empty, &remote, &balancer].into_iter().for_each(|service| lab.write(service));
    let health_check = (NODE1.ip(false), balancer.health_check_port());
    for rules in [kube_router, calico, weave] {
        lab.backend.flush();
        in_both_families(&format!("-P FORWARD ACCEPT\n{rules}"));
        let _proxy = lab.start(Kind::Ours, &[]);
        let policy_applies = || {
            lab.from(OUTSIDE.alias(1)).to(web.node_port()).gets_no_answer();
            lab.from(OUTSIDE).to(web.node_port()).reaches([B]);
            lab.from(OUTSIDE).to(remote.node_port()).reaches([X]);
        };
        policy_applies();
        lab.from(A).to(empty.cluster_ip()).by([Way::TCP4, Way::TCP6]).is_refused();
        let barred = lab.from(OUTSIDE.alias(1)).to(Front::at(NODE1, health_check.1));
        assert!(barred.open(Way::TCP4).is_err(), "the health check is open despite {rules}");
        eventually("health", || lab.on(OUTSIDE, || http_get(health_check.into(), "/").0) == 200);

        // Our other jumps are above the policy's, and the one that is put back must not join them.
        in_both_families(
            "-D FORWARD -m comment --comment 'kubernetes forwarding rules' -j KUBE-FORWARD",
        );
        eventually("the repair", || lab.backend.save().matches("-j KUBE-FORWARD").count() == 2);
        policy_applies();
    }
}

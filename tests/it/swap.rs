//! Changing places with kube-proxy, and living beside other programs' rules.

use lab::*;

on_both_backends!(Lab::new:
    a_swap_and_a_rollback_lose_no_connection,
    kube_proxy_started_over_us_gets_the_node,
);
on_both_backends!(Lab::with_file:
    a_second_copy_stands_by_and_cleanup_refuses,
    cleanup_removes_only_what_is_ours,
    doubled_jumps_become_one,
    a_chain_that_a_foreign_rule_uses_fails_no_sync,
    old_kubelets_rules_are_not_drift,
);

const FOREIGN_RULES: &str =
    "iptables -w -t nat -N DOCKER; iptables -w -t nat -A PREROUTING -d 172.17.0.1 -j DOCKER
    iptables -w -A INPUT -p tcp --dport 23 -m comment --comment 'not -j KUBE-SERVICES' -j DROP
    iptables -w -t mangle -N KUBE-IPTABLES-HINT; iptables -w -N KUBE-FIREWALL
    iptables -w -A KUBE-FIREWALL -m mark --mark 0x8000/0x8000 -j DROP";

fn without_proxy_rules(lab: &Lab) -> Vec<String> {
    let foreign = |rule: &String| {
        ["DOCKER", "--dport 23", "HINT", "0x8000"].iter().any(|part| rule.contains(part))
    };
    lab.backend.rules().into_iter().filter(foreign).collect()
}

#[track_caller]
fn assert_no_doubled_jump(lab: &Lab) {
    let rules = lab.backend.rules();
    let doubled = rules.windows(2).find(|pair| pair[0] == pair[1]);
    assert_eq!(doubled, None);
    assert_eq!(rules.iter().filter(|rule| rule.starts_with("iptables nat -A OUTPUT")).count(), 1);
}

fn a_swap_and_a_rollback_lose_no_connection(lab: &Lab) {
    if !tools::can_write_many_rules(lab) {
        return;
    }
    sh(FOREIGN_RULES);
    // Enough Services for our tree to have branches.
    (0..40).flat_map(|index| objects::bulk(index, 2)).for_each(|object| lab.put(&object));
    let mut kube_proxy = lab.start(Kind::KubeProxy, &[]);
    let web = lab.deploy(Service::new("web", 10).with_node_port().on([B, X, Y]));
    let sticky = lab.deploy(Service::new("sticky", 11).sticky(600).on([B, X, Y]));
    let homes = || {
        (0..20)
            .map(|n| lab.from(OUTSIDE.alias(n)).to(sticky.cluster_ip()).once(Way::TCP4))
            .collect::<Vec<_>>()
    };
    let first_homes = homes();
    let loads = [
        lab.from(A).to(web.cluster_ip()).keep_busy(),
        lab.from(OUTSIDE).to(web.node_port()).keep_busy(),
    ];

    let (theirs, foreign) = (lab.backend.rules(), without_proxy_rules(lab));
    let mut ours = lab.launch(Kind::Ours, &[]);
    ours.comes_to_log("standby: another proxy answers");
    assert_eq!(lab.backend.rules(), theirs);
    kube_proxy.stop();
    ours.comes_to_answer(200);
    lab.settle();
    assert_no_doubled_jump(lab);
    assert_eq!((without_proxy_rules(lab), homes()), (foreign.clone(), first_homes.clone()));
    // kube-proxy makes kubelet's firewall chain in IPv6 too, where we have no use for it.
    let is_kubelets = |rule: &str| rule.starts_with("ip6") && rule.contains("KUBE-FIREWALL");
    let is_ours =
        |rule: &String| !foreign.contains(rule) && !rule.contains(" mangle ") && !is_kubelets(rule);
    let fresh = lab.fresh_rules(&[]);
    eventually("our rules alone", || {
        lab.backend.rules().into_iter().filter(is_ours).eq(fresh.clone())
    });

    ours.stop();
    let _kube_proxy = lab.start(Kind::KubeProxy, &[]);
    assert!(!sh("iptables-save -t nat").contains("KUBE-SVC-0"), "kube-proxy left our branches");
    assert_no_doubled_jump(lab);
    assert_eq!((without_proxy_rules(lab), homes()), (foreign, first_homes));
    println!("{:?} requests", loads.map(|load| load.lost_nothing()));
}

fn kube_proxy_started_over_us_gets_the_node(lab: &Lab) {
    let ours = lab.start(Kind::Ours, &[]);
    let web = lab.deploy(Service::new("web", 10).on([B, X]));
    let load = lab.from(A).to(web.cluster_ip()).keep_busy();
    let mut kube_proxy = lab.launch(Kind::KubeProxy, &[]);
    ours.comes_to_log("standby: another proxy answers");
    lab.settle();
    assert!(lab.backend.save().contains("cluster IP"));
    kube_proxy.stop();
    eventually("our rules", || !lab.backend.save().contains("cluster IP"));
    load.lost_nothing();
}

fn a_second_copy_stands_by_and_cleanup_refuses(lab: &Lab) {
    let first = lab.start(Kind::Ours, &[]);
    let second = lab.launch(Kind::Ours, &["--healthz-port=0", "--metrics-port=0"]);
    second.comes_to_log("standby: another edge-kube-proxy");
    let refusal = lab.command(&["cleanup"]);
    assert!(refusal.code == 1 && refusal.stderr.contains("a proxy is running"), "{refusal:?}");
    drop(first);
    lab.settle();
}

fn cleanup_removes_only_what_is_ours(lab: &Lab) {
    lab.write(&Service::new("web", 10).with_load_balancer("VIP").on([B, X]));
    for backend in Backend::BOTH {
        lab.start(Kind::Ours, &["--iptables-backend", backend.name()]).stop();
    }
    sh("ip route add 10.96.0.99 dev eth0 proto 201");
    lab.command(&["--cleanup"]).ok();
    assert_eq!(Backend::BOTH.map(Backend::rules).concat(), [""; 0]);
    assert_eq!(
        sh("ip route show proto 201; cat /proc/sys/net/ipv4/conf/all/route_localnet"),
        "0\n"
    );
    assert_eq!(lab.command(&["cleanup"]).ok(), "nothing to remove\n");

    sh(FOREIGN_RULES);
    let foreign = without_proxy_rules(lab);
    lab.start(Kind::Ours, &[]).stop();
    lab.command(&["cleanup"]).ok();
    assert_eq!(without_proxy_rules(lab), foreign);
    let rest = lab.backend.save();
    assert!(
        rest.contains("block incoming localnet") && !rest.contains("KUBE-SERVICES -"),
        "{rest}"
    );
}

fn doubled_jumps_become_one(lab: &Lab) {
    let jump = "iptables -w -t nat -A OUTPUT -m comment --comment 'kubernetes service portals' -j KUBE-SERVICES";
    sh(&format!(
        "iptables -w -t nat -N KUBE-SERVICES; {jump}; {jump}; {jump}; iptables -w -t nat -A OUTPUT -j KUBE-SERVICES"
    ));
    for _restart in 0..3 {
        let _proxy = lab.start(Kind::Ours, &[]);
        assert_no_doubled_jump(lab);
    }
}

fn a_chain_that_a_foreign_rule_uses_fails_no_sync(lab: &Lab) {
    let proxy = lab.start(Kind::Ours, &[]);
    let web = lab.deploy(Service::new("web", 10).on([X]));
    let chain = sh("iptables-save -t nat | sed -n 's|.*-d 10.96.0.10/32 -p tcp.* -j ||p'");
    sh(&format!("iptables -w -t nat -A PREROUTING -d 172.17.0.1 -j {chain}"));
    lab.delete(&web);
    assert_eq!(proxy.health(), 200);
    assert_eq!(sh(&format!("iptables -w -t nat -S {chain}")), format!("-N {chain}"));
}

fn old_kubelets_rules_are_not_drift(lab: &Lab) {
    let proxy = lab.start(Kind::Ours, &[]);
    let full_syncs = || {
        proxy.metric("kubeproxy_sync_full_proxy_rules_duration_seconds_count{ip_family=\"IPv4\"}")
    };
    let before = full_syncs();
    sh(
        "iptables -w -t nat -A KUBE-POSTROUTING -m comment --comment 'kubernetes service traffic requiring SNAT' \
        -m mark --mark 0x4000/0x4000 -j MASQUERADE",
    );
    eventually("an audit", || full_syncs() > before);
    assert_eq!(proxy.metric("edge_kube_proxy_repairs_total"), 0.0);
}

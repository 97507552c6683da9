//! Moves between native nftables, our iptables rules and kube-proxy, all under load.

use lab::wrappers::{FLAG, Wrappers};
use lab::*;

const NFTABLES: &str = "--proxy-mode=nftables";

on_both_backends!(Lab::with_file:
    between_our_iptables_and_native_rules,
    a_drop_policy_keeps_nftables_mode_on_iptables,
    a_passing_failure_of_iptables_is_no_reason_for_native,
);
on_both_backends!(Lab::new: between_native_rules_and_kube_proxy_on_iptables);

fn under_load(lab: &Lab, moves: impl FnOnce()) {
    let web = lab.deploy(Service::new("web", 10).with_node_port().on([B, X, Y]));
    let trips = [
        (A, web.cluster_ip()),
        (B, web.cluster_ip()),
        (NODE1, web.cluster_ip()),
        (OUTSIDE, web.node_port()),
    ];
    let loads = trips.map(|(client, frontend)| lab.from(client).to(frontend).keep_busy());
    moves();
    println!("{:?} requests", loads.map(|load| load.lost_nothing()));
}

#[track_caller]
fn comes_to_be_native_alone() {
    eventually("our native rules alone", || {
        let has_iptables_rules = |backend: Backend| backend.save().contains("KUBE-S");
        native::has_rules()
            && !native::list().contains("service-ips")
            && !Backend::BOTH.into_iter().any(has_iptables_rules)
    });
}

fn between_our_iptables_and_native_rules(lab: &Lab) {
    let mut proxy = lab.start(Kind::Ours, &[]);
    let sticky = lab.deploy(Service::new("sticky", 11).sticky(600).on([B, X, Y]));
    let homes = || {
        Vec::from_iter((0..20).map(|n| {
            Way::ALL.map(|way| lab.from(OUTSIDE.alias(n)).to(sticky.cluster_ip()).once(way))
        }))
    };
    let first_homes = homes();
    under_load(lab, || {
        proxy.stop();
        // The rules of iptables-nft can be removed without it.
        let flags = if lab.backend == Backend::Nft { NO_TOOLS } else { NFTABLES };
        proxy = lab.start(Kind::Ours, &[flags]);
        comes_to_be_native_alone();
        eventually("iptables to be empty", || lab.backend.rules().is_empty());
        assert_eq!((proxy.mode(), homes()), ("nftables".into(), first_homes));
        sh(&format!("nft list ruleset | sed -n '/^table ip6* .*kube-proxy/,/^}}/p' >{DIR}/saved"));

        proxy.stop();
        proxy = lab.start(Kind::Ours, &[]);
        lab.comes_to_hold_fresh_rules();
        eventually("the native tables to go", || native::list().is_empty());
        assert_eq!(proxy.mode(), "iptables");
        sh(&format!("nft -f {DIR}/saved"));
        eventually("a restored table to go", || native::list().is_empty());
    });
}

#[test]
fn between_native_rules_and_kube_proxy_in_nftables_mode() {
    let lab = Lab::new(crate::BINARY, Backend::Nft).in_mode(Mode::Nftables);
    swap_with_kube_proxy(&lab, &[]);
}

fn between_native_rules_and_kube_proxy_on_iptables(lab: &Lab) {
    swap_with_kube_proxy(lab, &[NFTABLES]);
}

fn swap_with_kube_proxy(lab: &Lab, our_flags: &[&str]) {
    // With `nft`, its iptables mode deletes our table before it serves, which `rollback.rs` covers.
    let launch_kube_proxy = || match lab.mode {
        Mode::Nftables => lab.launch(Kind::KubeProxy, &[]),
        _ => Proxy::spawn(native::hide_nft(&mut lab.proxy_command(Kind::KubeProxy))),
    };
    let has_our_chains = || native::list().contains("edge-");
    let mut kube_proxy = lab.start(Kind::KubeProxy, &[]);
    under_load(lab, || {
        let mut ours = lab.launch(Kind::Ours, our_flags);
        ours.comes_to_log("standby: another proxy answers");
        assert!(!native::has_rules());
        kube_proxy.stop();
        comes_to_be_native_alone();
        lab.settle();

        // It comes back while we run.
        kube_proxy = launch_kube_proxy();
        eventually("our chains to go", || !has_our_chains());
        lab.settle();
        kube_proxy.stop();
        comes_to_be_native_alone();

        // It comes back after we have stopped, as in a DaemonSet's rollback.
        ours.stop();
        kube_proxy = launch_kube_proxy();
        let web = lab.deploy(Service::new("web", 10).with_node_port().on([Y]));
        lab.from(A).to(web.cluster_ip()).reaches([Y]);
        assert!(lab.command(&["cleanup"]).ok().contains("nothing else is removed"));
        assert_eq!((has_our_chains(), lab.command(&["cleanup"]).code), (false, 1));
    });
}

fn a_drop_policy_keeps_nftables_mode_on_iptables(lab: &Lab) {
    sh("iptables -w -P FORWARD DROP; ip6tables -w -P FORWARD DROP");
    let web = Service::new("web", 10).with_node_port().on([X]);
    lab.write(&web);
    let mut proxy = lab.start(Kind::Ours, &[NFTABLES]);
    proxy.comes_to_log("the proxy mode is nftables, but iptables rules are used instead, because the FORWARD or INPUT chain");
    assert_eq!((proxy.mode(), native::list()), ("iptables".into(), String::new()));
    lab.from(OUTSIDE).to(web.node_port()).reaches([X]);
    let report = lab.command(&["probe", NFTABLES]).ok();
    assert!(report.contains("iptables serves the mode nftables here"), "{report}");

    // Docker may start after us.
    proxy.stop();
    sh("iptables -w -P FORWARD ACCEPT; ip6tables -w -P FORWARD ACCEPT");
    let proxy = lab.start(Kind::Ours, &[NFTABLES]);
    comes_to_be_native_alone();
    sh("iptables -w -P FORWARD DROP; ip6tables -w -P FORWARD DROP");
    lab.from(OUTSIDE).to(web.node_port()).comes_to_reach(X);
    eventually("the native rules to go", || !native::has_rules());
    assert_eq!(proxy.mode(), "iptables");
}

#[test]
fn without_the_tools_old_rules_go_and_a_firewall_only_earns_a_warning() {
    let lab = Lab::new(crate::BINARY, Backend::Legacy);
    let web = Service::new("web", 10).with_node_port().on([X]);
    lab.write(&web);
    lab.start(Kind::Ours, &["--iptables-backend=nft"]).stop();
    lab.start(Kind::KubeProxy, &[]).stop();
    let proxy = lab.start(Kind::Ours, &[NO_TOOLS]);
    lab.deploy(web.clone().on([Y]));
    eventually("the old rules to go", || !Backend::BOTH.into_iter().any(Backend::has_proxy_rules));
    lab.from(OUTSIDE).to(web.node_port()).reaches([Y]).is_masqueraded();
    lab.from(NODE1).to(web.cluster_ip()).reaches([Y]);

    sh("iptables -w -P FORWARD DROP");
    let problems =
        |reason| proxy.try_metric(&format!("edge_kube_proxy_problems{{reason=\"{reason}\"}}"));
    eventually("the warning", || problems("FirewallInTheWay") == Some(1.0));

    sh("iptables -w -P FORWARD ACCEPT");
    eventually("all to be well", || {
        problems("SyncFailing") == Some(0.0) && problems("FirewallInTheWay") == Some(0.0)
    });
}

fn a_passing_failure_of_iptables_is_no_reason_for_native(lab: &Lab) {
    let tools = Wrappers::install(lab.backend);
    tools.set("always", "kill -KILL $$");
    let proxy = lab.launch(Kind::Ours, &[FLAG]);
    proxy.comes_to_log("cannot probe the kernel");
    tools.set("always", "");
    lab.settle();
    assert_eq!((proxy.mode(), native::list()), ("iptables".into(), String::new()));
}

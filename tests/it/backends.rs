//! Choosing legacy or nft, and old versions of iptables.

use lab::wrappers::{FLAG, Wrappers};
use lab::*;

on_both_backends!(Lab::with_file:
    kubelets_hint_beats_the_default,
    we_follow_the_host_when_it_switches,
    a_leftover_hint_does_not_draw_us_away,
    a_backend_that_fails_the_probe_is_out,
);

fn holds_rules(backend: Backend) -> bool {
    backend.save().contains("KUBE-SERVICES")
}

fn hint(backend: Backend, action: &str) {
    sh(&format!("iptables-{} -w -t mangle {action} KUBE-IPTABLES-HINT", backend.name()));
}

fn kubelets_hint_beats_the_default(lab: &Lab) {
    let (default, other) = (lab.backend, lab.backend.other());
    let proxy = lab.start(Kind::Ours, &[]);
    assert!(proxy.log().contains("because plain iptables is that"));
    assert_eq!(other.save(), "", "looking at the other backend created its tables");
    drop(proxy);

    sh(&format!("iptables-{} -w -A INPUT -p 253", default.name()));
    hint(other, "-N");
    let proxy = lab.start(Kind::Ours, &[]);
    assert!(holds_rules(other) && proxy.log().contains("because kubelet's chains are there"));
    eventually("the stale rules to go", || !holds_rules(default));
    proxy.comes_to_log("split across both iptables backends");
}

fn we_follow_the_host_when_it_switches(lab: &Lab) {
    let (first, second) = (lab.backend, lab.backend.other());
    hint(first, "-N");
    let proxy = lab.start(Kind::Ours, &[]);
    let web = lab.deploy(Service::new("web", 10).with_node_port().on([B, X]));
    let load = lab.from(OUTSIDE).to(web.node_port()).keep_busy();
    hint(second, "-N");
    hint(first, "-X");
    eventually("the move", || holds_rules(second) && !holds_rules(first));
    lab.deploy(web.on([Y]));
    load.lost_nothing();
    assert_eq!((proxy.times_logged("using the"), proxy.health()), (2, 200));
}

fn a_leftover_hint_does_not_draw_us_away(lab: &Lab) {
    Backend::BOTH.into_iter().for_each(|backend| hint(backend, "-N"));
    let proxy = lab.start(Kind::Ours, &[]);
    hint(lab.backend, "-X");
    proxy.comes_to_log("holds kubelet's chains");
    std::thread::sleep(std::time::Duration::from_secs(5));
    assert!(holds_rules(lab.backend) && !holds_rules(lab.backend.other()));
}

fn a_backend_that_fails_the_probe_is_out(lab: &Lab) {
    // As on an Orin, whose nf_tables lacks nft_compat, and on kernels without legacy tables.
    Wrappers::install(lab.backend).refuse(&[&format!("tables-{} .*-j DNAT", lab.backend.name())]);
    let proxy = lab.start(Kind::Ours, &[FLAG]);
    assert!(
        holds_rules(lab.backend.other())
            && proxy.log().contains("because the other fails the probe")
    );
}

#[test]
fn iptables_1_6_0_gets_no_wait_flag_and_we_take_its_lock() {
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    let tools = Wrappers::install(Backend::Legacy);
    tools.set("version", "1.6.0");
    tools.lack(&["random-fully"]);
    sh("rm /run/lab/wrappers/*-legacy-* /run/lab/wrappers/*-nft-*");
    let lock = std::fs::File::create("/run/xtables.lock").unwrap();
    lock.lock().unwrap();
    let proxy = lab.launch(Kind::Ours, &[FLAG]);
    proxy.comes_to_log("holds the xtables lock");
    lock.unlock().unwrap();
    let web = lab.deploy(Service::new("web", 10).with_node_port().on([B, X]));
    lab.from(OUTSIDE).to(web.node_port()).reaches([B, X]);
    assert!(proxy.log().contains("(before 1.6.2)"));
    assert_eq!(
        tools.calls().iter().find(|call| call.contains(" -w") || call.contains("without the lock")),
        None
    );
}

#[test]
fn early_iptables_nft_works_and_nothing_piles_up() {
    let lab = Lab::with_file(crate::BINARY, Backend::Nft);
    let tools = Wrappers::install(Backend::Nft);
    for version in ["1.8.2", "1.8.4", "1.8.2"] {
        tools.set("version", version);
        let proxy = lab.start(Kind::Ours, &[FLAG]);
        lab.comes_to_hold_fresh_rules();
        assert_eq!(proxy.log().contains("pile up"), version == "1.8.2");
    }
}

#[test]
fn native_nft_rules_in_our_tables_do_not_stop_us() {
    let Some(nft) = tools::optional("nft", tools::find("nft")) else { return };
    let (lab, nft) = (Lab::with_file(crate::BINARY, Backend::Nft), nft.display());
    sh(&format!(
        "{nft} 'add table ip filter; add chain ip filter vpn; add rule ip filter vpn numgen random mod 2 0 accept'"
    ));
    sh(&format!(
        "{nft} 'add table ip6 filter; add chain ip6 filter vpn; add rule ip6 filter vpn numgen inc mod 2 0 accept'"
    ));
    sh(&format!("{nft} 'add table ip kube-proxy'"));
    assert!(sh("iptables-save || true").contains("incompatible"));
    for _restart in 0..2 {
        let proxy = lab.start(Kind::Ours, &[]);
        lab.from(A).to(lab.deploy(Service::new("empty", 10)).cluster_ip()).is_refused();
        assert_eq!(
            sh(&format!("{nft} list chain ip filter OUTPUT")).matches("jump KUBE-SERVICES").count(),
            1
        );
        assert!(proxy.log().contains("nft delete table ip kube-proxy"));
        let syncs = || proxy.metric("kubeproxy_sync_proxy_rules_duration_seconds_count");
        let before = syncs();
        std::thread::sleep(std::time::Duration::from_millis(1500));
        assert!(syncs() <= before + 2.0, "it keeps rewriting what it cannot list");
    }
}

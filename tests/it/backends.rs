//! Choosing legacy or nft, and old versions of iptables.

use lab::wrappers::{FLAG, Wrappers};
use lab::*;

on_both_backends!(Lab::with_file:
    kubelets_hint_beats_the_default,
    we_follow_the_host_when_it_switches,
    a_leftover_hint_does_not_draw_us_away,
    a_backend_that_fails_the_probe_is_out,
);

fn kubelets_hint_beats_the_default(lab: &Lab) {
    let (default, other) = (lab.backend, lab.backend.other());
    let proxy = lab.start(Kind::Ours, &[]);
    assert!(proxy.log().contains("because the host's `iptables` command uses this backend"));
    assert_eq!(other.save(), "", "looking at the other backend created its tables");
    drop(proxy);

    sh(&format!("iptables-{} -w -A INPUT -p 253 -j DROP", default.name()));
    other.hint("-N");
    let proxy = lab.start(Kind::Ours, &[]);
    assert!(
        other.has_proxy_rules()
            && proxy.log().contains("because kubelet's chains are in this backend")
    );
    eventually("the stale rules to go", || !default.has_proxy_rules());
    proxy.comes_to_log("split across both iptables backends");
}

fn we_follow_the_host_when_it_switches(lab: &Lab) {
    let (first, second) = (lab.backend, lab.backend.other());
    first.hint("-N");
    let proxy = lab.start(Kind::Ours, &[]);
    let web = lab.deploy(Service::new("web", 10).with_node_port().on([B, X]));
    let load = lab.from(OUTSIDE).to(web.node_port()).keep_busy();
    second.hint("-N");
    first.hint("-X");
    eventually("the move", || second.has_proxy_rules() && !first.has_proxy_rules());
    lab.deploy(web.on([Y]));
    load.lost_nothing();
    assert_eq!((proxy.times_logged("using the"), proxy.health()), (2, 200));
}

fn a_leftover_hint_does_not_draw_us_away(lab: &Lab) {
    Backend::BOTH.into_iter().for_each(|backend| backend.hint("-N"));
    let proxy = lab.start(Kind::Ours, &[]);
    lab.backend.hint("-X");
    proxy.comes_to_log("holds kubelet's chains");
    // The simulator's case of this name shows that it stays for good.
    lab.wait_for_two_polls(&proxy);
    assert!(lab.backend.has_proxy_rules() && !lab.backend.other().has_proxy_rules());
}

fn a_backend_that_fails_the_probe_is_out(lab: &Lab) {
    // As on an Orin, whose nf_tables lacks nft_compat, and on kernels without legacy tables.
    Wrappers::install(lab.backend).refuse(&[&format!("tables-{} .*-j DNAT", lab.backend.name())]);
    let proxy = lab.start(Kind::Ours, &[FLAG]);
    assert!(
        lab.backend.other().has_proxy_rules()
            && proxy.log().contains("because the other backend failed a test")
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
    let probe = lab.command(&["probe", FLAG]).ok();
    assert!(probe.contains("lacks the option --random-fully"), "{probe}");
    // Trials in a namespace of their own must not make the host's `iptables -L` fail.
    drop(proxy);
    tools.set("calls", "");
    lab.command(&["probe", FLAG]).ok();
    assert_eq!(tools.calls().iter().find(|call| call.contains("the lock")), None);
    sh("iptables -w -P FORWARD DROP");
    let _proxy = lab.start(Kind::Ours, &[FLAG]);
    assert!(lab.command(&["doctor"]).stdout.contains("fix:  iptables -A FORWARD"));
}

#[test]
fn early_iptables_nft_works_and_nothing_piles_up() {
    let lab = Lab::with_file(crate::BINARY, Backend::Nft);
    let tools = Wrappers::install(Backend::Nft);
    // The first release left the one rule behind on 1.8.4; the other is someone else's.
    sh("iptables -t nat -A OUTPUT -p 253; iptables -t nat -A OUTPUT -p 254");
    let theirs = "iptables nat -A OUTPUT -p 254";
    for version in ["1.8.2", "1.8.4", "1.8.2"] {
        tools.set("version", version);
        let mut proxy = lab.launch_under(&AS_UNDER_THE_UNIT, &[FLAG]);
        lab.settle();
        let fresh = lab.fresh_rules(&[]);
        eventually("the rules of a fresh start", || {
            lab.backend.rules().iter().filter(|rule| *rule != theirs).eq(&fresh)
        });
        assert_eq!(proxy.log().contains("pile up"), version == "1.8.2");
        assert_eq!(lab.command(&["probe", "--json", FLAG]).json()["backend"], "nft");
        proxy.stop();
    }
    tools.set("version", "1.8.2");
    lab.command(&["cleanup", FLAG]).ok();
    assert_eq!(lab.backend.rules(), [theirs]);
}

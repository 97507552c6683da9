//! From each released binary to this one, under traffic.

use lab::*;

/// `tests/setup.sh released` builds these commits.
const RELEASES: [&str; 1] = ["85f3786"];

on_every_engine!(Lab::new: rules_sticky_clients_and_the_snapshot_carry_over);

fn rules_sticky_clients_and_the_snapshot_carry_over(lab: &Lab) {
    for release in RELEASES {
        let binary = tools::cache().join(format!("released-{release}/edge-kube-proxy"));
        if let Some(binary) = tools::optional("the released binary", Some(binary)) {
            upgrade_from(lab, &binary);
        }
    }
}

fn upgrade_from(lab: &Lab, binary: &std::path::Path) {
    let mut random = random::Random::new(5);
    (20..60).for_each(|number| lab.write(&Service::random(number, &mut random)));
    let mut released = Proxy::spawn(&mut lab.proxy_command_as(Kind::Ours, binary));
    let web = lab.deploy(Service::new("web", 10).with_node_port().on([B, X]));
    let sticky = lab.deploy(Service::new("sticky", 11).sticky(600).on([B, X, Y]));
    let homes = || {
        let home =
            |n| Way::ALL.map(|way| lab.from(OUTSIDE.alias(n)).to(sticky.cluster_ip()).once(way));
        (0..20).map(home).collect::<Vec<_>>()
    };
    // The releases served nftables mode with iptables, so there the rules move.
    let moves = lab.mode == Mode::Nftables;
    let (first_homes, rules) =
        (homes(), if moves { lab.fresh_rules(&[]) } else { lab.comes_to_hold_fresh_rules() });
    let load = lab.from(OUTSIDE).to(web.node_port()).keep_busy();
    assert_eq!(released.stop(), 0);

    let mut proxy = lab.launch(Kind::Ours, &["--state-dir="]);
    proxy.comes_to_answer(200);
    match moves {
        true => eventually("the old rules to go", || !lab.backend.has_proxy_rules()),
        false => assert_eq!(
            proxy.metric("kubeproxy_sync_proxy_rules_iptables_last"),
            0.0,
            "it rewrote rules"
        ),
    }
    assert!(lab.rules() == rules, "the rules are not those of a fresh start");
    assert_eq!(homes(), first_homes);
    proxy.stop();
    load.lost_nothing();

    // The snapshot is still the released binary's, and now all that there is.
    sh("ip link set api0 down");
    lab.flush();
    let proxy = lab.launch(Kind::Ours, &[]);
    proxy.comes_to_log("serving from a snapshot");
    eventually("the same rules", || lab.rules() == rules);
    sh("ip link set api0 up");
}

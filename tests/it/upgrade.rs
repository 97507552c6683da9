//! From each released binary to this one, under traffic. `tests/setup.sh released` builds them.

use std::path::PathBuf;

use lab::*;

on_every_engine!(Lab::new: everything_carries_over_from_85f3786, everything_carries_over_from_506b132);

fn released_binary(release: &str) -> Option<PathBuf> {
    let binary = tools::cache().join(format!("released-{release}/edge-kube-proxy"));
    tools::optional("the released binary", Some(binary))
}

fn everything_carries_over_from_85f3786(lab: &Lab) {
    upgrade_from(lab, "85f3786");
}

fn everything_carries_over_from_506b132(lab: &Lab) {
    upgrade_from(lab, "506b132");
}

fn homes(lab: &Lab, sticky: &Service) -> Vec<[Answer; 4]> {
    let trip = |index| lab.from(OUTSIDE.alias(index)).to(sticky.cluster_ip());
    (0..20).map(|index| Way::ALL.map(|way| trip(index).once(way))).collect()
}

fn upgrade_from(lab: &Lab, release: &str) {
    let Some(binary) = released_binary(release) else { return };
    let mut random = random::Random::new(5);
    (20..60).for_each(|number| lab.write(&Service::random(number, &mut random)));
    let mut released = Proxy::spawn(&mut lab.proxy_command_as(Kind::Ours, &binary));
    let web = lab.deploy(Service::new("web", 10).with_node_port().on([B, X]));
    let sticky = lab.deploy(Service::new("sticky", 11).sticky(600).on([B, X, Y]));
    let homes = || homes(lab, &sticky);
    // One release served nftables mode with iptables, and one in another table, so there the rules move.
    let moves = lab.mode == Mode::Nftables;
    let (first_homes, rules) =
        (homes(), if moves { lab.fresh_rules(&[]) } else { lab.comes_to_hold_fresh_rules() });
    let load = lab.from(OUTSIDE).to(web.node_port()).keep_busy();
    assert_eq!(released.stop(), 0);

    let mut proxy = lab.launch(Kind::Ours, &["--state-dir="]);
    proxy.comes_to_answer(200);
    match moves {
        // The ServiceCIDRs may be listed after the first write.
        true => eventually("the move", || !lab.backend.has_proxy_rules() && lab.rules() == rules),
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
    // No release has saved ServiceCIDRs, so their chains come only with the API server.
    let mut stored = rules.clone();
    stored.retain(|rule| !rule.contains("chain edge-unallocated-"));
    eventually("the same rules", || lab.rules() == stored);
    sh("ip link set api0 up");
    eventually("all rules", || lab.rules() == rules);
}

/// The snapshot may be older than the rules, so it must not replace them, even to move them.
#[test]
fn a_released_table_serves_on_until_the_api_server_is_back() {
    let Some(binary) = released_binary("506b132") else { return };
    let lab = Lab::new(crate::BINARY, Backend::Nft).in_mode(Mode::Nftables);
    let start_release =
        |flags: &[&str]| Proxy::spawn(lab.proxy_command_as(Kind::Ours, &binary).args(flags));
    let mut released = start_release(&[]);
    let web = lab.deploy(Service::new("web", 10).with_node_port().on([X]));
    let sticky = lab.deploy(Service::new("sticky", 11).sticky(600).on([B, X, Y]));
    released.stop();
    released = start_release(&["--state-dir="]);
    let trip = lab.from(OUTSIDE).to(lab.deploy(web.on([Y])).node_port());
    let (first_homes, load) = (homes(&lab, &sticky), trip.clone().keep_busy());
    released.stop();

    sh("ip link set api0 down");
    let proxy = lab.launch(Kind::Ours, &[]);
    proxy.comes_to_log("serving from a snapshot");
    proxy.comes_to_answer(200);
    trip.reaches([Y]);
    let verdict = lab.command(&["doctor"]).stdout;
    assert!(
        verdict.contains("from the running proxy") && !verdict.contains("Service rules"),
        "{verdict}"
    );
    sh("ip link set api0 up");
    lab.comes_to_hold_fresh_rules();
    assert_eq!(homes(&lab, &sticky), first_homes);
    load.lost_nothing();
}

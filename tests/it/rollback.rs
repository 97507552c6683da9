//! From our native rules back to the real kube-proxy, with which they share a table.

use lab::*;
use serde_json::json;

const NFTABLES: &str = "--proxy-mode=nftables";
const TCP: [Way; 2] = [Way::TCP4, Way::TCP6];

on_both_backends!(Lab::new:
    kube_proxy_in_iptables_mode_needs_no_cleanup,
    kube_proxy_without_nft_wins_once_our_lead_has_ended,
    the_way_back_through_iptables_loses_no_connection,
);

fn lab_in_nftables_mode() -> Lab {
    Lab::new(crate::BINARY, Backend::Nft).in_mode(Mode::Nftables)
}

fn web() -> Service {
    Service::new("web", 10).with_load_balancer("VIP").on([X])
}

/// Only `OUTSIDE` itself may use its load balancer, and none of the aliases.
fn restricted(service: Service) -> Service {
    let ranges = [format!("{}/32", OUTSIDE.ip(false)), format!("{}/128", OUTSIDE.ip(true))];
    service.spec(json!({"loadBalancerSourceRanges": ranges}))
}

/// Runs our proxy natively and stops it. Returns a Service that it has served beside [`web`].
fn leave_native_rules(lab: &Lab) -> Service {
    let other = Service::new("other", 11).with_node_port().on([X]);
    lab.put_all(web().objects().into_iter().chain(other.objects()));
    lab.start(Kind::Ours, &[NFTABLES]).stop();
    lab.from(OUTSIDE.alias(1)).to(web().load_balancer()).reaches([X]);
    other
}

#[track_caller]
fn assert_withdrawn(lab: &Lab, deleted: &Service) {
    lab.from(OUTSIDE).to(web().load_balancer()).reaches([Y]);
    lab.from(OUTSIDE.alias(1)).to(web().load_balancer()).by(TCP).gets_no_answer();
    lab.from(OUTSIDE).to(deleted.node_port()).by(TCP).is_refused();
}

fn withdraw(lab: &Lab, other: &Service) {
    lab.erase(other);
    lab.deploy(restricted(web().on([Y])));
}

fn kube_proxy_in_iptables_mode_needs_no_cleanup(lab: &Lab) {
    let other = leave_native_rules(lab);
    let _kube_proxy = lab.start(Kind::KubeProxy, &[]);
    withdraw(lab, &other);
    assert_withdrawn(lab, &other);
}

#[test]
fn a_running_proxy_leaves_the_table_to_kube_proxy_in_iptables_mode() {
    let lab = &Lab::new(crate::BINARY, Backend::Nft);
    lab.write(&web());
    let ours = lab.start(Kind::Ours, &[NFTABLES]);
    let other = lab.deploy(Service::new("other", 11).with_node_port().on([X]));
    let _kube_proxy = lab.launch(Kind::KubeProxy, &[]);
    ours.comes_to_log("standby: ");
    eventually("our rules to go", || !native::has_rules());
    withdraw(lab, &other);
    assert_withdrawn(lab, &other);
}

#[test]
fn kube_proxy_in_nftables_mode_needs_no_cleanup_and_keeps_its_chains_through_one() {
    let lab = &lab_in_nftables_mode();
    let other = leave_native_rules(lab);
    let load = lab.from(OUTSIDE).to(web().node_port()).keep_busy();
    let kube_proxy = lab.start(Kind::KubeProxy, &[]);
    withdraw(lab, &other);
    assert_withdrawn(lab, &other);

    let its_dispatch =
        || sh("nft -a list chain ip kube-proxy services; nft list map ip kube-proxy service-ips");
    let before = its_dispatch();
    assert!(lab.command(&["cleanup"]).ok().contains("chains from the native backend"));
    assert_eq!(its_dispatch(), before);
    for ours in ["edge-", "tcp-cluster-ip", "map endpoints"] {
        assert!(!native::list().contains(ours), "{}", native::list());
    }
    assert_withdrawn(lab, &other);
    lab.deploy(web().on([B]));
    lab.from(A).to(web().cluster_ip()).reaches([B]);
    assert!(!kube_proxy.log().contains("nftables sync failed"), "{}", kube_proxy.log());
    load.lost_nothing();
}

/// It cannot delete our rules. They come after its own, and so see only what it does not translate.
fn kube_proxy_without_nft_wins_once_our_lead_has_ended(lab: &Lab) {
    let other = leave_native_rules(lab);
    let load = lab.from(OUTSIDE).to(web().node_port()).keep_busy();
    let _kube_proxy = Proxy::spawn(native::hide_nft(&mut lab.proxy_command(Kind::KubeProxy)));
    withdraw(lab, &other);
    assert!(native::has_rules());
    lab.from(A).to(web().cluster_ip()).reaches([Y]);
    native::end_lead();
    lab.from(OUTSIDE).to(web().node_port()).reaches([Y]);
    lab.command(&["cleanup"]).ok();
    assert_withdrawn(lab, &other);
    load.lost_nothing();
}

/// As `docs/install.md` has it.
fn the_way_back_through_iptables_loses_no_connection(lab: &Lab) {
    lab.write(&web());
    let mut ours = lab.start(Kind::Ours, &[NFTABLES]);
    let trips = [(A, web().cluster_ip()), (OUTSIDE, web().node_port())];
    let loads = trips.map(|(client, frontend)| lab.from(client).to(frontend).keep_busy());
    ours.stop();
    ours = lab.start(Kind::Ours, &[]);
    eventually("the native tables to go", || native::list().is_empty());
    ours.stop();
    let _kube_proxy = lab.start(Kind::KubeProxy, &[]);
    for load in loads {
        load.lost_nothing();
    }
}

/// kube-proxy in iptables mode deletes the table at start, and writes its own rules seconds later.
#[test]
fn open_connections_and_the_localnet_guard_outlive_the_table() {
    let lab = Lab::with_file(crate::BINARY, Backend::Nft).in_mode(Mode::WithoutIptables);
    lab.write(&web());
    lab.start(Kind::Ours, &[]).stop();
    let trip = lab.from(OUTSIDE).to(web().node_port());
    let connections = TCP.map(|way| trip.open(way).unwrap());
    sh("nft delete table ip kube-proxy; nft delete table ip6 kube-proxy");
    for mut connection in connections {
        // The first answer is the greeting, which may have come before the deletion.
        assert!((0..2).all(|_| connection.ask().pod() == Some(X.name)));
    }

    lab.on(OUTSIDE, || {
        sh("echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet; ip route del local 127.0.0.0/8 table local")
    });
    let neighbour = lab.from(OUTSIDE).to(Frontend::new("127.0.0.9", "::1", 8080)).by([Way::TCP4]);
    neighbour.gets_no_answer();
    sh("nft flush chain ip edge-kube-proxy localnet-guard");
    neighbour.reaches([NODE1]);

    sh("nft delete chain ip edge-kube-proxy keep-nat");
    lab.command(&["cleanup"]).ok();
    assert_eq!(native::list(), "");
    neighbour.gets_no_answer();
}

#[test]
fn a_takeover_removes_all_of_kube_proxy_and_nothing_else() {
    let lab = lab_in_nftables_mode();
    lab.write(&restricted(web()).sticky(60));
    lab.write(&Service::new("empty", 11).with_node_port());
    lab.start(Kind::KubeProxy, &[]).stop();
    sh("nft 'add chain ip kube-proxy audit; add set ip kube-proxy audited { type ipv4_addr; }'");
    let load = lab.from(OUTSIDE).to(web().load_balancer()).keep_busy();
    let _ours = lab.start(Kind::Ours, &[]);
    load.lost_nothing();
    sh("nft 'delete chain ip kube-proxy audit; delete set ip kube-proxy audited'");
    lab.comes_to_hold_fresh_rules();
}

//! Endpoints that die, and those that only look dead. `outages.rs` has the outages of the API server.

use std::collections::BTreeSet;
use std::time::Duration;

use lab::traffic::Trip;
use lab::*;
use socket2::{Domain, Socket, Type};

const CHANGES: &str = "edge_kube_proxy_failover_changes_total";
const ROUNDS: &str = "edge_kube_proxy_failover_probe_rounds_total";
const PROBED: &str = "edge_kube_proxy_failover_probed_endpoints{answered=\"true\"}";
const UNPROBEABLE: &str = "edge_kube_proxy_failover_probed_endpoints{answered=\"false\"}";
/// The lab's own Service has one endpoint in each family.
const BARRIER: usize = 2;

on_every_engine!(Lab::with_file: a_dead_node_costs_no_connection, only_the_dead_ones_sticky_clients_move);

fn plain_lab() -> Lab {
    Lab::with_file(crate::BINARY, Backend::Nft).in_mode(Mode::Nftables)
}

/// Starts the proxy with one Service on `B` and `X`, and waits until both have been probed.
fn with_web(lab: &Lab, flags: &[&str]) -> (Proxy, Service, Trip) {
    let web = Service::new("web", 10).with_node_port().on([B, X]);
    lab.write(&web);
    let (proxy, trip) = (lab.start(Kind::Ours, flags), lab.from(A).to(web.cluster_ip()));
    trip.reaches([B, X]);
    proxy.comes_to_have_probed(BARRIER + 4);
    (proxy, web, trip)
}

fn only(host: Host) -> BTreeSet<Option<String>> {
    [Some(host.name.to_owned())].into()
}

/// Keeps up `traffic` through so many more rounds of probes, and expects that nothing is left out.
#[track_caller]
fn changes_nothing(proxy: &Proxy, rounds: f64, mut traffic: impl FnMut()) {
    let until = proxy.metric(ROUNDS) + rounds;
    eventually("the probes", || {
        traffic();
        proxy.metric(ROUNDS) >= until
    });
    assert_eq!(proxy.metric(CHANGES), 0.0, "{}", proxy.log());
}

fn in_both_families(lab: &Lab, host: Host, rule: impl Fn(bool) -> String) {
    let (v4, v6) = (rule(false), rule(true));
    lab.on(host, || sh(&format!("iptables-nft {v4}; ip6tables-nft {v6}")));
}

/// What a NetworkPolicy does that does not admit `client`.
fn deny(lab: &Lab, pod: Host, client: Host, target: &str) {
    in_both_families(lab, pod, |ipv6| format!("-A INPUT -s {} -j {target}", client.ip(ipv6)));
}

fn a_dead_node_costs_no_connection(lab: &Lab) {
    let idle = Service::new("idle", 11).on([C, Y]);
    lab.write(&idle);
    let (mut proxy, web, trip) = with_web(lab, &[]);
    let open = |way| trip.clone().within(Duration::from_millis(200)).open(way).unwrap();
    let mut datagrams = Way::UDP.map(|way| {
        let mut flows = std::iter::repeat_with(|| open(way));
        flows.find_map(|mut flow| (flow.ask().pod() == Some("x")).then_some(flow)).unwrap()
    });

    lab.unplug(NODE2);
    let clients = [(A, web.cluster_ip()), (NODE1, web.cluster_ip()), (OUTSIDE, web.node_port())];
    let begin = |(from, to)| lab.from(from).to(to).by(Way::TCP).within(TIMEOUT).begin_many(8);
    for answers in clients.map(begin) {
        assert_eq!(answers(), only(B));
    }
    datagrams.iter_mut().for_each(|it| eventually("UDP to move", || it.ask().pod() == Some("b")));
    // No client has tried `Y`.
    proxy.comes_to_have(4, "left_out");
    lab.settle();
    lab.from(A).to(idle.cluster_ip()).reaches([C]);

    assert_eq!(proxy.times_logged("10.244.2.11:8080 of default/web is left out"), 1);
    let explained = lab.command(&["explain", "web:tcp", "--json"]).json();
    let dead = &explained["ports"][0]["pools"][0]["endpoints"][1];
    assert_eq!((&dead["left_out"], &dead["share"]), (&"it does not answer".into(), &0.0.into()));
    assert!(dead["failover"]["since"].as_str().unwrap().starts_with("20"), "{dead}");
    let report = lab.command(&["doctor"]).ok();
    assert!(report.contains("default/idle is left out") && report.contains("since 20"), "{report}");

    assert_eq!(proxy.stop(), 0);
    lab.plug_in(NODE2);
    trip.comes_to_reach_only([B, X]);
}

fn only_the_dead_ones_sticky_clients_move(lab: &Lab) {
    let web = Service::new("web", 10).with_external_ip().sticky(600).on([B, C, X]);
    lab.write(&web);
    let proxy = lab.start(Kind::Ours, &[]);
    let ask = |index| {
        let trip = lab.from(OUTSIDE.alias(index)).to(web.external_ip()).within(TIMEOUT);
        let answer = trip.once(Way::TCP4);
        answer.pod().unwrap_or_else(|| panic!("{answer:?}")).to_owned()
    };
    let homes = || Vec::from_iter((0..48).map(ask));
    let before = homes();
    // A sample may have missed `X`.
    eventually("the first probes", || homes() == before && proxy.metric(PROBED) >= 4.0);
    lab.unplug(NODE2);
    let after = homes();
    for (before, after) in before.iter().zip(&after) {
        assert!(if before == "x" { after != "x" } else { after == before }, "{before} to {after}");
    }
    lab.plug_in(NODE2);
    proxy.comes_to_have(0, "left_out");
    lab.settle();
    assert_eq!(homes(), after);
}

#[test]
fn a_policy_that_denies_some_clients_or_the_node_changes_nothing() {
    let (lab, brief) = (plain_lab(), Duration::from_millis(20));
    deny(&lab, Y, NODE1, "DROP");
    let guarded = Service::new("guarded", 11).on([B, Y]);
    let one_way = Service::new("one-way", 12).to_port(9).on([B, X]);
    lab.put_all([&guarded, &one_way].into_iter().flat_map(Service::objects));
    in_both_families(&lab, X, |_| "-A INPUT -p udp --dport 9 -j DROP".into());
    let (proxy, web, allowed) = with_web(&lab, &[]);
    deny(&lab, X, C, "DROP");
    deny(&lab, Y, C, "REJECT");
    let others = [
        lab.from(C).to(web.cluster_ip()),
        lab.from(C).to(guarded.cluster_ip()),
        lab.from(A).to(one_way.cluster_ip()).by(Way::UDP),
    ];
    let mut traffic =
        || others.iter().for_each(|it| drop(it.clone().within(brief).begin_many(2)()));
    eventually("the guarded pod to be probed", || {
        traffic();
        proxy.metric(UNPROBEABLE) == 2.0
    });
    changes_nothing(&proxy, 12.0, &mut traffic);
    assert!(lab.command(&["doctor"]).ok().contains("cannot be probed"));
    assert!(lab.command(&["explain", "guarded"]).ok().contains("never answered a probe"));

    // The policy comes to deny the node too, while one client still gets through.
    let load = allowed.clone().by(Way::TCP).keep_busy();
    deny(&lab, X, NODE1, "DROP");
    eventually("the probes to be given up", || {
        traffic();
        proxy.metric(UNPROBEABLE) >= 4.0
    });
    load.lost_nothing();
    // The one-way port may be left out, since neither a client nor a probe gets an answer from it.
    assert_eq!(proxy.times_logged(":8080 of"), 0, "{}", proxy.log());
}

#[test]
fn a_slow_and_lossy_path_is_not_dead() {
    if !tools::has("access to /dev/net/tun", std::fs::File::open("/dev/net/tun").is_ok()) {
        return;
    }
    let lab = plain_lab();
    let (proxy, _, trip) = with_web(&lab, &[]);
    lab.slow_down(Duration::from_millis(600), 20);
    let (trip, mut reached) = (trip.by([Way::TCP4]).within(TIMEOUT), BTreeSet::new());
    let unanswered = trip.clone().by([Way::UDP4]).within(Duration::from_millis(10));
    changes_nothing(&proxy, 3.0, || {
        reached.extend(trip.begin_many(20)());
        unanswered.begin_many(40)();
    });
    assert!(reached.is_superset(&only(X)));
}

#[test]
fn a_flapping_link_changes_the_rules_once_and_a_steady_one_is_used_again() {
    let lab = plain_lab();
    let (proxy, _, trip) = with_web(&lab, &[]);
    lab.unplug(NODE2);
    assert_eq!(trip.clone().by(Way::TCP).within(TIMEOUT).begin_many(12)(), only(B));
    proxy.comes_to_have(2, "left_out");
    for _ in 0..2 {
        for change in [Lab::plug_in, Lab::unplug] {
            change(&lab, NODE2);
            let until = proxy.metric(ROUNDS) + 4.0;
            eventually("two more rounds", || proxy.metric(ROUNDS) >= until);
        }
    }
    assert_eq!((proxy.metric(CHANGES), proxy.times_logged("no longer")), (2.0, 0));
    lab.plug_in(NODE2);
    proxy.comes_to_log("endpoints were out of reach for");
    trip.comes_to_reach_only([B, X]);
}

#[test]
fn a_full_backlog_is_not_death_but_a_closed_port_is_and_no_probe_is_accepted() {
    let lab = plain_lab();
    let listen = |pod, backlog| {
        let socket = lab.on(pod, || Socket::new(Domain::IPV4, Type::STREAM, None)).unwrap();
        let address = std::net::SocketAddr::from(([0; 4], 9000));
        socket.set_reuse_address(true).unwrap();
        socket.bind(&address.into()).and(socket.listen(backlog)).unwrap();
        socket.set_nonblocking(true).map(|()| socket).unwrap()
    };
    let (_roomy, server) = (listen(B, 4096), listen(X, 16));
    let web = Service::new("web", 10).to_port(9000).on([B, X]);
    lab.write(&web);
    let proxy = lab.start(Kind::Ours, &[]);
    let trip = lab.from(A).to(web.cluster_ip()).within(Duration::from_millis(50));
    let clients_accepted = || {
        let peers = std::iter::from_fn(|| server.accept().ok()).map(|(_, peer)| peer.as_socket());
        peers.inspect(|peer| assert_eq!(peer.unwrap().ip(), A.ip(false), "a probe")).count()
    };
    let mut open = Vec::new();
    eventually("both servers to be probed", || {
        open.extend(trip.open(Way::TCP4));
        clients_accepted();
        proxy.metric(PROBED) >= BARRIER as f64 + 2.0
    });
    changes_nothing(&proxy, 4.0, || open.extend(trip.open(Way::TCP4)));
    assert!(clients_accepted() >= 16);

    drop(server);
    eventually("the closed port to be left out", || {
        open.extend(trip.open(Way::TCP4));
        proxy.log().contains("because it refuses connections")
    });
    lab.settle();
    assert!((0..40).all(|_| trip.clone().within(TIMEOUT).open(Way::TCP4).is_ok()));
    // The endpoint comes back by probes alone, and its application sees none of them.
    let server = listen(X, 16);
    proxy.comes_to_have(0, "left_out");
    assert!(server.accept().is_err());
}

#[test]
fn a_dead_pod_condemns_nothing_else_and_the_last_endpoint_stays() {
    let lab = plain_lab();
    deny(&lab, Y, NODE1, "DROP");
    let guarded = Service::new("guarded", 11).on([C, Y]);
    let alone = Service::new("alone", 12).on([X]);
    let local = Service::new("local", 13).internally_local().on([B, Y]);
    lab.put_all([&guarded, &alone, &local].into_iter().flat_map(Service::objects));
    let (proxy, _, trip) = with_web(&lab, &[]);
    let to = |service: &Service| lab.from(A).to(service.cluster_ip());
    eventually("the guarded pod to be probed", || {
        to(&guarded).reaches([C, Y]);
        proxy.metric(UNPROBEABLE) == 2.0
    });

    lab.unplug(X);
    assert_eq!(trip.clone().by(Way::TCP).within(TIMEOUT).begin_many(12)(), only(B));
    proxy.comes_to_have(2, "left_out");
    to(&guarded).reaches([C, Y]);
    lab.unplug(B);
    eventually("the local pod to be left out", || {
        to(&local).gets_no_answer();
        proxy.metric("edge_kube_proxy_failover_endpoints") == 4.0
    });
    lab.settle();
    to(&local).gets_no_answer();
    assert!(lab.command(&["explain", "alone"]).ok().contains("kept, because no other"));
    assert_eq!(proxy.times_logged("10.244.2.12"), 0);

    // A flow that is answered shows at once that the pod is back.
    lab.plug_in(X);
    to(&alone).comes_to_reach(X);
    trip.comes_to_reach_only([X]);
}

#[test]
fn a_withdrawn_route_is_noticed_without_any_flow_and_at_rest_nothing_is_sent() {
    let lab = plain_lab();
    let (proxy, _, trip) = with_web(&lab, &[]);
    // By then the last flows have been looked at.
    lab.wait_for_two_polls(&proxy);
    let rounds = proxy.metric(ROUNDS);
    sh("ip link add idle type veth; ip link delete idle");
    lab.wait_for_two_polls(&proxy);
    assert_eq!(proxy.metric(ROUNDS), rounds);

    // IPv4 has no route then, and IPv6 falls to the default one, which leads nowhere.
    sh("ip route replace unreachable 10.244.2.0/24; ip route del fd00:244:0:2::/64");
    proxy.comes_to_have(2, "left_out");
    assert_eq!(proxy.times_logged("this node has no route to it"), 1);
    lab.settle();
    trip.reaches([B]);
}

#[test]
fn flows_that_were_answered_just_before_a_route_went_do_not_bring_its_endpoint_back() {
    let lab = plain_lab();
    let (proxy, _, trip) = with_web(&lab, &[]);
    let load = trip.clone().by([Way::TCP4]).keep_busy();
    sh("ip route replace unreachable 10.244.2.0/24");
    proxy.comes_to_have(1, "left_out");
    lab.wait_for_two_polls(&proxy);
    drop(load);
    assert_eq!(proxy.times_logged("no longer left out"), 0);
    trip.by(Way::IPV4).reaches([B]);
}

#[test]
fn a_guarded_pod_is_left_out_with_its_node_though_the_others_there_are_idle() {
    let lab = plain_lab();
    deny(&lab, Y, NODE1, "DROP");
    let guarded = Service::new("guarded", 11).on([C, Y]);
    lab.write(&guarded);
    let (proxy, ..) = with_web(&lab, &[]);
    let trip = lab.from(A).to(guarded.cluster_ip());
    eventually("the guarded pod to be probed", || {
        trip.reaches([C, Y]);
        proxy.metric(UNPROBEABLE) == 2.0
    });
    lab.unplug(NODE2);
    assert_eq!(trip.by(Way::TCP).within(TIMEOUT).begin_many(12)(), only(C));
}

#[test]
fn a_dead_node_behind_vxlan_costs_no_connection() {
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    for (node, own, other) in [(NODE1, 1, 2), (NODE2, 2, 1)] {
        // As flannel sets it up.
        lab.on(node, || {
            sh(&format!(
                "ip link add flannel.1 address 02:00:00:00:00:0{own} type vxlan id 1 dev eth0 dstport 8472 nolearning
                 ip addr add 10.244.{own}.0/32 dev flannel.1; ip link set flannel.1 up
                 ip neigh add 10.244.{other}.0 lladdr 02:00:00:00:00:0{other} dev flannel.1
                 bridge fdb add 02:00:00:00:00:0{other} dev flannel.1 dst 192.0.2.{other}
                 ip route replace 10.244.{other}.0/24 via 10.244.{other}.0 dev flannel.1 onlink"
            ))
        });
    }
    let (_proxy, web, trip) = with_web(&lab, &[]);
    lab.unplug(NODE2);
    let trips = [trip, lab.from(OUTSIDE).to(web.node_port())];
    for answers in trips.map(|trip| trip.by([Way::TCP4]).within(TIMEOUT).begin_many(12)) {
        assert_eq!(answers(), only(B));
    }
}

#[test]
fn a_rescue_does_not_wait_for_the_min_sync_period() {
    let (lab, web) = (plain_lab(), Service::new("web", 10).on([B, X]));
    lab.write(&web);
    let proxy =
        lab.launch(Kind::Ours, &["--iptables-min-sync-period=1h", "--iptables-sync-period=1h"]);
    let trip = lab.from(A).to(web.cluster_ip());
    trip.comes_to_reach_only([B, X]);
    proxy.comes_to_have_probed(4);
    lab.unplug(NODE2);
    assert_eq!(trip.by(Way::TCP).within(TIMEOUT).begin_many(12)(), only(B));
}

#[test]
fn without_conntrack_events_it_says_so_once() {
    let lab = plain_lab();
    sh("echo 0 >/proc/sys/net/netfilter/nf_conntrack_events");
    let proxy = lab.start(Kind::Ours, &[]);
    lab.wait_for_two_polls(&proxy);
    assert_eq!(proxy.times_logged("nf_conntrack_events=1"), 1, "{}", proxy.log());
    let probed = lab.command(&["probe", "--proxy-mode=nftables"]).stdout;
    assert!(
        probed.contains("failover does not notice") && probed.contains("nf_conntrack_events=1")
    );
}

#[test]
fn with_failover_off_nothing_is_probed_or_left_out() {
    let (lab, web) = (plain_lab(), Service::new("web", 10).on([B, X]));
    lab.write(&web);
    let proxy = lab.start(Kind::Ours, &["--failover=false"]);
    let trip = lab.from(A).to(web.cluster_ip()).by(Way::TCP);
    trip.reaches([B, X]);
    lab.wait_for_two_polls(&proxy);
    lab.unplug(NODE2);
    assert!(trip.within(Duration::from_secs(4)).begin_many(12)().contains(&None));
    assert_eq!((proxy.metric(ROUNDS), proxy.metric(CHANGES)), (0.0, 0.0));
}

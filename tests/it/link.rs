//! A real API server that dies, forgets, goes silent or changes its keys.

use std::time::Duration;

use edge_kube_proxy::api::client::Client;
use edge_kube_proxy::api::kubeconfig::Location;
use edge_kube_proxy::api::watch::Watcher;
use edge_kube_proxy::config::{self, Invocation};
use lab::api_server::{ApiServer, CLUSTER, POWERLESS_TOKEN, PROXY_TOKEN, wire_bytes};
use lab::balancer::{Balancer, THROUGH_BALANCER};
use lab::*;
use model::source::Update;

const AGE: &str = "edge_kube_proxy_data_age_seconds";
const FAILURES: &str = "edge_kube_proxy_source_failures_total";
const RELISTS: &str = "may have restarted";

fn with_private_server() -> Lab {
    Lab::build(crate::BINARY, Backend::Legacy, Some(ApiServer::private()))
}

/// Cuts the link from the server's side, so that the node's tables do not change.
fn drop_packets(lab: &Lab, verb: &str) {
    lab.api().sh(&format!(
        "ip route {verb} blackhole 198.18.0.2 table 9; ip rule {verb} to 198.18.0.2 table 9"
    ));
}

#[test]
fn the_server_is_killed_and_then_restored_to_an_older_state() {
    let lab = with_private_server();
    let proxy = lab.start(Kind::Ours, &[]);
    let web = lab.deploy(Service::new("web", 10).on([X]));
    let (trip, right) = (lab.from(A).to(web.cluster_ip()), lab.comes_to_hold_fresh_rules());

    lab.api().kill();
    lab.api().sh("cp -a etcd backup");
    eventually("retries", || proxy.metric(FAILURES) > 6.0);
    assert!(proxy.health() == 200 && proxy.metric(AGE) > 0.0);
    assert_eq!(proxy.times_logged("Connection refused"), 1);
    lab.backend.flush();
    eventually("a repair without the server", || lab.backend.rules() == right);

    let load = trip.clone().keep_busy();
    lab.api().revive();
    for host in [B, C, B, C, Y] {
        lab.write(&web.clone().on([host]));
    }
    let newer = lab.deploy(Service::new("newer", 11).on([X]));
    trip.reaches([Y]);
    proxy.comes_to_log("recovered: the API server works again");

    lab.api().kill();
    lab.api().sh("rm -r etcd; mv backup etcd");
    lab.api().revive();
    trip.comes_to_reach(X);
    eventually("the older state", || lab.backend.rules() == right);
    lab.from(A).to(newer.cluster_ip()).gets_no_answer();
    load.lost_nothing();
}

#[test]
fn a_silent_link_is_noticed_and_a_compacted_history_relisted() {
    let lab = with_private_server();
    let proxy = lab.start(Kind::Ours, &[]);
    let web = lab.deploy(Service::new("web", 10).on([X]));
    let load = lab.from(A).to(web.cluster_ip()).keep_busy();
    drop_packets(&lab, "add");
    eventually("the silence to be noticed", || proxy.metric(AGE) > 0.0);
    // A restart empties the watch cache, so our version is gone from its history.
    lab.write(&web.clone().on([Y]));
    lab.api().kill();
    lab.api().revive();
    drop_packets(&lab, "del");
    lab.from(A).to(web.cluster_ip()).comes_to_reach(Y);
    eventually("fresh data", || proxy.metric(AGE) == 0.0);
    load.lost_nothing();
}

#[test]
#[ignore = "it takes five minutes, so `make soak` runs it"]
fn a_server_that_acknowledges_packets_but_has_stalled_is_noticed() {
    let lab = with_private_server();
    let proxy = lab.start(Kind::Ours, &[]);
    let web = lab.deploy(Service::new("web", 10).on([X]));
    lab.api().stall(true);
    let noticed_after = (1..300).find(|_| {
        std::thread::sleep(Duration::from_secs(1));
        proxy.metric(AGE) > 0.0
    });
    lab.api().stall(false);
    println!("noticed after {} s", noticed_after.expect("the stall to be noticed"));
    lab.write(&web.clone().on([Y]));
    lab.from(A).to(web.cluster_ip()).comes_to_reach(Y);
}

#[test]
fn after_a_fault_of_the_link_the_watch_resumes() {
    let lab = with_private_server();
    (0..50).flat_map(|index| objects::bulk(index, 5)).for_each(|object| lab.put(&object));
    let proxy = lab.start(Kind::Ours, &[]);
    let web = lab.deploy(Service::new("web", 10).on([X]));
    let for_a_start = wire_bytes();
    drop_packets(&lab, "add");
    let newer = Service::new("newer", 11).on([B]);
    lab.write(&web.clone().on([Y]));
    lab.write(&newer);
    eventually("each connection to be given up", || proxy.metric(FAILURES) >= 3.0);
    assert!(proxy.metric(AGE) > 20.0, "the silence counts towards the age");
    drop_packets(&lab, "del");
    lab.from(A).to(web.cluster_ip()).comes_to_reach(Y);
    lab.from(A).to(newer.cluster_ip()).comes_to_reach(B);
    assert!(wire_bytes() - for_a_start < for_a_start / 3.0, "{} after {for_a_start}", wire_bytes());
    assert_eq!(proxy.times_logged(RELISTS), 0);
}

#[test]
fn a_restore_is_noticed_even_once_the_server_has_passed_our_version() {
    let lab = with_private_server();
    let proxy = lab.start(Kind::Ours, &[]);
    let web = lab.deploy(Service::new("web", 10).on([X]));
    let restart = |script: &str| {
        lab.api().kill();
        lab.api().sh(script);
        lab.api().revive();
    };
    restart("cp -a etcd backup");
    for host in [B, C].repeat(15) {
        lab.write(&web.clone().on([host]));
    }
    let lost = lab.deploy(Service::new("lost", 11).on([X]));
    sh("ip link set api0 down");
    restart("rm -r etcd; mv backup etcd");
    // The last objects that the proxy has seen are written again, later than it saw them.
    for host in [B, Y].repeat(30) {
        lab.write(&web.clone().on([host]));
    }
    lab.write(&Service::new("barrier", 250).only_port(999).on([C]));
    sh("ip link set api0 up");
    proxy.comes_to_log(RELISTS);
    eventually("the lost Service to go", || !lab.backend.save().contains("10.96.0.11"));
    lab.from(A).to(lost.cluster_ip()).gets_no_answer();
    lab.from(A).to(web.cluster_ip()).comes_to_reach(Y);
    eventually("fresh data", || proxy.metric(AGE) == 0.0);
}

/// Starts a proxy behind the balancer, and waits until only its watches have connections.
fn start_behind(balancer: &Balancer, lab: &Lab, flags: &[&str]) -> Proxy {
    let proxy = lab.start(Kind::Ours, &[flags, &[THROUGH_BALANCER]].concat());
    eventually("the watches", || proxy.metric(AGE) == 0.0 && balancer.clients().len() == 3);
    proxy
}

#[test]
fn a_restart_that_one_connection_shows_has_every_kind_listed() {
    let (lab, balancer) = (with_private_server(), Balancer::start(None));
    let web = Service::new("web", 10).with_node_port().on([X]);
    lab.write(&web);
    lab.api().kill();
    lab.api().sh("cp -a etcd backup");
    lab.api().revive();
    let mut moved = objects::node(NODE1);
    moved["status"]["addresses"][0]["address"] = "192.0.2.77".into();
    lab.put(&moved);
    lab.write(&web.clone().on([Y]));
    lab.write(&Service::new("lost", 11).on([X]));
    let proxy = start_behind(&balancer, &lab, &["--nodeport-addresses=primary"]);

    balancer.freeze();
    lab.api().kill();
    lab.api().sh("rm -r etcd; mv backup etcd");
    lab.api().revive();
    // The server's version passes the proxy's, so it would resume any watch.
    (0..30).for_each(|port| lab.write(&Service::new("other", 12).only_port(2000 + port).on([C])));
    balancer.close(1);
    lab.from(OUTSIDE).to(web.node_port()).by(Way::IPV4).comes_to_reach(X);
    eventually("the lost Service to go", || !lab.backend.save().contains("10.96.0.11"));
    eventually("fresh data", || proxy.metric(AGE) == 0.0);
}

#[test]
fn a_balancer_that_closes_connections_or_loses_its_link_costs_no_list() {
    let (lab, balancer) = (Lab::new(crate::BINARY, Backend::Nft), Balancer::start(None));
    (0..50).flat_map(|index| objects::bulk(index, 5)).for_each(|object| lab.put(&object));
    let proxy = start_behind(&balancer, &lab, &[]);
    let for_a_start = wire_bytes();
    balancer.close(3);
    lab.settle();
    // The Node's watch must be back too, or the next close could cut its handshake short.
    let mut node = objects::node(NODE1);
    node["spec"]["taints"] =
        serde_json::json!([{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]);
    lab.put(&node);
    proxy.comes_to_answer(503);

    balancer.lose_server(true);
    balancer.close(3);
    eventually("retries", || balancer.turned_away() > 6 && proxy.metric(AGE) > 0.0);
    balancer.lose_server(false);
    lab.settle();
    eventually("fresh data", || proxy.metric(AGE) == 0.0);
    assert!(wire_bytes() - for_a_start < for_a_start / 2.0, "{} after {for_a_start}", wire_bytes());
    assert_eq!(proxy.times_logged(RELISTS), 0);
}

#[test]
fn idle_connections_outlast_a_balancers_limit_of_35_seconds() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    let balancer = Balancer::start(Some(Duration::from_secs(35)));
    let _proxy = start_behind(&balancer, &lab, &[]);
    let clients = balancer.clients();
    // The kernel's timer for that limit may be an eighth late.
    std::thread::sleep(Duration::from_secs(41));
    lab.settle();
    assert_eq!(balancer.clients(), clients);
}

#[test]
fn a_server_without_its_etcd_is_listed_from_its_cache() {
    let lab = with_private_server();
    let web = Service::new("web", 10).on([X]);
    lab.write(&web);
    // This proves that the cache has the Service.
    drop(lab.start(Kind::Ours, &["--state-dir="]));
    lab.backend.flush();
    lab.api().kill_etcd();
    let proxy = lab.launch(Kind::Ours, &[]);
    lab.from(A).to(web.cluster_ip()).comes_to_reach(X);
    eventually("open watches", || proxy.metric(AGE) == 0.0);
}

#[test]
fn a_list_in_pages_has_every_object() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    for index in 0..501 {
        lab.api().create(&objects::bulk(index, 1)[1]);
    }
    let flags = Invocation::parse(lab.flags()).unwrap().flags;
    let client = Client::new(Location::of(&config::load(&flags).unwrap().0));
    let count = |is_paged| {
        let mut listed = 0;
        let note = |update| listed += usize::from(matches!(update, Update::Listed(_)));
        Watcher::new(&client, model::objects::Kind::Slice, "node1", note).list(is_paged).unwrap();
        listed
    };
    let whole = count(false);
    assert!(whole > 500 && count(true) == whole, "{whole}");
}

#[test]
fn a_lasting_refusal_names_the_role_and_a_new_file_ends_its_wait() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    let with_token =
        |token| replace_file(KUBECONFIG, pki::kubeconfig(CLUSTER, &format!("token: {token}")));
    with_token(POWERLESS_TOKEN);
    let proxy = lab.launch(Kind::Ours, &[]);
    proxy.comes_to_log("an API server also says this for a moment while it starts");
    let failures = || proxy.try_metric(FAILURES);
    // The fifth failure of each of the three watchers begins a wait of at least 30 s.
    eventually("the long wait", || failures() == Some(15.0));
    assert!(proxy.log().contains("system:node-proxier"), "{}", proxy.log());
    let closed = sh("ss -Htn state time-wait dport = 6443");
    assert!(closed.lines().count() <= 1, "only the event's connection may have closed: {closed}");
    with_token(PROXY_TOKEN);
    lab.settle();
    assert_eq!(failures(), Some(15.0));
}

#[test]
fn the_servers_name_is_resolved_again_when_its_address_dies() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    lab.api().sh("ip addr replace 198.18.0.7 dev lo");
    sh(&format!("echo '198.18.0.7 kubernetes' >{DIR}/hosts; mount --bind {DIR}/hosts /etc/hosts"));
    let _proxy = lab.start(Kind::Ours, &["--master=https://kubernetes:6443"]);
    lab.api().sh("ip addr del 198.18.0.7/32 dev lo");
    sh(&format!("echo '198.18.0.1 kubernetes' >{DIR}/hosts"));
    let web = lab.deploy(Service::new("web", 10).on([X]));
    lab.from(A).to(web.cluster_ip()).reaches([X]);
}

#[test]
fn a_new_authority_certificate_and_token_are_picked_up() {
    let lab = with_private_server();
    pki::proxy_certificate("client", pki::P256, 10);
    replace_file(
        KUBECONFIG,
        pki::kubeconfig(CLUSTER, "client-certificate: client.crt, client-key: client.key"),
    );
    let proxy = lab.start(Kind::Ours, &[]);
    proxy.comes_to_log("the kubeconfig's credential expires at");
    assert!(proxy.metric("edge_kube_proxy_credential_expiry_timestamp_seconds") > 1.7e9);

    lab.api().kill();
    lab.api().replace_authority();
    lab.api().revive();
    proxy.comes_to_log("not signed by the kubeconfig's certificate-authority");
    lab.api().hand_out_authority();
    proxy.comes_to_log("401 Unauthorized");
    pki::proxy_certificate("client", pki::P256, 100);
    lab.settle();
    drop(proxy);

    sh(&format!("cd {DIR}; echo stale >old; echo {PROXY_TOKEN} >new; ln -s old token"));
    replace_file(KUBECONFIG, pki::kubeconfig(CLUSTER, "tokenFile: token"));
    let proxy = lab.launch(Kind::Ours, &[]);
    proxy.comes_to_log("401 Unauthorized");
    sh(&format!("cd {DIR}; ln -sf new token"));
    lab.settle();
}

#[test]
fn a_clock_in_1970_is_blamed_and_its_step_survived() {
    let Some(library) = tools::faketime() else { return };
    let lab = Lab::new(crate::DYNAMIC_BINARY, Backend::Nft);
    replace_file("/run/lab/clock", "@1970-01-02 00:00:00");
    let settings = [
        ("FAKETIME_TIMESTAMP_FILE", "/run/lab/clock"),
        ("FAKETIME_NO_CACHE", "1"),
        ("DONT_FAKE_MONOTONIC", "1"),
    ];
    let mut proxy =
        Proxy::spawn(lab.proxy_command(Kind::Ours).env("LD_PRELOAD", library).envs(settings));
    proxy.comes_to_log("this node's clock says 1970-01-02");
    replace_file("/run/lab/clock", "+0");
    lab.settle();
    eventually("fresh data", || proxy.metric(AGE) == 0.0);
    proxy.stop();
}

//! What failover does while the API server is away, and when it has just come back.

use std::sync::Arc;

use lab::balancer::{Balancer, THROUGH_BALANCER};
use lab::*;
use model::failover::Memo;
use serde_json::json;

use crate::snapshot;

const AGE: &str = "edge_kube_proxy_data_age_seconds";

on_every_engine!(Lab::new: pods_that_the_control_plane_lost_with_the_site_are_held);

/// Writes node1's Ready condition, as kubelet or the node controller does.
fn set_node_ready(lab: &Lab, status: &str, minute: u8) {
    let (mut node, time) = (objects::node(NODE1), format!("2026-01-01T00:{minute:02}:00Z"));
    node["status"]["conditions"] =
        json!([{"type": "Ready", "status": status, "lastTransitionTime": time}]);
    lab.put(&node);
}

/// The proxy's way to the API server. A cut closes the watches, so that it shows at once.
struct Link(Arc<Balancer>);

impl Link {
    fn start(lab: &Lab) -> (Link, Proxy) {
        (Link(Balancer::start(None)), lab.start(Kind::Ours, &[THROUGH_BALANCER]))
    }

    fn cut(&self, proxy: &Proxy) {
        let failures = || proxy.metric("edge_kube_proxy_source_failures_total");
        let before = failures();
        self.0.lose_server(true);
        self.0.close(usize::MAX);
        eventually("the outage to be noticed", || failures() >= before + 6.0);
    }

    fn mend(&self, proxy: &Proxy) {
        self.0.lose_server(false);
        eventually("fresh data", || proxy.metric(AGE) == 0.0);
    }
}

fn restart(lab: &Lab) -> Proxy {
    let proxy = lab.launch(Kind::Ours, &[THROUGH_BALANCER]);
    proxy.comes_to_answer(200);
    proxy
}

fn pod(host: Host) -> Endpoint {
    Endpoint::from(host).of_pod(host.name)
}

fn unready(host: Host) -> Endpoint {
    Endpoint::unready(host).of_pod(host.name)
}

fn comes_to_save(count: usize, is_meant: fn(&Memo) -> bool) {
    eventually("the snapshot", || {
        std::fs::exists("/run/lab/state/snapshot").unwrap()
            && snapshot::saved().memos.iter().filter(|memo| is_meant(memo)).count() >= count
    });
}

fn pods_that_the_control_plane_lost_with_the_site_are_held(lab: &Lab) {
    set_node_ready(lab, "True", 0);
    let web = Service::new("web", 10).on([pod(B), pod(X)]);
    let promoted = Service::new("promoted", 11).on([pod(B), unready(Y)]);
    let replaced = Service::new("replaced", 12).on([pod(B)]);
    lab.put_all([&web, &promoted, &replaced].into_iter().flat_map(Service::objects));
    let (link, proxy) = Link::start(lab);
    let to = |service: &Service| lab.from(A).to(service.cluster_ip());

    link.cut(&proxy);
    set_node_ready(lab, "Unknown", 1);
    lab.write(&web.clone().on([unready(B), unready(X)]));
    lab.write(&promoted.clone().on([unready(B), pod(Y)]));
    lab.write(&replaced.clone().on([Endpoint::unready(B).of_pod("a later pod")]));
    let load = to(&web).keep_busy();
    link.mend(&proxy);
    lab.settle();
    proxy.comes_to_have(4, "held");
    link.cut(&proxy);
    load.lost_nothing();
    to(&web).reaches([B, X]);
    to(&promoted).reaches([Y]);
    to(&replaced).is_refused();
    assert!(lab.command(&["explain", "web"]).ok().contains("failover: held"));

    // A power cut, and a boot without the server. Only the other node's pod can still be there.
    comes_to_save(4, |memo| matches!(memo, Memo::Held(_)));
    drop(proxy);
    snapshot::reboot(lab);
    let proxy = restart(lab);
    to(&web).reaches([X]);

    set_node_ready(lab, "True", 2);
    lab.write(&web.clone().on([pod(B), pod(X)]));
    link.mend(&proxy);
    proxy.comes_to_have(0, "held");
    to(&web).comes_to_reach_only([B, X]);
}

#[test]
fn an_unready_pod_is_not_held_after_an_outage_of_the_server_alone_and_an_event_reports_that() {
    let lab = Lab::new(crate::BINARY, Backend::Legacy);
    set_node_ready(&lab, "True", 0);
    let (link, proxy) = Link::start(&lab);
    let [first, second] =
        [("first", 10), ("second", 11)].map(|(name, number)| Service::new(name, number));
    lab.write(&second.clone().on([pod(X)]));
    lab.deploy(first.clone().on([pod(B)]));
    lab.deploy(first.clone().on([unready(B)]));
    lab.from(A).to(first.cluster_ip()).is_refused();

    link.cut(&proxy);
    lab.write(&second.clone().on([unready(X)]));
    eventually("an outage that is worth an event", || proxy.metric(AGE) > 4.0);
    link.mend(&proxy);
    let trip = lab.from(A).to(second.cluster_ip());
    eventually("the refusal", || Way::ALL.iter().all(|way| trip.once(*way) == Answer::Refused));
    let path = "/api/v1/namespaces/default/events?fieldSelector=reason=OutageEnded";
    eventually("the event", || {
        let events = lab.api().request("GET", path, &json!(null)).to_string();
        events.contains("the API server could not be reached for")
    });
}

#[test]
fn failover_works_after_a_restart_during_the_outage() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    let web = Service::new("web", 10).on([pod(B), pod(X)]);
    lab.write(&web);
    let (link, mut proxy) = Link::start(&lab);
    let trip = lab.from(A).to(web.cluster_ip());
    trip.reaches([B, X]);
    proxy.comes_to_have_probed(6);
    link.cut(&proxy);
    proxy.stop();

    lab.unplug(NODE2);
    let proxy = restart(&lab);
    lab.wait_for_two_polls(&proxy);
    let answers = trip.clone().by(Way::TCP).within(TIMEOUT).begin_many(12)();
    assert_eq!(answers, [Some("b".into())].into());
    // A process that is killed leaves the endpoint out, and the next one must put it back.
    drop(proxy);
    lab.plug_in(NODE2);
    let _proxy = restart(&lab);
    trip.comes_to_reach_only([B, X]);
}

/// Writes what libcni keeps of a pod's sandbox, whose namespace is that of `at`.
fn cache_result(sandbox: &str, name: &str, uid: &str, at: Host, namespace: &str) {
    let ips = [format!("{}/24", at.ip(false)), format!("{}/64", at.ip(true))];
    let result = json!({
        "kind": "cniCacheV1", "containerId": sandbox, "ifName": "eth0", "networkName": "lab",
        "cniArgs": [["K8S_POD_NAMESPACE", "default"], ["K8S_POD_NAME", name], ["K8S_POD_UID", uid]],
        "result": {
            "interfaces": [{"name": "cni0"}, {"name": "eth0", "sandbox": format!("/var/run/netns/{namespace}")}],
            "ips": ips.map(|address| json!({"interface": 1, "address": address})),
        },
    });
    replace_file(&format!("/var/lib/cni/results/lab-{sandbox}-eth0"), result.to_string());
}

#[test]
fn a_pod_is_followed_to_its_new_address_and_a_stranger_at_the_old_one_gets_nothing() {
    let lab = Lab::new(crate::BINARY, Backend::Legacy).in_mode(Mode::Nftables);
    sh("mount -t tmpfs none /var/lib; mkdir -p /var/lib/cni/results");
    lab.show_pods(&[A, B, C]);
    cache_result("1", "web", "b", B, "b");
    // A static pod, a file that has outlived its pod, and one that is damaged.
    cache_result("2", "mirror-node1", "the hash of its manifest", A, "a");
    cache_result("3", "gone", "gone", B, "gone");
    replace_file("/var/lib/cni/results/damaged", "{\"kind\": [");
    let (web, mirror) =
        (Service::new("web", 10).on([pod(B)]), Service::new("mirror", 11).on([pod(A)]));
    lab.put_all([&web, &mirror].into_iter().flat_map(Service::objects));
    let (link, mut proxy) = Link::start(&lab);
    link.cut(&proxy);
    let trip = lab.from(NODE1).to(web.cluster_ip());

    lab.unplug(B);
    sh("rm /var/lib/cni/results/lab-1-eth0");
    cache_result("4", "web", "b", C, "c");
    trip.comes_to_reach_only([C]);
    lab.from(NODE1).to(mirror.cluster_ip()).reaches([A]);

    cache_result("5", "stranger", "stranger", B, "b");
    proxy.comes_to_have(2, "reassigned");
    lab.plug_in(B);
    trip.reaches([C]);
    assert!(lab.command(&["explain", "web"]).ok().contains("another pod has its address"));
    proxy.stop();
    lab.flush();
    let _proxy = restart(&lab);
    trip.comes_to_reach_only([C]);

    sh("rm /var/lib/cni/results/lab-4-eth0");
    eventually("a refusal", || Way::ALL.iter().all(|way| trip.once(*way) == Answer::Refused));
}

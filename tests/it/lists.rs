//! Lists and watches through what may stand in front of an API server: a busy balancer, YurtHub, or
//! SuperEdge's proxy.

use std::io::Write;
use std::time::Duration;

use edge_kube_proxy::api::snapshot::Snapshot;
use lab::*;
use serde_json::json;

use crate::bad_input::{LIST, Mock, OK, event, list, set_up};

const AGE: &str = "edge_kube_proxy_data_age_seconds";
const CACHED_LIST: &str = "service-proxy-name&resourceVersion=0 ";
const ETCD_IS_DOWN: &str = "500 Internal Server Error";

#[test]
fn a_page_is_repeated_and_a_watch_follows_bookmarks_and_expiry() {
    let (lab, web, mock, proxy) = set_up();
    let page = json!({"metadata": {"continue": "a/b"}, "items": [web.object]}).to_string();
    mock.answer(LIST, OK, &page);
    mock.answer("&continue=a%2Fb ", "429 Too Many Requests", "");
    // The lists are asked for before the health port opens.
    proxy.comes_to_answer(503);
    assert_eq!(lab.backend.rules().len(), 0, "programmed from a partial list");
    mock.answer("&continue=a%2Fb ", OK, &list("5", &[]));
    lab.from(A).to(web.cluster_ip()).by(Way::IPV4).comes_to_reach(X);

    let bookmark = |version| event("BOOKMARK", json!({"metadata": {"resourceVersion": version}}));
    mock.answer("resourceVersion=5&", OK, &bookmark("9"));
    mock.answer("resourceVersion=9&", "429 Too Many Requests", "");
    // A watch that is merely closed is resumed.
    mock.answer("resourceVersion=9&", OK, &(bookmark("12") + "{\"type\":"));
    mock.answer("resourceVersion=12&", OK, &event("ERROR", json!({"kind": "Status", "code": 410})));
    mock.answer(LIST, OK, &list("20", &[]));
    eventually("the Service to go", || !lab.backend.save().contains("10.96.0.10"));
}

#[test]
fn after_an_outage_of_a_server_that_proves_nothing_a_list_follows() {
    let (lab, web, mock, proxy) = set_up();
    mock.answer(LIST, OK, &list("5", std::slice::from_ref(&web.object)));
    lab.from(A).to(web.cluster_ip()).by(Way::IPV4).comes_to_reach(X);
    proxy.comes_to_answer(200);
    mock.answer("resourceVersion=5&", "502 Bad Gateway", "");
    let _silent = mock.answer("resourceVersion=5&", OK, "");
    mock.answer(LIST, OK, &list("7", std::slice::from_ref(&web.object)));
    // A reset is what a server sends that has restarted during a short cut.
    let watch = mock.answer("resourceVersion=7&", OK, "");
    eventually("an open watch", || proxy.metric(AGE) == 0.0);
    socket2::SockRef::from(&watch).set_linger(Some(Duration::ZERO)).unwrap();
    drop(watch);
    let _silent = mock.answer("resourceVersion=7&", OK, "");
    mock.answer(LIST, OK, &list("9", &[]));
    eventually("the Service to go", || !lab.backend.save().contains("10.96.0.10"));
}

#[test]
fn an_older_cache_is_refused_but_a_restored_etcd_wins() {
    let (lab, web, mock, proxy) = set_up();
    let old = || list("5", std::slice::from_ref(&web.object));
    let trip = lab.from(A).to(web.cluster_ip()).by(Way::IPV4);
    mock.answer(LIST, ETCD_IS_DOWN, "");
    mock.answer(CACHED_LIST, OK, &old());
    trip.comes_to_reach(X);
    let deleted = web.clone().with(json!({"metadata": {"resourceVersion": "8"}})).object;
    let expired = event("ERROR", json!({"code": 410}));
    mock.answer("resourceVersion=5&", OK, &(event("DELETED", deleted) + &expired));
    eventually("the Service to go", || !lab.backend.save().contains("10.96.0.10"));

    mock.answer(LIST, ETCD_IS_DOWN, "");
    mock.answer(CACHED_LIST, OK, &old());
    proxy.comes_to_log("the server's cache is at version 5, older than the 8");
    assert!(proxy.metric(AGE) > 0.0 && !lab.backend.save().contains("10.96.0.10"));
    mock.answer(LIST, OK, &old());
    trip.comes_to_reach(X);
}

#[test]
fn a_cache_that_is_older_than_the_snapshot_is_refused() {
    let (lab, web, mock, proxy) = set_up();
    drop((proxy, mock.request(LIST)));
    let start = || lab.launch(Kind::Ours, &Mock::FLAGS[..2]);
    let (proxy, old) = (start(), list("5", std::slice::from_ref(&web.object)));
    mock.answer(LIST, OK, &old);
    let mut watch = mock.answer("resourceVersion=5&", OK, "");
    let has_saved = |version| {
        let saved = std::fs::read("/run/lab/state/snapshot").unwrap_or_default();
        Snapshot::read(&mut &saved[..]).is_ok_and(|it| it.header.versions[0] == version)
    };
    eventually("the first snapshot", || has_saved(5));
    let deleted = web.clone().with(json!({"metadata": {"resourceVersion": "8"}})).object;
    watch.write_all(event("DELETED", deleted).as_bytes()).unwrap();
    eventually("the deletion to be saved", || has_saved(8));
    drop(proxy);

    let proxy = start();
    mock.answer(LIST, ETCD_IS_DOWN, "");
    mock.answer(CACHED_LIST, OK, &old);
    proxy.comes_to_log("the server's cache is at version 5, older than the 8");
    proxy.comes_to_answer(200);
    assert!(!lab.backend.save().contains("10.96.0.10"));
}

#[test]
fn a_list_may_take_22_seconds_to_begin() {
    let (lab, web, mock, _proxy) = set_up();
    let (_given_up, mut cached) = (mock.request(LIST), mock.request(CACHED_LIST));
    std::thread::sleep(Duration::from_secs(22));
    let body = list("5", std::slice::from_ref(&web.object));
    write!(cached, "HTTP/1.1 {OK}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
    lab.from(A).to(web.cluster_ip()).by(Way::IPV4).comes_to_reach(X);
}

fn behind(nodes: crate::bad_input::Nodes) -> (Lab, Service, Mock, Proxy) {
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    let web = Service::new("web", 10).with_node_port().on([X]);
    let mock = Mock::start(web.slice(false), nodes);
    let proxy =
        lab.launch(Kind::Ours, &[&Mock::FLAGS[..], &["--nodeport-addresses=primary"]].concat());
    (lab, web, mock, proxy)
}

#[test]
fn superedge_gives_no_versions_and_a_node_only_by_name() {
    let (lab, web, mock, proxy) = behind(|request| match request.contains("/nodes/node1 ") {
        true => Some((OK, objects::node(NODE1).to_string())),
        false => Some(("404 Not Found", String::new())),
    });
    let without_version = |items| json!({"metadata": {}, "items": items}).to_string();
    mock.answer(LIST, OK, &without_version(json!([web.object])));
    let mut watch = mock.answer("Bookmarks=true&timeoutSeconds=", OK, "");
    let trip = lab.from(OUTSIDE).to(web.node_port()).by(Way::IPV4);
    trip.comes_to_reach(X);
    eventually("fresh data", || proxy.metric(AGE) == 0.0);
    assert_eq!(proxy.times_logged("404"), 0);

    // It cannot resume a watch, and it lists nothing while it starts.
    let changed = web.clone().with(json!({"metadata": {"resourceVersion": "8"}})).object;
    watch.write_all(event("MODIFIED", changed).as_bytes()).unwrap();
    drop(watch);
    mock.answer(LIST, OK, &without_version(json!([])));
    proxy.comes_to_log("listing services at http://127.0.0.1:6443: the list has neither");
    trip.reaches([X]);
}

#[test]
fn no_failure_of_the_node_holds_up_the_services() {
    let cases: [(crate::bad_input::Nodes, _); 4] = [
        (
            |_| Some(("404 Not Found", String::new())),
            Some("listing nodes at http://127.0.0.1:6443: 404"),
        ),
        (
            |_| Some(("403 Forbidden", String::new())),
            Some("listing nodes at http://127.0.0.1:6443: 403"),
        ),
        (|_| None, None),
        (
            |it| {
                Some(if it.contains("watch=") {
                    (ETCD_IS_DOWN, "".into())
                } else {
                    (OK, list("1", &[]))
                })
            },
            Some("watching nodes at http://127.0.0.1:6443: 500"),
        ),
    ];
    std::thread::scope(|scope| {
        for (nodes, warning) in cases {
            scope.spawn(move || {
                let (lab, web, mock, proxy) = behind(nodes);
                let services = list("1", std::slice::from_ref(&web.object));
                mock.answer(LIST, OK, &services);
                let mut watch = mock.answer("watch=true", OK, "");
                lab.from(A).to(web.cluster_ip()).by(Way::IPV4).comes_to_reach(X);
                proxy.comes_to_answer(200);
                warning.into_iter().for_each(|warning| proxy.comes_to_log(warning));
                assert!(proxy.metric(AGE) > 0.0);

                let rendered = std::thread::scope(|scope| {
                    let flags = ["render", "--master=http://127.0.0.1:6443"];
                    let render = scope.spawn(move || {
                        process::run(std::process::Command::new(crate::BINARY).args(flags))
                    });
                    mock.answer(LIST, OK, &services);
                    render.join().unwrap().ok()
                });
                assert!(rendered.contains("10.96.0.10"), "{rendered}");

                watch.write_all(event("ERROR", json!({"code": 410})).as_bytes()).unwrap();
                mock.answer(LIST, OK, &list("2", &[]));
                eventually("the Service to go", || !lab.backend.save().contains("10.96.0.10"));
            });
        }
    });
}

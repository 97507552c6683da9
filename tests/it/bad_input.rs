//! Replies that no real server sends, odd objects, and rude clients.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use lab::*;
use serde_json::{Value, json};

/// A plain-HTTP server that lists one slice, and leaves the Services to the test.
pub struct Mock(Receiver<(String, TcpStream)>);

/// The status and body for a request about Nodes, or `None` to leave it unanswered.
pub type Nodes = fn(&str) -> Option<(&'static str, String)>;

impl Mock {
    pub const FLAGS: [&str; 3] = ["--from-file=", "--master=http://127.0.0.1:6443", "--state-dir="];

    pub fn start(slice: Value, nodes: Nodes) -> Mock {
        let (listener, (forward, requests)) =
            (TcpListener::bind("127.0.0.1:6443").unwrap(), mpsc::channel());
        std::thread::spawn(move || {
            let mut held_open = Vec::new();
            for mut client in listener.incoming().map(Result::unwrap) {
                let head: Vec<_> = BufReader::new(&client)
                    .lines()
                    .map_while(Result::ok)
                    .take_while(|l| !l.is_empty())
                    .collect();
                let request = head.first().cloned().unwrap_or_default();
                // YurtHub knows its clients by the first word.
                let is_ours = |line: &String| {
                    line.starts_with("user-agent: kube-proxy/")
                        && line.contains(" edge-kube-proxy/")
                };
                assert!(head.is_empty() || head.iter().any(is_ours), "{head:?}");
                // YurtHub would take a part of a list for the whole.
                let selects_more =
                    request.contains("fieldSelector") && !request.contains("/nodes?");
                assert!(!request.contains("limit=") && !selects_more, "{request}");
                if request.contains("/services?") {
                    let _test_is_over = forward.send((request, client));
                    continue;
                }
                let is_watch = request.contains("watch=true");
                let answer = match request.contains("/nodes") {
                    true => nodes(&request),
                    false if is_watch => Some((OK, String::new())),
                    false => Some((OK, list("1", std::slice::from_ref(&slice)))),
                };
                answer.iter().for_each(|(status, body)| reply(&mut client, status, body));
                if answer.is_none_or(|(status, _)| is_watch && status == OK) {
                    held_open.push(client);
                }
            }
        });
        Mock(requests)
    }

    /// Takes the next request, which must contain `expected`.
    #[track_caller]
    pub fn request(&self, expected: &str) -> TcpStream {
        let (request, client) = self.0.recv_timeout(TIMEOUT).expect("a request");
        assert!(request.contains(expected), "expected {expected} in {request}");
        client
    }

    #[track_caller]
    pub fn answer(&self, expected: &str, status: &str, body: &str) -> TcpStream {
        let mut client = self.request(expected);
        reply(&mut client, status, body);
        client
    }
}

fn reply(client: &mut TcpStream, status: &str, body: &str) {
    let _client_left = client
        .write_all(format!("HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{body}").as_bytes());
}

pub fn list(version: &str, items: &[Value]) -> String {
    json!({"kind": "List", "metadata": {"resourceVersion": version}, "items": items}).to_string()
}

pub fn event(kind: &str, object: Value) -> String {
    format!("{}\n", json!({"type": kind, "object": object}))
}

pub const LIST: &str = "service-proxy-name HTTP";
pub const OK: &str = "200 OK";

/// The server has no Node.
pub fn set_up() -> (Lab, Service, Mock, Proxy) {
    let (lab, web) =
        (Lab::with_file(crate::BINARY, Backend::Legacy), Service::new("web", 10).on([X]));
    let no_node =
        |it: &str| Some((OK, if it.contains("watch=") { "".into() } else { list("1", &[]) }));
    let mock = Mock::start(web.slice(false), no_node);
    let proxy = lab.launch(Kind::Ours, &Mock::FLAGS);
    (lab, web, mock, proxy)
}

#[test]
fn bad_replies_are_refused_by_name_and_the_rules_stay() {
    let good = |web: &Service| list("1", std::slice::from_ref(&web.object));
    let many: String = (0..2000).map(|n| format!(r#"{{"metadata":{{"name":"s{n}"}}}},"#)).collect();
    // What the reply starts with, what then repeats for ever, and the warning.
    let replies = [
        (
            r#"{"metadata":{"resourceVersion":"2"},"items":[{"metadata":"#,
            String::new(),
            "cut short",
        ),
        (
            "<html>Sign in to this network</html>",
            String::new(),
            "expected a JSON list object, found `<`",
        ),
        (r#"{"kind":"Status"}"#, String::new(), "it has no `items`"),
        (
            r#"{"metadata":{"resourceVersion":"2"},"items":[{"spec":{oops}}]}"#,
            String::new(),
            "not valid JSON",
        ),
        (r#"{"items":[{"a":""#, "x".repeat(65536), "does not end"),
        (r#"{"items":["#, "[".repeat(65536), "does not end"),
        (r#"{"items":["#, " ".repeat(65536), "endless white space"),
        (r#"{"items":["#, many, "over 100000 objects"),
    ];
    std::thread::scope(|scope| {
        for (start, repeated, warning) in &replies {
            scope.spawn(move || {
                let (lab, web, mock, proxy) = set_up();
                mock.answer(LIST, OK, &good(&web));
                let trip = lab.from(A).to(web.cluster_ip()).by(Way::IPV4);
                trip.comes_to_reach(X);
                proxy.comes_to_answer(200);
                mock.answer("watch=true", OK, "garbage\n");
                let mut client = mock.answer(LIST, OK, start);
                let refused_in_time = repeated.is_empty()
                    || (0..5000).any(|_| client.write_all(repeated.as_bytes()).is_err());
                drop(client);
                proxy.comes_to_log(warning);
                trip.reaches([X]);
                assert!(
                    refused_in_time && proxy.health() == 200 && proxy.status("VmHWM") < 64 * 1024,
                    "{warning}"
                );
            });
        }
    });
}

#[test]
fn an_unreadable_object_keeps_its_old_rules_and_holds_up_no_other() {
    let (lab, web, mock, proxy) = set_up();
    mock.answer(LIST, OK, &list("1", std::slice::from_ref(&web.object)));
    let mut watch = mock.answer("watch=true", OK, "");
    for (number, (fields, warning)) in (20..).zip([
        (json!({"spec": {"ports": "many"}}), "not used: invalid type"),
        (
            json!({"status": {"x": "x".repeat(17 << 20)}}),
            "not used: larger than the limit of 16 MiB",
        ),
    ]) {
        let (odd, next) = (web.clone().with(fields).object, Service::new("next", number));
        // A real server sends the type first.
        write!(
            watch,
            "{{\"type\":\"MODIFIED\",\"object\":{odd}}}\n{}",
            event("ADDED", next.object.clone())
        )
        .unwrap();
        proxy.comes_to_log(&format!("Service default/web: {warning}"));
        eventually("the next Service", || {
            lab.backend.save().contains(&format!("10.96.0.{number}"))
        });
        lab.from(A).to(web.cluster_ip()).by(Way::IPV4).reaches([X]);
    }
}

#[test]
fn a_service_with_deeply_nested_managed_fields_is_followed() {
    let lab = Lab::new(crate::BINARY, Backend::Legacy);
    let mut proxy = lab.start(Kind::Ours, &[]);
    let web = lab.deploy(Service::new("web", 10).with_load_balancer("VIP").on([X]));
    let outside = lab.from(OUTSIDE).to(web.load_balancer()).by([Way::TCP4]);
    outside.reaches([X]);
    // This is deeper than the 128 levels that `serde_json` reads into a value.
    let nested = (0..200).fold(json!({}), |inner, _| json!({"f:x": inner}));
    let manager = json!({
        "manager": "deep", "operation": "Apply", "apiVersion": "v1",
        "fieldsType": "FieldsV1", "fieldsV1": nested,
    });
    let web = lab.deploy(web.with(json!({
        "metadata": {"managedFields": [manager]},
        "spec": {"loadBalancerSourceRanges": ["203.0.113.0/25"]},
    })));
    let stored = lab.api().request("GET", &api_server::path_of(&web.object), &Value::Null);
    assert!(stored.is_null(), "the server has dropped the nested fields: {stored}");
    // The Service comes in a watch first, and then in a list.
    for _start in 0..2 {
        outside.gets_no_answer();
        lab.from(A).to(web.cluster_ip()).reaches([X]);
        assert_eq!(proxy.times_logged("not used"), 0);
        proxy.stop();
        proxy = lab.start(Kind::Ours, &[]);
    }
}

#[test]
fn odd_names_and_addresses_stay_text_and_cost_only_themselves() {
    let lab = Lab::with_file(crate::BINARY, Backend::Nft);
    let proxy = lab.start(Kind::Ours, &[]);
    let odd = Service::new("a\"b\n-A INPUT -j DROP\u{1b}[2J", 10)
        .with_load_balancer("VIP")
        .externally_local()
        .on([B]);
    let odd = lab.deploy(odd.with(json!({
        "spec": {"externalIPs": ["-j DROP", null], "sessionAffinity": "Cookie", "loadBalancerSourceRanges": [""], "future": 1},
    })));
    let mut wrong_family = odd.slice(true);
    (wrong_family["metadata"]["name"], wrong_family["addressType"]) =
        ("wrong".into(), "IPv4".into());
    lab.put(&wrong_family);
    lab.settle();
    lab.from(A).to(odd.cluster_ip()).reaches([B]);
    lab.from(OUTSIDE).to(odd.load_balancer()).gets_no_answer();
    assert!(!lab.backend.save().contains("-A INPUT -j DROP"));
    assert!(
        proxy.log().lines().all(|line| line.starts_with("20") && !line.contains('\u{1b}')),
        "{}",
        proxy.log()
    );
    assert_eq!(proxy.metric("edge_kube_proxy_problems{reason=\"InvalidObject\"}"), 2.0);
    let body = http_get(([127, 0, 0, 1], odd.health_check_port()).into(), "/").2;
    assert_eq!(
        serde_json::from_str::<Value>(&body).unwrap()["service"]["name"],
        odd.object["metadata"]["name"]
    );
}

#[test]
fn slow_large_and_numerous_clients_do_not_starve_the_health_port() {
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    let proxy = lab.start(Kind::Ours, &[]);
    let connect = || TcpStream::connect("127.0.0.1:10256").unwrap();
    let status_after = |request: &[u8]| {
        let (mut client, mut status) = (connect(), [0; 12]);
        client.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        client.write_all(request).and_then(|()| client.read_exact(&mut status)).unwrap();
        String::from_utf8_lossy(&status[9..]).into_owned()
    };
    assert_eq!(
        status_after(
            format!("GET /healthz HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(9000)).as_bytes()
        ),
        "431"
    );
    assert_eq!(status_after(b"\x16\x03\x01\x02\x00"), "400");
    assert_eq!(status_after(b"GET /healthz HTT"), "408");
    let _idlers: Vec<_> = (0..400).map(|_| connect()).collect();
    assert_eq!(proxy.health(), 200);
    assert!(proxy.descriptors() < 200);
}

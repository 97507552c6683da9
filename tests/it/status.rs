//! The health and metrics ports, held against kube-proxy's.

use std::collections::BTreeSet;

use lab::*;
use serde_json::{Value, json};

fn get_json(port: u16, path: &str) -> (u16, Value) {
    let (code, head, body) = local_get(port, path);
    assert!(head.contains("Content-Type: application/json"), "{head}");
    (code, serde_json::from_str(&body).unwrap())
}

/// The value with each time blanked.
fn shape(value: &Value) -> Value {
    match value {
        Value::Object(fields) => {
            fields.iter().map(|(name, value)| (name.clone(), shape(value))).collect()
        }
        Value::String(time) if time.starts_with("20") => "a time".into(),
        other => other.clone(),
    }
}

struct Answers {
    health: Vec<(u16, Value)>,
    plain: Vec<(u16, String)>,
    configuration: Value,
    /// Each sample's name and labels, and each `# TYPE` line.
    series: BTreeSet<String>,
}

fn interview(lab: &Lab, kind: Kind) -> Answers {
    lab.put(&objects::node(NODE1));
    let proxy = lab.start(kind, &[]);
    let mut triggered = Service::new("web", 10).on([X]).slice(false);
    triggered["metadata"]["annotations"] =
        json!({"endpoints.kubernetes.io/last-change-trigger-time": "2099-01-01T00:00:00Z"});
    lab.deploy(Service::new("web", 10).on([B]));
    lab.put(&triggered);
    lab.settle();
    proxy.comes_to_answer(200);
    let both = || {
        ["/healthz", "/livez"]
            .map(|path| get_json(10256, path))
            .map(|(code, body)| (code, shape(&body)))
    };
    let mut health = both().to_vec();
    assert_eq!(lab.on(OUTSIDE, || http_get((NODE1.ip(true), 10256).into(), "/healthz").0), 200);

    let mut leaving = objects::node(NODE1);
    leaving["spec"]["taints"] =
        json!([{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]);
    lab.put(&leaving);
    proxy.comes_to_answer(503);
    health.extend(both());
    lab.put(&objects::node(NODE1));
    proxy.comes_to_answer(200);
    lab.remove(&leaving);
    lab.settle();
    health.extend(both());
    let series = proxy.metrics();
    let is_compared = |line: &&str| {
        let name = line.trim_start_matches("# TYPE ");
        let is_of_lists =
            line.starts_with('#') || (line.contains("\"GET\"") && !line.contains("code=\"4"));
        name.starts_with("kubeproxy_")
            || (is_of_lists
                && ["rest_client_requests_total", "rest_client_request_duration_seconds"]
                    .iter()
                    .any(|it| name.starts_with(it)))
    };
    let series = series.lines().filter(is_compared);
    Answers {
        health,
        plain: ["/healthz", "/proxyMode", "/nothing"]
            .map(|path| local_get(10249, path))
            .map(|(code, _, body)| (code, body))
            .into(),
        configuration: get_json(10249, "/configz").1["kubeproxy.config.k8s.io"].clone(),
        series: series
            .map(|line| {
                if line.starts_with('#') { line } else { line.rsplit_once(' ').unwrap().0 }.into()
            })
            .collect(),
    }
}

#[test]
fn bodies_metric_names_and_buckets_are_kube_proxys() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    let (theirs, ours) = (interview(&lab, Kind::KubeProxy), interview(&lab, Kind::Ours));
    assert_eq!(ours.health, theirs.health);
    assert_eq!(ours.plain[..2], theirs.plain[..2]);
    assert_eq!(ours.plain[2].0, 404);
    // A deliberate difference: the two packet counters need xt_nfacct, which we never use.
    let lacking: Vec<_> = theirs
        .series
        .difference(&ours.series)
        .filter(|line| !line.contains("_packets_total"))
        .collect();
    assert!(theirs.series.len() > 100 && lacking.is_empty(), "{lacking:#?}");
    // Another: 1.34 prints its internal struct under Go's names, and we the documented fields.
    for (our_field, their_field) in [
        ("/conntrack/min", "/Linux/Conntrack/Min"),
        ("/conntrack/tcpEstablishedTimeout", "/Linux/Conntrack/TCPEstablishedTimeout"),
        ("/iptables/masqueradeBit", "/IPTables/MasqueradeBit"),
        ("/healthzBindAddress", "/HealthzBindAddress"),
        ("/hostnameOverride", "/HostnameOverride"),
    ] {
        let expected = theirs.configuration.pointer(their_field).expect(their_field);
        assert_eq!(ours.configuration.pointer(our_field), Some(expected));
    }
}

#[test]
fn statusz_and_flagz_show_the_version_and_the_flags_but_no_password() {
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    let _proxy =
        lab.start(Kind::Ours, &["--masquerade-all", "--master=https://me:s3cret@api.example"]);
    let [(200, _, status), (200, _, flags)] = ["/statusz", "/flagz"].map(|it| local_get(10249, it))
    else {
        panic!("a page is missing");
    };
    assert!(
        status.contains("\nUp: 0 hr 0") && status.contains(env!("CARGO_PKG_VERSION")),
        "{status}"
    );
    assert!(flags.contains("\nmasquerade-all=true\n") && !flags.contains("s3cret"), "{flags}");
}

#[test]
fn metrics_are_compressed_for_a_client_that_accepts_gzip() {
    use std::io::{Read, Write};
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    let _proxy = lab.start(Kind::Ours, &[]);
    for (accepted, is_compressed) in
        [("gzip", true), ("br, GZIP;q=0.5", true), ("gzip;q=0", false), ("br", false)]
    {
        let (mut stream, mut reply) =
            (std::net::TcpStream::connect("127.0.0.1:10249").unwrap(), Vec::new());
        write!(stream, "GET /metrics HTTP/1.1\r\naccept-encoding: {accepted}\r\n\r\n").unwrap();
        stream.read_to_end(&mut reply).unwrap();
        let (head, body) =
            reply.split_at(reply.windows(4).position(|it| it == b"\r\n\r\n").unwrap() + 4);
        replace_file("/run/lab/body", body);
        let text = sh("gzip -dcf </run/lab/body");
        assert_eq!(
            String::from_utf8_lossy(head).contains("Content-Encoding: gzip"),
            is_compressed,
            "{accepted}"
        );
        assert!(
            text.contains("edge_kube_proxy_build_info")
                && (body.len() * 5 < text.len()) == is_compressed
        );
    }
}

#[test]
fn on_standby_metrics_are_served_if_kube_proxy_leaves_their_port_free() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    let _kube_proxy = lab.start(Kind::KubeProxy, &["--metrics-bind-address=127.0.0.1:9999"]);
    let proxy = lab.launch(Kind::Ours, &[]);
    eventually("our metrics", || proxy.try_metric("edge_kube_proxy_build_info") == Some(1.0));
    assert_eq!(
        (proxy.times_logged("standby"), proxy.series("edge_kube_proxy_backend_info")),
        (1, 0)
    );
}

#[test]
fn promtool_accepts_the_metrics() {
    let Some(promtool) = tools::optional("promtool", tools::find("promtool")) else { return };
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    let proxy = lab.start(Kind::Ours, &[]);
    replace_file("/run/lab/metrics", proxy.metrics());
    let remarks =
        sh(&format!("{} check metrics </run/lab/metrics 2>&1 || true", promtool.display()));
    // These two names are kube-proxy's, and must stay.
    let expected = ["iptables_total", "no_local_endpoints_total"]
        .map(|name| format!("kubeproxy_sync_proxy_rules_{name} non-counter metrics should not have \"_total\" suffix\n"));
    assert_eq!(remarks, expected.concat());
    assert!(proxy.metric("process_resident_memory_bytes") > 1e6);
    assert_eq!(proxy.metric("edge_kube_proxy_build_info"), 1.0);
}

#[test]
fn health_is_503_until_the_first_rules_are_in() {
    let lab = Lab::new(crate::BINARY, Backend::Legacy);
    sh("mv /run/lab/kubeconfig /run/lab/later");
    let proxy = lab.launch(Kind::Ours, &["--logging-format=json"]);
    proxy.comes_to_answer(503);
    proxy.comes_to_log("/run/lab/kubeconfig: no such file yet");
    assert!(!lab.backend.save().contains("KUBE-SERVICES"));
    sh("mv /run/lab/later /run/lab/kubeconfig");
    proxy.comes_to_answer(200);
    assert!(proxy.log().lines().all(|line| {
        serde_json::from_str::<Value>(line).is_ok_and(|entry| entry["msg"].is_string())
    }));
}

#[test]
fn a_port_that_another_program_holds_costs_only_that_port() {
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    let squatter = std::net::TcpListener::bind("127.0.0.1:10249").unwrap();
    let mut strict = lab.launch(Kind::Ours, &["--bind-address-hard-fail"]);
    eventually("an exit", || strict.exit_code() == Some(1));
    let proxy = lab.start(Kind::Ours, &[]);
    proxy.comes_to_log("cannot listen on 127.0.0.1:10249");
    drop(squatter);
    eventually("the metrics", || proxy.try_metric("edge_kube_proxy_build_info") == Some(1.0));
}

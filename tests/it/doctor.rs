//! `doctor` and `explain`, with each fault staged.

use std::io::{BufRead, BufReader, Write};

use lab::api_server::{CLUSTER, POWERLESS_TOKEN};
use lab::wrappers::{FLAG, Wrappers};
use lab::*;
use serde_json::{Value, json};

/// A node with a real API Service and a cluster DNS whose pods answer anything.
fn healthy_node(flags: &[&str]) -> (Lab, Service, Proxy) {
    let lab = Lab::new(crate::BINARY, Backend::Legacy);
    Wrappers::install(lab.backend);
    let proxy = lab.start(Kind::Ours, flags);
    let dns = lab.deploy(Service::new("kube-system/kube-dns", 10).on_port(53).on([B, X]));
    lab.comes_to_hold_fresh_rules();
    (lab, dns, proxy)
}

/// The findings as `severity check`, without repeats.
pub fn findings(lab: &Lab, flags: &[&str]) -> Vec<String> {
    let output = lab.command(&[&["doctor", "--json"], flags].concat());
    let describe = |finding: &Value| {
        assert!(finding["fix"].as_str().is_some_and(|fix| !fix.is_empty()));
        println!("{finding}");
        format!("{} {}", finding["severity"].as_str().unwrap(), finding["check"].as_str().unwrap())
    };
    let mut findings: Vec<String> =
        output.json()["findings"].as_array().unwrap().iter().map(describe).collect();
    assert_eq!(output.code, i32::from(findings.iter().any(|finding| finding.starts_with("error"))));
    findings.dedup();
    findings
}

#[track_caller]
pub fn comes_to_find(lab: &Lab, expected: &[&str]) {
    eventually(&format!("the findings {expected:?}"), || findings(lab, &[]) == expected);
}

#[test]
fn a_healthy_node_gets_no_finding_and_nothing_changes() {
    let (lab, _, _proxy) = healthy_node(&[]);
    let state = || {
        (lab.backend.rules(), Backend::Nft.save(), sh("ip route; cat /proc/net/ip_tables_names"))
    };
    let before = state();
    let report = lab.command(&["doctor"]).ok();
    assert!(
        report.contains("Settings from the running proxy")
            && report.ends_with("No findings: Services work on this node.\n"),
        "{report}"
    );
    assert!(report.contains("Not tested: the way from pods to Services"), "{report}");
    assert_eq!(state(), before);
}

#[test]
fn faults_of_the_host_are_found() {
    let (lab, _, _proxy) = healthy_node(&["--service-routes=false", "--failover=false"]);
    let sysctl = |name: &str, value: u32| format!("echo {value} >/proc/sys/net/{name}");
    let (forwarding, bridge) = ("ipv4/ip_forward", "bridge/bridge-nf-call-iptables");
    let timeout = "netfilter/nf_conntrack_tcp_timeout_established";
    let count = "/proc/sys/net/netfilter/nf_conntrack_count";
    for (fault, cure, expected) in [
        (sysctl(forwarding, 0), sysctl(forwarding, 1), &["error forwarding"][..]),
        (sysctl(bridge, 0), sysctl(bridge, 1), &["warning br_netfilter"]),
        (sysctl(timeout, 5), sysctl(timeout, 86400), &["warning sysctl"]),
        (
            "iptables -w -P FORWARD DROP".into(),
            "iptables -w -P FORWARD ACCEPT".into(),
            &["warning forward-policy"],
        ),
        (
            "iptables-nft -A INPUT -p 253 -j DROP".into(),
            "iptables-nft -F".into(),
            &["warning split-backends"],
        ),
        (
            "iptables -w -P FORWARD DROP; iptables -w -A FORWARD -s 10.244.0.0/16 -j ACCEPT".into(),
            "iptables -w -P FORWARD ACCEPT; iptables -w -D FORWARD -s 10.244.0.0/16 -j ACCEPT"
                .into(),
            &["warning forward-policy"],
        ),
        (
            "ip -6 route del default".into(),
            "ip route add ::/0 via fd00:1::100".into(),
            &["error route", "error dns"],
        ),
        (
            format!(
                "cat {}max >{DIR}/full; mount --bind {DIR}/full {count}",
                count.trim_end_matches("count")
            ),
            format!("umount {count}"),
            &["error conntrack"],
        ),
    ] {
        sh(&fault);
        comes_to_find(&lab, expected);
        sh(&cure);
    }
    comes_to_find(&lab, &[]);
}

#[test]
fn faults_of_the_cluster_are_found() {
    // Failover would leave out the endpoint that is silent on purpose.
    let (lab, dns, proxy) = healthy_node(&["--failover=false"]);
    let mut node = objects::node(NODE1);
    lab.remove(&node);
    comes_to_find(&lab, &["warning node-name"]);
    (node["status"]["addresses"], node["spec"]["podCIDRs"]) = (json!([]), json!(["10.244.1.0/24"]));
    lab.put(&node);
    comes_to_find(&lab, &["warning family"]);
    // Only a proxy that has never seen the Node's address is without one.
    drop(proxy);
    let _proxy = lab.start(Kind::Ours, &["--failover=false", "--state-dir="]);
    comes_to_find(&lab, &["warning node-address", "warning family"]);
    lab.remove(&node);
    lab.put(&objects::node(NODE1));

    lab.on(NODE2, || sh("ip link set veth-x down"));
    comes_to_find(&lab, &["error dns"]);
    lab.deploy(dns.clone().on([Endpoint::unready(B)]));
    comes_to_find(&lab, &["error dns"]);
    lab.deploy(dns.on([X]));
    assert!(lab.command(&["doctor"]).stdout.contains("a fault of the pod network"));
    lab.on(NODE2, || sh("ip link set veth-x up"));

    replace_file(
        KUBECONFIG,
        pki::kubeconfig(api_server::CLUSTER, &format!("token: {}", api_server::POWERLESS_TOKEN)),
    );
    comes_to_find(&lab, &["error api"]);
}

#[test]
fn a_wrong_cluster_cidr_is_named_beside_the_right_one() {
    let (lab, _, proxy) = healthy_node(&[]);
    drop(proxy);
    let proxy = lab.start(Kind::Ours, &["--cluster-cidr=10.42.0.0/16,fd00:244::/48"]);
    let both = "--cluster-cidr is 10.42.0.0/16, but this node's podCIDR is 10.244.1.0/24";
    proxy.comes_to_log(both);
    assert_eq!(findings(&lab, &[]), ["warning cluster-cidr"]);
    assert!(lab.command(&["doctor"]).ok().contains(both));
    comes_to_post(&lab, "Warning", "ClusterCidrMismatch");

    // As with Calico: the pods are in the range, and the podCIDR is not in use.
    drop(proxy);
    let mut node = objects::node(NODE1);
    lab.remove(&node);
    node["spec"]["podCIDRs"] = json!(["172.30.1.0/24", "fd00:244:0:1::/64"]);
    lab.put(&node);
    let _proxy = lab.start(Kind::Ours, &[]);
    comes_to_find(&lab, &[]);
}

#[test]
fn another_nodes_name_is_an_error() {
    let (lab, _, proxy) = healthy_node(&[]);
    drop(proxy);
    lab.put(&objects::node(NODE2));
    let proxy = lab.start(Kind::Ours, &["--hostname-override=node2"]);
    proxy.comes_to_log("runs as Node node2, whose address 192.0.2.2 is on no interface");
    assert_eq!(findings(&lab, &[]), ["error node-address"]);
    lab.deploy(Service::new("local", 11).internally_local().on([B]));
    assert!(lab.command(&["doctor"]).stdout.contains("Services fail on this node"));
}

#[test]
fn the_verdict_is_not_failure_while_requests_succeed() {
    let lab = Lab::build(crate::BINARY, Backend::Nft, Some(api_server::ApiServer::private()));
    let mut kube_proxy = lab.start(Kind::KubeProxy, &[]);
    let web = lab.deploy(Service::new("kube-system/kube-dns", 10).on_port(53).on([X]));
    let mut proxy = lab.launch(Kind::Ours, &["--kubeconfig=/run/lab/not-yet"]);
    proxy.comes_to_log("standby");
    assert_eq!(findings(&lab, &[]), ["error api", "warning other-proxy"]);
    assert!(!lab.command(&["doctor"]).stdout.contains("Services work"));
    proxy.stop();
    kube_proxy.stop();

    lab.start(Kind::Ours, &[]).stop();
    let report =
        lab.command(&[&["doctor"][..], &lab.flags().each_ref().map(String::as_str)].concat());
    assert!(
        report.code == 1 && report.stdout.contains("No connection was seen to fail"),
        "{report:?}"
    );

    lab.api().kill();
    lab.backend.flush();
    let _proxy = lab.launch(Kind::Ours, &[]);
    lab.from(A).to(web.cluster_ip()).comes_to_reach(X);
    comes_to_find(&lab, &["warning api", "warning api-service"]);
    // That is also how a node looks whose k3s has failed to start.
    assert_eq!(findings(&lab, &["--wait=1s"])[0], "error wait");
}

#[test]
fn a_missing_library_is_not_blamed_on_the_kernel() {
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    // The statistic extension needs libm, and neither iptables nor the proxy does.
    sh(&format!(
        "cp -RP /usr/lib/*/xtables {DIR}; sed -i s/libm.so.6/libq.so.6/ {DIR}/xtables/libxt_statistic.so
         mount --bind {DIR}/xtables /usr/lib/*/xtables"
    ));
    let proxy = lab.start(Kind::Ours, &[]);
    for said in [proxy.log(), lab.command(&["doctor"]).ok(), lab.command(&["probe"]).ok()] {
        assert!(said.contains("shared library libq.so.6") && !said.contains("dmesg"), "{said}");
    }
}

#[test]
fn start_standby_and_takeover_are_events() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    let mut kube_proxy = lab.start(Kind::KubeProxy, &[]);
    let _proxy = lab.launch(Kind::Ours, &[]);
    comes_to_post(&lab, "Normal", "Started");
    comes_to_post(&lab, "Normal", "StandingBy");
    kube_proxy.stop();
    comes_to_post(&lab, "Normal", "TookOver");
}

#[track_caller]
fn comes_to_post(lab: &Lab, kind: &str, reason: &str) {
    let selector =
        format!("involvedObject.name=node1,source=edge-kube-proxy,type={kind},reason={reason}");
    let path = format!("/api/v1/namespaces/default/events?fieldSelector={selector}");
    eventually(reason, || lab.api().request("GET", &path, &Value::Null)["items"] != json!([]));
}

#[test]
fn a_tx2_is_degraded_and_works() {
    let (lab, _, proxy) = healthy_node(&[]);
    drop(proxy);
    Wrappers.lack(&["xt_recent"]);
    let _proxy = lab.start(Kind::Ours, &[FLAG]);
    assert_eq!(findings(&lab, &[]), ["warning kernel"]);
    assert!(lab.command(&["doctor"]).ok().contains("CONFIG_NETFILTER_XT_MATCH_RECENT"));
}

#[test]
fn it_works_without_the_proxy_and_can_wait_for_it() {
    let (lab, dns, mut proxy) = healthy_node(&[]);
    proxy.stop();
    let arguments =
        format!("EDGE_KUBE_PROXY_ARGS=\"{} --state-dir={DIR}/state\"", lab.flags().join(" "));
    sh(&format!(
        "mount -t tmpfs none /etc/default; echo '{arguments}' >/etc/default/edge-kube-proxy"
    ));
    assert_eq!(findings(&lab, &[]), ["error not-running"]);
    assert!(
        lab.command(&["explain", "kube-system/kube-dns"])
            .ok()
            .contains("Objects from the snapshot")
    );
    lab.write(&dns.on([Y]));
    assert_eq!(findings(&lab, &[]), ["error not-running", "error rules"]);
    lab.backend.flush();
    assert!(lab.command(&["doctor"]).stdout.contains("a fault of the proxy's rules"));

    let kube_proxy = lab.start(Kind::KubeProxy, &[]);
    assert_eq!(findings(&lab, &[]), ["warning other-proxy"]);
    assert_eq!(findings(&lab, &["--wait=1s"]), ["error wait", "warning other-proxy"]);
    drop(kube_proxy);
    let mut waiting =
        Proxy::spawn(std::process::Command::new(crate::BINARY).args(["doctor", "--wait=60s"]));
    std::thread::sleep(std::time::Duration::from_millis(500));
    assert_eq!(waiting.exit_code(), None);
    let _proxy = lab.start(Kind::Ours, &[]);
    eventually("the gate to open", || waiting.exit_code() == Some(0));
}

#[test]
fn the_wait_fails_while_the_distribution_or_the_node_is_down() {
    let (lab, _, _proxy) = healthy_node(&[]);
    let running =
        "kubelet.service loaded failed failed Kubelet\nk3s.service loaded active running K3s";
    for (units, has_kubelet, expected) in [
        ("k3s.service loaded activating auto-restart K3s", true, &["error wait"][..]),
        (running, false, &["error wait"]),
        (running, true, &[]),
    ] {
        let _kubelet = has_kubelet.then(|| std::net::TcpListener::bind("127.0.0.1:10248").unwrap());
        sh(&format!(
            "cd {DIR}/bin; printf '#!/bin/sh\necho \"{units}\"' >systemctl; chmod +x systemctl"
        ));
        assert_eq!(findings(&lab, &["--wait=1ms"]), expected, "{units}");
    }
    let mut node = objects::node(NODE1);
    node["status"]["conditions"] = json!([{"type": "Ready", "status": "Unknown"}]);
    lab.put(&node);
    eventually("the Node", || {
        lab.command(&["doctor", "--wait=1ms"]).stdout.contains("node1 is not Ready")
    });
}

#[test]
fn a_refusal_is_blamed_on_the_role_only_if_the_server_is_ready() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    replace_file(KUBECONFIG, pki::kubeconfig(CLUSTER, &format!("token: {POWERLESS_TOKEN}")));
    let starting = std::net::TcpListener::bind("127.0.0.1:6444").unwrap();
    std::thread::spawn(move || {
        for mut client in starting.incoming().flatten() {
            BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
            let _client_may_be_gone = client.write_all(
                b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Length: 0\r\n\r\n",
            );
        }
    });
    for (flag, value, fix) in [
        ("--kubeconfig", KUBECONFIG, model::source::ROLE_FIX),
        ("--master", "http://127.0.0.1:6444", "wait until the API server is ready"),
    ] {
        let report = lab.command(&["doctor", flag, value]);
        assert!(report.code == 1 && report.stdout.contains(fix), "{report:?}");
    }
}

#[test]
fn status_shows_the_role_the_link_and_what_is_left_out() {
    let (lab, _, mut proxy) = healthy_node(&[]);
    let web = lab.deploy(Service::new("web", 20).with_node_port().on([
        B.into(),
        X.into(),
        Endpoint::unready(Y),
    ]));
    let screen = lab.command(&["status"]).ok();
    for words in
        ["active, serving", "iptables-legacy, because", "the data is current", "none is left out"]
    {
        assert!(screen.contains(words) && screen.lines().count() < 20, "{screen}");
    }
    let listed = lab.command(&["status", "--services"]).ok();
    let row = "default/web 10.96.0.20:80/tcp 30020 10.244.1.12:8080 10.244.2.11:8080 (1 not used)";
    assert!(listed.lines().any(|it| it.split_whitespace().eq(row.split(' '))), "{listed}");
    let ports = lab.command(&["status", "--services", "--json"]).json()["ports"].clone();
    assert!(
        ports.as_array().unwrap().iter().any(|it| it["unused_endpoints"][0]["why"] == "not ready"),
        "{ports}"
    );

    let trip = lab.from(A).to(web.cluster_ip()).by([Way::TCP4]);
    trip.reaches([B, X]);
    proxy.comes_to_have_probed(3);
    lab.unplug(X);
    let status = || lab.command(&["status", "--json"]).json();
    eventually("x to be left out", || {
        trip.once(Way::TCP4).pod().is_some() && status()["endpoints"][0]["state"] == "left_out"
    });
    sh("ip link set api0 down");
    eventually("the lost link", || status()["connected"] == false);
    assert_eq!(
        (&status()["problems"][0]["reason"], &status()["role"]),
        (&json!("SourceFailing"), &json!("active"))
    );
    assert!(local_get(10249, "/statusz").2.contains("so the rules may be out of date"));
    proxy.stop();
    let absent = lab.command(&["status", "--json"]);
    assert!(absent.code == 1 && absent.json()["error"].is_string(), "{absent:?}");
}

#[test]
fn render_finds_the_proxy_a_snapshot_replays_it_and_a_dry_run_removes_nothing() {
    let (lab, _, mut proxy) = healthy_node(&[]);
    let rendered = lab.command(&["render"]).ok();
    assert!(rendered.contains("10.96.0.10/32"), "{rendered}");
    proxy.stop();
    sh(&format!(
        "cd {DIR}; {{ printf '\\357\\273\\277'; sed 's/$/\\r/' state/snapshot; }} >mailed"
    ));
    for file in ["state/snapshot", "mailed"] {
        assert_eq!(
            lab.command(&["render", &format!("--from-file={DIR}/{file}"), CLUSTER_CIDR]).ok(),
            rendered,
            "{file}"
        );
    }
    sh(&format!("cd {DIR}; head -n 2 state/snapshot >cut"));
    assert!(lab.command(&["render", "--from-file=/run/lab/cut"]).stderr.contains("cut short"));

    let rules = lab.backend.rules();
    let said = lab.command(&["cleanup", "--dry-run"]).ok();
    assert!(said.contains("would remove the IPv6 rules from the legacy backend"), "{said}");
    assert_eq!(
        (lab.backend.rules(), &*sh("cat /proc/sys/net/ipv4/conf/all/route_localnet")),
        (rules, "1\n")
    );
}

#[test]
fn a_wrong_clock_is_found() {
    let Some(library) = tools::faketime() else { return };
    let (_lab, _, _proxy) = healthy_node(&[]);
    let at = |time, flags: &str| {
        sh(&format!(
            "DONT_FAKE_MONOTONIC=1 LD_PRELOAD={} FAKETIME='{time}' {} doctor {flags} || true",
            library.display(),
            crate::DYNAMIC_BINARY
        ))
    };
    assert!(at("@1970-01-02 00:00:00", "").contains("error    the clock says 1970"));
    assert!(at("+3h", "").contains("away from the API server's"));
    let file = crate::checkout("tests/data/cluster.yaml");
    let of_file = at("@1970-01-02 00:00:00", &format!("--from-file={}", file.display()));
    assert!(!of_file.is_empty() && !of_file.contains("clock"), "{of_file}");
}

#[test]
fn explain_counts_live_connections_under_any_kind_of_target() {
    let (lab, _, _proxy) = healthy_node(&[]);
    let web = lab.deploy(Service::new("web", 20).with_node_port().on([
        B.into(),
        X.into(),
        Endpoint::unready(Y),
    ]));
    lab.from(A).to(web.cluster_ip()).sample(Way::TCP4, 30);
    let first_port =
        |target: &str| lab.command(&["explain", target, "--json"]).json()["ports"][0].clone();
    let port = first_port("default/web");
    let endpoints = port["pools"][0]["endpoints"].as_array().unwrap();
    assert_eq!(
        endpoints.iter().filter_map(|endpoint| endpoint["packets"].as_u64()).sum::<u64>(),
        30
    );
    assert_eq!(
        (endpoints[0]["share"].as_f64(), endpoints[2]["left_out"].as_str()),
        (Some(0.5), Some("not ready"))
    );
    for target in [
        "web",
        ":30020",
        "10.244.2.12:8080",
        "10.96.0.20:80",
        "192.0.2.1:30020",
        port["pools"][0]["chain"].as_str().unwrap(),
    ] {
        assert_eq!(first_port(target), port, "{target}");
    }
    assert!(lab.command(&["explain", "KUBE-NODEPORTS"]).ok().contains("# default/web"));
    assert_eq!(first_port("kube-dns")["service"], "kube-system/kube-dns");
    let miss = lab.command(&["explain", "10.96.0.20:81", "--json"]);
    assert!(miss.code == 1 && miss.json()["error"].is_string(), "{miss:?}");
}

#[test]
fn explain_draws_a_file_without_privilege() {
    let arguments =
        format!("--from-file=tests/data/cluster.yaml --hostname-override=node1 {CLUSTER_CIDR}");
    let explain = |target| {
        sh(&format!(
            "cd {}; setpriv --bounding-set=-all {} explain {target} {arguments}",
            env!("CARGO_MANIFEST_DIR"),
            crate::BINARY
        ))
    };
    let drawings = ["shop/web", "203.0.113.11:443 --without=xt_recent", "syslog"].map(explain);
    crate::assert_matches_file("tests/data/explain.txt", &drawings.join("\n"));
}

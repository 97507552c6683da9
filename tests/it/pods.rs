//! `doctor` from inside pods: each fault is staged, must be named, and is cured by the printed fix.

use lab::*;
use serde_json::{Value, json};

use crate::doctor::{comes_to_find, findings};

on_both_backends!(Lab::new:
    what_drops_the_packets_is_named_and_the_fix_works,
    the_fix_for_a_policy_lets_outside_clients_in_too,

);

/// A node whose pods `doctor` can find, with a cluster DNS whose pods answer anything.
fn node_with_pods(lab: &Lab) -> (Service, Proxy) {
    // With kubelet's hint, the rules of a fix in the other backend do not draw the proxy there.
    lab.backend.hint("-N");
    lab.show_pods(&[A, B, X]);
    lab.api().sh("ip route add 10.244.0.0/16 via 198.18.0.2");
    let proxy = lab.start(Kind::Ours, &[]);
    (lab.deploy(Service::new("kube-system/kube-dns", 10).on_port(53).on([C, X])), proxy)
}

/// The first finding, which must be an error of this check that holds all of `words`. Returns its fix.
#[track_caller]
fn first_error(lab: &Lab, arguments: &[&str], check: &str, words: &[&str]) -> String {
    let output = lab.command(&[&["doctor", "--json"], arguments].concat());
    let finding = &output.json()["findings"][0];
    let problem = finding["problem"].as_str().unwrap_or_default();
    assert!(
        output.code == 1
            && finding["check"] == check
            && words.iter().all(|it| problem.contains(it)),
        "{words:?} in {}",
        output.stdout
    );
    finding["fix"].as_str().unwrap().into()
}

#[track_caller]
fn assert_pods_are_served(lab: &Lab) {
    let output = lab.command(&["doctor", "--json"]);
    assert!(output.code == 0 && output.json()["untested"] == json!([]), "{}", output.stdout);
}

fn what_drops_the_packets_is_named_and_the_fix_works(lab: &Lab) {
    let (dns, _proxy) = node_with_pods(lab);
    let other = format!("iptables-{}", lab.backend.other().name());
    let native = |table: &str, hook: &str, rest: &str| {
        format!(
            "nft 'add table {table}; add chain {table} {hook} {{ type filter hook {hook} priority 0; {rest} }}'"
        )
    };
    let clear_other = format!("{other} -P FORWARD ACCEPT; {other} -F; {other} -t raw -F");
    let faults: [(String, &[&str], &str); 11] = [
        (
            "iptables -w -I FORWARD -j DROP".into(),
            &["rule 1 of the chain FORWARD", "`-j DROP`"],
            "",
        ),
        (
            format!("{other} -P FORWARD DROP"),
            &["the DROP policy of the chain FORWARD", &other],
            &clear_other,
        ),
        // Only the way to the other node is closed.
        (
            "iptables -w -I FORWARD -o eth0 -j DROP".into(),
            &["cluster DNS", "`-o eth0 -j DROP`"],
            "",
        ),
        // Only the replies are dropped.
        (
            format!("{other} -P FORWARD DROP; {other} -A FORWARD -s 10.244.0.0/16 -j ACCEPT"),
            &["the API Service", "the DROP policy"],
            &clear_other,
        ),
        (format!("{other} -A FORWARD -j REJECT"), &["-j REJECT", &other], &clear_other),
        (
            format!("{other} -t raw -A PREROUTING -i cni0 -j DROP"),
            &["raw table", "-i cni0 -j DROP"],
            &clear_other,
        ),
        (
            "ip6tables -w -I FORWARD -p udp -j DROP".into(),
            &["cluster DNS at [fd00:", "ip6tables"],
            "",
        ),
        (
            native("inet wall", "forward", "policy drop;"),
            &["drop policy of the chain forward", "inet wall"],
            "nft delete table inet wall",
        ),
        (
            native("ip wall", "forward", "udp dport 8080 reject;"),
            &["cluster DNS", "`udp dport 8080 reject`"],
            "nft delete table ip wall",
        ),
        (
            native("ip wall", "forward", "tcp dport 6443 drop; counter;"),
            &["rule 1", "`tcp dport 6443 drop`"],
            "nft delete table ip wall",
        ),
        ("ip link set cni0 down".into(), &["the link cni0 is down"], ""),
    ];
    assert_pods_are_served(lab);
    for (fault, words, tidy) in faults {
        println!("{fault}");
        // The bridge must keep its IPv6 address while it is down.
        sh(&format!("echo 1 >/proc/sys/net/ipv6/conf/cni0/keep_addr_on_down; {fault}"));
        let tables = sh("nft list tables");
        let fix = first_error(lab, &[], "pod-path", words);
        assert_eq!(sh("nft list tables"), tables);
        sh(&fix);
        lab.from(A).to(dns.cluster_ip()).comes_to_reach(C);
        assert_pods_are_served(lab);
        sh(tidy);
    }
}

fn the_fix_for_a_policy_lets_outside_clients_in_too(lab: &Lab) {
    let (_, _proxy) = node_with_pods(lab);
    let local =
        lab.deploy(Service::new("local", 11).with_load_balancer("VIP").externally_local().on([B]));
    let on_host = lab.deploy(Service::new("on-host", 12).with_node_port().on([NODE2]));
    sh(
        "iptables -w -t nat -A PREROUTING -p tcp --dport 88 -j DNAT --to-destination 10.244.1.12:8080",
    );
    for backend in Backend::BOTH {
        sh(&format!("iptables-{} -w -P FORWARD DROP", backend.name()));
        lab.from(OUTSIDE).to(local.load_balancer()).by(Way::IPV4).gets_no_answer();
        sh(&first_error(lab, &[], "pod-path", &["the DROP policy"]));
        lab.from(OUTSIDE).to(local.load_balancer()).reaches([B]).keeps_its_address();
        lab.from(OUTSIDE).to(Frontend::at(NODE1, 88)).by([Way::TCP4]).reaches([B]);
        lab.from(OUTSIDE).to(on_host.node_port()).reaches([NODE2]);
        assert!(!findings(lab, &[]).contains(&"warning forward-policy".into()));
    }
}

#[test]
fn it_says_what_it_could_not_test_or_cannot_see() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    let (_, _proxy) = node_with_pods(&lab);
    let report = sh(&format!("{} {} doctor", AS_UNDER_THE_UNIT.join(" "), crate::BINARY));
    assert!(
        report.contains("Not tested: the way from pods to Services, because doctor cannot enter"),
        "{report}"
    );

    sh(
        "iptables -w -N cali-fw-a; iptables -w -A cali-fw-a -j DROP; iptables -w -I FORWARD -i cni0 -j cali-fw-a",
    );
    assert!(lab.command(&["doctor"]).ok().contains("a NetworkPolicy denies it"));
    sh("iptables -w -D FORWARD 1; ip link set veth-a down");
    comes_to_find(&lab, &["warning pod-path"]);
    sh("ip link set veth-a up");

    lab.api().sh("ip route del 10.244.0.0/16");
    first_error(&lab, &[], "pod-path", &["No firewall rule on this node"]);
}

#[test]
fn a_pod_is_found_through_its_process() {
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    let _proxy = lab.start(Kind::Ours, &[]);
    let mut sleep = std::process::Command::new("sleep");
    let _container = lab.on(A, || process::Process::start(sleep.arg("600"), "pod"));
    assert_pods_are_served(&lab);
    sh("iptables -w -I FORWARD -j DROP");
    first_error(&lab, &[], "pod-path", &["the pod at 10.244.1.11", "rule 1"]);
}

#[test]
fn one_service_is_tried_at_each_endpoint_and_address() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    let (_, _proxy) = node_with_pods(&lab);
    let web = Service::new("web", 20).with_load_balancer("VIP").with_external_ip().on([B, X]);
    let web = lab.deploy(web);
    let report = lab.command(&["doctor", "default/web", "--json"]).json();
    let tried = report["tried"].as_array().unwrap();
    assert!(
        report["findings"] == json!([]) && tried.iter().all(|it| it["outcome"] == "answers"),
        "{report:#}"
    );
    let count = |kind: &str| tried.iter().filter(|it: &&Value| it["kind"] == kind).count();
    // In two families and two protocols: two endpoints, and each address from the node and two pods.
    assert_eq!(
        ["endpoint", "ClusterIP", "node port", "external IP", "load balancer"].map(count),
        [8, 12, 12, 12, 12]
    );

    let ports = |target| json!({"ports": [{"name": "tcp", "protocol": "TCP", "port": 80, "targetPort": target}]});
    lab.delete(&web);
    let web = lab.deploy(Service::new("web", 20).spec(ports(8000)).on([B, X]));
    first_error(&lab, &["web"], "target-port", &["port 8000", "10.244.1.12 listens on 8080, 8081"]);
    let web = lab.deploy(web.spec(ports(8080)).internally_local().on([X]));
    first_error(&lab, &["web"], "service", &["internalTrafficPolicy Local"]);
    lab.deploy(web.on([Endpoint::unready(X)]));
    first_error(&lab, &["web"], "service", &["no ready endpoint"]);
    first_error(&lab, &["default/wbe"], "service", &["there is no Service default/wbe"]);
}

#[test]
fn no_failed_connection_or_dropped_outside_client_goes_unmentioned() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    let (_, _proxy) = node_with_pods(&lab);
    let web =
        lab.deploy(Service::new("web", 20).with_load_balancer("VIP").externally_local().on([Y]));
    assert!(
        lab.command(&["doctor", "web"]).ok().contains("outside clients that come here time out")
    );

    let (ip, balancer) = (web.cluster_ip().ips[0], web.load_balancer().ips[0]);
    sh(&format!("iptables -w -I FORWARD -m conntrack --ctorigdst {ip} -j DROP"));
    first_error(&lab, &[], "pod-path", &["default/web", "rule 1 of the chain FORWARD"]);
    sh("iptables -w -D FORWARD 1");
    lab.on(A, || sh(&format!("ip route add {balancer} via 10.244.1.99")));
    first_error(&lab, &["web"], "service", &["from pod 10.244.1.11", "although it answers others"]);
}

#[test]
fn a_hop_that_drops_large_packets_in_silence_is_found() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    let (_, _proxy) = node_with_pods(&lab);
    // A router that says "packet too big" does no harm.
    sh("ip link set eth0 mtu 1450");
    lab.on(NODE2, || sh("ip link set eth0 mtu 1450"));
    assert_pods_are_served(&lab);
    lab.on(OUTSIDE, || sh("ip link set veth-node2 mtu 1400"));
    // An Ethernet link has room for a VLAN tag too.
    first_error(&lab, &[], "mtu", &["a pod here", "the path's MTU is 140"]);
}

#[test]
fn with_a_baseline_only_what_has_got_worse_is_an_error() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    let (_, _proxy) = node_with_pods(&lab);
    let tcp = |name, number| Service::new(name, number).families(&[false]).only_port(80);
    let (web, wrong) =
        (lab.deploy(tcp("web", 20).on([B, X])), tcp("wrong", 21).to_port(81).on([B]));
    lab.deploy(tcp("empty", 22));
    lab.deploy(wrong);
    let failing = |flags: &[&str]| {
        let output = lab.command(&[&["doctor", "--all", "--json"], flags].concat());
        let report = output.json();
        let errors =
            report["findings"].as_array().unwrap().iter().filter(|it| it["severity"] == "error");
        let mut services =
            Vec::from_iter(errors.map(|it| it["service"].as_str().unwrap().to_owned()));
        assert_eq!(output.code, i32::from(!services.is_empty()));
        services.dedup();
        (services, output.stdout)
    };
    let (services, json) = failing(&[]);
    assert_eq!(services, ["default/empty", "default/wrong"]);
    replace_file("/run/lab/before", json);
    assert_eq!(failing(&["--baseline=/run/lab/before"]).0, [""; 0]);
    lab.deploy(web.to_port(81));
    assert_eq!(failing(&["--baseline=/run/lab/before"]).0, ["default/web"]);
    assert_eq!(lab.command(&["doctor", "--baseline", KUBECONFIG]).code, 2);
}

//! What Services do to packets. Each test runs against our proxy and against kube-proxy, and
//! each assertion covers TCP and UDP in IPv4 and IPv6 unless it says otherwise.

use std::time::Duration;

use lab::*;
use serde_json::json;

on_both_proxies!(
    a_cluster_ip_spreads_over_the_ready_endpoints,
    masquerading_depends_on_who_asks,
    a_service_without_endpoints_refuses,
    node_ports_and_external_addresses_masquerade,
    services_are_forwarded_under_a_drop_policy,
    external_policy_local_keeps_the_client_and_the_node,
    health_check_ports_count_local_ready_endpoints,
    internal_policy_local_stays_on_the_node,
    terminating_endpoints_serve_only_as_a_last_resort,
    hints_narrow_the_choice,
    source_ranges_guard_only_the_load_balancer,
    affinity_holds_and_times_out,
    slices_and_ports_merge_by_name,
    either_family_may_come_first_or_alone,
    opted_out_services_are_left_alone,
    only_nftables_mode_drops_the_unallocated_addresses_of_a_service_cidr,
    every_pod_detector_works,
    masquerade_all_and_the_mark_bit,
    node_port_addresses_limit_where_node_ports_answer,
    localhost_node_ports_work_behind_their_guard,
    udp_flows_follow_the_endpoints,
    sctp_ports_get_rules,
    rules_outlive_the_process,
);

fn a_cluster_ip_spreads_over_the_ready_endpoints(lab: &Lab, proxy: Kind) {
    let _proxy = lab.start(proxy, &[]);
    let web = lab.deploy(Service::new("web", 10).on([
        B.into(),
        X.into(),
        Y.into(),
        Endpoint::unready(C),
    ]));
    for client in [A, NODE1, OUTSIDE] {
        lab.from(client).to(web.cluster_ip()).reaches([B, X, Y]);
    }
    let web = lab.deploy(web.on([X]).on_port(81));
    lab.from(A).to(web.cluster_ip()).reaches([X]);
    lab.delete(&web);
    lab.from(A).to(web.cluster_ip()).gets_no_answer();
}

fn masquerading_depends_on_who_asks(lab: &Lab, proxy: Kind) {
    let _proxy = lab.start(proxy, &[]);
    let web = lab.deploy(Service::new("web", 10).on([B, X]));
    lab.from(A).to(web.cluster_ip()).keeps_its_address();
    lab.from(OUTSIDE).to(web.cluster_ip()).is_masqueraded();
    lab.from(NODE1).to(web.cluster_ip()).is_masqueraded();

    let hairpin = lab.deploy(web.on([A]));
    lab.from(A).to(hairpin.cluster_ip()).reaches([A]).is_masqueraded();
    let unplaced = lab.deploy(hairpin.on([Endpoint::from(A).without_node()]));
    lab.from(A).to(unplaced.cluster_ip()).reaches([A]).is_masqueraded();
    let host_network = lab.deploy(unplaced.on([NODE1, NODE2]));
    lab.from(A).to(host_network.cluster_ip()).reaches([NODE1, NODE2]).keeps_its_address();
}

fn a_service_without_endpoints_refuses(lab: &Lab, proxy: Kind) {
    let _proxy = lab.start(proxy, &[]);
    let web = lab.deploy(Service::new("web", 10).with_load_balancer("VIP").with_external_ip());
    lab.from(NODE1).to(web.cluster_ip()).is_refused();
    // Without its rule, a node port would be answered by whatever listens there.
    let _squatter = std::net::TcpListener::bind(("::", web.node_port().port)).unwrap();
    for frontend in [web.cluster_ip(), web.node_port(), web.external_ip(), web.load_balancer()] {
        lab.from(A).to(frontend).is_refused();
        lab.from(OUTSIDE).to(frontend).is_refused();
    }
    for frontend in [web.external_ip(), web.load_balancer()] {
        match lab.mode {
            Mode::Nftables => lab.from(NODE1).to(frontend).is_refused(),
            _ => lab.from(NODE1).to(frontend).gets_no_answer(),
        }
    }
    // An external address of its own is closed to the node too.
    let own = web.external_ip().address(Way::TCP4);
    sh(&format!("ip address add {} dev lo", own.ip()));
    let _squatter = std::net::TcpListener::bind(own).unwrap();
    lab.from(NODE1).to(web.external_ip()).by([Way::TCP4]).is_refused();
    let web = lab.deploy(web.on([X]));
    lab.from(OUTSIDE).to(web.node_port()).reaches([X]);
}

fn node_ports_and_external_addresses_masquerade(lab: &Lab, proxy: Kind) {
    let _proxy = lab.start(proxy, &[]);
    let web =
        lab.deploy(Service::new("web", 10).with_load_balancer("VIP").with_external_ip().on([B, X]));
    for frontend in [web.node_port(), web.external_ip(), web.load_balancer()] {
        for client in [OUTSIDE, A, NODE1] {
            lab.from(client).to(frontend).reaches([B, X]).is_masqueraded();
        }
    }
    let behind_a_proxy = lab.deploy(web.with_load_balancer("Proxy"));
    lab.from(A).to(behind_a_proxy.load_balancer()).gets_no_answer();
}

fn services_are_forwarded_under_a_drop_policy(lab: &Lab, proxy: Kind) {
    let running = lab.start(proxy, &[]);
    let web = lab.deploy(Service::new("web", 10).with_node_port().on([B, X]));
    sh("iptables -w -P FORWARD DROP; ip6tables -w -P FORWARD DROP");
    let trip = lab.from(OUTSIDE).to(web.node_port());
    match (lab.mode, proxy) {
        (Mode::Iptables, _) => {}
        // No table of its own can lift that policy, so ours moves to iptables if there is one.
        (Mode::Nftables, Kind::Ours) => trip.comes_to_reach(X),
        (Mode::Nftables, Kind::KubeProxy) => return trip.gets_no_answer(),
        (Mode::WithoutIptables, _) => {
            return running.comes_to_log("FORWARD or INPUT chain of iptables-legacy drops");
        }
    }
    trip.reaches([B, X]);
    lab.from(OUTSIDE).to(Frontend::at(B, 8080)).gets_no_answer();
}

fn external_policy_local_keeps_the_client_and_the_node(lab: &Lab, proxy: Kind) {
    let _proxy = lab.start(proxy, &[]);
    let web =
        lab.deploy(Service::new("web", 10).with_load_balancer("VIP").externally_local().on([B, X]));
    for frontend in [web.node_port(), web.load_balancer()] {
        lab.from(OUTSIDE).to(frontend).reaches([B]).keeps_its_address();
        lab.from(A).to(frontend).reaches([B, X]).keeps_its_address();
        lab.from(NODE1).to(frontend).reaches([B, X]).is_masqueraded();
    }
    let elsewhere = lab.deploy(web.on([X]));
    lab.from(OUTSIDE).to(elsewhere.node_port()).gets_no_answer();
    lab.from(A).to(elsewhere.load_balancer()).reaches([X]);
    // A pod on another node comes back to itself through this node's port.
    lab.from(X).to(elsewhere.node_port()).reaches([X]).is_masqueraded();
}

fn health_check_ports_count_local_ready_endpoints(lab: &Lab, proxy: Kind) {
    let _proxy = lab.start(proxy, &[]);
    let web = lab
        .deploy(Service::new("web", 10).with_load_balancer("VIP").externally_local().on([A, B, X]));
    if lab.mode == Mode::Iptables {
        sh("iptables -w -A INPUT -i eth0 -p tcp -j DROP");
    }
    let port = web.health_check_port();
    let comes_to_say = |code: u16, count: usize| {
        for way in [Way::TCP4, Way::TCP6] {
            let ask =
                || lab.on(OUTSIDE, || http_get(Frontend::at(NODE1, port).address(way), "/any"));
            eventually("the health check", || ask().0 == code);
            let (_, head, body) = ask();
            let service = json!({"namespace": "default", "name": "web"});
            let expected =
                json!({"service": service, "localEndpoints": count, "serviceProxyHealthy": true});
            assert_eq!(serde_json::from_str::<serde_json::Value>(&body).unwrap(), expected);
            assert!(head.contains(&format!("X-Load-Balancing-Endpoint-Weight: {count}")), "{head}");
        }
    };
    comes_to_say(200, 2);
    let web = lab.deploy(web.on([Endpoint::terminating(A), X.into()]));
    comes_to_say(503, 0);
    lab.delete(&web);
    eventually("the port to close", || http_get(([127, 0, 0, 1], port).into(), "/").0 == 0);
}

fn internal_policy_local_stays_on_the_node(lab: &Lab, proxy: Kind) {
    let _proxy = lab.start(proxy, &[]);
    let web = lab.deploy(Service::new("web", 10).with_node_port().internally_local().on([B, X]));
    lab.from(A).to(web.cluster_ip()).reaches([B]);
    lab.from(OUTSIDE).to(web.node_port()).reaches([B, X]);
    let web = lab.deploy(web.on([X]));
    lab.from(A).to(web.cluster_ip()).gets_no_answer();
}

fn terminating_endpoints_serve_only_as_a_last_resort(lab: &Lab, proxy: Kind) {
    let _proxy = lab.start(proxy, &[]);
    let web = Service::new("web", 10).with_node_port().externally_local();
    let web = lab.deploy(web.on([Endpoint::terminating(B), X.into()]));
    lab.from(A).to(web.cluster_ip()).reaches([X]);
    lab.from(OUTSIDE).to(web.node_port()).reaches([B]);
    let web = lab.deploy(web.on([
        Endpoint::terminating(B),
        Endpoint::terminating(X),
        Endpoint::unready(Y),
    ]));
    lab.from(A).to(web.cluster_ip()).reaches([B, X]);
}

fn hints_narrow_the_choice(lab: &Lab, proxy: Kind) {
    let _proxy = lab.start_and_enter_zone(proxy, &[]);
    let (here, there) = (
        |host| Endpoint::from(host).for_zone("here"),
        |host| Endpoint::from(host).for_zone("there"),
    );
    let web = lab.deploy(Service::new("web", 10).on([here(B), here(X), there(Y)]));
    lab.from(A).to(web.cluster_ip()).reaches([B, X]);
    let web = lab.deploy(web.on([here(B), Y.into()]));
    lab.from(A).to(web.cluster_ip()).reaches([B, Y]);
    let web = lab.deploy(web.on([here(B).for_node(NODE2), there(Y).for_node(NODE1)]));
    lab.from(A).to(web.cluster_ip()).reaches([Y]);

    let web = lab.deploy(web.on([here(B), there(Y)]));
    let mut moved = objects::node(NODE1);
    moved["metadata"]["labels"]["topology.kubernetes.io/zone"] = "there".into();
    lab.put(&moved);
    lab.from(A).to(web.cluster_ip()).comes_to_reach(Y);
}

fn source_ranges_guard_only_the_load_balancer(lab: &Lab, proxy: Kind) {
    let _proxy = lab.start(proxy, &[]);
    let ranges = |ranges: &[&str]| json!({"loadBalancerSourceRanges": ranges});
    let web = Service::new("web", 10).with_load_balancer("VIP").on([B]);
    let web = lab.deploy(web.spec(ranges(&[" 192.0.2.100/32", "fd00:1::100/128"])));
    lab.from(OUTSIDE).to(web.load_balancer()).reaches([B]);
    lab.from(OUTSIDE.alias(1)).to(web.load_balancer()).gets_no_answer();
    lab.from(OUTSIDE.alias(1)).to(web.node_port()).reaches([B]);

    let web = lab.deploy(web.spec(ranges(&["192.0.2.100/32"])));
    let stranger = lab.from(OUTSIDE.alias(1)).to(web.load_balancer()).by(Way::IPV6);
    match proxy {
        // A deliberate difference: a family without a range is closed, not open.
        Kind::Ours => stranger.gets_no_answer(),
        Kind::KubeProxy => drop(stranger.reaches([B])),
    }
}

fn affinity_holds_and_times_out(lab: &Lab, proxy: Kind) {
    let _proxy = lab.start(proxy, &[]);
    let web = lab.deploy(Service::new("web", 10).sticky(600).on([B, X, Y]));
    let clients = || (0..40).map(|index| lab.from(OUTSIDE.alias(index)).to(web.cluster_ip()));
    let homes =
        |way| clients().map(|trip| trip.once(way).pod().unwrap().to_owned()).collect::<Vec<_>>();
    for way in Way::ALL {
        let first = homes(way);
        assert!(
            ["b", "x", "y"].iter().all(|pod| first.iter().any(|home| home == pod)),
            "{first:?}"
        );
        assert_eq!(homes(way), first);
    }
    lab.deploy(web.clone().sticky(1));
    let before = homes(Way::TCP4);
    std::thread::sleep(Duration::from_millis(1300));
    assert_ne!(homes(Way::TCP4), before);
}

fn slices_and_ports_merge_by_name(lab: &Lab, proxy: Kind) {
    let _proxy = lab.start(proxy, &[]);
    let port = |name, port, target| json!({"name": name, "protocol": "TCP", "port": port, "targetPort": target});
    let web = Service::new("web", 10)
        .spec(json!({"ports": [port("one", 80, 8080), port("two", 81, 8081)]}));
    // A second slice repeats B, and has only one of the ports, at another number.
    let mut second =
        web.clone().spec(json!({"ports": [port("one", 80, 8081)]})).on([X]).slice(false);
    second["metadata"]["name"] = "web-second".into();
    lab.put(&second);
    let web = lab.deploy(web.on([B]));
    lab.from(A).to(web.cluster_ip()).by([Way::TCP4]).reaches_names(&["b", "x2"]);
    lab.from(A)
        .to(Frontend { port: 81, ..web.cluster_ip() })
        .by([Way::TCP4])
        .reaches_names(&["b2"]);
}

fn either_family_may_come_first_or_alone(lab: &Lab, proxy: Kind) {
    let _proxy = lab.start(proxy, &[]);
    let six_first = lab.deploy(Service::new("six-first", 10).families(&[true, false]).on([X]));
    lab.from(A).to(six_first.cluster_ip()).reaches([X]);
    let only_six =
        lab.deploy(Service::new("only-six", 11).families(&[true]).with_node_port().on([X]));
    lab.from(OUTSIDE).to(only_six.node_port()).by(Way::IPV6).reaches([X]);
    lab.from(OUTSIDE).to(only_six.node_port()).by(Way::IPV4).is_refused();
}

fn opted_out_services_are_left_alone(lab: &Lab, proxy: Kind) {
    let _proxy = lab.start(proxy, &[]);
    let web = Service::new("web", 10).on([X]);
    let labelled =
        |label: &str| web.clone().with(json!({"metadata": {"labels": {label: "other"}}}));
    lab.deploy(web.clone());
    lab.from(A).to(web.cluster_ip()).reaches([X]);
    lab.deploy(labelled("service.kubernetes.io/service-proxy-name"));
    lab.from(A).to(web.cluster_ip()).by([Way::TCP4, Way::TCP6]).gets_no_answer();
    // kube-proxy 1.34 still heeds this label on a Service; later ones only on its slices.
    if proxy == Kind::Ours {
        lab.deploy(labelled("service.kubernetes.io/headless"));
        lab.from(A).to(web.cluster_ip()).reaches([X]);
    }
}

fn every_pod_detector_works(lab: &Lab, proxy: Kind) {
    let web = Service::new("web", 10).on([B]);
    lab.write(&web);
    // Pods on other nodes count as pods only by the cluster's range.
    lab.on(NODE2, || {
        sh("ip route add 10.96.0.0/16 via 192.0.2.1; ip route add fd00:96::/112 via fd00:1::1")
    });
    for flags in [
        &["--detect-local-mode=ClusterCIDR"][..],
        &["--detect-local-mode=NodeCIDR"],
        &["--detect-local-mode=BridgeInterface", "--pod-bridge-interface=cni0"],
        &["--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix=cni"],
    ] {
        let _proxy = lab.start(proxy, flags);
        lab.from(A).to(web.cluster_ip()).keeps_its_address();
        lab.from(OUTSIDE).to(web.cluster_ip()).is_masqueraded();
        let remote_pod = lab.from(X).to(web.cluster_ip());
        if flags[0].ends_with("ClusterCIDR") {
            remote_pod.keeps_its_address()
        } else {
            remote_pod.is_masqueraded()
        }
    }
    let _without_an_ipv6_detector = lab.start(proxy, &["--cluster-cidr=10.244.0.0/16"]);
    lab.from(OUTSIDE).to(web.cluster_ip()).by(Way::IPV6).keeps_its_address();
}

fn masquerade_all_and_the_mark_bit(lab: &Lab, proxy: Kind) {
    let _proxy = lab.start(proxy, &["--masquerade-all", "--iptables-masquerade-bit=3"]);
    let web = lab.deploy(Service::new("web", 10).on([B, X]));
    // A mark that outlived masquerading would also hit a VXLAN packet wrapped around this one.
    sh("iptables -w -t nat -A POSTROUTING -m mark --mark 8/8 -j SNAT --to 192.0.2.77");
    lab.from(A).to(web.cluster_ip()).is_masqueraded();
    // In that mode kube-proxy takes the bit from its config file alone.
    if (lab.mode, proxy) == (Mode::Nftables, Kind::KubeProxy) {
        return;
    }
    if lab.mode != Mode::Iptables {
        let rules = sh("nft list ruleset");
        return assert!(
            rules.contains("mark | 0x00000008")
                && rules.contains("mark ^ 0x00000008")
                && !rules.contains("0x00004000")
        );
    }
    let rules = lab.backend.save();
    assert!(
        rules.contains("--set-xmark 0x8/0x8")
            && rules.contains("--set-xmark 0x8/0x0")
            && !rules.contains("0x4000")
    );
}

fn node_port_addresses_limit_where_node_ports_answer(lab: &Lab, proxy: Kind) {
    let web = Service::new("web", 10).with_node_port().on([X]);
    lab.write(&web);
    let on_the_bridge = Frontend::at(NODE1.gateway(), web.node_port().port);
    for (flag, open, closed) in [
        ("--nodeport-addresses=primary", web.node_port(), on_the_bridge),
        ("--nodeport-addresses=10.244.0.0/16,fd00:244::/48", on_the_bridge, web.node_port()),
    ] {
        let _proxy = lab.start(proxy, &[flag]);
        lab.from(A).to(open).reaches([X]);
        lab.from(A).to(closed).is_refused();
        lab.from(NODE1).to(Frontend::new("127.0.0.1", "::1", open.port)).is_refused();
    }
}

fn localhost_node_ports_work_behind_their_guard(lab: &Lab, proxy: Kind) {
    let running = lab.start(proxy, &[]);
    let web = lab.deploy(Service::new("web", 10).with_node_port().on([X]));
    let localhost = lab.from(NODE1).to(Frontend::new("127.0.0.1", "::1", web.node_port().port));
    // That mode has none by default.
    if lab.mode == Mode::Nftables {
        return localhost.is_refused();
    }
    localhost.clone().by(Way::IPV4).reaches([X]);
    localhost.clone().by(Way::IPV6).is_refused();

    lab.on(OUTSIDE, || {
        sh("echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet; ip route del local 127.0.0.0/8 table local")
    });
    let neighbour = lab.from(OUTSIDE).to(Frontend::new("127.0.0.9", "::1", 8080)).by([Way::TCP4]);
    neighbour.gets_no_answer();
    drop(running);
    sh(match lab.mode {
        Mode::Iptables => "iptables -w -F KUBE-FIREWALL",
        _ => "nft flush chain ip edge-kube-proxy localnet-guard",
    });
    neighbour.reaches([NODE1]);

    let _turned_off = lab.start(proxy, &["--iptables-localhost-nodeports=false"]);
    localhost.is_refused();
}

fn udp_flows_follow_the_endpoints(lab: &Lab, proxy: Kind) {
    let running = lab.start(proxy, &[]);
    let dns = Service::new("dns", 10).with_node_port().on([B]);
    // These flows begin before the Service exists, and so are tracked untranslated.
    let mut flows = Vec::new();
    for (client, frontend) in [(A, dns.cluster_ip()), (OUTSIDE, dns.node_port())] {
        for way in [Way::UDP4, Way::UDP6] {
            flows.push(
                lab.from(client).to(frontend).within(Duration::from_millis(100)).open(way).unwrap(),
            );
        }
    }
    flows.iter_mut().for_each(|flow| assert_eq!(flow.ask().pod(), None));
    let mut all_come_to = |host: Host| {
        flows
            .iter_mut()
            .for_each(|flow| eventually("a flow to move", || flow.ask().pod() == Some(host.name)));
    };
    let dns = lab.deploy(dns);
    all_come_to(B);
    let dns = lab.deploy(dns.on([X]));
    all_come_to(X);

    drop(running);
    lab.write(&dns.on([Y]));
    let _restarted = lab.start(proxy, &[]);
    all_come_to(Y);
}

on_every_engine!(Lab::with_file: unanswered_tcp_flows_follow_the_endpoints, node_port_keywords_mix_with_ranges);

/// As in kube-proxy 1.37.
fn node_port_keywords_mix_with_ranges(lab: &Lab) {
    let web = Service::new("web", 10).with_node_port().on([X]);
    lab.write(&web);
    let port = web.node_port().port;
    let places = [
        web.node_port(),
        Frontend::at(NODE1.gateway(), port),
        Frontend::new("127.0.0.1", "::1", port),
    ];
    for (flag, open) in [
        ("primary,localhost", [true, false, true]),
        ("localhost", [false, false, true]),
        ("10.244.0.0/16,primary,fd00:244::/48", [true, true, false]),
        ("primary,all", [true, true, true]),
    ] {
        let _proxy = lab.start(Kind::Ours, &["--nodeport-addresses", flag]);
        let answers =
            |way| places.map(|frontend| lab.from(NODE1).to(frontend).once(way).pod().is_some());
        // IPv6 has no way to translate a packet to localhost.
        assert_eq!(
            (answers(Way::TCP4), answers(Way::TCP6)),
            (open, [open[0], open[1], false]),
            "{flag}"
        );
    }
}

/// kube-proxy leaves such a client with the dead endpoint for as long as it retries.
fn unanswered_tcp_flows_follow_the_endpoints(lab: &Lab) {
    let running = lab.start(Kind::Ours, &[]);
    let ignore_new_connections = "for tool in iptables ip6tables; do
        $tool -w -A INPUT -p tcp --syn -j DROP; done";
    let mut nfs = lab.deploy(Service::new("nfs", 10).with_node_port().on([X]));
    let mut established = lab.from(A).to(nfs.cluster_ip()).open(Way::TCP4).unwrap();
    lab.on(X, || sh(ignore_new_connections));
    let trips = [(A, nfs.cluster_ip()), (OUTSIDE, nfs.node_port())].map(|(client, frontend)| {
        lab.from(client).to(frontend).by([Way::TCP4, Way::TCP6]).from_port(700)
    });
    trips.iter().for_each(|trip| trip.gets_no_answer());
    nfs = lab.deploy(nfs.on([Y]));
    trips.iter().for_each(|trip| trip.comes_to_reach(Y));
    assert_eq!(established.ask().pod(), Some(X.name));

    lab.on(Y, || sh(ignore_new_connections));
    let trip = trips[0].clone().from_port(701);
    trip.gets_no_answer();
    drop(running);
    lab.write(&nfs.on([B]));
    let _restarted = lab.start(Kind::Ours, &[]);
    trip.comes_to_reach(B);
    assert_eq!(established.ask().pod(), Some(X.name));
}

/// The lab's kernel may have no SCTP sockets, so this reads the rules. The VMs send packets.
fn sctp_ports_get_rules(lab: &Lab, proxy: Kind) {
    let _proxy = lab.start(proxy, &[]);
    let port = json!({"name": "s", "protocol": "SCTP", "port": 99, "targetPort": 9999});
    lab.deploy(Service::new("signalling", 10).spec(json!({"ports": [port]})).on([X]));
    let rules =
        if lab.mode == Mode::Iptables { lab.backend.save() } else { sh("nft list ruleset") };
    let has_rule =
        |parts: &[&str]| rules.lines().any(|rule| parts.iter().all(|part| rule.contains(part)));
    if lab.mode != Mode::Iptables {
        assert!(has_rule(&["10.96.0.10 . sctp . 99 : goto"]), "{rules}");
        return assert!(
            has_rule(&["sctp", "10.244.2.11"]) && has_rule(&["sctp", "9999"]),
            "{rules}"
        );
    }
    assert!(has_rule(&["-d 10.96.0.10/32 -p sctp", "--dport 99 -j KUBE-SVC-"]), "{rules}");
    assert!(has_rule(&["-p sctp", "--to-destination 10.244.2.11:9999"]), "{rules}");
}

fn rules_outlive_the_process(lab: &Lab, proxy: Kind) {
    let mut running = lab.start(proxy, &[]);
    let web = lab.deploy(Service::new("web", 10).on([X]));
    let load = lab.from(A).to(web.cluster_ip()).keep_busy();
    let code = running.stop();
    assert!(code == 0 || proxy == Kind::KubeProxy);
    lab.from(A).to(web.cluster_ip()).reaches([X]);
    let _restarted = lab.start(proxy, &[]);
    load.lost_nothing();
}

fn only_nftables_mode_drops_the_unallocated_addresses_of_a_service_cidr(lab: &Lab, kind: Kind) {
    sh("ip route add 10.96.0.99 via 192.0.2.2; ip route add fd00:96::99 via fd00:1::2");
    lab.on(NODE2, || {
        sh("ip address add 10.96.0.99/32 dev lo; ip address add fd00:96::99/128 dev lo")
    });
    let _proxy = lab.start(kind, &[]);
    for client in [A, NODE1] {
        let trip =
            lab.from(client).to(Frontend::new("10.96.0.99", "fd00:96::99", 8080)).by(Way::TCP);
        if lab.mode == Mode::Nftables {
            eventually("the ServiceCIDR", || {
                sh("nft list table ip6 kube-proxy").contains("fd00:96::/112")
            });
            trip.gets_no_answer();
        } else {
            trip.reaches([NODE2]);
        }
    }
}

//! Kernels that lack things, played by wrappers that refuse what such a kernel refuses.
//! `tests/vm` does the same with modules really removed.

use std::collections::BTreeSet;

use lab::random::Random;
use lab::wrappers::{FLAG, Wrappers};
use lab::*;

on_both_backends!(Lab::with_file:
    each_fallback_serves_alone,
    fallbacks_serve_together,
    address_buckets_move_few_clients,
    a_bucket_goes_to_a_new_endpoint_only_when_it_is_idle,
    a_module_installed_later_is_taken_up,
    without_a_nat_table_we_say_so_and_keep_probing,
    a_broken_ipv6_costs_only_ipv6,
    without_a_filter_table_services_still_work,
    no_fallback_lets_a_barred_client_in,
    bridged_pods_that_bypass_iptables_are_masqueraded,
    listed_addresses_follow_the_host,
    a_vxlan_packet_around_ours_is_not_translated,
    the_probe_leaves_no_trace,
);

const OPTIONAL: [&str; 9] = [
    "xt_recent",
    "xt_statistic",
    "xt_addrtype",
    "xt_mark",
    "xt_comment",
    "ipt_REJECT",
    "xt_MASQUERADE",
    "random-fully",
    "xt_sctp",
];

fn serves_without(lab: &Lab, lacking: &[&str]) {
    println!("without {lacking:?}");
    lab.backend.flush();
    Wrappers::install(lab.backend).lack(lacking);
    let web = Service::new("web", 10).with_load_balancer("VIP").on([B, X, Y]);
    let local = Service::new("local", 11).with_node_port().externally_local().on([B, X]);
    let (sticky, alone) =
        (Service::new("sticky", 12).sticky(600).on([B, X]), Service::new("alone", 13).on([A]));
    let empty = Service::new("empty", 14).with_node_port();
    let sctp = Service::new("sctp", 15)
        .spec(serde_json::json!({"ports": [{"protocol": "SCTP", "port": 9, "targetPort": 9}]}))
        .on([X]);
    [&web, &local, &sticky, &alone, &empty, &sctp]
        .into_iter()
        .for_each(|service| lab.write(service));
    let proxy = lab.start(Kind::Ours, &[FLAG]);
    let trip = |client, frontend| lab.from(client).to(frontend).from_many_ports();

    trip(A, web.cluster_ip()).reaches([B, X, Y]).keeps_its_address();
    trip(OUTSIDE, web.cluster_ip()).is_masqueraded();
    trip(A, web.load_balancer()).is_masqueraded();
    trip(A, alone.cluster_ip()).reaches([A]).is_masqueraded();
    trip(OUTSIDE, local.node_port()).reaches([B]).keeps_its_address();
    trip(NODE1, local.node_port()).reaches([B, X]).is_masqueraded();
    trip(NODE1, Frontend::new("127.0.0.1", "::1", web.node_port().port))
        .by(Way::IPV4)
        .reaches([B, X, Y]);
    trip(A, Frontend::at(X, 8080)).keeps_its_address();
    for way in Way::ALL {
        let homes =
            (0..32).map(|index| trip(OUTSIDE.alias(index), sticky.cluster_ip()).sample(way, 3));
        let homes: BTreeSet<_> = homes.collect();
        assert!(homes.len() == 2 && homes.iter().all(|answers| answers.len() == 1), "{homes:?}");
    }
    for to_nothing in [trip(A, empty.cluster_ip()), trip(OUTSIDE, empty.node_port())] {
        if lacking.contains(&"ipt_REJECT") {
            to_nothing.by([Way::TCP4, Way::UDP6]).gets_no_answer()
        } else {
            to_nothing.is_refused()
        }
    }
    sh("iptables -w -P FORWARD DROP; ip6tables -w -P FORWARD DROP");
    trip(OUTSIDE, web.node_port()).reaches([B, X, Y]).is_masqueraded();
    sh("iptables -w -P FORWARD ACCEPT; ip6tables -w -P FORWARD ACCEPT");

    assert_eq!(
        (proxy.health(), proxy.times_logged(" is missing (")),
        (200, lacking.len()),
        "{}",
        proxy.log()
    );
    assert_eq!(proxy.series("edge_kube_proxy_kernel_feature_missing"), 2 * lacking.len());
    assert_eq!(lab.backend.save().contains("-p sctp"), !lacking.contains(&"xt_sctp"));
    let rendered = lab.fresh_rules(&[&format!("--without={}", lacking.join(","))]);
    eventually("the rendered rules", || lab.backend.rules() == rendered);
    // The audits that followed the policy changes must know every fallback's rules again.
    let audits = || proxy.metric("kubeproxy_sync_full_proxy_rules_duration_seconds_count");
    let before = audits();
    sh("iptables -w -A INPUT -p 253; ip6tables -w -A INPUT -p 253");
    eventually("two audits", || audits() >= before + 2.0);
    assert_eq!(proxy.metric("edge_kube_proxy_repairs_total"), 0.0);
    sh("iptables -w -D INPUT -p 253; ip6tables -w -D INPUT -p 253");
}

fn each_fallback_serves_alone(lab: &Lab) {
    OPTIONAL.iter().for_each(|module| serves_without(lab, &[module]));
}

fn fallbacks_serve_together(lab: &Lab) {
    serves_without(lab, &OPTIONAL);
    let mut random = Random::new(lab.backend as u64);
    for _ in 0..random::setting("COMBINATIONS", 3) {
        serves_without(lab, &OPTIONAL.into_iter().filter(|_| random.one_in(2)).collect::<Vec<_>>());
    }
}

fn address_buckets_move_few_clients(lab: &Lab) {
    Wrappers::install(lab.backend).lack(&["xt_recent"]);
    let _proxy = lab.start(Kind::Ours, &[FLAG]);
    let web = lab.deploy(Service::new("web", 10).sticky(600).on([B, X, Y]));
    let home = |index| {
        lab.from(OUTSIDE.alias(index))
            .to(web.cluster_ip())
            .once(Way::TCP4)
            .pod()
            .unwrap()
            .to_owned()
    };
    let before: Vec<_> = (0..64).map(home).collect();
    lab.deploy(web.clone().on([B, X]));
    assert!(before.iter().any(|home| home == "y"));
    for (old, new) in before.iter().zip((0..64).map(home)) {
        assert!(*old == new || old == "y", "a client moved from {old} to {new}");
    }
}

fn a_bucket_goes_to_a_new_endpoint_only_when_it_is_idle(lab: &Lab) {
    if !tools::can_write_many_rules(lab) {
        return;
    }
    Wrappers::install(lab.backend).lack(&["xt_recent"]);
    let flags = [FLAG, "--iptables-sync-period=500ms"];
    let mut proxy = lab.start(Kind::Ours, &flags);
    let web = lab.deploy(Service::new("web", 10).sticky(600).on([B, X]));
    let homes = |clients: std::ops::Range<u8>| {
        let trips = clients.map(|index| lab.from(OUTSIDE.alias(index)).to(web.cluster_ip()));
        let answers = trips.flat_map(|trip| [Way::TCP4, Way::UDP6].map(|way| trip.once(way)));
        Vec::from_iter(answers.map(|answer| answer.pod().unwrap().to_owned()))
    };
    let has_new_endpoint = |homes: &[String]| homes.iter().any(|home| home == "y");
    let before = homes(0..24);
    lab.deploy(web.clone().on([B, X, Y]));
    assert_eq!(homes(0..24), before);
    assert!(has_new_endpoint(&homes(24..64)), "no unused bucket has moved");

    // With so many endpoints there are more buckets.
    let unused = (20..40).map(|number| Endpoint::from(X.alias(number)));
    let many = web.clone().on(unused.chain([B, C, X, Y].map(Endpoint::from)));
    proxy.stop();
    lab.write(&many);
    proxy = lab.start(Kind::Ours, &flags);
    assert_eq!(homes(0..24), before);
    let doctor = lab.command(&["doctor", FLAG]).stdout;
    assert!(doctor.contains("recent is missing") && !doctor.contains("rules differ"), "{doctor}");

    lab.deploy(web.clone().on([B, X, Y]));
    assert_eq!(homes(0..24), before);
    lab.deploy(web.clone().sticky(3).on([B, X, Y]));
    let fresh = lab.fresh_rules(&["--without=xt_recent"]);
    eventually("the idle buckets to move", || lab.backend.rules() == fresh);
    assert!(has_new_endpoint(&homes(0..24)));
    assert_eq!(proxy.metric("edge_kube_proxy_repairs_total"), 0.0);
}

fn a_module_installed_later_is_taken_up(lab: &Lab) {
    let kernel = Wrappers::install(lab.backend);
    kernel.lack(&["xt_recent", "xt_comment", "xt_mark"]);
    let proxy = lab.start(Kind::Ours, &[FLAG]);
    let web = lab.deploy(Service::new("web", 10).with_node_port().sticky(600).on([B, X]));
    let warning = "recent is missing (xt_recent, CONFIG_NETFILTER_XT_MATCH_RECENT)";
    assert!(proxy.times_logged(warning) == 1 && proxy.log().contains("affinity has no timeout"));
    let load = lab.from(OUTSIDE).to(web.node_port()).keep_busy();
    kernel.lack(&[]);
    lab.comes_to_hold_fresh_rules();
    assert_eq!(proxy.series("edge_kube_proxy_kernel_feature_missing"), 0);
    load.lost_nothing();

    // And one that goes missing is found when a batch is refused.
    kernel.lack(&["xt_statistic"]);
    let other = lab.deploy(Service::new("other", 11).on([B, X]));
    lab.from(A).to(other.cluster_ip()).from_many_ports().reaches([B, X]);
}

fn without_a_nat_table_we_say_so_and_keep_probing(lab: &Lab) {
    let kernel = Wrappers::install(lab.backend);
    kernel.lack(&["iptable_nat"]);
    let proxy = lab.launch(Kind::Ours, &[FLAG]);
    proxy.comes_to_log("nat table is missing (iptable_nat, CONFIG_IP_NF_NAT)");
    assert!(proxy.health() == 503 && proxy.log().contains("no Service works"));
    let probe = lab.command(&["probe", "--json", FLAG]);
    assert_eq!((probe.code, probe.json()["verdict"].as_str()), (1, Some("unusable")));
    kernel.lack(&[]);
    proxy.comes_to_answer(200);
    assert_eq!(proxy.times_logged("nat table is missing ("), 1);
}

fn a_broken_ipv6_costs_only_ipv6(lab: &Lab) {
    let kernel = Wrappers::install(lab.backend);
    let web = Service::new("web", 10).with_node_port().on([B, X]);
    lab.write(&web);
    kernel.lack(&["ip6table_nat"]);
    let proxy = lab.launch(Kind::Ours, &[FLAG]);
    proxy.comes_to_answer(200);
    lab.from(A).to(web.cluster_ip()).by(Way::IPV4).reaches([B, X]);
    assert_eq!(proxy.times_logged("IPv6 Services are not served"), 1);
    let story =
        process::run(std::process::Command::new(crate::BINARY).args(["explain", "web", "--json"]))
            .json();
    assert_eq!(
        story["ports"].as_array().unwrap().last().unwrap()["fallbacks"],
        serde_json::json!(["the kernel feature `nat table` is missing; no Service works"])
    );
    sh("ip -6 route flush default");
    let advice = lab.command(&["doctor", FLAG]).stdout;
    assert!(advice.contains("nat table") && !advice.contains("--service-routes"), "{advice}");
    drop(proxy);

    kernel.refuse(&["^ip6.*-j MARK"]);
    let proxy = lab.start(Kind::Ours, &[FLAG]);
    lab.from(OUTSIDE).to(web.node_port()).reaches([B, X]).is_masqueraded();
    assert_eq!(proxy.times_logged("IPv6 mark is missing"), 1);
}

fn without_a_filter_table_services_still_work(lab: &Lab) {
    Wrappers::install(lab.backend).lack(&["iptable_filter"]);
    let _proxy = lab.start(Kind::Ours, &[FLAG]);
    let web = lab.deploy(Service::new("web", 10).with_node_port().on([X]));
    lab.from(OUTSIDE).to(web.node_port()).reaches([X]);
    assert_eq!(
        sh("cat /proc/sys/net/ipv4/conf/all/route_localnet"),
        "0\n",
        "opened without its guard"
    );
}

/// The node has the load balancer's address, and a program of its own on the Service's port.
fn no_fallback_lets_a_barred_client_in(lab: &Lab) {
    let admitted = OUTSIDE.alias(0);
    let ranges = [format!("{}/32", admitted.ip(false)), format!("{}/128", admitted.ip(true))];
    let web = Service::new("web", 10).on_port(8080).with_load_balancer("VIP");
    let web = web.spec(serde_json::json!({"loadBalancerSourceRanges": ranges}));
    let [v4, v6] = [Way::TCP4, Way::TCP6].map(|way| web.load_balancer().address(way).ip());
    sh(&format!("ip addr add {v4}/32 dev eth0; ip addr add {v6}/128 dev eth0 nodad"));
    let from = |client| lab.from(client).to(web.load_balancer()).by([Way::TCP4, Way::TCP6]);
    from(OUTSIDE).reaches([NODE1]);

    let barred = from(OUTSIDE).within(std::time::Duration::from_millis(300));
    for lacking in
        [vec!["iptable_filter"], OPTIONAL.into(), [&["iptable_filter"], &OPTIONAL[..]].concat()]
    {
        lab.backend.flush();
        Wrappers::install(lab.backend).lack(&lacking);
        let _proxy = lab.start(Kind::Ours, &[FLAG]);
        for service in [web.clone(), web.clone().externally_local().on([X]), web.clone().on([X])] {
            lab.deploy(service);
            for way in [Way::TCP4, Way::TCP6] {
                assert_eq!(barred.once(way).pod(), None, "{way:?} without {lacking:?}");
            }
        }
        from(admitted).reaches([X]);
    }

    let sctp = serde_json::json!({"ports": [{"protocol": "SCTP", "port": 9, "targetPort": 9}]});
    Wrappers::install(lab.backend).lack(&["xt_sctp"]);
    let _proxy = lab.start(Kind::Ours, &[FLAG]);
    lab.deploy(web.spec(sctp));
    assert!(lab.backend.save().contains(&format!("-d {v4}/32 -p sctp -j DROP")));
}

fn bridged_pods_that_bypass_iptables_are_masqueraded(lab: &Lab) {
    let web = Service::new("web", 10).with_node_port().externally_local().on([B]);
    lab.write(&web);
    let switch = |value| {
        sh(&format!(
            "for t in iptables ip6tables; do echo {value} >/proc/sys/net/bridge/bridge-nf-call-$t; done"
        ))
    };
    for lacking in [&[][..], &["xt_mark"]] {
        Wrappers::install(lab.backend).lack(lacking);
        switch(0);
        let proxy = lab.start(Kind::Ours, &[FLAG]);
        lab.from(A).to(web.cluster_ip()).reaches([B]).is_masqueraded();
        lab.from(OUTSIDE).to(web.node_port()).keeps_its_address();
        assert!(proxy.log().contains("sysctl -w net.bridge.bridge-nf-call-iptables=1"));
        switch(1);
        proxy.comes_to_log("recovered");
        lab.settle();
        lab.from(A).to(web.cluster_ip()).keeps_its_address();
    }
}

fn listed_addresses_follow_the_host(lab: &Lab) {
    Wrappers::install(lab.backend).lack(&["xt_addrtype", "xt_mark"]);
    let _proxy = lab.start(Kind::Ours, &[FLAG]);
    let web = lab.deploy(Service::new("web", 10).with_node_port().on([X]));
    sh("ip addr add 192.0.2.11/24 dev eth0; ip addr add fd00:1::11/64 dev eth0 nodad");
    lab.from(OUTSIDE)
        .to(Frontend::new("192.0.2.11", "fd00:1::11", web.node_port().port))
        .comes_to_reach(X);
    sh("ip addr del 192.0.2.11/24 dev eth0");
    eventually("the address to go", || !lab.backend.save().contains("192.0.2.11"));
}

fn a_vxlan_packet_around_ours_is_not_translated(lab: &Lab) {
    for (node, peer, own, other) in [(NODE1, NODE2, 1, 2), (NODE2, NODE1, 2, 1)] {
        // Masquerading would move the outer packet off its two source ports.
        let script = format!(
            "ip link add tunnel up type vxlan id 1 remote {} dstport 4789 srcport 50000 50001
             ip addr add 169.254.0.{own}/24 dev tunnel
             ip route replace 10.244.{other}.0/24 via 169.254.0.{other}
             iptables -w -A INPUT -p udp --dport 4789 ! --sport 50000:50001 -j DROP",
            peer.ip(false)
        );
        lab.on(node, || sh(&script));
    }
    for lacking in [&[][..], &["xt_mark"]] {
        Wrappers::install(lab.backend).lack(lacking);
        let _proxy = lab.start(Kind::Ours, &[FLAG]);
        let web = lab.deploy(Service::new("web", 10).on([X]));
        lab.from(NODE1).to(web.cluster_ip()).by(Way::IPV4).reaches([X]);
    }
}

fn the_probe_leaves_no_trace(lab: &Lab) {
    let report = lab.command(&["probe", "--json"]).json();
    assert_eq!(
        (report["verdict"].as_str(), report["backend"].as_str()),
        (Some("full"), Some(lab.backend.name()))
    );
    assert_eq!(Backend::BOTH.map(Backend::save).concat(), "");
    // Without CAP_SYS_ADMIN it must try its rules in place.
    sh(&format!("setpriv --bounding-set=-sys_admin {} probe", crate::BINARY));
    assert_eq!(lab.backend.rules(), [""; 0]);
}

#[test]
fn the_probe_tells_causes_apart() {
    let _lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    let probe = |prefix: &str, flags: &str| -> serde_json::Value {
        serde_json::from_str(&sh(&format!(
            "{prefix} {} probe --json --iptables-backend=legacy {flags} || true",
            crate::BINARY
        )))
        .unwrap()
    };
    let cause = |report: serde_json::Value, name: &str| {
        report["features"]
            .as_array()
            .unwrap()
            .iter()
            .find(|feature| feature["name"] == name)
            .unwrap()["cause"]
            .clone()
    };
    sh(
        "mkdir /run/lab/extensions; ln -s /usr/lib/*/xtables/* /run/lab/extensions; rm /run/lab/extensions/libxt_recent.so",
    );
    assert_eq!(cause(probe("XTABLES_LIBDIR=/run/lab/extensions", ""), "recent"), "no-extension");
    assert_eq!(cause(probe("", "--iptables-dir=/run"), "nat table"), "no-tool");

    let unasked = |report: serde_json::Value| {
        assert!(
            report["features"]
                .as_array()
                .unwrap()
                .iter()
                .all(|feature| feature["state"] == "unknown")
        );
        report["error"].as_str().unwrap().to_owned()
    };
    assert!(unasked(probe("setpriv --bounding-set=-net_admin", "")).contains("no permission"));
    assert!(unasked(probe("flock -o /run/xtables.lock", "")).contains("holds the xtables lock"));
    // `tests/vm` covers the modules that are not built, and those not installed.
}

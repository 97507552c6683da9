//! The shape of the rules: golden texts, their number, and that history leaves no mark on them.

use std::collections::BTreeMap;

use edge_kube_proxy::api::file::Reader;
use edge_kube_proxy::config::{self, Invocation};
use lab::random::Random;
use lab::wrappers::{self, Wrappers};
use lab::*;
use model::firewall::Context;
use model::kernel::{Capabilities, Feature};
use model::net::Family;
use model::source::{Content, Item};
use model::{Cluster, Host, NodeConfig, PortPlan};
use rules::iptables::{Listing, ParsedRule, Planner, ServiceRules, Table, restore_text};
use serde_json::{Value, json};
use strum::IntoEnumIterator;

on_both_backends!(Lab::with_file:
    any_history_leaves_the_rules_of_a_fresh_start,
    a_sync_writes_only_what_changed,
    the_deepest_tree_loads_and_routes,
    hundreds_of_endpoints_get_equal_shares_and_small_updates,
);
on_both_backends!(Lab::new: a_thousand_services_take_under_45_percent_of_kube_proxys_rules);

#[test]
fn golden_rule_sets() {
    // The text spells out the host's addresses where addrtype is lacking, so fix them.
    let _lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    let minimal = "xt_recent,xt_statistic,xt_addrtype,xt_mark,xt_comment,ipt_REJECT,xt_MASQUERADE,random-fully,br_netfilter";
    for (name, without) in [("full", ""), ("minimal", minimal)] {
        let flags = [
            "render",
            "--from-file=tests/data/cluster.yaml",
            "--hostname-override=node1",
            CLUSTER_CIDR,
            "--without",
            without,
        ];
        crate::assert_matches_file(&format!("tests/data/{name}.rules"), &crate::run(&flags).ok());
    }
}

fn items(objects: &[Value]) -> Vec<Item> {
    let mut reader = Reader::new("node1");
    reader.add(&Value::from(objects).to_string()).unwrap();
    reader.finish()
}

/// Chains as `iptables-restore --noflush` would leave them, refusing what it would refuse.
#[derive(Debug, Default, PartialEq)]
struct Tables(BTreeMap<(String, String), Vec<String>>);

impl Tables {
    fn restore(&mut self, text: &str) {
        let mut table = "";
        for line in text.lines() {
            let words: Vec<&str> = line.splitn(3, ' ').collect();
            let key = |chain: &str| (table.to_owned(), chain.to_owned());
            match words[0] {
                "-A" => self.0.get_mut(&key(words[1])).expect(line).push(words[2].into()),
                "-X" => assert_eq!(self.0.remove(&key(words[1])), Some(vec![]), "{line}"),
                "COMMIT" => {
                    let rules = self
                        .0
                        .iter()
                        .filter(|((of, _), _)| of == table)
                        .flat_map(|(_, rules)| rules);
                    let mut targets =
                        rules.filter_map(|rule| rule.rsplit_once("-j ")).map(|(_, target)| target);
                    assert_eq!(
                        targets
                            .find(|to| to.starts_with("KUBE-") && !self.0.contains_key(&key(to))),
                        None
                    );
                }
                word if word.starts_with(':') => drop(self.0.insert(key(&word[1..]), Vec::new())),
                word => table = word.strip_prefix('*').unwrap_or(table),
            }
        }
    }
}

/// Mostly plain Services at addresses that crowd, scatter and collide, so that trees split and merge.
fn random_objects(number: u8, random: &mut Random) -> Vec<Value> {
    let mut service =
        Service::random(number, random).on_port(random.pick(&[80, 443, 1000 + u16::from(number)]));
    if random.one_in(2) {
        let (a, b) = (random.pick(&[0, 0, 1, 77, 255]), random.below(256));
        let crowded =
            random.pick(&[["198.51.100.1", "2001:db8::1"], ["198.51.100.2", "2001:db8:f::1"]]);
        let ips = [format!("10.96.{a}.{b}"), format!("fd00:96:{a}::{b}")];
        service =
            service.spec(json!({"clusterIP": null, "clusterIPs": ips, "externalIPs": crowded}));
    }
    service.objects().into()
}

#[test]
fn any_sequence_of_changes_leaves_the_rules_of_a_fresh_start() {
    let settings = config::load(
        &Invocation::parse(["--hostname-override=node1", CLUSTER_CIDR]).unwrap().flags,
    )
    .unwrap()
    .0;
    for seed in 0..12 {
        let (mut random, family) = (Random::new(seed), Family::BOTH[seed as usize % 2]);
        let mut cluster = Cluster::of(items(&[objects::node(NODE1)]));
        let context = |cluster: &Cluster, random: &mut Random| {
            let optional = Feature::iter()
                .filter(|feature| !feature.is_essential() && *feature != Feature::FilterTable);
            let capabilities =
                Capabilities::without(optional.filter(|_| random.one_in(5)).collect::<Vec<_>>());
            Context {
                node_config: NodeConfig::new(family, &settings, cluster, &Host::default()),
                capabilities,
            }
        };
        let (mut planner, mut kernel) =
            (Planner::new(context(&cluster, &mut random)), Tables::default());
        for step in 0..24 {
            // Grow for a while, then shrink.
            for _ in 0..random.pick(&[1, 1, 5, 60]) {
                let is_deletion = random.below(24) < step;
                for item in items(&random_objects(random.below(200) as u8, &mut random)) {
                    cluster.put(if is_deletion {
                        Item { content: Content::Ignored, ..item }
                    } else {
                        item
                    });
                }
            }
            let mut changed = cluster.take_changes().services;
            if random.one_in(8) {
                planner.set_context(context(&cluster, &mut random));
                changed.extend(cluster.services().map(|service| service.name.clone()));
            }
            for name in &changed {
                let context = planner.context();
                planner.exchange(
                    name,
                    &mut ServiceRules::new(
                        context,
                        &PortPlan::all(&cluster, name, &context.node_config),
                    ),
                );
            }
            kernel.restore(&restore_text(&planner.take_edits()));
            kernel.restore(&restore_text(&planner.retire().unwrap_or_default()));

            let mut fresh = Tables::default();
            fresh.restore(&restore_text(
                &Planner::of(planner.context().clone(), &cluster).edits_from(&Listing::default()),
            ));
            assert!(kernel == fresh, "seed {seed}, step {step}");
        }
    }
}

fn any_history_leaves_the_rules_of_a_fresh_start(lab: &Lab) {
    if !tools::can_write_many_rules(lab) {
        return;
    }
    let (proxy, mut random) =
        (lab.start(Kind::Ours, &["--iptables-sync-period=200ms"]), Random::new(7));
    for round in 0..4 {
        for _ in 0..25 {
            let objects = random_objects(random.below(40) as u8, &mut random);
            objects.iter().for_each(|object| {
                if random.below(5) < round { lab.remove(object) } else { lab.put(object) }
            });
        }
        lab.settle();
        lab.comes_to_hold_fresh_rules();
    }
    // The audits ran throughout, and knew every rule again as `iptables-save` respells it.
    assert!(proxy.metric("kubeproxy_sync_full_proxy_rules_duration_seconds_count") > 4.0);
    assert_eq!(proxy.metric("edge_kube_proxy_repairs_total"), 0.0);
}

fn a_sync_writes_only_what_changed(lab: &Lab) {
    let tools = Wrappers::install(lab.backend);
    let web = Service::new("web", 10).only_port(80).families(&[false]).on([X]);
    (0..30)
        .flat_map(|index| objects::bulk(index, 5))
        .chain(web.objects())
        .for_each(|object| lab.put(&object));
    let mut proxy = lab.launch(Kind::Ours, &[wrappers::FLAG, "--iptables-sync-period=1h"]);
    proxy.comes_to_log("IPv4 rules are in force");
    eventually("the first sync", || {
        proxy.metric("kubeproxy_sync_proxy_rules_duration_seconds_count") == 2.0
    });

    let calls = tools.calls().len();
    lab.put(&web.clone().on([Y]).slice(false));
    lab.from(A).to(web.cluster_ip()).by([Way::TCP4]).comes_to_reach(Y);
    assert_eq!(tools.calls().len(), calls + 1, "{:?}", &tools.calls()[calls..]);
    assert_eq!(tools.last_restore().lines().count(), 5, "{}", tools.last_restore());
    lab.wait_for_two_polls(&proxy);
    let later = &tools.calls()[calls + 1..];
    assert!(later.iter().all(|call| call.starts_with("ip6tables")), "a needless call: {later:?}");

    proxy.stop();
    let restarted = lab.launch(Kind::Ours, &[wrappers::FLAG]);
    restarted.comes_to_answer(200);
    assert!(tools.last_restore().contains("TRIAL"), "a restart rewrote: {}", tools.last_restore());
}

fn the_deepest_tree_loads_and_routes(lab: &Lab) {
    if !tools::can_write_many_rules(lab) {
        return;
    }
    // Each further address peels off one bit, which asks for a tree 100 levels deep.
    let ips: Vec<_> = (0..100)
        .map(|bit| std::net::Ipv6Addr::from_bits(0x2001_0db8 << 96 | 1 << (bit % 96)))
        .collect();
    let ingress: Vec<_> = ips.iter().map(|ip| json!({"ip": ip})).collect();
    let longest_path = json!({"spec": {"loadBalancerSourceRanges": ["::/0"]}, "status": {"loadBalancer": {"ingress": ingress}}});
    let deep = Service::new("deep", 10).with_load_balancer("VIP").with(longest_path).on([B]);
    lab.write(&deep);
    // Enough local endpoints for groups, which add a level.
    let mut slice = deep.slice(true);
    let pods = (0..300).map(|n| json!({"addresses": [format!("fd00:244:0:1:1::{n}")]}));
    slice["endpoints"] = pods.collect();
    lab.put(&slice);
    sh("ip route add fd00:244:0:1:1::/80 via fd00:244:0:1::12");
    lab.on(B, || sh("ip route add local fd00:244:0:1:1::/80 dev lo"));
    let ports: Vec<_> = (0..300).map(|n| json!({"name": format!("p{n}"), "protocol": "TCP", "port": 1 + n * 200, "nodePort": 30100 + n, "targetPort": 8080})).collect();
    let crowded =
        Service::new("crowded", 11).spec(json!({"type": "NodePort", "ports": ports})).on([X]);
    lab.write(&crowded);
    let _proxy = lab.start(Kind::Ours, &[]);
    let reaches = |frontend: Frontend, way, host: lab::Host| {
        assert_eq!(lab.from(OUTSIDE).to(frontend).once(way).pod(), Some(host.name), "{frontend:?}")
    };
    ips.iter().for_each(|ip| reaches(Frontend { ips: [(*ip).into(); 2], port: 80 }, Way::TCP6, B));
    for n in 0..300 {
        reaches(Frontend { port: 1 + n * 200, ..crowded.cluster_ip() }, Way::TCP4, X);
        reaches(Frontend::at(NODE1, 30100 + n), Way::TCP4, X);
    }
}

fn hundreds_of_endpoints_get_equal_shares_and_small_updates(lab: &Lab) {
    const COUNT: usize = 400;
    lab.serve_bulk_endpoints();
    let (tools, mut wide) = (Wrappers::install(lab.backend), objects::bulk(0, COUNT));
    wide.iter().for_each(|object| lab.put(object));
    let proxy = lab.start(Kind::Ours, &[wrappers::FLAG, "--iptables-sync-period=1s"]);

    let rules = sh("iptables-save -t nat");
    let picker = rules.lines().find(|rule| rule.contains("-d 10.96.1.0/32")).unwrap();
    let shares = shares_in(&rules, picker.rsplit(' ').next().unwrap());
    assert_eq!(shares.len(), COUNT);
    assert!(shares.iter().all(|share| (share * COUNT as f64 - 1.0).abs() < 1e-6), "{shares:?}");

    let trip = lab.from(A).to(Frontend::new("10.96.1.0", "::", 80));
    assert_eq!(trip.sample(Way::TCP4, 1000).len(), 1);
    let story = lab.command(&["explain", "bulk-0", "--json"]).json();
    let members = story["ports"][0]["pools"][0]["endpoints"].as_array().unwrap();
    let packets: Vec<u64> = members.iter().map(|one| one["packets"].as_u64().unwrap()).collect();
    assert_eq!(packets.iter().sum::<u64>(), 1000);
    assert!(packets.iter().filter(|count| **count > 0).count() > COUNT * 3 / 4, "{packets:?}");

    wide[2]["endpoints"][7]["conditions"]["ready"] = false.into();
    lab.put(&wide[2]);
    lab.comes_to_hold_fresh_rules();
    assert!(tools.last_restore().matches("DNAT").count() < COUNT / 2, "{}", tools.last_restore());
    assert_eq!(proxy.metric("edge_kube_proxy_repairs_total"), 0.0);
}

/// The part of `chain`'s connections that each DNAT rule in or below it gets.
fn shares_in(saved: &str, chain: &str) -> Vec<f64> {
    let (mut shares, mut rest) = (Vec::new(), 1.0);
    let rules = saved.lines().filter(|rule| rule.starts_with(&format!("-A {chain} ")));
    for rule in rules.filter(|rule| !rule.ends_with("KUBE-MARK-MASQ")) {
        let after = |option| rule.split(' ').skip_while(|word| *word != option).nth(1);
        let share = rest * after("--probability").map_or(1.0, |text| text.parse().unwrap());
        match after("-j").unwrap() {
            "DNAT" => shares.push(share),
            next => shares.extend(shares_in(saved, next).iter().map(|part| part * share)),
        }
        rest -= share;
    }
    shares
}

/// This also takes our client through gzipped lists.
fn a_thousand_services_take_under_45_percent_of_kube_proxys_rules(lab: &Lab) {
    (0..1000)
        .flat_map(|index| objects::bulk(index, 5))
        .for_each(|object| lab.api().create(&object));
    let [theirs, ours] = [Kind::KubeProxy, Kind::Ours].map(|kind| {
        // Ours starts over kube-proxy's rules, which makes for the largest edit there is.
        let _proxy = lab.start(kind, &[]);
        let rules = sh("iptables-save");
        assert_eq!(rules.matches("--to-destination 10.244.").count(), 5001);
        rules.lines().filter(|line| line.starts_with("-A")).count()
    });
    println!("{ours} rules for kube-proxy's {theirs}");
    assert!(ours * 100 <= theirs * 45, "{ours} rules for kube-proxy's {theirs}");
}

#[test]
fn only_a_change_of_effect_changes_the_parsed_rule() {
    let written =
        "-p tcp ! -s 10.0.0.1/32 -m statistic --mode random --probability 0.3333333333 -j REJECT";
    let saved = "! -s 10.0.0.1 -p 6 -m statistic --mode random --probability 0.33333333349 \
                 -j REJECT --reject-with icmp-port-unreachable";
    assert_eq!(ParsedRule::of(written), ParsedRule::of(saved));
    for (from, to) in
        [("! ", ""), (".1/32", ".2/32"), ("0.33", "0.34"), ("tcp", "udp"), ("-j", "-g")]
    {
        assert_ne!(ParsedRule::of(written), ParsedRule::of(&written.replace(from, to)), "{from}");
    }
}

#[test]
fn a_comment_cannot_pose_as_a_target() {
    let parsed = ParsedRule::of(r#"-m comment --comment "a \" -j KUBE-SERVICES b" -j ACCEPT"#);
    assert_eq!(parsed.target, "ACCEPT");
    assert_eq!(ParsedRule::of(r#"-j LOG --log-prefix "x -j KUBE-SERVICES""#).target, "LOG");
}

#[test]
fn the_chains_of_kubelet_and_network_plugins_are_not_ours() {
    for name in
        ["KUBE-FIREWALL", "KUBE-MARK-DROP", "KUBE-KUBELET-CANARY", "KUBE-POD-FW-X", "DOCKER"]
    {
        assert!(Table::BOTH.iter().all(|table| !table.owns(name)), "{name}");
    }
}

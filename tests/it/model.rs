//! What the model makes of objects as users write them.

use edge_kube_proxy::api::file::{Reader, as_lists};
use edge_kube_proxy::config::{self, Invocation};
use model::failover::{Fact, Finding, Symptom};
use model::net::{Family, parse_cidr, parse_ip};
use model::objects::{Kind, Policy};
use model::source::{Cause, Item, Update};
use model::*;

fn items(yaml: &str) -> Vec<Item> {
    let mut reader = Reader::new("me");
    reader.add(yaml).unwrap();
    reader.finish()
}

fn dns(endpoints: &str) -> Cluster {
    Cluster::of(items(&format!(
        "kind: Node\nmetadata: {{name: me, labels: {{topology.kubernetes.io/zone: here}}}}\n---\n\
         kind: Service\nmetadata: {{name: dns}}\n\
         spec: {{clusterIP: 10.96.0.10, ports: [{{port: 53, nodePort: 30053, protocol: UDP}}]}}\n---\n\
         kind: EndpointSlice\nmetadata: {{name: s, labels: {{kubernetes.io/service-name: dns}}}}\n\
         ports: [{{port: 53, protocol: UDP}}]\nendpoints: [{endpoints}]"
    )))
}

fn node_config(cluster: &Cluster) -> NodeConfig {
    let flags = Invocation::parse(["--hostname-override=me"]).unwrap().flags;
    NodeConfig::new(Family::V4, &config::load(&flags).unwrap().0, cluster, &Host::default())
}

/// The last digits of the addresses that get traffic under each policy.
fn chosen(cluster: &Cluster) -> [String; 2] {
    let node_config = node_config(cluster);
    let plan = PortPlan::all(cluster, "default/dns", &node_config).remove(0);
    [Policy::Cluster, Policy::Local].map(|policy| {
        plan.chosen(policy).map(|b| b.address.ip().to_string().split_off(7)).collect()
    })
}

#[test]
fn endpoints_are_chosen_by_readiness_place_and_hints() {
    const ENDING: &str = "conditions: {ready: false, terminating: true}";
    const HERE: &str = "hints: {forZones: [{name: here}]}";
    const THERE: &str = "hints: {forZones: [{name: there}]}";
    const MINE: &str = "hints: {forZones: [{name: there}], forNodes: [{name: me}]}";
    const THEIRS: &str = "hints: {forZones: [{name: here}], forNodes: [{name: other}]}";
    // The first endpoint is local and the second remote.
    for (first, second, cluster_set, local_set) in [
        ("", "", "12", "1"),
        (ENDING, "", "2", "1"),
        (ENDING, ENDING, "12", "1"),
        ("conditions: {ready: false}", "", "2", ""),
        (THERE, HERE, "2", "1"),
        (THERE, THERE, "12", "1"),
        ("", HERE, "12", "1"),
        (MINE, THEIRS, "1", "1"),
        (MINE, HERE, "2", "1"),
    ] {
        let cluster = dns(&format!(
            "{{addresses: [10.0.0.1], nodeName: me, {first}}}, {{addresses: [10.0.0.2], nodeName: b, {second}}}"
        ));
        assert_eq!(chosen(&cluster), [cluster_set, local_set], "{first} / {second}");
    }
}

#[test]
fn failover_takes_the_first_group_that_is_not_empty() {
    // A word for each endpoint, of which the first is local. A pod that has moved is at `.9`.
    for (words, cluster_set, local_set) in [
        ("ready ready,silent", "1", "1"),
        ("ready,silent ready,silent", "12", "1"),
        ("ready,silent ready", "2", "1"),
        ("ready,here,silent ready,there", "2", "1"),
        ("ready,here,silent ready,there,silent", "1", "1"),
        ("ready,refuses ready", "12", "1"),
        ("ending ready,silent", "1", "1"),
        ("ending,silent ready,silent", "2", "1"),
        ("held ready", "2", "1"),
        ("held ending ready,silent", "2", "1"),
        ("held held ready,silent", "12", "1"),
        ("held,silent held,silent", "", ""),
        ("held,moved,silent ready,silent", "9", "9"),
        ("ready,moved,silent ready", "2", "9"),
        ("unready,moved", "", ""),
        ("ready,reassigned ready,silent", "2", ""),
    ] {
        let (mut endpoints, mut findings) = (Vec::new(), Vec::new());
        for (number, words) in (1..).zip(words.split(' ')) {
            let ip = std::net::IpAddr::from([10, 0, 0, number]);
            let has = |word: &str| words.split(',').any(|it| it == word);
            let (node, is_ending) = (if number == 1 { "me" } else { "b" }, has("ending"));
            let zone = ["here", "there"].into_iter().find(|it| has(it)).unwrap_or_default();
            endpoints.push(format!(
                "{{addresses: [{ip}], nodeName: {node}, hints: {{forZones: [{{name: '{zone}'}}]}}, \
                 conditions: {{ready: {}, serving: {}, terminating: {is_ending}}}}}",
                has("ready"),
                has("ready") || is_ending
            ));
            let facts = [
                ("silent", Fact::LeftOut(53, Symptom::Silence)),
                ("refuses", Fact::LeftOut(53, Symptom::Refusal)),
                ("held", Fact::Held("default/dns".into())),
                ("reassigned", Fact::Reassigned),
                ("moved", Fact::Moved(53, [10, 0, 0, 9].into())),
            ];
            let facts = facts.into_iter().filter(|(word, _)| has(word));
            findings.extend(facts.map(|(_, fact)| Finding { ip, pod: None, fact }));
        }
        let mut cluster = dns(&endpoints.join(", "));
        cluster.set_findings(findings);
        assert_eq!(chosen(&cluster), [cluster_set, local_set], "{words}");
    }
}

#[test]
fn only_flows_that_lead_to_no_serving_endpoint_are_stale() {
    let stale = |served: &mut Served, cluster: &Cluster, flows: &[(&str, &str)]| {
        let node_config = node_config(cluster);
        let effects = Effects::of(&PortPlan::all(cluster, "default/dns", &node_config));
        served.update(&"default/dns".into(), effects);
        let sweep = served.udp.take_sweep(&node_config);
        let flow = |(a, b): &(&str, &str)| Flow {
            is_answered: true,
            sent_to: a.parse().unwrap(),
            leads_to: b.parse().unwrap(),
        };
        flows.iter().map(|pair| sweep.is_stale(flow(pair), &|_| false)).collect::<Vec<_>>()
    };
    let flows = [
        ("10.96.0.10:53", "10.0.0.1:53"),
        ("10.96.0.10:53", "10.0.0.9:53"),
        ("10.96.0.10:53", "10.96.0.10:53"),
        ("10.96.0.10:54", "10.0.0.9:53"),
        ("127.0.0.1:30053", "10.0.0.9:53"),
        ("192.0.2.1:30053", "192.0.2.1:30053"),
    ];
    let mut served = Served::default();
    let serving = dns("{addresses: [10.0.0.1]}");
    assert_eq!(stale(&mut served, &serving, &flows), [false, true, true, false, true, false]);
    let deleted = Cluster::default();
    assert_eq!(stale(&mut served, &deleted, &flows), [true, true, false, false, true, false]);
}

#[test]
fn a_list_takes_effect_only_when_whole() {
    let service = |name: &str| {
        items(&format!("kind: Service\nmetadata: {{name: {name}}}\nspec: {{clusterIP: 10.96.0.1}}"))
            .remove(0)
    };
    let (mut list_buffer, mut cluster) = (ListBuffer::default(), Cluster::default());
    let mut after = |updates: Vec<Update>| {
        updates.into_iter().for_each(|update| list_buffer.accept(update, &mut cluster));
        cluster.services().map(|service| service.name[8..].to_owned()).collect::<String>()
    };
    let begin = || Update::ListBegins(Kind::Service);
    let end = || Update::ListEnds(Kind::Service);
    assert_eq!(
        after(vec![begin(), Update::Listed(service("x")), end()]),
        "",
        "two lists are missing"
    );
    assert_eq!(after(as_lists(vec![service("a"), service("b")]).collect()), "ab");
    assert_eq!(after(vec![begin(), Update::Listed(service("c"))]), "ab");
    assert_eq!(after(vec![Update::Failed(Kind::Service, Cause::Unreachable.because("cut"))]), "ab");
    let broken_b = items("kind: Service\nmetadata: {name: b}\nspec: {ports: 7}").remove(0);
    assert_eq!(
        after(vec![begin(), Update::Listed(broken_b), Update::Listed(service("d")), end()]),
        "bd"
    );
}

#[test]
fn addresses_are_read_as_kubernetes_reads_them() {
    assert_eq!(parse_ip("010.0.0.01"), "10.0.0.1".parse().ok());
    assert_eq!(parse_ip("::ffff:1.2.3.4"), "1.2.3.4".parse().ok());
    assert_eq!(parse_cidr(" 198.51.100.9/28"), "198.51.100.0/28".parse().ok());
    for bad in ["", "1.2.3", "1.2.3.4.5", "1.2.3.256", "+1.2.3.4", "fe80::1%eth0"] {
        assert_eq!(parse_ip(bad), None, "{bad}");
    }
    assert_eq!(parse_cidr("10.0.0.0/33"), None);
    assert_eq!(parse_ip("000fd00:0000000::00010"), "fd00::10".parse().ok());
    assert_eq!(parse_ip("::ffff:010.0.00.1"), "10.0.0.1".parse().ok());
    assert_eq!(parse_cidr("::ffff:192.0.2.9/120"), "192.0.2.0/24".parse().ok());
    assert_eq!(parse_cidr("::ffff:192.0.2.9/24"), "::/24".parse().ok());
}

#[test]
fn slices_are_ordered_as_by_the_standard_librarys_stable_sort() {
    let mut random = lab::random::Random::new(1);
    for length in 0..200 {
        let mut items = Vec::from_iter((0..length).map(|place| (random.below(20), place)));
        let mut expected = items.clone();
        expected.sort_by_key(|(key, _)| *key);
        items.order_by_key(|(key, _)| *key);
        assert_eq!(items, expected);
    }
}

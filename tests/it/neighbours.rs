//! Other programs that write the firewall, with iptables or natively with nft.

use edge_kube_proxy::dataplane::iptables::system::{Loading, System, legacy};
use lab::wrappers::{FLAG, Wrappers};
use lab::*;
use model::firewall::Tables;
use model::net::Family;
use rules::iptables::{Listing, ParsedRule};

on_both_backends!(Lab::with_file:
    a_policy_before_our_jumps_stays_before_them,
    rules_that_only_accept_in_the_other_backend_are_no_split,
);

const REPAIRS: &str = "edge_kube_proxy_repairs_total";
const LISTINGS: &str = "kubeproxy_sync_full_proxy_rules_duration_seconds_count";

fn nft(commands: &str) -> String {
    sh(&format!("nft '{commands}'"))
}

fn add_native_rules() {
    for family in ["ip", "ip6"] {
        nft(&format!(
            "add table {family} filter; add chain {family} filter vpn
             add rule {family} filter vpn meta mark set mark and 0xff00ffff xor 0x40000
             add rule {family} filter vpn numgen random mod 2 0 accept
             add chain {family} filter INPUT {{ type filter hook input priority 0; }}
             insert rule {family} filter INPUT ct state established accept
             add table {family} nat
             add chain {family} nat postrouting {{ type nat hook postrouting priority 100; }}
             add rule {family} nat postrouting oifname wg0 masquerade"
        ));
    }
    assert!(!sh("iptables-save 2>&1 || true").contains("KUBE-FORWARD"), "iptables can list these");
}

#[test]
fn native_rules_in_our_tables_cost_nothing_whenever_they_come() {
    let lab = Lab::with_file(crate::BINARY, Backend::Nft);
    let web = Service::new("web", 10).with_node_port().sticky(600);
    let mut proxy = lab.start(Kind::Ours, &["--iptables-sync-period=300ms"]);
    add_native_rules();
    let theirs = || {
        nft("list ruleset")
            .lines()
            .filter(|line| ["0xff", "numgen", "wg0"].iter().any(|it| line.contains(it)))
            .count()
    };
    for host in [X, Y] {
        let web = lab.deploy(web.clone().on([host]));
        lab.from(OUTSIDE).to(web.node_port()).reaches([host]);
        lab.from(A).to(lab.deploy(Service::new("empty", 11)).cluster_ip()).is_refused();
        let audits = proxy.metric(LISTINGS);
        eventually("a few audits", || proxy.metric(LISTINGS) > audits + 4.0);
        assert_eq!((proxy.health(), proxy.metric(REPAIRS)), (200, 0.0));
        assert_eq!(nft("list chain ip filter INPUT").matches("jump KUBE-NODEPORTS").count(), 1);
        proxy.stop();
        proxy = lab.start(Kind::Ours, &["--iptables-sync-period=300ms"]);
    }
    assert!(lab.command(&["doctor"]).ok().contains("No findings"));
    let story = lab.command(&["explain", "web", "--json"]).json();
    assert!(story["ports"][0]["pools"][0]["endpoints"][0]["packets"].as_u64() >= Some(20));

    nft("flush chain ip filter KUBE-SERVICES");
    eventually("the repair", || proxy.metric(REPAIRS) == 1.0);
    proxy.stop();
    lab.command(&["cleanup"]).ok();
    assert_eq!((nft("list ruleset").matches("KUBE-").count(), theirs()), (0, 6));
}

#[test]
fn a_large_load_goes_into_tables_that_hold_native_rules() {
    let lab = Lab::with_file(crate::BINARY, Backend::Nft);
    if !tools::can_write_many_rules(&lab) {
        return;
    }
    add_native_rules();
    lab.put_all((0..1100).flat_map(|index| objects::bulk(index, 1)));
    let proxy = lab.start(Kind::Ours, &[]);
    assert_eq!(proxy.metric("kubeproxy_sync_proxy_rules_iptables_restore_failures_total"), 0.0);
}

fn a_policy_before_our_jumps_stays_before_them(lab: &Lab) {
    let kernel = Wrappers::install(lab.backend);
    kernel.lack(&["xt_comment"]);
    let proxy = lab.start(Kind::Ours, &[FLAG, "--iptables-sync-period=300ms"]);
    let web = lab.deploy(Service::new("web", 10).with_node_port().on([X]));
    sh(&format!(
        "iptables -w -N POLICY; iptables -w -A POLICY -s {} -j DROP; iptables -w -I FORWARD -j POLICY",
        OUTSIDE.alias(1).ip(false)
    ));
    let holds = || {
        let audits = proxy.metric(LISTINGS);
        eventually("a few audits", || proxy.metric(LISTINGS) > audits + 4.0);
        lab.from(OUTSIDE.alias(1)).to(web.node_port()).by(Way::IPV4).gets_no_answer();
        lab.from(OUTSIDE).to(web.node_port()).reaches([X]);
        let rules = sh("iptables -w -S FORWARD");
        assert_eq!(
            (rules.lines().nth(1), rules.lines().count()),
            (Some("-A FORWARD -j POLICY"), 6),
            "{rules}"
        );
    };
    if lab.backend == Backend::Nft {
        nft("insert rule ip filter INPUT ct state established accept");
    }
    holds();
    // A jump that is put back, and jumps that gain their comments, stay where ours stood.
    sh("iptables -w -D FORWARD -j KUBE-FORWARD");
    holds();
    kernel.lack(&[]);
    eventually("comments", || sh("iptables -w -S FORWARD").contains("kubernetes forwarding rules"));
    holds();
}

#[test]
fn a_neighbours_writes_to_its_own_tables_and_chains_cost_no_listing() {
    let lab = Lab::with_file(crate::BINARY, Backend::Nft);
    nft(
        "add table inet other; add set inet other banned { type ipv4_addr; }; add table ip filter; add chain ip filter f2b",
    );
    let proxy = lab.start(Kind::Ours, &["--iptables-sync-period=1h"]);
    let web = lab.deploy(Service::new("web", 10).on([X]));
    let listings = || proxy.metric(&format!("{LISTINGS}{{ip_family=\"IPv4\"}}"));
    let before = proxy.metric(LISTINGS);
    let mut neighbour = std::process::Command::new("sh");
    let writes = "nft 'flush set inet other banned; add element inet other banned { 192.0.2.9 }'
        nft 'flush chain ip filter f2b; add rule ip filter f2b ip saddr 192.0.2.9 drop'";
    let script = format!("for _ in $(seq 3000); do {writes}; done");
    let _neighbour = process::Process::start(
        neighbour.args(["-c", &script]).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin"),
        "neighbour",
    );
    for host in [Y, B, C] {
        lab.from(A).to(lab.deploy(web.clone().on([host])).cluster_ip()).reaches([host]);
    }
    assert_eq!(proxy.metric(LISTINGS), before);
    let before = listings();
    lab.wait_for_two_polls(&proxy);
    assert_eq!(listings(), before);
    proxy.comes_to_answer(200);
    sh("iptables -t nat -F PREROUTING");
    lab.from(A).to(web.cluster_ip()).comes_to_reach(C);
}

fn rules_that_only_accept_in_the_other_backend_are_no_split(lab: &Lab) {
    lab.backend.hint("-N");
    for backend in Backend::BOTH {
        for side in ["-s", "-d"] {
            let comment = "-m comment --comment 'generated for MicroK8s pods'";
            sh(&format!(
                "iptables-{} -w -A FORWARD {side} 10.1.0.0/16 {comment} -j ACCEPT",
                backend.name()
            ));
        }
    }
    let proxy = lab.start(Kind::Ours, &[]);
    let splits = || proxy.metric("edge_kube_proxy_problems{reason=\"SplitBackends\"}");
    assert!(splits() == 0.0 && !lab.command(&["doctor"]).stdout.contains("split"));
    for (policy, expected) in [("DROP", 1.0), ("ACCEPT", 0.0)] {
        // A legacy policy alone changes no fingerprint, so a rule comes with it, as from Docker.
        sh(&format!(
            "iptables-{0} -w -P FORWARD {policy}; iptables-{0} -w -A INPUT -j ACCEPT",
            lab.backend.other().name()
        ));
        eventually("the warning to follow", || splits() == expected);
    }
}

/// We can read this rule, but `iptables -S`, which speeds up a large restore, cannot.
#[test]
fn a_native_rule_that_only_we_understand_does_not_stop_a_large_write() {
    let lab = Lab::with_file(crate::BINARY, Backend::Nft);
    if !tools::can_write_many_rules(&lab) {
        return;
    }
    nft("add table ip nat; add chain ip nat dns; add rule ip nat dns th dport 53 return");
    let wide = Service::new("wide", 10).families(&[false]).with_ports(1200).on([X]);
    lab.write(&wide);
    let mut proxy = lab.launch(Kind::Ours, &[]);
    proxy.comes_to_answer(200);
    lab.from(A).to(wide.cluster_ip()).by([Way::TCP4]).reaches([X]);
    proxy.stop();
    lab.command(&["cleanup"]).ok();
    let left = nft("list table ip nat");
    assert!(left.contains("dport 53") && !left.contains("KUBE-"), "{left}");
}

#[test]
fn large_writes_get_through_between_a_neighbours_commits() {
    let lab = Lab::with_file(crate::BINARY, Backend::Nft);
    nft("add table inet other; add set inet other banned { type ipv4_addr; }");
    let writes = "echo 'add element inet other banned { 192.0.2.9 }'; sleep 0.005
        echo 'flush set inet other banned'; sleep 0.005";
    // The loop ends with the pipe, when the test kills nft.
    let script = format!("exec nft -i < <(while :; do {writes}; done) >/dev/null");
    let mut neighbour = std::process::Command::new("bash");
    neighbour.args(["-c", &script]).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    let neighbour = process::Process::start(&mut neighbour, "neighbour");

    let wide = Service::new("wide", 10).families(&[false]).with_ports(3000);
    lab.write(&wide.clone().on([X, Y]));
    let proxy = lab.launch(Kind::Ours, &[]);
    proxy.comes_to_answer(200);
    let trip = lab.from(A).to(wide.cluster_ip()).by([Way::TCP4]);
    let load = trip.clone().keep_busy();
    // Local endpoints have chains of their own, so these edits make and delete thousands.
    for host in [B, Y] {
        lab.write(&wide.clone().on([host]));
        trip.comes_to_reach(host);
        let audits = proxy.metric(LISTINGS);
        eventually("an audit", || proxy.metric(LISTINGS) > audits);
    }
    // Beside it, iptables-save would never end either.
    drop(neighbour);
    lab.comes_to_hold_fresh_rules();
    load.lost_nothing();
    assert_eq!((proxy.metric(REPAIRS), proxy.times_logged("cannot write")), (0.0, 0));
}

#[test]
fn every_form_of_rule_reads_back_over_netlink_as_it_was_written() {
    let lab = Lab::with_file(crate::BINARY, Backend::Nft);
    if !tools::can_write_many_rules(&lab) {
        return;
    }
    lab.write(&Service::new("wide", 10).with_ports(300).on([B, X]));
    let wide = format!("--from-file={OBJECTS_FILE}");
    let varied = format!("--from-file={}", crate::checkout("tests/data/cluster.yaml").display());
    let lacks = ["xt_sctp", "xt_recent,xt_statistic,xt_mark,xt_addrtype,ipt_REJECT,xt_MASQUERADE"];
    let meanings = |text: &str| {
        let rules = text.lines().filter(|line| line.starts_with("-A ") || line.starts_with("-I "));
        let rules = rules.filter_map(|line| line[3..].split_once(' '));
        let meaning =
            |(chain, rule): (&str, &str)| (chain.to_owned(), ParsedRule::of(rule).extend(0));
        rules.map(meaning).collect::<std::collections::BTreeSet<_>>()
    };
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    for (family, name, tool) in
        [(Family::V4, "ipv4", "iptables"), (Family::V6, "ipv6", "ip6tables")]
    {
        for (source, lacks) in
            [(&wide, lacks[0]), (&wide, lacks[1]), (&varied, "random-fully"), (&varied, lacks[1])]
        {
            let written =
                lab.command(&["render", "--family", name, "--without", lacks, source]).ok();
            replace_file("/run/lab/rules", &written);
            sh(&format!("{tool}-restore </run/lab/rules"));
            let (system, mut read) =
                (System::new(None, Loading::Never, Default::default()), String::new());
            let tables = Tables { backend: model::settings::Backend::Nft, family };
            runtime
                .block_on(system.print(tables, false, &mut |line| read.extend([line, "\n"])))
                .unwrap();
            assert!(
                meanings(&written).len() > 20 && meanings(&read) == meanings(&written),
                "{written}\n{read}"
            );
        }
    }
}

#[test]
fn legacy_tables_show_the_same_traces_without_their_tool() {
    let lab = Lab::new(crate::BINARY, Backend::Legacy);
    lab.write(&Service::new("web", 10).with_node_port().on([B, X]));
    let mut seen = Vec::new();
    let mut compare = || {
        for (family, tool) in [(Family::V4, "iptables-save"), (Family::V6, "ip6tables-save")] {
            let mut sketched = Listing::default();
            legacy::print(family, &mut |line| sketched.read_line(line)).unwrap();
            let [sketched, saved] = [sketched, Listing::parse(&sh(tool))].map(|listing| {
                let traces = listing.scan_result();
                let owners = [traces.kubelet, traces.proxy_rules, traces.kube_proxy_rules];
                (
                    owners,
                    traces.drops_by_default,
                    traces.guards_localnet,
                    traces.foreign_rules,
                    [traces.has_jumps, traces.has_service_rules],
                )
            });
            assert_eq!(sketched, saved, "{}", sh(tool));
            seen.extend((family == Family::V4).then_some(saved.1));
        }
    };
    for rule in [
        "-t mangle -N KUBE-IPTABLES-HINT",
        "-A INPUT -m conntrack --ctstate INVALID -j DROP",
        "-A FORWARD -s $source -j REJECT",
        "-P FORWARD DROP",
        "-P FORWARD ACCEPT",
        "-A FORWARD ! -s $source -j DROP",
        "-D FORWARD ! -s $source -j DROP",
        "-N WALL",
        "-A FORWARD -j WALL",
        "-A WALL -i docker0 -j DROP",
        "-A WALL -j REJECT",
        "-F WALL",
        "-A INPUT -i docker0 -j REJECT",
    ] {
        sh(&format!(
            "source=10.9.0.0/16; iptables -w {rule}; source=fd09::/64; ip6tables -w {rule}"
        ));
        compare();
    }
    for kind in [Kind::KubeProxy, Kind::Ours] {
        lab.start(kind, &[]).stop();
        compare();
    }
    let turning: Vec<_> = (0..seen.len()).filter(|step| seen[*step]).collect();
    assert_eq!(turning, [3, 5, 10, 12, 13, 14]);
}

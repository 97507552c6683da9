//! The iptables rules beside NetworkPolicies and firewalls, on a slow node, and without the tools.

use std::time::Duration;

use edge_kube_proxy::dataplane::HostFirewall;
use edge_kube_proxy::dataplane::iptables::system::Loading;
use lab::random::Random;
use lab::wrappers::{FLAG, Wrappers};
use lab::*;
use model::firewall::Tables;
use model::net::Family;
use rules::iptables::Listing;

on_both_backends!(Lab::with_file:
    network_policies_also_apply_to_node_ports,
    only_a_catch_all_counts_as_a_firewall,
    a_drop_for_one_address_leaves_us_on_native_rules,
);

/// Runs `iptables` with each line's arguments, in both families. `$barred` is a client, `$vip` an
/// address that no Service has, and `$icmp` the family's ICMP.
fn in_both_families(lines: &str) {
    for (tool, ipv6, icmp) in [("iptables", false, "icmp"), ("ip6tables", true, "ipv6-icmp")] {
        let (barred, vip) = (OUTSIDE.alias(1).ip(ipv6), NODE1.alias(9).ip(ipv6));
        let commands: String = lines.lines().map(|line| format!("{tool} -w {line}\n")).collect();
        sh(&format!("barred={barred} vip={vip} icmp={icmp}\n{commands}"));
    }
}

/// Each program's rules have its own shape, and deny one client. A firewall follows them.
fn network_policies_also_apply_to_node_ports(lab: &Lab) {
    let kube_router = "-N KUBE-ROUTER-FORWARD
        -N KUBE-ROUTER-INPUT
        -A KUBE-ROUTER-FORWARD -s $barred -j DROP
        -A KUBE-ROUTER-INPUT -s $barred -j DROP
        -A FORWARD -m comment --comment 'kube-router netpol' -j KUBE-ROUTER-FORWARD
        -A INPUT -m comment --comment 'kube-router netpol' -j KUBE-ROUTER-INPUT
        -A FORWARD -j REJECT";
    // Calico accepts what pods send, so our refusals must still come first.
    let calico = "-N cali-FORWARD
        -N cali-INPUT
        -A cali-FORWARD -s $barred -j DROP
        -A cali-FORWARD -i cni0 -j ACCEPT
        -A cali-INPUT -s $barred -j DROP
        -A FORWARD -s $vip -j ACCEPT
        -A FORWARD -j cali-FORWARD
        -A INPUT -j cali-INPUT
        -P FORWARD DROP";
    let weave = "-N WEAVE-NPC
        -N WEAVE-NPC-EGRESS
        -A WEAVE-NPC ! -s $barred -j ACCEPT
        -A WEAVE-NPC-EGRESS -s $barred -j DROP
        -A INPUT -j WEAVE-NPC-EGRESS
        -A FORWARD -i cni0 -j WEAVE-NPC-EGRESS
        -A FORWARD -o cni0 -j WEAVE-NPC
        -A FORWARD -o cni0 -m state --state NEW
        -A FORWARD -o cni0 -j DROP
        -A FORWARD -j DROP";
    let (web, empty) =
        (Service::new("web", 10).with_node_port().on([B]), Service::new("empty", 11));
    let remote = Service::new("remote", 12).with_node_port().on([X]);
    let balancer = Service::new("lb", 13).with_load_balancer("VIP").externally_local().on([B]);
    [&web, &empty, &remote, &balancer].into_iter().for_each(|service| lab.write(service));
    let health_check = (NODE1.ip(false), balancer.health_check_port());
    for rules in [kube_router, calico, weave] {
        lab.backend.flush();
        in_both_families(&format!("-P FORWARD ACCEPT\n{rules}"));
        let _proxy = lab.start(Kind::Ours, &[]);
        let policy_applies = || {
            lab.from(OUTSIDE.alias(1)).to(web.node_port()).gets_no_answer();
            lab.from(OUTSIDE).to(web.node_port()).reaches([B]);
            lab.from(OUTSIDE).to(remote.node_port()).reaches([X]);
        };
        policy_applies();
        lab.from(A).to(empty.cluster_ip()).by([Way::TCP4, Way::TCP6]).is_refused();
        let barred = lab.from(OUTSIDE.alias(1)).to(Frontend::at(NODE1, health_check.1));
        assert!(barred.open(Way::TCP4).is_err(), "the health check is open despite {rules}");
        eventually("health", || lab.on(OUTSIDE, || http_get(health_check.into(), "/").0) == 200);

        // Our other jumps are above the policy's, and the one that is put back must not join them.
        in_both_families(
            "-D FORWARD -m comment --comment 'kubernetes forwarding rules' -j KUBE-FORWARD",
        );
        eventually("the repair", || lab.backend.save().matches("-j KUBE-FORWARD").count() == 2);
        policy_applies();
    }
}

/// Each rule is read from the text of `iptables-save`, and from the kernel without any tool.
fn only_a_catch_all_counts_as_a_firewall(lab: &Lab) {
    let narrow = [
        "-A INPUT -d $vip -j DROP",
        "-A INPUT -d $vip -i eth0 -p udp -m comment --comment kube-vip -j DROP",
        "-A INPUT ! -s $barred -d $vip -j DROP",
        "-A FORWARD -s $barred -j REJECT",
        "-A INPUT -p tcp --dport 23 -j REJECT",
        "-A INPUT -p tcp --syn --dport 23 -j DROP",
        "-A INPUT -p udp --dport 137:139 -j DROP",
        "-A INPUT -p udp --sport 19 -j DROP",
        "-A INPUT -p tcp -m multiport --dports 23,6000:6063 -j DROP",
        "-A INPUT -p $icmp -j DROP",
        "-A INPUT -m state --state INVALID -j DROP",
        "-N WEAVE-NPC\n-A FORWARD -o weave -j WEAVE-NPC\n-A FORWARD -o weave -j DROP",
    ];
    let catch_alls = [
        "-A INPUT -j REJECT",
        "-A INPUT -i eth0 -j DROP",
        "-A INPUT ! -d $vip -j DROP",
        "-A INPUT ! -p $icmp -j DROP",
        "-A INPUT -p tcp -j REJECT --reject-with tcp-reset",
        "-A INPUT -p tcp --syn -j DROP",
        "-A INPUT -p tcp ! --dport 22 -j DROP",
        "-A INPUT -p tcp --dport 1024:65535 -j DROP",
        "-A INPUT -p tcp -m multiport ! --dports 22,443 -j DROP",
        "-A INPUT -p tcp -m multiport --dports 23,1024:65535 -j DROP",
        "-A FORWARD -m conntrack --ctstate INVALID,NEW -j DROP",
        "-A FORWARD -m comment --comment 'not only -d or INVALID' -j DROP",
        "-N ZONE\n-A INPUT -j ZONE\n-A ZONE -j REJECT",
        "-P FORWARD DROP",
    ];
    let firewall = HostFirewall::new(None, Loading::Never);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let backend = model::settings::Backend::BOTH[lab.backend as usize];
    for rule in narrow.into_iter().chain(catch_alls) {
        lab.backend.flush();
        in_both_families(rule);
        for (family, tool) in [(Family::V4, "iptables-save"), (Family::V6, "ip6tables-save")] {
            let read =
                runtime.block_on(firewall.iptables.list_without_tools(Tables { backend, family }));
            let verdicts = [Listing::parse(&sh(tool)), read.unwrap()]
                .map(|it| it.scan_result().drops_by_default);
            assert_eq!(verdicts, [catch_alls.contains(&rule); 2], "{family}: {rule}");
        }
    }
}

fn a_drop_for_one_address_leaves_us_on_native_rules(lab: &Lab) {
    in_both_families("-A INPUT -d $vip -j DROP");
    let proxy = lab.start(Kind::Ours, &["--proxy-mode=nftables"]);
    let web = lab.deploy(Service::new("web", 10).with_node_port().on([X]));
    lab.from(OUTSIDE).to(web.node_port()).reaches([X]);
    assert_eq!((proxy.mode().as_str(), lab.backend.has_proxy_rules()), ("nftables", false));
}

/// The IPv4 restore works under the lock for longer than we wait for the lock, or for an idle child.
#[test]
fn one_family_waits_out_the_others_slow_restore() {
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    let tools = Wrappers::install(lab.backend);
    let proxy = lab.start(Kind::Ours, &[FLAG]);
    tools.set(
        "always",
        r#"if [[ $tool == iptables-* ]] && rm "$here/slow" 2>/dev/null; then
           flock /run/xtables.lock bash -c ': >/run/lab/locked; until ((SECONDS > 5)); do :; done'; fi"#,
    );
    tools.set("slow", "");
    let first = Service::new("first", 10).families(&[false]).on([X]);
    lab.write(&first);
    eventually("the slow restore", || std::path::Path::new("/run/lab/locked").exists());
    let second = lab.deploy(Service::new("second", 11).on([Y]));
    lab.from(A).to(first.cluster_ip()).by(Way::IPV4).reaches([X]);
    lab.from(A).to(second.cluster_ip()).reaches([Y]);
    let failures = proxy.metric("kubeproxy_sync_proxy_rules_iptables_restore_failures_total");
    assert_eq!((failures, proxy.times_logged("another program")), (0.0, 0));
}

/// Both families' legacy chains and rules with their counters, but for the lines that `is_hidden`.
fn legacy_lines_but(is_hidden: impl Fn(&str) -> bool) -> Vec<String> {
    let saved = sh("iptables-legacy-save -c; ip6tables-legacy-save -c");
    saved
        .lines()
        .filter(|line| !line.starts_with('#') && !is_hidden(line))
        .map(Into::into)
        .collect()
}

#[test]
fn old_legacy_rules_go_without_the_tools() {
    let lab = Lab::new(crate::BINARY, Backend::Legacy).in_mode(Mode::WithoutIptables);
    let deleted = Service::new("deleted", 10).on([X]);
    let web = Service::new("web", 11).with_node_port().on([X]);
    lab.write(&deleted);
    lab.write(&web);
    in_both_families("-t nat -N THEIRS\n-t nat -A PREROUTING -s $vip -j THEIRS -c 3 300");
    lab.start(Kind::KubeProxy, &[]).stop();
    in_both_families(
        "-t nat -I PREROUTING -d $vip -g THEIRS -c 5 500\n-A INPUT -s $vip -j DROP -c 7 700",
    );
    let theirs = || legacy_lines_but(|line| !line.starts_with('[') || line.contains("KUBE-"));
    let before = theirs();
    assert_eq!(before.len(), 6);

    lab.erase(&deleted);
    lab.write(&Service::new("web", 11).on([Y]));
    lab.from(A).to(deleted.cluster_ip()).reaches([X]);
    lab.from(OUTSIDE).to(web.node_port()).reaches([X]);
    let proxy = lab.start(Kind::Ours, &[]);
    eventually("the old rules to go", || !Backend::Legacy.has_proxy_rules());
    for way in Way::ALL {
        let trip = lab.from(A).to(deleted.cluster_ip()).within(Duration::from_millis(200));
        assert_eq!(trip.once(way).pod(), None, "{way:?}");
    }
    lab.from(OUTSIDE).to(web.node_port()).by([Way::TCP4, Way::TCP6]).is_refused();
    lab.from(A).to(web.cluster_ip()).reaches([Y]);
    assert_eq!((theirs(), proxy.mode()), (before, "nftables".into()));
}

/// Other programs' chains sort before, between and after ours, and their rules jump in every way.
#[test]
fn cleanup_without_the_tools_keeps_every_foreign_rule_and_counter() {
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    let objects = format!("--from-file={}", crate::checkout("tests/data/cluster.yaml").display());
    let ours = ["ipv4", "ipv6"].map(|it| lab.command(&["render", "--family", it, &objects]).ok());
    let chains = ["INPUT", "OUTPUT", "A", "KUBE-POD", "KUBE-ROUTER", "Z"];
    let conditions = [
        "",
        "-o eth0",
        "-p udp -m multiport --dports 1,2:9",
        "-m comment --comment theirs -m limit --limit 5/s",
        "-m recent --set --name theirs",
    ];
    // In a namespace without links, no packet moves a counter between the two listings.
    let check = |seed| {
        let mut random = Random::new(seed);
        for (tool, ours) in ["iptables", "ip6tables"].into_iter().zip(&ours) {
            let mut theirs = String::new();
            for (table, policy) in [("filter", "DROP"), ("nat", "ACCEPT")] {
                theirs += &format!("*{table}\n:OUTPUT {policy} [11:1100]\n");
                theirs.extend(chains[2..].iter().map(|chain| format!(":{chain} - [0:0]\n")));
                for count in 1..random.below(30) {
                    // Only jumps to later chains, since the kernel refuses a loop.
                    let from = random.below(chains.len() - 1);
                    let to = random.pick(&chains[(from + 1).max(2)..]);
                    let target = random.pick(&["", "-j ACCEPT", "-j RETURN", "-j TO", "-g TO"]);
                    let (action, chain) = (random.pick(&["-A", "-I"]), chains[from]);
                    let condition = random.pick(&conditions[usize::from(from == 0) * 2..]);
                    let rule = format!("{chain} {condition} {}", target.replace("TO", to));
                    theirs += &format!("[{count}:{count}000000000] {action} {rule}\n");
                }
                theirs += "COMMIT\n";
            }
            replace_file("/run/lab/ours", ours);
            replace_file("/run/lab/theirs", theirs);
            sh(&format!("{tool}-restore </run/lab/ours; {tool}-restore -n -c </run/lab/theirs"));
        }
        let is_ours = |line: &str| {
            line.split([' ', ':']).any(|word| word.starts_with("KUBE-") && !chains.contains(&word))
        };
        let expected = legacy_lines_but(is_ours);
        assert!(Backend::Legacy.has_proxy_rules());
        lab.command(&["cleanup", NO_TOOLS]).ok();
        assert_eq!(legacy_lines_but(|_| false), expected, "seed {seed}");
    };
    (0..12).for_each(|seed| sys::Namespace::create().enter(|| check(seed)));
}

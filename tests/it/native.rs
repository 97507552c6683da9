//! What only the native plane has to show. The packet tests cover what it does to packets.

use std::process::Command;

use lab::*;
use serde_json::json;

fn lab() -> Lab {
    Lab::with_file(crate::BINARY, Backend::Nft).in_mode(Mode::Nftables)
}

/// One Service of each shape that has a chain of its own kind.
fn write_every_shape(lab: &Lab) -> Service {
    let ranges =
        json!({"loadBalancerSourceRanges": ["192.0.2.100/32", "192.0.2.102/31", "fd00:1::/64"]});
    let web = Service::new("web", 10).with_load_balancer("VIP").with_external_ip().on([A, B, X]);
    lab.write(&web);
    lab.write(
        &Service::new("local", 11)
            .with_load_balancer("VIP")
            .externally_local()
            .spec(ranges)
            .on([B, X]),
    );
    lab.write(&Service::new("sticky", 12).with_node_port().sticky(600).on([B, X, Y]));
    lab.write(&Service::new("empty", 13).with_node_port());
    lab.write(&Service::new("elsewhere", 14).internally_local().on([X]));
    let mixed = Service::new("mixed", 15).with_node_port().on([B]);
    let mut second = mixed.clone().on([X]).on_port(8081).slice(false);
    second["metadata"]["name"] = "mixed-second".into();
    second["ports"].as_array_mut().unwrap().iter_mut().for_each(|port| port["port"] = 8081.into());
    lab.put_all(mixed.objects().into_iter().chain([second]));
    web
}

fn homes(lab: &Lab) -> Vec<Answer> {
    let sticky = Service::new("sticky", 12).cluster_ip();
    let home = |index| {
        [Way::TCP4, Way::UDP6].map(|way| lab.from(OUTSIDE.alias(index)).to(sticky).once(way))
    };
    (0..20).flat_map(home).collect()
}

/// The kernel numbers every object that it makes, so this changes if any rule is written again.
fn handles() -> Vec<String> {
    let listing = sh("nft --handle list ruleset");
    listing.lines().filter(|line| line.contains("# handle")).map(String::from).collect()
}

fn full_syncs(proxy: &Proxy) -> f64 {
    proxy.metric("kubeproxy_sync_full_proxy_rules_duration_seconds_count")
}

fn written(proxy: &Proxy) -> f64 {
    proxy.metric("kubeproxy_sync_proxy_rules_iptables_last")
}

#[test]
fn the_binary_alone_in_an_empty_root_serves_and_starts_no_process() {
    let strace = tools::require("strace");
    let binary = crate::checkout(&format!("dist/edge-kube-proxy-{}", std::env::consts::ARCH));
    let Some(binary) = tools::optional("the static binary", Some(binary)) else { return };
    for flags in [&[][..], &["--proxy-mode=nftables"]] {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
                let web = write_every_shape(&lab);
                sh(&format!("mkdir {DIR}/root; cp {} {DIR}/root/proxy; cp {OBJECTS_FILE} {DIR}/root", binary.display()));
                let mut command = Command::new(&strace);
                command.args(["-f", "-qq", "-o", "/run/lab/calls", "-e", "trace=execve,execveat,fork,vfork,clone,clone3"]);
                command.arg(tools::require("chroot")).args(["/run/lab/root", "/proxy", "--from-file=/objects.json"]);
                let proxy = Proxy::spawn(command.args(["--hostname-override=node1", CLUSTER_CIDR]).args(flags));
                proxy.comes_to_answer(200);
                assert_eq!(proxy.mode(), "nftables");
                let trip = lab.from(OUTSIDE).to(web.node_port());
                trip.reaches([A, B, X]);
                lab.write(&web.on([Y]));
                sh(&format!("cp {OBJECTS_FILE} {DIR}/root/draft; mv {DIR}/root/draft {DIR}/root/objects.json"));
                trip.comes_to_reach(Y);
                sh("nft flush ruleset");
                trip.comes_to_reach(Y);

                let calls = std::fs::read_to_string("/run/lab/calls").unwrap();
                let (_, since_start) = calls.split_once("execve(\"/proxy\"").unwrap();
                let is_process = |call: &&str| call.contains("exec") || call.contains("fork(") || (call.contains("flags=") && !call.contains("CLONE_THREAD"));
                assert_eq!(since_start.lines().skip(1).find(is_process), None);
                let pid = calls.split(' ').next().unwrap().parse().unwrap();
                sys::signal(pid, 15);
            });
        });
    }
}

#[test]
fn the_table_is_what_render_prints_and_a_restart_writes_nothing() {
    let lab = lab();
    let web = write_every_shape(&lab);
    let mut proxy = lab.start(Kind::Ours, &[]);
    assert_eq!(
        (proxy.mode(), proxy.metric("edge_kube_proxy_backend_info{backend=\"native\"}")),
        ("nftables".into(), 1.0)
    );
    assert_eq!(native::rules(), lab.fresh_rules(&[]));
    assert!(!Backend::BOTH.into_iter().any(Backend::has_proxy_rules));
    lab.from(A)
        .to(Service::new("mixed", 15).cluster_ip())
        .by(Way::IPV4)
        .reaches_names(&["b", "x2"]);
    lab.from(A).to(Frontend { port: 7, ..web.cluster_ip() }).is_refused();

    let (before, first_homes) = (handles(), homes(&lab));
    proxy.stop();
    let mut proxy = lab.launch(Kind::Ours, &[]);
    proxy.comes_to_answer(200);
    assert_eq!(
        (written(&proxy), handles(), homes(&lab)),
        (0.0, before.clone(), first_homes.clone())
    );

    proxy.stop();
    lab.write(&web.clone().on([A, B, Y]));
    let proxy = lab.launch(Kind::Ours, &[]);
    lab.from(OUTSIDE).to(web.cluster_ip()).comes_to_reach(Y);
    proxy.comes_to_answer(200);
    // One endpoint, at four addresses, in two protocols and two families.
    assert_eq!((written(&proxy), handles(), homes(&lab)), (16.0, before, first_homes));
}

#[test]
fn a_sticky_client_leaves_a_removed_endpoint_for_good_and_the_others_stay() {
    let lab = lab();
    let _proxy = lab.start(Kind::Ours, &[]);
    let sticky = lab.deploy(Service::new("sticky", 12).sticky(600).on([B, X, Y]));
    let first = homes(&lab);
    let sticky = lab.deploy(sticky.on([X, Y]));
    let second = homes(&lab);
    let clients =
        |family| sh(&format!("nft list set {family} kube-proxy sticky")).matches("expires").count();
    eventually("the clients of b to be forgotten", || ["ip", "ip6"].map(clients) == [20; 2]);
    assert!(first.iter().any(|home| home.pod() == Some(B.name)));
    for (before, after) in first.iter().zip(&second) {
        assert_eq!(before == after, before.pod() != Some(B.name), "{before:?} became {after:?}");
    }
    lab.deploy(sticky.on([B, X, Y]));
    assert_eq!(homes(&lab), second);
}

#[test]
fn any_damage_is_repaired_and_other_tables_cost_nothing() {
    let lab = lab();
    let web = write_every_shape(&lab);
    let proxy = lab.start(Kind::Ours, &["--iptables-sync-period=1h"]);
    let fresh = lab.comes_to_hold_fresh_rules();
    let ipv4_syncs = || {
        proxy.metric("kubeproxy_sync_full_proxy_rules_duration_seconds_count{ip_family=\"IPv4\"}")
    };
    let syncs = ipv4_syncs();
    sh(
        "for round in $(seq 50); do nft add table ip other; nft add chain ip other one; nft delete table ip other; done",
    );
    lab.wait_for_two_polls(&proxy);
    assert_eq!(ipv4_syncs(), syncs);

    let ours = "ip kube-proxy";
    for damage in [
        "flush ruleset".into(),
        format!("flush table {ours}"),
        format!("add table {ours} {{ flags dormant; }}"),
        format!("flush map {ours} endpoints"),
        format!("flush chain {ours} tcp-cluster-ip-3"),
        format!("insert rule {ours} services ip daddr {{ 10.96.0.10, 10.96.0.11 }} drop"),
        format!("delete table {ours}"),
        format!("delete chain {ours} edge-prerouting"),
        format!("add chain {ours} edge-output {{ policy drop; }}"),
        format!(
            "delete chain {ours} edge-output; add chain {ours} edge-output {{ type filter hook forward priority 0; }}"
        ),
        format!(
            "add chain {ours} edge-stray {{ type filter hook forward priority 0; policy drop; }}"
        ),
        format!(
            "flush chain {ours} edge-postrouting; delete set {ours} hairpins; add set {ours} hairpins {{ type mark; }}"
        ),
        format!("flush set {ours} lead"),
        "flush chain ip edge-kube-proxy localnet-guard".into(),
        "delete table ip6 edge-kube-proxy".into(),
        format!("add element {ours} services {{ 10.97.0.1 . icmp . 1 : accept }}"),
        format!(
            "delete element {ours} services {{ 10.96.0.10 . tcp . 80 }}; add element {ours} services {{ 10.96.0.10 . tcp . 80 : drop }}"
        ),
        format!(
            "delete element {ours} target-ports {{ 10.96.0.10 . tcp . 80 }}; add element {ours} target-ports {{ 10.96.0.10 . tcp . 80 : 1 }}"
        ),
    ] {
        let repairs = proxy.metric("edge_kube_proxy_repairs_total");
        sh(&format!("nft '{damage}'"));
        eventually(&format!("the repair of `{damage}`"), || {
            // Some of this damage blocks the metrics port too.
            proxy.try_metric("edge_kube_proxy_repairs_total") > Some(repairs)
                && native::rules() == fresh
        });
        lab.from(A).to(web.cluster_ip()).reaches([A, B, X]);
    }
    assert_eq!((proxy.health(), proxy.mode()), (200, "nftables".into()));
}

#[test]
fn chains_and_sets_of_others_are_no_damage_and_outlast_repairs_and_cleanup() {
    let lab = lab();
    write_every_shape(&lab);
    let mut proxy = lab.start(Kind::Ours, &[]);
    let (before, first_homes) = (handles(), homes(&lab));
    sh("nft 'table ip kube-proxy { set theirs { type ipv4_addr; elements = { 10.0.0.1 }; }; \
        chain theirs { type filter hook input priority 5; ip saddr @theirs accept; }; }'");
    let theirs =
        || sh("nft -a list chain ip kube-proxy theirs; nft -a list set ip kube-proxy theirs");
    let as_written = theirs();
    // The commit that follows a foreign change starts from a listing.
    lab.settle();
    let now = handles();
    assert!(before.iter().all(|line| now.contains(line)), "rules were written again");
    assert_eq!(proxy.metric("edge_kube_proxy_repairs_total"), 0.0);

    sh("nft 'flush chain ip kube-proxy edge-postrouting; delete set ip kube-proxy hairpins; \
        add set ip kube-proxy hairpins { type mark; }'");
    eventually("the set to be replaced", || !native::list().contains("type mark"));
    assert_eq!((theirs(), homes(&lab)), (as_written.clone(), first_homes));

    proxy.stop();
    lab.command(&["cleanup"]).ok();
    assert_eq!(theirs(), as_written);
    assert_eq!(native::list().matches(" {\n").count(), 3, "{}", native::list());
}

/// Calico's automatic mode picks nftables if `nft` finds any chain in a table `kube-proxy`.
#[test]
fn calico_finds_chains_in_the_table_that_it_looks_for() {
    let lab = lab();
    let _proxy = lab.start(Kind::Ours, &[]);
    for family in ["ip", "ip6"] {
        let listed: serde_json::Value =
            serde_json::from_str(&sh(&format!("nft --json list chains {family}"))).unwrap();
        let objects = listed["nftables"].as_array().unwrap();
        assert!(objects.iter().any(|it| it["chain"]["table"] == "kube-proxy"), "{listed}");
    }
}

on_both_backends!(Lab::with_file: a_service_goes_before_a_host_port_and_after_an_add_on);

/// k3s's ServiceLB and kube-vip put a load balancer's address on the node.
fn a_service_goes_before_a_host_port_and_after_an_add_on(lab: &Lab) {
    let ranges = [format!("{}/32", OUTSIDE.ip(false)), format!("{}/128", OUTSIDE.ip(true))];
    let web = Service::new("web", 10).with_load_balancer("VIP").externally_local().on([B, X]);
    let web = web.spec(json!({"loadBalancerSourceRanges": ranges}));
    let meshed = Service::new("meshed", 11).on([X]);
    lab.put_all(web.objects().into_iter().chain(meshed.objects()));
    for (way, tool, flag) in [(Way::TCP4, "iptables", ""), (Way::TCP6, "ip6tables", "nodad")] {
        let [balancer, cluster_ip] =
            [web.load_balancer(), meshed.cluster_ip()].map(|it| it.address(way).ip());
        let to_pod =
            format!("-p tcp --dport 80 -j DNAT --to {}", Frontend::at(C, 8080).address(way));
        sh(&format!(
            "ip address add {balancer} dev eth0 {flag}; for chain in PREROUTING OUTPUT; do
             {tool} -w -t nat -A $chain -m addrtype --dst-type LOCAL {to_pod}
             {tool} -w -t nat -I $chain -d {cluster_ip} {to_pod}; done"
        ));
    }
    let trip = |client, frontend| lab.from(client).to(frontend).by([Way::TCP4, Way::TCP6]);
    let start = || lab.start(Kind::Ours, &["--proxy-mode=nftables"]);
    let the_service_wins = || {
        trip(OUTSIDE, web.load_balancer()).reaches([B]).keeps_its_address();
        trip(OUTSIDE.alias(1), web.load_balancer()).gets_no_answer();
    };
    let mut proxy = start();
    assert!(proxy.mode() == "nftables" && !native::lead_runs_out());
    the_service_wins();
    trip(OUTSIDE, Frontend::at(NODE1, 80)).reaches([C]);
    trip(A, meshed.cluster_ip()).reaches([C]);
    trip(NODE1, meshed.cluster_ip()).reaches([C]);

    // The lead lasts through a restart, but not for rules that are left behind.
    proxy.stop();
    the_service_wins();
    native::end_lead();
    trip(OUTSIDE, web.load_balancer()).reaches([C]);
    let _proxy = start();
    the_service_wins();
}

#[test]
fn the_nft_of_three_debians_prints_the_table_and_loads_it_again() {
    for release in ["bullseye", "bookworm", "trixie"] {
        let root = tools::cache().join(format!("nft-{release}"));
        let Some(root) = tools::optional(&format!("the nft of {release}"), Some(root)) else {
            continue;
        };
        let root = root.display();
        let nft = format!("chroot {root} /usr/sbin/nft");
        let check = |flags: &[&str]| {
            let lab = lab();
            let web = write_every_shape(&lab);
            sh("echo 0 >/proc/sys/net/bridge/bridge-nf-call-ip6tables || true");
            let mut proxy = lab.start(Kind::Ours, flags);
            // An older nft may crash over a newer one's sets, so each reads for itself.
            let list = || native::in_order(&sh(&format!("{nft} list ruleset")));
            let (first_homes, live) = (homes(&lab), list());
            sh(&format!("{nft} list ruleset >{DIR}/saved"));
            proxy.stop();
            sh(&format!("mkdir -p {root}/run; mount --bind {DIR} {root}/run"));
            sh(&format!("{nft} flush ruleset; {nft} -f /run/saved"));
            // The saved rules serve at boot, before the proxy starts.
            assert!(live.len() > 400 && list() == live, "{release}");
            lab.from(OUTSIDE).to(web.node_port()).reaches([A, B, X]).is_masqueraded();
            lab.from(A)
                .to(Service::new("mixed", 15).node_port())
                .by(Way::IPV4)
                .reaches_names(&["b", "x2"]);
            assert_eq!(homes(&lab), first_homes, "{release}");
            let _proxy = lab.start(Kind::Ours, flags);
            lab.deploy(web.clone().on([Y]));
            lab.from(A).to(web.cluster_ip()).reaches([Y]);
            assert_eq!(homes(&lab), first_homes, "{release}");
        };
        let by_interface = [
            "--detect-local-mode=InterfaceNamePrefix",
            "--pod-interface-name-prefix=cni",
            "--nodeport-addresses=all",
        ];
        for flags in [&[][..], &by_interface] {
            std::thread::scope(|scope| drop(scope.spawn(|| check(flags))));
        }
    }
}

/// The kernel refuses what does not fit into a map of limited size.
#[test]
fn a_refused_service_costs_only_itself_and_keeps_only_the_endpoints_that_remain() {
    let lab = lab();
    sh("nft 'add table ip kube-proxy; add map ip kube-proxy endpoints \
        { type ipv4_addr . inet_proto . inet_service . classid : ipv4_addr; size 24; }'");
    let mut proxy = lab.start(Kind::Ours, &[]);
    let big = lab.deploy(Service::new("big", 10).on([B, X]));
    let small = Service::new("small", 11).on([Y]);
    let grown = big
        .clone()
        .with_external_ip()
        .with_load_balancer("VIP")
        .externally_local()
        .on([A, C, X, Y]);
    lab.put_all(grown.objects().into_iter().chain(small.objects()));
    for _restart in 0..2 {
        proxy.comes_to_log("Service default/big: the kernel refuses `add element endpoints");
        proxy.comes_to_log("It is served without its new endpoints;");
        lab.settle();
        lab.from(A).to(small.cluster_ip()).reaches([Y]);
        lab.from(A).to(big.cluster_ip()).by(Way::IPV4).reaches([X]);
        // The policy is Local, and the only local endpoint that it had is gone.
        lab.from(OUTSIDE).to(grown.load_balancer()).by([Way::TCP4]).gets_no_answer();
        assert_eq!(
            http_get(Frontend::at(NODE1, grown.health_check_port()).address(Way::TCP4), "/").0,
            503
        );
        assert_eq!((proxy.health(), proxy.metric("edge_kube_proxy_refused_services")), (200, 1.0));
        proxy.stop();
        proxy = lab.start(Kind::Ours, &[]);
    }
    lab.deploy(big.clone().on([B]));
    lab.from(A).to(big.cluster_ip()).reaches([B]);
    eventually("the refusal to end", || proxy.metric("edge_kube_proxy_refused_services") == 0.0);
}

/// The events of a large write would overflow the queue, but for the filter on our own port.
#[test]
fn damage_after_a_large_load_is_heard_and_the_load_itself_causes_no_listing() {
    let lab = lab();
    lab.put_all((0..300).flat_map(|index| objects::bulk(index, 5)));
    let proxy = lab.start(Kind::Ours, &["--iptables-sync-period=1h"]);
    let (fresh, syncs) = (lab.comes_to_hold_fresh_rules(), full_syncs(&proxy));
    lab.put_all((300..600).flat_map(|index| objects::bulk(index, 5)));
    let larger = lab.comes_to_hold_fresh_rules();
    assert!(larger.len() > fresh.len() + 1500);
    assert_eq!(full_syncs(&proxy), syncs);
    sh("nft flush map ip kube-proxy endpoints");
    eventually("the repair", || native::rules() == larger);
}

/// In a user namespace no socket's buffer can be forced past the machine's limit.
#[test]
fn a_load_larger_than_the_socket_takes_needs_no_privilege() {
    let lab = lab();
    let limit: usize = sh("cat /proc/sys/net/core/wmem_max").trim().parse().unwrap();
    // Each endpoint takes over 100 bytes at each of two addresses, and the buffer is twice the limit.
    let huge = (limit / 100).clamp(3000, 60_000);
    let mut largest = objects::bulk(1500, huge);
    largest[0]["spec"]["externalIPs"] = json!(["198.51.100.1"]);
    lab.put_all((0..1500).flat_map(|index| objects::bulk(index, 3)).chain(largest));
    let script = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-ec",
        "ip link set lo up; exec \"$@\"",
        "sh",
    ];
    let proxy = lab.launch_under(&script, &[]);
    proxy.comes_to_log("IPv4 rules are in force");
    let listing =
        sh(&format!("nsenter --net=/proc/{}/ns/net nft list table ip kube-proxy", proxy.pid()));
    let loaded = native::in_order(&listing);
    let count = |map: &str| {
        loaded.iter().filter(|line| line.contains(map) && line.contains(" . tcp . 80 ")).count()
    };
    assert_eq!((count("map services"), count("map endpoints")), (1502, 4500 + 2 * huge));
    assert!(!proxy.log().contains("cannot write"), "{}", proxy.log());
}

#[test]
fn a_snapshot_leaves_newer_rules_alone_until_they_are_damaged() {
    let lab = Lab::new(crate::BINARY, Backend::Nft).in_mode(Mode::Nftables);
    let mut proxy = lab.start(Kind::Ours, &[]);
    let web = lab.deploy(Service::new("web", 10).on([X]));
    proxy.stop();
    let forgetful = lab.start(Kind::Ours, &["--state-dir="]);
    let trip = lab.from(A).to(lab.deploy(web.on([Y])).cluster_ip());
    drop(forgetful);

    sh("ip link set api0 down");
    let proxy = lab.launch(Kind::Ours, &[]);
    proxy.comes_to_log("serving from a snapshot");
    proxy.comes_to_answer(200);
    trip.reaches([Y]);
    assert!(!native::list().contains("expires"), "adopted rules must get their lead back");
    lab.flush();
    trip.comes_to_reach(X);
    sh("ip link set api0 up");
    trip.comes_to_reach(Y);
}

#[test]
fn an_update_switches_in_one_transaction_that_neither_adds_nor_deletes_a_chain() {
    let lab = lab();
    let web = Service::new("web", 10).families(&[false]).with_node_port().on([B, X]);
    lab.write(&web);
    let _proxy = lab.start(Kind::Ours, &[]);
    let monitor = process::Process::start(
        Command::new("stdbuf").arg("-oL").arg(tools::require("nft")).arg("monitor"),
        "monitor",
    );
    let mark = |name: &str| {
        sh(&format!("nft add table ip {name}; nft delete table ip {name}"));
        monitor.log().contains(&format!("delete table ip {name}"))
    };
    eventually("the monitor", || mark("start"));
    let updates = [
        web.clone().on([B, Y]),
        web.clone().on([X]),
        web.clone().sticky(60),
        web.clone().on::<Host>([]),
        web,
    ];
    for (done, update) in updates.iter().enumerate() {
        let before = monitor.log().len();
        lab.write(update);
        lab.comes_to_hold_fresh_rules();
        eventually("the commits to show", || mark(&format!("after{done}")));
        let log = monitor.log().split_off(before);
        let commits = Vec::from_iter(
            log.split("# new generation").filter(|it| it.contains(" ip kube-proxy ")),
        );
        let switches = Vec::from_iter(commits.iter().filter(|it| it.contains("add element")));
        assert!(switches.len() == 1 && !switches[0].contains(" chain "), "{log}");
        // Only the first update keeps the number of endpoints.
        assert_eq!(commits.len() == 1, done == 0, "{log}");
    }
}

/// An element that we cannot read makes us replace its map, and so write every chain again.
#[test]
fn replacing_a_set_loses_no_connection() {
    let lab = lab();
    let mut services = Vec::from_iter((0..300).map(|index| objects::bulk(index, 5)));
    services
        .iter_mut()
        .for_each(|objects| objects[0]["spec"]["sessionAffinity"] = "ClientIP".into());
    let web = Service::new("web", 10).sticky(600).on([B, X]);
    lab.put_all(services.into_iter().flatten().chain(web.objects()));
    let _proxy = lab.start(Kind::Ours, &[]);
    let load = lab.from(A).to(web.cluster_ip()).keep_busy();
    sh("nft 'add element ip kube-proxy services { 10.97.0.1 . icmp . 1 : accept }'");
    eventually("the repair", || !sh("nft list map ip kube-proxy services").contains("icmp"));
    lab.settle();
    load.lost_nothing();
}

on_every_engine!(Lab::with_file: a_new_timeout_moves_no_sticky_client);

fn a_new_timeout_moves_no_sticky_client(lab: &Lab) {
    let proxy = lab.start(Kind::Ours, &[]);
    let sticky = lab.deploy(Service::new("sticky", 12).sticky(600).on([B, X, Y]));
    let first = homes(lab);
    for minutes in [20, 5] {
        lab.deploy(sticky.clone().sticky(minutes * 60));
        // A client that stays idle gets the new timeout too.
        let clients = || {
            sh("nft list set ip kube-proxy sticky").matches(&format!("timeout {minutes}m ")).count()
        };
        eventually("the new timeout", || proxy.mode() != "nftables" || clients() == 20);
        assert_eq!(homes(lab), first, "{minutes} minutes");
    }
}

#[test]
fn a_preview_misses_only_the_modules_of_its_own_rules() {
    let render = |flags: &[&str]| {
        crate::run(&[&["render", "--from-file=tests/data/cluster.yaml"], flags].concat()).ok()
    };
    let native = |without: &str| render(&["--proxy-mode=nftables", "--without", without]);
    assert_eq!(render(&["--without=nf_tables,nft_fib_ipv6"]), render(&[]));
    assert_eq!(native("xt_recent,statistic,ipt_REJECT"), native(""));
    assert!(native("").contains("\treject") && !native("nft_reject").contains("\treject"));
}

/// A kernel without fib, masq or reject runs these forms of the rules.
#[test]
fn the_fallbacks_serve() {
    let lab = lab();
    let web = write_every_shape(&lab);
    assert!(
        lab.fresh_rules(&[
            "--without=nft_fib_ipv4,nft_masq,nft_reject",
            "--nodeport-addresses=all"
        ])
        .iter()
        .any(|it| it.contains("snat to"))
    );
    sh(&format!("nft -f {DIR}/ipv4.rules; nft -f {DIR}/ipv6.rules"));
    lab.from(OUTSIDE).to(web.node_port()).reaches([A, B, X]).is_masqueraded();
    lab.from(A).to(Service::new("empty", 13).cluster_ip()).gets_no_answer();
}

#[test]
fn the_commands_know_the_native_rules() {
    let lab = lab();
    let web = write_every_shape(&lab);
    let report = lab.command(&["probe", "--json", "--proxy-mode=nftables"]).json();
    assert_eq!([&report["backend"], &report["mode"]], ["native", "nftables"]);
    assert_eq!(lab.command(&["probe", "--json", NO_TOOLS]).json()["backend"], "native");
    assert_eq!(lab.command(&["probe", "--json"]).json()["backend"], "nft");
    assert!(!sh("nft list tables").contains(native::TABLE), "a probe must leave no table");

    lab.show_pods(&[A, B]);
    let mut proxy = lab.start(Kind::Ours, &[]);
    let story = lab.command(&["explain", "default/web"]).ok();
    assert!(
        story.contains("tcp-cluster-ip-3, tcp-external-3, tcp-node-port-3")
            && !story.contains("KUBE-"),
        "{story}"
    );
    assert!(lab.command(&["explain", "tcp-node-port-3"]).ok().contains("numgen random mod 3"));
    let verdict = lab.command(&["doctor"]).ok();
    assert!(verdict.contains("No findings"), "{verdict}");

    proxy.stop();
    sh("nft flush map ip kube-proxy endpoints");
    let flags = lab.flags();
    let verdict = lab.command(&["doctor", &flags[0], &flags[1], &flags[2], &flags[3]]);
    assert!(verdict.code == 1 && verdict.stdout.contains("the IPv4 rules differ"), "{verdict:?}");
    assert!(
        !verdict.stdout.contains("the IPv6 rules differ")
            && !verdict.stdout.contains("nft delete rule"),
        "{verdict:?}"
    );

    assert!(
        lab.command(&["cleanup", NO_TOOLS]).ok().contains("IPv6 chains from the native backend")
    );
    assert!(!sh("nft list tables").contains(native::TABLE));
    lab.from(A).to(web.cluster_ip()).by([Way::TCP4]).gets_no_answer();
}

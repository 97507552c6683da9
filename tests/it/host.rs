//! The node itself: its name, addresses, routes, sysctls and conntrack table.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use edge_kube_proxy::host::tcp_listeners::{self, TcpListener};
use lab::*;
use serde_json::json;

#[test]
fn a_node_without_addresses_is_served_and_then_followed() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    lab.remove(&objects::node(NODE1));
    let mut proxy =
        lab.start(Kind::Ours, &["--nodeport-addresses=primary", "--hostname-override= Node1 "]);
    let web = lab.deploy(Service::new("web", 10).with_node_port().on([X]));
    lab.from(A).to(web.cluster_ip()).reaches([X]);
    assert!(proxy.health() == 200 && proxy.log().contains("there is no Node named \"node1\""));
    let answers_only_on_the_uplink = || {
        let port = web.node_port().port;
        lab.from(OUTSIDE).to(web.node_port()).reaches([X]);
        lab.from(A).to(Frontend::at(NODE1.gateway(), port)).is_refused();
        lab.from(NODE1).to(Frontend::new("127.0.0.1", "::1", port)).is_refused();
    };
    answers_only_on_the_uplink();

    let with_addresses = |addresses: &[&str]| {
        let mut node = objects::node(NODE1);
        node["status"]["addresses"] =
            addresses.iter().map(|ip| json!({"type": "InternalIP", "address": ip})).collect();
        lab.put(&node);
    };
    with_addresses(&[]);
    proxy.comes_to_log("recovered: Node node1");
    answers_only_on_the_uplink();
    with_addresses(&["192.0.2.1", "fd00:1::1"]);
    lab.from(OUTSIDE).to(web.node_port()).comes_to_reach(X);

    with_addresses(&["192.0.2.11"]);
    sh("ip addr add 192.0.2.11/24 dev eth0");
    lab.from(OUTSIDE)
        .to(Frontend::new("192.0.2.11", "::1", web.node_port().port))
        .by(Way::IPV4)
        .comes_to_reach(X);
    lab.from(OUTSIDE).to(web.node_port()).by(Way::IPV4).is_refused();
    assert_eq!(proxy.exit_code(), None);
}

on_every_engine!(Lab::with_file: feature_gates_turn_off_external_ips_and_node_hints);

fn feature_gates_turn_off_external_ips_and_node_hints(lab: &Lab) {
    let hinted = [Endpoint::from(B).for_node(NODE1), Endpoint::from(X).for_node(NODE2)];
    let web = Service::new("web", 10).with_external_ip().on(hinted);
    lab.write(&web);
    let proxy = lab.start(Kind::Ours, &[]);
    lab.from(A).to(web.external_ip()).reaches([B]);
    drop(proxy);
    let gates = "--feature-gates=AllowServiceExternalIPs=false,PreferSameTrafficDistribution=false";
    let _proxy = lab.start(Kind::Ours, &[gates]);
    lab.from(A).to(web.cluster_ip()).reaches([B, X]);
    let to_external_ip =
        lab.from(A).to(web.external_ip()).within(std::time::Duration::from_millis(300));
    Way::ALL.into_iter().for_each(|way| assert_eq!(to_external_ip.once(way).pod(), None));
}

on_every_engine!(Lab::new: a_deleted_node_changes_no_rule);

fn a_deleted_node_changes_no_rule(lab: &Lab) {
    // The Node's address is not on the uplink, so no guess could stand in for it.
    let mut node = objects::node(NODE1);
    let address = |ipv6| json!({"type": "InternalIP", "address": NODE1.gateway().ip(ipv6)});
    node["status"]["addresses"] = json!([address(false), address(true)]);
    lab.put(&node);
    let flags = ["--nodeport-addresses=primary", "--detect-local-mode=NodeCIDR"];
    let mut proxy = lab.start(Kind::Ours, &flags);
    let hinted = [Endpoint::from(X).for_zone("here"), Endpoint::from(Y).for_zone("there")];
    let web = lab.deploy(Service::new("web", 10).with_node_port().on(hinted));
    let is_served_as_before = || {
        lab.settle();
        lab.from(A).to(Frontend::at(NODE1.gateway(), web.node_port().port)).reaches([X]);
        lab.from(OUTSIDE).to(web.node_port()).is_refused();
        lab.from(OUTSIDE).to(web.cluster_ip()).reaches([X]).is_masqueraded();
    };
    is_served_as_before();

    lab.remove(&node);
    // The second restart shows that the first has saved the Node again.
    for _restart in 0..2 {
        proxy.comes_to_log("Node node1 has been deleted");
        is_served_as_before();
        let trip = lab.from(A).to(Frontend::at(NODE1.gateway(), web.node_port().port));
        let load = trip.keep_busy();
        proxy.stop();
        proxy = lab.start(Kind::Ours, &flags);
        load.lost_nothing();
    }
    is_served_as_before();
    assert_eq!(proxy.health(), 200);
    proxy.comes_to_log("Node node1 has been deleted");
    // Controllers fill in the addresses and pod ranges of a new Node only later.
    lab.put(&json!({"apiVersion": "v1", "kind": "Node", "metadata": node["metadata"]}));
    proxy.comes_to_log("recovered: Node node1");
    is_served_as_before();
}

#[test]
fn refused_sysctls_cost_a_warning_and_an_event() {
    let lab = Lab::new(crate::BINARY, Backend::Legacy);
    // In a namespace the limit itself is read-only already.
    sh(
        "mount --bind /proc/sys/net/netfilter /proc/sys/net/netfilter; mount -o remount,bind,ro /proc/sys/net/netfilter",
    );
    let proxy = lab.start(Kind::Ours, &["--conntrack-max-per-core=1", "--conntrack-min=900000000"]);
    assert_eq!(proxy.health(), 200);
    assert_eq!(proxy.times_logged("cannot set net.netfilter.nf_conntrack_max to 900000000"), 1);
    assert_eq!(
        proxy.times_logged("cannot set net.netfilter.nf_conntrack_tcp_timeout_established"),
        1
    );

    let kubectl = tools::require("kubectl");
    let describe = format!(
        "{} --cache-dir={DIR}/cache --kubeconfig={KUBECONFIG} --token={} describe node node1",
        kubectl.display(),
        api_server::ADMIN_TOKEN
    );
    eventually("the event", || {
        sh(&describe).lines().any(|line| line.contains("Warning") && line.contains("SysctlRefused"))
    });
}

#[test]
fn a_cluster_ip_that_no_route_covers_gets_one() {
    let lab = Lab::with_file(crate::BINARY, Backend::Nft);
    let api = Service::new("api", 1).families(&[true, false]).with_external_ip().on([NODE2]);
    lab.write(&api);
    let default_routes = |verb| {
        sh(&format!(
            "ip route {verb} default via 192.0.2.100; ip route {verb} ::/0 via fd00:1::100"
        ))
    };
    let ours = || sh("ip route show proto 201; ip -6 route show proto 201");
    default_routes("del");
    let trip = lab.from(NODE1).to(api.cluster_ip());
    let without_routes = lab.launch(Kind::Ours, &["--service-routes=false"]);
    without_routes.comes_to_answer(200);
    assert_eq!(Way::ALL.map(|way| trip.once(way)), [(); 4].map(|()| Answer::Unreachable));
    drop(without_routes);

    let _proxy = lab.launch(Kind::Ours, &[]);
    trip.comes_to_reach(NODE2);
    assert!(
        ours().lines().count() == 2
            && ours().contains("10.96.0.1 dev eth0 scope link src 192.0.2.1"),
        "{}",
        ours()
    );
    default_routes("add");
    eventually("our routes to go", || ours().is_empty());
    default_routes("del");
    trip.comes_to_reach(NODE2);
    lab.erase(&api);
    eventually("our routes to go", || ours().is_empty());
}

#[test]
fn a_cluster_ip_stays_reachable_however_its_route_stops_being_usable() {
    let lab = Lab::with_file(crate::BINARY, Backend::Nft);
    let web = Service::new("web", 10).on([B]);
    lab.write(&web);
    sh("ip route del default; ip route del ::/0
        ip link add up0 up type veth peer name far0; ip link set far0 up
        ip address add 198.19.0.1/24 dev up0; ip address add fd00:19::1/64 dev up0 nodad");
    let proxy = lab.launch(Kind::Ours, &[]);
    let (trip, ours) = (lab.from(NODE1).to(web.cluster_ip()), || {
        sh("ip route show proto 201; ip -6 route show proto 201").matches("::a ").count()
            + sh("ip route show proto 201").matches("10.96.0.10 ").count()
    });
    // `$ip` and `$via` are those of each family in turn.
    let in_both = |script: &str| {
        sh(&format!("ip=ip via=198.19.0.2 v=4 range=10.96.0.0/12; {script}"));
        sh(&format!("ip='ip -6' via=fd00:19::2 v=6 range=fd00:96::/64; {script}"));
    };
    let ignore = "/proc/sys/net/ipv$v/conf/all/ignore_routes_with_linkdown";
    for (cover, uncover, clear) in [
        (
            "$ip route add default via $via table 52; $ip rule add priority 40000 lookup 52",
            "$ip rule del lookup 52",
            "$ip route flush table 52",
        ),
        (
            "$ip route add default via $via table 52; $ip rule add priority 40000 lookup 52",
            "$ip route add throw $range table 52",
            "$ip route flush table 52; $ip rule del lookup 52",
        ),
        ("$ip route add $range via $via", "$ip route del $range", "true"),
        (
            "$ip route add default via $via",
            "$ip route replace unreachable default",
            "$ip route del default",
        ),
        (
            "$ip nexthop add id $v via $via dev up0; $ip route add default nhid $v",
            "ip nexthop del id $v",
            "true",
        ),
        (
            "$ip route add default via $via",
            &format!("ip link set far0 down; echo 1 >{ignore}"),
            "$ip route del default; ip link set far0 up",
        ),
    ] {
        in_both(cover);
        eventually(&format!("our routes to go after `{cover}`"), || ours() == 0);
        in_both(uncover);
        eventually(&format!("our routes after `{uncover}`"), || ours() > 0);
        trip.comes_to_reach(B);
        in_both(clear);
    }

    // Routes over the link of the node's own address are now dead too.
    lab.on(OUTSIDE, || sh("ip link set veth-node1 down"));
    eventually("another link", || !sh("ip route show proto 201").contains("eth0"));
    trip.comes_to_reach(B);
    sh("ip route flush proto 201; ip -6 route flush proto 201");
    trip.comes_to_reach(B);

    // This is how a VPN blocks traffic while its tunnel is down. No route of ours can help.
    in_both("$ip route add unreachable default table 77; $ip rule add lookup 77 priority 77");
    proxy.comes_to_log("see `ip rule`");
}

#[test]
fn a_node_or_pod_network_without_a_family_in_use_is_reported() {
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    sh("ip -6 addr flush scope global");
    let proxy = lab.launch(Kind::Ours, &["--cluster-cidr=10.244.0.0/16"]);
    lab.settle_in(&[Way::TCP4]);
    proxy.comes_to_log("Services use IPv6, but this node has no IPv6 address");
    proxy.comes_to_log("has no IPv6 range");
    proxy.comes_to_answer(200);
}

#[test]
fn clearing_udp_flows_streams_the_table_and_spares_other_flows() {
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    let proxy = lab.start(Kind::Ours, &[]);
    let dns =
        Service::new("dns", 10).with_node_port().spec(json!({"externalIPs": [NODE1.ip(false)]}));
    let dns = lab.deploy(dns.on([B]));
    // Flows to the same address at other ports, and to the node port on another host.
    let bystander = lab.on(A, || std::net::UdpSocket::bind("0.0.0.0:0").unwrap());
    (1000..31_000).for_each(|port| {
        drop(bystander.send_to(b"?", (NODE1.ip(false), if port == 30_010 { 999 } else { port })))
    });
    bystander.send_to(b"?", (X.ip(false), dns.node_port().port)).unwrap();
    let mut flow = lab
        .from(A)
        .to(dns.cluster_ip())
        .within(Duration::from_millis(200))
        .open(Way::UDP4)
        .unwrap();
    eventually("an answer", || flow.ask().pod() == Some("b"));

    let memory = proxy.status("RssAnon");
    let dns = lab.deploy(dns.on([X]));
    eventually("the flow to move", || flow.ask().pod() == Some("x"));
    lab.delete(&dns);
    eventually("the flow to end", || flow.ask().pod().is_none());
    // The count is made when the sweep has ended, which the flow does not wait for.
    let deleted = || proxy.metric("kubeproxy_conntrack_reconciler_deleted_entries_total");
    eventually("the second sweep", || deleted() >= 2.0);
    assert_eq!(deleted(), 2.0);
    assert!(proxy.status("RssAnon") < memory + 1024, "the table was held in memory");
}

on_every_engine!(Lab::with_file: a_udp_flow_to_a_node_port_at_a_local_route_follows_its_endpoint);

fn a_udp_flow_to_a_node_port_at_a_local_route_follows_its_endpoint(lab: &Lab) {
    sh("ip route add local 198.19.0.0/24 dev lo");
    let _proxy = lab.start(Kind::Ours, &["--nodeport-addresses=all"]);
    let dns = lab.deploy(Service::new("dns", 10).with_node_port().on([B]));
    let trip = lab.from(A).to(Frontend::new("198.19.0.7", "::1", dns.node_port().port));
    let mut flow = trip.within(Duration::from_millis(200)).open(Way::UDP4).unwrap();
    eventually("an answer", || flow.ask().pod() == Some("b"));
    lab.deploy(dns.on([C]));
    eventually("the flow to move", || flow.ask().pod() == Some("c"));
}

#[test]
fn a_listeners_address_owner_and_inode_are_read() {
    for ip in ["127.0.0.2", "::", "::ffff:127.0.0.3"] {
        let ip: IpAddr = ip.parse().unwrap();
        let socket = std::net::TcpListener::bind((ip, 0)).unwrap();
        let port = socket.local_addr().unwrap().port();
        let file = std::fs::metadata(format!("/proc/self/fd/{}", socket.as_raw_fd())).unwrap();
        let address = SocketAddr::new(ip.to_canonical(), port);
        let expected = TcpListener { address, uid: file.uid(), inode: file.ino() };
        assert!(tcp_listeners::read(&[port]).unwrap().contains(&expected), "{address}");
    }
}

#[test]
fn a_starved_proxy_feeds_the_watchdog_by_the_time_that_has_passed() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    let path = format!("{DIR}/notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    let mut command = lab.proxy_command(Kind::Ours);
    let proxy = Proxy::spawn(command.env("NOTIFY_SOCKET", &path).env("WATCHDOG_USEC", "36000000"));
    let is_fed_within = |millis| {
        systemd.set_read_timeout(Some(Duration::from_millis(millis))).unwrap();
        systemd.recv(&mut [0; 512]).is_ok()
    };
    proxy.comes_to_answer(200);
    // A new status feeds the watchdog too.
    eventually("the status to settle", || !is_fed_within(2000));
    // Each turn on the processor is too short for a second pass of the proxy's loop.
    let is_fed_in_a_turn = |_| {
        sys::signal(proxy.pid(), libc::SIGSTOP);
        std::thread::sleep(Duration::from_secs(5));
        sys::signal(proxy.pid(), libc::SIGCONT);
        is_fed_within(800)
    };
    assert!((0..6).any(is_fed_in_a_turn));
}

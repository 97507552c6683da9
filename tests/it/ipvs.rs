//! What kube-proxy's IPVS mode leaves behind. This kernel may lack IPVS and dummy links, so a bridge
//! stands in for `kube-ipvs0`. `tests/vm/ipvs.sh` has real virtual servers.

use lab::*;

on_every_engine!(Lab::with_file: an_address_stays_on_the_link_only_while_a_service_serves_it);

#[test]
fn a_health_check_port_that_ipvs_mode_has_opened_closes() {
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    sh(
        "iptables -w -N KUBE-NODE-PORT; iptables -w -A KUBE-NODE-PORT -p tcp --dport 8080 -j ACCEPT
        iptables -w -A INPUT -j KUBE-NODE-PORT; iptables -w -A INPUT -p tcp --dport 8080 -j REJECT",
    );
    let check = lab.from(OUTSIDE).to(Frontend::at(NODE1, 8080)).by([Way::TCP4]);
    check.reaches([NODE1]);
    let _proxy = lab.start(Kind::Ours, &[]);
    check.is_refused();
}

fn leave_addresses(frontends: &[Frontend]) {
    sh("ip link add kube-ipvs0 type bridge");
    for ip in frontends.iter().flat_map(|frontend| frontend.ips) {
        sh(&format!("ip addr add {ip} dev kube-ipvs0 {}", if ip.is_ipv6() { "nodad" } else { "" }));
    }
}

#[track_caller]
fn link_comes_to_hold(frontends: &[Frontend]) {
    let mut expected: Vec<_> = frontends.iter().flat_map(|frontend| frontend.ips).collect();
    expected.sort();
    eventually(&format!("kube-ipvs0 to hold {expected:?}"), || {
        let listing = sh("ip -brief addr show dev kube-ipvs0");
        let addresses = listing.split_whitespace().filter_map(|word| word.split_once('/'));
        let mut held: Vec<std::net::IpAddr> = addresses.map(|it| it.0.parse().unwrap()).collect();
        held.sort();
        held == expected
    });
}

fn has_link() -> bool {
    sh("ip -brief link").contains("kube-ipvs0")
}

fn an_address_stays_on_the_link_only_while_a_service_serves_it(lab: &Lab) {
    let web = Service::new("web", 10).with_load_balancer("VIP").on([X]);
    let (other, deleted) = (Service::new("other", 11).on([Y]), Service::new("deleted", 12));
    lab.write(&web);
    lab.write(&other);
    leave_addresses(&[web.cluster_ip(), web.load_balancer(), other.cluster_ip()]);
    sh(&format!("ip addr add {} dev kube-ipvs0", deleted.load_balancer().ips[0]));
    let _nodes_own_server = std::net::TcpListener::bind("[::]:80").unwrap();
    let reaches_the_node = |service: &Service| {
        let (address, wait) = (service.load_balancer().address(Way::TCP4), TIMEOUT / 40);
        lab.on(OUTSIDE, || std::net::TcpStream::connect_timeout(&address, wait).is_ok())
    };
    assert!(reaches_the_node(&deleted));

    let ours = lab.start(Kind::Ours, &[]);
    link_comes_to_hold(&[web.cluster_ip(), web.load_balancer(), other.cluster_ip()]);
    assert!(!reaches_the_node(&deleted));
    lab.from(OUTSIDE).to(web.load_balancer()).reaches([X]);
    lab.from(A).to(other.cluster_ip()).reaches([Y]);

    lab.delete(&web);
    link_comes_to_hold(&[other.cluster_ip()]);
    assert!(!reaches_the_node(&web));
    let other = lab.deploy(other.on([Endpoint::unready(Y)]));
    eventually("the link to go", || !has_link());
    lab.from(A).to(other.cluster_ip()).by([Way::TCP4]).is_refused();
    assert_eq!(ours.times_logged("standby: "), 0);
}

#[test]
fn nothing_goes_while_kube_proxy_runs_and_cleanup_removes_all() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    let mut kube_proxy = lab.start(Kind::KubeProxy, &[]);
    let [web, unknown] = [10, 11].map(|number| Service::new("web", number).on([X]));
    lab.write(&web);
    leave_addresses(&[web.cluster_ip(), unknown.cluster_ip()]);
    let mut ours = lab.launch(Kind::Ours, &[]);
    ours.comes_to_log("standby: ");
    assert_ne!(lab.command(&["cleanup"]).code, 0);
    lab.settle();
    link_comes_to_hold(&[web.cluster_ip(), unknown.cluster_ip()]);

    kube_proxy.stop();
    link_comes_to_hold(&[web.cluster_ip()]);
    let doctor =
        || lab.command(&[&["doctor"][..], &lab.flags().each_ref().map(|it| &**it)].concat());
    assert!(!doctor().stdout.contains("IPVS"));
    ours.stop();
    assert!(doctor().stdout.contains("IPVS mode has left state behind"));
    let report = lab.command(&["--cleanup-iptables", "--cleanup-ipvs=false"]).ok();
    assert!(report.contains("chains from the nft backend") && has_link(), "{report}");
    let report = lab.command(&["cleanup"]).ok();
    assert!(report.contains("the link kube-ipvs0") && !has_link(), "{report}");
}

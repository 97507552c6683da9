//! kube-proxy beside us: restarting, returning in another mode, or only its saved rules.

use std::time::{Duration, Instant};

use lab::*;

on_both_backends!(Lab::new: saved_rules_of_kube_proxy_are_repaired_and_prove_no_proxy);

const STANDBY: &str = "standby: ";

/// kube-proxy under another name, as inside k3s, so that only its ports can give it away.
fn embedded_kube_proxy(lab: &Lab, flags: &[&str]) -> Proxy {
    sh(&format!("ln -sf {} {DIR}/k3s", tools::require("kube-proxy").display()));
    Proxy::spawn(lab.proxy_command_as(Kind::KubeProxy, "/run/lab/k3s".as_ref()).args(flags))
}

#[track_caller]
fn stays_answered(port: u16, time: Duration) {
    eventually("the health check", || local_get(port, "/").0 == 200);
    let started = Instant::now();
    while started.elapsed() < time {
        assert_eq!(local_get(port, "/").0, 200);
        std::thread::sleep(Duration::from_millis(50));
    }
}

#[test]
fn health_checks_stay_answered_while_kube_proxy_restarts() {
    let lab = Lab::new(crate::BINARY, Backend::Legacy);
    let web = Service::new("web", 10).with_load_balancer("VIP").externally_local().on([B]);
    lab.write(&web);
    let mut kube_proxy = lab.start(Kind::KubeProxy, &[]);
    let ours = lab.launch(Kind::Ours, &[]);
    ours.comes_to_log(STANDBY);
    let load = lab.from(OUTSIDE).to(web.load_balancer()).keep_busy();

    kube_proxy.stop();
    ours.comes_to_log("taking over");
    let _kube_proxy = lab.launch(Kind::KubeProxy, &[]);
    stays_answered(web.health_check_port(), Duration::from_secs(3));
    eventually("standby again", || ours.times_logged("another proxy answers") == 2);
    stays_answered(web.health_check_port(), Duration::from_secs(2));
    load.lost_nothing();

    // The answer follows the endpoints, and a new port is left to kube-proxy.
    lab.deploy(web.clone().on([X]));
    eventually("the answer to follow", || local_get(web.health_check_port(), "/").0 == 503);
    let new =
        lab.deploy(Service::new("new", 11).with_load_balancer("VIP").externally_local().on([B]));
    stays_answered(new.health_check_port(), Duration::from_secs(3));
    assert!(
        sh(&format!("ss -Hltnp 'sport = :{}'", new.health_check_port())).contains("\"kube-proxy\"")
    );
}

#[test]
fn a_health_check_port_that_kube_proxy_could_not_get_is_taken_up() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    let web = Service::new("web", 10).with_load_balancer("VIP").externally_local().on([B]);
    lab.write(&web);
    let squatter = std::net::TcpListener::bind(("::", web.health_check_port())).unwrap();
    let _kube_proxy = lab.start(Kind::KubeProxy, &[]);
    let ours = lab.launch(Kind::Ours, &[]);
    ours.comes_to_log(STANDBY);
    drop(squatter);
    stays_answered(web.health_check_port(), Duration::from_secs(1));
}

#[test]
fn kube_proxy_in_nftables_mode_gets_the_node_and_our_rules_go() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    // kube-proxy clears only the backend of plain iptables, which is not ours.
    let ours = lab.start(Kind::Ours, &["--iptables-backend=legacy"]);
    let web = lab.deploy(Service::new("web", 10).on([X]));
    let trip = lab.from(A).to(web.cluster_ip());
    let load = trip.clone().keep_busy();
    let mut kube_proxy = embedded_kube_proxy(&lab, &["--proxy-mode=nftables"]);
    ours.comes_to_log("standby: another proxy answers");
    eventually("our rules to go", || !Backend::Legacy.has_proxy_rules());
    lab.deploy(web.clone().on([Y]));
    trip.reaches([Y]);
    let report = lab.command(&["doctor"]).stdout;
    assert!(report.contains("writes no rules") && !report.contains("nft delete"), "{report}");

    kube_proxy.stop();
    eventually("its tables to go", || !sh("nft list tables").contains(" kube-proxy"));
    assert!(Backend::Legacy.has_proxy_rules());
    load.lost_nothing();
}

#[test]
fn an_embedded_kube_proxy_is_found_by_its_port_and_one_on_other_ports_as_a_process() {
    let lab = Lab::new(crate::BINARY, Backend::Legacy);
    let ours = lab.start(Kind::Ours, &[]);
    let web = lab.deploy(Service::new("web", 10).on([X]));
    let load = lab.from(A).to(web.cluster_ip()).keep_busy();
    let mut kube_proxy = embedded_kube_proxy(&lab, &[]);
    ours.comes_to_log("standby: another proxy answers");
    lab.deploy(web.clone().on([Y]));
    kube_proxy.stop();
    eventually("our rules", || !lab.backend.save().contains("cluster IP"));

    let _kube_proxy = lab.launch(
        Kind::KubeProxy,
        &["--healthz-bind-address=127.0.0.1:20256", "--metrics-bind-address=127.0.0.1:20249"],
    );
    ours.comes_to_log("standby: kube-proxy is running as process");
    load.lost_nothing();
}

/// This kernel may lack IPVS, so the interface and the port stand for that mode.
#[test]
fn the_interface_of_ipvs_mode_starts_a_conflict_check() {
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    let ours = lab.start(Kind::Ours, &[]);
    sh("ip link add kube-ipvs0 type bridge; ip addr add 10.96.0.1/32 dev kube-ipvs0");
    let mut listener = None;
    eventually("the metrics port to be free", || {
        listener = std::net::TcpListener::bind("127.0.0.1:10249").ok();
        listener.is_some()
    });
    std::thread::spawn(move || {
        for mut client in listener.unwrap().incoming().flatten().take(1000) {
            let _request = std::io::Read::read(&mut client, &mut [0; 512]);
            let _client_left =
                std::io::Write::write_all(&mut client, b"HTTP/1.0 200 OK\r\n\r\nipvs");
        }
    });
    ours.comes_to_log("standby: another proxy answers on 127.0.0.1:10249");
    // The simulator shows that they stay for as long as Services are being added.
    eventually("our rules to go", || !lab.backend.has_proxy_rules());
}

fn saved_rules_of_kube_proxy_are_repaired_and_prove_no_proxy(lab: &Lab) {
    let web = Service::new("web", 10).on([X]);
    lab.write(&web);
    lab.start(Kind::KubeProxy, &[]).stop();
    sh(&format!("iptables-save >{DIR}/v4; ip6tables-save >{DIR}/v6"));
    let ours = lab.start(Kind::Ours, &[]);
    let trip = lab.from(A).to(lab.deploy(web.on([Y])).cluster_ip());
    for _ in 0..3 {
        sh(&format!("iptables-restore -w <{DIR}/v4; ip6tables-restore -w <{DIR}/v6"));
        trip.comes_to_reach(Y);
        assert_ne!(ours.health(), 0, "the health port was closed");
    }
    eventually("the metrics port to return", || {
        ours.try_metric("edge_kube_proxy_repairs_total") >= Some(3.0)
    });
    assert_eq!((ours.times_logged(STANDBY), ours.health()), (0, 200));
}

//! Rules that nobody keeps current must go, and those of a running kube-proxy must stay.

use lab::wrappers::{FLAG, Wrappers};
use lab::*;
use serde_json::json;

const NFTABLES: &str = "--proxy-mode=nftables";
const STANDBY: &str = "standby: ";
const IN_A_PID_NAMESPACE: [&str; 5] =
    ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"];

/// Three Services, each of which is going to lose something.
struct Withdrawals {
    deleted: Service,
    closed: Service,
    barred: Service,
}

impl Withdrawals {
    fn write(lab: &Lab) -> Withdrawals {
        let deleted = Service::new("deleted", 10).on([X]);
        let closed = Service::new("closed", 11).with_node_port().on([X]);
        let barred = Service::new("barred", 12).with_load_balancer("VIP").on([B]);
        [&deleted, &closed, &barred].into_iter().for_each(|service| lab.write(service));
        Withdrawals { deleted, closed, barred }
    }

    fn trips(&self, lab: &Lab) -> [traffic::Trip; 3] {
        [
            lab.from(A).to(self.deleted.cluster_ip()),
            lab.from(OUTSIDE).to(self.closed.node_port()),
            lab.from(OUTSIDE.alias(1)).to(self.barred.load_balancer()),
        ]
    }

    fn are_served(&self, lab: &Lab) {
        for (trip, pod) in self.trips(lab).iter().zip([X, X, B]) {
            trip.reaches([pod]);
        }
    }

    fn withdraw(&self, lab: &Lab) {
        let ranges = json!({"loadBalancerSourceRanges": ["192.0.2.100/32", "fd00:1::100/128"]});
        lab.erase(&self.deleted);
        lab.erase(&self.closed);
        lab.write(&Service::new("closed", 11).on([X]));
        lab.deploy(self.barred.clone().spec(ranges));
    }

    fn come_to_be_unserved(&self, lab: &Lab) {
        self.trips(lab).iter().for_each(|trip| comes_to_reach_nobody(trip, &Way::ALL));
        lab.from(OUTSIDE).to(self.barred.load_balancer()).reaches([B]);
    }
}

#[track_caller]
fn comes_to_reach_nobody(trip: &traffic::Trip, ways: &[Way]) {
    let brief = trip.clone().within(std::time::Duration::from_millis(400));
    for way in ways {
        eventually("old rules to stop serving", || brief.once(*way).pod().is_none());
    }
}

#[test]
fn the_table_of_a_stopped_kube_proxy_goes_in_the_default_mode() {
    let lab = Lab::new(crate::BINARY, Backend::Legacy);
    let withdrawals = Withdrawals::write(&lab);
    lab.start(Kind::KubeProxy, &[NFTABLES]).stop();
    withdrawals.are_served(&lab);
    let _ours = lab.start(Kind::Ours, &[]);
    eventually("its tables to go", || !sh("nft list tables").contains(" kube-proxy"));
    withdrawals.withdraw(&lab);
    withdrawals.come_to_be_unserved(&lab);
}

#[test]
fn our_frozen_rules_go_when_we_start_again_on_standby() {
    // kube-proxy knows nothing of the other backend, and cannot delete a table without `nft`.
    for flag in ["--iptables-backend=nft", NFTABLES] {
        let lab = Lab::new(crate::BINARY, Backend::Legacy);
        let withdrawals = Withdrawals::write(&lab);
        lab.start(Kind::Ours, &[flag]).stop();
        let mut command = lab.proxy_command(Kind::KubeProxy);
        let _kube_proxy = Proxy::spawn(command.env("PATH", format!("{DIR}/bin")));
        lab.settle();
        withdrawals.withdraw(&lab);
        withdrawals.trips(&lab)[0].reaches([X]);

        let load = lab.from(OUTSIDE).to(withdrawals.barred.load_balancer()).keep_busy();
        let ours = lab.launch(Kind::Ours, &[flag]);
        ours.comes_to_log(STANDBY);
        withdrawals.come_to_be_unserved(&lab);
        load.lost_nothing();
    }
}

#[test]
fn our_ipv6_rules_go_beside_a_kube_proxy_that_has_no_ip6tables() {
    let lab = Lab::new(crate::BINARY, Backend::Legacy);
    let ours = lab.start(Kind::Ours, &[]);
    let trip = lab.from(A).to(lab.deploy(Service::new("web", 10).on([X])).cluster_ip());
    let load = trip.clone().by([Way::TCP4]).keep_busy();
    sh(&format!("mkdir {DIR}/ipv4; cp -P {DIR}/bin/iptables* {DIR}/ipv4"));
    let mut command = lab.proxy_command(Kind::KubeProxy);
    let _kube_proxy = Proxy::spawn(command.env("PATH", format!("{DIR}/ipv4")));
    ours.comes_to_log(STANDBY);
    ours.comes_to_log("removed stale IPv6 proxy rules from the legacy backend");
    comes_to_reach_nobody(&trip, &Way::IPV6);
    load.lost_nothing();
}

#[test]
fn old_ipv6_rules_go_when_the_new_backend_keeps_refusing_ipv6() {
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    let web = Service::new("web", 10).on([X]);
    lab.write(&web);
    lab.start(Kind::Ours, &[]).stop();
    Wrappers::install(Backend::Nft).refuse(&["ip6tables-nft \\*nat"]);
    let ours = lab.launch(Kind::Ours, &[FLAG, "--iptables-backend=nft"]);
    ours.comes_to_log("removed stale IPv4 proxy rules from the legacy backend");
    ours.comes_to_log("removed stale IPv6 proxy rules from the legacy backend");
    let trip = lab.from(A).to(web.cluster_ip());
    comes_to_reach_nobody(&trip, &Way::IPV6);
    trip.by([Way::TCP4]).reaches([X]);
}

#[test]
fn a_kube_proxy_that_starts_on_another_plane_keeps_its_rules_though_we_cannot_see_its_process() {
    for (our_flag, its_flag) in
        [("--iptables-backend=nft", "--proxy-mode=iptables"), (NFTABLES, NFTABLES)]
    {
        let lab = Lab::new(crate::BINARY, Backend::Legacy);
        let ours = lab.launch_under(&IN_A_PID_NAMESPACE, &[our_flag]);
        let web = lab.deploy(Service::new("web", 10).on([X]));
        let trip = lab.from(A).to(web.cluster_ip());
        let load = trip.clone().keep_busy();
        let kube_proxy = lab.launch(Kind::KubeProxy, &[its_flag]);
        ours.comes_to_log("standby: another proxy answers");
        eventually("our rules to go", || ours.times_logged("removed stale") == 2);
        lab.deploy(web.on([Y]));
        trip.reaches([Y]);
        load.lost_nothing();
        let log = ours.log();
        let (before_standby, _) = log.split_once(STANDBY).unwrap();
        assert!(!before_standby.contains("removed stale"), "{before_standby}");
        assert!(!kube_proxy.log().contains("sync failed"), "{}", kube_proxy.log());
    }
}

#[test]
fn a_kube_proxy_that_shows_only_by_its_rules_gets_the_node_until_it_stops() {
    let lab = Lab::new(crate::BINARY, Backend::Legacy);
    let ours = lab.launch_under(&IN_A_PID_NAMESPACE, &[]);
    let web = lab.deploy(Service::new("web", 10).on([X]));
    let hidden =
        ["--healthz-bind-address=127.0.0.1:20256", "--metrics-bind-address=127.0.0.1:20249"];
    let mut kube_proxy = lab.launch(Kind::KubeProxy, &hidden);
    let mut ports = 2000..;
    eventually("standby", || {
        // kube-proxy writes only after a change.
        lab.write(&Service::new("busy", 11).only_port(ports.next().unwrap()).on([X]));
        std::thread::sleep(std::time::Duration::from_millis(500));
        ours.log().contains("standby: a kube-proxy keeps writing its rules")
    });
    let trip = lab.from(A).to(web.cluster_ip());
    lab.write(&web.clone().on([Y]));
    trip.comes_to_reach(Y);

    kube_proxy.stop();
    lab.write(&web.on([B]));
    ours.comes_to_log("taking over");
    trip.comes_to_reach(B);
}

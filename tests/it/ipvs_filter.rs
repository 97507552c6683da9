//! Which of the IPVS state is kube-proxy's, and stale.

use model::net::{Family, Protocol};
use model::{IpvsFilter, IpvsState, StaleIpvs, VirtualServer};

fn server(address: &str, real_servers: &[&str]) -> VirtualServer {
    VirtualServer {
        protocol: Protocol::Tcp,
        address: address.parse().unwrap(),
        real_servers: real_servers.iter().map(|real| real.parse().unwrap()).collect(),
        uses_nat: true,
    }
}

/// For the node 192.0.2.1, where each of `served` has the endpoint 10.244.1.2:8080.
fn filter(served: &[&str]) -> IpvsFilter {
    let endpoints = vec!["10.244.1.2:8080".parse().unwrap()];
    let entry = |at: &&str| ((at.parse().unwrap(), Protocol::Tcp), endpoints.clone());
    IpvsFilter {
        family: Family::V4,
        served: served.iter().map(entry).collect(),
        local_ips: vec!["192.0.2.1".parse().unwrap()],
        pod_range: "10.244.0.0/16".parse().ok(),
        excluded: Vec::new(),
    }
}

#[test]
fn only_kube_proxys_virtual_servers_go() {
    let direct_routing = |server| VirtualServer { uses_nat: false, ..server };
    for (server, goes, is_maybe_foreign) in [
        (server("10.96.0.1:443", &["192.0.2.9:6443"]), true, false),
        (server("192.0.2.1:30001", &["192.0.2.9:8080"]), true, false),
        (server("192.0.2.1:30001", &[]), true, false),
        (server("192.0.2.1:80", &["192.0.2.9:8080"]), true, false),
        (server("192.0.2.1:30002", &["10.244.2.2:8080"]), true, false),
        (server("192.0.2.1:30001", &["192.0.2.9:30001"]), false, true),
        (direct_routing(server("192.0.2.1:30002", &["10.244.2.2:8080"])), false, true),
        (server("192.0.2.1:6443", &["192.0.2.9:6443"]), false, true),
        (server("192.0.2.1:6443", &[]), false, true),
        (server("198.51.100.1:80", &["10.244.2.2:8080"]), false, false),
    ] {
        let listed = [(None, 30001), ("192.0.2.1".parse().ok(), 80)];
        let state = IpvsState {
            addresses: vec!["10.96.0.1/32".parse().unwrap()],
            servers: vec![server],
            ipset_entries: listed.map(|(ip, port)| (Protocol::Tcp, ip, port)).into(),
        };
        let stale = filter(&[]).stale(&state);
        let outcome = (!stale.servers.is_empty(), !stale.maybe_foreign.is_empty(), stale.link);
        assert_eq!(outcome, (goes, is_maybe_foreign, true), "{:?}", state.servers);
    }
}

#[test]
fn what_is_served_stays_and_keeps_the_link() {
    let state = IpvsState {
        addresses: ["10.96.0.1/32", "10.96.0.2/32"].map(|net| net.parse().unwrap()).into(),
        servers: vec![
            server("10.96.0.1:80", &["10.244.1.2:8080", "10.244.1.3:8080"]),
            server("10.96.0.1:81", &["10.244.1.2:8080"]),
            server("192.0.2.1:30001", &["10.244.1.2:8080"]),
        ],
        ..IpvsState::default()
    };
    let expected = StaleIpvs {
        real_servers: vec![(&state.servers[0], state.servers[0].real_servers[1])],
        servers: vec![&state.servers[1], &state.servers[2]],
        addresses: vec![state.addresses[1]],
        ..StaleIpvs::default()
    };
    assert_eq!(filter(&["10.96.0.1:80"]).stale(&state), expected);
    assert!(!filter(&["192.0.2.1:30001"]).stale(&state).link);
    assert!(filter(&[]).stale(&state).link);
}

#[test]
fn the_other_family_is_left_alone() {
    let state = IpvsState {
        addresses: vec!["fd00:96::1/128".parse().unwrap()],
        servers: vec![server("[fd00:96::1]:80", &[])],
        ..IpvsState::default()
    };
    assert_eq!(filter(&[]).stale(&state), StaleIpvs::default());
}

#[test]
fn a_virtual_server_in_an_excluded_range_stays() {
    let state = IpvsState {
        addresses: vec!["10.96.0.1/32".parse().unwrap()],
        servers: ["192.0.2.1:80", "10.96.0.1:80"].map(|at| server(at, &["10.244.2.2:80"])).into(),
        ..IpvsState::default()
    };
    let filter = IpvsFilter { excluded: vec!["192.0.2.0/24".parse().unwrap()], ..filter(&[]) };
    assert_eq!(filter.stale(&state).servers, [&state.servers[1]]);
}

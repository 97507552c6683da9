//! Decides which leftovers of kube-proxy's IPVS mode to delete. Our rules take every new connection
//! before IPVS sees it, but open connections still run through IPVS. So whatever a Service still
//! uses stays. The rest is deleted, since it would answer for a Service that is gone.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use crate::net::{Family, Protocol};
use crate::{Cluster, NodeConfig, NodePortsOn};

/// The kernel's IPVS state, in both families.
#[derive(Debug, Default)]
pub struct IpvsState {
    /// The addresses on `kube-ipvs0`.
    pub addresses: Vec<IpNet>,
    /// All virtual servers, including those of other programs.
    pub servers: Vec<VirtualServer>,
    /// The entries of kube-proxy's ipsets. A node port has no address.
    pub ipset_entries: BTreeSet<(Protocol, Option<IpAddr>, u16)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct VirtualServer {
    pub protocol: Protocol,
    pub address: SocketAddr,
    pub real_servers: Vec<SocketAddr>,
    /// Whether it reaches all its real servers by NAT, as kube-proxy's virtual servers do.
    pub uses_nat: bool,
}

/// What one family's Services still serve.
#[derive(Debug)]
pub struct IpvsFilter {
    family: Family,
    /// The endpoints behind each address and port.
    served: BTreeMap<(SocketAddr, Protocol), Vec<SocketAddr>>,
    local_ips: Vec<IpAddr>,
    pod_range: Option<IpNet>,
}

/// What is to be deleted, in this order.
#[derive(Debug, Default, PartialEq)]
pub struct StaleIpvs<'a> {
    pub real_servers: Vec<(&'a VirtualServer, SocketAddr)>,
    pub servers: Vec<&'a VirtualServer>,
    pub addresses: Vec<IpNet>,
    /// Whether to delete `kube-ipvs0`. It goes last, because it is how we notice leftovers.
    pub link: bool,
    /// The virtual servers on the node's addresses that stay because they may be another program's.
    pub maybe_foreign: Vec<&'a VirtualServer>,
}

impl IpvsFilter {
    pub fn new(cluster: &Cluster, node: &NodeConfig) -> IpvsFilter {
        let node_port_ips = match &node.node_ports_on {
            NodePortsOn::AnyLocalAddress => &node.local_ips,
            NodePortsOn::Only(ips) => ips,
        };
        let mut served = BTreeMap::<_, Vec<_>>::new();
        for plan in cluster.ports(node) {
            for frontend in plan.frontends().filter(|at| plan.serves_anyone_at(*at)) {
                let (ip, port) = plan.destination(frontend);
                for &ip in if ip.is_some() { ip.as_slice() } else { node_port_ips } {
                    // An endpoint that is not ready keeps its open connections, as in our rules.
                    let endpoints = plan.candidates.iter().map(|candidate| candidate.address);
                    let key = (SocketAddr::new(ip, port), plan.port.protocol);
                    served.entry(key).or_default().extend(endpoints);
                }
            }
        }
        let local_ips = node.local_ips.clone();
        IpvsFilter { family: node.family, served, local_ips, pod_range: node.cluster_cidr }
    }

    pub fn stale<'a>(&self, state: &'a IpvsState) -> StaleIpvs<'a> {
        let on_link: BTreeSet<IpAddr> = state.addresses.iter().map(IpNet::addr).collect();
        let (mut stale, mut keeps_a_server) = (StaleIpvs::default(), false);
        for server in &state.servers {
            let ip = server.address.ip();
            if !on_link.contains(&ip) && !self.is_kube_proxys_off_link(server, state) {
                stale.maybe_foreign.extend(self.local_ips.contains(&ip).then_some(server));
            } else if !self.family.holds(ip) {
                keeps_a_server = true;
            } else if let Some(endpoints) = self.served.get(&(server.address, server.protocol)) {
                keeps_a_server = true;
                let gone = server.real_servers.iter().filter(|real| !endpoints.contains(real));
                stale.real_servers.extend(gone.map(|real| (server, *real)));
            } else {
                stale.servers.push(server);
            }
        }
        let served_ips: BTreeSet<IpAddr> = self.served.keys().map(|(at, _)| at.ip()).collect();
        let is_stale = |ip| self.family.holds(ip) && !served_ips.contains(&ip);
        stale.addresses.extend(state.addresses.iter().filter(|net| is_stale(net.addr())));
        stale.link = !keeps_a_server && stale.addresses.len() == state.addresses.len();
        stale
    }

    /// Whether a virtual server whose address is not on `kube-ipvs0` is kube-proxy's. kube-proxy
    /// puts none of the node's own addresses there, but keepalived and kube-vip use those too.
    fn is_kube_proxys_off_link(&self, server: &VirtualServer, state: &IpvsState) -> bool {
        let (ip, port, reals) = (server.address.ip(), server.address.port(), &server.real_servers);
        let is_listed = |ip| state.ipset_entries.contains(&(server.protocol, ip, port));
        // A load balancer in front of a node port leads to that same port on the nodes.
        let is_node_port = is_listed(None) && reals.iter().all(|real| real.port() != port);
        let is_pod = |real: &SocketAddr| self.pod_range.is_some_and(|it| it.contains(&real.ip()));
        let leads_to_pods =
            self.local_ips.contains(&ip) && !reals.is_empty() && reals.iter().all(is_pod);
        server.uses_nat && (is_node_port || is_listed(Some(ip)) || leads_to_pods)
    }
}

impl fmt::Display for VirtualServer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.protocol, self.address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
}

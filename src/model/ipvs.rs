//! Decides which leftovers of kube-proxy's IPVS mode to delete. Our rules take every new connection
//! before IPVS sees it, but open connections still run through IPVS. So whatever a Service still
//! uses stays. The rest is deleted, since it would answer for a Service that is gone.

use std::collections::{BTreeMap, BTreeSet, HashSet};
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
    pub family: Family,
    /// The endpoints behind each address and port.
    pub served: BTreeMap<(SocketAddr, Protocol), Vec<SocketAddr>>,
    pub local_ips: Vec<IpAddr>,
    pub pod_range: Option<IpNet>,
    /// The ranges in which no virtual server is deleted.
    pub excluded: Vec<IpNet>,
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
    pub fn new(cluster: &Cluster, node: &NodeConfig, excluded: &[IpNet]) -> IpvsFilter {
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
        let (local_ips, excluded) = (node.local_ips.clone(), excluded.to_vec());
        IpvsFilter {
            family: node.family,
            served,
            local_ips,
            pod_range: node.cluster_cidr,
            excluded,
        }
    }

    pub fn stale<'a>(&self, state: &'a IpvsState) -> StaleIpvs<'a> {
        let on_link: HashSet<IpAddr> = state.addresses.iter().map(IpNet::addr).collect();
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
            } else if !self.excluded.iter().any(|range| range.contains(&ip)) {
                stale.servers.push(server);
            }
        }
        let served_ips: HashSet<IpAddr> = self.served.keys().map(|(at, _)| at.ip()).collect();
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

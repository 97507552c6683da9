//! One port of one Service in one family: its addresses, and which endpoints get its traffic.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::{Cluster, NodeConfig};
use crate::net::Protocol;
use crate::objects::{Endpoint, Hints, Name, Policy, Service, ServicePort};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Locality {
    Local,
    Remote,
    /// The endpoint names no node, or our own Node is unknown.
    Unknown,
}

#[derive(Debug)]
pub struct Candidate<'a> {
    pub address: SocketAddr,
    pub endpoint: &'a Endpoint,
    pub locality: Locality,
    /// Whether each policy sends traffic here.
    pub(super) in_cluster_set: bool,
    pub(super) in_local_set: bool,
}

/// What becomes of a connection under some policy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Serve,
    /// There is no endpoint anywhere.
    Reject,
    /// The policy is Local, and only other nodes have endpoints.
    Drop,
}

pub struct PortPlan<'a> {
    pub node_config: &'a NodeConfig,
    pub service: &'a Service,
    pub port: &'a ServicePort,
    pub cluster_ip: IpAddr,
    /// The port's endpoints, sorted by address. Those that get no traffic are included.
    pub candidates: Vec<Candidate<'a>>,
}

impl Candidate<'_> {
    pub fn is_chosen(&self, policy: Policy) -> bool {
        match policy {
            Policy::Cluster => self.in_cluster_set,
            Policy::Local => self.in_local_set,
        }
    }

    /// Why this endpoint gets no traffic under `policy`, or `None` if it gets some.
    pub fn exclusion_reason(&self, policy: Policy) -> Option<&'static str> {
        let Endpoint { ready, serving, terminating, .. } = *self.endpoint;
        Some(match (ready, terminating) {
            _ if self.is_chosen(policy) => return None,
            _ if policy == Policy::Local && self.locality != Locality::Local => "not on this node",
            (true, _) => "its hints name another node or zone",
            (false, true) if serving => "terminating, and others are ready",
            (false, true) => "terminating",
            (false, false) => "not ready",
        })
    }
}

impl<'a> PortPlan<'a> {
    /// The ports of the named Service. It has none if it is gone, or has no ClusterIP in the
    /// family.
    pub fn all(cluster: &'a Cluster, name: &str, node_config: &'a NodeConfig) -> Vec<PortPlan<'a>> {
        let Some(service) = cluster.service(name) else { return Vec::new() };
        let Some(cluster_ip) = node_config.family.first(&service.cluster_ips) else {
            return Vec::new();
        };
        let by_port = endpoints_by_port(cluster, name);
        let plan = |port| {
            let mut candidates = candidates(&by_port, port, node_config);
            choose(&mut candidates, node_config);
            PortPlan { node_config, service, port, cluster_ip, candidates }
        };
        service.ports.iter().map(plan).collect()
    }

    /// `namespace/name:port`, as kube-proxy spells it.
    pub fn name(&self) -> String {
        let separator = if self.port.name.is_empty() { "" } else { ":" };
        [&self.service.name, separator, &self.port.name].concat()
    }

    pub fn chosen(&self, policy: Policy) -> impl Iterator<Item = &Candidate<'a>> {
        self.candidates.iter().filter(move |candidate| candidate.is_chosen(policy))
    }

    pub fn verdict(&self, policy: Policy) -> Verdict {
        match (self.chosen(policy).next(), self.chosen(Policy::Cluster).next()) {
            (Some(_), _) => Verdict::Serve,
            (None, Some(_)) => Verdict::Drop,
            (None, None) => Verdict::Reject,
        }
    }

    pub fn external_ips(&self) -> impl Iterator<Item = IpAddr> {
        let NodeConfig { family, serves_external_ips, .. } = *self.node_config;
        family.among(&self.service.external_ips).filter(move |_| serves_external_ips)
    }

    pub fn load_balancer_ips(&self) -> impl Iterator<Item = IpAddr> {
        self.node_config.family.among(&self.service.load_balancer_ips)
    }

    /// The external and load-balancer addresses.
    pub fn outer_ips(&self) -> impl Iterator<Item = IpAddr> {
        self.external_ips().chain(self.load_balancer_ips())
    }

    pub fn is_external(&self) -> bool {
        self.port.node_port.is_some() || self.outer_ips().next().is_some()
    }

    /// The clients that may use the load-balancer addresses, or `None` if all may.
    pub fn allowed_sources(&self) -> Option<Vec<IpNet>> {
        let NodeConfig { family, node_ip, .. } = *self.node_config;
        let mut allowed: Vec<_> = family.ranges(self.service.source_ranges.as_ref()?).collect();
        // A node that has the load balancer's address also connects from that address.
        if node_ip.is_some_and(|ip| allowed.iter().any(|range| range.contains(&ip))) {
            allowed.extend(self.load_balancer_ips().map(IpNet::from));
        }
        Some(allowed)
    }

    /// Whether this node could send an endpoint's own connection back to it. For a remote endpoint,
    /// that needs an external address with policy Local, which is not masqueraded.
    pub fn may_hairpin(&self, candidate: &Candidate) -> bool {
        candidate.locality != Locality::Remote
            || (self.service.external_policy == Policy::Local && self.is_external())
    }

    /// The sources that must be masqueraded to reach `candidate`, or its replies would not return
    /// through our NAT: itself, or its whole subnet on a bridge that iptables does not see.
    pub fn hairpin_sources(&self, candidate: &Candidate) -> IpNet {
        let ip = candidate.address.ip();
        let bridge = self.node_config.unfiltered_bridges.iter().find(|subnet| subnet.contains(&ip));
        bridge.copied().unwrap_or(ip.into())
    }

    pub fn local_ready_ips(&self) -> impl Iterator<Item = IpAddr> {
        let local =
            self.candidates.iter().filter(|candidate| candidate.locality == Locality::Local);
        local.filter(|candidate| candidate.endpoint.ready).map(|candidate| candidate.address.ip())
    }
}

/// Each port of a Service's EndpointSlices, with its endpoints. The list is sorted, so that lookups
/// stay fast for a Service with thousands of ports.
fn endpoints_by_port<'a>(cluster: &'a Cluster, service: &str) -> Vec<PortEndpoints<'a>> {
    let mut by_port = Vec::new();
    for group in cluster.slices_of(service).iter().flat_map(|slice| &slice.groups) {
        for port in &group.ports {
            by_port.push(((&*port.name, port.protocol), port.port, &*group.endpoints));
        }
    }
    by_port.sort_by_key(|(key, ..)| *key);
    by_port
}

/// A port's name and protocol, its number on the endpoints, and the endpoints.
type PortEndpoints<'a> = ((&'a str, Protocol), u16, &'a [Endpoint]);

fn candidates<'a>(
    by_port: &[PortEndpoints<'a>],
    port: &ServicePort,
    node_config: &NodeConfig,
) -> Vec<Candidate<'a>> {
    let (mut candidates, wanted) = (Vec::new(), (&*port.name, port.protocol));
    let first = by_port.partition_point(|(key, ..)| *key < wanted);
    for (_, number, endpoints) in by_port[first..].iter().take_while(|(key, ..)| *key == wanted) {
        let endpoints = endpoints.iter().filter(|endpoint| node_config.family.holds(endpoint.ip));
        candidates.extend(endpoints.map(|endpoint| Candidate {
            address: SocketAddr::new(endpoint.ip, *number),
            endpoint,
            locality: match &endpoint.node {
                Some(node) if node.eq_ignore_ascii_case(&node_config.node_name) => Locality::Local,
                Some(_) if node_config.node_known => Locality::Remote,
                _ => Locality::Unknown,
            },
            in_cluster_set: false,
            in_local_set: false,
        }));
    }
    // An endpoint that moves between slices appears in both. The more usable entry is kept.
    candidates.sort_by_key(|b| (b.address, b.endpoint.terminating, b.locality, !b.endpoint.ready));
    candidates.dedup_by_key(|candidate| candidate.address);
    candidates
}

fn choose(candidates: &mut [Candidate], node_config: &NodeConfig) {
    /// Where an endpoint keeps one kind of hint, and the name that stands for us there.
    type Hint<'a> = (fn(&Hints) -> &[Name], Option<&'a Name>);
    fn names<'a>((of, _): Hint, candidate: &Candidate<'a>) -> &'a [Name] {
        candidate.endpoint.hints.as_deref().map_or(&[], of)
    }
    let names_us =
        |hint: Hint, it: &Candidate| hint.1.is_some_and(|us| names(hint, it).contains(us));
    let ready = || candidates.iter().filter(|candidate| candidate.endpoint.ready);
    // Node or zone hints count only if every ready endpoint has them, and one of them names us.
    let kinds: [Hint; 2] = [
        (|h| &h.nodes, node_config.follows_node_hints.then_some(&node_config.node_name)),
        (|h| &h.zones, node_config.zone.as_ref()),
    ];
    let hint = kinds.into_iter().find(|hint| {
        ready().all(|it| !names(*hint, it).is_empty()) && ready().any(|it| names_us(*hint, it))
    });
    let any_ready = ready().next().is_some();
    let any_local_ready = ready().any(|candidate| candidate.locality == Locality::Local);

    for candidate in candidates {
        let Endpoint { ready, serving, terminating, .. } = *candidate.endpoint;
        let usable = |others_ready| if others_ready { ready } else { serving && terminating };
        candidate.in_cluster_set =
            usable(any_ready) && hint.is_none_or(|hint| names_us(hint, candidate));
        candidate.in_local_set = candidate.locality == Locality::Local && usable(any_local_ready);
    }
}

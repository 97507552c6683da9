//! One port of one Service in one family: its addresses, and which endpoints get its traffic.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::choice::{Standing, choose};
use super::{Cluster, NodeConfig};
use crate::Sort;
use crate::failover::{Fact, Finding, Symptom, facts_about};
use crate::net::Protocol;
use crate::objects::{Endpoint, Policy, Service, ServicePort};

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
    pub standing: Standing,
    /// Whether traffic is sent here, indexed by [`Policy`].
    pub(super) is_in_set: [bool; 2],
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
            let mut candidates =
                candidates(&by_port, (name, port), node_config, cluster.findings());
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

    /// This follows the API server, whatever failover has found.
    pub fn local_ready_ips(&self) -> impl Iterator<Item = IpAddr> {
        let local =
            self.candidates.iter().filter(|candidate| candidate.locality == Locality::Local);
        local.filter(|candidate| candidate.endpoint.ready).map(|candidate| candidate.endpoint.ip)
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
    by_port.order_by_key(|(key, ..)| *key);
    by_port
}

/// A port's name and protocol, its number on the endpoints, and the endpoints.
type PortEndpoints<'a> = ((&'a str, Protocol), u16, &'a [Endpoint]);

fn candidates<'a>(
    by_port: &[PortEndpoints<'a>],
    (service, port): (&str, &ServicePort),
    node_config: &NodeConfig,
    findings: &[Finding],
) -> Vec<Candidate<'a>> {
    let (mut candidates, wanted) = (Vec::new(), (&*port.name, port.protocol));
    let first = by_port.partition_point(|(key, ..)| *key < wanted);
    for &(_, number, endpoints) in by_port[first..].iter().take_while(|(key, ..)| *key == wanted) {
        for endpoint in endpoints.iter().filter(|endpoint| node_config.family.holds(endpoint.ip)) {
            let locality = match &endpoint.node {
                Some(node) if node.eq_ignore_ascii_case(&node_config.node_name) => Locality::Local,
                Some(_) if node_config.node_known => Locality::Remote,
                _ => Locality::Unknown,
            };
            let mut add = |ip, standing| {
                let (address, is_in_set) = (SocketAddr::new(ip, number), [false; 2]);
                candidates.push(Candidate { address, endpoint, locality, standing, is_in_set });
            };
            let facts = facts_about(endpoint, findings);
            let (standing, new_ip) = standing(facts, service, number, port.protocol);
            add(endpoint.ip, standing);
            if let Some(ip) = new_ip {
                let is_held = standing.is_held;
                add(ip, Standing { is_new_address: true, is_held, ..Standing::default() });
            }
        }
    }
    // An endpoint that moves between slices appears in both. The more usable entry is kept.
    candidates.order_by_key(|b| {
        (b.address, b.standing.is_reassigned, b.endpoint.terminating, b.locality, !b.endpoint.ready)
    });
    candidates.dedup_by_key(|candidate| candidate.address);
    candidates
}

/// What the facts about an endpoint mean for one of its ports, and where its pod has moved to.
fn standing<'a>(
    facts: impl Iterator<Item = &'a Fact>,
    service: &str,
    number: u16,
    protocol: Protocol,
) -> (Standing, Option<IpAddr>) {
    let (mut standing, mut new_ip) = (Standing::default(), None);
    for fact in facts {
        match *fact {
            Fact::Held(ref name) => standing.is_held |= **name == *service,
            Fact::Reassigned => standing.is_reassigned = true,
            _ if protocol == Protocol::Sctp => {}
            Fact::LeftOut(_, Symptom::Refusal) if protocol == Protocol::Udp => {}
            Fact::LeftOut(port, symptom) if port == number => standing.symptom = Some(symptom),
            Fact::Moved(port, ip) if port == number => new_ip = Some(ip),
            _ => {}
        }
    }
    (standing, new_ip)
}

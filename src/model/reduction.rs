//! What is served of a Service whose rules the kernel refuses.
//!
//! Its old rules cannot stay, since they may lead to a removed endpoint or admit a barred client.
//! So it gets a part of what it wants now, and at worst nothing.

use std::collections::HashSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use crate::objects::{Endpoint, Policy, Service, ServicePort};
use crate::{Candidate, Effects, Locality, NodeConfig, PortPlan, Standing};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reduction {
    /// Each flag that is set leaves that out.
    Without {
        affinity: bool,
        /// The endpoints that the kernel does not hold yet.
        new_endpoints: bool,
        /// The node ports, and the external and load-balancer addresses. They turn clients away.
        external_addresses: bool,
    },
    NoEndpoints,
    /// This only deletes, so the kernel has nothing to refuse.
    NoRules,
}

impl Reduction {
    pub const NONE: Reduction =
        Reduction::Without { affinity: false, new_endpoints: false, external_addresses: false };
}

/// It prints as the words that follow "the Service".
impl fmt::Display for Reduction {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Reduction::Without { affinity, new_endpoints, external_addresses } => {
                let parts = [
                    affinity.then_some(" without affinity"),
                    new_endpoints.then_some(" without its new endpoints"),
                    external_addresses.then_some(" only at its ClusterIP"),
                ];
                write!(f, "is served{}", Vec::from_iter(parts.into_iter().flatten()).join(" and"))
            }
            Reduction::NoEndpoints => f.write_str("turns its clients away"),
            Reduction::NoRules => f.write_str("has no rules"),
        }
    }
}

/// A copy of one Service's [`PortPlan`]s, which a commit can reduce while the cluster goes on
/// changing. The default is that of a deleted Service.
#[derive(Default)]
pub struct SavedPlans {
    service: Service,
    ports: Vec<SavedPort>,
}

struct SavedPort {
    port: ServicePort,
    cluster_ip: IpAddr,
    candidates: Vec<SavedCandidate>,
}

struct SavedCandidate {
    address: SocketAddr,
    endpoint: Endpoint,
    locality: Locality,
    standing: Standing,
    is_in_set: [bool; 2],
}

impl SavedCandidate {
    fn of(candidate: &Candidate) -> SavedCandidate {
        let Candidate { address, endpoint, locality, standing, is_in_set } = *candidate;
        let endpoint = endpoint.clone();
        SavedCandidate { address, endpoint, locality, standing, is_in_set }
    }

    fn restore(&self) -> Candidate<'_> {
        let SavedCandidate { address, ref endpoint, locality, standing, is_in_set } = *self;
        Candidate { address, endpoint, locality, standing, is_in_set }
    }
}

fn gets_traffic(candidate: &Candidate) -> bool {
    candidate.is_chosen(Policy::Cluster) || candidate.is_chosen(Policy::Local)
}

impl SavedPlans {
    pub fn of(plans: &[PortPlan]) -> SavedPlans {
        let save = |plan: &PortPlan| SavedPort {
            port: plan.port.clone(),
            cluster_ip: plan.cluster_ip,
            candidates: plan.candidates.iter().map(SavedCandidate::of).collect(),
        };
        let service = plans.first().map(|plan| plan.service.clone()).unwrap_or_default();
        SavedPlans { service, ports: plans.iter().map(save).collect() }
    }

    /// What to try in turn, from [`Reduction::NONE`] to [`Reduction::NoRules`]. `installed` has the
    /// endpoints that the kernel holds already.
    pub fn reductions(&self, installed: &HashSet<SocketAddr>) -> Vec<Reduction> {
        let candidates = self.ports.iter().flat_map(|port| &port.candidates);
        let chosen = candidates.map(SavedCandidate::restore).filter(gets_traffic);
        let has = |is_old| chosen.clone().any(|it| installed.contains(&it.address) == is_old);
        let has_old_and_new = has(true) && has(false);
        let is_external = !self.service.external_ips.is_empty()
            || !self.service.load_balancer_ips.is_empty()
            || self.ports.iter().any(|saved| saved.port.node_port.is_some());
        let mut reductions = Vec::new();
        for external_addresses in [false, is_external] {
            for new_endpoints in [false, has_old_and_new] {
                for affinity in [false, self.service.affinity_seconds.is_some()] {
                    let next = Reduction::Without { affinity, new_endpoints, external_addresses };
                    reductions.extend((!reductions.contains(&next)).then_some(next));
                }
            }
        }
        reductions.extend([Reduction::NoEndpoints, Reduction::NoRules]);
        reductions
    }

    /// Hands the reduced plans to `build`, and returns its result with their effects.
    pub fn reduce<T>(
        &self,
        reduction: Reduction,
        installed: &HashSet<SocketAddr>,
        node_config: &NodeConfig,
        build: impl FnOnce(&[PortPlan]) -> T,
    ) -> (T, Effects) {
        let closed = self.ports.iter().map(|saved| PortPlan {
            node_config,
            service: &self.service,
            port: &saved.port,
            cluster_ip: saved.cluster_ip,
            candidates: Vec::new(),
        });
        let Reduction::Without { affinity, new_endpoints, external_addresses } = reduction else {
            let closed = Vec::from_iter(closed);
            let plans = if reduction == Reduction::NoRules { &[] } else { &closed[..] };
            return (build(plans), Effects::of(&closed));
        };
        let mut service = self.service.clone();
        let mut ports = Vec::from_iter(self.ports.iter().map(|saved| saved.port.clone()));
        service.affinity_seconds.take_if(|_| affinity);
        if external_addresses {
            (service.external_ips, service.load_balancer_ips) = Default::default();
            ports.iter_mut().for_each(|port| port.node_port = None);
        }
        let stays =
            |it: &Candidate| !new_endpoints || !gets_traffic(it) || installed.contains(&it.address);
        let mut plans = Vec::new();
        for ((plan, saved), port) in closed.clone().zip(&self.ports).zip(&ports) {
            let candidates = saved.candidates.iter().map(SavedCandidate::restore).filter(stays);
            let (service, candidates) = (&service, candidates.collect());
            plans.push(PortPlan { service, port, candidates, ..plan });
        }
        if !external_addresses {
            return (build(&plans), Effects::of(&plans));
        }
        // At the ClusterIP, the plan that serves takes precedence over the one that turns away.
        plans.extend(closed);
        (build(&plans), Effects::of(&plans).failing_health_check())
    }
}

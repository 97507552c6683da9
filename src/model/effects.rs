//! What depends on a Service's rules once they are in the kernel: the answer of its health-check
//! port, which UDP flows are stale, and a metric.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use super::flows::{self, FrontendEndpoints, UdpFrontends};
use super::{Cluster, NodeConfig, NodePortsOn, PortPlan, Verdict};
use crate::net::Protocol;
use crate::objects::{Name, Policy};

/// The effects of one Service. A deleted Service has the default.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Effects {
    udp: Box<[FrontendEndpoints]>,
    /// The health-check port, and this node's ready pods.
    health_check: Option<(u16, HashSet<IpAddr>)>,
    /// How many ports drop internal and external traffic because they have no local endpoint.
    dropping: [u32; 2],
}

/// One listener that tells a load balancer whether this node has ready endpoints.
#[derive(Clone, Debug, PartialEq)]
pub struct HealthCheck {
    pub service: Name,
    pub address: SocketAddr,
    pub local_endpoints: usize,
}

impl Effects {
    pub fn of(ports: &[PortPlan]) -> Effects {
        let ready = || ports.iter().flat_map(PortPlan::local_ready_ips).collect::<HashSet<_>>();
        let dropping = |policy: fn(&PortPlan) -> Policy| {
            ports.iter().filter(|plan| plan.verdict(policy(plan)) == Verdict::Drop).count() as u32
        };
        let health_check_port = ports.first().and_then(|plan| plan.service.health_check_port);
        Effects {
            udp: flows::frontends_of(ports, Protocol::Udp),
            health_check: health_check_port.map(|port| (port, ready())),
            dropping: [
                dropping(|plan| plan.service.internal_policy),
                dropping(|plan| plan.service.external_policy),
            ],
        }
    }

    /// For a Service whose rules turn the load balancer's traffic away.
    pub(super) fn failing_health_check(mut self) -> Effects {
        self.health_check.iter_mut().for_each(|(_, ready)| ready.clear());
        self
    }
}

/// The effects of all of one family's Services.
#[derive(Default)]
pub struct Served {
    pub udp: UdpFrontends,
    health_checks: BTreeMap<Name, (u16, usize)>,
    dropping: HashMap<Name, [u32; 2]>,
}

impl Served {
    pub fn update(&mut self, name: &Name, effects: Effects) {
        self.udp.update(name, effects.udp);
        match effects.health_check {
            Some((port, ready)) => self.health_checks.insert(name.clone(), (port, ready.len())),
            None => self.health_checks.remove(name),
        };
        match effects.dropping {
            [0, 0] => self.dropping.remove(name),
            counts => self.dropping.insert(name.clone(), counts),
        };
    }

    /// Every Service that has any effect.
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.udp.names().chain(self.health_checks.keys()).chain(self.dropping.keys())
    }

    /// How many ports have policy Local but no local endpoint, for internal and external traffic.
    pub fn without_local_endpoints(&self) -> [usize; 2] {
        [0, 1].map(|policy| self.dropping.values().map(|counts| counts[policy] as usize).sum())
    }

    pub fn health_checks(&self, node_config: &NodeConfig) -> Vec<HealthCheck> {
        let ips = match &node_config.node_ports_on {
            NodePortsOn::AnyLocalAddress => &[node_config.family.unspecified()][..],
            NodePortsOn::Only(ips) => ips,
        };
        let mut checks = Vec::new();
        for (service, &(port, local_endpoints)) in &self.health_checks {
            for address in ips.iter().map(|ip| SocketAddr::new(*ip, port)) {
                checks.push(HealthCheck { service: service.clone(), address, local_endpoints });
            }
        }
        checks
    }
}

/// The health checks that the Services need, even if another proxy writes the rules.
pub fn wanted_health_checks(cluster: &Cluster, node_config: &NodeConfig) -> Vec<HealthCheck> {
    let mut served = Served::default();
    for service in cluster.services().filter(|service| service.health_check_port.is_some()) {
        let ports = PortPlan::all(cluster, &service.name, node_config);
        served.update(&service.name, Effects::of(&ports));
    }
    served.health_checks(node_config)
}

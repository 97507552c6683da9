//! What planning yields besides rules: UDP fronts, health checks and a metric.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use crate::api::{Name, Policy};
use crate::model::{NodePortsOn, PortPlan, Site, UdpFronts, Verdict};
use crate::status::health_checks::HealthCheck;

#[derive(Default)]
pub struct Ledger {
    pub udp: UdpFronts,
    /// The health-check port, and how many local pods are ready.
    health_checks: BTreeMap<Name, (u16, usize)>,
    /// Ports that drop internal and external traffic for want of a local endpoint.
    dropping: BTreeMap<Name, [usize; 2]>,
}

impl Ledger {
    pub fn update(&mut self, name: &Name, ports: &[PortPlan]) {
        self.udp.update(name, ports);

        self.health_checks.remove(name);
        if let Some(port) = ports.first().and_then(|plan| plan.service.health_check_port) {
            let ready: BTreeSet<_> = ports.iter().flat_map(PortPlan::local_ready_ips).collect();
            self.health_checks.insert(name.clone(), (port, ready.len()));
        }

        let count = |policy: fn(&PortPlan) -> Policy| {
            ports.iter().filter(|plan| plan.verdict(policy(plan)) == Verdict::Drop).count()
        };
        match [
            count(|plan| plan.service.internal_policy),
            count(|plan| plan.service.external_policy),
        ] {
            [0, 0] => self.dropping.remove(name),
            counts => self.dropping.insert(name.clone(), counts),
        };
    }

    pub fn without_local_endpoints(&self) -> [usize; 2] {
        [0, 1].map(|policy| self.dropping.values().map(|counts| counts[policy]).sum())
    }

    pub fn health_checks(&self, site: &Site) -> Vec<HealthCheck> {
        let ips = match &site.node_ports_on {
            NodePortsOn::AnyLocalAddress => &[site.family.unspecified()][..],
            NodePortsOn::Only(ips) => ips,
        };
        let on_each_address =
            self.health_checks.iter().flat_map(|(service, &(port, local_endpoints))| {
                let check = move |ip: &_| HealthCheck {
                    service: service.clone(),
                    address: SocketAddr::new(*ip, port),
                    local_endpoints,
                };
                ips.iter().map(check)
            });
        on_each_address.collect()
    }
}

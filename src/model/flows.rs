//! Which tracked UDP flows are stale.
//!
//! NAT is decided on a flow's first packet. A UDP client that keeps its source port would be
//! sent to a dead endpoint, or to none, for as long as it keeps retrying.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::{PortPlan, Site};
use crate::api::{Name, Policy};
use crate::net::Protocol;

/// An address and port that clients send to. Without an address it is a node port.
type Front = (Option<IpAddr>, u16);

/// The endpoints behind a front.
type Serving = Arc<[SocketAddr]>;

#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub sent_to: SocketAddr,
    /// Where replies come from, which is `sent_to` unless it was translated.
    pub leads_to: SocketAddr,
}

/// The UDP fronts of one family, and which of them have changed.
#[derive(Default)]
pub struct UdpFronts {
    by_service: BTreeMap<Name, Vec<(Front, Serving)>>,
    changed: Vec<Front>,
}

/// For each changed front, the endpoints still serving behind it; `None` if it is gone.
pub struct Sweep {
    fronts: BTreeMap<Front, Option<Vec<SocketAddr>>>,
    site: Site,
}

impl UdpFronts {
    pub fn update(&mut self, service: &Name, ports: &[PortPlan]) {
        let mut fronts = Vec::new();
        for plan in ports.iter().filter(|plan| plan.port.protocol == Protocol::Udp) {
            let serving: Serving = (plan.candidates.iter())
                .filter(|candidate| {
                    candidate.endpoint.serving || candidate.is_chosen(Policy::Cluster)
                })
                .map(|candidate| candidate.address)
                .collect();
            let addresses =
                plan.outer_ips().chain([plan.cluster_ip]).map(|ip| (Some(ip), plan.port.port));
            let node_port = plan.port.node_port.map(|port| (None, port));
            fronts.extend(addresses.chain(node_port).map(|front| (front, serving.clone())));
        }
        let old = self.by_service.remove(service).unwrap_or_default();
        // An endpoint's place or hints can turn a dropped front into a served one, so any change
        // to a UDP Service counts.
        self.changed.extend(old.iter().chain(&fronts).map(|(front, _)| *front));
        if !fronts.is_empty() {
            self.by_service.insert(service.clone(), fronts);
        }
    }

    /// Flows that began while the rules were missing were never translated.
    pub fn suspect_all(&mut self) {
        self.changed.extend(self.by_service.values().flatten().map(|(front, _)| *front));
    }

    /// Takes back the fronts of a sweep that failed.
    pub fn retry(&mut self, sweep: &Sweep) {
        self.changed.extend(sweep.fronts.keys());
    }

    pub fn take_sweep(&mut self, site: &Site) -> Option<Sweep> {
        if self.changed.is_empty() {
            return None;
        }
        let changed = std::mem::take(&mut self.changed);
        let mut fronts: BTreeMap<_, Option<Vec<_>>> =
            changed.into_iter().map(|f| (f, None)).collect();
        for (front, serving) in self.by_service.values().flatten() {
            if let Some(known) = fronts.get_mut(front) {
                known.get_or_insert_default().extend(serving.iter());
            }
        }
        Some(Sweep { fronts, site: site.clone() })
    }
}

impl Sweep {
    pub fn is_stale(&self, flow: Flow) -> bool {
        let (ip, port) = (flow.sent_to.ip(), flow.sent_to.port());
        let node_port = || self.fronts.get(&(None, port)).filter(|_| self.site.is_local(ip));
        match self.fronts.get(&(Some(ip), port)).or_else(node_port) {
            Some(Some(serving)) => !serving.contains(&flow.leads_to),
            Some(None) => flow.leads_to != flow.sent_to,
            None => false,
        }
    }
}

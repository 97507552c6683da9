//! Which tracked flows are stale.
//!
//! NAT is decided on a flow's first packet. A UDP client that keeps its source port would be
//! sent to a dead endpoint, or to none, for as long as it keeps retrying. So would a TCP client
//! that was never answered and connects again from the same port, as NFS does.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::{Cluster, NodeConfig, PortPlan};
use crate::net::Protocol;
use crate::objects::{Name, Policy};

/// An address and port that clients send to. Without an address it is a node port.
type Destination = (Option<IpAddr>, u16);

/// The endpoints behind a front.
pub(super) type Serving = Arc<[SocketAddr]>;

pub(super) type Front = (Destination, Serving);

/// While sweeps fail, no more fronts that are gone are remembered than this.
const MAX_GONE_FRONTS: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub sent_to: SocketAddr,
    /// Where replies come from, which is `sent_to` unless it was translated.
    pub leads_to: SocketAddr,
    pub is_answered: bool,
}

/// The UDP fronts of one family, and which of them have changed.
#[derive(Default)]
pub struct UdpFronts {
    by_service: BTreeMap<Name, Box<[Front]>>,
    changed: BTreeSet<Destination>,
}

/// For each changed front, the endpoints still serving behind it; `None` if it is gone.
#[derive(Debug)]
pub struct Sweep {
    pub protocol: Protocol,
    fronts: BTreeMap<Destination, Option<Vec<SocketAddr>>>,
    node_config: NodeConfig,
}

pub(super) fn fronts_of(ports: &[PortPlan], protocol: Protocol) -> Box<[Front]> {
    let mut fronts = Vec::new();
    for plan in ports.iter().filter(|plan| plan.port.protocol == protocol) {
        let serving: Serving = (plan.candidates.iter())
            .filter(|candidate| candidate.endpoint.serving || candidate.is_chosen(Policy::Cluster))
            .map(|candidate| candidate.address)
            .collect();
        fronts.extend(plan.frontends().map(|at| (plan.destination(at), serving.clone())));
    }
    fronts.into()
}

impl UdpFronts {
    pub(super) fn update(&mut self, service: &Name, fronts: Box<[Front]>) {
        let old = self.by_service.remove(service).unwrap_or_default();
        // An endpoint's place or hints can turn a dropped front into a served one, so any change
        // to a UDP Service counts.
        self.changed.extend(old.iter().chain(&fronts).map(|(front, _)| *front));
        if !fronts.is_empty() {
            self.by_service.insert(service.clone(), fronts);
        }
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &Name> {
        self.by_service.keys()
    }

    /// Flows that began while the rules were missing were never translated.
    pub fn suspect_all(&mut self) {
        self.changed.extend(self.by_service.values().flatten().map(|(front, _)| *front));
    }

    /// Takes back the fronts of a sweep that failed.
    pub fn retry(&mut self, sweep: &Sweep) {
        let (served, gone): (Vec<_>, Vec<_>) =
            sweep.fronts.iter().partition(|(_, serving)| serving.is_some());
        let kept = served.into_iter().chain(gone.into_iter().take(MAX_GONE_FRONTS));
        self.changed.extend(kept.map(|(front, _)| *front));
    }

    pub fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    pub fn take_sweep(&mut self, node_config: &NodeConfig) -> Sweep {
        let changed = std::mem::take(&mut self.changed);
        let mut fronts: BTreeMap<_, Option<Vec<_>>> =
            changed.into_iter().map(|f| (f, None)).collect();
        for (front, serving) in self.by_service.values().flatten() {
            if let Some(known) = fronts.get_mut(front) {
                known.get_or_insert_default().extend(serving.iter());
            }
        }
        Sweep { protocol: Protocol::Udp, fronts, node_config: node_config.clone() }
    }
}

impl Sweep {
    /// For the TCP ports of Services whose rules in the kernel are as `cluster` has them.
    pub fn of_tcp(cluster: &Cluster, services: &[Name], node_config: &NodeConfig) -> Sweep {
        let mut fronts = BTreeMap::<_, Option<Vec<_>>>::new();
        for name in services {
            for (front, serving) in
                fronts_of(&PortPlan::all(cluster, name, node_config), Protocol::Tcp)
            {
                fronts.entry(front).or_default().get_or_insert_default().extend(serving.iter());
            }
        }
        Sweep { protocol: Protocol::Tcp, fronts, node_config: node_config.clone() }
    }

    pub fn is_empty(&self) -> bool {
        self.fronts.is_empty()
    }

    pub fn is_stale(&self, flow: Flow) -> bool {
        // A connection is its endpoint's to end, even one that has left the Service.
        if self.protocol == Protocol::Tcp && flow.is_answered {
            return false;
        }

        let (ip, port) = (flow.sent_to.ip(), flow.sent_to.port());
        let node_port = || self.fronts.get(&(None, port)).filter(|_| self.node_config.is_local(ip));
        match self.fronts.get(&(Some(ip), port)).or_else(node_port) {
            Some(Some(serving)) => !serving.contains(&flow.leads_to),
            Some(None) => flow.leads_to != flow.sent_to,
            None => false,
        }
    }
}

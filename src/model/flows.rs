//! Decides which conntrack entries are stale.
//!
//! NAT is decided on a flow's first packet. A UDP client that keeps its source port would be
//! sent to a dead endpoint, or to none, for as long as it keeps retrying. So would a TCP client
//! that was never answered and connects again from the same port, as NFS does.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::{Candidate, Cluster, Frontend, NodeConfig, PortPlan};
use crate::net::Protocol;
use crate::objects::{Name, Policy};

/// An address and port that clients send to. Without an address it is a node port.
type Destination = (Option<IpAddr>, u16);

/// The endpoints that serve a frontend.
pub(super) type Serving = Arc<[SocketAddr]>;

pub(super) type FrontendEndpoints = (Destination, Serving);

/// While sweeps fail, at most this many deleted frontends are kept for the next attempt.
const MAX_GONE_FRONTENDS: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub sent_to: SocketAddr,
    /// Where replies come from, which is `sent_to` unless it was translated.
    pub leads_to: SocketAddr,
    pub is_answered: bool,
}

/// The UDP frontends of one family, and which of them have changed since the last sweep.
#[derive(Default)]
pub struct UdpFrontends {
    by_service: BTreeMap<Name, Box<[FrontendEndpoints]>>,
    changed: BTreeSet<Destination>,
}

/// One pass over conntrack. It has the endpoints of each changed frontend, or `None` if the
/// frontend was deleted.
#[derive(Debug)]
pub struct Sweep {
    pub protocol: Protocol,
    frontends: BTreeMap<Destination, Option<Vec<SocketAddr>>>,
    /// The endpoints that later commits have added. This grows while the sweep runs.
    spared: Mutex<BTreeSet<(Destination, SocketAddr)>>,
    node_config: NodeConfig,
}

pub(super) fn frontends_of(ports: &[PortPlan], protocol: Protocol) -> Box<[FrontendEndpoints]> {
    let mut frontends = Vec::new();
    for plan in ports.iter().filter(|plan| plan.port.protocol == protocol) {
        // A flow may stay with an endpoint that still serves, unless it is dead and another takes over.
        let serving = |policies: &[Policy]| -> Serving {
            let stays = |it: &&Candidate| {
                let is_alive = it.standing.symptom.is_none() && !it.standing.is_reassigned;
                (it.endpoint.serving && is_alive)
                    || policies.iter().any(|policy| it.is_chosen(*policy))
            };
            plan.candidates.iter().filter(stays).map(|candidate| candidate.address).collect()
        };
        let internal = serving(&[plan.service.internal_policy]);
        let external = match plan.is_external() {
            true => serving(&[plan.service.external_policy, Policy::Cluster]),
            false => internal.clone(),
        };
        let behind = |at: Frontend| if at.is_external() { &external } else { &internal }.clone();
        frontends.extend(plan.frontends().map(|at| (plan.destination(at), behind(at))));
    }
    frontends.into()
}

impl UdpFrontends {
    pub(super) fn update(&mut self, service: &Name, frontends: Box<[FrontendEndpoints]>) {
        let old = self.by_service.remove(service).unwrap_or_default();
        // A change of an endpoint's node or hints can make a frontend serve that dropped packets
        // before. So any change to a UDP Service counts.
        self.changed.extend(old.iter().chain(&frontends).map(|(frontend, _)| *frontend));
        if !frontends.is_empty() {
            self.by_service.insert(service.clone(), frontends);
        }
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &Name> {
        self.by_service.keys()
    }

    /// Marks every frontend as changed, since flows that began without rules were never translated.
    pub fn suspect_all(&mut self) {
        self.changed.extend(self.by_service.values().flatten().map(|(frontend, _)| *frontend));
    }

    /// Marks the frontends of a failed sweep as changed again.
    pub fn retry(&mut self, sweep: &Sweep) {
        let (served, gone): (Vec<_>, Vec<_>) =
            sweep.frontends.iter().partition(|(_, serving)| serving.is_some());
        let kept = served.into_iter().chain(gone.into_iter().take(MAX_GONE_FRONTENDS));
        self.changed.extend(kept.map(|(frontend, _)| *frontend));
    }

    pub fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    pub fn take_sweep(&mut self, node_config: &NodeConfig) -> Sweep {
        let changed = std::mem::take(&mut self.changed);
        let mut frontends = BTreeMap::<_, Option<Vec<_>>>::new();
        frontends.extend(changed.into_iter().map(|frontend| (frontend, None)));
        for (frontend, serving) in self.by_service.values().flatten() {
            if let Some(known) = frontends.get_mut(frontend) {
                known.get_or_insert_default().extend(serving.iter());
            }
        }
        Sweep::new(Protocol::Udp, frontends, node_config)
    }
}

impl Sweep {
    fn new(
        protocol: Protocol,
        frontends: BTreeMap<Destination, Option<Vec<SocketAddr>>>,
        node_config: &NodeConfig,
    ) -> Sweep {
        Sweep { protocol, frontends, spared: Mutex::default(), node_config: node_config.clone() }
    }

    /// A sweep for the TCP ports of `services`, whose installed rules must match `cluster`.
    pub fn of_tcp(cluster: &Cluster, services: &[Name], node_config: &NodeConfig) -> Sweep {
        let mut frontends = BTreeMap::<_, Option<Vec<_>>>::new();
        for name in services {
            let ports = PortPlan::all(cluster, name, node_config);
            for (at, serving) in frontends_of(&ports, Protocol::Tcp) {
                frontends.entry(at).or_default().get_or_insert_default().extend(serving.iter());
            }
        }
        Sweep::new(Protocol::Tcp, frontends, node_config)
    }

    pub fn is_empty(&self) -> bool {
        self.frontends.is_empty()
    }

    /// Keeps the flows to the endpoints that a Service now has. Call it before they are written.
    pub fn spare(&self, cluster: &Cluster, service: &Name, node_config: &NodeConfig) {
        let ports = PortPlan::all(cluster, service, node_config);
        for (at, serving) in frontends_of(&ports, self.protocol) {
            if self.frontends.contains_key(&at) {
                self.spared().extend(serving.iter().map(|endpoint| (at, *endpoint)));
            }
        }
    }

    fn spared(&self) -> MutexGuard<'_, BTreeSet<(Destination, SocketAddr)>> {
        self.spared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A node port also answers at an address that no interface has, if `has_local_route` holds for it.
    pub fn is_stale(&self, flow: Flow, has_local_route: &dyn Fn(IpAddr) -> bool) -> bool {
        // An established TCP connection is kept, even if its endpoint has left the Service.
        if self.protocol == Protocol::Tcp && flow.is_answered {
            return false;
        }

        let (ip, port) = (flow.sent_to.ip(), flow.sent_to.port());
        let node_port = || {
            let found = self.frontends.get_key_value(&(None, port));
            found.filter(|_| self.node_config.is_local(ip) || has_local_route(ip))
        };
        let Some((at, serving)) =
            self.frontends.get_key_value(&(Some(ip), port)).or_else(node_port)
        else {
            return false;
        };
        let was_stale = match serving {
            Some(serving) => !serving.contains(&flow.leads_to),
            None => flow.leads_to != flow.sent_to,
        };
        was_stale && !self.spared().contains(&(*at, flow.leads_to))
    }
}

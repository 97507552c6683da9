//! Failover in virtual time: a site of four nodes whose pods answer clients and probes, or do not.
//! Clients go where the fake kernel's rules send them. `episodes.rs` has what goes wrong, and
//! `invariants.rs` what must hold meanwhile.

mod episodes;
mod invariants;
mod network;

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use control::Event;
use model::failover::PodAddress;
use model::net::{Family, Protocol};
use model::objects::*;

use crate::World;
use crate::api::{cluster_ip, name};

pub use episodes::play;

const NODES: [&str; 4] = ["node1", "b", "c", "d"];
const PORT: u16 = 8080;

/// Each Service's number and kind, and the nodes of its pods. The first of [`NODES`] is ours.
const SERVICES: [(u8, Kind, &[usize]); 8] = [
    (30, Kind::Plain, &[0, 1, 2, 3]),
    (31, Kind::Plain, &[1, 2]),
    (32, Kind::Local, &[0, 0, 3]),
    (33, Kind::DeniesTheNode, &[0, 1]),
    (34, Kind::DeniesSomeClients, &[0, 3]),
    (35, Kind::OneWayUdp, &[0, 2]),
    (36, Kind::Idle, &[0, 1, 2, 3]),
    (37, Kind::Plain, &[0]),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Plain,
    Local,
    /// The NetworkPolicies hold for the pods of other nodes.
    DeniesTheNode,
    DeniesSomeClients,
    OneWayUdp,
    /// It has no clients.
    Idle,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Condition {
    Working,
    /// A new NetworkPolicy drops this node's probes.
    Guarded,
    BacklogFull,
    PortClosed,
    Dead,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Path {
    Good,
    /// A round trip takes 600 ms, and a twentieth of the packets is lost.
    Slow,
    Dead,
    NoRoute,
}

struct Pod {
    /// An index into [`SERVICES`].
    service: usize,
    node: usize,
    uid: String,
    ip: IpAddr,
    condition: Condition,
    /// What the API server says, and since when the proxy must have acted on that.
    listed: (IpAddr, bool),
    listed_at: Instant,
    /// Whether it is listed as unready only because the control plane has lost the site.
    is_given_up: bool,
    /// When it was last unable to serve a client of this node, and since when it has been.
    failed_at: Option<Instant>,
    failing_since: Option<Instant>,
    has_answered_a_probe: bool,
}

impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (service, node) = (SERVICES[self.service].0, NODES[self.node]);
        write!(f, "{} of s{service} on {node}, {:?}", self.ip, self.condition)
    }
}

pub struct Site {
    family: Family,
    pods: Vec<Pod>,
    paths: [Path; NODES.len()],
    /// A pod of no Service that has got another's old address, and since when.
    stranger: Option<(IpAddr, Instant)>,
    has_clients: bool,
    /// Where the rules send each Service's clients, and how often that has changed.
    rules: [BTreeSet<SocketAddr>; SERVICES.len()],
    rule_changes: [usize; SERVICES.len()],
    /// What the proxy is to be told, and when.
    events: Vec<(Instant, Event)>,
    network: network::State,
    /// When the proxy last started, and since when it has had every chance to hear the API server.
    started_at: Instant,
    link_up_since: Option<Instant>,
}

fn protocol_of(kind: Kind) -> Protocol {
    if kind == Kind::OneWayUdp { Protocol::Udp } else { Protocol::Tcp }
}

impl Site {
    fn new(family: Family, now: Instant) -> Site {
        let mut pods = Vec::new();
        for (service, (_, _, nodes)) in SERVICES.iter().enumerate() {
            for &node in *nodes {
                let ip = pod_ip(family, node, pods.len());
                pods.push(Pod {
                    service,
                    node,
                    uid: format!("pod-{}", pods.len()),
                    ip,
                    condition: Condition::Working,
                    listed: (ip, true),
                    listed_at: now,
                    is_given_up: false,
                    failed_at: None,
                    failing_since: None,
                    has_answered_a_probe: false,
                });
            }
        }
        Site {
            family,
            pods,
            paths: [Path::Good; NODES.len()],
            stranger: None,
            has_clients: true,
            rules: Default::default(),
            rule_changes: Default::default(),
            events: Vec::new(),
            network: Default::default(),
            started_at: now,
            link_up_since: Some(now),
        }
    }

    /// Writes every Service and slice that has changed, as the controllers would.
    fn publish(&self, world: &World) {
        for (index, &(number, kind, _)) in SERVICES.iter().enumerate() {
            let protocol = protocol_of(kind);
            let service = Service {
                name: name(number),
                cluster_ips: [cluster_ip(number, self.family).ip()].into(),
                ports: [ServicePort { name: "".into(), protocol, port: 80, node_port: None }]
                    .into(),
                internal_policy: if kind == Kind::Local { Policy::Local } else { Policy::Cluster },
                ..Service::default()
            };
            let endpoint = |pod: &Pod| Endpoint {
                ip: pod.listed.0,
                ready: pod.listed.1,
                serving: pod.listed.1,
                terminating: false,
                node: Some(NODES[pod.node].into()),
                hints: None,
                pod: PodId::of(&pod.uid),
            };
            let group = Group {
                ports: [SlicePort { name: "".into(), protocol, port: PORT }].into(),
                endpoints: self
                    .pods
                    .iter()
                    .filter(|it| it.service == index)
                    .map(endpoint)
                    .collect(),
            };
            let (name, groups) = (name(number), [group].into());
            let slice = Slice { name: name.clone(), service: name, groups, triggered_at: None };
            for object in [Object::Service(service.into()), Object::Slice(slice.into())] {
                world.server.borrow_mut().apply(object);
            }
        }
    }

    /// What libcni's cache holds.
    fn pod_addresses(&self) -> Vec<PodAddress> {
        let address =
            |uid: &str, ip| Some(PodAddress { pod: Some(PodId::of(uid)?), ip, is_primary: true });
        let local = self.pods.iter().filter(|pod| pod.node == 0);
        let stranger = self.stranger.and_then(|(ip, _)| address("stranger", ip));
        local.filter_map(|pod| address(&pod.uid, pod.ip)).chain(stranger).collect()
    }

    pub fn proxy_started(&mut self, now: Instant) {
        (self.events, self.network, self.started_at) = (Vec::new(), Default::default(), now);
    }

    pub fn next_event(&mut self, world: &World) -> Option<Event> {
        let due = self.events.iter().position(|(at, _)| world.clock.has_come(*at))?;
        Some(self.events.remove(due).1)
    }
}

fn pod_ip(family: Family, node: usize, host: usize) -> IpAddr {
    family.address(
        family.pick(0x0af4_1000, (0xfd44 << 112) + 0x1000) + ((node << 8) + host + 2) as u128,
    )
}

//! What this node has found out for itself about endpoints, beyond what the API server says.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::objects::{Endpoint, Name, PodId};

/// One thing that is known of the endpoints that have this address and pod.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Finding {
    pub ip: IpAddr,
    pub pod: Option<PodId>,
    pub fact: Fact,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Fact {
    /// This port does not answer.
    LeftOut(u16, Symptom),
    /// In this Service, the endpoint may be unready only because the control plane lost the site.
    Held(Name),
    /// Another pod of this node has the address now.
    Reassigned,
    /// The pod has a new address, at which this port answers.
    Moved(u16, IpAddr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Symptom {
    Silence,
    NoRoute,
    /// The endpoint has never answered a probe, but all of its node that did have gone silent.
    NodeSilence,
    /// The address is silent, and its pod has another one.
    OldAddress,
    /// The port resets connections. That says nothing about UDP.
    Refusal,
}

impl Symptom {
    pub fn describe(self) -> &'static str {
        match self {
            Symptom::Silence => "it does not answer",
            Symptom::NoRoute => "this node has no route to it",
            Symptom::NodeSilence => "its node does not answer",
            Symptom::OldAddress => "its pod has a new address",
            Symptom::Refusal => "it refuses connections",
        }
    }
}

/// The findings about `endpoint` in a sorted list.
pub(crate) fn facts_about<'a>(
    endpoint: &'a Endpoint,
    findings: &'a [Finding],
) -> impl Iterator<Item = &'a Fact> {
    let rest = &findings[findings.partition_point(|it| it.ip < endpoint.ip)..];
    let same_address = rest.iter().take_while(|it| it.ip == endpoint.ip && endpoint.node.is_some());
    same_address.filter(|it| it.pod == endpoint.pod).map(|it| &it.fact)
}

/// What failover keeps in the snapshot. As with objects, no field may be renamed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Memo {
    /// The endpoint has answered a probe, with an accept or else with a reset.
    Answered {
        ip: IpAddr,
        port: u16,
        pod: Option<PodId>,
        accepted: bool,
    },
    Held(Box<Held>),
}

/// An endpoint that the control plane may have given up only because it had lost this site.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Held {
    pub service: Name,
    pub ip: IpAddr,
    pub pod: Option<PodId>,
    /// A pod of this node does not keep its address through a reboot.
    #[serde(default)]
    pub is_local: bool,
}

/// What conntrack showed of a flow that was translated to `endpoint`.
#[derive(Clone, Copy, Debug)]
pub struct Sighting {
    pub endpoint: SocketAddr,
    pub is_tcp: bool,
    /// The flow began no earlier than this.
    pub began: Instant,
    /// How old the flow was at least when it was looked at.
    pub age: Duration,
    /// A flow that was reset at once counts as unanswered.
    pub is_answered: bool,
}

/// A flow is looked at when it is this old, and if it is unanswered then, once more.
pub const LOOKS: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(1)];

/// A round of TCP probes from this node. They are sent in the first half of the window. From the
/// second try on, a port that should be closed is probed too.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Round {
    pub to: SocketAddr,
    pub tries: u32,
    pub window: Duration,
    /// If not, a reset ends the round as an accept does.
    pub wants_accept: bool,
}

/// The best that the probes of a round met, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reply {
    Silence,
    /// An ICMP error came back, or the neighbour is gone.
    Unreachable,
    /// This node has none, so nothing was sent.
    NoRoute,
    /// The port is silent, but the address resets a closed one. A full backlog looks like this.
    Busy,
    Reset,
    Accepted,
}

#[derive(Clone, Copy, Debug)]
pub struct RoundResult {
    pub reply: Reply,
    /// How long the reply took.
    pub round_trip: Duration,
    pub next_hop: NextHop,
}

/// A hash of a route's interface and gateway. The default stands for no route.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct NextHop(pub u16);

/// One address of a running pod of this node, as the container runtime has recorded it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodAddress {
    /// `None` if the API server knows the pod by another UID, or the record has none.
    pub pod: Option<PodId>,
    pub ip: IpAddr,
    /// Whether it is on the pod's first interface, whose addresses Services use.
    pub is_primary: bool,
}

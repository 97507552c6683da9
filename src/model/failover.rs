//! What this node has found out for itself about endpoints, beyond what the API server says.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::objects::{Name, PodId};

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

/// An endpoint that the control plane gave up only because it had lost this site.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Held {
    pub service: Name,
    pub ip: IpAddr,
    pub pod: Option<PodId>,
}

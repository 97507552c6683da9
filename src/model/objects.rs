//! The fields of each API object that a proxy needs.
//!
//! The snapshot stores these types as they serialise: a new field needs a default, and no field
//! may be renamed.

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::net::Protocol;
use crate::source::{Content, Item};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum Kind {
    Service,
    /// An EndpointSlice or, on old clusters, an Endpoints object.
    #[strum(to_string = "EndpointSlice")]
    Slice,
    Node,
    #[strum(to_string = "ServiceCIDR")]
    ServiceCidr,
}

impl Kind {
    pub const ALL: [Kind; 4] = [Kind::Service, Kind::Slice, Kind::Node, Kind::ServiceCidr];
    /// ServiceCIDRs seldom change, and are only listed now and then.
    pub const WATCHED: [Kind; 3] = [Kind::Service, Kind::Slice, Kind::Node];
}

/// `namespace/name`, or the bare name of a Node or a ServiceCIDR.
pub type Name = Arc<str>;

pub fn split_name(name: &str) -> (&str, &str) {
    name.split_once('/').unwrap_or(("", name))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Object {
    Service(Arc<Service>),
    Slice(Arc<Slice>),
    Node(Arc<Node>),
    ServiceCidr(Arc<ServiceCidr>),
}

impl Object {
    pub fn into_item(self) -> Item {
        let (kind, name) = match &self {
            Object::Service(service) => (Kind::Service, service.name.clone()),
            Object::Slice(slice) => (Kind::Slice, slice.name.clone()),
            Object::Node(node) => (Kind::Node, node.name.clone()),
            Object::ServiceCidr(range) => (Kind::ServiceCidr, range.name.clone()),
        };
        Item { kind, name, content: Content::Object(self), warning: None }
    }

    /// Whether rules that are made from this version may serve something that `new` does not.
    pub fn is_withdrawn_by(&self, new: Option<&Object>) -> bool {
        match (self, new) {
            (Object::Slice(old), Some(Object::Slice(new))) => !old.is_part_of(new),
            (Object::Node(old), Some(Object::Node(new))) => old.addresses != new.addresses,
            (Object::Node(_), None) => false,
            _ => new != Some(self),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Service {
    pub name: Name,
    /// There is at most one ClusterIP for each family.
    pub cluster_ips: Box<[IpAddr]>,
    pub ports: Box<[ServicePort]>,
    pub external_ips: Box<[IpAddr]>,
    pub load_balancer_ips: Box<[IpAddr]>,
    /// The clients that may use the load-balancer addresses. `None` allows all; empty allows none.
    pub source_ranges: Option<Box<[IpNet]>>,
    pub internal_policy: Policy,
    pub external_policy: Policy,
    pub health_check_port: Option<u16>,
    pub affinity_seconds: Option<u32>,
    /// It has the label `service.kubernetes.io/headless`, for which some kube-proxies ignore it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_labelled_headless: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Policy {
    #[default]
    Cluster,
    Local,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServicePort {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slice {
    pub name: Name,
    pub service: Name,
    /// An EndpointSlice has one group; an Endpoints object has one for each subset.
    pub groups: Box<[Group]>,
    /// When the change behind this version happened, in seconds since 1970.
    #[serde(skip)]
    pub triggered_at: Option<f64>,
}

impl Slice {
    /// Whether `other` has every endpoint of this slice. One that is unready may be held, so it must be
    /// there too, in any state. To be quick this expects them in the same order, and otherwise says no.
    fn is_part_of(&self, other: &Slice) -> bool {
        let stands_for = |old: &Endpoint, new: &Endpoint| {
            old == new || (!old.ready && !old.serving && (old.ip, old.pod) == (new.ip, new.pod))
        };
        let is_kept = |(old, new): (&Group, &Group)| {
            let mut rest = new.endpoints.iter();
            old.ports == new.ports
                && old.endpoints.iter().all(|it| rest.any(|new| stands_for(it, new)))
        };
        self.service == other.service
            && self.groups.len() <= other.groups.len()
            && self.groups.iter().zip(&other.groups).all(is_kept)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub ports: Box<[SlicePort]>,
    pub endpoints: Box<[Endpoint]>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlicePort {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub ip: IpAddr,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    pub node: Option<Name>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hints: Option<Box<Hints>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<PodId>,
}

/// A hash of a pod's UID, which tells it from a later pod at the same address. It is short enough to
/// cost an [`Endpoint`] no memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PodId(NonZeroU32);

impl PodId {
    pub fn of(uid: &str) -> Option<PodId> {
        (!uid.is_empty()).then(|| PodId(short_hash(uid)))
    }
}

/// FNV-1a. The snapshot stores its results, so it must never change.
pub fn short_hash(text: &str) -> NonZeroU32 {
    let step = |hash: u32, byte: u8| (hash ^ u32::from(byte)).wrapping_mul(16_777_619);
    NonZeroU32::new(text.bytes().fold(2_166_136_261, step)).unwrap_or(NonZeroU32::MIN)
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hints {
    pub nodes: Box<[Name]>,
    pub zones: Box<[Name]>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Node {
    pub name: Name,
    /// Internal addresses first, then external ones.
    pub addresses: Box<[IpAddr]>,
    pub pod_cidrs: Box<[IpNet]>,
    pub zone: Option<Name>,
    /// The Node is being deleted, so load balancers should stop using it.
    pub leaving: bool,
    pub readiness: Option<Readiness>,
    /// The Node no longer exists. The other fields are those that it last had.
    pub is_deleted: bool,
}

impl Node {
    /// What is known once `next` has replaced this version, or with `None` the Node was deleted.
    /// The machine is still the same. When kubelet registers it again, its addresses and pod ranges
    /// may be filled in only later.
    pub fn followed_by(&self, next: Option<&Node>) -> Node {
        let Some(mut next) = next.cloned() else {
            return Node { leaving: false, is_deleted: true, ..self.clone() };
        };
        if next.addresses.is_empty() {
            next.addresses = self.addresses.clone();
        }
        if next.pod_cidrs.is_empty() {
            next.pod_cidrs = self.pod_cidrs.clone();
        }
        next
    }
}

/// A Node's Ready condition.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Readiness {
    /// `None` stands for Unknown, which means that the control plane has lost the node.
    pub is_ready: Option<bool>,
    /// When it last changed, in seconds since 1970.
    pub since: u64,
}

/// The ranges from which ClusterIPs are allocated.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServiceCidr {
    pub name: Name,
    pub cidrs: Box<[IpNet]>,
}

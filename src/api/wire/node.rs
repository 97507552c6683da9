//! Parses Nodes.

use model::objects::{Node, Object, Readiness};
use serde::Deserialize;

use super::fields::{List, Metadata, Nullable, Text};
use super::{Parsed, Parser, full_name};
use crate::api::Resource;
use crate::clock;
use crate::document::parse_switch;

const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a Node")]
struct Wire {
    metadata: Nullable<Metadata>,
    spec: Nullable<Spec>,
    status: Nullable<NodeStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(rename = "podCIDR")]
    pod_cidr: Text,
    #[serde(rename = "podCIDRs")]
    pod_cidrs: List<Text>,
    taints: List<Nullable<Taint>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Taint {
    key: Text,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeStatus {
    addresses: List<Nullable<Address>>,
    conditions: List<Nullable<Condition>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    r#type: Text,
    status: Text,
    last_transition_time: Text,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Address {
    r#type: Text,
    address: Text,
}

pub(super) fn parse(parser: &mut Parser, json: &[u8]) -> Parsed {
    let Wire { metadata, spec, status } = serde_json::from_slice(json)?;
    let of_type = |wanted| status.addresses.iter().filter(move |entry| &*entry.r#type == wanted);
    let pod_cidrs = match spec.pod_cidrs.is_empty() && !spec.pod_cidr.is_empty() {
        true => std::slice::from_ref(&spec.pod_cidr),
        false => &spec.pod_cidrs,
    };
    let node = Node {
        name: full_name(Resource::Nodes, "", &metadata.name),
        addresses: (of_type("InternalIP").chain(of_type("ExternalIP")))
            .filter_map(|entry| parser.address("address", &entry.address))
            .collect(),
        pod_cidrs: pod_cidrs.iter().filter_map(|text| parser.range("podCIDR", text)).collect(),
        zone: parser.intern(&metadata.labels.zone),
        leaving: !metadata.deletion_timestamp.is_empty()
            || spec.taints.iter().any(|taint| &*taint.key == AUTOSCALER_TAINT),
        is_deleted: false,
        readiness: status.conditions.iter().find(|it| &*it.r#type == "Ready").map(|ready| {
            Readiness {
                is_ready: parse_switch(&ready.status),
                since: clock::parse_rfc3339(&ready.last_transition_time).unwrap_or_default() as u64,
            }
        }),
    };
    Ok((metadata.0, Ok(Some(Object::Node(node.into())))))
}

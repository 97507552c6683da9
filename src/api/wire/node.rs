//! Parses Nodes.

use model::objects::{Node, Object};
use serde::Deserialize;

use super::fields::{List, Metadata, Nullable, Text};
use super::{Parsed, Parser, full_name};
use crate::api::Resource;

const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"), expecting = "a Node")]
struct Wire<'a> {
    metadata: Nullable<Metadata<'a>>,
    spec: Nullable<Spec<'a>>,
    status: Nullable<NodeStatus<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Spec<'a> {
    #[serde(rename = "podCIDR")]
    pod_cidr: Text<'a>,
    #[serde(rename = "podCIDRs")]
    pod_cidrs: List<Text<'a>>,
    taints: List<Nullable<Taint<'a>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Taint<'a> {
    key: Text<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct NodeStatus<'a> {
    addresses: List<Nullable<Address<'a>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Address<'a> {
    r#type: Text<'a>,
    address: Text<'a>,
}

pub(super) fn parse<'a>(parser: &mut Parser, json: &'a [u8]) -> Parsed<'a> {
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
    };
    Ok((metadata.0, Ok(Some(Object::Node(node.into())))))
}

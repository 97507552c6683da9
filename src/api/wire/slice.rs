//! Parses EndpointSlices, and the Endpoints objects of old clusters.

use model::net::Family;
use model::objects::{Endpoint, Group, Hints, Object, PodId, Slice, SlicePort};
use serde::Deserialize;

use super::fields::{List, Metadata, Nullable, Port, Text};
use super::{Parsed, Parser, ValidationError, full_name};
use crate::api::Resource;
use crate::clock;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "a slice")]
struct WireSlice {
    metadata: Nullable<Metadata>,
    address_type: Text,
    ports: List<Nullable<Port>>,
    endpoints: List<Nullable<WireEndpoint>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "an endpoint")]
struct WireEndpoint {
    addresses: List<Text>,
    conditions: Nullable<Conditions>,
    node_name: Text,
    hints: Option<WireHints>,
    target_ref: Nullable<Reference>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reference {
    uid: Text,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Conditions {
    ready: Text,
    serving: Text,
    terminating: Text,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireHints {
    for_nodes: List<Nullable<Named>>,
    for_zones: List<Nullable<Named>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Named {
    name: Text,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an Endpoints object")]
struct WireEndpoints {
    metadata: Nullable<Metadata>,
    subsets: List<Nullable<Subset>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "a subset")]
struct Subset {
    addresses: List<Nullable<Address>>,
    not_ready_addresses: List<Nullable<Address>>,
    ports: List<Nullable<Port>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "an address")]
struct Address {
    ip: Text,
    node_name: Text,
    target_ref: Nullable<Reference>,
}

pub(super) fn parse(parser: &mut Parser, json: &[u8]) -> Parsed {
    let wire: WireSlice = serde_json::from_slice(json)?;
    let slice = convert(parser, &wire);
    Ok((wire.metadata.0, slice))
}

fn convert(parser: &mut Parser, wire: &WireSlice) -> Result<Option<Object>, ValidationError> {
    let labels = &wire.metadata.labels;
    if labels.service_name.is_empty() || labels.headless.0 {
        return Ok(None);
    }
    let family = match wire.address_type.trim().to_ascii_lowercase().as_str() {
        "ipv4" => Some(Family::V4),
        "ipv6" => Some(Family::V6),
        // A hand-written slice may omit `addressType`. Addresses of both families are then
        // accepted.
        "" => None,
        "fqdn" => return Ok(None),
        other => return Ok(parser.or_skip("addressType", other, "IPv4 or IPv6", None)),
    };
    let mut endpoints = Vec::with_capacity(wire.endpoints.len());
    for endpoint in wire.endpoints.iter() {
        let Some(text) = endpoint.addresses.first() else { continue };
        let Some(ip) = parser.address("endpoint", text) else { continue };
        if family.is_some_and(|family| !family.holds(ip)) {
            parser.warn(|| format!("skipping endpoint {ip}: not of the slice's addressType"));
            continue;
        }
        endpoints.push(Endpoint {
            ip,
            ready: endpoint.conditions.ready.condition(true)?,
            serving: endpoint.conditions.serving.condition(true)?,
            terminating: endpoint.conditions.terminating.condition(false)?,
            node: parser.intern(&endpoint.node_name),
            pod: PodId::of(&endpoint.target_ref.uid),
            hints: endpoint.hints.as_ref().map(|hints| {
                let mut names = |list: &[Nullable<Named>]| {
                    list.iter().filter_map(|hint| parser.intern(&hint.name)).collect()
                };
                Box::new(Hints { nodes: names(&hints.for_nodes), zones: names(&hints.for_zones) })
            }),
        });
    }
    let group = Group { ports: ports(parser, &wire.ports), endpoints: endpoints.into() };
    Ok(Some(slice(Resource::EndpointSlices, &wire.metadata, &labels.service_name, [group].into())))
}

pub(super) fn parse_endpoints(parser: &mut Parser, json: &[u8]) -> Parsed {
    let wire: WireEndpoints = serde_json::from_slice(json)?;
    let groups = wire.subsets.iter().map(|subset| {
        let ready = subset.addresses.iter().map(|address| (address, true));
        let unready = subset.not_ready_addresses.iter().map(|address| (address, false));
        let endpoints = ready.chain(unready).filter_map(|(address, ready)| {
            let (ip, node) =
                (parser.address("endpoint", &address.ip)?, parser.intern(&address.node_name));
            let (pod, hints) = (PodId::of(&address.target_ref.uid), None);
            Some(Endpoint { ip, ready, serving: ready, terminating: false, node, hints, pod })
        });
        Group { endpoints: endpoints.collect(), ports: ports(parser, &subset.ports) }
    });
    let metadata = wire.metadata.0;
    let slice = (!metadata.labels.headless.0 && !wire.subsets.is_empty())
        .then(|| slice(Resource::Endpoints, &metadata, &metadata.name, groups.collect()));
    Ok((metadata, Ok(slice)))
}

fn slice(resource: Resource, metadata: &Metadata, service: &str, groups: Box<[Group]>) -> Object {
    let slice = Slice {
        name: full_name(resource, &metadata.namespace, &metadata.name),
        service: full_name(Resource::Services, &metadata.namespace, service),
        groups,
        triggered_at: clock::parse_rfc3339(&metadata.annotations.trigger_time),
    };
    Object::Slice(slice.into())
}

fn ports(parser: &mut Parser, ports: &[Nullable<Port>]) -> Box<[SlicePort]> {
    parser.ports(ports, |wire| {
        let (name, protocol) = (wire.name.trim().into(), wire.protocol.protocol()?);
        Ok(wire.port.port("port")?.map(|port| SlicePort { name, protocol, port }))
    })
}

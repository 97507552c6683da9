//! Parses Services.

use std::net::IpAddr;

use model::net::{self, Family};
use model::objects::{Object, Policy, Service, ServicePort};
use serde::Deserialize;

use super::fields::{List, Metadata, Nullable, Port, Text};
use super::{Parsed, Parser, ValidationError, full_name};
use crate::api::Resource;
use crate::document::parse_integer;

const DEFAULT_AFFINITY_SECONDS: u32 = 10_800;

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a Service")]
struct Wire {
    metadata: Nullable<Metadata>,
    spec: Nullable<Spec>,
    status: Nullable<ServiceStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "a spec")]
struct Spec {
    r#type: Text,
    #[serde(rename = "clusterIP")]
    cluster_ip: Text,
    #[serde(rename = "clusterIPs")]
    cluster_ips: List<Text>,
    #[serde(rename = "externalIPs")]
    external_ips: List<Text>,
    ports: List<Nullable<Port>>,
    load_balancer_source_ranges: List<Text>,
    internal_traffic_policy: Text,
    external_traffic_policy: Text,
    health_check_node_port: Text,
    session_affinity: Text,
    session_affinity_config: Nullable<AffinityConfig>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AffinityConfig {
    #[serde(rename = "clientIP")]
    client_ip: Nullable<ClientIp>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClientIp {
    timeout_seconds: Text,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ServiceStatus {
    load_balancer: Nullable<LoadBalancer>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct LoadBalancer {
    ingress: List<Nullable<Ingress>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Ingress {
    ip: Text,
    ip_mode: Text,
}

pub(super) fn parse(parser: &mut Parser, json: &[u8]) -> Parsed {
    let wire: Wire = serde_json::from_slice(json)?;
    let service = convert(parser, &wire).map(|service| service.map(|s| Object::Service(s.into())));
    Ok((wire.metadata.0, service))
}

fn convert(parser: &mut Parser, wire: &Wire) -> Result<Option<Service>, ValidationError> {
    let (metadata, spec) = (&wire.metadata, &wire.spec);
    let opted_out = metadata.labels.proxy_name.0;
    if opted_out || spec.r#type.trim() == "ExternalName" {
        return Ok(None);
    }
    let Some(cluster_ips) = cluster_ips(parser, spec)? else { return Ok(None) };

    let external_ips: Box<[_]> =
        spec.external_ips.iter().filter_map(|ip| parser.address("external IP", ip)).collect();
    let is_balancer = spec.r#type.trim() == "LoadBalancer";
    let ports = ports(parser, spec);
    let is_external = is_balancer
        || spec.r#type.trim() == "NodePort"
        || !external_ips.is_empty()
        || ports.iter().any(|port| port.node_port.is_some());
    let external_policy = match is_external {
        true => policy(parser, "externalTrafficPolicy", &spec.external_traffic_policy),
        false => Policy::Cluster,
    };
    let ranges = &spec.load_balancer_source_ranges;
    Ok(Some(Service {
        name: full_name(Resource::Services, &metadata.namespace, &metadata.name),
        cluster_ips,
        ports,
        external_ips,
        load_balancer_ips: (wire.status.load_balancer.ingress.iter())
            .filter(|ingress| {
                !ingress.ip.is_empty() && matches!(ingress.ip_mode.trim(), "" | "VIP")
            })
            .filter_map(|ingress| parser.address("load-balancer IP", &ingress.ip))
            .collect(),
        source_ranges: (!ranges.is_empty())
            .then(|| ranges.iter().filter_map(|text| parser.range("source range", text)).collect()),
        internal_policy: policy(parser, "internalTrafficPolicy", &spec.internal_traffic_policy),
        external_policy,
        health_check_port: match is_balancer && external_policy == Policy::Local {
            true => spec.health_check_node_port.port("healthCheckNodePort")?,
            false => None,
        },
        affinity_seconds: affinity_seconds(parser, spec)?,
        is_labelled_headless: metadata.labels.headless.0,
    }))
}

/// The first cluster IP of each family, or `None` if the Service is headless or has none.
fn cluster_ips(parser: &mut Parser, spec: &Spec) -> Result<Option<Box<[IpAddr]>>, ValidationError> {
    let mut ips: Vec<IpAddr> = Vec::new();
    for text in spec.cluster_ips.iter().chain([&spec.cluster_ip]).map(|text| text.trim()) {
        match (text, net::parse_ip(text)) {
            ("", _) => {}
            ("None", _) => return Ok(None),
            (_, Some(ip)) if Family::of(ip).first(&ips).is_some() => {}
            (_, Some(ip)) => ips.push(ip),
            (_, None) => {
                return Err(ValidationError::BadValue("clusterIP", text.into(), "an IP address"));
            }
        }
    }
    if ips.is_empty() {
        parser.warn(|| "not served: it has no clusterIP".into());
        return Ok(None);
    }
    Ok(Some(ips.into()))
}

fn ports(parser: &mut Parser, spec: &Spec) -> Box<[ServicePort]> {
    let mut seen = std::collections::BTreeSet::new();
    parser.ports(&spec.ports, |wire| {
        let port = ServicePort {
            name: wire.name.trim().into(),
            protocol: wire.protocol.protocol()?,
            port: wire.port.port("port")?.ok_or(ValidationError::NoPortNumber)?,
            node_port: wire.node_port.port("nodePort")?,
        };
        let is_new = seen.insert((port.name.clone(), port.protocol));
        if is_new { Ok(Some(port)) } else { Err(ValidationError::RepeatedPort) }
    })
}

fn policy(parser: &mut Parser, field: &str, text: &str) -> Policy {
    let known = match text.trim() {
        "" | "Cluster" => Some(Policy::Cluster),
        "Local" => Some(Policy::Local),
        _ => None,
    };
    parser.or_skip(field, text, "Cluster or Local", known).unwrap_or_default()
}

fn affinity_seconds(parser: &mut Parser, spec: &Spec) -> Result<Option<u32>, ValidationError> {
    match spec.session_affinity.trim() {
        "" | "None" => return Ok(None),
        "ClientIP" => {}
        other => return Ok(parser.or_skip("sessionAffinity", other, "None or ClientIP", None)),
    }
    let text = spec.session_affinity_config.client_ip.timeout_seconds.trim();
    match if text.is_empty() { Some(0) } else { parse_integer(text) } {
        Some(0) => Ok(Some(DEFAULT_AFFINITY_SECONDS)),
        Some(seconds @ 1..=86_400) => Ok(Some(seconds as u32)),
        _ => Err(ValidationError::BadValue("timeoutSeconds", text.into(), "between 1 and 86400")),
    }
}

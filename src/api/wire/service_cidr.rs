//! Parses ServiceCIDRs.

use model::objects::{Object, ServiceCidr};
use serde::Deserialize;

use super::fields::{List, Metadata, Nullable, Text};
use super::{Parsed, Parser, full_name};
use crate::api::Resource;

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a ServiceCIDR")]
struct Wire {
    metadata: Nullable<Metadata>,
    spec: Nullable<Spec>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    cidrs: List<Text>,
}

pub(super) fn parse(parser: &mut Parser, json: &[u8]) -> Parsed {
    let Wire { metadata, spec } = serde_json::from_slice(json)?;
    let name = full_name(Resource::ServiceCidrs, "", &metadata.name);
    // The API allows one range for each family.
    let cidrs = spec.cidrs.iter().take(2).filter_map(|text| parser.range("cidrs", text)).collect();
    Ok((metadata.0, Ok(Some(Object::ServiceCidr(ServiceCidr { name, cidrs }.into())))))
}

//! Parses one API object's JSON into the model's type, and applies the API's defaults.
//!
//! Only the fields that the proxy uses are read. An invalid port or address is skipped with a
//! warning. An invalid object is reported as unreadable, and affects no other object.

mod error;
mod fields;
mod node;
mod service;
mod service_cidr;
mod slice;

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use model::net;
use model::objects::{Name, Object};
use model::source::{Content, Item};

use super::{Resource, stream};
use crate::document::Scanner;
use error::ValidationError;
use fields::{Metadata, Nullable, Port, Text};

/// Node and zone names repeat in every slice, so up to this many are interned to save memory.
const MAX_INTERNED_NAMES: usize = 8192;
const MAX_NAME_BYTES: usize = 253;
/// A parsed value can take a hundred times the memory of its text. An API server stores no object with
/// a third of this many.
const MAX_VALUES: usize = 400_000;

#[derive(Default)]
pub struct Parser {
    interned_names: BTreeSet<Name>,
    warning: Option<String>,
}

/// An object's metadata, and the parsed object. The object is `None` if the proxy should ignore it.
type Parsed = serde_json::Result<(Metadata, Result<Option<Object>, ValidationError>)>;

impl Parser {
    pub fn parse(&mut self, resource: Resource, json: &[u8]) -> Item {
        let mut scanner = Scanner::default();
        if json.len() > MAX_VALUES
            && scanner.find_end(json).is_some()
            && scanner.commas > MAX_VALUES
        {
            return unreadable(resource, json, &format!("it has over {MAX_VALUES} values"));
        }
        let parsed = match resource {
            Resource::Services => service::parse(self, json),
            Resource::EndpointSlices => slice::parse(self, json),
            Resource::Endpoints => slice::parse_endpoints(self, json),
            Resource::Nodes => node::parse(self, json),
            Resource::ServiceCidrs => service_cidr::parse(self, json),
        };
        let warning = self.warning.take();
        let (metadata, object) = match parsed {
            Ok(parsed) => parsed,
            Err(error) => return unreadable(resource, json, &without_position(&error)),
        };
        match check_name(&metadata).and(object) {
            Ok(Some(object)) => Item { warning, ..object.into_item() },
            Ok(None) => {
                let name = full_name(resource, &metadata.namespace, &metadata.name);
                Item { kind: resource.kind(), name, content: Content::Ignored, warning }
            }
            Err(cause) => unreadable(resource, json, &cause.to_string()),
        }
    }

    /// Records a warning about the object being parsed. Only its first warning is kept.
    fn warn(&mut self, warning: impl FnOnce() -> String) {
        self.warning.get_or_insert_with(warning);
    }

    fn intern(&mut self, name: &str) -> Option<Name> {
        if name.is_empty() {
            return None;
        }
        if let Some(shared) = self.interned_names.get(name) {
            return Some(shared.clone());
        }
        if self.interned_names.len() == MAX_INTERNED_NAMES {
            self.interned_names.clear();
        }
        let name = Name::from(shorten(name, MAX_NAME_BYTES));
        self.interned_names.insert(name.clone());
        Some(name)
    }

    /// Converts each port, and skips an invalid one with a warning.
    fn ports<T>(
        &mut self,
        ports: &[Nullable<Port>],
        mut convert: impl FnMut(&Port) -> Result<Option<T>, ValidationError>,
    ) -> Box<[T]> {
        let usable = ports.iter().filter_map(|port| {
            let warn = |why: &ValidationError| {
                self.warn(|| format!("skipping port {:?}: {why}", shorten(&port.name, 64)))
            };
            convert(port).inspect_err(warn).ok()?
        });
        usable.collect()
    }

    fn address(&mut self, field: &str, text: &str) -> Option<IpAddr> {
        self.or_skip(field, text, "an IP address", net::parse_ip(text))
    }

    fn range(&mut self, field: &str, text: &str) -> Option<IpNet> {
        self.or_skip(field, text, "an address range", net::parse_cidr(text))
    }

    fn or_skip<T>(
        &mut self,
        field: &str,
        text: &str,
        expected: &str,
        value: Option<T>,
    ) -> Option<T> {
        if value.is_none() {
            self.warn(|| format!("skipping {field} {:?}: not {expected}", shorten(text, 64)));
        }
        value
    }
}

/// The item for an object that cannot be used. `json` may be truncated, so the name may be missing.
pub fn unreadable(resource: Resource, json: &[u8], cause: &str) -> Item {
    let name = metadata_field(json, "name");
    let name = if name.is_empty() { "(unnamed)" } else { &name };
    Item {
        kind: resource.kind(),
        name: full_name(resource, &metadata_field(json, "namespace"), name),
        content: Content::Unreadable,
        warning: Some(format!("not used: {}", shorten(cause, 200))),
    }
}

/// One field of an object's metadata, without parsing the rest. Empty if it cannot be found.
pub fn metadata_field(json: &[u8], name: &str) -> String {
    let value = stream::field(json, "metadata").and_then(|metadata| stream::field(metadata, name));
    serde_json::from_slice::<Text>(value.unwrap_or_default()).unwrap_or_default().to_owned()
}

fn full_name(resource: Resource, namespace: &str, name: &str) -> Name {
    let namespace = if namespace.is_empty() { "default" } else { namespace };
    let (namespace, name) = (shorten(namespace, MAX_NAME_BYTES), shorten(name, MAX_NAME_BYTES));
    match resource {
        Resource::Nodes | Resource::ServiceCidrs => name.into(),
        Resource::Services | Resource::EndpointSlices => [namespace, "/", name].concat().into(),
        // A file may hold an Endpoints object and an EndpointSlice of one name.
        Resource::Endpoints => [namespace, "/", name, " (Endpoints)"].concat().into(),
    }
}

/// Refuses names that would make `namespace/name:port` ambiguous, because chain names are hashes of
/// that text.
fn check_name(metadata: &Metadata) -> Result<(), ValidationError> {
    if metadata.name.is_empty() {
        return Err(ValidationError::NoName);
    }
    for part in [&metadata.namespace, &metadata.name] {
        if part.contains(['/', ':']) || part.len() > MAX_NAME_BYTES {
            return Err(ValidationError::AmbiguousName);
        }
    }
    Ok(())
}

pub(super) fn shorten(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

/// The error's message without its line and column. They refer to the converted JSON, and not to
/// the user's file.
fn without_position(error: &serde_json::Error) -> String {
    let message = error.to_string();
    message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause).to_owned()
}

//! The API resources that the proxy reads, and their URLs.

use std::fmt;

use model::Sort;
use model::objects::Kind;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::config::edit_distance;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resource {
    Services,
    EndpointSlices,
    Endpoints,
    Nodes,
    ServiceCidrs,
}

const KINDS: [(&str, Resource); 5] = [
    ("Service", Resource::Services),
    ("EndpointSlice", Resource::EndpointSlices),
    ("Endpoints", Resource::Endpoints),
    ("Node", Resource::Nodes),
    ("ServiceCIDR", Resource::ServiceCidrs),
];

#[derive(Debug, thiserror::Error)]
pub enum BadKind {
    #[error("unknown kind {0:?}; did you mean {1}?")]
    Misspelt(String, &'static str),
    #[error("{:?} cannot be the name of a kind", super::wire::shorten(.0, 64))]
    Impossible(String),
}

impl Resource {
    /// The resource to try first for a kind.
    pub fn of(kind: Kind) -> Resource {
        match kind {
            Kind::Service => Resource::Services,
            Kind::Slice => Resource::EndpointSlices,
            Kind::Node => Resource::Nodes,
            Kind::ServiceCidr => Resource::ServiceCidrs,
        }
    }

    /// The resource for an object's `kind`, or `None` if the proxy does not read that kind. A near
    /// miss of a known kind is an error, because a typo in a file would otherwise remove a Service
    /// silently.
    pub fn named(kind: &str) -> Result<Option<Resource>, BadKind> {
        if let Some((_, resource)) = KINDS.into_iter().find(|(name, _)| *name == kind) {
            return Ok(Some(resource));
        }
        let letters = |text: &str| {
            let mut letters = text.to_ascii_lowercase().into_bytes();
            letters.order();
            letters
        };
        let is_near = |name| edit_distance(kind, name) <= 1 || letters(kind) == letters(name);
        match KINDS.into_iter().find(|(name, _)| kind.len() < 32 && is_near(name)) {
            Some((name, _)) => Err(BadKind::Misspelt(kind.into(), name)),
            None if !kind.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') => {
                Err(BadKind::Impossible(kind.into()))
            }
            None => Ok(None),
        }
    }

    pub fn kind(self) -> Kind {
        match self {
            Resource::Services => Kind::Service,
            Resource::EndpointSlices | Resource::Endpoints => Kind::Slice,
            Resource::Nodes => Kind::Node,
            Resource::ServiceCidrs => Kind::ServiceCidr,
        }
    }

    pub fn path(self) -> String {
        let group = match self {
            Resource::EndpointSlices => "apis/discovery.k8s.io/v1",
            Resource::ServiceCidrs => "apis/networking.k8s.io/v1",
            _ => "api/v1",
        };
        format!("/{group}/{self}")
    }

    /// The path and the selector, to which more `&` parameters can be appended.
    pub fn url(self, node_name: &str) -> String {
        let (selector, terms) = match self {
            Resource::Services => ("label", "!service.kubernetes.io/service-proxy-name".into()),
            Resource::EndpointSlices | Resource::Endpoints => {
                ("label", "!service.kubernetes.io/headless".into())
            }
            Resource::Nodes => ("field", format!("metadata.name={node_name}")),
            Resource::ServiceCidrs => ("label", String::new()),
        };
        format!("{}?{selector}Selector={}", self.path(), escape(&terms))
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(
            ["services", "endpointslices", "endpoints", "nodes", "servicecidrs"][*self as usize],
        )
    }
}

/// Percent-encodes a query value.
pub(super) fn escape(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
    utf8_percent_encode(text, RESERVED).to_string()
}

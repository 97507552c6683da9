//! The collections that are read, and their URLs.

use std::fmt::{self, Write};

use super::Kind;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resource {
    Services,
    EndpointSlices,
    Endpoints,
    Nodes,
}

impl Resource {
    /// The resource to try first for a kind.
    pub fn of(kind: Kind) -> Resource {
        [Resource::Services, Resource::EndpointSlices, Resource::Nodes][kind as usize]
    }

    pub fn named(kind: &str) -> Option<Resource> {
        match kind {
            "Service" => Some(Resource::Services),
            "EndpointSlice" => Some(Resource::EndpointSlices),
            "Endpoints" => Some(Resource::Endpoints),
            "Node" => Some(Resource::Nodes),
            _ => None,
        }
    }

    pub fn kind(self) -> Kind {
        match self {
            Resource::Services => Kind::Service,
            Resource::EndpointSlices | Resource::Endpoints => Kind::Slice,
            Resource::Nodes => Kind::Node,
        }
    }

    /// The path and the selector, to which more `&` parameters can be appended.
    pub fn url(self, node_name: &str) -> String {
        const NOT_HEADLESS: &str = "!service.kubernetes.io/headless";
        let (group, selector, terms) = match self {
            Resource::Services => (
                "api/v1",
                "label",
                format!("{NOT_HEADLESS},!service.kubernetes.io/service-proxy-name"),
            ),
            Resource::EndpointSlices => ("apis/discovery.k8s.io/v1", "label", NOT_HEADLESS.into()),
            Resource::Endpoints => ("api/v1", "label", NOT_HEADLESS.into()),
            Resource::Nodes => ("api/v1", "field", format!("metadata.name={node_name}")),
        };
        format!("/{group}/{self}?{selector}Selector={}", escape(&terms))
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(["services", "endpointslices", "endpoints", "nodes"][*self as usize])
    }
}

/// Percent-encodes a query value.
pub(super) fn escape(text: &str) -> String {
    text.bytes().fold(String::new(), |mut out, byte| {
        if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
            out.push(byte.into());
        } else {
            let _ = write!(out, "%{byte:02X}");
        }
        out
    })
}

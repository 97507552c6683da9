//! The other end of a connection: the API server, or a proxy on the way to it.

use std::fmt;

use ureq::http::Uri;

#[derive(Clone)]
pub struct Peer {
    /// A name or an address, without brackets.
    pub host: String,
    pub port: u16,
}

impl Peer {
    pub fn of(uri: &Uri, default_port: u16) -> Option<Peer> {
        let host = uri.host()?.trim_matches(['[', ']']).to_owned();
        Some(Peer { host, port: uri.port_u16().unwrap_or(default_port) })
    }

    pub fn is_loopback(&self) -> bool {
        self.host == "localhost"
            || model::net::parse_ip(&self.host).is_some_and(|ip| ip.is_loopback())
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Peer { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

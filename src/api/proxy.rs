//! Decides whether an HTTP or SOCKS proxy applies, and opens a tunnel through it.

use std::io::{self, Read, Write};
use std::net::IpAddr;

use model::net;

use super::AccessError;
use super::kubeconfig::basic;
use super::peer::Peer;
use super::url::Url;

const MAX_REPLY_HEAD: usize = 8192;

#[derive(Clone, Copy, PartialEq)]
pub enum Scheme {
    Http,
    Https,
    Socks5,
}

#[derive(Clone)]
pub struct Proxy {
    pub scheme: Scheme,
    pub peer: Peer,
    login: Option<(Vec<u8>, Vec<u8>)>,
}

impl Proxy {
    /// Uses the kubeconfig's `proxy-url` if it is set. Otherwise it reads `HTTPS_PROXY`,
    /// `HTTP_PROXY` and `NO_PROXY` as Go does.
    pub fn choose(
        configured: Option<&str>,
        server: &Peer,
        secure: bool,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Proxy>, AccessError> {
        if let Some(url) = configured {
            return Proxy::parse(url, None).map(Some).ok_or(AccessError::BadProxy("proxy-url"));
        }
        let either_case = |name: &str| {
            [name, &name.to_lowercase()].into_iter().filter_map(&variable).find(|v| !v.is_empty())
        };
        let name = if secure { "HTTPS_PROXY" } else { "HTTP_PROXY" };
        match either_case(name) {
            Some(url) if !is_exempt(server, &either_case("NO_PROXY").unwrap_or_default()) => {
                // client-go checks only the scheme of `proxy-url`. Go speaks HTTP to any other.
                Proxy::parse(&url, Some(Scheme::Http)).map(Some).ok_or(AccessError::BadProxy(name))
            }
            _ => Ok(None),
        }
    }

    fn parse(text: &str, for_other_schemes: Option<Scheme>) -> Option<Proxy> {
        let url = Url::parse(text.trim()).filter(|url| !url.address.is_empty())?;
        let (scheme, port) = match url.scheme.as_deref() {
            None | Some("http") => (Scheme::Http, 80),
            Some("https") => (Scheme::Https, 443),
            Some("socks5" | "socks5h") => (Scheme::Socks5, 1080),
            Some(_) => (for_other_schemes?, url.port?),
        };
        let host = if url.host.is_empty() { "localhost" } else { url.host };
        let peer = Peer { host: host.into(), port: url.port.unwrap_or(port) };
        Some(Proxy { scheme, peer, login: url.login })
    }

    /// Asks the proxy at the other end of `stream` to connect it to `server`.
    pub fn tunnel(&self, stream: &mut (impl Read + Write), server: &Peer) -> io::Result<()> {
        match self.scheme {
            Scheme::Socks5 => self.socks5(stream, server),
            Scheme::Http | Scheme::Https => self.connect(stream, server),
        }
    }

    fn connect(&self, stream: &mut (impl Read + Write), server: &Peer) -> io::Result<()> {
        let login = self.login.as_ref().map_or(String::new(), |(user, password)| {
            format!("Proxy-Authorization: {}\r\n", basic(user, password))
        });
        let request = format!("CONNECT {server} HTTP/1.1\r\nHost: {server}\r\n{login}\r\n");
        stream.write_all(request.as_bytes())?;
        stream.flush()?;
        // Read one byte at a time, because the bytes after the headers belong to the tunnel.
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_REPLY_HEAD {
            head.extend(read::<1>(stream)?);
        }
        match head.get(9..12) {
            Some(b"200") => Ok(()),
            code => Err(refusal(code.unwrap_or_default().escape_ascii())),
        }
    }

    fn socks5(&self, stream: &mut (impl Read + Write), server: &Peer) -> io::Result<()> {
        let counted = |bytes: &[u8]| match u8::try_from(bytes.len()) {
            Ok(length) => Ok([&[length], bytes].concat()),
            Err(_) => Err(io::Error::other("a name or password is too long for SOCKS")),
        };
        stream.write_all(if self.login.is_some() { &[5, 2, 0, 2] } else { &[5, 1, 0] })?;
        match (read(stream)?, &self.login) {
            ([5, 0], _) => {}
            ([5, 2], Some((user, password))) => {
                stream.write_all(&[vec![1], counted(user)?, counted(password)?].concat())?;
                if read::<2>(stream)?[1] != 0 {
                    return Err(refusal("wrong user name or password"));
                }
            }
            _ => return Err(refusal("no SOCKS authentication method in common")),
        }
        let target = match server.host.parse() {
            Ok(IpAddr::V4(ip)) => [&[1][..], &ip.octets()].concat(),
            Ok(IpAddr::V6(ip)) => [&[4][..], &ip.octets()].concat(),
            Err(_) => [vec![3], counted(server.host.as_bytes())?].concat(),
        };
        stream.write_all(&[&[5, 1, 0][..], &target, &server.port.to_be_bytes()].concat())?;
        let bound_address = match read(stream)? {
            [5, 0, _, 1] => 4,
            [5, 0, _, 4] => 16,
            [5, 0, _, 3] => read::<1>(stream)?[0].into(),
            [_, code, ..] => return Err(refusal(format!("SOCKS code {code}"))),
        };
        stream.read_exact(&mut vec![0; bound_address + 2])
    }
}

fn read<const N: usize>(stream: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

fn refusal(why: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("the proxy refused the tunnel ({why})"))
}

fn is_exempt(server: &Peer, no_proxy: &str) -> bool {
    let (host, ip) = (server.host.to_lowercase(), net::parse_ip(&server.host));
    let exempts = |entry: &str| {
        if let Some(range) = net::parse_cidr(entry) {
            return ip.is_some_and(|ip| range.contains(&ip));
        }
        let name = match entry.rsplit_once(':').filter(|_| net::parse_ip(entry).is_none()) {
            Some((name, port)) if port.is_empty() || port.parse() == Ok(server.port) => name,
            Some(_) if !entry.ends_with(']') => return false,
            _ => entry,
        };
        let name = name.trim_matches(['[', ']']);
        let name = name.strip_prefix('*').filter(|rest| rest.starts_with('.')).unwrap_or(name);
        match ip {
            Some(ip) => net::parse_ip(name) == Some(ip),
            None if name.starts_with('.') => host.ends_with(name),
            None => host == name || host.ends_with(&format!(".{name}")),
        }
    };
    let no_proxy = no_proxy.to_lowercase();
    server.is_loopback()
        || no_proxy.split(',').map(str::trim).any(|e| e == "*" || (!e.is_empty() && exempts(e)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_follows_go() {
        for (host, no_proxy, exempt) in [
            ("10.1.2.3", "example.com, 10.0.0.0/8", true),
            ("11.1.2.3", "10.0.0.0/8", false),
            ("fd00::1", "[fd00::1]:6443", true),
            ("fd00::1", "fd00::/8", true),
            ("api.example.com", "EXAMPLE.com", true),
            ("example.com", ".example.com", false),
            ("badexample.com", "example.com", false),
            ("example.com", "example.com:443", false),
            ("example.com", "example.com:", true),
            ("api.example.com", "*.example.com", true),
            ("api.example.com", "*example.com", false),
            ("example.com", "*", true),
            ("localhost", "", true),
        ] {
            let server = Peer { host: host.into(), port: 6443 };
            assert_eq!(is_exempt(&server, no_proxy), exempt, "{host} in {no_proxy}");
        }
    }

    #[test]
    fn a_variable_is_parsed_as_by_go() {
        let server = Peer { host: "api".into(), port: 1 };
        for (url, expected) in [
            ("HTTP://Proxy:3128", Some((Scheme::Http, "Proxy:3128"))),
            ("Https://proxy/", Some((Scheme::Https, "proxy:443"))),
            ("SOCKS5H://[fd00::1]", Some((Scheme::Socks5, "[fd00::1]:1080"))),
            ("proxy:3128/", Some((Scheme::Http, "proxy:3128"))),
            ("http://proxy:", Some((Scheme::Http, "proxy:80"))),
            (":3128", Some((Scheme::Http, "localhost:3128"))),
            ("tcp://proxy:3128", Some((Scheme::Http, "proxy:3128"))),
            ("http://u:p@ss@proxy:3128", Some((Scheme::Http, "proxy:3128"))),
            ("http://proxy:3128/a@other", Some((Scheme::Http, "proxy:3128"))),
            ("http://proxy?a@other", Some((Scheme::Http, "proxy:80"))),
            ("http://proxy#a@other", Some((Scheme::Http, "proxy:80"))),
            ("http://proxy:99999", None),
            ("http://proxy:port", None),
            ("http://", None),
        ] {
            let environment = |name: &str| (name == "HTTPS_PROXY").then(|| url.to_owned());
            let proxy = Proxy::choose(None, &server, true, environment).ok().flatten();
            let found = proxy.map(|proxy| (proxy.scheme, proxy.peer.to_string()));
            assert!(found == expected.map(|(scheme, peer)| (scheme, peer.into())), "{url}");
        }
    }

    #[test]
    fn the_kubeconfig_beats_the_variable_of_the_right_scheme() {
        let server = Peer { host: "api".into(), port: 1 };
        let environment =
            |name: &str| (name == "https_proxy").then(|| "u:p%40@env:3128".to_owned());
        let choose = |url, secure| Proxy::choose(url, &server, secure, environment).unwrap();
        assert_eq!(choose(Some("socks5://own"), true).unwrap().peer.to_string(), "own:1080");
        assert_eq!(choose(None, true).unwrap().login, Some((b"u".into(), b"p@".into())));
        assert!(choose(None, false).is_none());
    }
}

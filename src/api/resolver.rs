//! Finds the addresses of a host name.

use std::io;
use std::net::SocketAddr;

use dns_lookup::{AddrInfoHints, getaddrinfo};

/// Asks for both families at once, and then for each alone. Some DNS servers answer NXDOMAIN,
/// SERVFAIL or nothing for the family in which a name has no address. musl then fails the whole
/// lookup, where Go and glibc use the other family's answer.
pub fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    let lookup = |address| -> io::Result<Vec<SocketAddr>> {
        let hints = AddrInfoHints { address, socktype: libc::SOCK_STREAM, flags: 0, protocol: 0 };
        let mut found = Vec::new();
        for entry in getaddrinfo(Some(host), None, Some(hints))? {
            let mut address = entry?.sockaddr;
            address.set_port(port);
            found.push(address);
        }
        Ok(found)
    };
    lookup(libc::AF_UNSPEC)
        .or_else(|error| lookup(libc::AF_INET).or_else(|_| lookup(libc::AF_INET6)).or(Err(error)))
}

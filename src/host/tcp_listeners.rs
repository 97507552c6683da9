//! The listening TCP sockets of this network namespace.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

use super::netlink;

/// The state of a listening socket, as `/proc` prints it.
pub const LISTEN: &str = "0A";
/// The state of a UDP socket that is not connected.
pub const UNCONNECTED: &str = "07";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TcpListener {
    pub address: SocketAddr,
    /// The user who opened it, as our user namespace numbers them.
    pub uid: u32,
    /// Tells it from a later socket at the same address.
    pub inode: u64,
}

/// Those that listen on any of `ports`. This can take milliseconds, since the kernel walks its hash
/// table of connections. It reads `/proc` because some vendors' kernels lack sock_diag.
pub fn read(ports: &[u16]) -> io::Result<Vec<TcpListener>> {
    let mut listeners = Vec::new();
    for path in ["/proc/thread-self/net/tcp", "/proc/thread-self/net/tcp6"] {
        let file = match File::open(path) {
            // The kernel has no IPv6.
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            file => file?,
        };
        // The kernel lists listeners first, and formats only as many lines as are read. So with a
        // small buffer, many connections cost nothing.
        for line in BufReader::with_capacity(256, file).lines().skip(1) {
            let Some(listener) = parse(&line?, LISTEN) else { break };
            listeners.extend(ports.contains(&listener.address.port()).then_some(listener));
        }
    }
    Ok(listeners)
}

/// Reads a line of `/proc/net/tcp`, or of `udp`, which has the same columns. `None` if its socket is
/// not in the `wanted` state.
pub fn parse(line: &str, wanted: &str) -> Option<TcpListener> {
    let fields: Vec<&str> = line.split_whitespace().collect();
    let [_, local, _, state, _, _, _, uid, _, inode, ..] = fields[..] else { return None };
    let (ip, port) = local.split_once(':').filter(|_| state == wanted)?;
    let address = SocketAddr::new(parse_ip(ip)?, u16::from_str_radix(port, 16).ok()?);
    Some(TcpListener { address, uid: uid.parse().ok()?, inode: inode.parse().ok()? })
}

/// The kernel prints an address as 32-bit words in the machine's byte order.
fn parse_ip(hex: &str) -> Option<IpAddr> {
    let mut octets = Vec::new();
    for start in (0..hex.len()).step_by(8) {
        octets.extend(u32::from_str_radix(hex.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    Some(netlink::ip_from(&octets)?.to_canonical())
}

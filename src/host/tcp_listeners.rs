//! The listening TCP sockets of this network namespace.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};

use model::net::Family;

use super::netlink::{self, DUMP, Netlink, u32_at};

// From linux/sock_diag.h and linux/inet_diag.h.
const DIAG_BY_FAMILY: u16 = 20;
const DIAG_REQUEST_BYTES: usize = 56;
const STATE_LISTEN: u32 = 10;
/// The same state, as `/proc` prints it.
const LISTEN: &str = "0A";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TcpListener {
    pub address: SocketAddr,
    /// The user who opened it, as our user namespace numbers them.
    pub uid: u32,
    /// Tells it from a later socket at the same address.
    pub inode: u64,
}

/// Those that listen on any of `ports`. Some vendors' kernels lack sock_diag, so `/proc` is read
/// there. That can take milliseconds, since the kernel walks its hash table of connections.
pub fn read(ports: &[u16]) -> io::Result<Vec<TcpListener>> {
    // A kernel without sock_diag would start modprobe at each request.
    static LACKS_SOCK_DIAG: AtomicBool = AtomicBool::new(false);
    if !LACKS_SOCK_DIAG.load(Ordering::Relaxed) {
        match from_sock_diag(ports) {
            Err(error) if netlink::means_absent(&error) => {
                LACKS_SOCK_DIAG.store(true, Ordering::Relaxed)
            }
            outcome => return outcome,
        }
    }
    from_proc(ports)
}

fn from_sock_diag(ports: &[u16]) -> io::Result<Vec<TcpListener>> {
    let (mut netlink, mut listeners) = (Netlink::open(libc::NETLINK_SOCK_DIAG)?, Vec::new());
    for family in Family::BOTH {
        let header = [netlink::family_code(family), libc::IPPROTO_TCP as u8, 0, 0];
        let mut request = [header, (1_u32 << STATE_LISTEN).to_ne_bytes()].concat();
        request.resize(DIAG_REQUEST_BYTES, 0);
        // The offsets are those of `struct inet_diag_msg`.
        let parse = |reply: &[u8]| {
            let port = u16::from_be_bytes(*reply.get(4..)?.first_chunk()?);
            let ip = netlink::ip_from(reply.get(8..family.pick(12, 24))?)?.to_canonical();
            let (uid, inode) = (u32_at(reply, 64)?, u32_at(reply, 68)?.into());
            ports.contains(&port).then_some(TcpListener { address: (ip, port).into(), uid, inode })
        };
        netlink.request(DIAG_BY_FAMILY, DUMP, &request, &mut |it| listeners.extend(parse(it)))?;
    }
    Ok(listeners)
}

fn from_proc(ports: &[u16]) -> io::Result<Vec<TcpListener>> {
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
            let Some(listener) = parse(&line?) else { break };
            listeners.extend(ports.contains(&listener.address.port()).then_some(listener));
        }
    }
    Ok(listeners)
}

/// `None` if the line is of a socket that does not listen.
fn parse(line: &str) -> Option<TcpListener> {
    let fields: Vec<&str> = line.split_whitespace().collect();
    let [_, local, _, LISTEN, _, _, _, uid, _, inode, ..] = fields[..] else { return None };
    let (ip, port) = local.split_once(':')?;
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

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn both_sources_give_a_listeners_address_owner_and_inode() {
        for ip in ["127.0.0.2", "::", "::ffff:127.0.0.3"] {
            let ip: IpAddr = ip.parse().unwrap();
            let socket = std::net::TcpListener::bind((ip, 0)).unwrap();
            let port = socket.local_addr().unwrap().port();
            let file = std::fs::metadata(format!("/proc/self/fd/{}", socket.as_raw_fd())).unwrap();
            let address = SocketAddr::new(ip.to_canonical(), port);
            let expected = TcpListener { address, uid: file.uid(), inode: file.ino() };
            assert!(from_proc(&[port]).unwrap().contains(&expected), "{address} in /proc");
            assert!(read(&[port]).unwrap().contains(&expected), "{address}");
        }
    }
}

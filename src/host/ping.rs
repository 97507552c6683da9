//! ICMP echo requests of a chosen size.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use model::net::Family;
use rustix::net::sockopt;
use socket2::{Domain, Protocol, Socket, Type};

pub struct Pinger {
    socket: Socket,
    family: Family,
    sequence: u16,
}

impl Pinger {
    /// Opens a socket in the calling thread's network namespace.
    pub fn to(ip: IpAddr) -> io::Result<Pinger> {
        let (to, family) = (SocketAddr::new(ip, 0), Family::of(ip));
        let protocol = family.pick(Protocol::ICMPV4, Protocol::ICMPV6);
        let socket = Socket::new(Domain::for_address(to), Type::RAW, Some(protocol))?;
        socket.connect(&to.into())?;
        Ok(Pinger { socket, family, sequence: 0 })
    }

    /// The size of the largest packet that the kernel would send unfragmented.
    pub fn mtu(&self) -> io::Result<usize> {
        let mtu = if self.family == Family::V4 {
            sockopt::ip_mtu(&self.socket)
        } else {
            sockopt::ipv6_mtu(&self.socket)
        };
        Ok(mtu?.min(u16::MAX.into()) as usize)
    }

    /// Sends one packet of `bytes` with its IP header, and returns how long its answer took. As for
    /// TCP, routers may not fragment it, and the kernel heeds their "packet too big" from then on.
    pub fn ping(&mut self, bytes: usize, timeout: Duration) -> Option<Duration> {
        self.sequence += 1;
        let mut request = vec![self.family.pick(8, 128), 0, 0, 0];
        request.extend([std::process::id() as u16, self.sequence].map(u16::to_be_bytes).concat());
        // The kernel works out the checksum only for IPv6. The zeros that follow do not change it.
        let sum: u32 =
            request.chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1])).sum();
        let folded = (sum & 0xffff) + (sum >> 16);
        request[2..4].copy_from_slice(&(!(folded + (folded >> 16)) as u16).to_be_bytes());
        request.resize(bytes.saturating_sub(self.family.pick(20, 40)).max(8), 0);

        let (began, mut reply) = (Instant::now(), [0; 128]);
        self.socket.send(&request).ok()?;
        loop {
            self.socket
                .set_read_timeout(Some(
                    timeout.checked_sub(began.elapsed())?.max(Duration::from_millis(1)),
                ))
                .ok()?;
            let length = self.socket.read(&mut reply).ok()?;
            // An IPv4 socket gets the IP header too.
            let start = self.family.pick(usize::from(reply[0] & 0xf) * 4, 0);
            let message = reply[..length].get(start..start + 8);
            if message
                .is_some_and(|it| it[0] == self.family.pick(0, 129) && it[4..] == request[4..8])
            {
                return Some(began.elapsed());
            }
        }
    }
}

//! Routes for ClusterIPs that no route covers. A program on the node needs some route before NAT
//! runs, or it gets "network is unreachable"; which route does not matter.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use model::RouteSource;
use model::failover::NextHop;
use model::net::Family;

use super::netlink::{self, Attributes, DUMP, Netlink};

/// Marks our routes: `ip route show proto 201`.
pub const PROTOCOL: u8 = 201;
const HEADER: usize = 12;

/// The interface of the default route. The kernel is asked for its route to an address that is
/// reserved for documentation, which is cheaper than a listing of a large table.
pub fn uplink(family: Family) -> io::Result<Option<u32>> {
    let mut request = vec![0; HEADER];
    (request[0], request[1]) = (netlink::family_code(family), family.bits());
    let far_away = family.address(family.pick(0xcb00_71fe, 0x3fff << 112 | 1));
    netlink::push_ip(&mut request, libc::RTA_DST, far_away);
    let mut interface = None;
    let _no_route = Netlink::routing()?.request(libc::RTM_GETROUTE, 0, &request, &mut |payload| {
        let is_usable = payload.get(7) == Some(&libc::RTN_UNICAST);
        let found = Attributes::after(HEADER, payload).get(libc::RTA_OIF);
        interface = found.and_then(|bytes| netlink::u32_at(bytes, 0)).filter(|_| is_usable);
    });
    Ok(interface)
}

/// The main routing table of one family.
pub struct Routes {
    family: Family,
    /// The destinations of other programs' routes. A blackhole route counts, since someone chose
    /// it. `unreachable default` does not, since it only says that there is no route.
    foreign: Vec<IpNet>,
    /// The destination and source address of each of our routes.
    ours: Vec<(IpAddr, Option<IpAddr>)>,
}

impl Routes {
    pub fn read(family: Family) -> io::Result<Routes> {
        let mut routes = Routes { family, foreign: Vec::new(), ours: Vec::new() };
        let mut request = [0; HEADER];
        request[0] = netlink::family_code(family);
        Netlink::routing()?.request(libc::RTM_GETROUTE, DUMP, &request, &mut |payload| {
            let Some(&[code, length, _, _, table, protocol, _, kind]) = payload.first_chunk()
            else {
                return;
            };
            let attributes = Attributes::after(HEADER, payload);
            let to = attributes.ip(libc::RTA_DST).unwrap_or(family.unspecified());
            // A kernel without IPv6 answers with the routes of every other family.
            if code != request[0] || table != libc::RT_TABLE_MAIN {
                return;
            }
            if protocol == PROTOCOL {
                routes.ours.push((to, attributes.ip(libc::RTA_PREFSRC)));
            } else if kind == libc::RTN_UNICAST || length > 0 {
                routes.foreign.extend(IpNet::new(to, length));
            }
        })?;
        Ok(routes)
    }

    /// Whether there is a default route and no route of ours, as on most nodes.
    pub fn needs_none(&self) -> bool {
        self.ours.is_empty() && self.has_default()
    }

    pub fn has_default(&self) -> bool {
        self.foreign.iter().any(|net| net.prefix_len() == 0)
    }

    pub fn count(&self) -> usize {
        self.ours.len()
    }

    /// Adds the routes that `cluster_ips` need, and deletes our others. Without `from`, it deletes all.
    pub fn update(
        &mut self,
        cluster_ips: impl Iterator<Item = IpAddr>,
        from: Option<RouteSource>,
    ) -> io::Result<()> {
        let mut netlink = Netlink::routing()?;
        let mut uncovered: HashSet<IpAddr> =
            cluster_ips.filter(|ip| !self.foreign.iter().any(|net| net.contains(ip))).collect();
        for (to, source) in std::mem::take(&mut self.ours) {
            if from.is_some_and(|from| source == Some(from.source)) && uncovered.remove(&to) {
                self.ours.push((to, source));
            } else {
                match netlink.send(libc::RTM_DELROUTE, 0, &self.message(to, None)) {
                    Err(error) if error.raw_os_error() != Some(libc::ESRCH) => return Err(error),
                    _ => {}
                }
            }
        }
        let Some(from) = from else { return Ok(()) };
        // Policy routing may reach an address through another table.
        uncovered.retain(|ip| !lookup(&mut netlink, *ip));
        for to in uncovered {
            let flags = (libc::NLM_F_CREATE | libc::NLM_F_EXCL) as u16;
            netlink.send(libc::RTM_NEWROUTE, flags, &self.message(to, Some(from)))?;
            self.ours.push((to, Some(from.source)));
        }
        Ok(())
    }

    fn message(&self, to: IpAddr, from: Option<RouteSource>) -> Vec<u8> {
        let (code, bits) = (netlink::family_code(self.family), self.family.bits());
        let scope = if from.is_some() { libc::RT_SCOPE_LINK } else { libc::RT_SCOPE_NOWHERE };
        let mut message =
            vec![code, bits, 0, 0, libc::RT_TABLE_MAIN, PROTOCOL, scope, libc::RTN_UNICAST];
        message.resize(HEADER, 0);
        netlink::push_ip(&mut message, libc::RTA_DST, to);
        if let Some(from) = from {
            netlink::push_ip(&mut message, libc::RTA_PREFSRC, from.source);
            netlink::push_attribute(&mut message, libc::RTA_OIF, &from.interface.to_ne_bytes());
        }
        message
    }
}

/// Whether the kernel has a route to `ip`.
pub fn reaches(ip: IpAddr) -> bool {
    Netlink::routing().is_ok_and(|mut netlink| lookup(&mut netlink, ip))
}

fn lookup(netlink: &mut Netlink, ip: IpAddr) -> bool {
    next_hop(netlink, ip).is_ok_and(|hop| hop != NextHop::default())
}

/// Asks the kernel which way it would send a packet to `ip`.
pub fn next_hop(netlink: &mut Netlink, ip: IpAddr) -> io::Result<NextHop> {
    let mut message = vec![netlink::family_code(Family::of(ip)), Family::of(ip).bits()];
    message.resize(HEADER, 0);
    netlink::push_ip(&mut message, libc::RTA_DST, ip);
    let mut hop = NextHop::default();
    let outcome = netlink.request(libc::RTM_GETROUTE, 0, &message, &mut |reply| {
        // Old kernels answer an IPv6 miss with an unreachable route, not with an error.
        if matches!(reply.get(7), Some(&(libc::RTN_UNICAST | libc::RTN_LOCAL))) {
            let (attributes, mut hasher) = (Attributes::after(HEADER, reply), DefaultHasher::new());
            [libc::RTA_OIF, libc::RTA_GATEWAY].map(|kind| attributes.get(kind)).hash(&mut hasher);
            hop = NextHop(hasher.finish() as u16 | 1);
        }
    });
    // These stand for no route, and for the route types unreachable, blackhole and prohibit.
    let misses = [libc::ENETUNREACH, libc::EHOSTUNREACH, libc::EINVAL, libc::EACCES];
    match outcome {
        Err(error) if !error.raw_os_error().is_some_and(|code| misses.contains(&code)) => {
            Err(error)
        }
        _ => Ok(hop),
    }
}

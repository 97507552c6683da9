//! Asks the kernel which way it would send a packet. That takes in policy rules and dead links, and
//! costs the same however large the routing tables are.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::net::IpAddr;

use model::failover::NextHop;
use model::net::{Family, PerFamily};

use super::netlink::{self, Attributes, Netlink};

/// The size of `struct rtmsg`.
pub(super) const HEADER: usize = 12;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    Unicast {
        interface: Option<u32>,
        hop: NextHop,
    },
    Local {
        hop: NextHop,
    },
    Missing,
    /// A route of the type unreachable, blackhole or prohibit, with the error that it causes.
    Refusing(i32),
}

impl Route {
    pub fn is_usable(self) -> bool {
        matches!(self, Route::Unicast { .. } | Route::Local { .. })
    }
}

pub(super) fn look_up(netlink: &mut Netlink, ip: IpAddr) -> io::Result<Route> {
    let mut message = vec![netlink::family_code(Family::of(ip)), Family::of(ip).bits()];
    message.resize(HEADER, 0);
    netlink::push_ip(&mut message, libc::RTA_DST, ip);
    let mut route = Route::Missing;
    let outcome = netlink.request(libc::RTM_GETROUTE, 0, &message, &mut |reply| {
        let (attributes, mut hasher) = (Attributes::after(HEADER, reply), DefaultHasher::new());
        [libc::RTA_OIF, libc::RTA_GATEWAY].map(|kind| attributes.get(kind)).hash(&mut hasher);
        let hop = NextHop(hasher.finish() as u16 | 1);
        let interface = attributes.get(libc::RTA_OIF).and_then(|it| netlink::u32_at(it, 0));
        route = match reply.get(7) {
            Some(&libc::RTN_UNICAST) => Route::Unicast { interface, hop },
            Some(&libc::RTN_LOCAL) => Route::Local { hop },
            // Old kernels answer an IPv6 miss with an unreachable route, not with an error.
            _ => Route::Missing,
        };
    });
    let Err(error) = outcome else { return Ok(route) };
    match error.raw_os_error() {
        // A kernel without IPv6 does not know the request.
        Some(libc::ENETUNREACH | libc::EOPNOTSUPP | libc::EAFNOSUPPORT) => Ok(Route::Missing),
        Some(code @ (libc::EHOSTUNREACH | libc::EINVAL | libc::EACCES)) => {
            Ok(Route::Refusing(code))
        }
        _ => Err(error),
    }
}

/// The default route, which is the route to an address that is reserved for documentation.
pub(super) fn default_route(netlink: &mut Netlink, family: Family) -> io::Result<Route> {
    look_up(netlink, family.address(family.pick(0xcb00_71fe, 0x3fff << 112 | 1)))
}

/// The interface of each family's default route.
pub fn uplinks() -> io::Result<PerFamily<Option<u32>>> {
    let mut netlink = Netlink::routing()?;
    Ok(PerFamily(Family::BOTH.map(|family| match default_route(&mut netlink, family) {
        Ok(Route::Unicast { interface, .. }) => interface,
        _ => None,
    })))
}

fn route_to(ip: IpAddr) -> Route {
    Netlink::routing().and_then(|mut netlink| look_up(&mut netlink, ip)).unwrap_or(Route::Missing)
}

pub fn reaches(ip: IpAddr) -> bool {
    route_to(ip).is_usable()
}

/// Whether the kernel delivers packets to `ip` on this host.
pub fn is_local(ip: IpAddr) -> bool {
    matches!(route_to(ip), Route::Local { .. })
}

pub fn next_hop(netlink: &mut Netlink, ip: IpAddr) -> io::Result<NextHop> {
    Ok(match look_up(netlink, ip)? {
        Route::Unicast { hop, .. } | Route::Local { hop } => hop,
        Route::Missing | Route::Refusing(_) => NextHop::default(),
    })
}

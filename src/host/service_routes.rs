//! Routes for ClusterIPs that no route covers. A program on the node needs some route before NAT
//! runs, or it gets "network is unreachable"; which route does not matter.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;

use model::RouteSource;
use model::net::{self, Family};

use super::links::{self, LOOPBACK};
use super::netlink::{self, Attributes, Netlink};
use super::routes::{self, HEADER, Route};

/// Marks our routes: `ip route show proto 201`.
const PROTOCOL: u8 = 201;

type Installed = BTreeMap<IpAddr, Option<RouteSource>>;

pub struct ServiceRoutes {
    family: Family,
    /// Our routes. The routing table may be huge, so it is listed only once.
    installed: Option<Installed>,
}

impl ServiceRoutes {
    pub fn new(family: Family) -> ServiceRoutes {
        ServiceRoutes { family, installed: None }
    }

    pub fn count(&self) -> io::Result<usize> {
        Ok(list(&mut Netlink::routing()?, self.family)?.len())
    }

    /// Adds the routes that `cluster_ips` need, and deletes our others. Without `from`, it deletes all.
    /// Returns how many routes there were before, and how many there are now.
    pub fn update(
        &mut self,
        cluster_ips: &[IpAddr],
        from: Option<RouteSource>,
    ) -> io::Result<(usize, usize)> {
        let (family, mut netlink) = (self.family, Netlink::routing()?);
        let installed = self.installed.take().map_or_else(|| list(&mut netlink, family), Ok)?;
        let (before, installed) = (installed.len(), self.installed.insert(installed));
        let default = routes::default_route(&mut netlink, family)?;
        let mut edit = Edit { family, netlink, installed, default };
        edit.run(if from.is_some() { cluster_ips } else { &[] }, from)?;
        Ok((before, installed.len()))
    }
}

fn list(netlink: &mut Netlink, family: Family) -> io::Result<Installed> {
    let mut request = [0; HEADER];
    request[0] = netlink::family_code(family);
    let routes = netlink.collect(libc::RTM_GETROUTE, &request, |payload| {
        let &[code, _, _, _, table, protocol] = payload.first_chunk()?;
        // A kernel without IPv6 answers with the routes of every other family.
        ((code, table, protocol) == (request[0], libc::RT_TABLE_MAIN, PROTOCOL)).then_some(())?;
        let attributes = Attributes::after(HEADER, payload);
        let interface = attributes.get(libc::RTA_OIF).and_then(|it| netlink::u32_at(it, 0));
        let from = attributes.ip(libc::RTA_PREFSRC).zip(interface);
        let from = from.map(|(source, interface)| RouteSource { source, interface });
        Some((attributes.ip(libc::RTA_DST)?, from))
    })?;
    Ok(routes.into_iter().collect())
}

struct Edit<'a> {
    family: Family,
    netlink: Netlink,
    installed: &'a mut Installed,
    default: Route,
}

impl Edit<'_> {
    fn run(&mut self, cluster_ips: &[IpAddr], from: Option<RouteSource>) -> io::Result<()> {
        // On most nodes a default route covers them all, which three lookups show.
        if self.installed.is_empty() && self.default.is_usable() {
            let mut ends =
                [cluster_ips.iter().min(), cluster_ips.iter().max()].into_iter().flatten();
            if ends.all(|ip| self.is_covered(*ip).unwrap_or(false)) {
                return Ok(());
            }
        }
        let wanted = BTreeSet::from_iter(cluster_ips.iter().copied());
        let ours = Vec::from_iter(self.installed.keys().copied());
        // A route of ours hides the one below it, so the kernel is asked about the addresses next to it.
        for run in ours.chunk_by(|a, b| net::bits_of(*a) + 1 == net::bits_of(*b)) {
            let next_to =
                |ip, step| self.family.address(net::bits_of(ip).wrapping_add_signed(step));
            let (below, above) = (next_to(run[0], -1), next_to(run[run.len() - 1], 1));
            let is_needless = self.is_covered(below)? && self.is_covered(above)?;
            for ip in run.iter().filter(|ip| is_needless || !wanted.contains(ip)) {
                self.delete(*ip)?;
            }
        }
        let Some(from) = from.map(|from| on_live_link(self.family, from)).transpose()? else {
            return Ok(());
        };
        let mut outcome = Ok(());
        for ip in wanted {
            let is_outdated = self.installed.get(&ip).is_some_and(|old| *old != Some(from));
            if is_outdated || !self.is_covered(ip)? {
                self.add(ip, from, is_outdated)?;
                if matches!(routes::look_up(&mut self.netlink, ip)?, Route::Refusing(_)) {
                    let cause =
                        "a rule that comes before the table main refuses them; see `ip rule`";
                    outcome = Err(io::Error::other(cause));
                }
            }
        }
        outcome
    }

    /// A blackhole route counts, since someone chose it for this address. `unreachable default` does
    /// not, since it only says that there is no route.
    fn is_covered(&mut self, ip: IpAddr) -> io::Result<bool> {
        Ok(match routes::look_up(&mut self.netlink, ip)? {
            refusing @ Route::Refusing(_) => refusing != self.default,
            route => route.is_usable(),
        })
    }

    fn add(&mut self, to: IpAddr, from: RouteSource, replaces: bool) -> io::Result<()> {
        let flags =
            libc::NLM_F_CREATE | if replaces { libc::NLM_F_REPLACE } else { libc::NLM_F_APPEND };
        match self.netlink.send(libc::RTM_NEWROUTE, flags as u16, &self.message(to, Some(from))) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => self.installed.insert(to, Some(from)),
        };
        Ok(())
    }

    fn delete(&mut self, to: IpAddr) -> io::Result<()> {
        match self.netlink.send(libc::RTM_DELROUTE, 0, &self.message(to, None)) {
            Err(error) if error.raw_os_error() != Some(libc::ESRCH) => return Err(error),
            _ => self.installed.remove(&to),
        };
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

/// A route over a link without a carrier may be dead, so another link then stands in. The kernel
/// turns an IPv6 route over loopback into one that rejects.
fn on_live_link(family: Family, from: RouteSource) -> io::Result<RouteSource> {
    let links = links::read()?.into_iter().filter(|link| link.has_carrier);
    let usable = links.filter(|link| link.index != LOOPBACK || family == Family::V4);
    let best = usable.min_by_key(|link| {
        (link.index != from.interface, link.index == LOOPBACK, link.master.is_some(), link.index)
    });
    Ok(best.map_or(from, |link| RouteSource { interface: link.index, ..from }))
}

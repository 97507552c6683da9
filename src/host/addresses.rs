//! Reads this host's addresses, and follows the netlink events about them and its routes.

use std::io::{self, Read};
use std::net::IpAddr;

use ipnet::IpNet;
use model::net::{Family, PerFamily};
use model::{Host, HostAddress};

use super::netlink::{self, Attributes, Netlink, u32_at};
use super::{ipvs, links, routes, sys, sysctl};

const ADDRESS_HEADER: usize = 8;

pub fn read() -> io::Result<Host> {
    let links = links::read()?;
    let ipvs = links.iter().find(|link| link.name == ipvs::LINK).map(|link| link.index);
    let (of_ipvs, others): (Vec<_>, Vec<_>) =
        list()?.into_iter().partition(|(interface, _)| Some(*interface) == ipvs);
    let address = |(interface, net)| {
        let link = links.iter().find(|link| link.index == interface)?;
        Some(HostAddress { net, interface, on_bridge: link.is_bridge })
    };
    let (addresses, uplinks) =
        (others.into_iter().filter_map(address).collect(), routes::uplinks()?);
    let ipvs_footprint = usize::from(ipvs.is_some()) + of_ipvs.len();
    let mut host = Host { addresses, uplinks, ipvs_footprint, ..Host::default() };
    read_sysctls(&mut host)?;
    Ok(host)
}

/// Reads the sysctls that affect the rules, and returns whether any has changed. They must be polled,
/// since they cause no netlink event. An absent one counts as off; other read errors are returned.
pub fn read_sysctls(host: &mut Host) -> io::Result<bool> {
    use io::ErrorKind::{NotFound, PermissionDenied};
    let is_on = |path| match std::fs::read_to_string(path) {
        Err(error) if matches!(error.kind(), NotFound | PermissionDenied) => Ok(false),
        text => text.map(|text| text.trim() != "0"),
    };
    let [ipv4, ipv6] = Family::BOTH.map(|family| is_on(sysctl::bridge_filter(family)));
    let values = (PerFamily([ipv4?, ipv6?]), is_on(sysctl::TCP_BE_LIBERAL)?);
    let have_changed = values != (host.bridges_filtered, host.tcp_be_liberal);
    (host.bridges_filtered, host.tcp_be_liberal) = values;
    Ok(have_changed)
}

/// The addresses on one link.
pub fn of_link(index: u32) -> io::Result<Vec<IpNet>> {
    Ok(list()?.into_iter().filter(|(interface, _)| *interface == index).map(|it| it.1).collect())
}

/// Every address, with the index of its interface.
fn list() -> io::Result<Vec<(u32, IpNet)>> {
    let parse = |payload: &[u8]| Some((u32_at(payload, 4)?, parse_net(payload)?));
    Netlink::routing()?.collect(libc::RTM_GETADDR, &[0; ADDRESS_HEADER], parse)
}

/// `None` for an IPv6 link-local address.
fn parse_net(payload: &[u8]) -> Option<IpNet> {
    let attributes = Attributes::after(ADDRESS_HEADER, payload);
    // On a point-to-point link, IFA_ADDRESS is the peer's.
    match attributes.ip(libc::IFA_LOCAL).or(attributes.ip(libc::IFA_ADDRESS))? {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => None,
        ip => IpNet::new(ip, payload[1]).ok(),
    }
}

pub struct Monitor(socket2::Socket);

impl Monitor {
    pub fn open() -> io::Result<Monitor> {
        let socket = netlink::socket(libc::NETLINK_ROUTE)?;
        // Links and next hops take their IPv4 routes with them, without an event for those. A policy rule
        // or a sysctl can put a route out of use.
        let groups = [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_RULE,
            libc::RTNLGRP_IPV4_NETCONF,
            libc::RTNLGRP_IPV6_NETCONF,
            libc::RTNLGRP_NEXTHOP,
        ];
        sys::bind_netlink(&socket, groups.iter().map(|group| 1 << (group - 1)).sum())?;
        socket.set_nonblocking(true)?;
        Ok(Monitor(socket))
    }

    /// Waits until any link, address or route has changed since the last call.
    pub async fn change(&mut self) -> io::Result<()> {
        while !self.saw_change() {
            netlink::readable(&self.0).await?;
        }
        Ok(())
    }

    /// Whether any link, address or route has changed since the last call.
    pub fn saw_change(&mut self) -> bool {
        // A read fails if the socket's queue has overflowed, which also means that something changed.
        let mut next =
            || self.0.read(&mut [0; 1]).map_err(|e| e.kind()) != Err(io::ErrorKind::WouldBlock);
        (0..100_000).take_while(|_| next()).count() > 0
    }
}

//! The network interfaces of the calling thread's namespace.

use std::io;

use super::netlink::{Attributes, Netlink, u32_at};

const HEADER: usize = 16;
pub const LOOPBACK: u32 = 1;

#[derive(Clone, Debug)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub is_bridge: bool,
    /// Whether it is administratively up, with or without a carrier.
    pub is_up: bool,
    pub has_carrier: bool,
    /// The index of the bridge that it is a port of.
    pub master: Option<u32>,
    /// For a veth whose peer is in another namespace: that namespace's ID, and the peer's index.
    pub peer: Option<(u32, u32)>,
}

pub fn read() -> io::Result<Vec<Link>> {
    Netlink::routing()?.collect(libc::RTM_GETLINK, &[0; HEADER], |payload| {
        let attributes = Attributes::after(HEADER, payload);
        let number = |kind| u32_at(attributes.get(kind)?, 0);
        let kind =
            attributes.nested(libc::IFLA_LINKINFO).and_then(|info| info.text(libc::IFLA_INFO_KIND));
        let index = u32_at(payload, 4).unwrap_or_default();
        // Old kernels leave out a peer's index that equals the link's own.
        let peer_index = number(libc::IFLA_LINK).unwrap_or(index);
        let has = |flag: i32| u32_at(payload, 8).is_some_and(|flags| flags & flag as u32 != 0);
        Some(Link {
            index,
            name: attributes.text(libc::IFLA_IFNAME).unwrap_or_default().to_owned(),
            is_bridge: kind == Some("bridge"),
            is_up: has(libc::IFF_UP),
            has_carrier: has(libc::IFF_LOWER_UP),
            master: number(libc::IFLA_MASTER),
            peer: number(libc::IFLA_LINK_NETNSID).map(|namespace| (namespace, peer_index)),
        })
    })
}

//! The network interfaces of the calling thread's namespace.

use std::io;

use super::netlink::{Attributes, DUMP, Netlink, u32_at};

const HEADER: usize = 16;

#[derive(Clone, Debug)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub is_bridge: bool,
    /// Whether it is administratively up, with or without a carrier.
    pub is_up: bool,
    /// The index of the bridge that it is a port of.
    pub master: Option<u32>,
    /// For a veth whose peer is in another namespace: that namespace's ID, and the peer's index.
    pub peer: Option<(u32, u32)>,
}

pub fn read() -> io::Result<Vec<Link>> {
    let mut links = Vec::new();
    Netlink::routing()?.request(libc::RTM_GETLINK, DUMP, &[0; HEADER], &mut |payload| {
        let attributes = Attributes::after(HEADER, payload);
        let number = |kind| u32_at(attributes.get(kind)?, 0);
        let kind =
            attributes.nested(libc::IFLA_LINKINFO).and_then(|info| info.text(libc::IFLA_INFO_KIND));
        let index = u32_at(payload, 4).unwrap_or_default();
        // Old kernels leave out a peer's index that equals the link's own.
        let peer_index = number(libc::IFLA_LINK).unwrap_or(index);
        links.push(Link {
            index,
            name: attributes.text(libc::IFLA_IFNAME).unwrap_or_default().to_owned(),
            is_bridge: kind == Some("bridge"),
            is_up: u32_at(payload, 8).is_some_and(|flags| flags & libc::IFF_UP as u32 != 0),
            master: number(libc::IFLA_MASTER),
            peer: number(libc::IFLA_LINK_NETNSID).map(|namespace| (namespace, peer_index)),
        });
    })?;
    Ok(links)
}

//! Reads conntrack entries and deletes stale ones, over netlink. The table is streamed, so its size
//! costs no memory.

use std::io;
use std::net::{IpAddr, SocketAddr};

use model::Flow;
use model::net::{Family, Protocol};

use super::netlink::{self, Attributes, DUMP, NESTED, Netlink};

// From linux/netfilter/nfnetlink_conntrack.h.
const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
const GET_STATS: u16 = 0x105;
const TUPLE_ORIGINAL: u16 = 1;
const TUPLE_REPLY: u16 = 2;
pub(super) const STATUS: u16 = 3;
const ID: u16 = 12;
const ZONE: u16 = 18;
const STATUS_MASK: u16 = 26;
const SEEN_REPLY: u32 = 1 << 1;
const TUPLE_IP: u16 = 1;
const TUPLE_PROTOCOL: u16 = 2;
const PROTOCOL_NUMBER: u16 = 1;
pub(super) const HEADER: usize = 4;

pub fn is_available() -> io::Result<bool> {
    match Netlink::netfilter().and_then(|mut netlink| netlink.send(GET_STATS, 0, &[0; HEADER])) {
        Ok(()) => Ok(true),
        Err(error) if netlink::means_absent(&error) => Ok(false),
        Err(error) => Err(error),
    }
}

/// Whether conntrack announces its flows. It is `None` if the kernel was built without events.
pub fn makes_events() -> io::Result<Option<bool>> {
    match std::fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_events") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        text => Ok(Some(text?.trim() != "0")),
    }
}

/// Returns how many flows were deleted.
pub fn delete_flows(
    family: Family,
    protocol: Protocol,
    is_flow_stale: impl Fn(Flow) -> bool,
) -> io::Result<u64> {
    let header = [netlink::family_code(family), 0, 0, 0];
    let is_stale = |payload: &[u8]| flow(protocol, payload).is_some_and(&is_flow_stale);
    let mut dump = header.to_vec();
    if protocol == Protocol::Tcp {
        // Since Linux 5.15 this filter keeps answered flows, which are nearly all, out of the dump.
        netlink::push_attribute(&mut dump, STATUS, &0_u32.to_be_bytes());
        netlink::push_attribute(&mut dump, STATUS_MASK, &SEEN_REPLY.to_be_bytes());
    }
    let (mut deleter, mut deleted, mut failure) = (Netlink::netfilter()?, 0, None);
    Netlink::netfilter()?.request(GET, DUMP, &dump, &mut |payload| {
        if !is_stale(payload) {
            return;
        }
        let Some(key) = key(family, Attributes::after(HEADER, payload)) else { return };
        let mut delete = || {
            // A TCP flow may have been answered since the dump, so read it again.
            if protocol == Protocol::Tcp
                && !read_flow(&mut deleter, protocol, &key)?.is_some_and(&is_flow_stale)
            {
                return Ok(0);
            }
            deleter.send(DELETE, 0, &key).map(|()| 1)
        };
        match delete() {
            Ok(count) => deleted += count,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => failure = Some(error),
        }
    })?;
    failure.map_or(Ok(deleted), Err)
}

/// The payload of a request that names this entry. It is `None` without a tuple, since a deletion
/// without one would empty the whole table.
pub(super) fn key(family: Family, entry: Attributes) -> Option<Vec<u8>> {
    let mut message = Vec::with_capacity(128);
    message.extend([netlink::family_code(family), 0, 0, 0]);
    netlink::push_attribute(&mut message, TUPLE_ORIGINAL | NESTED, entry.get(TUPLE_ORIGINAL)?);
    for kind in [ID, ZONE] {
        if let Some(value) = entry.get(kind) {
            netlink::push_attribute(&mut message, kind, value);
        }
    }
    Some(message)
}

/// Reads the entry that has this [`key`]. It is `None` if that has gone.
pub(super) fn read_flow(
    netlink: &mut Netlink,
    protocol: Protocol,
    key: &[u8],
) -> io::Result<Option<Flow>> {
    let mut found = None;
    match netlink.request(GET, 0, key, &mut |payload| found = flow(protocol, payload)) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(found),
    }
}

pub(super) fn family_of(payload: &[u8]) -> Option<Family> {
    Family::BOTH.into_iter().find(|family| payload.first() == Some(&netlink::family_code(*family)))
}

/// One end of a tuple. `side` is 0 for its source and 1 for its destination.
fn end(family: Family, tuple: Attributes, side: u16) -> Option<(Protocol, SocketAddr)> {
    let transport = tuple.nested(TUPLE_PROTOCOL)?;
    let number = transport.get(PROTOCOL_NUMBER)?;
    let protocol = Protocol::ALL.into_iter().find(|it| number == [it.number()])?;
    let port = u16::from_be_bytes(*transport.get(2 + side)?.first_chunk()?);
    Some((protocol, SocketAddr::new(tuple.nested(TUPLE_IP)?.ip(family.pick(1, 3) + side)?, port)))
}

pub(super) fn client(family: Family, entry: Attributes) -> Option<IpAddr> {
    Some(end(family, entry.nested(TUPLE_ORIGINAL)?, 0)?.1.ip())
}

pub(super) fn reply_source(family: Family, entry: Attributes) -> Option<(Protocol, SocketAddr)> {
    end(family, entry.nested(TUPLE_REPLY)?, 0)
}

fn flow(protocol: Protocol, payload: &[u8]) -> Option<Flow> {
    let (family, entry) = (family_of(payload)?, Attributes::after(HEADER, payload));
    Some(Flow {
        leads_to: reply_source(family, entry).filter(|(found, _)| *found == protocol)?.1,
        sent_to: end(family, entry.nested(TUPLE_ORIGINAL)?, 1)?.1,
        is_answered: entry.number(STATUS)? & SEEN_REPLY != 0,
    })
}

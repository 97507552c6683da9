//! Deletes stale conntrack entries over netlink. The table is streamed, so its size costs no memory.

use std::io;
use std::net::SocketAddr;

use model::Flow;
use model::net::{Family, Protocol};

use super::netlink::{self, Attributes, DUMP, NESTED, Netlink};

// From linux/netfilter/nfnetlink_conntrack.h.
const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
const GET_STATS: u16 = 0x105;
const TUPLE_ORIGINAL: u16 = 1;
const TUPLE_REPLY: u16 = 2;
const STATUS: u16 = 3;
const ID: u16 = 12;
const ZONE: u16 = 18;
const STATUS_MASK: u16 = 26;
const SEEN_REPLY: u32 = 1 << 1;
const TUPLE_IP: u16 = 1;
const TUPLE_PROTOCOL: u16 = 2;
const PROTOCOL_NUMBER: u16 = 1;
const HEADER: usize = 4;

pub fn is_available() -> io::Result<bool> {
    match Netlink::netfilter().and_then(|mut netlink| netlink.send(GET_STATS, 0, &[0; HEADER])) {
        Ok(()) => Ok(true),
        Err(error) if netlink::means_absent(&error) => Ok(false),
        Err(error) => Err(error),
    }
}

/// Returns how many flows were deleted.
pub fn delete_flows(
    family: Family,
    protocol: Protocol,
    is_stale: impl Fn(Flow) -> bool,
) -> io::Result<u64> {
    let header = [netlink::family_code(family), 0, 0, 0];
    let is_stale = |payload: &[u8]| {
        flow(family, protocol, Attributes::after(HEADER, payload)).is_some_and(&is_stale)
    };
    let mut dump = header.to_vec();
    if protocol == Protocol::Tcp {
        // Since Linux 5.15 this filter keeps answered flows, which are nearly all, out of the dump.
        netlink::push_attribute(&mut dump, STATUS, &0_u32.to_be_bytes());
        netlink::push_attribute(&mut dump, STATUS_MASK, &SEEN_REPLY.to_be_bytes());
    }
    let (mut deleter, mut deleted, mut failure) = (Netlink::netfilter()?, 0, None);
    Netlink::netfilter()?.request(GET, DUMP, &dump, &mut |payload| {
        let entry = Attributes::after(HEADER, payload);
        // A deletion without a tuple would empty the whole table.
        let Some(tuple) = entry.get(TUPLE_ORIGINAL).filter(|_| is_stale(payload)) else { return };
        let mut message = header.to_vec();
        netlink::push_attribute(&mut message, TUPLE_ORIGINAL | NESTED, tuple);
        for kind in [ID, ZONE] {
            if let Some(value) = entry.get(kind) {
                netlink::push_attribute(&mut message, kind, value);
            }
        }
        let mut delete = || {
            if protocol == Protocol::Tcp {
                // The flow may have been answered since the dump, so read it again.
                let mut is_still_stale = false;
                deleter.request(GET, 0, &message, &mut |now| is_still_stale = is_stale(now))?;
                if !is_still_stale {
                    return Ok(0);
                }
            }
            deleter.send(DELETE, 0, &message).map(|()| 1)
        };
        match delete() {
            Ok(count) => deleted += count,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => failure = Some(error),
        }
    })?;
    failure.map_or(Ok(deleted), Err)
}

fn flow(family: Family, protocol: Protocol, entry: Attributes) -> Option<Flow> {
    // `side` is 0 for a tuple's source and 1 for its destination.
    let end = |tuple: u16, side: u16| {
        let tuple = entry.nested(tuple)?;
        let transport = tuple.nested(TUPLE_PROTOCOL)?;
        transport.get(PROTOCOL_NUMBER).filter(|found| *found == [protocol.number()])?;
        let port = u16::from_be_bytes(*transport.get(2 + side)?.first_chunk()?);
        Some(SocketAddr::new(tuple.nested(TUPLE_IP)?.ip(family.pick(1, 3) + side)?, port))
    };
    Some(Flow {
        sent_to: end(TUPLE_ORIGINAL, 1)?,
        leads_to: end(TUPLE_REPLY, 0)?,
        is_answered: entry.number(STATUS)? & SEEN_REPLY != 0,
    })
}

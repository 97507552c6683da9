//! The netlink protocol of nf_tables, from `linux/netfilter/nf_tables.h`.

mod batch;
mod expressions;

use std::io;

use model::net::Family;
use rules::nftables::Hook;

use super::netlink::{self, Attributes, DUMP, Netlink};

pub use batch::{Batch, BatchError};
pub use expressions::{Expressions, Meta, Register, Verdict, push_data};

/// The bytes before a message's attributes. The first is the table's family.
pub const HEADER: usize = 4;

const SUBSYSTEM: u16 = 0xa00;
pub const NEW_TABLE: u16 = SUBSYSTEM;
pub const GET_TABLE: u16 = SUBSYSTEM | 1;
pub const DELETE_TABLE: u16 = SUBSYSTEM | 2;
pub const NEW_CHAIN: u16 = SUBSYSTEM | 3;
pub const GET_CHAIN: u16 = SUBSYSTEM | 4;
pub const DELETE_CHAIN: u16 = SUBSYSTEM | 5;
pub const NEW_RULE: u16 = SUBSYSTEM | 6;
pub const GET_RULE: u16 = SUBSYSTEM | 7;
/// Without a rule's handle, this message flushes the whole chain.
pub const DELETE_RULE: u16 = SUBSYSTEM | 8;
pub const NEW_SET: u16 = SUBSYSTEM | 9;
pub const GET_SET: u16 = SUBSYSTEM | 10;
pub const DELETE_SET: u16 = SUBSYSTEM | 11;
pub const NEW_ELEMENT: u16 = SUBSYSTEM | 12;
pub const GET_ELEMENT: u16 = SUBSYSTEM | 13;
/// Without a list of elements, this message flushes the whole set.
pub const DELETE_ELEMENT: u16 = SUBSYSTEM | 14;
pub const END_OF_COMMIT: u16 = SUBSYSTEM | 15;
const GET_GENERATION: u16 = SUBSYSTEM | 16;
pub const TRACE: u16 = SUBSYSTEM | 17;
pub const DESTROY_TABLE: u16 = SUBSYSTEM | 26;
pub const DESTROY_CHAIN: u16 = SUBSYSTEM | 27;
pub const DESTROY_RULE: u16 = SUBSYSTEM | 28;

/// In every kind of object, this attribute holds the table's name.
pub const TABLE: u16 = 1;
pub const TABLE_FLAGS: u16 = 2;
pub const CHAIN_NAME: u16 = 3;
pub const CHAIN_HOOK: u16 = 4;
pub const CHAIN_POLICY: u16 = 5;
pub const CHAIN_TYPE: u16 = 7;
pub const RULE_CHAIN: u16 = 2;
pub const RULE_HANDLE: u16 = 3;
pub const RULE_EXPRESSIONS: u16 = 4;

pub fn write_hook(hook: Hook, chain: &mut Vec<u8>) {
    netlink::push_nested(chain, CHAIN_HOOK, &|nested| {
        netlink::push_number(nested, 1, hook.point as u32);
        netlink::push_number(nested, 2, hook.priority as u32);
    });
    netlink::push_text(chain, CHAIN_TYPE, hook.kind());
}

pub fn read_hook(chain: Attributes) -> Option<Hook> {
    let hook = chain.nested(CHAIN_HOOK)?;
    Some(Hook {
        is_nat: chain.text(CHAIN_TYPE) == Some("nat"),
        point: hook.number(1)? as i32,
        priority: hook.number(2)? as i32,
    })
}

/// A table, with its family as netlink numbers it.
#[derive(Clone, Copy)]
pub struct Table<'a> {
    pub code: u8,
    pub name: &'a str,
}

impl Table<'_> {
    pub fn new(family: Family, name: &str) -> Table<'_> {
        Table { code: netlink::family_code(family), name }
    }

    /// The start of a request about the table, or about the chain or set that `member` names.
    fn address(self, member: Option<(u16, &str)>) -> Vec<u8> {
        let mut message = vec![self.code, 0, 0, 0];
        netlink::push_text(&mut message, TABLE, self.name);
        member.into_iter().for_each(|(kind, name)| netlink::push_text(&mut message, kind, name));
        message
    }

    /// Dumps the table's objects of one kind. Some kernels send those of every table, so the
    /// replies are filtered.
    pub fn dump(
        self,
        netlink: &mut Netlink,
        kind: u16,
        member: Option<(u16, &str)>,
        each: &mut dyn FnMut(Attributes),
    ) -> io::Result<()> {
        netlink.request(kind, DUMP, &self.address(member), &mut |payload| {
            let object = Attributes::after(HEADER, payload);
            if object.text(TABLE) == Some(self.name)
                && member.is_none_or(|(kind, name)| object.text(kind) == Some(name))
            {
                each(object);
            }
        })
    }

    pub fn has_chain(self, netlink: &mut Netlink, chain: &str) -> io::Result<bool> {
        match netlink.send(GET_CHAIN, 0, &self.address(Some((CHAIN_NAME, chain)))) {
            Err(error) if netlink::means_absent(&error) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }
}

pub fn family_of(payload: &[u8]) -> Option<Family> {
    Family::BOTH.into_iter().find(|family| payload.first() == Some(&netlink::family_code(*family)))
}

/// Asks for the count of commits, which any kernel with nf_tables can tell.
pub fn ping() -> io::Result<()> {
    Netlink::netfilter()?.send(GET_GENERATION, 0, &[0; HEADER])
}

/// Whether the `ip` or the `ip6` family has a table of this name.
pub fn has_table(name: &str) -> io::Result<bool> {
    let mut exists = false;
    Netlink::netfilter()?.request(GET_TABLE, DUMP, &[0; HEADER], &mut |payload| {
        let table = Attributes::after(HEADER, payload);
        exists |= family_of(payload).is_some() && table.text(TABLE) == Some(name);
    })?;
    Ok(exists)
}

/// A non-blocking socket that receives one of nfnetlink's multicast groups.
pub fn subscribe(group: i32) -> io::Result<socket2::Socket> {
    /// Room for a second of a busy neighbour's messages. The kernel uses only what is queued.
    const QUEUE_BYTES: i32 = 1 << 20;
    let socket = netlink::socket(libc::NETLINK_NETFILTER)?;
    super::sys::bind_netlink(&socket, 1 << (group - 1))?;
    super::sys::enlarge_receive_buffer(&socket, QUEUE_BYTES)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

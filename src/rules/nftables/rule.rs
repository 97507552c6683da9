//! The matches and statements that our rules are made of. `text` writes each in the syntax of
//! `nft`, and the data plane encodes each for the kernel.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use model::net::Protocol;

use super::{ChainName, Set};

pub type Rule = Box<[Term]>;

/// A match or a statement. A `bool` is false where the match is negated.
#[derive(Clone, Debug, PartialEq)]
pub enum Term {
    Source(IpNet, bool),
    Destination(IpNet, bool),
    SourceBetween(IpAddr, IpAddr),
    /// Matches the input interface. A final `+` stands for any ending.
    Interface(Arc<str>, bool),
    FromLoopback,
    LocalSource,
    LocalDestination,
    Protocol(Protocol),
    Flow(Flow),
    Marked(u32),
    OneIn(u32),
    ToClusterIp,
    /// The packet's protocol is in the set `lead`.
    HasLead,
    /// The pair of the source, masked to so many bits, and the destination is in the set
    /// `hairpins`.
    Hairpin(u8),
    /// The client sticks to the endpoint with this id.
    IsSticky(u32),

    /// Records that the client sticks to the endpoint with this id, for so many seconds. The rest
    /// of the rule is skipped if the set is full.
    UpdateSticky(u32, u32),
    SetMark(u32),
    FlipMark(u32),
    /// Goes to the chain that the map `services` has for the packet's destination.
    ToService,
    ToPort(Set),
    Pick(Pick),
    Dnat(SocketAddr),
    Snat(IpAddr),
    Masquerade,
    Reject,
    Drop,
    Accept,
    Jump(&'static str),
    Goto(ChainName),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flow {
    Invalid,
    New,
    /// Established or related.
    Established,
    Translated,
}

/// Translates to one of `count` endpoints in the maps, from the index `first` on.
///
/// `nft` cannot parse a random number as part of a key of plain types. So the rule stores the
/// number in the packet's priority, reads it from there, and then restores the priority.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pick {
    pub first: u32,
    pub count: u32,
    pub is_node_port: bool,
    pub has_one_port: bool,
}

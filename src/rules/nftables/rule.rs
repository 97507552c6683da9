//! What our rules are made of. `text` spells each term for `nft`, and `system` for the kernel.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use model::net::Protocol;

use super::Set;

pub type Rule = Box<[Term]>;

/// A condition or an action. A `bool` is false where the condition is turned round.
#[derive(Clone, Debug, PartialEq)]
pub enum Term {
    Source(IpNet, bool),
    Destination(IpNet, bool),
    SourceBetween(IpAddr, IpAddr),
    /// A final `+` matches any ending.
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
    /// The source, cut to so many bits, and the destination are among the hairpins.
    Hairpin(u8),
    /// The client sticks to the endpoint with this id.
    Stuck(u32),

    /// Notes that it does, for so many seconds. It ends the rule if there is no room.
    Stick(u32, u32),
    SetMark(u32),
    FlipMark(u32),
    /// Goes to the chain that the map of Services has for the packet, or a map of ports.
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
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flow {
    Invalid,
    New,
    /// Established or related.
    Known,
    Translated,
}

/// Translates to one of `count` endpoints in the maps, from the index `first` on.
///
/// `nft` cannot read a random number as part of a key of plain types. So the number passes through
/// the packet's priority, which gets its own value back within the rule.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pick {
    pub first: u32,
    pub count: u32,
    pub is_node_port: bool,
    pub has_one_port: bool,
}

//! The table's sets and maps, and their elements.
//!
//! `nft` can print a set, and parse its own output, only if the set has plain types or carries user
//! data in a format that differs between its versions. So the types here are plain: an index is
//! declared as a traffic class, and an endpoint's address and port are the values of two maps.

use std::net::IpAddr;
use std::rc::Rc;

use model::net::{Family, Protocol};

use super::ChainName;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::EnumIter)]
pub enum Set {
    /// For each address and port of a Service, the chain that serves it.
    Services,
    NodePorts,
    /// Node ports without an endpoint, which iptables mode closes on every address of the node.
    ClosedPorts,
    /// Maps a frontend and an index to the address of an endpoint. A node port has the address 0
    /// here.
    Endpoints,
    /// Maps a frontend to the port that all its endpoints share.
    TargetPorts,
    /// Maps a frontend and an index to the port of an endpoint, where the ports differ.
    EndpointPorts,
    /// The sources that are masqueraded on their way to an endpoint.
    Hairpins,
    /// ClusterIPs, which nftables mode closes on all ports but their Services' own.
    ClusterIps,
    /// Clients, each with the id of its endpoint. The kernel fills it.
    Sticky,
    /// The protocols in which we go before iptables on the node's own addresses.
    Lead,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Field {
    Address,
    Protocol,
    Port,
    Index,
    Id,
    Verdict,
}

impl Set {
    /// The size of the set `sticky`. Further clients are served without affinity. The kernel
    /// preallocates by the low 16 bits of the size, so those are zero.
    pub const MOST_STICKY: u32 = 1 << 18;

    /// The set's name, the fields of its key, and the field of its value if it is a map.
    pub fn shape(self) -> (&'static str, &'static [Field], Option<Field>) {
        use Field::*;
        match self {
            Set::Services => ("services", &[Address, Protocol, Port], Some(Verdict)),
            Set::NodePorts => ("node-ports", &[Protocol, Port], Some(Verdict)),
            Set::ClosedPorts => ("closed-ports", &[Protocol, Port], Some(Verdict)),
            Set::Endpoints => ("endpoints", &[Address, Protocol, Port, Index], Some(Address)),
            Set::TargetPorts => ("target-ports", &[Address, Protocol, Port], Some(Port)),
            Set::EndpointPorts => ("endpoint-ports", &[Address, Protocol, Port, Index], Some(Port)),
            Set::Hairpins => ("hairpins", &[Address, Address], None),
            Set::ClusterIps => ("closed-ips", &[Address], None),
            Set::Sticky => ("sticky", &[Address, Id], None),
            Set::Lead => ("lead", &[Protocol], None),
        }
    }

    pub fn name(self) -> &'static str {
        self.shape().0
    }
}

/// Identifies a group of elements that are written together. Several Services may want the same
/// key, and then one of them wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Key {
    Frontend(IpAddr, Protocol, u16),
    ClosedPort(Protocol, u16),
    /// A source, or the start of its subnet, and an endpoint.
    Hairpin(IpAddr, IpAddr),
    ClusterIp(IpAddr),
}

/// What sets one element apart from the others of its [`Key`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ElementValue {
    Address(u32, IpAddr),
    Port(u32, u16),
    TargetPort(u16),
    Goto(ChainName),
    Member,
}

/// All the values of one key, sorted.
pub type ElementValues = Rc<[ElementValue]>;

impl ElementValue {
    /// Two values with the same slot have the same key in the same set, so the kernel holds only
    /// one of them. Slots sort in the order of their values.
    pub fn slot(&self) -> (u8, u32) {
        match self {
            ElementValue::Address(index, _) => (0, *index),
            ElementValue::Port(index, _) => (1, *index),
            ElementValue::TargetPort(_) => (2, 0),
            ElementValue::Goto(_) => (3, 0),
            ElementValue::Member => (4, 0),
        }
    }

    /// The one of the sorted `values` that has the same slot as this value.
    pub(super) fn in_same_slot<'a>(&self, values: &'a [ElementValue]) -> Option<&'a ElementValue> {
        values.binary_search_by_key(&self.slot(), ElementValue::slot).ok().map(|at| &values[at])
    }

    /// Whether it is an endpoint's address or port.
    pub(super) fn is_endpoint(&self) -> bool {
        !matches!(self, ElementValue::Goto(_) | ElementValue::Member)
    }

    pub fn chain(&self) -> Option<&ChainName> {
        if let ElementValue::Goto(chain) = self { Some(chain) } else { None }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Element<'a>(pub &'a Key, pub &'a ElementValue);

/// The value of a [`Field`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FieldValue<'a> {
    Address(IpAddr),
    Protocol(Protocol),
    Port(u16),
    Index(u32),
    Goto(&'a str),
}

impl<'a> Element<'a> {
    pub fn chain(self) -> Option<&'a ChainName> {
        self.1.chain()
    }

    pub fn set(self) -> Set {
        match (self.0, self.1) {
            (Key::ClosedPort(..), _) => Set::ClosedPorts,
            (Key::Hairpin(..), _) => Set::Hairpins,
            (Key::ClusterIp(_), _) => Set::ClusterIps,
            (_, ElementValue::Address(..)) => Set::Endpoints,
            (_, ElementValue::Port(..)) => Set::EndpointPorts,
            (_, ElementValue::TargetPort(_)) => Set::TargetPorts,
            (Key::Frontend(ip, ..), _) if ip.is_unspecified() => Set::NodePorts,
            _ => Set::Services,
        }
    }

    pub fn key(self) -> impl Iterator<Item = FieldValue<'a>> {
        let index = match self.1 {
            ElementValue::Address(index, _) | ElementValue::Port(index, _) => {
                Some(FieldValue::Index(*index))
            }
            _ => None,
        };
        let address = |ip| Some(FieldValue::Address(ip));
        let fields = match *self.0 {
            Key::Frontend(ip, protocol, port) => [
                address(ip).filter(|_| self.set() != Set::NodePorts),
                Some(FieldValue::Protocol(protocol)),
                Some(FieldValue::Port(port)),
                index,
            ],
            Key::ClosedPort(protocol, port) => {
                [Some(FieldValue::Protocol(protocol)), Some(FieldValue::Port(port)), None, None]
            }
            Key::Hairpin(source, endpoint) => [address(source), address(endpoint), None, None],
            Key::ClusterIp(ip) => [address(ip), None, None, None],
        };
        fields.into_iter().flatten()
    }

    pub fn value(self) -> Option<FieldValue<'a>> {
        Some(match self.1 {
            ElementValue::Address(_, ip) => FieldValue::Address(*ip),
            ElementValue::Port(_, port) | ElementValue::TargetPort(port) => FieldValue::Port(*port),
            ElementValue::Goto(chain) => FieldValue::Goto(chain),
            ElementValue::Member => return None,
        })
    }

    /// Reads an element from the fields of its key and its value. Returns `None` for one that we
    /// could never have written.
    pub fn from_data(family: Family, set: Set, data: &[FieldValue]) -> Option<(Key, ElementValue)> {
        use FieldValue::*;
        let (key, rest) = match *data {
            [Address(ip), Protocol(protocol), Port(port), ref rest @ ..] => {
                (Key::Frontend(ip, protocol, port), rest)
            }
            [Protocol(protocol), Port(port), ref rest @ ..] if set == Set::ClosedPorts => {
                (Key::ClosedPort(protocol, port), rest)
            }
            [Protocol(protocol), Port(port), ref rest @ ..] => {
                (Key::Frontend(family.unspecified(), protocol, port), rest)
            }
            [Address(source), Address(endpoint)] => (Key::Hairpin(source, endpoint), &[][..]),
            [Address(ip)] => (Key::ClusterIp(ip), &[][..]),
            _ => return None,
        };
        let value = match *rest {
            [Index(index), Address(ip)] => ElementValue::Address(index, ip),
            [Index(index), Port(port)] => ElementValue::Port(index, port),
            [Port(port)] => ElementValue::TargetPort(port),
            [Goto(chain)] => ElementValue::Goto(chain.into()),
            [] => ElementValue::Member,
            _ => return None,
        };
        (Element(&key, &value).set() == set).then_some((key, value))
    }
}

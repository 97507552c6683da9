//! A typed rule. Its parts hold only addresses, numbers, hashes and fixed text, so nothing from
//! the API can reach iptables unparsed.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use model::net::{Family, Protocol};

use super::Chain;
use super::chain::Hash;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    pub matches: Box<[Match]>,
    pub target: Target,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Match {
    Source(IpNet),
    NotSource(IpNet),
    /// The source address, masked by `mask`, equals `bits`.
    SourceBits {
        family: Family,
        bits: u8,
        mask: u8,
    },
    Destination(IpNet),
    NotDestination(IpNet),
    Interface(Arc<str>),
    NotInterface(Arc<str>),
    Protocol(Protocol),
    /// An inclusive range of destination ports. A match on ports must follow a [`Match::Protocol`].
    Ports(Protocol, u16, u16),
    SourcePorts(Protocol, u16, u16),
    State(&'static str),
    NotState(&'static str),
    /// The destination before DNAT.
    OriginalDestination(IpNet),
    OriginalPorts(u16, u16),
    LocalSource,
    LocalDestination,
    Marked(u32),
    NotMarked(u32),
    /// Matches this fraction of connections at random: a numerator and a denominator.
    Chance(u32, u32),
    /// Matches if the source used this endpoint within so many seconds, and restarts that timer.
    Recent(Hash, u32),
    /// Always matches, and notes that the source uses this endpoint.
    Remember(Hash),
    Comment(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Jump(Chain),
    Dnat(IpAddr, u16),
    Snat { to: IpAddr, random_fully: bool },
    Masquerade { random_fully: bool },
    SetMark(u32),
    FlipMark(u32),
    Accept,
    Drop,
    Reject,
    Return,
}

impl Rule {
    pub fn new(matches: impl IntoIterator<Item = Match>, target: Target) -> Rule {
        Rule { matches: matches.into_iter().filter(|part| !part.matches_all()).collect(), target }
    }

    pub fn jump(matches: impl IntoIterator<Item = Match>, chain: Chain) -> Rule {
        Rule::new(matches, Target::Jump(chain))
    }

    /// iptables requires a protocol for DNAT to a port, so one is added where it is missing.
    pub(super) fn to_endpoint(mut matches: Vec<Match>, protocol: Protocol, target: Target) -> Rule {
        if matches!(target, Target::Dnat(..)) && !matches.contains(&Match::Protocol(protocol)) {
            matches.insert(0, Match::Protocol(protocol));
        }
        Rule::new(matches, target)
    }

    pub fn jumps_to(&self) -> Option<Chain> {
        if let Target::Jump(chain) = self.target { Some(chain) } else { None }
    }
}

impl Match {
    pub fn port(protocol: Protocol, port: u16) -> [Match; 2] {
        [Match::Protocol(protocol), Match::Ports(protocol, port, port)]
    }

    /// Whether every packet matches. iptables omits such a match, so the rule would not list as it
    /// was written.
    fn matches_all(&self) -> bool {
        match self {
            Match::Source(net) | Match::Destination(net) | Match::OriginalDestination(net) => {
                net.prefix_len() == 0
            }
            Match::Ports(_, 0, u16::MAX) | Match::OriginalPorts(0, u16::MAX) => true,
            _ => false,
        }
    }

    fn module(&self) -> Option<&'static str> {
        use Match::*;
        match self {
            Source(_) | NotSource(_) | SourceBits { .. } | Protocol(_) => None,
            Destination(_) | NotDestination(_) | Interface(_) | NotInterface(_) => None,
            Ports(protocol, ..) | SourcePorts(protocol, ..) => Some(protocol.name()),
            State(_) | NotState(_) | OriginalDestination(_) | OriginalPorts(..) => {
                Some("conntrack")
            }
            LocalSource | LocalDestination => Some("addrtype"),
            Marked(_) | NotMarked(_) => Some("mark"),
            Chance(..) => Some("statistic"),
            Recent(..) | Remember(_) => Some("recent"),
            Comment(_) => Some("comment"),
        }
    }
}

/// The rule as it follows `-A CHAIN`, with a space before each word.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut loaded = None;
        for part in &self.matches {
            if let Some(module) = part.module().filter(|module| loaded != Some(*module)) {
                write!(f, " -m {module}")?;
                loaded = Some(module);
            }
            write!(f, " {part}")?;
        }
        write!(f, " -j {}", self.target)
    }
}

impl fmt::Display for Match {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut ports = |option, first: &u16, last: &u16| match first == last {
            true => write!(f, "{option} {first}"),
            false => write!(f, "{option} {first}:{last}"),
        };
        match self {
            Match::Ports(_, first, last) => ports("--dport", first, last),
            Match::SourcePorts(_, first, last) => ports("--sport", first, last),
            Match::OriginalPorts(first, last) => ports("--ctorigdstport", first, last),
            Match::Source(net) => write!(f, "-s {net}"),
            Match::NotSource(net) => write!(f, "! -s {net}"),
            Match::SourceBits { family, bits, mask } => {
                let [bits, mask] = [*bits, *mask].map(|low_bits| family.address(low_bits.into()));
                write!(f, "-s {bits}/{mask}")
            }
            Match::Destination(net) => write!(f, "-d {net}"),
            Match::NotDestination(net) => write!(f, "! -d {net}"),
            Match::Interface(name) => write!(f, "-i {name}"),
            Match::NotInterface(name) => write!(f, "! -i {name}"),
            Match::Protocol(protocol) => write!(f, "-p {protocol}"),
            Match::State(states) => write!(f, "--ctstate {states}"),
            Match::NotState(states) => write!(f, "! --ctstate {states}"),
            Match::OriginalDestination(net) => write!(f, "--ctorigdst {net}"),
            Match::LocalSource => f.write_str("--src-type LOCAL"),
            Match::LocalDestination => f.write_str("--dst-type LOCAL"),
            Match::Marked(mark) => write!(f, "--mark {mark:#x}/{mark:#x}"),
            Match::NotMarked(mark) => write!(f, "! --mark {mark:#x}/{mark:#x}"),
            Match::Chance(part, whole) => {
                let (part, whole) = (u64::from(*part), u64::from(*whole));
                let ten_digits = (10_000_000_000 * part + whole / 2) / whole;
                write!(f, "--mode random --probability 0.{ten_digits:010}")
            }
            Match::Recent(endpoint, seconds) => {
                let list = Chain::Endpoint(*endpoint);
                write!(f, "--update --seconds {seconds} --reap --name {list}")
            }
            Match::Remember(endpoint) => write!(f, "--set --name {}", Chain::Endpoint(*endpoint)),
            Match::Comment(text) => write!(f, "--comment \"{text}\""),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let ports = |random_fully| if random_fully { " --random-fully" } else { "" };
        match *self {
            Target::Jump(chain) => chain.fmt(f),
            Target::Dnat(ip, port) => {
                write!(f, "DNAT --to-destination {}", SocketAddr::new(ip, port))
            }
            Target::Snat { to, random_fully } => {
                write!(f, "SNAT --to-source {to}{}", ports(random_fully))
            }
            Target::Masquerade { random_fully } => write!(f, "MASQUERADE{}", ports(random_fully)),
            Target::SetMark(mark) => write!(f, "MARK --set-xmark {mark:#x}/{mark:#x}"),
            Target::FlipMark(mark) => write!(f, "MARK --set-xmark {mark:#x}/0x0"),
            Target::Accept => f.write_str("ACCEPT"),
            Target::Drop => f.write_str("DROP"),
            Target::Reject => f.write_str("REJECT"),
            Target::Return => f.write_str("RETURN"),
        }
    }
}

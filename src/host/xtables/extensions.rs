//! The settings of the iptables extensions that we use, read from their C structs in
//! `linux/netfilter/xt_*.h`. Each function gives `None` for a setting that it does not know.

use std::net::{IpAddr, SocketAddr};

use model::net::{self, Family};
use rules::iptables::UNREAD;

use super::decode::word;

/// A struct's bytes. Numbers are in the host's order.
#[derive(Clone, Copy)]
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn bytes(self, at: usize, length: usize) -> Option<&'a [u8]> {
        self.0.get(at..at + length)
    }

    fn u8(self, at: usize) -> Option<u8> {
        self.0.get(at).copied()
    }

    fn u16(self, at: usize) -> Option<u16> {
        self.0.get(at..)?.first_chunk().copied().map(u16::from_ne_bytes)
    }

    fn u32(self, at: usize) -> Option<u32> {
        self.0.get(at..)?.first_chunk().copied().map(u32::from_ne_bytes)
    }

    fn are_zero(self, at: usize, length: usize) -> Option<()> {
        self.bytes(at, length)?.iter().all(|byte| *byte == 0).then_some(())
    }

    /// Two ranges of ports, each left out if it takes all.
    fn port_ranges(self, options: [&str; 2]) -> Option<String> {
        let mut words = Vec::new();
        for (option, at) in options.into_iter().zip([0, 4]) {
            let (first, last) = (self.u16(at)?, self.u16(at + 2)?);
            words.extend(((first, last) != (0, u16::MAX)).then(|| ports(option, first, last)));
        }
        Some(words.join(" "))
    }
}

pub(super) fn ports(option: &str, first: u16, last: u16) -> String {
    if first == last { format!("{option} {first}") } else { format!("{option} {first}:{last}") }
}

/// The address that starts with these bytes.
fn address(family: Family, start: &[u8]) -> IpAddr {
    let bytes = start.iter().chain(std::iter::repeat(&0)).take(usize::from(family.bits() / 8));
    family.address(bytes.fold(0, |bits, byte| bits << 8 | u128::from(*byte)))
}

pub fn range(family: Family, value: &[u8], mask: &[u8]) -> String {
    let (value, mask) = (address(family, value), address(family, mask));
    let bits = net::bits_of(mask) << (128 - family.bits());
    match bits.leading_ones() == bits.count_ones() {
        true => format!("{value}/{}", bits.count_ones()),
        false => format!("{value}/{mask}"),
    }
}

pub fn c_text(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default())
}

pub(super) fn comment(bytes: &[u8]) -> String {
    let is_odd = |character: char| character.is_control() || "\"\\".contains(character);
    format!("--comment \"{}\"", c_text(bytes).replace(is_odd, "?"))
}

pub fn of_match(family: Family, name: &str, revision: u32, info: &[u8]) -> Option<String> {
    const LOCAL: u16 = 1 << 2;
    let fields = Fields(info);
    match (name, revision) {
        ("tcp", 0) => {
            let ports = fields.are_zero(11, 1).and(fields.port_ranges(["--sport", "--dport"]))?;
            // The ports still tell how much a rule with TCP flags or options can match.
            Some(if fields.are_zero(8, 3).is_some() { ports } else { format!("{ports} {UNREAD}") })
        }
        ("udp", 0) => fields.are_zero(8, 1).and(fields.port_ranges(["--sport", "--dport"])),
        ("sctp", 0) => {
            // These flags say which of the source and destination ports count.
            let port = |option, at| Some(ports(option, fields.u16(at)?, fields.u16(at + 2)?));
            match (fields.u32(284)?, fields.u32(288)?) {
                (1, 0) => port("--sport", 4),
                (2, 0) => port("--dport", 0),
                _ => None,
            }
        }
        ("multiport", 1) => multiport(fields),
        ("comment", 0) => Some(comment(info)),
        ("conntrack", 3) => conntrack(family, fields),
        ("addrtype", 1) => match (fields.u16(0)?, fields.u16(2)?, fields.u32(4)?) {
            (LOCAL, 0, 0) => Some("--src-type LOCAL".into()),
            (0, LOCAL, 0) => Some("--dst-type LOCAL".into()),
            _ => None,
        },
        ("mark", 1) => {
            let not = if fields.u8(8)? == 0 { "" } else { "! " };
            Some(format!("{not}--mark {:#x}/{:#x}", fields.u32(0)?, fields.u32(4)?))
        }
        ("statistic", 0) => {
            let probability = f64::from(fields.u32(4)?) / f64::from(1u32 << 31);
            fields.are_zero(0, 4).map(|()| format!("--mode random --probability {probability:.11}"))
        }
        ("recent", 1) => recent(family, fields),
        _ => None,
    }
}

/// Our rules have no list of ports, but a neighbour's DROP rule is judged by its ports.
fn multiport(fields: Fields) -> Option<String> {
    let option = ["--sports", "--dports", "--ports"].get(usize::from(fields.u8(0)?))?;
    let mut text = format!("{}{option} ", if fields.u8(47)? == 0 { "" } else { "! " });
    for index in 0..usize::from(fields.u8(1)?) {
        let starts_range = fields.u8(32 + index)? != 0;
        text += &format!("{}{}", fields.u16(2 + 2 * index)?, if starts_range { ':' } else { ',' });
    }
    Some(text.trim_end_matches(',').into())
}

fn conntrack(family: Family, fields: Fields) -> Option<String> {
    const STATE: u16 = 1;
    const ORIGINAL_DESTINATION: u16 = 1 << 3;
    const ORIGINAL_PORT: u16 = 1 << 9;
    /// The rule was written with `-m state`, which means the same.
    const ALIAS: u16 = 1 << 13;
    const STATES: [(u16, &str); 7] = [
        (1, "INVALID"),
        (1 << 3, "NEW"),
        (1 << 2, "RELATED"),
        (1 << 1, "ESTABLISHED"),
        (1 << 8, "UNTRACKED"),
        (1 << 6, "SNAT"),
        (1 << 7, "DNAT"),
    ];
    let (used, negated, states) = (fields.u16(146)?, fields.u16(148)?, fields.u16(150)?);
    if used & !(STATE | ORIGINAL_DESTINATION | ORIGINAL_PORT | ALIAS) != 0 || negated & !STATE != 0
    {
        return None;
    }
    let states: Vec<_> = STATES.iter().filter(|(bit, _)| states & bit != 0).map(|s| s.1).collect();
    let not = if negated == 0 { "" } else { "! " };
    let parts = [
        (STATE, format!("{not}--ctstate {}", states.join(","))),
        (
            ORIGINAL_DESTINATION,
            format!("--ctorigdst {}", range(family, fields.bytes(32, 16)?, fields.bytes(48, 16)?)),
        ),
        (ORIGINAL_PORT, ports("--ctorigdstport", fields.u16(140)?, fields.u16(156)?)),
    ];
    let parts = parts.into_iter().filter_map(|(bit, words)| (used & bit != 0).then_some(words));
    Some(parts.collect::<Vec<_>>().join(" "))
}

fn recent(family: Family, fields: Fields) -> Option<String> {
    const SET: u8 = 2;
    const UPDATE_AND_REAP: u8 = 4 | 32;
    // No hit count, not inverted, and by the source.
    fields.are_zero(4, 4).and(fields.are_zero(9, 1)).and(fields.are_zero(210, 1))?;
    let (list, mask) = (c_text(fields.bytes(10, 200)?), address(family, fields.bytes(212, 16)?));
    let action = match (fields.u8(8)?, fields.u32(0)?) {
        (SET, 0) => "--set".into(),
        (UPDATE_AND_REAP, seconds) => format!("--update --seconds {seconds} --reap"),
        _ => return None,
    };
    Some(format!("{action} --name {} --mask {mask}", word(&list)))
}

/// What follows the target's name.
pub(super) fn of_target(family: Family, name: &str, revision: u32, info: &[u8]) -> Option<String> {
    let fields = Fields(info);
    match (name, revision) {
        ("MARK", 2) => Some(format!("--set-xmark {:#x}/{:#x}", fields.u32(0)?, fields.u32(4)?)),
        // Port unreachable, which is the default.
        ("REJECT", 0) => (fields.u32(0)? == family.pick(3, 4)).then(String::new),
        ("DNAT" | "SNAT" | "MASQUERADE", 0..=2) => translation(family, name, revision, fields),
        _ => None,
    }
}

fn translation(family: Family, name: &str, revision: u32, fields: Fields) -> Option<String> {
    const HAS_ADDRESS: u32 = 1;
    const HAS_PORT: u32 = 2;
    const RANDOM_FULLY: u32 = 16;
    // The first revision of IPv4 has a count before it, and addresses of four bytes.
    let (start, width) = if (family, revision) == (Family::V4, 0) { (4, 4) } else { (0, 16) };
    let (flags, ips, ports) = (fields.u32(start)?, start + 4, start + 4 + 2 * width);
    let ip = address(family, fields.bytes(ips, width)?);
    let port = u16::from_be(fields.u16(ports)?);
    let is_single = ip == address(family, fields.bytes(ips + width, width)?)
        && fields.u16(ports) == fields.u16(ports + 2);
    let words = match (name, flags & !RANDOM_FULLY) {
        ("MASQUERADE", 0) => None,
        ("SNAT", HAS_ADDRESS) if is_single => Some(format!("--to-source {ip}")),
        ("DNAT", flags) if is_single && flags == HAS_ADDRESS | HAS_PORT => {
            Some(format!("--to-destination {}", SocketAddr::new(ip, port)))
        }
        _ => return None,
    };
    let random = (flags & RANDOM_FULLY != 0).then(|| "--random-fully".into());
    Some(words.into_iter().chain(random).collect::<Vec<_>>().join(" "))
}

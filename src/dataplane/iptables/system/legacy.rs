//! What the legacy backend tells without a process. The layouts are those of
//! `linux/netfilter_ipv4/ip_tables.h` and its IPv6 twin.

use std::fmt::Write;
use std::io;

use model::net::Family;
use rules::iptables::UNREAD;

use crate::dataplane::iptables::fingerprint::Fingerprint;
use crate::host::netlink::u32_at;
use crate::host::sys;
use crate::host::xtables::{extensions, word};

/// The tables of a [`Fingerprint`], with their entries when empty.
const WATCHED: [(&str, u32); 3] = [("filter", 4), ("nat", 5), ("mangle", 6)];
/// In the kernel's order.
const HOOKS: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const NAME_BYTES: usize = 32;
/// Of a match or a target: its length, name and revision.
const EXTENSION_HEAD: usize = 32;

/// The tables that exist, one on each line.
pub(super) fn tables(family: Family) -> io::Result<String> {
    let path = family
        .pick("/proc/thread-self/net/ip_tables_names", "/proc/thread-self/net/ip6_tables_names");
    match std::fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        names => names,
    }
}

pub(super) fn has_nat() -> bool {
    tables(Family::V4).is_ok_and(|names| names.lines().any(|name| name == "nat"))
}

/// A table that does not exist has size 0. It is not asked about, since that would create it.
pub(super) fn fingerprint(family: Family) -> Fingerprint {
    let existing = tables(family).unwrap_or_default();
    Fingerprint::Legacy(WATCHED.map(|(table, empty)| {
        let exists = existing.lines().any(|name| name == table);
        exists.then(|| size(family, table).ok()).flatten().unwrap_or((empty, 0))
    }))
}

/// In entries and in bytes.
pub fn size(family: Family, table: &str) -> io::Result<(u32, u32)> {
    Shape::ask(family, table).map(|shape| (shape.entries, shape.bytes))
}

/// Which of the filter table's built-in chains drop by policy. No fingerprint shows that.
pub(super) fn dropping_policies(family: Family) -> Option<[bool; 5]> {
    tables(family).ok()?.lines().find(|name| *name == "filter")?;
    let (shape, entries) = read(family, "filter").ok()?;
    let drops = |(_, end)| Entry::at(family, &entries, end)?.verdict().filter(|it| *it == DROP);
    Some(shape.chains.map(|chain| chain.and_then(drops).is_some()))
}

/// As much of `iptables-save`'s text as tells whose the rules are, and whether they turn packets away.
pub fn sketch(family: Family, each_line: &mut dyn FnMut(&str)) -> io::Result<()> {
    for table in tables(family)?.lines() {
        let (shape, entries) = read(family, table)?;
        each_line(&format!("*{table}"));
        sketch_table(family, &shape.chains, &entries, each_line);
    }
    Ok(())
}

/// For each of [`HOOKS`] that a table has: the offsets of its first entry, and of its policy.
pub type BuiltIn = [Option<(usize, usize)>; 5];

struct Shape {
    chains: BuiltIn,
    entries: u32,
    bytes: u32,
}

impl Shape {
    fn ask(family: Family, table: &str) -> io::Result<Shape> {
        let mut info = question(table, 13 * 4);
        sys::ask_legacy(family, GET_INFO, &mut info)?;
        let field = |index: usize| u32_at(&info, NAME_BYTES + 4 * index).unwrap_or_default();
        let chain = |hook: usize| {
            (field(0) & 1 << hook != 0)
                .then(|| (field(1 + hook) as usize, field(6 + hook) as usize))
        };
        Ok(Shape { chains: std::array::from_fn(chain), entries: field(11), bytes: field(12) })
    }
}

fn question(table: &str, room: usize) -> Vec<u8> {
    let mut bytes: Vec<u8> = table.bytes().take(NAME_BYTES - 1).collect();
    bytes.resize(NAME_BYTES + room, 0);
    bytes
}

fn read(family: Family, table: &str) -> io::Result<(Shape, Vec<u8>)> {
    let shape = Shape::ask(family, table)?;
    let mut reply = question(table, 8 + shape.bytes as usize);
    reply[NAME_BYTES..][..4].copy_from_slice(&shape.bytes.to_ne_bytes());
    sys::ask_legacy(family, GET_ENTRIES, &mut reply)?;
    reply.drain(..NAME_BYTES + 8);
    Ok((shape, reply))
}

const DROP: i32 = -1;
const ACCEPT: i32 = -2;

pub fn sketch_table(
    family: Family,
    built_in: &BuiltIn,
    bytes: &[u8],
    each_line: &mut dyn FnMut(&str),
) {
    let entries = || {
        let first = Entry::at(family, bytes, 0).map(|entry| (0, entry));
        std::iter::successors(first, |(at, entry)| {
            let next = at + entry.length;
            Some((next, Entry::at(family, bytes, next)?))
        })
    };
    // Where each chain's rules start, and its name.
    let mut chains = Vec::new();
    for (at, entry) in entries() {
        for (name, (start, end)) in HOOKS.iter().zip(built_in).filter_map(|(a, b)| Some((a, (*b)?)))
        {
            chains.extend((at == start).then(|| (at, name.to_string())));
            if at == end {
                each_line(&format!(
                    ":{name} {}",
                    if entry.verdict() == Some(DROP) { "DROP" } else { "ACCEPT" }
                ));
            }
        }
        if let Some(name) = entry.heads_chain().filter(|name| name != "ERROR") {
            each_line(&format!(":{name} -"));
            chains.push((at + entry.length, name));
        }
    }
    let chain_at = |at: usize| {
        let index = chains.partition_point(|(start, _)| *start <= at).checked_sub(1)?;
        Some(chains[index].1.as_str())
    };
    for ((at, entry), (next_at, next)) in entries().zip(entries().skip(1)) {
        // A chain's last entry is its policy, or its return.
        let is_last =
            next.heads_chain().is_some() || built_in.iter().flatten().any(|it| it.0 == next_at);
        let Some(chain) = chain_at(at).filter(|_| !is_last && entry.heads_chain().is_none()) else {
            continue;
        };
        let target = match entry.verdict() {
            None => entry.target.name.as_str(),
            Some(DROP) => "DROP",
            Some(ACCEPT) => "ACCEPT",
            Some(to @ 0..) if to as usize != next_at => chain_at(to as usize).unwrap_or("RETURN"),
            Some(_) => "RETURN",
        };
        each_line(&format!("-A {chain}{} -j {target}", entry.conditions(family)));
    }
}

struct Entry<'a> {
    length: usize,
    /// The source, the destination and their masks.
    addresses: &'a [u8],
    /// The interfaces and their masks.
    interfaces: &'a [u8],
    protocol: usize,
    /// Which of those are turned round.
    inverted: u8,
    matches: &'a [u8],
    target: Extension<'a>,
}

struct Extension<'a> {
    name: String,
    revision: u32,
    settings: &'a [u8],
}

fn length_at(bytes: &[u8], at: usize) -> Option<usize> {
    bytes.get(at..)?.first_chunk().map(|pair| u16::from_ne_bytes(*pair).into())
}

fn name_in(bytes: &[u8]) -> String {
    word(&extensions::c_text(bytes)).into()
}

impl<'a> Extension<'a> {
    /// With the bytes that follow it.
    fn first_of(bytes: &'a [u8]) -> Option<(Extension<'a>, &'a [u8])> {
        let (own, rest) = bytes.split_at_checked(length_at(bytes, 0)?)?;
        let ([_, _, name @ .., revision], settings) = own.split_first_chunk::<EXTENSION_HEAD>()?;
        Some((Extension { name: name_in(name), revision: (*revision).into(), settings }, rest))
    }
}

impl<'a> Entry<'a> {
    fn at(family: Family, table: &'a [u8], at: usize) -> Option<Entry<'a>> {
        let (bytes, lengths_at) = (table.get(at..)?, family.pick(88, 140));
        let (target_at, length) =
            (length_at(bytes, lengths_at)?, length_at(bytes, lengths_at + 2)?);
        Some(Entry {
            length,
            addresses: bytes.get(..family.pick(16, 64))?,
            interfaces: bytes.get(family.pick(16..80, 64..128))?,
            protocol: length_at(bytes, family.pick(80, 128))?,
            inverted: *bytes.get(family.pick(83, 132))?,
            matches: bytes.get(family.pick(112, 168)..target_at)?,
            target: Extension::first_of(bytes.get(target_at..length)?)?.0,
        })
    }

    /// A built-in verdict, or else the offset that it jumps to.
    fn verdict(&self) -> Option<i32> {
        u32_at(self.target.settings, 0).filter(|_| self.target.name.is_empty()).map(|it| it as i32)
    }

    fn heads_chain(&self) -> Option<String> {
        (self.target.name == "ERROR").then(|| name_in(self.target.settings))
    }

    fn conditions(&self, family: Family) -> String {
        let (mut text, mut rest) = (String::new(), self.matches);
        let parts: Vec<_> = self.addresses.chunks(self.addresses.len() / 4).collect();
        for (option, bit, value, mask) in
            [("-s", 8, parts[0], parts[2]), ("-d", 16, parts[1], parts[3])]
        {
            let not = if self.inverted & bit == 0 { "" } else { " !" };
            if mask.iter().any(|byte| *byte != 0) {
                let _infallible =
                    write!(text, "{not} {option} {}", extensions::range(family, value, mask));
            }
        }
        if self.protocol != 0 {
            let not = if self.inverted & 64 == 0 { "" } else { " !" };
            let _infallible = write!(text, "{not} -p {}", self.protocol);
        }
        if self.interfaces.iter().any(|byte| *byte != 0) {
            let _infallible = write!(text, " {UNREAD}");
        }
        while let Some((Extension { name, revision, settings }, more)) = Extension::first_of(rest) {
            let words = extensions::of_match(family, &name, revision, settings);
            let _infallible = write!(text, " -m {name} {}", words.as_deref().unwrap_or(UNREAD));
            rest = more;
        }
        text
    }
}

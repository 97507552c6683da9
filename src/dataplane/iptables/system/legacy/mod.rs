//! Reads legacy tables, and removes rules from them, without any iptables tool. The structs are
//! those of `linux/netfilter_ipv4/ip_tables.h` and its IPv6 twin.

mod entry;
mod table;

use std::io;

use model::net::Family;
use rules::iptables::Edit;

use crate::dataplane::iptables::fingerprint::Fingerprint;
use crate::host::netlink::u32_at;
use crate::host::sys;
use table::BuiltIn;

pub use table::RawTable;

/// The tables of a [`Fingerprint`], with their entries when empty.
const WATCHED: [(&str, u32); 3] = [("filter", 4), ("nat", 5), ("mangle", 6)];
const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const NAME_BYTES: usize = 32;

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

/// A table's size, in entries and in bytes.
pub fn size(family: Family, table: &str) -> io::Result<(u32, u32)> {
    Info::get(family, table).map(|info| (info.entries, info.bytes))
}

/// Which of the filter table's built-in chains drop by policy. No fingerprint shows that.
pub(super) fn dropping_policies(family: Family) -> Option<[bool; 5]> {
    tables(family).ok()?.lines().find(|name| *name == "filter")?;
    Some(read(family, "filter").ok()?.0.policies().map(|policy| policy == Some("DROP")))
}

/// Prints every existing table; see [`RawTable::print`].
pub fn print(family: Family, each_line: &mut dyn FnMut(&str)) -> io::Result<()> {
    for name in tables(family)?.lines() {
        let (table, _) = read(family, name)?;
        each_line(&format!("*{name}"));
        table.print(each_line);
    }
    Ok(())
}

/// Carries out an edit that only deletes, in one atomic step. The caller holds the xtables lock.
pub(super) fn remove(family: Family, edit: &Edit) -> io::Result<()> {
    let name = edit.table.name();
    let (old, old_count) = read(family, name)?;
    let (new, kept) = old.without(edit).map_err(io::Error::other)?;
    drop(old);

    // The start of `struct ipt_replace`.
    let hooks = (0..5).filter(|hook| new.built_in[*hook].is_some()).map(|hook| 1 << hook).sum();
    let chains = new.built_in.map(Option::unwrap_or_default);
    let fields = [hooks, kept.len(), new.bytes.len()].into_iter();
    let fields = fields.chain(chains.map(|it| it.0)).chain(chains.map(|it| it.1));
    let head = request(name, fields.map(|field| field as u32));
    let counters = sys::replace_legacy(family, &head, old_count, &new.bytes)?;

    // A new table counts from zero, so the old counts are added back: `struct xt_counters_info`.
    let mut addition = request(name, [kept.len() as u32, 0]);
    addition.extend(kept.iter().filter_map(|index| counters.get(*index)).flatten());
    sys::add_legacy_counters(family, &addition)
}

/// `struct ipt_getinfo`.
struct Info {
    built_in: BuiltIn,
    entries: u32,
    bytes: u32,
}

impl Info {
    fn get(family: Family, table: &str) -> io::Result<Info> {
        let mut info = request(table, [0; 13]);
        sys::ask_legacy(family, GET_INFO, &mut info)?;
        let field = |index: usize| u32_at(&info, NAME_BYTES + 4 * index).unwrap_or_default();
        let chain = |hook: usize| {
            (field(0) & 1 << hook != 0)
                .then(|| (field(1 + hook) as usize, field(6 + hook) as usize))
        };
        Ok(Info { built_in: std::array::from_fn(chain), entries: field(11), bytes: field(12) })
    }
}

/// Every request starts with the table's name and some numbers.
fn request(table: &str, fields: impl IntoIterator<Item = u32>) -> Vec<u8> {
    let mut bytes: Vec<u8> = table.bytes().take(NAME_BYTES - 1).collect();
    bytes.resize(NAME_BYTES, 0);
    bytes.extend(fields.into_iter().flat_map(u32::to_ne_bytes));
    bytes
}

/// Returns the table and its number of entries.
fn read(family: Family, table: &str) -> io::Result<(RawTable, u32)> {
    let info = Info::get(family, table)?;
    // `struct ipt_get_entries`, whose entries are aligned to eight bytes.
    let mut bytes = request(table, [info.bytes, 0]);
    let start = bytes.len();
    bytes.resize(start + info.bytes as usize, 0);
    sys::ask_legacy(family, GET_ENTRIES, &mut bytes)?;
    bytes.drain(..start);
    Ok((RawTable { family, built_in: info.built_in, bytes }, info.entries))
}

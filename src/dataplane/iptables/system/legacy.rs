//! What the legacy backend tells without a process.

use std::io;

use crate::dataplane::iptables::fingerprint::Fingerprint;
use crate::host::sys;
use crate::net::Family;

/// The tables of a [`Fingerprint`], with their entries when empty.
const WATCHED: [(&str, u32); 3] = [("filter", 4), ("nat", 5), ("mangle", 6)];

/// The tables that exist, one on each line.
pub(super) fn tables(family: Family) -> io::Result<String> {
    let path = family.pick("/proc/net/ip_tables_names", "/proc/net/ip6_tables_names");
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
        exists.then(|| sys::legacy_table_size(family, table).ok()).flatten().unwrap_or((empty, 0))
    }))
}

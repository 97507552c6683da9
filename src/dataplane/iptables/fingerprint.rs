//! Notices that someone else has changed the tables, without starting a process.

use std::io;

use super::rules::Edit;
use crate::config::Backend;
use crate::host::netlink::{Attributes, DUMP, Netlink};
use crate::host::sys;
use crate::net::{Family, PerFamily};

// From linux/netfilter/nf_tables.h.
const GET_TABLE: u16 = 0xa01;
const GET_GENERATION: u16 = 0xa10;
const HEADER: [u8; 4] = [0; 4];

/// The legacy tables watched, with their entries when empty. The first two are indexed by
/// `Table`; mangle is where kubelet leaves its hint.
const LEGACY_TABLES: [(&str, u32); 3] = [("filter", 4), ("nat", 5), ("mangle", 6)];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fingerprint {
    /// Entries and size of each table. The size of one that does not exist is 0.
    Legacy([(u32, u32); 3]),
    /// Counts every commit, in any table of either family.
    Nft(u32),
}

impl Fingerprint {
    fn read(backend: Backend) -> PerFamily<Fingerprint> {
        if backend == Backend::Nft {
            return PerFamily([Fingerprint::Nft(nft_generation().unwrap_or(0)); 2]);
        }
        PerFamily::new(|family| {
            let existing = legacy_tables(family).unwrap_or_default();
            Fingerprint::Legacy(LEGACY_TABLES.map(|(table, empty)| {
                let exists = existing.lines().any(|name| name == table);
                exists
                    .then(|| sys::legacy_table_size(family, table).ok())
                    .flatten()
                    .unwrap_or((empty, 0))
            }))
        })
    }

    /// Whether `edits` alone account for the step from this fingerprint to `after`.
    fn explains(self, edits: &[Edit], after: Fingerprint) -> bool {
        match (self, after) {
            (Fingerprint::Nft(before), Fingerprint::Nft(after)) => {
                after.wrapping_sub(before) as usize == edits.len()
            }
            (Fingerprint::Legacy(before), Fingerprint::Legacy(after)) => {
                (0..before.len()).all(|table| {
                    match edits.iter().find(|edit| edit.table as usize == table) {
                        Some(edit) => {
                            i64::from(after[table].0) - i64::from(before[table].0)
                                == edit.entry_growth()
                        }
                        None => after[table] == before[table],
                    }
                })
            }
            _ => false,
        }
    }
}

/// Watches one backend.
pub struct Sentinel {
    backend: Backend,
    last: PerFamily<Fingerprint>,
    /// The families that may have been changed since they were last listed.
    pub disturbed: PerFamily<bool>,
}

impl Sentinel {
    pub fn new(backend: Backend) -> Sentinel {
        Sentinel { backend, last: Fingerprint::read(backend), disturbed: PerFamily::default() }
    }

    pub fn look(&mut self) {
        self.account_for(Family::V4, &[]);
    }

    /// Call just after a commit of ours that is no [`Edit`]. Only nft has those.
    pub fn account_for_commit(&mut self) {
        for fingerprint in &mut self.last.0 {
            if let Fingerprint::Nft(generation) = fingerprint {
                *generation = generation.wrapping_add(1);
            }
        }
        self.look();
    }

    /// Call just before listing a family.
    pub fn forget(&mut self, family: Family) {
        self.look();
        self.disturbed[family] = false;
    }

    /// Call just after our own write, and [`Sentinel::look`] just before it. Only the predicted
    /// value is accepted, or a flush during the write would be adopted unseen.
    pub fn account_for(&mut self, written: Family, edits: &[Edit]) {
        let now = Fingerprint::read(self.backend);
        for family in Family::BOTH {
            let edits = if family == written || self.backend == Backend::Nft { edits } else { &[] };
            self.disturbed[family] |= !self.last[family].explains(edits, now[family]);
        }
        self.last = now;
    }
}

fn legacy_tables(family: Family) -> io::Result<String> {
    let path = family.pick("/proc/net/ip_tables_names", "/proc/net/ip6_tables_names");
    match std::fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        names => names,
    }
}

pub(super) fn has_legacy_nat() -> bool {
    legacy_tables(Family::V4).is_ok_and(|names| names.lines().any(|name| name == "nat"))
}

/// Whether a backend certainly holds nothing, so that there is no need to list it.
pub(super) fn is_untouched(backend: Backend, family: Family) -> bool {
    match backend {
        Backend::Legacy => legacy_tables(family).is_ok_and(|names| names.is_empty()),
        Backend::Nft => nft_tables().is_ok_and(|tables| tables.iter().all(|(of, _)| *of != family)),
    }
}

pub fn nft_generation() -> io::Result<u32> {
    let mut generation = None;
    Netlink::netfilter()?.request(GET_GENERATION, 0, &HEADER, &mut |payload| {
        let value = Attributes::after(HEADER.len(), payload).get(1);
        generation = value.and_then(<[u8]>::first_chunk).copied().map(u32::from_be_bytes);
    })?;
    generation.ok_or(io::ErrorKind::InvalidData.into())
}

/// The nftables tables of the `ip` and `ip6` families.
pub fn nft_tables() -> io::Result<Vec<(Family, String)>> {
    let mut tables = Vec::new();
    Netlink::netfilter()?.request(GET_TABLE, DUMP, &HEADER, &mut |payload| {
        let family = Family::BOTH
            .into_iter()
            .find(|f| payload.first() == Some(&crate::host::netlink::family_code(*f)));
        tables
            .extend(family.zip(Attributes::after(HEADER.len(), payload).text(1).map(String::from)));
    })?;
    Ok(tables)
}

/// Whether this process may configure the firewall of its network namespace.
pub fn is_privileged() -> bool {
    const CAP_NET_ADMIN: u64 = 1 << 12;
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let capabilities = effective.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok());
    capabilities.is_none_or(|bits| bits & CAP_NET_ADMIN != 0)
        && !nft_generation().is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
}

//! Reads the tables of iptables-nft over netlink. `iptables-nft-save` gives up on a table in which
//! another program has native rules, and starts over whenever anyone commits to any table.

mod decode;
mod extensions;
pub mod trace;
mod watch;

use std::collections::BTreeSet;
use std::io;

pub use decode::Decoded;
pub(super) use watch::Watch;

use crate::dataplane::Fault;
use crate::dataplane::iptables::rules::{BUILT_IN, Edit, Table};
use crate::host::netlink::{self, Attributes, DUMP, Netlink};
use crate::net::Family;

pub(super) const KUBE_PROXY_TABLE: &str = "kube-proxy";
pub const IPTABLES_TABLES: [&str; 5] = ["filter", "nat", "mangle", "raw", "security"];
/// The health ports are answered between so many chains.
const CHAINS_PER_TURN: usize = 256;

// From linux/netfilter/nf_tables.h.
const SUBSYSTEM: u16 = 0xa00;
const GET_TABLE: u16 = SUBSYSTEM | 1;
const GET_CHAIN: u16 = SUBSYSTEM | 4;
const GET_RULE: u16 = SUBSYSTEM | 7;
const DELETE_RULE: u16 = SUBSYSTEM | 8;
const GET_GENERATION: u16 = SUBSYSTEM | 16;
const HEADER: usize = 4;
/// Every kind of object names its table first.
const TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const RULE_CHAIN: u16 = 2;
const RULE_HANDLE: u16 = 3;

pub(super) fn fault(error: io::Error) -> Fault {
    match error.kind() {
        io::ErrorKind::PermissionDenied => Fault::NoPermission,
        _ => Fault::Netlink(error.to_string()),
    }
}

fn family_of(payload: &[u8]) -> Option<Family> {
    Family::BOTH.into_iter().find(|family| payload.first() == Some(&netlink::family_code(*family)))
}

/// Counts every commit, in any table.
fn generation() -> io::Result<u32> {
    let mut generation = None;
    Netlink::netfilter()?.request(GET_GENERATION, 0, &[0; HEADER], &mut |payload| {
        generation = Attributes::after(HEADER, payload).number(1);
    })?;
    generation.ok_or(io::ErrorKind::InvalidData.into())
}

/// The tables of the `ip` and `ip6` families.
pub(super) fn tables() -> Result<Vec<(Family, String)>, Fault> {
    let mut tables = Vec::new();
    let mut note = |payload: &[u8]| {
        let name = Attributes::after(HEADER, payload).text(TABLE);
        tables.extend(family_of(payload).zip(name.map(String::from)));
    };
    let netlink = Netlink::netfilter();
    netlink.and_then(|mut n| n.request(GET_TABLE, DUMP, &[0; HEADER], &mut note)).map_err(fault)?;
    Ok(tables)
}

/// Whether the nat table has its OUTPUT chain.
pub(super) fn has_nat_hook(family: Family) -> Result<bool, Fault> {
    let mut message = vec![netlink::family_code(family), 0, 0, 0];
    netlink::push_text(&mut message, TABLE, "nat");
    netlink::push_text(&mut message, CHAIN_NAME, "OUTPUT");
    match Netlink::netfilter().and_then(|mut n| n.request(GET_CHAIN, 0, &message, &mut |_| {})) {
        Ok(()) => Ok(true),
        Err(error) if netlink::means_absent(&error) => Ok(false),
        Err(error) => Err(fault(error)),
    }
}

/// Prints a family as `iptables-save` would, and returns whether that tool might have choked on
/// the filter or nat table.
///
/// The kernel resumes a long dump by counting, so a neighbour's commit could make it skip a rule
/// of ours. Each chain is therefore asked for on its own.
pub(super) async fn list(
    family: Family,
    with_counters: bool,
    each_line: &mut dyn FnMut(&str),
) -> Result<bool, Fault> {
    let mut netlink = Netlink::netfilter().map_err(fault)?;
    let (chains, mut has_native) = (chains(&mut netlink, family).map_err(fault)?, false);
    for (table, chains) in
        IPTABLES_TABLES.into_iter().zip(chains).filter(|(_, all)| !all.is_empty())
    {
        let is_written = Table::BOTH.iter().any(|ours| ours.name() == table);
        each_line(&format!("*{table}"));
        for (name, policy) in &chains {
            has_native |= is_written && policy.is_some() != BUILT_IN.contains(&&**name);
            each_line(&format!(":{} {} [0:0]", decode::word(name), policy.unwrap_or("-")));
        }
        let others = chains.iter().map(|(name, _)| &**name).filter(|name| !BUILT_IN.contains(name));
        for (index, chain) in BUILT_IN.into_iter().chain(others).enumerate() {
            let name = decode::word(chain);
            let mut print = |rule: Attributes| {
                let Decoded { text, packets, is_native } = Decoded::of(family, rule);
                has_native |= is_written && is_native;
                let counters =
                    if with_counters { format!("[{packets}:0] ") } else { String::new() };
                each_line(&format!("{counters}-A {name}{text}"));
            };
            each_rule(&mut netlink, netlink::family_code(family), table, chain, &mut print)
                .map_err(fault)?;
            if (index + 1) % CHAINS_PER_TURN == 0 {
                tokio::task::yield_now().await;
            }
        }
        each_line("COMMIT");
    }
    Ok(has_native)
}

/// A chain's name and, if it is hooked into the kernel, its policy.
type Declaration = (Box<str>, Option<&'static str>);

/// For each of [`IPTABLES_TABLES`].
fn chains(netlink: &mut Netlink, family: Family) -> io::Result<[Vec<Declaration>; 5]> {
    let mut chains: [Vec<Declaration>; 5] = Default::default();
    netlink.request(GET_CHAIN, DUMP, &[netlink::family_code(family), 0, 0, 0], &mut |payload| {
        let chain = Attributes::after(HEADER, payload);
        let table = IPTABLES_TABLES.iter().position(|name| chain.text(TABLE) == Some(name));
        if let (Some(table), Some(name)) = (table, chain.text(CHAIN_NAME)) {
            let policy = if chain.number(CHAIN_POLICY) == Some(0) { "DROP" } else { "ACCEPT" };
            chains[table].push((name.into(), chain.get(CHAIN_HOOK).map(|_| policy)));
        }
    })?;
    // A neighbour's commit can make the dump repeat a chain. If it skips one of ours, that is
    // only written again.
    for table in &mut chains {
        table.sort();
        table.dedup_by(|a, b| a.0 == b.0);
    }
    Ok(chains)
}

/// `code` is the table's family, as netlink numbers it.
fn address_of(code: u8, table: &str, chain: &str) -> Vec<u8> {
    let mut message = vec![code, 0, 0, 0];
    netlink::push_text(&mut message, TABLE, table);
    netlink::push_text(&mut message, RULE_CHAIN, chain);
    message
}

fn each_rule(
    netlink: &mut Netlink,
    code: u8,
    table: &str,
    chain: &str,
    each: &mut dyn FnMut(Attributes),
) -> io::Result<()> {
    // A neighbour's insertion can make the dump repeat a rule, and a jump of ours that shows twice
    // would be deleted as a copy.
    let (is_shared, mut handles) = (BUILT_IN.contains(&chain), BTreeSet::new());
    netlink.request(GET_RULE, DUMP, &address_of(code, table, chain), &mut |payload| {
        let rule = Attributes::after(HEADER, payload);
        // Old kernels send every rule, whichever was asked for.
        if (rule.text(TABLE), rule.text(RULE_CHAIN)) == (Some(table), Some(chain))
            && (!is_shared || handles.insert(rule.get(RULE_HANDLE).map(<[u8]>::to_vec)))
        {
            each(rule);
        }
    })
}

/// Deletes the single rules of `edit`, each the first that lists so. One that is gone is no fault.
pub(super) fn remove_rules(family: Family, edit: &Edit) -> Result<(), Fault> {
    let remove = |(chain, text): &(&str, String)| {
        let (mut netlink, table, mut handle) = (Netlink::netfilter()?, edit.table.name(), None);
        each_rule(&mut netlink, netlink::family_code(family), table, chain, &mut |rule| {
            if handle.is_none() && Decoded::of(family, rule).text == *text {
                handle = rule.get(RULE_HANDLE).map(<[u8]>::to_vec);
            }
        })?;
        // Without a handle, the message would empty the whole chain.
        let Some(handle) = handle else { return Ok(()) };
        let mut message = address_of(netlink::family_code(family), table, chain);
        netlink::push_attribute(&mut message, RULE_HANDLE, &handle);
        match netlink.change_nftables(DELETE_RULE, 0, &message) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    };
    edit.removals.iter().try_for_each(remove).map_err(fault)
}

//! Reads the tables of iptables-nft over netlink. `iptables-nft-save` gives up on a table in which
//! another program has native rules, and starts over whenever anyone commits to any table.

pub mod trace;

use std::collections::BTreeSet;
use std::io;

use model::Sort;
use model::firewall::Fault;
use model::net::Family;
use rules::iptables::{self, BUILT_IN, Edit};

use crate::host::netlink::{self, Attributes, DUMP, Netlink};
use crate::host::nftables::*;
use crate::host::xtables::{Decoded, IPTABLES_TABLES, word};

/// A listing yields to other tasks after this many chains, so that the health ports keep answering.
const CHAINS_PER_TURN: usize = 256;

/// The deletions of this many chains fit in any socket's buffer.
const CHAINS_PER_BATCH: usize = 1000;

/// Whether the nat table has its OUTPUT chain.
pub(super) fn has_nat_hook(family: Family) -> Result<bool, Fault> {
    Ok(Table::new(family, "nat").has_chain(&mut Netlink::netfilter()?, "OUTPUT")?)
}

/// Prints a family's tables as `iptables-save` would. Returns whether the filter or nat table has
/// native rules, on which that tool may fail.
///
/// The kernel resumes a long dump by position, so another program's commit could make it skip a
/// rule of ours. Each chain is therefore dumped on its own.
pub(super) async fn list(
    family: Family,
    with_counters: bool,
    each_line: &mut dyn FnMut(&str),
) -> Result<bool, Fault> {
    let mut netlink = Netlink::netfilter()?;
    let (chains, mut has_native) = (chains(&mut netlink, family)?, false);
    for (table, chains) in
        IPTABLES_TABLES.into_iter().zip(chains).filter(|(_, all)| !all.is_empty())
    {
        let is_written = iptables::Table::BOTH.iter().any(|ours| ours.name() == table);
        each_line(&format!("*{table}"));
        for (name, policy) in &chains {
            has_native |= is_written && policy.is_some() != BUILT_IN.contains(&&**name);
            each_line(&format!(":{} {} [0:0]", word(name), policy.unwrap_or("-")));
        }
        let others = chains.iter().map(|(name, _)| &**name).filter(|name| !BUILT_IN.contains(name));
        for (index, chain) in BUILT_IN.into_iter().chain(others).enumerate() {
            let name = word(chain);
            let mut print = |rule: Attributes| {
                let Decoded { text, packets, is_native } = Decoded::of(family, rule);
                has_native |= is_written && is_native;
                let counters =
                    if with_counters { format!("[{packets}:0] ") } else { String::new() };
                each_line(&format!("{counters}-A {name}{text}"));
            };
            each_rule(&mut netlink, Table::new(family, table), chain, &mut print)?;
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

/// The chains of each of [`IPTABLES_TABLES`].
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
    // Another program's commit can make the dump repeat or skip a chain. A skipped chain of ours is
    // merely written again.
    for table in &mut chains {
        table.order();
        table.dedup_by(|a, b| a.0 == b.0);
    }
    Ok(chains)
}

fn each_rule(
    netlink: &mut Netlink,
    table: Table,
    chain: &str,
    each: &mut dyn FnMut(Attributes),
) -> io::Result<()> {
    // Another program's insertion can make the dump repeat a rule. A jump of ours that showed twice
    // would be deleted as a duplicate.
    let (is_shared, mut handles) = (BUILT_IN.contains(&chain), BTreeSet::new());
    table.dump(netlink, GET_RULE, Some((RULE_CHAIN, chain)), &mut |rule| {
        if !is_shared || handles.insert(rule.number64(RULE_HANDLE)) {
            each(rule);
        }
    })
}

/// Deletes the first rule with the text of each of the edit's removals. A rule that is already gone
/// is no error.
pub(super) fn remove_rules(family: Family, edit: &Edit) -> Result<(), Fault> {
    let table = Table::new(family, edit.table.name());
    for (chain, text) in &edit.removals {
        let (mut netlink, mut batch, mut handle) = (Netlink::netfilter()?, Batch::default(), None);
        each_rule(&mut netlink, table, chain, &mut |rule| {
            if handle.is_none() && Decoded::of(family, rule).text == *text {
                handle = rule.number64(RULE_HANDLE);
            }
        })?;
        let Some(handle) = handle else { continue };
        batch.add(DELETE_RULE, table, &|rule| {
            netlink::push_text(rule, RULE_CHAIN, chain);
            netlink::push_attribute(rule, RULE_HANDLE, &handle.to_be_bytes());
        });
        match batch.commit(&mut netlink) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            outcome => outcome?,
        }
    }
    Ok(())
}

/// Carries out an edit that only deletes, which needs no tool.
pub(super) async fn remove(family: Family, edit: &Edit) -> Result<(), Fault> {
    remove_rules(family, edit)?;
    let (mut netlink, table) = (Netlink::netfilter()?, Table::new(family, edit.table.name()));
    // A chain can go only when no other jumps to it.
    let all = [&edit.emptied[..], &edit.deleted].concat();
    for (kind, attribute, chains) in
        [(DELETE_RULE, RULE_CHAIN, &all), (DELETE_CHAIN, CHAIN_NAME, &edit.deleted)]
    {
        for chains in chains.chunks(CHAINS_PER_BATCH) {
            let mut batch = Batch::default();
            for chain in chains {
                batch.add(kind, table, &|message| netlink::push_text(message, attribute, chain));
            }
            batch.commit(&mut netlink)?;
            tokio::task::yield_now().await;
        }
    }
    Ok(())
}

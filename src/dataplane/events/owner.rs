//! Classifies a netlink event by whose iptables chain it has changed.

use model::net::Family;
use rules::iptables::{BUILT_IN, KUBELET_HINTS, ParsedRule, Table};

use crate::host::netlink::Attributes;
use crate::host::nftables::*;
use crate::host::xtables::{Decoded, IPTABLES_TABLES};

/// How many transactions there have been, each counted in the first field that applies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Hash)]
pub struct Transactions {
    /// Those that touched a proxy's chains or jumps, or kubelet's hint.
    pub in_our_chains: u32,
    /// Those that touched other rules in the built-in chains.
    pub in_shared_chains: u32,
    pub in_other_chains: u32,
}

/// Whose chain a commit has changed, from the least to the most relevant.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    Other,
    Shared,
    Ours,
}

impl Owner {
    /// Classifies one event. Returns `None` if it is no change to iptables' tables.
    pub fn of(kind: u16, family: Family, table: &str, object: Attributes) -> Option<Owner> {
        let written = Table::BOTH.into_iter().find(|ours| ours.name() == table);
        let is_ours = |chain: &str| {
            written.is_some_and(|table| table.owns(chain) || chain == "KUBE-FIREWALL")
        };
        let (chain, is_rule) = match kind {
            _ if !IPTABLES_TABLES.contains(&table) => return None,
            // Each chain that goes with a table has a message of its own.
            NEW_TABLE | DELETE_TABLE | DESTROY_TABLE => return Some(Owner::Other),
            NEW_CHAIN | DELETE_CHAIN | DESTROY_CHAIN => (object.text(CHAIN_NAME)?, false),
            NEW_RULE | DELETE_RULE | DESTROY_RULE => (object.text(RULE_CHAIN)?, true),
            _ => return None,
        };
        let is_hook =
            || is_rule && is_ours(ParsedRule::of(&Decoded::of(family, object).text).target);
        Some(match written.is_some() && BUILT_IN.contains(&chain) {
            _ if is_ours(chain) => Owner::Ours,
            true if is_hook() => Owner::Ours,
            true => Owner::Shared,
            false if KUBELET_HINTS.contains(&chain) => Owner::Ours,
            false => Owner::Other,
        })
    }
}

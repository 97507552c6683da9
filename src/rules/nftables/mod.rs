//! Builds the contents of the native tables from the model, and works out the changes that bring
//! the kernel to them. Nothing here does I/O.

mod element;
mod listing;
mod owner;
mod planner;
mod rule;
mod service;
mod skeleton;
mod text;
mod transaction;

use std::collections::BTreeMap;
use std::rc::Rc;

pub use element::{Element, ElementValue, ElementValues, Field, FieldValue, Key, Set};
pub use listing::{ListedChain, Objects, TableListing};
pub use owner::KUBE_PROXY_PREROUTING;
pub use planner::TablePlanner;
pub use rule::{Flow, Pick, Rule, Term};
pub use service::{chain_at, released_sticky_id, sticky_id};
pub use skeleton::{LOCALNET_GUARD, NAT_PREROUTING, SERVICES, guard_chains};
pub use text::{NftSyntax, render};
pub use transaction::{Stage, Task, Transaction, split_changes};

/// We serve from kube-proxy's own table, so that kube-proxy replaces or deletes our rules when it
/// starts, and so that Calico sees that the node uses nftables.
pub const TABLE: &str = "kube-proxy";
/// A table of our own, for the few rules that must stay when kube-proxy deletes the other.
pub const GUARD_TABLE: &str = "edge-kube-proxy";

/// The netfilter hook of a base chain.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hook {
    pub is_nat: bool,
    /// An `NF_INET_` number.
    pub point: i32,
    pub priority: i32,
}

impl Hook {
    pub fn kind(self) -> &'static str {
        if self.is_nat { "nat" } else { "filter" }
    }
}

pub type ChainName = Rc<str>;
pub type Chains = BTreeMap<ChainName, Chain>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chain {
    pub hook: Option<Hook>,
    pub rules: Vec<Rule>,
}

impl Chain {
    /// The changes that make the kernel's chain of this name hold exactly these rules.
    pub fn changes<'a>(&'a self, name: &'a str) -> impl Iterator<Item = Change<'a>> {
        let rules = self.rules.iter().map(move |rule| Change::Rule(name, rule));
        [Change::Chain(name, self.hook), Change::Flush(name)].into_iter().chain(rules)
    }
}

/// The transaction that makes a table hold these chains and nothing else, whatever it held before.
pub fn replace_table(chains: &Chains) -> Vec<Change<'_>> {
    let contents = chains.iter().flat_map(|(name, chain)| chain.changes(name));
    [Change::Table, Change::DeleteTable, Change::Table].into_iter().chain(contents).collect()
}

/// One step of a transaction on one table. Adding an object that already exists is no error.
#[derive(Clone, Copy, Debug)]
pub enum Change<'a> {
    Table,
    /// Clears the table's flag `dormant`. The kernel adds no base chain in the same transaction.
    WakeTable,
    DeleteTable,
    /// The kernel refuses it if anything is left in the table.
    DeleteEmptyTable,
    Set(Set),
    FlushSet(&'a str),
    DeleteSet(&'a str),
    /// Fills the set `lead` anew, with a timeout of so many seconds or with none.
    Lead(Option<u32>),
    /// Changes nothing, but fails the transaction if the table has this chain.
    ExpectNoChain(&'a str),
    Chain(&'a str, Option<Hook>),
    Flush(&'a str),
    DeleteChain(&'a str),
    Rule(&'a str, &'a Rule),
    Add(Element<'a>),
    /// The element with this key gets another value.
    Replace(Element<'a>),
    Delete(Element<'a>),
}

impl Change<'_> {
    /// An upper bound on the size of the change's netlink messages.
    pub fn max_bytes(&self) -> usize {
        match self {
            Change::Rule(..) => 1280,
            Change::Replace(element) | Change::Add(element) if element.chain().is_some() => 320,
            Change::Lead(_) => 512,
            Change::Replace(_) | Change::ExpectNoChain(_) => 256,
            // kube-proxy's names are up to 255 bytes long.
            Change::Flush(name)
            | Change::DeleteChain(name)
            | Change::FlushSet(name)
            | Change::DeleteSet(name) => 64 + name.len(),
            Change::Chain(..) | Change::Set(_) => 160,
            _ => 136,
        }
    }
}

//! From the model to the contents of our table, and from two states of it to the changes that turn
//! one into the other. Nothing here does I/O.

mod draft;
mod element;
mod ledger;
mod rule;
mod service;
mod skeleton;
mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

pub use draft::{Draft, Task, pieces};
pub use element::{Datum, Element, Field, Key, Part, Parts, Set};
pub use ledger::Ledger;
pub use rule::{Flow, Pick, Rule, Term};
pub use service::{chain_at, sticky_id};
pub use skeleton::{NAT_PREROUTING, localnet_guard};
pub use text::{Spelled, render};

pub const TABLE: &str = "edge-kube-proxy";

/// Where a chain is attached to the packets' path.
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
    /// What makes the kernel's chain of this name hold exactly these rules.
    pub fn changes<'a>(&'a self, name: &'a str) -> impl Iterator<Item = Change<'a>> {
        let rules = self.rules.iter().map(move |rule| Change::Rule(name, rule));
        [Change::Chain(name, self.hook), Change::Flush(name)].into_iter().chain(rules)
    }
}

/// One step of a transaction on our table. Making what is already there does no harm.
#[derive(Clone, Copy, Debug)]
pub enum Change<'a> {
    Table,
    DeleteTable,
    Set(Set),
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
    /// At least as many bytes as its messages take.
    pub fn weight(&self) -> usize {
        match self {
            Change::Rule(..) => 1280,
            Change::Replace(element) | Change::Add(element) if element.chain().is_some() => 320,
            Change::Replace(_) => 256,
            Change::Chain(..) | Change::Set(_) => 160,
            _ => 136,
        }
    }
}

/// What the kernel holds of our table.
#[derive(Debug, Default)]
pub struct Listing {
    pub exists: bool,
    /// It has something that only a new table mends, such as a set of another type.
    pub is_spoilt: bool,
    pub sets: BTreeSet<Set>,
    pub chains: BTreeMap<ChainName, ListedChain>,
    /// Without the sticky clients, and in no order.
    pub elements: Vec<(Key, Part)>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ListedChain {
    pub hook: Option<Hook>,
    pub length: usize,
    /// Whether it is a known chain, and holds that chain's rules.
    pub is_right: bool,
}

impl Listing {
    /// Whether rules that we did not write in this run look whole: hooked in, and not emptied.
    pub fn looks_intact(&self) -> bool {
        !self.is_spoilt
            && skeleton::NAT_CHAINS.iter().all(|name| self.chains.contains_key(*name))
            && self.chains.values().all(|chain| chain.length > 0)
    }
}

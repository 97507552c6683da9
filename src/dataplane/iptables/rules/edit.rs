//! One atomic change to one table, and its text for `iptables-restore --noflush`.

use std::fmt::{self, Write};

use super::ruleset::Rules;
use super::{Chain, Table};

/// The legacy backend spends two entries on each chain: its name and its final return.
const CHAIN_ENTRIES: i64 = 2;
const MANY_CHAINS: usize = 1000;

#[derive(Clone, Debug)]
pub struct Edit {
    pub table: Table,
    pub(super) is_unlistable: bool,
    /// In the order of [`Chain`].
    written: Vec<(Chain, Rules)>,
    emptied: Vec<String>,
    deleted: Vec<String>,
    /// Single changes to chains that others share.
    commands: Vec<String>,
    /// How many rules and chains the table gains.
    rule_growth: i64,
    chain_growth: i64,
}

impl Edit {
    pub(super) fn new(table: Table) -> Edit {
        let (written, emptied, deleted, commands) = Default::default();
        Edit {
            table,
            is_unlistable: false,
            written,
            emptied,
            deleted,
            commands,
            rule_growth: 0,
            chain_growth: 0,
        }
    }

    /// `old_length` is how many rules the chain holds now, if it exists.
    pub(super) fn write(&mut self, chain: Chain, rules: Rules, old_length: Option<usize>) {
        self.rule_growth += rules.len() as i64 - old_length.unwrap_or_default() as i64;
        self.chain_growth += i64::from(old_length.is_none());
        self.written.push((chain, rules));
    }

    pub(super) fn empty(&mut self, name: String, old_length: usize) {
        self.rule_growth -= old_length as i64;
        self.emptied.push(name);
    }

    pub(super) fn delete(&mut self, name: String, old_length: usize) {
        self.rule_growth -= old_length as i64;
        self.chain_growth -= 1;
        self.deleted.push(name);
    }

    /// Creates a chain without emptying it, should someone else have just made it.
    pub(super) fn create_shared(&mut self, chain: Chain) {
        self.chain_growth += 1;
        self.commands.push(format!("-N {chain}"));
    }

    pub(super) fn insert_rule(&mut self, chain: &str, rule: impl fmt::Display) {
        self.rule_growth += 1;
        self.commands.push(format!("-I {chain}{rule}"));
    }

    pub(super) fn delete_rule(&mut self, chain: &str, rule: impl fmt::Display) {
        self.rule_growth -= 1;
        self.commands.push(format!("-D {chain}{rule}"));
    }

    pub fn is_empty(&self) -> bool {
        self.chain_count() == 0 && self.commands.is_empty()
    }

    pub fn chain_count(&self) -> usize {
        self.written.len() + self.emptied.len() + self.deleted.len()
    }

    pub fn rules_written(&self) -> usize {
        self.written.iter().map(|(_, rules)| rules.len()).sum()
    }

    /// The change in a legacy table's number of entries.
    pub fn entry_growth(&self) -> i64 {
        self.rule_growth + CHAIN_ENTRIES * self.chain_growth
    }

    /// The text, a chain at a time, so that a large table's is never held whole.
    /// It has no blank lines: iptables-nft 1.8.4 stops reading at one.
    ///
    /// Since 1.8.5, iptables-nft looks up each line's chain in a linked list of those named so far,
    /// which takes 8 s for 10,000 Services. A command without a chain makes it fetch them all
    /// instead, and `-S` is the harmless one; `may_list` allows that. It must follow the jumps,
    /// which otherwise find no built-in chain.
    pub fn text(&self, may_list: bool) -> impl Iterator<Item = String> {
        let lists = may_list && !self.is_unlistable && self.chain_count() > MANY_CHAINS;
        let (fixed, hashed) =
            self.written.split_at(self.written.partition_point(|(chain, _)| chain.is_fixed()));
        let declare = |name: &dyn fmt::Display| format!(":{name} - [0:0]\n");
        let fill = |(chain, rules): &(Chain, Rules)| {
            let (name, mut text) = (chain.to_string(), String::new());
            let _infallible = rules.iter().try_for_each(|rule| writeln!(text, "-A {name}{rule}"));
            text
        };
        std::iter::once(format!("*{}\n", self.table.name()))
            .chain(fixed.iter().map(move |(chain, _)| declare(chain)))
            .chain(self.commands.iter().map(|command| format!("{command}\n")))
            .chain(lists.then(|| "-S\n".into()))
            .chain(hashed.iter().map(move |(chain, _)| declare(chain)))
            .chain(self.emptied.iter().chain(&self.deleted).map(move |name| declare(name)))
            .chain(self.written.iter().map(fill))
            .chain(self.deleted.iter().map(|name| format!("-X {name}\n")))
            .chain(["COMMIT\n".into()])
    }
}

pub fn restore_text(edits: &[Edit]) -> String {
    edits.iter().flat_map(|edit| edit.text(false)).collect()
}

//! One atomic change to one table, and its text for `iptables-restore --noflush`.

use std::fmt::{self, Write};

use super::ruleset::Rules;
use super::{Chain, Rule, Table};

/// The legacy backend spends two entries on each chain: its name and its final return.
const CHAIN_ENTRIES: i64 = 2;
const MANY_CHAINS: usize = 1000;

#[derive(Clone, Debug, Default)]
pub struct Edit {
    pub table: Table,
    /// Whether a jump into our chains, or a rule of ours in a shared one, was missing altogether.
    pub lacks_hooks: bool,
    /// The chains to write, in the order of [`Chain`], each with whether it was missing or empty.
    written: Vec<(Chain, Rules, bool)>,
    pub emptied: Vec<String>,
    pub deleted: Vec<String>,
    /// The commands that add single rules to chains that other programs share.
    additions: Vec<String>,
    /// The single rules to delete from shared chains: the chain, and the rule as it was listed.
    pub removals: Vec<(&'static str, String)>,
    /// How many rules and chains the table gains.
    rule_growth: i64,
    chain_growth: i64,
}

impl Edit {
    pub(super) fn new(table: Table) -> Edit {
        Edit { table, ..Edit::default() }
    }

    /// `old_length` is how many rules the chain holds now, if it exists.
    pub(super) fn write(&mut self, chain: Chain, rules: Rules, old_length: Option<usize>) {
        self.rule_growth += rules.len() as i64 - old_length.unwrap_or_default() as i64;
        self.chain_growth += i64::from(old_length.is_none());
        let is_lost = old_length.is_none_or(|length| length == 0 && !rules.is_empty());
        self.written.push((chain, rules, is_lost));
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
        self.additions.push(format!("-N {chain}"));
    }

    /// `position` counts from 1.
    pub(super) fn insert_rule(&mut self, chain: &str, position: usize, rule: &Rule) {
        self.rule_growth += 1;
        let position = if position > 1 { format!(" {position}") } else { String::new() };
        self.additions.push(format!("-I {chain}{position}{rule}"));
    }

    pub(super) fn delete_rule(&mut self, chain: &'static str, rule: &str) {
        self.rule_growth -= 1;
        self.removals.push((chain, rule.to_owned()));
    }

    pub fn is_empty(&self) -> bool {
        self.chain_count() == 0 && !self.changes_hooks()
    }

    pub fn changes_hooks(&self) -> bool {
        self.adds_hooks() || !self.removals.is_empty()
    }

    pub fn adds_hooks(&self) -> bool {
        !self.additions.is_empty()
    }

    /// The name of each chain that the edit touches, and whether that chain was missing or empty.
    pub fn chains(&self) -> impl Iterator<Item = (String, bool)> {
        let written = self.written.iter().map(|(chain, _, is_lost)| (chain.to_string(), *is_lost));
        written.chain(self.emptied.iter().chain(&self.deleted).map(|name| (name.clone(), false)))
    }

    pub fn chain_count(&self) -> usize {
        self.written.len() + self.emptied.len() + self.deleted.len()
    }

    pub fn rules_written(&self) -> usize {
        self.written.iter().map(|(_, rules, _)| rules.len()).sum()
    }

    /// The change in a legacy table's number of entries.
    pub fn entry_growth(&self) -> i64 {
        self.rule_growth + CHAIN_ENTRIES * self.chain_growth
    }

    pub fn is_large(&self) -> bool {
        self.chain_count() > MANY_CHAINS
    }

    /// Splits the change into edits of about `lines` lines, after each of which Services still
    /// work. Only the edit with the trees and the hooks may be longer, because those must change
    /// together.
    pub fn in_pieces(&self, lines: usize) -> Vec<Edit> {
        let mut pieces = vec![Edit::new(self.table)];
        let mut length = 0;
        let mut add = |weight: usize, step: &dyn Fn(&mut Edit)| {
            length += weight;
            if length > lines {
                pieces.push(Edit::new(self.table));
                length = weight;
            }
            pieces.last_mut().into_iter().for_each(step);
        };
        let is_early = |(chain, _, is_lost): &&(Chain, Rules, bool)| {
            chain.is_of_one_service() || (*is_lost && !chain.is_fixed())
        };
        // A chain is created before anything jumps to it, and new chains are filled before existing
        // chains jump to them.
        for (chain, ..) in self.written.iter().filter(|(.., is_lost)| *is_lost) {
            add(1, &|piece| piece.emptied.push(chain.to_string()));
        }
        for wants_lost in [true, false] {
            add(lines, &|_| {});
            for one in self.written.iter().filter(is_early).filter(|one| one.2 == wants_lost) {
                add(1 + one.1.len(), &|piece| piece.written.push(one.clone()));
            }
        }
        add(lines, &|piece| {
            piece.written = self.written.iter().filter(|one| !is_early(one)).cloned().collect();
            piece.additions = self.additions.clone();
        });
        for name in self.emptied.iter().chain(&self.deleted) {
            add(1, &|piece| piece.emptied.push(name.clone()));
        }
        for name in &self.deleted {
            add(2, &|piece| piece.deleted.push(name.clone()));
        }
        pieces.retain(|piece| !piece.is_empty());
        pieces
    }

    /// The restore text, one chain at a time, so that a large table's text is never in memory
    /// whole. It has no blank lines, because iptables-nft 1.8.4 stops reading at one.
    pub fn text(&self) -> impl Iterator<Item = String> {
        self.text_with(&self.removals, false)
    }

    /// The restore text for the nft backend, where single rules are deleted over netlink instead.
    ///
    /// Since 1.8.5, iptables-nft looks up each line's chain in a linked list of the chains named so
    /// far, which takes 8 s for 10,000 Services. A command without a chain makes it fetch all
    /// chains instead, and `-S` is a harmless one; `may_list` allows it. `-S` must come after our
    /// jumps, or they would not find their built-in chains.
    pub fn text_without_removals(&self, may_list: bool) -> impl Iterator<Item = String> {
        self.text_with(&[], may_list && self.is_large())
    }

    fn text_with<'a>(
        &'a self,
        removals: &'a [(&str, String)],
        lists: bool,
    ) -> impl Iterator<Item = String> {
        let (fixed, hashed) =
            self.written.split_at(self.written.partition_point(|(chain, ..)| chain.is_fixed()));
        let declare = |name: &dyn fmt::Display| format!(":{name} - [0:0]\n");
        let fill = |(chain, rules, _): &(Chain, Rules, bool)| {
            let (name, mut text) = (chain.to_string(), String::new());
            let _infallible = rules.iter().try_for_each(|rule| writeln!(text, "-A {name}{rule}"));
            text
        };
        std::iter::once(format!("*{}\n", self.table.name()))
            .chain(fixed.iter().map(move |(chain, ..)| declare(chain)))
            .chain(self.additions.iter().map(|command| format!("{command}\n")))
            .chain(removals.iter().map(|(chain, rule)| format!("-D {chain}{rule}\n")))
            .chain(lists.then(|| "-S\n".into()))
            .chain(hashed.iter().map(move |(chain, ..)| declare(chain)))
            .chain(self.emptied.iter().chain(&self.deleted).map(move |name| declare(name)))
            .chain(self.written.iter().map(fill))
            .chain(self.deleted.iter().map(|name| format!("-X {name}\n")))
            .chain(["COMMIT\n".into()])
    }
}

pub fn restore_text(edits: &[Edit]) -> String {
    edits.iter().flat_map(Edit::text).collect()
}

//! A legacy table as the kernel stores it: one array of entries, in which a jump is an offset.
//!
//! A built-in chain is its rules and then its policy. A user-defined chain is an entry with its
//! name, its rules, and then a RETURN. One more entry ends the table.

use std::collections::HashSet;

use model::Sort;
use model::net::Family;
use rules::iptables::Edit;

use super::entry::Entry;

/// In the kernel's order.
const HOOKS: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];

/// For each of [`HOOKS`] that a table has: the offsets of its first entry, and of its policy.
pub type BuiltIn = [Option<(usize, usize)>; 5];

pub struct RawTable {
    pub family: Family,
    pub built_in: BuiltIn,
    pub bytes: Vec<u8>,
}

/// The offset of each chain's first entry, and its name, in the table's order.
struct Chains(Vec<(usize, String)>);

impl Chains {
    /// The chain that holds an offset.
    fn name_at(&self, at: usize) -> &str {
        let index = self.0.partition_point(|(start, _)| *start <= at).checked_sub(1);
        index.map_or("", |index| &self.0[index].1)
    }

    /// False for the entries that start and end a chain.
    fn is_rule(&self, entry: &Entry) -> bool {
        let is_last = self.0.binary_search_by_key(&entry.end(), |(start, _)| *start).is_ok();
        !is_last && entry.heads_chain().is_none()
    }
}

impl RawTable {
    fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        let at = |offset| Entry::at(self.family, &self.bytes, offset);
        std::iter::successors(at(0), move |entry| at(entry.end()))
    }

    fn chains(&self) -> Chains {
        let built_in = HOOKS
            .iter()
            .zip(self.built_in)
            .filter_map(|(name, it)| Some((it?.0, name.to_string())));
        let user_defined = self.entries().filter_map(|it| Some((it.at, it.heads_chain()?)));
        let mut chains: Vec<_> = built_in.chain(user_defined).collect();
        chains.order();
        Chains(chains)
    }

    /// The policy of each of [`HOOKS`] that the table has.
    pub(super) fn policies(&self) -> [Option<&'static str>; 5] {
        self.built_in.map(|chain| Some(Entry::at(self.family, &self.bytes, chain?.1)?.policy()))
    }

    /// Prints the chains and rules as `iptables-save` does, but without the settings of targets.
    /// A match that we cannot decode is marked as unread.
    pub fn print(&self, each_line: &mut dyn FnMut(&str)) {
        let (chains, policies) = (self.chains(), self.policies());
        for (_, name) in chains.0.iter().filter(|(_, name)| name != "ERROR") {
            let policy = HOOKS.iter().position(|hook| hook == name).and_then(|at| policies[at]);
            each_line(&format!(":{name} {}", policy.unwrap_or("-")));
        }
        for entry in self.entries().filter(|entry| chains.is_rule(entry)) {
            let text = entry.text(self.family, |at| chains.name_at(at));
            each_line(&format!("-A {}{text}", chains.name_at(entry.at)));
        }
    }

    /// The table without what `edit` deletes, and the old index of each entry that stays.
    /// Those keep their order and their bytes, except for the offsets to which they jump.
    pub fn without(&self, edit: &Edit) -> Result<(RawTable, Vec<usize>), String> {
        let chains = self.chains();
        let [deleted, emptied] = [&edit.deleted, &edit.emptied]
            .map(|names| names.iter().map(String::as_str).collect::<HashSet<_>>());
        let mut removals: Vec<_> = edit.removals.iter().collect();
        let (mut kept, mut indices, mut size) = (Vec::new(), Vec::new(), 0);
        for (index, entry) in self.entries().enumerate() {
            let (chain, is_rule) = (chains.name_at(entry.at), chains.is_rule(&entry));
            if deleted.contains(chain) || (is_rule && emptied.contains(chain)) {
                continue;
            }
            let text = || entry.text(self.family, |at| chains.name_at(at));
            match removals.iter().position(|it| is_rule && it.0 == chain && it.1 == text()) {
                Some(found) => drop(removals.swap_remove(found)),
                None => {
                    let new_at = size;
                    size += entry.bytes.len();
                    indices.push(index);
                    kept.push((entry, new_at));
                }
            }
        }
        // What led to a removed rule now leads to the next entry that stays, in the same chain.
        let moved = |old: usize| {
            let next = kept.get(kept.partition_point(|(entry, _)| entry.at < old));
            next.map_or(size, |(_, new_at)| *new_at)
        };
        let mut bytes = Vec::with_capacity(size);
        for (entry, new_at) in &kept {
            bytes.extend(entry.bytes);
            let Some(to) = entry.verdict().and_then(|to| usize::try_from(to).ok()) else {
                continue;
            };
            if deleted.contains(chains.name_at(to)) {
                let (from, to) = (chains.name_at(entry.at), chains.name_at(to));
                return Err(format!("a rule in {from} still jumps to {to}"));
            }
            bytes[new_at + entry.verdict_at..][..4]
                .copy_from_slice(&(moved(to) as u32).to_ne_bytes());
        }
        let built_in = self.built_in.map(|it| it.map(|(start, end)| (moved(start), moved(end))));
        Ok((RawTable { family: self.family, built_in, bytes }, indices))
    }
}

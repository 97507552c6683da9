//! The chains of one family, and what has changed in them since the last edit was taken.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::{Chain, Edit, Rule, Table};

pub type Rules = Rc<[Rule]>;

#[derive(Default)]
pub struct Ruleset {
    /// Both are indexed by [`Table`].
    chains: [BTreeMap<Chain, Rules>; 2],
    /// For each chain touched since the last edit was taken, what it held then.
    before: [BTreeMap<Chain, Option<Rules>>; 2],
    rule_counts: [usize; 2],
}

impl Ruleset {
    /// Replaces a chain, or with `None` removes it.
    pub(super) fn set(&mut self, table: Table, chain: Chain, rules: Option<Rules>) {
        let chains = &mut self.chains[table as usize];
        self.rule_counts[table as usize] += rules.as_ref().map_or(0, |rules| rules.len());
        let old = match rules {
            Some(rules) => chains.insert(chain, rules),
            None => chains.remove(&chain),
        };
        self.rule_counts[table as usize] -= old.as_ref().map_or(0, |rules| rules.len());
        self.before[table as usize].entry(chain).or_insert(old);
    }

    pub fn rule_count(&self, table: Table) -> usize {
        self.rule_counts[table as usize]
    }

    pub fn chains(&self, table: Table) -> impl Iterator<Item = (Chain, &Rules)> {
        self.chains[table as usize].iter().map(|(chain, rules)| (*chain, rules))
    }

    /// What must be written to a table that holds the rules as of the last call.
    pub(super) fn take_edit(&mut self, table: Table) -> Edit {
        let mut edit = Edit::new(table);
        for (chain, old) in std::mem::take(&mut self.before[table as usize]) {
            let old_length = old.as_ref().map(|rules| rules.len());
            match (self.chains[table as usize].get(&chain), old_length) {
                (new, _) if new == old.as_ref() => {}
                (Some(rules), _) => edit.write(chain, rules.clone(), old_length),
                (None, length) => edit.delete(chain.to_string(), length.unwrap_or_default()),
            }
        }
        edit
    }
}

//! One family's native table as nf_tables keeps it, refusing what it refuses. `tests/it/fake.rs`
//! holds this against the real kernel.

use std::collections::{BTreeMap, BTreeSet};

use model::net::Protocol;
use rules::nftables::*;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NativeTable {
    pub exists: bool,
    pub sets: BTreeSet<Set>,
    pub chains: Chains,
    /// The sets of kube-proxy and of other programs.
    pub other_sets: BTreeSet<String>,
    /// The timeout of the elements in the set `lead`, if it has any.
    pub lead: Option<Option<u32>>,
    pub elements: BTreeMap<(Key, (u8, u32)), ElementValue>,
}

impl NativeTable {
    /// Wholly or not at all. The error is the index of the change that is refused.
    pub fn commit(&mut self, changes: &[Change]) -> Result<(), usize> {
        let mut next = self.clone();
        changes
            .iter()
            .enumerate()
            .try_for_each(|(index, change)| next.apply(change).ok_or(index))?;
        *self = next;
        Ok(())
    }

    fn apply(&mut self, change: &Change) -> Option<()> {
        (self.exists || matches!(change, Change::Table)).then_some(())?;
        match *change {
            Change::Table => self.exists = true,
            Change::DeleteTable => *self = NativeTable::default(),
            Change::WakeTable => {}
            Change::DeleteEmptyTable => {
                let old = std::mem::take(self);
                (old.sets.is_empty() && old.other_sets.is_empty() && old.chains.is_empty())
                    .then_some(())?;
            }
            Change::FlushSet(name) => match self.sets.iter().find(|set| set.name() == name) {
                Some(Set::Lead) => self.lead = None,
                Some(set) => self.elements.retain(|(key, _), it| Element(key, it).set() != *set),
                None => drop(self.other_sets.get(name)?),
            },
            Change::DeleteSet(name) => {
                self.apply(&Change::FlushSet(name))?;
                self.sets.retain(|set| set.name() != name);
                self.other_sets.remove(name);
                let mut terms = self.chains.values().flat_map(|chain| &chain.rules).flatten();
                (!terms.any(|term| set_of(term).is_some_and(|set| set.name() == name)))
                    .then_some(())?;
            }
            Change::Lead(timeout) => {
                self.lead = Some(self.sets.contains(&Set::Lead).then_some(timeout)?)
            }
            Change::ExpectNoChain(name) => (!self.chains.contains_key(name)).then_some(())?,
            Change::Set(set) => drop(self.sets.insert(set)),
            Change::Chain(name, hook) => {
                let chain =
                    self.chains.entry(name.into()).or_insert(Chain { hook, rules: Vec::new() });
                (hook.is_none() || chain.hook == hook).then_some(())?;
            }
            Change::Flush(name) => self.chains.get_mut(name)?.rules.clear(),
            Change::DeleteChain(name) => {
                self.chains.remove(name)?;
                let mut terms = self.chains.values().flat_map(|chain| &chain.rules).flatten();
                let is_used =
                    self.elements.values().filter_map(ElementValue::chain).any(|to| &**to == name)
                        || terms.any(|term| chain_of(term) == Some(name));
                (!is_used).then_some(())?;
            }
            Change::Rule(name, rule) => {
                let is_possible = |term: &Term| {
                    chain_of(term).is_none_or(|to| self.chains.contains_key(to))
                        && set_of(term).is_none_or(|set| self.sets.contains(&set))
                };
                // A copy of a name, or the planner would take the chain to be in use.
                let copy = |term: &Term| match term {
                    Term::Goto(to) => Term::Goto((**to).into()),
                    _ => term.clone(),
                };
                rule.iter().all(is_possible).then_some(())?;
                self.chains.get_mut(name)?.rules.push(rule.iter().map(copy).collect());
            }
            Change::Add(element @ Element(key, value)) => {
                let has_chain = value.chain().is_none_or(|to| self.chains.contains_key(to));
                (self.sets.contains(&element.set()) && has_chain).then_some(())?;
                let copy =
                    value.chain().map_or(value.clone(), |to| ElementValue::Goto((**to).into()));
                (self.elements.entry((*key, value.slot())).or_insert(copy) == value)
                    .then_some(())?;
            }
            Change::Delete(Element(key, value)) => {
                drop(self.elements.remove(&(*key, value.slot()))?)
            }
            Change::Replace(element) => {
                self.apply(&Change::Delete(element))?;
                self.apply(&Change::Add(element))?;
            }
        }
        Some(())
    }

    pub fn list(&self, table: &str, known: Option<&Chains>) -> TableListing {
        let mut listing = TableListing {
            exists: self.exists,
            sets: self.sets.clone(),
            ..TableListing::default()
        };
        for (name, chain) in &self.chains {
            let is_read = known.is_some() || &**name == SERVICES;
            let listed = ListedChain {
                hook: chain.hook,
                drops: false,
                length: if is_read { chain.rules.len() } else { 0 },
                is_right: known
                    .and_then(|all| all.get(name))
                    .is_some_and(|it| it.rules == chain.rules),
            };
            listing.add_chain(table, name, listed);
        }
        self.other_sets.iter().for_each(|name| listing.add_other_set(name));
        if known.is_some() {
            listing
                .elements
                .extend(self.elements.iter().map(|((key, _), value)| (*key, value.clone())));
            listing.lead.extend(Protocol::ALL.into_iter().filter(|_| self.lead == Some(None)));
        }
        listing
    }
}

pub fn chain_of(term: &Term) -> Option<&str> {
    match term {
        Term::Jump(to) => Some(to),
        Term::Goto(to) => Some(to),
        _ => None,
    }
}

/// The set that a term looks into.
fn set_of(term: &Term) -> Option<Set> {
    match term {
        Term::ToService => Some(Set::Services),
        Term::ToPort(map) => Some(*map),
        Term::Pick(_) => Some(Set::Endpoints),
        Term::Hairpin(_) => Some(Set::Hairpins),
        Term::HasLead => Some(Set::Lead),
        _ => None,
    }
}

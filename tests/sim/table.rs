//! One family's native table as nf_tables keeps it, refusing what it refuses. `tests/it/fake.rs`
//! holds this against the real kernel.

use std::collections::{BTreeMap, BTreeSet};

use rules::nftables::*;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NativeTable {
    pub exists: bool,
    pub sets: BTreeSet<Set>,
    pub chains: Chains,
    pub elements: BTreeMap<(Key, (u8, u32)), Part>,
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
                    self.elements.values().filter_map(Part::chain).any(|to| &**to == name)
                        || terms.any(|term| matches!(term, Term::Jump(to) if *to == name));
                (!is_used).then_some(())?;
            }
            Change::Rule(name, rule) => {
                let is_possible = |term: &Term| match term {
                    Term::Jump(to) => self.chains.contains_key(*to),
                    Term::ToService => self.sets.contains(&Set::Services),
                    _ => true,
                };
                rule.iter().all(is_possible).then_some(())?;
                self.chains.get_mut(name)?.rules.push(rule.clone());
            }
            Change::Add(element @ Element(key, part)) => {
                let has_chain = part.chain().is_none_or(|to| self.chains.contains_key(to));
                (self.sets.contains(&element.set()) && has_chain).then_some(())?;
                let copy = part.chain().map_or(part.clone(), |to| Part::Goto((**to).into()));
                (self.elements.entry((*key, part.slot())).or_insert(copy) == part).then_some(())?;
            }
            Change::Delete(Element(key, part)) => drop(self.elements.remove(&(*key, part.slot()))?),
            Change::Replace(element) => {
                self.apply(&Change::Delete(element))?;
                self.apply(&Change::Add(element))?;
            }
        }
        Some(())
    }

    pub fn list(&self, known: &Chains) -> Listing {
        let listed = |(name, chain): (&ChainName, &Chain)| {
            let is_right = known.get(name).is_some_and(|known| known.rules == chain.rules);
            // The proxy counts who holds its own copy of a name, so this is another.
            (
                ChainName::from(&**name),
                ListedChain { hook: chain.hook, length: chain.rules.len(), is_right },
            )
        };
        Listing {
            exists: self.exists,
            is_spoilt: false,
            sets: self.sets.clone(),
            chains: self.chains.iter().map(listed).collect(),
            elements: self.elements.iter().map(|((key, _), part)| (*key, part.clone())).collect(),
        }
    }
}

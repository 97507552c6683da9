//! Finds the Services whose rules the kernel refuses, by bisection, and decides which rules they
//! keep.

use std::collections::{BTreeMap, BTreeSet};

use model::Effects;
use model::firewall::{Fault, Refusal, Tables};
use model::kernel::Feature;
use model::objects::Name;
use rules::iptables::trial::Trial;
use rules::iptables::{Chain, Listing, Rule, ServiceRules, Table};

use super::plane::Batch;
use super::{Kernel, probe};

#[derive(Clone, Default)]
pub(super) struct Refusals(BTreeMap<Name, Refused>);

#[derive(Clone)]
struct Refused {
    rejected: RejectedRule,
    keeps: Keeps,
}

/// A rule that the kernel rejects, with the error message.
#[derive(Clone)]
struct RejectedRule {
    rule: (Table, Chain, Rule),
    said: String,
}

#[derive(Clone)]
enum Keeps {
    /// The rules that this plane last wrote for it.
    OwnRules,
    /// The chains that it already has in the kernel, as after a restart. We know them only from a
    /// listing, so they are left alone, and only the entries of these wanted rules are written. If
    /// there are no effects, those last reported still hold.
    Inherited(ServiceRules, Option<Effects>),
    Nothing,
}

type Planned = BTreeMap<Name, ServiceRules>;

impl Refusals {
    pub fn contains(&self, service: &str) -> bool {
        self.0.contains_key(service)
    }

    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.0.keys()
    }

    pub fn has_inherited(&self) -> bool {
        self.0.values().any(|refused| matches!(refused.keeps, Keeps::Inherited(..)))
    }

    /// A failed commit leaves the planner as it was, so the earlier refusals apply again.
    pub fn keep_also(&mut self, mut earlier: Refusals) {
        self.0.append(&mut earlier.0);
    }

    pub fn describe(&self) -> Vec<Refusal> {
        let describe = |(service, Refused { rejected, keeps }): (&Name, &Refused)| {
            let RejectedRule { rule: (_, chain, rule), said } = rejected;
            Refusal {
                service: service.clone(),
                why: format!("`-A {chain}{rule}`: {said}"),
                keeps_old_rules: !matches!(keeps, Keeps::Nothing),
            }
        };
        self.0.iter().map(describe).collect()
    }

    /// Takes the rules that the kernel would refuse out of `batch`. Returns true if the commit must
    /// then start from a listing. Newly refused Services are searched for only if `planned` is
    /// given.
    pub async fn review(
        &mut self,
        kernel: &impl Kernel,
        tables: Tables,
        batch: &mut Batch,
        planned: Option<Planned>,
    ) -> Result<bool, Fault> {
        let had_inherited = self.has_inherited();
        let retried: Vec<Name> =
            self.names().filter(|name| batch.rules.contains_key(*name)).cloned().collect();
        let (mut admits_any, mut tool_works) = (false, true);
        for name in retried {
            // A fault says nothing about this Service. The remaining retries are skipped after one,
            // so that they do not delay the other Services.
            let retried =
                if tool_works { self.retry(kernel, tables, &name, batch).await } else { Ok(false) };
            tool_works &= retried.is_ok();
            match (retried, self.0.get(&name).map(|refused| &refused.keeps)) {
                (Ok(true), _) => admits_any = true,
                (_, Some(Keeps::Nothing)) => keep_nothing(&name, batch),
                _ => drop((batch.rules.remove(&name), batch.effects.remove(&name))),
            }
        }
        if let Some(planned) = &planned {
            let mut rejected_rules = find(kernel, tables, batch.rules.iter()).await?;
            if rejected_rules.is_empty() {
                let unchanged = planned.iter().filter(|(name, _)| !batch.rules.contains_key(*name));
                rejected_rules = find(kernel, tables, unchanged).await?;
            }
            for (name, rejected) in rejected_rules {
                let keeps = keep(kernel, tables, &name, batch, planned).await?;
                self.0.insert(name, Refused { rejected, keeps });
            }
        }
        Ok(planned.is_some() || (had_inherited && admits_any))
    }

    /// Tries a refused Service on its own, so that it cannot make the whole batch fail again.
    /// Returns true if the kernel now accepts it.
    async fn retry(
        &mut self,
        kernel: &impl Kernel,
        tables: Tables,
        name: &Name,
        batch: &Batch,
    ) -> Result<bool, Fault> {
        let (Some(refused), Some(wanted)) = (self.0.get_mut(name), batch.rules.get(name)) else {
            return Ok(false);
        };
        let (table, chain, rule) = &refused.rejected.rule;
        let old_rejected = (*table, *chain, rule);
        if wanted.rules().any(|rule| rule == old_rejected) {
            match kernel.try_out(tables, &Trial::of([old_rejected].into_iter())).await {
                Err(Fault::Rejected(_)) => return Ok(false),
                outcome => outcome?,
            }
        }
        match find(kernel, tables, [(name, wanted)].into_iter()).await?.pop_first() {
            Some((_, rejected)) => refused.rejected = rejected,
            None => drop(self.0.remove(name)),
        }
        Ok(!self.contains(name))
    }

    /// Adds the jumps into the inherited chains to `batch`, and hides those chains from `listing`.
    pub fn inherit(&mut self, listing: &mut Listing, batch: &mut Batch) {
        for (name, refused) in &mut self.0 {
            let Keeps::Inherited(wanted, effects) = &refused.keeps else { continue };
            let entries = wanted.entries_into(listing);
            let endpoints = listing.exclude(entries.entered_chains());
            if effects.is_some() || entries.is_empty() {
                let effects = effects.clone().unwrap_or_default();
                batch.effects.insert(name.clone(), effects.limited_to(&endpoints));
            }
            if entries.is_empty() {
                refused.keeps = Keeps::Nothing;
            }
            batch.rules.insert(name.clone(), entries);
        }
    }

    /// Hides the inherited chains from an audit's `listing`. Returns false if a Service has lost
    /// them.
    pub fn exclude_inherited(&self, listing: &mut Listing) -> bool {
        let mut after = self.clone();
        after.inherit(listing, &mut Batch::default());
        after.describe() == self.describe()
    }
}

/// Decides what a Service that has just been refused keeps, and edits `batch` to suit.
async fn keep(
    kernel: &impl Kernel,
    tables: Tables,
    name: &Name,
    batch: &mut Batch,
    planned: &Planned,
) -> Result<Keeps, Fault> {
    let (wanted, effects) = match (batch.rules.get(name), planned.get(name)) {
        (Some(_), Some(old)) if old.is_complete() => {
            drop((batch.rules.remove(name), batch.effects.remove(name)));
            return Ok(Keeps::OwnRules);
        }
        (wanted, planned) => {
            (wanted.or(planned).cloned().unwrap_or_default(), batch.effects.get(name).cloned())
        }
    };
    let entries = Trial::of(wanted.entries());
    let is_refused = match kernel.try_out(tables, &entries).await {
        Ok(()) => false,
        Err(Fault::Rejected(_)) => confirm(kernel, tables, &entries).await?.is_some(),
        Err(fault) => return Err(fault),
    };
    if is_refused {
        keep_nothing(name, batch);
        return Ok(Keeps::Nothing);
    }
    Ok(Keeps::Inherited(wanted, effects))
}

/// Returns the error message if the kernel rejects `trial` again just after accepting a known-good
/// one.
async fn confirm(
    kernel: &impl Kernel,
    tables: Tables,
    trial: &Trial,
) -> Result<Option<String>, Fault> {
    let known_good = Trial::of_features(&[Feature::NatTable], tables.family, |_| true);
    match probe::try_after(kernel, tables, &known_good, trial).await? {
        Ok(()) => Ok(None),
        Err(Fault::Rejected(rejection)) => Ok(Some(rejection.said)),
        Err(fault) => Err(fault),
    }
}

/// Removes all rules of a Service. Its health-check port still answers, and reports no endpoints.
fn keep_nothing(name: &Name, batch: &mut Batch) {
    batch.rules.insert(name.clone(), ServiceRules::default());
    let effects = batch.effects.remove(name).unwrap_or_default();
    batch.effects.insert(name.clone(), effects.limited_to(&BTreeSet::new()));
}

/// Returns the first rejected rule of each refused Service among `candidates`.
async fn find<'a>(
    kernel: &impl Kernel,
    tables: Tables,
    candidates: impl Iterator<Item = (&'a Name, &'a ServiceRules)>,
) -> Result<BTreeMap<Name, RejectedRule>, Fault> {
    let rules: Vec<_> =
        candidates.flat_map(|(name, rules)| rules.rules().map(move |rule| (name, rule))).collect();
    let (mut rejected_rules, mut halves) = (BTreeMap::new(), vec![rules.as_slice()]);
    while let Some(half) = halves.pop() {
        let untried = half.iter().filter(|(name, _)| !rejected_rules.contains_key(*name));
        let trial = Trial::of(untried.map(|(_, rule)| *rule));
        match (if trial.is_empty() { Ok(()) } else { kernel.try_out(tables, &trial).await }, half) {
            (Ok(()), _) => {}
            (Err(Fault::Rejected(_)), [(name, (table, chain, rule))]) => {
                if let Some(said) = confirm(kernel, tables, &trial).await? {
                    let rule = (*table, *chain, Rule::clone(rule));
                    rejected_rules.insert(Name::clone(name), RejectedRule { rule, said });
                }
            }
            (Err(Fault::Rejected(_)), _) => {
                let (first, second) = half.split_at(half.len() / 2);
                halves.extend([second, first]);
            }
            (Err(fault), _) => return Err(fault),
        }
    }
    Ok(rejected_rules)
}

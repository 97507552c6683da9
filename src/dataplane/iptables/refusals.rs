//! Finds the Services whose rules the kernel refuses, by bisection, and reduces each of them until
//! the kernel accepts it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::SocketAddr;

use model::firewall::{Context, Fault, Refusal, Tables};
use model::kernel::Feature;
use model::objects::Name;
use model::{Reduction, SavedPlans};
use rules::iptables::trial::Trial;
use rules::iptables::{Chain, Listing, ParsedRule, Rule, ServiceRules, Table, Target};
use strum::IntoEnumIterator;

use super::Kernel;
use super::plane::Batch;

#[derive(Clone, Default)]
pub(super) struct Refusals(BTreeMap<Name, Refused>);

#[derive(Clone)]
struct Refused {
    /// The rules that stand in the way of each lesser reduction. There is at least one.
    rejected: Vec<RejectedRule>,
    reduction: Reduction,
}

/// A rule that the kernel rejects, with the error message.
#[derive(Clone)]
struct RejectedRule {
    rule: (Table, Chain, Rule),
    said: String,
}

type PlacedRule<'a> = (Table, Chain, &'a Rule);

impl RejectedRule {
    fn placed(&self) -> PlacedRule<'_> {
        (self.rule.0, self.rule.1, &self.rule.2)
    }
}

/// Tries rules on the kernel. Those that it holds already are not tried, since they need no write.
pub(super) struct Trials<'a, K> {
    pub kernel: &'a K,
    pub tables: Tables,
    pub context: &'a Context,
    /// What this plane last wrote for the Services that may be reduced.
    pub planned: HashMap<Name, ServiceRules>,
    /// What the kernel holds, if that may differ from what was last written, and where its DNAT
    /// rules lead.
    pub listed: Option<(Listing, HashSet<SocketAddr>)>,
}

impl Refusals {
    pub fn contains(&self, service: &str) -> bool {
        self.0.contains_key(service)
    }

    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.0.keys()
    }

    /// A failed commit leaves the planner as it was, so the earlier refusals apply again.
    pub fn keep_also(&mut self, mut earlier: Refusals) {
        self.0.append(&mut earlier.0);
    }

    pub fn describe(&self) -> Vec<Refusal> {
        let describe = |(service, refused): (&Name, &Refused)| {
            let RejectedRule { rule: (_, chain, rule), said } = refused.rejected.first()?;
            let why = format!("`-A {chain}{rule}`: {said}");
            Some(Refusal { service: service.clone(), why, reduction: refused.reduction })
        };
        self.0.iter().filter_map(describe).collect()
    }

    /// Tries the refused Services of `batch` again, each on its own, so that none can make the
    /// whole batch fail.
    pub async fn retry(&mut self, trials: &Trials<'_, impl Kernel>, batch: &mut Batch) {
        let staged = self.0.iter().filter(|(name, _)| batch.rules.contains_key(*name));
        let staged = Vec::from_iter(staged.map(|(name, it)| (name.clone(), it.reduction)));
        let mut tool_works = true;
        for (name, reduction) in staged {
            // A fault says nothing about this Service. The remaining trials are skipped after one,
            // so that they do not delay the other Services.
            tool_works = tool_works && self.reduce(trials, &name, Vec::new(), batch).await.is_ok();
            if !tool_works {
                trials.stage(&name, reduction, batch);
            }
        }
    }

    /// Finds and reduces the Services that are newly refused. Every Service must have been staged.
    pub async fn search(
        &mut self,
        trials: &Trials<'_, impl Kernel>,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        let mut found = trials.find(batch.rules.iter()).await?;
        if found.is_empty() {
            let unchanged = batch.plans.keys().filter(|name| !batch.rules.contains_key(*name));
            let unchanged = unchanged.filter_map(|name| trials.planned.get_key_value(name));
            found = trials.find(unchanged).await?;
        }
        for (name, rejected) in found {
            self.reduce(trials, &name, vec![rejected], batch).await?;
        }
        Ok(())
    }

    /// Stages the first reduction that the kernel accepts. The `rejected` rules need no trial.
    async fn reduce(
        &mut self,
        trials: &Trials<'_, impl Kernel>,
        name: &Name,
        mut rejected: Vec<RejectedRule>,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        let earlier = self.0.get(name).map(|it| it.rejected.clone()).unwrap_or_default();
        let reductions = match batch.plans.get(name) {
            Some(plans) => plans.reductions(&trials.installed_endpoints(name)),
            None => vec![Reduction::NONE],
        };
        for reduction in reductions {
            trials.stage(name, reduction, batch);
            let rules = &batch.rules[name];
            let unwritten = trials.unwritten(name, rules);
            let is_needed = |rule: &&RejectedRule| unwritten.contains(&rule.placed());
            if rejected.iter().any(|rule| is_needed(&rule)) {
                continue;
            }
            let found = match earlier.iter().find(is_needed) {
                Some(rule) if trials.rejects([rule.placed()].into_iter()).await? => {
                    Some(rule.clone())
                }
                _ => trials.find([(name, rules)].into_iter()).await?.pop().map(|(_, rule)| rule),
            };
            match found {
                Some(rule) => rejected.push(rule),
                None => {
                    match reduction {
                        Reduction::NONE => self.0.remove(name),
                        _ => self.0.insert(name.clone(), Refused { rejected, reduction }),
                    };
                    break;
                }
            }
        }
        Ok(())
    }
}

impl<K: Kernel> Trials<'_, K> {
    pub async fn list(&mut self) -> Result<(), Fault> {
        let (mut listing, mut endpoints) = (Listing::default(), HashSet::new());
        let mut read = |line: &str| {
            listing.read_line(line);
            endpoints.extend(ParsedRule::of(line).destination.parse::<SocketAddr>());
        };
        self.kernel.save(self.tables, &mut read).await?;
        self.listed = Some((listing, endpoints));
        Ok(())
    }

    /// Those of a Service's endpoints that the kernel has accepted before, also before a restart.
    fn installed_endpoints(&self, name: &Name) -> HashSet<SocketAddr> {
        let mut endpoints = self.listed.as_ref().map(|(_, all)| all.clone()).unwrap_or_default();
        for (.., rule) in self.planned.get(name).into_iter().flat_map(ServiceRules::rules) {
            if let Target::Dnat(ip, port) = rule.target {
                endpoints.insert(SocketAddr::new(ip, port));
            }
        }
        endpoints
    }

    fn stage(&self, name: &Name, reduction: Reduction, batch: &mut Batch) {
        let (context, deleted) = (self.context, SavedPlans::default());
        let (rules, effects) = batch.plans.get(name).unwrap_or(&deleted).reduce(
            reduction,
            &self.installed_endpoints(name),
            &context.node_config,
            |ports| ServiceRules::new(context, ports),
        );
        batch.rules.insert(name.clone(), rules);
        batch.effects.insert(name.clone(), effects);
    }

    fn unwritten<'a>(&self, name: &Name, rules: &'a ServiceRules) -> Vec<PlacedRule<'a>> {
        match (&self.listed, self.planned.get(name)) {
            (Some((listing, _)), _) => rules.missing_from(listing),
            (None, Some(planned)) => rules.beyond(planned),
            (None, None) => rules.rules().collect(),
        }
    }

    async fn rejects(
        &self,
        rules: impl Iterator<Item = PlacedRule<'_>> + Clone,
    ) -> Result<bool, Fault> {
        let trial = Trial::of(rules);
        if trial.is_empty() {
            return Ok(false);
        }
        match self.kernel.try_out(self.tables, &trial).await {
            Err(Fault::Rejected(_)) => Ok(true),
            outcome => outcome.map(|()| false),
        }
    }

    /// Returns the error message if the kernel rejects `rule` again just after accepting a sample
    /// of each feature in use. If it has lost one, the commit fails, and a fallback is found.
    async fn confirm(&self, rule: PlacedRule<'_>) -> Result<Option<String>, Fault> {
        let has = |feature| self.context.has(feature);
        let features = Vec::from_iter(Feature::iter().filter(|feature| has(*feature)));
        let known_good = Trial::of_features(&features, self.tables.family, has);
        self.kernel.try_out(self.tables, &known_good).await?;
        match self.kernel.try_out(self.tables, &Trial::of([rule].into_iter())).await {
            Ok(()) => Ok(None),
            Err(Fault::Rejected(rejection)) => Ok(Some(rejection.said)),
            Err(fault) => Err(fault),
        }
    }

    /// Returns the first rejected rule of each refused Service among `candidates`.
    async fn find<'a>(
        &self,
        candidates: impl Iterator<Item = (&'a Name, &'a ServiceRules)>,
    ) -> Result<Vec<(Name, RejectedRule)>, Fault> {
        let mut rules = Vec::new();
        for (name, wanted) in candidates {
            rules.extend(self.unwritten(name, wanted).into_iter().map(|rule| (name, rule)));
        }
        let (mut found, mut halves) = (Vec::<(Name, _)>::new(), vec![rules.as_slice()]);
        while let Some(half) = halves.pop() {
            // The halves are tried in order, so only the last find can have more rules to come.
            let last = found.last().map(|(name, _)| name);
            let untried = half.iter().filter(|(name, _)| Some(*name) != last);
            if !self.rejects(untried.map(|(_, rule)| *rule)).await? {
                continue;
            }
            if let [(name, placed @ (table, chain, rule))] = *half {
                let said = self.confirm(placed).await?;
                let rule = (table, chain, rule.clone());
                found.extend(said.map(|said| (name.clone(), RejectedRule { rule, said })));
            } else {
                let (first, second) = half.split_at(half.len() / 2);
                halves.extend([second, first]);
            }
        }
        Ok(found)
    }
}

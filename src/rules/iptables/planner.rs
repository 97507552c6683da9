//! Keeps one family's ruleset in sync with the Services, at a cost proportional to each change.

use std::collections::BTreeMap;
use std::rc::Rc;

use model::objects::Name;
use model::{Cluster, PortPlan};

use super::tree::{Claim, Tree, TreeId};
use super::{Context, Edit, IsInUse, Listing, Ruleset, ServiceRules, Table, reconcile, skeleton};

pub struct Planner {
    context: Context,
    services: BTreeMap<Name, ServiceRules>,
    trees: BTreeMap<TreeId, Tree>,
    /// Filter claims that are no longer wanted, but stay until the nat table has changed.
    retiring: Vec<Rc<Claim>>,
    ruleset: Ruleset,
}

impl Planner {
    pub fn new(context: Context) -> Planner {
        let (services, trees, retiring, ruleset) = Default::default();
        Planner { context, services, trees, retiring, ruleset }
    }

    /// A planner that knows all of `cluster`'s Services.
    pub fn of(context: Context, cluster: &Cluster) -> Planner {
        let mut planner = Planner::new(context);
        for service in cluster.services() {
            let ports = PortPlan::all(cluster, &service.name, &planner.context.node_config);
            planner.exchange(&service.name, &mut ServiceRules::new(&planner.context, &ports));
        }
        planner
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    /// The caller must then replace every Service's rules.
    pub fn set_context(&mut self, context: Context) {
        self.context = context;
    }

    pub fn services(&self) -> &BTreeMap<Name, ServiceRules> {
        &self.services
    }

    pub fn ruleset(&self) -> &Ruleset {
        &self.ruleset
    }

    pub fn holds(&self, service: &str, rules: &ServiceRules) -> bool {
        self.services.get(service).map_or(rules.is_empty(), |planned| planned == rules)
    }

    /// Swaps a Service's planned rules with `rules`, so that a second call undoes the first.
    /// Returns false if they are the same.
    pub fn exchange(&mut self, service: &Name, rules: &mut ServiceRules) -> bool {
        if self.holds(service, rules) {
            return false;
        }
        let new = std::mem::replace(rules, self.services.remove(service).unwrap_or_default());
        let old = &*rules;
        for (chain, _) in &old.chains {
            self.ruleset.set(Table::Nat, *chain, None);
        }
        for (chain, rules) in &new.chains {
            self.ruleset.set(Table::Nat, *chain, Some(rules.clone()));
        }
        for claim in new.claims.iter().filter(|claim| old.claims.binary_search(claim).is_err()) {
            self.tree(claim.tree).insert(claim.clone());
        }
        for claim in old.claims.iter().filter(|claim| new.claims.binary_search(claim).is_err()) {
            match claim.tree.0 {
                Table::Filter => self.retiring.push(claim.clone()),
                Table::Nat => self.tree(claim.tree).remove(claim),
            }
        }
        if !new.is_empty() {
            self.services.insert(service.clone(), new);
        }
        true
    }

    /// The Services whose rules change by [`ServiceRules::hold_buckets`], with their new rules.
    pub fn with_held_buckets(
        &self,
        listing: &Listing,
        is_in_use: IsInUse,
    ) -> Vec<(Name, ServiceRules)> {
        let mut changed = Vec::new();
        for (name, planned) in self.services.iter().filter(|(_, rules)| rules.has_buckets()) {
            let mut rules = planned.clone();
            rules.hold_buckets(listing, is_in_use);
            changed.extend((rules != *planned).then(|| (name.clone(), rules)));
        }
        changed
    }

    /// The edits that apply all changes made since the last call.
    pub fn take_edits(&mut self) -> Vec<Edit> {
        self.refresh();
        let mut edits = Vec::from(Table::BOTH.map(|table| self.ruleset.take_edit(table)));
        edits.retain(|edit| !edit.is_empty() && skeleton::has_table(&self.context, edit.table));
        edits
    }

    /// Drops the filter rules that the last edits made needless, and returns the edits for that.
    ///
    /// Tables are committed one by one. A packet that met neither a DNAT nor a REJECT rule in
    /// between would leave untranslated, and conntrack would keep its connection that way. So
    /// filter rules are added before the nat table changes, and removed only afterwards.
    pub fn retire(&mut self) -> Option<Vec<Edit>> {
        let retiring = std::mem::take(&mut self.retiring);
        retiring.iter().for_each(|claim| self.tree(claim.tree).remove(claim));
        (!retiring.is_empty()).then(|| self.take_edits())
    }

    /// The edits that turn `listing` into the ruleset as of the last [`Planner::take_edits`].
    pub fn repairs(&self, listing: &Listing) -> Vec<Edit> {
        reconcile::repairs(&self.context, &self.ruleset, listing)
    }

    /// The edits that turn `listing` into the current ruleset.
    pub fn edits_from(&mut self, listing: &Listing) -> Vec<Edit> {
        self.take_edits();
        self.repairs(listing)
    }

    fn tree(&mut self, id: TreeId) -> &mut Tree {
        self.trees.entry(id).or_insert_with(|| Tree::new(id, self.context.node_config.family))
    }

    /// Rebuilds the trees that have changed. Every fixed chain is the root of one, which may be
    /// empty.
    fn refresh(&mut self) {
        let mut fixed = BTreeMap::new();
        fixed.extend(skeleton::fixed_chains(&self.context));
        for id in fixed.keys() {
            self.tree(*id);
        }
        for (id, tree) in &mut self.trees {
            tree.refresh(fixed.get(id).map(Vec::as_slice), &mut self.ruleset);
        }
    }
}

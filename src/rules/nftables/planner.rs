//! Keeps the desired contents of the table, and what is installed wherever the kernel differs.
//!
//! The desired contents depend on the objects alone, never on history.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::SocketAddr;

use model::firewall::{Context, Damage};
use model::objects::Name;
use model::{Cluster, PortPlan, Precedence, Sort};
use strum::IntoEnumIterator;

use super::transaction::ChainStates;
use super::{
    ChainName, Chains, Element, ElementValue, ElementValues, Key, ListedChain, Set, Stage,
    TableListing, Task, Term, service, skeleton,
};

#[derive(Default)]
pub struct TablePlanner {
    context: Option<Context>,
    /// The rules of every desired chain. A chain is forgotten when nothing else holds its name.
    pub(super) chains: Chains,
    pub(super) skeleton: Vec<ChainName>,
    keys_of: BTreeMap<Name, Box<[Key]>>,
    /// What each Service wants for a key, in order of precedence. The first entry wins.
    desired: BTreeMap<Key, Vec<Entry>>,
    elements: usize,
    /// One empty list for all to share, since each `Rc` would be allocated.
    no_values: ElementValues,

    pub(super) pending: BTreeMap<Key, Pending>,
    pub(super) installed_chains: BTreeMap<ChainName, InstalledChain>,
    pub(super) missing_sets: Vec<Set>,
    /// Chains and sets that cannot be changed into what is wanted, and so are deleted and made anew.
    pub(super) wrong_chains: Vec<ChainName>,
    pub(super) wrong_sets: BTreeSet<Set>,
    /// Set when a write's outcome is unknown. Until the next listing, each pending key may hold
    /// anything that we have tried to write.
    pub is_uncertain: bool,
    /// Whether the kernel has once held the desired contents, so that a difference counts as
    /// damage. The second flag says the same of the chains, and is cleared when the context
    /// changes.
    has_synced: bool,
    has_synced_chains: bool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    precedence: Precedence,
    owner: Name,
    values: ElementValues,
}

pub(super) struct Pending {
    pub installed: ElementValues,
    /// The Service that last changed the key, or `None` if a listing showed the difference.
    cause: Option<Name>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct InstalledChain {
    /// How many elements lead to the chain, directly or through another.
    pub users: usize,
    pub is_base: bool,
    /// False if its rules differ from those of the desired chain of its name, or if none is
    /// desired.
    pub is_right: bool,
}

impl TablePlanner {
    pub fn of(context: &Context, cluster: &Cluster) -> TablePlanner {
        let mut planner = TablePlanner::default();
        planner.set_context(context);
        for name in cluster.services().map(|service| &service.name) {
            planner.set(context, name, &PortPlan::all(cluster, name, &context.node_config));
        }
        planner
    }

    /// Returns whether the context has changed. If so, every Service must be set again, and the
    /// kernel listed.
    pub fn set_context(&mut self, context: &Context) -> bool {
        if self.context.as_ref() == Some(context) {
            return false;
        }
        let skeleton = skeleton::chains(context);
        self.skeleton = skeleton.iter().map(|(name, _)| name.clone()).collect();
        self.chains = skeleton.into_iter().collect();
        (self.context, self.has_synced_chains) = (Some(context.clone()), false);
        true
    }

    /// Without ports the Service is removed.
    pub fn set(&mut self, context: &Context, owner: &Name, ports: &[PortPlan]) {
        let mut desired = service::desired(context, ports, &mut self.chains);
        // If the Service wants one key twice, only its first entry can ever win.
        desired.order();
        desired.dedup_by_key(|(key, ..)| *key);
        let keys: Box<[Key]> = desired.iter().map(|(key, ..)| *key).collect();
        let old_keys = match keys.is_empty() {
            true => self.keys_of.remove(owner),
            false => self.keys_of.insert(owner.clone(), keys),
        };
        let is_given_up =
            |old: &&Key| desired.binary_search_by_key(*old, |(key, ..)| *key).is_err();
        for key in old_keys.iter().flatten().filter(is_given_up) {
            self.entry(*key, owner, None);
        }
        for (key, precedence, values) in desired {
            self.entry(key, owner, Some(Entry { precedence, owner: owner.clone(), values }));
        }
    }

    /// Replaces a Service's entry for one key.
    fn entry(&mut self, key: Key, owner: &Name, entry: Option<Entry>) {
        let held = |entries: &[Entry]| entries.first().map(|it| it.values.clone());
        let entries = self.desired.entry(key).or_default();
        let before = held(entries).unwrap_or_else(|| self.no_values.clone());
        entries.retain(|other| other.owner != *owner);
        if let Some(entry) = entry {
            entries.reserve_exact(1);
            entries.insert(entries.partition_point(|other| *other < entry), entry);
        }
        let after = held(entries).unwrap_or_else(|| self.no_values.clone());
        if entries.is_empty() {
            self.desired.remove(&key);
        }
        self.elements = self.elements + after.len() - before.len();
        if before != after {
            let first_change = Pending { installed: before, cause: Some(owner.clone()) };
            let pending = self.pending.entry(key).or_insert(first_change);
            if pending.installed == after && !self.is_uncertain {
                self.pending.remove(&key);
            }
        }
    }

    fn winner(&self, key: &Key) -> Option<&Entry> {
        self.desired.get(key)?.first()
    }

    pub(super) fn desired_values(&self, key: &Key) -> &[ElementValue] {
        self.winner(key).map_or(&[], |entry| &entry.values)
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &Key> {
        self.desired.keys()
    }

    pub fn services(&self) -> impl Iterator<Item = &Name> {
        self.keys_of.keys()
    }

    pub fn chains(&self) -> &Chains {
        &self.chains
    }

    /// The chain that a Service's own chain goes on to, if that is desired or installed.
    pub(super) fn shared_chain_of(&self, name: &str) -> Option<&ChainName> {
        let shared = service::shared_chain_of(name)?;
        let desired = self.chains.get_key_value(shared).map(|(name, _)| name);
        desired.or_else(|| Some(self.installed_chains.get_key_value(shared)?.0))
    }

    /// Whether a set must be replaced, which takes [`Stage::All`].
    pub fn has_wrong_sets(&self) -> bool {
        !self.wrong_sets.is_empty()
    }

    /// How many rules and elements are wanted.
    pub fn size(&self) -> usize {
        self.elements + self.chains.values().map(|chain| chain.rules.len()).sum::<usize>()
    }

    /// The pending work: first each Service, and then the elements that no Service accounts for.
    pub fn tasks(&self) -> Vec<Task> {
        let mut keys_by_owner: BTreeMap<Option<&Name>, Vec<Key>> = BTreeMap::new();
        for (key, pending) in &self.pending {
            let winner = self.winner(key).map(|entry| &entry.owner);
            keys_by_owner.entry(winner.or(pending.cause.as_ref())).or_default().push(*key);
        }
        let orphans = keys_by_owner.remove(&None).unwrap_or_default().into_iter().map(Task::Orphan);
        let service = |(owner, keys): (Option<&Name>, _)| Some(Task::Service(owner?.clone(), keys));
        let services = keys_by_owner.into_iter().filter_map(service);
        [Task::Prepare].into_iter().chain(services).chain(orphans).chain([Task::Finish]).collect()
    }

    /// Records that the kernel has committed the transaction of these tasks.
    pub fn record_commit(&mut self, stage: Stage, tasks: &[Task], outcome: ChainStates) {
        for task in tasks {
            match task {
                Task::Prepare if stage.includes(Stage::Add) => {
                    (self.missing_sets, self.wrong_chains, self.wrong_sets) = Default::default()
                }
                _ if stage == Stage::Add => {}
                Task::Finish => (self.has_synced, self.has_synced_chains) = (true, true),
                _ => task.keys().iter().for_each(|key| self.record_key(stage, key)),
            }
        }
        for (name, chain) in outcome.chains {
            match chain {
                Some(chain) => self.installed_chains.insert(name, chain),
                None => self.installed_chains.remove(&name),
            };
        }
    }

    /// After a switch, the key stays pending if it has endpoints left to delete.
    fn record_key(&mut self, stage: Stage, key: &Key) {
        let Some(Pending { installed, cause }) = self.pending.remove(key) else { return };
        let desired = self.desired_values(key);
        let is_left = |it: &&ElementValue| it.is_endpoint() && it.in_same_slot(desired).is_none();
        let mut values = Vec::from_iter(installed.iter().filter(is_left).cloned());
        if stage == Stage::Switch && !values.is_empty() {
            values.extend_from_slice(desired);
            values.order();
            self.pending.insert(*key, Pending { installed: values.into(), cause });
        }
    }

    pub fn forget_unused_chains(&mut self) {
        // A shared chain is unused only once the chains that go on to it have been forgotten.
        for _level in 0..2 {
            self.chains.retain(|name, _| ChainName::strong_count(name) > 1);
        }
    }

    /// Records the listing as what is installed, and returns the damage that other programs have
    /// done.
    pub fn record_listing(&mut self, mut listing: TableListing) -> Damage {
        let is_wrong = |name: &ChainName, listed: &mut ListedChain| {
            self.chains.get(name).is_some_and(|known| known.hook != listed.hook || listed.drops)
        };
        self.wrong_chains = listing.chains.extract_if(.., is_wrong).map(|(name, _)| name).collect();
        self.wrong_sets = std::mem::take(&mut listing.wrong_sets);
        if !self.wrong_sets.is_empty() {
            // A set can be deleted only when no rule refers to it, so every chain is written again.
            listing.chains.values_mut().for_each(|chain| chain.is_right = false);
            listing.elements.retain(|(key, it)| !self.wrong_sets.contains(&Element(key, it).set()));
        }
        let is_missing = |set: &Set| !listing.sets.contains(set) || self.wrong_sets.contains(set);
        self.missing_sets = Set::iter().filter(is_missing).collect();
        self.is_uncertain = false;
        let damage = self.compare_chains(&listing).max(self.compare_elements(listing.elements));
        if self.has_synced { damage } else { Damage::None }
    }

    fn compare_chains(&mut self, listing: &TableListing) -> Damage {
        self.installed_chains.clear();
        for (name, listed) in &listing.chains {
            let known = self.chains.get_key_value(name).map(|(known, _)| known);
            let (is_base, is_right) = (listed.hook.is_some(), listed.is_right);
            let chain = InstalledChain { users: 0, is_base, is_right };
            self.installed_chains.insert(known.unwrap_or(name).clone(), chain);
        }
        let entered = listing.elements.iter().filter_map(|(_, value)| value.chain());
        for name in entered.flat_map(|it| [Some(&**it), service::shared_chain_of(it)]).flatten() {
            self.installed_chains.get_mut(name).into_iter().for_each(|chain| chain.users += 1);
        }
        let judge = |(name, chain): (&ChainName, &InstalledChain)| {
            let (listed, is_used) =
                (listing.chains[name], chain.users > 0 || self.skeleton.contains(name));
            let is_altered = !chain.is_right && self.chains.contains_key(name);
            match is_used {
                true if listed.length == 0 => Damage::Gone,
                true if is_altered && self.has_synced_chains => Damage::Altered,
                true => Damage::None,
                false if listed.hook.is_some() && self.has_synced_chains => Damage::Altered,
                // An unused chain may be left from a commit of ours that failed midway.
                false => Damage::Leftovers,
            }
        };
        let lacks = |name: &str| !listing.chains.contains_key(name);
        let of_losses = if listing.is_dormant || skeleton::NAT_CHAINS.into_iter().any(lacks) {
            Damage::Gone
        } else if !self.missing_sets.is_empty()
            || (self.has_synced_chains && self.skeleton.iter().any(|it| lacks(it)))
        {
            Damage::Altered
        } else {
            Damage::None
        };
        self.installed_chains.iter().map(judge).fold(of_losses, Damage::max)
    }

    fn compare_elements(&mut self, mut elements: Vec<(Key, ElementValue)>) -> Damage {
        elements.order();
        // A long listing can repeat an element.
        elements.dedup();
        let (TablePlanner { desired, pending, no_values, .. }, mut damage) = (self, Damage::None);
        let listed_at = |key: &Key| {
            let rest = &elements[elements.partition_point(|(other, _)| other < key)..];
            &rest[..rest.iter().take_while(|(other, _)| other == key).count()]
        };
        pending.retain(|key, _| desired.contains_key(key) || !listed_at(key).is_empty());
        let listed = elements.chunk_by(|a, b| a.0 == b.0).map(|same| &same[0].0);
        let unwanted = listed.filter(|key| !desired.contains_key(key)).map(|key| (key, &[][..]));
        for (key, wanted) in
            desired.iter().map(|(key, entries)| (key, &*entries[0].values)).chain(unwanted)
        {
            let found = listed_at(key).iter().map(|(_, value)| value);
            if found.clone().eq(wanted) {
                pending.remove(key);
                continue;
            }
            let is_lost = wanted.iter().any(|it| it.chain().is_some())
                && found.clone().all(|it| it.chain().is_none());
            let entry = pending
                .entry(*key)
                .or_insert(Pending { installed: no_values.clone(), cause: None });
            entry.installed =
                if found.len() == 0 { no_values.clone() } else { found.cloned().collect() };
            damage = damage.max(match entry.cause {
                // A change of ours is pending for this key, so any state may be our own doing.
                Some(_) => Damage::None,
                _ if is_lost => Damage::Gone,
                _ => Damage::Altered,
            });
        }
        damage
    }

    /// Whether the kernel holds all that is wanted, and nothing else.
    pub fn is_in_sync(&self) -> bool {
        super::Transaction::of(self, &self.tasks()).changes.is_empty()
    }

    /// The endpoints to which the installed elements send the connections of a Service.
    pub fn installed_endpoints(&self, service: &Name) -> HashSet<SocketAddr> {
        let mut endpoints = HashSet::new();
        let given_up = self.pending.iter().filter(|(_, it)| it.cause.as_ref() == Some(service));
        for key in
            self.keys_of.get(service).into_iter().flatten().chain(given_up.map(|(key, _)| key))
        {
            let values = self.pending.get(key).map_or(self.desired_values(key), |it| &it.installed);
            for value in values {
                if let ElementValue::Address(index, ip) = value
                    && let Some(ElementValue::TargetPort(port) | ElementValue::Port(_, port)) =
                        (ElementValue::TargetPort(0).in_same_slot(values))
                            .or(ElementValue::Port(*index, 0).in_same_slot(values))
                {
                    endpoints.insert(SocketAddr::new(*ip, *port));
                }
            }
        }
        endpoints
    }

    /// The id and the timeout in seconds of each endpoint that clients can stick to, sorted.
    pub fn sticky_endpoints(&self) -> Vec<(u32, u32)> {
        let terms = self.chains.values().flat_map(|chain| &chain.rules).flatten();
        let endpoint = |term: &Term| match *term {
            Term::UpdateSticky(id, seconds) => Some((id, seconds)),
            _ => None,
        };
        let mut endpoints = Vec::from_iter(terms.filter_map(endpoint));
        endpoints.order();
        endpoints.dedup();
        endpoints
    }
}

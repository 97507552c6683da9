//! Keeps the desired contents of the table, and what is installed wherever the kernel differs.
//!
//! The desired contents depend on the objects alone, never on history. A Service that cannot be
//! written stays pending, and so keeps whatever it has in the kernel, also from before a restart.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use model::firewall::{Context, Damage};
use model::objects::Name;
use model::{Cluster, PortPlan, Precedence};

use super::draft::Outcome;
use super::{
    ChainName, Chains, Element, Key, ListedChain, Listing, Part, Parts, Set, Task, Term, service,
    skeleton,
};

#[derive(Default)]
pub struct Ledger {
    context: Option<Context>,
    /// The rules of every desired chain. A chain is forgotten when nothing else holds its name.
    pub(super) chains: Chains,
    pub(super) skeleton: Vec<ChainName>,
    keys_of: BTreeMap<Name, Box<[Key]>>,
    /// What each Service wants for a key, in order of precedence. The first entry wins.
    claims: BTreeMap<Key, Vec<Claim>>,
    elements: usize,
    /// One empty list for all to share, since each `Rc` would be allocated.
    nothing: Parts,

    pub(super) pending: BTreeMap<Key, Pending>,
    pub(super) standing_chains: BTreeMap<ChainName, StandingChain>,
    pub(super) missing_sets: Vec<Set>,
    /// Chains and sets that cannot be changed into what is wanted, and so are deleted and made anew.
    pub(super) wrong_chains: Vec<ChainName>,
    pub(super) wrong_sets: BTreeSet<Set>,
    /// Set when a write's outcome is unknown. Until the next listing, each pending key may hold
    /// anything that we have tried to write.
    pub is_in_doubt: bool,
    /// Whether the kernel has once held the desired contents, so that a difference counts as
    /// damage. The second flag says the same of the chains, and is cleared when the context
    /// changes.
    has_settled: bool,
    has_settled_chains: bool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    precedence: Precedence,
    owner: Name,
    parts: Parts,
}

pub(super) struct Pending {
    pub standing: Parts,
    /// The Service that last changed the key, or `None` if a listing showed the difference.
    cause: Option<Name>,
}

#[derive(Clone, Copy)]
pub(super) struct StandingChain {
    /// How many elements lead to the chain.
    pub users: usize,
    /// False if its rules differ from those of the desired chain of its name, or if none is
    /// desired.
    pub is_right: bool,
}

impl Ledger {
    pub fn of(context: &Context, cluster: &Cluster) -> Ledger {
        let mut ledger = Ledger::default();
        ledger.set_context(context);
        for name in cluster.services().map(|service| &service.name) {
            ledger.set(context, name, &PortPlan::all(cluster, name, &context.node_config));
        }
        ledger
    }

    /// Returns whether the context has changed. If so, every Service must be set again, and the
    /// kernel listed.
    pub fn set_context(&mut self, context: &Context) -> bool {
        if self.context.as_ref() == Some(context) {
            return false;
        }
        let skeleton = skeleton::chains(context);
        self.skeleton = skeleton.iter().map(|(name, _)| name.clone()).collect();
        self.chains = Chains::new();
        for (name, chain) in skeleton {
            self.chains.insert(name, chain);
        }
        (self.context, self.has_settled_chains) = (Some(context.clone()), false);
        true
    }

    /// Without ports the Service is removed.
    pub fn set(&mut self, context: &Context, owner: &Name, ports: &[PortPlan]) {
        let mut claims = service::claims(context, ports, &mut self.chains);
        // If the Service wants one key twice, only its first entry can ever win.
        claims.sort_unstable();
        claims.dedup_by_key(|(key, ..)| *key);
        let keys: Box<[Key]> = claims.iter().map(|(key, ..)| *key).collect();
        let old_keys = match keys.is_empty() {
            true => self.keys_of.remove(owner),
            false => self.keys_of.insert(owner.clone(), keys),
        };
        let is_given_up = |old: &&Key| claims.binary_search_by_key(*old, |(key, ..)| *key).is_err();
        for key in old_keys.iter().flatten().filter(is_given_up) {
            self.claim(*key, owner, None);
        }
        for (key, precedence, parts) in claims {
            self.claim(key, owner, Some(Claim { precedence, owner: owner.clone(), parts }));
        }
    }

    /// Replaces a Service's entry for one key.
    fn claim(&mut self, key: Key, owner: &Name, claim: Option<Claim>) {
        let held = |rivals: &[Claim]| rivals.first().map(|it| it.parts.clone());
        let rivals = self.claims.entry(key).or_default();
        let before = held(rivals).unwrap_or_else(|| self.nothing.clone());
        rivals.retain(|rival| rival.owner != *owner);
        if let Some(claim) = claim {
            rivals.reserve_exact(1);
            rivals.insert(rivals.partition_point(|rival| *rival < claim), claim);
        }
        let after = held(rivals).unwrap_or_else(|| self.nothing.clone());
        if rivals.is_empty() {
            self.claims.remove(&key);
        }
        self.elements = self.elements + after.len() - before.len();
        if before != after {
            let pending = self
                .pending
                .entry(key)
                .or_insert(Pending { standing: before, cause: Some(owner.clone()) });
            if pending.standing == after && !self.is_in_doubt {
                self.pending.remove(&key);
            }
        }
    }

    fn winner(&self, key: &Key) -> Option<&Claim> {
        self.claims.get(key)?.first()
    }

    pub(super) fn wanted_parts(&self, key: &Key) -> &[Part] {
        self.winner(key).map_or(&[], |claim| &claim.parts)
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &Key> {
        self.claims.keys()
    }

    pub fn services(&self) -> impl Iterator<Item = &Name> {
        self.keys_of.keys()
    }

    pub fn chains(&self) -> &Chains {
        &self.chains
    }

    /// How many rules and elements are wanted.
    pub fn size(&self) -> usize {
        self.elements + self.chains.values().map(|chain| chain.rules.len()).sum::<usize>()
    }

    /// The pending work: first each Service, and then the elements that no Service accounts for.
    /// `spares_hairpins` keeps unwanted hairpins, since the old rules of a refused Service may need
    /// them.
    pub fn tasks(&self, spares_hairpins: bool) -> Vec<Task> {
        let mut keys_by_owner: BTreeMap<Option<&Name>, Vec<Key>> = BTreeMap::new();
        for (key, pending) in &self.pending {
            let winner = self.winner(key).map(|claim| &claim.owner);
            if !(spares_hairpins && winner.is_none() && matches!(key, Key::Hairpin(..))) {
                keys_by_owner.entry(winner.or(pending.cause.as_ref())).or_default().push(*key);
            }
        }
        let strays = keys_by_owner.remove(&None).unwrap_or_default().into_iter().map(Task::Stray);
        let service = |(owner, keys): (Option<&Name>, _)| Some(Task::Service(owner?.clone(), keys));
        let services = keys_by_owner.into_iter().filter_map(service);
        [Task::Foundation].into_iter().chain(services).chain(strays).chain([Task::Finish]).collect()
    }

    /// Records that the kernel has committed the transaction of these tasks.
    pub fn absorb(&mut self, tasks: &[Task], outcome: Outcome) {
        for task in tasks {
            match task {
                Task::Foundation => {
                    (self.missing_sets, self.wrong_chains, self.wrong_sets) = Default::default()
                }
                Task::Finish => (self.has_settled, self.has_settled_chains) = (true, true),
                _ => task.keys().iter().for_each(|key| drop(self.pending.remove(key))),
            }
        }
        for (name, chain) in outcome.chains {
            match chain {
                Some(chain) => self.standing_chains.insert(name, chain),
                None => self.standing_chains.remove(&name),
            };
        }
        self.chains.retain(|name, _| ChainName::strong_count(name) > 1);
    }

    /// Records the listing as what is installed, and returns the damage that other programs have
    /// done.
    pub fn learn(&mut self, mut listing: Listing) -> Damage {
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
        self.missing_sets = Set::ALL.into_iter().filter(is_missing).collect();
        self.is_in_doubt = false;
        let damage = self.learn_chains(&listing).max(self.learn_elements(listing.elements));
        if self.has_settled { damage } else { Damage::None }
    }

    fn learn_chains(&mut self, listing: &Listing) -> Damage {
        self.standing_chains.clear();
        for (name, listed) in &listing.chains {
            let known = self.chains.get_key_value(name).map(|(known, _)| known);
            let chain = StandingChain { users: 0, is_right: listed.is_right };
            self.standing_chains.insert(known.unwrap_or(name).clone(), chain);
        }
        for name in listing.elements.iter().filter_map(|(_, part)| part.chain()) {
            self.standing_chains.get_mut(name).into_iter().for_each(|chain| chain.users += 1);
        }
        let judge = |(name, chain): (&ChainName, &StandingChain)| {
            let (listed, is_used) =
                (listing.chains[name], chain.users > 0 || self.skeleton.contains(name));
            match is_used {
                true if listed.length == 0 => Damage::Gone,
                true if !chain.is_right
                    && self.chains.contains_key(name)
                    && self.has_settled_chains =>
                {
                    Damage::Altered
                }
                true => Damage::None,
                false if listed.hook.is_some() && self.has_settled_chains => Damage::Altered,
                // An unused chain may be left from a commit of ours that failed midway.
                false => Damage::Litter,
            }
        };
        let lacks = |name: &str| !listing.chains.contains_key(name);
        let of_losses = if listing.is_dormant || skeleton::NAT_CHAINS.into_iter().any(lacks) {
            Damage::Gone
        } else if !self.missing_sets.is_empty()
            || (self.has_settled_chains && self.skeleton.iter().any(|it| lacks(it)))
        {
            Damage::Altered
        } else {
            Damage::None
        };
        self.standing_chains.iter().map(judge).fold(of_losses, Damage::max)
    }

    fn learn_elements(&mut self, mut elements: Vec<(Key, Part)>) -> Damage {
        elements.sort_unstable();
        // A long listing can repeat an element.
        elements.dedup();
        let (Ledger { claims, pending, nothing, .. }, mut damage) = (self, Damage::None);
        let listed_at = |key: &Key| {
            let rest = &elements[elements.partition_point(|(other, _)| other < key)..];
            &rest[..rest.iter().take_while(|(other, _)| other == key).count()]
        };
        pending.retain(|key, _| claims.contains_key(key) || !listed_at(key).is_empty());
        let listed = elements.chunk_by(|a, b| a.0 == b.0).map(|same| &same[0].0);
        let unwanted = listed.filter(|key| !claims.contains_key(key)).map(|key| (key, &[][..]));
        for (key, wanted) in
            claims.iter().map(|(key, rivals)| (key, &*rivals[0].parts)).chain(unwanted)
        {
            let found = listed_at(key).iter().map(|(_, part)| part);
            if found.clone().eq(wanted) {
                pending.remove(key);
                continue;
            }
            let is_lost = wanted.iter().any(|it| it.chain().is_some())
                && found.clone().all(|it| it.chain().is_none());
            let entry =
                pending.entry(*key).or_insert(Pending { standing: nothing.clone(), cause: None });
            entry.standing =
                if found.len() == 0 { nothing.clone() } else { found.cloned().collect() };
            damage = damage.max(match (&entry.cause, key) {
                // A change of ours is pending for this key, so any state may be our own doing.
                (Some(_), _) => Damage::None,
                // We may have spared this hairpin, so it must not count as damage at each listing.
                (None, Key::Hairpin(..)) if wanted.is_empty() => Damage::Litter,
                _ if is_lost => Damage::Gone,
                _ => Damage::Altered,
            });
        }
        damage
    }

    /// Whether the kernel holds all that is wanted, and nothing else.
    pub fn is_settled(&self) -> bool {
        super::Draft::of(self, &self.tasks(false)).changes.is_empty()
    }

    /// The endpoints to which the installed elements send the connections of a Service.
    pub fn standing_endpoints(&self, service: &Name) -> BTreeSet<SocketAddr> {
        let mut endpoints = BTreeSet::new();
        let given_up = self.pending.iter().filter(|(_, it)| it.cause.as_ref() == Some(service));
        for key in
            self.keys_of.get(service).into_iter().flatten().chain(given_up.map(|(key, _)| key))
        {
            let parts = self.pending.get(key).map_or(self.wanted_parts(key), |it| &it.standing);
            let in_slot =
                |slot| parts.binary_search_by_key(&slot, Part::slot).ok().map(|at| &parts[at]);
            for part in parts {
                if let Part::Address(index, ip) = part
                    && let Some(Part::TargetPort(port) | Part::Port(_, port)) =
                        in_slot(Part::TargetPort(0).slot())
                            .or(in_slot(Part::Port(*index, 0).slot()))
                {
                    endpoints.insert(SocketAddr::new(*ip, *port));
                }
            }
        }
        endpoints
    }

    /// The sorted ids of the endpoints that clients can stick to.
    pub fn sticky_ids(&self) -> Vec<u32> {
        let terms = self.chains.values().flat_map(|chain| &chain.rules).flatten();
        let mut ids: Vec<u32> = terms
            .filter_map(|term| if let Term::Stuck(id) = term { Some(*id) } else { None })
            .collect();
        ids.sort_unstable();
        ids
    }
}

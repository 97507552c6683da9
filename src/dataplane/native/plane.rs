//! Gets one family's Services into our table.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::rc::Rc;

use model::firewall::{
    Audit, Commit, Context, Damage, Description, Drift, Fault, Refusal, Rejection, SyncError,
    SyncRequest,
};
use model::net::Family;
use model::objects::Name;
use model::{Effects, PortPlan};
use rules::nftables::{Change, Draft, Ledger, Listing, TABLE, Task, pieces};

use super::Kernel;
use super::inheritance::Inheritance;
use crate::dataplane::DataPlane;

/// A transaction of this size holds up the health ports, and other programs' commits, for milliseconds.
const USUAL_ROOM: usize = 192 * 1024;

pub struct Plane<K> {
    kernel: Rc<K>,
    family: Family,
    /// No borrow of it lasts across an `await`.
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    ledger: Ledger,
    /// Of the Services that have been staged since the last commit.
    effects: BTreeMap<Name, Effects>,
    /// What the kernel said of each.
    refused: BTreeMap<Name, String>,
    /// The count of disturbances before the listing that the ledger goes by. `None` if it may be wrong.
    compared_at: Option<u32>,
    standing: Standing,
    /// From an adoption until a write has succeeded, the ledger cannot tell damage from change.
    relies_on_adopted: bool,
    /// As of the last commit that touched a chain with affinity, and whether one has since.
    sticky_ids: Option<Vec<u32>>,
    has_touched_affinity: bool,
    /// Until the first write.
    inheritances: Vec<Inheritance>,
}

/// Whose rules the table holds.
#[derive(Clone, Copy, Default, PartialEq)]
enum Standing {
    #[default]
    Foreign,
    /// Rules that may be newer than the ledger's are left alone while they keep this digest.
    Adopted(u64),
    Ours,
}

impl<K: Kernel> Plane<K> {
    pub(super) fn new(kernel: Rc<K>, family: Family) -> Plane<K> {
        Plane { kernel, family, state: RefCell::default() }
    }

    /// Lists the table. Also returns its digest, if it is not ours and could be adopted.
    fn compare(&self) -> Result<(Damage, Option<u64>), Fault> {
        let (state, count) = (&mut *self.state.borrow_mut(), self.kernel.disturbances(self.family));
        let listing = self.kernel.list(self.family, state.ledger.chains())?;
        let looks_intact = listing.looks_intact();
        let digest = (state.standing != Standing::Ours && looks_intact).then(|| digest(&listing));
        let damage = state.ledger.learn(listing);
        state.compared_at = Some(count);
        let damage = match (state.standing, digest) {
            _ if state.relies_on_adopted && !looks_intact => Damage::Gone,
            (Standing::Adopted(then), Some(now)) if then != now => Damage::Altered,
            _ => damage,
        };
        Ok((damage, digest))
    }

    async fn write(&self, request: &SyncRequest, commit: &mut Commit) -> Result<(), Fault> {
        let is_ours = self.state.borrow().standing == Standing::Ours;
        if is_ours && !request.repair && !request.bisect && self.drift() == Drift::None {
            let outcome = self.write_pending(request, commit).await;
            commit.partial_failed = outcome.is_err();
            // A rejection most likely means that the table is not as we thought.
            if !matches!(outcome, Err(Fault::Rejected(_))) {
                return outcome;
            }
        }
        let (damage, digest) = self.compare()?;
        commit.audit = Some(Audit { damage, ..Audit::default() });
        // Native rules that stand know their clients better than old lists do.
        let mut inheritances = std::mem::take(&mut self.state.borrow_mut().inheritances);
        inheritances.retain(|_| digest.is_none());
        let standing = self.state.borrow().standing;
        // Once rules are adopted, only a new context stages every Service again.
        let may_adopt = request.adopt
            && damage == Damage::None
            && (standing == Standing::Foreign || !request.is_whole);
        if let Some(digest) = digest.filter(|_| may_adopt) {
            (self.state.borrow_mut().standing, commit.is_adopted) =
                (Standing::Adopted(digest), true);
            return Ok(());
        }
        self.state.borrow_mut().standing = Standing::Ours;
        let clients: Vec<_> =
            inheritances.iter().flat_map(|port| port.clients(&*self.kernel)).collect();
        if !clients.is_empty() {
            let _else_they_pick_anew = self.kernel.stick(self.family, &clients);
        }
        self.write_pending(request, commit).await
    }

    async fn write_pending(&self, request: &SyncRequest, commit: &mut Commit) -> Result<(), Fault> {
        let (tasks, retries) = self.state.borrow_mut().take_tasks(request);
        let (mut rest, mut most, mut is_second_try) = (&tasks[..], usize::MAX, false);
        while !rest.is_empty() {
            let (count, outcome) = self.transact(&rest[..most.min(rest.len())], commit);
            match (outcome, &rest[0]) {
                (Ok(()), _) => {
                    (rest, most, is_second_try) = (&rest[count..], most.saturating_mul(2), false)
                }
                (Err(Fault::Rejected(_)), _) if request.bisect && count > 1 => most = count / 2,
                (Err(Fault::Rejected(rejection)), Task::Service(name, _))
                    if request.bisect && self.drift() == Drift::None =>
                {
                    if is_second_try {
                        self.state.borrow_mut().refused.insert(name.clone(), describe(rejection));
                        rest = &rest[1..];
                    } else {
                        super::probe::try_known_good(&*self.kernel, self.family)?;
                    }
                    (most, is_second_try) = (1, !is_second_try);
                }
                (Err(fault), _) => return Err(fault),
            }
            if !rest.is_empty() {
                self.kernel.pause().await;
            }
        }
        self.retry_refused(retries, commit).await
    }

    /// Each on its own, so that it cannot fail the others' transaction again.
    async fn retry_refused(
        &self,
        retries: Vec<(Name, Task)>,
        commit: &mut Commit,
    ) -> Result<(), Fault> {
        for (name, task) in retries {
            self.kernel.pause().await;
            let mut tasks = &[task, Task::Finish][..];
            let outcome = loop {
                match self.transact(tasks, commit) {
                    (count, Ok(())) if count < tasks.len() => tasks = &tasks[count..],
                    (_, outcome) => break outcome,
                }
            };
            let refused = &mut self.state.borrow_mut().refused;
            match outcome {
                Ok(()) => refused.remove(&name),
                Err(Fault::Rejected(rejection)) => refused.insert(name, describe(rejection)),
                Err(fault) => return Err(fault),
            };
        }
        Ok(())
    }

    /// One transaction, of as many of `tasks` as fit. Also returns how many those are.
    fn transact(&self, tasks: &[Task], commit: &mut Commit) -> (usize, Result<(), Fault>) {
        let (mut state, room) =
            (self.state.borrow_mut(), self.kernel.room(USUAL_ROOM).min(USUAL_ROOM));
        let (Draft { changes, weight, outcome, .. }, count) =
            Draft::within(&state.ledger, tasks, room);
        let pieces = pieces(&changes, if weight > room { self.kernel.room(weight) } else { room });
        let written = pieces.iter().try_for_each(|piece| self.kernel.commit(self.family, piece));
        if let Err(fault) = written {
            if matches!(fault, Fault::Rejected(_)) && pieces.len() == 1 {
                return (count, Err(fault));
            }
            // Some of it may have been written.
            (state.compared_at, state.ledger.is_in_doubt) = (None, true);
            drop(state);
            return (count, self.compare().and(Err(fault)));
        }
        let adds = |change: &&Change| {
            matches!(change, Change::Rule(..) | Change::Add(_) | Change::Replace(_))
        };
        commit.rules_written[1] += changes.iter().filter(adds).count();
        commit.has_changed |= !changes.is_empty();
        state.has_touched_affinity |= outcome.touches_affinity();
        state.ledger.absorb(&tasks[..count], outcome);
        (count, Ok(()))
    }

    /// Else an endpoint that returns would draw its former clients back. It takes a listing of all
    /// clients, so it is done only when an endpoint has gone.
    fn unstick(&self, state: &mut State) {
        let ids = state.ledger.sticky_ids();
        let is_gone = |id: &u32| ids.binary_search(id).is_err();
        if state.sticky_ids.as_ref().is_none_or(|before| before.iter().any(is_gone)) {
            let _they_time_out_anyway = self.kernel.unstick(self.family, &ids);
        }
        state.sticky_ids = Some(ids);
    }
}

impl State {
    fn set_context(&mut self, context: &Context) {
        if self.ledger.set_context(context) {
            self.compared_at = None;
        }
    }

    /// The tasks to do, and apart from them those of the refused Services that are to be tried again.
    fn take_tasks(&mut self, request: &SyncRequest) -> (Vec<Task>, Vec<(Name, Task)>) {
        // While sifting, any Service may turn out to be refused.
        let mut tasks = self.ledger.tasks(request.bisect || !self.refused.is_empty());
        let (earlier, mut retries) = (std::mem::take(&mut self.refused), Vec::new());
        tasks.retain(|task| {
            let Task::Service(name, _) = task else { return true };
            let Some(why) = earlier.get(name) else { return true };
            self.refused.insert(name.clone(), why.clone());
            retries.extend(self.effects.contains_key(name).then(|| (name.clone(), task.clone())));
            false
        });
        (tasks, retries)
    }

    fn remove_unstaged(&mut self, context: &Context) {
        let is_gone = |name: &&Name| !self.effects.contains_key(*name);
        let gone: Vec<Name> = self.ledger.services().filter(is_gone).cloned().collect();
        for name in gone {
            self.ledger.set(context, &name, &[]);
            self.effects.insert(name, Effects::default());
        }
    }
}

fn describe(Rejection { said, place }: Rejection) -> String {
    format!("{}: {said}", place.as_deref().unwrap_or("its rules"))
}

/// Changes when an element or the length of a chain does.
fn digest(listing: &Listing) -> u64 {
    let hasher = BuildHasherDefault::<DefaultHasher>::new();
    let chains = listing.chains.iter().map(|(name, chain)| hasher.hash_one((name, chain.length)));
    chains.chain(listing.elements.iter().map(|it| hasher.hash_one(it))).fold(0, u64::wrapping_add)
}

impl<K: Kernel> DataPlane for Plane<K> {
    fn stage(&self, context: &Context, service: &Name, ports: &[PortPlan]) {
        let state = &mut *self.state.borrow_mut();
        state.set_context(context);
        state.ledger.set(context, service, ports);
        if state.standing == Standing::Foreign {
            state.inheritances.extend(ports.iter().filter_map(Inheritance::of));
        }
        state.effects.insert(service.clone(), Effects::of(ports));
    }

    async fn commit(&self, request: SyncRequest) -> Result<Commit, SyncError> {
        let mut commit = Commit::default();
        {
            let state = &mut *self.state.borrow_mut();
            state.set_context(&request.context);
            if request.is_whole {
                state.remove_unstaged(&request.context);
            }
        }
        let had_refusals = request.bisect || !self.state.borrow().refused.is_empty();
        let mut outcome = self.write(&request, &mut commit).await;
        if outcome.is_ok() && had_refusals && self.state.borrow().refused.is_empty() {
            // The hairpins that were spared can go now.
            outcome =
                self.write_pending(&SyncRequest { bisect: false, ..request }, &mut commit).await;
        }
        let state = &mut *self.state.borrow_mut();
        let mut effects = std::mem::take(&mut state.effects);
        if let Err(fault) = outcome {
            // The next attempt starts from a listing, and so reports whatever it repairs.
            (state.inheritances, state.compared_at) = (Vec::new(), None);
            return Err(SyncError {
                fault,
                audit: commit.audit,
                partial_failed: commit.partial_failed,
            });
        }
        state.relies_on_adopted = commit.is_adopted;
        // A refused Service may still use endpoints that are no longer wanted.
        if state.refused.is_empty() && std::mem::take(&mut state.has_touched_affinity) {
            self.unstick(state);
        }
        for (service, why) in &state.refused {
            let endpoints = state.ledger.standing_endpoints(service);
            effects
                .get_mut(service)
                .into_iter()
                .for_each(|it| *it = std::mem::take(it).limited_to(&endpoints));
            let (service, why) = (service.clone(), why.clone());
            commit.refused.push(Refusal { service, why, keeps_old_rules: !endpoints.is_empty() });
        }
        Ok(Commit {
            effects: effects.into_iter().collect(),
            rules: [0, state.ledger.size()],
            ..commit
        })
    }

    fn drift(&self) -> Drift {
        match self.state.borrow().compared_at == Some(self.kernel.disturbances(self.family)) {
            true => Drift::None,
            false => Drift::Likely,
        }
    }

    /// The kernel reports every change, so without one there is nothing to list.
    async fn audit(&self) -> Result<Audit, Fault> {
        let damage = if self.drift() == Drift::None { Damage::None } else { self.compare()?.0 };
        if damage != Damage::None {
            // Whichever commit comes next is to make the repair, and to report it.
            self.state.borrow_mut().compared_at = None;
        }
        Ok(Audit { damage, ..Audit::default() })
    }

    fn describe(&self) -> Description {
        Description { tool: format!("nftables over netlink, in the table {TABLE}"), caveat: None }
    }
}

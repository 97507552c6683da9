//! Writes one family's Services to the native tables, and keeps them there.

use std::cell::{Ref, RefCell};
use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::rc::Rc;

use model::firewall::{
    Audit, Commit, Context, Damage, Description, Drift, Fault, ScanResult, SyncError, SyncRequest,
};
use model::net::Family;
use model::objects::Name;
use model::{Effects, PortPlan};
use rules::nftables::{
    Change, GUARD_TABLE, KUBE_PROXY_PREROUTING, Objects, SERVICES, Stage, TABLE, TableListing,
    TablePlanner, Task, Transaction, guard_chains, replace_table, split_changes,
};

use super::inherited::{self, StickyPort};
use super::refusals::Refusals;
use super::{Kernel, USUAL_LIMIT, removal};
use crate::dataplane::DataPlane;

/// For this long after we stop, our rules still come before those of iptables.
/// That covers a restart.
const LEAD_SECONDS: u32 = 60;

pub struct Plane<K> {
    kernel: Rc<K>,
    family: Family,
    /// No borrow of it lasts across an `await`.
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    planner: TablePlanner,
    /// The effects of the Services that have been staged since the last commit.
    effects: BTreeMap<Name, Effects>,
    refusals: Refusals,
    /// The count of foreign changes just before the last listing. `None` makes the next commit or
    /// audit list the tables again.
    compared_at: Option<u32>,
    installed: Installed,
    /// True from an adoption until a write has succeeded. Meanwhile the planner cannot tell damage
    /// from a change of the objects.
    relies_on_adopted: bool,
    /// The endpoints with affinity, as of the last commit that touched any.
    sticky_endpoints: Option<Vec<(u32, u32)>>,
    has_touched_affinity: bool,
    /// Where earlier rules may have kept sticky clients. It is filled only before the first write.
    sticky_ports: BTreeMap<Name, Vec<StickyPort>>,
    /// Who has rules in the tables, as of the last listing or the write that followed it.
    scan_result: ScanResult,
    follow_up: FollowUp,
    /// Whether a follow-up has been completed, so that the need for another counts as damage.
    has_followed_up: bool,
}

/// What the last listing showed to be necessary once the Services are served.
#[derive(Default)]
struct FollowUp {
    renews_lead: bool,
    rewrites_guard_table: bool,
    /// kube-proxy's chains and sets, which nothing leads to once we serve.
    leftovers: Objects,
}

/// What a listing of both tables has shown.
struct Comparison {
    /// The damage to the Services' rules.
    damage: Damage,
    /// The digest of rules that an earlier run wrote, if they look whole and so can be adopted.
    digest: Option<u64>,
    /// Whether those are a release's rules in the guard table, and none in the table `kube-proxy`.
    is_released: bool,
    is_dormant: bool,
}

/// Whose rules the table holds.
#[derive(Clone, Copy, Default, PartialEq)]
enum Installed {
    #[default]
    Foreign,
    /// The rules of an earlier run, which may be newer than our objects. They are left alone while
    /// they keep this digest.
    Adopted(u64),
    Ours,
}

impl<K: Kernel> Plane<K> {
    pub fn new(kernel: Rc<K>, family: Family) -> Plane<K> {
        Plane { kernel, family, state: RefCell::default() }
    }

    fn compare(&self) -> Result<Comparison, Fault> {
        let (state, count) =
            (&mut *self.state.borrow_mut(), self.kernel.foreign_changes(self.family));
        let guard = guard_chains(self.family);
        let guard_table = self.kernel.list(self.family, GUARD_TABLE, Some(&guard))?;
        let mut listing = self.kernel.list(self.family, TABLE, Some(state.planner.chains()))?;
        state.scan_result = listing.scan_result(&guard_table, count as u16);
        state.follow_up = FollowUp {
            renews_lead: !listing.holds_lead(),
            rewrites_guard_table: !guard_table.holds_only(&guard),
            leftovers: std::mem::take(&mut listing.kube_proxy),
        };
        let (has_kube_proxy, is_dormant) = (listing.has_kube_proxy(), listing.is_dormant);
        let is_released =
            !has_kube_proxy && !listing.looks_intact() && guard_table.looks_like_intact_release();
        let looks_intact = is_released || listing.looks_intact();
        let digest = (state.installed != Installed::Ours && looks_intact)
            .then(|| digest(if is_released { &guard_table } else { &listing }));
        let damage = state.planner.record_listing(listing);
        state.compared_at = Some(count);
        let damage = match (state.installed, digest) {
            // kube-proxy's rules serve in place of ours.
            (Installed::Adopted(_) | Installed::Ours, _) if has_kube_proxy => Damage::Altered,
            _ if state.relies_on_adopted && !looks_intact => Damage::Gone,
            (Installed::Adopted(then), Some(now)) if then != now => Damage::Altered,
            _ => damage,
        };
        Ok(Comparison { damage, digest, is_released, is_dormant })
    }

    async fn write(&self, request: &SyncRequest, commit: &mut Commit) -> Result<(), Fault> {
        let is_ours = self.state.borrow().installed == Installed::Ours;
        if is_ours && !request.repair && !request.bisect && self.drift() == Drift::None {
            let outcome = self.write_pending(request, commit).await;
            commit.partial_failed = outcome.is_err();
            // A rejection most likely means that the table is not as we thought.
            if !matches!(outcome, Err(Fault::Rejected(_))) {
                return outcome;
            }
        }
        let Comparison { damage, digest, is_released, is_dormant } = self.compare()?;
        let audit = commit.audit.insert(self.state.borrow().audit(damage));
        if request.spares_kube_proxy && audit.scan_result.kube_proxy_rules {
            return Err(Fault::OtherProxy);
        }
        let installed = self.state.borrow().installed;
        // Once rules are adopted, only a new context stages every Service again.
        let may_adopt = request.adopt
            && damage == Damage::None
            && (installed == Installed::Foreign || !request.is_whole);
        if let Some(digest) = digest.filter(|_| may_adopt) {
            (self.state.borrow_mut().installed, commit.is_adopted) =
                (Installed::Adopted(digest), true);
            // A release's table serves on as it is, until there are objects to replace it from.
            return if is_released { Ok(()) } else { self.follow_up(commit) };
        }
        self.state.borrow_mut().installed = Installed::Ours;
        if is_dormant {
            self.kernel.commit(self.family, TABLE, &[Change::WakeTable])?;
        }
        let ports = std::mem::take(&mut self.state.borrow_mut().sticky_ports);
        let ports = Vec::from_iter(ports.into_values().flatten());
        let clients = match digest {
            _ if is_released => inherited::released_clients(&ports, &*self.kernel, self.family),
            // Intact native rules have newer sticky clients than any list that iptables has left.
            Some(_) => Vec::new(),
            None => ports.iter().flat_map(|port| port.recent_clients(&*self.kernel)).collect(),
        };
        if !clients.is_empty() {
            let _else_they_pick_anew = self.kernel.add_sticky_clients(self.family, &clients);
        }
        self.write_pending(request, commit).await
    }

    /// Rewriting the guard table also deletes the rules that a release has left there.
    fn follow_up(&self, commit: &mut Commit) -> Result<(), Fault> {
        let (state, kernel, family) = (&mut *self.state.borrow_mut(), &*self.kernel, self.family);
        let FollowUp { renews_lead, rewrites_guard_table, leftovers } =
            std::mem::take(&mut state.follow_up);
        if renews_lead {
            kernel.commit(family, TABLE, &[Change::Lead(None)])?;
        }
        if rewrites_guard_table {
            kernel.commit(family, GUARD_TABLE, &replace_table(&guard_chains(family)))?;
            commit.has_changed = true;
        }
        match removal::delete(kernel, family, &leftovers) {
            // Another program refers to one of them. They do nothing, so they can stay.
            Err(Fault::Rejected(why)) => log::debug!("kube-proxy's unused chains stay: {why}"),
            outcome => outcome?,
        }
        state.scan_result = ScanResult { proxy_rules: true, own_rules: true, ..Default::default() };
        state.has_followed_up = true;
        Ok(())
    }

    async fn write_pending(&self, request: &SyncRequest, commit: &mut Commit) -> Result<(), Fault> {
        let planner = || Ref::map(self.state.borrow(), |state| &state.planner);
        let mut is_complete = false;
        while !is_complete {
            is_complete = if planner().has_wrong_sets() {
                self.write_tasks(Stage::All, request, commit).await?
            } else {
                self.write_tasks(Stage::Add, request, commit).await?
                    && self.write_tasks(Stage::Switch, request, commit).await?
            };
        }
        if !planner().is_in_sync() {
            self.kernel.let_packets_pass().await;
            while !self.write_tasks(Stage::Delete, request, commit).await? {}
        }
        self.follow_up(commit)
    }

    /// Returns false if the kernel has refused a Service, whose reduced form is then pending.
    async fn write_tasks(
        &self,
        stage: Stage,
        request: &SyncRequest,
        commit: &mut Commit,
    ) -> Result<bool, Fault> {
        let tasks = self.state.borrow().planner.tasks();
        let (mut rest, mut most) = (&tasks[..], usize::MAX);
        let (mut is_second_try, mut is_complete) = (false, true);
        while !rest.is_empty() {
            // A refused Service gets a transaction of its own, so that it cannot fail the others.
            let first_refused =
                self.state.borrow().refusals.first_in(&rest[..most.min(rest.len())]);
            let length = first_refused.map_or(most.min(rest.len()), |at| at.max(1));
            let (count, outcome) = self.transact(stage, request, &rest[..length], commit);
            match (outcome, &rest[0]) {
                (Ok(()), _) => {
                    (rest, most, is_second_try) = (&rest[count..], most.saturating_mul(2), false)
                }
                (Err(Fault::Rejected(_)), _) if request.bisect && count > 1 => most = count / 2,
                (Err(Fault::Rejected(rejection)), Task::Service(name, _))
                    if (request.bisect || first_refused == Some(0))
                        && self.drift() == Drift::None =>
                {
                    if is_second_try {
                        let State { planner, refusals, effects, .. } =
                            &mut *self.state.borrow_mut();
                        let reduced =
                            refusals.reduce(name, rejection, &request.context, planner)?;
                        effects.insert(name.clone(), reduced);
                        // The last task hooks a new table in, and so waits for this Service.
                        let has_last_task = std::mem::take(&mut is_complete);
                        rest = &rest[1..rest.len() - usize::from(has_last_task)];
                    } else {
                        super::probe::try_known_good(&*self.kernel, self.family)?;
                    }
                    (most, is_second_try) = (1, !is_second_try);
                }
                (Err(fault), _) => return Err(fault),
            }
            if !rest.is_empty() || !is_complete {
                self.kernel.pause().await;
            }
        }
        Ok(is_complete)
    }

    /// Commits one transaction, of as many of `tasks` as fit. Also returns how many those are.
    fn transact(
        &self,
        stage: Stage,
        request: &SyncRequest,
        tasks: &[Task],
        commit: &mut Commit,
    ) -> (usize, Result<(), Fault>) {
        let (mut state, limit) =
            (self.state.borrow_mut(), self.kernel.limit(USUAL_LIMIT).min(USUAL_LIMIT));
        // While a set is replaced the chains are empty, so no packet may see a state in between.
        let most_bytes = if stage == Stage::All { usize::MAX } else { limit };
        let (Transaction { mut changes, mut max_bytes, outcome, .. }, count) =
            Transaction::within(&state.planner, stage, tasks, most_bytes);
        // kube-proxy may have started since the listing, and filled `services` with its own rules.
        let flush = changes.iter().position(|change| matches!(change, Change::Flush(SERVICES)));
        if let Some(at) = flush.filter(|_| request.spares_kube_proxy) {
            changes.insert(at, Change::ExpectNoChain(KUBE_PROXY_PREROUTING));
            max_bytes += changes[at].max_bytes();
        }
        let limit = if max_bytes > limit { self.kernel.limit(max_bytes) } else { limit };
        let pieces = split_changes(&changes, limit);
        let written = pieces.iter().try_for_each(|it| self.kernel.commit(self.family, TABLE, it));
        if let Err(fault) = written {
            if matches!(fault, Fault::Rejected(_)) && pieces.len() == 1 {
                return (count, Err(fault));
            }
            // A part of the changes may have been written.
            (state.compared_at, state.planner.is_uncertain) = (None, true);
            drop(state);
            return (count, self.compare().and(Err(fault)));
        }
        let adds = |change: &&Change| {
            matches!(change, Change::Rule(..) | Change::Add(_) | Change::Replace(_))
        };
        commit.rules_written[1] += changes.iter().filter(adds).count();
        commit.has_changed |= !changes.is_empty();
        state.has_touched_affinity |= outcome.touches_affinity();
        state.planner.record_commit(stage, &tasks[..count], outcome);
        (count, Ok(()))
    }

    /// Forgets the clients of removed endpoints, or an endpoint that returns would draw them back.
    /// That takes a listing of all clients, so it is done only when an endpoint or a timeout has gone.
    fn prune_sticky_clients(&self, state: &mut State) {
        let now = state.planner.sticky_endpoints();
        let is_gone = |endpoint| now.binary_search(endpoint).is_err();
        if state.sticky_endpoints.as_ref().is_none_or(|before| before.iter().any(is_gone)) {
            self.kernel.prune_sticky_clients(self.family, now.clone());
        }
        state.sticky_endpoints = Some(now);
    }
}

impl State {
    /// `damage` is that to the Services' rules.
    fn audit(&self, damage: Damage) -> Audit {
        let FollowUp { renews_lead, rewrites_guard_table, .. } = self.follow_up;
        let is_altered = self.has_followed_up && (renews_lead || rewrites_guard_table);
        let damage = if is_altered { damage.max(Damage::Altered) } else { damage };
        Audit { damage, scan_result: self.scan_result }
    }

    fn set_context(&mut self, context: &Context) {
        if self.planner.set_context(context) {
            self.compared_at = None;
        }
    }

    fn remove_unstaged(&mut self, context: &Context) {
        let is_gone = |name: &&Name| !self.effects.contains_key(*name);
        let known = self.planner.services().chain(self.refusals.names());
        let gone: Vec<Name> = known.filter(is_gone).cloned().collect();
        for name in gone {
            self.refusals.stage(&name, &[], false);
            self.planner.set(context, &name, &[]);
            self.effects.insert(name, Effects::default());
        }
    }
}

/// A hash that changes when an element or the length of a chain does.
fn digest(listing: &TableListing) -> u64 {
    let hasher = BuildHasherDefault::<DefaultHasher>::new();
    let chains = listing.chains.iter().map(|(name, chain)| hasher.hash_one((name, chain.length)));
    chains.chain(listing.elements.iter().map(|it| hasher.hash_one(it))).fold(0, u64::wrapping_add)
}

impl<K: Kernel> DataPlane for Plane<K> {
    fn stage(&self, request: &SyncRequest, service: &Name, ports: &[PortPlan]) {
        let (state, context) = (&mut *self.state.borrow_mut(), &request.context);
        state.refusals.stage(service, ports, request.bisect);
        state.set_context(context);
        state.planner.set(context, service, ports);
        let sticky = ports.iter().filter(|_| state.installed != Installed::Ours);
        let sticky = Vec::from_iter(sticky.filter_map(StickyPort::of));
        state.sticky_ports.extend((!sticky.is_empty()).then(|| (service.clone(), sticky)));
        state.effects.insert(service.clone(), Effects::of(ports));
    }

    async fn commit(&self, request: SyncRequest) -> Result<Commit, SyncError> {
        let mut commit = Commit::default();
        self.state.borrow_mut().set_context(&request.context);
        if request.is_whole {
            self.state.borrow_mut().remove_unstaged(&request.context);
        }
        let outcome = self.write(&request, &mut commit).await;
        let state = &mut *self.state.borrow_mut();
        let effects = std::mem::take(&mut state.effects);
        state.planner.forget_unused_chains();
        commit.refused = state.refusals.end_commit(outcome.is_ok());
        if let Err(fault) = outcome {
            // The next attempt starts from a listing, and so reports whatever it repairs.
            state.compared_at = None;
            let Commit { audit, partial_failed, .. } = commit;
            return Err(SyncError { fault, audit, partial_failed });
        }
        state.relies_on_adopted = commit.is_adopted;
        // The run before may have stopped in the middle of pruning.
        let is_first_write = !commit.is_adopted && state.sticky_endpoints.is_none();
        if std::mem::take(&mut state.has_touched_affinity) || is_first_write {
            self.prune_sticky_clients(state);
        }
        commit.effects = effects.into_iter().collect();
        commit.rules = [0, state.planner.size()];
        Ok(commit)
    }

    fn drift(&self) -> Drift {
        match self.state.borrow().compared_at == Some(self.kernel.foreign_changes(self.family)) {
            true => Drift::None,
            false => Drift::Likely,
        }
    }

    /// The kernel reports every change, so without one there is nothing to list.
    async fn audit(&self) -> Result<Audit, Fault> {
        let damage =
            if self.drift() == Drift::None { Damage::None } else { self.compare()?.damage };
        let state = &mut *self.state.borrow_mut();
        let audit = state.audit(damage);
        if audit.damage != Damage::None {
            // Whichever commit comes next is to make the repair, and to report it.
            state.compared_at = None;
        }
        Ok(audit)
    }

    fn leave(&self) {
        // If the set `lead` has timed out, it must not be refilled for rules that we never updated.
        if self.state.borrow().has_followed_up {
            let lead = [Change::Lead(Some(LEAD_SECONDS))];
            if let Err(fault) = self.kernel.commit(self.family, TABLE, &lead) {
                log::debug!("cannot give the set `lead` a timeout: {fault}");
            }
        }
    }

    fn describe(&self) -> Description {
        Description { tool: format!("nftables over netlink, in the table {TABLE}"), caveat: None }
    }
}

//! Writes one family's Services to one backend. Between commits, the planner holds exactly what the
//! last successful commit wrote, so a failed commit is rolled back in memory.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use model::firewall::{
    Audit, Commit, Context, Damage, Description, Drift, Fault, SyncError, SyncRequest, Tables,
};
use model::kernel::Feature;
use model::objects::Name;
use model::{Effects, PortPlan, SavedPlans};
use rules::iptables::{Edit, Listing, Planner, ServiceRules, Table, reconcile};

use super::bucket_use::BucketUse;
use super::dirty::DirtyChains;
use super::fingerprint::Fingerprint;
use super::refusals::{Refusals, Trials};
use super::{Iptables, Kernel};
use crate::dataplane::DataPlane;

pub struct Plane<K> {
    kernel: Rc<K>,
    tables: Tables,
    /// No borrow of it lasts across an `await`.
    state: RefCell<State>,
}

struct State {
    /// `None` until a commit has succeeded.
    planner: Option<Planner>,
    baseline: Baseline,
    staged: Batch,
    refusals: Refusals,
    bucket_use: BucketUse,
    last_fingerprint: Fingerprint,
    /// Whether the tables have changed in a way that our own writes do not explain.
    drift: Drift,
    is_writing: bool,
}

/// What one commit changes.
#[derive(Default)]
pub(super) struct Batch {
    /// Only the Services whose rules differ from the planner's.
    pub rules: BTreeMap<Name, ServiceRules>,
    pub effects: BTreeMap<Name, Effects>,
    /// The Services that may have to be reduced.
    pub plans: BTreeMap<Name, SavedPlans>,
}

/// How the kernel relates to the planner.
enum Baseline {
    /// The rules in the kernel were not written by this plane.
    Foreign,
    InSync,
    /// In sync except for these chains, which a failed commit may have written.
    Uncertain(DirtyChains),
    /// The kernel's rules may be newer than the planner's, and are left alone while they have this
    /// digest.
    Adopted(u64),
}

impl<K: Kernel> Plane<K> {
    pub fn new(kernel: Rc<K>, tables: Tables) -> Plane<K> {
        let state = State {
            planner: None,
            baseline: Baseline::Foreign,
            staged: Batch::default(),
            refusals: Refusals::default(),
            bucket_use: BucketUse::default(),
            last_fingerprint: kernel.fingerprint(tables),
            drift: Drift::None,
            is_writing: false,
        };
        Plane { kernel, tables, state: state.into() }
    }

    /// Without xt_recent, the counters tell which sticky clients must stay where they are.
    async fn list(&self, has_recent: bool) -> Result<Listing, Fault> {
        let (drift, iptables) = (self.drift(), Iptables(self.kernel.clone()));
        self.state.borrow_mut().drift = Drift::None;
        let listed = match has_recent {
            true => iptables.list(self.tables).await,
            false => iptables.list_with_counters(self.tables).await,
        };
        let state = &mut *self.state.borrow_mut();
        let listing = listed.inspect_err(|_| state.drift = drift)?;
        state.bucket_use.note(&listing, self.kernel.now());
        Ok(listing)
    }

    /// Makes one attempt to write, starting from `listing` if there is one. A failure leaves
    /// `batch` as it was.
    async fn attempt(
        &self,
        request: &SyncRequest,
        batch: &mut Batch,
        listing: Option<Listing>,
        commit: &mut Commit,
    ) -> Result<(), Fault> {
        let mut undo = Undo::default();
        let mut edits = self.state.borrow_mut().begin(request, batch, listing, &mut undo, commit);
        loop {
            if let Err(fault) = self.restore(&edits).await {
                self.state.borrow_mut().roll_back(batch, undo);
                return Err(fault);
            }
            for edit in &edits {
                commit.rules_written[edit.table as usize] += edit.rules_written();
                commit.has_changed = true;
            }

            match self.state.borrow_mut().planner.as_mut().and_then(Planner::retire) {
                Some(more) => edits = more,
                None => return Ok(()),
            }
        }
    }

    async fn restore(&self, edits: &[Edit]) -> Result<(), Fault> {
        if edits.is_empty() {
            return Ok(());
        }
        self.state.borrow_mut().observe(self, &[]);
        self.state.borrow_mut().is_writing = true;
        let outcome = self.kernel.restore(self.tables, edits).await;
        let mut state = self.state.borrow_mut();
        state.is_writing = false;
        state.observe(self, if outcome.is_ok() { edits } else { &[] });
        outcome
    }

    /// Puts into `batch` what the kernel accepts of the Services that it refuses.
    async fn reduce_refused(&self, request: &SyncRequest, batch: &mut Batch) -> Result<(), Fault> {
        let (mut refusals, planned, is_in_sync) = {
            let state = self.state.borrow();
            let planned = |name: &Name| {
                Some((name.clone(), state.planner.as_ref()?.services().get(name)?.clone()))
            };
            let planned = batch.plans.keys().filter_map(planned).collect();
            (state.refusals.clone(), planned, state.is_in_sync(request))
        };
        let (kernel, tables, context) = (&*self.kernel, self.tables, &request.context);
        let mut trials = Trials { kernel, tables, context, planned, listed: None };
        if !is_in_sync && !batch.plans.is_empty() {
            trials.list().await?;
        }
        refusals.retry(&trials, batch).await;
        if request.bisect {
            refusals.search(&trials, batch).await?;
        }
        self.state.borrow_mut().refusals = refusals;
        Ok(())
    }

    async fn write(
        &self,
        request: &SyncRequest,
        batch: &mut Batch,
        commit: &mut Commit,
    ) -> Result<(), Fault> {
        if let Err(fault) = self.reduce_refused(request, batch).await {
            // While trials keep failing, health must still learn if the rules are gone.
            commit.audit = self.audit().await.ok();
            return Err(fault);
        }
        let may_move_clients = batch.rules.values().any(ServiceRules::has_buckets);
        if self.state.borrow().is_in_sync(request) && !may_move_clients {
            let outcome = self.attempt(request, batch, None, commit).await;
            commit.partial_failed = outcome.is_err();
            // A rejection most likely means that the tables are not as we thought.
            if !matches!(outcome, Err(Fault::Rejected(_))) {
                return outcome;
            }
        }
        let listing = self.list(request.context.has(Feature::Recent)).await?;
        self.attempt(request, batch, Some(listing), commit).await
    }
}

/// What is needed to roll the planner back after a failure.
#[derive(Default)]
struct Undo {
    /// `None` if there was no planner.
    old_context: Option<Context>,
    /// The chains that this commit and the failed ones before it may have written.
    dirty: DirtyChains,
}

impl State {
    fn rule_counts(&self) -> [usize; 2] {
        let count = |table| self.planner.as_ref().map_or(0, |p| p.ruleset().rule_count(table));
        Table::BOTH.map(count)
    }

    /// Call this just before and just after each write of ours. Only the predicted fingerprint is
    /// accepted, or else a flush during our write would go unnoticed.
    fn observe<K: Kernel>(&mut self, plane: &Plane<K>, our_edits: &[Edit]) -> Drift {
        // Halfway through a write, the fingerprint is neither the old one nor the new.
        if !self.is_writing {
            let now = plane.kernel.fingerprint(plane.tables);
            let drift = self.last_fingerprint.unexplained(our_edits, now, self.rule_counts());
            (self.last_fingerprint, self.drift) = (now, self.drift.max(drift));
        }
        self.drift
    }

    fn take_batch(&mut self, request: &SyncRequest) -> Batch {
        let mut batch = std::mem::take(&mut self.staged);
        if request.is_whole {
            let planned = self.planner.iter().flat_map(|planner| planner.services().keys());
            for name in planned.chain(self.refusals.names()) {
                if !batch.effects.contains_key(name) {
                    batch.rules.insert(name.clone(), ServiceRules::default());
                    batch.effects.insert(name.clone(), Effects::default());
                }
            }
        }
        batch
    }

    /// Whether it is enough to write the change, without listing the kernel first.
    fn is_in_sync(&self, request: &SyncRequest) -> bool {
        matches!(self.baseline, Baseline::InSync)
            && !request.repair
            && !request.bisect
            && self.has_hooks_of(&request.context)
    }

    /// Whether `context` needs the same hooks and tables as the planned one. Changing those takes a
    /// listing.
    fn has_hooks_of(&self, context: &Context) -> bool {
        self.planner.as_ref().map(Planner::context).is_some_and(|old| {
            old.capabilities == context.capabilities
                && old.serves_localhost() == context.serves_localhost()
        })
    }

    /// Puts the batch into the planner, and returns the first edits.
    fn begin(
        &mut self,
        request: &SyncRequest,
        batch: &mut Batch,
        listing: Option<Listing>,
        undo: &mut Undo,
        commit: &mut Commit,
    ) -> Vec<Edit> {
        let has_same_hooks = self.has_hooks_of(&request.context);
        undo.old_context = self.planner.as_ref().map(|planner| planner.context().clone());
        let planner = self.planner.get_or_insert_with(|| Planner::new(request.context.clone()));
        if let Some(listing) = &listing {
            let is_in_use =
                |chain: &str, at, seconds| self.bucket_use.is_in_use(chain, at, seconds);
            batch.rules.values_mut().for_each(|rules| rules.hold_buckets(listing, &is_in_use));
            for (name, rules) in planner.with_held_buckets(listing, &is_in_use) {
                batch.rules.entry(name).or_insert(rules);
            }
        }
        planner.set_context(request.context.clone());
        batch.rules.retain(|name, rules| planner.exchange(name, rules));
        let own_edits = planner.take_edits();
        let Some(listing) = listing else { return own_edits };

        let is_unchanged = undo.old_context.as_ref().is_none_or(|old| *old == request.context);
        let damage_to_adopted = self.damage_to_adopted(&request.context, &listing);
        if request.adopt && is_unchanged && damage_to_adopted == Some(Damage::None) {
            (self.baseline, commit.is_adopted) = (Baseline::Adopted(listing.digest()), true);
            commit.audit = Some(Audit { damage: Damage::None, scan_result: listing.scan_result() });
            return Vec::new();
        }
        let repairs = self.planner.as_ref().map_or(Vec::new(), |p| p.repairs(&listing));
        let scan_result = listing.scan_result();
        // After a change of capabilities any rule may differ, and only lost jumps prove damage.
        let proven = if scan_result.has_jumps { Damage::None } else { Damage::Gone };
        let mut damage_beside = |dirty: &DirtyChains| {
            undo.dirty = dirty.clone();
            undo.dirty.add(&own_edits);
            if has_same_hooks { undo.dirty.damage(&repairs) } else { proven }
        };
        let damage = match &self.baseline {
            Baseline::Foreign => Damage::None,
            Baseline::InSync => damage_beside(&DirtyChains::default()),
            Baseline::Uncertain(dirty) => damage_beside(dirty),
            Baseline::Adopted(_) => damage_to_adopted.unwrap_or_default(),
        };
        commit.audit = Some(Audit { damage, scan_result });
        repairs
    }

    /// How a listing differs from what this plane has committed or adopted.
    fn damage_in(&self, listing: &Listing) -> Damage {
        let Some(planner) = &self.planner else { return Damage::None };
        let dirty = match &self.baseline {
            Baseline::InSync => &DirtyChains::default(),
            Baseline::Uncertain(dirty) => dirty,
            _ => return self.damage_to_adopted(planner.context(), listing).unwrap_or_default(),
        };
        let is_in_use = |chain: &str, at, seconds| self.bucket_use.is_in_use(chain, at, seconds);
        let holds_idle_buckets = !planner.with_held_buckets(listing, &is_in_use).is_empty();
        let of_buckets = if holds_idle_buckets { Damage::Leftovers } else { Damage::None };
        dirty.damage(&planner.repairs(listing)).max(of_buckets)
    }

    /// The damage to rules from an earlier run, or `None` once this plane has written its own.
    fn damage_to_adopted(&self, context: &Context, listing: &Listing) -> Option<Damage> {
        Some(match self.baseline {
            Baseline::InSync | Baseline::Uncertain(_) => return None,
            _ if !reconcile::looks_intact(context, listing) => Damage::Gone,
            Baseline::Adopted(digest) if digest != listing.digest() => Damage::Altered,
            _ => Damage::None,
        })
    }

    fn roll_back(&mut self, batch: &mut Batch, mut undo: Undo) {
        let Some(planner) = &mut self.planner else { return };
        batch.rules.retain(|name, rules| planner.exchange(name, rules));
        let Some(context) = undo.old_context else {
            return self.planner = None;
        };
        planner.set_context(context);
        let undone = planner.take_edits();
        undo.dirty.add(&undone);
        undo.dirty.add(&planner.retire().unwrap_or_default());
        self.baseline = match self.baseline {
            Baseline::InSync | Baseline::Uncertain(_) => Baseline::Uncertain(undo.dirty),
            _ => Baseline::Uncertain(DirtyChains::Any),
        };
    }
}

impl<K: Kernel> DataPlane for Plane<K> {
    fn stage(&self, request: &SyncRequest, service: &Name, ports: &[PortPlan]) {
        let state = &mut *self.state.borrow_mut();
        let (rules, is_refused) =
            (ServiceRules::new(&request.context, ports), state.refusals.contains(service));
        if is_refused || request.bisect {
            state.staged.plans.insert(service.clone(), SavedPlans::of(ports));
        }
        let is_planned =
            state.planner.as_ref().is_some_and(|planner| planner.holds(service, &rules));
        if is_planned && !is_refused {
            state.staged.rules.remove(service);
        } else {
            state.staged.rules.insert(service.clone(), rules);
        }
        state.staged.effects.insert(service.clone(), Effects::of(ports));
    }

    async fn commit(&self, request: SyncRequest) -> Result<Commit, SyncError> {
        let mut commit = Commit::default();
        let mut batch = self.state.borrow_mut().take_batch(&request);
        let earlier = self.state.borrow().refusals.clone();
        let outcome = self.write(&request, &mut batch, &mut commit).await;
        let mut state = self.state.borrow_mut();
        if let Err(fault) = outcome {
            state.refusals.keep_also(earlier);
            let Commit { audit, partial_failed, .. } = commit;
            return Err(SyncError { fault, audit, partial_failed });
        }
        if !commit.is_adopted {
            state.baseline = Baseline::InSync;
        }
        commit.effects = batch.effects.into_iter().collect();
        Ok(Commit { refused: state.refusals.describe(), rules: state.rule_counts(), ..commit })
    }

    fn drift(&self) -> Drift {
        self.state.borrow_mut().observe(self, &[])
    }

    async fn audit(&self) -> Result<Audit, Fault> {
        let trusts_unread = self.drift() < Drift::Likely;
        let has_recent = |planner: &Planner| planner.context().has(Feature::Recent);
        let has_recent = self.state.borrow().planner.as_ref().is_none_or(has_recent);
        let mut listing = self.list(has_recent).await?;
        listing.trusts_unread = trusts_unread;
        let damage = self.state.borrow().damage_in(&listing);
        Ok(Audit { damage, scan_result: listing.scan_result() })
    }

    fn describe(&self) -> Description {
        self.kernel.describe(self.tables)
    }
}

//! Keeps one family's rules in the engine in use. Four parts probe the kernel, write the rules,
//! audit them and sweep stale flows, each with a [`Job`](crate::job::Job) of its own.

mod auditing;
mod probing;
mod sweeping;
mod writing;

use std::rc::Rc;
use std::time::Instant;

use model::firewall::{Audit, Commit, Context, Engine, Fault, Refusal, Store, SyncError};
use model::kernel::{Feature, Probe};
use model::net::Family;
use model::settings::Settings;
use model::{Cluster, NodeConfig, Served};

use crate::engine::Progress;
use crate::problems::{Problem, Reason};
use crate::step::Step;
use crate::{FirewallAction, HostAction, Origin};
use auditing::Auditing;
use probing::Probing;
use sweeping::Sweeping;
use writing::Writing;

pub(crate) struct FamilySyncer {
    family: Family,
    /// `None` until an engine is chosen.
    pub store: Option<Store>,
    pub probing: Probing,
    pub writing: Writing,
    pub auditing: Auditing,
    pub sweeping: Sweeping,
    /// The health checks and UDP ports that follow from the rules in the kernel.
    pub served: Served,
}

/// What a syncer needs to know of the rest of control.
pub(crate) struct Inputs<'a> {
    pub cluster: &'a Cluster,
    pub origin: Origin,
    /// `None` while no rules may be written.
    pub node_config: Option<&'a NodeConfig>,
    /// When the other family began the commit that it is making.
    pub other_writes_since: Option<Instant>,
    /// For [`SyncRequest::spares_kube_proxy`](model::firewall::SyncRequest::spares_kube_proxy).
    pub spares_kube_proxy: bool,
}

impl FamilySyncer {
    pub fn new(family: Family) -> FamilySyncer {
        let (probing, auditing, sweeping, served) = Default::default();
        let writing = Writing::new(family);
        FamilySyncer { family, store: None, probing, writing, auditing, sweeping, served }
    }

    /// Turns to an engine. After a move, the old engine's rules serve until the first commit.
    pub fn open(&mut self, engine: Engine, probe: Option<Rc<Probe>>, step: &mut Step) {
        let store = Store { engine, family: self.family };
        (self.store, self.probing) = (Some(store), Probing::new(probe, step.now));
        self.auditing.start_over();
        self.writing.start_over();
        step.act(FirewallAction::Open(store));
    }

    /// For standby. A sweep that is under way cannot be cancelled, and will still report.
    pub fn close(&mut self) {
        let sweeping = std::mem::take(&mut self.sweeping);
        *self = FamilySyncer { sweeping, ..FamilySyncer::new(self.family) };
    }

    pub fn can_serve(&self) -> bool {
        self.probing.probe.as_ref().is_some_and(|probe| probe.capabilities().can_serve())
    }

    pub fn progress(&self) -> Progress {
        let (writing, probe) = (&self.writing, self.probing.probe.as_ref());
        match self.can_serve() {
            true if writing.has_committed && !writing.is_adopted => Progress::Serving,
            true if !writing.has_committed && writing.job.failure().is_some() => Progress::Failing,
            true => Progress::Writing,
            false if probe.is_some_and(|it| !it.has_unexplained_gap_in_rules()) => {
                Progress::Impossible
            }
            false => Progress::NotBegun,
        }
    }

    /// Whether a poll or a listing has shown our rules to be in place, in this very step.
    pub fn is_confirmed(&self, now: Instant) -> bool {
        self.writing.is_at_rest() && self.auditing.confirmed_at == Some(now)
    }

    pub fn advance(&mut self, inputs: &Inputs, step: &mut Step) {
        let Some(store) = self.store else { return };
        self.probing.advance(store, step);
        let capabilities = self.probing.probe.as_ref().map(|probe| probe.capabilities());
        let (Some(capabilities), Some(node_config)) =
            (capabilities.filter(|it| it.can_serve()), inputs.node_config)
        else {
            return;
        };
        if !self.writing.is_made_for(node_config, capabilities) {
            let context = Context { node_config: node_config.clone(), capabilities };
            self.writing.replan(context, step.now);
        }
        // An audit and a write never overlap. The audit goes first, or constant churn would leave
        // it no moment to begin.
        if self.writing.is_at_rest() {
            self.auditing.advance(self.family, step);
        }
        if !self.auditing.job.is_running() && !self.writing.job.is_running() {
            self.writing.advance(inputs, &self.served, step);
            self.sweeping.spare((inputs.cluster, &self.writing), node_config);
        }
        if !self.writing.is_adopted {
            let is_possible = capabilities.has(Feature::ConntrackNetlink);
            let written = (inputs.cluster, &self.writing);
            self.sweeping.advance(&mut self.served, written, node_config, is_possible, step);
        }
    }

    /// Returns whether the kernel's features have changed.
    pub fn probed(&mut self, outcome: Result<Probe, Fault>, now: Instant) -> bool {
        let has_served = self.writing.has_written() && self.can_serve();
        let has_changed = self.probing.probed(outcome, has_served, now);
        self.writing.diagnosed(has_changed);
        has_changed
    }

    pub fn committed(
        &mut self,
        outcome: Result<Commit, SyncError>,
        settings: &Settings,
        step: &mut Step,
    ) {
        let mut commit = match outcome {
            Ok(commit) => commit,
            Err(error) => {
                self.auditing.note_damage(error.audit);
                if self.writing.failed(error, self.auditing.damage, step) {
                    self.probing.recheck();
                }
                return;
            }
        };
        for (name, effects) in std::mem::take(&mut commit.effects) {
            self.served.update(&name, effects);
            self.sweeping.committed(name);
        }
        if self.writing.is_urgent() {
            self.sweeping.hurry(step.now);
        }
        let began = self.writing.job.running_since().unwrap_or(step.now);
        if commit.audit.is_some() {
            self.auditing.note_damage(commit.audit);
            self.auditing.made_right(self.family, began, settings, step);
            if commit.has_changed {
                self.served.udp.suspect_all();
            }
            self.open_localhost(commit.is_adopted, step);
        }
        self.writing.succeeded(commit, settings, step);
    }

    pub fn audited(&mut self, outcome: Result<Audit, Fault>, settings: &Settings, step: &mut Step) {
        match self.auditing.audited(self.family, outcome, settings, step) {
            Some(true) => {
                self.writing.last_updated = Some(step.now);
                self.open_localhost(self.writing.is_adopted, step);
            }
            Some(false) => self.writing.repair(step.now),
            None => {}
        }
    }

    /// Call only after a listing, which has shown that the localnet guard is in place.
    fn open_localhost(&self, is_adopted: bool, step: &mut Step) {
        if !is_adopted && self.writing.serves_localhost() {
            step.act(HostAction::OpenLocalhost);
        }
    }

    pub fn problems(&self, now: Instant, problems: &mut Vec<Problem>) {
        let family = self.family;
        if let (None, Some(failure)) = (&self.probing.probe, self.probing.job.failure())
            && let Some(fault) = &failure.error
        {
            let message = format!("cannot probe the kernel for {family}: {fault}");
            let problem = Problem::new(Reason::SyncFailing, format!("probing {family}"), message);
            problems.push(Problem { attempts: failure.attempts, ..problem });
        }
        let subject = |doing: &str| format!("{doing} the {family} rules");
        if let Some(failure) = self.writing.failure() {
            let what = format!("cannot write the {family} rules");
            problems.push(failure.problem(Reason::SyncFailing, &subject("writing"), &what));
        }
        if let Some(failure) = self.auditing.job.failure() {
            let what = format!("cannot check the {family} rules, which stay as they are");
            problems.push(failure.problem(Reason::SyncFailing, &subject("checking"), &what));
        }
        if let Some(attempts) = self.auditing.recent_repairs(now) {
            let (reason, subject) = (Reason::RulesDisturbed, subject("keeping"));
            let message =
                format!("another program changed the {family} rules; they have been repaired");
            problems.push(Problem { reason, subject, message, attempts });
        }
        problems.extend(self.writing.refused.iter().map(|refusal| {
            let Refusal { service: name, why, reduction } = refusal;
            let message = format!(
                "Service {name}: the kernel refuses {why}. It {reduction}; other Services are not affected"
            );
            Problem::new(Reason::ServiceRefused, format!("Service {name} ({family})"), message)
        }));
        if let Some(failure) = self.sweeping.job.failure().filter(|_| self.store.is_some()) {
            let subject = format!("clearing stale {family} flows");
            problems.push(failure.problem(Reason::ConntrackFailing, &subject, &subject));
        }
    }
}

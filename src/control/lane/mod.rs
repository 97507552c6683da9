//! One family's part: four machines that probe, write, audit and sweep, each at its own pace.

mod auditing;
mod probing;
mod sweeping;
mod writing;

use std::rc::Rc;
use std::time::Instant;

use model::firewall::{Audit, Commit, Context, Engine, Fault, Store, SyncError};
use model::kernel::{Feature, Probe};
use model::net::Family;
use model::settings::Settings;
use model::{Cluster, NodeConfig, Served};

use super::step::Step;
use super::{FirewallAction, HostAction, Origin, Reason};
use auditing::Auditing;
use probing::Probing;
use sweeping::Sweeping;
use writing::Writing;

pub(super) struct Lane {
    family: Family,
    /// `None` until a backend is chosen.
    pub store: Option<Store>,
    pub probing: Probing,
    pub writing: Writing,
    pub auditing: Auditing,
    pub sweeping: Sweeping,
    /// What follows from the rules in the kernel.
    pub served: Served,
}

/// What a lane may read of the rest of control.
pub(super) struct Surroundings<'a> {
    pub cluster: &'a Cluster,
    pub origin: Origin,
    /// `None` while something is awaited that the rules depend on.
    pub node_config: Option<&'a NodeConfig>,
    /// When the other family began the commit that it is making.
    pub other_writes_since: Option<Instant>,
}

/// The subject of a problem, by which it is later ended.
fn subject(doing: &str, family: Family) -> String {
    format!("{doing} the {family} rules")
}

impl Lane {
    pub fn new(family: Family) -> Lane {
        let (probing, auditing, sweeping, served) = Default::default();
        let writing = Writing::new(family);
        Lane { family, store: None, probing, writing, auditing, sweeping, served }
    }

    /// Turns to a backend. What is served stays so, from the old one's rules.
    pub fn open(&mut self, engine: Engine, probe: Option<Rc<Probe>>, step: &mut Step) {
        let store = Store { engine, family: self.family };
        self.probing.withdraw_problem(self.family, step);
        (self.store, self.probing) = (Some(store), Probing::new(probe, step.now));
        self.auditing.start_over();
        self.writing.start_over();
        step.act(FirewallAction::Open(store));
    }

    /// For standby. A sweep that is under way cannot be cancelled, and will still report.
    pub fn close(&mut self, step: &mut Step) {
        for (reason, doing) in [
            (Reason::SyncFailing, "writing"),
            (Reason::SyncFailing, "checking"),
            (Reason::RulesDisturbed, "keeping"),
        ] {
            step.recover(reason, subject(doing, self.family));
        }
        self.probing.withdraw_problem(self.family, step);
        let sweeping = std::mem::take(&mut self.sweeping);
        *self = Lane { sweeping, ..Lane::new(self.family) };
    }

    pub fn can_serve(&self) -> bool {
        self.probing.probe.as_ref().is_some_and(|probe| probe.capabilities().can_serve())
    }

    /// Whether our rules have been seen to stand at this very moment, so that others' may go.
    pub fn is_known_to_serve(&self, now: Instant) -> bool {
        self.writing.is_at_rest()
            && !self.writing.is_adopted
            && self.auditing.confirmed_at == Some(now)
    }

    pub fn advance(&mut self, around: &Surroundings, step: &mut Step) {
        let Some(store) = self.store else { return };
        self.probing.advance(store, step);
        let capabilities = self.probing.probe.as_ref().map(|probe| probe.capabilities());
        let (Some(capabilities), Some(node_config)) =
            (capabilities.filter(|c| c.can_serve()), around.node_config)
        else {
            return;
        };
        if !self.writing.is_made_for(node_config, capabilities) {
            self.writing
                .replan(Context { node_config: node_config.clone(), capabilities }, step.now);
        }
        // The audit goes first, or constant churn would leave it no moment to begin.
        if self.writing.is_at_rest() {
            self.auditing.advance(self.family, step);
        }
        self.writing.advance(around, &self.served, step);
        if !self.writing.is_adopted {
            let is_possible = capabilities.has(Feature::ConntrackNetlink);
            let written = (around.cluster, &self.writing);
            self.sweeping.advance(&mut self.served, written, node_config, is_possible, step);
        }
    }

    /// True if the gaps are not what they were.
    pub fn probed(&mut self, outcome: Result<Probe, Fault>, step: &mut Step) -> bool {
        // Just after a move, the rules that serve are still the old backend's.
        let has_served = self.writing.has_written() && self.can_serve();
        let has_changed = self.probing.probed(self.family, outcome, has_served, step);
        self.writing.diagnosed(has_changed, step.now);
        has_changed
    }

    pub fn committed(
        &mut self,
        outcome: Result<Commit, SyncError>,
        settings: &Settings,
        lanes_at_work: u32,
        step: &mut Step,
    ) {
        let mut commit = match outcome {
            Ok(commit) => commit,
            Err(sync_error) => {
                self.auditing.note_damage(sync_error.audit);
                if self.writing.failed(sync_error, self.auditing.damage, step) {
                    self.probing.recheck(step.now);
                }
                return;
            }
        };
        for (name, effects) in std::mem::take(&mut commit.effects) {
            self.served.update(&name, effects);
            self.sweeping.committed(name);
        }
        let began = self.writing.running_since().unwrap_or(step.now);
        if commit.audit.is_some() {
            self.auditing.note_damage(commit.audit);
            self.auditing.made_right(self.family, began, settings, step);
            if commit.has_changed {
                self.served.udp.suspect_all();
            }
            self.open_localhost(commit.is_adopted, step);
        }
        self.writing.succeeded(commit, settings, lanes_at_work, step);
    }

    pub fn audited(
        &mut self,
        outcome: Result<Option<Audit>, Fault>,
        settings: &Settings,
        step: &mut Step,
    ) {
        match self.auditing.audited(self.family, outcome, settings, step) {
            Some(true) => {
                self.writing.last_updated = Some(step.now);
                self.open_localhost(self.writing.is_adopted, step);
            }
            Some(false) => self.writing.repair(step.now),
            None => {}
        }
    }

    /// Only after a listing, which has shown the guard rule to be in.
    fn open_localhost(&self, is_adopted: bool, step: &mut Step) {
        if !is_adopted && self.writing.serves_localhost() {
            step.act(HostAction::OpenLocalhost);
        }
    }
}

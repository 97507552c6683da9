//! When to ask the kernel what it can do.

use std::rc::Rc;
use std::time::Instant;

use model::firewall::{Fault, ProbeScope, Store};
use model::kernel::Probe;
use model::net::Family;

use crate::step::Step;
use crate::timers::Patience;
use crate::{FirewallAction, Reason, Timer};

#[derive(Default)]
pub struct Probing {
    /// `None` until a probe has come to an end.
    pub probe: Option<Rc<Probe>>,
    /// Whether the first probe keeps failing.
    pub is_failing: bool,
    running_since: Option<Instant>,
    /// When to probe next, also if that was decided during the probe that is running.
    due_at: Option<Instant>,
    wants_recheck: bool,
    patience: Option<Patience>,
}

impl Probing {
    pub fn new(probe: Option<Rc<Probe>>, now: Instant) -> Probing {
        let mut probing = Probing { probe, ..Probing::default() };
        match probing.probe {
            Some(_) => probing.plan_next(true, now),
            None => probing.due_at = Some(now),
        }
        probing
    }

    /// Rules that the last probe allowed are failing.
    pub fn recheck(&mut self, now: Instant) {
        (self.wants_recheck, self.due_at) = (true, Some(now));
    }

    pub fn installed_changed(&mut self, now: Instant) {
        if self.patience.take().is_some() {
            self.due_at = Some(now);
        }
    }

    pub(super) fn advance(&mut self, store: Store, step: &mut Step) {
        if self.running_since.is_some()
            || !self.due_at.is_some_and(|at| step.is_due(Timer::Probe, at))
        {
            return;
        }
        let scope = match (&self.probe, std::mem::take(&mut self.wants_recheck)) {
            (None, _) => ProbeScope::First,
            (Some(_), true) => ProbeScope::Recheck,
            (Some(probe), false) => ProbeScope::Gaps(probe.clone()),
        };
        (self.running_since, self.due_at) = (Some(step.now), None);
        step.act(FirewallAction::Probe(store, scope));
    }

    /// True if the gaps are not what they were.
    pub(super) fn probed(
        &mut self,
        family: Family,
        outcome: Result<Probe, Fault>,
        has_served: bool,
        step: &mut Step,
    ) -> bool {
        let could_probe = outcome.is_ok();
        let before = self.probe.clone();
        match outcome {
            // What has served in this run is not given up for a failure.
            Ok(probe) if has_served && !probe.capabilities().can_serve() => {}
            Ok(probe) => self.probe = Some(probe.into()),
            Err(fault) if self.probe.is_none() => {
                let message = format!("cannot probe the kernel for {family}: {fault}");
                step.fail(Reason::SyncFailing, subject(family), message);
            }
            Err(_) => {}
        }
        if could_probe {
            self.withdraw_problem(family, step);
        }
        self.is_failing = self.probe.is_none();
        let capabilities = |probe: &Option<Rc<Probe>>| probe.as_ref().map(|it| it.capabilities());
        let has_changed = capabilities(&before) != capabilities(&self.probe);
        if has_changed {
            self.patience = None;
        }
        self.plan_next(could_probe, step.now);
        has_changed
    }

    pub(super) fn withdraw_problem(&self, family: Family, step: &mut Step) {
        if self.is_failing {
            step.recover(Reason::SyncFailing, subject(family));
        }
    }

    fn plan_next(&mut self, could_probe: bool, now: Instant) {
        let began = self.running_since.take().unwrap_or(now);
        if self.probe.as_ref().is_some_and(|probe| probe.gaps.is_empty()) {
            return self.patience = None;
        }
        let patience = self.patience.get_or_insert(Patience::new(now));
        let next = patience.after_probe(self.probe.as_deref().filter(|_| could_probe), began, now);
        self.due_at.get_or_insert(next);
    }
}

fn subject(family: Family) -> String {
    format!("probing {family}")
}

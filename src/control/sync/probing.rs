//! When to ask the kernel what it can do: at first, while a feature is missing, and after a
//! rejected write.

use std::rc::Rc;
use std::time::Instant;

use model::firewall::{Fault, ProbeScope, Store};
use model::kernel::Probe;

use crate::FirewallAction;
use crate::engine::backoff_after;
use crate::job::Job;
use crate::step::Step;

#[derive(Default)]
pub struct Probing {
    /// `None` until a probe has succeeded.
    pub probe: Option<Rc<Probe>>,
    /// A probe that finds gaps counts as a failure without a fault.
    pub job: Job<Option<Fault>>,
    wants_recheck: bool,
}

impl Probing {
    pub fn new(probe: Option<Rc<Probe>>, now: Instant) -> Probing {
        let mut probing = Probing { probe, ..Probing::default() };
        if probing.probe.is_some() {
            probing.finish(None, now);
        }
        probing
    }

    /// Rules that the last probe allowed are failing, so every feature is probed again.
    pub fn recheck(&mut self) {
        self.wants_recheck = true;
    }

    pub(super) fn advance(&mut self, store: Store, step: &mut Step) {
        if self.wants_recheck {
            self.job.wait_at_most_until(step.now);
        }
        let scope = match &self.probe {
            None => ProbeScope::First,
            Some(_) if self.wants_recheck => ProbeScope::Recheck,
            Some(probe) if probe.gaps.is_empty() => return,
            Some(probe) => ProbeScope::Gaps(probe.clone()),
        };
        if self.job.start(step) {
            self.wants_recheck = false;
            step.act(FirewallAction::Probe(store, scope));
        }
    }

    /// Returns whether the kernel's features have changed.
    pub(super) fn probed(
        &mut self,
        outcome: Result<Probe, Fault>,
        has_served: bool,
        now: Instant,
    ) -> bool {
        let capabilities = |probing: &Probing| probing.probe.as_ref().map(|it| it.capabilities());
        let (before, fault) = (capabilities(self), outcome.as_ref().err().cloned());
        // A family that has been served in this run is not given up because one probe says so.
        if let Some(probe) = outcome.ok().filter(|it| !has_served || it.capabilities().can_serve())
        {
            self.probe = Some(probe.into());
        }
        let has_changed = before != capabilities(self);
        if has_changed {
            self.job.succeed(now);
        }
        self.finish(fault, now);
        has_changed
    }

    fn finish(&mut self, fault: Option<Fault>, now: Instant) {
        if self.probe.as_ref().is_some_and(|probe| probe.gaps.is_empty()) {
            self.job.succeed(now);
        } else {
            let backoff = backoff_after(self.probe.as_deref().filter(|_| fault.is_none()));
            self.job.fail(fault, backoff, now);
        }
    }
}

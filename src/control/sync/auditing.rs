//! When to compare the kernel with our rules: at once if they were likely changed, after a pause if
//! a neighbour wrote beside them, and once in each sync period in any case.

use std::time::Instant;

use model::firewall::{Audit, Damage, Drift, Fault};
use model::net::Family;
use model::settings::Settings;

use crate::job::{Backoff, Job};
use crate::step::Step;
use crate::{FirewallAction, Measurement, timers};

#[derive(Default)]
pub struct Auditing {
    pub job: Job,
    /// As of the last poll.
    drift: Drift,
    /// When a listing or a poll last showed that nobody has changed the rules.
    pub confirmed_at: Option<Instant>,
    /// What has been found and is not yet repaired.
    pub damage: Damage,
    /// When to audit at each level of [`Drift`]. `None` until the first commit.
    due_at: Option<[Instant; 3]>,
    /// Whether drift prompted the running audit.
    was_prompted: bool,
    /// How many repairs there have been lately, and when the last one was.
    repairs: Option<(u32, Instant)>,
}

impl Auditing {
    pub(super) fn start_over(&mut self) {
        *self = Auditing { repairs: self.repairs, ..Auditing::default() };
    }

    /// How many repairs there have been, unless the rules have since been left alone for a while.
    pub(super) fn recent_repairs(&self, now: Instant) -> Option<u32> {
        self.repairs.filter(|(_, at)| now - *at <= timers::CALM).map(|(count, _)| count)
    }

    pub fn polled(&mut self, drift: Drift, now: Instant) {
        self.drift = drift;
        let is_clean =
            drift == Drift::None && !self.job.is_running() && self.job.failure().is_none();
        self.confirmed_at = is_clean.then_some(now);
    }

    pub(super) fn advance(&mut self, family: Family, step: &mut Step) {
        let Some(due_at) = self.due_at else { return };
        let is_due = self.job.failure().is_some()
            || step.is_due(due_at[self.drift as usize].min(due_at[Drift::None as usize]));
        if is_due && self.job.start(step) {
            self.was_prompted = std::mem::take(&mut self.drift) > Drift::None;
            step.act(FirewallAction::Audit(family));
        }
    }

    /// Returns whether the rules are right, unless the audit has failed.
    pub(super) fn audited(
        &mut self,
        family: Family,
        outcome: Result<Audit, Fault>,
        settings: &Settings,
        step: &mut Step,
    ) -> Option<bool> {
        self.damage = match outcome {
            Ok(audit) => audit.damage,
            Err(fault) => {
                let took = step.now - self.job.running_since().unwrap_or(step.now);
                self.job.fail(fault, Backoff::Urgent, step.now);
                // Writes wait for an audit, so audits that hang must leave them half of the time.
                self.job.wait_until(step.now + took.min(timers::LONGEST_URGENT_RETRY));
                return None;
            }
        };
        let (began, is_right) = (self.job.succeed(step.now), self.damage == Damage::None);
        if is_right {
            let (took, rules_written) = (step.now - began, [0; 2]);
            step.measure(family, Measurement::Synced { took, from_listing: true, rules_written });
            self.made_right(family, began, settings, step);
        }
        Some(is_right)
    }

    /// Takes in the comparison that a commit made. A commit that failed may have repaired everything
    /// already, so earlier damage still counts as a repair, even if this comparison finds none.
    pub(super) fn note_damage(&mut self, audit: Option<Audit>) {
        if let Some(Audit { damage, .. }) = audit {
            (self.damage, self.drift) = (damage.max(self.damage.min(Damage::Altered)), Drift::None);
        }
    }

    /// Call after a listing and any repair that it called for. `began` is when the listing began.
    pub(super) fn made_right(
        &mut self,
        family: Family,
        began: Instant,
        settings: &Settings,
        step: &mut Step,
    ) {
        let now = step.now;
        self.confirmed_at = Some(now);
        self.job.succeed(now);
        let is_repair = std::mem::take(&mut self.damage) >= Damage::Altered;
        if is_repair {
            step.measure(family, Measurement::Repaired);
            self.repairs = Some((self.recent_repairs(now).map_or(1, |count| count + 1), now));
        }

        // The next audit comes a little early, so that damage done just after this listing is
        // repaired within the sync period.
        let (took, period) = (now - began, settings.sync_period);
        let regular = (began + period - (took * 4).min(period / 4)).max(now + took);
        // A repair may be followed at once by more damage, as when tables are flushed in turn.
        let pauses = match std::mem::take(&mut self.was_prompted) && !is_repair {
            true => [timers::long_pause_after(took), timers::short_pause_after(took)],
            false => [timers::FIRST_RETRY; 2],
        };
        self.due_at = Some([regular, now + pauses[0], now + pauses[1]]);
    }
}

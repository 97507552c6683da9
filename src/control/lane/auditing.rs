//! When to compare the kernel with the rules: at once if they were likely touched, at leisure if a
//! neighbour was busy beside them, and once in each sync period whatever the fingerprints say.

use std::time::Instant;

use model::firewall::{Audit, Damage, Drift, Fault};
use model::net::Family;
use model::settings::Settings;

use crate::step::Step;
use crate::{FirewallAction, Measurement, Reason, Timer, timers};

#[derive(Default)]
pub struct Auditing {
    drift: Drift,
    /// When a listing or a look last showed that nobody has touched the rules.
    pub confirmed_at: Option<Instant>,
    /// What has been found and is not yet repaired.
    pub damage: Damage,
    running_since: Option<Instant>,
    /// When to audit at each level of [`Drift`]. `None` until the first commit.
    due_at: Option<[Instant; 3]>,
    /// Whether the running audit was prompted by drift.
    was_prompted: bool,
    failures: u32,
    repaired_at: Option<Instant>,
}

impl Auditing {
    pub(super) fn start_over(&mut self) {
        let Auditing { failures, repaired_at, .. } = *self;
        *self = Auditing { failures, repaired_at, ..Auditing::default() };
    }

    pub fn looked(&mut self, drift: Drift, now: Instant) {
        self.drift = drift;
        let is_clean = drift == Drift::None && self.running_since.is_none() && self.failures == 0;
        self.confirmed_at = is_clean.then_some(now);
    }

    pub(super) fn advance(&mut self, family: Family, step: &mut Step) {
        let Some(due_at) = self.due_at.filter(|_| self.running_since.is_none()) else { return };
        if step.is_due(Timer::Audit, due_at[self.drift as usize].min(due_at[0])) {
            self.was_prompted = std::mem::take(&mut self.drift) > Drift::None;
            self.running_since = Some(step.now);
            step.act(FirewallAction::Audit(family));
        }
    }

    /// Whether the rules are right, if that was found out.
    pub(super) fn audited(
        &mut self,
        family: Family,
        outcome: Result<Option<Audit>, Fault>,
        settings: &Settings,
        step: &mut Step,
    ) -> Option<bool> {
        let began = self.running_since.take()?;
        let audit = match outcome {
            Ok(audit) => audit?,
            Err(fault) => {
                self.failures += 1;
                self.due_at = Some([began + timers::backoff(self.failures); 3]);
                let message =
                    format!("cannot check the {family} rules, which stay as they are: {fault}");
                step.fail(Reason::SyncFailing, super::subject("checking", family), message);
                return None;
            }
        };
        self.damage = audit.damage;
        if audit.damage == Damage::None {
            let (took, rules_written) = (step.now - began, [0; 2]);
            step.measure(family, Measurement::Synced { took, from_listing: true, rules_written });
            self.made_right(family, began, settings, step);
        }
        Some(audit.damage == Damage::None)
    }

    /// A commit has compared too. One that failed may have made part of its repair.
    pub(super) fn note_damage(&mut self, audit: Option<Audit>) {
        if let Some(Audit { damage, .. }) = audit {
            (self.damage, self.drift) = (damage.max(self.damage.min(Damage::Altered)), Drift::None);
        }
    }

    /// After a listing that began then, and any repair that it called for.
    pub(super) fn made_right(
        &mut self,
        family: Family,
        began: Instant,
        settings: &Settings,
        step: &mut Step,
    ) {
        let (now, subject) = (step.now, || super::subject("keeping", family));
        self.confirmed_at = Some(now);
        if std::mem::take(&mut self.failures) > 0 {
            step.recover(Reason::SyncFailing, super::subject("checking", family));
        }
        let is_repair = std::mem::take(&mut self.damage) >= Damage::Altered;
        if is_repair {
            step.measure(family, Measurement::Repaired);
            let message =
                format!("another program changed the {family} rules; they have been repaired");
            step.fail(Reason::RulesDisturbed, subject(), message);
            self.repaired_at = Some(now);
        } else if self.repaired_at.take_if(|at| now - *at > timers::CALM).is_some() {
            step.recover(Reason::RulesDisturbed, subject());
        }
        // Early enough that damage done just after this listing is mended within the period.
        let (took, period) = (now - began, settings.sync_period);
        let regular = (began + period - (took * 4).min(period / 4)).max(now + took);
        // A repair may be followed at once by more damage, as when tables are flushed in turn.
        let pauses = match std::mem::take(&mut self.was_prompted) && !is_repair {
            true => [timers::pause_after_listing(took), took * 4],
            false => [timers::FIRST_RETRY; 2],
        };
        self.due_at = Some([regular, now + pauses[0], now + pauses[1]]);
    }
}

//! When to write, what to do when that fails, and whether the rules are in force.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use log::Level;
use model::firewall::{Commit, Context, Damage, Fault, Refusal, SyncError, SyncRequest};
use model::kernel::Capabilities;
use model::net::Family;
use model::objects::Name;
use model::settings::Settings;
use model::{Changes, NodeConfig, Served};

use super::{Surroundings, subject};
use crate::step::Step;
use crate::timers::{self, Patience};
use crate::{FirewallAction, Measurement, Origin, Reason, Timer};

/// While writes fail, no more than so many changes are timed, nor names kept beyond the Services'.
const MAX_BACKLOG: usize = 1024;

pub struct Writing {
    family: Family,
    /// What the rules are to be made for.
    context: Option<Context>,
    phase: Phase,
    backlog: Backlog,
    standing: Standing,
    /// Whether a commit has succeeded on this backend.
    pub has_committed: bool,
    /// In a row.
    failures: u32,
    is_reported: bool,
    last_took: Duration,
    /// Rises with each commit that changes came in behind, and falls with each that none did.
    churn: usize,
    rested_until: Option<Instant>,
    /// Whether the next commit is to look for Services that the kernel refuses.
    sifts: bool,
    pub is_adopted: bool,
    pub refused: Vec<Refusal>,
    retry_refused: Option<(Instant, Patience)>,
    pub rules: [usize; 2],
    pub last_updated: Option<Instant>,
}

enum Phase {
    /// Changes wait until then; a repair does not.
    Resting(Option<Instant>),
    Running(Instant, Backlog),
    /// A write was rejected, and the probe is finding out whether the kernel has lost a feature.
    Diagnosing {
        until: Instant,
    },
    BackingOff {
        until: Instant,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Unwritten,
    InForce,
    /// Known to be gone, and the last attempt to put them back has failed.
    Lost,
}

/// What is not yet in the kernel.
#[derive(Default)]
struct Backlog {
    services: BTreeSet<Name>,
    is_whole: bool,
    repair: bool,
    /// When the oldest of it came up.
    since: Option<Instant>,
    triggered_at: Vec<f64>,
}

impl Backlog {
    fn is_empty(&self) -> bool {
        self.services.is_empty() && !self.is_whole && !self.repair
    }

    fn put_back(&mut self, mut older: Backlog) {
        self.services.append(&mut older.services);
        self.triggered_at.append(&mut older.triggered_at);
        self.is_whole |= older.is_whole;
        self.repair |= older.repair;
        self.since = older.since.or(self.since);
    }
}

impl Writing {
    pub(super) fn new(family: Family) -> Writing {
        Writing {
            family,
            context: None,
            phase: Phase::Resting(None),
            backlog: Backlog::default(),
            standing: Standing::Unwritten,
            has_committed: false,
            failures: 0,
            is_reported: false,
            last_took: Duration::ZERO,
            churn: 0,
            rested_until: None,
            sifts: false,
            is_adopted: false,
            refused: Vec::new(),
            retry_refused: None,
            rules: [0; 2],
            last_updated: None,
        }
    }

    /// For another backend, after whatever was under way has been cancelled.
    pub(super) fn start_over(&mut self) {
        if let Phase::Running(_, cancelled) =
            std::mem::replace(&mut self.phase, Phase::Resting(None))
        {
            self.backlog.put_back(cancelled);
        }
        (self.context, self.has_committed, self.failures, self.sifts) = (None, false, 0, false);
    }

    pub fn has_written(&self) -> bool {
        self.standing != Standing::Unwritten
    }

    pub fn is_standing(&self) -> bool {
        self.standing == Standing::InForce
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Whether the kernel holds this Service as the cluster has it.
    pub(super) fn has_settled(&self, service: &Name) -> bool {
        let holds = |batch: &Backlog| batch.is_whole || batch.services.contains(service);
        !holds(&self.backlog)
            && !matches!(&self.phase, Phase::Running(_, batch) if holds(batch))
            && !self.refused.iter().any(|refusal| refusal.service == *service)
    }

    /// Whether the last commit succeeded, so that the kernel should hold what it wrote.
    pub fn is_at_rest(&self) -> bool {
        self.has_committed
            && self.failures == 0
            && !self.backlog.repair
            && self.running_since().is_none()
    }

    pub fn running_since(&self) -> Option<Instant> {
        if let Phase::Running(since, _) = self.phase { Some(since) } else { None }
    }

    pub fn serves_localhost(&self) -> bool {
        let is_written = |_: &&Context| !self.backlog.is_whole;
        self.context.as_ref().filter(is_written).is_some_and(Context::serves_localhost)
    }

    /// A brief failure changes nothing, since the rules that stand go on serving.
    pub fn is_in_force(&self, now: Instant, settings: &Settings) -> bool {
        let period = settings.sync_period.max(settings.min_sync_period);
        let running = if let Phase::Running(_, batch) = &self.phase { batch.since } else { None };
        let is_overdue = |since: Instant| (now - since) / 2 >= period;
        self.standing == Standing::InForce
            && !running.or(self.backlog.since).is_some_and(is_overdue)
    }

    pub(super) fn is_made_for(&self, node_config: &NodeConfig, capabilities: Capabilities) -> bool {
        self.context
            .as_ref()
            .is_some_and(|it| it.capabilities == capabilities && it.node_config == *node_config)
    }

    pub(super) fn replan(&mut self, context: Context, now: Instant) {
        self.context = Some(context);
        self.backlog.is_whole = true;
        self.backlog.since.get_or_insert(now);
    }

    pub(super) fn repair(&mut self, now: Instant) {
        self.backlog.repair = true;
        self.backlog.since.get_or_insert(now);
    }

    pub fn take_in(&mut self, changes: &Changes, service_count: usize, now: Instant) {
        // Without a context there is no plan yet, and the first takes in every Service.
        if self.context.is_none() || changes.services.is_empty() {
            return;
        }
        let backlog = &mut self.backlog;
        backlog.since.get_or_insert(now);
        backlog.services.extend(changes.services.iter().cloned());
        backlog.triggered_at.extend(&changes.triggered_at);
        backlog.triggered_at.truncate(MAX_BACKLOG);
        if backlog.services.len() > service_count + MAX_BACKLOG {
            (backlog.services, backlog.is_whole) = (BTreeSet::new(), true);
        }
    }

    pub(super) fn advance(&mut self, around: &Surroundings, served: &Served, step: &mut Step) {
        let adopt = around.origin == Origin::Snapshot { trusts_rules: true };
        if self.is_adopted && !adopt && self.running_since().is_none() {
            self.repair(step.now);
        }
        if let Some((at, _)) = self.retry_refused.filter(|_| self.running_since().is_none())
            && step.is_due(Timer::RetryRefused, at)
        {
            self.backlog.services.extend(self.refused.iter().map(|one| one.service.clone()));
            self.backlog.since.get_or_insert(step.now);
        }
        let is_ready = match self.phase {
            _ if self.backlog.is_empty() => false,
            Phase::Running(..) => false,
            Phase::Resting(Some(until)) if !self.backlog.repair => step.is_due(Timer::Write, until),
            Phase::Resting(_) => true,
            Phase::Diagnosing { until } | Phase::BackingOff { until } => {
                step.is_due(Timer::Retry, until)
            }
        };
        let has_turn = |step: &mut Step| {
            around
                .other_writes_since
                .is_none_or(|since| step.is_due(Timer::Write, since + timers::TURN))
        };
        if !is_ready || !has_turn(step) {
            return;
        }
        let Some(context) = self.context.clone() else { return };
        let batch = std::mem::take(&mut self.backlog);
        let names: Vec<Name> = match batch.is_whole {
            true => {
                let gone = served.names().filter(|name| around.cluster.service(name).is_none());
                around
                    .cluster
                    .services()
                    .map(|service| &service.name)
                    .chain(gone)
                    .cloned()
                    .collect()
            }
            false => batch.services.iter().cloned().collect(),
        };
        let Backlog { is_whole, repair, .. } = batch;
        step.act(FirewallAction::Commit(
            SyncRequest { context, is_whole, repair, bisect: self.sifts, adopt },
            names,
        ));
        self.phase = Phase::Running(step.now, batch);
    }

    fn finish(&mut self) -> Option<(Instant, Backlog)> {
        match std::mem::replace(&mut self.phase, Phase::Resting(None)) {
            Phase::Running(began, batch) => Some((began, batch)),
            _ => None,
        }
    }

    pub(super) fn succeeded(
        &mut self,
        commit: Commit,
        settings: &Settings,
        lanes_at_work: u32,
        step: &mut Step,
    ) {
        let Some((began, batch)) = self.finish() else { return };
        let (family, now) = (self.family, step.now);
        let took = now - began;
        // One slow commit has more likely waited for a lock than worked.
        // One that wrote nothing has waited too, for a trial that hung.
        let busy = if commit.has_changed { took } else { took.min(timers::FIRST_RETRY) };
        let work = busy.min(std::mem::replace(&mut self.last_took, busy));
        self.churn = match self.rested_until {
            Some(until) if began > until + timers::CHURN_ENDS_AFTER => 0,
            _ => self.churn,
        };
        self.churn = match self.backlog.is_empty() {
            true => self.churn.saturating_sub(1),
            false => (self.churn + 1).min(timers::MOST_CHURN),
        };
        let rest = timers::rest_after(work, lanes_at_work, self.churn);
        let until = (now + rest).max(began + settings.min_sync_period);
        self.rested_until = Some(until);
        self.phase = Phase::Resting(Some(until));

        if commit.partial_failed {
            step.measure(family, Measurement::RestoreFailed { was_partial: true });
        }
        if commit.has_changed {
            step.log(
                Level::Debug,
                format!(
                    "wrote {} {family} rules in {took:.1?}",
                    commit.rules_written.iter().sum::<usize>()
                ),
            );
            // As in kube-proxy, changes from before the first sync do not count.
            if self.has_written() && !batch.triggered_at.is_empty() {
                step.measure(family, Measurement::Programmed(batch.triggered_at));
            }
        }
        let (from_listing, rules_written) = (commit.audit.is_some(), commit.rules_written);
        step.measure(family, Measurement::Synced { took, from_listing, rules_written });
        if std::mem::take(&mut self.is_reported) {
            step.recover(Reason::SyncFailing, subject("writing", family));
        }
        (self.standing, self.has_committed, self.last_updated) =
            (Standing::InForce, true, Some(now));
        (self.failures, self.sifts, self.is_adopted, self.rules) =
            (0, false, commit.is_adopted, commit.rules);
        self.plan_retry_of(commit.refused, began, now);
    }

    fn plan_retry_of(&mut self, refused: Vec<Refusal>, began: Instant, now: Instant) {
        let is_known = |new: &Refusal| self.refused.iter().any(|old| old.service == new.service);
        let earlier = self.retry_refused.filter(|_| refused.iter().all(is_known));
        self.retry_refused = match earlier {
            _ if refused.is_empty() => None,
            Some((at, patience)) if at > began => Some((at, patience)),
            _ => {
                let mut patience = earlier.map_or(Patience::new(began), |(_, patience)| patience);
                // Each refused Service costs a trial, so many of them are tried less often.
                let at = patience
                    .after_fault(began)
                    .max(now + timers::FIRST_RETRY * refused.len() as u32);
                Some((at, patience))
            }
        };
        self.refused = refused;
    }

    /// True if the kernel should be probed again.
    pub(super) fn failed(
        &mut self,
        sync_error: SyncError,
        damage: Damage,
        step: &mut Step,
    ) -> bool {
        let Some((began, batch)) = self.finish() else { return false };
        let (SyncError { fault, partial_failed, .. }, family) = (sync_error, self.family);
        self.backlog.put_back(batch);
        self.backlog.since.get_or_insert(began);
        (self.failures, self.last_took) = (self.failures + 1, Duration::ZERO);
        step.measure(family, Measurement::RestoreFailed { was_partial: partial_failed });
        if self.has_written() {
            self.standing = if damage == Damage::Gone { Standing::Lost } else { Standing::InForce };
        }
        if matches!(fault, Fault::Rejected(_)) && !self.sifts {
            step.log(
                Level::Debug,
                format!("the {family} rules were rejected; finding out why: {fault}"),
            );
            (self.phase, self.sifts) =
                (Phase::Diagnosing { until: step.now + timers::DIAGNOSIS }, true);
            return true;
        }
        // Counted from the start, since an attempt that hung or met the lock has done its waiting.
        let pause =
            if fault == Fault::Locked { Duration::ZERO } else { timers::backoff(self.failures) };
        self.phase =
            Phase::BackingOff { until: (began + pause).max(step.now + timers::FIRST_RETRY) };
        self.is_reported = true;
        let message = format!("cannot write the {family} rules: {fault}");
        step.fail(Reason::SyncFailing, subject("writing", family), message);
        let probe_may_help = matches!(fault, Fault::Rejected(_) | Fault::Hung { .. });
        probe_may_help && self.failures >= 4 && self.failures.is_power_of_two()
    }

    /// A probe has ended. If it explains nothing, some Service must be at fault.
    pub(super) fn diagnosed(&mut self, features_have_changed: bool, now: Instant) {
        self.sifts &= !features_have_changed;
        if let Phase::Diagnosing { until } = &mut self.phase {
            *until = now;
        }
    }
}

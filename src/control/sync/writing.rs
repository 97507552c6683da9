//! When to write, what to do when that fails, and whether the rules are in force.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use log::Level;
use model::firewall::{Commit, Context, Damage, Fault, Refusal, SyncError, SyncRequest};
use model::kernel::Capabilities;
use model::net::Family;
use model::objects::Name;
use model::settings::Settings;
use model::{Changes, Cluster, NodeConfig, Served};

use super::Inputs;
use crate::job::{Backoff, Failure, Job};
use crate::step::Step;
use crate::{FirewallAction, Measurement, Origin, timers};

/// Bounds the backlog while writes fail: so many changes are timed, and so many names of deleted
/// Services are kept.
const MAX_BACKLOG: usize = 1024;

pub struct Writing {
    family: Family,
    /// What the rules are to be made for.
    context: Option<Context>,
    pub job: Job,
    backlog: Backlog,
    /// What the running commit has taken from the backlog.
    in_flight: Backlog,
    installed: Installed,
    /// Whether a commit has begun in this engine, and whether one has succeeded.
    pub has_begun: bool,
    pub has_committed: bool,
    /// How long the last commit worked, if it succeeded.
    last_took: Duration,
    /// Whether the next commit is to look for Services that the kernel refuses.
    bisects: bool,
    /// Whether the retry of a rejected write is waiting for a probe of the kernel.
    awaits_diagnosis: bool,
    pub is_adopted: bool,
    pub refused: Vec<Refusal>,
    retrying_refused: Job<()>,
    pub rules: [usize; 2],
    pub last_updated: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum Installed {
    NotYet,
    InForce,
    /// The rules are known to be gone, and the last attempt to put them back has failed.
    Lost,
}

/// What is not yet in the kernel.
#[derive(Default)]
struct Backlog {
    services: BTreeSet<Name>,
    /// Every Service is to be written.
    is_whole: bool,
    repair: bool,
    /// Clients are waiting for it, so it does not wait for `minSyncPeriod` or a rest.
    is_urgent: bool,
    /// When the oldest of it came up.
    since: Option<Instant>,
    triggered_at: Vec<f64>,
}

impl Backlog {
    fn is_empty(&self) -> bool {
        self.services.is_empty() && !self.is_whole && !self.repair
    }

    fn holds(&self, service: &Name) -> bool {
        self.is_whole || self.services.contains(service)
    }

    fn put_back(&mut self, mut older: Backlog) {
        self.services.append(&mut older.services);
        self.triggered_at.append(&mut older.triggered_at);
        self.is_whole |= older.is_whole;
        self.repair |= older.repair;
        self.is_urgent |= older.is_urgent;
        self.since = older.since.or(self.since);
    }
}

impl Writing {
    pub(super) fn new(family: Family) -> Writing {
        Writing {
            family,
            context: None,
            job: Job::default(),
            backlog: Backlog::default(),
            in_flight: Backlog::default(),
            installed: Installed::NotYet,
            has_begun: false,
            has_committed: false,
            last_took: Duration::ZERO,
            bisects: false,
            awaits_diagnosis: false,
            is_adopted: false,
            refused: Vec::new(),
            retrying_refused: Job::default(),
            rules: [0; 2],
            last_updated: None,
        }
    }

    /// For another engine, after whatever was under way has been cancelled.
    pub(super) fn start_over(&mut self) {
        let old = std::mem::replace(self, Writing::new(self.family));
        (self.backlog, self.installed, self.is_adopted) =
            (old.backlog, old.installed, old.is_adopted);
        (self.rules, self.last_updated) = (old.rules, old.last_updated);
        self.backlog.put_back(old.in_flight);
    }

    pub fn has_written(&self) -> bool {
        self.installed != Installed::NotYet
    }

    pub fn is_installed(&self) -> bool {
        self.installed == Installed::InForce
    }

    pub fn is_urgent(&self) -> bool {
        self.backlog.is_urgent || self.in_flight.is_urgent
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Whether no change of this Service is waiting to be written.
    pub(super) fn has_settled(&self, service: &Name) -> bool {
        !self.backlog.holds(service) && !self.in_flight.holds(service)
    }

    /// The Services that the running commit writes.
    pub(super) fn in_flight<'a>(&'a self, cluster: &'a Cluster) -> impl Iterator<Item = &'a Name> {
        let all = cluster.services().take_while(|_| self.in_flight.is_whole);
        all.map(|service| &service.name).chain(&self.in_flight.services)
    }

    /// Whether the last commit succeeded, so that the kernel should hold what it wrote.
    pub fn is_at_rest(&self) -> bool {
        self.has_committed
            && self.job.failure().is_none()
            && !self.job.is_running()
            && !self.backlog.repair
    }

    pub fn serves_localhost(&self) -> bool {
        !self.backlog.is_whole && self.context.as_ref().is_some_and(Context::serves_localhost)
    }

    /// A brief failure changes nothing, since the installed rules go on serving.
    pub fn is_in_force(&self, now: Instant, settings: &Settings) -> bool {
        let period = settings.sync_period.max(settings.min_sync_period);
        let is_overdue = |since: Instant| (now - since) / 2 >= period;
        self.is_installed() && !self.in_flight.since.or(self.backlog.since).is_some_and(is_overdue)
    }

    /// The failure to report. A first rejection is none yet: a fallback or a bisection usually cures it.
    pub(super) fn failure(&self) -> Option<&Failure<Fault>> {
        self.job.failure().filter(|it| it.attempts > 1 || !matches!(it.error, Fault::Rejected(_)))
    }

    pub(super) fn is_made_for(&self, node_config: &NodeConfig, capabilities: Capabilities) -> bool {
        let context = self.context.as_ref();
        context.is_some_and(|it| it.capabilities == capabilities && it.node_config == *node_config)
    }

    pub(super) fn replan(&mut self, context: Context, now: Instant) {
        self.context = Some(context);
        self.backlog.is_whole = true;
        self.backlog.since.get_or_insert(now);
    }

    pub(super) fn repair(&mut self, now: Instant) {
        // A repair does not wait for the rest after a write, but it does wait for a backoff.
        if !self.backlog.repair && self.job.failure().is_none() {
            self.job.wake();
        }
        self.backlog.repair = true;
        self.backlog.since.get_or_insert(now);
    }

    pub fn take_in(&mut self, changes: &Changes, service_count: usize, now: Instant) {
        // Without a context there is no plan yet, and the first plan takes in every Service.
        if self.context.is_none() || changes.services.is_empty() {
            return;
        }
        let backlog = &mut self.backlog;
        backlog.since.get_or_insert(now);
        backlog.is_urgent |= changes.is_urgent;
        backlog.services.extend(changes.services.iter().cloned());
        backlog.triggered_at.extend(&changes.triggered_at);
        backlog.triggered_at.truncate(MAX_BACKLOG);
        if backlog.services.len() > service_count + MAX_BACKLOG {
            (backlog.services, backlog.is_whole) = (BTreeSet::new(), true);
        }
    }

    pub(super) fn advance(&mut self, inputs: &Inputs, served: &Served, step: &mut Step) {
        if self.job.is_running() {
            return;
        }
        let adopt = inputs.origin == Origin::Snapshot { trusts_rules: true };
        if self.is_adopted && !adopt {
            self.repair(step.now);
        }
        if !self.refused.is_empty() && self.retrying_refused.start(step) {
            self.backlog.services.extend(self.refused.iter().map(|one| one.service.clone()));
            self.backlog.since.get_or_insert(step.now);
        }

        let Some(context) = self.context.as_ref().filter(|_| !self.backlog.is_empty()) else {
            return;
        };
        if self.backlog.is_urgent && self.job.failure().is_none() {
            self.job.wake();
        }
        let has_turn = inputs.other_writes_since.is_none_or(|at| step.is_due(at + timers::TURN));
        if !has_turn || !self.job.start(step) {
            return;
        }
        self.in_flight = std::mem::take(&mut self.backlog);
        self.in_flight.is_whole |= self.bisects;
        (self.has_begun, self.awaits_diagnosis) = (true, false);
        let (cluster, Backlog { is_whole, repair, .. }) = (inputs.cluster, &self.in_flight);
        let names: Vec<Name> = if *is_whole {
            let gone = served.names().filter(|name| cluster.service(name).is_none());
            cluster.services().map(|service| &service.name).chain(gone).cloned().collect()
        } else {
            self.in_flight.services.iter().cloned().collect()
        };
        let request = SyncRequest {
            context: context.clone(),
            is_whole: *is_whole,
            repair: *repair,
            bisect: self.bisects,
            adopt,
            spares_kube_proxy: inputs.spares_kube_proxy,
        };
        step.act(FirewallAction::Commit(request.into(), names));
    }

    pub(super) fn succeeded(&mut self, commit: Commit, settings: &Settings, step: &mut Step) {
        let (family, now, batch) = (self.family, step.now, std::mem::take(&mut self.in_flight));
        let began = self.job.succeed(now);
        let took = now - began;
        // The rest follows the CPU time that commits take. A single slow commit, or one that wrote
        // nothing, was probably waiting for a lock or a hung tool, so its length does not count.
        let busy = if commit.has_changed { took } else { took.min(timers::FIRST_RETRY) };
        let work = busy.min(std::mem::replace(&mut self.last_took, busy));
        // While changes keep coming, writing takes half of the time at most.
        let rest = if self.backlog.is_empty() { Duration::ZERO } else { work };
        self.job.wait_until(
            (now + rest.min(timers::LONGEST_REST)).max(began + settings.min_sync_period),
        );

        if commit.partial_failed {
            step.measure(family, Measurement::RestoreFailed { was_partial: true });
        }
        let (from_listing, rules_written) = (commit.audit.is_some(), commit.rules_written);
        if commit.has_changed {
            let count: usize = rules_written.iter().sum();
            step.log(Level::Debug, format!("wrote {count} {family} rules in {took:.1?}"));
            // As in kube-proxy, changes from before the first sync do not count.
            if self.has_written() && !batch.triggered_at.is_empty() {
                step.measure(family, Measurement::Programmed(batch.triggered_at));
            }
        }
        step.measure(family, Measurement::Synced { took, from_listing, rules_written });
        (self.installed, self.has_committed, self.last_updated) =
            (Installed::InForce, true, Some(now));
        (self.bisects, self.is_adopted, self.rules) = (false, commit.is_adopted, commit.rules);
        self.note_refused(commit.refused, now);
    }

    fn note_refused(&mut self, refused: Vec<Refusal>, now: Instant) {
        let is_new = |new: &Refusal| self.refused.iter().all(|old| old.service != new.service);
        let (job, has_new) = (&mut self.retrying_refused, refused.iter().any(is_new));
        if refused.is_empty() || has_new {
            *job = Job::default();
        }
        if !refused.is_empty() && (has_new || job.is_running()) {
            job.fail((), Backoff::Patient, now);
            // Each refused Service costs a trial, so many of them are tried less often.
            job.wait_until(now + timers::FIRST_RETRY * refused.len() as u32);
        }
        self.refused = refused;
    }

    /// Returns whether the kernel should be probed again.
    pub(super) fn failed(&mut self, error: SyncError, damage: Damage, step: &mut Step) -> bool {
        let (SyncError { fault, partial_failed, .. }, family, now) = (error, self.family, step.now);
        self.backlog.put_back(std::mem::take(&mut self.in_flight));
        if fault == Fault::OtherProxy {
            // Nothing was written. A conflict check follows, and the write is made after it.
            self.job.stop(now);
            self.job.wait_until(now + timers::FIRST_RETRY);
            return false;
        }
        self.last_took = Duration::ZERO;
        step.measure(family, Measurement::RestoreFailed { was_partial: partial_failed });
        if self.has_written() {
            self.installed =
                if damage == Damage::Gone { Installed::Lost } else { Installed::InForce };
        }
        self.job.fail(fault.clone(), Backoff::Urgent, now);
        match fault {
            Fault::Rejected(_) if !self.bisects => {
                step.log(
                    Level::Debug,
                    format!("the {family} rules were rejected; finding out why: {fault}"),
                );
                (self.bisects, self.awaits_diagnosis) = (true, true);
                self.job.wait_until(now + timers::DIAGNOSIS);
                true
            }
            Fault::Rejected(_) | Fault::Hung { .. } => self
                .job
                .failure()
                .is_some_and(|it| it.attempts >= 4 && it.attempts.is_power_of_two()),
            // The attempt has already waited for the lock.
            Fault::Locked => {
                self.job.wait_at_most_until(now + timers::FIRST_RETRY);
                false
            }
            _ => false,
        }
    }

    /// A probe has ended. If the kernel's features are unchanged, some Service must be at fault.
    pub(super) fn diagnosed(&mut self, features_have_changed: bool) {
        self.bisects &= !features_have_changed;
        if std::mem::take(&mut self.awaits_diagnosis) {
            self.job.wake();
        }
    }

    /// Modules or tools have changed, so the kernel may now take what it has refused.
    pub fn wake_refused(&mut self) {
        self.retrying_refused.wake();
    }
}

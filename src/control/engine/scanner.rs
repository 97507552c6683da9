//! Keeps the facts about one engine current: it scans whenever a poll shows a change.

use std::time::{Duration, Instant};

use log::Level;
use model::firewall::{Activity, Engine, Fault, Scan, ScanMode};

use super::Facts;
use crate::job::{Backoff, Job};
use crate::step::Step;
use crate::{FirewallAction, timers};

pub(super) struct Scanner {
    engine: Engine,
    pub job: Job,
    /// How the running scan, or the last one, was made.
    mode: ScanMode,
    /// The activity that the facts account for, when that scan ended, and how long it took.
    last_scan: Option<(Activity, Instant, Duration)>,
    /// The activity as of the last poll since that scan.
    polled: Option<Activity>,
    /// When a poll last showed a change that may be kubelet's, and the count that it showed.
    last_change: Option<(Instant, u64)>,
}

impl Scanner {
    pub fn new(engine: Engine) -> Scanner {
        let (job, mode, last_scan, polled, last_change) = Default::default();
        Scanner { engine, job, mode, last_scan, polled, last_change }
    }

    pub fn polled(&mut self, activity: Activity, now: Instant) {
        self.polled = Some(activity);
        if self.last_change.is_none_or(|(_, count)| count != activity.by_kubernetes) {
            self.last_change = Some((now, activity.by_kubernetes));
        }
    }

    /// Since when kubelet has done nothing to the engine, if that is known.
    pub fn steady_since(&self) -> Option<Instant> {
        self.last_change.map(|(at, _)| at)
    }

    pub fn advance(
        &mut self,
        mode: ScanMode,
        max_age: Option<Duration>,
        facts: &Facts,
        step: &mut Step,
    ) {
        let is_due = match (self.last_scan, self.polled) {
            _ if facts.scan_mode(self.engine) != Some(mode) || self.job.failure().is_some() => true,
            (None, _) => true,
            (Some((seen, at, took)), Some(now)) if seen.by_kubernetes != now.by_kubernetes => {
                step.is_due(at + timers::short_pause_after(took).max(timers::FIRST_RETRY))
            }
            (Some((seen, at, took)), Some(now)) if seen != now => {
                step.is_due(at + timers::long_pause_after(took).max(timers::FIRST_RETRY))
            }
            (Some((_, at, _)), _) => max_age.is_some_and(|age| step.is_due(at + age)),
        };
        if is_due && self.job.start(step) {
            self.mode = mode;
            step.act(FirewallAction::Scan(self.engine, mode));
        }
    }

    /// Returns whether kube-proxy has written to the engine since its last scan.
    pub fn scanned(
        &mut self,
        outcome: Result<Scan, Fault>,
        facts: &mut Facts,
        step: &mut Step,
    ) -> bool {
        let (engine, now) = (self.engine, step.now);
        match outcome {
            Ok(scan) => {
                let took = now - self.job.succeed(now);
                (self.last_scan, self.polled) = (Some((scan.activity, now, took)), None);
                facts.scanned(engine, self.mode, &scan)
            }
            Err(fault) => {
                step.log(Level::Debug, format!("cannot list the {engine} backend: {fault}"));
                self.job.fail(fault, Backoff::Patient, now);
                let since = self.job.failure().map_or(now, |failure| failure.since);
                if now - since >= timers::SHORT_FALLBACK_DELAY {
                    facts.give_up_scanning(engine);
                }
                false
            }
        }
    }
}

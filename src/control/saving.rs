//! When the snapshot is written, and what the next process is told of the rules that it will find.

use std::time::Instant;

use model::Cluster;

use crate::job::{Backoff, Job};
use crate::step::Step;
use crate::{HostAction, Problem, Reason, Saved, timers};

/// What the rules in the kernel may have that the snapshot lacks.
#[derive(Clone, Copy, Debug, Default, PartialEq, strum::Display, strum::EnumString)]
pub enum Unsaved {
    /// The rules are kept until failover has to change them.
    #[default]
    Additions,
    /// The rules are kept even then, since the snapshot would bring back what was withdrawn.
    Withdrawals,
    /// The rules are replaced, since nothing else would put back an endpoint that they leave out.
    LeftOutEndpoints,
}

#[derive(Default)]
pub(crate) struct Saving {
    /// It also holds a failure to read the snapshot, until a write succeeds.
    job: Job<String>,
    last_began: Option<Instant>,
    /// The cluster's count of withdrawals when the last write began, and in the last that succeeded.
    tried: u64,
    saved: Option<u64>,
    /// The cluster's revision when the last write began.
    revision: u64,
    /// Whether something else has changed that cannot wait for the next routine write.
    is_urgent: bool,
    /// Whether the write that began last is the one before the process ends.
    is_last: bool,
    marked: Option<Unsaved>,
    pub writes: u64,
    pub bytes: u64,
}

impl Saving {
    pub fn hurry(&mut self) {
        self.is_urgent = true;
    }

    pub fn hurry_if_behind(&mut self, cluster: &Cluster) {
        self.is_urgent |= self.revision != cluster.revision();
    }

    /// Call this only with objects that came from the API server. A routine write costs the disk
    /// nothing unless something has changed.
    pub fn advance(
        &mut self,
        cluster: &Cluster,
        is_stopping: bool,
        state: impl FnOnce() -> Saved,
        step: &mut Step,
    ) {
        let has_withdrawn = self.tried != cluster.withdrawals();
        let pause = match has_withdrawn || self.is_urgent || self.job.failure().is_some() {
            true => timers::URGENT_SNAPSHOT_EVERY,
            false => timers::SNAPSHOT_EVERY,
        };
        if has_withdrawn || is_stopping {
            self.job.wake();
        }
        let is_due = is_stopping || self.last_began.is_none_or(|at| step.is_due(at + pause));
        if is_due && !self.is_last && self.job.start(step) {
            (self.last_began, self.tried) = (Some(step.now), cluster.withdrawals());
            (self.revision, self.is_urgent, self.is_last) =
                (cluster.revision(), false, is_stopping);
            step.act(HostAction::SaveSnapshot(state(), is_stopping));
        }
    }

    pub fn has_ended(&self) -> bool {
        self.is_last && !self.job.is_running()
    }

    pub fn lacks_withdrawals_of(&self, cluster: &Cluster) -> bool {
        self.saved != Some(cluster.withdrawals())
    }

    pub fn mark(&mut self, unsaved: Unsaved, step: &mut Step) {
        if self.marked.replace(unsaved) != Some(unsaved) {
            step.act(HostAction::MarkUnsaved(unsaved));
        }
    }

    pub fn saved(&mut self, outcome: Result<u64, String>, now: Instant) {
        match outcome {
            Ok(bytes) => {
                (self.writes, self.bytes) =
                    (self.writes + u64::from(bytes > 0), self.bytes + bytes);
                self.saved = Some(self.tried);
                self.job.succeed(now);
            }
            Err(error) => self.job.fail(error, Backoff::Patient, now),
        }
    }

    pub fn read_failed(&mut self, cause: &str, now: Instant) {
        if self.last_began.is_none() {
            self.job.fail(format!("{cause}; not using it"), Backoff::Urgent, now);
        }
    }

    pub fn problem(&self) -> Option<Problem> {
        let failure = self.job.failure()?;
        let problem = Problem::new(Reason::SnapshotFailing, "the snapshot", failure.error.clone());
        Some(Problem { attempts: failure.attempts, ..problem })
    }
}

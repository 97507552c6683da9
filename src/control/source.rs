//! Where the objects come from, how fresh they are, and when the snapshot is read and written.

use std::time::{Duration, Instant};

use log::Level;
use model::objects::Object;
use model::settings::Settings;
use model::source::{Cause, ROLE_FIX, ROLES_LOAD_WITHIN, Update};
use model::{Cluster, Intake, roughly};
use serde::{Deserialize, Serialize};

use super::step::Step;
use super::{Action, Fatal, HostAction, Reason, Recalled, Timer, timers};

const SNAPSHOT: &str = "the snapshot";

/// Where the objects in force came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    #[default]
    Nowhere,
    Snapshot {
        /// Whether rules that stand were made in this boot, and so may be newer.
        trusts_rules: bool,
    },
    Live,
}

pub(super) struct Source {
    pub cluster: Cluster,
    pub origin: Origin,
    intake: Intake,
    is_file: bool,
    has_snapshots: bool,
    started: Instant,
    /// When to stop waiting for the first lists. `None` once that is over.
    give_up_at: Option<Instant>,
    /// Both are indexed by `Kind`.
    watching: [bool; 3],
    refused: [bool; 3],
    /// Since when the objects may be out of date, and how old they already were then.
    stale: Option<(Instant, Duration)>,
    refused_since: Option<Instant>,
    pub credential_expiry: Option<f64>,
    pub failures: u64,
    checkpoint: Checkpoint,
    pub snapshot_writes: u64,
}

struct Checkpoint {
    /// The cluster's revision that the file holds, or is being given.
    revision: Option<u64>,
    is_saving: bool,
    not_before: Instant,
}

impl Source {
    pub fn new(settings: &Settings, now: Instant) -> Source {
        let (cluster, intake, watching, refused) = Default::default();
        let is_file = settings.from_file.is_some();
        Source {
            cluster,
            origin: Origin::Nowhere,
            intake,
            is_file,
            // A file is its own snapshot.
            has_snapshots: !is_file && settings.state_dir.is_some(),
            started: now,
            give_up_at: Some(now + timers::FIRST_ANSWER),
            watching,
            refused,
            stale: Some((now, Duration::ZERO)),
            refused_since: None,
            credential_expiry: None,
            failures: 0,
            checkpoint: Checkpoint { revision: None, is_saving: false, not_before: now },
            snapshot_writes: 0,
        }
    }

    /// A file that cannot be read ends the process, which should not have touched the host by then.
    pub fn is_being_checked(&self) -> bool {
        self.is_file && self.origin == Origin::Nowhere
    }

    /// For how long the objects have gone unconfirmed; 0 while all watches are open.
    pub fn age(&self, now: Instant) -> Duration {
        self.stale.map_or(Duration::ZERO, |(since, head_start)| head_start + (now - since))
    }

    pub fn is_locked_out(&self, now: Instant) -> bool {
        self.refused_since.is_some_and(|since| now - since >= timers::CREDENTIAL_GRACE)
    }

    pub fn accept(&mut self, update: Update, step: &mut Step) {
        let subject = if self.is_file { "reading the file" } else { "the API server" };
        match &update {
            Update::ListBegins(_) => {
                self.give_up_at.iter_mut().for_each(|at| *at = self.started + timers::FIRST_LIST);
            }
            Update::Failed(_, failure) if self.is_file && self.origin == Origin::Nowhere => {
                return step.act(Action::Quit(Fatal::BadSource(failure.clone())));
            }
            Update::Failed(kind, failure) => {
                self.give_up_at.iter_mut().for_each(|at| *at = self.started);
                self.watching[*kind as usize] = false;
                self.refused[*kind as usize] = failure.cause.is_refusal();
                self.stale.get_or_insert((step.now, Duration::ZERO));
                self.failures += 1;
                let has_lasted =
                    self.refused_since.is_some_and(|at| step.now - at >= ROLES_LOAD_WITHIN);
                let advice = match failure.cause {
                    Cause::Forbidden if has_lasted => format!("; {ROLE_FIX}"),
                    Cause::Forbidden => {
                        "; an API server also says this for a moment while it starts".into()
                    }
                    _ => String::new(),
                };
                let message = format!("{failure}{advice}; any rules in place stay");
                step.fail(Reason::SourceFailing, subject, message);
            }
            Update::Watching(kind) => {
                (self.watching[*kind as usize], self.refused[*kind as usize]) = (true, false);
                if self.watching == [true; 3] && self.stale.take().is_some() {
                    step.recover(Reason::SourceFailing, subject);
                }
            }
            Update::CredentialExpiry(expiry) => self.credential_expiry = *expiry,
            _ => {}
        }
        let is_refused = self.refused.contains(&true);
        self.refused_since = is_refused.then(|| self.refused_since.unwrap_or(step.now));
        self.intake.accept(update, &mut self.cluster);
        if self.intake.is_complete() {
            (self.origin, self.give_up_at) = (Origin::Live, None);
        }
    }

    pub fn advance(&mut self, step: &mut Step) {
        if self.give_up_at.take_if(|at| step.is_due(Timer::FirstObjects, *at)).is_some()
            && self.has_snapshots
        {
            step.act(HostAction::ReadSnapshot);
        }
        if !self.checkpoint.is_saving
            && self.is_unsaved()
            && step.is_due(Timer::Checkpoint, self.checkpoint.not_before)
        {
            let (revision, not_before) =
                (Some(self.cluster.revision()), step.now + timers::CHECKPOINT_EVERY);
            self.checkpoint = Checkpoint { revision, is_saving: true, not_before };
            step.act(HostAction::SaveSnapshot(self.cluster.objects(), self.age(step.now)));
        }
    }

    fn is_unsaved(&self) -> bool {
        self.has_snapshots
            && self.origin == Origin::Live
            && self.checkpoint.revision != Some(self.cluster.revision())
    }

    /// What to save before the process ends, if anything.
    pub fn last_snapshot(&self) -> Option<Vec<Object>> {
        (self.is_unsaved() || self.checkpoint.is_saving).then(|| self.cluster.objects())
    }

    pub fn saved(&mut self, outcome: Result<(), String>, step: &mut Step) {
        self.checkpoint.is_saving = false;
        match outcome {
            Ok(()) => {
                self.snapshot_writes += 1;
                step.recover(Reason::SnapshotFailing, SNAPSHOT);
            }
            Err(error) => {
                self.checkpoint.revision = None;
                step.fail(Reason::SnapshotFailing, SNAPSHOT, error.to_string());
            }
        }
    }

    pub fn recalled(&mut self, outcome: Result<Option<Recalled>, String>, step: &mut Step) {
        let Recalled { objects, age, is_from_this_boot, trusts_rules } = match outcome {
            // The server has answered while the disk was being read.
            _ if self.origin == Origin::Live => return,
            Ok(Some(recalled)) => recalled,
            Ok(None) => return,
            Err(cause) => {
                return step.fail(
                    Reason::SnapshotFailing,
                    SNAPSHOT,
                    format!("{cause}; not using it"),
                );
            }
        };
        let caveat = if is_from_this_boot {
            ""
        } else {
            ", without this node's pods, whose addresses have changed with the reboot"
        };
        let old = roughly(age.as_secs_f64());
        let message =
            format!("the API server does not answer; serving from a snapshot {old} old{caveat}");
        step.log(Level::Warn, message);
        objects.into_iter().for_each(|object| self.cluster.put(object.into_item()));
        (self.origin, self.stale) = (Origin::Snapshot { trusts_rules }, Some((step.now, age)));
    }
}

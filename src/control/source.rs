//! Where the objects come from, how fresh they are, and when the snapshot is read and written.

use std::time::{Duration, Instant};

use log::Level;
use model::objects::Object;
use model::settings::Settings;
use model::source::{Cause, Failure, ROLE_FIX, ROLES_LOAD_WITHIN, Update};
use model::{Cluster, ListBuffer, NODE_NAME_FIX, roughly};
use serde::{Deserialize, Serialize};

use crate::job::{Backoff, Job};
use crate::step::Step;
use crate::{Action, Fatal, HostAction, LoadedSnapshot, Problem, Reason, timers};

/// Where the current objects came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    #[default]
    Nowhere,
    Snapshot {
        /// Whether the installed rules were written in this boot, and so may be newer than the snapshot.
        trusts_rules: bool,
    },
    Live,
}

pub(crate) struct Source {
    pub cluster: Cluster,
    pub origin: Origin,
    list_buffer: ListBuffer,
    is_file: bool,
    has_snapshots: bool,
    started: Instant,
    /// When to stop waiting for the first lists and read the snapshot. It is `None` afterwards.
    give_up_at: Option<Instant>,
    /// Both are indexed by `Kind`.
    watching: [bool; 3],
    refused: [bool; 3],
    /// Since when the objects may be out of date, and how old they already were then.
    stale: Option<(Instant, Duration)>,
    refused_since: Option<Instant>,
    pub credential_expiry: Option<f64>,
    pub failures: u64,
    /// The last failure, with how many there have been since all watches were last open.
    outage: Option<(Failure, u32)>,
    /// The revision of the cluster that is in the snapshot, or is being written to it.
    saved_revision: Option<u64>,
    /// The job that writes the snapshot. It also holds a failure to read it, until a write
    /// succeeds.
    saving: Job<String>,
    pub snapshot_writes: u64,
}

impl Source {
    pub fn new(settings: &Settings, now: Instant) -> Source {
        let (cluster, list_buffer, watching, refused) = Default::default();
        let is_file = settings.from_file.is_some();
        Source {
            cluster,
            origin: Origin::Nowhere,
            list_buffer,
            is_file,
            // A `--from-file` input is on disk already, so it needs no snapshot.
            has_snapshots: !is_file && settings.state_dir.is_some(),
            started: now,
            give_up_at: Some(now + timers::FIRST_ANSWER),
            watching,
            refused,
            stale: Some((now, Duration::ZERO)),
            refused_since: None,
            credential_expiry: None,
            failures: 0,
            outage: None,
            saved_revision: None,
            saving: Job::default(),
            snapshot_writes: 0,
        }
    }

    /// Whether the `--from-file` input is still unread. If it is bad we exit, so we touch nothing yet.
    pub fn is_being_checked(&self) -> bool {
        self.is_file && self.origin == Origin::Nowhere
    }

    /// How long the objects may have been out of date. It is 0 while all watches are open.
    pub fn age(&self, now: Instant) -> Duration {
        self.stale.map_or(Duration::ZERO, |(since, head_start)| head_start + (now - since))
    }

    pub fn is_locked_out(&self, now: Instant) -> bool {
        self.refused_since.is_some_and(|since| now - since >= timers::CREDENTIAL_GRACE)
    }

    pub fn accept(&mut self, update: Update, step: &mut Step) {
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
                let attempts = self.outage.take().map_or(1, |(_, count)| count.saturating_add(1));
                self.outage = Some((failure.clone(), attempts));
            }
            Update::Watching(kind) => {
                (self.watching[*kind as usize], self.refused[*kind as usize]) = (true, false);
                if self.watching == [true; 3] {
                    (self.stale, self.outage) = (None, None);
                }
            }
            Update::CredentialExpiry(expiry) => self.credential_expiry = *expiry,
            _ => {}
        }
        let is_refused = self.refused.contains(&true);
        self.refused_since = is_refused.then(|| self.refused_since.unwrap_or(step.now));
        self.list_buffer.accept(update, &mut self.cluster);
        if self.list_buffer.is_complete() {
            (self.origin, self.give_up_at) = (Origin::Live, None);
        }
    }

    pub fn advance(&mut self, step: &mut Step) {
        if self.give_up_at.take_if(|at| step.is_due(*at)).is_some() && self.has_snapshots {
            step.act(HostAction::ReadSnapshot);
        }
        if self.is_unsaved() && self.saving.start(step) {
            self.saved_revision = Some(self.cluster.revision());
            step.act(HostAction::SaveSnapshot(self.cluster.objects(), self.age(step.now)));
        }
    }

    fn is_unsaved(&self) -> bool {
        self.has_snapshots
            && self.origin == Origin::Live
            && self.saved_revision != Some(self.cluster.revision())
    }

    /// What to save before the process ends, if anything.
    pub fn last_snapshot(&self) -> Option<Vec<Object>> {
        (self.is_unsaved() || self.saving.is_running()).then(|| self.cluster.objects())
    }

    pub fn snapshot_saved(&mut self, outcome: Result<(), String>, now: Instant) {
        let began = self.saving.stop(now);
        match outcome {
            Ok(()) => {
                self.snapshot_writes += 1;
                self.saving.succeed(now);
            }
            Err(error) => {
                self.saved_revision = None;
                self.saving.fail(error, Backoff::Urgent, now);
            }
        }
        self.saving.wait_until(began + timers::SNAPSHOT_EVERY);
    }

    pub fn snapshot_read(
        &mut self,
        outcome: Result<Option<LoadedSnapshot>, String>,
        step: &mut Step,
    ) {
        let LoadedSnapshot { objects, age, is_from_this_boot, trusts_rules } = match outcome {
            // The server has answered while the disk was being read.
            _ if self.origin == Origin::Live => return,
            Ok(Some(loaded)) => loaded,
            Ok(None) => return,
            Err(cause) => {
                let error = format!("{cause}; not using it");
                return self.saving.fail(error, Backoff::Urgent, step.now);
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

    pub fn problems(&self, settings: &Settings, now: Instant, problems: &mut Vec<Problem>) {
        if let Some((failure, attempts)) = &self.outage {
            let has_lasted = self.refused_since.is_some_and(|at| now - at >= ROLES_LOAD_WITHIN);
            let advice = match failure.cause {
                Cause::Forbidden if has_lasted => format!("; {ROLE_FIX}"),
                Cause::Forbidden => {
                    "; an API server also says this for a moment while it starts".into()
                }
                _ => String::new(),
            };
            let subject = if self.is_file { "reading the file" } else { "the API server" };
            let message = format!("{failure}{advice}; any rules in place stay");
            let problem = Problem::new(Reason::SourceFailing, subject, message);
            problems.push(Problem { attempts: *attempts, ..problem });
        }
        if let Some(failure) = self.saving.failure() {
            let problem =
                Problem::new(Reason::SnapshotFailing, "the snapshot", failure.error.clone());
            problems.push(Problem { attempts: failure.attempts, ..problem });
        }
        problems.extend(self.cluster.warnings().map(|(object, text)| {
            Problem::new(Reason::InvalidObject, object.clone(), format!("{object}: {text}"))
        }));
        if self.origin != Origin::Nowhere && self.cluster.node().is_none() && !self.is_file {
            let name = &settings.node_name;
            let message = format!(
                "there is no Node named {name:?}. Services are served, but those with a Local traffic \
                 policy may fail. Fix: {NODE_NAME_FIX}"
            );
            problems.push(Problem::new(Reason::NodeMissing, format!("Node {name}"), message));
        }
    }
}

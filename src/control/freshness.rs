//! How current the objects of one kind are, and why they are not.

use std::time::{Duration, Instant};

use model::source::{Cause, Failure, ROLE_FIX, ROLES_LOAD_WITHIN};

use crate::timers;

pub(crate) struct Freshness {
    /// Since when the objects may be out of date, and how old they already were then.
    stale: Option<(Instant, Duration)>,
    failure: Option<Failure>,
    refused_since: Option<Instant>,
    /// Whether the server has been away since a watch was last open, and so may be starting.
    was_away: bool,
}

impl Freshness {
    pub fn new(now: Instant) -> Freshness {
        let stale = Some((now, Duration::ZERO));
        Freshness { stale, failure: None, refused_since: None, was_away: false }
    }

    pub fn age(&self, now: Instant) -> Duration {
        self.stale.map_or(Duration::ZERO, |(since, head_start)| head_start + (now - since))
    }

    pub fn is_refused_for(&self, time: Duration, now: Instant) -> bool {
        self.refused_since.is_some_and(|since| now - since >= time)
    }

    pub fn watching(&mut self) {
        *self = Freshness { stale: None, failure: None, refused_since: None, was_away: false };
    }

    pub fn watch_lost(&mut self, age: Duration, now: Instant) {
        self.stale.get_or_insert((now, age));
    }

    /// The objects have been replaced by ones of this age. That says nothing if a watch is open.
    pub fn replaced(&mut self, age: Duration, now: Instant) {
        self.stale = self.stale.and(Some((now, age)));
    }

    pub fn failed(&mut self, failure: &Failure, now: Instant) {
        self.watch_lost(Duration::ZERO, now);
        self.refused_since = failure.cause.is_refusal().then(|| self.refused_since.unwrap_or(now));
        self.was_away |= !failure.cause.is_refusal();
        self.failure = Some(failure.clone());
    }

    pub fn is_watched(&self) -> bool {
        self.stale.is_none()
    }

    pub fn is_denied(&self) -> bool {
        let cause = self.failure.as_ref().map(|failure| failure.cause);
        matches!(cause, Some(Cause::Forbidden | Cause::Status(404, _)))
    }

    pub fn is_failing(&self) -> bool {
        self.failure.is_some()
    }

    /// The last failure since a watch was open, with what to do about it.
    pub fn describe_failure(&self, now: Instant) -> Option<String> {
        let failure = self.failure.as_ref()?;
        let patience = if self.was_away { timers::SERVER_STARTS_WITHIN } else { ROLES_LOAD_WITHIN };
        Some(match failure.cause {
            Cause::Forbidden if self.is_refused_for(patience, now) => {
                format!("{failure}; {ROLE_FIX}")
            }
            Cause::Forbidden => {
                format!("{failure}; an API server also says this for a moment while it starts")
            }
            _ => failure.to_string(),
        })
    }
}

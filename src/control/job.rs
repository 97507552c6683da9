//! Work that takes time and can fail, such as a scan, a probe or a write.
//!
//! A job only says whether the work may start now. Whether it is needed is worked out from the
//! state at every step, so nothing has to remember to start it.

use std::time::{Duration, Instant};

use model::firewall::Fault;

use crate::step::Step;
use crate::timers;

pub struct Job<E = Fault> {
    state: State,
    /// Set from the first failure until the next success.
    failure: Option<Failure<E>>,
}

#[derive(Clone, Copy)]
enum State {
    Idle,
    Running { since: Instant },
    BackingOff { until: Instant },
}

pub struct Failure<E> {
    /// Why the last attempt failed.
    pub error: E,
    pub attempts: u32,
    pub since: Instant,
    /// The attempts since the job was last woken. The backoff grows with these.
    in_a_row: u32,
}

/// How soon a job that has failed is tried again. The least is the soonest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backoff {
    /// For work that Services depend on: 0.1 s, doubling to 3 s.
    Urgent,
    /// The same at first. After three minutes the wait grows with the failure's age, to 30 s.
    Patient,
    /// For a costly probe that the kernel refused for no known reason: as `Patient`, from 2 s.
    Refused,
    /// For a module or tool that is absent: 2 s, doubling to six hours. Its arrival wakes the job.
    Absent,
}

impl<E> Default for Job<E> {
    fn default() -> Self {
        Job { state: State::Idle, failure: None }
    }
}

impl<E> Job<E> {
    /// Whether the job is neither running nor waiting. If it waits, control is woken in time.
    pub fn is_ready(&self, step: &mut Step) -> bool {
        match self.state {
            State::Idle => true,
            State::Running { .. } => false,
            State::BackingOff { until } => step.is_due(until),
        }
    }

    /// Starts the job if it is ready, and says whether it has.
    pub fn start(&mut self, step: &mut Step) -> bool {
        let is_ready = self.is_ready(step);
        if is_ready {
            self.state = State::Running { since: step.now };
        }
        is_ready
    }

    pub fn running_since(&self) -> Option<Instant> {
        if let State::Running { since } = self.state { Some(since) } else { None }
    }

    pub fn is_running(&self) -> bool {
        self.running_since().is_some()
    }

    pub fn failure(&self) -> Option<&Failure<E>> {
        self.failure.as_ref()
    }

    /// Ends the run as neither a success nor a failure, and returns when it began.
    pub fn stop(&mut self, now: Instant) -> Instant {
        let began = self.running_since().unwrap_or(now);
        self.state = State::Idle;
        began
    }

    /// Returns when the run began.
    pub fn succeed(&mut self, now: Instant) -> Instant {
        self.failure = None;
        self.stop(now)
    }

    pub fn fail(&mut self, error: E, backoff: Backoff, now: Instant) {
        let (attempts, in_a_row, since) =
            self.failure.take().map_or((0, 0, now), |it| (it.attempts, it.in_a_row, it.since));
        let doubled = |first: Duration| first * (1 << in_a_row.min(16));
        let urgent = doubled(timers::FIRST_RETRY).min(timers::LONGEST_URGENT_RETRY);
        let patient = urgent.max((now - since) / 60).min(timers::LONGEST_PATIENT_RETRY);
        let wait = match backoff {
            Backoff::Urgent => urgent,
            Backoff::Patient => patient,
            Backoff::Refused => patient.max(timers::FIRST_REPROBE),
            Backoff::Absent => doubled(timers::FIRST_REPROBE).min(timers::LONGEST_REPROBE),
        };
        // The wait counts from the attempt's start, since a timeout has already delayed the retry.
        let until = (self.stop(now) + wait).max(now + timers::FIRST_RETRY);
        self.state = State::BackingOff { until };
        let (attempts, in_a_row) = (attempts.saturating_add(1), in_a_row.saturating_add(1));
        self.failure = Some(Failure { error, attempts, since, in_a_row });
    }

    /// The next run starts no sooner than `until`.
    pub fn wait_until(&mut self, until: Instant) {
        self.state = match self.state {
            State::Idle => State::BackingOff { until },
            State::BackingOff { until: planned } => State::BackingOff { until: until.max(planned) },
            running => running,
        };
    }

    /// The next run may start at `at`, if not sooner.
    pub fn wait_at_most_until(&mut self, at: Instant) {
        if let State::BackingOff { until } = &mut self.state {
            *until = at.min(*until);
        }
    }

    /// Ends the wait and resets the backoff, because the facts have changed.
    pub fn wake(&mut self) {
        if let State::BackingOff { .. } = self.state {
            self.state = State::Idle;
        }
        self.failure.iter_mut().for_each(|failure| failure.in_a_row = 0);
    }
}

//! What the machines share during one step: the time, and where their wishes go.

use std::time::Instant;

use model::net::Family;

use super::{Action, Measurement, Note, Reason, Timer};

pub(super) struct Step {
    pub now: Instant,
    pub actions: Vec<Action>,
    /// The earliest of the timers that were asked about and are not due.
    pub deadline: Option<(Instant, Timer)>,
}

impl Step {
    pub fn new(now: Instant) -> Step {
        Step { now, actions: Vec::new(), deadline: None }
    }

    /// Whether `at` has come. If not, control will be woken then. Each machine asks at every
    /// step, so no timer has to be set or cancelled.
    pub fn is_due(&mut self, timer: Timer, at: Instant) -> bool {
        if at > self.now && self.deadline.is_none_or(|(earliest, _)| at < earliest) {
            self.deadline = Some((at, timer));
        }
        at <= self.now
    }

    pub fn act(&mut self, action: impl Into<Action>) {
        self.actions.push(action.into());
    }

    pub fn note(&mut self, note: Note) {
        self.actions.push(Action::Note(note));
    }

    pub fn log(&mut self, level: log::Level, message: impl Into<String>) {
        self.note(Note::Log(level, message.into()));
    }

    pub fn fail(&mut self, reason: Reason, subject: impl Into<String>, message: String) {
        self.note(Note::Failed(reason, subject.into(), message));
    }

    pub fn recover(&mut self, reason: Reason, subject: impl Into<String>) {
        self.note(Note::Recovered(reason, subject.into()));
    }

    pub fn set(&mut self, reason: Reason, problems: impl IntoIterator<Item = (String, String)>) {
        self.note(Note::Standing(reason, problems.into_iter().collect()));
    }

    pub fn measure(&mut self, family: Family, measurement: Measurement) {
        self.note(Note::Measured(family, measurement));
    }
}

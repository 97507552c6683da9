//! What the parts of control share during one step: the time, and the actions that they ask for.

use std::time::Instant;

use model::net::Family;

use crate::{Action, Measurement, Note};

pub struct Step {
    pub now: Instant,
    pub actions: Vec<Action>,
    /// The earliest of the times that were asked about and have not come yet.
    pub deadline: Option<Instant>,
}

impl Step {
    pub fn new(now: Instant) -> Step {
        Step { now, actions: Vec::new(), deadline: None }
    }

    /// Whether `at` has come. If not, control will be woken then. Each part asks at every step, so
    /// no timer has to be set or cancelled.
    pub fn is_due(&mut self, at: Instant) -> bool {
        if at > self.now && self.deadline.is_none_or(|earliest| at < earliest) {
            self.deadline = Some(at);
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

    pub fn measure(&mut self, family: Family, measurement: Measurement) {
        self.note(Note::Measured(family, measurement));
    }
}

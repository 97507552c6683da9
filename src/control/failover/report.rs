//! Tells the operator what failover does: a log line for each change, and an event after an outage.

use std::net::SocketAddr;
use std::time::Instant;

use log::Level;
use model::failover::{Fact, Finding};
use model::objects::Name;
use model::roughly;

use super::holding::Link;
use crate::step::Step;
use crate::{Milestone, Note, timers};

/// A finding, with one of the Services that it affects.
#[derive(Clone, Debug)]
pub struct FindingEntry {
    pub finding: Finding,
    pub service: Name,
    pub since: Instant,
}

/// The kinds of findings, as the metrics' label names them.
pub const FINDING_KINDS: [&str; 4] = ["left_out", "held", "reassigned", "moved"];

impl FindingEntry {
    /// An index into [`FINDING_KINDS`].
    pub fn kind(&self) -> usize {
        match self.finding.fact {
            Fact::LeftOut(..) => 0,
            Fact::Held(_) => 1,
            Fact::Reassigned => 2,
            Fact::Moved(..) => 3,
        }
    }

    fn subject(&self) -> String {
        let address = match self.finding.fact {
            Fact::LeftOut(port, _) | Fact::Moved(port, _) => {
                SocketAddr::new(self.finding.ip, port).to_string()
            }
            _ => self.finding.ip.to_string(),
        };
        format!("endpoint {address} of {}", self.service)
    }

    pub fn describe(&self) -> String {
        let state = match &self.finding.fact {
            Fact::LeftOut(_, symptom) => {
                format!("is left out wherever another can take over, because {}", symptom.describe())
            }
            Fact::Held(_) => "is held as a last resort, because it became unready while the API server could not be reached".into(),
            Fact::Reassigned => "is left out, because another pod has its address".into(),
            Fact::Moved(_, ip) => format!("answers at its pod's new address {ip}, which is used as a last resort"),
        };
        format!("{} {state}", self.subject())
    }

    fn describe_end(&self, now: Instant) -> String {
        let state = ["left out", "held", "left out", "served at a new address"][self.kind()];
        let time = roughly((now - self.since).as_secs_f64());
        format!("{} is no longer {state}, after {time}", self.subject())
    }
}

#[derive(Default)]
pub struct Report {
    /// Sorted by finding.
    pub entries: Vec<FindingEntry>,
    /// How many findings of each kind there have been.
    pub counts: [u64; FINDING_KINDS.len()],
    outage: Option<Outage>,
}

struct Outage {
    began: Instant,
    /// When the API server was first and last seen to be away, if it was.
    without_server: Option<(Instant, Instant)>,
    counts_before: [u64; FINDING_KINDS.len()],
}

impl Report {
    fn outage(&mut self, began: Instant) -> &mut Outage {
        self.outage.get_or_insert(Outage {
            began,
            without_server: None,
            counts_before: self.counts,
        })
    }

    /// Replaces the entries with `new`, which is sorted too. Returns whether anything has changed.
    pub fn update(&mut self, mut new: Vec<FindingEntry>, step: &mut Step) -> bool {
        let (old, mut has_changed) = (std::mem::take(&mut self.entries), false);
        let find = |all: &[FindingEntry], one: &FindingEntry| {
            all.binary_search_by(|it| it.finding.cmp(&one.finding)).ok()
        };
        for entry in old.iter().filter(|entry| find(&new, entry).is_none()) {
            step.log(Level::Info, entry.describe_end(step.now));
            has_changed = true;
        }
        for entry in &mut new {
            if let Some(at) = find(&old, entry) {
                entry.since = old[at].since;
                continue;
            }
            step.log(Level::Warn, entry.describe());
            self.outage(step.now);
            self.counts[entry.kind()] += 1;
            has_changed = true;
        }
        self.entries = new;
        has_changed
    }

    pub fn server_is_away(&mut self, since: Instant, now: Instant) {
        let outage = self.outage(since);
        outage.without_server.get_or_insert((since, now)).1 = now;
    }

    /// An outage of the API server is over when the link has held for a while, and any other when
    /// nothing is left out any more.
    pub fn advance(&mut self, link: Link, step: &mut Step) {
        let (Some(outage), Link::UpSince(up_since)) = (&self.outage, link) else { return };
        let is_over = match outage.without_server {
            Some(_) => step.is_due(up_since + timers::SLICES_CATCH_UP),
            None => self.entries.is_empty(),
        };
        let Some(outage) = self.outage.take_if(|_| is_over) else { return };
        let count = |kind: usize| self.counts[kind] - outage.counts_before[kind];
        let (left_out, held, moved) = (count(0) + count(2), count(1), count(3));
        let (what, length) = match outage.without_server {
            Some((first, last)) => ("the API server could not be reached", last - first),
            None => ("endpoints were out of reach", step.now - outage.began),
        };
        let message = format!(
            "{what} for {}. Endpoints left out: {left_out}; held: {held}; served at a new address: {moved}",
            roughly(length.as_secs_f64())
        );
        step.note(Note::Changed(Milestone::OutageEnded, message));
    }
}

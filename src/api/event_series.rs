//! Decides which Events to write, and when. Repeats are folded and writes are bounded with the
//! numbers of client-go's `EventCorrelator`. Nothing here reads a clock or does I/O.

use std::time::{Duration, Instant};

use model::source::Cause;

/// After this many different messages of one reason, further ones share a single Event.
const MAX_SIMILAR: usize = 9;
const SIMILAR_WITHIN: Duration = Duration::from_secs(600);
/// Each type of Event may be written this often at once, and after that once in `REFILL_EVERY`.
const BURST: u32 = 25;
const REFILL_EVERY: Duration = Duration::from_secs(300);
const MAX_SERIES: usize = 64;
/// An API server keeps an Event for an hour. One that has waited for longer is not written.
const TIME_TO_LIVE: Duration = Duration::from_secs(3600);
const FIRST_RETRY: Duration = Duration::from_secs(5);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// How often a write is tried on a server that answers it with an error that may pass.
const MAX_REFUSALS: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EventType {
    Normal,
    Warning,
}

/// All occurrences of one thing, which are one Event on the server.
#[derive(Clone, Debug)]
pub struct Series {
    pub id: u32,
    pub event_type: EventType,
    pub reason: String,
    pub message: String,
    pub count: u32,
    pub first: Instant,
    pub last: Instant,
    pub is_on_server: bool,
    is_combined: bool,
    /// The count at the last write that was taken, or given up.
    settled_count: u32,
}

#[derive(Debug)]
pub enum Next {
    Write(Series),
    WaitUntil(Instant),
    Idle,
}

#[derive(Default)]
pub struct SeriesTable {
    /// The one that occurred last comes last.
    series: Vec<Series>,
    last_id: u32,
    /// For each type, when its budget of writes will be whole again.
    refilled_at: [Option<Instant>; 2],
    /// After a failed write, when to try again, and how long that wait is.
    retry: Option<(Instant, Duration)>,
    refusals: u32,
}

impl SeriesTable {
    pub fn record(&mut self, event_type: EventType, reason: &str, message: &str, now: Instant) {
        let is_same = |it: &Series| it.reason == reason && it.message == message;
        let is_similar = |it: &&Series| it.reason == reason && now < it.last + SIMILAR_WITHIN;
        let similar = || self.series.iter().filter(is_similar);
        let same = self.series.iter().position(is_same);
        let is_combined = same.is_none()
            && (similar().count() >= MAX_SIMILAR || similar().any(|it| it.is_combined));
        let combined = self.series.iter().position(|it| it.reason == reason && it.is_combined);
        let mut series = match if is_combined { combined } else { same } {
            Some(known) => self.series.remove(known),
            None => {
                self.last_id = self.last_id.wrapping_add(1);
                Series {
                    id: self.last_id,
                    event_type,
                    reason: reason.into(),
                    message: String::new(),
                    count: 0,
                    first: now,
                    last: now,
                    is_on_server: false,
                    is_combined,
                    settled_count: 0,
                }
            }
        };
        let prefix = if is_combined { "(combined from similar events): " } else { "" };
        series.message = format!("{prefix}{message}");
        (series.count, series.last) = (series.count.saturating_add(1), now);
        if self.series.len() == MAX_SERIES {
            self.series.remove(0);
        }
        self.series.push(series);
    }

    pub fn next(&self, now: Instant) -> Next {
        let due_at = |series: &Series| {
            let debt = self.refilled_at[series.event_type as usize].map(|at| at - now);
            let wait = debt.unwrap_or_default().saturating_sub(REFILL_EVERY * (BURST - 1));
            self.retry.map_or(now, |(at, _)| at).max(now + wait)
        };
        let is_waiting = |it: &&Series| it.count > it.settled_count && now < it.last + TIME_TO_LIVE;
        // A new Event goes before a new count, so that one flapping problem cannot hide another.
        let waiting = self.series.iter().filter(is_waiting);
        match waiting.min_by_key(|it| (due_at(it), it.settled_count > 0)) {
            Some(series) if due_at(series) > now => Next::WaitUntil(due_at(series)),
            Some(series) => Next::Write(series.clone()),
            None => Next::Idle,
        }
    }

    /// Takes the outcome of a [`Next::Write`].
    pub fn wrote(&mut self, written: &Series, outcome: Result<(), Cause>, now: Instant) {
        let is_settled = match outcome {
            // A server that has just come back forbids everything until it has loaded its roles.
            Err(Cause::Forbidden) if self.retry.is_some() => {
                self.refusals += 1;
                self.refusals >= MAX_REFUSALS
            }
            Err(Cause::Status(429 | 500.., _) | Cause::BadReply | Cause::Truncated) => {
                self.refusals += 1;
                self.refusals == MAX_REFUSALS
            }
            Ok(()) | Err(Cause::Status(..) | Cause::Refused | Cause::Forbidden) => true,
            // The write has not reached a server.
            Err(_) => false,
        };
        if !is_settled {
            let wait = self.retry.map_or(FIRST_RETRY, |(_, wait)| LONGEST_RETRY.min(wait * 2));
            let asked = match outcome {
                Err(Cause::Status(_, Some(seconds))) => Duration::from_secs(seconds.into()),
                _ => Duration::ZERO,
            };
            self.retry = Some((now + wait.max(asked.min(REFILL_EVERY)), wait));
            return;
        }
        (self.retry, self.refusals) = (None, 0);
        let refilled_at = &mut self.refilled_at[written.event_type as usize];
        *refilled_at = Some(refilled_at.map_or(now, |at| at.max(now)) + REFILL_EVERY);
        if let Some(series) = self.series.iter_mut().find(|it| it.id == written.id) {
            series.settled_count = written.count;
            series.is_on_server |= outcome.is_ok();
        }
    }
}

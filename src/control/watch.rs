//! Decides when a watcher lists, watches, resumes and waits. Each kind of object has one such state
//! machine, which its own thread drives.

use std::time::{Duration, Instant};

use model::source::{Cause, Failure, Outcome, ROLES_LOAD_WITHIN, Request};

/// A watch that lasted this long was healthy, whatever ended it.
const HEALTHY_WATCH: Duration = Duration::from_secs(1);
/// Reconnects are spread over this long, so that nodes that were cut off together return apart.
const RECONNECT_JITTER: Duration = Duration::from_millis(800);
/// This cap lets us use a server within five seconds of its return, including our requests.
const MAX_TRANSIENT_BACKOFF: Duration = Duration::from_secs(3);
/// The backoff after each failure in a row that a retry is unlikely to cure. Jitter may double it.
/// The first few steps together last longer than a server takes to start.
const PERSISTENT_BACKOFF: [Duration; 5] = [
    Duration::from_millis(200),
    Duration::from_secs(1),
    Duration::from_secs(3),
    Duration::from_secs(7),
    Duration::from_secs(30),
];
const MAX_RETRY_AFTER: u16 = 600;

pub struct Reconnects {
    request: Request,
    /// Whether the request is the first watch after a list.
    follows_list: bool,
    /// The number of transient failures in a row, and the time of the first.
    outage: Option<(u32, Instant)>,
    /// Until this time refusals are transient, because a server refuses requests while it starts.
    starting_until: Option<Instant>,
    /// Persistent failures in a row. Watches are counted apart, since lists may work between them.
    failed_watches: usize,
    failed_others: usize,
}

impl Default for Reconnects {
    fn default() -> Self {
        Reconnects {
            request: Request::List,
            follows_list: false,
            outage: None,
            starting_until: None,
            failed_watches: 0,
            failed_others: 0,
        }
    }
}

/// How soon the next request is worth sending.
enum Retry {
    AtOnce,
    /// The link or the server may be back at any moment.
    Transient(Cause),
    Persistent,
}

impl Reconnects {
    pub fn request(&self) -> &Request {
        &self.request
    }

    /// Takes the outcome of the request that started at `began`, and returns how long to wait
    /// before the next. `jitter` is a random number between 0 and 1. The caller ends the wait early
    /// when the credentials, the clock or the routes change.
    pub fn step(
        &mut self,
        began: Instant,
        now: Instant,
        outcome: Result<Outcome, Failure>,
        jitter: f64,
    ) -> Duration {
        let request = std::mem::replace(&mut self.request, Request::List);
        let outcome = outcome.map_err(|failure| failure.cause);
        let watched = matches!(request, Request::Watch(_));
        // On a slow link, the reply that a version has expired can take seconds. That is not
        // health.
        let least =
            if outcome == Ok(Outcome::Expired) { PERSISTENT_BACKOFF[4] } else { HEALTHY_WATCH };
        let has_lasted = watched && now - began > least && outcome.is_ok();
        if has_lasted {
            (self.outage, self.failed_watches) = (None, 0);
        } else if !watched && outcome.is_ok() {
            self.failed_others = 0;
        }
        let retry = match &outcome {
            Err(cause) => self.retry_after_failure(*cause, watched, now),
            Ok(_) if !watched || has_lasted => Retry::AtOnce,
            Ok(Outcome::Expired) if !self.follows_list => Retry::AtOnce,
            Ok(Outcome::At(to) | Outcome::Broken(to)) if request != Request::Watch(to.clone()) => {
                Retry::Transient(Cause::Unreachable)
            }
            // The watch ended at once, and delivered nothing.
            Ok(_) => Retry::Persistent,
        };
        let wait = match retry {
            Retry::AtOnce if matches!(outcome, Ok(Outcome::Broken(_))) => {
                RECONNECT_JITTER.mul_f64(jitter)
            }
            Retry::AtOnce => Duration::ZERO,
            Retry::Transient(cause) => {
                self.transient_backoff(cause, now).mul_f64(0.25 + jitter * 0.75)
            }
            Retry::Persistent => {
                let count =
                    if watched { &mut self.failed_watches } else { &mut self.failed_others };
                *count += 1;
                PERSISTENT_BACKOFF[(*count).min(PERSISTENT_BACKOFF.len()) - 1].mul_f64(1.0 + jitter)
            }
        };
        let asked_for = match outcome {
            Err(Cause::Status(_, Some(seconds))) => seconds.min(MAX_RETRY_AFTER),
            _ => 0,
        };
        self.follows_list = request == Request::List;
        self.request = self.next(request, outcome);
        wait.max(Duration::from_secs(asked_for.into()).mul_f64(1.0 + jitter / 2.0))
    }

    fn retry_after_failure(&mut self, cause: Cause, watched: bool, now: Instant) -> Retry {
        if cause == Cause::Unreachable && !watched {
            self.failed_watches = 0;
        }
        match cause {
            Cause::Status(429, _) => Retry::Transient(cause),
            // A load balancer answers with 5xx while the server behind it is down.
            Cause::Unreachable | Cause::Status(500.., _) if !watched => {
                self.starting_until = Some(now + MAX_TRANSIENT_BACKOFF + ROLES_LOAD_WITHIN);
                Retry::Transient(cause)
            }
            Cause::Refused | Cause::Forbidden | Cause::Status(500.., _)
                if self.starting_until.is_some_and(|until| now < until) =>
            {
                Retry::Transient(cause)
            }
            _ => Retry::Persistent,
        }
    }

    fn transient_backoff(&mut self, cause: Cause, now: Instant) -> Duration {
        let (count, since) = self.outage.get_or_insert((0, now));
        *count += 1;
        let longest = match cause {
            // An HTTP error costs traffic and may come from a busy server, so the backoff grows
            // longer.
            Cause::Status(..) => {
                ((now - *since) / 200).clamp(MAX_TRANSIENT_BACKOFF, 2 * PERSISTENT_BACKOFF[4])
            }
            _ => MAX_TRANSIENT_BACKOFF,
        };
        (Duration::from_millis(200) * 2u32.pow((*count).min(10))).min(longest)
    }

    fn next(&self, last: Request, outcome: Result<Outcome, Cause>) -> Request {
        match (last, outcome) {
            (_, Ok(Outcome::Expired)) | (Request::List, Err(_)) => Request::List,
            // While watches keep failing, a list after each long wait keeps the Services up to
            // date.
            (Request::Watch(_), _) if self.failed_watches >= PERSISTENT_BACKOFF.len() => {
                Request::List
            }
            (_, Ok(Outcome::At(version))) => Request::Watch(version),
            (_, Ok(Outcome::Broken(version))) => Request::Verify(version),
            // A resumed watch would deliver the same unreadable event again.
            (_, Err(Cause::BadReply)) => Request::List,
            (same, Err(Cause::Status(429, _))) => same,
            // After a downgrade, the server may no longer have this resource.
            (Request::Verify(_), Err(Cause::Status(..500, _))) => Request::List,
            (Request::Watch(version) | Request::Verify(version), Err(_)) => {
                Request::Verify(version)
            }
        }
    }
}

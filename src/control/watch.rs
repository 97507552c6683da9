//! When a watcher lists, watches, resumes and waits. Each kind of object has one such machine,
//! which is driven by a thread of its own.

use std::time::{Duration, Instant};

use model::source::{Cause, Failure, Outcome, ROLES_LOAD_WITHIN, Request};

/// A watch that lasted this long was healthy, whatever ended it.
const SETTLED: Duration = Duration::from_secs(1);
/// Nodes whose connections broke together come back spread over this long.
const SCATTER: Duration = Duration::from_millis(800);
/// With the requests that follow, a server that is back is in use within five seconds.
const LONGEST_HOPEFUL_WAIT: Duration = Duration::from_secs(3);
/// The least waits after failures in a row that trying again is unlikely to cure. Chance may
/// double them. The first few outlast a server's start.
const FUTILE_WAITS: [Duration; 5] = [
    Duration::from_millis(200),
    Duration::from_secs(1),
    Duration::from_secs(3),
    Duration::from_secs(7),
    Duration::from_secs(30),
];
const LONGEST_RETRY_AFTER: u16 = 600;

pub struct Reconnects {
    request: Request,
    /// Whether the request is the first watch after a list.
    follows_list: bool,
    /// Failures in a row that may end at any moment, and since when.
    outage: Option<(u32, Instant)>,
    /// A server that has just come back refuses requests for a moment. Until when that is expected.
    starting_until: Option<Instant>,
    /// Futile attempts in a row. Watches count on their own, since lists may work between them.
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

/// Whether waiting longer is likely to lose anything.
enum Prospect {
    Fine,
    /// The link or the server may be back at any moment.
    Hopeful(Cause),
    Futile,
}

impl Reconnects {
    pub fn request(&self) -> &Request {
        &self.request
    }

    /// Takes in what became of the request that began then, and returns how long to wait before
    /// the next. `chance` lies between 0 and 1, and keeps nodes from acting in step. The caller
    /// ends the wait early when the credentials, the clock or the routes change.
    pub fn step(
        &mut self,
        began: Instant,
        now: Instant,
        outcome: Result<Outcome, Failure>,
        chance: f64,
    ) -> Duration {
        let request = std::mem::replace(&mut self.request, Request::List);
        let outcome = outcome.map_err(|failure| failure.cause);
        let watched = matches!(request, Request::Watch(_));
        // On a slow link, a version that expires at once may take seconds to be called so.
        let least = if outcome == Ok(Outcome::Expired) { FUTILE_WAITS[4] } else { SETTLED };
        let has_lasted = watched && now - began > least && outcome.is_ok();
        if has_lasted {
            (self.outage, self.failed_watches) = (None, 0);
        } else if !watched && outcome.is_ok() {
            self.failed_others = 0;
        }
        let prospect = match &outcome {
            Err(cause) => self.prospect_after(*cause, watched, now),
            Ok(_) if !watched || has_lasted => Prospect::Fine,
            Ok(Outcome::Expired) if !self.follows_list => Prospect::Fine,
            Ok(Outcome::At(to) | Outcome::Broken(to)) if request != Request::Watch(to.clone()) => {
                Prospect::Hopeful(Cause::Unreachable)
            }
            // It has ended at once, and brought nothing.
            Ok(_) => Prospect::Futile,
        };
        let wait = match prospect {
            Prospect::Fine if matches!(outcome, Ok(Outcome::Broken(_))) => SCATTER.mul_f64(chance),
            Prospect::Fine => Duration::ZERO,
            Prospect::Hopeful(cause) => self.hopeful_wait(cause, now).mul_f64(0.25 + chance * 0.75),
            Prospect::Futile => {
                let count =
                    if watched { &mut self.failed_watches } else { &mut self.failed_others };
                *count += 1;
                FUTILE_WAITS[(*count).min(FUTILE_WAITS.len()) - 1].mul_f64(1.0 + chance)
            }
        };
        let asked_for = match outcome {
            Err(Cause::Status(_, Some(seconds))) => seconds.min(LONGEST_RETRY_AFTER),
            _ => 0,
        };
        self.follows_list = request == Request::List;
        self.request = self.next(request, outcome);
        wait.max(Duration::from_secs(asked_for.into()).mul_f64(1.0 + chance / 2.0))
    }

    fn prospect_after(&mut self, cause: Cause, watched: bool, now: Instant) -> Prospect {
        if cause == Cause::Unreachable && !watched {
            self.failed_watches = 0;
        }
        match cause {
            Cause::Status(429, _) => Prospect::Hopeful(cause),
            // A load balancer answers so for a server that is away.
            Cause::Unreachable | Cause::Status(500.., _) if !watched => {
                self.starting_until = Some(now + LONGEST_HOPEFUL_WAIT + ROLES_LOAD_WITHIN);
                Prospect::Hopeful(cause)
            }
            Cause::Refused | Cause::Forbidden | Cause::Status(500.., _)
                if self.starting_until.is_some_and(|until| now < until) =>
            {
                Prospect::Hopeful(cause)
            }
            _ => Prospect::Futile,
        }
    }

    fn hopeful_wait(&mut self, cause: Cause, now: Instant) -> Duration {
        let (count, since) = self.outage.get_or_insert((0, now));
        *count += 1;
        let longest = match cause {
            // Unlike a connection that fails, an error page costs bytes and comes from a busy server.
            Cause::Status(..) => {
                ((now - *since) / 200).clamp(LONGEST_HOPEFUL_WAIT, 2 * FUTILE_WAITS[4])
            }
            _ => LONGEST_HOPEFUL_WAIT,
        };
        (Duration::from_millis(200) * 2u32.pow((*count).min(10))).min(longest)
    }

    fn next(&self, last: Request, outcome: Result<Outcome, Cause>) -> Request {
        match (last, outcome) {
            (_, Ok(Outcome::Expired)) | (Request::List, Err(_)) => Request::List,
            // While no watch is to be had, a list after each long wait keeps Services following.
            (Request::Watch(_), _) if self.failed_watches >= FUTILE_WAITS.len() => Request::List,
            (_, Ok(Outcome::At(version))) => Request::Watch(version),
            (_, Ok(Outcome::Broken(version))) => Request::Verify(version),
            // Resuming would meet the same event again.
            (_, Err(Cause::BadReply)) => Request::List,
            (same, Err(Cause::Status(429, _))) => same,
            // The server may have lost the very resource, with a downgrade.
            (Request::Verify(_), Err(Cause::Status(..500, _))) => Request::List,
            (Request::Watch(version) | Request::Verify(version), Err(_)) => {
                Request::Verify(version)
            }
        }
    }
}

//! Decides when a watcher lists, watches, resumes and waits. Each kind of object has one such state
//! machine, which its own thread drives.

use std::time::{Duration, Instant};

use model::source::{
    Cause, Failure, HEALTHY_WATCH, Outcome, ROLES_LOAD_WITHIN, Request, Restarts, Server,
};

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
/// After this many watches in a row with a 5xx or no reply, the server is taken to be down.
const FAILURES_OF_AN_OUTAGE: usize = 2;
/// A Node that cannot be watched is read this often. Jitter may add a half.
const POLL_EVERY: Duration = Duration::from_secs(20);
/// The server cuts a reply off after 60 s, so a list that broke off later than this was too slow.
const SLOW_LIST: Duration = Duration::from_secs(55);
/// A gateway may allow less time, so this many lists in a row that broke off were too slow as well.
const CUT_LISTS: usize = 4;
/// Two silences that differ by less than this were ended by the same timer.
const SAME_SILENCE: Duration = Duration::from_millis(500);

pub struct Reconnects {
    request: Request,
    restarts: Restarts,
    /// Whether the request is the first watch after a list.
    follows_list: bool,
    /// Whether a watch has been healthy since the last list. Only then is a restart news.
    has_watched: bool,
    /// If the peer closed the last watch, how long that had been silent.
    closed_after: Option<Duration>,
    /// The number of transient failures in a row, and the time of the first.
    outage: Option<(u32, Instant)>,
    /// Until this time refusals are transient, because a server refuses requests while it starts.
    starting_until: Option<Instant>,
    /// Persistent failures in a row. Watches are counted apart, since lists may work between them.
    failed_watches: usize,
    failed_others: usize,
}

/// How soon the next request is worth sending.
enum Retry {
    AtOnce,
    /// The link or the server may be back at any moment.
    Transient(Cause),
    Persistent,
}

impl Reconnects {
    pub fn new(restarts: Restarts) -> Reconnects {
        Reconnects {
            request: Request::List,
            restarts,
            follows_list: false,
            has_watched: false,
            closed_after: None,
            outage: None,
            starting_until: None,
            failed_watches: 0,
            failed_others: 0,
        }
    }

    /// The request to send now. A watch must be given up once [`Restarts::is_unlisted`].
    pub fn begin(&mut self) -> (&Request, &Restarts) {
        if matches!(self.request, Request::Watch(..)) && self.restarts.is_unlisted() {
            self.request = Request::List;
        }
        if !matches!(self.request, Request::Watch(..)) {
            self.restarts.list_begins();
            self.has_watched = false;
        }
        (&self.request, &self.restarts)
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
        let (outcome, took) = (outcome.map_err(|failure| failure.cause), now - began);
        let request = std::mem::replace(&mut self.request, Request::List);
        let watched = matches!(request, Request::Watch(..));
        let retry = match &request {
            Request::Watch(from, _) => self.retry_after_watch(from, &outcome, took, now),
            _ => self.retry_after_list(&outcome, now),
        };
        let wait = match retry {
            Retry::AtOnce => match outcome {
                Ok(Outcome::Closed(..) | Outcome::Broken(_)) => RECONNECT_JITTER.mul_f64(jitter),
                Ok(Outcome::Polled) => POLL_EVERY.mul_f64(1.0 + jitter / 2.0),
                _ => Duration::ZERO,
            },
            Retry::Transient(cause) => {
                self.transient_backoff(cause, now).mul_f64(0.25 + jitter * 0.75)
            }
            Retry::Persistent => {
                // A failure of the credentials or of TLS would hit a list as well.
                let is_of_watch = watched
                    && matches!(
                        outcome,
                        Ok(_)
                            | Err(Cause::Forbidden
                                | Cause::Status(..)
                                | Cause::Unanswered
                                | Cause::BadReply)
                    );
                let count =
                    if is_of_watch { &mut self.failed_watches } else { &mut self.failed_others };
                *count += 1;
                PERSISTENT_BACKOFF[(*count).min(PERSISTENT_BACKOFF.len()) - 1].mul_f64(1.0 + jitter)
            }
        };
        let asked_for = match outcome {
            Err(Cause::Status(_, Some(seconds))) => seconds.min(MAX_RETRY_AFTER),
            _ => 0,
        };
        self.follows_list = !watched;
        self.request = match (request, outcome) {
            (Request::Watch(from, least), outcome) => self.after_watch(from, least, outcome),
            (_, Ok(Outcome::At(version))) => Request::Watch(version, Server::Other),
            (_, Err(Cause::Truncated)) if took >= SLOW_LIST || self.failed_others >= CUT_LISTS => {
                Request::ListInPages
            }
            (same, _) => same,
        };
        wait.max(Duration::from_secs(asked_for.into()).mul_f64(1.0 + jitter / 2.0))
    }

    fn retry_after_list(&mut self, outcome: &Result<Outcome, Cause>, now: Instant) -> Retry {
        match *outcome {
            Ok(_) => {
                self.failed_others = 0;
                Retry::AtOnce
            }
            // A load balancer answers with 5xx, or not at all, while the server behind it is down.
            Err(cause @ (Cause::Unanswered | Cause::Status(500.., _))) => self.is_away(cause, now),
            Err(cause) => self.retry_after_failure(cause, now),
        }
    }

    fn retry_after_watch(
        &mut self,
        from: &str,
        outcome: &Result<Outcome, Cause>,
        took: Duration,
        now: Instant,
    ) -> Retry {
        // On a slow link, the reply that we must list can take seconds. That is not health.
        let must_list = matches!(outcome, Ok(Outcome::Expired | Outcome::Restarted));
        let least = if must_list { PERSISTENT_BACKOFF[4] } else { HEALTHY_WATCH };
        match outcome {
            Err(cause) => self.retry_after_failure(*cause, now),
            Ok(_) if took > least => {
                (self.failed_watches, self.failed_others) = (0, 0);
                (self.outage, self.has_watched) = (None, true);
                Retry::AtOnce
            }
            Ok(Outcome::Restarted) => Retry::AtOnce,
            Ok(Outcome::Expired) if !self.follows_list => Retry::AtOnce,
            Ok(Outcome::At(to) | Outcome::Closed(to, _) | Outcome::Broken(to)) if to != from => {
                Retry::Transient(Cause::Unreachable)
            }
            // The watch ended at once, and delivered nothing.
            Ok(_) => Retry::Persistent,
        }
    }

    fn retry_after_failure(&mut self, cause: Cause, now: Instant) -> Retry {
        match cause {
            Cause::Unreachable => self.is_away(cause, now),
            Cause::Status(429, _) => Retry::Transient(cause),
            Cause::Refused | Cause::Forbidden | Cause::Status(500.., _)
                if self.starting_until.is_some_and(|until| now < until) =>
            {
                Retry::Transient(cause)
            }
            _ => Retry::Persistent,
        }
    }

    fn is_away(&mut self, cause: Cause, now: Instant) -> Retry {
        self.starting_until = Some(now + MAX_TRANSIENT_BACKOFF + ROLES_LOAD_WITHIN);
        self.failed_watches = 0;
        Retry::Transient(cause)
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

    fn after_watch(
        &mut self,
        from: String,
        least: Server,
        outcome: Result<Outcome, Cause>,
    ) -> Request {
        let may_have_restarted = match outcome {
            Err(Cause::Unanswered | Cause::Status(500.., _)) => {
                self.failed_watches >= FAILURES_OF_AN_OUTAGE
            }
            _ => outcome == Ok(Outcome::Restarted),
        };
        if may_have_restarted && self.has_watched {
            self.restarts.suspect();
        }
        // The list after a close does not change how the balancer treats the next connection.
        let closed_before = self.closed_after.take_if(|_| outcome != Ok(Outcome::Restarted));
        let (version, least) = match outcome {
            Ok(Outcome::At(version)) => (version, Server::Unknown),
            Ok(Outcome::Closed(version, silence)) => {
                self.closed_after = Some(silence);
                // A balancer with a short idle limit may pick another server each time.
                let is_idle_limit =
                    closed_before.is_some_and(|it| it.abs_diff(silence) < SAME_SILENCE);
                (version, if is_idle_limit { Server::Other } else { Server::Unknown })
            }
            Ok(Outcome::Broken(version)) => (version, Server::Same),
            // A resumed watch would deliver an unreadable event again.
            Ok(Outcome::Expired | Outcome::Restarted | Outcome::Polled) | Err(Cause::BadReply) => {
                return Request::List;
            }
            Err(Cause::Status(429, _)) => (from, least.max(Server::Unknown)),
            Err(_) => (from, Server::Same),
        };
        // While watches keep failing, a list after each long wait keeps the objects up to date.
        let keeps_failing = self.failed_watches >= PERSISTENT_BACKOFF.len();
        // Without a version, a watch cannot deliver what has happened since the last one.
        if may_have_restarted || keeps_failing || version.is_empty() {
            Request::List
        } else {
            Request::Watch(version, least)
        }
    }
}

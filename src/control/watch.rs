//! When a watcher lists, watches, resumes and waits. Each kind of object has one such machine,
//! which is driven by a thread of its own.

use std::time::{Duration, Instant};

use crate::api::watch::{Outcome, Request};
use crate::api::{Cause, Failure};

/// A watch that lasted this long was healthy, whatever ended it.
const SETTLED: Duration = Duration::from_secs(1);

pub struct Reconnects {
    request: Request,
    /// In a row.
    setbacks: u32,
}

impl Default for Reconnects {
    fn default() -> Self {
        Reconnects { request: Request::List, setbacks: 0 }
    }
}

impl Reconnects {
    pub fn request(&self) -> &Request {
        &self.request
    }

    /// Takes in what became of the request that began then, and returns how long to wait before
    /// the next. `chance` lies between 0 and 1, and keeps nodes from acting in step.
    pub fn step(
        &mut self,
        began: Instant,
        now: Instant,
        outcome: Result<Outcome, Failure>,
        chance: f64,
    ) -> Duration {
        let (watched, is_brief) =
            (matches!(self.request, Request::Watch(_)), now - began <= SETTLED);
        if watched && !is_brief {
            self.setbacks = 0;
        }
        let setback = match outcome {
            Ok(outcome) => {
                self.request = match outcome {
                    Outcome::At(version) => Request::Watch(version),
                    Outcome::Broken(version) => Request::Verify(version),
                    Outcome::Expired => Request::List,
                };
                // A server that ends every watch at once must not be hammered.
                (watched && is_brief).then_some(Cause::Unreachable)
            }
            Err(failure) => {
                // After any other failure the server may be a restored copy, whose versions mean
                // something else.
                if !matches!(failure.cause, Cause::Status(429, _)) {
                    self.request = Request::List;
                }
                Some(failure.cause)
            }
        };
        let Some(cause) = setback else { return Duration::ZERO };
        self.setbacks += 1;
        backoff(cause, self.setbacks - 1).mul_f64(0.5 + chance / 2.0)
    }
}

/// The longest wait after `setbacks` earlier ones in a row.
fn backoff(cause: Cause, setbacks: u32) -> Duration {
    let doubled = Duration::from_millis(200) * 2u32.pow(setbacks.min(8));
    match cause {
        // Doubled, since jitter may halve it.
        Cause::Status(429, Some(seconds)) => {
            Duration::from_secs(2 * u64::from(seconds.clamp(1, 30)))
        }
        // Each try may download a whole list, perhaps over a metered link.
        Cause::BadReply | Cause::Status(429, None) => doubled.min(Duration::from_secs(10)),
        _ => doubled.min(Duration::from_secs(2)),
    }
}

//! Logs how the problems change. Each is logged when it starts, again with a count while it recurs,
//! and once more when it ends.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use control::{Problem, Reason};
use log::Level;
use strum::IntoEnumIterator;

const FIRST_REMINDER: Duration = Duration::from_secs(30);
const LONGEST_SILENCE: Duration = Duration::from_secs(3600);
/// How many different wordings of a recurring failure are logged, before only counts are.
const MAX_WORDINGS: usize = 6;
/// How many problems of one reason are logged when they start or end together.
const MAX_LOGGED: usize = 20;

#[derive(Default)]
pub struct Problems {
    /// By reason and subject.
    current: BTreeMap<(Reason, String), Known>,
    /// New problems, for the daemon to post as events on the Node.
    pub unposted: Vec<(Reason, String)>,
}

struct Known {
    message: String,
    attempts: u32,
    /// The messages that have been logged for a recurring failure, without their digits.
    wordings: Vec<String>,
    logged_at: Instant,
    silence: Duration,
}

impl Problems {
    /// Makes these the only problems.
    pub fn update(&mut self, problems: Vec<Problem>) {
        let (mut ended, mut started) = (std::mem::take(&mut self.current), BTreeMap::new());
        for Problem { reason, subject, message, attempts } in problems {
            let key = (reason, subject);
            let mut known = ended.remove(&key).unwrap_or_else(Known::new);
            if known.is_news_after(message, attempts) && counts_up(&mut started, reason) {
                let level = if reason == Reason::SyncFailing { Level::Error } else { Level::Warn };
                log::log!(level, "{}", known.message);
                self.unposted
                    .extend(reason.deserves_event().then(|| (reason, known.message.clone())));
            }
            self.current.insert(key, known);
        }
        for (reason, count) in started.into_iter().filter(|(_, count)| *count > MAX_LOGGED) {
            log::warn!("and {} more problems of the kind {reason}", count - MAX_LOGGED);
        }
        let mut recovered = BTreeMap::new();
        for ((reason, subject), Known { attempts, .. }) in ended {
            match attempts {
                _ if !counts_up(&mut recovered, reason) => {}
                0 => log::info!("recovered: {subject} is no longer a problem ({reason})"),
                _ => {
                    log::info!("recovered: {subject} works again, after {attempts} failed attempts")
                }
            }
        }
    }

    pub fn counts(&self) -> impl Iterator<Item = (Reason, usize)> {
        let count = |reason| self.messages().filter(|(of, _)| *of == reason).count();
        Reason::iter().map(move |reason| (reason, count(reason)))
    }

    pub fn messages(&self) -> impl Iterator<Item = (Reason, &str)> {
        self.current.iter().map(|((reason, _), known)| (*reason, known.message.as_str()))
    }
}

/// Counts one more problem of this reason, and says whether it is still worth a line.
fn counts_up(counts: &mut BTreeMap<Reason, usize>, reason: Reason) -> bool {
    let count = counts.entry(reason).or_default();
    *count += 1;
    *count <= MAX_LOGGED
}

impl Known {
    fn new() -> Known {
        let (message, attempts, wordings) = Default::default();
        Known { message, attempts, wordings, logged_at: Instant::now(), silence: FIRST_REMINDER }
    }

    /// Takes in the problem as it is now, and says whether that is to be announced. A failure that
    /// only recurs gets a reminder in the log instead.
    fn is_news_after(&mut self, message: String, attempts: u32) -> bool {
        if (&message, attempts) == (&self.message, self.attempts) {
            return false;
        }
        (self.message, self.attempts) = (message, attempts);
        // Times and line numbers vary between repeats of the same error.
        let wording = self.message.replace(|character: char| character.is_ascii_digit(), "");
        if attempts == 0 {
            return true;
        } else if self.wordings.len() < MAX_WORDINGS && !self.wordings.contains(&wording) {
            self.wordings.push(wording);
            return true;
        }
        if self.logged_at.elapsed() >= self.silence {
            log::warn!("{} (repeated {attempts} times)", self.message);
            (self.logged_at, self.silence) =
                (Instant::now(), LONGEST_SILENCE.min(self.silence * 2));
        }
        false
    }
}

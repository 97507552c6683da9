//! What is wrong now. Each problem is logged when it starts, again with a count while it recurs,
//! and once more when it ends.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use control::Reason;

const FIRST_REMINDER: Duration = Duration::from_secs(30);
const LONGEST_SILENCE: Duration = Duration::from_secs(3600);
/// How many different wordings of one problem are logged at once, before only counts are.
const MAX_WORDINGS: usize = 6;
/// How many new problems of one reason are logged at a time.
const MAX_LOGGED: usize = 20;

struct Problem {
    message: String,
    count: u64,
    wordings: Vec<String>,
    logged_at: Instant,
    silence: Duration,
}

#[derive(Default)]
pub struct Problems {
    standing: BTreeMap<Reason, BTreeMap<String, Problem>>,
    /// New problems, for the daemon to post as events on the Node.
    pub unposted: Vec<(Reason, String)>,
}

impl Problems {
    /// Notes one more failure of something that is being retried.
    pub fn fail(&mut self, reason: Reason, subject: &str, message: impl ToString) {
        let message = message.to_string();
        let problem = self.standing.entry(reason).or_default().entry(subject.to_owned());
        let problem = problem.or_insert_with(|| Problem::new(&message));
        problem.count += 1;
        // Times and line numbers vary between repeats of the same error.
        let wording = message.replace(|character: char| character.is_ascii_digit(), "");
        if problem.wordings.len() < MAX_WORDINGS && !problem.wordings.contains(&wording) {
            problem.wordings.push(wording);
            log::log!(
                if reason == Reason::SyncFailing { log::Level::Error } else { log::Level::Warn },
                "{message}"
            );
            self.unposted.extend(reason.deserves_event().then(|| (reason, message.clone())));
        } else if problem.logged_at.elapsed() >= problem.silence {
            log::warn!("{message} (repeated {} times)", problem.count);
            (problem.logged_at, problem.silence) =
                (Instant::now(), LONGEST_SILENCE.min(problem.silence * 2));
        }
        problem.message = message;
    }

    /// Ends a problem noted by [`Problems::fail`], if there is one.
    pub fn recover(&mut self, reason: Reason, subject: &str) {
        if let Some(problem) = self.standing.get_mut(&reason).and_then(|all| all.remove(subject)) {
            log::info!("recovered: {subject} works again, after {} failed attempts", problem.count);
        }
    }

    /// Makes `current`, pairs of subject and message, the only problems of this reason.
    pub fn set(&mut self, reason: Reason, current: impl IntoIterator<Item = (String, String)>) {
        let mut old = self.standing.remove(&reason).unwrap_or_default();
        let (mut standing, mut new) = (BTreeMap::new(), 0);
        for (subject, message) in current {
            if old.remove(&subject).is_none_or(|problem| problem.message != message) {
                new += 1;
                if new <= MAX_LOGGED {
                    log::warn!("{message}");
                    self.unposted
                        .extend(reason.deserves_event().then(|| (reason, message.clone())));
                }
            }
            standing.insert(subject, Problem::new(&message));
        }
        if new > MAX_LOGGED {
            log::warn!("and {} more problems of the kind {}", new - MAX_LOGGED, reason.name());
        }
        for subject in old.keys().take(MAX_LOGGED) {
            log::info!("recovered: {subject} is no longer a problem ({})", reason.name());
        }
        self.standing.insert(reason, standing);
    }

    pub fn count(&self, reason: Reason) -> usize {
        self.standing.get(&reason).map_or(0, BTreeMap::len)
    }

    pub fn counts(&self) -> impl Iterator<Item = (Reason, usize)> {
        Reason::ALL.iter().map(|reason| (*reason, self.count(*reason)))
    }

    pub fn messages(&self) -> impl Iterator<Item = (Reason, &str)> {
        self.standing
            .iter()
            .flat_map(|(reason, all)| all.values().map(|p| (*reason, p.message.as_str())))
    }
}

impl Problem {
    fn new(message: &str) -> Problem {
        let (message, logged_at) = (message.to_owned(), Instant::now());
        Problem { message, count: 0, wordings: Vec::new(), logged_at, silence: FIRST_REMINDER }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_problem_is_announced_once_until_it_changes_or_returns() {
        let mut problems = Problems::default();
        for message in ["line 27 failed", "line 28 failed", "lock held"] {
            problems.fail(Reason::SyncFailing, "rules", message);
        }
        problems.recover(Reason::SyncFailing, "rules");
        assert_eq!(problems.count(Reason::SyncFailing), 0);
        problems.fail(Reason::SyncFailing, "rules", "lock held");
        for _ in 0..2 {
            problems.set(Reason::NodeMissing, [("Node".into(), "no Node".into())]);
        }
        let announced: Vec<_> =
            problems.unposted.iter().map(|(_, message)| message.as_str()).collect();
        assert_eq!(announced, ["line 27 failed", "lock held", "lock held", "no Node"]);
    }
}

//! The restore and save tools of one backend and family.

use std::cell::Cell;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::rules::{Edit, Listing};
use super::{fingerprint, lock};
use crate::config::Backend;
use crate::host::process::{Input, Job};
use crate::net::Family;

/// How long one attempt waits for the xtables lock. The caller then tries again.
const LOCK_WAIT_SECONDS: &str = "2";
const LOCK_WAIT: Duration = Duration::from_secs(2);
/// A child is taken to hang after this long, unless this board has shown that it needs longer.
const LEAST_PATIENCE: Duration = Duration::from_secs(10);
const MOST_PATIENCE: Duration = Duration::from_secs(5 * 60);

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("another program holds the xtables lock (/run/xtables.lock); waiting for it")]
    Locked,
    #[error("no permission to use iptables; run as root, with CAP_NET_ADMIN and CAP_NET_RAW")]
    NoPermission,
    /// The tool could not start, or hung.
    #[error("{0}")]
    Broken(String),
    /// The tool or the kernel turned the rules down.
    #[error("{0}")]
    Refused(String),
}

#[derive(Debug)]
pub struct Iptables {
    pub backend: Backend,
    pub family: Family,
    pub restore: PathBuf,
    pub save: PathBuf,
    /// `None` before 1.6.2, whose restore knows neither `--version` nor `--wait`.
    pub version: Option<[u32; 3]>,
    patience: Cell<Duration>,
}

impl Iptables {
    /// Asks `restore` for its version, which also tells the backend where its name does not.
    pub(super) async fn identify(
        family: Family,
        backend: Option<Backend>,
        restore: PathBuf,
        save: PathBuf,
    ) -> Iptables {
        let mut banner = String::new();
        let job = Job {
            program: &restore,
            arguments: &["--version"],
            input: Input::NONE,
            deadline: LEAST_PATIENCE,
            isolated: false,
        };
        let _unknown_means_old = job.run(&mut |line| banner += line).await;
        let stated = if banner.contains("nf_tables") { Backend::Nft } else { Backend::Legacy };
        let (backend, version) = (backend.unwrap_or(stated), parse_version(&banner));
        Iptables { backend, family, restore, save, version, patience: LEAST_PATIENCE.into() }
    }

    pub fn describe(&self) -> String {
        let version =
            self.version.map_or("before 1.6.2".into(), |[a, b, c]| format!("{a}.{b}.{c}"));
        format!("{} ({version})", self.restore.display())
    }

    /// iptables-nft before 1.8.4 has faults that we avoid, but that hurt other programs.
    pub fn is_early_nft(&self) -> bool {
        self.backend == Backend::Nft && self.version.is_some_and(|version| version < [1, 8, 4])
    }

    pub async fn apply(&self, edits: &[Edit]) -> Result<(), Error> {
        let may_list = self.backend == Backend::Nft && self.version >= Some([1, 8, 5]);
        self.feed(Input::Edits { edits, may_list }, false).await
    }

    pub async fn restore(&self, text: &str) -> Result<(), Error> {
        self.feed(Input::Text(text), false).await
    }

    /// Runs a text that undoes itself, out of the host's sight if possible.
    pub async fn try_out(&self, text: &str) -> Result<(), Error> {
        self.feed(Input::Text(text), true).await
    }

    async fn feed(&self, input: Input<'_>, isolated: bool) -> Result<(), Error> {
        log::trace!("{} <<< {}", self.restore.display(), input.pieces().collect::<String>());
        let mut _lock = None;
        let arguments: &[&str] = match (self.backend, self.version) {
            (Backend::Nft, _) => &["--noflush"],
            (Backend::Legacy, Some(version)) if version >= [1, 8, 8] => {
                &["-w", LOCK_WAIT_SECONDS, "--noflush"]
            }
            // These look at the lock only once a second, unless told otherwise.
            (Backend::Legacy, Some(version)) if version >= [1, 6, 2] => {
                &["-w", LOCK_WAIT_SECONDS, "-W", "100000", "--noflush"]
            }
            (Backend::Legacy, _) => {
                let held = lock::acquire(LOCK_WAIT).await.map_err(|error| match error.kind() {
                    io::ErrorKind::PermissionDenied => Error::NoPermission,
                    _ => Error::Broken(format!("cannot take the xtables lock: {error}")),
                })?;
                _lock = Some(held.ok_or(Error::Locked)?);
                &["--noflush"]
            }
        };
        self.run(&self.restore, arguments, input, isolated, &mut |_| {}).await
    }

    pub async fn list(&self) -> Result<Listing, Error> {
        let mut listing = Listing::default();
        self.save(&[], &mut |line| listing.read_line(line)).await?;
        Ok(listing)
    }

    /// Prints all existing tables. Naming one with `-t` would create it.
    pub async fn save(
        &self,
        arguments: &[&str],
        each_line: &mut dyn FnMut(&str),
    ) -> Result<(), Error> {
        if fingerprint::is_untouched(self.backend, self.family) {
            return Ok(());
        }
        self.run(&self.save, arguments, Input::NONE, false, each_line).await.map_err(|error| {
            match error {
                Error::Refused(message) => Error::Broken(message),
                other => other,
            }
        })
    }

    async fn run(
        &self,
        program: &Path,
        arguments: &[&str],
        input: Input<'_>,
        isolated: bool,
        each_line: &mut dyn FnMut(&str),
    ) -> Result<(), Error> {
        // A slow board may need this for each rule: about 20 s for a thousand Services.
        let deadline = self.patience.get() + Duration::from_millis(3) * input.rule_count() as u32;
        // A trial may have the kernel load a dozen modules from an SD card.
        let deadline = if isolated { deadline + 2 * LEAST_PATIENCE } else { deadline };
        let started = Instant::now();
        let exit = Job { program, arguments, input, deadline, isolated }.run(each_line).await;
        let timed_out = exit.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::TimedOut);
        let needed = started.elapsed() * if timed_out { 2 } else { 4 };
        self.patience
            .set(needed.max(self.patience.get() * 3 / 4).clamp(LEAST_PATIENCE, MOST_PATIENCE));
        let program = program.display();
        match exit {
            Ok(exit) if exit.succeeded => Ok(()),
            Ok(exit) => Err(classify(&exit.message, &input.pieces().collect::<String>())
                .unwrap_or_else(|said| Error::Refused(format!("{program}: {said}")))),
            Err(_) if timed_out => {
                Err(Error::Broken(format!("{program} hung for {deadline:.0?} and was killed")))
            }
            Err(error) => Err(Error::Broken(format!("cannot run {program}: {error}"))),
        }
    }
}

/// The exit code does not tell: on nft a missing module gives 4, like a held lock on legacy.
/// A refusal comes back as its message, with the line at fault quoted.
fn classify(message: &str, input: &str) -> Result<Error, String> {
    if message.contains("holding the xtables lock") && !message.contains("line") {
        return Ok(Error::Locked);
    }
    if message.contains("Permission denied") || message.contains("must be root") {
        return Ok(Error::NoPermission);
    }
    let number_after = |at: usize| {
        let digits = message[at..]
            .trim_start_matches([':', ' '])
            .split(|c: char| !c.is_ascii_digit())
            .next();
        digits?.parse::<usize>().ok()?.checked_sub(1)
    };
    let number = message.match_indices("line").find_map(|(at, word)| number_after(at + word.len()));
    let table =
        |number| input.lines().take(number).filter_map(|line| line.strip_prefix('*')).last();
    Err(match number.and_then(|number| Some((input.lines().nth(number)?, table(number)))) {
        Some(("COMMIT", Some(table))) => format!("{message} (the COMMIT of table {table})"),
        Some((line, _)) => format!("{message} (at `{line}`)"),
        None => message.to_owned(),
    })
}

fn parse_version(banner: &str) -> Option<[u32; 3]> {
    let mut numbers = banner.split_once(" v")?.1.split(|c: char| !c.is_ascii_digit());
    let mut next = || numbers.next()?.parse().ok();
    Some([next()?, next()?, next()?])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_are_told_apart_by_their_words() {
        let input = "*nat\n:T - [0:0]\n-A T -m recent\nCOMMIT\n";
        let refused = |message| classify(message, input).unwrap_err();
        assert!(refused("iptables-restore: line 4 failed").ends_with("(the COMMIT of table nat)"));
        assert!(
            refused("line 3: RULE_APPEND failed (No such file)").ends_with("(at `-A T -m recent`)")
        );
        assert!(
            refused("unknown option; Error occurred at line: 3").ends_with("(at `-A T -m recent`)")
        );
        assert_eq!(refused("line 99 failed"), "line 99 failed");
        let locked = "Another app is currently holding the xtables lock. Stopped waiting after 2s.";
        assert_eq!(classify(locked, input), Ok(Error::Locked));
        assert_eq!(parse_version("iptables-restore v1.8.10 (nf_tables)"), Some([1, 8, 10]));
    }
}

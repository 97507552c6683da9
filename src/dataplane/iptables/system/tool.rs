//! The restore and save programs of one backend and family.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use model::firewall::{Description, Fault, Tables};
use model::net::Family;
use model::settings::Backend;
use rules::iptables::trial::Trial;

use super::{failure, lock, nft};
use crate::host::process::{self, Job};

/// A child counts as hung after sleeping for the idle limit, or after running for the timeout. Both
/// grow on a host that has shown that it needs longer.
const MIN_IDLE_LIMIT: Duration = Duration::from_secs(3);
const MIN_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_TIMEOUT: Duration = Duration::from_secs(5 * 60);
/// A slow board may need this for each rule: about 20 s for a thousand Services.
const TIME_PER_RULE: Duration = Duration::from_millis(3);
/// A trial may make the kernel load a dozen modules from an SD card.
const TRIAL_ALLOWANCE: Duration = Duration::from_secs(20);

/// Generates restore text. It is generated again to quote a rejected line, so it need not be kept.
pub(super) type Text<'a> = &'a dyn Fn() -> Box<dyn Iterator<Item = String> + 'a>;

pub(super) struct Tool {
    pub tables: Tables,
    restore: PathBuf,
    save: PathBuf,
    /// `None` before 1.6.2, whose restore knows neither `--version` nor `--wait`.
    pub version: Option<[u32; 3]>,
    timeout: Cell<Duration>,
    idle_limit: Cell<Duration>,
}

/// The options of one run of a tool.
#[derive(Clone, Copy, Default)]
struct Run<'a> {
    arguments: &'a [&'a str],
    extra_work: Duration,
    extra_sleep: Duration,
    isolated: bool,
}

impl Tool {
    /// Asks `restore` for its version, which also shows the backend if the program's name does not.
    pub async fn identify(
        family: Family,
        named: Option<Backend>,
        restore: PathBuf,
        save: PathBuf,
    ) -> Result<Tool, Fault> {
        let mut tool = Tool {
            tables: Tables { backend: Backend::Legacy, family },
            restore,
            save,
            version: None,
            timeout: MIN_TIMEOUT.into(),
            idle_limit: MIN_IDLE_LIMIT.into(),
        };
        let mut banner = String::new();
        let run = Run { arguments: &["--version"], extra_sleep: MIN_TIMEOUT, ..Run::default() };
        match tool.run(&tool.restore, run, &no_text, &mut |line| banner += line).await {
            // Old versions object to the flag, in one way or another.
            Ok(()) | Err(Fault::Rejected(_) | Fault::NoPermission) => {}
            Err(fault) => return Err(fault),
        }
        let stated = if banner.contains("nf_tables") { Backend::Nft } else { Backend::Legacy };
        (tool.tables.backend, tool.version) = (named.unwrap_or(stated), parse_version(&banner));
        Ok(tool)
    }

    pub fn describe(&self) -> Description {
        let version =
            self.version.map_or("before 1.6.2".into(), |[a, b, c]| format!("{a}.{b}.{c}"));
        let is_early_nft = self.tables.backend == Backend::Nft
            && self.version.is_some_and(|version| version < [1, 8, 4]);
        Description {
            tool: format!("{} ({version})", self.restore.display()),
            caveat: is_early_nft.then_some(
                "with iptables-nft before 1.8.4, duplicates of other programs' rules can pile up; upgrade iptables, or use the legacy backend",
            ),
        }
    }

    pub fn command(&self) -> String {
        let name = self.restore.file_name().unwrap_or_default().to_string_lossy();
        name.trim_end_matches("-restore").to_owned()
    }

    pub async fn restore(&self, text: Text<'_>, rules: usize) -> Result<(), Fault> {
        self.feed(text, Run { extra_work: TIME_PER_RULE * rules as u32, ..Run::default() }).await
    }

    /// Runs a trial, in a throwaway network namespace if `isolated`.
    pub async fn try_out(&self, trial: &Trial, isolated: bool) -> Result<(), Fault> {
        // Setting a policy registers the hook without adding a rule. Old versions cannot safely
        // delete a rule in the run that added it: 1.8.4 fails, and 1.8.2 flushes the chain.
        let makes_hook =
            trial.needs_nat_hook && (isolated || !nft::has_nat_hook(self.tables.family)?);
        let hook = if makes_hook { "*nat\n-P OUTPUT ACCEPT\nCOMMIT\n" } else { "" };
        let extra_work = TRIAL_ALLOWANCE + TIME_PER_RULE * trial.text.lines().count() as u32;
        let run = Run { extra_work, isolated, ..Run::default() };
        let outcome = self.feed(&|| Box::new([trial.text.clone() + hook].into_iter()), run).await;
        if !isolated && matches!(outcome, Err(Fault::Aborted { .. } | Fault::Failed { .. })) {
            let _best_effort = self.feed(&|| Box::new([trial.undo.clone()].into_iter()), run).await;
        }
        outcome
    }

    /// Runs the restore tool with no input and generous limits. If the tool is slow to start and
    /// not stuck, this raises the limits to what it needs.
    pub async fn measure_startup(&self) -> Result<(), Fault> {
        let (extra_work, extra_sleep) = (TRIAL_ALLOWANCE, TRIAL_ALLOWANCE);
        let run = Run { arguments: &["--noflush"], extra_work, extra_sleep, isolated: false };
        self.run(&self.restore, run, &no_text, &mut |_| {}).await
    }

    async fn feed(&self, text: Text<'_>, run: Run<'_>) -> Result<(), Fault> {
        log::trace!("{} <<< {}", self.restore.display(), text().collect::<String>());
        let wait = lock::WAIT.as_secs().to_string();
        let (_turn, _lock);
        let arguments: &[&str] = match (self.tables.backend, self.version) {
            (Backend::Nft, _) => &["--noflush"],
            (Backend::Legacy, Some(version)) if version >= [1, 6, 2] => {
                _turn = lock::wait_in_queue().await;
                match version < [1, 8, 8] {
                    // Without `-W`, these versions try the lock only once a second.
                    true => &["-w", &wait, "-W", "100000", "--noflush"],
                    false => &["-w", &wait, "--noflush"],
                }
            }
            // No one else uses a throwaway namespace's tables, and callers of iptables 1.6 fail on
            // a held lock.
            (Backend::Legacy, _) if run.isolated => &["--noflush"],
            (Backend::Legacy, _) => {
                _lock = lock::acquire().await?;
                &["--noflush"]
            }
        };
        self.run(&self.restore, Run { arguments, ..run }, text, &mut |_| {}).await
    }

    /// Prints all existing tables. Naming one with `-t` would create it.
    pub async fn save(
        &self,
        with_counters: bool,
        each_line: &mut dyn FnMut(&str),
    ) -> Result<(), Fault> {
        let arguments: &[&str] = if with_counters { &["--counters"] } else { &[] };
        match self.run(&self.save, Run { arguments, ..Run::default() }, &no_text, each_line).await {
            Err(Fault::Rejected(rejection)) => {
                Err(Fault::Failed { program: self.save.clone(), said: rejection.said })
            }
            outcome => outcome,
        }
    }

    async fn run(
        &self,
        program: &Path,
        run: Run<'_>,
        text: Text<'_>,
        each_line: &mut dyn FnMut(&str),
    ) -> Result<(), Fault> {
        let job = Job {
            program,
            arguments: run.arguments,
            deadline: self.timeout.get() + run.extra_work,
            idle_limit: self.idle_limit.get() + run.extra_sleep,
            isolated: run.isolated,
        };
        let started = Instant::now();
        let exit = job.run(&mut text(), each_line).await;
        let (took, program) = (started.elapsed(), program.to_owned());
        let adapt = |limit: &Cell<Duration>, needed: Duration, least| {
            limit.set(needed.max(limit.get() * 3 / 4).clamp(least, MAX_TIMEOUT));
        };
        match exit {
            Ok(exit) if exit.status.success() => {
                adapt(&self.timeout, took * 4, MIN_TIMEOUT);
                // Only a run that was allowed extra sleep can raise the idle limit.
                adapt(&self.idle_limit, job.idle_limit.min(took * 5 / 4), MIN_IDLE_LIMIT);
                Ok(())
            }
            Ok(exit) => Err(failure::classify(program, &exit, || text().collect())),
            Err(process::Error::Overdue) => {
                adapt(&self.timeout, took * 2, MIN_TIMEOUT);
                Err(Fault::Hung { program, after: took })
            }
            Err(process::Error::Idle) => Err(Fault::Hung { program, after: took }),
            Err(error) => Err(Fault::CannotRun { program, cause: error.to_string() }),
        }
    }
}

fn no_text<'a>() -> Box<dyn Iterator<Item = String> + 'a> {
    Box::new(std::iter::empty())
}

fn parse_version(banner: &str) -> Option<[u32; 3]> {
    let mut numbers = banner.split_once(" v")?.1.split(|c: char| !c.is_ascii_digit());
    let mut next = || numbers.next()?.parse().ok();
    Some([next()?, next()?, next()?])
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_version_is_read_from_the_banner() {
        assert_eq!(super::parse_version("iptables-restore v1.8.10 (nf_tables)"), Some([1, 8, 10]));
        assert_eq!(super::parse_version(""), None);
    }
}

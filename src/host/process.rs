//! Runs a child with a deadline, without blocking the runtime.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::process::{Child, Command};

use super::sys;

const MAX_ERROR_BYTES: u64 = 4096;
const MAX_LINE_BYTES: u64 = 64 * 1024;
const POLL_INTERVAL: Duration = Duration::from_millis(500);

const FALLBACK_DIRS: [&str; 6] = [
    "/usr/local/sbin",
    "/usr/sbin",
    "/sbin",
    "/var/lib/rancher/k3s/data/current/bin/aux",
    "/var/lib/rancher/k3s/data/current/bin",
    "/var/lib/k0s/bin",
];

pub fn search_path() -> Vec<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    // As root we do not run what happens to lie in the working directory.
    let on_path = std::env::split_paths(&path).filter(|dir| dir.is_absolute());
    on_path.chain(FALLBACK_DIRS.map(PathBuf::from)).collect()
}

pub fn find_program(name: &str) -> Option<PathBuf> {
    search_path().into_iter().map(|dir| dir.join(name)).find(|path| is_executable(path))
}

pub fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|facts| facts.is_file() && facts.permissions().mode() & 0o111 != 0)
}

pub struct Job<'a> {
    pub program: &'a Path,
    pub arguments: &'a [&'a str],
    pub deadline: Duration,
    /// How long it may sleep without using the CPU. On a slow board a child is busy, not idle, so
    /// this limit can be short.
    pub idle_limit: Duration,
    /// Run it in a throwaway network namespace.
    pub isolated: bool,
}

pub struct Exit {
    pub status: ExitStatus,
    /// What it wrote to standard error, on one line, or else how it ended.
    pub message: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the process was idle and made no progress")]
    Idle,
    #[error("it did not finish in time")]
    Overdue,
}

/// Kills the whole process group if the child is abandoned: at its deadline, or on SIGTERM.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.id().into_iter().for_each(sys::kill_group);
    }
}

impl Job<'_> {
    /// Feeds it `input`, and hands each line of its output to `each_line`.
    pub async fn run(
        &self,
        input: &mut dyn Iterator<Item = String>,
        each_line: &mut dyn FnMut(&str),
    ) -> Result<Exit, Error> {
        let mut command = Command::new(self.program);
        command.args(self.arguments).env("LC_ALL", "C").process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        if self.isolated {
            sys::isolate(&mut command);
        }
        let mut child = Running(command.spawn()?);
        let group = child.0.id().unwrap_or_default();
        let (Some(stdin), Some(stdout), Some(mut stderr)) =
            (child.0.stdin.take(), child.0.stdout.take(), child.0.stderr.take())
        else {
            return Err(Error::Io(io::ErrorKind::BrokenPipe.into()));
        };
        let feed = async move {
            let mut stdin = BufWriter::new(stdin);
            for piece in input {
                stdin.write_all(piece.as_bytes()).await?;
            }
            stdin.flush().await
        };
        // A child that stops reading has failed, and says why on standard error.
        let feed = async { feed.await.or(io::Result::Ok(())) };
        let read = async {
            let (mut stdout, mut line) = (BufReader::new(stdout), Vec::new());
            while (&mut stdout).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await? > 0 {
                each_line(&String::from_utf8_lossy(line.trim_ascii_end()));
                line.clear();
            }
            Ok(())
        };
        let errors = async {
            let mut text = Vec::new();
            (&mut stderr).take(MAX_ERROR_BYTES).read_to_end(&mut text).await?;
            tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await?;
            Ok(text)
        };
        let all = async {
            let ((), (), text) = tokio::try_join!(feed, read, errors)?;
            io::Result::Ok((text, child.0.wait().await?))
        };
        let (text, status) = tokio::select! {
            biased;
            finished = all => finished?,
            error = self.watchdog(group) => return Err(error),
        };
        let text = String::from_utf8_lossy(&text);
        let is_useful = |line: &&str| !line.is_empty() && !line.starts_with("Try `");
        let message = text.lines().map(str::trim).filter(is_useful).collect::<Vec<_>>().join("; ");
        Ok(Exit { status, message: if message.is_empty() { status.to_string() } else { message } })
    }

    /// Returns once the child has passed one of its limits. Both are counted in polls and not by
    /// the clock, because the child waits for its input while this thread is busy with other work.
    async fn watchdog(&self, group: u32) -> Error {
        let (mut running, mut idle, mut last_ticks) = (Duration::ZERO, Duration::ZERO, None);
        while running < self.deadline && idle < self.idle_limit {
            tokio::time::sleep(POLL_INTERVAL).await;
            let ticks = ticks_while_asleep(group);
            let has_worked = ticks.is_none() || (last_ticks.is_some() && last_ticks != ticks);
            idle = if has_worked { Duration::ZERO } else { idle + POLL_INTERVAL };
            (running, last_ticks) = (running + POLL_INTERVAL, ticks);
        }
        if running < self.deadline { Error::Idle } else { Error::Overdue }
    }
}

/// The CPU time of a process group, or `None` if any of it is awake or it cannot be seen.
fn ticks_while_asleep(group: u32) -> Option<u64> {
    // The state, the group and the ticks, which follow the name in proc(5).
    let read = |pid: &str| {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let fields: Vec<&str> = stat.rsplit(") ").next()?.split(' ').collect();
        let ticks = fields.get(11..13)?.iter().filter_map(|field| field.parse::<u64>().ok()).sum();
        Some((!["R", "D"].contains(&fields[0]), fields[2].parse::<u32>().ok()?, ticks))
    };
    // If the group's leader is awake, as it nearly always is, /proc need not be searched.
    read(&group.to_string()).filter(|(is_asleep, ..)| *is_asleep)?;
    let processes = std::fs::read_dir("/proc").ok()?.flatten();
    let stats = processes.filter_map(|entry| read(entry.file_name().to_str()?));
    let members = stats.filter(|(_, of, _): &(bool, u32, u64)| *of == group);
    members.map(|(is_asleep, _, ticks)| is_asleep.then_some(ticks)).sum()
}

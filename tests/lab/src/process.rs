//! Commands and background processes.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::sys;

#[derive(Debug)]
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

pub fn run(command: &mut Command) -> Output {
    let output = command
        .stdin(Stdio::null())
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Output {
        code: output.status.code().unwrap_or(-1),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

/// Runs a shell script that must succeed, and returns what it printed.
#[track_caller]
pub fn sh(script: &str) -> String {
    let output = run(Command::new("sh").args(["-ec", script]).env("PATH", crate::proxy::path()));
    assert_eq!(output.code, 0, "{script}\n{}{}", output.stdout, output.stderr);
    output.stdout
}

pub fn tail(log: &Path, count: usize) -> String {
    let text = String::from_utf8_lossy(&std::fs::read(log).unwrap_or_default()).into_owned();
    let lines: Vec<&str> = text.lines().collect();
    lines[lines.len().saturating_sub(count)..].join("\n")
}

/// A process that writes to a log, and is killed when dropped.
pub struct Process {
    child: Child,
    pub log_path: PathBuf,
}

impl Process {
    pub fn start(command: &mut Command, name: &str) -> Process {
        let unused = |number| {
            Some(PathBuf::from(format!("{}/{name}-{number}.log", crate::DIR)))
                .filter(|p| !p.exists())
        };
        let log_path = (1..).find_map(unused).expect("a free name");
        let log = File::create(&log_path).expect("a log file");
        sys::die_with_this_thread(command);
        command.stdin(Stdio::null()).stdout(log.try_clone().expect("a descriptor")).stderr(log);
        Process {
            child: command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")),
            log_path,
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        tail(&self.log_path, usize::MAX)
    }

    /// `None` while it runs; -1 if a signal ended it.
    pub fn exit_code(&mut self) -> Option<i32> {
        self.child.try_wait().expect("a child").map(|status| status.code().unwrap_or(-1))
    }

    /// Sends SIGTERM, and returns the exit code.
    pub fn stop(&mut self) -> i32 {
        if self.exit_code().is_none() {
            sys::signal(self.pid(), libc::SIGTERM);
        }
        crate::eventually("a process to end", || self.exit_code().is_some());
        self.exit_code().unwrap_or(-1)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _already_gone = self.child.kill().and_then(|()| self.child.wait());
    }
}

//! Runs `systemctl`.

use std::io;
use std::time::Duration;

use super::process::{self, Job};

/// systemd gives a unit 90 s to stop, and as long to start.
const DEADLINE: Duration = Duration::from_secs(200);

/// Returns what it has printed.
pub async fn run(arguments: &[&str]) -> io::Result<String> {
    let program = &process::find_program("systemctl")
        .ok_or(io::Error::other("this host has no systemctl"))?;
    let job = Job { program, arguments, deadline: DEADLINE, idle_limit: DEADLINE, isolated: false };
    let mut output = String::new();
    let mut add_line = |line: &str| output.extend([line, "\n"]);
    let exit = job.run(&mut std::iter::empty(), &mut add_line).await.map_err(io::Error::other)?;
    if exit.status.success() { Ok(output) } else { Err(io::Error::other(exit.message)) }
}

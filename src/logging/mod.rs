//! Logs one line per message to standard error, as text or JSON. Under journald, each line starts
//! with its priority.

mod queue;

use std::io::Write;
use std::os::unix::fs::MetadataExt;

use env_logger::Target;
use log::{Level, LevelFilter};

pub use queue::finish;

use crate::clock;
use queue::Queue;

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    /// For one-shot commands. Lines have no timestamp, and by default only warnings and errors are
    /// shown.
    Command,
    Text,
    Json,
}

/// Installs the logger. With `may_stall`, logging blocks while nothing reads standard error, which
/// suits a one-shot command. Without it, lines are queued.
pub fn start(style: Style, verbosity: u32, may_stall: bool) {
    let level = match verbosity {
        0 if style == Style::Command => LevelFilter::Warn,
        0..=1 => LevelFilter::Info,
        2..=4 => LevelFilter::Debug,
        _ => LevelFilter::Trace,
    };
    let journal = writes_to_journal();
    let describe_loss = move |count| {
        let message =
            format!("{count} lines of this log were dropped, because nothing was reading it");
        line(style, journal, Level::Warn, &message) + "\n"
    };
    let queue = (!may_stall).then(|| Queue::start(describe_loss).ok()).flatten();
    // Log only this project's messages, because a library's trace output could hold a token.
    let _already_started = env_logger::Builder::new()
        .target(queue.map_or(Target::Stderr, |queue| Target::Pipe(Box::new(queue))))
        .filter_module(env!("CARGO_CRATE_NAME"), level)
        .format(move |out, record| {
            writeln!(out, "{}", line(style, journal, record.level(), &record.args().to_string()))
        })
        .try_init();
}

fn line(style: Style, journal: bool, level: Level, message: &str) -> String {
    let (priority, name, verbosity) = match level {
        Level::Error => (3, "error", 0),
        Level::Warn => (4, "warning", 0),
        Level::Info => (6, "info", 0),
        Level::Debug => (7, "debug", 2),
        Level::Trace => (7, "trace", 5),
    };
    let body = match style {
        Style::Json => serde_json::json!({
            "ts": (clock::now() * 1000.0).round(), "level": name, "v": verbosity, "msg": message,
        })
        .to_string(),
        _ if journal => printable(message),
        Style::Command => format!("{name}: {}", printable(message)),
        Style::Text => {
            format!("{} {:<5} {}", clock::rfc3339(clock::now()), level, printable(message))
        }
    };
    if journal { format!("<{priority}>{body}") } else { body }
}

/// Escapes control characters, so that a name cannot forge a log line or drive a terminal.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            out.extend(character.escape_default());
        } else {
            out.push(character);
        }
    }
    out
}

/// Whether standard error goes to journald. Child processes inherit `JOURNAL_STREAM`, so it counts
/// only if it names this very stream. systemd before version 231 does not set it, so there
/// `NOTIFY_SOCKET` is taken as the sign.
fn writes_to_journal() -> bool {
    use std::os::unix::fs::FileTypeExt;
    let Ok(stderr) = std::fs::metadata("/proc/self/fd/2") else { return false };
    match std::env::var("JOURNAL_STREAM") {
        Ok(stream) => stream == format!("{}:{}", stderr.dev(), stderr.ino()),
        Err(_) => stderr.file_type().is_socket() && std::env::var_os("NOTIFY_SOCKET").is_some(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_stays_one_line_in_every_style() {
        let message = "a\"b\nERROR \u{1b}[31m";
        assert_eq!(line(Style::Text, true, Level::Warn, message), "<4>a\"b\\nERROR \\u{1b}[31m");
        assert_eq!(line(Style::Text, false, Level::Warn, message).lines().count(), 1);
        let json = line(Style::Json, false, Level::Error, message);
        assert_eq!(serde_json::from_str::<serde_json::Value>(&json).unwrap()["msg"], message);
    }
}

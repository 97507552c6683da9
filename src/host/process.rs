//! Runs a child with a deadline, without blocking the runtime.

use std::io;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::process::{Child, Command};

use super::sys;
use crate::dataplane::iptables::rules::Edit;

const MAX_ERROR_BYTES: u64 = 4096;
const MAX_LINE_BYTES: u64 = 64 * 1024;

#[derive(Clone, Copy)]
pub enum Input<'a> {
    Text(&'a str),
    Edits { edits: &'a [Edit], may_list: bool },
}

impl<'a> Input<'a> {
    pub const NONE: Input<'static> = Input::Text("");

    pub fn pieces(self) -> Box<dyn Iterator<Item = String> + 'a> {
        match self {
            Input::Text(text) => Box::new([text.to_owned()].into_iter()),
            Input::Edits { edits, may_list } => {
                Box::new(edits.iter().flat_map(move |edit| edit.text(may_list)))
            }
        }
    }

    pub fn rule_count(self) -> usize {
        match self {
            Input::Text(text) => text.lines().count(),
            Input::Edits { edits, .. } => edits.iter().map(Edit::rules_written).sum(),
        }
    }
}

pub struct Job<'a> {
    pub program: &'a Path,
    pub arguments: &'a [&'a str],
    pub input: Input<'a>,
    pub deadline: Duration,
    /// Run in a throwaway network namespace, where that is permitted.
    pub isolated: bool,
}

pub struct Exit {
    pub succeeded: bool,
    /// What it wrote to standard error, on one line, or else how it ended.
    pub message: String,
}

/// Ends the whole process group if the child is abandoned: at its deadline, or on SIGTERM.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.id().into_iter().for_each(sys::kill_group);
    }
}

impl Job<'_> {
    /// Hands each line of output to `each_line`. A missed deadline is `ErrorKind::TimedOut`.
    pub async fn run(&self, each_line: &mut dyn FnMut(&str)) -> io::Result<Exit> {
        let mut command = Command::new(self.program);
        command.args(self.arguments).env("LC_ALL", "C").process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        if self.isolated {
            sys::isolate_if_permitted(&mut command);
        }
        let mut child = Running(command.spawn()?);
        let (Some(stdin), Some(stdout), Some(mut stderr)) =
            (child.0.stdin.take(), child.0.stdout.take(), child.0.stderr.take())
        else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        let feed = async move {
            let mut stdin = BufWriter::new(stdin);
            let write = async {
                for piece in self.input.pieces() {
                    stdin.write_all(piece.as_bytes()).await?;
                }
                stdin.flush().await
            };
            // A child that stops reading has failed, and says why on standard error.
            let _ = write.await;
            io::Result::Ok(())
        };
        let read = async {
            let (mut stdout, mut line) = (BufReader::new(stdout), Vec::new());
            while (&mut stdout).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await? > 0 {
                each_line(&String::from_utf8_lossy(line.trim_ascii_end()));
                line.clear();
            }
            Ok(())
        };
        let complaints = async {
            let mut text = Vec::new();
            (&mut stderr).take(MAX_ERROR_BYTES).read_to_end(&mut text).await?;
            tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await?;
            Ok(text)
        };
        let all = async {
            let ((), (), text) = tokio::try_join!(feed, read, complaints)?;
            io::Result::Ok((text, child.0.wait().await?))
        };
        let (text, status) = tokio::time::timeout(self.deadline, all).await??;
        let text = String::from_utf8_lossy(&text);
        let lines = text
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty() && !line.starts_with("Try `"));
        let message = lines.collect::<Vec<_>>().join("; ");
        Ok(Exit {
            succeeded: status.success(),
            message: if message.is_empty() { status.to_string() } else { message },
        })
    }
}

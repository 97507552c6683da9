//! Output for people: colour where it is wanted, aligned tables, and trees.

use std::io::{ErrorKind, IsTerminal, Write};

use super::Error;
use crate::logging::printable;

#[derive(Clone, Copy)]
pub enum Colour {
    Plain = 0,
    Bold = 1,
    Dim = 2,
    Red = 31,
    Green = 32,
    Yellow = 33,
}

/// Escapes the control characters in `text`, and colours it if the output is a terminal.
pub fn paint(colour: Colour, text: &str) -> String {
    let wanted = std::io::stdout().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|name| name != "dumb");
    match colour as u8 {
        code @ 1.. if wanted => format!("\x1b[{code}m{}\x1b[0m", printable(text)),
        _ => printable(text),
    }
}

/// Prints to stdout. It is no failure if the reader, such as `head`, has closed the pipe.
pub fn print(text: &str) -> Result<(), Error> {
    let mut stdout = std::io::stdout();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Error::Failed(format!("cannot print: {error}")))
        }
        _ => Ok(()),
    }
}

/// Replaces the last line of progress, if stderr is a terminal.
pub fn show_progress(line: &str) {
    if std::io::stderr().is_terminal() {
        let _only_progress = write!(std::io::stderr(), "\r\x1b[K{line}");
    }
}

pub fn print_json(value: &serde_json::Value) -> Result<(), Error> {
    print(&format!("{value:#}\n"))
}

pub type Cell = (Colour, String);

pub fn table(rows: &[Vec<Cell>]) -> String {
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.1.len()).max()
    };
    let mut out = String::new();
    for row in rows {
        let mut line = String::new();
        for (column, (colour, text)) in row.iter().enumerate() {
            line +=
                &(paint(*colour, text) + &" ".repeat(width(column).unwrap_or(0) - text.len() + 2));
        }
        out += line.trim_end();
        out.push('\n');
    }
    out
}

/// A line that is already coloured, and the lines under it.
pub struct Tree(pub String, pub Vec<Tree>);

impl Tree {
    pub fn leaf(line: String) -> Tree {
        Tree(line, Vec::new())
    }

    pub fn draw(&self) -> String {
        let mut out = format!("{}\n", self.0);
        for (index, child) in self.1.iter().enumerate() {
            let (first, rest) =
                if index + 1 == self.1.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            for (number, line) in child.draw().lines().enumerate() {
                out += &format!("{}{line}\n", if number == 0 { first } else { rest });
            }
        }
        out
    }
}

//! The environment file, which holds the flags of the systemd service.

use std::path::Path;

use crate::config::{self, Invocation, Values};
use crate::document;

pub const PATH: &str = "/etc/default/edge-kube-proxy";
pub const ARGUMENTS_VARIABLE: &str = "EDGE_KUBE_PROXY_ARGS";

pub fn read() -> std::io::Result<String> {
    document::read_text(Path::new(PATH), document::MIB)
}

/// It is `None` if the text does not set our variable.
pub fn flags_in(text: &str) -> Option<Result<Values, config::Error>> {
    let parsed = Invocation::parse(arguments_in(text)?).map(|invocation| invocation.flags);
    Some(parsed.map_err(|error| error.within(PATH)))
}

/// The words of the last assignment to our variable, read as systemd reads an EnvironmentFile.
fn arguments_in(text: &str) -> Option<Vec<String>> {
    let lines: Vec<&str> =
        text.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';'])).collect();
    let assigned =
        |at: usize| lines[at].strip_prefix(ARGUMENTS_VARIABLE)?.trim_start().strip_prefix('=');
    let (at, first) = (0..lines.len()).rev().find_map(|at| Some((at, assigned(at)?)))?;
    let mut value = first.trim_start().to_owned();
    for next in &lines[at + 1..] {
        let in_quotes = ['"', '\''].iter().any(|quote| value.matches(*quote).count() % 2 == 1);
        if !in_quotes && !value.ends_with('\\') {
            break;
        }
        value = format!("{} {next}", value.trim_end_matches('\\'));
    }
    Some(value.replace(['"', '\''], "").split_whitespace().map(String::from).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_environment_file_is_read_as_systemd_reads_it() {
        for text in [
            "EDGE_KUBE_PROXY_ARGS=--a --b=1\nOTHER=x",
            "EDGE_KUBE_PROXY_ARGS=old\r\n#EDGE_KUBE_PROXY_ARGS=no\r\nEDGE_KUBE_PROXY_ARGS = '--a --b=1'\r\n",
            "EDGE_KUBE_PROXY_ARGS=\"--a \\\n  --b=1\"\nOTHER=x",
            "EDGE_KUBE_PROXY_ARGS=\"\n--a\n--b=1\n\"\nOTHER=x",
        ] {
            assert_eq!(arguments_in(text).unwrap(), ["--a", "--b=1"], "{text}");
        }
        assert_eq!(arguments_in("# EDGE_KUBE_PROXY_ARGS=--a"), None);
    }
}

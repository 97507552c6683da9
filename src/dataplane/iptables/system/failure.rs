//! Works out from its error message why an iptables program failed. The exit code is not enough: on
//! nft a missing module gives 4, as a held lock does on legacy.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;

use model::firewall::{Fault, Rejection};

use crate::host::process::Exit;

/// What the C library and iptables say when something has run out.
const SHORTAGES: [&str; 7] = [
    "Cannot allocate memory",
    "Out of memory",
    "Memory allocation problem",
    "Too many open files",
    "No file descriptors available",
    "Resource temporarily unavailable",
    "No buffer space available",
];

/// The messages that reject a rule or a table without naming a line.
const REJECTIONS: [&str; 7] = [
    "initialize",
    "Couldn't load",
    "unknown option",
    "unrecognized option",
    "not supported",
    "does not exist",
    "No chain/target/match",
];

pub(super) fn classify(program: PathBuf, exit: &Exit, input: impl FnOnce() -> String) -> Fault {
    let (said, has) = (exit.message.clone(), |words: &str| exit.message.contains(words));
    // A wrapper script reports its child's signal as 128 more.
    let signal =
        exit.status.signal().or(exit.status.code().map(|code| code - 128).filter(|n| *n > 0));
    let line = line_named_in(&said);
    match signal {
        Some(libc::SIGSEGV | libc::SIGABRT | libc::SIGILL) => Fault::Failed { program, said },
        Some(_) => Fault::Aborted { program, said },
        None if has("holding the xtables lock") && line.is_none() => Fault::Locked,
        None if SHORTAGES.into_iter().any(has) => Fault::Aborted { program, said },
        None if has("Permission denied") || has("must be root") => Fault::NoPermission,
        None if exit.status.code() < Some(126)
            && (line.is_some() || REJECTIONS.into_iter().any(has)) =>
        {
            let place = line.and_then(|index| describe_line(&input(), index));
            Fault::Rejected(Rejection { said: format!("{}: {said}", program.display()), place })
        }
        None => Fault::Failed { program, said },
    }
}

/// The line of the input that an error message names, counted from 0.
fn line_named_in(message: &str) -> Option<usize> {
    message.match_indices("line").find_map(|(at, word)| {
        let rest = message[at + word.len()..].trim_start_matches([':', ' ']);
        rest.split(|c: char| !c.is_ascii_digit()).next()?.parse::<usize>().ok()?.checked_sub(1)
    })
}

fn describe_line(input: &str, index: usize) -> Option<String> {
    let table = input.lines().take(index).filter_map(|line| line.strip_prefix('*')).last();
    Some(match (input.lines().nth(index)?, table) {
        ("COMMIT", Some(table)) => format!("the COMMIT of table {table}"),
        (line, _) => format!("at `{line}`"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fault(raw_status: i32, message: &str) -> Fault {
        let status = ExitStatusExt::from_raw(raw_status);
        let exit = Exit { status, message: message.into() };
        classify("restore".into(), &exit, || "*nat\n:T - [0:0]\n-A T -m recent\nCOMMIT\n".into())
    }

    #[test]
    fn a_rejection_quotes_its_line() {
        for (message, place) in [
            ("iptables-restore: line 4 failed", Some("the COMMIT of table nat")),
            ("line 3: RULE_APPEND failed (No such file)", Some("at `-A T -m recent`")),
            ("unknown option; Error occurred at line: 3", Some("at `-A T -m recent`")),
            ("line 99 failed", None),
            ("unable to initialize table 'nat'", None),
        ] {
            let Fault::Rejected(rejection) = fault(1 << 8, message) else { panic!("{message}") };
            assert_eq!(rejection.place.as_deref(), place);
        }
    }

    #[test]
    fn signals_shortages_and_unknown_words_reject_nothing() {
        let locked = "Can't lock /run/xtables.lock: Resource temporarily unavailable; \
            Another app is currently holding the xtables lock. Stopped waiting after 2s.";
        assert_eq!(fault(4 << 8, locked), Fault::Locked);
        for (status, message) in [
            (libc::SIGKILL, "signal: 9"),
            (137 << 8, "wrapper: line 7: 123 Killed"),
            (4 << 8, "line 3: RULE_APPEND failed (Cannot allocate memory)"),
            (1 << 8, "unable to initialize table 'nat': Too many open files"),
        ] {
            assert!(matches!(fault(status, message), Fault::Aborted { .. }), "{message}");
        }
        for (status, message) in [
            (libc::SIGSEGV, "signal: 11"),
            (127 << 8, "wrapper: line 2: iptables: not found"),
            (1 << 8, "something new"),
        ] {
            assert!(matches!(fault(status, message), Fault::Failed { .. }), "{message}");
        }
    }
}

//! `--baseline`: tells the errors that an earlier run had too from those that are new.

use std::path::Path;

use serde::Deserialize;

use super::report::{Report, Tried};
use crate::cli::Error;
use crate::document::{self, MIB};

/// The parts of `doctor --json` that are compared.
#[derive(Deserialize)]
pub struct Baseline {
    findings: Vec<OldFinding>,
    tried: Vec<OldConnection>,
}

#[derive(Deserialize)]
struct OldFinding {
    severity: String,
    check: String,
    service: Option<String>,
    problem: String,
}

#[derive(Deserialize)]
struct OldConnection {
    service: String,
    from: String,
    kind: String,
    protocol: String,
    address: String,
    ok: bool,
}

impl Baseline {
    pub fn read(path: &Path) -> Result<Baseline, Error> {
        let invalid =
            |cause: String| Error::Usage(format!("--baseline {}: {cause}", path.display()));
        let text =
            document::read_text(path, 32 * MIB).map_err(|error| invalid(error.to_string()))?;
        serde_json::from_str(&text)
            .map_err(|error| invalid(format!("not the output of doctor --json: {error}")))
    }

    /// Makes a warning of each error that is no worse than one of the baseline.
    pub fn excuse(&self, report: &mut Report) {
        let mut errors = Vec::from_iter(self.findings.iter().filter(|old| old.severity == "error"));
        report.excuse(|new, tried| {
            let is_alike = |old: &OldFinding| old.check == new.check && old.service == new.service;
            if let Some(name) = &new.service {
                let mut failures = tried.iter().filter(|it| !it.ok && it.service == *name);
                return errors.iter().any(|old| is_alike(old))
                    && failures.all(|it| self.has_failed(it));
            }
            // An old error excuses only one, or one dead endpoint would excuse them all.
            let words = |problem| lasting_words(new.check, problem);
            let is_same = |old: &&OldFinding| {
                is_alike(old) && lasting_words(&old.check, &old.problem).eq(words(&new.problem))
            };
            errors.iter().position(is_same).map(|at| errors.remove(at)).is_some()
        });
    }

    /// Pods come and go. So one stands for another, unless this very connection has worked before.
    fn has_failed(&self, new: &Tried) -> bool {
        let (address, is_pod) = (new.address.to_string(), |from: &str| from.starts_with("pod"));
        let alike = self.tried.iter().filter(|old| {
            (&old.service, &*old.kind, &old.protocol) == (&new.service, new.kind, &new.protocol)
                && is_pod(&old.from) == is_pod(&new.from)
        });
        let same = alike.clone().find(|old| old.from == new.from && old.address == address);
        same.map_or_else(|| alike.clone().any(|old| !old.ok), |old| !old.ok)
    }
}

/// Times, counts and pods' addresses differ from run to run. A family or an MTU does not.
fn lasting_words<'a>(check: &'a str, problem: &'a str) -> impl Iterator<Item = &'a str> {
    problem.split(' ').filter(move |word| {
        let is_size = check == "mtu" && word.trim_end_matches('.').parse::<u32>().is_ok();
        is_size || word.starts_with("IPv") || !word.contains(|it: char| it.is_ascii_digit())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_error_excuses_one_new_error_of_its_family_and_size() {
        for (check, old, new, has_error) in [
            ("dns", "10.1.0.2:53 is dead", &["10.1.0.3:53 is dead"][..], false),
            ("dns", "10.1.0.2:53 is dead", &["10.1.0.2:53 is dead", "10.1.0.3:53 is dead"], true),
            ("rules", "no IPv6 rules", &["no IPv4 rules"], true),
            ("mtu", "to 10.1.0.2 it is 1400.", &["to 10.1.0.3 it is 1400."], false),
            ("mtu", "to 10.1.0.2 it is 1400.", &["to 10.1.0.2 it is 576."], true),
        ] {
            let (mut before, mut after) = (Report::default(), Report::default());
            before.error(check, old, "");
            new.iter().for_each(|problem| after.error(check, problem, ""));
            serde_json::from_value::<Baseline>(before.json("")).unwrap().excuse(&mut after);
            assert_eq!(after.has_error(), has_error, "{new:?}");
        }
    }
}

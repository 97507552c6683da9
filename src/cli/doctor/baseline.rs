//! `--baseline`: tells the errors that an earlier run had too from those that are new.

use std::path::Path;

use serde::Deserialize;

use super::gate;
use super::report::{Finding, Tried};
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

    /// Whether this error is no worse than one of the baseline. `tried` is of the present run.
    pub fn has(&self, finding: &Finding, tried: &[Tried]) -> bool {
        // Times, counts and pods' addresses differ from run to run.
        let wording = |problem: &str| problem.replace(|it: char| it.is_ascii_digit(), "");
        let mut errors = self
            .findings
            .iter()
            .filter(|old| old.severity == "error" && old.check == finding.check);
        match &finding.service {
            _ if finding.check == gate::CHECK => false,
            None => errors.any(|old| wording(&old.problem) == wording(&finding.problem)),
            Some(name) => {
                let mut failures = tried.iter().filter(|it| !it.ok && it.service == *name);
                errors.any(|old| old.service == finding.service)
                    && failures.all(|it| self.has_failed(it))
            }
        }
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

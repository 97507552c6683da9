//! What `doctor` has found, and how it is printed.

use std::net::SocketAddr;

use serde::Serialize;

use crate::cli::terminal::{self, Colour, paint};

/// More findings of one check than this would push the others off the screen.
const MAX_SHOWN_PER_CHECK: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Connections fail now.
    Error,
    /// It must be fixed before anyone relies on this node, but connections may work meanwhile.
    #[serde(rename = "error")]
    LatentError,
    Warning,
}

#[derive(Serialize)]
struct Finding {
    severity: Severity,
    /// The name of the check. Scripts rely on it, so it must not change.
    check: &'static str,
    problem: String,
    fix: String,
}

/// One connection to the Service that was asked about.
#[derive(Serialize)]
pub struct Tried {
    pub from: String,
    pub kind: &'static str,
    pub protocol: String,
    pub address: SocketAddr,
    pub ok: bool,
    pub outcome: String,
}

#[derive(Default)]
pub struct Report {
    findings: Vec<Finding>,
    /// What could not be tested, and why.
    pub untested: Vec<String>,
    pub tried: Vec<Tried>,
}

impl Report {
    pub fn add(
        &mut self,
        severity: Severity,
        check: &'static str,
        problem: impl ToString,
        fix: impl ToString,
    ) {
        // Causes are found before their symptoms, and stay before them within a severity.
        let place = self.findings.partition_point(|finding| finding.severity <= severity);
        let (problem, fix) = (problem.to_string(), fix.to_string());
        self.findings.insert(place, Finding { severity, check, problem, fix });
    }

    pub fn error(&mut self, check: &'static str, problem: impl ToString, fix: impl ToString) {
        self.add(Severity::Error, check, problem, fix);
    }

    pub fn latent_error(
        &mut self,
        check: &'static str,
        problem: impl ToString,
        fix: impl ToString,
    ) {
        self.add(Severity::LatentError, check, problem, fix);
    }

    pub fn warning(&mut self, check: &'static str, problem: impl ToString, fix: impl ToString) {
        self.add(Severity::Warning, check, problem, fix);
    }

    fn worst(&self) -> Option<Severity> {
        self.findings.first().map(|finding| finding.severity)
    }

    pub fn has_outage(&self) -> bool {
        self.worst() == Some(Severity::Error)
    }

    pub fn has_error(&self) -> bool {
        self.worst().is_some_and(|worst| worst < Severity::Warning)
    }

    pub fn has(&self, check: &str) -> bool {
        self.findings.iter().any(|finding| finding.check == check)
    }

    pub fn json(&self, provenance: &str) -> serde_json::Value {
        serde_json::json!({
            "healthy": !self.has_error(), "source": provenance, "findings": self.findings,
            "untested": self.untested, "tried": self.tried,
        })
    }

    /// `service` is the Service that was named on the command line, if any.
    pub fn text(&self, provenance: &str, service: Option<&str>) -> String {
        let mut paragraphs =
            vec![paint(Colour::Dim, provenance) + "\n", self.table(), String::new()];
        for group in self.findings.chunk_by(|a, b| a.check == b.check) {
            for Finding { severity, problem, fix, .. } in group.iter().take(MAX_SHOWN_PER_CHECK) {
                let label = match severity {
                    Severity::Error | Severity::LatentError => paint(Colour::Red, "error  "),
                    Severity::Warning => paint(Colour::Yellow, "warning"),
                };
                let (problem, fix) = (paint(Colour::Plain, problem), paint(Colour::Bold, fix));
                paragraphs[2] += &format!("{label}  {problem}\n   fix:  {fix}\n");
            }
            if let Some(more @ 1..) = group.len().checked_sub(MAX_SHOWN_PER_CHECK) {
                paragraphs[2] += &format!("         and {more} more like it; --json shows all\n");
            }
        }
        let note = |what| paint(Colour::Yellow, &format!("Not tested: {what}.")) + "\n";
        paragraphs.extend([self.untested.iter().map(note).collect(), self.verdict(service) + "\n"]);
        paragraphs.retain(|paragraph| !paragraph.is_empty());
        paragraphs.join("\n")
    }

    fn table(&self) -> String {
        let row = |tried: &Tried| {
            let Tried { from, kind, protocol, address, ok, outcome } = tried;
            let plain =
                [format!("from {from}"), format!("to {kind}"), format!("{address} {protocol}")];
            let outcome = (if *ok { Colour::Green } else { Colour::Red }, outcome.clone());
            plain.map(|text| (Colour::Plain, text)).into_iter().chain([outcome]).collect()
        };
        terminal::table(&self.tried.iter().map(row).collect::<Vec<_>>())
    }

    fn verdict(&self, service: Option<&str>) -> String {
        let (work, fail) = match service {
            Some(name) => (format!("Service {name} works"), format!("Service {name} fails")),
            None => ("Services work".into(), "Services fail".into()),
        };
        let (colour, verdict) = match self.worst() {
            None => (Colour::Green, format!("No findings: {work} on this node.")),
            Some(Severity::Warning) => (Colour::Yellow, format!("{work} on this node, with these warnings.")),
            Some(Severity::LatentError) => (
                Colour::Red,
                "No connection was seen to fail, but do not rely on this node until its errors are mended.".into(),
            ),
            Some(Severity::Error) => (Colour::Red, format!("{fail} on this node. Start with the first error.")),
        };
        paint(colour, &verdict)
    }
}

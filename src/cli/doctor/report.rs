//! What `doctor` has found, and how it is printed.

use std::net::SocketAddr;

use model::Sort;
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
pub struct Finding {
    pub severity: Severity,
    /// The name of the check. Scripts rely on it, so it must not change.
    pub check: &'static str,
    /// The Service whose trial has shown it, if any.
    pub service: Option<String>,
    pub problem: String,
    fix: String,
}

/// One connection to a Service that was asked about.
#[derive(Serialize)]
pub struct Tried {
    pub service: String,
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
    /// The Service that new findings are about.
    pub service: Option<String>,
    /// Whether any connection through a Service has worked, and whether any Service went untried.
    pub has_connected: bool,
    pub is_partial: bool,
    /// Whether our settings were compared with those of a running kube-proxy, and serve the same.
    pub has_kube_proxys_settings: bool,
    /// Whether `--wait` has found that kubelet has not started yet.
    pub awaits_kubelet: bool,
}

impl Report {
    pub fn add(
        &mut self,
        severity: Severity,
        check: &'static str,
        problem: impl ToString,
        fix: impl ToString,
    ) {
        // Within a severity, causes come before their symptoms. Most are found first, but a rule that
        // drops packets is found only after an endpoint has failed to answer.
        let rank = |severity, check| (severity, matches!(check, "dns" | "api-service"));
        let place = self
            .findings
            .partition_point(|it| rank(it.severity, it.check) <= rank(severity, check));
        let (problem, fix) = (problem.to_string(), fix.to_string());
        let service = self.service.clone();
        self.findings.insert(place, Finding { severity, check, service, problem, fix });
    }

    /// Makes a warning of each error that `is_old`.
    pub fn excuse(&mut self, mut is_old: impl FnMut(&Finding, &[Tried]) -> bool) {
        for finding in self.findings.iter_mut().filter(|it| it.severity != Severity::Warning) {
            if is_old(finding, &self.tried) {
                (finding.severity, self.is_partial) = (Severity::Warning, true);
                finding.problem.insert_str(0, "as in the baseline, ");
            }
        }
        self.findings.order_by_key(|finding| finding.severity);
    }

    /// Notes Services that the verdict does not cover.
    pub fn leave_untested(&mut self, what_and_why: String) {
        self.untested.push(what_and_why);
        self.is_partial = true;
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

    /// Whether an error explains why connections fail. That of another Service does not.
    pub fn has_outage(&self) -> bool {
        let applies = |it: &&Finding| it.service.is_none() || it.service == self.service;
        self.findings.iter().find(applies).is_some_and(|it| it.severity == Severity::Error)
    }

    pub fn has_error(&self) -> bool {
        self.worst().is_some_and(|worst| worst < Severity::Warning)
    }

    pub fn json(&self, provenance: &str) -> serde_json::Value {
        serde_json::json!({
            "healthy": !self.has_error(), "source": provenance, "findings": self.findings,
            "untested": self.untested, "tried": self.tried,
        })
    }

    /// `service` is the Service that was named on the command line, if any.
    pub fn text(&self, provenance: &str, service: Option<&str>) -> String {
        let mut paragraphs = vec![
            paint(Colour::Dim, provenance) + "\n",
            self.table(service.is_some()),
            String::new(),
        ];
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
        if self.has_kube_proxys_settings {
            paragraphs
                .push("Our settings serve the same as those of the running kube-proxy.\n".into());
        }
        let note = |what| paint(Colour::Yellow, &format!("Not tested: {what}.")) + "\n";
        paragraphs.extend([self.untested.iter().map(note).collect(), self.verdict(service) + "\n"]);
        paragraphs.retain(|paragraph| !paragraph.is_empty());
        paragraphs.join("\n")
    }

    /// Unless one Service was asked about, only the failures are listed.
    fn table(&self, is_of_one: bool) -> String {
        let row = |tried: &Tried| {
            let Tried { service, from, kind, protocol, address, ok, outcome } = tried;
            let of = if is_of_one { String::new() } else { format!(" of {service}") };
            let plain =
                [format!("from {from}"), format!("to {kind}{of}"), format!("{address} {protocol}")];
            let outcome = (if *ok { Colour::Green } else { Colour::Red }, outcome.clone());
            plain.map(|text| (Colour::Plain, text)).into_iter().chain([outcome]).collect()
        };
        terminal::table(
            &self.tried.iter().filter(|it| is_of_one || !it.ok).map(row).collect::<Vec<_>>(),
        )
    }

    fn verdict(&self, service: Option<&str>) -> String {
        let (work, fail) = match service {
            Some(name) => (format!("Service {name} works"), format!("Service {name} fails")),
            None if self.is_partial => {
                ("Some Services were seen to work".into(), "Services fail".into())
            }
            None => ("Services work".into(), "Services fail".into()),
        };
        let (colour, verdict) = match self.worst() {
            None if !self.has_connected => (Colour::Yellow, "No findings, but no connection was seen to work.".into()),
            Some(Severity::Warning) if !self.has_connected => {
                (Colour::Yellow, "There are only warnings, but no connection was seen to work.".into())
            }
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

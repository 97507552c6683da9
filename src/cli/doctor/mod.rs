//! `doctor`: why do Services fail on this node? It looks, and changes nothing.

mod cluster;
mod firewall;
mod host;
mod traffic;

use std::time::{Duration, Instant};

use serde::Serialize;

use super::Error;
use super::situation::Situation;
use super::terminal::{self, Colour, paint};
use crate::config::Values;
use crate::host::addresses;
use crate::model::{Cluster, Site};
use crate::net::{Family, PerFamily};

/// More findings of one check than this would push the others off the screen.
const MAX_SHOWN_PER_CHECK: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Severity {
    /// Services cannot work.
    Error,
    Warning,
}

#[derive(Serialize)]
struct Finding {
    severity: Severity,
    /// A stable word for scripts.
    check: &'static str,
    problem: String,
    fix: String,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn add(
        &mut self,
        severity: Severity,
        check: &'static str,
        problem: impl ToString,
        fix: impl ToString,
    ) {
        self.0.push(Finding {
            severity,
            check,
            problem: problem.to_string(),
            fix: fix.to_string(),
        });
    }

    fn error(&mut self, check: &'static str, problem: impl ToString, fix: impl ToString) {
        self.add(Severity::Error, check, problem, fix);
    }

    fn warning(&mut self, check: &'static str, problem: impl ToString, fix: impl ToString) {
        self.add(Severity::Warning, check, problem, fix);
    }

    fn has_error(&self) -> bool {
        self.0.iter().any(|finding| finding.severity == Severity::Error)
    }
}

/// What the checks look at.
struct Patient {
    situation: Situation,
    /// `None` if no source of objects could be read.
    cluster: Option<Cluster>,
    sites: PerFamily<Site>,
}

impl Patient {
    /// IPv4 unless the cluster shows otherwise.
    fn families_in_use(&self) -> impl Iterator<Item = Family> {
        let has_services =
            |family| self.cluster.as_ref().is_some_and(|c| c.cluster_ips(family).next().is_some());
        Family::BOTH
            .into_iter()
            .filter(move |f| has_services(*f) || (*f == Family::V4 && !has_services(Family::V6)))
    }
}

pub async fn run(flags: &Values) -> Result<(), Error> {
    let deadline = Instant::now() + flags.duration("wait");
    let (findings, provenance) = loop {
        let (findings, provenance) = examine(flags).await?;
        // A rollout waits for the takeover too.
        let is_standing_by = findings.0.iter().any(|finding| finding.check == "other-proxy");
        if !(findings.has_error() || is_standing_by) || Instant::now() >= deadline {
            break (findings, provenance);
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    };
    if flags.switch("json") {
        let report = serde_json::json!({"healthy": !findings.has_error(), "source": provenance, "findings": findings.0});
        terminal::print_json(&report)?;
    } else {
        terminal::print(&text(&findings, &provenance))?;
    }
    if findings.has_error() { Err(Error::Verdict) } else { Ok(()) }
}

async fn examine(flags: &Values) -> Result<(Findings, String), Error> {
    let (mut findings, mut situation) = (Findings::default(), Situation::find(flags)?);
    let fresh = cluster::read_source(&situation, &mut findings);
    let (cluster, from) =
        situation.take_running_cluster().or(fresh).or_else(|| situation.snapshot()).unzip();
    let provenance = format!(
        "Node {}. Settings from {}; objects from {}.",
        situation.settings.node_name,
        situation.settings_from,
        from.as_deref().unwrap_or("nowhere"),
    );
    let host = addresses::read().unwrap_or_default();
    let node = cluster.as_ref().and_then(Cluster::node);
    let sites = PerFamily::new(|family| Site::new(family, &situation.settings, node, &host));
    let patient = Patient { situation, cluster, sites };

    // Causes go before their symptoms, and the sort keeps that order within a severity.
    firewall::check(&patient, &mut findings).await;
    host::check(&patient, &mut findings);
    cluster::check(&patient, &mut findings);
    traffic::check(&patient, &mut findings);
    findings.0.sort_by_key(|finding| finding.severity);
    Ok((findings, provenance))
}

fn text(findings: &Findings, provenance: &str) -> String {
    let mut out = paint(Colour::Dim, provenance) + "\n\n";
    for group in findings.0.chunk_by(|a, b| a.check == b.check) {
        for Finding { severity, problem, fix, .. } in group.iter().take(MAX_SHOWN_PER_CHECK) {
            let label = match severity {
                Severity::Error => paint(Colour::Red, "error  "),
                Severity::Warning => paint(Colour::Yellow, "warning"),
            };
            out += &format!(
                "{label}  {}\n   fix:  {}\n",
                paint(Colour::Plain, problem),
                paint(Colour::Bold, fix)
            );
        }
        if group.len() > MAX_SHOWN_PER_CHECK {
            out += &format!(
                "         and {} more like it; --json shows all\n",
                group.len() - MAX_SHOWN_PER_CHECK
            );
        }
    }
    out + &match (findings.0.is_empty(), findings.has_error()) {
        (true, _) => paint(Colour::Green, "No findings: Services work on this node."),
        (_, false) => format!(
            "\n{}",
            paint(Colour::Yellow, "Services work on this node, with these warnings.")
        ),
        (_, true) => format!(
            "\n{}",
            paint(Colour::Red, "Services fail on this node. Start with the first error.")
        ),
    } + "\n"
}

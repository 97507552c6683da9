//! The probe's report as a table and as JSON.

use model::kernel::{Absence, Feature, Gap};
use model::net::Family;
use serde_json::{Value, json};

use super::{Need, Report, Row};
use crate::cli::terminal::{self, Cell, Colour, paint};
use crate::host::kconfig::State;

fn word(state: State) -> &'static str {
    ["missing", "unknown", "present"][state as usize]
}

pub(super) fn json(report: &Report) -> Value {
    let feature = |row: &Row| {
        let (name, family, effect, plugin) = match &row.need {
            Need::Proxy(feature, family) => (feature.name(), *family, feature.effect(), None),
            Need::Plugin(plugin) => {
                (label(row), Family::V4, format!("{plugin} needs it"), Some(plugin))
            }
        };
        let gap = row.gap.as_ref();
        json!({
            "name": name,
            "family": family,
            "module": gap.map_or(row.symbol.module, |gap| &gap.module),
            "symbol": gap.map_or(format!("CONFIG_{}", row.symbol.name), |gap| gap.symbol.clone()),
            "state": word(row.state),
            "effect": if row.state == State::Present { String::new() } else { effect },
            "cause": gap.map(|gap| gap.cause),
            "why": gap.map(|gap| &gap.why),
            "fix": gap.map(|gap| &gap.fix),
            "for": plugin,
        })
    };
    json!({
        "verdict": report.verdict(),
        "kernel": report.kernel,
        "backend": report.backend.as_ref().map(|(engine, _)| engine.to_string()),
        "mode": if report.is_native { "nftables" } else { "iptables" },
        "mode_fallback": report.objection,
        "error": report.probe_error,
        "features": report.rows.iter().map(feature).collect::<Value>(),
    })
}

pub(super) fn text(report: &Report) -> String {
    let mut out = line(Colour::Plain, format!("Linux {}", report.kernel));
    if let Some((backend, how)) = &report.backend {
        out += &line(Colour::Plain, format!("Backend {backend}: {how}"));
    } else if report.is_native {
        out += "Services would use native nftables.\n";
    }
    if let Some(objection) = &report.objection {
        let text = format!("iptables serves the mode nftables here, because {objection}");
        out += &line(Colour::Yellow, text);
    }
    if let Some(probe_error) = &report.probe_error {
        let verdict = paint(Colour::Red, "cannot probe");
        return format!("{out}\n{verdict}: {}\n", paint(Colour::Plain, probe_error));
    }
    out += &format!("\n{}\n", terminal::table(&table(report)));
    let (colour, meaning) = match report.verdict_on_services() {
        "full" => (Colour::Green, "Services work"),
        "degraded" => (Colour::Yellow, "Services work, with the fallbacks above"),
        _ => (Colour::Red, "Services cannot work on this kernel"),
    };
    let (colour, unmet) = match report.unmet.join(", ") {
        names if names.is_empty() => (colour, names),
        names => (Colour::Red, format!(" The kernel lacks what is needed for {names}.")),
    };
    out + &format!("{}: {meaning}.{unmet}\n", paint(colour, report.verdict())) + &fixes(report)
}

fn line(colour: Colour, text: String) -> String {
    paint(colour, &text) + "\n"
}

fn label(row: &Row) -> &'static str {
    if row.symbol.module.is_empty() { row.symbol.name } else { row.symbol.module }
}

fn table(report: &Report) -> Vec<Vec<Cell>> {
    let plain = |text: &str| (Colour::Plain, text.to_owned());
    let state = |row: &Row| match (row.state, &row.need) {
        (State::Present, _) => (Colour::Green, "ok".to_owned()),
        (State::Missing, Need::Proxy(feature, Family::V4)) if feature.is_essential() => {
            (Colour::Red, "missing".into())
        }
        (State::Missing, _) => (Colour::Yellow, "missing".into()),
        (State::Unknown, _) => (Colour::Dim, "unknown".into()),
    };
    let titles = ["FEATURE", "IPv4", "IPv6", "INSTEAD", "COST"];
    let mut rows = vec![titles.map(|title| (Colour::Bold, title.to_owned())).to_vec()];
    let serves_ipv6 =
        ipv6_row(report, Feature::NatTable).is_some_and(|row| row.state == State::Present);
    for row in &report.rows {
        match &row.need {
            Need::Proxy(feature, Family::V4) => {
                let ipv6 = ipv6_row(report, *feature)
                    .filter(|_| serves_ipv6 || *feature == Feature::NatTable);
                let (instead, cost) = match (row.state, ipv6.map(|row| row.state)) {
                    (State::Present, Some(State::Missing)) if feature.is_essential() => {
                        ("IPv4 alone", "no IPv6 Services")
                    }
                    (State::Missing, _) | (_, Some(State::Missing)) => {
                        (feature.instead(), feature.cost())
                    }
                    _ => ("", ""),
                };
                let ipv6 = ipv6.map_or((Colour::Dim, "-".into()), state);
                rows.push(vec![
                    plain(feature.name()),
                    state(row),
                    ipv6,
                    plain(instead),
                    plain(cost),
                ]);
            }
            Need::Proxy(..) => {}
            Need::Plugin(_) if row.state == State::Present => {
                rows.push(vec![plain(label(row)), state(row)]);
            }
            Need::Plugin(plugin) => {
                let cost = format!("{plugin} needs it");
                rows.push(vec![plain(label(row)), state(row), plain(""), plain(""), plain(&cost)]);
            }
        }
    }
    rows
}

fn ipv6_row(report: &Report, feature: Feature) -> Option<&Row> {
    report.rows.iter().find(|row| row.need == Need::Proxy(feature, Family::V6))
}

fn fixes(report: &Report) -> String {
    let mut gaps: Vec<&Gap> = Vec::new();
    let missing = report.rows.iter().filter(|row| row.state == State::Missing);
    for gap in missing.filter_map(|row| row.gap.as_ref()) {
        if !gaps.iter().any(|seen| seen.symbol == gap.symbol && seen.cause == gap.cause) {
            gaps.push(gap);
        }
    }
    let (unbuilt, others): (Vec<_>, Vec<_>) =
        gaps.into_iter().partition(|gap| gap.cause == Absence::NotBuilt);
    let mut out = String::new();
    if let Some(first) = unbuilt.first() {
        let row = |gap: &&Gap| {
            vec![(Colour::Plain, format!("  {}", gap.symbol)), (Colour::Dim, gap.module.clone())]
        };
        out += &format!(
            "\nFix: build the kernel options below ({}).\nRun probe with --fragment to print the lines to merge into the kernel config.\n",
            paint(Colour::Plain, &first.why)
        );
        out += &terminal::table(&unbuilt.iter().map(row).collect::<Vec<_>>());
    }
    for Gap { module, symbol, why, fix, .. } in others {
        out += "\n";
        out += &line(Colour::Plain, format!("{module} ({symbol}): {why}."));
        out += &line(Colour::Plain, format!("Fix: {fix}"));
    }
    out
}

//! The parts of the manual that are made from the source.

use edge_kube_proxy::config;
use edge_kube_proxy::config::table::{Role, SETTINGS};
use edge_kube_proxy::status::metrics::METRICS;
use strum::IntoEnumIterator;

use crate::{assert_matches_file, checkout};

/// The file's text, with the part between each pair of markers replaced.
fn refilled(path: &str, parts: &[(&str, &str, String)]) -> String {
    parts.iter().fold(
        std::fs::read_to_string(checkout(path)).unwrap(),
        |text, (begin, end, filling)| {
            let (before, rest) = text.split_once(begin).expect(begin);
            [before, begin, filling, &rest[rest.find(end).expect(end)..]].concat()
        },
    )
}

fn flags_table() -> String {
    let code = |text: &str| if text.is_empty() { String::new() } else { format!("`{text}`") };
    let mut table = String::from("| Flag | Field | Default | Meaning |\n|---|---|---|---|\n");
    for setting in SETTINGS.iter().filter(|setting| !setting.is_ignored()) {
        let scope = match setting.role {
            Role::For(commands) => format!("For `{}`. ", commands.join("`, `")),
            _ => String::new(),
        };
        let (field, default, help) = (code(setting.field), code(setting.default), setting.help);
        table += &format!("| `{}` | {field} | {default} | {scope}{help} |\n", setting.usage());
    }
    let ignored = SETTINGS.iter().filter(|it| it.is_ignored() && !it.flag.is_empty());
    let ignored: Vec<_> = ignored.map(|setting| format!("`--{}`", setting.flag)).collect();
    format!(
        "{table}\nThese flags of kube-proxy are accepted, but ignored with one warning: {}.\n",
        ignored.join(", ")
    )
}

fn metrics_table() -> String {
    let rows =
        METRICS.iter().map(|(name, kind, help, _)| format!("| `{name}` | {kind} | {help} |\n"));
    rows.fold("| Metric | Type | Meaning |\n|---|---|---|\n".into(), |table, row| table + &row)
}

#[test]
fn the_reference_is_in_step_with_the_tables() {
    let parts = [
        ("<!-- flags -->\n", "<!-- end -->", flags_table()),
        ("<!-- metrics -->\n", "<!-- end -->", metrics_table()),
    ];
    assert_matches_file("docs/reference.md", &refilled("docs/reference.md", &parts));
}

#[test]
fn the_man_page_is_in_step_with_the_help() {
    let help = config::help("");
    let flags = help[help.find("Flags of its own").unwrap()..help.find("\nExit codes").unwrap()]
        .replace('-', "\\-");
    let path = "cross/package/edge-kube-proxy.8";
    assert_matches_file(
        path,
        &refilled(path, &[(".SH OPTIONS\n.nf\n", "\n.fi\n", flags.trim_end().into())]),
    );
}

#[test]
fn troubleshooting_covers_every_reason() {
    let page = std::fs::read_to_string(checkout("docs/troubleshooting.md")).unwrap();
    for reason in control::Reason::iter() {
        assert!(page.contains(&reason.to_string()), "{reason:?}");
    }
}

//! The parts of the manual that are made from the source.

use edge_kube_proxy::config;
use edge_kube_proxy::status::metrics;

use crate::{assert_matches_file, checkout};

/// The file, with what stands between the two markers replaced.
fn refilled(path: &str, parts: &[(&str, &str, String)]) -> String {
    parts.iter().fold(
        std::fs::read_to_string(checkout(path)).unwrap(),
        |text, (begin, end, filling)| {
            let (before, rest) = text.split_once(begin).expect(begin);
            [before, begin, filling, &rest[rest.find(end).expect(end)..]].concat()
        },
    )
}

#[test]
fn the_reference_is_in_step_with_the_tables() {
    let parts = [
        ("<!-- flags -->\n", "<!-- end -->", config::reference()),
        ("<!-- metrics -->\n", "<!-- end -->", metrics::reference()),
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
    for reason in control::Reason::ALL {
        assert!(page.contains(reason.name()), "{reason:?}");
    }
}

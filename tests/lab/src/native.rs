//! Looks at our native tables with the real `nft`.

use std::process::Command;

use crate::sh;

/// The table that we share with kube-proxy.
pub const TABLE: &str = "kube-proxy";

/// That table and the guard table, in both families, as `nft` lists them.
pub fn list() -> String {
    sh(&format!(
        "for family in ip ip6; do for table in {TABLE} edge-kube-proxy; do
         nft list table $family $table 2>/dev/null || true; done; done"
    ))
}

pub fn has_rules() -> bool {
    list().contains("chain edge-prerouting")
}

/// Whether our lead over iptables is to end within a minute, in both families.
pub fn lead_runs_out() -> bool {
    ["ip", "ip6"].iter().all(|family| {
        sh(&format!("nft list set {family} {TABLE} lead")).matches("timeout 1m expires").count()
            == 3
    })
}

/// Spares a test that minute.
#[track_caller]
pub fn end_lead() {
    assert!(lead_runs_out(), "{}", list());
    sh(&format!("nft flush set ip {TABLE} lead; nft flush set ip6 {TABLE} lead"));
}

/// Takes `nft` off a command's PATH. kube-proxy in iptables mode then cannot delete our table.
pub fn hide_nft(command: &mut Command) -> &mut Command {
    let path = command.get_envs().find_map(|(name, value)| value.filter(|_| name == "PATH"));
    let dirs = std::env::split_paths(path.expect("a PATH")).filter(|dir| !dir.join("nft").exists());
    command.env("PATH", std::env::join_paths(dirs).expect("a PATH"))
}

/// Their rules and elements, in an order that does not depend on history, without the sticky clients.
pub fn rules() -> Vec<String> {
    in_order(&list())
}

pub fn in_order(listing: &str) -> Vec<String> {
    let (mut table, mut block, mut position, mut lines) = ("", "", 0, Vec::new());
    let mut is_in_elements = false;
    for line in listing.lines().map(str::trim).filter(|line| !line.is_empty() && *line != "}") {
        let elements = line.strip_prefix("elements = {").or(is_in_elements.then_some(line));
        is_in_elements = elements.is_some() && !line.ends_with('}');
        match elements {
            Some(_) if block.starts_with("set sticky") => {}
            Some(some) => {
                let each = some
                    .trim_end_matches('}')
                    .split(',')
                    .map(str::trim)
                    .filter(|it| !it.is_empty());
                lines.extend(each.map(|element| format!("{table} {block} {element}")));
            }
            None if line.starts_with("table ") => table = line,
            // A table that kube-proxy has made keeps its comment.
            None if line.starts_with("comment ") => {}
            None if line.ends_with('{') => {
                (block, position) = (line, 0);
                lines.push(format!("{table} {block}"));
            }
            None => {
                position += 1;
                // Newer versions append a count to a set's size.
                let line = line.split("\t#").next().unwrap_or(line);
                lines.push(format!("{table} {block} {position:05} {line}"));
            }
        }
    }
    lines.sort();
    lines
}

//! Looks at our native tables with the real `nft`.

use crate::sh;

pub const TABLE: &str = "edge-kube-proxy";

/// Both families' tables, as `nft` lists them.
pub fn list() -> String {
    sh(&format!(
        "for family in ip ip6; do nft list table $family {TABLE} 2>/dev/null || true; done"
    ))
}

pub fn has_rules() -> bool {
    list().contains("chain nat-prerouting")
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
            None if line.ends_with('{') => (block, position) = (line, 0),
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

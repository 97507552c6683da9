//! Draws the explanation of a Service port as a small tree.

use model::objects::Policy;

use super::explanation::{Address, EndpointGroup, EndpointShare, Explanation, FailoverNote};
use crate::cli::terminal::{Colour, Tree, paint};

pub fn tree(explanation: &Explanation) -> Tree {
    let port =
        if explanation.port.is_empty() { String::new() } else { format!(":{}", explanation.port) };
    let title = paint(Colour::Bold, &format!("{}{port}", explanation.service));
    let mut branches: Vec<Tree> = explanation.addresses.iter().map(address).collect();
    branches.extend(explanation.pools.iter().map(group));
    if let Some(seconds) = explanation.affinity_seconds {
        branches.push(Tree::leaf(format!("affinity: by client address, {seconds} s")));
    }
    for text in &explanation.fallbacks {
        branches.push(Tree::leaf(paint(Colour::Yellow, &format!("fallback: {text}"))));
    }
    let protocol = explanation.protocol.name().to_uppercase();
    Tree(format!("{title}  {protocol} {}", explanation.family), branches)
}

fn address(address: &Address) -> Tree {
    let Address { kind, address: at, policy, masquerade, allowed_sources } = address;
    let mut notes = Vec::new();
    if *policy == Policy::Local && *kind != "ClusterIP" {
        notes.push("connections from pods and from this node use the Cluster endpoints".to_owned());
    }
    notes.extend(allowed_sources.as_ref().map(|ranges| match ranges.as_slice() {
        [] => paint(
            Colour::Red,
            "closed to all clients: loadBalancerSourceRanges has no range of this IP family",
        ),
        ranges => format!(
            "only from {}",
            ranges.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
        ),
    }));
    let title = format!("{kind} {at}  policy {policy:?}, masqueraded {masquerade}");
    Tree(title, notes.into_iter().map(Tree::leaf).collect())
}

fn group(group: &EndpointGroup) -> Tree {
    let outcome = match group.verdict {
        "served" => paint(Colour::Dim, &group.chain),
        verdict => paint(Colour::Red, &format!("none usable, so connections are {verdict}")),
    };
    let widths = group.endpoints.iter().map(|endpoint| endpoint.address.to_string().len());
    let width = widths.max().unwrap_or(0);
    let endpoints = group.endpoints.iter().map(|endpoint| endpoint_line(endpoint, width)).collect();
    Tree(format!("{:?} endpoints  {outcome}", group.policy), endpoints)
}

fn endpoint_line(endpoint: &EndpointShare, width: usize) -> Tree {
    let place = match (&endpoint.node, endpoint.local) {
        (_, true) => "on this node".into(),
        (Some(node), _) => format!("on {node}"),
        (None, _) => "node unknown".into(),
    };
    let address = format!("{:<width$}", endpoint.address.to_string());
    let packets = match endpoint.packets {
        Some(1) => ", 1 connection".into(),
        count => count.map_or(String::new(), |count| format!(", {count} connections")),
    };
    let (percent, decimals) = (endpoint.share * 100.0, if endpoint.share < 0.02 { 2 } else { 0 });
    let line = match endpoint.left_out {
        Some(why) => paint(Colour::Dim, &format!("{address}  left out: {why} ({place})")),
        None => {
            paint(Colour::Plain, &format!("{address}  {percent:>3.decimals$}%  {place}{packets}"))
        }
    };
    let note = endpoint.failover.iter().map(|FailoverNote { state, why, since }| {
        let since = since.as_ref().map_or(String::new(), |time| format!(", since {time}"));
        let is_kept = *state == "left_out" && endpoint.left_out.is_none();
        let kept = if is_kept { "; it is kept, because no other can take over" } else { "" };
        Tree::leaf(paint(Colour::Yellow, &format!("failover: {why}{since}{kept}")))
    });
    Tree(line, note.collect())
}

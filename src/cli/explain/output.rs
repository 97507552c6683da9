//! A story as a small tree.

use model::objects::Policy;

use super::story::{Address, Member, Pool, Story};
use crate::cli::terminal::{Colour, Outline, paint};

pub fn tree(story: &Story) -> Outline {
    let port = if story.port.is_empty() { String::new() } else { format!(":{}", story.port) };
    let title = paint(Colour::Bold, &format!("{}{port}", story.service));
    let mut branches: Vec<Outline> = story.addresses.iter().map(address).collect();
    branches.extend(story.pools.iter().map(pool));
    branches.extend(
        story
            .affinity_seconds
            .map(|seconds| Outline::leaf(format!("affinity: by client address, {seconds} s"))),
    );
    branches.extend(
        story
            .fallbacks
            .iter()
            .map(|text| Outline::leaf(paint(Colour::Yellow, &format!("fallback: {text}")))),
    );
    Outline(format!("{title}  {} {}", story.protocol.name().to_uppercase(), story.family), branches)
}

fn address(address: &Address) -> Outline {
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
    Outline(
        format!("{kind} {at}  policy {policy:?}, masqueraded {masquerade}"),
        notes.into_iter().map(Outline::leaf).collect(),
    )
}

fn pool(pool: &Pool) -> Outline {
    let outcome = match pool.verdict {
        "served" => paint(Colour::Dim, &pool.chain),
        verdict => paint(Colour::Red, &format!("none usable, so connections are {verdict}")),
    };
    let width =
        pool.endpoints.iter().map(|member| member.address.to_string().len()).max().unwrap_or(0);
    let members = pool.endpoints.iter().map(|endpoint| member(endpoint, width)).collect();
    Outline(format!("{:?} endpoints  {outcome}", pool.policy), members)
}

fn member(member: &Member, width: usize) -> Outline {
    let place = match (&member.node, member.local) {
        (_, true) => "on this node".into(),
        (Some(node), _) => format!("on {node}"),
        (None, _) => "node unknown".into(),
    };
    let address = format!("{:<width$}", member.address.to_string());
    let packets = match member.packets {
        Some(1) => ", 1 connection".into(),
        count => count.map_or(String::new(), |count| format!(", {count} connections")),
    };
    let (percent, decimals) = (member.share * 100.0, if member.share < 0.02 { 2 } else { 0 });
    Outline::leaf(match member.left_out {
        Some(why) => paint(Colour::Dim, &format!("{address}  left out: {why} ({place})")),
        None => {
            paint(Colour::Plain, &format!("{address}  {percent:>3.decimals$}%  {place}{packets}"))
        }
    })
}

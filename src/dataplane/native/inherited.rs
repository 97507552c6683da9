//! Carries sticky clients over from the rules that ours replace: iptables rules, ours or kube-proxy's,
//! and the native table of release 506b132.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::IpAddr;

use model::net::Family;
use model::objects::Policy;
use model::{PortPlan, Sort};
use rules::iptables::chains_of;
use rules::nftables::{released_sticky_id, sticky_id};

use super::{Kernel, StickyClient};

/// One Service port with session affinity.
pub(super) struct StickyPort {
    seconds: u32,
    endpoints: Vec<StickyEndpoint>,
}

struct StickyEndpoint {
    id: u32,
    released_id: u32,
    /// The name of its list in xt_recent.
    recent_list: String,
}

impl StickyPort {
    pub fn of(plan: &PortPlan) -> Option<StickyPort> {
        let (seconds, (_, list_of)) =
            (plan.service.affinity_seconds?, chains_of(plan, Policy::Cluster));
        let endpoints = plan.candidates.iter().map(|candidate| StickyEndpoint {
            id: sticky_id(plan, candidate.address),
            released_id: released_sticky_id(plan, seconds, candidate.address),
            recent_list: list_of(candidate.address).to_string(),
        });
        Some(StickyPort { seconds, endpoints: endpoints.collect() })
    }

    /// A client that has timed out stays in its old list for a while, so the list that saw it last
    /// counts.
    pub fn recent_clients(&self, kernel: &impl Kernel) -> Vec<StickyClient> {
        let mut entries = Vec::new();
        for StickyEndpoint { id, recent_list, .. } in &self.endpoints {
            for (client, at) in kernel.recent_list(recent_list).lines().filter_map(parse_entry) {
                entries.push((client, Reverse(at), *id));
            }
        }
        entries.order();
        entries.dedup_by_key(|(client, ..)| *client);
        let timeout = self.seconds * 1000;
        let client = |(address, _, id)| StickyClient { address, id, timeout, expires_in: timeout };
        entries.into_iter().map(client).collect()
    }
}

pub(super) fn released_clients(
    ports: &[StickyPort],
    kernel: &impl Kernel,
    family: Family,
) -> Vec<StickyClient> {
    let endpoints = ports.iter().flat_map(|port| &port.endpoints);
    let ids = BTreeMap::from_iter(endpoints.map(|it| (it.released_id, it.id)));
    let clients = kernel.released_clients(family).unwrap_or_default().into_iter();
    clients
        .filter_map(|client| Some(StickyClient { id: *ids.get(&client.id)?, ..client }))
        .collect()
}

/// Reads `src=192.0.2.1 ttl: 64 last_seen: 4295 …`.
fn parse_entry(line: &str) -> Option<(IpAddr, u64)> {
    let mut words = line.split(' ');
    let client = words.next()?.strip_prefix("src=")?.parse().ok()?;
    Some((client, words.skip_while(|word| *word != "last_seen:").nth(1)?.parse().ok()?))
}

//! Carries sticky clients over from iptables rules, ours or kube-proxy's, when native ones replace them.

use std::cmp::Reverse;
use std::net::IpAddr;

use model::PortPlan;
use model::objects::Policy;
use rules::iptables::chains_of;
use rules::nftables::sticky_id;

use super::Kernel;

/// The xt_recent lists of one Service port with session affinity.
pub(super) struct RecentLists {
    seconds: u32,
    /// For each endpoint, the name of its list in xt_recent, and its id.
    lists: Vec<(String, u32)>,
}

/// A client, the id of its endpoint, and for how many seconds it is to stay there.
pub type StickyClient = (IpAddr, u32, u32);

impl RecentLists {
    pub fn of(plan: &PortPlan) -> Option<RecentLists> {
        let (seconds, (_, list_of)) =
            (plan.service.affinity_seconds?, chains_of(plan, Policy::Cluster));
        let endpoints = plan.candidates.iter().map(|candidate| candidate.address);
        let lists = endpoints.map(|to| (list_of(to).to_string(), sticky_id(plan, seconds, to)));
        Some(RecentLists { seconds, lists: lists.collect() })
    }

    /// A client that has timed out stays in its old list for a while, so the list that saw it last
    /// counts.
    pub fn clients(&self, kernel: &impl Kernel) -> Vec<StickyClient> {
        let mut entries = Vec::new();
        for (list, id) in &self.lists {
            for (client, at) in kernel.recent_list(list).lines().filter_map(parse_entry) {
                entries.push((client, Reverse(at), *id));
            }
        }
        entries.sort_unstable();
        entries.dedup_by_key(|(client, ..)| *client);
        entries.into_iter().map(|(client, _, id)| (client, id, self.seconds)).collect()
    }
}

/// Reads `src=192.0.2.1 ttl: 64 last_seen: 4295 …`.
fn parse_entry(line: &str) -> Option<(IpAddr, u64)> {
    let mut words = line.split(' ');
    let client = words.next()?.strip_prefix("src=")?.parse().ok()?;
    Some((client, words.skip_while(|word| *word != "last_seen:").nth(1)?.parse().ok()?))
}

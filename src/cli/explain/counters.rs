//! The kernel's packet counts. A nat rule sees only the first packet of each connection, and its
//! count starts again when its chain is rewritten.

use std::collections::BTreeMap;

use crate::config::{Backend, Settings};
use crate::dataplane::iptables::evidence::Evidence;
use crate::dataplane::iptables::fingerprint;
use crate::dataplane::iptables::toolbox::Toolbox;
use crate::net::Family;

/// Packets by family, chain, and the last word of the rule: its target or its DNAT address.
pub struct PacketCounts(BTreeMap<(Family, String, String), u64>);

impl PacketCounts {
    pub async fn read(settings: &Settings, backend: Option<Backend>) -> Option<PacketCounts> {
        fingerprint::is_privileged().then_some(())?;
        let toolbox = Toolbox::discover(settings.iptables_dir.as_deref()).await;
        let backend = match backend.or(settings.backend) {
            Some(backend) => backend,
            None => Evidence::gather(&toolbox).await.favourite().0,
        };
        let mut counts = BTreeMap::new();
        for tool in Family::BOTH.into_iter().filter_map(|family| toolbox.usable(backend, family)) {
            let mut read = |line: &str| {
                let (packets, rule) = line.strip_prefix('[')?.split_once(':')?;
                let (chain, last) = (rule.split(' ').nth(2)?, rule.rsplit(' ').next()?);
                *counts.entry((tool.family, chain.to_owned(), last.to_owned())).or_default() +=
                    packets.parse::<u64>().ok()?;
                Some(())
            };
            tool.save(&["--counters"], &mut |line| read(line).unwrap_or_default()).await.ok()?;
        }
        Some(PacketCounts(counts))
    }

    /// `None` if the kernel has no rule in `chain` that leads to any of `ways`.
    pub fn packets(&self, family: Family, chain: String, ways: [String; 2]) -> Option<u64> {
        ways.into_iter()
            .filter_map(|way| self.0.get(&(family, chain.clone(), way)).copied())
            .reduce(|a, b| a + b)
    }
}

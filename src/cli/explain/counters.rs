//! The kernel's packet counts. A nat rule sees only the first packet of each connection, and its
//! count starts again when its chain is rewritten.

use std::collections::BTreeMap;

use control::engine::preferred_backend;
use model::firewall::{Fault, ScanMode, Tables};
use model::net::Family;
use model::settings::{Backend, Settings};

use crate::cli::inspection::{self, Inspection};
use crate::dataplane::iptables::system::Loading;

/// Packets by family, chain, and the last word of the rule: its target or its DNAT address.
pub struct PacketCounts(BTreeMap<(Family, String, String), u64>);

impl PacketCounts {
    pub async fn read(settings: &Settings, backend: Option<Backend>) -> Option<PacketCounts> {
        let firewall = inspection::open(settings, Loading::Never);
        let system = &firewall.iptables.0;
        system.is_privileged().then_some(())?;
        let backend = match backend.or(settings.backend) {
            Some(backend) => backend,
            None => {
                let inspection = Inspection::new(&firewall, ScanMode::WithTools).await;
                preferred_backend(None, &inspection.facts).0
            }
        };
        let mut counts = BTreeMap::new();
        for family in Family::BOTH {
            let mut read = |line: &str| {
                let (packets, rule) = line.strip_prefix('[')?.split_once(':')?;
                let (chain, last) = (rule.split(' ').nth(2)?, rule.rsplit(' ').next()?);
                *counts.entry((family, chain.to_owned(), last.to_owned())).or_default() +=
                    packets.parse::<u64>().ok()?;
                Some(())
            };
            let mut each_line = |line: &str| read(line).unwrap_or_default();
            let printed = system.print(Tables { backend, family }, true, &mut each_line).await;
            matches!(printed, Ok(()) | Err(Fault::NoTool(_))).then_some(())?;
        }
        Some(PacketCounts(counts))
    }

    /// The packets of the rules in `chain` that lead to one of `targets`; `None` if there is no
    /// such rule.
    pub fn packets(&self, family: Family, chain: String, targets: [String; 2]) -> Option<u64> {
        targets
            .into_iter()
            .filter_map(|target| self.0.get(&(family, chain.clone(), target)).copied())
            .reduce(|a, b| a + b)
    }
}

//! Tells our own writes from someone else's, without a listing.

use model::firewall::Drift;
use rules::iptables::{Edit, Table};

use crate::dataplane::Transactions;

/// A summary of one family's tables that costs almost nothing to read.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Fingerprint {
    /// The entries and bytes of the filter, nat and mangle tables. kubelet's hint is in mangle.
    Legacy([(u32, u32); 3]),
    Nft(Transactions),
}

impl Fingerprint {
    pub(super) fn without_other_chains(self) -> Fingerprint {
        match self {
            Fingerprint::Nft(counts) => {
                Fingerprint::Nft(Transactions { in_other_chains: 0, ..counts })
            }
            legacy => legacy,
        }
    }

    /// The part that changes when kubelet or kube-proxy starts. Both add a chain to the mangle
    /// table.
    pub(super) fn kubernetes_part(self) -> (u32, u32) {
        match self {
            Fingerprint::Legacy([.., mangle]) => mangle,
            Fingerprint::Nft(transactions) => (transactions.in_our_chains, 0),
        }
    }

    /// How much of the change to `after` is not explained by `edits`. `rules` is how many of our
    /// rules each table should hold.
    pub(super) fn unexplained(self, edits: &[Edit], after: Self, rules: [usize; 2]) -> Drift {
        match (self, after) {
            (Fingerprint::Nft(before), Fingerprint::Nft(after)) => {
                let in_ours = after.in_our_chains.wrapping_sub(before.in_our_chains) as usize;
                let shared = after.in_shared_chains.wrapping_sub(before.in_shared_chains) as usize;
                match in_ours.saturating_add(shared) == edits.len() {
                    true => Drift::None,
                    false if in_ours == edits.len() => Drift::Possible,
                    false => Drift::Likely,
                }
            }
            (Fingerprint::Legacy(before), Fingerprint::Legacy(after)) => {
                let is_explained = |table: usize| {
                    let growth = i64::from(after[table].0) - i64::from(before[table].0);
                    match edits.iter().find(|edit| edit.table as usize == table) {
                        Some(edit) => growth == edit.entry_growth(),
                        None => after[table] == before[table],
                    }
                };
                let is_too_short =
                    |table: Table| (after[table as usize].0 as usize) < rules[table as usize];
                match (0..before.len()).all(is_explained) {
                    true => Drift::None,
                    false if after[2] != before[2] => Drift::Likely,
                    false if Table::BOTH.into_iter().any(is_too_short) => Drift::Likely,
                    false => Drift::Possible,
                }
            }
            _ => Drift::Likely,
        }
    }
}

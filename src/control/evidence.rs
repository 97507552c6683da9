//! What speaks for iptables-legacy and for iptables-nft. Rules in the one that the host does not
//! use are accepted, and then fight with the host's own.

use std::fmt;

use model::firewall::{Fault, Scan, ScanResult, Stale, Store, Tables};
use model::kernel::{Absence, Feature, Gap, Probe};
use model::net::{Family, PerFamily};
use model::settings::Backend;

pub const SPLIT_FIX: &str =
    "point every program at one backend (update-alternatives --config iptables), then reboot";

#[derive(Clone, Debug, Default)]
pub struct Evidence {
    /// Indexed by [`Backend`].
    scan_result: [PerFamily<ScanResult>; 2],
    sole_nat: Option<Backend>,
    plain: Option<Backend>,
    pub nftables_mode: PerFamily<bool>,
    /// Whether our own native table translates packets.
    pub native: PerFamily<bool>,
}

/// Why a backend is the one to use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EngineReason {
    Flag,
    SoleNat,
    Kubelet,
    ForeignRules,
    ProxyRules,
    Plain,
    NoEvidence,
    OtherFails,
    Mode,
    NoIptables,
}

impl fmt::Display for EngineReason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            EngineReason::Flag => "--iptables-backend selects it",
            EngineReason::SoleNat => "its nat table was registered first, and before Linux 4.18 only the first one sees packets",
            EngineReason::Kubelet => "kubelet's chains are in this backend",
            EngineReason::ForeignRules => "other programs have more rules in this backend than in the other one",
            EngineReason::ProxyRules => "this backend already holds a proxy's Service rules",
            EngineReason::Plain => "the host's `iptables` command uses this backend",
            EngineReason::NoEvidence => "it is the default when nothing shows which backend the host uses",
            EngineReason::OtherFails => "the other backend failed a test of the iptables features that Services need",
            EngineReason::Mode => "the proxy mode is nftables",
            EngineReason::NoIptables => "this host lacks the tools or the modules of iptables",
        })
    }
}

impl Evidence {
    pub fn learn(&mut self, backend: Backend, scan: &Scan) {
        self.scan_result[backend as usize] = scan.scan_result;
        (self.sole_nat, self.plain) = (scan.sole_nat.or(self.sole_nat), scan.plain);
        if backend == Backend::Nft {
            (self.nftables_mode, self.native) = (scan.nftables_mode, scan.native);
        }
    }

    pub fn of(&self, tables: Tables) -> ScanResult {
        self.scan_result[tables.backend as usize][tables.family]
    }

    pub(super) fn of_mut(&mut self, tables: Tables) -> &mut ScanResult {
        &mut self.scan_result[tables.backend as usize][tables.family]
    }

    pub fn has_proxy_rules(&self, store: Store) -> bool {
        store.tables().map_or(self.native[store.family], |tables| self.of(tables).proxy_rules)
    }

    pub fn has_legacy_rules(&self, family: Family) -> bool {
        self.of(Tables { backend: Backend::Legacy, family }).proxy_rules
    }

    pub(super) fn shows(&self, stale: Stale) -> bool {
        match stale {
            Stale::In(store) => self.has_proxy_rules(store),
            Stale::NftablesMode(family) => self.nftables_mode[family],
        }
    }

    /// After a write of ours, or a removal.
    pub(super) fn note_proxy_rules(&mut self, store: Store, are_there: bool) {
        let Some(tables) = store.tables() else { return self.native[store.family] = are_there };
        let scan_result = self.of_mut(tables);
        (scan_result.proxy_rules, scan_result.kube_proxy_rules) = (are_there, false);
    }

    pub fn guards_localnet(&self) -> bool {
        Backend::BOTH
            .into_iter()
            .any(|backend| self.has(backend, |scan_result| scan_result.guards_localnet))
    }

    /// What to say if a firewall in iptables needs our rules beside it. An accept in a table of our
    /// own would not lift its drop.
    pub fn bars_native(&self) -> Option<String> {
        let backend =
            Backend::BOTH.into_iter().find(|backend| self.has(*backend, |t| t.turns_away))?;
        Some(format!(
            "the FORWARD or INPUT chain of iptables-{backend} drops what it has not accepted, and only iptables rules can let Services and their health checks through there"
        ))
    }

    pub(super) fn foreign_rules(&self, backend: Backend) -> usize {
        self.scan_result[backend as usize]
            .0
            .iter()
            .map(|scan_result| scan_result.foreign_rules)
            .sum()
    }

    pub(super) fn has(&self, backend: Backend, sign: impl Fn(&ScanResult) -> bool) -> bool {
        self.scan_result[backend as usize].0.iter().any(sign)
    }

    pub fn favourite(&self, forced: Option<Backend>) -> (Backend, EngineReason) {
        let more = |measure: &dyn Fn(Backend) -> usize| {
            Backend::BOTH.into_iter().find(|backend| measure(*backend) > measure(backend.other()))
        };
        let by_rank = [
            (forced, EngineReason::Flag),
            (self.sole_nat, EngineReason::SoleNat),
            (
                more(&|backend| self.has(backend, |scan_result| scan_result.kubelet).into()),
                EngineReason::Kubelet,
            ),
            (more(&|backend| self.foreign_rules(backend)), EngineReason::ForeignRules),
            (
                more(&|backend| self.has(backend, |t| t.proxy_rules).into()),
                EngineReason::ProxyRules,
            ),
            (self.plain, EngineReason::Plain),
        ];
        let decisive = by_rank.into_iter().find_map(|(backend, why)| Some((backend?, why)));
        decisive.unwrap_or((Backend::Legacy, EngineReason::NoEvidence))
    }

    /// What to say if the backend that we do not use holds something that can affect Services.
    /// Rules that only accept cannot, unless they are meant to open a FORWARD chain of ours.
    pub fn split(&self, ours: Backend) -> Option<String> {
        let other = ours.other();
        let what = if self.has(other, |t| t.kubelet) && !self.has(ours, |t| t.kubelet) {
            "kubelet's chains"
        } else if self.has(other, |scan_result| scan_result.has_a_say) {
            "rules or policies of other programs, which act on Service traffic too"
        } else if self.foreign_rules(other) > 0 && self.has(ours, |t| t.forward_is_closed) {
            "ACCEPT rules, which cannot lift the FORWARD policy of DROP in the backend that Services use"
        } else {
            return None;
        };
        Some(format!(
            "this host is split across both iptables backends: Services use {ours}, but {other} holds {what}"
        ))
    }

    /// What kube-proxy's IPVS and nftables modes have left, each with the command that removes it.
    pub fn leftovers(&self, has_ipvs_link: bool, with_tables: bool) -> Vec<(String, String)> {
        const EFFECT: &str = "which may capture Service traffic";
        let mut found = Vec::new();
        if has_ipvs_link || Backend::BOTH.into_iter().any(|of| self.has(of, |t| t.ipvs_chains)) {
            let fix = "kube-proxy --cleanup, or: ipvsadm --clear; ip link delete kube-ipvs0";
            found.push((
                format!("kube-proxy's IPVS mode has left state behind, {EFFECT}"),
                fix.into(),
            ));
        }
        for family in
            Family::BOTH.into_iter().filter(|family| with_tables && self.nftables_mode[*family])
        {
            found.push((
                format!("kube-proxy's nftables mode has left its {family} table behind, {EFFECT}"),
                format!("nft delete table {} kube-proxy", family.pick("ip", "ip6")),
            ));
        }
        found
    }
}

/// Whether our rules for a family may go. kube-proxy writes one family after the other, and may
/// never write one that has no Services.
pub fn is_replaced(
    family: Family,
    has_services: bool,
    other_proxy_serves: PerFamily<bool>,
) -> bool {
    other_proxy_serves[family] || (!has_services && other_proxy_serves.0.contains(&true))
}

/// Why the mode's native rules are not to be used, given the probe of a family.
pub fn objection_to_native(family: Family, outcome: &Result<Probe, Fault>) -> Option<String> {
    match outcome {
        Ok(probe) => probe.gap_in_rules().map(|(feature, Gap { module, symbol, why, fix, .. })| {
            format!(
                "nftables has no {family} {} here ({module}, {symbol}): {why}. Fix: {fix}",
                feature.name()
            )
        }),
        Err(fault) => Some(format!("nftables could not be tried: {fault}")),
    }
}

pub(super) fn lacks_tools(probe: &Probe) -> bool {
    probe.gaps.get(&Feature::NatTable).is_some_and(|gap| gap.cause == Absence::NoTool)
}

/// Where neither backend can serve, we report on one that has its tools. If the host shows no
/// preference that is legacy, which takes fewer modules to mend.
pub fn other_is_easier_to_mend(
    favourite: (Backend, EngineReason),
    its: &Probe,
    others: &Probe,
) -> bool {
    !lacks_tools(others) && (lacks_tools(its) || favourite == (Backend::Nft, EngineReason::Plain))
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEGACY: Tables = Tables { backend: Backend::Legacy, family: Family::V4 };
    const NFT: Tables = Tables { backend: Backend::Nft, family: Family::V6 };

    #[test]
    fn stronger_evidence_overrules_weaker() {
        let mut evidence = Evidence { plain: Some(Backend::Nft), ..Evidence::default() };
        assert_eq!(evidence.favourite(None), (Backend::Nft, EngineReason::Plain));
        evidence.of_mut(LEGACY).proxy_rules = true;
        assert_eq!(evidence.favourite(None), (Backend::Legacy, EngineReason::ProxyRules));
        evidence.of_mut(NFT).foreign_rules = 3;
        assert_eq!(evidence.favourite(None), (Backend::Nft, EngineReason::ForeignRules));
        evidence.of_mut(LEGACY).kubelet = true;
        assert_eq!(evidence.favourite(None), (Backend::Legacy, EngineReason::Kubelet));
        evidence.sole_nat = Some(Backend::Nft);
        assert_eq!(evidence.favourite(None), (Backend::Nft, EngineReason::SoleNat));
        assert_eq!(
            evidence.favourite(Some(Backend::Legacy)),
            (Backend::Legacy, EngineReason::Flag)
        );
    }

    #[test]
    fn rules_that_only_accept_are_no_split_unless_our_forward_chain_needs_them() {
        let mut evidence = Evidence::default();
        evidence.of_mut(NFT).foreign_rules = 2;
        assert_eq!(evidence.split(Backend::Legacy), None);
        evidence.of_mut(LEGACY).forward_is_closed = true;
        assert!(evidence.split(Backend::Legacy).unwrap().contains("cannot lift"));
        evidence.of_mut(NFT).has_a_say = true;
        assert!(evidence.split(Backend::Legacy).unwrap().contains("nft holds rules or policies"));
    }
}

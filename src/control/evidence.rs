//! What speaks for iptables-legacy and for iptables-nft. Rules in the one that the host does not
//! use are accepted, and then fight with the host's own.

use std::fmt;

use model::firewall::{Fault, Stale, Store, Survey, Tables, Traces};
use model::kernel::{Absence, Feature, Gap, Probe};
use model::net::{Family, PerFamily};
use model::settings::Backend;

pub const SPLIT_FIX: &str =
    "point every program at one backend (update-alternatives --config iptables), then reboot";

#[derive(Clone, Debug, Default)]
pub struct Evidence {
    /// Indexed by [`Backend`].
    traces: [PerFamily<Traces>; 2],
    sole_nat: Option<Backend>,
    plain: Option<Backend>,
    pub nftables_mode: PerFamily<bool>,
    /// Whether our own native table translates packets.
    pub native: PerFamily<bool>,
}

/// Why a backend is the one to use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Grounds {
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

impl fmt::Display for Grounds {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Grounds::Flag => "--iptables-backend selects it",
            Grounds::SoleNat => "its nat table was registered first, and before Linux 4.18 only the first one sees packets",
            Grounds::Kubelet => "kubelet's chains are in this backend",
            Grounds::ForeignRules => "other programs have more rules in this backend than in the other one",
            Grounds::ProxyRules => "this backend already holds a proxy's Service rules",
            Grounds::Plain => "the host's `iptables` command uses this backend",
            Grounds::NoEvidence => "it is the default when nothing shows which backend the host uses",
            Grounds::OtherFails => "the other backend failed a test of the iptables features that Services need",
            Grounds::Mode => "the proxy mode is nftables",
            Grounds::NoIptables => "this host lacks the tools or the modules of iptables",
        })
    }
}

impl Evidence {
    pub fn learn(&mut self, backend: Backend, survey: &Survey) {
        self.traces[backend as usize] = survey.traces;
        (self.sole_nat, self.plain) = (survey.sole_nat.or(self.sole_nat), survey.plain);
        if backend == Backend::Nft {
            (self.nftables_mode, self.native) = (survey.nftables_mode, survey.native);
        }
    }

    pub fn of(&self, tables: Tables) -> Traces {
        self.traces[tables.backend as usize][tables.family]
    }

    pub(super) fn of_mut(&mut self, tables: Tables) -> &mut Traces {
        &mut self.traces[tables.backend as usize][tables.family]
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
        let traces = self.of_mut(tables);
        (traces.proxy_rules, traces.kube_proxy_rules) = (are_there, false);
    }

    pub fn guards_localnet(&self) -> bool {
        Backend::BOTH.into_iter().any(|backend| self.has(backend, |traces| traces.guards_localnet))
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
        self.traces[backend as usize].0.iter().map(|traces| traces.foreign_rules).sum()
    }

    pub(super) fn has(&self, backend: Backend, sign: impl Fn(&Traces) -> bool) -> bool {
        self.traces[backend as usize].0.iter().any(sign)
    }

    pub fn favourite(&self, forced: Option<Backend>) -> (Backend, Grounds) {
        let more = |measure: &dyn Fn(Backend) -> usize| {
            Backend::BOTH.into_iter().find(|backend| measure(*backend) > measure(backend.other()))
        };
        let by_rank = [
            (forced, Grounds::Flag),
            (self.sole_nat, Grounds::SoleNat),
            (more(&|backend| self.has(backend, |traces| traces.kubelet).into()), Grounds::Kubelet),
            (more(&|backend| self.foreign_rules(backend)), Grounds::ForeignRules),
            (more(&|backend| self.has(backend, |t| t.proxy_rules).into()), Grounds::ProxyRules),
            (self.plain, Grounds::Plain),
        ];
        let decisive = by_rank.into_iter().find_map(|(backend, why)| Some((backend?, why)));
        decisive.unwrap_or((Backend::Legacy, Grounds::NoEvidence))
    }

    /// What to say if the backend that we do not use holds something that can affect Services.
    /// Rules that only accept cannot, unless they are meant to open a FORWARD chain of ours.
    pub fn split(&self, ours: Backend) -> Option<String> {
        let other = ours.other();
        let what = if self.has(other, |t| t.kubelet) && !self.has(ours, |t| t.kubelet) {
            "kubelet's chains"
        } else if self.has(other, |traces| traces.has_a_say) {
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
pub fn is_replaced(family: Family, has_services: bool, rival_serves: PerFamily<bool>) -> bool {
    rival_serves[family] || (!has_services && rival_serves.0.contains(&true))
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
pub fn other_is_easier_to_mend(favourite: (Backend, Grounds), its: &Probe, others: &Probe) -> bool {
    !lacks_tools(others) && (lacks_tools(its) || favourite == (Backend::Nft, Grounds::Plain))
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEGACY: Tables = Tables { backend: Backend::Legacy, family: Family::V4 };
    const NFT: Tables = Tables { backend: Backend::Nft, family: Family::V6 };

    #[test]
    fn stronger_evidence_overrules_weaker() {
        let mut evidence = Evidence { plain: Some(Backend::Nft), ..Evidence::default() };
        assert_eq!(evidence.favourite(None), (Backend::Nft, Grounds::Plain));
        evidence.of_mut(LEGACY).proxy_rules = true;
        assert_eq!(evidence.favourite(None), (Backend::Legacy, Grounds::ProxyRules));
        evidence.of_mut(NFT).foreign_rules = 3;
        assert_eq!(evidence.favourite(None), (Backend::Nft, Grounds::ForeignRules));
        evidence.of_mut(LEGACY).kubelet = true;
        assert_eq!(evidence.favourite(None), (Backend::Legacy, Grounds::Kubelet));
        evidence.sole_nat = Some(Backend::Nft);
        assert_eq!(evidence.favourite(None), (Backend::Nft, Grounds::SoleNat));
        assert_eq!(evidence.favourite(Some(Backend::Legacy)), (Backend::Legacy, Grounds::Flag));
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

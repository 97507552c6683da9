//! Chooses between iptables-legacy and iptables-nft. Rules in the one that the host does not use
//! are accepted, and then fight with the host's own.

use std::fmt;
use std::sync::LazyLock;

use super::fingerprint;
use super::probe::{self, Loading, Probe};
use super::rules::Listing;
use super::tool::Error;
use super::toolbox::Toolbox;
use crate::config::Backend;
use crate::host::kconfig::Version;
use crate::host::modules;
use crate::net::{Family, PerFamily};

/// Before this version only the first nat table to register sees any packet, even if empty.
const SHARED_NAT_HOOKS: Version = Version(4, 18);

pub const SPLIT_FIX: &str =
    "point every program at one backend (update-alternatives --config iptables), then reboot";

/// What one family's tables in one backend say.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Traces {
    pub kubelet: bool,
    pub foreign_rules: usize,
    pub proxy_rules: bool,
    pub kube_proxy_rules: bool,
    pub ipvs_leftovers: bool,
}

impl From<&Listing> for Traces {
    fn from(listing: &Listing) -> Traces {
        Traces {
            kubelet: listing.kubelet_hint,
            foreign_rules: listing.foreign_rules,
            proxy_rules: listing.has_proxy_rules(),
            kube_proxy_rules: listing.kube_proxy_rules,
            ipvs_leftovers: listing.ipvs_leftovers,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Evidence {
    /// Indexed by [`Backend`].
    pub traces: [PerFamily<Traces>; 2],
    /// On an old kernel, the backend whose nat table is the one that works.
    pub sole_nat: Option<Backend>,
    pub plain: Option<Backend>,
}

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
}

impl fmt::Display for Grounds {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Grounds::Flag => "--iptables-backend says so",
            Grounds::SoleNat => "before Linux 4.18 only the first nat table works, and it is there",
            Grounds::Kubelet => "kubelet's chains are there",
            Grounds::ForeignRules => "other programs hold more rules there",
            Grounds::ProxyRules => "the proxy's rules are already there",
            Grounds::Plain => "plain iptables is that",
            Grounds::NoEvidence => "nothing speaks for the other",
            Grounds::OtherFails => "the other fails the probe",
        })
    }
}

impl Evidence {
    pub async fn gather(toolbox: &Toolbox) -> Evidence {
        let mut evidence = Evidence { plain: toolbox.plain, ..Evidence::default() };
        for backend in Backend::BOTH {
            for family in Family::BOTH {
                evidence.refresh(toolbox, backend, family).await;
            }
        }
        evidence.note_sole_nat();
        evidence
    }

    /// On an old kernel, remembers which nat table came first; that may be our own.
    pub fn note_sole_nat(&mut self) {
        static IS_OLD: LazyLock<bool> = LazyLock::new(|| {
            Version::parse(&modules::release()).is_some_and(|version| version < SHARED_NAT_HOOKS)
        });
        if *IS_OLD && self.sole_nat.is_none() {
            let nft_nat = || {
                fingerprint::nft_tables().is_ok_and(|all| all.iter().any(|(_, name)| name == "nat"))
            };
            self.sole_nat = (fingerprint::has_legacy_nat().then_some(Backend::Legacy))
                .or_else(|| nft_nat().then_some(Backend::Nft));
        }
    }

    pub async fn refresh(&mut self, toolbox: &Toolbox, backend: Backend, family: Family) {
        let Some(tool) = toolbox.usable(backend, family) else { return };
        match tool.list().await {
            Ok(listing) => self.traces[backend as usize][family] = Traces::from(&listing),
            Err(error) => log::debug!("cannot list the {backend} backend: {error}"),
        }
    }

    pub fn count(&self, backend: Backend, measure: impl Fn(&Traces) -> usize) -> usize {
        self.traces[backend as usize].0.iter().map(measure).sum()
    }

    pub fn has(&self, backend: Backend, sign: impl Fn(&Traces) -> bool) -> bool {
        self.traces[backend as usize].0.iter().any(sign)
    }

    pub fn favourite(&self) -> (Backend, Grounds) {
        let more = |measure: &dyn Fn(Backend) -> usize| {
            Backend::BOTH.into_iter().find(|backend| measure(*backend) > measure(backend.other()))
        };
        let by_rank = [
            (self.sole_nat, Grounds::SoleNat),
            (more(&|backend| self.has(backend, |traces| traces.kubelet).into()), Grounds::Kubelet),
            (
                more(&|backend| self.count(backend, |traces| traces.foreign_rules)),
                Grounds::ForeignRules,
            ),
            (
                more(&|backend| self.has(backend, |traces| traces.proxy_rules).into()),
                Grounds::ProxyRules,
            ),
            (self.plain, Grounds::Plain),
        ];
        let decisive = by_rank.into_iter().find_map(|(backend, reason)| Some((backend?, reason)));
        decisive.unwrap_or((Backend::Legacy, Grounds::NoEvidence))
    }

    /// What to say if others write to the backend that we do not use.
    pub fn split(&self, ours: Backend) -> Option<String> {
        let other = ours.other();
        let rules = self.count(other, |traces| traces.foreign_rules);
        let kubelet_is_there = self.has(other, |t| t.kubelet) && !self.has(ours, |t| t.kubelet);
        let what = if kubelet_is_there { "kubelet's chains" } else { "rules of other programs" };
        (rules > 0 || kubelet_is_there).then(|| {
            format!("this host is split across both iptables backends: Services use {ours}, but {other} holds {what}")
        })
    }
}

pub struct Choice {
    pub backend: Backend,
    pub reason: Grounds,
    pub probes: PerFamily<Probe>,
}

/// The favourite if it can serve, else the other if that can, else the one to report on.
pub async fn choose(
    toolbox: &Toolbox,
    evidence: &Evidence,
    forced: Option<Backend>,
    loading: Loading,
) -> Result<Choice, Error> {
    let (mut backend, mut reason) =
        forced.map_or_else(|| evidence.favourite(), |flag| (flag, Grounds::Flag));
    let mut ipv4 = probe::run(toolbox, backend, Family::V4, loading, None).await?;
    if !ipv4.capabilities().can_serve() && forced.is_none() {
        let second = probe::run(toolbox, backend.other(), Family::V4, loading, None).await?;
        // If neither can serve, report on one that has its tools. Where the host shows no
        // preference that is legacy, which takes fewer modules to mend.
        let is_better_to_mend = toolbox.get(backend.other(), Family::V4).is_some()
            && (toolbox.get(backend, Family::V4).is_none()
                || (backend, reason) == (Backend::Nft, Grounds::Plain));
        if second.capabilities().can_serve() || is_better_to_mend {
            (backend, reason, ipv4) = (backend.other(), Grounds::OtherFails, second);
        }
    }
    let ipv6 = match probe::run(toolbox, backend, Family::V6, loading, None).await {
        Err(Error::Broken(cause)) => Probe::without_tool(&cause),
        probe => probe?,
    };
    Ok(Choice { backend, reason, probes: PerFamily([ipv4, ipv6]) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stronger_evidence_overrules_weaker() {
        let mut evidence = Evidence { plain: Some(Backend::Nft), ..Evidence::default() };
        assert_eq!(evidence.favourite(), (Backend::Nft, Grounds::Plain));
        evidence.traces[0][Family::V4].proxy_rules = true;
        assert_eq!(evidence.favourite(), (Backend::Legacy, Grounds::ProxyRules));
        evidence.traces[1][Family::V4].foreign_rules = 3;
        assert_eq!(evidence.favourite(), (Backend::Nft, Grounds::ForeignRules));
        evidence.traces[0][Family::V6].kubelet = true;
        assert_eq!(evidence.favourite(), (Backend::Legacy, Grounds::Kubelet));
        assert!(
            evidence.split(Backend::Legacy).unwrap().ends_with("nft holds rules of other programs")
        );
        evidence.sole_nat = Some(Backend::Nft);
        assert_eq!(evidence.favourite(), (Backend::Nft, Grounds::SoleNat));
    }
}

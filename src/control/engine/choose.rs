//! Which engine should hold the rules. The proxy, `doctor` and `probe` all decide with [`choose`].
//!
//! Rules in the iptables backend that the host does not use are accepted, and then conflict with
//! the host's own. So most of this is about finding the backend that the host uses.

use model::firewall::{Engine, Fault, ScanMode, Store};
use model::kernel::{Absence, Feature, Gap, Probe};
use model::net::Family;
use model::settings::{Backend, Settings};

use super::facts::{Facts, Probed};
use crate::timers::{LONG_FALLBACK_DELAY, SHORT_FALLBACK_DELAY};

#[derive(Clone, Debug, PartialEq)]
pub enum Choice {
    Use(Chosen),
    /// Scan every engine in this way, and ask again.
    Scan(ScanMode),
    /// Probe this store, and ask again. Probe no other: a probe can register a nat table, and before
    /// Linux 4.18 the first one registered gets all packets.
    Probe(Store),
    /// This engine should be used, but the probe of this family shows that it cannot serve now.
    Blocked(Chosen, Family),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Chosen {
    pub engine: Engine,
    pub reason: EngineReason,
    /// Why native rules are not used although the mode is nftables, if that is so.
    pub objection: Option<String>,
}

/// Why an engine is the one to use.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum EngineReason {
    #[strum(to_string = "--iptables-backend selects it")]
    Flag,
    #[strum(
        to_string = "its nat table was registered first, and before Linux 4.18 only the first one sees packets"
    )]
    SoleNat,
    #[strum(to_string = "kubelet's chains are in this backend")]
    Kubelet,
    #[strum(to_string = "other programs have more rules in this backend than in the other one")]
    ForeignRules,
    #[strum(to_string = "this backend already holds a proxy's Service rules")]
    ProxyRules,
    #[strum(to_string = "the host's `iptables` command uses this backend")]
    Plain,
    #[strum(to_string = "it is the default when nothing shows which backend the host uses")]
    NoEvidence,
    #[strum(
        to_string = "the other backend failed a test of the iptables features that Services need"
    )]
    OtherFails,
    #[strum(to_string = "the proxy mode is nftables")]
    Mode,
    #[strum(to_string = "this host lacks the tools or the modules of iptables")]
    NoIptables,
}

/// `current` is the engine in use, and whether it serves IPv6 Services. A move must not lose those.
pub fn choose(settings: &Settings, facts: &Facts, current: Option<(&Chosen, bool)>) -> Choice {
    let chooser = Chooser { settings, facts };
    let chosen = match current {
        None => chooser.at_start(),
        Some((current, serves_ipv6)) => chooser.instead_of(current, serves_ipv6),
    };
    chosen.map_or_else(|other| other, Choice::Use)
}

/// The backend that the host uses, by the strongest evidence that tells the two apart.
pub fn preferred_backend(forced: Option<Backend>, facts: &Facts) -> (Backend, EngineReason) {
    let more = |measure: &dyn Fn(Backend) -> usize| {
        Backend::BOTH.into_iter().find(|backend| measure(*backend) > measure(backend.other()))
    };
    let by_rank = [
        (forced, EngineReason::Flag),
        (facts.sole_nat, EngineReason::SoleNat),
        (more(&|backend| facts.has_hint(backend).into()), EngineReason::Kubelet),
        (more(&|backend| facts.foreign_rules(backend)), EngineReason::ForeignRules),
        (more(&|backend| facts.any(backend, |it| it.proxy_rules).into()), EngineReason::ProxyRules),
        (facts.plain, EngineReason::Plain),
    ];
    let decisive = by_rank.into_iter().find_map(|(backend, reason)| Some((backend?, reason)));
    decisive.unwrap_or((Backend::Legacy, EngineReason::NoEvidence))
}

/// Says that a firewall in this backend keeps native rules from working.
pub fn firewall_objection(backend: Backend) -> String {
    format!(
        "the FORWARD or INPUT chain of iptables-{backend} drops what it has not accepted, and only iptables rules can let Services and their health checks through there"
    )
}

/// Each method returns its decision, or as the error what must happen before it can decide.
struct Chooser<'a> {
    settings: &'a Settings,
    facts: &'a Facts,
}

impl<'a> Chooser<'a> {
    fn at_start(&self) -> Result<Chosen, Choice> {
        if !self.settings.prefers_native {
            return self.iptables_or_native();
        }
        self.need_scan(ScanMode::WithoutTools)?;
        if let Some(backend) = self.facts.firewall() {
            let objection = Some(firewall_objection(backend));
            return despite(objection, self.iptables_or_native());
        }
        let Some((failed, objection)) = self.objection_to_native()? else {
            return Ok(Chosen::new(Engine::Native, EngineReason::Mode));
        };
        let chosen = despite(Some(objection), self.iptables_or_native())?;
        self.need_last_try(failed, chosen.engine)?;
        Ok(chosen)
    }

    /// No failure makes us leave an engine. Only what other programs do to the firewall does.
    fn instead_of(&self, current: &Chosen, serves_ipv6: bool) -> Result<Chosen, Choice> {
        let next = match (current.engine, self.facts.firewall()) {
            (Engine::Native, None) => None,
            (Engine::Native, Some(backend)) => {
                Some(despite(Some(firewall_objection(backend)), self.iptables())?)
            }
            (Engine::Iptables(ours), _) => self
                .better_backend(ours, current.reason)
                .map(|next| Chosen { objection: current.objection.clone(), ..next }),
        };
        let Some(next) = next else { return Ok(current.clone()) };
        for family in Family::BOTH.into_iter().filter(|it| *it == Family::V4 || serves_ipv6) {
            let store = Store { engine: next.engine, family };
            if !can_serve(self.need_probe(store)?) {
                return Err(Choice::Blocked(next, family));
            }
        }
        Ok(next)
    }

    /// The other backend, if the host has clearly moved there.
    fn better_backend(&self, ours: Backend, our_reason: EngineReason) -> Option<Chosen> {
        let facts = self.facts;
        let (preferred, reason) = preferred_backend(self.settings.backend, facts);
        let is_clear = match reason {
            EngineReason::SoleNat => true,
            EngineReason::Kubelet => facts.stale_hint != Some(preferred),
            // When kubelet's hint goes missing from our backend, a flush has likely taken the
            // other programs' rules with it, and the counts say nothing.
            EngineReason::ForeignRules if facts.had_hint(ours) && !facts.has_hint(ours) => false,
            // The margin keeps counts that cross back and forth from moving us each time.
            EngineReason::ForeignRules => {
                facts.foreign_rules(preferred) > 2 * facts.foreign_rules(ours) + 2
                    || our_reason == EngineReason::OtherFails
            }
            _ => false,
        };
        (preferred != ours && is_clear).then(|| Chosen::new(preferred.into(), reason))
    }

    /// The store that keeps native rules from serving with every feature, and the words for that.
    fn objection_to_native(&self) -> Result<Option<(Store, String)>, Choice> {
        for store in Family::BOTH.map(|family| Store { engine: Engine::Native, family }) {
            let outcome = self.need_probe(store)?;
            let objection = match outcome.as_ref().map(|probe| probe.gap_in_rules()) {
                Ok(None) => continue,
                Ok(Some((feature, Gap { module, symbol, why, fix, .. }))) => format!(
                    "nftables has no {} {} here ({module}, {symbol}): {why}. Fix: {fix}",
                    store.family,
                    feature.name()
                ),
                Err(fault) => format!("nftables could not be tried: {fault}"),
            };
            let is_serving = self.facts.any(Engine::Native, |rules| rules.own_rules);
            let delay = if is_serving { LONG_FALLBACK_DELAY } else { SHORT_FALLBACK_DELAY };
            if may_pass(outcome) && !self.facts.has_failed_for(store, delay) {
                return Err(Choice::Blocked(
                    Chosen::new(Engine::Native, EngineReason::Mode),
                    store.family,
                ));
            }
            return Ok(Some((store, objection)));
        }
        Ok(None)
    }

    /// Native rules are the last resort on a host that lacks both backends.
    fn iptables_or_native(&self) -> Result<Chosen, Choice> {
        let is_absent = |backend: Backend| matches!(self.facts.probe(ipv4(backend)), Some(Ok(probe)) if probe.lacks_prerequisite());
        match self.iptables() {
            Err(Choice::Blocked(..))
                if Backend::BOTH.into_iter().all(is_absent)
                    && can_serve(self.need_probe(ipv4(Engine::Native))?) =>
            {
                Ok(Chosen::new(Engine::Native, EngineReason::NoIptables))
            }
            other => other,
        }
    }

    /// The preferred backend if it can serve, and else the other one.
    fn iptables(&self) -> Result<Chosen, Choice> {
        self.need_scan(ScanMode::WithTools)?;
        let (preferred, reason) = preferred_backend(self.settings.backend, self.facts);
        let (chosen, first) =
            (Chosen::new(preferred.into(), reason), self.need_probe(ipv4(preferred))?);
        if can_serve(first) {
            return Ok(chosen);
        }
        if !self.may_fall_back(preferred, reason, first) {
            return Err(Choice::Blocked(chosen, Family::V4));
        }
        let other = Chosen::new(preferred.other().into(), EngineReason::OtherFails);
        let second = self.need_probe(ipv4(other.engine))?;
        if can_serve(second) {
            self.need_last_try(ipv4(preferred), other.engine)?;
            return Ok(other);
        }
        // Report on a backend that has its tools. If only the `iptables` command speaks for nft,
        // report on legacy, which needs fewer modules.
        let is_other_easier = matches!((first, second), (Ok(first), Ok(second)) if !lacks_tools(second)
            && (lacks_tools(first) || (preferred, reason) == (Backend::Nft, EngineReason::Plain)));
        Err(Choice::Blocked(if is_other_easier { other } else { chosen }, Family::V4))
    }

    /// Whether the preferred backend has failed clearly enough, or for long enough, to try the other.
    fn may_fall_back(&self, preferred: Backend, reason: EngineReason, outcome: &Probed) -> bool {
        let is_serving = self.facts.any(preferred, |rules| rules.proxy_rules);
        let is_weak = matches!(reason, EngineReason::Plain | EngineReason::NoEvidence);
        let has_failed_for = |delay| self.facts.has_failed_for(ipv4(preferred), delay);
        match outcome {
            _ if reason == EngineReason::Flag => false,
            Err(Fault::Locked | Fault::NoPermission) => false,
            Err(fault) if self.facts.cannot_wait && fault.is_unrelated_to_backend() => false,
            Ok(probe) if lacks_tools(probe) || !is_serving => true,
            Err(Fault::Failed { .. } | Fault::CannotRun { .. }) if is_weak && !is_serving => {
                has_failed_for(SHORT_FALLBACK_DELAY)
            }
            _ => has_failed_for(LONG_FALLBACK_DELAY),
        }
    }

    /// A fault may have ended between two probes. So an engine is given up for one only if it fails
    /// again after its fallback has worked.
    fn need_last_try(&self, failed: Store, fallback: Engine) -> Result<(), Choice> {
        let is_older =
            self.facts.probe_position(failed) < self.facts.probe_position(ipv4(fallback));
        match is_older && self.facts.probe(failed).is_some_and(may_pass) {
            true => Err(Choice::Probe(failed)),
            false => Ok(()),
        }
    }

    fn need_scan(&self, mode: ScanMode) -> Result<(), Choice> {
        self.facts.are_scanned(mode).then_some(()).ok_or(Choice::Scan(mode))
    }

    fn need_probe(&self, store: Store) -> Result<&'a Probed, Choice> {
        self.facts.probe(store).ok_or(Choice::Probe(store))
    }
}

impl Chosen {
    pub fn new(engine: Engine, reason: EngineReason) -> Chosen {
        Chosen { engine, reason, objection: None }
    }
}

/// Adds to a decision for iptables why native rules are not used.
fn despite(
    objection: Option<String>,
    mut decision: Result<Chosen, Choice>,
) -> Result<Chosen, Choice> {
    if let Ok(chosen) | Err(Choice::Blocked(chosen, _)) = &mut decision {
        chosen.objection = objection.filter(|_| chosen.engine != Engine::Native);
    }
    decision
}

fn ipv4(engine: impl Into<Engine>) -> Store {
    Store { engine: engine.into(), family: Family::V4 }
}

fn can_serve(outcome: &Probed) -> bool {
    outcome.as_ref().is_ok_and(|probe| probe.capabilities().can_serve())
}

/// Whether a probe's failure may end by itself.
fn may_pass(outcome: &Probed) -> bool {
    match outcome {
        Ok(probe) => probe.has_unexplained_gap_in_rules(),
        Err(fault) => *fault != Fault::NoPermission,
    }
}

fn lacks_tools(probe: &Probe) -> bool {
    probe.gaps.get(&Feature::NatTable).is_some_and(|gap| gap.cause == Absence::NoTool)
}

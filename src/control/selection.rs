//! Chooses between native nftables and iptables. [`Choice`] then chooses iptables' backend.
//!
//! Native is taken only at start: if the mode asks for it, or if the host has no iptables. It is left
//! only for a firewall in iptables that would drop what our table has translated.

use std::rc::Rc;
use std::time::Instant;

use model::firewall::{Engine, Fault, ProbeScope, ScanMode, Store};
use model::kernel::Probe;
use model::net::{Family, PerFamily};
use model::settings::{Backend, Settings};

use super::choice::{Choice, Decision};
use super::evidence::{self, EngineReason, Evidence};
use super::step::Step;
use super::surveys::Surveys;
use super::timers::{self, Patience};
use super::{FirewallAction, Reason, Timer};

pub(super) struct Selection {
    forced: Option<Backend>,
    stage: Stage,
    /// While iptables is in use, or is being tried.
    pub choice: Option<Choice>,
    /// Why the mode's native rules are not used, if so.
    pub objection: Option<String>,
}

enum Stage {
    /// The mode is nftables. The next attempt is due then.
    Waiting(Instant, Patience),
    Surveying(Patience),
    /// With the probe of IPv4, once it is IPv6's turn.
    Probing(Patience, Option<Probe>),
    Iptables,
    /// iptables is absent, as this probe of it says.
    LastResort(Rc<Probe>),
    Native,
}

pub(super) enum Selected {
    Use(Engine, EngineReason, PerFamily<Option<Rc<Probe>>>),
    /// Nothing can serve, and this says why.
    Unservable(Rc<Probe>),
}

fn probe_native(family: Family, step: &mut Step) {
    step.act(FirewallAction::Probe(Store { engine: Engine::Native, family }, ProbeScope::First));
}

impl Selection {
    pub fn new(settings: &Settings, now: Instant) -> Selection {
        let (forced, stage) = (settings.backend, Stage::Waiting(now, Patience::new(now)));
        let mut selection = Selection { forced, stage, choice: None, objection: None };
        if !settings.prefers_native {
            selection.turn_to_iptables(None, now);
        }
        selection
    }

    fn turn_to_iptables(&mut self, objection: Option<String>, now: Instant) {
        (self.stage, self.choice, self.objection) =
            (Stage::Iptables, Some(Choice::new(self.forced, false, now)), objection);
    }

    /// Whether we are about to move, as far as can be told.
    pub fn is_moving(&self) -> bool {
        self.choice.as_ref().is_some_and(Choice::is_moving)
    }

    pub fn awaits(&self, probed: Store) -> bool {
        match probed.tables() {
            Some(tables) => self.choice.as_ref().is_some_and(|choice| choice.awaits(tables)),
            None => matches!(self.stage, Stage::Probing(..) | Stage::LastResort(_)),
        }
    }

    pub fn advance(&mut self, surveys: &mut Surveys, step: &mut Step) {
        match self.stage {
            Stage::Waiting(until, patience) if step.is_due(Timer::Choose, until) => {
                surveys.request_both(ScanMode::Bare);
                self.stage = Stage::Surveying(patience);
            }
            Stage::Surveying(patience) if !surveys.is_busy() => {
                if surveys.fault().is_some() && step.now - patience.since < timers::BRIEF_LOYALTY {
                    self.try_later(patience, step.now);
                    return self.advance(surveys, step);
                }
                match surveys.evidence.bars_native() {
                    None => {
                        self.stage = Stage::Probing(patience, None);
                        probe_native(Family::V4, step);
                    }
                    objection => self.turn_to_iptables(objection, step.now),
                }
            }
            Stage::Native if surveys.evidence.bars_native().is_some() != self.choice.is_some() => {
                self.choice =
                    self.choice.is_none().then(|| Choice::new(self.forced, true, step.now));
                step.recover(Reason::SyncFailing, super::choice::SUBJECT);
            }
            _ => {}
        }
        if let Some(choice) =
            self.choice.as_mut().filter(|_| !matches!(self.stage, Stage::LastResort(_)))
        {
            choice.advance(surveys, step);
        }
    }

    fn try_later(&mut self, mut patience: Patience, now: Instant) {
        self.stage = Stage::Waiting(patience.after_fault(now), patience);
    }

    /// `serves_ipv6` is whether a move must keep that family.
    pub fn probed(
        &mut self,
        store: Store,
        outcome: Result<Probe, Fault>,
        serves_ipv6: bool,
        surveys: &Surveys,
        step: &mut Step,
    ) -> Option<Selected> {
        if store.engine == Engine::Native {
            return self.probed_native(outcome, &surveys.evidence, step);
        }
        let is_native = matches!(self.stage, Stage::Native);
        match self.choice.as_mut()?.probed(outcome, serves_ipv6, surveys, step)? {
            Decision::Use(backend, grounds, probes) => {
                if is_native {
                    (self.stage, self.objection) =
                        (Stage::Iptables, surveys.evidence.bars_native());
                }
                Some(Selected::Use(Engine::Iptables(backend), grounds, probes))
            }
            Decision::Unservable { .. } if is_native => None,
            Decision::Unservable { probe, is_absent: true } => {
                self.stage = Stage::LastResort(probe);
                probe_native(Family::V4, step);
                None
            }
            Decision::Unservable { probe, .. } => Some(Selected::Unservable(probe)),
        }
    }

    fn probed_native(
        &mut self,
        outcome: Result<Probe, Fault>,
        evidence: &Evidence,
        step: &mut Step,
    ) -> Option<Selected> {
        let (grounds, probes) = match (std::mem::replace(&mut self.stage, Stage::Iptables), outcome)
        {
            (Stage::LastResort(_), Ok(ipv4)) if ipv4.capabilities().can_serve() => {
                (EngineReason::NoIptables, [Some(ipv4), None])
            }
            (Stage::LastResort(iptables), outcome) => {
                if outcome.as_ref().map_or(true, Probe::is_in_doubt) {
                    self.choice
                        .iter_mut()
                        .for_each(|choice| choice.hurry(step.now + timers::LONGEST_RETRY));
                }
                // That iptables is missing is said anyway, and installing it would help too.
                let objection =
                    evidence::objection_to_native(Family::V4, &outcome).unwrap_or_default();
                step.log(
                    log::Level::Debug,
                    format!("native nftables cannot serve either: {objection}"),
                );
                return Some(Selected::Unservable(iptables));
            }
            (Stage::Probing(patience, ipv4), outcome) => {
                // A fault may pass, and native rules that stand are not given up so soon.
                let is_unsure = outcome.as_ref().map_or(true, Probe::is_in_doubt_of_rules);
                let loyalty = if evidence.native.0.contains(&true) {
                    timers::LOYALTY
                } else {
                    timers::BRIEF_LOYALTY
                };
                let family = if ipv4.is_some() { Family::V6 } else { Family::V4 };
                match (evidence::objection_to_native(family, &outcome), ipv4) {
                    (None, None) => {
                        self.stage = Stage::Probing(patience, outcome.ok());
                        probe_native(Family::V6, step);
                        return None;
                    }
                    (None, ipv4) => (EngineReason::Mode, [ipv4, outcome.ok()]),
                    _ if is_unsure
                        && outcome != Err(Fault::NoPermission)
                        && step.now - patience.since < loyalty =>
                    {
                        self.try_later(patience, step.now);
                        return None;
                    }
                    (objection, _) => {
                        self.turn_to_iptables(objection, step.now);
                        return None;
                    }
                }
            }
            _ => return None,
        };
        (self.stage, self.choice, self.objection) = (Stage::Native, None, None);
        step.recover(Reason::SyncFailing, super::choice::SUBJECT);
        Some(Selected::Use(
            Engine::Native,
            grounds,
            PerFamily(probes.map(|probe| probe.map(Rc::new))),
        ))
    }
}

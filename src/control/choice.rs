//! Chooses the backend, and moves to the other when the host does. Once one is chosen, no failure
//! moves us: only kubelet's chains or other programs' rules do, and they move us back as well.

use std::rc::Rc;
use std::time::Instant;

use log::Level;
use model::firewall::{Fault, ProbeScope, ScanMode, Tables};
use model::kernel::Probe;
use model::net::{Family, PerFamily};
use model::settings::Backend;

use super::evidence::{self, EngineReason, Evidence};
use super::step::Step;
use super::surveys::Surveys;
use super::timers::{self, Patience};
use super::{FirewallAction, Reason, Timer};

pub(super) const SUBJECT: &str = "probing the kernel";

pub(super) struct Choice {
    forced: Option<Backend>,
    /// Whether native rules serve meanwhile.
    is_covered: bool,
    pub chosen: Option<(Backend, EngineReason)>,
    stage: Stage,
    /// Since the backend that we want first failed.
    patience: Option<Patience>,
    /// When the last attempt began.
    began: Instant,
    /// Whether kubelet has been seen on our backend. Then only kubelet can draw us away.
    kubelet_was_here: bool,
    /// Whether kubelet's hint has been in both backends ever since we chose. The other's is then a
    /// leftover, and must not win while a flush has the live one away.
    idle_hint_is_stale: bool,
}

enum Stage {
    Settled,
    /// For evidence to last, or for the next attempt.
    Waiting(Instant),
    Surveying,
    Probing(Tables, Probing),
}

enum Probing {
    /// IPv4 on the backend that we want.
    Wanted(EngineReason),
    /// IPv4 on the other, at start, after this became of the wanted one.
    Fallback(EngineReason, Result<Probe, Fault>),
    /// The wanted one once more, since whatever kept its probe from running may be over.
    LastChance(EngineReason, Probe),
    /// Before a move, which must not cost us a family that we serve.
    Ipv6(EngineReason, Probe),
}

pub(super) enum Decision {
    Use(Backend, EngineReason, PerFamily<Option<Rc<Probe>>>),
    /// Neither backend can serve, and the probe says why. `is_absent` if both lack tools or modules.
    Unservable {
        probe: Rc<Probe>,
        is_absent: bool,
    },
}

impl Choice {
    pub fn new(forced: Option<Backend>, is_covered: bool, now: Instant) -> Choice {
        Choice {
            forced,
            is_covered,
            chosen: None,
            stage: Stage::Waiting(now),
            patience: None,
            began: now,
            kubelet_was_here: false,
            idle_hint_is_stale: false,
        }
    }

    /// Whether we are about to move, as far as can be told.
    pub fn is_moving(&self) -> bool {
        !matches!(self.stage, Stage::Settled) && self.patience.is_none()
    }

    pub fn awaits(&self, probed: Tables) -> bool {
        matches!(self.stage, Stage::Probing(tables, _) if tables == probed)
    }

    /// Modules or tools have changed, so what failed may work now.
    pub fn installed_changed(&mut self, now: Instant) {
        if let Some(patience) = &mut self.patience {
            patience.renew(now);
            self.hurry(now);
        }
    }

    /// The next attempt comes no later than `at`.
    pub fn hurry(&mut self, at: Instant) {
        if let Stage::Waiting(until) = &mut self.stage {
            *until = at.min(*until);
        }
    }

    pub fn advance(&mut self, surveys: &mut Surveys, step: &mut Step) {
        let wanted = self.wanted(&surveys.evidence);
        match (&self.stage, wanted) {
            (Stage::Probing(..), _) => {}
            (_, None) => (self.stage, self.patience) = (Stage::Settled, None),
            (Stage::Settled, Some((backend, why))) => {
                let since = surveys.steady_since(backend).filter(|_| why == EngineReason::Kubelet);
                self.stage = Stage::Waiting(since.unwrap_or(step.now) + timers::CONFIRMATION);
                self.advance(surveys, step);
            }
            (Stage::Waiting(until), Some(_)) if !step.is_due(Timer::Choose, *until) => {}
            // The evidence has been confirmed already; it is only the probe that keeps failing.
            (Stage::Waiting(_), Some((backend, why)))
                if (self.chosen.is_some() || self.is_covered) && self.patience.is_some() =>
            {
                self.began = step.now;
                self.probe(backend, Family::V4, Probing::Wanted(why), step);
            }
            (Stage::Waiting(_), Some(_)) => {
                surveys.request_both(ScanMode::Tools);
                (self.stage, self.began) = (Stage::Surveying, step.now);
            }
            (Stage::Surveying, Some(_)) if surveys.is_busy() => {}
            (Stage::Surveying, Some((backend, why))) => match surveys.fault().cloned() {
                Some(fault)
                    if self.chosen.is_none() && !self.has_waited(timers::BRIEF_LOYALTY, step) =>
                {
                    self.try_later(Err(&fault), step);
                    self.advance(surveys, step);
                }
                _ => self.probe(backend, Family::V4, Probing::Wanted(why), step),
            },
        }
    }

    /// The hint may have been seen twice only because it moved between the two surveys.
    pub fn first_listed(&mut self, ours: Backend, evidence: &Evidence) {
        self.idle_hint_is_stale &= evidence.has(ours, |scan_result| scan_result.kubelet);
    }

    /// The backend that we should be on and are not.
    fn wanted(&mut self, evidence: &Evidence) -> Option<(Backend, EngineReason)> {
        let (favourite, why) = evidence.favourite(self.forced);
        let Some((ours, our_grounds)) = self.chosen else { return Some((favourite, why)) };
        let has_hint = |backend| evidence.has(backend, |scan_result| scan_result.kubelet);
        self.kubelet_was_here |= has_hint(ours);
        self.idle_hint_is_stale &= has_hint(ours.other());
        let is_drawn = match why {
            EngineReason::SoleNat => true,
            EngineReason::Kubelet => !self.idle_hint_is_stale,
            EngineReason::ForeignRules => {
                // A margin, so that counts that cross back and forth do not toss us about.
                let is_clear =
                    evidence.foreign_rules(favourite) > 2 * evidence.foreign_rules(ours) + 2;
                (is_clear || our_grounds == EngineReason::OtherFails)
                    && (!self.kubelet_was_here || has_hint(ours))
            }
            _ => false,
        };
        (favourite != ours && is_drawn).then_some((favourite, why))
    }

    fn probe(&mut self, backend: Backend, family: Family, probing: Probing, step: &mut Step) {
        let tables = Tables { backend, family };
        self.stage = Stage::Probing(tables, probing);
        step.act(FirewallAction::Probe(tables.into(), ProbeScope::First));
    }

    pub fn probed(
        &mut self,
        outcome: Result<Probe, Fault>,
        serves_ipv6: bool,
        surveys: &Surveys,
        step: &mut Step,
    ) -> Option<Decision> {
        let Stage::Probing(Tables { mut backend, .. }, probing) =
            std::mem::replace(&mut self.stage, Stage::Settled)
        else {
            return None;
        };
        let evidence = &surveys.evidence;
        let can_serve = outcome.as_ref().is_ok_and(|probe| probe.capabilities().can_serve());
        let (why, probes) = match (probing, outcome) {
            (Probing::Wanted(why), Ok(ipv4)) if can_serve && serves_ipv6 => {
                self.probe(backend, Family::V6, Probing::Ipv6(why, ipv4), step);
                return None;
            }
            (Probing::Wanted(why), Ok(ipv4)) if can_serve => (why, [Some(ipv4), None]),
            (Probing::Ipv6(why, ipv4), Ok(ipv6)) if can_serve => (why, [Some(ipv4), Some(ipv6)]),
            (Probing::Fallback(why, Err(_)), Ok(fallback)) if can_serve => {
                self.probe(backend.other(), Family::V4, Probing::LastChance(why, fallback), step);
                return None;
            }
            (Probing::LastChance(why, _), Ok(ipv4)) if can_serve => (why, [Some(ipv4), None]),
            (Probing::LastChance(_, fallback), _) => {
                backend = backend.other();
                (EngineReason::OtherFails, [Some(fallback), None])
            }
            (Probing::Fallback(..), Ok(ipv4)) if can_serve => {
                (EngineReason::OtherFails, [Some(ipv4), None])
            }
            (Probing::Wanted(why), outcome)
                if self.may_fall_back(backend, why, &outcome, evidence, step) =>
            {
                self.probe(backend.other(), Family::V4, Probing::Fallback(why, outcome), step);
                return None;
            }
            (Probing::Fallback(why, Ok(first)), Ok(second)) => {
                let wanted = (backend.other(), why);
                self.try_later(Ok(if second.is_in_doubt() { &second } else { &first }), step);
                let is_easier = evidence::other_is_easier_to_mend(wanted, &first, &second);
                let is_absent = first.is_unequipped() && second.is_unequipped();
                let probe = if is_easier { second } else { first }.into();
                return Some(Decision::Unservable { probe, is_absent });
            }
            (Probing::Fallback(_, Ok(_)), outcome @ Err(_))
            | (Probing::Fallback(_, outcome), _)
            | (Probing::Wanted(_) | Probing::Ipv6(..), outcome) => {
                self.try_later(outcome.as_ref(), step);
                let probe = outcome.ok().filter(|_| self.chosen.is_none())?;
                return Some(Decision::Unservable { probe: probe.into(), is_absent: false });
            }
        };
        step.recover(Reason::SyncFailing, SUBJECT);
        let has_hint = |backend| evidence.has(backend, |scan_result| scan_result.kubelet);
        self.idle_hint_is_stale =
            surveys.fault().is_none() && Backend::BOTH.into_iter().all(has_hint);
        (self.chosen, self.kubelet_was_here, self.patience) = (Some((backend, why)), false, None);
        if why == EngineReason::OtherFails {
            // The wanted backend has only just failed, so no move is near that old rules should wait for.
            (self.stage, self.patience) =
                (Stage::Waiting(step.now + timers::CONFIRMATION), Some(Patience::new(step.now)));
        }
        Some(Decision::Use(backend, why, PerFamily(probes.map(|probe| probe.map(Rc::new)))))
    }

    /// Whether to try the other backend at start, now that the wanted one has failed.
    fn may_fall_back(
        &self,
        wanted: Backend,
        why: EngineReason,
        outcome: &Result<Probe, Fault>,
        evidence: &Evidence,
        step: &Step,
    ) -> bool {
        let is_serving = evidence.has(wanted, |scan_result| scan_result.proxy_rules);
        let is_weak = matches!(why, EngineReason::Plain | EngineReason::NoEvidence);
        match outcome {
            _ if self.chosen.is_some() || self.forced.is_some() => false,
            Err(Fault::Locked | Fault::NoPermission) => false,
            Ok(probe) if evidence::lacks_tools(probe) || !is_serving => true,
            Err(Fault::Failed { .. } | Fault::CannotRun { .. }) if is_weak && !is_serving => {
                self.has_waited(timers::BRIEF_LOYALTY, step)
            }
            _ => self.has_waited(timers::LOYALTY, step),
        }
    }

    fn has_waited(&self, time: std::time::Duration, step: &Step) -> bool {
        self.patience.is_some_and(|patience| step.now - patience.since >= time)
    }

    fn try_later(&mut self, outcome: Result<&Probe, &Fault>, step: &mut Step) {
        let patience = self.patience.get_or_insert(Patience::new(step.now));
        let next = patience.after_probe(outcome.ok(), self.began, step.now);
        match (self.chosen, outcome) {
            (Some((ours, _)), _) => {
                let message = format!(
                    "not switching to the {} backend, which the host uses, because it failed a test of the iptables features that Services need",
                    ours.other()
                );
                step.log(Level::Debug, message);
            }
            (None, Ok(_)) => step.recover(Reason::SyncFailing, SUBJECT),
            (None, Err(fault)) => {
                step.fail(
                    Reason::SyncFailing,
                    SUBJECT,
                    format!("cannot probe the kernel: {fault}"),
                );
            }
        }
        // While nothing is served, no backstop may take hours.
        let latest =
            (self.chosen.is_none() && !self.is_covered).then(|| step.now + timers::LOYALTY);
        self.stage = Stage::Waiting(latest.map_or(next, |latest| next.min(latest)));
    }
}

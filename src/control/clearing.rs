//! Removes a proxy's rules where they would only grow stale, and only once others serve instead:
//! from the idle backend, and our own when a kube-proxy has come that does not write our tables.

use std::time::Instant;

use log::Level;
use model::firewall::{Engine, Fault, Removal, Stale, Store, Tables};
use model::net::{Family, PerFamily};

use super::role::Sighting;
use super::step::Step;
use super::surveys::Surveys;
use super::timers::{self, Patience};
use super::{Evidence, FirewallAction, Reason, Timer, is_replaced};

#[derive(Default)]
pub(super) struct Clearing {
    pub running_since: Option<Instant>,
    /// Whether only a survey has kept a removal back, whose end then calls for a fresh look.
    pub is_held_up: bool,
    /// After a failure: when to try again.
    retry: Option<(Instant, Patience)>,
    /// What could not be removed, the latest last. It must not hold up the rest.
    stuck: Vec<Stale>,
}

impl Clearing {
    /// `stale` is all that is to be cleared, each with whether its localnet guard may go too.
    pub fn advance(&mut self, stale: &[(Stale, bool)], step: &mut Step) {
        let failed_as = |stale: &Stale| self.stuck.iter().position(|it| it == stale);
        if let Some(&(stale, takes_localnet_guard)) =
            stale.iter().min_by_key(|(it, _)| failed_as(it))
            && self.running_since.is_none()
            && (failed_as(&stale).is_none()
                || self.retry.is_none_or(|(at, _)| step.is_due(Timer::Clear, at)))
        {
            self.running_since = Some(step.now);
            step.act(FirewallAction::Remove(
                stale,
                Removal { takes_localnet_guard, spares_forwarding: true },
            ));
        }
    }

    pub fn removed(
        &mut self,
        stale: Stale,
        outcome: Result<usize, Fault>,
        evidence: &mut Evidence,
        step: &mut Step,
    ) {
        let (family, place) = match stale {
            Stale::In(Store { engine, family }) => (family, format!("the {engine} backend")),
            Stale::NftablesMode(family) => {
                (family, "the table of kube-proxy's nftables mode".into())
            }
        };
        let began = self.running_since.take().unwrap_or(step.now);
        self.stuck.retain(|it| *it != stale);
        match outcome {
            Ok(chains) => {
                if chains > 0 {
                    let message = format!("removed stale {family} proxy rules from {place}");
                    step.log(Level::Info, message);
                }
                match stale {
                    Stale::In(store) => evidence.note_proxy_rules(store, false),
                    Stale::NftablesMode(_) => evidence.nftables_mode[family] = false,
                }
                match &mut self.retry {
                    // Whatever kept the others from going may be over.
                    Some((at, _)) if !self.stuck.is_empty() => *at = step.now,
                    _ => self.forget_failure(step),
                }
            }
            Err(fault) => {
                self.stuck.push(stale);
                let mut patience = self.retry.map_or(Patience::new(step.now), |(_, it)| it);
                // One that hung has done its waiting.
                self.retry = Some((patience.after_fault(began), patience));
                let message = format!("cannot remove the old {family} rules from {place}: {fault}");
                step.fail(Reason::SyncFailing, "clearing old rules", message);
            }
        }
    }

    /// Someone else may have removed what we could not.
    pub fn keep_stuck(&mut self, evidence: &Evidence, step: &mut Step) {
        self.stuck.retain(|stale| evidence.shows(*stale));
        if self.stuck.is_empty() {
            self.forget_failure(step);
        }
    }

    pub fn forget_failure(&mut self, step: &mut Step) {
        self.stuck.clear();
        if self.retry.take().is_some() {
            step.recover(Reason::SyncFailing, "clearing old rules");
        }
    }
}

/// On standby: waits until the rival's own rules stand, and then has ours removed.
pub(super) struct Withdrawal {
    ours: Engine,
    sighting: Sighting,
    phase: Withdrawing,
    patience: Patience,
}

#[derive(Clone, Copy, PartialEq)]
enum Withdrawing {
    Waiting(Instant),
    Surveying,
    Confirmed,
}

impl Withdrawal {
    pub fn new(ours: Engine, sighting: Sighting, now: Instant) -> Option<Withdrawal> {
        let phase = Withdrawing::Waiting(now + timers::VACANCY);
        let withdrawal = Withdrawal { ours, sighting, phase, patience: Patience::new(now) };
        (sighting != Sighting::OurTables).then_some(withdrawal)
    }

    /// The rival is still at work on its rules.
    pub fn postpone(&mut self, now: Instant) {
        self.phase = Withdrawing::Waiting(now + timers::VACANCY);
    }

    /// The rival's rules are to be looked at again before any more of ours go.
    pub fn doubt(&mut self, now: Instant) {
        self.phase = Withdrawing::Waiting(self.patience.after_fault(now));
    }

    /// The tables that may be cleared now.
    pub fn advance(
        &mut self,
        surveys: &mut Surveys,
        (ipvs_footprint, services): (usize, PerFamily<usize>),
        step: &mut Step,
    ) -> Vec<Store> {
        let evidence = &surveys.evidence;
        let is_ours = |store: &Store| {
            evidence.has_proxy_rules(*store)
                && !store.tables().is_some_and(|it| evidence.of(it).kube_proxy_rules)
        };
        let stores = Family::BOTH.map(|family| Store { engine: self.ours, family });
        let standing: Vec<Store> = stores.into_iter().filter(is_ours).collect();
        let other_proxy_serves = PerFamily::new(|family| match self.sighting {
            Sighting::IdleBackend => self
                .ours
                .idle_backends()
                .any(|backend| evidence.of(Tables { backend, family }).kube_proxy_serves()),
            Sighting::NftablesMode => evidence.nftables_mode[family],
            Sighting::IpvsMode => ipvs_footprint > 1,
            Sighting::OurTables => false,
        });
        let may_go = |store: &Store| {
            is_replaced(store.family, services[store.family] > 0, other_proxy_serves)
        };
        let replaced: Vec<Store> = standing.iter().copied().filter(may_go).collect();
        match self.phase {
            Withdrawing::Waiting(at) if !standing.is_empty() && step.is_due(Timer::Clear, at) => {
                surveys.request_both(self.ours.scan_mode());
                self.phase = Withdrawing::Surveying;
            }
            Withdrawing::Surveying if !surveys.is_busy() => {
                self.phase = Withdrawing::Confirmed;
                if surveys.fault().is_some() {
                    self.doubt(step.now);
                }
                return self.advance(surveys, (ipvs_footprint, services), step);
            }
            Withdrawing::Confirmed if replaced.is_empty() => {
                self.doubt(step.now);
                return self.advance(surveys, (ipvs_footprint, services), step);
            }
            Withdrawing::Confirmed => return replaced,
            _ => {}
        }
        Vec::new()
    }
}

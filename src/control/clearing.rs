//! Removes a proxy's rules where they would only grow stale, and only once others serve instead:
//! from the idle backend, and our own when a kube-proxy has come that does not write our tables.

use std::time::Instant;

use log::Level;

use super::role::Sighting;
use super::step::Step;
use super::surveys::Surveys;
use super::timers::{self, Patience};
use super::{Evidence, FirewallAction, Reason, Timer};
use crate::dataplane::{Engine, Fault, Removal, Stale, Store};
use crate::net::Family;

#[derive(Default)]
pub(super) struct Clearing {
    pub running_since: Option<Instant>,
    /// After a failure: when to try again.
    retry: Option<(Instant, Patience)>,
}

impl Clearing {
    /// `stale` are the next tables to clear, and whether their localnet guard may go too.
    pub fn advance(&mut self, stale: Option<(Stale, bool)>, step: &mut Step) {
        if let Some((stale, takes_localnet_guard)) = stale.filter(|_| self.running_since.is_none())
            && self.retry.is_none_or(|(at, _)| step.is_due(Timer::Clear, at))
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
                self.forget_failure(step);
            }
            Err(fault) => {
                let mut patience = self.retry.map_or(Patience::new(step.now), |(_, it)| it);
                // One that hung has done its waiting.
                self.retry = Some((patience.after_fault(began), patience));
                let message = format!("cannot remove the old {family} rules from {place}: {fault}");
                step.fail(Reason::SyncFailing, "clearing old rules", message);
            }
        }
    }

    pub fn forget_failure(&mut self, step: &mut Step) {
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
        // kube-proxy writes one family after the other.
        let phase = Withdrawing::Waiting(now + timers::VACANCY);
        let withdrawal = Withdrawal { ours, sighting, phase, patience: Patience::new(now) };
        (sighting != Sighting::OurTables).then_some(withdrawal)
    }

    /// After a failed removal, the rival's rules may no longer be what they were.
    pub fn doubt(&mut self, now: Instant) {
        self.phase = Withdrawing::Waiting(self.patience.after_fault(now));
    }

    /// The tables that may be cleared now.
    pub fn advance(
        &mut self,
        surveys: &mut Surveys,
        ipvs_footprint: usize,
        step: &mut Step,
    ) -> Vec<Store> {
        let evidence = &surveys.evidence;
        let is_ours = |store: &Store| {
            evidence.has_proxy_rules(*store)
                && !store.tables().is_some_and(|it| evidence.of(it).kube_proxy_rules)
        };
        let stores = Family::BOTH.map(|family| Store { engine: self.ours, family });
        let standing: Vec<Store> = stores.into_iter().filter(is_ours).collect();
        let rival_serves = match self.sighting {
            Sighting::IdleBackend => {
                self.ours.idle_backends().any(|it| evidence.has(it, |t| t.kube_proxy_rules))
            }
            Sighting::NftablesMode => evidence.nftables_mode.0.contains(&true),
            Sighting::IpvsMode => ipvs_footprint > 1,
            Sighting::OurTables => false,
        };
        match self.phase {
            Withdrawing::Waiting(at) if !standing.is_empty() && step.is_due(Timer::Clear, at) => {
                surveys.request_both(self.ours.means());
                self.phase = Withdrawing::Surveying;
            }
            Withdrawing::Surveying if !surveys.is_busy() => {
                self.phase = match rival_serves && surveys.fault().is_none() {
                    true => Withdrawing::Confirmed,
                    false => Withdrawing::Waiting(self.patience.after_fault(step.now)),
                };
                return self.advance(surveys, ipvs_footprint, step);
            }
            Withdrawing::Confirmed => return standing,
            _ => {}
        }
        Vec::new()
    }
}

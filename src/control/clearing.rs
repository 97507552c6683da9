//! Removes a proxy's rules where they would only grow stale, and only once others serve instead:
//! from the idle backend, and our own when a kube-proxy has come that does not write our tables.

use std::time::Instant;

use log::Level;

use super::role::Sighting;
use super::step::Step;
use super::surveys::Surveys;
use super::timers::{self, Patience};
use super::{Evidence, FirewallAction, Reason, Timer};
use crate::config::Backend;
use crate::dataplane::{Fault, Removal, Tables};
use crate::net::Family;

#[derive(Default)]
pub(super) struct Clearing {
    pub is_running: bool,
    /// After a failure: when to try again.
    retry: Option<(Instant, Patience)>,
}

impl Clearing {
    /// `stale` are the next tables to clear, and whether their localnet guard may go too.
    pub fn advance(&mut self, stale: Option<(Tables, bool)>, step: &mut Step) {
        if let Some((tables, takes_localnet_guard)) = stale.filter(|_| !self.is_running)
            && self.retry.is_none_or(|(at, _)| step.is_due(Timer::Clear, at))
        {
            self.is_running = true;
            step.act(FirewallAction::Remove(
                tables,
                Removal { takes_localnet_guard, spares_forwarding: true },
            ));
        }
    }

    pub fn removed(
        &mut self,
        tables: Tables,
        outcome: Result<usize, Fault>,
        evidence: &mut Evidence,
        step: &mut Step,
    ) {
        let Tables { backend, family } = tables;
        self.is_running = false;
        match outcome {
            Ok(chains) => {
                if chains > 0 {
                    let message =
                        format!("removed stale {family} proxy rules from the {backend} backend");
                    step.log(Level::Info, message);
                }
                let traces = evidence.of_mut(tables);
                (traces.proxy_rules, traces.kube_proxy_rules) = (false, false);
                self.forget_failure(step);
            }
            Err(fault) => {
                let mut patience = self.retry.map_or(Patience::new(step.now), |(_, it)| it);
                self.retry = Some((patience.after_fault(step.now), patience));
                let message = format!(
                    "cannot remove the old {family} rules from the {backend} backend: {fault}"
                );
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
    pub ours: Backend,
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
    pub fn new(ours: Backend, sighting: Sighting, now: Instant) -> Option<Withdrawal> {
        // kube-proxy writes one family after the other.
        let phase = Withdrawing::Waiting(now + timers::VACANCY);
        let withdrawal = Withdrawal { ours, sighting, phase, patience: Patience::new(now) };
        (sighting != Sighting::OurTables).then_some(withdrawal)
    }

    /// The tables that may be cleared now.
    pub fn advance(
        &mut self,
        surveys: &mut Surveys,
        ipvs_footprint: usize,
        step: &mut Step,
    ) -> Vec<Tables> {
        let evidence = &surveys.evidence;
        let is_ours = |tables: &Tables| {
            evidence.of(*tables).proxy_rules && !evidence.of(*tables).kube_proxy_rules
        };
        let tables = Family::BOTH.map(|family| Tables { backend: self.ours, family });
        let standing: Vec<Tables> = tables.into_iter().filter(is_ours).collect();
        let rival_serves = match self.sighting {
            Sighting::IdleBackend => evidence.has(self.ours.other(), |t| t.kube_proxy_rules),
            Sighting::NftablesMode => evidence.nftables_mode.0.contains(&true),
            Sighting::IpvsMode => ipvs_footprint > 1,
            Sighting::OurTables => false,
        };
        match self.phase {
            Withdrawing::Waiting(at) if !standing.is_empty() && step.is_due(Timer::Clear, at) => {
                surveys.request_both();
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

//! Which ports to listen on. kube-proxy tries for a health-check port only when it next syncs, so
//! on standby we keep those that we hold, and take any that nobody has.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Instant;

use model::HealthCheck;
use model::settings::Settings;

use super::role::Duty;
use super::step::Step;
use super::{Action, Fatal, HostAction, Listeners, Listening, OtherProxy, Reason, Timer, timers};

#[derive(Default)]
pub(super) struct Ports {
    wanted_checks: Vec<HealthCheck>,
    /// What was last asked for, and under which duty.
    asked: Listeners,
    duty: Option<(std::mem::Discriminant<Duty>, bool)>,
    is_stale: bool,
    ask_again_at: Option<Instant>,
    failed: BTreeSet<SocketAddr>,
    vacant_since: BTreeMap<SocketAddr, Instant>,
    has_listened: bool,
}

impl Ports {
    pub fn want_checks(&mut self, checks: Vec<HealthCheck>) {
        self.is_stale |= checks != self.wanted_checks;
        self.wanted_checks = checks;
    }

    /// Whether some other program holds the health or metrics port.
    pub fn has_squatter(&self) -> bool {
        self.asked.health.iter().chain(&self.asked.metrics).any(|port| self.failed.contains(port))
    }

    pub fn advance(&mut self, duty: Duty, settings: &Settings, step: &mut Step) {
        let kind = Some((std::mem::discriminant(&duty), duty == Duty::Standby(OtherProxy::Twin)));
        let is_due = self.ask_again_at.is_some_and(|at| step.is_due(Timer::Listen, at));
        if !(is_due || self.is_stale || kind != self.duty) {
            return;
        }
        let mut listeners = Listeners::default();
        match duty {
            Duty::Starting | Duty::Standby(OtherProxy::Twin) => {}
            Duty::Standby(_) => {
                let asked = self.asked.checks.iter().map(|check| check.address);
                let held: BTreeSet<_> = asked.filter(|port| !self.failed.contains(port)).collect();
                for check in &self.wanted_checks {
                    let vacant_since = self.vacant_since.get(&check.address);
                    let is_forsaken =
                        vacant_since.is_some_and(|at| *at + timers::VACANCY <= step.now);
                    match is_forsaken || held.contains(&check.address) {
                        true => listeners.checks.push(check.clone()),
                        false => listeners.watched.push(check.address),
                    }
                }
            }
            Duty::Active | Duty::Inquiring { .. } => {
                listeners.health = settings.healthz_address;
                listeners.metrics = settings.metrics_address.filter(|_| duty == Duty::Active);
                listeners.checks = self.wanted_checks.clone();
            }
        }
        (self.duty, self.is_stale, self.ask_again_at) = (kind, false, None);
        self.asked = listeners.clone();
        step.act(HostAction::Listen(listeners));
    }

    pub fn listening(
        &mut self,
        outcome: Listening,
        duty: Duty,
        settings: &Settings,
        step: &mut Step,
    ) {
        let Listening { failed, vacant } = outcome;
        let since = |port| (port, self.vacant_since.get(&port).copied().unwrap_or(step.now));
        self.vacant_since = vacant.into_iter().map(since).collect();
        if !failed.is_empty() || !self.asked.watched.is_empty() {
            self.ask_again_at = Some(step.now + timers::LOOK_EVERY);
        }
        self.failed = failed.iter().map(|(address, _)| *address).collect();

        let services: BTreeMap<_, _> = match failed.is_empty() {
            true => BTreeMap::new(),
            false => {
                self.asked.checks.iter().map(|check| (check.address, &check.service)).collect()
            }
        };
        let mut problems = Vec::new();
        // On standby, a port that is taken is the rival's.
        for (address, error) in failed.into_iter().filter(|_| !matches!(duty, Duty::Standby(_))) {
            let message = match services.get(&address) {
                Some(service) => {
                    format!(
                        "Service {service}: cannot serve its health check on {address}: {error}"
                    )
                }
                None if settings.bind_hard_fail && !self.has_listened => {
                    return step.act(Action::Quit(Fatal::CannotListen(address, error)));
                }
                None => format!("cannot listen on {address}: {error}; retrying"),
            };
            problems.push((address.to_string(), message));
        }
        self.has_listened |= duty == Duty::Active;
        step.set(Reason::PortInUse, problems);
    }
}

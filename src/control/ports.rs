//! Which ports to listen on. kube-proxy tries for a health-check port only when it next syncs, so
//! on standby we keep those that we hold, and take any that nobody has. We take the metrics port too,
//! once kube-proxy has had every chance to.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::time::Instant;

use model::HealthCheck;
use model::settings::Settings;

use crate::role::Role;
use crate::step::Step;
use crate::{Action, Fatal, HostAction, Listeners, Listening, OtherProxy, Problem, Reason, timers};

#[derive(Default)]
pub(crate) struct Ports {
    wanted_checks: Vec<HealthCheck>,
    /// What was last asked for, and in which role.
    asked: Listeners,
    role: Option<Role>,
    is_stale: bool,
    ask_again_at: Option<Instant>,
    failed: HashSet<SocketAddr>,
    vacant_since: HashMap<SocketAddr, Instant>,
    has_listened: bool,
    /// The ports that could not be opened at the last attempt.
    pub problems: Vec<Problem>,
}

impl Ports {
    pub fn want_checks(&mut self, checks: Vec<HealthCheck>) {
        self.is_stale |= checks != self.wanted_checks;
        self.wanted_checks = checks;
    }

    /// Whether some other program holds the health or metrics port.
    pub fn is_main_port_taken(&self) -> bool {
        self.asked.health.iter().chain(&self.asked.metrics).any(|port| self.failed.contains(port))
    }

    pub fn advance(&mut self, role: Role, settings: &Settings, step: &mut Step) {
        let is_due = self.ask_again_at.is_some_and(|at| step.is_due(at));
        if !(is_due || self.is_stale || Some(role) != self.role) {
            return;
        }
        let mut listeners = Listeners::default();
        match role {
            Role::Starting | Role::Standby(OtherProxy::Twin) => {}
            Role::Standby(other) => {
                let asked = self.asked.checks.iter().map(|check| check.address);
                let held: HashSet<_> = asked.filter(|port| !self.failed.contains(port)).collect();
                let is_vacant_for = |address, time| {
                    self.vacant_since.get(&address).is_some_and(|at| *at + time <= step.now)
                };
                for check in &self.wanted_checks {
                    let address = check.address;
                    match is_vacant_for(address, timers::PORT_VACANCY) || held.contains(&address) {
                        true => listeners.checks.push(check.clone()),
                        false => listeners.watched.push(address),
                    }
                }
                // kube-proxy opens both its ports together, but may wait for its Node before that.
                let has_started = matches!(other, OtherProxy::Port(_));
                let wait =
                    if has_started { timers::CONFLICT_CHECK } else { timers::KUBE_PROXY_STARTS };
                if let Some(address) = settings.metrics_address {
                    let is_held = matches!(self.role, Some(Role::Standby(_)))
                        && self.asked.metrics.is_some_and(|it| !self.failed.contains(&it));
                    match is_held || is_vacant_for(address, wait) {
                        true => listeners.metrics = Some(address),
                        false => listeners.watched.push(address),
                    }
                }
            }
            Role::Active | Role::Checking => {
                listeners.health = settings.healthz_address;
                listeners.metrics = settings.metrics_address.filter(|_| role == Role::Active);
                listeners.checks = self.wanted_checks.clone();
            }
        }
        (self.role, self.is_stale, self.ask_again_at) = (Some(role), false, None);
        self.asked = listeners.clone();
        step.act(HostAction::Listen(listeners));
    }

    pub fn listening(&mut self, outcome: Listening, settings: &Settings, step: &mut Step) {
        let (Listening { failed, vacant }, role) = (outcome, self.role.unwrap_or_default());
        let since = |port| (port, self.vacant_since.get(&port).copied().unwrap_or(step.now));
        self.vacant_since = vacant.into_iter().map(since).collect();
        if !failed.is_empty() || !self.asked.watched.is_empty() {
            self.ask_again_at = Some(step.now + timers::POLL_EVERY);
        }
        self.failed = failed.iter().map(|(address, _)| *address).collect();

        let unserved = self.asked.checks.iter().filter(|it| self.failed.contains(&it.address));
        let services: HashMap<_, _> = unserved.map(|it| (it.address, &it.service)).collect();
        self.problems.clear();
        // On standby, a port that is taken is the other proxy's.
        for (address, error) in failed.into_iter().filter(|_| !matches!(role, Role::Standby(_))) {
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
            self.problems.push(Problem::new(Reason::PortInUse, address.to_string(), message));
        }
        self.has_listened |= role == Role::Active;
    }
}

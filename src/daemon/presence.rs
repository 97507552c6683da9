//! Whether we are this node's proxy. The proxy is whoever holds its ports; while another does,
//! we write nothing.

use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::{Error, Shared};
use crate::model::HealthCheck;
use crate::status::health;
use crate::status::health_checks::HealthChecks;
use crate::status::http::{Handler, Server, Task};
use crate::status::problems::Reason;
use crate::status::rival::Rival;
use crate::status::socket::{self, ProxyState};

/// kube-proxy tries for its ports every five seconds, so it needs this long to show itself.
const FIRST_GRACE: Duration = Duration::from_secs(7);
const LONGEST_GRACE: Duration = Duration::from_secs(300);

enum Role {
    Starting,
    /// Since then.
    Active(Instant),
    /// Another edge-kube-proxy holds the control socket.
    BehindTwin,
    Behind(Rival),
    /// We have freed the ports, and wait until then for kube-proxy to take them.
    Aside(Instant),
}

struct Port {
    address: SocketAddr,
    handler: Handler,
    listener: Option<Task>,
}

pub struct Presence {
    role: Role,
    grace: Duration,
    server: Server,
    ports: Vec<Port>,
    control: Option<socket::Listener>,
    health_checks: HealthChecks,
    wanted_checks: Vec<HealthCheck>,
}

impl Presence {
    pub fn new(shared: &Rc<Shared>) -> Presence {
        let (for_health, for_metrics) = (shared.clone(), shared.clone());
        let handlers: [Handler; 2] = [
            Rc::new(move |path| health::on_health_port(path, &mut for_health.status())),
            Rc::new(move |path| {
                health::on_metrics_port(path, &for_metrics.status(), &for_metrics.settings)
            }),
        ];
        let addresses = [shared.settings.healthz_address, shared.settings.metrics_address];
        let port = |(address, handler): (Option<_>, _)| {
            Some(Port { address: address?, handler, listener: None })
        };
        let (server, health_checks, wanted_checks) = Default::default();
        let ports = addresses.into_iter().zip(handlers).filter_map(port).collect();
        Presence {
            role: Role::Starting,
            grace: FIRST_GRACE,
            server,
            ports,
            control: None,
            health_checks,
            wanted_checks,
        }
    }

    pub fn is_active(&self) -> bool {
        matches!(self.role, Role::Active(_))
    }

    pub async fn tick(&mut self, shared: &Rc<Shared>) -> Result<(), Error> {
        match self.role {
            Role::Active(_) if shared.problems().count(Reason::PortInUse) == 0 => return Ok(()),
            Role::Active(_) => return self.open_ports(shared).await,
            Role::Behind(rival) if rival.is_still_there().await => return Ok(()),
            _ => {}
        }
        if self.control.is_none() && socket::is_taken() {
            self.stand_by(Role::BehindTwin, "another edge-kube-proxy is running".into(), shared);
            return Ok(());
        }
        if matches!(self.role, Role::Starting | Role::BehindTwin) {
            self.open_control_socket(shared);
        }
        if let Some(rival) = Rival::find(&shared.settings).await {
            self.grace = FIRST_GRACE;
            self.stand_by(Role::Behind(rival), rival.to_string(), shared);
        } else if !matches!(self.role, Role::Aside(until) if Instant::now() < until) {
            if shared.status().standby.take().is_some() {
                log::info!("no other proxy is running; taking over");
            }
            self.role = Role::Active(Instant::now());
            self.open_ports(shared).await?;
        }
        Ok(())
    }

    /// Makes way for a kube-proxy that has started over our rules. If none shows itself we take
    /// over again, and wait longer if this soon recurs.
    pub fn step_aside(&mut self, shared: &Shared) {
        if matches!(self.role, Role::Active(since) if since.elapsed() > LONGEST_GRACE) {
            self.grace = FIRST_GRACE;
        }
        self.ports.iter_mut().for_each(|port| port.listener = None);
        (self.health_checks, self.wanted_checks) = Default::default();
        shared.status().families.0.iter_mut().for_each(|family| family.in_force = false);
        self.stand_by(
            Role::Aside(Instant::now() + self.grace),
            "kube-proxy's rules are back".into(),
            shared,
        );
        self.grace = LONGEST_GRACE.min(self.grace * 2);
    }

    fn stand_by(&mut self, role: Role, why: String, shared: &Shared) {
        self.role = role;
        if shared.status().standby.replace(why.clone()).as_ref() != Some(&why) {
            log::warn!("standby: {why}; writing nothing until it leaves");
        }
    }

    fn open_control_socket(&mut self, shared: &Rc<Shared>) {
        let shared = shared.clone();
        let describe = move || {
            (ProxyState::new(&shared.status(), &shared.settings), shared.cluster.borrow().objects())
        };
        self.control = socket::listen(describe)
            .inspect_err(|error| {
                log::warn!("cannot open the socket for doctor and explain under /run: {error}")
            })
            .ok();
    }

    pub async fn serve_health_checks(&mut self, wanted: Vec<HealthCheck>, shared: &Shared) {
        if wanted != self.wanted_checks {
            self.wanted_checks = wanted;
            // Only the main ports can be fatal, and they were judged when we took over.
            let _ = self.open_ports(shared).await;
        }
    }

    /// Opens every port that is wanted and not yet open.
    async fn open_ports(&mut self, shared: &Shared) -> Result<(), Error> {
        let mut failures = Vec::new();
        for Port { address, handler, listener } in
            self.ports.iter_mut().filter(|port| port.listener.is_none())
        {
            match self.server.listen(*address, false, handler.clone()) {
                Ok(task) => *listener = Some(task),
                Err(error) if shared.settings.bind_hard_fail => {
                    return Err(Error::Failed(format!("cannot listen on {address}: {error}")));
                }
                Err(error) => failures.push((
                    address.to_string(),
                    format!("cannot listen on {address}: {error}; retrying"),
                )),
            }
        }
        failures.extend(
            self.health_checks
                .update(self.wanted_checks.clone(), &self.server, &shared.status)
                .await,
        );
        shared.problems().set(Reason::PortInUse, failures);
        Ok(())
    }
}

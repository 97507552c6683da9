//! Follows the host's addresses, and keeps its sysctls and our Service routes right.

use std::io;
use std::time::Instant;

use log::Level;
use model::kernel::SysctlError;
use model::net::{Family, PerFamily};
use model::settings::Settings;
use model::{Cluster, Host, NodeConfig, RouteSource};

use crate::engine::Ipvs;
use crate::job::{Backoff, Job};
use crate::problems::{Problem, Reason};
use crate::step::Step;
use crate::{HostAction, timers};

#[derive(Default)]
pub(crate) struct HostState {
    /// Both are `None` until the host has been read.
    pub host: Option<Host>,
    pub node_configs: Option<PerFamily<NodeConfig>>,
    /// Whether writes must wait until the host is read again. A probe loads modules, whose sysctls
    /// affect the rules.
    pub awaits_reading: bool,
    /// The host is read at every poll, so this job only records failures.
    reading: Job<String>,
    /// When an address was last added to `kube-ipvs0`. It is cleared once we are the only proxy.
    pub ipvs_grew_at: Option<Instant>,

    /// The conntrack sysctls that could not be set, and when to try them again.
    refused_sysctls: Vec<SysctlError>,
    tuning: Job,
    /// Why `route_localnet` could not be set.
    pub localhost_error: Option<SysctlError>,

    are_routes_right: PerFamily<bool>,
    routing: PerFamily<Job<String>>,
    pub routes: PerFamily<usize>,
}

impl HostState {
    /// Call this after the kernel has been probed, since that loads conntrack and br_netfilter.
    pub fn kernel_probed(&mut self, step: &mut Step) {
        self.awaits_reading = true;
        self.reroute();
        step.act(HostAction::Tune);
        step.act(HostAction::Read);
    }

    pub fn reroute(&mut self) {
        self.are_routes_right = PerFamily([false; 2]);
        self.routing.0.iter_mut().for_each(Job::wake);
    }

    /// Returns whether the host has changed.
    pub fn read(&mut self, outcome: io::Result<Option<Host>>, now: Instant) -> bool {
        // Writes go ahead even if this read has failed, since old addresses are better than no
        // rules.
        self.awaits_reading = false;
        let host = match outcome {
            Ok(host) => host,
            Err(error) => {
                self.reading.fail(error.to_string(), Backoff::Urgent, now);
                return false;
            }
        };
        self.reading.succeed(now);
        let Some(host) = host else { return false };
        if self.host.as_ref().is_some_and(|old| host.ipvs_footprint > old.ipvs_footprint) {
            self.ipvs_grew_at = Some(now);
        }
        self.reroute();
        self.host.replace(host) != self.host
    }

    pub fn ipvs_footprint(&self) -> usize {
        self.host.as_ref().map_or(0, |host| host.ipvs_footprint)
    }

    pub fn ipvs(&self, step: &mut Step) -> Ipvs {
        match self.ipvs_grew_at {
            Some(at) if !step.is_due(at + timers::IPVS_SETTLES) => Ipvs::AddingServices,
            // The interface itself counts as one.
            Some(_) if self.ipvs_footprint() > 1 => Ipvs::Serving,
            _ => Ipvs::Inactive,
        }
    }

    /// Computes each family's node config again.
    pub fn reconfigure(&mut self, settings: &Settings, cluster: &Cluster) {
        let of = |host| PerFamily::new(|family| NodeConfig::new(family, settings, cluster, host));
        self.node_configs = self.host.as_ref().map(of);
        self.reroute();
    }

    /// `wants_routes` is `None` for a family whose routes are to be left alone.
    pub fn advance(&mut self, wants_routes: PerFamily<Option<bool>>, step: &mut Step) {
        if !self.refused_sysctls.is_empty() && self.tuning.start(step) {
            step.act(HostAction::Tune);
        }
        let (Some(host), Some(node_configs)) = (&self.host, &self.node_configs) else { return };
        for (family, node_config) in node_configs.iter() {
            let Some(is_wanted) = wants_routes[family] else { continue };
            if !self.are_routes_right[family] && self.routing[family].start(step) {
                let from = node_config.source_ip().filter(|_| is_wanted).and_then(|source| {
                    let holder = host.addresses.iter().find(|it| it.net.addr() == source)?;
                    Some(RouteSource { source, interface: holder.interface })
                });
                self.are_routes_right[family] = true;
                step.act(HostAction::Route(family, from));
            }
        }
    }

    pub fn tuned(&mut self, refused: Vec<SysctlError>, now: Instant) {
        self.refused_sysctls = refused;
        self.tuning.stop(now);
        self.tuning.wait_until(now + timers::SYSCTL_RETRY);
    }

    pub fn routed(&mut self, family: Family, outcome: io::Result<(usize, usize)>, step: &mut Step) {
        match outcome {
            Ok((before, after)) => {
                if before == 0 && after > 0 {
                    step.log(Level::Info, format!("no route covers the {family} ClusterIPs; adding a route for each, so that this node can reach them"));
                }
                self.routes[family] = after;
                self.routing[family].succeed(step.now);
            }
            // This is usual for a moment: a new IPv6 address cannot be a source in its first second.
            Err(error) => {
                self.are_routes_right[family] = false;
                self.routing[family].fail(error.to_string(), Backoff::Urgent, step.now);
            }
        }
    }

    /// Forgets the failures of sysctls and routes, since we set neither on standby.
    pub fn forget_failures(&mut self) {
        (self.refused_sysctls, self.localhost_error, self.routing) = Default::default();
    }

    pub fn problems(&self, problems: &mut Vec<Problem>) {
        if let Some(failure) = self.reading.failure() {
            let what = "cannot read the host's addresses";
            problems.push(failure.problem(
                Reason::RouteFailed,
                "reading the host's addresses",
                what,
            ));
        }
        for (family, job) in self.routing.iter() {
            let Some(failure) = job.failure() else { continue };
            let subject = format!("routing {family} ClusterIPs");
            let what = format!("cannot add a route for an {family} ClusterIP that has none");
            problems.push(failure.problem(Reason::RouteFailed, &subject, &what));
        }
        problems.extend(self.refused_sysctls.iter().map(|error| {
            let message =
                format!("{error}; continuing without this setting. Set the sysctl on the host");
            Problem::new(Reason::SysctlRefused, &error.name, message)
        }));
        problems.extend(self.localhost_error.iter().map(|error| {
            let message = format!("{error}; node ports will not answer on 127.0.0.1");
            Problem::new(Reason::LocalhostClosed, "route_localnet", message)
        }));
    }
}

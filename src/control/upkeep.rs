//! Follows the host's addresses, and keeps its sysctls and our Service routes right.

use std::io;
use std::time::Instant;

use log::Level;
use model::kernel::SysctlError;
use model::net::{Family, PerFamily};
use model::objects::Node;
use model::settings::Settings;
use model::{Host, NodeConfig, RouteSource};

use super::step::Step;
use super::{HostAction, Reason, Timer, timers};

const READING: &str = "reading the host's addresses";

#[derive(Default)]
pub(super) struct Upkeep {
    /// Both are `None` until the host has been read.
    pub host: Option<Host>,
    pub node_configs: Option<PerFamily<NodeConfig>>,
    /// A probe loads modules, and their switches shape the rules. So these wait for a reading.
    pub awaits_reading: bool,
    is_reading_failing: bool,
    /// `None` once every sysctl is as wanted.
    tune_at: Option<Instant>,
    routing: PerFamily<Routing>,
    pub routes: PerFamily<usize>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Routing {
    #[default]
    Due,
    Done,
    /// To be tried again at the next look. A new IPv6 address is no source for its first second.
    Failed,
}

impl Upkeep {
    /// Call once the kernel has been probed, which loads conntrack and br_netfilter.
    pub fn start(&mut self, step: &mut Step) {
        (self.awaits_reading, self.tune_at) = (true, None);
        self.reroute();
        step.act(HostAction::Tune);
        step.act(HostAction::Read);
    }

    pub fn look(&mut self, step: &mut Step) {
        self.routing
            .0
            .iter_mut()
            .filter(|it| **it == Routing::Failed)
            .for_each(|it| *it = Routing::Due);
        step.act(HostAction::Read);
    }

    pub fn reroute(&mut self) {
        self.routing = PerFamily([Routing::Due; 2]);
    }

    /// True if the host is not what it was.
    pub fn read(&mut self, outcome: io::Result<Option<Host>>, step: &mut Step) -> bool {
        let was_failing = std::mem::replace(&mut self.is_reading_failing, outcome.is_err());
        // An older reading serves better than no rules.
        self.awaits_reading = false;
        let host = match outcome {
            Ok(host) => host,
            Err(error) => {
                let message = format!("cannot read the host's addresses: {error}; retrying");
                step.fail(Reason::RouteFailed, READING, message);
                return false;
            }
        };
        if was_failing {
            step.recover(Reason::RouteFailed, READING);
        }
        let Some(host) = host else { return false };
        self.reroute();
        self.host.replace(host) != self.host
    }

    /// Works out what the rules must now be made for.
    pub fn resite(&mut self, settings: &Settings, node: Option<&Node>) {
        let node_configs =
            |host| PerFamily::new(|family| NodeConfig::new(family, settings, node, host));
        self.node_configs = self.host.as_ref().map(node_configs);
        self.reroute();
    }

    /// `routed` is `None` for a family whose routes are to be left alone.
    pub fn advance(&mut self, routed: PerFamily<Option<bool>>, step: &mut Step) {
        if self.tune_at.take_if(|at| step.is_due(Timer::Tune, *at)).is_some() {
            step.act(HostAction::Tune);
        }
        let (Some(host), Some(node_configs)) = (&self.host, &self.node_configs) else { return };
        for (family, node_config) in node_configs.iter() {
            let Some(is_wanted) = routed[family].filter(|_| self.routing[family] == Routing::Due)
            else {
                continue;
            };
            let from = node_config.source_ip().filter(|_| is_wanted).and_then(|source| {
                let holder = host.addresses.iter().find(|address| address.net.addr() == source)?;
                Some(RouteSource { source, interface: holder.interface })
            });
            self.routing[family] = Routing::Done;
            step.act(HostAction::Route(family, from));
        }
    }

    pub fn tuned(&mut self, refusals: Vec<SysctlError>, step: &mut Step) {
        self.tune_at = (!refusals.is_empty()).then(|| step.now + timers::TUNE_RETRY);
        let describe = |refusal: SysctlError| {
            let message =
                format!("{refusal}; continuing without this setting. Set the sysctl on the host");
            (refusal.name, message)
        };
        step.set(Reason::SysctlRefused, refusals.into_iter().map(describe));
    }

    pub fn routed(&mut self, family: Family, outcome: io::Result<(usize, usize)>, step: &mut Step) {
        let subject = format!("routing {family} ClusterIPs");
        match outcome {
            Ok((before, now)) => {
                if before == 0 && now > 0 {
                    let effect = "adding a route for each, so that this node can reach them";
                    step.log(
                        Level::Info,
                        format!("no route covers the {family} ClusterIPs; {effect}"),
                    );
                }
                self.routes[family] = now;
                step.recover(Reason::RouteFailed, subject);
            }
            Err(error) => {
                self.routing[family] = Routing::Failed;
                let message =
                    format!("cannot add a route for an {family} ClusterIP that has none: {error}");
                step.fail(Reason::RouteFailed, subject, message);
            }
        }
    }
}

pub(super) fn localhost_opened(outcome: Result<(), SysctlError>, step: &mut Step) {
    let subject = "route_localnet";
    match outcome {
        Ok(()) => step.recover(Reason::LocalhostClosed, subject),
        Err(refusal) => {
            let message = format!("{refusal}; node ports will not answer on 127.0.0.1");
            step.fail(Reason::LocalhostClosed, subject, message);
        }
    }
}

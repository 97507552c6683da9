//! When to delete the tracked flows that the last commits have made stale.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use model::net::{Family, Protocol};
use model::objects::Name;
use model::{Cluster, NodeConfig, Served, Sweep};

use super::writing::Writing;
use crate::step::Step;
use crate::{HostAction, Measurement, Reason, Timer, timers};

/// A TCP sweep holds the endpoints of its Services, so after a start they are taken in turns.
const SERVICES_PER_SWEEP: usize = 256;

#[derive(Default)]
pub struct Sweeping {
    running: Option<Running>,
    /// After a failure.
    retry_at: Option<Instant>,
    /// The Services that were committed after their last TCP sweep, and when the next is due.
    tcp_waiting: BTreeSet<Name>,
    tcp_at: Option<Instant>,
}

struct Running {
    since: Instant,
    sweep: Arc<Sweep>,
    tcp_services: Vec<Name>,
}

impl Sweeping {
    pub(super) fn committed(&mut self, service: Name) {
        self.tcp_waiting.insert(service);
    }

    pub(super) fn advance(
        &mut self,
        served: &mut Served,
        (cluster, writing): (&Cluster, &Writing),
        node_config: &NodeConfig,
        is_possible: bool,
        step: &mut Step,
    ) {
        if !self.tcp_waiting.is_empty() {
            self.tcp_at.get_or_insert(step.now + timers::TCP_SWEEP_DELAY);
        }
        // A sweep that has nothing to look for is skipped, and the next may then be due.
        while self.running.is_none()
            && (served.udp.has_changed() || self.tcp_at.is_some())
            && self.retry_at.is_none_or(|at| step.is_due(Timer::Sweep, at))
        {
            let mut tcp_services = Vec::new();
            let sweep = if self.tcp_at.take_if(|at| step.is_due(Timer::Sweep, *at)).is_some() {
                let next = std::iter::from_fn(|| self.tcp_waiting.pop_first());
                // The others come back when they are committed.
                let written = next.filter(|name| writing.has_settled(name));
                tcp_services.extend(written.take(SERVICES_PER_SWEEP));
                self.tcp_at = self.tcp_waiting.first().map(|_| step.now + timers::FIRST_RETRY);
                Sweep::of_tcp(cluster, &tcp_services, node_config)
            } else if served.udp.has_changed() {
                served.udp.take_sweep(node_config)
            } else {
                return;
            };
            if is_possible && !sweep.is_empty() {
                let sweep = Arc::new(sweep);
                step.act(HostAction::Sweep(node_config.family, sweep.clone()));
                self.running = Some(Running { since: step.now, sweep, tcp_services });
            }
        }
    }

    pub fn swept(
        &mut self,
        family: Family,
        outcome: io::Result<u64>,
        served: &mut Served,
        step: &mut Step,
    ) {
        let Some(Running { since, sweep, tcp_services }) = self.running.take() else { return };
        let subject = format!("clearing stale {family} flows");
        match outcome {
            Ok(flows) => {
                // The metrics are kube-proxy's, which sweeps only UDP.
                if sweep.protocol == Protocol::Udp {
                    step.measure(family, Measurement::Swept { took: step.now - since, flows });
                }
                if self.retry_at.take().is_some() {
                    step.recover(Reason::ConntrackFailing, subject);
                }
            }
            Err(error) => {
                match sweep.protocol {
                    Protocol::Udp => served.udp.retry(&sweep),
                    _ => self.tcp_waiting.extend(tcp_services),
                }
                self.retry_at = Some(step.now + timers::LONGEST_RETRY);
                step.fail(Reason::ConntrackFailing, &subject, format!("{subject}: {error}"));
            }
        }
    }
}

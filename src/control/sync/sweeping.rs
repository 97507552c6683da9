//! When to delete the conntrack entries that the last commits have made stale.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use model::net::{Family, Protocol};
use model::objects::Name;
use model::{Cluster, NodeConfig, Served, Sweep};

use super::writing::Writing;
use crate::job::{Backoff, Job};
use crate::step::Step;
use crate::{HostAction, Measurement, timers};

/// A TCP sweep holds the endpoints of its Services in memory, so it takes only so many at a time.
const SERVICES_PER_SWEEP: usize = 256;

#[derive(Default)]
pub struct Sweeping {
    pub job: Job<io::Error>,
    /// The running sweep, with its Services if it is for TCP.
    running: Option<(Arc<Sweep>, Vec<Name>)>,
    /// The Services that were committed after their last TCP sweep, and when the next one is due.
    tcp_waiting: BTreeSet<Name>,
    tcp_at: Option<Instant>,
}

impl Sweeping {
    pub(super) fn committed(&mut self, service: Name) {
        self.tcp_waiting.insert(service);
    }

    /// A client that waits for a dead endpoint reaches a live one with its next SYN, once its flow is gone.
    pub(super) fn hurry(&mut self, now: Instant) {
        self.tcp_at = Some(now);
    }

    /// A sweep that overlaps a commit must not take the flows to that commit's endpoints for stale.
    pub(super) fn spare(&self, (cluster, writing): (&Cluster, &Writing), node_config: &NodeConfig) {
        if let Some((sweep, _)) = &self.running {
            writing.in_flight(cluster).for_each(|name| sweep.spare(cluster, name, node_config));
        }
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
        // A sweep that has nothing to look for is skipped, and the next one may then be due.
        while self.job.is_ready(step) {
            let mut tcp_services = Vec::new();
            let sweep = if self.tcp_at.take_if(|at| step.is_due(*at)).is_some() {
                let next = std::iter::from_fn(|| self.tcp_waiting.pop_first());
                // A Service with a change on its way is queued again by that commit.
                let written = next.filter(|name| writing.has_settled(name));
                tcp_services.extend(written.take(SERVICES_PER_SWEEP));
                self.tcp_at = self.tcp_waiting.first().map(|_| step.now + timers::FIRST_RETRY);
                Sweep::of_tcp(cluster, &tcp_services, node_config)
            } else if served.udp.has_changed() {
                served.udp.take_sweep(node_config)
            } else {
                if self.tcp_at.is_none() {
                    // Whatever failed to be swept no longer needs it.
                    self.job.succeed(step.now);
                }
                return;
            };
            if is_possible && !sweep.is_empty() && self.job.start(step) {
                let sweep = Arc::new(sweep);
                step.act(HostAction::Sweep(node_config.family, sweep.clone()));
                self.running = Some((sweep, tcp_services));
                self.spare((cluster, writing), node_config);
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
        let Some((sweep, tcp_services)) = self.running.take() else { return };
        match outcome {
            Ok(flows) => {
                let took = step.now - self.job.succeed(step.now);
                // The metrics are kube-proxy's, which sweeps only UDP.
                if sweep.protocol == Protocol::Udp {
                    step.measure(family, Measurement::Swept { took, flows });
                }
            }
            Err(error) => {
                match sweep.protocol {
                    Protocol::Udp => served.udp.retry(&sweep),
                    _ => self.tcp_waiting.extend(tcp_services),
                }
                self.job.fail(error, Backoff::Urgent, step.now);
            }
        }
    }
}

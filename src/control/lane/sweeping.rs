//! When to delete the UDP flows that the last commits have made stale.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use crate::control::step::Step;
use crate::control::{HostAction, Measurement, Reason, Timer, timers};
use crate::model::{Served, Site, Sweep};
use crate::net::Family;

#[derive(Default)]
pub struct Sweeping {
    running: Option<(Instant, Arc<Sweep>)>,
    /// After a failure.
    retry_at: Option<Instant>,
}

impl Sweeping {
    pub(super) fn advance(
        &mut self,
        served: &mut Served,
        site: &Site,
        is_possible: bool,
        step: &mut Step,
    ) {
        if self.running.is_none()
            && served.udp.has_changed()
            && self.retry_at.is_none_or(|at| step.is_due(Timer::Sweep, at))
        {
            let sweep = Arc::new(served.udp.take_sweep(site));
            if is_possible {
                self.running = Some((step.now, sweep.clone()));
                step.act(HostAction::Sweep(site.family, sweep));
            }
        }
    }

    pub(in crate::control) fn swept(
        &mut self,
        family: Family,
        outcome: io::Result<u64>,
        served: &mut Served,
        step: &mut Step,
    ) {
        let Some((began, sweep)) = self.running.take() else { return };
        let subject = format!("clearing {family} UDP flows");
        match outcome {
            Ok(flows) => {
                step.measure(family, Measurement::Swept { took: step.now - began, flows });
                if self.retry_at.take().is_some() {
                    step.recover(Reason::ConntrackFailing, subject);
                }
            }
            Err(error) => {
                served.udp.retry(&sweep);
                self.retry_at = Some(step.now + timers::LONGEST_RETRY);
                step.fail(Reason::ConntrackFailing, &subject, format!("{subject}: {error}"));
            }
        }
    }
}

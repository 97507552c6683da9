//! Writes, audits and repairs, and what follows a write that succeeds or fails.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Firewall, KubeProxyIsBack};
use crate::daemon::Shared;
use crate::daemon::writer::{Knowledge, Setback, Writer, Written};
use crate::dataplane::iptables::rules::Table;
use crate::dataplane::iptables::tool::Error;
use crate::host::{Feature, conntrack, sysctl};
use crate::net::Family;
use crate::status::problems::Reason;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(4);
/// Where another program writes all the time, listings get at most this part of our time.
const DISTURBANCE_DUTY: u32 = 5;
/// With more rules than this the sync period is stretched in proportion, up to a limit.
const CHEAP_AUDIT_RULES: f64 = 2000.0;
const MAX_AUDIT_STRETCH: f64 = 20.0;
const RETRY_REFUSED: Duration = Duration::from_secs(15);

impl Firewall {
    /// When a retry or an audit is next due.
    pub fn next_duty(&self) -> Option<Instant> {
        let duty = |family| {
            let lane = &self.lanes[family];
            let has_refused = !lane.writer.as_ref()?.refused.is_empty();
            let retry_refused = has_refused.then_some(lane.retry_refused_at);
            lane.write_at.or(retry_refused.into_iter().chain([self.audit_at(family)]).min())
        };
        Family::BOTH.into_iter().filter_map(duty).min()
    }

    fn audit_at(&self, family: Family) -> Instant {
        let (earliest, latest) = self.lanes[family].audit_window;
        if self.sentinel.disturbed[family] { earliest } else { latest }
    }

    /// Compares the kernel with the rules last written, and repairs it. This goes before planning,
    /// so that whatever differs is someone else's doing.
    pub async fn audit(&mut self, shared: &Shared) -> Result<(), KubeProxyIsBack> {
        self.sentinel.look();
        for family in Family::BOTH {
            let started = Instant::now();
            let is_due = self.lanes[family].write_at.is_none() && self.audit_at(family) <= started;
            let Some(writer) = self.lanes[family].writer.as_mut().filter(|_| is_due) else {
                continue;
            };
            let outcome = writer
                .reconcile(
                    &mut self.sentinel,
                    &mut self.evidence.traces[self.backend as usize][family],
                )
                .await;
            self.report_repair(shared, family, outcome.as_ref().ok());
            self.conclude(shared, family, started, outcome).await?;
        }
        Ok(())
    }

    /// Writes what has been planned. `triggered_at` are the times at which the changes began.
    pub async fn write(
        &mut self,
        shared: &Shared,
        triggered_at: &[f64],
    ) -> Result<(), KubeProxyIsBack> {
        for family in Family::BOTH {
            let started = Instant::now();
            if self.lanes[family].write_at.is_some_and(|at| at <= started) {
                let outcome = self.write_around_refusals(shared, family).await;
                if outcome.as_ref().is_ok_and(|written| written.edits > 0) {
                    super::report::programming_latency(shared, family, triggered_at);
                }
                self.conclude(shared, family, started, outcome).await?;
            }
            let lane = &mut self.lanes[family];
            if let Some(writer) =
                lane.writer.as_mut().filter(|w| !w.refused.is_empty() && lane.write_at.is_none())
                && (writer.refused_changed || lane.retry_refused_at <= started)
            {
                lane.write_at = (writer.retry_refused().await == Ok(true)).then_some(started);
                lane.retry_refused_at =
                    Instant::now() + RETRY_REFUSED.min(shared.settings.sync_period);
            }
        }
        Ok(())
    }

    /// A refusal has three likely causes, tried in order of cost: the tables are not as we
    /// thought, the kernel has lost a feature, or one Service's rules are at fault.
    async fn write_around_refusals(
        &mut self,
        shared: &Shared,
        family: Family,
    ) -> Result<Written, Setback> {
        let (mut has_probed, mut met_damage) = (false, false);
        loop {
            let lane = &mut self.lanes[family];
            let Some(writer) = &mut lane.writer else { return Ok(Written::default()) };
            let was_partial = writer.knowledge == Knowledge::InStep;
            let outcome = writer
                .write(&mut self.sentinel, &mut self.evidence.traces[self.backend as usize][family])
                .await;
            let Err(Setback::Iptables(error)) = &outcome else {
                if met_damage {
                    self.report_repair(shared, family, outcome.as_ref().ok());
                }
                return outcome;
            };
            {
                let counters = &mut shared.status().counters.families[family];
                counters.restore_failures += 1;
                counters.partial_restore_failures += u64::from(was_partial);
            }
            if !matches!(error, Error::Refused(_)) {
                return outcome;
            }
            self.sentinel.look();
            met_damage = was_partial && self.sentinel.disturbed[family];
            if was_partial {
                log::warn!("an {family} update failed, so comparing with the kernel: {error}");
                continue;
            }
            if !std::mem::replace(&mut has_probed, true)
                && self.reprobe(shared, family, false).await?
            {
                return outcome;
            }
            let lane = &mut self.lanes[family];
            let Some(writer) = &mut lane.writer else { return outcome };
            if !writer.set_culprits_aside().await? {
                return outcome;
            }
            lane.retry_refused_at = Instant::now() + RETRY_REFUSED.min(shared.settings.sync_period);
        }
    }

    async fn conclude(
        &mut self,
        shared: &Shared,
        family: Family,
        started: Instant,
        outcome: Result<Written, Setback>,
    ) -> Result<(), KubeProxyIsBack> {
        let (lane, subject) = (&mut self.lanes[family], format!("writing the {family} rules"));
        let (now, took) = (Instant::now(), started.elapsed());
        match outcome {
            Err(Setback::KubeProxyIsBack) => return Err(KubeProxyIsBack),
            Err(Setback::Iptables(error)) => {
                let backoff = (FIRST_RETRY * (1 << lane.failures.min(6))).min(LONGEST_RETRY);
                // The families take turns, so a tool that hangs every time must not take most of them.
                let backoff = if lane.failures > 0 { backoff.max(took * 2) } else { backoff };
                // An attempt that met the lock has done its waiting already.
                lane.write_at = Some(
                    now + if error == Error::Locked || lane.needs_plan {
                        FIRST_RETRY
                    } else {
                        backoff
                    },
                );
                lane.failures += 1;
                shared.status().families[family].in_force = false;
                shared.problems().fail(
                    Reason::SyncFailing,
                    &subject,
                    format!("cannot write the {family} rules: {error}"),
                );
            }
            Ok(written) => {
                (lane.write_at, lane.failures) = (None, 0);
                if written.from_listing {
                    let rules = lane
                        .writer
                        .as_ref()
                        .map_or(0, |writer| writer.planner.ruleset().rule_count(Table::Nat));
                    let stretch = (rules as f64 / CHEAP_AUDIT_RULES).clamp(1.0, MAX_AUDIT_STRETCH);
                    // A repair may be followed at once by more damage, as when tables are flushed in turn.
                    let pause = if written.found_differences() {
                        Duration::ZERO
                    } else {
                        took * (DISTURBANCE_DUTY - 1)
                    };
                    lane.audit_window = (
                        now + pause.max(FIRST_RETRY),
                        now + shared.settings.sync_period.mul_f64(stretch),
                    );
                }
                shared.problems().recover(Reason::SyncFailing, &subject);
                self.open_localhost(shared, family);
                self.sweep_udp_flows(shared, family).await;
                self.report_sync(shared, family, &written, took);
            }
        }
        Ok(())
    }

    /// Only now, with the guard rule in.
    fn open_localhost(&self, shared: &Shared, family: Family) {
        let is_guarded = |writer: &&Writer| {
            writer.knowledge == Knowledge::InStep && writer.planner.context().serves_localhost()
        };
        if self.lanes[family].writer.as_ref().filter(is_guarded).is_some() {
            let (subject, effect) = ("route_localnet", "node ports will not answer on 127.0.0.1");
            match sysctl::set(sysctl::ROUTE_LOCALNET, 1) {
                Ok(()) => shared.problems().recover(Reason::LocalhostClosed, subject),
                Err(cause) => shared.problems().fail(
                    Reason::LocalhostClosed,
                    subject,
                    format!("{cause}; {effect}"),
                ),
            }
        }
    }

    async fn sweep_udp_flows(&mut self, shared: &Shared, family: Family) {
        let Some(writer) =
            self.lanes[family].writer.as_mut().filter(|w| w.knowledge == Knowledge::InStep)
        else {
            return;
        };
        let context = writer.planner.context();
        let sweep =
            writer.ledger.udp.has_changed().then(|| writer.ledger.udp.take_sweep(&context.site));
        let Some(sweep) = sweep.filter(|_| context.has(Feature::ConntrackNetlink)) else { return };
        let (started, sweep) = (Instant::now(), Arc::new(sweep));
        let judge = sweep.clone();
        // A large table takes long enough to read that the health ports would notice.
        let deleted = tokio::task::spawn_blocking(move || {
            conntrack::delete_udp_flows(family, |flow| judge.is_stale(flow))
        });
        let subject = format!("clearing {family} UDP flows");
        match deleted.await.unwrap_or_else(|error| Err(error.into())) {
            Ok(count) => {
                shared.problems().recover(Reason::ConntrackFailing, &subject);
                let counters = &mut shared.status().counters.families[family];
                counters.flows_deleted += count;
                counters.conntrack_sweeps.observe(started.elapsed().as_secs_f64());
            }
            Err(error) => {
                writer.ledger.udp.retry(&sweep);
                self.lanes[family].audit_window.1 = Instant::now() + LONGEST_RETRY;
                shared.problems().fail(
                    Reason::ConntrackFailing,
                    &subject,
                    format!("{subject}: {error}"),
                );
            }
        }
    }
}

//! The rules of both families on one backend: set-up, planning and the upkeep of each second.

mod report;
mod sync;

use std::time::{Duration, Instant};

use super::Shared;
use super::migration::Migration;
use super::writer::{Knowledge, Writer};
use crate::api::file::Stamp;
use crate::config::Backend;
use crate::dataplane::iptables::evidence::{self, Choice, Evidence};
use crate::dataplane::iptables::fingerprint::Sentinel;
use crate::dataplane::iptables::probe::{self, Loading, Probe};
use crate::dataplane::iptables::rules::Context;
use crate::dataplane::iptables::tool::Error;
use crate::dataplane::iptables::toolbox::Toolbox;
use crate::host::modules;
use crate::model::HealthCheck;
use crate::model::{Changes, Site};
use crate::net::{Family, PerFamily};
use crate::status::Origin;
use crate::status::problems::Reason;

const SET_UP_RETRY: Duration = Duration::from_secs(3);
/// While something is missing, the probe runs again at intervals that double between these.
const FIRST_REPROBE: Duration = Duration::from_secs(2);
const LONGEST_REPROBE: Duration = Duration::from_secs(60);

pub struct KubeProxyIsBack;

pub struct Firewall {
    toolbox: Toolbox,
    evidence: Evidence,
    backend: Backend,
    sentinel: Sentinel,
    migration: Migration,
    lanes: PerFamily<Lane>,
    reprobe_at: Instant,
    reprobe_interval: Duration,
    /// Changes when modules are installed.
    module_index: Stamp,
}

/// One family's part.
struct Lane {
    probe: Probe,
    /// `None` until the first plan, and while this family cannot be served.
    writer: Option<Writer>,
    /// Whether the writer must be planned anew, although no object has changed.
    needs_plan: bool,
    /// When to write. `None` if the last write succeeded and nothing has been planned since.
    write_at: Option<Instant>,
    failures: u32,
    /// A disturbance is looked into no sooner than the first time, and all is by the second.
    audit_window: (Instant, Instant),
    repaired_at: Option<Instant>,
    retry_refused_at: Instant,
}

impl Lane {
    fn new(probe: Probe) -> Lane {
        let now = Instant::now();
        Lane {
            probe,
            writer: None,
            needs_plan: true,
            write_at: None,
            failures: 0,
            audit_window: (now, now),
            repaired_at: None,
            retry_refused_at: now,
        }
    }
}

impl Firewall {
    /// Chooses a backend. If none can serve, says why, and returns how long to wait.
    pub async fn set_up(shared: &Shared) -> Result<Firewall, Duration> {
        const SUBJECT: &str = "probing the kernel";
        let toolbox = Toolbox::discover(shared.settings.iptables_dir.as_deref()).await;
        let evidence = Evidence::gather(&toolbox).await;
        let choice =
            evidence::choose(&toolbox, &evidence, shared.settings.backend, Loading::Modprobe).await;
        let choice = choice.map_err(|error| {
            shared.problems().fail(
                Reason::SyncFailing,
                SUBJECT,
                format!("cannot probe the kernel: {error}"),
            );
            if error == Error::Locked { Duration::ZERO } else { SET_UP_RETRY }
        })?;
        shared.problems().recover(Reason::SyncFailing, SUBJECT);
        let Choice { backend, reason, probes } = choice;
        let firewall = Firewall {
            migration: Migration::new(backend, &evidence, false),
            toolbox,
            evidence,
            backend,
            sentinel: Sentinel::new(backend),
            lanes: PerFamily(probes.0.map(Lane::new)),
            reprobe_at: Instant::now() + FIRST_REPROBE,
            reprobe_interval: FIRST_REPROBE,
            module_index: module_index(),
        };
        if firewall.can_serve() {
            firewall.report_backend(shared, reason);
        }
        firewall.report_gaps(shared);
        if firewall.can_serve() { Ok(firewall) } else { Err(SET_UP_RETRY) }
    }

    pub fn can_serve(&self) -> bool {
        self.lanes[Family::V4].probe.capabilities().can_serve()
    }

    pub async fn tick(&mut self, shared: &Shared) -> Result<(), KubeProxyIsBack> {
        self.sentinel.look();
        if self.migration.observe(&self.toolbox, &mut self.evidence).await {
            return Err(KubeProxyIsBack);
        }
        if shared.settings.backend.is_none()
            && let Some(reason) = self.migration.is_due(&self.evidence)
        {
            self.move_over(shared, reason).await;
        }
        self.clear_idle_backend(shared).await;
        self.report_neighbours(shared);

        let has_gaps = self.lanes.0.iter().any(|lane| !lane.probe.gaps.is_empty());
        if has_gaps && (Instant::now() >= self.reprobe_at || module_index() != self.module_index) {
            for family in Family::BOTH {
                if !self.lanes[family].probe.gaps.is_empty() {
                    // A held lock says nothing about modules; the next round will.
                    let _ = self.reprobe(shared, family, true).await;
                }
            }
            self.reprobe_interval =
                (self.reprobe_interval * 2).min(LONGEST_REPROBE).min(shared.settings.sync_period);
            (self.reprobe_at, self.module_index) =
                (Instant::now() + self.reprobe_interval, module_index());
        }
        Ok(())
    }

    /// True if the family's capabilities have changed.
    async fn reprobe(
        &mut self,
        shared: &Shared,
        family: Family,
        only_gaps: bool,
    ) -> Result<bool, Error> {
        let lane = &mut self.lanes[family];
        let earlier = only_gaps.then_some(&lane.probe);
        let probe =
            probe::run(&self.toolbox, self.backend, family, Loading::Modprobe, earlier).await?;
        let changed = probe.capabilities() != lane.probe.capabilities();
        if changed {
            (lane.probe, lane.needs_plan) = (probe, true);
            self.reprobe_at = Instant::now() + FIRST_REPROBE;
            self.reprobe_interval = FIRST_REPROBE;
            self.report_gaps(shared);
        }
        Ok(changed)
    }

    /// The new backend is written by the next sync, and only then is the old one cleared.
    async fn move_over(&mut self, shared: &Shared, reason: evidence::Grounds) {
        let backend = self.backend.other();
        match evidence::choose(&self.toolbox, &self.evidence, Some(backend), Loading::Modprobe)
            .await
        {
            Ok(choice) if choice.probes[Family::V4].capabilities().can_serve() => {
                self.backend = backend;
                (self.sentinel, self.migration) =
                    (Sentinel::new(backend), Migration::new(backend, &self.evidence, true));
                self.lanes = PerFamily(choice.probes.0.map(Lane::new));
                self.report_backend(shared, reason);
                self.report_gaps(shared);
            }
            _ => {
                log::debug!("the host has moved to the {backend} backend, but that fails the probe")
            }
        }
    }

    async fn clear_idle_backend(&mut self, shared: &Shared) {
        for (family, lane) in self.lanes.iter() {
            // Rules for a family that we cannot serve would only grow stale.
            let serving = lane.writer.as_ref().or(self.lanes[Family::V4].writer.as_ref());
            let Some(writer) = serving.filter(|writer| writer.knowledge == Knowledge::InStep)
            else {
                continue;
            };
            let (subject, has_own_guard) = (
                format!("clearing old {family} rules"),
                writer.planner.context().serves_localhost(),
            );
            match self
                .migration
                .clear(&self.toolbox, &mut self.evidence, family, has_own_guard)
                .await
            {
                Ok(()) => shared.problems().recover(Reason::SyncFailing, &subject),
                Err(error) => shared.problems().fail(
                    Reason::SyncFailing,
                    &subject,
                    format!("{subject}: {error}"),
                ),
            }
        }
    }

    pub fn plan(&mut self, shared: &Shared, changes: &Changes, sites: PerFamily<Site>) {
        let (cluster, origin) = (shared.cluster.borrow(), shared.status().origin);
        let may_adopt = origin == Origin::Snapshot { trusts_rules: true };
        for (lane, site) in self.lanes.0.iter_mut().zip(sites.0) {
            let context = Context { capabilities: lane.probe.capabilities(), site };
            let tool = self
                .toolbox
                .get(self.backend, context.site.family)
                .filter(|_| context.capabilities.can_serve());
            lane.needs_plan = false;
            match (tool, &mut lane.writer) {
                (None, _) => (lane.writer, lane.write_at) = (None, None),
                (Some(_), Some(writer)) => {
                    if matches!(writer.knowledge, Knowledge::Adopted(_))
                        && !(may_adopt && *writer.planner.context() == context)
                    {
                        writer.knowledge = Knowledge::None;
                    }
                    // Other hooks or tables may be wanted, which only a listing can settle.
                    let old = writer.planner.context();
                    let hooks_differ = old.capabilities != context.capabilities
                        || old.serves_localhost() != context.serves_localhost();
                    if hooks_differ && writer.knowledge == Knowledge::InStep {
                        writer.knowledge = Knowledge::None;
                    }
                    writer.plan(&cluster, &changes.services, context);
                }
                (Some(tool), None) => {
                    let knowledge =
                        if may_adopt { Knowledge::Adopted(None) } else { Knowledge::None };
                    lane.writer = Some(Writer::new(tool.clone(), context, &cluster, knowledge));
                }
            }
            if lane.writer.is_some() {
                lane.write_at.get_or_insert_with(Instant::now);
            }
        }
    }

    /// Whether [`Firewall::plan`] must be called although no object has changed.
    pub fn needs_plan(&self) -> bool {
        self.lanes.0.iter().any(|lane| lane.needs_plan)
    }

    pub fn health_checks(&self) -> Vec<HealthCheck> {
        let writers = self.lanes.0.iter().filter_map(|lane| lane.writer.as_ref());
        writers
            .flat_map(|writer| writer.ledger.health_checks(&writer.planner.context().site))
            .collect()
    }
}

fn module_index() -> Stamp {
    Stamp::of(&modules::directory().join("modules.dep"))
}

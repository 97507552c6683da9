//! The read-only view of control for the health and metrics ports. All of it is derived.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use model::Cluster;
use model::firewall::Engine;
use model::kernel::Probe;
use model::net::Family;
use model::settings::Settings;

use crate::engine::{EngineReason, Probed};
use crate::job::Failure;
use crate::role::Role;
use crate::{Control, FindingEntry, Origin, OtherProxy, timers};

/// One family's figures.
pub struct FamilyView {
    pub services: usize,
    pub can_serve: bool,
    pub in_force: bool,
    /// How many rules we have in the filter and nat tables.
    pub rules: [usize; 2],
    /// How many ports have policy Local but no local endpoint, for internal and external traffic.
    pub without_local_endpoints: [usize; 2],
    pub refused_services: usize,
    pub routes: usize,
    pub last_updated: Option<Instant>,
    pub last_queued: Option<Instant>,
}

/// How many Services and slices have changed.
#[derive(Clone, Copy, Default)]
pub struct ChangeCounts {
    pub services: u64,
    pub slices: u64,
}

impl Control {
    /// Whether the rules are installed and kept current. IPv6 counts only where it can work and is used.
    pub fn is_live(&self, now: Instant) -> bool {
        let in_force = |family| self.syncers[family].writing.is_in_force(now, &self.settings);
        let ipv6 = &self.syncers[Family::V6];
        let may_serve_ipv6 = ipv6.can_serve()
            || (ipv6.probing.probe.is_none() && ipv6.probing.job.failure().is_none());
        in_force(Family::V4)
            && (in_force(Family::V6) || self.services[Family::V6] == 0 || !may_serve_ipv6)
    }

    /// Whether the process is new, and has not got its objects or, unless it stands by, its rules.
    pub fn is_starting(&self, now: Instant) -> bool {
        let is_done = match self.other_proxy() {
            Some(_) => self.source.origin != Origin::Nowhere,
            None => self.is_live(now),
        };
        !is_done && now - self.source.started < timers::STARTS_WITHIN
    }

    pub fn started(&self) -> Instant {
        self.source.started
    }

    pub fn is_healthy(&self, now: Instant) -> bool {
        self.is_live(now) && !self.source.is_locked_out(now)
    }

    /// Whether a load balancer may use this node. It may if our rules are current, if another proxy
    /// serves the node, or if we have only just taken over from one.
    pub fn passes_health_checks(&self, now: Instant) -> bool {
        let is_unwritten = self.syncers.0.iter().any(|syncer| !syncer.writing.has_written());
        let is_taking_over =
            self.roles.took_over_at.is_some_and(|at| now - at < timers::TAKEOVER_GRACE);
        self.is_live(now) || self.other_proxy().is_some() || (is_taking_over && is_unwritten)
    }

    /// Whether the proxy may yet exit at start, because its `--from-file` input cannot be read.
    pub fn is_checking_source(&self) -> bool {
        self.source.is_being_checked()
    }

    /// The other proxy that serves this node, while we are on standby.
    pub fn other_proxy(&self) -> Option<OtherProxy> {
        if let Role::Standby(other_proxy) = self.roles.role { Some(other_proxy) } else { None }
    }

    /// The engine in use. It is `None` until one is chosen, and on standby.
    pub fn engine(&self) -> Option<Engine> {
        self.engines.engine()
    }

    pub fn engine_reason(&self) -> Option<EngineReason> {
        self.engines.current.as_ref().map(|chosen| chosen.reason)
    }

    /// While no engine can serve, returns the probe that says why, and the number of attempts. A
    /// failing native engine does not count, since iptables is still to be tried.
    pub(crate) fn blocked(&self) -> Option<(&Probed, u32)> {
        let Failure { error: (store, outcome), attempts, .. } = self.engines.blocked()?;
        (store.engine != Engine::Native).then_some((outcome, *attempts))
    }

    /// The family's probe result, or `None` until the kernel has been probed.
    pub fn probe(&self, family: Family) -> Option<&Probe> {
        let blocked = self.blocked().and_then(|(outcome, _)| outcome.as_deref().ok());
        let unservable =
            blocked.filter(|it| family == Family::V4 && !it.capabilities().can_serve());
        self.syncers[family].probing.probe.as_deref().or(unservable)
    }

    pub fn family(&self, family: Family, now: Instant) -> FamilyView {
        let syncer = &self.syncers[family];
        FamilyView {
            services: self.services[family],
            can_serve: syncer.can_serve(),
            in_force: syncer.writing.is_in_force(now, &self.settings),
            rules: syncer.writing.rules,
            without_local_endpoints: syncer.served.without_local_endpoints(),
            refused_services: syncer.writing.refused.len(),
            routes: self.host.routes[family],
            last_updated: syncer.writing.last_updated,
            last_queued: self
                .last_queued
                .filter(|_| syncer.can_serve() || syncer.probing.probe.is_none()),
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn cluster(&self) -> &Cluster {
        &self.source.cluster
    }

    pub fn origin(&self) -> Origin {
        self.source.origin
    }

    /// How long the objects may have been out of date. It is 0 while all watches are open.
    pub fn data_age(&self, now: Instant) -> Duration {
        self.source.age(now)
    }

    /// When the credential expires, in seconds since 1970.
    pub fn credential_expiry(&self) -> Option<f64> {
        self.source.credential_expiry
    }

    pub fn source_failures(&self) -> u64 {
        self.source.failures
    }

    /// How often the snapshot was written to, and how many bytes.
    pub fn snapshot_writes(&self) -> (u64, u64) {
        (self.source.saving.writes, self.source.saving.bytes)
    }

    /// The counts of all changes so far, and of those that are not in the kernel yet.
    pub fn changes(&self) -> (ChangeCounts, ChangeCounts) {
        (self.seen, self.pending)
    }

    /// Whether all is done that [`Event::Stop`](crate::Event::Stop) calls for.
    pub fn has_stopped(&self) -> bool {
        (!self.source.is_to_be_saved() || self.source.saving.has_ended()) && !self.is_failing_over()
    }

    /// What failover has found and is acting on, sorted.
    pub fn findings(&self) -> &[FindingEntry] {
        &self.failover.report.entries
    }

    /// How many findings of each of the [`FINDING_KINDS`](crate::FINDING_KINDS) there have been.
    pub fn finding_counts(&self) -> [u64; 4] {
        self.failover.report.counts
    }

    /// The endpoints that have carried flows, and have never answered a probe.
    pub fn unprobeable(&self) -> impl Iterator<Item = SocketAddr> {
        self.failover.health.unprobeable()
    }

    /// How many endpoints in use have answered a probe.
    pub fn probed_endpoints(&self) -> usize {
        self.failover.health.answered()
    }

    pub fn probe_rounds(&self) -> u64 {
        self.failover.health.rounds
    }
}

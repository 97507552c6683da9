//! Every decision of the running proxy: when to write, retry, audit, probe, move, stand by and
//! reconnect, and what its health is. Nothing here does I/O or reads a clock, so the simulator runs
//! exactly this code. `docs/architecture.md` describes each part.
//!
//! A step has two halves. The event updates the state of the part that it concerns. Then every part
//! starts whatever the state calls for. This file only connects the parts.

pub mod engine;
mod failover;
mod freshness;
mod host;
mod ipvs;
mod job;
mod notes;
mod ports;
pub mod problems;
mod protocol;
mod role;
mod saving;
mod source;
mod step;
mod sync;
#[cfg(test)]
#[path = "../../tests/control/mod.rs"]
mod tests;
pub mod timers;
mod view;
pub mod watch;

use std::rc::Rc;
use std::time::Instant;

use log::Level;
use model::Host;
use model::firewall::{Audit, Commit, Drift, Engine, PollResult, Store, SyncError};
use model::kernel::Feature;
use model::net::{Family, PerFamily};
use model::settings::Settings;

use engine::{Engines, Progress, Successor};
use failover::{Failover, Mode};
use host::HostState;
use ipvs::IpvsPruning;
use ports::Ports;
use role::{Role, Roles};
use source::Source;
use step::Step;
use sync::{FamilySyncer, Inputs};

pub use failover::{FINDING_KINDS, FindingEntry};
pub use notes::{Measurement, Milestone, Note};
pub use problems::{Problem, Reason};
pub use protocol::*;
pub use role::OtherProxy;
pub use saving::Unsaved;
pub use source::Origin;
pub use view::{ChangeCounts, FamilyView};

pub struct Control {
    settings: Rc<Settings>,
    source: Source,
    roles: Roles,
    ports: Ports,
    host: HostState,
    engines: Engines,
    syncers: PerFamily<FamilySyncer>,
    ipvs_pruning: PerFamily<IpvsPruning>,
    failover: Failover,

    poll_at: Instant,
    /// The stamp of the installed modules and tools, as of the last poll.
    installed: Option<u64>,
    /// Whether [`FirewallAction::AwaitChange`] is under way.
    awaits_change: bool,
    /// The cluster's revision that the wanted health checks were made from; `None` to redo them.
    checks_made_from: Option<u64>,
    /// The cluster's revision that our settings were last checked against, and when that was.
    config_checked: Option<(u64, Instant)>,
    config_problems: Vec<Problem>,
    /// How many Services have a ClusterIP in each family.
    services: PerFamily<usize>,
    seen: ChangeCounts,
    pending: ChangeCounts,
    last_queued: Option<Instant>,
    has_asked_for_memos: bool,
    is_stopping: bool,
    deadline: Instant,
}

impl Control {
    pub fn new(settings: Rc<Settings>, now: Instant) -> Control {
        Control {
            source: Source::new(&settings, now),
            settings,
            roles: Roles::default(),
            ports: Ports::default(),
            host: HostState::default(),
            engines: Engines::default(),
            syncers: PerFamily::new(FamilySyncer::new),
            ipvs_pruning: PerFamily::default(),
            failover: Failover::new(now),
            poll_at: now,
            installed: None,
            awaits_change: false,
            checks_made_from: None,
            config_checked: None,
            config_problems: Vec::new(),
            services: PerFamily::default(),
            seen: ChangeCounts::default(),
            pending: ChangeCounts::default(),
            last_queued: None,
            has_asked_for_memos: false,
            is_stopping: false,
            deadline: now,
        }
    }

    /// The actions are to be begun in order, and before the next step.
    pub fn step(&mut self, now: Instant, event: Event) -> Vec<Action> {
        let (mut step, was_active) = (Step::new(now), self.roles.role.is_active());
        self.handle(event, &mut step);
        if self.roles.role.is_active() != was_active {
            self.start_over(&mut step);
        }
        self.advance(&mut step);
        self.deadline = step.deadline.unwrap_or(self.poll_at);
        step.actions
    }

    /// When to send [`Event::Wake`], if nothing else happens before.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    fn handle(&mut self, event: Event, step: &mut Step) {
        let (now, origin) = (step.now, self.source.origin);
        match event {
            Event::Wake => {}
            Event::Stop => self.is_stopping = true,
            Event::Source(updates) => {
                updates.into_iter().for_each(|update| self.source.accept(update, step));
                self.take_changes(origin, now);
            }
            Event::SnapshotRead(outcome) => {
                self.source.recall_deleted_node(outcome.as_ref().ok().and_then(Option::as_ref));
                self.source.snapshot_read(outcome, step);
                self.take_changes(origin, now);
            }
            Event::SnapshotSaved(outcome) => self.source.saving.saved(outcome, now),
            Event::Polled(poll, drift) => self.polled(poll, drift, now),
            Event::NativeTableChanged => (self.awaits_change, self.poll_at) = (false, now),
            Event::Scanned(engine, outcome) => {
                if self.engines.scanned(engine, outcome, self.audited_engine(), step) {
                    self.roles.kube_proxy_wrote(step);
                }
                // A removal needs a poll that shows our rules in place.
                self.poll_at = now;
            }
            Event::Probed(store, outcome) if self.engines.is_probing(store) => {
                self.engines.probed(store, outcome, now);
            }
            Event::Probed(store, outcome) => {
                if self.syncers[store.family].probed(outcome, now) {
                    self.kernel_probed(step);
                }
            }
            Event::Committed(family, outcome) => self.committed(family, outcome, step),
            Event::Audited(family, outcome) => {
                self.listed(family, outcome.as_ref().ok().copied(), step);
                self.syncers[family].audited(outcome, &self.settings, step);
            }
            Event::Removed(store, outcome) => {
                if outcome.is_ok() {
                    // Flows that the old rules translated after our last sweep may lead nowhere.
                    self.syncers[store.family].served.udp.suspect_all();
                }
                self.engines.removed(store, outcome, step);
                self.poll_at = now;
            }
            Event::HostRead(outcome) => self.host_read(outcome, step),
            Event::Tuned(refused) => self.host.tuned(refused, now),
            Event::LocalhostOpened(outcome) => self.host.localhost_error = outcome.err(),
            Event::Routed(family, outcome) => self.host.routed(family, outcome, step),
            Event::Swept(family, outcome) => {
                let FamilySyncer { sweeping, served, .. } = &mut self.syncers[family];
                sweeping.swept(family, outcome, served, step);
            }
            Event::IpvsPruned(family, outcome) => self.ipvs_pruning[family].pruned(outcome, step),
            Event::OtherProxySearched(found) => self.roles.searched(found, step),
            Event::Listening(outcome) => self.ports.listening(outcome, &self.settings, step),
            Event::MemosRead(memos) => self.failover.recall(memos),
            Event::FlowsSighted(flows) => self.failover.sighted(&flows, now),
            Event::EndpointProbed(to, result) => self.failover.probed(to, result, now),
            Event::RoutesChanged => self.failover.routes_changed(),
            Event::RoutesFound(routes) => self.failover.routes_found(&routes, now),
            Event::PodsRead(addresses) => self.failover.pods_read(addresses),
        }
    }

    fn advance(&mut self, step: &mut Step) {
        let origin = self.source.origin;
        self.source.advance(step);
        self.take_changes(origin, step.now);
        if step.is_due(self.poll_at) {
            self.poll(step);
        }
        if self.checks_made_from.is_none() {
            self.want_health_checks();
        }
        // Ports go before the search for another proxy, which would otherwise find our own.
        self.ports.advance(self.roles.role, &self.settings, step);
        if !self.source.is_being_checked() {
            self.roles.advance(self.ports.is_main_port_taken(), step);
        }
        if self.settings.failover {
            self.fail_over(step);
        }
        self.save(step);
        if self.roles.role.is_active() {
            self.select_engine(step);
            self.advance_syncers(step);
        }
        self.remove_old_rules(step);
        self.prune_ipvs(step);
        if self.watches_firewall() {
            // A write to legacy that keeps the tables' sizes shows in no poll.
            let must_see_all = self.roles.role == Role::Standby(OtherProxy::Rules);
            let max_age = must_see_all.then_some(timers::FOLLOWS_WITHIN / 2);
            self.engines.scan(self.audited_engine(), max_age, step);
        }
        if self.engine().is_some() {
            let wants_routes = PerFamily::new(|family| {
                let syncer = &self.syncers[family];
                let is_settled = syncer.writing.has_written() || self.is_unservable(family);
                is_settled.then_some(self.settings.service_routes && syncer.can_serve())
            });
            self.host.advance(wants_routes, step);
        }
    }

    fn fail_over(&mut self, step: &mut Step) {
        let (source, origin) = (&self.source, self.source.origin);
        // An endpoint that is dead now can be told from a guarded one only by an earlier answer.
        if source.has_snapshots && !std::mem::replace(&mut self.has_asked_for_memos, true) {
            step.act(HostAction::ReadMemos);
        }
        if origin == Origin::Nowhere {
            return;
        }
        // Rules that are ahead of the snapshot by a withdrawal must not be replaced from it.
        let is_frozen = origin == Origin::Snapshot { trusts_rules: true } && source.is_behind_rules;
        let mode = match self.roles.role.is_active() && !is_frozen {
            false => Mode::Idle,
            true if self.is_stopping => Mode::Stopping,
            true => Mode::On,
        };
        let capabilities = self.probe(Family::V4).map(|probe| probe.capabilities());
        let inputs = failover::Inputs {
            node_name: &self.settings.node_name,
            mode,
            has_conntrack_events: capabilities.is_some_and(|it| it.has(Feature::ConntrackEvents)),
            contact: source.contact(step.now),
        };
        self.failover.advance(&mut self.source.cluster, &inputs, step);
        if self.failover.take_news() {
            self.source.saving.hurry();
        }
        if let Origin::Snapshot { trusts_rules } = &mut self.source.origin {
            *trusts_rules &= !self.source.cluster.changes().is_urgent;
        }
        self.take_changes(origin, step.now);
    }

    /// This goes before the writes, so that the mark is set before the rules get ahead of the snapshot.
    fn save(&mut self, step: &mut Step) {
        let (is_saved, age) = (self.source.is_to_be_saved(), self.source.age_of_services(step.now));
        let is_failing_over = self.is_failing_over();
        let is_cut_off = self.source.contact(step.now).lost_for.is_some();
        let Source { saving, cluster, origin, .. } = &mut self.source;
        let unsaved = match origin {
            _ if is_saved && saving.lacks_withdrawals_of(cluster) => Unsaved::Withdrawals,
            _ if is_failing_over || self.failover.leaves_any_out() => Unsaved::LeftOutEndpoints,
            _ => Unsaved::Additions,
        };
        let has_own_rules = *origin == Origin::Snapshot { trusts_rules: false }
            && self.syncers[Family::V4].writing.has_written();
        if is_saved || has_own_rules {
            saving.mark(unsaved, step);
        }
        if is_saved {
            // The next process may have to replace the rules from the snapshot, so additions cannot wait.
            if is_cut_off || unsaved == Unsaved::LeftOutEndpoints {
                saving.hurry_if_behind(cluster);
            }
            let state = || Saved { objects: cluster.objects(), memos: self.failover.memos(), age };
            saving.advance(cluster, self.is_stopping, state, step);
        }
    }

    /// Whether a change that failover has made is still on its way to the kernel.
    fn is_failing_over(&self) -> bool {
        self.syncers.0.iter().any(|syncer| syncer.writing.is_urgent())
    }

    /// Cancels all work on the firewall and forgets its facts, when we take over or stand by.
    fn start_over(&mut self, step: &mut Step) {
        step.act(FirewallAction::Reset);
        self.syncers.0.iter_mut().for_each(FamilySyncer::close);
        self.host.forget_failures();
        self.ipvs_pruning.0.iter_mut().for_each(IpvsPruning::invalidate);
        (self.engines, self.awaits_change, self.checks_made_from) = Default::default();
        self.poll_at = step.now;
    }

    /// On standby the firewall matters only until our own rules are gone, or if kube-proxy's writes
    /// are all that shows it to be running.
    fn watches_firewall(&self) -> bool {
        match self.roles.role {
            Role::Starting | Role::Standby(OtherProxy::Twin) => false,
            Role::Active | Role::Checking | Role::Standby(OtherProxy::Rules) => true,
            Role::Standby(_) => !self.engines.has_withdrawn(),
        }
    }

    /// The engine in use, once we write to it. Its facts then come from commits and audits.
    fn audited_engine(&self) -> Option<Engine> {
        self.engine().filter(|_| self.syncers.0.iter().any(|syncer| syncer.writing.has_begun))
    }

    fn poll(&mut self, step: &mut Step) {
        self.poll_at = step.now + timers::POLL_EVERY;
        step.is_due(self.poll_at);
        step.act(HostAction::Read);
        if self.settings.failover {
            step.act(FailoverAction::PollPods);
        }
        if self.watches_firewall() {
            self.engines.poll(self.audited_engine(), step);
        }
        let (cluster, revision) = (&self.source.cluster, self.source.cluster.revision());
        let is_outdated = |(made_from, at): (u64, Instant)| {
            made_from != revision && step.now - at >= timers::CONFIG_CHECK_EVERY
        };
        if let Some(node_configs) = &self.host.node_configs
            && self.config_checked.is_none_or(is_outdated)
        {
            self.config_checked = Some((revision, step.now));
            self.config_problems = problems::of_config(cluster, node_configs);
        }
        // While we have no rules, the health checks follow the objects, once a poll.
        let has_written = self.syncers[Family::V4].writing.has_written();
        self.checks_made_from.take_if(|made_from| !has_written && *made_from != revision);
    }

    fn polled(&mut self, poll: PollResult, drift: PerFamily<Drift>, now: Instant) {
        self.engines.polled(&poll, now);
        for family in Family::BOTH {
            self.syncers[family].auditing.polled(drift[family], now);
        }
        if self.installed.replace(poll.installed).is_some_and(|last| last != poll.installed) {
            self.engines.wake();
            for syncer in &mut self.syncers.0 {
                syncer.probing.job.wake();
                syncer.writing.wake_refused();
            }
        }
    }

    fn is_unservable(&self, family: Family) -> bool {
        self.probe(family).is_some() && !self.syncers[family].can_serve()
    }

    fn take_changes(&mut self, origin_before: Origin, now: Instant) {
        let is_new_origin = self.source.origin != origin_before;
        let cluster = &mut self.source.cluster;
        if cluster.changes().is_empty() && !is_new_origin {
            return;
        }
        let changes = cluster.take_changes();
        for counts in [&mut self.seen, &mut self.pending] {
            counts.services += changes.service_count;
            counts.slices += changes.slice_count;
        }
        self.last_queued = Some(now);
        for syncer in &mut self.syncers.0 {
            syncer.writing.take_in(&changes, cluster.services().len(), now);
        }
        if changes.service_count + changes.slice_count > 0 {
            self.roles.cluster_changed(now);
        }
        if changes.service_count > 0 {
            self.services = PerFamily::new(|family| cluster.cluster_ips(family).count());
            self.host.reroute();
        }
        if changes.node_config || is_new_origin {
            self.reconfigure();
        }
    }

    fn host_read(&mut self, outcome: std::io::Result<Option<Host>>, step: &mut Step) {
        if self.host.read(outcome, step.now) {
            if self.host.ipvs_grew_at == Some(step.now) {
                self.roles.kube_proxy_wrote(step);
            }
            self.reconfigure();
        }
    }

    fn reconfigure(&mut self) {
        self.host.reconfigure(&self.settings, &self.source.cluster);
        self.ipvs_pruning.0.iter_mut().for_each(IpvsPruning::invalidate);
        (self.checks_made_from, self.config_checked) = (None, None);
    }

    fn kernel_probed(&mut self, step: &mut Step) {
        self.host.kernel_probed(step);
        self.checks_made_from = None;
    }

    fn select_engine(&mut self, step: &mut Step) {
        let serves_ipv6 = self.syncers[Family::V6].writing.has_written()
            && self.services[Family::V6] > 0
            && !self.is_unservable(Family::V6);
        if let Some(probes) = self.engines.select(&self.settings, serves_ipv6, step)
            && let Some(chosen) = &self.engines.current
        {
            step.act(FirewallAction::Reset);
            for (syncer, probe) in self.syncers.0.iter_mut().zip(probes.0) {
                syncer.open(chosen.engine, probe, step);
            }
            step.note(Note::Chosen(chosen.engine, chosen.reason));
            self.awaits_change = false;
            self.kernel_probed(step);
        }
        if self.engine() == Some(Engine::Native)
            && !std::mem::replace(&mut self.awaits_change, true)
        {
            step.act(FirewallAction::AwaitChange);
        }
    }

    fn advance_syncers(&mut self, step: &mut Step) {
        let (Some(engine), origin) = (self.engine(), self.source.origin) else { return };
        let (facts, is_checking) = (&self.engines.facts, self.roles.role == Role::Checking);
        let may_write = origin != Origin::Nowhere && !self.host.awaits_reading;
        for (family, other) in [(Family::V4, Family::V6), (Family::V6, Family::V4)] {
            let has_kube_proxy = facts.rules(Store { engine, family }).kube_proxy_rules;
            // On iptables, kube-proxy undoes our repair at its next sync. In nftables mode it may not
            // until its next full sync, so its chains stay until the conflict check has ended.
            let is_held = is_checking
                && (self.roles.holds_writes || (has_kube_proxy && engine == Engine::Native));
            let is_being_cleared = self.engines.removing() == Some(Store { engine, family });
            let node_configs = self
                .host
                .node_configs
                .as_ref()
                .filter(|_| may_write && !is_held && !is_being_cleared);
            let inputs = Inputs {
                cluster: &self.source.cluster,
                origin,
                node_config: node_configs.map(|both| &both[family]),
                other_writes_since: self.syncers[other].writing.job.running_since(),
                spares_kube_proxy: !has_kube_proxy,
            };
            self.syncers[family].advance(&inputs, step);
        }
        if !self.syncers[Family::V4].writing.has_backlog() {
            self.pending = ChangeCounts::default();
        }
    }

    fn committed(&mut self, family: Family, outcome: Result<Commit, SyncError>, step: &mut Step) {
        let audit = outcome.as_ref().map_or_else(|error| error.audit, |commit| commit.audit);
        self.listed(family, audit, step);
        let syncer = &mut self.syncers[family];
        if let Some(store) =
            syncer.store.filter(|_| outcome.as_ref().is_ok_and(|it| !it.is_adopted))
        {
            self.engines.facts.written(store);
        }
        let was_installed = syncer.writing.is_installed();
        syncer.committed(outcome, &self.settings, step);
        let (services, rules) = (self.services[family], syncer.writing.rules.iter().sum::<usize>());
        if !was_installed && syncer.writing.is_installed() && (family == Family::V4 || services > 0)
        {
            let plural = if services == 1 { "" } else { "s" };
            step.log(
                Level::Info,
                format!("{family} rules are in force: {services} Service{plural}, {rules} rules"),
            );
        }
        self.checks_made_from = None;
    }

    /// Takes in what a listing of our own rules showed of other programs.
    fn listed(&mut self, family: Family, audit: Option<Audit>, step: &mut Step) {
        if let Some((store, audit)) = self.syncers[family].store.zip(audit)
            && self.engines.facts.listed(store, audit.scan_result)
        {
            self.roles.kube_proxy_wrote(step);
        }
    }

    fn remove_old_rules(&mut self, step: &mut Step) {
        let (successor, is_confirmed) = match (self.roles.role, self.engine()) {
            (Role::Active, Some(engine)) => {
                self.host.ipvs_grew_at = None;
                let progress = PerFamily::new(|family| match self.syncers[family].progress() {
                    // That the other family serves proves nothing if it has no Services.
                    Progress::Failing if self.services.0.contains(&0) => Progress::Writing,
                    progress => progress,
                });
                let guards_localnet =
                    engine == Engine::Native || self.syncers[Family::V4].writing.serves_localhost();
                let is_confirmed =
                    PerFamily::new(|family| self.syncers[family].is_confirmed(step.now));
                (Successor::Us { engine, progress, guards_localnet }, is_confirmed)
            }
            (Role::Standby(other), _) if other != OtherProxy::Twin => {
                (Successor::KubeProxy, PerFamily([true; 2]))
            }
            _ => return,
        };
        self.engines.facts.ipvs = self.host.ipvs(step);
        self.engines.remove(successor, is_confirmed, step);
    }

    /// During a conflict check, what looks like a leftover may belong to a running kube-proxy.
    fn has_ipvs_leftovers(&self) -> bool {
        self.roles.role == Role::Active && self.host.ipvs_footprint() > 0
    }

    fn prune_ipvs(&mut self, step: &mut Step) {
        // A snapshot may be older than kube-proxy's last sync, and lack Services that still exist.
        if !self.has_ipvs_leftovers() || self.source.origin != Origin::Live {
            return;
        }
        for (family, node_config) in self.host.node_configs.iter().flat_map(PerFamily::iter) {
            if self.syncers[family].writing.is_installed() || self.is_unservable(family) {
                let pruning = &mut self.ipvs_pruning[family];
                pruning.advance(&self.source.cluster, node_config, &self.settings, step);
            }
        }
    }

    fn want_health_checks(&mut self) {
        let (cluster, mut checks) = (&self.source.cluster, Vec::new());
        for (family, node_config) in self.host.node_configs.iter().flat_map(PerFamily::iter) {
            let syncer = &self.syncers[family];
            if syncer.writing.has_written() {
                checks.extend(syncer.served.health_checks(node_config));
            } else if family == Family::V4 || !self.is_unservable(family) {
                checks.extend(model::wanted_health_checks(cluster, node_config));
            }
        }
        self.checks_made_from = Some(cluster.revision());
        self.ports.want_checks(checks);
    }
}

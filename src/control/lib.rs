//! Every decision of the running proxy: when to write, retry, audit, probe, move, stand by and
//! reconnect, and what health is. Nothing here does I/O or reads a clock, so the simulator runs
//! exactly this code. `docs/architecture.md` draws each machine.
//!
//! A step hands the event to the machine that it concerns, and then lets every machine start
//! whatever is due. This file only carries news from one machine to another.

mod choice;
mod clearing;
mod evidence;
mod findings;
mod lane;
mod notes;
mod ports;
mod protocol;
mod role;
mod selection;
mod source;
mod step;
mod surveys;
pub mod timers;
mod upkeep;
mod view;
pub mod watch;

use std::rc::Rc;
use std::time::Instant;

use model::Host;
use model::firewall::{
    Commit, Drift, Engine, Fault, PollResult, ScanResult, Stale, Store, SyncError,
};
use model::kernel::Probe;
use model::net::{Family, PerFamily};
use model::settings::{Backend, Settings};

use clearing::{Clearing, Withdrawal};
use lane::{Lane, Surroundings};
use ports::Ports;
use role::{Duty, Handover, Roles, Sighting};
use selection::{Selected, Selection};
use source::Source;
use step::Step;
use surveys::Surveys;
use upkeep::Upkeep;

pub use evidence::{
    EngineReason, Evidence, SPLIT_FIX, is_replaced, objection_to_native, other_is_easier_to_mend,
};
pub use notes::{Measurement, Milestone, Note, Reason};
pub use protocol::*;
pub use role::OtherProxy;
pub use source::Origin;
pub use timers::Timer;
pub use view::{ChangeCounts, FamilyView};

pub struct Control {
    settings: Rc<Settings>,
    source: Source,
    roles: Roles,
    ports: Ports,
    upkeep: Upkeep,
    surveys: Surveys,
    /// `None` unless we are the node's proxy.
    selection: Option<Selection>,
    /// While nothing can serve: why not.
    unservable: Option<Rc<Probe>>,
    lanes: PerFamily<Lane>,
    clearing: Clearing,
    withdrawal: Option<Withdrawal>,

    look_at: Instant,
    /// Whether [`FirewallAction::Await`] is under way.
    is_awaiting: bool,
    last_poll: Option<PollResult>,
    /// The cluster's revision that the wanted health checks were made from; `None` to redo them.
    checks_made_from: Option<u64>,
    /// The same for the doubts about our settings, and when they were last looked into.
    doubts_made_from: Option<(u64, Instant)>,
    /// How many Services have a ClusterIP in each family.
    services: PerFamily<usize>,
    seen: ChangeCounts,
    pending: ChangeCounts,
    last_queued: Option<Instant>,
    deadline: (Instant, Timer),
}

impl Control {
    pub fn new(settings: Rc<Settings>, now: Instant) -> Control {
        let (ports, upkeep, surveys, clearing, services, seen, pending) = Default::default();
        Control {
            source: Source::new(&settings, now),
            settings,
            roles: Roles::new(),
            ports,
            upkeep,
            surveys,
            selection: None,
            unservable: None,
            lanes: PerFamily::new(Lane::new),
            clearing,
            withdrawal: None,
            look_at: now,
            is_awaiting: false,
            last_poll: None,
            checks_made_from: None,
            doubts_made_from: None,
            services,
            seen,
            pending,
            last_queued: None,
            deadline: (now, Timer::Poll),
        }
    }

    /// The actions are to be begun in order, and before the next step.
    pub fn step(&mut self, now: Instant, event: Event) -> Vec<Action> {
        let mut step = Step::new(now);
        self.handle(event, &mut step);
        self.advance(&mut step);
        self.deadline = step.deadline.unwrap_or((self.look_at, Timer::Poll));
        step.actions
    }

    /// When to send [`Event::Wake`], if nothing else happens before.
    pub fn deadline(&self) -> (Instant, Timer) {
        self.deadline
    }

    fn handle(&mut self, event: Event, step: &mut Step) {
        match event {
            Event::Wake => {}
            Event::Source(updates) => {
                let origin = self.source.origin;
                updates.into_iter().for_each(|update| self.source.accept(update, step));
                self.take_changes(origin, step);
            }
            Event::SnapshotRead(outcome) => {
                let origin = self.source.origin;
                self.source.recalled(outcome, step);
                self.take_changes(origin, step);
            }
            Event::SnapshotSaved(outcome) => self.source.saved(outcome, step),
            Event::Polled(poll, drift) => self.looked(poll, drift, step),
            Event::Disturbed => (self.is_awaiting, self.look_at) = (false, step.now),
            Event::Scanned(backend, outcome) => {
                if self.surveys.surveyed(backend, outcome, step) {
                    let is_idle =
                        self.engine().is_some_and(|ours| ours != Engine::Iptables(backend));
                    self.roles.sight(
                        if is_idle { Sighting::IdleBackend } else { Sighting::OurTables },
                        step,
                    );
                }
                if std::mem::take(&mut self.clearing.is_held_up) {
                    self.look_at = step.now;
                }
                self.clearing.keep_stuck(&self.surveys.evidence, step);
                self.report_neighbours(step);
            }
            Event::Probed(store, outcome) => self.probed(store, outcome, step),
            Event::Committed(family, outcome) => self.committed(family, outcome, step),
            Event::Audited(family, outcome) => {
                if let Ok(Some(audit)) = &outcome {
                    self.note_scan_result(family, audit.scan_result, step);
                }
                self.lanes[family].audited(outcome, &self.settings, step);
            }
            Event::Removed(stale, outcome) => {
                if outcome.is_err() {
                    self.withdrawal.iter_mut().for_each(|withdrawal| withdrawal.doubt(step.now));
                } else {
                    // Flows that the old rules translated after our last sweep may lead nowhere.
                    self.lanes.0.iter_mut().for_each(|lane| lane.served.udp.suspect_all());
                    self.look_at = step.now;
                }
                self.clearing.removed(stale, outcome, &mut self.surveys.evidence, step);
            }
            Event::HostRead(outcome) => self.host_read(outcome, step),
            Event::Tuned(refusals) => self.upkeep.tuned(refusals, step),
            Event::LocalhostOpened(outcome) => upkeep::localhost_opened(outcome, step),
            Event::Routed(family, outcome) => self.upkeep.routed(family, outcome, step),
            Event::Swept(family, outcome) => {
                let Lane { sweeping, served, .. } = &mut self.lanes[family];
                sweeping.swept(family, outcome, served, step);
            }
            Event::Sought(found) => {
                let duty = self.roles.duty;
                if let Some(handover) = self.roles.sought(found, step) {
                    self.hand_over(handover, step);
                }
                if self.roles.duty != duty {
                    self.report_neighbours(step);
                }
            }
            Event::Listening(outcome) => {
                self.ports.listening(outcome, self.roles.duty, &self.settings, step);
            }
        }
    }

    fn advance(&mut self, step: &mut Step) {
        self.source.advance(step);
        if step.is_due(Timer::Poll, self.look_at) {
            self.look(step);
        }
        if self.checks_made_from.is_none() {
            self.want_health_checks();
        }
        // Ports go before the search, which would otherwise find our own.
        self.ports.advance(self.roles.duty, &self.settings, step);
        if !self.source.is_being_checked() {
            self.roles.advance(self.ports.has_squatter(), step);
        }
        if let Some(selection) = &mut self.selection {
            selection.advance(&mut self.surveys, step);
        }
        if self.engine() == Some(Engine::Native) && !std::mem::replace(&mut self.is_awaiting, true)
        {
            step.act(FirewallAction::Await);
        }
        self.advance_lanes(step);
        self.advance_clearing(step);
        // A survey beside a removal could report rules that have just gone.
        if self.clearing.running_since.is_none() {
            self.surveys.advance(self.engine().is_some(), step);
        }
        if self.engine().is_some() {
            let routed = PerFamily::new(|family| {
                let lane = &self.lanes[family];
                let is_settled = lane.writing.has_written() || self.is_unservable(family);
                is_settled.then_some(self.settings.service_routes && lane.can_serve())
            });
            self.upkeep.advance(routed, step);
        }
    }

    fn look(&mut self, step: &mut Step) {
        self.look_at = step.now + timers::LOOK_EVERY;
        step.is_due(Timer::Poll, self.look_at);
        self.upkeep.look(step);
        if self.roles.is_active() {
            step.act(FirewallAction::Poll { ours: self.engine() });
        }
        let revision = self.source.cluster.revision();
        let are_stale = |(made_from, at): (u64, Instant)| {
            made_from != revision && step.now - at >= timers::DOUBT_EVERY
        };
        if self.doubts_made_from.is_none_or(are_stale) {
            self.doubts_made_from = Some((revision, step.now));
            self.report_doubts(step);
        }
        // Without rules of ours to follow, health checks follow the objects, a look at a time.
        let has_written = self.lanes[Family::V4].writing.has_written();
        self.checks_made_from.take_if(|made_from| !has_written && *made_from != revision);
    }

    fn looked(&mut self, poll: PollResult, drift: PerFamily<Drift>, step: &mut Step) {
        let last = self.last_poll.replace(poll).unwrap_or(poll);
        for (idle, activity) in Backend::BOTH.into_iter().zip(poll.activity) {
            activity
                .into_iter()
                .for_each(|activity| self.surveys.glanced(idle, activity, step.now));
        }
        let is_written = poll.nftables_mode_writes != last.nftables_mode_writes;
        if is_written {
            self.roles.sight(Sighting::NftablesMode, step);
        }
        // The warning of a leftover table must come and go with the table.
        let is_removed = poll.nftables_mode_removals != last.nftables_mode_removals;
        let is_known = self.surveys.evidence.nftables_mode.0.contains(&true);
        // A saved ruleset may bring a native table of ours back.
        let is_restored = poll.native_writes != last.native_writes
            && self.engine().is_some_and(|it| it != Engine::Native);
        if (is_known && is_removed)
            || (is_written && self.surveys.evidence.nftables_mode.0.contains(&false))
            || is_restored
        {
            self.surveys.request(Backend::Nft);
        }
        for family in Family::BOTH {
            self.lanes[family].auditing.looked(drift[family], step.now);
        }
        if poll.installed != last.installed {
            self.choice().into_iter().for_each(|choice| choice.installed_changed(step.now));
            self.lanes.0.iter_mut().for_each(|lane| lane.probing.installed_changed(step.now));
        }
    }

    fn is_unservable(&self, family: Family) -> bool {
        self.probe(family).is_some() && !self.lanes[family].can_serve()
    }

    fn choice(&mut self) -> Option<&mut choice::Choice> {
        self.selection.as_mut()?.choice.as_mut()
    }

    fn take_changes(&mut self, origin_before: Origin, step: &mut Step) {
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
        self.last_queued = Some(step.now);
        for lane in &mut self.lanes.0 {
            lane.writing.take_in(&changes, cluster.services().len(), step.now);
        }
        let had_services = self.services.0.map(|count| count > 0);
        if changes.service_count > 0 {
            self.services = PerFamily::new(|family| cluster.cluster_ips(family).count());
            self.upkeep.reroute();
        }
        if changes.complaints {
            self.report_complaints(step);
        }
        if changes.node || is_new_origin || had_services != self.services.0.map(|count| count > 0) {
            self.report_node(step);
            self.resite(step);
        }
    }

    fn host_read(&mut self, outcome: std::io::Result<Option<Host>>, step: &mut Step) {
        let footprint = self.upkeep.host.as_ref().map(|host| host.ipvs_footprint);
        if self.upkeep.read(outcome, step) {
            if footprint.is_some_and(|before| self.ipvs_footprint() > before) {
                self.roles.sight(Sighting::IpvsMode, step);
                // That mode adds one Service after another, and is done only when it stops.
                self.withdrawal.iter_mut().for_each(|withdrawal| withdrawal.postpone(step.now));
            }
            self.resite(step);
            self.report_neighbours(step);
        }
    }

    fn ipvs_footprint(&self) -> usize {
        self.upkeep.host.as_ref().map_or(0, |host| host.ipvs_footprint)
    }

    fn resite(&mut self, step: &mut Step) {
        self.upkeep.resite(&self.settings, self.source.cluster.node());
        (self.checks_made_from, self.doubts_made_from) = (None, None);
        self.report_node_configs(step);
    }

    fn hand_over(&mut self, handover: Handover, step: &mut Step) {
        let engine = self.engine();
        self.cancel_all(step);
        self.lanes.0.iter_mut().for_each(|lane| lane.close(step));
        (self.unservable, self.last_poll, self.checks_made_from) = (None, None, None);
        (self.selection, self.withdrawal) = match handover {
            Handover::TookOver => {
                self.surveys.forget();
                (Some(Selection::new(&self.settings, step.now)), None)
            }
            Handover::SteppedAside(sighting) => {
                self.report_refusals(step);
                let withdraw = |(ours, sighting)| Withdrawal::new(ours, sighting, step.now);
                (None, engine.zip(sighting).and_then(withdraw))
            }
        };
        // The first glance is what later ones are compared with.
        self.look_at = step.now;
    }

    fn cancel_all(&mut self, step: &mut Step) {
        step.act(FirewallAction::Reset);
        self.surveys.cancel();
        self.clearing.forget_failure(step);
        (self.clearing.running_since, self.is_awaiting) = (None, false);
    }

    fn probed(&mut self, store: Store, outcome: Result<Probe, Fault>, step: &mut Step) {
        let serves_ipv6 = self.lanes[Family::V6].writing.has_written()
            && self.services[Family::V6] > 0
            && !self.is_unservable(Family::V6);
        match self.selection.as_mut().filter(|selection| selection.awaits(store)) {
            Some(selection) => {
                match selection.probed(store, outcome, serves_ipv6, &self.surveys, step) {
                    Some(Selected::Use(engine, grounds, probes)) => {
                        // Only a survey finds native tables, and no glance prompts one of nft once it is ours.
                        let is_nft_unknown = engine == Engine::Iptables(Backend::Nft)
                            && !self.surveys.is_current(Backend::Nft);
                        self.cancel_all(step);
                        self.surveys.scan_mode = engine.scan_mode();
                        if is_nft_unknown {
                            self.surveys.request(Backend::Nft);
                        }
                        for (lane, probe) in self.lanes.0.iter_mut().zip(probes.0) {
                            lane.open(engine, probe, step);
                        }
                        step.note(Note::Chosen(Store { engine, family: Family::V4 }, grounds));
                        self.unservable = None;
                        self.report_neighbours(step);
                    }
                    Some(Selected::Unservable(probe)) => {
                        self.unservable = Some(probe);
                        return self.report_gaps(step);
                    }
                    None => return,
                }
            }
            // One that the selection no longer waits for says nothing of the rules in use.
            None if self.lanes[store.family].store != Some(store) => return,
            None if self.lanes[store.family].probed(outcome, step) => {}
            None => return,
        }
        self.upkeep.start(step);
        self.checks_made_from = None;
        self.report_gaps(step);
        self.report_node_configs(step);
    }

    fn advance_lanes(&mut self, step: &mut Step) {
        let is_native = self.engine() == Some(Engine::Native);
        for node_config in
            self.upkeep.node_configs.iter_mut().flat_map(|node_configs| &mut node_configs.0)
        {
            node_config.overrules_legacy =
                is_native && self.surveys.evidence.has_legacy_rules(node_config.family);
        }
        let origin = self.source.origin;
        let may_write =
            origin != Origin::Nowhere && !self.upkeep.awaits_reading && !self.roles.holds_writes;
        for (family, other) in [(Family::V4, Family::V6), (Family::V6, Family::V4)] {
            let around = Surroundings {
                cluster: &self.source.cluster,
                origin,
                node_config: self
                    .upkeep
                    .node_configs
                    .as_ref()
                    .filter(|_| may_write)
                    .map(|node_configs| &node_configs[family]),
                other_writes_since: self.lanes[other].writing.running_since(),
            };
            self.lanes[family].advance(&around, step);
        }
        if !self.lanes[Family::V4].writing.has_backlog() {
            self.pending = ChangeCounts::default();
        }
    }

    fn committed(&mut self, family: Family, outcome: Result<Commit, SyncError>, step: &mut Step) {
        let (audit, has_written) = match &outcome {
            Ok(commit) => (commit.audit, !commit.is_adopted),
            Err(sync_error) => (sync_error.audit, false),
        };
        audit.into_iter().for_each(|audit| self.note_scan_result(family, audit.scan_result, step));
        if let Some(store) = self.lanes[family].store.filter(|_| has_written) {
            self.surveys.evidence.note_proxy_rules(store, true);
        }
        let is_at_work =
            |family: &Family| self.services[*family] > 0 && self.lanes[*family].can_serve();
        let lanes_at_work = Family::BOTH.into_iter().filter(is_at_work).count().max(1);
        let lane = &mut self.lanes[family];
        let (was_standing, refused) = (lane.writing.is_standing(), lane.writing.refused.clone());
        lane.committed(outcome, &self.settings, lanes_at_work as u32, step);
        if lane.writing.refused != refused {
            self.report_refusals(step);
        }
        if !was_standing && self.lanes[family].writing.is_standing() {
            self.report_in_force(family, step);
        }
        self.checks_made_from = None;
    }

    /// Takes in what a listing of our own tables showed of other programs.
    fn note_scan_result(&mut self, family: Family, scan_result: ScanResult, step: &mut Step) {
        let Some(tables) = self.lanes[family].store.and_then(Store::tables) else { return };
        let before = std::mem::replace(self.surveys.evidence.of_mut(tables), scan_result);
        if let Some(choice) = self
            .selection
            .as_mut()
            .and_then(|it| it.choice.as_mut())
            .filter(|_| !self.lanes[family].writing.has_committed)
        {
            choice.first_listed(tables.backend, &self.surveys.evidence);
        }
        if scan_result.kube_proxy_rules && !before.kube_proxy_rules {
            self.roles.sight(Sighting::OurTables, step);
        }
        if scan_result != before {
            self.report_neighbours(step);
        }
    }

    /// Whether we delete the table that kube-proxy's nftables mode has left. In iptables mode we only warn.
    fn clears_nftables_mode(&self) -> bool {
        self.settings.prefers_native || self.engine() == Some(Engine::Native)
    }

    fn advance_clearing(&mut self, step: &mut Step) {
        let footprint = self.ipvs_footprint();
        if let Some(withdrawal) = &mut self.withdrawal {
            let ours = withdrawal.advance(&mut self.surveys, (footprint, self.services), step);
            // `route_localnet` stays set, so a guard must stay too.
            let is_guarded = |store: &Store| {
                store.engine == Engine::Native && self.surveys.evidence.guards_localnet()
            };
            let stale: Vec<_> = ours.iter().map(|it| (Stale::In(*it), is_guarded(it))).collect();
            return self.clearing.advance(&stale, step);
        }
        let Some(ours) = self.engine() else { return };
        let is_moving = self.selection.as_ref().is_some_and(Selection::is_moving);
        if is_moving || self.roles.holds_writes {
            return;
        }
        let (mut stale, is_alone) = (Vec::new(), self.roles.duty == Duty::Active);
        for family in Family::BOTH {
            // Rules for a family that we cannot serve would only grow stale. But a refusal may pass.
            let is_given_up = self.is_unservable(family)
                && !self.probe(family).is_some_and(Probe::is_in_doubt_of_rules);
            let lane = &self.lanes[if is_given_up { Family::V4 } else { family }];
            let others = Engine::ALL.into_iter().filter(|engine| *engine != ours);
            let table =
                (is_alone && self.clears_nftables_mode()).then_some(Stale::NftablesMode(family));
            let all = others.map(|engine| Stale::In(Store { engine, family })).chain(table);
            let is_guarded = lane.writing.serves_localhost() || ours == Engine::Native;
            let may_go =
                |it: &Stale| self.surveys.evidence.shows(*it) && lane.is_known_to_serve(step.now);
            stale.extend(all.filter(may_go).map(|it| (it, is_guarded)));
        }
        if self.surveys.is_busy() {
            self.clearing.is_held_up |= !stale.is_empty();
        } else {
            self.clearing.advance(&stale, step);
        }
    }

    fn want_health_checks(&mut self) {
        let (cluster, mut checks) = (&self.source.cluster, Vec::new());
        for (family, node_config) in self.upkeep.node_configs.iter().flat_map(PerFamily::iter) {
            let lane = &self.lanes[family];
            if lane.writing.has_written() {
                checks.extend(lane.served.health_checks(node_config));
            } else if family == Family::V4 || self.probe(family).is_none() || lane.can_serve() {
                checks.extend(model::wanted_health_checks(cluster, node_config));
            }
        }
        self.checks_made_from = Some(cluster.revision());
        self.ports.want_checks(checks);
    }
}

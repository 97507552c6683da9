//! Keeps Services working when a node dies or the link drops. `docs/failover.md` describes it.
//!
//! Three sources say more about an endpoint than its slice does: its flows and our probes, what the
//! slices said before an outage, and the container runtime's records. The findings are derived from
//! those, and the model chooses the endpoints.

mod health;
mod holding;
mod record;
mod report;
mod targets;

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use model::failover::{Fact, Finding, Memo, NextHop, PodAddress, RoundResult, Sighting, Symptom};
use model::net::Protocol;
use model::{Cluster, Sort};

use crate::job::Job;
use crate::step::Step;
use crate::{FailoverAction, timers};
use health::Health;
use holding::{Holding, Link};
use record::Answered;
use report::Report;
use targets::{Role, Target, Targets};

pub use report::{FINDING_KINDS, FindingEntry};

pub(crate) struct Failover {
    pub health: Health,
    holding: Holding,
    pod_addresses: Vec<PodAddress>,
    pub report: Report,
    started: Instant,
    /// `None` until there are objects, and when holds have just been recalled.
    link: Option<Link>,
    /// What the last survey was made from, and when.
    surveyed: Option<(u64, Mode, Instant)>,
    watches_flows: bool,
    awaits_route_change: bool,
    may_routes_differ: bool,
    looking_up: Job,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mode {
    /// We may not write the rules, so nothing is probed or found.
    Idle,
    On,
    /// The process is ending. Nothing would put an endpoint back after that, so all go back now.
    Stopping,
}

/// What failover needs to know of the rest of control.
pub(crate) struct Inputs<'a> {
    pub node_name: &'a str,
    pub mode: Mode,
    pub has_conntrack_events: bool,
    pub contact: Contact,
}

/// How well we hear the API server.
#[derive(Clone, Copy, Default)]
pub(crate) struct Contact {
    /// During an outage, how old the Services and slices are.
    pub lost_for: Option<Duration>,
    pub is_node_watched: bool,
    /// Whether the server answers, but will not give us the Node.
    pub is_node_denied: bool,
    /// How often the Node has been listed.
    pub node_lists: u32,
}

impl Failover {
    pub fn new(now: Instant) -> Failover {
        let (health, holding, pod_addresses, report, looking_up) = Default::default();
        Failover {
            health,
            holding,
            pod_addresses,
            report,
            started: now,
            link: None,
            surveyed: None,
            watches_flows: false,
            awaits_route_change: false,
            may_routes_differ: false,
            looking_up,
        }
    }

    /// Takes in what the snapshot has kept.
    pub fn recall(&mut self, memos: Vec<Memo>) {
        self.health.recall(&memos);
        self.may_routes_differ = true;
        let held = |memo| if let Memo::Held(held) = memo { Some(*held) } else { None };
        let held = Vec::from_iter(memos.into_iter().filter_map(held));
        if !held.is_empty() {
            (self.holding, self.link) = (Holding::of(held), None);
        }
    }

    /// Whether [`Failover::memos`] have changed since the last call.
    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.health.has_learned)
    }

    /// What the snapshot is to keep, sorted.
    pub fn memos(&self) -> Vec<Memo> {
        let held = self.holding.held.iter().map(|held| Memo::Held(held.clone().into()));
        self.health.memos().chain(held).collect()
    }

    pub fn sighted(&mut self, flows: &[Sighting], now: Instant) {
        flows.iter().filter(|_| self.watches_flows).for_each(|flow| self.health.sighted(flow, now));
    }

    pub fn probed(&mut self, to: SocketAddr, result: Option<RoundResult>, now: Instant) {
        self.health.probed(to, result, now);
    }

    pub fn pods_read(&mut self, addresses: Vec<PodAddress>) {
        self.health.needs_survey |= self.pod_addresses != addresses;
        self.pod_addresses = addresses;
    }

    pub fn routes_changed(&mut self) {
        (self.awaits_route_change, self.may_routes_differ) = (false, true);
    }

    pub fn routes_found(&mut self, routes: &[(IpAddr, NextHop)], now: Instant) {
        let took = now - self.looking_up.succeed(now);
        self.looking_up.wait_until(now + timers::long_pause_after(took));
        self.health.routes_found(routes, now);
    }

    pub fn leaves_any_out(&self) -> bool {
        self.report.entries.iter().any(|entry| is_put_back_on_stop(&entry.finding.fact))
    }

    /// Puts the findings into `cluster`. Call this only once that has objects.
    pub fn advance(&mut self, cluster: &mut Cluster, inputs: &Inputs, step: &mut Step) {
        let (link, is_on) = (self.follow_link(cluster, inputs, step.now), inputs.mode == Mode::On);
        let have_holds_changed = self.holding.advance(cluster, link, inputs, step);
        self.health.has_learned |= have_holds_changed;
        let wants_flows = is_on && inputs.has_conntrack_events;
        if std::mem::replace(&mut self.watches_flows, wants_flows) != wants_flows {
            step.act(FailoverAction::WatchFlows(wants_flows));
        }
        // A hold cannot wait, since the slice that calls for it is about to be written.
        if have_holds_changed || self.is_survey_due(cluster, inputs.mode, step) {
            self.survey(cluster, inputs, step);
        }
        if is_on {
            self.health.advance(link, step);
            self.watch_routes(step);
            self.report.advance(link, step);
            if self.health.needs_survey {
                step.is_due(step.now + timers::URGENT_SURVEY_EVERY);
            }
        }
    }

    fn follow_link(&mut self, cluster: &Cluster, inputs: &Inputs, now: Instant) -> Link {
        let link = match (inputs.contact.lost_for, self.link) {
            (None, Some(Link::UpSince(since))) => Link::UpSince(since),
            (None, _) => Link::UpSince(now),
            (Some(_), _) => Link::Lost,
        };
        let before = self.link.replace(link);
        if before != Some(link) {
            self.health.wake(now);
            if link == Link::Lost || before.is_none() && !self.holding.held.is_empty() {
                self.holding.lose_server(cluster, inputs.contact);
            }
        }
        let away_for = inputs.contact.lost_for.map(|age| age.min(now - self.started));
        if let Some(time) =
            away_for.filter(|it| *it >= timers::SERVER_LOST_AFTER && inputs.mode == Mode::On)
        {
            self.report.server_is_away(now - time, now);
        }
        link
    }

    /// A survey reads every endpoint, so what is not urgent is gathered for a while.
    fn is_survey_due(&self, cluster: &Cluster, mode: Mode, step: &mut Step) -> bool {
        let Some((revision, old_mode, at)) = self.surveyed else { return true };
        let has_state = !self.health.is_empty() || !self.pod_addresses.is_empty();
        let pause = match mode {
            _ if mode != old_mode => return true,
            Mode::On if self.health.needs_survey => timers::URGENT_SURVEY_EVERY,
            Mode::On if self.health.has_newcomers => timers::NEWCOMER_SURVEY_EVERY,
            Mode::On if has_state && revision != cluster.revision() => timers::SURVEY_EVERY,
            _ => return false,
        };
        step.is_due(at + pause)
    }

    fn survey(&mut self, cluster: &mut Cluster, inputs: &Inputs, step: &mut Step) {
        self.surveyed = Some((cluster.revision(), inputs.mode, step.now));
        let mut entries = Vec::new();
        if inputs.mode == Mode::Idle {
            self.health.close_cases();
        } else {
            let (holding, pod_addresses) = (&self.holding, &self.pod_addresses[..]);
            let targets = Targets { cluster, node_name: inputs.node_name, holding, pod_addresses };
            self.health.survey(&targets, step.now);
            entries = findings(&targets, &self.health, step.now);
            entries.retain(|it| inputs.mode == Mode::On || !is_put_back_on_stop(&it.finding.fact));
        }
        if self.report.update(entries, step) {
            cluster.set_findings(self.report.entries.iter().map(|it| it.finding.clone()).collect());
        }
    }

    fn watch_routes(&mut self, step: &mut Step) {
        let has_work = self.may_routes_differ || !self.awaits_route_change;
        if !has_work || self.health.routed().next().is_none() {
            return;
        }
        if self.may_routes_differ && self.looking_up.start(step) {
            let mut ips = Vec::from_iter(self.health.routed());
            ips.dedup();
            self.may_routes_differ = false;
            step.act(FailoverAction::LookUpRoutes(ips));
        }
        // While a lookup has to wait, further changes need not wake us.
        if !self.may_routes_differ && !std::mem::replace(&mut self.awaits_route_change, true) {
            step.act(FailoverAction::AwaitRouteChange);
        }
    }
}

fn is_put_back_on_stop(fact: &Fact) -> bool {
    matches!(fact, Fact::LeftOut(_, symptom) if *symptom != Symptom::OldAddress)
}

/// All that is known now, sorted.
fn findings(targets: &Targets, health: &Health, since: Instant) -> Vec<FindingEntry> {
    let mut entries = Vec::new();
    let mut add = |service: &model::objects::Name, ip, pod, fact| {
        entries.push(FindingEntry {
            finding: Finding { ip, pod, fact },
            service: service.clone(),
            since,
        });
    };
    for held in &targets.holding.held {
        add(&held.service, held.ip, held.pod, Fact::Held(held.service.clone()));
    }
    targets.for_each_reassigned(&mut |service, it| add(service, it.ip, it.pod, Fact::Reassigned));
    let mut judge = |target: Target| {
        let Some(record) = health.of(&target).filter(|_| target.role != Role::Unready) else {
            return;
        };
        let ((ip, port), is_tcp) = (target.address, target.protocol == Protocol::Tcp);
        let symptom =
            record.out().map(|out| out.symptom).filter(|it| is_tcp || *it != Symptom::Refusal);
        let least = if is_tcp { Answered::Accepted } else { Answered::Reset };
        let fact = match (target.role, symptom) {
            (Role::NewAddress, None) if record.answered >= least => Fact::Moved(port, ip),
            (Role::NewAddress, _) | (_, None) => return,
            (_, Some(symptom)) => Fact::LeftOut(port, symptom),
        };
        add(target.service, target.endpoint.ip, target.endpoint.pod, fact);
    };
    if health.has_verdicts() {
        targets.for_each(&mut judge);
    }
    entries.order_by(|a, b| (&a.finding, &a.service).cmp(&(&b.finding, &b.service)));
    entries.dedup_by(|a, b| a.finding == b.finding);
    entries
}

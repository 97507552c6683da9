//! Which endpoints answer. Unanswered flows raise a suspicion, and probes from this node confirm it.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::time::Instant;

use model::Sort;
use model::failover::{Memo, NextHop, Reply, RoundResult, Sighting, Symptom};
use model::net::Protocol;
use model::objects::short_hash;

use super::holding::Link;
use super::record::{Answered, Out, Purpose, Record};
use super::targets::{Address, Role, Target, Targets};
use crate::FailoverAction;
use crate::step::Step;

/// How many rounds of each [`Purpose`] may run at once.
const MAX_ROUNDS: [usize; 5] = [32, 48, 64, 96, 16];
/// How many addresses that are no endpoints are remembered, so that each is looked up only once.
const MAX_UNLISTED: usize = 256;

#[derive(Default)]
pub struct Health {
    /// Sorted by address.
    records: Vec<Record>,
    /// The endpoints that have just gone silent, and whose neighbours are still to be checked.
    newly_silent: Vec<(IpAddr, Option<NonZeroU32>)>,
    /// Whether something has happened that [`Health::survey`] must see.
    pub needs_survey: bool,
    /// Whether there are records that it has not looked up in the slices yet.
    pub has_newcomers: bool,
    /// Whether [`Health::memos`] have changed.
    pub has_learned: bool,
    /// When [`Health::advance`] next has work. It is `None` if no case is open.
    due: Option<Instant>,
    pub rounds: u64,
}

fn address_of(socket: SocketAddr) -> Address {
    (socket.ip(), socket.port())
}

impl Health {
    pub fn recall(&mut self, memos: &[Memo]) {
        for memo in memos {
            let Memo::Answered { ip, port, pod, accepted } = *memo else { continue };
            let answered = if accepted { Answered::Accepted } else { Answered::Reset };
            if let Err(at) = self.position((ip, port)) {
                self.records.insert(at, Record::new((ip, port), pod, answered));
                (self.needs_survey, self.has_learned) = (true, true);
            }
        }
    }

    pub fn memos(&self) -> impl Iterator<Item = Memo> {
        self.records.iter().filter(|it| it.answered >= Answered::Reset).map(|it| Memo::Answered {
            ip: it.address.0,
            port: it.address.1,
            pod: it.pod,
            accepted: it.answered == Answered::Accepted,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// Whether any endpoint is left out, or any pod has a new address.
    pub fn has_verdicts(&self) -> bool {
        self.records.iter().any(|it| it.out().is_some() || it.role == Some(Role::NewAddress))
    }

    /// The link to the API server has changed, and with it when the retries are due.
    pub fn wake(&mut self, now: Instant) {
        self.due = Some(now);
    }

    fn position(&self, address: Address) -> Result<usize, usize> {
        self.records.binary_search_by(|record| record.address.cmp(&address))
    }

    fn record(&mut self, address: Address) -> &mut Record {
        let at = self.position(address).unwrap_or_else(|at| {
            self.records.insert(at, Record::new(address, None, Answered::NotProbed));
            self.has_newcomers = true;
            at
        });
        &mut self.records[at]
    }

    /// The record of a target, unless it is of another pod that had the same address.
    pub fn of(&self, target: &Target) -> Option<&Record> {
        let record = &self.records[self.position(target.address).ok()?];
        is_same_pod(record, target).then_some(record)
    }

    /// Applies `change` to a record, and notes what follows from it.
    fn update(&mut self, address: Address, now: Instant, change: &dyn Fn(&mut Record)) {
        let state = |record: &Record| {
            let is_failing = record.case.as_ref().is_some_and(|case| case.is_failing);
            (record.out().map(|out| out.symptom), record.answered, is_failing)
        };
        let record = self.record(address);
        let before = state(record);
        change(record);
        let (after, node, has_case) = (state(record), record.node, record.case.is_some());
        let is_new_address = record.role == Some(Role::NewAddress);
        if before.0.is_none() && after.0.is_some_and(|symptom| symptom != Symptom::Refusal) {
            self.newly_silent.push((address.0, node));
        }
        self.has_learned |= before.1 != after.1 && before.1.max(after.1) >= Answered::Reset;
        // Any change may decide whether a node is dead, but only while one of its endpoints is out.
        let is_node_in_doubt =
            || self.records.iter().any(|it| it.node == node && it.out().is_some());
        self.needs_survey |=
            before != after && (before.0 != after.0 || is_new_address || is_node_in_doubt());
        self.due = if has_case { Some(now) } else { self.due };
    }

    pub fn sighted(&mut self, flow: &Sighting, now: Instant) {
        let address = address_of(flow.endpoint);
        let record = self.position(address).ok().map(|at| &self.records[at]);
        if record.is_none_or(|it| it.is_in_use() || it.case.is_some()) {
            self.update(address, now, &|record| record.sighted(flow, now));
        }
    }

    pub fn probed(&mut self, to: SocketAddr, result: Option<RoundResult>, now: Instant) {
        self.rounds += u64::from(result.is_some());
        let Ok(at) = self.position(address_of(to)) else { return };
        let purpose = self.records[at].case.as_ref().and_then(|case| case.running);
        let already = self.newly_silent.len();
        self.update(address_of(to), now, &|record| record.round_ended(result, now));
        if purpose == Some(Purpose::NodeCheck) {
            self.newly_silent.truncate(already);
        }
        // A node that is back gets its turn before those that are still silent.
        let (node, has_answered) =
            (self.records[at].node, result.is_some_and(|it| it.reply >= Reply::Busy));
        if purpose == Some(Purpose::Recovery) && has_answered {
            let neighbours =
                self.records.iter_mut().filter(|it| it.node == node && it.out().is_some());
            neighbours.filter(|it| matches!(it.next_round(), Some((Purpose::Recovery, Some(at))) if at <= now)).for_each(Record::end_pause);
        }
    }

    /// The addresses whose routes are worth watching.
    pub fn routed(&self) -> impl Iterator<Item = IpAddr> {
        let is_watched = |it: &&Record| it.is_in_use() && it.answered != Answered::NotProbed;
        self.records.iter().filter(is_watched).map(|record| record.address.0)
    }

    /// A packet that has no route makes no conntrack event, so a change of route is a suspicion too.
    pub fn routes_found(&mut self, routes: &[(IpAddr, NextHop)], now: Instant) {
        for (ip, next_hop) in routes {
            let first = self.position((*ip, 0)).unwrap_or_else(|at| at);
            for record in self.records[first..].iter_mut().take_while(|it| it.address.0 == *ip) {
                let old = record.next_hop.replace(*next_hop);
                if old.map_or(*next_hop == NextHop::default(), |old| old != *next_hop) {
                    record.want(Purpose::Suspicion);
                    record.end_pause();
                    self.due = Some(now);
                }
            }
        }
    }

    /// Brings the records into line with the slices, and draws the conclusions about whole nodes.
    pub fn survey(&mut self, targets: &Targets, now: Instant) {
        let old_roles = Vec::from_iter(self.records.iter_mut().map(|record| record.role.take()));
        let (silent, mut added) = (std::mem::take(&mut self.newly_silent), Vec::new());
        let mut has_met_new_pod = false;
        let is_beside_silent = |ip, node: Option<NonZeroU32>| {
            silent.iter().any(|it| it.1 == node && (node.is_some() || it.0 == ip))
        };
        targets.for_each(&mut |target| {
            let node =
                || target.endpoint.node.as_deref().filter(|_| !target.is_local).map(short_hash);
            let record = match self.position(target.address) {
                Ok(at) => {
                    let record = &mut self.records[at];
                    if record.role.is_none() && old_roles[at].is_none() && record.pod.is_none() {
                        record.pod = target.endpoint.pod;
                    }
                    record
                }
                Err(_) if target.role == Role::Unready => return,
                Err(_)
                    if target.role == Role::Serving
                        && !is_beside_silent(target.address.0, node()) =>
                {
                    return;
                }
                Err(_) => added.push_mut(Record::new(
                    target.address,
                    target.endpoint.pod,
                    Answered::NotProbed,
                )),
            };
            if is_same_pod(record, &target) {
                (record.role, record.node) = (record.role.max(Some(target.role)), node());
                record.serves_tcp |= target.protocol == Protocol::Tcp;
            } else {
                has_met_new_pod = true;
            }
        });
        let count = self.records.len();
        self.drop_and_doubt(old_roles);
        // A new pod gets its record once that of the last pod at its address has gone.
        (self.needs_survey, self.has_newcomers) =
            (has_met_new_pod && self.records.len() < count, false);
        // Several Services, or both protocols, may have named one address.
        for mut new in added {
            new.note_role(None);
            match self.position(new.address) {
                Ok(at) => self.records[at].serves_tcp |= new.serves_tcp,
                Err(at) => self.records.insert(at, new),
            }
        }
        for record in self.records.iter_mut().filter(|it| it.is_in_use() && it.out().is_none()) {
            if !record.is_probed_now() && is_beside_silent(record.address.0, record.node) {
                record.want(Purpose::NodeCheck);
            }
        }
        self.judge_nodes(now);
        self.due = self.records.iter().any(|record| record.case.is_some()).then_some(now);
    }

    /// Drops the records of what is gone, and probes those whose new role casts doubt on them.
    fn drop_and_doubt(&mut self, old_roles: Vec<Option<Role>>) {
        let unlisted = self.records.iter().filter(|record| record.role.is_none()).count();
        let mut old_roles = old_roles.into_iter();
        self.records.retain_mut(|record| {
            let old_role = old_roles.next().flatten();
            record.note_role(old_role);
            let was_never_listed = old_role.is_none() && record.answered == Answered::NotProbed;
            record.role.is_some() || (was_never_listed && unlisted <= MAX_UNLISTED)
        });
    }

    /// An endpoint that has never answered a probe may simply deny this node. It is left out only
    /// while it fails, and all others on its node that did answer have gone silent.
    fn judge_nodes(&mut self, now: Instant) {
        let mut nodes = Vec::from_iter(self.records.iter().filter_map(|it| it.out().and(it.node)));
        nodes.order();
        nodes.dedup();
        for node in nodes {
            let is_there = |record: &Record| record.node == Some(node) && record.is_in_use();
            let there = || self.records.iter().filter(|record| is_there(record));
            let silent_since = |record: &Record| {
                record.out().filter(|out| out.symptom != Symptom::Refusal).map(|out| out.since)
            };
            let witnesses = there().filter(|it| it.is_witness()).map(silent_since);
            let is_checked = there().all(|it| it.answered != Answered::NotProbed);
            let last_answer = there().filter_map(|it| it.case.as_ref()?.last_answer).max();
            let is_dead =
                witnesses.clone().all(|it| it.is_some()) && witnesses.max().flatten() > last_answer;
            for record in self.records.iter_mut().filter(|record| is_there(record)) {
                let Some(case) = &mut record.case else { continue };
                if !is_dead {
                    case.out.take_if(|out| out.symptom == Symptom::NodeSilence);
                } else if is_checked && record.answered == Answered::Never && case.is_failing {
                    case.out.get_or_insert(Out::new(Symptom::NodeSilence, now));
                }
            }
        }
    }

    /// Begins the rounds that are due, and closes the cases that are over.
    pub fn advance(&mut self, link: Link, step: &mut Step) {
        if !self.due.is_some_and(|at| step.is_due(at)) {
            return;
        }
        // `timers` is a scratch step, which finds the earliest of the times that are asked about.
        let (mut timers, mut running, mut due) =
            (Step::new(step.now), [0; MAX_ROUNDS.len()], Vec::new());
        let mut doubted_nodes = Vec::new();
        for (index, record) in self.records.iter_mut().enumerate().filter(|it| it.1.case.is_some())
        {
            if let Link::UpSince(since) = link
                && record.retry_at(since).is_some_and(|at| timers.is_due(at))
            {
                record.retry();
                self.needs_survey = true;
            }
            if record.role.is_some()
                && record.case_ends_at(step.now).is_some_and(|at| timers.is_due(at))
            {
                record.case = None;
            }
            if let (Some(node), Some(case)) = (record.node, &mut record.case)
                && std::mem::take(&mut case.needs_witness)
                && !doubted_nodes.contains(&node)
            {
                doubted_nodes.push(node);
            }
            if let Some(purpose) = record.case.as_ref().and_then(|case| case.running) {
                running[purpose as usize] += 1;
            }
            let next = record.next_round().filter(|(_, at)| at.is_none_or(|at| timers.is_due(at)));
            due.extend(next.map(|(purpose, at)| (purpose, at, index)));
        }
        due.order();
        for (purpose, _, index) in due {
            if running[purpose as usize] < MAX_ROUNDS[purpose as usize] {
                running[purpose as usize] += 1;
                step.act(FailoverAction::Probe(self.records[index].begin_round(purpose, step.now)));
            }
        }
        self.due = timers.deadline;
        if self.call_witnesses(doubted_nodes) {
            self.due = Some(step.now);
            return self.advance(link, step);
        }
        self.due.inspect(|at| _ = step.is_due(*at));
    }

    /// Flows fail to an endpoint that cannot be probed, so one of its neighbours must show whether the
    /// node lives. Returns whether any is to be probed.
    fn call_witnesses(&mut self, nodes: Vec<NonZeroU32>) -> bool {
        let mut has_called = false;
        for node in nodes {
            let is_witness =
                |it: &&mut Record| it.node == Some(node) && it.is_witness() && it.out().is_none();
            if let Some(witness) =
                self.records.iter_mut().find(is_witness).filter(|it| !it.is_probed_now())
            {
                witness.want(Purpose::Suspicion);
                has_called = true;
            }
        }
        has_called
    }

    /// For standby. Only which endpoints have answered is kept.
    pub fn close_cases(&mut self) {
        self.records.iter_mut().for_each(|record| (record.case, record.role) = (None, None));
        (self.newly_silent, self.due) = Default::default();
    }

    /// How many endpoints in use have answered a probe, so that their silence would count.
    pub fn answered(&self) -> usize {
        self.records.iter().filter(|record| record.is_witness()).count()
    }

    /// The endpoints in use that have never answered a probe.
    pub fn unprobeable(&self) -> impl Iterator<Item = SocketAddr> {
        let is_deaf =
            |it: &&Record| it.role == Some(Role::Serving) && it.answered == Answered::Never;
        self.records.iter().filter(is_deaf).map(|record| record.address.into())
    }
}

/// A hand-written slice may name no pod for an address that another slice has with one.
fn is_same_pod(record: &Record, target: &Target) -> bool {
    record.pod.zip(target.endpoint.pod).is_none_or(|(one, other)| one == other)
}

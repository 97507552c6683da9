//! What is known of one endpoint, and how its flows and probes change that.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use model::failover::{LOOKS, NextHop, Reply, Round, RoundResult, Sighting, Symptom};
use model::objects::PodId;

use super::targets::{Address, Role};
use crate::timers;

/// The probes of a round that must not miss a live endpoint on a lossy path.
const TRIES: u32 = 4;

/// One endpoint that has carried a flow or been probed. There may be thousands, so it is kept small.
pub struct Record {
    pub address: Address,
    /// `None` if no slice has the address, as with a hostPort, or if that has not been looked up yet.
    pub role: Option<Role>,
    pub pod: Option<PodId>,
    /// A hash of its node's name, or `None` for this node.
    pub node: Option<NonZeroU32>,
    pub serves_tcp: bool,
    pub answered: Answered,
    has_answered_a_flow: bool,
    round_trip_millis: u16,
    /// `None` until its route has been looked up.
    pub next_hop: Option<NextHop>,
    /// Whether this node has ever had a route to it. Pods may have one where the node has none.
    had_route: bool,
    /// How often real traffic has been tried since it last answered a probe or a flow.
    retries: u8,
    /// `None` while the endpoint needs no attention.
    pub case: Option<Box<Case>>,
}

/// The best answer that probes have had. Only losing that counts against an endpoint, since a
/// NetworkPolicy may drop or reject whatever this node sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Answered {
    NotProbed,
    Never,
    Reset,
    Accepted,
}

/// Why a round of probes is sent. The first is the most urgent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    /// A flow went unanswered, or the route has changed.
    Suspicion,
    /// Another endpoint of its node has gone silent.
    NodeCheck,
    /// It is left out, and has begun to answer again.
    Confirmation,
    /// It is left out, and silent.
    Recovery,
    /// It has carried a flow, and we want to learn whether it answers probes at all.
    Greeting,
}

#[derive(Default)]
pub struct Case {
    wanted: Option<Purpose>,
    pub running: Option<Purpose>,
    pub last_began: Option<Instant>,
    /// When the latest flow that was answered began: of any protocol, and of TCP.
    pub last_answer: Option<Instant>,
    last_tcp_answer: Option<Instant>,
    /// Whether the last sign of it was a bad one. This matters only if it has never answered a probe.
    pub is_failing: bool,
    /// Whether it cannot be probed, and a flow has failed since another on its node was last asked.
    pub needs_witness: bool,
    pub out: Option<Out>,
}

#[derive(Clone, Copy)]
pub struct Out {
    pub symptom: Symptom,
    /// When the round began that found it.
    pub since: Instant,
    /// Since when every round has been answered.
    answers_since: Option<Instant>,
    /// Whether a NetworkPolicy could explain the last round.
    may_be_policy: bool,
}

impl Out {
    pub fn new(symptom: Symptom, since: Instant) -> Out {
        Out { symptom, since, answers_since: None, may_be_policy: true }
    }
}

impl Record {
    pub fn new(address: Address, pod: Option<PodId>, answered: Answered) -> Record {
        Record {
            address,
            role: None,
            pod,
            node: None,
            serves_tcp: false,
            answered,
            has_answered_a_flow: false,
            round_trip_millis: 0,
            next_hop: None,
            had_route: false,
            retries: 0,
            case: None,
        }
    }

    pub fn out(&self) -> Option<Out> {
        self.case.as_ref()?.out
    }

    pub fn is_in_use(&self) -> bool {
        self.role.is_some_and(|role| role != Role::Unready)
    }

    /// Whether probes have shown all that they can. If not, its flows cause another now and then.
    pub fn is_fully_probed(&self) -> bool {
        self.answered >= if self.serves_tcp { Answered::Accepted } else { Answered::Reset }
    }

    fn round_trip(&self) -> Duration {
        Duration::from_millis(self.round_trip_millis.into())
    }

    pub fn want(&mut self, purpose: Purpose) {
        let wanted = &mut self.case.get_or_insert_default().wanted;
        *wanted = Some(wanted.map_or(purpose, |other| other.min(purpose)));
    }

    /// Call this when a survey has set the role anew.
    pub fn note_role(&mut self, old: Option<Role>) {
        match self.role {
            None | Some(Role::Unready) => self.case = None,
            role if role == old => {}
            // It is no longer held or at an old address, so its silence counts no more.
            Some(Role::Serving) if old >= Some(Role::Held) && self.answered < Answered::Reset => {
                self.case = None
            }
            Some(Role::Serving) => {}
            Some(_) => self.want(Purpose::Suspicion),
        }
    }

    /// Lets the next round begin at once, and before those of its kind that have been waiting.
    pub fn end_pause(&mut self) {
        self.case.iter_mut().filter(|it| it.running.is_none()).for_each(|it| it.last_began = None);
    }

    pub fn is_probed_now(&self) -> bool {
        self.case.as_ref().is_some_and(|case| case.running.is_some())
    }

    /// Whether its silence says something about its node.
    pub fn is_witness(&self) -> bool {
        self.is_in_use() && self.answered >= Answered::Reset
    }

    pub fn sighted(&mut self, flow: &Sighting, now: Instant) {
        let is_too_early = flow.age < (self.round_trip() * 3 / 2).min(LOOKS[1]);
        if !flow.is_answered && is_too_early {
            return;
        }
        if flow.is_answered {
            (self.has_answered_a_flow, self.retries) = (true, 0);
        }
        if flow.is_answered && flow.age < LOOKS[1] {
            // The path is quick now, however slow it was for the last probe.
            self.round_trip_millis = self.round_trip_millis.min(LOOKS[0].as_millis() as u16 / 2);
        }
        let last_began = self.case.as_ref().and_then(|case| case.last_began);
        if !self.is_fully_probed() && last_began.is_none_or(|at| now - at >= timers::GREETING_EVERY)
        {
            self.want(Purpose::Greeting);
        }
        if !flow.is_answered
            && !self.is_probed_now()
            && (self.answered >= Answered::Reset || self.is_doubted())
        {
            self.want(Purpose::Suspicion);
        }
        let Some(case) = &mut self.case else { return };
        if !flow.is_answered {
            // Flows that were sampled together have the same time, and the death may lie between them.
            case.is_failing |= case.last_answer <= Some(flow.began);
            case.needs_witness |= self.answered <= Answered::Never && case.out.is_none();
            return;
        }
        case.is_failing = false;
        case.last_answer = case.last_answer.max(Some(flow.began));
        case.last_tcp_answer = case.last_tcp_answer.max(flow.is_tcp.then_some(flow.began));
        if case.out.is_some_and(|out| case.contradicts(out)) {
            (case.out, case.wanted) = (None, Some(Purpose::Suspicion));
        }
    }

    /// Whether its silence counts even though it has never answered a probe.
    fn is_doubted(&self) -> bool {
        let denies_this_node = self.answered == Answered::Never && self.has_answered_a_flow;
        self.role >= Some(Role::Held) && !denies_this_node
    }

    /// The round that this endpoint needs next, if any, and when that may begin.
    pub fn next_round(&self) -> Option<(Purpose, Option<Instant>)> {
        let case = self.case.as_ref().filter(|case| case.running.is_none() && self.is_in_use())?;
        let is_awaited = self.role == Some(Role::NewAddress) && !self.is_fully_probed();
        let purpose = match case.out {
            Some(Out { answers_since: None, .. }) => Purpose::Recovery,
            _ if case.out.is_some() || is_awaited => Purpose::Confirmation,
            _ => case.wanted?,
        };
        Some((purpose, case.last_began.map(|at| at + timers::ROUND_EVERY)))
    }

    pub fn begin_round(&mut self, purpose: Purpose, now: Instant) -> Round {
        let is_failing = self.case.as_ref().is_some_and(|case| case.is_failing);
        let (tries, least) = match purpose {
            // One connection attempt is enough here, since the kernel repeats its SYN after a second.
            Purpose::Recovery => (1, timers::LONG_ROUND),
            Purpose::Greeting if !is_failing || self.answered != Answered::NotProbed => {
                (TRIES, timers::LONG_ROUND)
            }
            _ => (TRIES, timers::ROUND),
        };
        let window = (self.round_trip() * 4).max(least);
        let case = self.case.get_or_insert_default();
        (case.wanted, case.running, case.last_began) = (None, Some(purpose), Some(now));
        Round { to: self.address.into(), tries, window, wants_accept: self.serves_tcp }
    }

    /// `result` is `None` if the probes could not be sent.
    pub fn round_ended(&mut self, result: Option<RoundResult>, now: Instant) {
        let Some(mut case) = self.case.take() else { return };
        match (case.running.take().zip(case.last_began), result) {
            (Some((purpose, began)), Some(result)) => {
                self.judge(&mut case, purpose, began, result, now)
            }
            (Some((purpose, _)), None) => case.wanted = Some(purpose),
            (None, _) => {}
        }
        self.case = Some(case);
    }

    fn judge(
        &mut self,
        case: &mut Case,
        purpose: Purpose,
        began: Instant,
        result: RoundResult,
        now: Instant,
    ) {
        let (RoundResult { reply, round_trip, next_hop }, before) = (result, self.answered);
        let is_doubted = self.is_doubted();
        (self.next_hop, self.had_route) =
            (Some(next_hop), self.had_route || reply != Reply::NoRoute);
        self.answered = before.max(match reply {
            Reply::Accepted => Answered::Accepted,
            Reply::Reset | Reply::Busy => Answered::Reset,
            _ => Answered::Never,
        });
        if reply >= Reply::Busy {
            self.round_trip_millis = round_trip.min(timers::LONG_ROUND).as_millis() as u16;
        }
        let is_trusted = |least| before >= least || is_doubted;
        let symptom = match reply {
            Reply::Reset if self.serves_tcp && is_trusted(Answered::Accepted) => Symptom::Refusal,
            Reply::Accepted | Reply::Reset | Reply::Busy => return self.passed(case, now),
            _ if self.role == Some(Role::OldAddress) => Symptom::OldAddress,
            Reply::NoRoute if self.had_route || is_trusted(Answered::Reset) => Symptom::NoRoute,
            _ if !is_trusted(Answered::Reset) => Symptom::NodeSilence,
            _ => Symptom::Silence,
        };
        let is_alike =
            |out: &Out| (out.symptom == Symptom::Refusal) == (symptom == Symptom::Refusal);
        let out = Out {
            may_be_policy: matches!(reply, Reply::Silence | Reply::Reset),
            ..Out::new(symptom, case.out.filter(is_alike).map_or(began, |out| out.since))
        };
        if case.contradicts(out) {
            // Clients get through and this node does not. It may have been a brief fault, so ask again.
            let less = if symptom == Symptom::Refusal { Answered::Reset } else { Answered::Never };
            (self.answered, case.out) = (less, None);
            case.wanted = (before > less).then_some(Purpose::Greeting);
        } else if symptom != Symptom::NodeSilence || case.out.is_some() {
            case.out = Some(out);
        } else {
            // Silence is no news from an endpoint that serves its clients and denies this node.
            case.is_failing |= !self.has_answered_a_flow && purpose == Purpose::NodeCheck;
        }
    }

    /// An endpoint comes back only after it has answered for a while, or the rules would follow every
    /// flap of its link.
    fn passed(&mut self, case: &mut Case, now: Instant) {
        (self.retries, case.is_failing) = (0, false);
        let is_new = self.role == Some(Role::NewAddress);
        case.out.take_if(|out| {
            is_new || now - *out.answers_since.get_or_insert(now) >= timers::RECOVERY
        });
    }

    /// When to let real traffic try an endpoint that a new NetworkPolicy may only hide from this node.
    /// The control plane reports a dead node sooner, so this waits for a link that has been up that long.
    pub fn retry_at(&self, link_up_since: Instant) -> Option<Instant> {
        let out = self.out().filter(|out| out.may_be_policy && self.role == Some(Role::Serving))?;
        let wait = (timers::FIRST_TRAFFIC_RETRY * (1 << self.retries.min(8)))
            .min(timers::LAST_TRAFFIC_RETRY);
        out.answers_since.is_none().then(|| out.since.max(link_up_since) + wait)
    }

    pub fn retry(&mut self) {
        self.retries = self.retries.saturating_add(1);
        // The result of a round that is under way would leave it out again.
        self.case = None;
    }

    /// When the case can be closed, if nothing more happens.
    pub fn case_ends_at(&self, now: Instant) -> Option<Instant> {
        let case = self.case.as_ref().filter(|case| case.running.is_none())?;
        let rest =
            if self.is_fully_probed() { timers::ROUND_EVERY } else { timers::GREETING_EVERY };
        self.next_round().is_none().then(|| case.last_began.map_or(now, |at| at + rest))
    }
}

impl Case {
    /// Whether a flow has been answered that could not have been, if the endpoint were really out.
    fn contradicts(&self, out: Out) -> bool {
        let is_refusal = out.symptom == Symptom::Refusal;
        (if is_refusal { self.last_tcp_answer } else { self.last_answer }) >= Some(out.since)
    }
}

#[test]
#[expect(clippy::disallowed_methods, reason = "an Instant has no other source")]
fn a_flow_that_fails_counts_unless_a_later_one_was_answered() {
    let (endpoint, now) = (std::net::SocketAddr::from(([10, 0, 0, 1], 80)), Instant::now());
    let flow =
        |began, is_answered| Sighting { endpoint, is_tcp: true, began, age: LOOKS[1], is_answered };
    for (answered_at, is_failing) in [(now, true), (now + LOOKS[0], false)] {
        let mut record = Record::new((endpoint.ip(), endpoint.port()), None, Answered::Never);
        record.sighted(&flow(answered_at, true), now + LOOKS[1]);
        record.sighted(&flow(now, false), now + LOOKS[1]);
        assert_eq!(record.case.unwrap().is_failing, is_failing);
    }
}

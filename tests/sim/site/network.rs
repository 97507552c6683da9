//! What becomes of the clients' flows and the proxy's probes. `tests/it/failover.rs` has the real thing.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use control::{Event, FailoverAction};
use model::failover::{LOOKS, NextHop, PodAddress, Reply, Round, RoundResult, Sighting};
use model::firewall::{Engine, Store};
use model::net::Protocol;
use model::{Flow, Sweep};

use super::{Condition, Kind, Path, Pod, SERVICES, Site, protocol_of};
use crate::World;
use crate::api::cluster_ip;
use crate::time::millis;

/// What a restart of the proxy forgets.
#[derive(Default)]
pub(super) struct State {
    watches_flows: bool,
    /// The paths as they were when the proxy began to wait for a change of routes.
    awaited_routes: Option<[bool; 4]>,
    routes_last_seen: [bool; 4],
    pods_last_read: Vec<PodAddress>,
    pub rounds: usize,
    /// The flows that wait for a dead pod: when each began, and the index of that pod.
    pub waiting: Vec<(Instant, usize)>,
}

impl Site {
    pub(super) fn can_serve(&self, pod: &Pod) -> bool {
        matches!(pod.condition, Condition::Working | Condition::Guarded | Condition::BacklogFull)
            && matches!(self.paths[pod.node], Path::Good | Path::Slow)
    }

    fn round_trip(&self, pod: &Pod, world: &World) -> Option<Duration> {
        match self.paths[pod.node] {
            Path::Good => Some(millis(1)),
            Path::Slow => (world.below(10) > 0).then_some(millis(600)),
            Path::Dead | Path::NoRoute => None,
        }
        .filter(|_| pod.condition != Condition::Dead)
    }

    pub fn read_rules(&mut self, engine: Engine, world: &World) {
        for (index, &(number, kind, _)) in SERVICES.iter().enumerate() {
            let store = Store { engine, family: self.family };
            let found = world.endpoints_by(protocol_of(kind), store, number).unwrap_or_default();
            self.rule_changes[index] += usize::from(found != self.rules[index]);
            self.rules[index] = found;
        }
    }

    /// Each Service that has clients gets one new flow.
    pub(super) fn send_flows(&mut self, world: &World) {
        let (now, mut looks) = (world.clock.now(), [Vec::new(), Vec::new()]);
        for (rules, &(_, kind, _)) in self.rules.iter().zip(&SERVICES) {
            let chosen = rules.iter().nth(world.below(rules.len().max(1)));
            let Some(&endpoint) = chosen.filter(|_| self.has_clients && kind != Kind::Idle) else {
                continue;
            };
            let index = self.pods.iter().position(|pod| pod.ip == endpoint.ip());
            let pod = index.map(|index| &self.pods[index]);
            // A packet without a route makes no event, and its client fails at once.
            if pod.is_some_and(|pod| self.paths[pod.node] == Path::NoRoute) {
                continue;
            }
            let is_heard = |pod: &&Pod| match kind {
                Kind::OneWayUdp => false,
                Kind::DeniesSomeClients if pod.node != 0 && world.below(4) > 0 => false,
                _ => matches!(pod.condition, Condition::Working | Condition::Guarded),
            };
            let took = pod.filter(is_heard).and_then(|pod| self.round_trip(pod, world));
            if pod.is_some_and(|pod| !self.can_serve(pod) && pod.condition != Condition::PortClosed)
            {
                self.network.waiting.extend(index.map(|index| (now, index)));
            }
            for (age, sightings) in LOOKS.into_iter().zip(&mut looks) {
                let (is_tcp, is_answered) =
                    (kind != Kind::OneWayUdp, took.is_some_and(|it| it <= age));
                sightings.push(Sighting { endpoint, is_tcp, began: now, age, is_answered });
                if is_answered {
                    break;
                }
            }
        }
        for (age, sightings) in LOOKS.into_iter().zip(looks) {
            if self.network.watches_flows && !sightings.is_empty() {
                self.events.push((now + age, Event::FlowsSighted(sightings)));
            }
        }
    }

    pub fn sweep(&mut self, sweep: &Sweep) {
        let is_stale = |pod: &Pod| {
            let (number, kind, _) = SERVICES[pod.service];
            let (sent_to, leads_to) =
                (cluster_ip(number, self.family), SocketAddr::new(pod.ip, super::PORT));
            sweep.protocol == protocol_of(kind)
                && sweep.is_stale(Flow { sent_to, leads_to, is_answered: false }, &|_| false)
        };
        self.network.waiting.retain(|(_, index)| !is_stale(&self.pods[*index]));
    }

    fn next_hop(&self, ip: IpAddr) -> NextHop {
        let has_none = |pod: &Pod| pod.ip == ip && self.paths[pod.node] == Path::NoRoute;
        NextHop((!self.pods.iter().any(has_none)).into())
    }

    /// Returns the best reply, and when the round ends.
    fn probe(&mut self, round: Round, world: &World) -> (Reply, Duration, Duration) {
        let silence = (Reply::Silence, Duration::ZERO, round.window);
        if self.stranger.is_some_and(|(ip, _)| ip == round.to.ip()) {
            return (Reply::Accepted, millis(1), millis(1));
        }
        let Some(index) = self.pods.iter().position(|pod| pod.ip == round.to.ip()) else {
            return silence;
        };
        let (pod, kind) = (&self.pods[index], SERVICES[self.pods[index].service].1);
        if self.paths[pod.node] == Path::NoRoute {
            return (Reply::NoRoute, Duration::ZERO, Duration::ZERO);
        }
        let first_answer = |first: u32| {
            let tries = (first..round.tries).map(|number| round.window * number / 6);
            // The kernel repeats a SYN after a second.
            let mut sent = tries.flat_map(|at| [at, at + millis(1000)]);
            sent.find_map(|at| {
                Some((self.round_trip(pod, world)?, at))
                    .filter(|(took, at)| *at + *took <= round.window)
            })
        };
        let on_port = match pod.condition {
            _ if kind == Kind::DeniesTheNode && pod.node != 0 => return silence,
            _ if protocol_of(kind) == Protocol::Udp => Some(Reply::Reset),
            Condition::Guarded => return silence,
            Condition::BacklogFull => None,
            Condition::PortClosed => Some(Reply::Reset),
            _ => Some(Reply::Accepted),
        };
        let answer = on_port.zip(first_answer(0)).or_else(|| Some((Reply::Busy, first_answer(1)?)));
        let Some((reply, (took, at))) = answer else { return silence };
        self.pods[index].has_answered_a_probe = true;
        let ends_early = reply == Reply::Accepted || (reply == Reply::Reset && !round.wants_accept);
        (reply, took, if ends_early { at + took } else { round.window })
    }

    pub fn perform(&mut self, action: FailoverAction, world: &World) {
        let now = world.clock.now();
        match action {
            FailoverAction::WatchFlows(is_wanted) => self.network.watches_flows = is_wanted,
            FailoverAction::Probe(round) => {
                self.network.rounds += 1;
                let (reply, round_trip, length) = self.probe(round, world);
                let result =
                    RoundResult { reply, round_trip, next_hop: self.next_hop(round.to.ip()) };
                self.events.push((
                    now + length + millis(1),
                    Event::EndpointProbed(round.to, Some(result)),
                ));
            }
            FailoverAction::AwaitRouteChange => {
                self.network.awaited_routes = Some(self.network.routes_last_seen)
            }
            FailoverAction::LookUpRoutes(ips) => {
                let routes = ips.into_iter().map(|ip| (ip, self.next_hop(ip))).collect();
                self.events.push((now + millis(1), Event::RoutesFound(routes)));
            }
            FailoverAction::PollPods => {
                let addresses = self.pod_addresses();
                if std::mem::replace(&mut self.network.pods_last_read, addresses.clone())
                    != addresses
                {
                    self.events.push((now + millis(2), Event::PodsRead(addresses)));
                }
            }
        }
    }

    pub(super) fn announce_routes(&mut self, now: Instant) {
        let routes = self.paths.map(|path| path == Path::NoRoute);
        if self.network.awaited_routes.take_if(|awaited| *awaited != routes).is_some() {
            self.network.routes_last_seen = routes;
            self.events.push((now, Event::RoutesChanged));
        }
    }
}

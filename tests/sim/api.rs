//! A fake API server, and watchers that the real reconnect machine drives.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use control::watch::Reconnects;
use model::Cluster;
use model::net::{Family, Protocol};
use model::objects::*;
use model::source::*;
use model::source::{Outcome, Request};

use crate::World;
use crate::faults::Trouble;
use crate::time::{millis, seconds};

/// These always have an endpoint on another node, so they are always wanted. The first has a
/// health-check port.
pub const STEADY: [u8; 2] = [1, 2];
pub const SERVICES: usize = 24;
pub const CHECK_PORT: u16 = 31_001;

pub fn cluster_ip(number: u8, family: Family) -> SocketAddr {
    (family.address(family.pick(0x0a60_0000, 0xfd96 << 112) + u128::from(number)), 80).into()
}

#[derive(Clone, Default)]
pub struct Server {
    objects: BTreeMap<(Kind, Name), Item>,
    /// Each change; a version is an index into this.
    history: Vec<Item>,
    compacted_to: usize,
    pub requests: usize,
    /// How often it has been restored from a backup.
    pub restores: usize,
}

impl Server {
    pub fn cluster(&self) -> Cluster {
        Cluster::of(self.objects.values().cloned())
    }

    pub fn version(&self) -> usize {
        self.history.len()
    }

    pub fn compact(&mut self) {
        self.compacted_to = self.version();
    }

    fn put(&mut self, item: Item) {
        match item.content {
            Content::Ignored => self.objects.remove(&(item.kind, item.name.clone())),
            _ => self.objects.insert((item.kind, item.name.clone()), item.clone()),
        };
        self.history.push(item);
    }

    pub fn populate(&mut self, world: &World) {
        let node = Node {
            name: "node1".into(),
            addresses: [[192, 0, 2, 1].into()].into(),
            ..Node::default()
        };
        self.put(Object::Node(node.into()).into_item());
        STEADY.into_iter().for_each(|number| self.write(number, world));
    }

    pub fn change_one(&mut self, world: &World) {
        let most = world.board.services.min(SERVICES);
        let number = 1 + world.below(most) as u8;
        if STEADY.contains(&number) || world.below(4) > 0 {
            return self.write(number, world);
        }
        for kind in [Kind::Service, Kind::Slice] {
            self.put(Item { kind, name: name(number), content: Content::Ignored, warning: None });
        }
    }

    /// The endpoints of a TCP Service. They are `None` if it is gone or has none, or for UDP.
    pub fn endpoints(&self, number: u8, family: Family) -> Option<BTreeSet<SocketAddr>> {
        let Content::Object(Object::Slice(slice)) =
            &self.objects.get(&(Kind::Slice, name(number)))?.content
        else {
            return None;
        };
        let (Group { ports, endpoints }, mut found) = (&slice.groups[0], BTreeSet::new());
        let ips = endpoints.iter().map(|endpoint| endpoint.ip).filter(|ip| family.holds(*ip));
        found.extend(ips.map(|ip| SocketAddr::new(ip, ports[0].port)));
        (ports[0].protocol == Protocol::Tcp && !found.is_empty()).then_some(found)
    }

    pub fn write(&mut self, number: u8, world: &World) {
        let families =
            || Family::BOTH.into_iter().take(if world.board.is_dual_stack { 2 } else { 1 });
        let (is_steady, is_balancer) = (STEADY.contains(&number), number % 5 == 1);
        let protocol =
            if is_steady || !number.is_multiple_of(3) { Protocol::Tcp } else { Protocol::Udp };
        let node_port = is_balancer.then_some(30_000 + u16::from(number));
        let service = Service {
            name: name(number),
            cluster_ips: families().map(|family| cluster_ip(number, family).ip()).collect(),
            ports: [ServicePort { name: "".into(), protocol, port: 80, node_port }].into(),
            external_policy: if is_balancer { Policy::Local } else { Policy::Cluster },
            health_check_port: is_balancer.then_some(CHECK_PORT - 1 + u16::from(number)),
            affinity_seconds: (number.is_multiple_of(4)).then_some(600),
            ..Service::default()
        };
        let mut endpoints = Vec::new();
        for index in 0..usize::from(is_steady) + world.below(3) {
            let (host, is_local) =
                (100 + world.below(50) as u128, index > 0 && world.below(2) == 0);
            let ip = |family: Family| -> IpAddr {
                family.address(
                    family.pick(0x0af4_0000, 0xfd44 << 112) + (u128::from(is_local) << 8) + host,
                )
            };
            endpoints.extend(families().map(|family| Endpoint {
                ip: ip(family),
                ready: true,
                serving: true,
                terminating: false,
                node: Some(if is_local { "node1" } else { "node2" }.into()),
                hints: None,
            }));
        }
        // The kernel can be made to refuse this port.
        let port = if world.below(4) == 0 { 6666 } else { 8080 };
        let group = Group {
            ports: [SlicePort { name: "".into(), protocol, port }].into(),
            endpoints: endpoints.into(),
        };
        let slice = Slice {
            name: name(number),
            service: name(number),
            groups: [group].into(),
            triggered_at: None,
        };
        self.put(Object::Slice(slice.into()).into_item());
        self.put(Object::Service(service.into()).into_item());
    }
}

pub fn name(number: u8) -> Name {
    format!("default/s{number}").into()
}

pub struct FakeWatcher {
    kind: Kind,
    reconnects: Reconnects,
    /// When the next request is made, or when the open watch ends.
    due: Instant,
    /// Since when a watch has been open, and up to which version it has told.
    open: Option<(Instant, usize)>,
    /// As of the last list. `tests/it/link.rs` has the real way to tell.
    restores: usize,
    is_refused: bool,
}

impl FakeWatcher {
    pub fn new(kind: Kind, now: Instant) -> FakeWatcher {
        FakeWatcher {
            kind,
            reconnects: Reconnects::default(),
            due: now + millis(20),
            open: None,
            restores: 0,
            is_refused: false,
        }
    }

    pub fn advance(&mut self, world: &World, updates: &mut Vec<Update>) {
        let now = world.clock.now();
        // A new credential file ends the wait.
        if self.is_refused && !world.has(Trouble::CredentialRefused) {
            (self.is_refused, self.due) = (false, self.due.min(now + millis(500)));
        }
        let (began, outcome) = match self.open {
            Some((since, _)) => (since, self.follow(world, updates).map(Ok)),
            None if world.clock.has_come(self.due) => (now, self.request(world, updates)),
            None => return,
        };
        if let Some(outcome) = outcome {
            updates.extend(outcome.clone().err().map(|failure| Update::Failed(self.kind, failure)));
            let wait = self.reconnects.step(began, now, outcome, world.below(1000) as f64 / 1000.0);
            (self.open, self.due) = (None, now + wait + millis(5 + world.below(30)));
        }
        world.clock.has_come(self.due);
    }

    /// `None` once a watch is open.
    fn request(
        &mut self,
        world: &World,
        updates: &mut Vec<Update>,
    ) -> Option<Result<Outcome, Failure>> {
        let (mut server, kind) = (world.server.borrow_mut(), self.kind);
        server.requests += 1;
        if world.has(Trouble::ServerAway) {
            return Some(Err(Cause::Unreachable.because("connection refused")));
        }
        if world.has(Trouble::CredentialRefused) {
            self.is_refused = true;
            return Some(Err(Cause::Refused.because("401")));
        }
        let version = |text: &str| text.parse::<usize>().expect("a version");
        Some(Ok(match self.reconnects.request() {
            Request::List => {
                let items = server.objects.values().filter(|item| item.kind == kind).cloned();
                self.restores = server.restores;
                updates.push(Update::ListBegins(kind));
                updates.extend(items.map(Update::Listed).chain([Update::ListEnds(kind)]));
                Outcome::At(server.version().to_string())
            }
            Request::Verify(_) if self.restores != server.restores => Outcome::Expired,
            Request::Verify(ours) => Outcome::At(ours.clone()),
            Request::Watch(from) if version(from) < server.compacted_to => Outcome::Expired,
            Request::Watch(from) => {
                updates.push(Update::Watching(kind));
                self.open = Some((world.clock.now(), version(from)));
                self.due = world.clock.now() + seconds(300 + world.below(300));
                drop(server);
                return self.follow(world, updates).map(Ok);
            }
        }))
    }

    fn follow(&mut self, world: &World, updates: &mut Vec<Update>) -> Option<Outcome> {
        let (server, (_, told)) = (world.server.borrow(), self.open.as_mut()?);
        if world.has(Trouble::ServerAway) || world.has(Trouble::CredentialRefused) {
            return Some(Outcome::Broken(told.to_string()));
        }
        // A watch from the server's future waits in silence.
        for item in server.history.iter().skip(*told).filter(|item| item.kind == self.kind) {
            updates.push(match item.content {
                Content::Ignored => Update::Deleted(item.kind, item.name.clone()),
                _ => Update::Changed(item.clone()),
            });
        }
        *told = server.version().max(*told);
        (world.clock.now() >= self.due).then(|| Outcome::At(told.to_string()))
    }
}

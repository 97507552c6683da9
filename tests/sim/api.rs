//! A fake API server.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use model::Cluster;
use model::net::{Family, Protocol};
use model::objects::*;
use model::source::{Content, Item};

use crate::World;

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
    pub objects: BTreeMap<(Kind, Name), Item>,
    /// Each change; a version is an index into this.
    pub history: Vec<Item>,
    pub compacted_to: usize,
    pub requests: usize,
    pub lists: usize,
    /// How often it has been restored from a backup, which takes a restart.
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

    /// Writes an object, unless it is unchanged.
    pub fn apply(&mut self, object: Object) {
        let item = object.into_item();
        if self.objects.get(&(item.kind, item.name.clone())) != Some(&item) {
            self.put(item);
        }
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
                pod: None,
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

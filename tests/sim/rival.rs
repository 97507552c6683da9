//! kube-proxy, as far as we can tell it from outside: it tries for its two ports every five
//! seconds, and writes its rules and tries for the health-check ports at each sync.

use std::collections::BTreeSet;
use std::time::Instant;

use edge_kube_proxy::config::Backend;
use edge_kube_proxy::host::Capabilities;
use edge_kube_proxy::net::{Family, PerFamily};

use crate::World;
use crate::api::CHECK_PORT;
use crate::checker::fresh_rules;
use crate::faults::Trouble;
use crate::kernel::Place;
use crate::tables::{self, is_built_in, target};
use crate::time::seconds;

pub const HEALTH_PORT: u16 = 10256;
pub const METRICS_PORT: u16 = 10249;

pub struct KubeProxy {
    pub in_nftables_mode: bool,
    /// Not if it is part of another program, or in another PID namespace.
    pub is_visible: bool,
    pub ports: BTreeSet<u16>,
    bind_at: Instant,
    synced_version: Option<usize>,
    /// When it last wrote rules.
    pub wrote_at: Instant,
}

impl KubeProxy {
    pub fn start(world: &World) -> KubeProxy {
        let (in_nftables_mode, is_visible) = (world.below(3) == 0, world.below(2) == 0);
        world
            .clock
            .tell("rival", || format!("nftables mode: {in_nftables_mode}, visible: {is_visible}"));
        let now = world.clock.now();
        KubeProxy {
            in_nftables_mode,
            is_visible,
            ports: BTreeSet::new(),
            bind_at: now,
            synced_version: None,
            wrote_at: now,
        }
    }

    pub fn go_on(&mut self, world: &World) {
        if world.clock.has_come(self.bind_at) {
            self.bind(&[HEALTH_PORT, METRICS_PORT], world);
            self.bind_at = world.clock.now() + seconds(5);
            world.clock.has_come(self.bind_at);
        }
        let version = Some(world.server.borrow().version());
        if version != self.synced_version
            && (self.synced_version.is_none() || !world.has(Trouble::ServerAway))
        {
            (self.synced_version, self.wrote_at) = (version, world.clock.now());
            self.bind(&[CHECK_PORT], world);
            if self.in_nftables_mode {
                let mut netfilter = world.netfilter.borrow_mut();
                netfilter.nftables_mode = PerFamily([true; 2]);
                netfilter.nftables_mode_writes += 1;
            } else {
                write_rules(world, world.right_backend());
            }
        }
    }

    fn bind(&mut self, ports: &[u16], world: &World) {
        let ours = world.our_ports.borrow();
        self.ports
            .extend(ports.iter().filter(|port| !ours.iter().any(|held| held.port() == **port)));
    }
}

/// Rules that serve, and that bear kube-proxy's marks. Jumps that stand are left where they are.
pub fn write_rules(world: &World, backend: Backend) {
    const MARKS: &str = "*nat\n:KUBE-PROXY-CANARY - [0:0]\n-A KUBE-SERVICES -p udp -m comment --comment \"a/b cluster IP\"\nCOMMIT\n";
    world.checker.borrow_mut().damaged(false, world.clock.now());
    world.checker.borrow_mut().may_fork = true;
    for place in Family::BOTH.map(|family| Place { backend, family }) {
        if world.netfilter.borrow().without_nat.contains(&place) {
            continue;
        }
        let capabilities = Capabilities::without(world.board.missing.iter().copied());
        let text = fresh_rules(world, place.family, capabilities)
            .replace("-N KUBE-FIREWALL", ":KUBE-FIREWALL - [0:0]");
        let mut netfilter = world.netfilter.borrow_mut();
        for block in tables::blocks(&text) {
            let table = block.lines().next().and_then(|name| netfilter.at(place).0.get(&name[1..]));
            let stands = |line: &str| {
                let chain = line.strip_prefix("-I ").and_then(|rest| rest.split(' ').next());
                let rules = chain
                    .filter(|chain| is_built_in(chain))
                    .and_then(|chain| table?.chains.get(chain));
                rules.is_some_and(|rules| rules.iter().any(|rule| target(rule) == target(line)))
            };
            let block: String =
                block.split_inclusive('\n').filter(|line| !stands(line.trim_end())).collect();
            netfilter.commit(place, &block).expect("kube-proxy's rules");
        }
        netfilter.commit(place, MARKS).expect("kube-proxy's marks");
    }
}

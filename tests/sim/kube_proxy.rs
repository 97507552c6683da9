//! kube-proxy, as far as we can tell it from outside: it tries for its two ports every five
//! seconds, and writes its rules and tries for the health-check ports at each sync. Its first
//! sync takes time: for one family after the other, the jumps and then the rules.

use std::collections::BTreeSet;
use std::time::Instant;

use model::kernel::Capabilities;
use model::net::Family;
use model::settings::Backend;

use crate::World;
use crate::api::CHECK_PORT;
use crate::checker::fresh_rules;
use crate::faults::Trouble;
use crate::kernel::Place;
use crate::tables::{self, is_built_in, target};
use crate::time::{millis, seconds};

pub const HEALTH_PORT: u16 = 10256;
pub const METRICS_PORT: u16 = 10249;

/// How a kube-proxy is set up.
#[derive(Clone, Copy, Debug, Default)]
pub struct Setup {
    pub in_nftables_mode: bool,
    /// Its process is not visible if it is part of another program, or in another PID namespace.
    pub is_visible: bool,
    pub has_other_ports: bool,
    pub is_ipv4_only: bool,
}

pub struct KubeProxy {
    pub setup: Setup,
    pub ports: BTreeSet<u16>,
    bind_at: Instant,
    synced_version: Option<usize>,
    /// What is left of the first sync, the next step last, and when that is due.
    first_sync: (Vec<(Family, Part)>, Instant),
    /// When it last wrote rules.
    pub wrote_at: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Part {
    Jumps,
    Rules,
}

impl KubeProxy {
    pub fn draw(world: &World) -> KubeProxy {
        let (in_nftables_mode, is_visible) = (world.below(3) == 0, world.below(2) == 0);
        let is_ipv4_only = world.below(4) == 0;
        KubeProxy::start(
            Setup { in_nftables_mode, is_visible, is_ipv4_only, has_other_ports: false },
            world,
        )
    }

    pub fn start(setup: Setup, world: &World) -> KubeProxy {
        world.clock.tell("kube", || format!("{setup:?}"));
        let now = world.clock.now();
        let steps = [Family::V6, Family::V4].map(|it| [(it, Part::Rules), (it, Part::Jumps)]);
        let mut steps = steps.concat();
        steps.retain(|(_, part)| !setup.in_nftables_mode || *part == Part::Rules);
        KubeProxy {
            first_sync: (steps, now),
            setup,
            ports: BTreeSet::new(),
            bind_at: now,
            synced_version: None,
            wrote_at: now,
        }
    }

    pub fn go_on(&mut self, world: &World) {
        if !self.setup.has_other_ports && world.clock.has_come(self.bind_at) {
            self.bind(&[HEALTH_PORT, METRICS_PORT], world);
            self.bind_at = world.clock.now() + seconds(5);
            world.clock.has_come(self.bind_at);
        }
        let version = Some(world.server.borrow().version());
        while self.steps_left() > 0 {
            if !world.clock.has_come(self.first_sync.1) {
                return;
            }
            self.step(world);
        }
        if version != self.synced_version && !world.has(Trouble::ServerAway) {
            self.synced_version = version;
            Family::BOTH.into_iter().for_each(|family| self.write(family, Part::Rules, world));
        }
    }

    /// Takes the next step of the first sync.
    pub fn step(&mut self, world: &World) {
        let Some((family, part)) = self.first_sync.0.pop() else { return };
        self.first_sync.1 = world.clock.now() + millis(world.below(2) * world.below(5000));
        self.synced_version.get_or_insert(world.server.borrow().version());
        self.write(family, part, world);
    }

    /// Its next step of the first sync comes no sooner than this.
    pub fn stall(&mut self, until: Instant) {
        self.first_sync.1 = until;
    }

    pub fn steps_left(&self) -> usize {
        self.first_sync.0.len()
    }

    fn write(&mut self, family: Family, part: Part, world: &World) {
        if family == Family::V6 && self.setup.is_ipv4_only {
            return;
        }
        world.clock.tell("kube", || format!("writes its {family} {part:?}"));
        if part == Part::Rules {
            self.bind(&[CHECK_PORT], world);
        }
        let place = Place { backend: world.right_backend(), family };
        if self.setup.in_nftables_mode {
            world.netfilter.borrow_mut().write_kube_proxy_chains(family);
            world.checker.borrow_mut().kube_proxy_wrote(world.clock.now());
        } else if !write_part(world, place, part) {
            return;
        }
        self.wrote_at = world.clock.now();
    }

    fn bind(&mut self, ports: &[u16], world: &World) {
        let ours = world.our_ports.borrow();
        self.ports
            .extend(ports.iter().filter(|port| !ours.iter().any(|held| held.port() == **port)));
    }
}

/// Rules that serve and bear kube-proxy's marks.
pub fn write_rules(world: &World, backend: Backend) {
    for family in Family::BOTH {
        write_part(world, Place { backend, family }, Part::Rules);
    }
}

/// Jumps that are there are left where they are. False if the place cannot be written.
fn write_part(world: &World, place: Place, part: Part) -> bool {
    const MARK: &str = "-A KUBE-SERVICES -p udp -m comment --comment \"a/b cluster IP\"\n";
    world.checker.borrow_mut().damaged(false, world.clock.now());
    world.checker.borrow_mut().may_fork = true;
    world.checker.borrow_mut().kube_proxy_wrote(world.clock.now());
    if world.netfilter.borrow().without_nat.contains(&place) {
        return false;
    }
    let capabilities = Capabilities::without(world.board.missing.iter().copied());
    let text = fresh_rules(world, place.family, capabilities)
        .replace("-N KUBE-FIREWALL", ":KUBE-FIREWALL - [0:0]");
    let mut netfilter = world.netfilter.borrow_mut();
    for block in tables::blocks(&text) {
        let table = block.lines().next().and_then(|name| netfilter.at(place).0.get(&name[1..]));
        let rules_of = |chain: &str| table?.chains.get(chain);
        let is_due = |line: &str| {
            let mut words = line.split(' ');
            match (words.next().unwrap_or_default(), words.next().unwrap_or_default()) {
                ("-I", chain) if is_built_in(chain) => rules_of(chain)
                    .is_none_or(|rules| rules.iter().all(|rule| target(rule) != target(line))),
                _ if part == Part::Rules => true,
                (first, _) => match first.strip_prefix(':') {
                    Some(chain) => rules_of(chain).is_none() && !chain.starts_with("KUBE-SVC-"),
                    None => !first.starts_with('-'),
                },
            }
        };
        let block: String =
            block.split_inclusive('\n').filter(|line| is_due(line.trim_end())).collect();
        netfilter.commit(place, &block).expect("kube-proxy's rules");
    }
    let mark = if part == Part::Rules { MARK } else { "" };
    let marks = format!("*nat\n:KUBE-PROXY-CANARY - [0:0]\n{mark}COMMIT\n");
    netfilter.commit(place, &marks).expect("kube-proxy's marks");
    true
}

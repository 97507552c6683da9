//! One node and all around it.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Instant;

use control::Unsaved;
use edge_kube_proxy::config::{self, Invocation};
use lab::Mode;
use lab::random::Random;
use model::failover::Memo;
use model::kernel::Feature;
use model::net::{Family, PerFamily};
use model::objects::Object;
use model::settings::{Backend, Settings};
use model::{Host, HostAddress};

use crate::api::Server;
use crate::checker::Checker;
use crate::faults::Trouble;
use crate::kernel::{Netfilter, Place};
use crate::kube_proxy::KubeProxy;
use crate::site::Site;
use crate::time::Clock;

/// What never changes in a run.
#[derive(Debug)]
pub struct Board {
    pub mode: Mode,
    /// How much one native transaction takes.
    pub room: usize,
    pub plain: Backend,
    pub has_kubelet: bool,
    pub forward_drops: bool,
    pub missing: Vec<Feature>,
    pub without_nat: Vec<Place>,
    /// As under the unit, which allows no new namespace.
    pub tries_in_place: bool,
    pub is_dual_stack: bool,
    pub services: usize,
    pub sync_period: &'static str,
}

impl Board {
    /// A dual-stack node with every kernel feature.
    pub fn plain(mode: Mode) -> Board {
        Board {
            mode,
            room: 200_000,
            plain: Backend::Legacy,
            has_kubelet: true,
            forward_drops: false,
            missing: Vec::new(),
            without_nat: Vec::new(),
            tries_in_place: false,
            is_dual_stack: true,
            services: 6,
            sync_period: "30s",
        }
    }

    fn draw(seed: u64, random: &mut Random) -> Board {
        use Feature::*;
        let is_vendor_kernel = random.one_in(2);
        let optional = [Recent, Statistic, Comment, AddrType, Mark, Reject, RandomFully];
        let broken = random.pick(&Backend::BOTH);
        let lacks: [fn(Place, Backend) -> bool; 3] = [
            |_, _| false,
            |place, _| place.family == Family::V6,
            |place, broken| place.backend == broken,
        ];
        let lacks = lacks[if is_vendor_kernel { random.below(3) } else { 0 }];
        let places =
            Backend::BOTH.map(|backend| Family::BOTH.map(|family| Place { backend, family }));
        let mode = match seed % 8 {
            2 | 5 => Mode::Nftables,
            7 => Mode::WithoutIptables,
            _ => Mode::Iptables,
        };
        let board = Board {
            mode,
            room: [9000, 20_000, 200_000][seed as usize / 8 % 3],
            plain: random.pick(&Backend::BOTH),
            has_kubelet: !random.one_in(4),
            forward_drops: random.one_in(2),
            missing: optional
                .into_iter()
                .filter(|_| is_vendor_kernel && random.one_in(4))
                .collect(),
            without_nat: places
                .into_iter()
                .flatten()
                .filter(|place| lacks(*place, broken))
                .collect(),
            tries_in_place: random.one_in(2),
            is_dual_stack: random.one_in(2),
            services: random.pick(&[3, 6, 6, 24]),
            sync_period: random.pick(&["30s", "30s", "30s", "10s", "5m"]),
        };
        match mode {
            // Only a container could write iptables there, and legacy's rules take a tool to remove.
            Mode::WithoutIptables => Board {
                plain: Backend::Nft,
                has_kubelet: false,
                forward_drops: false,
                without_nat: Vec::new(),
                ..board
            },
            Mode::Nftables => Board {
                forward_drops: board.forward_drops && board.has_kubelet && board.tries_in_place,
                ..board
            },
            Mode::Iptables => board,
        }
    }
}

pub struct World {
    pub clock: Clock,
    random: RefCell<Random>,
    pub board: Board,
    pub settings: Rc<Settings>,
    pub netfilter: RefCell<Netfilter>,
    pub server: RefCell<Server>,
    pub backup: RefCell<Server>,
    pub kube_proxy: RefCell<Option<KubeProxy>>,
    /// Each with when it ends.
    pub troubles: RefCell<Vec<(Trouble, Instant)>>,
    /// The one that kubelet and the other programs write to.
    pub host_backend: Cell<Backend>,
    pub extra_address: Cell<bool>,
    /// For [`Host::ipvs_footprint`].
    pub ipvs_footprint: Cell<usize>,
    /// Whether IPVS holds something that no Service has, in each family.
    pub has_stale_ipvs: PerFamily<Cell<bool>>,
    /// Whether Docker has set its policy.
    pub forward_drops: Cell<bool>,
    pub neighbour_due: Cell<Instant>,
    pub is_proxy_doomed: Cell<bool>,
    pub our_ports: RefCell<Vec<SocketAddr>>,
    pub snapshot: RefCell<Option<(Vec<Object>, Vec<Memo>)>>,
    pub unsaved: Cell<Unsaved>,
    /// Only the runs for failover have one.
    pub site: RefCell<Option<Site>>,
    pub checker: RefCell<Checker>,
    /// The first invariant that was broken.
    pub violation: RefCell<Option<String>>,
}

impl World {
    /// The seed draws the board, unless one is given.
    pub fn new(seed: u64, board: Option<Board>, keeps_timeline: bool) -> Rc<World> {
        let (mut random, clock) = (Random::new(seed), Clock::new(keeps_timeline));
        let board = board.unwrap_or_else(|| Board::draw(seed, &mut random));
        clock.tell("world", || format!("{board:?}"));
        let period = format!("--iptables-sync-period={}", board.sync_period);
        let mode =
            if board.mode == Mode::Nftables { "--proxy-mode=nftables" } else { "--proxy-mode=" };
        let flags =
            ["--hostname-override=node1", "--cluster-cidr=10.244.0.0/16,fd44::/48", &period, mode];
        let flags = Invocation::parse(flags).expect("good flags").flags;
        let mut netfilter = Netfilter::new();
        netfilter.missing.extend(&board.missing);
        netfilter.without_nat.clone_from(&board.without_nat);
        let home = if board.has_kubelet { random.pick(&Backend::BOTH) } else { board.plain };
        let world = World {
            forward_drops: board.forward_drops.into(),
            neighbour_due: clock.now().into(),
            clock,
            random: random.into(),
            board,
            settings: config::load(&flags).expect("good settings").0.settings.into(),
            netfilter: netfilter.into(),
            server: RefCell::default(),
            backup: RefCell::default(),
            kube_proxy: None.into(),
            troubles: RefCell::default(),
            host_backend: home.into(),
            extra_address: false.into(),
            ipvs_footprint: 0.into(),
            has_stale_ipvs: PerFamily::default(),
            is_proxy_doomed: false.into(),
            our_ports: RefCell::default(),
            snapshot: None.into(),
            unsaved: Cell::default(),
            site: None.into(),
            checker: RefCell::default(),
            violation: None.into(),
        };
        world.move_host(home);
        world.server.borrow_mut().populate(&world);
        world.into()
    }

    pub fn below(&self, limit: usize) -> usize {
        self.random.borrow_mut().below(limit)
    }

    pub fn violate(&self, what: impl Into<String>) {
        self.violation.borrow_mut().get_or_insert(what.into());
    }

    /// The host's backend, unless that cannot serve.
    pub fn right_backend(&self) -> Backend {
        let backend = self.host_backend.get();
        let is_broken = self.board.without_nat.contains(&Place { backend, family: Family::V4 });
        if is_broken { backend.other() } else { backend }
    }

    /// The right backend, unless a proxy's rules stand only in the other.
    pub fn serving_backend(&self) -> Backend {
        let (netfilter, right) = (self.netfilter.borrow(), self.right_backend());
        let has_rules = |backend| {
            let nat = netfilter.at(Place { backend, family: Family::V4 }).0.get("nat");
            nat.is_some_and(|nat| nat.chains.contains_key("KUBE-SERVICES"))
        };
        if has_rules(right.other()) && !has_rules(right) { right.other() } else { right }
    }

    pub fn host(&self) -> Host {
        let all = ["192.0.2.1/24", "fd00:1::1/64", "192.0.2.9/24"];
        let address = |text: &&str| HostAddress {
            net: text.parse().expect("an address"),
            interface: 2,
            on_bridge: false,
        };
        let addresses =
            all[..2 + usize::from(self.extra_address.get())].iter().map(address).collect();
        Host {
            addresses,
            ipvs_footprint: self.ipvs_footprint.get(),
            bridges_filtered: PerFamily([true; 2]),
            ..Host::default()
        }
    }
}

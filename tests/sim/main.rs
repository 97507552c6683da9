//! `make simulate`: the real control code and both data planes in virtual time, against a fake
//! kernel, API server, rival and neighbours. One seed draws the node, the mix of faults and every
//! delay. A run has a few storms; after each the node must converge, and then be at rest.
//!
//! `NODE_HOURS` says how much to simulate, from the seed `FIRST_SEED` on. `SEED` replays one run
//! as a timeline.

mod api;
mod checker;
mod faults;
mod fleet;
mod kernel;
mod native;
mod packets;
mod proxy;
mod rival;
mod table;
mod tables;
mod time;
mod world;

use std::process::ExitCode;
use std::rc::Rc;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use lab::Mode;
use lab::random::setting;

use checker::CONVERGENCE;
use faults::Mishap;
use proxy::Proxy;
use time::{millis, seconds};
use world::World;

/// Played in every simulation, for coincidences that take thousands of hours to draw: IPv6 is refused
/// for a moment during a move, and adopted native rules are lost while commits fail.
const RARE_SEEDS: [u64; 5] = [9624, 10109, 13144, 12981, 14191];

struct Run {
    world: Rc<World>,
    proxy: Proxy,
    mishaps: usize,
}

impl Run {
    fn play(seed: u64, keeps_timeline: bool) -> Run {
        let world = World::new(seed, keeps_timeline);
        let mut run = Run { proxy: Proxy::start(&world), world: world.clone(), mishaps: 0 };
        let rarity = 2 + world.below(6);
        let mix: Vec<Mishap> =
            faults::ALL.into_iter().filter(|_| world.below(rarity) == 0).collect();
        // Half of the nodes boot into their first storm.
        run.pass(seconds(10 * world.below(2)));
        for _ in 0..4 {
            if world.violation.borrow().is_some() {
                break;
            }
            run.storm(&mix);
            run.converge();
            run.rest();
        }
        run
    }

    fn pass(&mut self, time: Duration) {
        let (world, until) = (&self.world, self.world.clock.now() + time);
        while world.violation.borrow().is_none() {
            if world.is_proxy_doomed.take() {
                self.proxy = Proxy::start(world);
            }
            world.go_on();
            self.proxy.go_on();
            if world.clock.has_come(until) {
                return;
            }
            world.clock.jump_to_next_alarm();
        }
    }

    /// What the node has cost so far: processes, and requests to the API server.
    fn costs(&self) -> [usize; 2] {
        let netfilter = self.world.netfilter.borrow();
        [netfilter.forks + netfilter.listings, self.world.server.borrow().requests]
    }

    fn storm(&mut self, mix: &[Mishap]) {
        let (world, length) = (self.world.clone(), 5 + self.world.below(175));
        let (ends, before) = (world.clock.now() + seconds(length), self.costs());
        let (pace, mut changes) = (length * [10, 50, 200][world.below(3)], 0);
        world.backup.replace(world.server.borrow().clone());
        while world.clock.now() < ends && world.violation.borrow().is_none() {
            if mix.is_empty() || world.below(3) > 0 {
                world.server.borrow_mut().change_one(&world);
            } else {
                world.befall(mix[world.below(mix.len())], ends);
                self.mishaps += 1;
            }
            changes += 1;
            self.pass(millis(1 + world.below(pace)).min(ends - world.clock.now()));
        }
        // Invariant 6: each change may cost a probe or a search by halving, but time alone little.
        let [processes, requests] = [0, 1].map(|kind| self.costs()[kind] - before[kind]);
        if processes > 100 + 40 * changes + 15 * length || requests > 20 + 15 * changes + 4 * length
        {
            world.violate(format!("6: {length} s with {changes} changes took {processes} processes and {requests} requests"));
        }
    }

    fn converge(&mut self) {
        let world = self.world.clone();
        if world.violation.borrow().is_some() {
            return;
        }
        world.clock.tell("world", || "all faults are over".into());
        self.pass(CONVERGENCE);
        let hidden_damage_at = world.checker.borrow_mut().hidden_damage_at.take();
        if hidden_damage_at.is_some() {
            self.pass(world.settings.sync_period.saturating_sub(CONVERGENCE));
        }
        world.check_convergence(&self.proxy.control);
    }

    /// Invariant 6. The snapshot and the first probes for what is missing may still follow.
    fn rest(&mut self) {
        let world = self.world.clone();
        self.pass(seconds(70));
        let counts = || {
            let (checker, netfilter) = (world.checker.borrow(), world.netfilter.borrow());
            [checker.commits, checker.snapshot_writes, checker.probes, netfilter.listings]
        };
        let (before, length) = (counts(), seconds(60 + world.below(1200)));
        self.pass(length);
        let [commits, snapshots, probes, listings] =
            [0, 1, 2, 3].map(|kind| counts()[kind] - before[kind]);
        let has_gaps = !world.board.missing.is_empty() || !world.board.without_nat.is_empty();
        if world.board.mode != Mode::Iptables
            && world.netfilter.borrow().nftables_mode.0.contains(&true)
        {
            world.violate("2: the table of kube-proxy's nftables mode is left");
        }
        // Three machines may probe, at intervals that double from over a minute.
        let most_probes = if has_gaps { 3 * 5 } else { 0 };
        let audits =
            2 * (2 + length.as_secs() * 11 / 10 / world.settings.sync_period.as_secs()) as usize;
        if commits + snapshots > 0 || probes > most_probes || listings > audits + 2 * probes {
            world.violate(format!(
                "6: {length:?} at rest took {commits} commits, {snapshots} snapshots, {probes} probes and {listings} listings"
            ));
        }
    }
}

#[derive(Default)]
struct Tally {
    next_seed: u64,
    runs: usize,
    hours: f64,
    mishaps: usize,
    failures: Vec<(u64, String)>,
}

fn main() -> ExitCode {
    if std::env::var_os("SEED").is_some() {
        let run = Run::play(setting("SEED", 0), true);
        run.world.clock.timeline().iter().for_each(|line| println!("{line}"));
        let violation = run.world.violation.take();
        violation.iter().for_each(|what| {
            println!("{:>10.3}  BROKEN invariant {what}", run.world.clock.elapsed().as_secs_f64())
        });
        return ExitCode::from(u8::from(violation.is_some()));
    }
    let (goal, started) = (setting("NODE_HOURS", 1000) as f64, Instant::now());
    let tally = Mutex::new(Tally { next_seed: setting("FIRST_SEED", 0), ..Tally::default() });
    let next_seed = || {
        let mut tally = tally.lock().expect("the tally");
        tally.next_seed += 1;
        (tally.hours < goal).then_some(tally.next_seed - 1)
    };
    let rare_seeds = Mutex::new(Vec::from(RARE_SEEDS));
    let next_rare_seed = || rare_seeds.lock().expect("the seeds").pop();
    let work = || {
        for seed in std::iter::from_fn(|| next_rare_seed().or_else(next_seed)) {
            let (Run { world, mishaps, .. }, mut tally) =
                (Run::play(seed, false), tally.lock().expect("the tally"));
            tally.runs += 1;
            tally.mishaps += mishaps;
            tally.hours += world.clock.elapsed().as_secs_f64() / 3600.0;
            tally.failures.extend(world.violation.take().map(|what| (seed, what)));
        }
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));

    let Tally { runs, hours, mishaps, mut failures, .. } = tally.into_inner().expect("the tally");
    failures.sort();
    for (seed, what) in failures.iter().take(25) {
        println!(
            "make simulate SEED={seed}  # invariant {}",
            what.lines().next().unwrap_or_default()
        );
    }
    println!("{hours:.0} node-hours with {mishaps} faults took {:.0?}", started.elapsed());
    let is_scattered = fleet::comes_back_scattered(setting("FIRST_SEED", 0));
    println!("simulator: {} passed, {} failed", runs - failures.len(), failures.len());
    ExitCode::from(u8::from(!failures.is_empty() || !is_scattered))
}

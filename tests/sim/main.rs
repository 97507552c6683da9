//! `make simulate`: the real control code and both data planes in virtual time, against a fake
//! kernel, API server, kube-proxy and neighbours. One seed draws the node, the mix of faults and every
//! delay. A run has a few storms; after each the node must converge, and then be at rest.
//!
//! The scripted cases come first. `NODE_HOURS` says how much to simulate then, from the seed
//! `FIRST_SEED` on. For every four of those hours, `site` has one run of failover. `SEED` replays one
//! run as a timeline, `SITE` one run of failover, and `CASE` one scripted case.

mod api;
mod cases;
mod checker;
mod faults;
mod fleet;
mod kernel;
mod kube_proxy;
mod native;
mod packets;
mod proxy;
mod run;
mod site;
mod table;
mod tables;
mod time;
mod watcher;
mod world;

use std::process::ExitCode;
use std::sync::Mutex;
use std::time::Instant;

use lab::random::setting;

use run::Run;
use world::World;

#[derive(Default)]
struct Tally {
    next_seed: u64,
    runs: usize,
    hours: f64,
    mishaps: usize,
    failures: Vec<(&'static str, u64, String)>,
}

fn main() -> ExitCode {
    if std::env::var_os("SEED").is_some() {
        return replay(&Run::play(setting("SEED", 0), true).world);
    }
    if std::env::var_os("SITE").is_some() {
        return replay(&site::play(setting("SITE", 0), true));
    }
    if let Ok(name) = std::env::var("CASE") {
        return replay(&cases::play(&name, true));
    }
    let failed_cases: Vec<_> = cases::names()
        .filter_map(|name| Some((name, cases::play(name, false).violation.take()?)))
        .collect();
    for (name, what) in &failed_cases {
        println!("make simulate CASE={name}  # {}", what.lines().next().unwrap_or_default());
    }
    let (goal, started) = (setting("NODE_HOURS", 1000) as f64, Instant::now());
    let tally = Mutex::new(Tally { next_seed: setting("FIRST_SEED", 0), ..Tally::default() });
    let next_seed = || {
        let mut tally = tally.lock().expect("the tally");
        tally.next_seed += 1;
        (tally.hours < goal).then_some(tally.next_seed - 1)
    };
    let sites = Mutex::new((setting("FIRST_SEED", 0)..).take(goal as usize / 4));
    let work = || {
        for seed in std::iter::from_fn(|| sites.lock().expect("the seeds").next()) {
            let (world, mut tally) = (site::play(seed, false), tally.lock().expect("the tally"));
            tally.runs += 1;
            tally.failures.extend(world.violation.take().map(|what| ("SITE", seed, what)));
        }
        for seed in std::iter::from_fn(next_seed) {
            let (Run { world, mishaps, .. }, mut tally) =
                (Run::play(seed, false), tally.lock().expect("the tally"));
            tally.runs += 1;
            tally.mishaps += mishaps;
            tally.hours += world.clock.elapsed().as_secs_f64() / 3600.0;
            tally.failures.extend(world.violation.take().map(|what| ("SEED", seed, what)));
        }
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));

    let Tally { runs, hours, mishaps, mut failures, .. } = tally.into_inner().expect("the tally");
    failures.sort();
    for (variable, seed, what) in failures.iter().take(25) {
        println!(
            "make simulate {variable}={seed}  # invariant {}",
            what.lines().next().unwrap_or_default()
        );
    }
    println!("{hours:.0} node-hours with {mishaps} faults took {:.0?}", started.elapsed());
    let is_scattered = fleet::comes_back_scattered(setting("FIRST_SEED", 0));
    let failed = failures.len() + failed_cases.len();
    println!("simulator: {} passed, {failed} failed", runs + cases::names().count() - failed);
    ExitCode::from(u8::from(failed > 0 || !is_scattered))
}

fn replay(world: &World) -> ExitCode {
    world.clock.timeline().iter().for_each(|line| println!("{line}"));
    let (violation, at) = (world.violation.take(), world.clock.elapsed().as_secs_f64());
    violation.iter().for_each(|what| println!("{at:>10.3}  BROKEN invariant {what}"));
    ExitCode::from(u8::from(violation.is_some()))
}

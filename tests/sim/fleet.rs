//! A thousand nodes lose one server at the same instant. They must not all come back in one.

use std::time::{Duration, Instant};

use control::watch::Reconnects;
use lab::random::Random;
use model::source::{Cause, Outcome, Restarts};

use crate::time::{millis, seconds};

const NODES: usize = 1000;
const MOST_IN_A_TENTH_OF_A_SECOND: usize = NODES / 6;

/// What the nodes are told, for how many seconds, and within how many more all must be back.
const OUTAGES: [(Cause, usize, usize); 6] = [
    (Cause::Unreachable, 0, 1),
    (Cause::Unreachable, 2, 4),
    (Cause::Unreachable, 25, 4),
    (Cause::Unreachable, 600, 4),
    (Cause::Status(503, Some(5)), 25, 8),
    (Cause::Refused, 600, 60),
];

pub fn comes_back_scattered(seed: u64) -> bool {
    let mut random = Random::new(seed);
    let failures = OUTAGES.into_iter().filter(|(cause, length, limit)| {
        let mut back: Vec<_> = (0..NODES).map(|_| delay(*cause, seconds(*length), &mut random)).collect();
        back.sort();
        let crowd = |first: usize| back[first..].partition_point(|at| *at < back[first] + millis(100));
        let (most, last) = ((0..NODES).map(crowd).max().unwrap_or(0), back[NODES - 1]);
        println!(
            "after {length} s of {cause:?}, {NODES} nodes are back in {last:.1?}, at most {most} in a tenth of a second"
        );
        most > MOST_IN_A_TENTH_OF_A_SECOND || last > seconds(*limit)
    });
    failures.count() == 0
}

/// From the end of the outage to one node's first request after it.
fn delay(cause: Cause, length: Duration, random: &mut Random) -> Duration {
    let (mut machine, start) = (Reconnects::new(Restarts::default()), Instant::now());
    let mut step =
        |began, now, outcome| machine.step(began, now, outcome, random.below(1000) as f64 / 1000.0);
    step(start, start, Ok(Outcome::At("1".into())));
    let broken = start + seconds(100);
    let mut now = broken + step(start, broken, Ok(Outcome::Broken("1".into())));
    while now < broken + length {
        now += step(now, now, Err(cause.because("")));
    }
    now - (broken + length)
}

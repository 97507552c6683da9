//! How much longer `connect` takes than on a node without rules. Between namespaces that call
//! carries the first packet all the way to the server and its answer back.

use std::net::SocketAddr;

use lab::random::Random;
use lab::*;
use serde_json::Value;

use crate::contender;
use crate::report::{self, Samples};

const SAMPLES: usize = 15;
const TURNS_PER_SAMPLE: usize = 41;
const CONNECTIONS_PER_TURN: usize = 30;

/// The nodes take short turns, since the machine's speed drifts by more than they differ.
pub fn compare(nodes: &mut [(Lab, &mut Samples)], services: &[Vec<Value>]) {
    let (bare, mut random) = (contender::bare_node(), Random::new(1));
    let mut any_service = || contender::address(&services[random.below(services.len())]);
    for _ in 0..SAMPLES {
        let mut costs = vec![Vec::new(); nodes.len()];
        for _ in 0..TURNS_PER_SAMPLE {
            for ((node, _), costs) in nodes.iter().zip(&mut costs) {
                let direct = turn(&bare, || ([10, 244, 3, 1], 8080).into());
                costs.push(turn(node, &mut any_service) - direct);
            }
        }
        for ((_, samples), costs) in nodes.iter_mut().zip(costs) {
            samples.add(report::FIRST_PACKET, Some(median(costs)));
        }
    }
}

/// In microseconds. A connection that finds the server's queue full counts as the slowest.
fn turn(node: &Lab, mut destination: impl FnMut() -> SocketAddr) -> f64 {
    let time =
        |to| traffic::time_connect(to).map_or(f64::INFINITY, |time| time.as_secs_f64() * 1e6);
    median(node.on(A, || (0..CONNECTIONS_PER_TURN).map(|_| time(destination())).collect()))
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

//! `make bench`: our static binary beside kube-proxy, on one real API server, timed by packets.
//!
//! Usage: `bench BINARY FOLDER`. It writes `performance.svg` and the tables of `performance.md`
//! into the folder. `SIZES` picks the numbers of Services. `ONLY=native`, for tuning, measures
//! only the contenders with that in their name, and leaves out the scenarios that take minutes.
//! `ONLY=failover`, `ONLY=disk` and `ONLY=scale` rewrite only those tables.

mod chart;
mod contender;
mod disk;
mod failover;
mod first_packet;
mod measure;
mod metered;
mod neighbours;
mod recovery;
mod report;
mod scale;
mod usage;

use lab::api_server::ApiServer;
use lab::objects;
use serde_json::Value;

use contender::{Contender, Stage};
use report::Results;

/// The size at which the targets are set, and the longer measurements made.
const HEADLINE: usize = 1000;
const ALL_SIZES: &str = "100,1000,10000";
const WIDE_ENDPOINTS: usize = 5000;

fn main() {
    let [_, binary, folder] =
        std::env::args().collect::<Vec<_>>().try_into().expect("usage: bench BINARY FOLDER");
    let sizes = std::env::var("SIZES").unwrap_or(ALL_SIZES.into());
    let (mut results, mut created) = (Results::default(), 0);

    // `QUICK=1` means `ONLY=ours`.
    let only = std::env::var("ONLY").ok().or(std::env::var("QUICK").ok().map(|_| "ours".into()));
    let is_full = only.is_none();
    if is_full || only.as_deref() == Some("failover") {
        failover::run(&binary, folder.as_ref());
    }
    if is_full || only.as_deref() == Some("disk") {
        std::thread::scope(|scope| drop(scope.spawn(|| disk::run(folder.as_ref()))));
    }
    if is_full || only.as_deref() == Some("scale") {
        scale::run(&binary, folder.as_ref());
    }
    if matches!(only.as_deref(), Some("failover" | "disk" | "scale")) {
        return;
    }
    let contenders = || {
        Contender::ALL
            .into_iter()
            .filter(|it| only.as_ref().is_none_or(|only| it.name.contains(only)))
    };
    let pairs = || {
        Contender::ALL
            .chunks(2)
            .map(|pair| contenders().filter(|it| pair.contains(it)).collect::<Vec<_>>())
    };
    if is_full {
        let pair = [0, 1].map(|index| Contender::ALL[index].with_defaults());
        let measured = std::thread::scope(|scope| {
            let binary = &binary;
            let threads =
                pair.map(|contender| scope.spawn(move || metered::run(binary, contender)));
            threads.map(|thread| thread.join().expect("a measurement failed"))
        });
        for (contender, samples) in pair.into_iter().zip(measured) {
            *results.scenario(report::METERED, contender) = samples;
        }
        results.publish(folder.as_ref());
    }
    let stage = Stage { binary, api: ApiServer::private() };
    let wide = objects::bulk(60_000, WIDE_ENDPOINTS);
    if sizes == ALL_SIZES {
        wide.iter().for_each(|object| stage.api.create(object));
        for pair in pairs() {
            measure::run(&stage, &pair, std::slice::from_ref(&wide), report::WIDE, &mut results);
        }
        wide.iter().for_each(|object| stage.api.remove(object));
    }
    let ours = Contender::ALL[0];
    measure::many_ports(
        &stage,
        ours,
        results.scenario("One Service of many ports", Contender { name: "ours", ..ours }),
    );
    let mut services = Vec::new();
    for size in
        sizes.split(',').map(|size| size.parse::<usize>().expect("SIZES is a list of numbers"))
    {
        services.extend((created..size).map(|index| objects::bulk(index, 5)));
        std::thread::scope(|scope| {
            for part in services[created..].chunks((size - created).div_ceil(8)) {
                scope.spawn(|| part.iter().flatten().for_each(|object| stage.api.create(object)));
            }
        });
        created = size;
        let title = report::services(size);
        for pair in pairs() {
            measure::run(&stage, &pair, &services, &title, &mut results);
            results.publish(folder.as_ref());
        }
        if size == HEADLINE {
            set_affinity(&stage, &services, "ClientIP");
            for contender in contenders().filter(|it| !it.writes_iptables()) {
                let samples = results.scenario("1,000 Services, all with affinity", contender);
                measure::with_affinity(&stage, contender, &services, samples);
            }
            set_affinity(&stage, &services, "None");
        }
        if size == HEADLINE && is_full {
            for contender in Contender::ALL.into_iter().take(5).map(Contender::with_defaults) {
                measure::at_defaults(
                    &stage,
                    contender,
                    &services,
                    results.scenario(report::AT_DEFAULTS, contender),
                );
            }
            for neighbour in &neighbours::ALL {
                let ours = Contender {
                    name: neighbour.name,
                    backend: neighbour.backend,
                    mode: neighbour.mode,
                    ..ours
                };
                let samples = results.scenario("1,000 Services, beside a busy neighbour", ours);
                neighbour.run(&stage, ours, &services, samples);
            }
            for contender in Contender::ALL.into_iter().filter(Contender::is_ours) {
                recovery::run(
                    &stage,
                    contender,
                    &services,
                    results.scenario("Recovery at 1,000 Services", contender),
                );
            }
        }
    }
    println!("{}", results.publish(folder.as_ref()));
}

fn set_affinity(stage: &Stage, services: &[Vec<Value>], affinity: &str) {
    for objects in services {
        let mut service = objects[0].clone();
        service["spec"]["sessionAffinity"] = affinity.into();
        stage.api.put(&service);
    }
}

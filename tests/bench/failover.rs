//! What clients meet when a node dies or this one is cut off, and what failover costs meanwhile.

use std::path::Path;
use std::time::{Duration, Instant};

use lab::api_server::ApiServer;
use lab::steady::Steady;
use lab::*;

use crate::contender::{Contender, Stage, address, time_until_served};
use crate::report::{Results, Samples};
use crate::usage::Cpu;

/// The control plane takes longer than this to report a dead node, so the lab needs none.
const OUTAGE: Duration = Duration::from_secs(12);
const ROUNDS: usize = 3;
const BUSY_RATE: u32 = 5000;
const BUSY_SERVICES: usize = 100;

type Fault = fn(&Lab);

const FAULTS: [(&str, Fault); 3] = [
    ("The other node loses power", |lab| lab.unplug(NODE2)),
    ("This node is cut off from everything", |lab| {
        lab.unplug(NODE1);
        sh("ip link set api0 down");
    }),
    ("The route to the other node is withdrawn", |_| {
        sh("ip route replace unreachable 10.244.2.0/24");
    }),
];

pub fn run(binary: &str, folder: &Path) {
    let stage = Stage { binary: binary.into(), api: ApiServer::private() };
    let (web, mut results) = (Service::new("web", 10).on([B, X]), Results::default());
    web.objects().iter().for_each(|object| stage.api.create(object));
    for (title, fault) in FAULTS {
        for contender in [0, 2, 4, 3].map(|index| Contender::ALL[index].with_defaults()) {
            let samples = results.scenario(title, contender);
            for _ in 0..if contender.is_ours() { ROUNDS } else { 1 } {
                contender.on_fresh_node(&stage, |lab| outage(lab, contender, &web, fault, samples));
            }
        }
    }
    let services = Vec::from_iter((0..BUSY_SERVICES).map(|index| objects::bulk(index, 5)));
    services.iter().flatten().for_each(|object| stage.api.create(object));
    let native = Contender::ALL[Contender::NATIVE];
    for (name, flags) in [("with failover", &[][..]), ("--failover=false", &["--failover=false"])] {
        let contender = Contender { name, flags, ..native };
        let samples = results.scenario("5,000 connections a second, to 500 endpoints", contender);
        for _ in 0..ROUNDS {
            contender.on_fresh_node(&stage, |lab| busy(lab, contender, &services, samples));
        }
    }
    println!("{}", results.publish_scenarios(&folder.join("failover.md"), "failover"));
}

fn outage(lab: &Lab, contender: Contender, web: &Service, fault: Fault, samples: &mut Samples) {
    let (_proxy, trip) = (contender.launch(lab), lab.from(A).to(web.cluster_ip()).by(Way::IPV4));
    trip.comes_to_reach_only([B, X]);
    std::thread::sleep(Duration::from_secs(2));
    let start = |way, patience| {
        let trip = trip.clone().within(Duration::from_secs(patience));
        Steady::start(move || trip.once(way).pod().is_some())
    };
    let (tcp, udp) = (start(Way::TCP4, 8), start(Way::UDP4, 1));
    fault(lab);
    std::thread::sleep(OUTAGE);
    let (udp, tcp) = std::thread::scope(|scope| {
        let udp = scope.spawn(|| udp.finish());
        let tcp = tcp.finish();
        (udp.join().expect("a client"), tcp)
    });
    let percent = tcp.failed() as f64 * 100.0 / tcp.0.len() as f64;
    let millis = |time: Duration| Some(time.as_secs_f64() * 1000.0);
    samples.add("TCP connections that fail, % (target 0)", Some(percent));
    samples
        .add("longest wait of those that succeed, ms (target 3,500)", millis(tcp.longest_wait()));
    samples.add(
        "last UDP request that fails, ms after the fault (target 2,000)",
        millis(udp.last_failure()),
    );
}

fn busy(
    lab: &Lab,
    contender: Contender,
    services: &[Vec<serde_json::Value>],
    samples: &mut Samples,
) {
    let proxy = contender.launch(lab);
    time_until_served(lab, services, Instant::now()).expect("the Services");
    let mut addresses = services.iter().map(|service| address(service)).cycle();
    let mut connect_for = |seconds: u32| {
        let began = Instant::now();
        lab.on(A, || {
            for (index, to) in (0..BUSY_RATE * seconds).zip(&mut addresses) {
                traffic::time_connect(to);
                let due = began + Duration::from_secs(1) * index / BUSY_RATE;
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
            }
        });
        began.elapsed().as_secs_f64()
    };
    connect_for(4);
    let (before, took) = (Cpu::of(&proxy).total(), connect_for(8));
    samples.add("connections a second", Some(f64::from(BUSY_RATE * 8) / took));
    samples
        .add("CPU, % of a core (target 2)", Some((Cpu::of(&proxy).total() - before) / took / 10.0));
    samples.add("resident memory, KiB (target 512 more)", Some(proxy.status("VmRSS") as f64));
}

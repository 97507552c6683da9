//! Seeded churn with random faults, for enough rounds to show a leak. `make soak` runs it for longer.

use std::time::{Duration, Instant};

use lab::api_server::ApiServer;
use lab::random::{Random, setting};
use lab::wrappers::{FLAG, Wrappers};
use lab::*;

/// Health-check ports come and go with the random Services, so fewer rounds show no trend.
const ROUNDS_FOR_A_TREND: usize = 100;

/// None of it touches the Service that is under load.
const NATIVE_MEDDLING: [&str; 5] = [
    "nft add rule ip kube-proxy services meta l4proto 253 drop",
    "nft add element ip kube-proxy services '{ 10.97.0.1 . tcp . 1 : drop }'",
    "nft flush set ip6 kube-proxy hairpins; nft flush set ip kube-proxy closed-ips",
    "nft 'add chain ip kube-proxy edge-stray { type filter hook input priority 0; }'",
    "nft add table inet other; nft delete table inet other",
];

#[test]
fn on_legacy() {
    soak(Backend::Legacy, Mode::Iptables);
}

#[test]
fn on_nft() {
    soak(Backend::Nft, Mode::Iptables);
}

#[test]
fn on_native() {
    soak(Backend::Nft, Mode::Nftables);
}

fn soak(backend: Backend, mode: Mode) {
    let name = if mode == Mode::Iptables { backend.name() } else { "native" };
    let (seed, duration) = (setting("SEED", 0), Duration::from_secs(setting("SOAK_SECONDS", 0)));
    let lab = Lab::build(crate::BINARY, backend, Some(ApiServer::private())).in_mode(mode);
    let (tools, mut random) = (Wrappers::install(backend), Random::new(2 * seed + backend as u64));
    let mut proxy = lab.start(Kind::Ours, &[FLAG]);
    let untouched = lab.deploy(Service::new("untouched", 200).with_node_port().on([B, X]));
    let keep_busy = || lab.from(OUTSIDE).to(untouched.node_port()).keep_busy();

    let (started, mut load, mut requests, mut usage) = (Instant::now(), keep_busy(), 0, Vec::new());
    let mut services = vec![None; 60];
    while usage.len() < ROUNDS_FOR_A_TREND || started.elapsed() < duration {
        let mut churn =
            |random: &mut Random| (0..20).for_each(|_| change_one(&lab, &mut services, random));
        match random.below(20) {
            0..=2 => {
                requests += load.lost_nothing();
                lab.flush();
                churn(&mut random);
                lab.comes_to_hold_fresh_rules();
                load = keep_busy();
            }
            3..=5 => {
                let lock = std::fs::File::create("/run/xtables.lock").unwrap();
                lock.lock().unwrap();
                churn(&mut random);
                std::thread::sleep(Duration::from_millis(random.below(3000) as u64));
                lock.unlock().unwrap();
            }
            6..=8 => {
                sh("ip link set api0 down");
                churn(&mut random);
                std::thread::sleep(Duration::from_millis(random.below(3000) as u64));
                sh("ip link set api0 up");
            }
            9 => {
                lab.api().kill();
                lab.api().revive();
            }
            10..=15 if mode == Mode::Nftables => drop(sh(random.pick(&NATIVE_MEDDLING))),
            10 => tools.set("hang", "DNAT"),
            15 => {
                tools.set("always", "kill -KILL $$");
                churn(&mut random);
                std::thread::sleep(Duration::from_millis(random.below(3000) as u64));
                tools.set("always", "");
            }
            11..=12 => {
                tools.refuse(&["10.244.2.12:8080"]);
                churn(&mut random);
                lab.settle();
                tools.refuse(&[]);
            }
            13..=14 => drop(sh(
                "iptables -w -t nat -A KUBE-SERVICES -p 253; iptables -w -N OTHER; iptables -w -X OTHER",
            )),
            _ => {}
        }
        churn(&mut random);
        lab.settle();
        let fresh = lab.fresh_rules(&[]);
        eventually(&format!("the rules of a fresh start (SEED={seed})"), || lab.rules() == fresh);
        usage.push([proxy.status("RssAnon"), proxy.descriptors() as u64, proxy.status("Threads")]);
    }
    requests += load.lost_nothing();

    // The second quarter is past the warm-up. Medians ignore a child or a listener that comes and goes.
    let median = |quarter: usize, column: usize| {
        let (from, to) = (usage.len() * quarter / 4, usage.len() * (quarter + 1) / 4);
        let mut values: Vec<u64> = usage[from..to].iter().map(|row| row[column]).collect();
        values.sort();
        values[values.len() / 2]
    };
    let (early, late) =
        ([0, 1, 2].map(|column| median(1, column)), [0, 1, 2].map(|column| median(3, column)));
    println!(
        "{name}: {} rounds, {requests} requests; KiB, descriptors, threads went from {early:?} to {late:?}",
        usage.len()
    );
    assert!(late[0] <= early[0] + 256, "memory grew from {} to {} KiB", early[0], late[0]);
    assert!(late[1] <= early[1] + 10, "descriptors grew from {} to {}", early[1], late[1]);
    assert!(late[2] <= early[2] + 1, "threads grew from {} to {}", early[2], late[2]);
    assert_eq!(tools.calls().is_empty(), mode == Mode::Nftables, "only iptables takes processes");
    assert_eq!(proxy.stop(), 0);
}

fn change_one(lab: &Lab, services: &mut [Option<Service>], random: &mut Random) {
    let index = random.below(services.len());
    services[index] = match services[index].take() {
        Some(old) if random.one_in(3) => {
            lab.erase(&old);
            None
        }
        Some(old) => Some(old.on_random(random)),
        None => Some(Service::random(10 + index as u8, random)),
    };
    services[index].iter().for_each(|service| lab.write(service));
}

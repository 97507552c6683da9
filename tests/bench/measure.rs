//! The measurements of one contender in one scenario.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use lab::random::Random;
use lab::*;
use serde_json::Value;

use crate::HEADLINE;
use crate::contender::{self, Contender, Stage, time_until_served, time_update, write_update};
use crate::report::{self, Samples};

pub fn run(stage: &Stage, contender: Contender, services: &[Vec<Value>], samples: &mut Samples) {
    let is_large = services.len() > HEADLINE || services[0].len() > 2;
    // kube-proxy needs minutes for a large start, and those minutes vary little.
    let starts = if !is_large {
        5
    } else if contender.is_ours() {
        3
    } else {
        1
    };
    for round in 1..=starts {
        let finished = contender.on_fresh_node(stage, |lab| {
            let (wire, started) = (wire_bytes(), Instant::now());
            let proxy = contender.launch(lab);
            let (start, children) =
                with_children_watched(proxy.pid(), || time_until_served(lab, services, started));
            samples.add(report::START, start)?;
            samples.add(report::START_BYTES, Some((wire_bytes() - wire) / 1024.0));
            samples.add(report::CHILD_MEMORY, Some(children.peak_mib));
            if round == starts {
                steady_state(lab, contender, &proxy, services, samples)?;
            }
            samples.add(report::MEMORY, Some(proxy.status("VmHWM") as f64 / 1024.0))
        });
        if finished.is_none() {
            return;
        }
    }
    if contender.is_ours() && services.len() > HEADLINE {
        samples.add(
            report::LIMITED_START,
            contender.on_fresh_node(stage, |lab| start_with_data_limit(lab, services)),
        );
    }
}

fn steady_state(
    lab: &Lab,
    contender: Contender,
    proxy: &Proxy,
    services: &[Vec<Value>],
    samples: &mut Samples,
) -> Option<()> {
    // The other family's first sync, and our snapshot.
    std::thread::sleep(Duration::from_millis(1500));
    first_packet(lab, services, samples);
    if contender.writes_iptables() {
        samples.add(report::RULES, sh("iptables-save | grep -c '^-A'").trim().parse().ok());
    }

    let is_slow = samples.median(report::START) > Some(10_000.0);
    let (count, before) = (if is_slow { 3 } else { 20 }, Cpu::of(proxy));
    for index in 0..count {
        let (service, pause) = (&services[index % services.len()], Duration::from_millis(60));
        samples.add(report::UPDATE, time_update(lab, service, true))?;
        std::thread::sleep(pause);
        write_update(lab.api(), service, false);
        let trip = contender::trip(lab, service);
        contender::time_until(Instant::now(), || {
            (0..8 * (service.len() - 1)).all(|_| trip.once(Way::TCP4).pod() == Some("node2"))
        })?;
        std::thread::sleep(pause);
    }
    let after = Cpu::of(proxy);
    samples.add(report::UPDATE_CPU, Some((after.total() - before.total()) / (2 * count) as f64));
    samples.add(report::OWN_CPU, Some((after.own - before.own) / (2 * count) as f64));
    if services.len() == HEADLINE {
        churn(lab, proxy, services, samples)?;
    }
    if contender.is_ours() {
        floor(&services[0], samples);
    }
    Some(())
}

pub fn at_defaults(
    stage: &Stage,
    contender: Contender,
    services: &[Vec<Value>],
    samples: &mut Samples,
) {
    contender.on_fresh_node(stage, |lab| {
        let (started, proxy) = (Instant::now(), contender.launch(lab));
        samples.add(report::START, time_until_served(lab, services, started))?;
        std::thread::sleep(Duration::from_secs(3));

        let snapshots = || {
            if contender.is_ours() {
                proxy.metric("edge_kube_proxy_snapshot_writes_total")
            } else {
                0.0
            }
        };
        let (written, log, wire, before) =
            (snapshots(), proxy.log().len(), wire_bytes(), Cpu::of(&proxy));
        let ((), children) =
            with_children_watched(proxy.pid(), || std::thread::sleep(Duration::from_secs(60)));
        samples.add(report::IDLE_CPU, Some((Cpu::of(&proxy).total() - before.total()) / 600.0));
        samples.add(report::IDLE_BYTES, Some((wire_bytes() - wire) * 60.0 / 1024.0));
        samples.add(report::IDLE_FORKS, Some(children.count as f64));
        samples.add(
            report::IDLE_WRITES,
            Some(snapshots() - written + f64::from(proxy.log().len() > log)),
        );

        for round in 0..6 {
            samples.add(report::UPDATE, time_update(lab, &services[0], round % 2 == 0))?;
        }
        churn(lab, &proxy, services, samples)?;
        samples.add(report::MEMORY, Some(proxy.status("VmHWM") as f64 / 1024.0))
    });
}

/// A hundred changes a second to other Services, while updates to the first are timed.
fn churn(lab: &Lab, proxy: &Proxy, services: &[Vec<Value>], samples: &mut Samples) -> Option<()> {
    const CHANGES: u32 = 500;
    let (api, started, before) = (lab.api(), Instant::now(), Cpu::of(proxy));
    std::thread::scope(|scope| {
        let writers = [0, 1].map(|writer| {
            scope.spawn(move || {
                for change in (writer..CHANGES).step_by(2) {
                    std::thread::sleep(
                        (Duration::from_millis(10) * change).saturating_sub(started.elapsed()),
                    );
                    write_update(
                        api,
                        &services[100 + (change % (CHANGES / 2)) as usize],
                        change < CHANGES / 2,
                    );
                }
            })
        });
        while !writers.iter().all(|writer| writer.is_finished()) {
            for moved in [true, false] {
                samples.add(report::CHURN_LAG, time_update(lab, &services[0], moved))?;
            }
        }
        Some(())
    })?;
    samples.add(
        report::CHURN_CPU,
        Some((Cpu::of(proxy).total() - before.total()) / started.elapsed().as_secs_f64() / 10.0),
    )
}

/// A bare `iptables-restore` of one Service's chain into our table.
fn floor(service: &[Value], samples: &mut Samples) {
    let ip = contender::address(service).ip();
    sh(&format!(
        "iptables-save -t nat >{DIR}/nat; chain=$(sed -n 's|.*-d {ip}/32 .* -j ||p' {DIR}/nat)
         {{ echo '*nat'; grep -e \"^:$chain\" -e \"^-A $chain\" {DIR}/nat; echo COMMIT; }} >{DIR}/change"
    ));
    for _ in 0..9 {
        let started = Instant::now();
        process::run(std::process::Command::new(format!("{DIR}/bin/iptables-restore")).args([
            "-w",
            "-n",
            "/run/lab/change",
        ]))
        .ok();
        samples.add(report::FLOOR, Some(started.elapsed().as_secs_f64() * 1000.0));
    }
}

/// The limit would pass to the iptables children, so wrappers lift it for them.
fn start_with_data_limit(lab: &Lab, services: &[Vec<Value>]) -> Option<f64> {
    sh(&format!(
        "mkdir {DIR}/unlimited; cd {DIR}/unlimited; for tool in $(ls ../bin); do
         printf '#!/bin/sh\\nulimit -S -d unlimited; exec {DIR}/bin/%s \"$@\"\\n' $tool >$tool; chmod +x $tool; done"
    ));
    let mut command = std::process::Command::new("prlimit");
    command.args(["--data=67108864:unlimited", &lab.binary, "--iptables-dir=/run/lab/unlimited"]);
    let (started, _proxy) =
        (Instant::now(), Proxy::spawn(command.args(lab.proxy_command(Kind::Ours).get_args())));
    time_until_served(lab, services, started)
}

/// How much longer `connect` takes than on a node without rules, in microseconds. Between
/// namespaces that call carries the first packet all the way to the server and its answer back.
/// The two nodes take short turns, since the machine's speed drifts by more than the difference.
fn first_packet(lab: &Lab, services: &[Vec<Value>], samples: &mut Samples) {
    let (bare, mut random) = (contender::bare_node(), Random::new(1));
    let median = |mut times: Vec<f64>| {
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    };
    // A connection that finds the server's queue full counts as the slowest.
    let time =
        |to| traffic::time_connect(to).map_or(f64::INFINITY, |time| time.as_secs_f64() * 1e6);
    let mut turn = || {
        let mut through_service =
            || time(contender::address(&services[random.below(services.len())]));
        let direct = || time(([10, 244, 3, 1], 8080).into());
        median(lab.on(A, || (0..30).map(|_| through_service()).collect()))
            - median(bare.on(A, || (0..30).map(|_| direct()).collect()))
    };
    for _ in 0..7 {
        samples.add(report::FIRST_PACKET, Some(median((0..41).map(|_| turn()).collect())));
    }
}

fn wire_bytes() -> f64 {
    let table = std::fs::read_to_string("/proc/thread-self/net/dev").expect("interface counters");
    let line = table
        .lines()
        .find_map(|line| line.trim().strip_prefix("api0:"))
        .expect("the link to the API server");
    line.split_whitespace().step_by(8).filter_map(|bytes| bytes.parse::<f64>().ok()).sum()
}

fn task_files(pid: u32, name: &str) -> impl Iterator<Item = String> {
    let tasks = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    tasks.filter_map(move |task| std::fs::read_to_string(task.path().join(name)).ok())
}

/// Milliseconds used so far.
struct Cpu {
    own: f64,
    children: f64,
}

impl Cpu {
    fn of(proxy: &Proxy) -> Cpu {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", proxy.pid()))
            .expect("a running proxy");
        let ticks =
            stat.rsplit(") ").next().into_iter().flat_map(|rest| rest.split(' ')).skip(13).take(2);
        Cpu {
            own: sys::cpu_time(proxy.pid()).as_secs_f64() * 1000.0,
            children: ticks.filter_map(|field| field.parse::<f64>().ok()).sum::<f64>() * 10.0,
        }
    }

    fn total(&self) -> f64 {
        self.own + self.children
    }
}

struct Children {
    count: usize,
    peak_mib: f64,
}

/// Looks at the proxy's children every 3 ms, so it can miss the very shortest.
fn with_children_watched<T>(pid: u32, work: impl FnOnce() -> T) -> (T, Children) {
    let done = AtomicBool::new(false);
    let watch = || {
        let (mut seen, mut peak) = (std::collections::BTreeSet::new(), 0.0f64);
        while !done.load(Ordering::Relaxed) {
            for child in task_files(pid, "children").collect::<String>().split_whitespace() {
                let status =
                    std::fs::read_to_string(format!("/proc/{child}/status")).unwrap_or_default();
                // Before its exec, a child still shows the proxy's own memory.
                let is_tool =
                    ["Name:\tip", "Name:\tnft"].iter().any(|name| status.starts_with(name));
                let kib = status.lines().find_map(|line| {
                    line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok()
                });
                peak = peak.max(kib.filter(|_| is_tool).unwrap_or(0.0));
                seen.insert(child.to_owned());
            }
            std::thread::sleep(Duration::from_millis(3));
        }
        Children { count: seen.len(), peak_mib: peak / 1024.0 }
    };
    std::thread::scope(|scope| {
        let watcher = scope.spawn(watch);
        let result = work();
        done.store(true, Ordering::Relaxed);
        (result, watcher.join().expect("the watcher"))
    })
}

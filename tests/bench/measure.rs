//! The measurements of the contenders in one scenario.

use std::time::{Duration, Instant};

use lab::api_server::wire_bytes;
use lab::*;
use serde_json::Value;

use crate::contender::{self, Contender, Stage, time_until_served, time_update, write_update};
use crate::report::{self, Results, Samples};
use crate::usage::{Cpu, with_children_watched};
use crate::{HEADLINE, first_packet};

/// One after the other, but for the first packet, which is timed on their nodes in turn.
pub fn run(
    stage: &Stage,
    contenders: &[Contender],
    services: &[Vec<Value>],
    title: &str,
    results: &mut Results,
) {
    let mut samples: Vec<Samples> = contenders.iter().map(|_| Samples::default()).collect();
    let mut nodes: Vec<(Lab, &mut Samples)> = (contenders.iter().zip(&mut samples))
        .filter_map(|(contender, samples)| {
            Some((alone(stage, *contender, services, samples)?, samples))
        })
        .collect();
    first_packet::compare(&mut nodes, services);
    drop(nodes);
    for (contender, samples) in contenders.iter().zip(samples) {
        *results.scenario(title, *contender) = samples;
    }
}

/// Returns the last start's node, where the proxy has ended and its rules stand.
fn alone(
    stage: &Stage,
    contender: Contender,
    services: &[Vec<Value>],
    samples: &mut Samples,
) -> Option<Lab> {
    let is_large = services.len() > HEADLINE || services[0].len() > 2;
    // kube-proxy needs minutes for a large start, and those minutes vary little.
    let starts = if !is_large {
        9
    } else if contender.is_ours() {
        3
    } else {
        1
    };
    let mut start = |is_last: bool| {
        let (finished, node) = contender.keeping_fresh_node(stage, |lab| {
            let (wire, started) = (wire_bytes(), Instant::now());
            let proxy = contender.launch(lab);
            let (start, children) =
                with_children_watched(proxy.pid(), || time_until_served(lab, services, started));
            samples.add(report::START, start)?;
            samples.add(report::START_BYTES, Some((wire_bytes() - wire) / 1024.0));
            samples.add(report::CHILD_MEMORY, Some(children.peak_mib));
            if is_last {
                steady_state(lab, contender, &proxy, services, samples)?;
            }
            samples.add(report::MEMORY, Some(proxy.status("VmHWM") as f64 / 1024.0))
        });
        finished.map(|()| node)
    };
    (1..starts).try_for_each(|_| start(false).map(drop))?;
    let node = start(true)?;
    if contender.is_ours() && services.len() > HEADLINE {
        samples.add(
            report::LIMITED_START,
            contender.on_fresh_node(stage, |lab| start_with_data_limit(lab, services)),
        );
    }
    Some(node)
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
    if contender.writes_iptables() {
        samples.add(report::RULES, sh("iptables-save | grep -c '^-A'").trim().parse().ok());
    }

    let is_slow = samples.median(report::START) > Some(10_000.0);
    // Where an update takes a few milliseconds, most of them the API server's, it takes more samples.
    let count = if is_slow {
        3
    } else if contender == Contender::ALL[Contender::NATIVE] {
        60
    } else {
        20
    };
    let before = Cpu::of(proxy);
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
    match contender.is_ours() {
        true if contender.writes_iptables() => floor(&services[0], samples),
        true => watch_floor(lab, services, samples),
        false => {}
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
        // The endpoints that those requests reached are probed, and the snapshot then notes that.
        std::thread::sleep(Duration::from_secs(6));

        let snapshots = || {
            if contender.is_ours() {
                proxy.metric("edge_kube_proxy_snapshot_writes_total")
            } else {
                0.0
            }
        };
        let (written, log, before) = (snapshots(), proxy.log().len(), Cpu::of(&proxy));
        let ((), children) =
            with_children_watched(proxy.pid(), || std::thread::sleep(Duration::from_secs(60)));
        samples.add(report::IDLE_CPU, Some((Cpu::of(&proxy).total() - before.total()) / 600.0));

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

/// Affinity gives each port a chain of its own, which the kernel checks again at each update.
pub fn with_affinity(
    stage: &Stage,
    contender: Contender,
    services: &[Vec<Value>],
    samples: &mut Samples,
) {
    contender.on_fresh_node(stage, |lab| {
        let (started, proxy) = (Instant::now(), contender.launch(lab));
        samples.add(report::START, time_until_served(lab, services, started))?;
        std::thread::sleep(Duration::from_secs(3));
        for round in 0..10 {
            samples.add(report::UPDATE, time_update(lab, &services[round / 2], round % 2 == 0))?;
        }
        samples.add(report::MEMORY, Some(proxy.status("VmHWM") as f64 / 1024.0))
    });
}

/// Planning alone, from a file to the text of the rules. It should grow in step with the ports.
pub fn many_ports(stage: &Stage, contender: Contender, samples: &mut Samples) {
    contender.on_fresh_node(stage, |lab| {
        for (ports, measure) in
            [(2_000, "render of 2,000 ports, ms"), (20_000, "render of 20,000 ports, ms")]
        {
            let service = Service::new("wide", 10).families(&[false]).with_ports(ports).on([X]);
            let list = serde_json::json!({"kind": "List", "items": service.objects()});
            replace_file("/run/lab/wide.json", list.to_string());
            for _ in 0..5 {
                let started = Instant::now();
                let rules = process::run(
                    std::process::Command::new(&lab.binary)
                        .args(["render", "--from-file=/run/lab/wide.json"]),
                )
                .ok();
                samples.add(measure, Some(started.elapsed().as_secs_f64() * 1000.0));
                assert_eq!(rules.matches("-j DNAT").count(), usize::from(ports));
            }
        }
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

/// From just before an API write until a bare watch has its event. No proxy can be faster.
fn watch_floor(lab: &Lab, services: &[Vec<Value>], samples: &mut Samples) {
    let (events, (arrivals, arrived)) =
        (lab.api().watch("/apis/discovery.k8s.io/v1/endpointslices"), std::sync::mpsc::channel());
    const WRITES: usize = 40;
    std::thread::spawn(move || events.take(WRITES).try_for_each(|_| arrivals.send(Instant::now())));
    for write in 0..WRITES {
        let started = Instant::now();
        write_update(lab.api(), &services[write / 2 % services.len()], write % 2 == 0);
        samples.add(
            report::WATCH_FLOOR,
            arrived.recv().ok().map(|at| (at - started).as_secs_f64() * 1000.0),
        );
        std::thread::sleep(Duration::from_millis(60));
    }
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

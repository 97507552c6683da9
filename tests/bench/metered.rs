//! What a node costs on a metered link. Each proxy has a quiet API server of its own, so the two
//! can be measured at the same time.

use std::time::{Duration, Instant};

use lab::api_server::{ApiServer, CLUSTER, wire_bytes};
use lab::*;
use serde_json::Value;

use crate::contender::{Contender, Stage, time_until_served, time_until_updated, write_update};
use crate::report::{self, Samples};

const SERVICES: usize = 500;
const OUTAGE: Duration = Duration::from_secs(25);

/// The long idle time has a server of its own too, so that it runs beside the rest.
pub fn run(binary: &str, contender: Contender) -> Samples {
    std::thread::scope(|scope| {
        let idle = scope.spawn(|| on_own_server(binary, contender, idle));
        let mut samples = on_own_server(binary, contender, faults);
        samples.append(idle.join().expect("a measurement failed"));
        samples
    })
}

type Scenario = fn(&Lab, Contender, Proxy, &[Vec<Value>], &mut Samples) -> Option<()>;

fn on_own_server(binary: &str, contender: Contender, scenario: Scenario) -> Samples {
    let (stage, mut samples) =
        (Stage { binary: binary.into(), api: ApiServer::private() }, Samples::default());
    let services: Vec<Vec<Value>> = (0..SERVICES).map(|index| objects::bulk(index, 5)).collect();
    services.iter().flatten().for_each(|object| stage.api.create(object));
    contender.on_fresh_node(&stage, |lab| {
        let proxy = contender.launch(lab);
        time_until_served(lab, &services, Instant::now())?;
        kib_in(5);
        scenario(lab, contender, proxy, &services, &mut samples)
    });
    samples
}

fn kib_in(seconds: u64) -> f64 {
    let before = wire_bytes();
    std::thread::sleep(Duration::from_secs(seconds));
    (wire_bytes() - before) / 1024.0
}

/// Every watch of either proxy is renewed within ten minutes.
fn idle(
    _: &Lab,
    _: Contender,
    _proxy: Proxy,
    _: &[Vec<Value>],
    samples: &mut Samples,
) -> Option<()> {
    let first = kib_in(600);
    samples.add(report::IDLE_BYTES, Some(first * 6.0));
    samples.add(report::LONG_IDLE_BYTES, Some((first + kib_in(1200)) * 2.0))
}

fn faults(
    lab: &Lab,
    contender: Contender,
    proxy: Proxy,
    services: &[Vec<Value>],
    samples: &mut Samples,
) -> Option<()> {
    for (measure, resets, moved) in
        [(report::OUTAGE_BYTES, true, true), (report::SILENCE_BYTES, false, false)]
    {
        let before = wire_bytes();
        // A modem that drops its session takes the route and the connections along. A radio link
        // that fades says nothing.
        let route = if resets { "unreachable" } else { "blackhole" };
        let cut = |verb| match resets {
            true => sh(&format!("ip route {verb} {route} 198.18.0.1")),
            false => lab.api().sh(&format!("ip rule {verb} to 198.18.0.2 {route}")),
        };
        cut("add");
        if resets {
            lab.api().sh("ss -K dst 198.18.0.2 || true");
        }
        write_update(lab.api(), &services[0], moved);
        std::thread::sleep(OUTAGE);
        cut("del");
        let mended = Instant::now();
        let delay = time_until_updated(lab, &services[0], moved, mended);
        // Long enough for kube-proxy's last informer to have ended its wait.
        std::thread::sleep(Duration::from_secs(45).saturating_sub(mended.elapsed()));
        samples.add(measure, Some((wire_bytes() - before) / 1024.0));
        samples.add(if resets { report::OUTAGE_DELAY } else { report::SILENCE_DELAY }, delay);
    }

    drop(proxy);
    replace_file(KUBECONFIG, pki::kubeconfig(CLUSTER, "token: revoked"));
    let _proxy = contender.launch(lab);
    samples.add(report::FIRST_REFUSED_BYTES, Some(kib_in(60)));
    samples.add(report::REFUSED_BYTES, Some(kib_in(180) / 3.0))
}

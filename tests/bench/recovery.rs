//! How long each fault lasts.

use std::time::{Duration, Instant};

use lab::api_server::{CLUSTER, PROXY_TOKEN};
use lab::*;
use serde_json::Value;

use crate::contender::{
    Contender, Stage, address, time_until, time_until_served, time_until_updated, write_update,
};
use crate::report::Samples;

pub fn run(stage: &Stage, contender: Contender, services: &[Vec<Value>], samples: &mut Samples) {
    contender.on_fresh_node(stage, |lab| {
        let served = || time_until_served(lab, services, Instant::now());
        // Makes a change during a fault, ends the fault, and times the change from then.
        let mut moved = false;
        let mut catches_up = |end_fault: &dyn Fn()| {
            moved = !moved;
            write_update(lab.api(), &services[0], moved);
            end_fault();
            time_until_updated(lab, &services[0], moved, Instant::now())
        };
        let mut proxy = contender.launch(lab);
        served()?;
        for round in 0..5 {
            std::thread::sleep(Duration::from_millis(700 + 130 * round));
            lab.flush();
            samples.add("tables flushed, ms (target 2,000; native 1,000)", served())?;
        }
        // Just after the listing of the last repair is the worst moment.
        let (edited, ip) = (Instant::now(), address(&services[0]).ip());
        sh(&match contender.writes_iptables() {
            true => format!("iptables-save -t nat | sed 's|-d {ip}/32 |-d 10.96.0.255/32 |' | iptables-restore -w"),
            false => {
                let element = format!("element ip kube-proxy target-ports {{ {ip} . tcp . 80");
                format!("nft 'delete {element} }}; add {element} : 1 }}'")
            }
        });
        samples.add(
            "an edit of equal size, ms (target 30,000)",
            time_until_served(lab, services, edited),
        )?;
        if lab.backend == Backend::Legacy {
            let lock = std::fs::File::create("/run/xtables.lock").expect("the lock");
            for held in [500, 2300] {
                lock.lock().expect("the lock");
                let release = || {
                    std::thread::sleep(Duration::from_millis(held));
                    lock.unlock().expect("the lock");
                };
                samples.add("xtables lock released, ms (target 1,000)", catches_up(&release))?;
            }
        }

        lab.api().kill();
        lab.api().revive();
        samples.add("API server back after SIGKILL, ms (target 5,000)", catches_up(&|| {}))?;
        time_until(Instant::now(), || proxy.metric("edge_kube_proxy_data_age_seconds") == 0.0)?;

        // Only the connections that are open die, as when a NAT box forgets them.
        let ports = "$(ss -Htn dport = 6443 | awk '{sub(/.*:/, \"\", $4); print $4}')";
        let rules = |verb| {
            format!(
                "for port in {}; do ip rule {verb} to 198.18.0.2 dport $port blackhole; done",
                sh(&format!("echo {ports}")).trim()
            )
        };
        let (cut, mend) = (rules("add"), rules("del"));
        lab.api().sh(&cut);
        samples.add("connections silently dropped, ms (target 30,000)", catches_up(&|| {}))?;
        lab.api().sh(&mend);

        proxy.stop();
        lab.flush();
        replace_file(KUBECONFIG, pki::kubeconfig(CLUSTER, "token: stale"));
        sh("ip link set api0 down");
        let (started, _proxy) = (Instant::now(), contender.launch(lab));
        samples.add(
            "boot from the snapshot, ms (target 2,000)",
            time_until_served(lab, services, started),
        )?;
        sh("ip link set api0 up");
        std::thread::sleep(Duration::from_secs(6));
        let renew =
            || replace_file(KUBECONFIG, pki::kubeconfig(CLUSTER, &format!("token: {PROXY_TOKEN}")));
        samples.add("token replaced, ms (target 5,000)", catches_up(&renew))?;
        write_update(lab.api(), &services[0], false);
        Some(())
    });
}

//! What `--wait` waits for, besides working Services: that this node has come through a switch.
//!
//! The proxy also takes over when k3s has merely stopped, so being active proves nothing.

use control::Origin;

use super::{CheckContext, Report};
use crate::host::systemctl;

pub const CHECK: &str = "wait";
/// The units that run kubelet, in each distribution.
const UNITS: [&str; 8] = [
    "k3s.service",
    "k3s-agent.service",
    "rke2-server.service",
    "rke2-agent.service",
    "kubelet.service",
    "k0sworker.service",
    "k0scontroller.service",
    "snap.microk8s.daemon-kubelite.service",
];

pub async fn check(context: &CheckContext, report: &mut Report) {
    let mut fail = |what: &str, fix: &str| {
        report.latent_error(CHECK, format!("the wait has run out, and {what}"), fix)
    };
    let (settings, running) = (&context.sources.settings, context.sources.running.as_ref());
    if let Some(other_proxy) = &context.other_proxy {
        fail(other_proxy, "turn kube-proxy off on this node; docs/install.md says how");
    }
    if settings.from_file.is_some() {
        return;
    }
    if let Some((unit, state)) = unit_that_is_down().await {
        fail(&format!("{unit} is not running but {state}"), &format!("journalctl -u {unit} -n 50"));
    }
    let is_behind =
        running.is_some_and(|proxy| proxy.origin != Origin::Live || proxy.data_age > 0.0);
    let readiness = context.cluster.as_ref().and_then(|cluster| cluster.node()?.readiness);
    if context.is_api_server_down || is_behind {
        fail(
            "the proxy is not following the API server",
            "check that Kubernetes has started on this node, and its link",
        );
    } else if readiness.is_some_and(|it| it.is_ready != Some(true)) {
        let name = &settings.node_name;
        fail(&format!("Node {name} is not Ready"), &format!("kubectl describe node {name}"));
    }
}

/// A failed unit does not count while another runs, since it may be left from another distribution.
async fn unit_that_is_down() -> Option<(String, String)> {
    let arguments = [&["list-units", "--plain", "--no-legend"][..], &UNITS].concat();
    let listing = systemctl::run(&arguments).await.ok()?;
    // Each line starts with the unit, whether it is loaded, and whether it is active.
    let units = listing.lines().filter_map(|line| {
        let mut words = line.split_whitespace();
        Some((words.next()?.to_owned(), words.nth(1)?.to_owned()))
    });
    units.clone().next().filter(|_| units.clone().all(|(_, state)| state != "active"))
}

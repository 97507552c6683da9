//! What `--wait` waits for, besides working Services: that this node has come through a switch.
//!
//! The proxy also takes over when k3s has merely stopped, so being active proves nothing.

use std::time::Duration;

use control::{Origin, OtherProxy};

use super::{CheckContext, Report};
use crate::cli::setup::Distribution;
use crate::host::{systemctl, tcp_listeners};
use crate::status::other_proxy;

const CHECK: &str = "wait";
/// k3s starts its kube-proxy along with kubelet. If that is still turned on, it shows within this time.
pub const KUBE_PROXY_START: Duration = Duration::from_secs(20);
/// kubelet's health port and its API.
const KUBELET_PORTS: [u16; 2] = [10248, 10250];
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

/// Whether this is a k3s or RKE2 server whose files leave kube-proxy on. Such a server reports its own
/// start before that of kube-proxy.
pub fn is_kube_proxy_on() -> bool {
    Distribution::find().is_ok_and(|(distribution, _)| distribution.is_set_to_run_kube_proxy())
}

pub async fn check(context: &CheckContext, report: &mut Report) {
    let mut fail = |what: &str, fix: &str| {
        report.latent_error(CHECK, format!("the wait has run out, and {what}"), fix)
    };
    let (settings, running) = (&context.sources.settings, context.sources.running.as_ref());
    // Our proxy takes a moment to notice a kube-proxy that has only just started.
    let process = || other_proxy::kube_proxy_process().map(OtherProxy::Process);
    if let Some(other_proxy) = context.other_proxy.clone().or_else(|| Some(process()?.to_string()))
    {
        fail(&other_proxy, "turn kube-proxy off on this node; docs/install.md says how");
    }
    if settings.from_file.is_some() {
        return;
    }
    // A Node stays Ready for most of a minute without its kubelet.
    let has_node = context.cluster.as_ref().is_some_and(|cluster| cluster.node().is_some());
    let lacks_kubelet = || tcp_listeners::read(&KUBELET_PORTS).is_ok_and(|it| it.is_empty());
    let down = kubelet_unit().await.and_then(|(unit, state)| match &*state {
        "active" if has_node && lacks_kubelet() => {
            Some((format!("{unit} runs, but its kubelet has not started"), unit))
        }
        "active" => None,
        "activating" => Some((format!("{unit} has not finished starting, or keeps failing"), unit)),
        _ => Some((format!("{unit} is not running; its state is {state}"), unit)),
    });
    if let Some((what, unit)) = &down {
        fail(what, &format!("journalctl -u {unit} -n 50"));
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
    report.awaits_kubelet = down.is_some();
}

/// The unit and its state. An active one comes first, since a failed one may be left from another
/// distribution.
async fn kubelet_unit() -> Option<(String, String)> {
    let arguments = [&["list-units", "--plain", "--no-legend"][..], &UNITS].concat();
    let listing = systemctl::run(&arguments).await.ok()?;
    // Each line starts with the unit, whether it is loaded, and whether it is active.
    let units = listing.lines().filter_map(|line| {
        let mut words = line.split_whitespace();
        Some((words.next()?.to_owned(), words.nth(1)?.to_owned()))
    });
    units.min_by_key(|(_, state)| state != "active")
}

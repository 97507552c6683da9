//! Whether full-sized packets reach other nodes. A tunnel over LTE often drops them without a word,
//! and then connections open, but every large reply times out.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use model::net::Family;
use model::{Locality, PortPlan};

use super::connection::TIMEOUT;
use super::{CheckContext, Report, pods};
use crate::host::ping::Pinger;
use crate::host::pod_namespaces::PodNamespace;

const MAX_NODES: usize = 3;
const SMALL: usize = 100;
/// A size counts as lost only if this many packets in a row are.
const ATTEMPTS: usize = 4;

enum Path {
    Fits,
    /// Packets of the first size are lost, and the second is the largest that arrives.
    Drops(usize, usize),
    Silent,
}

/// With a `service`, only the nodes of its endpoints are tried.
pub fn check(
    context: &CheckContext,
    service: Option<&str>,
    pods: &[PodNamespace],
    report: &mut Report,
) {
    let Some(cluster) = context.cluster.as_ref().filter(|_| !report.has_outage()) else { return };
    for (family, node_config) in context.node_configs.iter() {
        let is_wanted = |plan: &PortPlan| service.is_none_or(|name| *plan.service.name == *name);
        let mut by_node = BTreeMap::new();
        for plan in cluster.ports(node_config).filter(is_wanted) {
            let remote = plan
                .chosen(plan.service.internal_policy)
                .filter(|it| it.locality == Locality::Remote);
            for candidate in remote {
                let ip = by_node
                    .entry(candidate.endpoint.node.clone())
                    .or_insert(candidate.address.ip());
                // Pods may be reached through a tunnel that the nodes' own addresses are not.
                if context.pod_ranges().any(|range| range.contains(&candidate.address.ip())) {
                    *ip = candidate.address.ip();
                }
            }
        }
        let pod =
            pods.iter().find(|pod| pods::is_linked(pod) && family.first(&pod.ips()).is_some());
        check_paths(family, &Vec::from_iter(by_node.into_values().take(MAX_NODES)), pod, report);
    }
}

fn check_paths(
    family: Family,
    targets: &[IpAddr],
    pod: Option<&PodNamespace>,
    report: &mut Report,
) {
    let (mut is_tested, mut why) = (targets.is_empty(), "their pods answer no ping".to_owned());
    for to in targets {
        let open = || Pinger::to(*to);
        match pod.map_or_else(open, |pod| pod.enter(open)).and_then(measure) {
            Ok(Path::Fits) => is_tested = true,
            Ok(Path::Drops(sent, fits)) => {
                let from = if pod.is_some() { "a pod here" } else { "this node" };
                let problem = format!(
                    "packets of {sent} bytes between {from} and {to} are lost, and no router says so; the path's MTU is {fits}. Connections open, but large requests or replies time out"
                );
                return report.error(
                    "mtu",
                    problem,
                    format!(
                        "set the network plugin's MTU for pods to {fits}, or raise that of the link"
                    ),
                );
            }
            Ok(Path::Silent) => {}
            Err(error) => why = format!("no ping can be sent: {error}"),
        }
    }
    if !is_tested {
        report.untested.push(format!("the MTU of the {family} path to other nodes, because {why}"));
    }
}

fn measure(mut pinger: Pinger) -> io::Result<Path> {
    let mtu = pinger.mtu()?;
    let Some(round_trip) = (0..2).find_map(|_| pinger.ping(SMALL, TIMEOUT)) else {
        return Ok(Path::Silent);
    };
    let mut arrives =
        |bytes, attempts, timeout| (0..attempts).any(|_| pinger.ping(bytes, timeout).is_some());
    if arrives(mtu, ATTEMPTS, TIMEOUT / 2 + round_trip * 2) {
        return Ok(Path::Fits);
    }
    // The endpoint may have gone meanwhile.
    if !arrives(SMALL, 1, TIMEOUT) {
        return Ok(Path::Silent);
    }
    let (mut fits, mut lost) = (SMALL, mtu);
    while fits + 1 < lost {
        let size = fits.midpoint(lost);
        *(if arrives(size, 2, Duration::from_millis(100) + round_trip * 2) {
            &mut fits
        } else {
            &mut lost
        }) = size;
    }
    Ok(Path::Drops(mtu, fits))
}

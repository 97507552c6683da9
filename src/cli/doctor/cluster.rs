//! Checks of the way to the API server, the clock, the Node and the objects.

use std::time::Duration;

use super::{Findings, Patient, Severity};
use crate::api::client::Client;
use crate::api::kubeconfig::Location;
use crate::api::{Cause, Failure};
use crate::cli::situation::{Situation, Sourced};
use crate::clock;
use crate::control::{Origin, Reason};

/// 2025-01-01. A board without a battery boots long before that.
const EARLIEST_PLAUSIBLE_TIME: f64 = 1_735_689_600.0;
const TOLERATED_SKEW_SECONDS: f64 = 300.0;
const SET_CLOCK: &str = "timedatectl set-ntp true";

/// Reads the objects afresh, which also proves reach and permissions.
pub fn read_source(situation: &Situation, findings: &mut Findings) -> Option<Sourced> {
    if clock::now() < EARLIEST_PLAUSIBLE_TIME {
        findings.error(
            "clock",
            format!("the clock says {}, so no certificate is valid", clock::rfc3339(clock::now())),
            SET_CLOCK,
        );
    }
    let running = situation.running.as_ref();
    let sourced = situation.source().inspect_err(|failure| {
        // Rules that stand keep working through an outage.
        let has_objects = running.is_some_and(|report| report.origin != Origin::Nowhere);
        let severity = if has_objects && failure.cause != Cause::Refused {
            Severity::Warning
        } else {
            Severity::Error
        };
        findings.add(severity, "api", failure, fix_for(failure));
    });
    let sourced = sourced.ok()?;
    for (reason, message) in running.iter().flat_map(|report| &report.problems) {
        match reason {
            // Listing works, so this is about watching, or the proxy's own environment.
            Reason::SourceFailing => findings.warning(
                "api",
                message,
                "kubectl auth can-i watch services --kubeconfig KUBECONFIG",
            ),
            Reason::CredentialExpiring => findings.warning(
                "credential",
                message,
                "edge-kube-proxy-kubeconfig makes one that lasts",
            ),
            _ => {}
        }
    }
    let session =
        || Client::new(Location::of(&situation.settings)).session(Duration::from_secs(5)).ok();
    let server_time =
        situation.settings.from_file.is_none().then(|| session()?.server_time()).flatten();
    if let Some(skew) = server_time
        .map(|time| (time - clock::now()).abs())
        .filter(|skew| *skew > TOLERATED_SKEW_SECONDS)
    {
        findings.warning(
            "clock",
            format!("the clock is {} away from the API server's", clock::roughly(skew)),
            SET_CLOCK,
        );
    }
    Some(sourced)
}

fn fix_for(failure: &Failure) -> &'static str {
    match failure.cause {
        Cause::NoKubeconfig | Cause::BadFile => "name a good file in /etc/default/edge-kube-proxy",
        Cause::Refused => {
            "make a new kubeconfig with edge-kube-proxy-kubeconfig, which also binds the role"
        }
        Cause::OutOfDate => SET_CLOCK,
        Cause::Untrusted => "put the cluster's current CA and server name in the kubeconfig",
        Cause::Unreachable | Cause::Status(..) | Cause::BadReply => {
            "kubectl get --raw /readyz --kubeconfig KUBECONFIG"
        }
    }
}

pub fn check(patient: &Patient, findings: &mut Findings) {
    let (Some(cluster), settings) = (&patient.cluster, &patient.situation.settings) else { return };
    let name = &settings.node_name;
    match cluster.node() {
        None if settings.from_file.is_some() => {}
        None => {
            let problem =
                format!("there is no Node named {name:?}, so no endpoint counts as local");
            findings.warning(
                "node-name",
                problem,
                "set --hostname-override to the name in `kubectl get nodes`",
            );
        }
        Some(node) if node.addresses.is_empty() => {
            let problem = format!(
                "Node {name} has no address yet; ClusterIPs work, but `primary` node ports wait for it"
            );
            findings.warning(
                "node-address",
                problem,
                "check kubelet's --node-ip, or the cloud provider",
            );
        }
        Some(node)
            if !node
                .addresses
                .iter()
                .any(|ip| patient.sites.0.iter().any(|site| site.local_ips.contains(ip))) =>
        {
            let problem = format!(
                "Node {name} has the address {}, which no interface here has",
                node.addresses[0]
            );
            findings.warning(
                "node-address",
                problem,
                "check --hostname-override and kubelet's --node-ip",
            );
        }
        Some(_) => {}
    }
    for family in patient.families_in_use() {
        for (who, problem) in patient.sites[family].shortcomings(settings, cluster.node()) {
            findings.warning(
                "family",
                problem,
                format!(
                    "give the {who} {family}, or list the other family first in the Service range"
                ),
            );
        }
    }
    for (object, complaint) in cluster.complaints() {
        findings.warning("object", format!("{object}: {complaint}"), "mend or delete the object");
    }
}

//! Checks of the way to the API server, the clock, the Node and the objects.

use std::time::{Duration, Instant};

use control::{Origin, Reason};
use model::objects::Policy;
use model::source::{Cause, Failure, ROLE_FIX, ROLES_LOAD_WITHIN};
use model::{CLUSTER_CIDR_FIX, NODE_NAME_FIX};

use super::{Findings, Patient, Severity};
use crate::api::client::Client;
use crate::api::kubeconfig::Location;
use crate::cli::situation::{Situation, Sourced};
use crate::clock;

/// 2025-01-01. A board without a battery boots long before that.
const EARLIEST_PLAUSIBLE_TIME: f64 = 1_735_689_600.0;
const TOLERATED_SKEW_SECONDS: f64 = 300.0;
const SET_CLOCK: &str = "timedatectl set-ntp true";

pub struct Reading {
    pub objects: Option<Sourced>,
    pub has_failed: bool,
}

/// Reads the objects afresh, which also proves reach and permissions.
pub fn read_source(
    situation: &Situation,
    has_other_proxy: bool,
    findings: &mut Findings,
) -> Reading {
    if clock::now() < EARLIEST_PLAUSIBLE_TIME {
        let now = clock::rfc3339(clock::now());
        findings.danger(
            "clock",
            format!("the clock says {now}, so no certificate is valid"),
            SET_CLOCK,
        );
    }
    let running = situation.running.as_ref();
    // Rules that stand keep working through an outage, and so does another proxy.
    let is_served =
        has_other_proxy || running.is_some_and(|report| report.origin != Origin::Nowhere);
    let read = situation.has_own_source.then(|| read_patiently(situation)).transpose();
    let mut has_failed = read.is_err();
    if let Err(failure) = &read {
        let may_pass = is_served && !failure.cause.is_refusal();
        let severity = if may_pass { Severity::Warning } else { Severity::Danger };
        findings.add(severity, "api", failure, fix_for(failure));
    }
    for (reason, message) in running.iter().filter(|_| read.is_ok()).flat_map(|it| it.problems()) {
        match reason {
            // This is about watching, or the proxy's own environment.
            Reason::SourceFailing => {
                let severity = if is_served { Severity::Warning } else { Severity::Danger };
                findings.add(severity, "api", message, super::firewall::read_log(situation));
                has_failed |= !situation.has_own_source;
            }
            Reason::CredentialExpiring => findings.warning(
                "credential",
                message,
                "make a kubeconfig that lasts with edge-kube-proxy-kubeconfig",
            ),
            _ => {}
        }
    }
    let objects = read.ok().flatten();
    if objects.is_some() {
        compare_clocks(situation, findings);
    }
    Reading { objects, has_failed }
}

/// A server that has just started forbids everything for a moment.
fn read_patiently(situation: &Situation) -> Result<Sourced, Failure> {
    let deadline = Instant::now() + ROLES_LOAD_WITHIN;
    loop {
        match situation.source() {
            Err(failure) if failure.cause == Cause::Forbidden && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_secs(1));
            }
            outcome => return outcome,
        }
    }
}

fn compare_clocks(situation: &Situation, findings: &mut Findings) {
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
            format!("the clock is {} away from the API server's", model::roughly(skew)),
            SET_CLOCK,
        );
    }
}

fn fix_for(failure: &Failure) -> &'static str {
    match failure.cause {
        Cause::NoKubeconfig | Cause::BadFile => {
            "put a valid file there, or name another in /etc/default/edge-kube-proxy"
        }
        Cause::Refused => {
            "make a new kubeconfig with edge-kube-proxy-kubeconfig, which also binds the role"
        }
        Cause::Forbidden => ROLE_FIX,
        Cause::OutOfDate => SET_CLOCK,
        Cause::Untrusted => "put the cluster's current CA and server name in the kubeconfig",
        Cause::Unreachable | Cause::Status(..) | Cause::CutShort | Cause::BadReply => {
            "kubectl get --raw /readyz --kubeconfig KUBECONFIG"
        }
    }
}

pub fn check(patient: &Patient, findings: &mut Findings) {
    let (Some(cluster), settings) = (&patient.cluster, &patient.situation.settings) else { return };
    let name = &settings.node_name;
    let wrong_node = model::wrong_node(cluster, &patient.node_configs);
    let is_local = |policy| policy == Policy::Local;
    let has_local_services =
        cluster.services().any(|it| is_local(it.internal_policy) || is_local(it.external_policy));
    let is_here = |ip: &_| {
        patient.node_configs.0.iter().any(|node_config| node_config.local_ips.contains(ip))
    };
    match (cluster.node(), &wrong_node) {
        (_, Some(problem)) => {
            let severity = if has_local_services { Severity::Error } else { Severity::Danger };
            findings.add(severity, "node-address", problem, NODE_NAME_FIX);
        }
        (None, _) if settings.from_file.is_some() => {}
        (None, _) => {
            let problem = format!(
                "there is no Node named {name:?}, so Services with a Local traffic policy find no endpoint here"
            );
            let severity = if has_local_services { Severity::Error } else { Severity::Warning };
            findings.add(severity, "node-name", problem, NODE_NAME_FIX);
        }
        (Some(node), _) if node.addresses.is_empty() => {
            let problem = format!(
                "Node {name} has no address yet. ClusterIPs work, but with --nodeport-addresses=primary no node port does"
            );
            findings.warning(
                "node-address",
                problem,
                "check kubelet's --node-ip, or the cloud provider",
            );
        }
        (Some(node), _) if !node.addresses.iter().any(is_here) => {
            let problem = format!(
                "Node {name} has the address {}, which no interface here has",
                node.addresses[0]
            );
            findings.warning("node-address", problem, "check kubelet's --node-ip");
        }
        (Some(_), _) => {}
    }
    for node_config in patient.node_configs.0.iter().filter(|_| wrong_node.is_none()) {
        if let Some(problem) = model::wrong_cluster_cidr(cluster, node_config) {
            findings.warning("cluster-cidr", problem, CLUSTER_CIDR_FIX);
        }
    }
    for family in patient.families_in_use() {
        for (who, problem) in patient.node_configs[family].shortcomings(settings, cluster.node()) {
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

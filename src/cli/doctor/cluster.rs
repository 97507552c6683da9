//! Checks of the connection to the API server, the clock, the Node and the objects.

use std::time::{Duration, Instant};

use control::problems::DELETED_NODE_FIX;
use control::{Origin, Reason};
use model::objects::Policy;
use model::source::{Cause, Failure, ROLE_FIX, ROLES_LOAD_WITHIN};
use model::{CLUSTER_CIDR_FIX, NODE_NAME_FIX};

use super::{CheckContext, Report, Severity};
use crate::api::client::Client;
use crate::api::kubeconfig::Location;
use crate::cli::sources::{LoadedCluster, Sources};
use crate::clock;

/// 2025-01-01. A board without a clock battery boots with a much earlier date.
const EARLIEST_PLAUSIBLE_TIME: f64 = 1_735_689_600.0;
const TOLERATED_SKEW_SECONDS: f64 = 300.0;
const SET_CLOCK: &str = "timedatectl set-ntp true";

pub struct SourceResult {
    pub objects: Option<LoadedCluster>,
    pub has_failed: bool,
}

/// Lists the objects, which also shows that the API server is reachable and that we may read.
pub fn read_source(sources: &Sources, has_other_proxy: bool, report: &mut Report) -> SourceResult {
    if sources.settings.from_file.is_none() && clock::now() < EARLIEST_PLAUSIBLE_TIME {
        let now = clock::rfc3339(clock::now());
        let problem = format!("the clock says {now}, so no certificate is valid");
        report.latent_error("clock", problem, SET_CLOCK);
    }
    let running = sources.running.as_ref();
    // Installed rules keep working while the API server is down. Beside another proxy there are none,
    // and a takeover would have nothing current to make them from.
    let is_served =
        !has_other_proxy && running.is_some_and(|proxy| proxy.origin != Origin::Nowhere);
    let read = sources.has_own_source.then(|| read_with_retries(sources)).transpose();
    let mut has_failed = read.is_err();
    if let Err(failure) = &read {
        let may_pass = is_served && !failure.cause.is_refusal();
        let severity = if may_pass { Severity::Warning } else { Severity::LatentError };
        report.add(severity, "api", failure, fix_for(failure, sources));
    }
    for (reason, message) in running.iter().filter(|_| read.is_ok()).flat_map(|it| it.problems()) {
        match reason {
            // Our own list has worked, so the proxy fails at watching, or its environment differs.
            Reason::SourceFailing => {
                let severity = if is_served { Severity::Warning } else { Severity::LatentError };
                report.add(severity, "api", message, super::firewall::read_log(sources));
                has_failed |= !sources.has_own_source;
            }
            Reason::CredentialExpiring => {
                let fix = "make a kubeconfig that lasts with edge-kube-proxy-kubeconfig";
                report.warning("credential", message, fix);
            }
            _ => {}
        }
    }
    let objects = read.ok().flatten();
    if objects.is_some()
        && let Some(skew) = clock_skew(sources)
        && skew > TOLERATED_SKEW_SECONDS
    {
        let problem = format!("the clock is {} away from the API server's", model::roughly(skew));
        report.warning("clock", problem, SET_CLOCK);
    }
    SourceResult { objects, has_failed }
}

/// Retries for a while if access is forbidden, since an API server that has just started forbids
/// everything until it has loaded its roles.
fn read_with_retries(sources: &Sources) -> Result<LoadedCluster, Failure> {
    let deadline = Instant::now() + ROLES_LOAD_WITHIN;
    loop {
        match sources.source() {
            Err(failure) if failure.cause == Cause::Forbidden && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_secs(1));
            }
            outcome => return outcome,
        }
    }
}

/// By how many seconds our clock differs from the API server's, if there is a server.
fn clock_skew(Sources { settings, .. }: &Sources) -> Option<f64> {
    let client = settings.from_file.is_none().then(|| Client::new(Location::of(settings)))?;
    let server_time = client.session(Duration::from_secs(5)).ok()?.server_time()?;
    Some((server_time - clock::now()).abs())
}

/// Anyone may ask whether the server is ready, unless it has not loaded its roles yet.
fn is_server_ready(Sources { settings, .. }: &Sources) -> bool {
    let session = Client::new(Location::of(settings)).session(Duration::from_secs(5));
    session.and_then(|session| session.get("/readyz")).is_ok()
}

/// A command that asks the API server with the proxy's credentials.
fn kubectl(arguments: &str, Sources { settings, .. }: &Sources) -> String {
    match &settings.kubeconfig {
        Some(path) => format!("kubectl {arguments} --kubeconfig {}", path.display()),
        None => format!("kubectl {arguments}"),
    }
}

fn fix_for(failure: &Failure, sources: &Sources) -> String {
    let fix = match failure.cause {
        Cause::NoKubeconfig | Cause::BadFile => {
            "put a valid file there, or name another in /etc/default/edge-kube-proxy"
        }
        Cause::Refused => {
            "make a new kubeconfig with edge-kube-proxy-kubeconfig, which also binds the role"
        }
        Cause::Forbidden if is_server_ready(sources) => ROLE_FIX,
        Cause::Forbidden => "wait until the API server is ready; it forbids everything at first",
        Cause::OutOfDate => SET_CLOCK,
        Cause::Untrusted => "put the cluster's current CA and server name in the kubeconfig",
        Cause::Unreachable
        | Cause::Unanswered
        | Cause::Status(..)
        | Cause::Truncated
        | Cause::BadReply => return kubectl("get --raw /readyz", sources),
    };
    fix.into()
}

pub fn check(context: &CheckContext, report: &mut Report) {
    let (Some(cluster), settings) = (&context.cluster, &context.sources.settings) else { return };
    let name = &settings.node_name;
    let wrong_node = model::wrong_node(cluster, &context.node_configs);
    let is_local = |policy| policy == Policy::Local;
    let has_local_services =
        cluster.services().any(|it| is_local(it.internal_policy) || is_local(it.external_policy));
    let is_here = |ip: &_| context.node_configs.0.iter().any(|it| it.local_ips.contains(ip));
    let unread_node = cluster.node().is_none().then(|| format!("Node {name}"));
    let is_unread_node = |object: &String| unread_node.as_ref() == Some(object);
    match (cluster.node(), &wrong_node) {
        (_, Some(problem)) => {
            let severity = if has_local_services { Severity::Error } else { Severity::LatentError };
            report.add(severity, "node-address", problem, NODE_NAME_FIX);
        }
        (None, _) if settings.from_file.is_some() => {}
        (None, _) if cluster.warnings().any(|(object, _)| is_unread_node(&object)) => {}
        (None, _) => {
            let problem = format!(
                "there is no Node named {name:?}, so Services with a Local traffic policy find no endpoint here"
            );
            let severity = if has_local_services { Severity::Error } else { Severity::Warning };
            report.add(severity, "node-name", problem, NODE_NAME_FIX);
        }
        (Some(node), _) if node.is_deleted && settings.from_file.is_none() => {
            let problem = format!("Node {name} has been deleted. Services are served as before");
            report.warning("node-name", problem, DELETED_NODE_FIX);
        }
        (Some(node), _) if node.addresses.is_empty() => {
            let problem = format!(
                "Node {name} has no address yet. Until it has, --nodeport-addresses=primary means the interface of the default route"
            );
            let fix = "check kubelet's --node-ip, or the cloud provider";
            report.warning("node-address", problem, fix);
        }
        (Some(node), _) if !node.addresses.iter().any(is_here) => {
            let ip = node.addresses[0];
            let problem = format!("Node {name} has the address {ip}, which no interface here has");
            report.warning("node-address", problem, "check kubelet's --node-ip");
        }
        (Some(_), _) => {}
    }
    for node_config in context.node_configs.0.iter().filter(|_| wrong_node.is_none()) {
        if let Some(problem) = model::wrong_cluster_cidr(cluster, node_config) {
            report.warning("cluster-cidr", problem, CLUSTER_CIDR_FIX);
        }
    }
    for family in context.families_in_use() {
        let node_config = &context.node_configs[family];
        for (who, problem) in node_config.family_problems(settings, cluster.node()) {
            let fix = format!(
                "give the {who} {family}, or list the other family first in the Service range"
            );
            report.warning("family", problem, fix);
        }
    }
    for (object, warning) in cluster.warnings() {
        let fix = match is_unread_node(&object) && settings.from_file.is_none() {
            true => kubectl(&format!("get node {name}"), &context.sources),
            false => "mend or delete the object".into(),
        };
        report.warning("object", format!("{object}: {warning}"), fix);
    }
}

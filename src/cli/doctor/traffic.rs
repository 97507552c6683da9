//! Real packets to the API Service, to cluster DNS, and briefly to the others. Trying each endpoint, then the ClusterIP,
//! and then that from pods tells a fault of the proxy from one of the pod network or an endpoint.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use model::net::Protocol;
use model::{Candidate, Cluster, Locality, NodeConfig, PortPlan, Verdict};

use super::connection::{Connection, Request, describe_error};
use super::{CheckContext, Report, Severity, pods};
use crate::host::pod_namespaces::PodNamespace;

pub const MAX_ENDPOINTS_TRIED: usize = 100;
/// So many other Service ports are tried at once. The reason for a failure is sought only for a few.
const MAX_OTHER_PORTS: usize = 32;
const MAX_DIAGNOSED: usize = 3;
const API_SERVICE: &str = "default/kubernetes";
const DNS_SERVICES: [&str; 3] =
    ["kube-system/kube-dns", "kube-system/coredns", "kube-system/rke2-coredns-rke2-coredns"];

pub async fn check(
    context: &CheckContext,
    cluster: &Cluster,
    pods: &[PodNamespace],
    report: &mut Report,
) {
    for node_config in &context.node_configs.0 {
        let api = PortPlan::all(cluster, API_SERVICE, node_config).into_iter().next();
        let mut dns_ports =
            DNS_SERVICES.iter().flat_map(|name| PortPlan::all(cluster, name, node_config));
        let dns =
            dns_ports.find(|plan| plan.port.protocol == Protocol::Udp && plan.port.port == 53);
        let (mut reached, mut localities) = (Vec::new(), Vec::new());
        for (check, what, plan) in
            [("api-service", "the API Service", api), ("dns", "cluster DNS", dns)]
        {
            let Some(plan) = plan else { continue };
            // The other Services do not need the API server.
            let is_expected_to_fail = check == "api-service" && context.is_api_server_down;
            let worst = if is_expected_to_fail { Severity::Warning } else { Severity::Error };
            let Some(connection) = from_the_node(check, what, worst, &plan, report) else {
                continue;
            };
            report.has_connected = true;
            if check == "dns" {
                localities.extend(plan.chosen(plan.service.internal_policy).map(|it| it.locality));
                if let Some(remote) = to_remote_endpoint(&plan) {
                    reached.push((format!("an endpoint of {what}"), remote, true));
                }
            }
            reached.push((what.to_owned(), connection, true));
        }
        // If the API server and cluster DNS run on this node, they do not test the path to other
        // nodes, so other Services are tried too.
        if !pods.is_empty() && !localities.contains(&Locality::Remote) {
            reached.extend(other_remote_endpoint(cluster, node_config));
        }
        for (what, Connection { request, to, .. }, is_open_to_all) in reached {
            let mut outcomes = pods::try_from_some(pods, request, to);
            if outcomes.diagnose(&what, is_open_to_all, context, report).await {
                break;
            }
        }
        if !report.has_outage() {
            check_others(context, cluster, node_config, pods, report).await;
        }
    }
}

/// The TCP ports that have endpoints, but for the API Service.
fn other_ports<'a>(
    cluster: &'a Cluster,
    node_config: &'a NodeConfig,
) -> impl Iterator<Item = PortPlan<'a>> {
    cluster.ports(node_config).filter(|plan| {
        &*plan.service.name != API_SERVICE
            && plan.port.protocol == Protocol::Tcp
            && plan.chosen(plan.service.internal_policy).next().is_some()
    })
}

/// Tries each ClusterIP from the node, and then from one pod. Any Service may be guarded by a
/// NetworkPolicy, so a failure is an error only if a rule on this node is seen to cause it.
async fn check_others(
    context: &CheckContext,
    cluster: &Cluster,
    node_config: &NodeConfig,
    pods: &[PodNamespace],
    report: &mut Report,
) {
    let mut ports =
        other_ports(cluster, node_config).filter_map(|it| Some((it.name(), to_cluster_ip(&it)?)));
    let (names, from_node): (Vec<_>, Vec<_>) = ports.by_ref().take(MAX_OTHER_PORTS).unzip();
    if let rest @ 1.. = ports.count() {
        let family = node_config.family;
        report.leave_untested(format!(
            "{rest} more {family} ports of Services; `doctor --all` tries them"
        ));
    }
    let is_dropped = |plan: &PortPlan| plan.verdict(plan.service.internal_policy) == Verdict::Drop;
    if let Some(plan) = cluster.ports(node_config).find(is_dropped) {
        report.leave_untested(format!(
            "Services such as {}, which have internalTrafficPolicy Local and no endpoint on this node",
            plan.name()
        ));
    }
    let (mut unanswered, mut from_pod) = (Vec::new(), Vec::new());
    for ((name, connection), outcome) in
        names.iter().zip(&from_node).zip(Connection::attempt_all(&from_node))
    {
        report.has_connected |= outcome.is_ok();
        match outcome {
            Ok(()) => from_pod.extend(
                pods::connections(pods, connection.request, connection.to)
                    .next()
                    .map(|it| (name, it)),
            ),
            Err(_) => unanswered.push(name.as_str()),
        }
    }
    let outcomes = Connection::attempt_all(&Vec::from_iter(from_pod.iter().map(|(_, it)| *it)));
    let failed = from_pod.into_iter().zip(outcomes).filter(|(_, outcome)| outcome.is_err());
    for (index, ((name, Connection { request, to, .. }), _)) in failed.enumerate() {
        let mut outcomes =
            pods::try_from_some(if index < MAX_DIAGNOSED { pods } else { &[] }, request, to);
        if outcomes.diagnose(&format!("the Service {name}"), false, context, report).await {
            report.is_partial = true;
            return;
        }
        let is_explained =
            outcomes.all.iter().any(|(_, it)| it.is_ok()) || !outcomes.denied.is_empty();
        unanswered.extend((!is_explained).then_some(name.as_str()));
    }
    if !unanswered.is_empty() {
        let names = unanswered.join(", ");
        report.leave_untested(format!(
            "why {names} gave no answer in {}; `doctor NAMESPACE/NAME` finds that out",
            node_config.family
        ));
    }
}

fn to_cluster_ip(plan: &PortPlan) -> Option<Connection<'static>> {
    let to = SocketAddr::new(plan.cluster_ip, plan.port.port);
    Some(Connection { request: Request::for_port(plan.port)?, from: None, to })
}

/// A ClusterIP picks its endpoint by chance, so one on another node is first asked directly.
fn to_remote_endpoint(plan: &PortPlan) -> Option<Connection<'static>> {
    let mut endpoints = plan.chosen(plan.service.internal_policy).take(MAX_ENDPOINTS_TRIED);
    let to = endpoints.find(|it| it.locality == Locality::Remote)?.address;
    Some(Connection { to, ..to_cluster_ip(plan)? })
}

/// An endpoint on another node that this node reaches, of some other Service.
fn other_remote_endpoint(
    cluster: &Cluster,
    node_config: &NodeConfig,
) -> Option<(String, Connection<'static>, bool)> {
    let connections = other_ports(cluster, node_config).filter_map(|plan| {
        Some((
            format!("an endpoint of the Service {}", plan.service.name),
            to_remote_endpoint(&plan)?,
            false,
        ))
    });
    connections.take(MAX_DIAGNOSED).find(|(_, connection, _)| connection.attempt().is_ok())
}

/// Returns the connection to the ClusterIP, if that and every endpoint answer.
fn from_the_node(
    check: &'static str,
    what: &str,
    worst: Severity,
    plan: &PortPlan,
    report: &mut Report,
) -> Option<Connection<'static>> {
    let (frontend, explain) =
        (to_cluster_ip(plan)?, format!("edge-kube-proxy explain {}", plan.service.name));
    let candidates: Vec<_> =
        plan.chosen(plan.service.internal_policy).take(MAX_ENDPOINTS_TRIED).collect();
    if candidates.is_empty() {
        let problem =
            format!("{what} has no ready endpoint, so there is nothing for the proxy to send to");
        report.add(worst, check, problem, explain);
        return None;
    }
    let connections: Vec<_> =
        candidates.iter().map(|it| Connection { to: it.address, ..frontend }).collect();
    let outcomes = candidates.iter().zip(Connection::attempt_all(&connections));
    let failures: Vec<_> =
        outcomes.filter_map(|(it, outcome)| Some((*it, outcome.err()?))).collect();
    // Each of these endpoints gets its share, so even one that is dead fails requests.
    for (candidate, error) in &failures {
        let (problem, fix) = endpoint_fault(what, candidate, error);
        report.add(worst, check, problem, fix);
    }
    failures.is_empty().then_some(())?;
    let Err(error) = frontend.attempt() else { return Some(frontend) };
    report.error(check, frontend_fault(what, frontend.to, &error), explain);
    None
}

/// The problem and the fix, for an endpoint that was asked directly.
pub fn endpoint_fault(
    what: &str,
    candidate: &Candidate,
    error: &io::Error,
) -> (String, &'static str) {
    let (cause, fix) = match (error.kind(), candidate.locality) {
        (ErrorKind::ConnectionRefused, _) => {
            ("No program listens on that port", "read that endpoint's own logs")
        }
        (_, Locality::Remote) => (
            "This is a fault of the pod network or of that node, unless a NetworkPolicy keeps this node out",
            "check the network plugin on both nodes",
        ),
        _ => (
            "This is a fault of that endpoint or of the way to it",
            "check that endpoint, and then the network plugin",
        ),
    };
    let problem = format!(
        "the endpoint {} of {what} {}, even when asked directly, without the proxy. {cause}",
        candidate.address,
        describe_error(error)
    );
    (problem, fix)
}

pub fn frontend_fault(what: &str, address: SocketAddr, error: &io::Error) -> String {
    format!(
        "every endpoint of {what} answers, but its address {address} {}. This is a fault of the \
         proxy's rules or routes",
        describe_error(error)
    )
}

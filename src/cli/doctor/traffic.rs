//! Real packets to the API Service and to cluster DNS. Trying each endpoint, then the ClusterIP,
//! and then that from pods tells a fault of the proxy from one of the pod network or an endpoint.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use model::net::Protocol;
use model::{Candidate, Cluster, NodeConfig, Place, PortPlan};

use super::attempt::{Question, Trip, in_words};
use super::{Findings, Patient, Severity, pods};
use crate::host::pod_namespaces::PodNamespace;

const MAX_ENDPOINTS_TRIED: usize = 5;
const MAX_STAND_INS: usize = 3;
const API_SERVICE: &str = "default/kubernetes";
const DNS_SERVICES: [&str; 3] =
    ["kube-system/kube-dns", "kube-system/coredns", "kube-system/rke2-coredns-rke2-coredns"];

pub async fn check(
    patient: &Patient,
    cluster: &Cluster,
    pods: &[PodNamespace],
    findings: &mut Findings,
) {
    for node_config in &patient.node_configs.0 {
        let api = PortPlan::all(cluster, API_SERVICE, node_config).into_iter().next();
        let mut dns_ports =
            DNS_SERVICES.iter().flat_map(|name| PortPlan::all(cluster, name, node_config));
        let dns =
            dns_ports.find(|plan| plan.port.protocol == Protocol::Udp && plan.port.port == 53);
        let (mut reached, mut places) = (Vec::new(), Vec::new());
        for (check, what, plan) in
            [("api-service", "the API Service", api), ("dns", "cluster DNS", dns)]
        {
            let Some(plan) = plan else { continue };
            // The other Services do not need the API server.
            let is_excused = check == "api-service" && patient.is_api_server_away;
            let worst = if is_excused { Severity::Warning } else { Severity::Error };
            if let Some(trip) = from_the_node(check, what, worst, &plan, findings) {
                if check == "dns" {
                    places.extend(plan.chosen(plan.service.internal_policy).map(|it| it.place));
                    let remote = to_remote_endpoint(&plan);
                    reached
                        .extend(remote.map(|trip| (format!("an endpoint of {what}"), trip, true)));
                }
                reached.push((what.to_owned(), trip, true));
            }
        }
        // With the API server or cluster DNS on this very node, those say little of the way out.
        if !pods.is_empty() && places.is_empty() {
            reached.extend(stand_in(cluster, node_config, "the Service", to_cluster_ip));
        }
        if !pods.is_empty() && !places.contains(&Place::Remote) {
            reached.extend(stand_in(
                cluster,
                node_config,
                "an endpoint of the Service",
                to_remote_endpoint,
            ));
        }
        if reached.is_empty()
            && !pods.is_empty()
            && cluster.cluster_ips(node_config.family).next().is_some()
        {
            let why = "the node itself reached none to compare with";
            findings.untested.push(format!(
                "the way from pods to {} Services, because {why}",
                node_config.family
            ));
        }
        for (what, Trip { question, to, .. }, is_open_to_all) in reached {
            let outcomes = pods::try_from_some(pods, question, to);
            if outcomes.judge(&what, is_open_to_all, patient, findings).await {
                break;
            }
        }
    }
}

fn to_cluster_ip(plan: &PortPlan) -> Option<Trip<'static>> {
    let to = SocketAddr::new(plan.cluster_ip, plan.port.port);
    Some(Trip { question: Question::for_port(plan.port)?, from: None, to })
}

/// A ClusterIP picks its endpoint by chance, so one on another node is first asked directly.
fn to_remote_endpoint(plan: &PortPlan) -> Option<Trip<'static>> {
    let mut endpoints = plan.chosen(plan.service.internal_policy).take(MAX_ENDPOINTS_TRIED);
    Some(Trip {
        to: endpoints.find(|it| it.place == Place::Remote)?.address,
        ..to_cluster_ip(plan)?
    })
}

/// Some other TCP Service that this node reaches, and that is not served by the node itself.
fn stand_in(
    cluster: &Cluster,
    node_config: &NodeConfig,
    what: &str,
    trip: fn(&PortPlan) -> Option<Trip<'static>>,
) -> Option<(String, Trip<'static>, bool)> {
    let others = cluster.services().filter(|service| &*service.name != API_SERVICE);
    let plans = others
        .flat_map(|service| PortPlan::all(cluster, &service.name, node_config))
        .filter(|plan| {
            let mut endpoints = plan.chosen(plan.service.internal_policy);
            plan.port.protocol == Protocol::Tcp
                && endpoints.any(|it| !node_config.is_local(it.address.ip()))
        });
    let trips = plans
        .filter_map(|plan| Some((format!("{what} {}", plan.service.name), trip(&plan)?, false)));
    trips.take(MAX_STAND_INS).find(|(_, trip, _)| trip.take().is_ok())
}

/// Returns the trip to the ClusterIP, if that and every endpoint answer.
fn from_the_node(
    check: &'static str,
    what: &str,
    worst: Severity,
    plan: &PortPlan,
    findings: &mut Findings,
) -> Option<Trip<'static>> {
    let (front, explain) =
        (to_cluster_ip(plan)?, format!("edge-kube-proxy explain {}", plan.service.name));
    let candidates: Vec<_> =
        plan.chosen(plan.service.internal_policy).take(MAX_ENDPOINTS_TRIED).collect();
    if candidates.is_empty() {
        let problem =
            format!("{what} has no ready endpoint, so there is nothing for the proxy to send to");
        findings.warning(check, problem, explain);
        return None;
    }
    let trips: Vec<_> = candidates.iter().map(|it| Trip { to: it.address, ..front }).collect();
    let outcomes = candidates.iter().zip(Trip::take_all(&trips));
    let failures: Vec<_> =
        outcomes.filter_map(|(it, outcome)| Some((*it, outcome.err()?))).collect();
    let severity = if failures.len() == candidates.len() { worst } else { Severity::Warning };
    for (candidate, error) in &failures {
        let (problem, fix) = endpoint_fault(what, candidate, error);
        findings.add(severity, check, problem, fix);
    }
    failures.is_empty().then_some(())?;
    let Err(error) = front.take() else { return Some(front) };
    findings.error(check, front_fault(what, front.to, &error), explain);
    None
}

/// The problem and the fix, for an endpoint that was asked directly.
pub fn endpoint_fault(
    what: &str,
    candidate: &Candidate,
    error: &io::Error,
) -> (String, &'static str) {
    let (cause, fix) = match (error.kind(), candidate.place) {
        (ErrorKind::ConnectionRefused, _) => {
            ("No program listens on that port", "read that endpoint's own logs")
        }
        (_, Place::Remote) => (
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
        in_words(error)
    );
    (problem, fix)
}

pub fn front_fault(what: &str, address: SocketAddr, error: &io::Error) -> String {
    format!(
        "every endpoint of {what} answers, but its address {address} {}. This is a fault of the \
         proxy's rules or routes",
        in_words(error)
    )
}

//! `doctor NAMESPACE/NAME`: one Service, tried at each of its endpoints and addresses.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};

use model::net::Protocol;
use model::objects::{Policy, split_name};
use model::{Candidate, Cluster, NodePortsOn, PortPlan, Verdict};

use super::attempt::{Question, Trip, in_words};
use super::{Findings, Patient, Tried, pods, traffic};
use crate::host::pod_namespaces::PodNamespace;

const CHECK: &str = "service";
const MAX_ENDPOINTS_TRIED: usize = 100;

pub async fn check(
    name: &str,
    patient: &Patient,
    cluster: &Cluster,
    pods: &[PodNamespace],
    findings: &mut Findings,
) {
    let plans: Vec<_> = patient
        .node_configs
        .0
        .iter()
        .flat_map(|node_config| PortPlan::all(cluster, name, node_config))
        .collect();
    if plans.is_empty() {
        let problem =
            format!("there is no Service {name} with a ClusterIP for this proxy to serve");
        return findings.error(CHECK, problem, kubectl(name, "get service"));
    }
    for plan in &plans {
        let what = format!("the Service {} ({})", plan.name(), plan.port.protocol);
        let Some(question) = Question::for_port(plan.port) else {
            findings.untested.push(format!("{what}, because doctor does not speak SCTP"));
            continue;
        };
        let port = Port { plan, what, question, pods };
        let endpoints_answer = port.try_endpoints(findings);
        port.try_addresses(endpoints_answer, patient, findings).await;
    }
}

fn kubectl(service: &str, command: &str) -> String {
    let (namespace, name) = split_name(service);
    format!(
        "kubectl -n {} {command} {}",
        super::culprit::quoted(namespace),
        super::culprit::quoted(name)
    )
}

struct Port<'a> {
    plan: &'a PortPlan<'a>,
    what: String,
    question: Question,
    pods: &'a [PodNamespace],
}

impl Port<'_> {
    /// Records it, and returns the error if it shows a fault.
    fn note<'e>(
        &self,
        kind: &'static str,
        trip: Trip,
        outcome: &'e io::Result<()>,
        findings: &mut Findings,
    ) -> Option<&'e io::Error> {
        let fault = outcome.as_ref().err().filter(|error| !trip.is_inconclusive(error));
        findings.tried.push(Tried {
            from: trip.from.map_or("this node".into(), |pod| format!("pod {}", pod.ip)),
            kind,
            protocol: self.plan.port.protocol.to_string(),
            address: trip.to,
            ok: fault.is_none(),
            outcome: match (outcome, fault) {
                (Ok(()), _) => "answers".into(),
                (Err(_), None) => "is silent, as a UDP server may be".into(),
                (Err(_), Some(error)) => in_words(error),
            },
        });
        fault
    }

    /// True if there are endpoints, and none has failed.
    fn try_endpoints(&self, findings: &mut Findings) -> bool {
        let (Port { plan, what, .. }, name) = (self, &self.plan.service.name);
        let is_used =
            |it: &&Candidate| it.is_chosen(Policy::Cluster) || it.is_chosen(Policy::Local);
        let mut endpoints: Vec<_> = plan.candidates.iter().filter(is_used).collect();
        if endpoints.is_empty() {
            let why = match plan.candidates.len() {
                0 => {
                    "Either its selector matches no pod, or no container has a port with the name in its targetPort"
                }
                _ => "Its pods are not ready",
            };
            findings.error(
                CHECK,
                format!("{what} has no ready endpoint. {why}"),
                kubectl(name, "describe service"),
            );
            return false;
        }
        if endpoints.len() > MAX_ENDPOINTS_TRIED {
            let rest = endpoints.drain(MAX_ENDPOINTS_TRIED..).len();
            findings.untested.push(format!("{rest} more endpoints of {what}"));
        }
        let trip = |it: &&Candidate| Trip { question: self.question, from: None, to: it.address };
        let trips: Vec<_> = endpoints.iter().map(trip).collect();
        let outcomes = Trip::take_all(&trips);
        let faults: Vec<_> = (endpoints.iter().zip(&trips).zip(&outcomes))
            .filter_map(|((it, trip), outcome)| {
                Some((*it, self.note("endpoint", *trip, outcome, findings)?))
            })
            .collect();
        let refusals =
            faults.iter().filter(|(_, error)| error.kind() == ErrorKind::ConnectionRefused);
        if refusals.count() == endpoints.len() {
            let problem = format!(
                "no endpoint of {what} listens on port {}, so its targetPort is probably wrong{}",
                endpoints[0].address.port(),
                endpoints
                    .iter()
                    .find_map(|it| self.open_ports(it.address.ip()))
                    .unwrap_or(", unless a NetworkPolicy rejects this node".into())
            );
            findings.error("target-port", problem, kubectl(name, "edit service"));
        } else {
            for (candidate, error) in &faults {
                let (problem, fix) = traffic::endpoint_fault(what, candidate, error);
                findings.error(CHECK, problem, fix);
            }
        }
        faults.is_empty()
    }

    /// A sentence on where a pod of this node does listen.
    fn open_ports(&self, ip: IpAddr) -> Option<String> {
        let pod = self.pods.iter().find(|pod| pod.ips().contains(&ip))?;
        // The file, and the state of a socket that waits for clients.
        let (file, waiting) =
            if self.plan.port.protocol == Protocol::Tcp { ("tcp", "0A") } else { ("udp", "07") };
        let read =
            |suffix| std::fs::read_to_string(format!("/proc/thread-self/net/{file}{suffix}"));
        let sockets = pod.enter(|| Ok(read("")? + &read("6").unwrap_or_default())).ok()?;
        let place = |line: &str| {
            let [_, local, _, state, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
                return None;
            };
            let (address, port) = local.split_once(':').filter(|_| state == waiting)?;
            let is_loopback = ["0100007F", "00000000000000000000000001000000"].contains(&address);
            let port = u16::from_str_radix(port, 16).ok()?;
            Some(if is_loopback { format!("{port} (on localhost only)") } else { port.to_string() })
        };
        let ports: Vec<_> =
            sockets.lines().filter_map(place).collect::<BTreeSet<_>>().into_iter().collect();
        (!ports.is_empty()).then(|| format!(". The pod at {ip} listens on {}", ports.join(", ")))
    }

    async fn try_addresses(
        &self,
        endpoints_answer: bool,
        patient: &Patient,
        findings: &mut Findings,
    ) {
        let (Port { plan, what, question, .. }, mut is_explained) = (self, !endpoints_answer);
        let explain = format!("edge-kube-proxy explain {}", plan.service.name);
        for (kind, to) in self.addresses(findings) {
            let trip = Trip { question: *question, from: None, to };
            let outcome = trip.take();
            if let Some(error) = self.note(kind, trip, &outcome, findings) {
                let problem = match plan.verdict(plan.service.internal_policy) {
                    _ if !endpoints_answer => continue,
                    Verdict::Drop if to.ip() == plan.cluster_ip => format!(
                        "{what} has internalTrafficPolicy Local and no ready endpoint on this node, so connections from here are dropped"
                    ),
                    _ => traffic::front_fault(what, to, error),
                };
                findings.error(CHECK, problem, &explain);
                continue;
            }
            // Pods that cannot be told from outside clients get only this node's endpoints.
            let is_for_outsiders = to.ip() != plan.cluster_ip
                && plan.node_config.pods.is_none()
                && plan.verdict(plan.service.external_policy) == Verdict::Drop;
            if !is_for_outsiders {
                let outcomes = pods::try_from_some(self.pods, *question, to);
                for (trip, outcome) in &outcomes.0 {
                    self.note(kind, *trip, outcome, findings);
                }
                is_explained = is_explained || outcomes.judge(what, true, patient, findings).await;
            }
        }
    }

    fn addresses(&self, findings: &mut Findings) -> Vec<(&'static str, SocketAddr)> {
        let (plan, node_config) = (self.plan, self.plan.node_config);
        let at = |kind, ip| (kind, SocketAddr::new(ip, plan.port.port));
        let mut addresses = vec![at("ClusterIP", plan.cluster_ip)];
        let node_ip = match &node_config.node_ports_on {
            NodePortsOn::AnyLocalAddress => node_config.source_ip(),
            NodePortsOn::Only(ips) => ips.first().copied(),
        };
        addresses
            .extend(node_ip.zip(plan.port.node_port).map(|address| ("node port", address.into())));
        addresses.extend(plan.external_ips().map(|ip| at("external IP", ip)));
        for ip in plan.load_balancer_ips() {
            match plan.allowed_sources() {
                None => addresses.push(at("load balancer", ip)),
                Some(_) => findings.untested.push(format!(
                    "the load balancer {ip} of {}, because loadBalancerSourceRanges limits who may use it",
                    self.what
                )),
            }
        }
        addresses
    }
}

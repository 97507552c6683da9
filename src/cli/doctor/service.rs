//! `doctor NAMESPACE/NAME`: one Service, tried at each of its endpoints and addresses.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};

use model::net::Protocol;
use model::objects::{Policy, split_name};
use model::{Candidate, Cluster, NodePortsOn, PortPlan, Verdict};

use super::connection::{Connection, Request, describe_error};
use super::drop_rule::quoted;
use super::{CheckContext, Report, Tried, pods, traffic};
use crate::host::pod_namespaces::PodNamespace;
use crate::host::tcp_listeners::{self, LISTEN, UNCONNECTED};

const CHECK: &str = "service";
const MAX_ENDPOINTS_TRIED: usize = 100;

pub async fn check(
    name: &str,
    context: &CheckContext,
    cluster: &Cluster,
    pods: &[PodNamespace],
    report: &mut Report,
) {
    let ports = |node_config| PortPlan::all(cluster, name, node_config);
    let plans: Vec<_> = context.node_configs.0.iter().flat_map(ports).collect();
    if plans.is_empty() {
        let problem =
            format!("there is no Service {name} with a ClusterIP for this proxy to serve");
        return report.error(CHECK, problem, kubectl(name, "get service"));
    }
    for plan in &plans {
        let what = format!("the Service {} ({})", plan.name(), plan.port.protocol);
        let Some(request) = Request::for_port(plan.port) else {
            report.untested.push(format!("{what}, because doctor does not speak SCTP"));
            continue;
        };
        let port = Port { plan, what, request, pods };
        let endpoints_answer = port.try_endpoints(report);
        port.try_addresses(endpoints_answer, context, report).await;
    }
}

fn kubectl(service: &str, command: &str) -> String {
    let (namespace, name) = split_name(service);
    format!("kubectl -n {} {command} {}", quoted(namespace), quoted(name))
}

struct Port<'a> {
    plan: &'a PortPlan<'a>,
    what: String,
    request: Request,
    pods: &'a [PodNamespace],
}

impl Port<'_> {
    /// Records a connection in the report, and returns its error if that shows a fault.
    fn note<'e>(
        &self,
        kind: &'static str,
        connection: Connection,
        outcome: &'e io::Result<()>,
        report: &mut Report,
    ) -> Option<&'e io::Error> {
        let fault = outcome.as_ref().err().filter(|error| !connection.is_inconclusive(error));
        report.tried.push(Tried {
            from: connection.from.map_or("this node".into(), |pod| format!("pod {}", pod.ip)),
            kind,
            protocol: self.plan.port.protocol.to_string(),
            address: connection.to,
            ok: fault.is_none(),
            outcome: match (outcome, fault) {
                (Ok(()), _) => "answers".into(),
                (Err(_), None) => "is silent, as a UDP server may be".into(),
                (Err(_), Some(error)) => describe_error(error),
            },
        });
        fault
    }

    /// Connects to each endpoint. Returns true if there are endpoints, and none has failed.
    fn try_endpoints(&self, report: &mut Report) -> bool {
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
            let problem = format!("{what} has no ready endpoint. {why}");
            report.error(CHECK, problem, kubectl(name, "describe service"));
            return false;
        }
        if endpoints.len() > MAX_ENDPOINTS_TRIED {
            let rest = endpoints.drain(MAX_ENDPOINTS_TRIED..).len();
            report.untested.push(format!("{rest} more endpoints of {what}"));
        }
        let connection =
            |it: &&Candidate| Connection { request: self.request, from: None, to: it.address };
        let connections: Vec<_> = endpoints.iter().map(connection).collect();
        let outcomes = Connection::attempt_all(&connections);
        let faults: Vec<_> = (endpoints.iter().zip(&connections).zip(&outcomes))
            .filter_map(|((it, connection), outcome)| {
                Some((*it, self.note("endpoint", *connection, outcome, report)?))
            })
            .collect();
        let refusals =
            faults.iter().filter(|(_, error)| error.kind() == ErrorKind::ConnectionRefused);
        if refusals.count() == endpoints.len() {
            let open_ports = endpoints.iter().find_map(|it| self.open_ports(it.address.ip()));
            let problem = format!(
                "no endpoint of {what} listens on port {}, so its targetPort is probably wrong{}",
                endpoints[0].address.port(),
                open_ports.unwrap_or(", unless a NetworkPolicy rejects this node".into())
            );
            report.error("target-port", problem, kubectl(name, "edit service"));
        } else {
            for (candidate, error) in &faults {
                let (problem, fix) = traffic::endpoint_fault(what, candidate, error);
                report.error(CHECK, problem, fix);
            }
        }
        faults.is_empty()
    }

    /// A sentence that lists the ports on which a pod of this node does listen.
    fn open_ports(&self, ip: IpAddr) -> Option<String> {
        let pod = self.pods.iter().find(|pod| pod.ips().contains(&ip))?;
        // The file under `/proc/net`, and the state in which it shows a server's socket.
        let (file, waiting) = if self.plan.port.protocol == Protocol::Tcp {
            ("tcp", LISTEN)
        } else {
            ("udp", UNCONNECTED)
        };
        let read =
            |suffix| std::fs::read_to_string(format!("/proc/thread-self/net/{file}{suffix}"));
        let sockets = pod.enter(|| Ok(read("")? + &read("6").unwrap_or_default())).ok()?;
        let place = |line: &str| {
            let address = tcp_listeners::parse(line, waiting)?.address;
            let (is_loopback, port) = (address.ip().is_loopback(), address.port());
            Some(if is_loopback { format!("{port} (on localhost only)") } else { port.to_string() })
        };
        let ports = Vec::from_iter(BTreeSet::from_iter(sockets.lines().filter_map(place)));
        (!ports.is_empty()).then(|| format!(". The pod at {ip} listens on {}", ports.join(", ")))
    }

    async fn try_addresses(
        &self,
        endpoints_answer: bool,
        context: &CheckContext,
        report: &mut Report,
    ) {
        let (Port { plan, what, request, .. }, mut is_explained) = (self, !endpoints_answer);
        let explain = format!("edge-kube-proxy explain {}", plan.service.name);
        for (kind, to) in self.addresses(report) {
            let connection = Connection { request: *request, from: None, to };
            let outcome = connection.attempt();
            if let Some(error) = self.note(kind, connection, &outcome, report) {
                let problem = match plan.verdict(plan.service.internal_policy) {
                    _ if !endpoints_answer => continue,
                    Verdict::Drop if to.ip() == plan.cluster_ip => format!(
                        "{what} has internalTrafficPolicy Local and no ready endpoint on this node, so connections from here are dropped"
                    ),
                    _ => traffic::frontend_fault(what, to, error),
                };
                report.error(CHECK, problem, &explain);
                continue;
            }
            // Where pods cannot be told from outside clients, policy Local drops their connections
            // too if this node has no endpoint.
            let is_for_outsiders = to.ip() != plan.cluster_ip
                && plan.node_config.pods.is_none()
                && plan.verdict(plan.service.external_policy) == Verdict::Drop;
            if !is_for_outsiders {
                let outcomes = pods::try_from_some(self.pods, *request, to);
                for (connection, outcome) in &outcomes.0 {
                    self.note(kind, *connection, outcome, report);
                }
                is_explained = is_explained || outcomes.diagnose(what, true, context, report).await;
            }
        }
    }

    fn addresses(&self, report: &mut Report) -> Vec<(&'static str, SocketAddr)> {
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
                Some(_) => report.untested.push(format!(
                    "the load balancer {ip} of {}, because loadBalancerSourceRanges limits who may use it",
                    self.what
                )),
            }
        }
        addresses
    }
}

//! `doctor NAMESPACE/NAME` and `doctor --all`: Services, tried at each of their endpoints and addresses.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};

use model::net::{PerFamily, Protocol};
use model::objects::{Policy, split_name};
use model::{Candidate, Cluster, NodeConfig, NodePortsOn, PortPlan, Verdict};

use super::connection::{Connection, Request, describe_error};
use super::drop_rule::quoted;
use super::pods::{self, Outcomes};
use super::traffic::{self, MAX_ENDPOINTS_TRIED};
use super::{CheckContext, Report, Tried};
use crate::cli::terminal;
use crate::host::pod_namespaces::PodNamespace;
use crate::host::tcp_listeners::{self, LISTEN, UNCONNECTED};
use crate::threads;

const CHECK: &str = "service";
const SERVICES_AT_ONCE: usize = 4;

pub async fn check(
    name: &str,
    context: &CheckContext,
    cluster: &Cluster,
    pods: &[PodNamespace],
    report: &mut Report,
) {
    let ports = Port::try_all_of(name, &context.node_configs, cluster, pods);
    if ports.is_empty() {
        let problem =
            format!("there is no Service {name} with a ClusterIP for this proxy to serve");
        return report.error(CHECK, problem, kubectl(name, "get service"));
    }
    judge(name, ports, context, report).await;
}

fn warn_of_local_policy(name: &str, ports: &[Port], report: &mut Report) {
    let drops = |port: &&Port| {
        port.plan.is_external()
            && port.plan.verdict(port.plan.service.external_policy) == Verdict::Drop
    };
    if let Some(Port { plan, .. }) = ports.iter().find(drops) {
        let check = plan.service.health_check_port.map_or(String::new(), |port| {
            format!(
                ". Only a load balancer that heeds the health check on port {port} keeps them away"
            )
        });
        let problem = format!(
            "the Service {name} has externalTrafficPolicy Local and no ready endpoint on this node, so outside clients that come here time out{check}"
        );
        report.warning(
            "local-policy",
            problem,
            "send outside clients only to nodes with its pods, or use the policy Cluster",
        );
    }
}

pub async fn check_all(
    context: &CheckContext,
    cluster: &Cluster,
    pods: &[PodNamespace],
    report: &mut Report,
) {
    let (names, node_configs) =
        (Vec::from_iter(cluster.services().map(|it| &*it.name)), &context.node_configs);
    for (turn, some) in names.chunks(SERVICES_AT_ONCE).enumerate() {
        terminal::show_progress(&format!(
            "Tried {} of {} Services",
            turn * SERVICES_AT_ONCE,
            names.len()
        ));
        let tried =
            threads::each_at_once(some, |name| Port::try_all_of(name, node_configs, cluster, pods));
        for (name, ports) in some.iter().zip(tried) {
            judge(name, ports, context, report).await;
        }
    }
    terminal::show_progress("");
}

async fn judge(name: &str, ports: Vec<Port<'_>>, context: &CheckContext, report: &mut Report) {
    let first = report.tried.len();
    report.service = Some(name.into());
    warn_of_local_policy(name, &ports, report);
    for mut port in ports {
        port.untested.drain(..).for_each(|what| report.leave_untested(what));
        if Request::for_port(port.plan.port).is_some() {
            let endpoints_answer = port.judge_endpoints(report);
            port.judge_addresses(endpoints_answer, context, report).await;
        }
    }
    if let Some(Tried { from, address, outcome, .. }) =
        report.tried[first..].iter().find(|it| !it.ok)
        && !report.has_outage()
    {
        let problem = format!(
            "from {from}, the address {address} of the Service {name} {outcome}, although it answers others"
        );
        report.error(CHECK, problem, "check that pod's routes and NetworkPolicies");
    }
    report.service = None;
}

fn kubectl(service: &str, command: &str) -> String {
    let (namespace, name) = split_name(service);
    format!("kubectl -n {} {command} {}", quoted(namespace), quoted(name))
}

type Attempt<'a> = (Connection<'a>, io::Result<()>);

/// One port of a Service, and how the connections to it went.
struct Port<'a> {
    plan: PortPlan<'a>,
    what: String,
    pods: &'a [PodNamespace],
    endpoints: Vec<Attempt<'a>>,
    /// Each address's kind, and the attempts from this node and from pods.
    addresses: Vec<(&'static str, Attempt<'a>, Outcomes<'a>)>,
    untested: Vec<String>,
}

impl<'a> Port<'a> {
    /// Makes all connections, which takes seconds if any fails.
    fn try_all_of(
        service: &str,
        node_configs: &'a PerFamily<NodeConfig>,
        cluster: &'a Cluster,
        pods: &'a [PodNamespace],
    ) -> Vec<Port<'a>> {
        let plans = node_configs.0.iter().flat_map(|it| PortPlan::all(cluster, service, it));
        let port = |plan: PortPlan<'a>| {
            let what = format!("the Service {} ({})", plan.name(), plan.port.protocol);
            let (endpoints, addresses, untested) = Default::default();
            let mut port = Port { plan, what, pods, endpoints, addresses, untested };
            match Request::for_port(port.plan.port) {
                Some(request) => port.connect(request),
                None => {
                    port.untested.push(format!("{}, because doctor does not speak SCTP", port.what))
                }
            }
            port
        };
        plans.map(port).collect()
    }

    fn used_endpoints(&self) -> impl Iterator<Item = &Candidate<'a>> {
        self.plan
            .candidates
            .iter()
            .filter(|it| it.is_chosen(Policy::Cluster) || it.is_chosen(Policy::Local))
    }

    fn connect(&mut self, request: Request) {
        let (kinds, addresses): (Vec<_>, Vec<_>) = self.list_addresses().into_iter().unzip();
        if let Some(rest @ 1..) = self.used_endpoints().count().checked_sub(MAX_ENDPOINTS_TRIED) {
            self.untested.push(format!("{rest} more endpoints of {}", self.what));
        }
        let endpoints = self.used_endpoints().take(MAX_ENDPOINTS_TRIED).map(|it| it.address);
        let all = Vec::from_iter(addresses.into_iter().chain(endpoints).map(|to| Connection {
            request,
            from: None,
            to,
        }));
        let mut attempts = all.iter().copied().zip(Connection::attempt_all(&all));
        let plan = &self.plan;
        for (kind, (connection, outcome)) in kinds.into_iter().zip(attempts.by_ref()) {
            // Where pods cannot be told from outside clients, policy Local drops their connections
            // too if this node has no endpoint.
            let is_for_outsiders = connection.to.ip() != plan.cluster_ip
                && plan.node_config.pods.is_none()
                && plan.verdict(plan.service.external_policy) == Verdict::Drop;
            let has_failed = outcome.as_ref().is_err_and(|it| !connection.is_inconclusive(it));
            let pods = if has_failed || is_for_outsiders { &[] } else { self.pods };
            self.addresses.push((
                kind,
                (connection, outcome),
                pods::try_from_some(pods, request, connection.to),
            ));
        }
        self.endpoints = attempts.collect();
    }

    /// Records a connection in the report, and returns its error if that shows a fault.
    fn note<'e>(
        &self,
        kind: &'static str,
        connection: Connection,
        outcome: &'e io::Result<()>,
        report: &mut Report,
    ) -> Option<&'e io::Error> {
        let fault = outcome.as_ref().err().filter(|error| !connection.is_inconclusive(error));
        report.has_connected |= outcome.is_ok() && kind != "endpoint";
        report.tried.push(Tried {
            service: self.plan.service.name.to_string(),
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

    /// Returns true if there are endpoints, and none has failed.
    fn judge_endpoints(&self, report: &mut Report) -> bool {
        let (Port { plan, what, .. }, name) = (self, &self.plan.service.name);
        let endpoints = Vec::from_iter(self.used_endpoints().take(MAX_ENDPOINTS_TRIED));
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
        let faults: Vec<_> = (endpoints.iter().zip(&self.endpoints))
            .filter_map(|(it, (connection, outcome))| {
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

    async fn judge_addresses(
        &mut self,
        endpoints_answer: bool,
        context: &CheckContext,
        report: &mut Report,
    ) {
        let addresses = std::mem::take(&mut self.addresses);
        let (Port { plan, what, .. }, mut is_explained) = (&*self, !endpoints_answer);
        let explain = format!("edge-kube-proxy explain {}", plan.service.name);
        for (kind, (connection, outcome), mut from_pods) in addresses {
            let to = connection.to;
            if let Some(error) = self.note(kind, connection, &outcome, report) {
                let problem = match plan.verdict(plan.service.internal_policy) {
                    _ if !endpoints_answer => continue,
                    Verdict::Drop if to.ip() == plan.cluster_ip => format!(
                        "{what} has internalTrafficPolicy Local and no ready endpoint on this node, so connections from here are dropped"
                    ),
                    _ => traffic::frontend_fault(what, to, error),
                };
                report.error(CHECK, problem, &explain);
            }
            is_explained = is_explained || from_pods.diagnose(what, true, context, report).await;
            let is_denied =
                |it: &Connection| it.from.is_some_and(|pod| from_pods.denied.contains(&pod.ip));
            for (connection, outcome) in from_pods.all.iter().filter(|(it, _)| !is_denied(it)) {
                self.note(kind, *connection, outcome, report);
            }
        }
    }

    fn list_addresses(&mut self) -> Vec<(&'static str, SocketAddr)> {
        let (plan, node_config) = (&self.plan, self.plan.node_config);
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
                Some(_) => self.untested.push(format!(
                    "the load balancer {ip} of {}, because loadBalancerSourceRanges limits who may use it",
                    self.what
                )),
            }
        }
        addresses
    }
}

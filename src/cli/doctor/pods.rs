//! Checks the path from pods to a Service. It differs from the node's, since their packets are
//! forwarded.

use std::io;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use model::Sort;
use model::net::Family;

use super::connection::{self, Connection, Pod, Request};
use super::drop_rule::quoted;
use super::{CheckContext, Report, Severity, tracing};
use crate::host::pod_namespaces::{self, PodNamespace};

/// Several pods are tried, since a NetworkPolicy may cut off any one of them.
const MAX_PODS_TRIED: usize = 4;
const CHECK: &str = "pod-path";

/// Finds this node's pods. Other containers have veth pairs too, so a pod is recognised by its
/// address, or by the name that the container runtime gives its namespace.
pub fn find(context: &CheckContext, report: &mut Report) -> Vec<PodNamespace> {
    let mut ranges: Vec<IpNet> = context.pod_ranges().collect();
    if let Some(cluster) = &context.cluster {
        let endpoints = |node_config| model::local_pod_ips(cluster, node_config);
        ranges.extend(context.node_configs.0.iter().flat_map(endpoints).map(IpNet::from));
    }
    let is_pod = |it: &PodNamespace| {
        it.path.to_string_lossy().starts_with("/run/netns/cni-")
            || it.addresses.iter().any(|net| ranges.iter().any(|range| range.contains(&net.addr())))
    };
    let pods = pod_namespaces::find().map(|all| Vec::from_iter(all.into_iter().filter(is_pod)));
    let why = match pods {
        Ok(pods) if !pods.is_empty() => return pods,
        _ if crate::host::is_in_pod() => {
            "doctor cannot enter other pods from inside one; run it on the node".into()
        }
        Ok(_) => "no pod's network namespace was found under /run/netns or /proc".into(),
        Err(error) => format!("doctor cannot enter a pod's network namespace: {error}"),
    };
    report.untested.push(format!("the way from pods to Services, because {why}"));
    Vec::new()
}

/// Reports the bridges and veths of pods that are down. This sends no packet.
pub fn check_links(pods: &[PodNamespace], report: &mut Report) {
    let mut bridges: Vec<_> =
        pods.iter().flat_map(|pod| &pod.bridge).filter(|it| !it.is_up).collect();
    bridges.order_by_key(|bridge| bridge.index);
    bridges.dedup_by_key(|bridge| bridge.index);
    for bridge in bridges {
        let problem =
            format!("the link {} is down, so the pods on that bridge reach nothing", bridge.name);
        report.error(CHECK, problem, format!("ip link set {} up", quoted(&bridge.name)));
    }
    for pod in pods {
        let (link, prefix) = match (pod.port.is_up, pod.inner_link.is_up) {
            (true, true) => continue,
            (false, _) => (&pod.port, String::new()),
            (true, false) => {
                (&pod.inner_link, format!("nsenter --net={} ", quoted(&pod.path.to_string_lossy())))
            }
        };
        let Some(ip) = pod.addresses.first().map(IpNet::addr) else { continue };
        let problem = format!("the link {} is down, so the pod at {ip} reaches nothing", link.name);
        let severity = if pods.iter().any(is_linked) { Severity::Warning } else { Severity::Error };
        let fix = format!("{prefix}ip link set {} up", quoted(&link.name));
        report.add(severity, CHECK, problem, fix);
    }
}

pub fn is_linked(pod: &PodNamespace) -> bool {
    pod.port.is_up && pod.inner_link.is_up && pod.bridge.as_ref().is_none_or(|bridge| bridge.is_up)
}

/// The results of connections from several pods to one address.
#[derive(Default)]
pub struct Outcomes<'a> {
    pub all: Vec<(Connection<'a>, io::Result<()>)>,
    /// The pods that [`Outcomes::diagnose`] has found a NetworkPolicy to deny.
    pub denied: Vec<IpAddr>,
}

/// A connection from each of the pods that could make one.
pub fn connections(
    pods: &[PodNamespace],
    request: Request,
    to: SocketAddr,
) -> impl Iterator<Item = Connection<'_>> {
    let connection = move |pod_namespace| {
        let ip = Family::of(to.ip()).first(&PodNamespace::ips(pod_namespace))?;
        Some(Connection { request, from: Some(Pod { pod_namespace, ip }), to })
    };
    pods.iter().filter(|pod| is_linked(pod)).filter_map(connection)
}

pub fn try_from_some(pods: &[PodNamespace], request: Request, to: SocketAddr) -> Outcomes<'_> {
    let some = Vec::from_iter(connections(pods, request, to).take(MAX_PODS_TRIED));
    let all = some.iter().copied().zip(Connection::attempt_all(&some)).collect();
    Outcomes { all, denied: Vec::new() }
}

impl Outcomes<'_> {
    /// Reports why pods fail at an address that the node itself reaches, and returns whether it has
    /// reported anything. Unless `is_open_to_all`, a failure counts only if a rule on this node is
    /// seen to cause it.
    pub async fn diagnose(
        &mut self,
        what: &str,
        is_open_to_all: bool,
        context: &CheckContext,
        report: &mut Report,
    ) -> bool {
        let is_reached = self.all.iter().any(|(_, outcome)| outcome.is_ok());
        let (mut unexplained, mut denied) = (None, Vec::new());
        for (connection, outcome) in &self.all {
            let (Err(error), Some(Pod { ip, pod_namespace })) = (outcome, connection.from) else {
                continue;
            };
            let to = connection.to;
            let failure = format!("the pod at {ip} cannot reach {what} at {to}");
            match tracing::find_drop_rule(&context.firewall.iptables.0, *connection).await {
                Some(drop_rule) if drop_rule.is_network_policy() => {
                    self.denied.push(ip);
                    denied.push(drop_rule);
                }
                Some(drop_rule) => {
                    let severity = if is_reached { Severity::Warning } else { Severity::Error };
                    let ranges = context.ranges_to_admit(Family::of(ip), Some(pod_namespace));
                    let fix = match drop_rule.is_ours() {
                        true => {
                            format!("check --cluster-cidr, and see: edge-kube-proxy explain {to}")
                        }
                        false => drop_rule.fix(&ranges),
                    };
                    let problem = format!("{failure}: {drop_rule} drops its packets");
                    report.add(severity, CHECK, problem, fix);
                    return true;
                }
                None if connection.is_inconclusive(error) => {}
                None => unexplained = Some((failure, connection::describe_error(error))),
            }
        }
        if let Some(drop_rule) = denied.first().filter(|_| denied.len() == self.all.len()) {
            let why =
                format!("a NetworkPolicy denies it to every pod that was tried, by {drop_rule}");
            report.leave_untested(format!("the way from pods to {what}, because {why}"));
        }
        // A cause that has been found already, such as forwarding being off, needs no second finding.
        let Some((failure, outcome)) =
            unexplained.filter(|_| is_open_to_all && !is_reached && !report.has_outage())
        else {
            return false;
        };
        let problem = format!(
            "{failure}, although this node can: it {outcome}. No firewall rule on this node was seen \
             to drop the packets, so they or their replies are probably lost in the pod network"
        );
        let fix =
            "check the pod's routes, and that other nodes route or masquerade the pods' addresses";
        report.error(CHECK, problem, fix);
        true
    }
}

//! Real packets to the API Service and to cluster DNS. Trying the ClusterIP and then each
//! endpoint tells a fault of the proxy from one of the pod network or of the endpoint.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use super::{Findings, Patient};
use crate::model::{Place, PortPlan};
use crate::net::{Family, Protocol};

const TIMEOUT: Duration = Duration::from_secs(1);
const MAX_ENDPOINTS_TRIED: usize = 5;
const DNS_SERVICES: [&str; 3] =
    ["kube-system/kube-dns", "kube-system/coredns", "kube-system/rke2-coredns-rke2-coredns"];
/// Asks for the A record of `kubernetes.default.svc.cluster.local`. Any answer will do.
const DNS_QUERY: &[u8] =
    b"ek\x01\0\0\x01\0\0\0\0\0\0\x0akubernetes\x07default\x03svc\x07cluster\x05local\0\0\x01\0\x01";

pub fn check(patient: &Patient, findings: &mut Findings) {
    let Some(cluster) = &patient.cluster else { return };
    for site in &patient.sites.0 {
        if let Some(plan) = PortPlan::all(cluster, "default/kubernetes", site).first() {
            judge("api-service", "the API Service", plan, connect, findings);
        }
        let mut dns_ports = DNS_SERVICES.iter().flat_map(|name| PortPlan::all(cluster, name, site));
        if let Some(plan) =
            dns_ports.find(|plan| plan.port.protocol == Protocol::Udp && plan.port.port == 53)
        {
            judge("dns", "cluster DNS", &plan, query, findings);
        }
    }
}

fn judge(
    check: &'static str,
    what: &str,
    plan: &PortPlan,
    attempt: fn(SocketAddr) -> io::Result<()>,
    findings: &mut Findings,
) {
    let (front, service) = (SocketAddr::new(plan.cluster_ip, plan.port.port), &plan.service.name);
    let explain = format!("edge-kube-proxy explain {service}");
    let candidates: Vec<_> =
        plan.chosen(plan.service.internal_policy).take(MAX_ENDPOINTS_TRIED).collect();
    if candidates.is_empty() {
        return findings.warning(
            check,
            format!("{what} has no ready endpoint; the proxy is not at fault"),
            explain,
        );
    }
    // One lost packet is no finding.
    let try_twice = |address| attempt(address).or_else(|_| attempt(address));
    let failures: Vec<_> =
        candidates.iter().filter_map(|b| Some((b, try_twice(b.address).err()?))).collect();
    for (candidate, error) in &failures {
        let (culprit, fix) = match (error.kind(), candidate.place) {
            (ErrorKind::ConnectionRefused, _) => {
                ("nothing listens there", "check that endpoint's own logs")
            }
            (_, Place::Remote) => (
                "a fault of the pod network or of that node",
                "check the network plugin on both nodes",
            ),
            _ => (
                "a fault of that endpoint or of the way to it",
                "check that endpoint, then the network plugin",
            ),
        };
        let problem = format!(
            "{what} does not answer at its endpoint {} ({error}): {culprit}, not of the proxy",
            candidate.address
        );
        if failures.len() == candidates.len() {
            findings.error(check, problem, fix)
        } else {
            findings.warning(check, problem, fix)
        }
    }
    if let Some(Err(error)) = failures.is_empty().then(|| try_twice(front)) {
        let problem = format!(
            "{what} answers at every endpoint, but not at {front} ({error}): a fault of the proxy's rules or routes"
        );
        findings.error(check, problem, explain);
    }
}

fn connect(address: SocketAddr) -> io::Result<()> {
    TcpStream::connect_timeout(&address, TIMEOUT).map(drop)
}

fn query(address: SocketAddr) -> io::Result<()> {
    let socket = UdpSocket::bind((Family::of(address.ip()).unspecified(), 0))?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.connect(address)?;
    socket.send(DNS_QUERY)?;
    match socket.recv(&mut [0; 512]) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Err(ErrorKind::TimedOut.into()),
        answer => answer.map(drop),
    }
}

//! `doctor` finds out why Services fail on this node. It changes nothing.

mod baseline;
mod cluster;
mod connection;
mod drop_rule;
mod failover;
mod firewall;
mod gate;
mod host;
mod mtu;
mod pods;
mod report;
mod service;
mod switch;
mod tracing;
mod traffic;

use std::time::{Duration, Instant};

use ipnet::IpNet;
use model::net::{Family, PerFamily};
use model::{Cluster, NodeConfig};

use super::sources::Sources;
use super::{Error, inspection, subject, terminal};
use crate::config::Values;
use crate::dataplane::HostFirewall;
use crate::dataplane::iptables::system::Loading;
use crate::host::addresses;
use crate::host::pod_namespaces::PodNamespace;
use crate::status::other_proxy;
use baseline::Baseline;
use report::{Report, Severity, Tried};

/// What the checks look at.
struct CheckContext {
    sources: Sources,
    /// `None` if no source of objects could be read.
    cluster: Option<Cluster>,
    node_configs: PerFamily<NodeConfig>,
    firewall: HostFirewall,
    /// A description of the other proxy that serves this node, if there is one.
    other_proxy: Option<String>,
    is_api_server_down: bool,
}

impl CheckContext {
    /// The families that have Services, or IPv4 if no Service is known.
    fn families_in_use(&self) -> impl Iterator<Item = Family> {
        let has_services =
            |family| self.cluster.as_ref().is_some_and(|c| c.cluster_ips(family).next().is_some());
        Family::BOTH
            .into_iter()
            .filter(move |f| has_services(*f) || (*f == Family::V4 && !has_services(Family::V6)))
    }

    /// The cluster's pod ranges first, and then this node's.
    fn pod_ranges(&self) -> impl Iterator<Item = IpNet> {
        let of_node =
            self.cluster.iter().filter_map(Cluster::node).flat_map(|node| &node.pod_cidrs);
        self.sources.settings.traffic.cluster_cidrs.iter().chain(of_node).copied()
    }

    /// The pod ranges for a suggested firewall command: that of `family`, and then that of the
    /// other family if it is known. Given a pod, only ranges that contain it are used, since
    /// `--cluster-cidr` may be wrong.
    fn ranges_to_admit(&self, family: Family, pod: Option<&PodNamespace>) -> Vec<String> {
        let own_subnets = || pod.iter().flat_map(|pod| &pod.addresses).map(IpNet::trunc);
        let holds_pod =
            |net: &IpNet| pod.is_none_or(|pod| pod.ips().iter().any(|ip| net.contains(ip)));
        let range = |family: Family| {
            self.pod_ranges()
                .chain(own_subnets())
                .find(|net| family.holds(net.addr()) && holds_pod(net))
        };
        let families = [family, family.pick(Family::V6, Family::V4)];
        families.into_iter().map_while(range).map(|net| net.to_string()).collect()
    }
}

pub async fn run(mut service: Option<String>, flags: &Values) -> Result<(), Error> {
    if service.is_some() && flags.switch("all") {
        return Err(Error::Usage("give either --all or the name of a Service".into()));
    }
    let baseline = flags.path("baseline").map(|path| Baseline::read(&path)).transpose()?;
    let deadline = Instant::now() + flags.duration("wait");
    let mut may_start_kube_proxy = !flags.duration("wait").is_zero() && gate::is_kube_proxy_on();
    let (report, provenance) = loop {
        let (report, provenance) = run_checks(&mut service, baseline.as_ref(), flags).await?;
        may_start_kube_proxy |= report.awaits_kubelet;
        if !report.has_error() && std::mem::take(&mut may_start_kube_proxy) {
            tokio::time::sleep(gate::KUBE_PROXY_START).await;
            continue;
        }
        if !report.has_error() || Instant::now() >= deadline {
            break (report, provenance);
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    };
    match flags.switch("json") {
        true => terminal::print_json(&report.json(&provenance))?,
        false => terminal::print(&report.text(&provenance, service.as_deref()))?,
    }
    if report.has_error() { Err(Error::Verdict) } else { Ok(()) }
}

/// A bare name in `service` gets its namespace.
async fn run_checks(
    service: &mut Option<String>,
    baseline: Option<&Baseline>,
    flags: &Values,
) -> Result<(Report, String), Error> {
    let (mut report, mut sources) = (Report::default(), Sources::find(flags)?);
    while sources.running.as_ref().is_some_and(|proxy| proxy.is_starting) {
        tokio::time::sleep(Duration::from_millis(200)).await;
        sources = Sources::find(flags)?;
    }
    let other_proxy = find_other_proxy(&sources).await;
    let listed = cluster::read_source(&sources, other_proxy.is_some(), &mut report);
    let (cluster, from) =
        sources.take_running_cluster().or(listed.objects).or_else(|| sources.snapshot()).unzip();
    let provenance = format!(
        "Node {}. Settings from {}; objects from {}.",
        sources.settings.node_name,
        sources.settings_from,
        from.as_deref().unwrap_or("nowhere"),
    );
    let host = addresses::read().unwrap_or_default();
    let no_cluster = Cluster::default();
    let known = cluster.as_ref().unwrap_or(&no_cluster);
    let node_configs =
        PerFamily::new(|family| NodeConfig::new(family, &sources.settings, known, &host));
    if let Some(name) = service {
        *name = match <[String; 1]>::try_from(subject::services_named(name, known)) {
            Ok([only]) => only,
            Err(all) => return Err(Error::Usage(format!("name one of {}", all.join(", ")))),
        };
    }
    let service = service.as_deref();
    let firewall = inspection::open(&sources.settings, Loading::Never);
    let is_api_server_down = listed.has_failed;
    let context =
        CheckContext { sources, cluster, node_configs, firewall, other_proxy, is_api_server_down };

    // The checks for causes run first, so that causes are listed before their symptoms.
    firewall::check(&context, &mut report).await;
    host::check(&context, &mut report);
    cluster::check(&context, &mut report);
    switch::check(&context, &host, &mut report).await;
    failover::check(&context, service, &mut report);
    let pods = pods::find(&context, &mut report);
    pods::check_links(&pods, &mut report);
    match (&context.cluster, service) {
        (Some(cluster), None) if flags.switch("all") => {
            service::check_all(&context, cluster, &pods, &mut report).await;
        }
        (Some(cluster), None) => traffic::check(&context, cluster, &pods, &mut report).await,
        (Some(cluster), Some(name)) => {
            service::check(name, &context, cluster, &pods, &mut report).await;
        }
        (None, None) => report.untested.push("connections, because no Service is known".into()),
        (None, Some(name)) => {
            let problem =
                format!("the Service {name} cannot be tested, because no Service is known");
            report.latent_error("service", problem, "mend the way to the API server first");
        }
    }
    mtu::check(&context, service, &pods, &mut report);
    if let Some(baseline) = baseline {
        baseline.excuse(&mut report);
    }
    if !flags.duration("wait").is_zero() {
        gate::check(&context, &mut report).await;
    }
    // The rules of an earlier run may pass every check while the proxy has none of its own in force.
    if context.sources.running.as_ref().is_some_and(|it| it.is_unhealthy) && !report.has_error() {
        let fix = firewall::read_log(&context.sources);
        report.latent_error("rules", "the proxy's rules are not in force", fix);
    }
    Ok((report, provenance))
}

async fn find_other_proxy(sources: &Sources) -> Option<String> {
    let Some(proxy) = &sources.running else {
        let other_proxy = other_proxy::find(&sources.settings).await.ok().flatten();
        return other_proxy.map(|other_proxy| other_proxy.to_string());
    };
    proxy.standby.clone()
}

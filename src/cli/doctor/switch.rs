//! Beside a running kube-proxy: what would be served differently once we take over.

use model::net::Family;
use model::objects::Service;
use model::{Cluster, Host, NodeConfig};

use super::{CheckContext, Report, Severity};
use crate::cli::environment;
use crate::config::Config;
use crate::status::other_proxy;

const CHECK: &str = "switch";
const MAX_NAMED: usize = 10;

/// A flag, how much a difference in it matters, and whether two configs differ in its effect.
type Comparison = (&'static str, Severity, fn(&NodeConfig, &NodeConfig) -> bool);

#[rustfmt::skip]
const COMPARED: [Comparison; 7] = [
    ("hostname-override", Severity::LatentError, |a, b| a.node_name != b.node_name),
    ("masquerade-all", Severity::LatentError, |a, b| a.masquerade_all != b.masquerade_all),
    ("cluster-cidr", Severity::LatentError, |a, b| a.pods != b.pods),
    ("nodeport-addresses", Severity::LatentError, |a, b| a.node_ports_on != b.node_ports_on),
    ("iptables-localhost-nodeports", Severity::LatentError, |a, b| {
        a.node_ports_on == b.node_ports_on && a.localhost_node_ports != b.localhost_node_ports
    }),
    ("feature-gates", Severity::LatentError, |a, b| {
        (a.serves_external_ips, a.follows_node_hints) != (b.serves_external_ips, b.follows_node_hints)
    }),
    ("iptables-masquerade-bit", Severity::Warning, |a, b| a.masquerade_mark != b.masquerade_mark),
];

pub async fn check(context: &CheckContext, host: &Host, report: &mut Report) {
    let (ours, no_cluster) = (&context.sources.settings, Cluster::default());
    if context.other_proxy.is_none() {
        return;
    }
    let cluster = context.cluster.as_ref().unwrap_or(&no_cluster);
    name_changed_services(context, cluster, report);
    let theirs =
        other_proxy::configz(ours).await.map(|values| Config::new(values?, &mut Vec::new()));
    let mut theirs = match theirs {
        Some(Ok(theirs)) => theirs,
        outcome => {
            let why = outcome
                .and_then(Result::err)
                .map_or("does not answer".into(), |it| format!("cannot be read: {it}"));
            return report.untested.push(format!(
                "whether our settings are kube-proxy's, because its /configz {why}"
            ));
        }
    };
    // Without this flag kube-proxy goes by its own host name, which we cannot see.
    if !theirs.values.is_given("hostname-override") {
        theirs.settings.node_name = ours.node_name.clone();
    }
    let their_config = |family| NodeConfig::new(family, &theirs, cluster, host);
    report.has_kube_proxys_settings = true;
    for (flag, severity, differs) in COMPARED {
        if context.families_in_use().any(|it| differs(&context.node_configs[it], &their_config(it)))
        {
            report.has_kube_proxys_settings = false;
            let detects_alike = ours.traffic.pod_detection == theirs.traffic.pod_detection;
            let flag =
                if flag == "cluster-cidr" && !detects_alike { "detect-local-mode" } else { flag };
            let [our_flag, their_flag] = [ours, &theirs].map(|config| with_value(config, flag));
            let problem = format!(
                "kube-proxy runs with {their_flag} and edge-kube-proxy with {our_flag}, so a switch would change what is served"
            );
            report.add(
                severity,
                CHECK,
                problem,
                format!("give edge-kube-proxy {their_flag}, in {} or its pod", environment::PATH),
            );
        }
    }
}

fn with_value(config: &Config, flag: &str) -> String {
    let value = match config.values.text(flag) {
        _ if flag == "hostname-override" => &config.node_name,
        "" if flag == "nodeport-addresses" => {
            if config.prefers_native {
                "primary"
            } else {
                "all"
            }
        }
        value => value,
    };
    format!("--{flag}={value}")
}

/// These are the differences in `docs/differences.md` that depend on a Service.
fn name_changed_services(context: &CheckContext, cluster: &Cluster, report: &mut Report) {
    let mut name = |is_changed: &dyn Fn(&Service) -> bool, change: &str| {
        let mut changed = cluster.services().filter(|it| is_changed(it)).map(|it| &*it.name);
        let named = Vec::from_iter(changed.by_ref().take(MAX_NAMED)).join(", ");
        let more = Some(changed.count())
            .filter(|count| *count > 0)
            .map(|count| format!(" and {count} more"));
        if !named.is_empty() {
            let problem = format!("after a switch, {change}: {named}{}", more.unwrap_or_default());
            report.warning(
                CHECK,
                problem,
                "check that this is wanted; docs/differences.md lists all differences",
            );
        }
    };
    let has_closed_address = |service: &Service| {
        let is_closed = |ranges: &[_], ip| Family::of(ip).ranges(ranges).next().is_none();
        service
            .source_ranges
            .iter()
            .any(|it| service.load_balancer_ips.iter().any(|ip| is_closed(it, *ip)))
    };
    name(
        &has_closed_address,
        "a load-balancer address is closed where loadBalancerSourceRanges has no range of its IP family",
    );
    name(
        &|it| it.is_labelled_headless,
        "Services with a ClusterIP are served despite the label service.kubernetes.io/headless",
    );
    let addresses = &context.sources.settings.traffic.node_port_addresses;
    let loses_node_ports = |service: &Service| {
        let lacks_address = |ip: &_| context.node_configs[Family::of(*ip)].node_ip.is_none();
        addresses.primary
            && addresses.ranges.is_empty()
            && cluster.node().is_some_and(|node| !node.addresses.is_empty())
            && service.ports.iter().any(|port| port.node_port.is_some())
            && service.cluster_ips.iter().any(lacks_address)
    };
    name(
        &loses_node_ports,
        "node ports are closed in the IP family in which the Node has no address",
    );
}

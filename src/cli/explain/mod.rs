//! `explain`: where a connection goes, and why. It reads the model that the rules come from.

mod counters;
mod explanation;
mod output;

use std::net::SocketAddr;

use model::firewall::Context;
use model::net::{Family, PerFamily};
use model::{Cluster, NodePortsOn, PortPlan};
use rules::iptables::{Planner, ServiceRules, Table};
use rules::nftables::{NftSyntax, TablePlanner};

use super::Error;
use super::render::is_in_use;
use super::sources::Sources;
use super::subject::{self, Subject};
use super::terminal::{self, Colour, Tree, paint};
use crate::config::Values;
use counters::PacketCounts;
use explanation::{Explanation, Live};

pub async fn run(target: &str, flags: &Values) -> Result<(), Error> {
    let mut sources = Sources::find(flags)?;
    let (Subject { cluster, contexts, is_native }, from) = Subject::find(&mut sources, flags)?;
    let is_preview = subject::is_preview(flags);
    let (settings, running) = (&sources.settings, sources.running.as_ref().filter(|_| !is_preview));
    let names = subject::services_named(target.split(':').next().unwrap_or(target), &cluster);
    // Services share the native rules, so there is no packet count for a single Service.
    let counters = match is_preview || is_native {
        true => None,
        false => {
            PacketCounts::read(settings, running.and_then(|proxy| proxy.engine?.backend())).await
        }
    };

    let (mut explanations, live) =
        (Vec::new(), Live { counters: counters.as_ref(), proxy: running });
    for context in &contexts.0 {
        let plans = cluster.ports(&context.node_config);
        for plan in plans.filter(|plan| matches_target(target, &names, context, plan)) {
            explanations.push(Explanation::new(context, &plan, is_native, live));
        }
    }
    let chains = match explanations.is_empty() {
        true if is_native => native_chains(target, &contexts, &cluster),
        true if target.starts_with("KUBE-") => shared_chains(target, &contexts, &cluster),
        _ => Vec::new(),
    };
    if explanations.is_empty() && chains.is_empty() {
        return Err(not_found(target, &cluster, &from));
    }
    if flags.switch("json") {
        let chain = |tree: &Tree| serde_json::json!({"chain": tree.0, "rules": tree.1.iter().map(|rule| &rule.0).collect::<Vec<_>>()});
        let chains: Vec<_> = chains.iter().map(chain).collect();
        return terminal::print_json(
            &serde_json::json!({"target": target, "source": from, "ports": explanations, "chains": chains}),
        );
    }
    let trees: Vec<String> =
        explanations.iter().map(output::tree).chain(chains).map(|tree| tree.draw()).collect();
    let provenance = format!("Objects from {from}; settings from {}.", sources.settings_from);
    terminal::print(&format!("{}\n{}\n", trees.join("\n"), paint(Colour::Dim, &provenance)))
}

/// `names` are the Services that the target could name.
fn matches_target(target: &str, names: &[String], context: &Context, plan: &PortPlan) -> bool {
    if let Some(Ok(port)) = target.strip_prefix(':').map(str::parse) {
        return plan.port.node_port == Some(port);
    }
    let mut endpoints = plan.candidates.iter().map(|candidate| candidate.address);
    if let Ok(address) = target.parse::<SocketAddr>() {
        let (ip, node_config) = (address.ip(), &context.node_config);
        let has_node_ports = match &node_config.node_ports_on {
            _ if ip.is_loopback() => context.serves_localhost(),
            NodePortsOn::AnyLocalAddress => {
                node_config.is_local(ip) || node_config.node_ip == Some(ip)
            }
            NodePortsOn::Only(ips) => ips.contains(&ip),
        };
        let is_node_port = node_config.family.holds(ip)
            && has_node_ports
            && plan.port.node_port == Some(address.port());
        return is_node_port
            || (plan.port.port == address.port() && has_ip(plan, ip))
            || endpoints.any(|it| it == address);
    }
    if let Some(ip) = model::net::parse_ip(target) {
        return has_ip(plan, ip) || endpoints.any(|it| it.ip() == ip);
    }
    if target.starts_with("KUBE-") {
        let picker = rules::iptables::chains_of(plan, model::objects::Policy::Cluster).0;
        let service_rules = ServiceRules::new(context, std::slice::from_ref(plan));
        return picker.to_string() == target
            || service_rules.own_chains().any(|chain| chain.to_string() == target);
    }
    let port = target.split_once(':').map(|(_, port)| port);
    names.iter().any(|name| *plan.service.name == **name)
        && port.is_none_or(|it| *plan.port.name == *it)
}

fn has_ip(plan: &PortPlan, ip: std::net::IpAddr) -> bool {
    plan.cluster_ip == ip || plan.outer_ips().any(|outer| outer == ip)
}

fn native_chains(target: &str, contexts: &PerFamily<Context>, cluster: &Cluster) -> Vec<Tree> {
    let tree = |(family, context): (Family, &Context)| {
        let planner = TablePlanner::of(context, cluster);
        let line = |rule| Tree::leaf(paint(Colour::Plain, &NftSyntax(family, rule).to_string()));
        let rules = planner.chains().get(target)?.rules.iter();
        Some(Tree(format!("{target} ({family})"), rules.map(line).collect()))
    };
    contexts.iter().filter(|(family, _)| is_in_use(*family, cluster)).filter_map(tree).collect()
}

/// The rules of a chain that belongs to no one Service, such as a branch of a tree.
fn shared_chains(target: &str, contexts: &PerFamily<Context>, cluster: &Cluster) -> Vec<Tree> {
    let mut trees = Vec::new();
    for (family, context) in contexts.iter().filter(|(family, _)| is_in_use(*family, cluster)) {
        let mut planner = Planner::of(context.clone(), cluster);
        planner.take_edits();
        let owner = |wanted: &rules::iptables::Rule| {
            let mut services = planner.services().iter();
            services
                .find(|(_, service_rules)| service_rules.rules().any(|(_, _, rule)| rule == wanted))
                .map(|(name, _)| name)
        };
        for table in Table::BOTH {
            for (chain, rules) in
                planner.ruleset().chains(table).filter(|(chain, _)| chain.to_string() == target)
            {
                let line = |rule| {
                    let note = owner(rule).map_or(String::new(), |name| format!("  # {name}"));
                    Tree::leaf(paint(Colour::Plain, format!("{rule}{note}").trim_start()))
                };
                let title = format!("{chain} ({family} {})", table.name());
                trees.push(Tree(title, rules.iter().map(line).collect()));
            }
        }
    }
    trees
}

fn not_found(target: &str, cluster: &Cluster, from: &str) -> Error {
    let warning = cluster.warnings().find(|(object, _)| *object == format!("Service {target}"));
    let why = warning.map_or(
        "Headless and ExternalName Services are not proxied, nor are those labelled service.kubernetes.io/service-proxy-name".into(),
        |(_, text)| format!("It is {text}"),
    );
    Error::Failed(format!(
        "no proxied Service, address or chain matches {target:?} (objects from {from}). {why}"
    ))
}

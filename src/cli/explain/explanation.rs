//! The explanation of one Service port. The field names are those of `--json`.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use model::failover::Fact;
use model::firewall::Context;
use model::kernel::Feature;
use model::net::{Family, Protocol};
use model::objects::Policy;
use model::{Candidate, Clients, Frontend, Locality, Pods, PortPlan, Standing, Verdict};
use rules::{iptables, nftables};
use serde::Serialize;

use super::counters::PacketCounts;
use crate::clock;
use crate::status::socket::ProxyState;

#[derive(Serialize)]
pub struct Explanation {
    pub service: String,
    pub port: String,
    pub protocol: Protocol,
    pub family: Family,
    pub addresses: Vec<Address>,
    pub pools: Vec<EndpointGroup>,
    pub affinity_seconds: Option<u32>,
    pub fallbacks: Vec<String>,
}

#[derive(Serialize)]
pub struct Address {
    pub kind: &'static str,
    pub address: String,
    /// The traffic policy whose endpoints serve this address.
    pub policy: Policy,
    pub masquerade: String,
    pub allowed_sources: Option<Vec<ipnet::IpNet>>,
}

/// The endpoints under one traffic policy.
#[derive(Serialize)]
pub struct EndpointGroup {
    pub policy: Policy,
    pub chain: String,
    /// `served`, `rejected` or `dropped`.
    pub verdict: &'static str,
    pub endpoints: Vec<EndpointShare>,
}

#[derive(Serialize)]
pub struct EndpointShare {
    pub address: SocketAddr,
    pub node: Option<String>,
    pub local: bool,
    pub share: f64,
    pub left_out: Option<&'static str>,
    pub packets: Option<u64>,
    pub failover: Option<FailoverNote>,
}

/// What failover has to say about an endpoint.
#[derive(Serialize)]
pub struct FailoverNote {
    /// `left_out`, `held`, `reassigned`, `moved` or `unprobeable`.
    pub state: &'static str,
    pub why: &'static str,
    pub since: Option<String>,
}

/// What is known of the running proxy and its rules. It has nothing for a preview.
#[derive(Clone, Copy)]
pub struct Live<'a> {
    pub counters: Option<&'a PacketCounts>,
    pub proxy: Option<&'a ProxyState>,
}

impl Explanation {
    pub fn new(context: &Context, plan: &PortPlan, is_native: bool, live: Live) -> Explanation {
        let service = plan.service;
        let policy_rules =
            if plan.is_external() { plan.external_policy_rules() } else { Vec::new() };
        let in_use = |policy: &Policy| {
            service.internal_policy == *policy
                || policy_rules.iter().any(|one| one.policy == *policy)
        };
        let policies = [Policy::Cluster, Policy::Local].into_iter().filter(in_use);
        let mut pools: Vec<EndpointGroup> =
            policies.map(|policy| group(context, plan, policy, live)).collect();
        for group in pools.iter_mut().filter(|_| is_native) {
            let leads_there = |at: &Frontend| {
                plan.policy_rules_at(*at).iter().any(|one| one.policy == group.policy)
            };
            let frontends = plan.frontends().filter(leads_there);
            let chains = frontends.map(|at| nftables::chain_at(context, plan, at));
            group.chain = Vec::from_iter(BTreeSet::from_iter(chains)).join(", ");
        }
        let matters = |feature: &Feature| match feature {
            // Without a nat table, no other feature was probed. Without an essential feature, the
            // optional ones do not matter.
            _ if !context.has(Feature::NatTable) => *feature == Feature::NatTable,
            _ if !context.capabilities.can_serve() => feature.is_essential(),
            Feature::Recent => service.affinity_seconds.is_some(),
            Feature::Statistic => {
                let by_address =
                    service.affinity_seconds.is_some() && !context.has(Feature::Recent);
                plan.chosen(Policy::Cluster).count() > 1 && !by_address
            }
            Feature::Reject => plan.verdict(Policy::Cluster) == Verdict::Reject,
            Feature::Sctp => plan.port.protocol == Protocol::Sctp,
            Feature::AddrType => plan.is_external(),
            Feature::ConntrackNetlink => plan.port.protocol == Protocol::Udp,
            Feature::BridgeNetfilter => !context.node_config.unfiltered_bridges.is_empty(),
            Feature::Comment | Feature::RandomFully | Feature::ConntrackEvents => false,
            _ => true,
        };
        let fallback = |feature: Feature| {
            format!("the kernel feature `{}` is missing; {}", feature.name(), feature.effect())
        };
        Explanation {
            service: service.name.to_string(),
            port: plan.port.name.to_string(),
            protocol: plan.port.protocol,
            family: context.node_config.family,
            addresses: addresses(context, plan),
            pools,
            affinity_seconds: service.affinity_seconds,
            fallbacks: context.capabilities.missing().filter(matters).map(fallback).collect(),
        }
    }
}

fn addresses(context: &Context, plan: &PortPlan) -> Vec<Address> {
    let describe = |masqueraded: Option<Clients>| match (masqueraded, context.masquerading_pods()) {
        (Some(Clients::All), _) => "always".into(),
        (Some(Clients::ThisNode), _) => "only from this node".into(),
        (Some(Clients::Pods), _) => "only from pods".into(),
        (Some(Clients::NotPods), Some(Pods::Source(range))) => format!("unless from {range}"),
        (Some(Clients::NotPods), Some(Pods::Interface(name))) => {
            format!("unless from interface {name}")
        }
        (Some(Clients::NotPods), None) | (None, _) => "only from an endpoint to itself".into(),
    };
    let masqueraded =
        plan.external_policy_rules().into_iter().find(|policy_rule| policy_rule.is_masqueraded);
    let external = |kind, address| Address {
        kind,
        address,
        policy: plan.service.external_policy,
        masquerade: describe(masqueraded.map(|policy_rule| policy_rule.clients)),
        allowed_sources: None,
    };
    let at = |ip| SocketAddr::new(ip, plan.port.port).to_string();
    let cluster_ip = Address {
        policy: plan.service.internal_policy,
        masquerade: describe(plan.masqueraded_at_cluster_ip()),
        ..external("ClusterIP", at(plan.cluster_ip))
    };
    let balancer = |ip| Address {
        allowed_sources: plan.allowed_sources(),
        ..external("LoadBalancer", at(ip))
    };
    [cluster_ip]
        .into_iter()
        .chain(plan.port.node_port.map(|port| external("NodePort", format!(":{port}"))))
        .chain(plan.external_ips().map(|ip| external("ExternalIP", at(ip))))
        .chain(plan.load_balancer_ips().map(balancer))
        .collect()
}

fn group(context: &Context, plan: &PortPlan, policy: Policy, live: Live) -> EndpointGroup {
    let chosen: Vec<SocketAddr> = plan.chosen(policy).map(|candidate| candidate.address).collect();
    let shares = iptables::shares(context, plan, &chosen);
    let (chain, endpoint_chain) = iptables::chains_of(plan, policy);
    let holders = iptables::holders(context, plan, chain, &chosen);
    let endpoints = plan.candidates.iter().map(|candidate| {
        let index = chosen.binary_search(&candidate.address).ok();
        let holder = index.map_or(chain, |index| holders[index]);
        let targets =
            [endpoint_chain(candidate.address).to_string(), candidate.address.to_string()];
        EndpointShare {
            address: candidate.address,
            node: candidate.endpoint.node.as_deref().map(String::from),
            local: candidate.locality == Locality::Local,
            share: index.map_or(0.0, |index| shares[index]),
            left_out: candidate.exclusion_reason(policy),
            failover: live.proxy.and_then(|proxy| failover_note(candidate, proxy)),
            packets: live.counters.and_then(|counters| {
                counters.packets(context.node_config.family, holder.to_string(), targets)
            }),
        }
    });
    let verdict = match context.feasible(plan.verdict(policy)) {
        Verdict::Serve => "served",
        Verdict::Reject => "rejected",
        Verdict::Drop => "dropped",
    };
    EndpointGroup { policy, chain: chain.to_string(), verdict, endpoints: endpoints.collect() }
}

fn failover_note(candidate: &Candidate, proxy: &ProxyState) -> Option<FailoverNote> {
    let (Standing { symptom, is_held, is_reassigned, is_new_address }, port) =
        (candidate.standing, candidate.address.port());
    let since = |is_it: &dyn Fn(&Fact) -> bool| {
        let about = proxy.findings.iter().filter(|it| it.finding.ip == candidate.endpoint.ip);
        about.filter(|it| is_it(&it.finding.fact)).map(|it| clock::rfc3339(it.since)).next()
    };
    let (state, why, since) = match symptom {
        _ if is_reassigned => {
            ("reassigned", "another pod has its address", since(&|it| *it == Fact::Reassigned))
        }
        Some(symptom) => {
            ("left_out", symptom.describe(), since(&|it| *it == Fact::LeftOut(port, symptom)))
        }
        _ if is_new_address => {
            let moved = Fact::Moved(port, candidate.address.ip());
            ("moved", "its pod has this new address", since(&|it| *it == moved))
        }
        _ if is_held => {
            let why = "held, because it became unready during an outage";
            ("held", why, since(&|it| matches!(it, Fact::Held(_))))
        }
        _ if proxy.unprobeable.contains(&candidate.address) => {
            ("unprobeable", "it has never answered a probe from this node", None)
        }
        _ => return None,
    };
    Some(FailoverNote { state, why, since })
}

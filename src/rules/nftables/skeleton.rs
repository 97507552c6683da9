//! The chains that exist even without any Service.

use ipnet::IpNet;
use libc::{
    NF_INET_FORWARD, NF_INET_LOCAL_IN, NF_INET_LOCAL_OUT, NF_INET_POST_ROUTING, NF_INET_PRE_ROUTING,
};
use model::Verdict;
use model::firewall::{Context, LocalAddresses, SnatMode};
use model::net::{Family, IPV4_LOOPBACK};

use super::{Chain, ChainName, Chains, Flow, Hook, Rule, Set, Term};

pub const SERVICES: &str = "services";
/// Our base chains cannot have kube-proxy's names, since theirs have other priorities.
pub(super) const BASE_CHAIN_PREFIX: &str = "edge-";
pub const NAT_PREROUTING: &str = "edge-prerouting";
const NAT_OUTPUT: &str = "edge-output";
pub(super) const NAT_CHAINS: [&str; 3] = [SERVICES, NAT_PREROUTING, NAT_OUTPUT];
pub const LOCALNET_GUARD: &str = "localnet-guard";

/// Just after iptables, so that an add-on that intercepts a Service there wins, and so does
/// kube-proxy over rules that we have left behind.
const DNAT_PRIORITY: i32 = -99;
/// Just before iptables, where a hostPort would otherwise take a Service's traffic.
const LEAD_PRIORITY: i32 = -101;
/// Just before iptables, so that we see the mark that we set.
const SNAT_PRIORITY: i32 = 99;

fn nat_chain(name: &str, point: i32, priority: i32, rules: Vec<Rule>) -> (ChainName, Chain) {
    (name.into(), Chain { hook: Some(Hook { is_nat: true, point, priority }), rules })
}

fn filter_chain(name: &str, point: i32, rules: Vec<Rule>) -> (ChainName, Chain) {
    (name.into(), Chain { hook: Some(Hook { is_nat: false, point, priority: 0 }), rules })
}

/// The contents of the guard table. kube-proxy in iptables mode deletes the table `kube-proxy` some
/// time before it writes its own rules.
pub fn guard_chains(family: Family) -> Chains {
    // The kernel translates open connections only while some nat chain exists, and tracks them only
    // while some rule asks for their state.
    let rules = vec![[Term::Flow(Flow::New), Term::Accept].into()];
    let keep_nat = nat_chain("keep-nat", NF_INET_LOCAL_OUT, DNAT_PRIORITY, rules);
    [keep_nat].into_iter().chain((family == Family::V4).then(localnet_guard)).collect()
}

/// With `route_localnet` on, only this chain keeps neighbours away from programs that listen on
/// 127.0.0.1. It is installed even where we do not turn that on, since the proxy before us may
/// have.
fn localnet_guard() -> (ChainName, Chain) {
    let harmless = [
        Term::Destination(IPV4_LOOPBACK, false),
        Term::FromLoopback,
        Term::Flow(Flow::Established),
        Term::Flow(Flow::Translated),
    ];
    let rules = harmless.into_iter().map(|term| [term, Term::Accept].into());
    filter_chain(LOCALNET_GUARD, NF_INET_LOCAL_IN, rules.chain([[Term::Drop].into()]).collect())
}

pub(super) fn refusal(context: &Context, verdict: Verdict) -> Term {
    if context.feasible(verdict) == Verdict::Reject { Term::Reject } else { Term::Drop }
}

/// Each chain comes after those that it jumps to, which is the order in which they can be added.
pub(super) fn chains(context: &Context) -> Vec<(ChainName, Chain)> {
    let to_services = || vec![[Term::Jump(SERVICES)].into()];
    let mut chains = vec![
        (SERVICES.into(), Chain { hook: None, rules: services(context) }),
        nat_chain("edge-postrouting", NF_INET_POST_ROUTING, SNAT_PRIORITY, masquerading(context)),
        nat_chain(NAT_OUTPUT, NF_INET_LOCAL_OUT, DNAT_PRIORITY, to_services()),
        nat_chain(NAT_PREROUTING, NF_INET_PRE_ROUTING, DNAT_PRIORITY, to_services()),
    ];
    for (name, point) in
        [("edge-lead-output", NF_INET_LOCAL_OUT), ("edge-lead-prerouting", NF_INET_PRE_ROUTING)]
    {
        let rules =
            to_this_node(context).map(|to| [Term::HasLead, to, Term::Jump(SERVICES)].into());
        chains.push(nat_chain(name, point, LEAD_PRIORITY, rules.collect()));
    }
    if context.node_config.drop_invalid {
        // An invalid packet would miss the reverse translation, and so reset the connection.
        let rules = vec![[Term::Flow(Flow::Invalid), Term::Drop].into()];
        chains.push(filter_chain("edge-forward", NF_INET_FORWARD, rules));
    }
    // By now a connection to a Service has another destination. The rest would leave by the default route.
    let unallocated = |range: &IpNet| -> Rule {
        [Term::Destination(*range, true), Term::Flow(Flow::New), Term::Drop].into()
    };
    let rules = Vec::from_iter(context.node_config.service_cidrs.iter().map(unallocated));
    if !rules.is_empty() {
        chains.push(filter_chain("edge-unallocated-forward", NF_INET_FORWARD, rules.clone()));
        chains.push(filter_chain("edge-unallocated-output", NF_INET_LOCAL_OUT, rules));
    }
    if !context.node_config.is_in_nftables_mode {
        let rules = vec![[Term::Flow(Flow::New), Term::ToPort(Set::ClosedPorts)].into()];
        chains.push(filter_chain("edge-input", NF_INET_LOCAL_IN, rules));
    }
    chains
}

/// Alternatives that together match the packets to the node's own addresses.
pub(super) fn to_this_node(context: &Context) -> impl Iterator<Item = Term> {
    context.local_addresses(false).into_iter().map(|local| match local {
        LocalAddresses::Any { .. } => Term::LocalDestination,
        LocalAddresses::Range(range) => Term::Destination(range, true),
    })
}

fn services(context: &Context) -> Vec<Rule> {
    let mut rules: Vec<Rule> = vec![[Term::ToService].into()];
    for local in context.node_port_addresses() {
        let (except, to) = match local {
            LocalAddresses::Any { except } => (except, Term::LocalDestination),
            LocalAddresses::Range(range) => (None, Term::Destination(range, true)),
        };
        let except = except.map(|range| Term::Destination(range, false));
        rules.push(except.into_iter().chain([to, Term::ToPort(Set::NodePorts)]).collect());
    }
    if context.node_config.is_in_nftables_mode {
        rules.push([Term::ToClusterIp, refusal(context, Verdict::Reject)].into());
    }
    rules
}

fn masquerading(context: &Context) -> Vec<Rule> {
    let (node_config, mark) = (&context.node_config, context.node_config.masquerade_mark);
    let snat_mode = context.snat_mode().map(|snat_mode| match snat_mode {
        SnatMode::Masquerade => Term::Masquerade,
        SnatMode::Snat(to) => Term::Snat(to),
    });
    let bridges = node_config.unfiltered_bridges.iter().map(|subnet| subnet.prefix_len());
    let is_used =
        |bits: &u8| *bits == node_config.family.bits() || bridges.clone().any(|it| it == *bits);
    let hairpins = (0..=u8::MAX)
        .filter(is_used)
        .map(|bits| [Term::Flow(Flow::Translated), Term::Hairpin(bits)]);
    // The mark is cleared first, or a VXLAN packet wrapped around this one would be masqueraded too.
    let starts = [[Term::Marked(mark), Term::FlipMark(mark)]].into_iter().chain(hairpins);
    starts.map(|start| start.into_iter().chain(snat_mode.clone()).collect()).collect()
}

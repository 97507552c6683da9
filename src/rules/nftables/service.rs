//! The elements of one Service, and the chains that they lead to.
//!
//! A chain's name says all that its rules depend on besides the context, so Services of one shape
//! share a chain. Only affinity and source ranges need chains of their own. Those go on to the shared
//! chain, because the kernel walks a whole map for each new chain that looks into it.

use std::fmt::Write;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use model::firewall::{Context, LocalAddresses};
use model::net::{self, Family};
use model::objects::Policy;
use model::{Clients, Frontend, NodeConfig, Pods, PolicyRule, PortPlan, Precedence, Sort, Verdict};
use ring::digest;

use super::{
    Chain, ChainName, Chains, ElementValue, ElementValues, Key, Pick, Rule, Term, skeleton,
};

/// Where a frontend has two pools of endpoints, the indexes of the local pool start here.
const SECOND_POOL: u32 = 1 << 24;

/// In the name of a Service's own chain, one of these follows the name of its shared chain.
const STICKY: &str = "-sticky";
const SOURCES: &str = "-sources";

/// The shared chain that a Service's own chain goes on to. It is `None` for any other chain.
pub(super) fn shared_chain_of(name: &str) -> Option<&str> {
    name.find(STICKY).or_else(|| name.find(SOURCES)).map(|end| &name[..end])
}

pub(super) fn has_affinity(chain: &str) -> bool {
    chain.contains(STICKY)
}

/// What a Service wants the kernel to hold for its ports. New chains are added to `chains`.
pub(super) fn desired(
    context: &Context,
    ports: &[PortPlan],
    chains: &mut Chains,
) -> Vec<(Key, Precedence, ElementValues)> {
    let (mut desired, member) = (Vec::new(), ElementValues::from([ElementValue::Member]));
    let NodeConfig { family, is_in_nftables_mode, .. } = context.node_config;
    for plan in ports {
        let protocol = plan.port.protocol;
        for frontend in plan.frontends() {
            let (ip, port) = plan.destination(frontend);
            // No packet has the address 0, and in the maps it stands for the node ports.
            if ip.is_some_and(|ip| ip.is_unspecified()) {
                continue;
            }
            let builder = FrontendBuilder::new(context, plan, frontend);
            let key = Key::Frontend(ip.unwrap_or(family.unspecified()), protocol, port);
            desired.push((key, plan.precedence_at(frontend), builder.values(chains)));
            if ip.is_none() && builder.verdict() != Verdict::Serve && !is_in_nftables_mode {
                let (policy_rules, pools) = (Vec::new(), Vec::new());
                let closed = FrontendBuilder { policy_rules, pools, target_port: None, ..builder };
                let key = Key::ClosedPort(protocol, port);
                desired.push((key, Precedence::FIRST, closed.values(chains)));
            }
            let chosen = builder.pools.iter().flat_map(|pool| plan.chosen(pool.policy));
            for candidate in chosen.filter(|candidate| plan.may_hairpin(candidate)) {
                let key =
                    Key::Hairpin(plan.hairpin_sources(candidate).addr(), candidate.address.ip());
                desired.push((key, Precedence::FIRST, member.clone()));
            }
        }
    }
    let closed = ports.first().filter(|_| is_in_nftables_mode);
    desired.extend(closed.map(|plan| (Key::ClusterIp(plan.cluster_ip), Precedence::FIRST, member)));
    desired
}

/// The name of the chain that serves a frontend.
pub fn chain_at(context: &Context, plan: &PortPlan, frontend: Frontend) -> String {
    FrontendBuilder::new(context, plan, frontend).name()
}

/// Builds the elements and the chain of one frontend of a Service port.
struct FrontendBuilder<'a> {
    context: &'a Context,
    plan: &'a PortPlan<'a>,
    frontend: Frontend,
    /// The traffic-policy rules that have endpoints to send to.
    policy_rules: Vec<PolicyRule>,
    pools: Vec<Pool>,
    /// The port of every endpoint, unless they differ.
    target_port: Option<u16>,
}

struct Pool {
    policy: Policy,
    first_index: u32,
    endpoints: Vec<SocketAddr>,
}

impl<'a> FrontendBuilder<'a> {
    fn new(context: &'a Context, plan: &'a PortPlan<'a>, frontend: Frontend) -> Self {
        let mut policy_rules = plan.policy_rules_at(frontend);
        policy_rules.retain(|policy_rule| plan.verdict(policy_rule.policy) == Verdict::Serve);
        let is_used =
            |policy: &Policy| policy_rules.iter().any(|policy_rule| policy_rule.policy == *policy);
        let pool = |(policy, first_index)| {
            let endpoints = plan.chosen(policy).map(|candidate| candidate.address).collect();
            Pool { policy, first_index, endpoints }
        };
        let policies = [Policy::Cluster, Policy::Local].into_iter().filter(is_used);
        let pools: Vec<Pool> = policies.zip([0, SECOND_POOL]).map(pool).collect();
        let mut ports = pools.iter().flat_map(|pool| &pool.endpoints).map(SocketAddr::port);
        let target_port = ports.next().filter(|first| ports.all(|port| port == *first));
        FrontendBuilder { context, plan, frontend, policy_rules, pools, target_port }
    }

    fn values(&self, chains: &mut Chains) -> ElementValues {
        let indexed =
            || self.pools.iter().flat_map(|pool| (pool.first_index..).zip(&pool.endpoints));
        let mut values: Vec<ElementValue> =
            indexed().map(|(index, to)| ElementValue::Address(index, to.ip())).collect();
        match self.target_port {
            Some(port) => values.push(ElementValue::TargetPort(port)),
            None => {
                values.extend(indexed().map(|(index, to)| ElementValue::Port(index, to.port())))
            }
        }
        let name = self.name();
        let shared =
            intern(chains, shared_chain_of(&name).unwrap_or(&name), || self.shared_rules());
        values.push(ElementValue::Goto(intern(chains, &name, || self.own_rules(&shared))));
        values.into()
    }

    fn verdict(&self) -> Verdict {
        self.plan.verdict(self.plan.policy_at(self.frontend))
    }

    /// The load balancer's source ranges. For a port without endpoints iptables mode ignores them,
    /// and rejects every client alike.
    fn allowed_sources(&self) -> Option<Vec<IpNet>> {
        let is_guarded = !self.pools.is_empty() || self.context.node_config.is_in_nftables_mode;
        match self.frontend {
            Frontend::LoadBalancer(_) if is_guarded => self.plan.allowed_sources(),
            _ => None,
        }
    }

    fn affinity_seconds(&self) -> Option<u32> {
        self.plan.service.affinity_seconds.filter(|_| !self.pools.is_empty())
    }

    fn lets_this_node_out(&self) -> bool {
        self.pools.is_empty() && self.plan.lets_this_node_out_at(self.frontend)
    }

    fn name(&self) -> String {
        let plan = self.plan;
        let counts = |index: usize| self.pools.get(index).map_or(0, |pool| pool.endpoints.len());
        let kind = match self.frontend {
            Frontend::ClusterIp(_) => "cluster-ip",
            Frontend::NodePort(_) => "node-port",
            _ => "external",
        };
        let mut name = match self.verdict() {
            Verdict::Reject => "no-endpoints".into(),
            _ if self.pools.is_empty() => "no-local-endpoints".into(),
            _ if self.frontend.is_external() && plan.policy_at(self.frontend) == Policy::Local => {
                format!("{}-{kind}-{}-local-{}", plan.port.protocol, counts(0), counts(1))
            }
            _ => format!("{}-{kind}-{}", plan.port.protocol, counts(0)),
        };
        if self.target_port.is_none() && !self.pools.is_empty() {
            name += "-ports";
        }
        if self.lets_this_node_out() {
            name += "-external";
        }
        let mut own = String::new();
        if let Some(seconds) = self.affinity_seconds() {
            name += STICKY;
            let _infallible = write!(own, "{} {seconds}", plan.name());
            for to in self.pools.iter().flat_map(|pool| &pool.endpoints) {
                own += &format!(" {to}");
            }
        }
        if let Some(allowed) = self.allowed_sources() {
            name += SOURCES;
            own += ";";
            allowed.iter().for_each(|range| own += &format!(" {range}"));
        }
        if !own.is_empty() {
            let _infallible = write!(name, "-{:016x}", hash(&own));
        }
        name
    }

    fn own_rules(&self, shared: &ChainName) -> Vec<Rule> {
        let family = self.context.node_config.family;
        let denied = self.allowed_sources().map_or(Vec::new(), |it| all_but(family, it));
        let mut rules: Vec<Rule> = denied.into_iter().map(|it| [it, Term::Drop].into()).collect();
        let go_on = || vec![Term::Goto(shared.clone())];
        if let Some(seconds) = self.affinity_seconds() {
            // Once the set `sticky` is full, a new client passes all rules but the last.
            rules.extend(
                self.for_each_pool(&|pool| [self.stick(pool, seconds), vec![go_on()]].concat()),
            );
        }
        if rules.last().is_none_or(|last| **last != go_on()) {
            rules.push(go_on().into());
        }
        rules
    }

    fn shared_rules(&self) -> Vec<Rule> {
        let mut rules = self.for_each_pool(&|pool| vec![self.pick(pool)]);
        let refusal = skeleton::refusal(self.context, self.verdict());
        if self.lets_this_node_out() {
            let to_node = skeleton::to_this_node(self.context);
            rules.extend(to_node.map(|to| [to, refusal.clone()].into()));
            let from_node = self.sources(Clients::ThisNode).into_iter().flatten();
            rules.extend(from_node.map(|from| [from, Term::Accept].into()));
        }
        // The last rule also catches packets whose endpoint is missing from the maps.
        rules.push([refusal].into());
        rules
    }

    /// The rules that sort clients by the traffic policy, and hand each to the rules of its pool.
    fn for_each_pool(&self, rules_of: &dyn Fn(&Pool) -> Vec<Vec<Term>>) -> Vec<Rule> {
        let mut rules: Vec<Rule> = Vec::new();
        for policy_rule in &self.policy_rules {
            let Some(pool) = self.pools.iter().find(|pool| pool.policy == policy_rule.policy)
            else {
                continue;
            };
            for source in self.sources(policy_rule.clients) {
                let rule = |terms: &[Term]| source.iter().chain(terms).cloned().collect();
                if policy_rule.is_masqueraded {
                    rules.push(rule(&[Term::SetMark(self.context.node_config.masquerade_mark)]));
                }
                // The last traffic-policy rule sends these clients to the same pool.
                if self.policy_rules.last().is_some_and(|last| {
                    last != policy_rule
                        && last.policy == policy_rule.policy
                        && last.clients == Clients::All
                }) {
                    continue;
                }
                rules.extend(rules_of(pool).iter().map(|terms| rule(terms)));
            }
        }
        rules
    }

    /// Alternatives that together match the connections of `clients`.
    fn sources(&self, clients: Clients) -> Vec<Option<Term>> {
        let is_pods = clients == Clients::Pods;
        let of_pods = |pods: &Pods| match pods {
            Pods::Source(range) => Some(Term::Source(*range, is_pods)),
            Pods::Interface(name) => Some(Term::Interface(name.clone(), is_pods)),
        };
        let of_node = |local| match local {
            LocalAddresses::Any { .. } => Some(Term::LocalSource),
            LocalAddresses::Range(range) => Some(Term::Source(range, true)),
        };
        match clients {
            Clients::All => vec![None],
            Clients::Pods | Clients::NotPods => {
                self.context.node_config.pods.iter().map(of_pods).collect()
            }
            Clients::ThisNode => {
                self.context.local_addresses(false).into_iter().map(of_node).collect()
            }
        }
    }

    fn stick(&self, pool: &Pool, seconds: u32) -> Vec<Vec<Term>> {
        let rule = |condition, to: &SocketAddr, id| {
            let protocol = Term::Protocol(self.plan.port.protocol);
            vec![protocol, condition, Term::UpdateSticky(id, seconds), Term::Dnat(*to)]
        };
        let with_id = |to| (to, sticky_id(self.plan, SocketAddr::clone(to)));
        let endpoints = Vec::from_iter(pool.endpoints.iter().map(with_id));
        let known = endpoints.iter().map(|(to, id)| rule(Term::IsSticky(*id), to, *id));
        let odds = (1..=endpoints.len() as u32).rev();
        let new = endpoints.iter().zip(odds).map(|((to, id), n)| rule(Term::OneIn(n), to, *id));
        known.chain(new).collect()
    }

    fn pick(&self, pool: &Pool) -> Vec<Term> {
        let pick = Pick {
            first: pool.first_index,
            count: pool.endpoints.len() as u32,
            is_node_port: self.frontend.is_node_port(),
            has_one_port: self.target_port.is_some(),
        };
        vec![Term::Protocol(self.plan.port.protocol), Term::Pick(pick)]
    }
}

/// Adds the chain unless it is known, and returns the one copy of its name.
fn intern(chains: &mut Chains, name: &str, rules: impl FnOnce() -> Vec<Rule>) -> ChainName {
    let known = chains.get_key_value(name).map(|(known, _)| known.clone());
    known.unwrap_or_else(|| {
        let name = ChainName::from(name);
        chains.insert(name.clone(), Chain { hook: None, rules: rules() });
        name
    })
}

/// The id of an endpoint in the set `sticky`.
pub fn sticky_id(plan: &PortPlan, endpoint: SocketAddr) -> u32 {
    hash(&format!("{} {} {endpoint}", plan.name(), plan.port.protocol)) as u32
}

/// The id that the endpoint has in a table that release 506b132 has written.
pub fn released_sticky_id(plan: &PortPlan, seconds: u32, endpoint: SocketAddr) -> u32 {
    hash(&format!("{} {} {seconds} {endpoint}", plan.name(), plan.port.protocol)) as u32
}

/// This must give the same result in every release, since chain names and ids outlive the process.
fn hash(text: &str) -> u64 {
    let digest = digest::digest(&digest::SHA256, text.as_bytes());
    digest.as_ref().iter().take(8).fold(0, |bits, byte| bits << 8 | u64::from(*byte))
}

/// Alternatives that match every source outside `allowed`.
fn all_but(family: Family, mut allowed: Vec<IpNet>) -> Vec<Term> {
    let span = |first: u128, last: u128| {
        let [first, last]: [IpAddr; 2] = [first, last].map(|bits| family.address(bits));
        if first == last {
            Term::Source(first.into(), true)
        } else {
            Term::SourceBetween(first, last)
        }
    };
    allowed.order();
    // The lowest address that is not yet accounted for.
    let (mut next, mut terms, highest) = (Some(0), Vec::new(), u128::MAX >> (128 - family.bits()));
    for range in allowed {
        let Some(open) = next else { break };
        let [first, last] = [range.network(), range.broadcast()].map(net::bits_of);
        terms.extend((open < first).then(|| span(open, first - 1)));
        next = (last < highest).then(|| open.max(last + 1));
    }
    terms.extend(next.map(|open| span(open, highest)));
    terms
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn denied_sources_are_exactly_those_outside_the_allowed_ranges() {
        let ip = |text: &str| text.parse::<IpAddr>().unwrap();
        let denied = |ranges: &[&str]| {
            all_but(Family::V4, ranges.iter().map(|it| it.parse().unwrap()).collect())
        };
        assert_eq!(denied(&[]), [Term::SourceBetween(ip("0.0.0.0"), ip("255.255.255.255"))]);
        assert_eq!(denied(&["0.0.0.0/0", "10.0.0.0/8"]), []);
        assert_eq!(
            denied(&["128.0.0.0/1", "0.0.0.1/32", "10.1.0.0/16", "10.0.0.0/8", "11.0.0.0/8"]),
            [
                Term::Source(ip("0.0.0.0").into(), true),
                Term::SourceBetween(ip("0.0.0.2"), ip("9.255.255.255")),
                Term::SourceBetween(ip("12.0.0.0"), ip("127.255.255.255")),
            ]
        );
    }
}

//! The rules of one Service.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::Range;
use std::rc::Rc;

use ipnet::IpNet;
use model::kernel::Feature;
use model::net::Protocol;
use model::objects::Policy;
use model::{Candidate, Clients, Frontend, Pods, PolicyRule, PortPlan, Precedence, Sort, Verdict};

use super::buckets::{self, BucketChain, IsInUse};
use super::chain::Hash;
use super::ruleset::Rules;
use super::tree::{Claim, Key, TreeId};
use super::{Chain, Context, Listing, Match, Rule, Table, Target, balance, reconcile, skeleton};

/// iptables does not take the port 0, and this one belongs to a protocol that nobody runs.
const UNUSED_PORT: u16 = 1;

/// All that one Service adds to one family: nat chains of its own, and claims in the trees.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServiceRules {
    /// Both are sorted.
    pub(super) chains: Box<[(Chain, Rules)]>,
    pub(super) claims: Box<[Rc<Claim>]>,
    bucket_chains: Box<[BucketChain]>,
}

impl ServiceRules {
    pub fn new(context: &Context, ports: &[PortPlan]) -> ServiceRules {
        let (mut chains, mut claims, mut by_bucket) = (BTreeMap::new(), Vec::new(), Vec::new());
        for plan in ports {
            let hash = port_hash(plan);
            let (chains, claims, bucket_chains) = (&mut chains, &mut claims, &mut by_bucket);
            PortRules { context, plan, hash, chains, claims, bucket_chains }.write();
        }
        claims.retain(|claim| skeleton::has_table(context, claim.tree.0));
        claims.order();
        claims.dedup();
        let (chains, bucket_chains) = (chains.into_iter().collect(), by_bucket.into());
        ServiceRules { chains, claims: claims.into(), bucket_chains }
    }

    pub fn has_buckets(&self) -> bool {
        !self.bucket_chains.is_empty()
    }

    /// Holds the buckets that are in use on the endpoints that `listing` shows, and no others.
    pub fn hold_buckets(&mut self, listing: &Listing, is_in_use: IsInUse) {
        for by_bucket in &self.bucket_chains {
            if let Ok(at) = self.chains.binary_search_by_key(&by_bucket.chain, |(chain, _)| *chain)
            {
                self.chains[at].1 = by_bucket.rules(&listing.buckets, is_in_use);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.chains.is_empty() && self.claims.is_empty()
    }

    pub fn own_chains(&self) -> impl Iterator<Item = Chain> {
        self.chains.iter().map(|(chain, _)| *chain)
    }

    pub fn rules(&self) -> impl Iterator<Item = (Table, Chain, &Rule)> {
        self.select(|_| true, |_| true).into_iter()
    }

    /// The rules to write if the kernel holds `old`. A chain is always written whole.
    pub fn beyond(&self, old: &ServiceRules) -> Vec<(Table, Chain, &Rule)> {
        let is_new = |chain: &_| old.chains.binary_search(chain).is_err();
        self.select(is_new, |claim| old.claims.binary_search(claim).is_err())
    }

    /// The rules that a repair may write. Those in shared chains always count, because a listing
    /// does not tell them from other Services' rules.
    pub fn missing_from(&self, listing: &Listing) -> Vec<(Table, Chain, &Rule)> {
        self.select(|(chain, rules)| !reconcile::is_listed(listing, *chain, rules), |_| true)
    }

    fn select(
        &self,
        has_chain: impl Fn(&(Chain, Rules)) -> bool,
        has_claim: impl Fn(&Rc<Claim>) -> bool,
    ) -> Vec<(Table, Chain, &Rule)> {
        let mut selected = Vec::new();
        for (chain, rules) in self.chains.iter().filter(|it| has_chain(it)) {
            selected.extend(rules.iter().map(|rule| (Table::Nat, *chain, rule)));
        }
        for claim in self.claims.iter().filter(|it| has_claim(it)) {
            selected.push((claim.tree.0, claim.tree.1, &claim.rule));
        }
        selected
    }
}

fn nat_tree(frontend: Frontend) -> TreeId {
    (Table::Nat, if frontend.is_node_port() { Chain::NodePorts } else { Chain::Services })
}

fn port_hash(plan: &PortPlan) -> Hash {
    Hash::of((plan.name() + plan.port.protocol.name()).as_bytes())
}

fn endpoint_hash(plan: &PortPlan, endpoint: SocketAddr) -> Hash {
    Hash::of(format!("{}{}{endpoint}", plan.name(), plan.port.protocol).as_bytes())
}

/// The chain that picks a port's endpoint under `policy`, and a function that names an endpoint's
/// own chain.
pub fn chains_of(plan: &PortPlan, policy: Policy) -> (Chain, impl Fn(SocketAddr) -> Chain) {
    (picking_chain(port_hash(plan), policy), |endpoint| {
        Chain::Endpoint(endpoint_hash(plan, endpoint))
    })
}

/// For each of the `chosen` endpoints, the chain that holds the rule that picks it.
pub fn holders(
    context: &Context,
    plan: &PortPlan,
    picker: Chain,
    chosen: &[SocketAddr],
) -> Vec<Chain> {
    let mut holders = vec![picker; chosen.len()];
    for members in balance::groups(context, plan, chosen) {
        holders[members.clone()].fill(group_chain(picker, chosen[members.start]));
    }
    holders
}

fn group_chain(picker: Chain, first: SocketAddr) -> Chain {
    Chain::Group(Hash::of(format!("{picker} {first}").as_bytes()))
}

fn picking_chain(hash: Hash, policy: Policy) -> Chain {
    match policy {
        Policy::Cluster => Chain::Service(hash),
        Policy::Local => Chain::LocalService(hash),
    }
}

struct PortRules<'a> {
    context: &'a Context,
    plan: &'a PortPlan<'a>,
    hash: Hash,
    chains: &'a mut BTreeMap<Chain, Rules>,
    claims: &'a mut Vec<Rc<Claim>>,
    bucket_chains: &'a mut Vec<BucketChain>,
}

impl PortRules<'_> {
    fn write(&mut self) {
        if self.plan.port.protocol == Protocol::Sctp && !self.context.has(Feature::Sctp) {
            return self.close_restricted_addresses();
        }
        self.cluster_ip();
        if self.plan.is_external() {
            self.external_addresses();
        }
        if let Some(port) = self.plan.service.health_check_port {
            let rule = Rule::new(Match::port(Protocol::Tcp, port), Target::Accept);
            let key = Key::new(None, Protocol::Tcp, port);
            self.push((Table::Filter, Chain::NodePorts), key, Precedence::FIRST, rule);
        }
    }

    /// A port that cannot be matched is not served. Where it has source ranges, its whole protocol
    /// is closed, since a pod in the host's network may listen on the load balancer's address.
    fn close_restricted_addresses(&mut self) {
        let (plan, protocol) = (self.plan, self.plan.port.protocol);
        for ip in plan.load_balancer_ips().filter(|_| plan.service.source_ranges.is_some()) {
            let frontend = Frontend::LoadBalancer(ip);
            let (tree, target) = self.way_to_refuse(Chain::ProxyFirewall, frontend, Target::Drop);
            let rule =
                Rule::new([Match::Destination(ip.into()), Match::Protocol(protocol)], target);
            self.push(tree, Key::new(Some(ip), protocol, 0), Precedence::FIRST, rule);
        }
    }

    fn cluster_ip(&mut self) {
        let (frontend, policy) =
            (Frontend::ClusterIp(self.plan.cluster_ip), self.plan.service.internal_policy);
        if let Some(refusal) = self.refusal(policy) {
            return self.refuse(Chain::Services, frontend, refusal);
        }
        let mut head = Vec::new();
        let masqueraded = self.plan.masqueraded_at_cluster_ip();
        for sources in masqueraded.map_or(Vec::new(), |clients| self.sources(clients)) {
            if self.context.has(Feature::Mark) {
                // External traffic passes this chain too, but its masquerading is already decided.
                let to_cluster_ip = Match::Destination(self.plan.cluster_ip.into());
                let only_cluster_ip = self.plan.is_external().then_some(to_cluster_ip);
                head.push(Rule::jump(sources.into_iter().chain(only_cluster_ip), Chain::MarkMasq));
            } else {
                self.masquerade_without_mark(frontend, sources.as_slice());
            }
        }
        let chain = self.picking_chain(policy, head);
        self.send_to(chain, frontend);
    }

    /// Alternatives that together match the connections of `clients`.
    fn sources(&self, clients: Clients) -> Vec<Option<Match>> {
        let from_pods = |pods| match pods {
            Pods::Source(range) => Match::Source(range),
            Pods::Interface(name) => Match::Interface(name),
        };
        let alternatives = match clients {
            Clients::All => return vec![None],
            Clients::Pods => Vec::from_iter(self.context.node_config.pods.clone().map(from_pods)),
            Clients::NotPods => Vec::from_iter(self.not_from_pods()),
            Clients::ThisNode => skeleton::local_sources(self.context),
        };
        alternatives.into_iter().map(Some).collect()
    }

    fn not_from_pods(&self) -> Option<Match> {
        match self.context.masquerading_pods()? {
            Pods::Source(range) => (range.prefix_len() > 0).then_some(Match::NotSource(range)),
            Pods::Interface(name) => Some(Match::NotInterface(name)),
        }
    }

    fn external_addresses(&mut self) {
        let (plan, policy) = (self.plan, self.plan.service.external_policy);
        let frontends = || plan.frontends().filter(|frontend| frontend.is_external());
        if let Some(refusal) = self.refusal(policy) {
            for frontend in frontends() {
                let root = match frontend {
                    Frontend::NodePort(_) => Chain::ClosedNodePorts,
                    _ => Chain::ExternalServices,
                };
                self.refuse(root, frontend, refusal);
            }
        }
        if plan.verdict(policy) == Verdict::Reject {
            return;
        }
        let (external, allowed) = (self.external_chain(), plan.allowed_sources());
        for frontend in frontends() {
            match (frontend, &allowed) {
                (Frontend::LoadBalancer(_), Some(ranges)) => {
                    self.restrict(frontend, ranges, external)
                }
                _ => self.send_to(external, frontend),
            }
        }
        if !self.context.has(Feature::Mark) {
            for sources in self.masqueraded_outside() {
                frontends().for_each(|frontend| self.masquerade_without_mark(frontend, &sources));
            }
        }
    }

    /// The matches for the external connections to masquerade on a kernel without xt_mark. No
    /// earlier rule has sorted out the pods there, so each match must exclude them itself.
    fn masqueraded_outside(&self) -> Vec<Vec<Match>> {
        let (mut alternatives, mut not_pods) = (Vec::new(), None);
        for PolicyRule { clients, is_masqueraded, .. } in self.plan.external_policy_rules() {
            if clients == Clients::Pods {
                not_pods = self.not_from_pods();
            }
            for source in self.sources(clients).into_iter().filter(|_| is_masqueraded) {
                match (&source, &not_pods) {
                    // A rule can have only one `-s`. But a local address is either inside the pods'
                    // range or outside it, so that can be decided here.
                    (Some(Match::Source(own)), Some(Match::NotSource(pods))) => {
                        alternatives.extend((!pods.contains(own)).then(|| Vec::from_iter(source)));
                    }
                    _ => alternatives.push(not_pods.clone().into_iter().chain(source).collect()),
                }
            }
        }
        alternatives
    }

    fn external_chain(&mut self) -> Chain {
        let mut rules = Vec::new();
        for PolicyRule { clients, policy, is_masqueraded } in self.plan.external_policy_rules() {
            if self.plan.verdict(policy) != Verdict::Serve {
                continue;
            }
            let picker = self.picking_chain(policy, Vec::new());
            for source in self.sources(clients) {
                if is_masqueraded && self.context.has(Feature::Mark) {
                    rules.push(Rule::jump(source.clone(), Chain::MarkMasq));
                }
                rules.push(Rule::jump(source, picker));
            }
        }
        self.chains.insert(Chain::External(self.hash), rules.into());
        Chain::External(self.hash)
    }

    /// Sends only the `allowed` clients of a load balancer on to the chain `external`.
    fn restrict(&mut self, frontend: Frontend, allowed: &[IpNet], external: Chain) {
        let chain = Chain::SourceRanges(self.hash);
        let admit = |range: &_| Rule::jump([Match::Source(*range)], external);
        self.chains.entry(chain).or_insert_with(|| allowed.iter().map(admit).collect());
        self.send_to(chain, frontend);
        // A client outside the source ranges is not translated, so its packets reach the filter
        // table with this address.
        self.refuse(Chain::ProxyFirewall, frontend, Target::Drop);
    }

    /// Writes the chain that picks an endpoint, unless this port has it already.
    fn picking_chain(&mut self, policy: Policy, mut rules: Vec<Rule>) -> Chain {
        let (plan, chain) = (self.plan, picking_chain(self.hash, policy));
        if self.chains.contains_key(&chain) {
            return chain;
        }
        let addresses: Vec<SocketAddr> =
            plan.chosen(policy).map(|candidate| candidate.address).collect();
        let targets: Vec<Target> =
            plan.chosen(policy).map(|candidate| self.endpoint_target(candidate)).collect();
        let affinity = plan.service.affinity_seconds.filter(|_| self.context.has(Feature::Recent));
        let memory = |index: usize| endpoint_hash(plan, addresses[index]);
        let (family, protocol) = (self.context.node_config.family, plan.port.protocol);
        let rule = |matches, index: usize| Rule::to_endpoint(matches, protocol, targets[index]);
        let bucket_seconds = plan.service.affinity_seconds.filter(|_| affinity.is_none());
        let counters = Chain::BucketUse(self.hash);
        if bucket_seconds.is_some() {
            self.chains.entry(counters).or_insert_with(|| buckets::counting_rules(family));
            rules.push(Rule::jump([], counters));
        }
        let first_pick = rules.len();
        if let Some(seconds) = affinity {
            let recall = |index| rule(vec![Match::Recent(memory(index), seconds)], index);
            rules.extend((0..targets.len()).map(recall));
        }
        let pick_among = |members: Range<usize>| {
            let picks = balance::picks(self.context, plan, &addresses[members.clone()]);
            picks.into_iter().map(move |(mut matches, offset)| {
                let index = members.start + offset;
                // This match comes last, so that it records only the endpoint that was picked.
                matches.extend(affinity.map(|_| Match::Remember(memory(index))));
                rule(matches, index)
            })
        };
        let groups = balance::groups(self.context, plan, &addresses);
        if groups.is_empty() {
            rules.extend(pick_among(0..addresses.len()));
        }
        for members in groups {
            let group = group_chain(chain, addresses[members.start]);
            rules.push(Rule::jump(balance::chance(members.clone(), addresses.len()), group));
            self.chains.insert(group, pick_among(members).collect());
        }
        let hashed = Rules::from(rules);
        self.chains.insert(chain, hashed.clone());
        if let Some(seconds) = bucket_seconds {
            let endpoint = |at: usize| (addresses[at], Chain::Endpoint(memory(at)), targets[at]);
            let endpoints = (0..targets.len()).map(endpoint).collect();
            self.bucket_chains.push(BucketChain {
                chain,
                counters,
                family,
                protocol,
                seconds,
                endpoints,
                hashed,
                first_pick,
            });
        }
        chain
    }

    /// The DNAT target, or a jump to a chain that first marks hairpin traffic for masquerading.
    fn endpoint_target(&mut self, candidate: &Candidate) -> Target {
        let ip = candidate.address.ip();
        let dnat = Target::Dnat(ip, candidate.address.port());
        if !self.plan.may_hairpin(candidate) {
            return dnat;
        }
        let hairpin = Match::Source(self.plan.hairpin_sources(candidate));
        if !self.context.has(Feature::Mark) {
            let matches = vec![hairpin, Match::Destination(ip.into()), Match::State("DNAT")];
            let key = Key::new(Some(ip), Protocol::Tcp, 0);
            self.claim_masquerade(Chain::MasqHairpins, key, matches);
            return dnat;
        }
        let chain = Chain::Endpoint(endpoint_hash(self.plan, candidate.address));
        let protocol = Match::Protocol(self.plan.port.protocol);
        let rules = [Rule::jump([hairpin], Chain::MarkMasq), Rule::new([protocol], dnat)];
        self.chains.insert(chain, rules.into());
        Target::Jump(chain)
    }

    fn refusal(&self, policy: Policy) -> Option<Target> {
        match self.context.feasible(self.plan.verdict(policy)) {
            Verdict::Serve => None,
            Verdict::Reject => Some(Target::Reject),
            Verdict::Drop => Some(Target::Drop),
        }
    }

    /// Adds the nat rule that sends packets for `frontend` to `chain`.
    fn send_to(&mut self, chain: Chain, frontend: Frontend) {
        self.claim(nat_tree(frontend), frontend, Target::Jump(chain));
    }

    /// Adds the rule that turns away the packets for `frontend` that no endpoint has taken.
    fn refuse(&mut self, root: Chain, frontend: Frontend, refusal: Target) {
        let (tree, target) = self.way_to_refuse(root, frontend, refusal);
        self.claim(tree, frontend, target);
    }

    /// The nat table cannot drop a packet, but it can send it where nothing listens. Left as it is,
    /// the packet would reach whatever has that address, which may be a pod in the host's network.
    fn way_to_refuse(&self, root: Chain, frontend: Frontend, refusal: Target) -> (TreeId, Target) {
        let nowhere = Target::Dnat(self.context.node_config.family.loopback(), UNUSED_PORT);
        match self.context.has(Feature::FilterTable) {
            true => ((Table::Filter, root), refusal),
            false => (nat_tree(frontend), nowhere),
        }
    }

    /// Adds a rule that sends packets for `frontend` to `target`.
    fn claim(&mut self, tree: TreeId, frontend: Frontend, target: Target) {
        let ((ip, port), protocol) = (self.plan.destination(frontend), self.plan.port.protocol);
        let address = ip.map(|ip| Match::Destination(ip.into()));
        let matches = address.into_iter().chain(Match::port(protocol, port));
        let precedence = self.plan.precedence_at(frontend);
        self.push(tree, Key::new(ip, protocol, port), precedence, Rule::new(matches, target));
    }

    /// Masquerades the connections from `sources` to `frontend`, by their destination before DNAT.
    fn masquerade_without_mark(&mut self, frontend: Frontend, sources: &[Match]) {
        let ((ip, port), protocol) = (self.plan.destination(frontend), self.plan.port.protocol);
        let mut matches = [sources, &[Match::Protocol(protocol), Match::State("DNAT")]].concat();
        matches.extend(ip.map(|ip| Match::OriginalDestination(ip.into())));
        matches.push(Match::OriginalPorts(port, port));
        let root = if ip.is_some() { Chain::MasqAddresses } else { Chain::MasqNodePorts };
        self.claim_masquerade(root, Key::new(ip, protocol, port), matches);
    }

    /// Without xt_mark, the same matches both masquerade a connection and accept it in FORWARD.
    fn claim_masquerade(&mut self, root: Chain, key: Key, matches: Vec<Match>) {
        if let Some(masquerade) = skeleton::masquerade(self.context) {
            let rule = Rule::new(matches.clone(), masquerade);
            self.push((Table::Nat, root), key, Precedence::FIRST, rule);
        }
        let rule = Rule::new(matches, Target::Accept);
        self.push((Table::Filter, root), key, Precedence::FIRST, rule);
    }

    fn push(&mut self, tree: TreeId, key: Key, precedence: Precedence, rule: Rule) {
        let owner = self.plan.service.name.clone();
        self.claims.push(Rc::new(Claim { tree, key, precedence, owner, rule }));
    }
}

//! A summary of what `iptables-save` printed. It is built line by line, so that a large node's text
//! is never in memory whole.

use std::collections::{BTreeMap, BTreeSet};

use model::firewall::ScanResult;

use super::Table;
use super::buckets::ListedBuckets;
use super::parse::{ParsedRule, options};

#[derive(Debug, Default)]
pub struct Listing {
    tables: [TableListing; 2],
    /// The table being read. It is `Some(None)` for a table that we do not write, such as mangle.
    current: Option<Option<Table>>,
    scan_result: ScanResult,
    pub(super) forward_policy_drops: bool,
    /// Whether another program has a rule in FORWARD that may let connections through to pods.
    forward_has_plugin_rules: bool,
    /// The chain and the target of each foreign filter rule that matches every packet.
    unconditional_jumps: Vec<(String, String)>,
    pub buckets: ListedBuckets,
    /// Whether a chain with an unread rule counts as correct if it has the right length. A later
    /// iptables may encode our rules in new ways, and they must not be rewritten at every audit.
    pub trusts_unread: bool,
}

#[derive(Debug, Default)]
pub(super) struct TableListing {
    /// The chains that are ours or kube-proxy's.
    pub owned: BTreeMap<Box<str>, ListedChain>,
    /// The rules that may be our hooks, and all rules of the chains that kubelet writes too.
    pub shared: Vec<SharedRule>,
    /// How many rules each chain of [`BUILT_IN`] has shown so far.
    built_in_lengths: [usize; 5],
    /// For each chain of [`BUILT_IN`], the number of its last rule that enforces NetworkPolicies.
    network_policy_ends: [usize; 5],
    /// Weave's chain only accepts what is allowed. The next DROP rule in FORWARD denies the rest.
    awaits_weave_drop: bool,
    pub has_firewall_chain: bool,
    /// The owned chains to which another program's rule jumps.
    pub referenced: BTreeSet<String>,
}

#[derive(Debug)]
pub(super) struct SharedRule {
    pub chain: String,
    /// The rule's number in a built-in chain, from 1. In other chains it is 0.
    pub position: usize,
    pub text: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct ListedChain {
    pub length: u32,
    pub has_unread_rule: bool,
    pub digest: u64,
}

pub const BUILT_IN: [&str; 5] = ["INPUT", "OUTPUT", "FORWARD", "PREROUTING", "POSTROUTING"];
/// The chains by which kubelet shows which backend it uses.
pub const KUBELET_HINTS: [&str; 2] = ["KUBE-IPTABLES-HINT", "KUBE-KUBELET-CANARY"];
pub(super) const SHARED_WITH_KUBELET: [&str; 3] =
    ["KUBE-FIREWALL", "KUBE-POSTROUTING", "KUBE-MARK-MASQ"];

/// The chains in which a proxy's iptables rules accept Service traffic and health checks.
const INBOUND_CHAINS: [&str; 2] = ["INPUT", "FORWARD"];

/// How the chains start in which kube-router (as in k3s), Calico, Weave, Antrea and Azure enforce
/// NetworkPolicies. Only the name tells them from a host firewall's chains, which our accepts must
/// precede. Cilium and OVN enforce policies outside iptables, where no accept bypasses them.
const NETWORK_POLICY_CHAINS: [&str; 5] =
    ["KUBE-ROUTER-", "cali-", "WEAVE-NPC", "ANTREA-", "AZURE-NPM"];

/// The first release's probe leaves this in the nat table on iptables-nft 1.8.4.
pub(super) const OLD_TRIAL: (&str, &str) = ("OUTPUT", " -p 253");

/// Whether a FORWARD rule may let outside clients reach pods. Docker's rules do not, nor do rules
/// that only accept outgoing connections or replies.
fn may_admit_outsiders(rule: &str) -> bool {
    let is_outbound = rule.starts_with(" -s ") && !rule.contains(" -d ");
    let is_for_replies = rule.contains(" RELATED,ESTABLISHED ");
    let accepts_only_those = (is_outbound || is_for_replies) && rule.contains(" -j ACCEPT");
    !accepts_only_those && !rule.to_lowercase().contains("docker")
}

/// Whether a rule matches only particular addresses, ports, protocols or broken packets. Such a
/// DROP bans one thing on purpose, and is no firewall's catch-all. A part that could not be read
/// may match everything, so it does not narrow a rule.
fn is_narrow(rule: &str) -> bool {
    let spans_node_ports = |ports: &str| {
        let range =
            ports.split_once(':').map(|(from, to)| (from.parse::<u16>(), to.parse::<u16>()));
        matches!(range, Some((Ok(..=32767), Ok(30000..))))
    };
    options(rule).filter(|(is_negated, ..)| !is_negated).any(|(_, option, value)| match option {
        "-s" | "-d" => true,
        "--dport" | "--dports" => !value.split(',').any(spans_node_ports),
        "--sport" | "--sports" => !value.contains(':'),
        "-p" => !["tcp", "udp", "sctp", "6", "17", "132"].contains(&value),
        "--ctstate" | "--state" => value.split(',').all(|it| it == "INVALID" || it == "UNTRACKED"),
        _ => false,
    })
}

impl TableListing {
    /// The number of the last rule in a built-in chain that enforces NetworkPolicies, or else 0.
    pub fn network_policy_end(&self, chain: &str) -> usize {
        let index = BUILT_IN.iter().position(|name| *name == chain);
        index.map_or(0, |index| self.network_policy_ends[index])
    }

    /// Counts a rule of a built-in chain, and returns its number. Other rules get 0.
    fn count_rule(&mut self, chain: &str, rule: &str, target: &str) -> usize {
        let Some(index) = BUILT_IN.iter().position(|name| *name == chain) else { return 0 };
        self.built_in_lengths[index] += 1;
        let is_weave_drop = chain == "FORWARD"
            && target == "DROP"
            && !rule.starts_with(" -j ")
            && std::mem::take(&mut self.awaits_weave_drop);
        self.awaits_weave_drop |= chain == "FORWARD" && target == "WEAVE-NPC";
        if is_weave_drop || NETWORK_POLICY_CHAINS.iter().any(|start| target.starts_with(start)) {
            self.network_policy_ends[index] = self.built_in_lengths[index];
        }
        self.built_in_lengths[index]
    }
}

impl Listing {
    pub fn parse(text: &str) -> Listing {
        let mut listing = Listing::default();
        text.lines().for_each(|line| listing.read_line(line));
        listing
    }

    pub fn read_line(&mut self, line: &str) {
        let table_named = |name: &str| Table::BOTH.into_iter().find(|table| table.name() == name);
        let counted = line.strip_prefix('[').and_then(|rest| rest.split_once("] "));
        let packets = counted.and_then(|(counters, _)| counters.split(':').next()?.parse().ok());
        let line = counted.map_or(line, |(_, rule)| rule);
        if let Some(name) = line.strip_prefix('*') {
            self.current = Some(table_named(name.trim()));
        } else if let Some(declaration) = line.strip_prefix(':') {
            self.read_chain(declaration);
        } else if let Some(rule) = line.strip_prefix("-A ") {
            let (chain, rule) = rule.split_at(rule.find(' ').unwrap_or(rule.len()));
            self.read_rule(chain, rule, packets);
        }
    }

    fn read_chain(&mut self, declaration: &str) {
        let (name, policy) = declaration.split_once(' ').unwrap_or((declaration, ""));
        let scan_result = &mut self.scan_result;
        scan_result.kubelet |= KUBELET_HINTS.contains(&name);
        scan_result.has_had_kube_proxy |= name == "KUBE-PROXY-CANARY";
        scan_result.does_more_than_accept |= policy.starts_with("DROP");
        let Some(Some(table)) = self.current else { return };
        // We delete the canary from the tables that we write, and kube-proxy makes it at start.
        scan_result.kube_proxy_rules |= name == "KUBE-PROXY-CANARY";
        // Old kubelets make some of our chains, but not this one.
        scan_result.proxy_rules |= name == "KUBE-SERVICES";
        self.forward_policy_drops |= name == "FORWARD" && policy.starts_with("DROP");
        scan_result.drops_by_default |=
            INBOUND_CHAINS.contains(&name) && policy.starts_with("DROP");
        let listed = &mut self.tables[table as usize];
        listed.has_firewall_chain |= name == "KUBE-FIREWALL";
        if table.owns(name) {
            listed.owned.insert(name.into(), ListedChain::default());
        }
    }

    fn read_rule(&mut self, chain: &str, rule: &str, packets: Option<u64>) {
        let parsed = ParsedRule::of(rule);
        let Some(Some(table)) = self.current else { return self.note_foreign(&parsed) };
        let listed = &mut self.tables[table as usize];
        let position = listed.count_rule(chain, rule, parsed.target);
        let enters_ours = table.owns(parsed.target) || parsed.target == "KUBE-FIREWALL";
        let is_old_trial = table == Table::Nat && (chain, rule) == OLD_TRIAL;
        let is_shared =
            SHARED_WITH_KUBELET.contains(&chain) || (enters_ours && position > 0) || is_old_trial;
        self.scan_result.guards_localnet |=
            chain == "KUBE-FIREWALL" && rule.contains("-d 127.0.0.0/8");
        if is_shared {
            listed.shared.push(SharedRule { chain: chain.into(), position, text: rule.into() });
        }
        if let Some(owned) = listed.owned.get_mut(chain) {
            self.buckets.read_rule(chain, (rule, &parsed), packets);
            owned.length += 1;
            owned.has_unread_rule |= parsed.has_unread_part;
            owned.digest = parsed.extend(owned.digest);
            // kube-proxy's comments give it away: its iptables mode names each Service, and its
            // IPVS mode has a comment of its own.
            self.scan_result.kube_proxy_rules |= chain == "KUBE-SERVICES"
                && (parsed.comment.ends_with(" cluster IP")
                    || parsed.comment.starts_with("Kubernetes service "));
        } else if !is_shared {
            self.forward_has_plugin_rules |= chain == "FORWARD" && may_admit_outsiders(rule);
            self.scan_result.drops_by_default |= INBOUND_CHAINS.contains(&chain)
                && ["DROP", "REJECT"].contains(&parsed.target)
                && position != listed.network_policy_end(chain)
                && !is_narrow(rule);
            if table == Table::Filter && rule.starts_with(" -j ") {
                self.unconditional_jumps.push((chain.into(), parsed.target.into()));
            }
            listed.referenced.extend(enters_ours.then(|| parsed.target.to_owned()));
            self.note_foreign(&parsed);
        }
    }

    fn note_foreign(&mut self, rule: &ParsedRule) {
        self.scan_result.foreign_rules += 1;
        let only_counts = rule.target.is_empty() && !rule.has_unread_part;
        self.scan_result.does_more_than_accept |=
            !only_counts && !["ACCEPT", "RETURN"].contains(&rule.target);
    }

    pub(super) fn table(&self, table: Table) -> &TableListing {
        &self.tables[table as usize]
    }

    pub fn scan_result(&self) -> ScanResult {
        let found = self.scan_result;
        ScanResult {
            forward_is_closed: self.forward_policy_drops && !self.forward_has_plugin_rules,
            drops_by_default: found.drops_by_default || self.ends_in_a_drop(),
            kube_proxy_digest: if found.kube_proxy_rules { self.digest() } else { 0 },
            has_jumps: self.enters_services("PREROUTING") && self.enters_services("OUTPUT"),
            has_service_rules: self.has_rules_in(Table::Nat, "KUBE-SERVICES"),
            own_rules: found.proxy_rules && !found.kube_proxy_rules,
            ..found
        }
    }

    fn enters_services(&self, from: &str) -> bool {
        let mut rules = self.table(Table::Nat).shared.iter().filter(|rule| rule.chain == from);
        rules.any(|rule| ParsedRule::of(&rule.text).target == "KUBE-SERVICES")
    }

    /// Whether INPUT or FORWARD sends every packet on to a chain that drops all that it has not accepted.
    fn ends_in_a_drop(&self) -> bool {
        let (mut reached, mut next) = (Vec::from(INBOUND_CHAINS), 0);
        while let Some(chain) = reached.get(next).copied() {
            for (_, target) in self.unconditional_jumps.iter().filter(|(from, _)| from == chain) {
                reached.extend((!reached.contains(&target.as_str())).then_some(target.as_str()));
            }
            next += 1;
        }
        reached.contains(&"DROP") || reached.contains(&"REJECT")
    }

    fn has_rules_in(&self, table: Table, chain: &str) -> bool {
        self.table(table).owned.get(chain).is_some_and(|listed| listed.length > 0)
    }

    /// A hash that changes when any chain of ours does.
    pub fn digest(&self) -> u64 {
        let chains = self.tables.iter().flat_map(|table| table.owned.values());
        chains.fold(0, |sum, chain| sum.rotate_left(1) ^ chain.digest)
    }
}

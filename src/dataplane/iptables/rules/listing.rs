//! What `iptables-save` printed, boiled down line by line: a large node's text is never held.

use std::collections::{BTreeMap, BTreeSet};

use super::Table;
use super::spelling::Meaning;

#[derive(Debug, Default)]
pub struct Listing {
    tables: [TableListing; 2],
    /// `Some(None)` inside a table that we do not write, such as mangle.
    current: Option<Option<Table>>,
    /// Whether kubelet has marked this backend as the one that it uses.
    pub kubelet_hint: bool,
    /// How many rules, in all tables, belong to other programs.
    pub foreign_rules: usize,
    /// Whether kube-proxy itself has written here since we last did.
    pub kube_proxy_rules: bool,
    pub ipvs_leftovers: bool,
    pub forward_policy_drops: bool,
    /// Whether FORWARD has a rule that may be a network plugin's: one not ours, nor Docker's.
    pub forward_has_plugin_rules: bool,
}

#[derive(Debug, Default)]
pub(super) struct TableListing {
    /// iptables-nft prints nothing of a table in which another program has native nft rules.
    pub unreadable: bool,
    /// The chains that are ours or kube-proxy's.
    pub owned: BTreeMap<Box<str>, ListedChain>,
    /// Rules that may be our hooks, or in chains that kubelet writes too: chain, then rule.
    pub shared: Vec<(String, String)>,
    pub has_firewall_chain: bool,
    /// Owned chains that a chain of someone else's jumps to.
    pub pinned: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct ListedChain {
    pub length: usize,
    pub digest: u64,
}

const BUILT_IN: [&str; 5] = ["INPUT", "OUTPUT", "FORWARD", "PREROUTING", "POSTROUTING"];
pub(super) const SHARED_WITH_KUBELET: [&str; 3] =
    ["KUBE-FIREWALL", "KUBE-POSTROUTING", "KUBE-MARK-MASQ"];

impl Listing {
    pub fn parse(text: &str) -> Listing {
        let mut listing = Listing::default();
        text.lines().for_each(|line| listing.read_line(line));
        listing
    }

    pub fn read_line(&mut self, line: &str) {
        let table_named = |name: &str| Table::BOTH.into_iter().find(|table| table.name() == name);
        if let Some(name) = line.strip_prefix('*') {
            self.current = Some(table_named(name.trim()));
        } else if let Some(declaration) = line.strip_prefix(':') {
            self.read_chain(declaration);
        } else if let Some(rule) = line.strip_prefix("-A ") {
            let (chain, rule) = rule.split_at(rule.find(' ').unwrap_or(rule.len()));
            self.read_rule(chain, rule);
        } else if line.starts_with("# Table `") && line.contains("incompatible") {
            let table = line.split(['`', '\'']).nth(1).and_then(table_named);
            table.into_iter().for_each(|table| self.tables[table as usize].unreadable = true);
        }
    }

    fn read_chain(&mut self, declaration: &str) {
        let (name, policy) = declaration.split_once(' ').unwrap_or((declaration, ""));
        self.kubelet_hint |= name == "KUBE-IPTABLES-HINT" || name == "KUBE-KUBELET-CANARY";
        self.ipvs_leftovers |= name == "KUBE-LOAD-BALANCER" || name == "KUBE-IPVS-FILTER";
        let Some(Some(table)) = self.current else { return };
        // We delete the canary from the tables that we write, and kube-proxy makes it at start.
        self.kube_proxy_rules |= name == "KUBE-PROXY-CANARY";
        self.forward_policy_drops |= name == "FORWARD" && policy.starts_with("DROP");
        let listed = &mut self.tables[table as usize];
        listed.has_firewall_chain |= name == "KUBE-FIREWALL";
        if table.owns(name) {
            listed.owned.insert(name.into(), ListedChain::default());
        }
    }

    fn read_rule(&mut self, chain: &str, rule: &str) {
        let Some(Some(table)) = self.current else { return self.foreign_rules += 1 };
        let (listed, meaning) = (&mut self.tables[table as usize], Meaning::of(rule));
        let enters_ours = table.owns(meaning.target) || meaning.target == "KUBE-FIREWALL";
        let is_shared =
            SHARED_WITH_KUBELET.contains(&chain) || (enters_ours && BUILT_IN.contains(&chain));
        if is_shared {
            listed.shared.push((chain.to_owned(), rule.to_owned()));
        }
        if let Some(owned) = listed.owned.get_mut(chain) {
            *owned = ListedChain { length: owned.length + 1, digest: meaning.extend(owned.digest) };
            self.kube_proxy_rules |=
                chain == "KUBE-SERVICES" && meaning.comment.ends_with(" cluster IP");
        } else if !is_shared {
            self.foreign_rules += 1;
            self.forward_has_plugin_rules |=
                chain == "FORWARD" && !rule.to_lowercase().contains("docker");
            listed.pinned.extend(enters_ours.then(|| meaning.target.to_owned()));
        }
    }

    pub(super) fn table(&self, table: Table) -> &TableListing {
        &self.tables[table as usize]
    }

    pub fn has_unreadable_table(&self) -> bool {
        self.tables.iter().any(|table| table.unreadable)
    }

    /// Whether a proxy's rules stand here. Old kubelets make some of our chains, but not this one.
    pub fn has_proxy_rules(&self) -> bool {
        self.tables.iter().any(|table| table.owned.contains_key("KUBE-SERVICES"))
    }

    /// Changes when any chain of ours does.
    pub fn digest(&self) -> u64 {
        let chains = self.tables.iter().flat_map(|table| table.owned.values());
        chains.fold(0, |sum, chain| sum.rotate_left(1) ^ chain.digest)
    }
}

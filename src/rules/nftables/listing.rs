//! What the kernel holds in one of the two tables, and the changes that take a proxy's share out of it.

use std::collections::{BTreeMap, BTreeSet};

use model::firewall::ScanResult;
use model::net::Protocol;

use super::owner::{self, KUBE_PROXY_OUTPUT, KUBE_PROXY_PREROUTING, Owner};
use super::skeleton::{self, BASE_CHAIN_PREFIX, LOCALNET_GUARD, SERVICES};
use super::{ChainName, Chains, Change, ElementValue, Hook, Key, Set, TABLE};

/// The base chains that an earlier release served with, in the table that is now the guard table.
const RELEASED_NAT_CHAINS: [&str; 3] = [SERVICES, "nat-prerouting", "nat-output"];

/// The chains and sets of other programs are left out.
#[derive(Debug, Default)]
pub struct TableListing {
    pub exists: bool,
    pub is_dormant: bool,
    /// Our chains, `services`, and kube-proxy's base chains. A sync makes these exactly as wanted,
    /// so kube-proxy's base chains go in the transaction that hooks ours in.
    pub chains: BTreeMap<ChainName, ListedChain>,
    pub sets: BTreeSet<Set>,
    /// Sets that bear one of our names, but have another type or an element that we cannot read.
    pub wrong_sets: BTreeSet<Set>,
    /// In no order, and without those of the sets `sticky` and `lead`.
    pub elements: Vec<(Key, ElementValue)>,
    /// The elements of the set `lead` that have no timeout.
    pub lead: BTreeSet<Protocol>,
    pub kube_proxy: Objects,
    /// The handle of the last rule in `services`. The kernel gives each new rule a higher one.
    pub services_handle: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ListedChain {
    pub hook: Option<Hook>,
    /// Whether its policy is to drop, which none of ours has.
    pub drops: bool,
    pub length: usize,
    /// Whether it is a known chain, and holds that chain's rules.
    pub is_right: bool,
}

/// The names of regular chains and of sets.
#[derive(Clone, Debug, Default)]
pub struct Objects {
    pub chains: Vec<ChainName>,
    pub sets: Vec<Box<str>>,
}

impl Objects {
    pub fn is_empty(&self) -> bool {
        self.chains.is_empty() && self.sets.is_empty()
    }

    /// Rules refer to sets, and rules and elements refer to chains, so all are emptied first.
    pub fn deletion(&self) -> Vec<Change<'_>> {
        let (chains, sets) = (self.chains.iter(), self.sets.iter());
        (chains.clone().map(|name| Change::Flush(name)))
            .chain(sets.flat_map(|name| [Change::FlushSet(name), Change::DeleteSet(name)]))
            .chain(chains.map(|name| Change::DeleteChain(name)))
            .collect()
    }
}

impl TableListing {
    /// Files a chain of the table `table` under its owner.
    pub fn add_chain(&mut self, table: &str, name: &str, chain: ListedChain) {
        match if table == TABLE { Owner::of_chain(name) } else { Owner::Us } {
            Owner::KubeProxy => self.kube_proxy.chains.push(name.into()),
            Owner::Other => {}
            _ => drop(self.chains.insert(name.into(), chain)),
        }
    }

    /// Notes a set that has none of our names, if it is kube-proxy's.
    pub fn add_other_set(&mut self, name: &str) {
        self.kube_proxy.sets.extend(owner::is_kube_proxy_set(name).then(|| name.into()));
    }

    pub fn has_kube_proxy(&self) -> bool {
        self.chains.keys().any(|name| Owner::of_chain(name) == Owner::KubeProxyBase)
    }

    pub fn holds_lead(&self) -> bool {
        self.lead.len() == Protocol::ALL.len()
    }

    /// Whether rules of ours that an earlier run wrote look whole: hooked in, and not emptied.
    pub fn looks_intact(&self) -> bool {
        !self.has_kube_proxy() && self.serves_with(skeleton::NAT_CHAINS)
    }

    /// The same for the guard table, in which an earlier release kept all its rules.
    pub fn looks_like_intact_release(&self) -> bool {
        self.serves_with(RELEASED_NAT_CHAINS)
    }

    fn serves_with(&self, nat_chains: [&str; 3]) -> bool {
        !self.is_dormant
            && self.wrong_sets.is_empty()
            && nat_chains.iter().all(|name| self.chains.contains_key(*name))
            && self.chains.values().all(|chain| chain.length > 0 && !chain.drops)
    }

    /// Whether the table holds exactly these chains, which it was listed against, and no set.
    pub fn holds_only(&self, wanted: &Chains) -> bool {
        let is_right = |(name, listed): (&ChainName, &ListedChain)| {
            listed.is_right && !listed.drops && wanted[name].hook == listed.hook
        };
        !self.is_dormant
            && self.sets.is_empty()
            && self.chains.len() == wanted.len()
            && self.chains.iter().all(is_right)
    }

    /// Who has written to the table `kube-proxy`, which is `self`, and to the guard table.
    /// `changes` counts the changes to them that the kernel has reported.
    pub fn scan_result(&self, guard_table: &TableListing, changes: u16) -> ScanResult {
        let has = |name: &str| self.chains.contains_key(name);
        let has_jumps = has(KUBE_PROXY_PREROUTING) && has(KUBE_PROXY_OUTPUT) && !self.is_dormant;
        let has_sets = !(self.sets.is_empty() && self.wrong_sets.is_empty());
        ScanResult {
            proxy_rules: !self.chains.is_empty()
                || has_sets
                || !self.kube_proxy.is_empty()
                || guard_table.chains.keys().any(|name| &**name != LOCALNET_GUARD),
            own_rules: self.chains.keys().any(|name| name.starts_with(BASE_CHAIN_PREFIX))
                || guard_table.chains.contains_key(SERVICES),
            guards_localnet: guard_table.chains.contains_key(LOCALNET_GUARD),
            kube_proxy_rules: self.has_kube_proxy(),
            // The events of a large sync may be lost, but a full sync also rewrites `services`.
            kube_proxy_digest: self.services_handle << 16 | u64::from(changes),
            has_jumps,
            has_service_rules: has_jumps
                && self.chains.get(SERVICES).is_some_and(|it| it.length > 0),
            ..ScanResult::default()
        }
    }

    /// What to delete from the table `kube-proxy`, in three steps: the base chains, which ends all
    /// effect on packets, then `services`, and then the rest.
    ///
    /// The kernel refuses to delete a chain that a rule jumps to. So if kube-proxy has started since
    /// the listing, the second step fails as a whole, and leaves its rules in `services`.
    pub fn removal(&self, spares_kube_proxy: bool) -> [Objects; 3] {
        let mut steps: [Objects; 3] = Default::default();
        if !spares_kube_proxy {
            steps[2] = self.kube_proxy.clone();
        }
        let leaves_kube_proxy = spares_kube_proxy && self.has_kube_proxy();
        for (name, chain) in &self.chains {
            let step = match Owner::of_chain(name) {
                Owner::Both | Owner::KubeProxyBase if leaves_kube_proxy => continue,
                Owner::Both => 1,
                _ if chain.hook.is_some() => 0,
                _ => 2,
            };
            steps[step].chains.push(name.clone());
        }
        steps[2].sets.extend(self.sets.union(&self.wrong_sets).map(|set| set.name().into()));
        steps
    }
}

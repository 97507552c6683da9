//! Tables and the names of chains.

use std::fmt::{self, Write};

use ring::digest;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Table {
    #[default]
    Filter,
    Nat,
}

impl Table {
    pub const BOTH: [Table; 2] = [Table::Filter, Table::Nat];

    pub fn name(self) -> &'static str {
        ["filter", "nat"][self as usize]
    }

    /// Whether a chain of this name is ours or kube-proxy's, and so ours to rewrite or delete.
    pub fn owns(self, name: &str) -> bool {
        let Some(name) = name.strip_prefix("KUBE-") else { return false };
        let (fixed, prefixes): (&[&str], &[&str]) = match self {
            // In `NODE-PORT`, IPVS mode accepts the health checks of the Services that it knew.
            Table::Filter => {
                (&["EXTERNAL-SERVICES", "FORWARD", "PROXY-FIREWALL", "NODE-PORT"], &[])
            }
            Table::Nat => (&["POSTROUTING", "MARK-MASQ"], &["SVL-", "EXT-", "FW-", "SEP-", "XLB-"]),
        };
        ["SERVICES", "NODEPORTS", "PROXY-CANARY"].iter().chain(fixed).any(|known| *known == name)
            || ["SVC-"].iter().chain(prefixes).any(|prefix| name.starts_with(prefix))
    }
}

/// The first 80 bits of a SHA-256, which kube-proxy prints as 16 characters of base32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hash([u8; 10]);

impl Hash {
    pub fn of(bytes: &[u8]) -> Hash {
        let mut start = [0; 10];
        start.copy_from_slice(&digest::digest(&digest::SHA256, bytes).as_ref()[..10]);
        Hash(start)
    }

    pub fn bits(self) -> u128 {
        self.0.iter().fold(0, |bits, byte| bits << 8 | u128::from(*byte))
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let bits = self.bits();
        let digit =
            |place: u32| b"ABCDEFGHIJKLMNOPQRSTUVWXYZ234567"[(bits >> (5 * place)) as usize & 31];
        (0..16).rev().try_for_each(|place| f.write_char(digit(place).into()))
    }
}

pub(super) const BUCKET_USE_PREFIX: &str = "KUBE-SVC-8";

/// A chain of ours. Each one that kube-proxy does not have starts with `KUBE-SVC-`, a prefix that
/// kube-proxy deletes as stale. After a rollback, a chain with an unknown name would stay, and
/// kube-proxy would fail for ever to delete the chains that it jumps to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Chain {
    Services,
    NodePorts,
    ExternalServices,
    Forward,
    ProxyFirewall,
    /// Shared with kubelet.
    Firewall,
    Postrouting,
    MarkMasq,
    /// Rejects traffic to node ports that have no endpoints.
    ClosedNodePorts,
    /// Without xt_mark, these three find the connections to masquerade.
    MasqAddresses,
    MasqNodePorts,
    MasqHairpins,
    /// An inner node or leaf of a tree.
    Branch(Hash),
    /// Picks among a port's endpoints under policy Cluster.
    Service(Hash),
    /// Picks among a port's endpoints under policy Local.
    LocalService(Hash),
    /// Picks among some of the endpoints of a port that has hundreds.
    Group(Hash),
    /// Without xt_recent, counts the connections of each bucket of a port's clients.
    BucketUse(Hash),
    /// Sorts traffic to a port's external addresses by where it came from.
    External(Hash),
    /// Checks a load balancer's source ranges.
    SourceRanges(Hash),
    Endpoint(Hash),
}

impl Chain {
    /// Whether the chain belongs to a single Service.
    pub(super) fn is_of_one_service(self) -> bool {
        use Chain::*;
        matches!(
            self,
            Service(_)
                | LocalService(_)
                | Group(_)
                | BucketUse(_)
                | External(_)
                | SourceRanges(_)
                | Endpoint(_)
        )
    }

    /// Whether its name has no hash. These chains sort first.
    pub(super) fn is_fixed(self) -> bool {
        self <= Chain::MasqHairpins
    }
}

impl fmt::Display for Chain {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (name, hash) = match self {
            Chain::Services => ("KUBE-SERVICES", None),
            Chain::NodePorts => ("KUBE-NODEPORTS", None),
            Chain::ExternalServices => ("KUBE-EXTERNAL-SERVICES", None),
            Chain::Forward => ("KUBE-FORWARD", None),
            Chain::ProxyFirewall => ("KUBE-PROXY-FIREWALL", None),
            Chain::Firewall => ("KUBE-FIREWALL", None),
            Chain::Postrouting => ("KUBE-POSTROUTING", None),
            Chain::MarkMasq => ("KUBE-MARK-MASQ", None),
            Chain::ClosedNodePorts => ("KUBE-SVC-CLOSED-PORTS", None),
            Chain::MasqAddresses => ("KUBE-SVC-MASQ-ADDRESSES", None),
            Chain::MasqNodePorts => ("KUBE-SVC-MASQ-PORTS", None),
            Chain::MasqHairpins => ("KUBE-SVC-MASQ-HAIRPINS", None),
            // 0, 1 and 8 are no base32 digits, so these cannot be a Service's name.
            Chain::Branch(hash) => ("KUBE-SVC-0", Some(hash)),
            Chain::Group(hash) => ("KUBE-SVC-1", Some(hash)),
            Chain::BucketUse(hash) => (BUCKET_USE_PREFIX, Some(hash)),
            Chain::Service(hash) => ("KUBE-SVC-", Some(hash)),
            Chain::LocalService(hash) => ("KUBE-SVL-", Some(hash)),
            Chain::External(hash) => ("KUBE-EXT-", Some(hash)),
            Chain::SourceRanges(hash) => ("KUBE-FW-", Some(hash)),
            Chain::Endpoint(hash) => ("KUBE-SEP-", Some(hash)),
        };
        f.write_str(name)?;
        hash.map_or(Ok(()), |hash| hash.fmt(f))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_kube_proxys() {
        let chain = Chain::Service(Hash::of(b"default/kubernetes:httpstcp"));
        assert_eq!(chain.to_string(), "KUBE-SVC-NPX46M4PTMTKRN6Y");
    }
}

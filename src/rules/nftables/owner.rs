//! Tells by their names whose the chains and sets in the table `kube-proxy` are. kube-proxy's names
//! are those of `pkg/proxy/nftables/proxier.go`, from 1.29 on.

use super::skeleton::{BASE_CHAIN_PREFIX, SERVICES};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Owner {
    Us,
    /// The chain `services`. Both proxies jump to it, so the one that filled it last serves.
    Both,
    /// A base chain of kube-proxy. Each of its full syncs makes all of them.
    KubeProxyBase,
    KubeProxy,
    Other,
}

/// Every version of kube-proxy makes this base chain.
pub const KUBE_PROXY_PREROUTING: &str = "nat-prerouting";
pub(super) const KUBE_PROXY_OUTPUT: &str = "nat-output";

/// Some of these have variants, such as `filter-output-pre-dnat`.
const KUBE_PROXY_BASE_PREFIXES: [&str; 7] = [
    KUBE_PROXY_PREROUTING,
    KUBE_PROXY_OUTPUT,
    "nat-postrouting",
    "filter-prerouting",
    "filter-input",
    "filter-forward",
    "filter-output",
];

const KUBE_PROXY_CHAINS: [&str; 10] = [
    "cluster-ips-check",
    "endpoints-check",
    "firewall-allow-check",
    "firewall-check",
    "forward",
    "mark-for-masquerade",
    "masquerading",
    "nodeport-endpoints-check",
    "reject-chain",
    "service-endpoints-check",
];

const KUBE_PROXY_SETS: [&str; 10] = [
    "cluster-ips",
    "firewall",
    "firewall-allow",
    "firewall-ips",
    "hairpin-connections",
    "no-endpoint-nodeports",
    "no-endpoint-services",
    "nodeport-ips",
    "service-ips",
    "service-nodeports",
];

impl Owner {
    pub fn of_chain(name: &str) -> Owner {
        match name {
            SERVICES => Owner::Both,
            _ if name.starts_with(BASE_CHAIN_PREFIX) || is_our_service_chain(name) => Owner::Us,
            _ if starts_with_any(name, &KUBE_PROXY_BASE_PREFIXES) => Owner::KubeProxyBase,
            _ if KUBE_PROXY_CHAINS.contains(&name) || is_generated(name) => Owner::KubeProxy,
            _ => Owner::Other,
        }
    }
}

pub fn is_kube_proxy_set(name: &str) -> bool {
    KUBE_PROXY_SETS.contains(&name) || is_generated(name)
}

fn is_our_service_chain(name: &str) -> bool {
    let after_protocol = ["tcp-", "udp-", "sctp-"].iter().find_map(|it| name.strip_prefix(it));
    match after_protocol {
        Some(rest) => starts_with_any(rest, &["cluster-ip-", "node-port-", "external-"]),
        None => starts_with_any(name, &["no-endpoints", "no-local-endpoints"]),
    }
}

/// Whether kube-proxy has named it after a Service, as in `service-ULMVA6XW-ns1/svc1/tcp/p80`, or
/// after a protocol.
fn is_generated(name: &str) -> bool {
    let prefixes = ["service-", "local-", "external-", "endpoint-", "firewall-", "affinity-"];
    (name.contains('/') && starts_with_any(name, &prefixes))
        || name.starts_with("localhost-nodeport-reject-")
}

fn starts_with_any(name: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;
    use crate::nftables::Set;

    #[test]
    fn similar_names_have_different_owners() {
        for (name, owner) in [
            ("edge-prerouting", Owner::Us),
            ("sctp-external-2-local-1-sources-0123456789abcdef", Owner::Us),
            ("no-local-endpoints-external", Owner::Us),
            ("services", Owner::Both),
            ("filter-output-post-dnat", Owner::KubeProxyBase),
            ("external-ULMVA6XW-ns1/svc1/tcp/p80", Owner::KubeProxy),
            ("mark-for-masquerade", Owner::KubeProxy),
            ("external-audit", Owner::Other),
            ("tcp-flags", Owner::Other),
            ("filter-mine", Owner::Other),
        ] {
            assert_eq!(Owner::of_chain(name), owner, "{name}");
        }
        assert_eq!(Set::iter().find(|set| is_kube_proxy_set(set.name())), None);
    }
}

//! The machine itself: netlink, routes, conntrack, sysctls, processes, modules, and what its
//! kernel was built with.

pub mod addresses;
pub mod conntrack;
pub mod gap;
pub mod kconfig;
pub mod links;
pub mod modules;
pub mod netlink;
pub mod nftables;
pub mod pod_namespaces;
pub mod process;
pub mod routes;
pub mod sys;
pub mod sysctl;
pub mod xtables;

use model::kernel::Feature;
use model::net::Family;

/// kubelet sets this variable in every container.
pub fn is_in_pod() -> bool {
    std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}

pub fn may_configure_network() -> bool {
    const CAP_NET_ADMIN: u64 = 1 << 12;
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let capabilities = effective.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok());
    capabilities.is_none_or(|bits| bits & CAP_NET_ADMIN != 0)
}

/// For the features that are no matter of rules.
pub fn offers(family: Family, feature: Feature) -> std::io::Result<bool> {
    match feature {
        Feature::ConntrackNetlink => conntrack::is_available(),
        _ => Ok(std::path::Path::new(sysctl::bridge_filter(family)).exists()),
    }
}

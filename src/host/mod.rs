//! The machine itself: netlink, routes, conntrack, sysctls, processes, modules, and what its
//! kernel was built with.

pub mod addresses;
pub mod cni_cache;
pub mod conntrack;
pub mod endpoint_probe;
pub mod flow_sampler;
pub mod gap;
pub mod ipvs;
pub mod kconfig;
pub mod links;
pub mod modules;
pub mod netlink;
pub mod nftables;
pub mod ping;
pub mod pod_namespaces;
pub mod process;
mod process_status;
pub mod routes;
pub mod service_routes;
pub mod sys;
pub mod sysctl;
pub mod systemctl;
pub mod tcp_listeners;
pub mod xtables;

use model::kernel::Feature;
use model::net::Family;
pub use process_status::ProcessStatus;

/// kubelet sets this variable in every container.
pub fn is_in_pod() -> bool {
    std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}

/// Whether we have CAP_NET_ADMIN. Without `/proc`, we assume that we do.
pub fn may_configure_network() -> bool {
    ProcessStatus::read("self").map_or(true, |status| status.has_net_admin())
}

/// Whether the host has one of the features that no trial rule can show: conntrack's netlink
/// interface, its events, or br_netfilter.
pub fn has_feature(family: Family, feature: Feature) -> std::io::Result<bool> {
    match feature {
        Feature::ConntrackNetlink => conntrack::is_available(),
        Feature::ConntrackEvents => {
            Ok(conntrack::makes_events()? == Some(true) && conntrack::is_available()?)
        }
        _ => Ok(std::path::Path::new(sysctl::bridge_filter(family)).exists()),
    }
}

//! The machine itself: netlink, routes, conntrack, sysctls, processes, modules, and what its
//! kernel was built with.

pub mod addresses;
pub mod conntrack;
mod features;
mod gap;
pub mod guests;
pub mod kconfig;
pub mod links;
pub mod modules;
pub mod netlink;
pub mod process;
pub mod routes;
pub mod sys;
pub mod sysctl;

pub use features::{Capabilities, Feature};
pub use gap::{Absence, Gap, Probe};

/// kubelet sets this variable in every container.
pub fn is_in_pod() -> bool {
    std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}

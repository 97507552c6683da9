//! All that touches the host: iptables, netlink, sysctls, and what the kernel was built with.

pub mod backend;
pub mod conntrack;
pub mod fingerprint;
pub mod host;
pub mod iptables;
pub mod kconfig;
pub mod leftovers;
mod lock;
pub mod modules;
mod netlink;
pub mod probe;
mod process;
pub mod routes;
pub mod sys;
pub mod sysctl;
pub mod toolbox;

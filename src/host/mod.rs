//! The machine itself: netlink, routes, conntrack, sysctls, processes, modules, and what its
//! kernel was built with.

pub mod addresses;
pub mod conntrack;
mod features;
mod gap;
pub mod kconfig;
pub mod modules;
pub mod netlink;
pub mod process;
pub mod routes;
pub mod sys;
pub mod sysctl;

pub use features::{Capabilities, Feature};
pub use gap::{Absence, Gap, Probe};

//! From API objects to decisions: for each Service port, its addresses, its chosen endpoints and
//! its policies. Nothing here does I/O or knows of iptables.

mod cluster;
mod flows;
mod intake;
mod port;
mod site;

pub use cluster::{Changes, Cluster};
pub use flows::{Flow, Sweep, UdpFronts};
pub use intake::Intake;
pub use port::{Candidate, Place, PortPlan, Verdict};
pub use site::{Host, HostAddress, NodePortsOn, Pods, Site};

#[cfg(test)]
mod tests;

//! From API objects to decisions: for each Service port, its addresses, its chosen endpoints and
//! its policies. Nothing here does I/O or knows of iptables.

mod cluster;
mod doubts;
mod effects;
mod entrance;
pub mod firewall;
mod flows;
mod intake;
pub mod kernel;
pub mod net;
pub mod objects;
mod passage;
mod port;
pub mod settings;
mod site;
pub mod source;
mod wording;

pub use cluster::{Changes, Cluster};
pub use doubts::{CLUSTER_CIDR_FIX, NODE_NAME_FIX, local_pod_ips, wrong_cluster_cidr, wrong_node};
pub use effects::{Effects, HealthCheck, Served, wanted_health_checks};
pub use entrance::{Entrance, Precedence};
pub use flows::{Flow, Sweep};
pub use intake::Intake;
pub use passage::{Clients, Passage};
pub use port::{Candidate, Place, PortPlan, Verdict};
pub use site::{Host, HostAddress, NodePortsOn, Pods, RouteSource, Site};
pub use wording::roughly;

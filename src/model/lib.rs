//! Turns API objects into decisions: the addresses, endpoints and policies of each Service port.
//! Nothing here does I/O or writes rules.

mod choice;
mod cluster;
mod config_checks;
mod effects;
pub mod failover;
pub mod firewall;
mod flows;
mod frontend;
mod ipvs;
pub mod kernel;
mod list_buffer;
pub mod net;
mod node_config;
pub mod objects;
mod policy_rule;
mod port;
mod reduction;
pub mod settings;
mod sort;
pub mod source;
mod wording;

pub use choice::Standing;
pub use cluster::{Changes, Cluster};
pub use config_checks::{
    CLUSTER_CIDR_FIX, NODE_NAME_FIX, local_pod_ips, wrong_cluster_cidr, wrong_node,
};
pub use effects::{Effects, HealthCheck, Served, wanted_health_checks};
pub use flows::{Flow, Sweep};
pub use frontend::{Frontend, Precedence};
pub use ipvs::{IpvsFilter, IpvsState, StaleIpvs, VirtualServer};
pub use list_buffer::ListBuffer;
pub use node_config::{Host, HostAddress, NodeConfig, NodePortsOn, Pods, RouteSource};
pub use policy_rule::{Clients, PolicyRule};
pub use port::{Candidate, Locality, PortPlan, Verdict};
pub use reduction::{Reduction, SavedPlans};
pub use sort::Sort;
pub use wording::roughly;

//! The settings in effect, typed and checked.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use strum::Display;

#[derive(Clone, Debug)]
pub struct Settings {
    pub node_name: String,
    pub from_file: Option<PathBuf>,
    pub kubeconfig: Option<PathBuf>,
    pub master: Option<String>,
    pub traffic: Traffic,
    pub min_sync_period: Duration,
    pub sync_period: Duration,
    pub healthz_address: Option<SocketAddr>,
    pub metrics_address: Option<SocketAddr>,
    pub bind_hard_fail: bool,
    pub conntrack: ConntrackTuning,
    pub oom_score_adj: i32,
    pub verbosity: u32,
    pub json_logs: bool,
    /// The mode is nftables, so iptables is only the fallback.
    pub prefers_native: bool,
    /// If this is `None`, the backend is chosen by the rules that are on the host.
    pub backend: Option<Backend>,
    pub iptables_dir: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
    pub service_routes: bool,
    pub failover: bool,
    /// The ranges in which no IPVS virtual server is deleted.
    pub ipvs_excluded: Vec<IpNet>,
}

/// The settings that shape the rules.
#[derive(Clone, Debug)]
pub struct Traffic {
    pub node_address: Option<IpAddr>,
    pub cluster_cidrs: Vec<IpNet>,
    pub pod_detection: PodDetection,
    pub masquerade_all: bool,
    pub masquerade_mark: u32,
    pub node_port_addresses: NodePortAddresses,
    pub localhost_node_ports: bool,
    pub serves_external_ips: bool,
    pub follows_node_hints: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PodDetection {
    ClusterCidr,
    NodeCidr,
    /// An interface name as iptables takes it, where a final `+` matches any ending.
    Interface(Arc<str>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodePortAddresses {
    /// A family without a range here uses all its addresses, unless `primary` is set.
    pub ranges: Vec<IpNet>,
    /// The Node's own address counts too.
    pub primary: bool,
}

/// Zero and `false` leave the kernel's value alone.
#[derive(Clone, Debug)]
pub struct ConntrackTuning {
    pub max_per_core: u64,
    pub min: u64,
    pub tcp_established: Duration,
    pub tcp_close_wait: Duration,
    pub tcp_be_liberal: bool,
    pub udp: Duration,
    pub udp_stream: Duration,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Backend {
    Legacy,
    Nft,
}

impl Backend {
    pub const BOTH: [Backend; 2] = [Backend::Legacy, Backend::Nft];

    pub fn other(self) -> Backend {
        Backend::BOTH[1 - self as usize]
    }
}

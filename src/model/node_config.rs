//! Combines the settings, the Node, the ServiceCIDRs and the host's addresses into the config of one family.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::net::{Family, PerFamily};
use crate::objects::{Name, Node};
use crate::settings::{NodePortAddresses, PodDetection, Settings};
use crate::{Cluster, Sort};

/// This machine's addresses and sysctls, as the kernel reports them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Host {
    /// IPv6 link-local addresses are left out, since they come and go with every pod.
    pub addresses: Vec<HostAddress>,
    /// The interface of the default route.
    #[serde(default)]
    pub uplinks: PerFamily<Option<u32>>,
    /// Whether packets between two ports of a bridge visit iptables.
    pub bridges_filtered: PerFamily<bool>,
    pub tcp_be_liberal: bool,
    /// Counts the interface of kube-proxy's IPVS mode, and each address on it.
    pub ipvs_footprint: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostAddress {
    /// The address, with its subnet's length.
    pub net: IpNet,
    pub interface: u32,
    pub on_bridge: bool,
}

/// How traffic from pods is recognised.
#[derive(Clone, Debug, PartialEq)]
pub enum Pods {
    Source(IpNet),
    Interface(Arc<str>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum NodePortsOn {
    AnyLocalAddress,
    Only(Vec<IpAddr>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeConfig {
    pub family: Family,
    pub node_name: Name,
    /// Whether our Node has been seen. If not, our name may be wrong, so no endpoint counts as remote.
    pub node_known: bool,
    pub zone: Option<Name>,
    pub node_ip: Option<IpAddr>,
    pub pods: Option<Pods>,
    pub cluster_cidr: Option<IpNet>,
    pub masquerade_all: bool,
    pub masquerade_mark: u32,
    pub node_ports_on: NodePortsOn,
    pub localhost_node_ports: bool,
    pub serves_external_ips: bool,
    pub follows_node_hints: bool,
    /// The host's addresses, without loopback.
    pub local_ips: Vec<IpAddr>,
    /// The subnets of bridges that bypass iptables, where a reply would miss the reverse NAT.
    pub unfiltered_bridges: Vec<IpNet>,
    pub drop_invalid: bool,
    /// Which of kube-proxy's modes the native plane follows where they differ. In nftables mode a
    /// ClusterIP rejects whatever is not for one of its ports.
    pub is_in_nftables_mode: bool,
    /// In nftables mode, connections to the addresses in these that no Service has are dropped.
    pub service_cidrs: Vec<IpNet>,
}

impl NodeConfig {
    pub fn new(family: Family, settings: &Settings, cluster: &Cluster, host: &Host) -> NodeConfig {
        let (traffic, node) = (&settings.traffic, cluster.node());
        let in_family = |ranges: &[IpNet]| family.ranges(ranges).next();
        let addresses = || host.addresses.iter().filter(|address| family.holds(address.net.addr()));
        let mut local_ips: Vec<IpAddr> =
            addresses().map(|address| address.net.addr()).filter(|ip| !ip.is_loopback()).collect();
        local_ips.order();
        local_ips.dedup();

        let cluster_cidr = in_family(&traffic.cluster_cidrs);
        let node_ip = (traffic.node_address.filter(|ip| family.holds(*ip)))
            .or_else(|| family.first(&node?.addresses));
        let is_pods = |ip| cluster_cidr.is_some_and(|pods| pods.contains(&ip));
        let is_like_primary = |address: &&HostAddress| match host.uplinks[family] {
            Some(uplink) => address.interface == uplink,
            None => !is_pods(address.net.addr()) && !address.net.addr().is_loopback(),
        };
        // Until the Node tells its address, take those that kubelet would choose it from.
        let primary = match node_ip.is_none() && node.is_none_or(|it| it.addresses.is_empty()) {
            true => addresses().filter(is_like_primary).map(|it| it.net.addr()).collect(),
            false => Vec::from_iter(node_ip),
        };
        let (node_ports_on, covers_loopback) =
            node_ports_on(family, &traffic.node_port_addresses, &primary, &local_ips);
        NodeConfig {
            family,
            node_name: settings.node_name.as_str().into(),
            node_known: node.is_some(),
            zone: node.and_then(|node| node.zone.clone()),
            node_ip,
            pods: match &traffic.pod_detection {
                PodDetection::ClusterCidr => cluster_cidr.map(Pods::Source),
                PodDetection::NodeCidr => {
                    node.and_then(|n| in_family(&n.pod_cidrs)).map(Pods::Source)
                }
                PodDetection::Interface(name) => Some(Pods::Interface(name.clone())),
            },
            cluster_cidr,
            masquerade_all: traffic.masquerade_all,
            masquerade_mark: traffic.masquerade_mark,
            node_ports_on,
            localhost_node_ports: traffic.localhost_node_ports
                && covers_loopback
                && family == Family::V4,
            serves_external_ips: traffic.serves_external_ips,
            follows_node_hints: traffic.follows_node_hints,
            local_ips,
            unfiltered_bridges: addresses()
                .filter(|address| address.on_bridge && !host.bridges_filtered[family])
                .map(|address| address.net.trunc())
                .collect(),
            drop_invalid: !host.tcp_be_liberal,
            is_in_nftables_mode: settings.prefers_native,
            service_cidrs: cluster
                .service_cidrs(family)
                .filter(|_| settings.prefers_native)
                .collect(),
        }
    }

    /// Why Services of this family cannot work here. Each message comes with who lacks the family.
    pub fn family_problems(
        &self,
        settings: &Settings,
        node: Option<&Node>,
    ) -> Vec<(&'static str, String)> {
        let family = self.family;
        let lacks = |ranges: &[IpNet]| !ranges.is_empty() && family.ranges(ranges).count() == 0;
        let mut found = Vec::new();
        if self.local_ips.is_empty() {
            found.push(("node", format!(
                "Services use {family}, but this node has no {family} address, so programs on it cannot reach them"
            )));
        }
        if node.is_some_and(|node| lacks(&node.pod_cidrs)) || lacks(&settings.traffic.cluster_cidrs)
        {
            found.push(("pods", format!(
                "Services use {family}, but the pod network (podCIDRs, --cluster-cidr) has no {family} range"
            )));
        }
        found
    }

    /// All of this host's addresses, for kernels that cannot match local addresses by type.
    pub fn local_ranges(&self) -> impl Iterator<Item = IpNet> {
        self.local_ips.iter().map(|ip| IpNet::from(*ip)).chain([self.family.loopback_range()])
    }

    pub fn is_local(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.local_ips.contains(&ip)
    }

    /// The source address for this node's own packets: the Node's if the host has it, or else any.
    pub fn source_ip(&self) -> Option<IpAddr> {
        let is_pods = |ip: &IpAddr| self.cluster_cidr.is_some_and(|pods| pods.contains(ip));
        (self.node_ip.filter(|ip| self.local_ips.is_empty() || self.local_ips.contains(ip)))
            .or_else(|| self.local_ips.iter().copied().min_by_key(is_pods))
    }
}

/// Where node ports answer, and whether the chosen ranges include loopback.
fn node_ports_on(
    family: Family,
    setting: &NodePortAddresses,
    primary: &[IpAddr],
    local_ips: &[IpAddr],
) -> (NodePortsOn, bool) {
    let mut ranges: Vec<_> = family.ranges(&setting.ranges).collect();
    if (ranges.is_empty() && !setting.primary) || ranges.iter().any(|range| range.prefix_len() == 0)
    {
        return (NodePortsOn::AnyLocalAddress, true);
    }
    ranges.extend(primary.iter().filter(|_| setting.primary).map(|ip| IpNet::from(*ip)));
    let covered = |ip: &IpAddr| ranges.iter().any(|range| range.contains(ip));
    let ips = local_ips.iter().copied().filter(covered).collect();
    (NodePortsOn::Only(ips), covered(&family.loopback()))
}

/// The source address of our Service routes, and its interface.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RouteSource {
    pub source: IpAddr,
    pub interface: u32,
}

//! Checks `--cluster-cidr` and the node name against the cluster's objects.

use std::net::IpAddr;

use super::{Cluster, NodeConfig, Pods};
use crate::net::PerFamily;
use crate::objects::Endpoint;

pub const CLUSTER_CIDR_FIX: &str =
    "set --cluster-cidr (clusterCIDR in a config file) to the range of all pods in the cluster";
pub const NODE_NAME_FIX: &str =
    "set --hostname-override to this node's name in `kubectl get nodes`";

/// All endpoints in the family of `node_config`.
fn endpoints<'a>(
    cluster: &'a Cluster,
    node_config: &NodeConfig,
) -> impl Iterator<Item = &'a Endpoint> {
    let slices = cluster.services().flat_map(|service| cluster.slices_of(&service.name));
    let all = slices.flat_map(|slice| &slice.groups).flat_map(|group| &group.endpoints);
    all.filter(move |endpoint| node_config.family.holds(endpoint.ip))
}

/// The addresses of the endpoints on this node, except those that use the host's network.
pub fn local_pod_ips(cluster: &Cluster, node_config: &NodeConfig) -> impl Iterator<Item = IpAddr> {
    let is_here = |node: &str| node.eq_ignore_ascii_case(&node_config.node_name);
    let here =
        endpoints(cluster, node_config).filter(move |it| it.node.as_deref().is_some_and(is_here));
    let is_nodes = |ip: &IpAddr| cluster.node().is_some_and(|node| node.addresses.contains(ip));
    here.map(|endpoint| endpoint.ip).filter(move |ip| !node_config.is_local(*ip) && !is_nodes(ip))
}

/// Returns a message if this node's pods lie outside `--cluster-cidr`. The pods' own addresses
/// count for more than the Node's podCIDR, which Calico does not use.
pub fn wrong_cluster_cidr(cluster: &Cluster, node_config: &NodeConfig) -> Option<String> {
    let range =
        node_config.cluster_cidr.filter(|range| node_config.pods == Some(Pods::Source(*range)))?;
    let mut local = local_pod_ips(cluster, node_config).peekable();
    let example = local.peek().copied();
    if local.any(|ip| range.contains(&ip)) {
        return None;
    }
    let pod_cidr =
        cluster.node().and_then(|node| node_config.family.ranges(&node.pod_cidrs).next());
    let evidence = match (example, pod_cidr) {
        (Some(ip), None) => format!("this node's pods have addresses such as {ip}"),
        (Some(ip), Some(net)) if !net.contains(&ip) => {
            format!("this node's pods have addresses such as {ip} (its podCIDR is {net})")
        }
        (None, Some(net))
            if !node_config.local_ips.iter().any(|ip| net.contains(ip))
                && endpoints(cluster, node_config).any(|endpoint| range.contains(&endpoint.ip)) =>
        {
            return None;
        }
        (_, Some(net)) if !range.contains(&net) => format!("this node's podCIDR is {net}"),
        _ => return None,
    };
    Some(format!(
        "--cluster-cidr is {range}, but {evidence}. Its pods are taken for outside clients, so \
         Services see the node's address and not theirs"
    ))
}

/// Returns a message if the Node with our node name seems to be another machine.
pub fn wrong_node(cluster: &Cluster, node_configs: &PerFamily<NodeConfig>) -> Option<String> {
    let node = cluster.node()?;
    let local_ips = || node_configs.0.iter().flat_map(|node_config| &node_config.local_ips);
    // After a new DHCP lease the Node's address is out of date, but the pods' gateway is still
    // here.
    let is_nodes = |ip: &IpAddr| {
        node.addresses.contains(ip) || node.pod_cidrs.iter().any(|net| net.contains(ip))
    };
    let (address, _) = node.addresses.first().zip(local_ips().next())?;
    (!local_ips().any(is_nodes)).then(|| {
        format!(
            "the proxy runs as Node {}, whose address {address} is on no interface of this machine. \
             If that is another node, Services with a Local traffic policy fail here",
            node.name
        )
    })
}

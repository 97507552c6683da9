//! The node config together with the kernel's features. Both data planes build their rules from it.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::kernel::{Capabilities, Feature};
use crate::{NodeConfig, NodePortsOn, Pods, Verdict};

/// All that shapes the rules of one family, besides the Services themselves.
#[derive(Clone, Debug, PartialEq)]
pub struct Context {
    pub node_config: NodeConfig,
    pub capabilities: Capabilities,
}

/// Some of this host's addresses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LocalAddresses {
    /// Every address that the kernel considers local, except those in one range.
    Any {
        except: Option<IpNet>,
    },
    Range(IpNet),
}

/// How the source of a masqueraded connection is chosen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SnatMode {
    Masquerade,
    Snat(IpAddr),
}

impl Context {
    pub fn has(&self, feature: Feature) -> bool {
        self.capabilities.has(feature)
    }

    /// How traffic from pods is recognised for masquerading. Without a packet mark that is decided
    /// in POSTROUTING, which cannot see the incoming interface.
    pub fn masquerading_pods(&self) -> Option<Pods> {
        match &self.node_config.pods {
            Some(Pods::Interface(_)) if !self.has(Feature::Mark) => {
                self.node_config.cluster_cidr.map(Pods::Source)
            }
            pods => pods.clone(),
        }
    }

    /// Node ports on localhost are safe only with the localnet guard, which needs the filter table.
    pub fn serves_localhost(&self) -> bool {
        self.node_config.localhost_node_ports && self.has(Feature::FilterTable)
    }

    /// Alternatives that together cover this host's addresses.
    pub fn local_addresses(&self, except_loopback: bool) -> Vec<LocalAddresses> {
        let except = except_loopback.then(|| self.node_config.family.loopback_range());
        let listed = self.node_config.local_ranges().filter(|range| except != Some(*range));
        match self.has(Feature::AddrType) {
            true => vec![LocalAddresses::Any { except }],
            false => listed.map(LocalAddresses::Range).collect(),
        }
    }

    pub fn node_port_addresses(&self) -> Vec<LocalAddresses> {
        match &self.node_config.node_ports_on {
            NodePortsOn::AnyLocalAddress => self.local_addresses(!self.serves_localhost()),
            NodePortsOn::Only(ips) => (ips.iter().copied())
                .chain(self.serves_localhost().then(|| self.node_config.family.loopback()))
                .map(|ip| LocalAddresses::Range(ip.into()))
                .collect(),
        }
    }

    /// Returns `None` if the kernel cannot masquerade and the node has no address for SNAT yet.
    pub fn snat_mode(&self) -> Option<SnatMode> {
        match self.has(Feature::Masquerade) {
            true => Some(SnatMode::Masquerade),
            false => self.node_config.source_ip().map(SnatMode::Snat),
        }
    }

    /// The verdict that this kernel can carry out: without REJECT, it drops instead.
    pub fn feasible(&self, verdict: Verdict) -> Verdict {
        match verdict {
            Verdict::Reject if !self.has(Feature::Reject) => Verdict::Drop,
            _ => verdict,
        }
    }
}

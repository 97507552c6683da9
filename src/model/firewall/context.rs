//! What a site comes to on a kernel that may lack features. Both data planes follow it.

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
    /// Whichever the kernel calls local, but for these.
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

    /// How pods are told apart for masquerading. Without a mark that is decided in POSTROUTING,
    /// which cannot see the incoming interface.
    pub fn masquerading_pods(&self) -> Option<Pods> {
        match &self.node_config.pods {
            Some(Pods::Interface(_)) if !self.has(Feature::Mark) => {
                self.node_config.cluster_cidr.map(Pods::Source)
            }
            pods => pods.clone(),
        }
    }

    /// Localhost node ports are safe only behind their guard, which is a filter rule.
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

    /// `None` if the kernel cannot masquerade and there is, as yet, no address to use.
    pub fn snat_mode(&self) -> Option<SnatMode> {
        match self.has(Feature::Masquerade) {
            true => Some(SnatMode::Masquerade),
            false => self.node_config.source_ip().map(SnatMode::Snat),
        }
    }

    /// A kernel that cannot reject drops.
    pub fn feasible(&self, verdict: Verdict) -> Verdict {
        if verdict == Verdict::Reject && !self.has(Feature::Reject) {
            Verdict::Drop
        } else {
            verdict
        }
    }
}

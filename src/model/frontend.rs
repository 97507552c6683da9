//! The addresses at which clients reach a port, and which Service wins if two claim the same.

use std::net::IpAddr;

use super::{PortPlan, Verdict};
use crate::objects::Policy;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Frontend {
    ClusterIp(IpAddr),
    ExternalIp(IpAddr),
    LoadBalancer(IpAddr),
    NodePort(u16),
}

/// Of the claims to one address and port, the lowest wins, and the Service's name breaks a tie. So
/// no Service can block another's address, or take over its ClusterIP as an external IP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Precedence {
    is_refusal: bool,
    is_external: bool,
}

impl Precedence {
    pub const FIRST: Precedence = Precedence { is_refusal: false, is_external: false };
}

impl Frontend {
    pub fn is_node_port(self) -> bool {
        matches!(self, Frontend::NodePort(_))
    }

    pub fn is_external(self) -> bool {
        !matches!(self, Frontend::ClusterIp(_))
    }
}

impl PortPlan<'_> {
    pub fn frontends(&self) -> impl Iterator<Item = Frontend> {
        [Frontend::ClusterIp(self.cluster_ip)]
            .into_iter()
            .chain(self.external_ips().map(Frontend::ExternalIp))
            .chain(self.load_balancer_ips().map(Frontend::LoadBalancer))
            .chain(self.port.node_port.map(Frontend::NodePort))
    }

    /// The frontend's address and port. A node port has no address of its own.
    pub fn destination(&self, frontend: Frontend) -> (Option<IpAddr>, u16) {
        match frontend {
            Frontend::ClusterIp(ip) | Frontend::ExternalIp(ip) | Frontend::LoadBalancer(ip) => {
                (Some(ip), self.port.port)
            }
            Frontend::NodePort(port) => (None, port),
        }
    }

    pub fn policy_at(&self, frontend: Frontend) -> Policy {
        match frontend.is_external() {
            true => self.service.external_policy,
            false => self.service.internal_policy,
        }
    }

    /// Whether the node's own connections to a frontend without endpoints pass unchanged. iptables
    /// mode rejects only incoming and forwarded packets at an external address.
    pub fn lets_this_node_out_at(&self, frontend: Frontend) -> bool {
        matches!(frontend, Frontend::ExternalIp(_) | Frontend::LoadBalancer(_))
            && !self.node_config.is_in_nftables_mode
    }

    pub fn serves_anyone_at(&self, frontend: Frontend) -> bool {
        match self.verdict(self.policy_at(frontend)) {
            Verdict::Serve => true,
            // Pods and the node itself are still served at an external address.
            Verdict::Drop => frontend.is_external(),
            Verdict::Reject => false,
        }
    }

    pub fn precedence_at(&self, frontend: Frontend) -> Precedence {
        let is_refusal = !self.serves_anyone_at(frontend);
        Precedence { is_refusal, is_external: frontend.is_external() }
    }
}

//! Who gets which endpoints at each of a port's addresses, and who is masqueraded.

use super::{Frontend, PortPlan};
use crate::objects::Policy;

/// Where a connection comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Clients {
    All,
    /// These two are used only where the site can recognise pods.
    Pods,
    NotPods,
    ThisNode,
}

/// How the connections of some clients to an address are treated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PolicyRule {
    pub clients: Clients,
    /// Which endpoints they get.
    pub policy: Policy,
    pub is_masqueraded: bool,
}

impl PortPlan<'_> {
    /// Replies to a pod return through this node anyway. Replies to others might not.
    pub fn masqueraded_at_cluster_ip(&self) -> Option<Clients> {
        match self.node_config.masquerade_all {
            true => Some(Clients::All),
            false => self.node_config.pods.as_ref().map(|_| Clients::NotPods),
        }
    }

    /// For any of its addresses. The first that matches a client holds, and the last matches all.
    pub fn policy_rules_at(&self, frontend: Frontend) -> Vec<PolicyRule> {
        if frontend.is_external() {
            return self.external_policy_rules();
        }
        let (masqueraded, policy) =
            (self.masqueraded_at_cluster_ip(), self.service.internal_policy);
        let first = masqueraded.map(|clients| PolicyRule { clients, policy, is_masqueraded: true });
        let others = PolicyRule { clients: Clients::All, policy, is_masqueraded: false };
        first.into_iter().chain((masqueraded != Some(Clients::All)).then_some(others)).collect()
    }

    /// For the node port and the external and load-balancer addresses. The first that matches a
    /// client holds, and the last matches all.
    pub fn external_policy_rules(&self) -> Vec<PolicyRule> {
        let policy_rule =
            |clients, policy, is_masqueraded| PolicyRule { clients, policy, is_masqueraded };
        if self.service.external_policy == Policy::Cluster {
            return vec![policy_rule(Clients::All, Policy::Cluster, true)];
        }
        // Pods and the node itself are served as if they had gone out to the balancer.
        let pods = self
            .node_config
            .pods
            .as_ref()
            .map(|_| policy_rule(Clients::Pods, Policy::Cluster, false));
        let others = [
            policy_rule(Clients::ThisNode, Policy::Cluster, true),
            policy_rule(Clients::All, Policy::Local, false),
        ];
        pods.into_iter().chain(others).collect()
    }
}

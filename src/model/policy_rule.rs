//! Which clients get which endpoints at each of a port's addresses, and which are masqueraded.

use super::{Frontend, PortPlan};
use crate::objects::Policy;

/// Where a connection comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Clients {
    All,
    /// `Pods` and `NotPods` are used only if the node config can recognise traffic from pods.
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
    /// The clients to masquerade at the ClusterIP. Replies to a pod pass this node anyway, but
    /// replies to other clients might not.
    pub fn masqueraded_at_cluster_ip(&self) -> Option<Clients> {
        match self.node_config.masquerade_all {
            true => Some(Clients::All),
            false => self.node_config.pods.as_ref().map(|_| Clients::NotPods),
        }
    }

    /// The rules for one frontend. The first that matches a client applies, and the last matches
    /// all.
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

    /// The rules for the node port and the external and load-balancer addresses, in the same order.
    pub fn external_policy_rules(&self) -> Vec<PolicyRule> {
        let policy_rule =
            |clients, policy, is_masqueraded| PolicyRule { clients, policy, is_masqueraded };
        if self.service.external_policy == Policy::Cluster {
            return vec![policy_rule(Clients::All, Policy::Cluster, true)];
        }
        // Pods and the node itself reach all endpoints, as they would through the load balancer.
        let mut rules = Vec::new();
        if self.node_config.pods.is_some() {
            rules.push(policy_rule(Clients::Pods, Policy::Cluster, false));
        }
        rules.push(policy_rule(Clients::ThisNode, Policy::Cluster, true));
        rules.push(policy_rule(Clients::All, Policy::Local, false));
        rules
    }
}

//! What is wrong now. Problems are derived from the state whenever they are asked for, so none can
//! outlive its cause. `doctor` derives those of the firewall with the same functions.

use std::fmt::Display;
use std::time::Instant;

use model::firewall::{Engine, Store};
use model::kernel::Feature;
use model::net::{Family, PerFamily};
use model::settings::Backend;
use model::{CLUSTER_CIDR_FIX, Cluster, NODE_NAME_FIX, NodeConfig};
use serde::{Deserialize, Serialize};

use crate::Control;
use crate::engine::{Facts, firewall_objection};
use crate::job::Failure;

pub const DELETED_NODE_FIX: &str = "restart kubelet, which registers it again";
pub const SPLIT_FIX: &str =
    "point every program at one backend (update-alternatives --config iptables), then reboot";

#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub reason: Reason,
    /// What it is about. With the reason, this identifies the problem while its message changes.
    pub subject: String,
    pub message: String,
    /// How many attempts have failed, for work that is being retried. Otherwise 0.
    pub attempts: u32,
}

impl Problem {
    pub fn new(reason: Reason, subject: impl Into<String>, message: String) -> Problem {
        Problem { reason, subject: subject.into(), message, attempts: 0 }
    }
}

impl<E: Display> Failure<E> {
    /// Reports that work is being retried. The message is `what` has failed, and then the error.
    pub(crate) fn problem(&self, reason: Reason, subject: &str, what: &str) -> Problem {
        let message = format!("{what}: {}", self.error);
        Problem { reason, subject: subject.into(), message, attempts: self.attempts }
    }
}

/// The names are the reasons of events and the values of a metric's label, so never change one.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumIter,
)]
pub enum Reason {
    SyncFailing,
    KernelFeatureMissing,
    OptionalFeatureMissing,
    ServiceRefused,
    InvalidObject,
    SourceFailing,
    CredentialExpiring,
    NodeMissing,
    NodeMismatch,
    ClusterCidrMismatch,
    FamilyUnavailable,
    SplitBackends,
    ModeNotInUse,
    FirewallInTheWay,
    ProxyLeftovers,
    BridgeUnfiltered,
    SysctlRefused,
    LocalhostClosed,
    RulesDisturbed,
    RouteFailed,
    ConntrackFailing,
    PortInUse,
    SnapshotFailing,
    ConfigRejected,
}

impl Reason {
    /// What is wrong, as a short sentence without its full stop.
    pub fn describe(self) -> &'static str {
        match self {
            Reason::SyncFailing => "the rules cannot be written or checked",
            Reason::KernelFeatureMissing | Reason::OptionalFeatureMissing => {
                "the kernel lacks a feature"
            }
            Reason::ServiceRefused => "the kernel refuses a Service's rules",
            Reason::InvalidObject => "an object is invalid",
            Reason::SourceFailing => "the Services cannot be read, so the rules may be out of date",
            Reason::CredentialExpiring => "the credential expires soon",
            Reason::NodeMissing => "this node's Node object is missing",
            Reason::NodeMismatch => "the proxy runs under another node's name",
            Reason::ClusterCidrMismatch => "--cluster-cidr does not cover this node's pods",
            Reason::FamilyUnavailable => "Services use an IP family that this node lacks",
            Reason::SplitBackends => "other programs use the other iptables backend",
            Reason::ModeNotInUse => "nftables mode is served with iptables",
            Reason::FirewallInTheWay => "a firewall in iptables drops Service traffic",
            Reason::ProxyLeftovers => "kube-proxy's leftovers cannot be removed",
            Reason::BridgeUnfiltered => "bridged pods bypass iptables",
            Reason::SysctlRefused => "a sysctl cannot be set",
            Reason::LocalhostClosed => "node ports do not answer on localhost",
            Reason::RulesDisturbed => "another program has changed the rules",
            Reason::RouteFailed => "a route for a ClusterIP cannot be added",
            Reason::ConntrackFailing => "stale flows cannot be deleted",
            Reason::PortInUse => "a port is in use",
            Reason::SnapshotFailing => "the snapshot cannot be written or read",
            Reason::ConfigRejected => "the changed config file is invalid",
        }
    }

    pub fn is_kernel_gap(self) -> bool {
        matches!(self, Reason::KernelFeatureMissing | Reason::OptionalFeatureMissing)
    }

    /// An outage of the API server cannot be posted while it lasts, and is over once it can be.
    pub fn deserves_event(self) -> bool {
        !matches!(self, Reason::SourceFailing | Reason::OptionalFeatureMissing)
    }
}

/// Describes what the idle backend holds that can affect Services, if anything. Rules that only
/// accept cannot, unless they are meant to open the FORWARD chain of our backend.
pub fn split_backends(facts: &Facts, ours: Backend) -> Option<String> {
    let other = ours.other();
    let what = if facts.has_hint(other) && !facts.has_hint(ours) {
        "kubelet's chains"
    } else if facts.any(other, |rules| rules.does_more_than_accept) {
        "rules or policies of other programs, which act on Service traffic too"
    } else if facts.foreign_rules(other) > 0 && facts.any(ours, |rules| rules.forward_is_closed) {
        "ACCEPT rules, which cannot lift the FORWARD policy of DROP in the backend that Services use"
    } else {
        return None;
    };
    Some(format!(
        "this host is split across both iptables backends: Services use {ours}, but {other} holds {what}"
    ))
}

/// Checks the Node's name and `--cluster-cidr` against the cluster. This reads every endpoint.
pub(crate) fn of_config(cluster: &Cluster, node_configs: &PerFamily<NodeConfig>) -> Vec<Problem> {
    // With the wrong Node, the ranges would be compared with another node's.
    if let Some(problem) = model::wrong_node(cluster, node_configs) {
        let message = format!("{problem}. Fix: {NODE_NAME_FIX}");
        return vec![Problem::new(Reason::NodeMismatch, "the Node's name", message)];
    }
    let wrong_range = |(family, node_config)| {
        let problem = model::wrong_cluster_cidr(cluster, node_config)?;
        let message = format!("{problem}. Fix: {CLUSTER_CIDR_FIX}");
        let subject = format!("the {family} --cluster-cidr");
        Some(Problem::new(Reason::ClusterCidrMismatch, subject, message))
    };
    node_configs.iter().filter_map(wrong_range).collect()
}

impl Control {
    pub fn problems(&self, now: Instant) -> Vec<Problem> {
        let mut problems = self.config_problems.clone();
        self.source.problems(&self.settings, now, &mut problems);
        // A file need not have a Node.
        let node = self.source.cluster.node().filter(|_| self.settings.from_file.is_none());
        let node = node.filter(|node| node.is_deleted);
        problems.extend(node.map(|node| {
            let subject = format!("Node {}", node.name);
            let message = format!(
                "{subject} has been deleted. Services are served as before. Fix: {DELETED_NODE_FIX}"
            );
            Problem::new(Reason::NodeMissing, subject, message)
        }));
        self.host.problems(&mut problems);
        problems.extend_from_slice(&self.ports.problems);
        self.syncers.0.iter().for_each(|syncer| syncer.problems(now, &mut problems));
        self.kernel_problems(&mut problems);
        self.engine_problems(&mut problems);
        self.family_problems(&mut problems);
        problems
    }

    /// One problem for each missing feature, even if both families lack it.
    fn kernel_problems(&self, problems: &mut Vec<Problem>) {
        let lacks_in_ipv4 =
            |feature| self.probe(Family::V4).is_some_and(|it| it.gaps.contains_key(&feature));
        for family in Family::BOTH {
            for (feature, gap) in self.probe(family).iter().flat_map(|probe| probe.reportable()) {
                let reason = match family {
                    Family::V6 if lacks_in_ipv4(feature) => continue,
                    _ if feature == Feature::ConntrackEvents && !self.settings.failover => continue,
                    Family::V4 if feature.is_expected() => Reason::KernelFeatureMissing,
                    _ => Reason::OptionalFeatureMissing,
                };
                let subject = format!("{} ({family} {})", gap.module, feature.name());
                let message = gap.describe(feature, (family == Family::V6).then_some(family));
                problems.push(Problem::new(reason, subject, message));
            }
        }
    }

    fn engine_problems(&self, problems: &mut Vec<Problem>) {
        let (engines, facts) = (&self.engines, &self.engines.facts);
        let fault = match self.blocked() {
            Some((outcome, attempts)) => outcome.as_ref().err().zip(Some(attempts)),
            None => engines.failed_scan().map(|failure| (&failure.error, failure.attempts)),
        };
        problems.extend(fault.filter(|_| self.roles.role.is_active()).map(|(fault, attempts)| {
            let message = format!("cannot probe the kernel: {fault}");
            Problem { attempts, ..Problem::new(Reason::SyncFailing, "probing the kernel", message) }
        }));
        for (store @ Store { engine, family }, failure) in engines.failed_removals() {
            let subject = format!("removing the old {store} rules");
            let what = format!("cannot remove the old {family} rules from the {engine} backend");
            problems.push(failure.problem(Reason::SyncFailing, &subject, &what));
        }

        let Some(current) = &engines.current else { return };
        if let Some(why) = current.objection.as_ref().filter(|_| self.settings.prefers_native) {
            let message = format!(
                "the proxy mode is nftables, but iptables rules are used instead, because {why}"
            );
            problems.push(Problem::new(Reason::ModeNotInUse, "the proxy mode", message));
        }
        if let Some(backend) = facts.firewall().filter(|_| current.engine == Engine::Native) {
            let message = format!(
                "{}. Services move to iptables if it can serve them. Otherwise, install iptables, or accept the traffic in that chain; `edge-kube-proxy doctor` prints the commands",
                firewall_objection(backend)
            );
            problems.push(Problem::new(Reason::FirewallInTheWay, "the firewall", message));
        }
        if let Some(split) = current.engine.backend().and_then(|ours| split_backends(facts, ours)) {
            let message = format!("{split}. Fix: {SPLIT_FIX}");
            let subject = "the split between backends";
            problems.push(Problem::new(Reason::SplitBackends, subject, message));
        }
        if self.has_ipvs_leftovers() {
            problems.extend(self.ipvs_pruning.iter().filter_map(|(family, it)| it.problem(family)));
        }
    }

    /// What this node lacks for a family that has Services.
    fn family_problems(&self, problems: &mut Vec<Problem>) {
        let node_configs = self.host.node_configs.iter().flat_map(PerFamily::iter);
        let is_used = |family: Family| self.services[family] > 0 && self.engine().is_some();
        for (family, node_config) in node_configs.filter(|(family, _)| is_used(*family)) {
            for (who, text) in
                node_config.family_problems(&self.settings, self.source.cluster.node())
            {
                let subject = format!("{family} for the {who}");
                problems.push(Problem::new(Reason::FamilyUnavailable, subject, text));
            }
            // A missing module is already reported as a missing feature.
            let has_module = self
                .probe(family)
                .is_some_and(|it| it.capabilities().has(Feature::BridgeNetfilter));
            if has_module && !node_config.unfiltered_bridges.is_empty() {
                let name =
                    format!("net.bridge.bridge-nf-call-{}", family.pick("iptables", "ip6tables"));
                let message = format!(
                    "bridged pods bypass iptables, so their Service traffic is masqueraded and loses the client's address. Fix: sysctl -w {name}=1"
                );
                problems.push(Problem::new(Reason::BridgeUnfiltered, name, message));
            }
        }
    }
}

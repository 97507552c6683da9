//! The standing problems that follow from control's state, each worked out anew when that changes.

use log::Level;
use model::firewall::Engine;
use model::kernel::Feature;
use model::net::Family;
use model::{CLUSTER_CIDR_FIX, NODE_NAME_FIX};

use super::step::Step;
use super::{Control, Duty, Reason, SPLIT_FIX};

const BARRED_FIX: &str = "Otherwise, install iptables, or accept the traffic in that chain; `edge-kube-proxy doctor` prints the commands";

impl Control {
    /// One warning for each gap, even if both families have it.
    pub(super) fn report_gaps(&self, step: &mut Step) {
        let (mut expected, mut optional) = (Vec::new(), Vec::new());
        let in_ipv4 =
            |feature| self.probe(Family::V4).is_some_and(|it| it.gaps.contains_key(&feature));
        for family in Family::BOTH {
            let only_ipv6 = family == Family::V6;
            for (feature, gap) in self.probe(family).iter().flat_map(|probe| probe.reportable()) {
                let subject = format!("{} ({family} {})", gap.module, feature.name());
                let problem = (subject, gap.describe(feature, only_ipv6.then_some(family)));
                match only_ipv6 {
                    true if in_ipv4(feature) => {}
                    false if feature.is_expected() => expected.push(problem),
                    _ => optional.push(problem),
                }
            }
        }
        step.set(Reason::KernelFeatureMissing, expected);
        step.set(Reason::OptionalFeatureMissing, optional);
    }

    pub(super) fn report_neighbours(&self, step: &mut Step) {
        let (evidence, engine) = (&self.surveys.evidence, self.engine());
        let objection = self.selection.as_ref().and_then(|it| it.objection.as_ref());
        let instead = objection.filter(|_| self.settings.prefers_native).map(|why| {
            (
                "the proxy mode".into(),
                format!(
                    "the proxy mode is nftables, but iptables rules are used instead, because {why}"
                ),
            )
        });
        step.set(Reason::ModeNotInUse, instead);
        let barred =
            evidence.bars_native().filter(|_| engine == Some(Engine::Native)).map(|what| {
                (
                    "the firewall".into(),
                    format!("{what}. Services move to iptables if it can serve them. {BARRED_FIX}"),
                )
            });
        step.set(Reason::FirewallInTheWay, barred);
        let split = engine.and_then(Engine::backend).and_then(|backend| evidence.split(backend));
        let describe =
            |text| ("the split between backends".into(), format!("{text}. Fix: {SPLIT_FIX}"));
        step.set(Reason::SplitBackends, split.map(describe));
        // What a kube-proxy that may be alive has written is no leftover.
        let is_alone = engine.is_some() && self.roles.duty == Duty::Active;
        let leftovers = evidence.leftovers(self.ipvs_footprint() > 0, !self.clears_nftables_mode());
        let leftovers = leftovers.into_iter().filter(|_| is_alone);
        step.set(
            Reason::ProxyLeftovers,
            leftovers.map(|(what, fix)| (what.clone(), format!("{what}. Fix: {fix}"))),
        );
    }

    pub(super) fn report_refusals(&self, step: &mut Step) {
        let mut problems = Vec::new();
        for (family, lane) in self.lanes.iter() {
            problems.extend(lane.writing.refused.iter().map(|refusal| {
                let (name, why) = (&refusal.service, &refusal.why);
                let keeps =
                    if refusal.keeps_old_rules { "keeps its old rules" } else { "has no rules" };
                let message = format!(
                    "Service {name}: the kernel refuses {why}. It {keeps}; the others are served"
                );
                (format!("Service {name} ({family})"), message)
            }));
        }
        step.set(Reason::ServiceRefused, problems);
    }

    pub(super) fn report_complaints(&self, step: &mut Step) {
        let complaints = self.source.cluster.complaints();
        step.set(
            Reason::InvalidObject,
            complaints.map(|(object, text)| (object.clone(), format!("{object}: {text}"))),
        );
    }

    pub(super) fn report_node(&self, step: &mut Step) {
        let name = &self.settings.node_name;
        let is_missing = self.source.cluster.node().is_none() && self.settings.from_file.is_none();
        let message = format!(
            "there is no Node named {name:?}. Services are served, but those with a Local traffic \
             policy may fail. Fix: {NODE_NAME_FIX}"
        );
        step.set(Reason::NodeMissing, is_missing.then(|| (format!("Node {name}"), message)));
    }

    pub(super) fn report_doubts(&self, step: &mut Step) {
        let (cluster, Some(node_configs)) = (&self.source.cluster, &self.upkeep.node_configs)
        else {
            return;
        };
        let wrong_node = model::wrong_node(cluster, node_configs);
        // Another node's ranges say nothing of ours.
        let ranges = node_configs.iter().filter(|_| wrong_node.is_none()).filter_map(
            |(family, node_config)| {
                let problem = model::wrong_cluster_cidr(cluster, node_config)?;
                Some((
                    format!("the {family} --cluster-cidr"),
                    format!("{problem}. Fix: {CLUSTER_CIDR_FIX}"),
                ))
            },
        );
        step.set(Reason::ClusterCidrMismatch, ranges);
        let describe =
            |problem| ("the Node's name".into(), format!("{problem}. Fix: {NODE_NAME_FIX}"));
        step.set(Reason::NodeMismatch, wrong_node.map(describe));
    }

    pub(super) fn report_node_configs(&self, step: &mut Step) {
        let (mut unavailable, mut unfiltered) = (Vec::new(), Vec::new());
        let node_configs =
            self.upkeep.node_configs.iter().flat_map(|node_configs| node_configs.iter());
        for (family, node_config) in
            node_configs.filter(|(family, _)| self.services[*family] > 0 && self.engine().is_some())
        {
            let shortcomings =
                node_config.shortcomings(&self.settings, self.source.cluster.node()).into_iter();
            unavailable
                .extend(shortcomings.map(|(who, text)| (format!("{family} for the {who}"), text)));
            // Without the module, the probe has said it already.
            let has_module = self
                .probe(family)
                .is_some_and(|it| it.capabilities().has(Feature::BridgeNetfilter));
            if has_module && !node_config.unfiltered_bridges.is_empty() {
                let name =
                    format!("net.bridge.bridge-nf-call-{}", family.pick("iptables", "ip6tables"));
                let effect =
                    "so their Service traffic is masqueraded and loses the client's address";
                let message =
                    format!("bridged pods bypass iptables, {effect}. Fix: sysctl -w {name}=1");
                unfiltered.push((name, message));
            }
        }
        step.set(Reason::FamilyUnavailable, unavailable);
        step.set(Reason::BridgeUnfiltered, unfiltered);
    }

    pub(super) fn report_in_force(&self, family: Family, step: &mut Step) {
        let (services, rules) = (self.services[family], self.lanes[family].writing.rules);
        if family == Family::V4 || services > 0 {
            let (plural, rules) = (if services == 1 { "" } else { "s" }, rules[0] + rules[1]);
            let message =
                format!("{family} rules are in force: {services} Service{plural}, {rules} rules");
            step.log(Level::Info, message);
        }
    }
}

//! What the firewall tells the log, the health ports and the metrics.

use std::time::{Duration, Instant};

use super::Firewall;
use crate::clock;
use crate::daemon::Shared;
use crate::daemon::writer::Written;
use crate::dataplane::iptables::rules::Table;
use crate::dataplane::iptables::{evidence, leftovers};
use crate::net::Family;
use crate::status::problems::Reason;

/// Repairs count as one trouble until the rules have been left alone for this long.
const CALM_AFTER: Duration = Duration::from_secs(20);

impl Firewall {
    pub(super) fn report_backend(&self, shared: &Shared, reason: evidence::Grounds) {
        let Some(tool) = self.toolbox.get(self.backend, Family::V4) else { return };
        log::info!("using the {} backend, because {reason}: {}", self.backend, tool.describe());
        if tool.is_early_nft() {
            log::warn!(
                "iptables-nft before 1.8.4 lets other programs' rules pile up; upgrade it, or use legacy"
            );
        }
        shared.status().backend = Some(self.backend);
        let leftovers = leftovers::find(&self.evidence).into_iter();
        shared.problems().set(
            Reason::ProxyLeftovers,
            leftovers.map(|(what, fix)| (what.clone(), format!("{what}. Fix: {fix}"))),
        );
    }

    /// One warning for each gap, even if both families have it.
    pub(super) fn report_gaps(&self, shared: &Shared) {
        let (mut expected, mut optional) = (Vec::new(), Vec::new());
        for (family, lane) in self.lanes.iter() {
            let status = &mut shared.status().families[family];
            status.probe = Some(lane.probe.clone());
            status.in_force &= status.can_serve();
            for (feature, gap) in lane.probe.reportable() {
                let only_ipv6 = family == Family::V6;
                if !(only_ipv6 && self.lanes[Family::V4].probe.gaps.contains_key(&feature)) {
                    let list = if feature.is_expected() && !only_ipv6 {
                        &mut expected
                    } else {
                        &mut optional
                    };
                    list.push((
                        format!("{} ({family} {})", gap.module, feature.name()),
                        gap.describe(feature, only_ipv6.then_some(family)),
                    ));
                }
            }
        }
        shared.problems().set(Reason::KernelFeatureMissing, expected);
        shared.problems().set(Reason::OptionalFeatureMissing, optional);
    }

    pub(super) fn report_neighbours(&self, shared: &Shared) {
        let split = self.evidence.split(self.backend).map(|text| {
            ("the split between backends".into(), format!("{text}. Fix: {}", evidence::SPLIT_FIX))
        });
        shared.problems().set(Reason::SplitBackends, split);
    }

    /// After a comparison with the kernel, in which any difference was someone else's doing.
    pub(super) fn report_repair(
        &mut self,
        shared: &Shared,
        family: Family,
        written: Option<&Written>,
    ) {
        let (lane, subject) = (&mut self.lanes[family], format!("keeping the {family} rules"));
        if let Some(Written { chains, .. }) = written.filter(|written| written.found_differences())
        {
            shared.status().counters.families[family].repairs += 1;
            let what = format!("repaired {chains} chains and the jumps");
            let message = format!("another program changed the {family} rules; {what}");
            shared.problems().fail(Reason::RulesDisturbed, &subject, message);
            lane.repaired_at = Some(Instant::now());
        } else if lane.repaired_at.take_if(|at| at.elapsed() > CALM_AFTER).is_some() {
            shared.problems().recover(Reason::RulesDisturbed, &subject);
        }
    }

    pub(super) fn report_sync(
        &self,
        shared: &Shared,
        family: Family,
        written: &Written,
        took: Duration,
    ) {
        let Some(writer) = &self.lanes[family].writer else { return };
        let status = &mut *shared.status();
        let (state, counters) =
            (&mut status.families[family], &mut status.counters.families[family]);
        counters.rules = Table::BOTH.map(|table| writer.planner.ruleset().rule_count(table));
        counters.rules_last_written = written.rules;
        counters.without_local_endpoints = writer.ledger.without_local_endpoints();
        counters.refused_services = writer.refused.len();
        counters.syncs.observe(took.as_secs_f64());
        let kind = if written.from_listing {
            &mut counters.full_syncs
        } else {
            &mut counters.partial_syncs
        };
        kind.observe(took.as_secs_f64());

        if !state.in_force && (family == Family::V4 || state.services > 0) {
            let (services, rules) = (state.services, counters.rules.iter().sum::<usize>());
            let plural = if services == 1 { "" } else { "s" };
            log::info!("{family} rules are in force: {services} Service{plural}, {rules} rules");
        }
        if written.edits > 0 {
            log::debug!("wrote {} {family} chains in {took:.1?}", written.chains);
        }
        (state.in_force, state.last_updated) = (true, clock::now());

        let writers =
            self.lanes.iter().filter_map(|(family, lane)| Some((family, lane.writer.as_ref()?)));
        let refused = writers.flat_map(|(family, writer)| {
            writer.refused.iter().map(move |(name, refused)| {
                let effect = match writer.planner.services().contains_key(name) {
                    true => "It keeps its old rules; the others are served",
                    false => "It has no rules; the others are served",
                };
                (
                    format!("Service {name} ({family})"),
                    format!("Service {name}: the kernel refuses {}. {effect}", refused.why),
                )
            })
        });
        status.problems.set(Reason::ServiceRefused, refused);
    }
}

/// As in kube-proxy, changes from before the first sync do not count.
pub(super) fn programming_latency(shared: &Shared, family: Family, triggered_at: &[f64]) {
    let mut status = shared.status();
    if status.families[family].last_updated > 0.0 {
        let programming = &mut status.counters.families[family].programming;
        triggered_at.iter().for_each(|began| programming.observe((clock::now() - began).max(0.0)));
    }
}

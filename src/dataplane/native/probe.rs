//! Finds out what the running kernel can do, by having it check the real rule forms. A feature is
//! missing only if its form is rejected before and after a known-good one is accepted.

use std::net::SocketAddr;

use model::firewall::{Fault, ProbeScope};
use model::kernel::{Feature, Probe};
use model::net::{Family, Protocol};
use rules::nftables::{Chain, Change, Flow, Hook, Pick, Rule, Set, Term};
use strum::IntoEnumIterator;

use super::Kernel;
use crate::host::gap;

/// The features that need a test rule. The others are part of nf_tables itself.
const TRIED: [Feature; 6] = {
    use Feature::*;
    [NatTable, Dnat, Conntrack, Masquerade, AddrType, Reject]
};

pub async fn run(kernel: &impl Kernel, family: Family, scope: ProbeScope) -> Result<Probe, Fault> {
    if let Some(gap) = kernel.missing_prerequisite(family)? {
        return Ok(gap::without_nat(family, gap));
    }
    let mut probe = Probe::default();
    // Each dry run takes the kernel some milliseconds to undo, so all features are first tried
    // together.
    let is_whole = matches!(&scope, ProbeScope::Gaps(it) if TRIED.iter().all(|one| it.capabilities().has(*one)))
        || refusal(dry_run(kernel, family, &TRIED))?.is_none();
    for feature in TRIED.into_iter().filter(|_| !is_whole) {
        kernel.pause().await;
        if refusal(dry_run(kernel, family, &[feature]))?.is_none() {
            continue;
        }
        if feature != Feature::NatTable {
            try_known_good(kernel, family)?;
        }
        let Some(said) = refusal(dry_run(kernel, family, &[feature]))? else { continue };
        let gap = kernel.explain(family, feature, &said);
        if feature == Feature::NatTable {
            return Ok(gap::without_nat(family, gap));
        }
        probe.gaps.insert(feature, gap);
    }
    for feature in Feature::iter().filter(|feature| !feature.is_in_rules()) {
        if !kernel.has_feature(family, feature)? {
            let gap =
                kernel.explain(family, feature, "it is not available in this network namespace");
            probe.gaps.insert(feature, gap);
        }
    }
    Ok(probe)
}

pub(super) fn try_known_good(kernel: &impl Kernel, family: Family) -> Result<(), Fault> {
    match dry_run(kernel, family, &[]) {
        Err(Fault::Rejected(rejection)) => Err(Fault::RejectsEverything(rejection)),
        outcome => outcome,
    }
}

fn refusal(outcome: Result<(), Fault>) -> Result<Option<String>, Fault> {
    match outcome {
        Ok(()) => Ok(None),
        Err(Fault::Rejected(rejection)) => Ok(Some(rejection.to_string())),
        Err(fault) => Err(fault),
    }
}

fn dry_run(kernel: &impl Kernel, family: Family, features: &[Feature]) -> Result<(), Fault> {
    let chain = |point, is_after_routing: bool| {
        let here = features.iter().filter(|it| (**it == Feature::Masquerade) == is_after_routing);
        let rules = here.flat_map(|feature| forms(*feature, family)).collect();
        Chain { hook: Some(Hook { is_nat: true, point, priority: 0 }), rules }
    };
    let (before, after) =
        (chain(libc::NF_INET_PRE_ROUTING, false), chain(libc::NF_INET_POST_ROUTING, true));
    let mut changes = vec![Change::Table];
    changes.extend(Set::iter().map(Change::Set));
    changes.extend(before.changes("prerouting").chain(after.changes("postrouting")));
    kernel.dry_run(family, &changes)
}

fn forms(feature: Feature, family: Family) -> Vec<Rule> {
    let tcp = || Term::Protocol(Protocol::Tcp);
    let pick = Pick { first: 0, count: 2, is_node_port: true, has_one_port: true };
    match feature {
        Feature::Dnat => vec![
            [Term::ToService].into(),
            [tcp(), Term::Pick(pick)].into(),
            [tcp(), Term::UpdateSticky(1, 1), Term::Dnat(SocketAddr::new(family.loopback(), 1))]
                .into(),
        ],
        Feature::Conntrack => vec![[Term::Flow(Flow::Translated)].into()],
        Feature::Masquerade => vec![[Term::Masquerade].into()],
        Feature::AddrType => vec![[Term::LocalDestination].into()],
        Feature::Reject => vec![[Term::Reject].into()],
        _ => Vec::new(),
    }
}

//! Finds out what the running kernel can do, by writing sample rules. A feature counts as missing
//! only if its rule is rejected both before and after a known-good rule is accepted.

use model::firewall::{Fault, ProbeScope, Tables};
use model::kernel::{Feature, Gap, Probe};
use model::settings::Backend;
use rules::iptables::trial::Trial;
use strum::IntoEnumIterator;

use super::Kernel;
use crate::host::gap;

pub async fn run(kernel: &impl Kernel, tables: Tables, scope: ProbeScope) -> Result<Probe, Fault> {
    if let Some(gap) = kernel.missing_prerequisite(tables).await? {
        return Ok(gap::without_nat(tables.family, gap));
    }
    let mut prober = Prober { kernel, tables, scope, probe: Probe::default() };
    let mut features = Vec::from_iter(Feature::iter());
    match &prober.scope {
        ProbeScope::Gaps(earlier) if earlier.capabilities().has(Feature::NatTable) => {
            features.retain(|feature| earlier.gaps.contains_key(feature));
        }
        ProbeScope::Gaps(_) => {}
        // Most kernels accept all sample rules at once, which saves a dozen processes.
        _ => match kernel.try_out(tables, &prober.trial(&features)).await {
            Ok(()) => features.retain(|feature| prober.trial(&[*feature]).is_empty()),
            Err(Fault::Rejected(_) | Fault::Failed { .. }) => {}
            Err(fault) => return Err(fault),
        },
    }
    for feature in features {
        match prober.check(feature).await? {
            Some(gap) if feature == Feature::NatTable => {
                return Ok(gap::without_nat(tables.family, gap));
            }
            gap => prober.probe.gaps.extend(gap.map(|gap| (feature, gap))),
        }
    }
    Ok(prober.probe)
}

/// Returns the outcome of `trial`, after `known_good` has shown that the tool and the kernel work.
async fn try_after(
    kernel: &impl Kernel,
    tables: Tables,
    known_good: &Trial,
    trial: &Trial,
) -> Result<Result<(), Fault>, Fault> {
    match kernel.try_out(tables, known_good).await {
        Ok(()) => Ok(kernel.try_out(tables, trial).await),
        Err(Fault::Rejected(rejection)) => Err(Fault::RejectsEverything(rejection)),
        Err(fault) => Err(fault),
    }
}

struct Prober<'a, K> {
    kernel: &'a K,
    tables: Tables,
    scope: ProbeScope,
    probe: Probe,
}

impl<K: Kernel> Prober<'_, K> {
    fn trial(&self, features: &[Feature]) -> Trial {
        let has = |feature| !self.probe.gaps.contains_key(&feature);
        let needs_nat_hook =
            self.tables.backend == Backend::Nft && features.contains(&Feature::NatTable);
        Trial { needs_nat_hook, ..Trial::of_features(features, self.tables.family, has) }
    }

    async fn check(&self, feature: Feature) -> Result<Option<Gap>, Fault> {
        let (kernel, tables, trial) = (self.kernel, self.tables, self.trial(&[feature]));
        if trial.is_empty() {
            if !kernel.has_feature(tables.family, feature)? {
                kernel.load_module(tables, feature).await;
            }
            let gap =
                || kernel.explain(tables, feature, "it is not available in this network namespace");
            return Ok((!kernel.has_feature(tables.family, feature)?).then(gap));
        }
        let is_known_gap = matches!(&self.scope, ProbeScope::Gaps(earlier)
            if earlier.reportable().any(|(missing, _)| missing == feature));
        if !is_known_gap && self.refusal(feature, kernel.try_out(tables, &trial).await)?.is_none() {
            return Ok(None);
        }
        kernel.load_module(tables, feature).await;
        let outcome = match feature {
            _ if is_known_gap => kernel.try_out(tables, &trial).await,
            // No rule is simpler than this one, so the known-good trial only shows that the tool
            // runs.
            Feature::NatTable => try_after(kernel, tables, &Trial::default(), &trial).await?,
            _ => try_after(kernel, tables, &self.trial(&[Feature::NatTable]), &trial).await?,
        };
        Ok(self.refusal(feature, outcome)?.map(|said| kernel.explain(tables, feature, &said)))
    }

    /// Returns the error message if `outcome` shows that the feature is missing. A tool that
    /// crashes on an optional feature, or fails with an unknown message, must not keep us from
    /// serving without that feature.
    fn refusal(
        &self,
        feature: Feature,
        outcome: Result<(), Fault>,
    ) -> Result<Option<String>, Fault> {
        let has_served = matches!(self.scope, ProbeScope::Recheck);
        match outcome {
            Ok(()) => Ok(None),
            Err(Fault::Rejected(rejection)) => Ok(Some(rejection.to_string())),
            Err(fault @ Fault::Failed { .. }) if !feature.is_essential() && !has_served => {
                Ok(Some(fault.to_string()))
            }
            Err(fault) => Err(fault),
        }
    }
}

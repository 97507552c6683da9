//! Which features a kernel lacks, why, and how to get them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Capabilities, Feature};
use crate::net::Family;

pub const IPV6_IS_OFF: &str = "IPv6 is turned off";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Absence {
    NotBuilt,
    NotInstalled,
    NotLoaded,
    NoExtension,
    NoTool,
    /// The kernel is too old to have the feature.
    TooOld,
    /// The kernel seems to have the feature, but rejected a rule that uses it.
    Refused,
    /// The feature could not be probed, because it depends on another that is missing.
    Untried,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gap {
    pub cause: Absence,
    pub module: String,
    /// The kernel config symbol, with its `CONFIG_` prefix.
    pub symbol: String,
    pub why: String,
    pub fix: String,
}

/// The features that one family lacks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    pub gaps: BTreeMap<Feature, Gap>,
}

impl Probe {
    pub fn capabilities(&self) -> Capabilities {
        Capabilities::without(self.gaps.keys().copied())
    }

    /// Whether the kernel rejected a feature that it seems to have. A later probe may succeed.
    pub fn has_unexplained_gap(&self) -> bool {
        self.gaps.values().any(|gap| gap.cause == Absence::Refused)
    }

    pub fn has_unexplained_gap_in_rules(&self) -> bool {
        self.gap_in_rules().is_some_and(|(_, gap)| gap.cause == Absence::Refused)
    }

    /// Whether no Service can work because a tool or a module is not installed on this host.
    pub fn lacks_prerequisite(&self) -> bool {
        use Absence::*;
        let is_absent = |(_, gap): (_, &Gap)| matches!(gap.cause, NoTool | NotBuilt | NotInstalled);
        !self.capabilities().can_serve() && self.reportable().any(is_absent)
    }

    /// The first gap that affects the rules of Services. A family that is turned off has none.
    pub fn gap_in_rules(&self) -> Option<(Feature, &Gap)> {
        self.reportable().find(|(feature, gap)| feature.is_in_rules() && gap.why != IPV6_IS_OFF)
    }

    /// The gaps to tell the user about. If no Service can work, only the essential ones are
    /// returned.
    pub fn reportable(&self) -> impl Iterator<Item = (Feature, &Gap)> {
        let can_serve = self.capabilities().can_serve();
        let gaps = self.gaps.iter().filter(|(_, gap)| gap.cause != Absence::Untried);
        gaps.map(|(feature, gap)| (*feature, gap))
            .filter(move |(f, _)| can_serve || f.is_essential())
    }
}

impl Gap {
    /// One line that names the module, the symbol, the effect and the fix.
    pub fn describe(&self, feature: Feature, family: Option<Family>) -> String {
        format!("{}. Fix: {}", self.problem(feature, family), self.fix)
    }

    pub fn problem(&self, feature: Feature, family: Option<Family>) -> String {
        let Gap { module, symbol, why, .. } = self;
        let effect = match family {
            Some(Family::V6) if feature.is_essential() => "IPv6 Services are not served".into(),
            _ => feature.effect(),
        };
        let family = family.map_or(String::new(), |family| format!("{family} "));
        format!("{family}{} is missing ({module}, {symbol}): {why}; {effect}", feature.name())
    }
}

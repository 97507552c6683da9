//! What a kernel lacks, why, and how to mend it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::kconfig::{self, KernelConfig, Symbol};
use super::modules::{self, Availability};
use super::{Capabilities, Feature};
use crate::net::Family;

const IPV6_IS_OFF: &str = "IPv6 is turned off";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Absence {
    NotBuilt,
    NotInstalled,
    NotLoaded,
    NoExtension,
    NoTool,
    /// The kernel is too old for it.
    TooOld,
    /// The kernel seems to have it, yet the rule was turned down.
    Refused,
    /// It could not be tried without something else that is missing.
    Untried,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gap {
    pub cause: Absence,
    pub module: String,
    /// With its `CONFIG_` prefix.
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

    /// Whether something is turned down that the kernel seems to have, and so may pass by itself.
    pub fn is_in_doubt(&self) -> bool {
        self.gaps.values().any(|gap| gap.cause == Absence::Refused)
    }

    pub fn is_in_doubt_of_rules(&self) -> bool {
        self.gap_in_rules().is_some_and(|(_, gap)| gap.cause == Absence::Refused)
    }

    /// Whether it cannot serve for want of something that is simply not on this host.
    pub fn is_unequipped(&self) -> bool {
        use Absence::*;
        let is_absent = |(_, gap): (_, &Gap)| matches!(gap.cause, NoTool | NotBuilt | NotInstalled);
        !self.capabilities().can_serve() && self.reportable().any(is_absent)
    }

    /// The first gap that the rules of Services would feel. A family that is turned off has none.
    pub fn gap_in_rules(&self) -> Option<(Feature, &Gap)> {
        self.reportable().find(|(feature, gap)| feature.is_in_rules() && gap.why != IPV6_IS_OFF)
    }

    /// The gaps worth a message. Where nothing can be served, only the reason for that is.
    pub fn reportable(&self) -> impl Iterator<Item = (Feature, &Gap)> {
        let can_serve = self.capabilities().can_serve();
        let gaps = self.gaps.iter().filter(|(_, gap)| gap.cause != Absence::Untried);
        gaps.map(|(feature, gap)| (*feature, gap))
            .filter(move |(f, _)| can_serve || f.is_essential())
    }

    pub fn without_nat(family: Family, gap: Gap) -> Probe {
        let config = KernelConfig::of_running_version();
        let untried = |feature| {
            let symbol = kconfig::symbol_for(feature, family, &config);
            (
                feature,
                Gap::new(symbol, Absence::Untried, "it cannot be tried without a nat table", ""),
            )
        };
        let mut gaps: BTreeMap<_, _> = Feature::ALL.into_iter().map(untried).collect();
        gaps.insert(Feature::NatTable, gap);
        Probe { gaps }
    }
}

impl Gap {
    pub fn new(symbol: &Symbol, cause: Absence, why: &str, fix: &str) -> Gap {
        let (module, symbol) = (symbol.module.to_owned(), format!("CONFIG_{}", symbol.name));
        Gap { cause, module, symbol, why: why.into(), fix: fix.into() }
    }

    /// For a nat table that cannot even be tried.
    pub fn of_nat(family: Family, cause: Absence, why: &str, fix: &str) -> Gap {
        let symbol = kconfig::symbol_for(Feature::NatTable, family, &KernelConfig::default());
        Gap::new(symbol, cause, why, fix)
    }

    /// If the running kernel lacks the family altogether.
    pub fn of_family(family: Family) -> Option<Gap> {
        // Without /proc nothing shows whether it does.
        let has = |name: &str| std::path::Path::new("/proc/sys/net").join(name).exists();
        let fix = "load the ipv6 module, or boot without ipv6.disable=1";
        (family == Family::V6 && has("ipv4") && !has("ipv6"))
            .then(|| Gap::of_nat(family, Absence::NotLoaded, IPV6_IS_OFF, fix))
    }

    pub fn too_old_for_native() -> Gap {
        let symbol =
            kconfig::native_symbol(Feature::NatTable, Family::V4, &KernelConfig::default());
        let why = format!("native nftables needs Linux {} or later", kconfig::NATIVE_SINCE);
        Gap::new(symbol, Absence::TooOld, &why, "use iptables mode, or a newer kernel")
    }

    pub fn not_built(symbol: &Symbol, why: &str) -> Gap {
        let fix = format!(
            "build {}; `edge-kube-proxy probe --fragment` prints all the kernel config lines needed",
            symbol.line()
        );
        Gap::new(symbol, Absence::NotBuilt, why, &fix)
    }

    /// Why the running kernel lacks `symbol`; `None` if it seems to have it.
    pub fn of_module(symbol: &Symbol, config: &KernelConfig) -> Option<Gap> {
        let (module, directory) = (symbol.module, modules::directory());
        Some(match modules::availability(symbol, config) {
            Availability::InKernel => return None,
            Availability::NotBuilt => Gap::not_built(symbol, "this kernel was built without it"),
            Availability::NotFound => {
                Gap::not_built(symbol, &format!("not built, or not in {}", directory.display()))
            }
            Availability::NotInstalled => Gap::new(
                symbol,
                Absence::NotInstalled,
                "built as a module, but not installed for the running kernel",
                &format!(
                    "put {module}.ko under {} and run depmod; after a kernel upgrade, reboot",
                    directory.display()
                ),
            ),
            Availability::Installed => Gap::new(
                symbol,
                Absence::NotLoaded,
                "installed, but not loaded",
                &format!("modprobe {module}"),
            ),
        })
    }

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

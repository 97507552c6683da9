//! Finds out what the running kernel can do by writing the real rule forms, and says why each
//! failure happens and how to mend it.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::fingerprint;
use super::rules::trial;
use super::tool::{Error, Iptables};
use super::toolbox::Toolbox;
use crate::config::Backend;
use crate::host::kconfig::{self, KernelConfig, Symbol};
use crate::host::modules::{self, Availability};
use crate::host::{Capabilities, Feature, conntrack, sysctl};
use crate::net::Family;

/// Whether to run `modprobe` for what fails. Loading br_netfilter changes how a host behaves.
#[derive(Clone, Copy, PartialEq)]
pub enum Loading {
    Modprobe,
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Absence {
    NotBuilt,
    NotInstalled,
    NotLoaded,
    NoExtension,
    NoTool,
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

    /// The gaps worth a message. Where nothing can be served, only the reason for that is.
    pub fn reportable(&self) -> impl Iterator<Item = (Feature, &Gap)> {
        let can_serve = self.capabilities().can_serve();
        let gaps = self.gaps.iter().filter(|(_, gap)| gap.cause != Absence::Untried);
        gaps.map(|(feature, gap)| (*feature, gap))
            .filter(move |(f, _)| can_serve || f.is_essential())
    }

    pub(super) fn without_tool(why: &str) -> Probe {
        Probe::unusable(Family::V6, Absence::NoTool, why, "install the iptables package")
    }

    fn unusable(family: Family, cause: Absence, why: &str, fix: &str) -> Probe {
        let symbol = kconfig::symbol_for(Feature::NatTable, family, &KernelConfig::default());
        Probe::without_nat(family, Gap::new(symbol, cause, why, fix))
    }

    fn without_nat(family: Family, gap: Gap) -> Probe {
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

    pub fn not_built(symbol: &Symbol, why: &str) -> Gap {
        let fix = format!(
            "build {}; `edge-kube-proxy probe --fragment` prints all it needs",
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

/// Probes one backend and family. With an `earlier` result, only its gaps are tried again.
/// A held lock or a lack of permission is an error, never a gap.
pub async fn run(
    toolbox: &Toolbox,
    backend: Backend,
    family: Family,
    loading: Loading,
    earlier: Option<&Probe>,
) -> Result<Probe, Error> {
    if !fingerprint::is_privileged() {
        return Err(Error::NoPermission);
    }
    if family == Family::V6 && !Path::new("/proc/sys/net/ipv6").exists() {
        let fix = "load the ipv6 module, or boot without ipv6.disable=1";
        return Ok(Probe::unusable(family, Absence::NotLoaded, "IPv6 is turned off", fix));
    }
    let Some(tool) = toolbox.get(backend, family) else {
        let stem = family.pick("iptables", "ip6tables");
        let why = format!("there is no {backend} {stem}-restore in {}", toolbox.searched);
        return Ok(Probe::unusable(family, Absence::NoTool, &why, "install the iptables package"));
    };
    let mut prober = Prober {
        tool,
        loading,
        config: LazyCell::new(KernelConfig::running),
        probe: Probe::default(),
    };
    if toolbox.usable(backend, family).is_none() {
        return Ok(Probe::without_nat(
            family,
            prober.explain(Feature::NatTable, "the kernel has no nf_tables"),
        ));
    }
    let wanted =
        |feature: &Feature| earlier.is_none_or(|earlier| earlier.gaps.contains_key(feature));
    let features: Vec<Feature> = Feature::ALL.into_iter().filter(wanted).collect();
    // Most kernels take every form at once, which saves a dozen processes.
    let all_forms_pass = earlier.is_none() && prober.try_forms(&features).await?.is_ok();
    for feature in features {
        if all_forms_pass && !trial::forms(feature, family, |_| true).is_empty() {
            continue;
        }
        match prober.check(feature).await? {
            Some(gap) if feature == Feature::NatTable => {
                return Ok(Probe::without_nat(family, gap));
            }
            gap => prober.probe.gaps.extend(gap.map(|gap| (feature, gap))),
        }
    }
    Ok(prober.probe)
}

struct Prober<'a> {
    tool: &'a Iptables,
    loading: Loading,
    config: LazyCell<KernelConfig>,
    probe: Probe,
}

impl Prober<'_> {
    async fn check(&self, feature: Feature) -> Result<Option<Gap>, Error> {
        if self.attempt(feature).await?.is_ok() {
            return Ok(None);
        }
        if self.loading == Loading::Modprobe {
            modules::load(self.symbol(feature).module).await;
        }
        // Even without modprobe: one passing failure must not pass for a missing module.
        Ok(self.attempt(feature).await?.err().map(|refusal| self.explain(feature, &refusal)))
    }

    async fn attempt(&self, feature: Feature) -> Result<Result<(), String>, Error> {
        let works = match feature {
            Feature::BridgeNetfilter => {
                sysctl::read(sysctl::bridge_filter(self.tool.family)).is_some()
            }
            Feature::ConntrackNetlink => conntrack::is_available(),
            _ => return self.try_forms(&[feature]).await,
        };
        Ok(if works { Ok(()) } else { Err("it does not answer in this namespace".into()) })
    }

    async fn try_forms(&self, features: &[Feature]) -> Result<Result<(), String>, Error> {
        let mut text =
            trial::of_features(features, self.tool.family, |f| !self.probe.gaps.contains_key(&f));
        if self.tool.backend == Backend::Nft && features.contains(&Feature::NatTable) {
            text += trial::NAT_HOOK;
        }
        match self.tool.try_out(&text).await {
            Err(Error::Refused(message)) => Ok(Err(message)),
            other => other.map(Ok),
        }
    }

    fn symbol(&self, feature: Feature) -> &'static Symbol {
        let (family, config) = (self.tool.family, &*self.config);
        let mut needed =
            kconfig::needs(feature, family, self.tool.backend).filter(|s| config.may_know(s));
        let absent = |symbol: &&Symbol| {
            !symbol.module.is_empty()
                && !matches!(
                    modules::availability(symbol, config),
                    Availability::InKernel | Availability::Installed
                )
        };
        match self.tool.backend {
            // Several modules make up iptables-nft, and any of them may be the one.
            Backend::Nft if feature.is_essential() => needed.find(absent),
            _ => None,
        }
        .unwrap_or(kconfig::symbol_for(feature, family, config))
    }

    fn explain(&self, feature: Feature, refusal: &str) -> Gap {
        let symbol = self.symbol(feature);
        let extension = match feature {
            Feature::Dnat | Feature::Masquerade | Feature::Reject => Some(feature.name()),
            Feature::Conntrack | Feature::Mark | Feature::Comment | Feature::AddrType => {
                Some(feature.name())
            }
            Feature::Statistic | Feature::Recent | Feature::Sctp => Some(feature.name()),
            _ => None,
        };
        if let Some(name) = extension.filter(|name| modules::lacks_extension(name)) {
            let why = format!("iptables lacks its `{name}` extension");
            return Gap::new(
                symbol,
                Absence::NoExtension,
                &why,
                "install the full iptables package",
            );
        }
        if feature == Feature::RandomFully {
            return Gap::new(
                symbol,
                Absence::NoExtension,
                "this iptables has no such option",
                "none needed; 1.6.2 has it",
            );
        }
        Gap::of_module(symbol, &self.config).unwrap_or_else(|| {
            let fix = format!(
                "see `dmesg`, and check that iptables suits this kernel and its {}",
                symbol.line()
            );
            Gap::new(
                symbol,
                Absence::Refused,
                &format!("the kernel should have it, but {refusal}"),
                &fix,
            )
        })
    }
}

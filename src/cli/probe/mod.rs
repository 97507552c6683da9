//! `probe`: what a kernel lacks, running or not yet built, and what is done about it.

mod output;

use model::firewall::{Engine, ScanMode, Store};
use model::kernel::{Absence, Feature, Gap, Probe};
use model::net::Family;
use model::settings::Backend;
use strum::IntoEnumIterator;

use super::{Error, terminal};
use crate::cli::inspection::{self, Inspection};
use crate::config::{self, Config};
use crate::dataplane::iptables::system::Loading;
use crate::dataplane::{DataPlane, Firewall};
use crate::host::kconfig::{self, KernelConfig, State, Symbol, Version};
use crate::host::{gap, modules};

struct Report {
    kernel: String,
    /// The backend and why it was chosen; only a running kernel has one.
    backend: Option<(Engine, String)>,
    /// Whether the rows are those of native nftables.
    is_native: bool,
    /// Whether the kernel config fragment is for native nftables.
    wants_native: bool,
    /// Why native nftables is not used, although the mode asks for it.
    objection: Option<String>,
    /// Why the running kernel could not be probed.
    probe_error: Option<String>,
    rows: Vec<Row>,
    /// What `--for` named and this kernel cannot run.
    unmet: Vec<String>,
    config: KernelConfig,
}

struct Row {
    need: Need,
    symbol: &'static Symbol,
    state: State,
    gap: Option<Gap>,
}

#[derive(Clone, PartialEq)]
enum Need {
    Proxy(Feature, Family),
    Plugin(String),
}

pub async fn run(settings: &Config) -> Result<(), Error> {
    let values = &settings.values;
    let version = match values.text("kernel-version") {
        "" => None,
        text => Some(Version::parse(text).ok_or_else(|| {
            values.error("kernel-version", config::Error::Expected("a version such as 4.9"))
        })?),
    };
    let mut plugins: Vec<&str> = values.list("for").collect();
    if let Some(name) = plugins.iter().find(|name| kconfig::plugin_needs(name).is_none()) {
        let known = "flannel, calico, weave, kube-router or nftables";
        return Err(values.invalid("for", name, known).into());
    }
    let mut report = match values.path("kernel-config") {
        Some(path) => of_config(
            KernelConfig::read(&path, version)
                .map_err(|cause| Error::Usage(format!("{}: {cause}", path.display())))?,
            &path.display().to_string(),
            settings.prefers_native,
        ),
        None => of_running_kernel(settings).await,
    };
    // The proxy would fall back to iptables, so say what native nftables still needs.
    let names = plugins.contains(&"nftables");
    let is_too_old = report.config.is_too_old_for_native();
    if is_too_old && names {
        log::warn!("{}, whatever options this kernel is built with", gap::too_old_for_native().why);
    }
    report.wants_native = report.is_native || (settings.prefers_native && !is_too_old);
    if report.wants_native && !report.is_native && !names {
        plugins.push("nftables");
    }
    for name in plugins {
        for symbol in kconfig::plugin_needs(name).into_iter().flatten() {
            let need = Need::Plugin(name.into());
            report.rows.push(match values.path("kernel-config") {
                Some(_) => row_of(need, symbol, report.config.state(symbol)),
                None => row_in_kernel(need, symbol, &report.config),
            });
        }
    }
    let is_unmet = |name: &&str| {
        let need = Need::Plugin((*name).into());
        (*name == "nftables" && is_too_old)
            || report.rows.iter().any(|row| row.need == need && row.state == State::Missing)
    };
    // A fragment is asked for because something is missing, so printing it is a success.
    if !values.switch("fragment") {
        report.unmet = values.list("for").filter(is_unmet).map(Into::into).collect();
    }
    if report.config.depends_on_version() {
        log::warn!(
            "this defconfig states no version, and on Linux 6.17 or later it would build a kernel without a nat table. Give --kernel-version"
        );
    }
    if values.switch("fragment") {
        if let Some(probe_error) = &report.probe_error {
            return Err(Error::Failed(probe_error.clone()));
        }
        terminal::print(&report.fragment())?;
    } else if values.switch("json") {
        terminal::print_json(&output::json(&report))?;
    } else {
        terminal::print(&output::text(&report))?;
    }
    if report.verdict() == "unusable" { Err(Error::Verdict) } else { Ok(()) }
}

fn features() -> impl Iterator<Item = (Feature, Family)> {
    Family::BOTH.into_iter().flat_map(|family| Feature::iter().map(move |it| (it, family)))
}

fn symbol_of(
    feature: Feature,
    family: Family,
    is_native: bool,
    config: &KernelConfig,
) -> &'static Symbol {
    (if is_native { kconfig::native_symbol } else { kconfig::symbol_for })(feature, family, config)
}

fn row_of(need: Need, symbol: &'static Symbol, state: State) -> Row {
    let gap = match state {
        State::Present => None,
        State::Missing => Some(gap::not_built(
            symbol,
            "not enabled in this config, or depends on an option that is not enabled",
        )),
        State::Unknown => Some(gap::of_symbol(
            symbol,
            Absence::Untried,
            "a defconfig does not show whether this is enabled; give the full .config or --kernel-version",
            "",
        )),
    };
    Row { need, symbol, state, gap }
}

fn row_in_kernel(need: Need, symbol: &'static Symbol, config: &KernelConfig) -> Row {
    let gap = gap::of_module(symbol, config).filter(|gap| gap.cause != Absence::NotLoaded);
    // An option that builds no module leaves no file to look for.
    let absent =
        if symbol.module.is_empty() && config.is_empty() { State::Unknown } else { State::Missing };
    Row { need, symbol, state: if gap.is_some() { absent } else { State::Present }, gap }
}

fn of_config(config: KernelConfig, name: &str, prefers_native: bool) -> Report {
    let lacks = |feature, family| config.native_state(feature, family) == State::Missing;
    let essentials = || Feature::iter().filter(|feature| feature.is_essential());
    let has_ipv6 = config.value("IPV6") != Some('n');
    let native_gap = features().find(|(feature, family)| {
        feature.is_in_rules()
            && feature.is_expected()
            && (has_ipv6 || *family == Family::V4)
            && lacks(*feature, *family)
    });
    let is_last_resort = essentials()
        .any(|it| config.feature_state(it, Family::V4) == State::Missing)
        && !essentials().any(|it| lacks(it, Family::V4));
    let is_native = is_last_resort || (prefers_native && native_gap.is_none());
    let objection = native_gap.filter(|_| prefers_native && !is_native).map(|(feature, family)| {
        let symbol = kconfig::native_symbol(feature, family, &config);
        match config.is_too_old_for_native() {
            true => gap::too_old_for_native().why,
            false => format!("this config lacks {}", symbol.line()),
        }
    });
    let state = if is_native { KernelConfig::native_state } else { KernelConfig::feature_state };
    // `--random-fully` depends only on the version of iptables, and not on the kernel's config.
    let rows = features().filter(|(feature, _)| *feature != Feature::RandomFully).map(
        |(feature, family)| {
            let symbol = symbol_of(feature, family, is_native, &config);
            row_of(Need::Proxy(feature, family), symbol, state(&config, feature, family))
        },
    );
    Report {
        kernel: format!("{} ({name})", config.describe_version()),
        backend: None,
        is_native,
        wants_native: is_native,
        objection,
        probe_error: None,
        rows: rows.collect(),
        unmet: Vec::new(),
        config,
    }
}

async fn of_running_kernel(settings: &Config) -> Report {
    let (firewall, config) =
        (inspection::open(settings, Loading::Modprobe), KernelConfig::running());
    let mut inspection = Inspection::new(&firewall, ScanMode::WithoutTools).await;
    let choice = inspection.probe_engine(settings, None).await;
    let is_native = choice.as_ref().is_ok_and(|choice| choice.chosen.engine == Engine::Native);
    let rows = features().map(|(feature, family)| {
        let probe: Option<&Probe> = choice.as_ref().ok().map(|choice| &choice.probes[family]);
        let gap = probe.and_then(|probe| probe.gaps.get(&feature)).cloned();
        let state = match &gap {
            None if probe.is_some() => State::Present,
            Some(gap) if gap.cause != Absence::Untried => State::Missing,
            _ => State::Unknown,
        };
        let symbol = symbol_of(feature, family, is_native, &config);
        Row { need: Need::Proxy(feature, family), symbol, state, gap }
    });
    let backend = choice.as_ref().ok().map(|choice| {
        let store = Store { engine: choice.chosen.engine, family: Family::V4 };
        let tool = firewall.open(store).describe().tool;
        (choice.chosen.engine, format!("{tool}, because {}", choice.chosen.reason))
    });
    Report {
        kernel: modules::release(),
        rows: rows.collect(),
        unmet: Vec::new(),
        backend,
        is_native,
        wants_native: is_native,
        objection: choice.as_ref().ok().and_then(|choice| choice.chosen.objection.clone()),
        probe_error: choice.err().map(|error| error.to_string()),
        config,
    }
}

impl Report {
    fn verdict(&self) -> &'static str {
        if self.unmet.is_empty() { self.verdict_on_services() } else { "unusable" }
    }

    /// This considers only the features that IPv4 Services need.
    fn verdict_on_services(&self) -> &'static str {
        let lacks = |matters: fn(Feature) -> bool| {
            let mut missing = self.rows.iter().filter(|row| row.state == State::Missing);
            missing.any(|row| matches!(row.need, Need::Proxy(it, Family::V4) if matters(it)))
        };
        if self.probe_error.is_some() || lacks(Feature::is_essential) {
            "unusable"
        } else if lacks(Feature::is_expected) {
            "degraded"
        } else {
            "full"
        }
    }

    fn fragment(&self) -> String {
        let for_nft = matches!(self.backend, Some((Engine::Iptables(Backend::Nft), _)))
            || !self.config.allows_legacy();
        let is_off = |symbol: &&Symbol| self.config.state(symbol) != State::Present;
        let mut wanted = Vec::new();
        for row in &self.rows {
            // SCTP rules load even without SCTP conntrack, which translates the ports, so no probe
            // shows that it is missing. Without a config, assume that it is missing whenever
            // xt_sctp is.
            if let Need::Proxy(Feature::Sctp, family) = row.need
                && (row.state == State::Missing || !self.config.is_empty())
            {
                let others = kconfig::needs(Feature::Sctp, family, Backend::Legacy).skip(1);
                wanted.extend(others.filter(is_off));
            }
            match (&row.need, row.state) {
                (Need::Proxy(feature, family), state) if self.wants_native => {
                    // A feature that a running kernel has needs nothing, whatever its config shows.
                    let is_lacking =
                        state != State::Present || (!self.is_native && !self.config.is_empty());
                    let needs = kconfig::native_needs(*feature, *family).filter(|_| is_lacking);
                    wanted.extend(needs.filter(is_off));
                }
                (_, State::Present) | (Need::Proxy(Feature::RandomFully, _), _) => {}
                (_, State::Unknown) if !is_off(&row.symbol) => {}
                (Need::Proxy(feature, family), _)
                    if for_nft && (feature.is_essential() || *feature == Feature::FilterTable) =>
                {
                    wanted.extend(kconfig::needs(*feature, *family, Backend::Nft).filter(is_off));
                }
                _ => wanted.push(row.symbol),
            }
        }
        self.config.with_dependencies(wanted).iter().map(|symbol| symbol.line() + "\n").collect()
    }
}

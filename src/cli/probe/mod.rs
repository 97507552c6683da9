//! `probe`: what a kernel lacks, running or not yet built, and what is done about it.

mod output;

use super::{Error, terminal};
use crate::cli::inspection::Inspection;
use crate::config::{self, Backend, Settings};
use crate::dataplane::iptables::system::Loading;
use crate::dataplane::{DataPlane, Firewall, Tables};
use crate::host::kconfig::{self, KernelConfig, State, Symbol, Version};
use crate::host::{Absence, Feature, Gap, Probe, modules};
use crate::net::Family;

struct Report {
    kernel: String,
    /// The backend and why it was chosen; only a running kernel has one.
    backend: Option<(Backend, String)>,
    /// Why a running kernel could not be asked.
    obstacle: Option<String>,
    rows: Vec<Row>,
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

pub async fn run(settings: &Settings) -> Result<(), Error> {
    let values = &settings.values;
    let version = match values.text("kernel-version") {
        "" => None,
        text => Some(Version::parse(text).ok_or_else(|| {
            values.error("kernel-version", config::Error::Expected("a version such as 4.9"))
        })?),
    };
    let mut plugins: Vec<(Need, &Symbol)> = Vec::new();
    for name in values.list("for") {
        let unknown = || {
            values.error(
                "for",
                config::Error::Not(name.into(), "flannel, calico, weave or kube-router".into()),
            )
        };
        plugins.extend(
            kconfig::plugin_needs(name)
                .ok_or_else(unknown)?
                .map(|symbol| (Need::Plugin(name.into()), symbol)),
        );
    }
    let report = match values.path("kernel-config") {
        Some(path) => of_config(
            KernelConfig::read(&path, version)
                .map_err(|cause| Error::Usage(format!("{}: {cause}", path.display())))?,
            &path.display().to_string(),
            plugins,
        ),
        None => of_running_kernel(settings, plugins).await,
    };
    if report.config.hinges_on_version() {
        log::warn!(
            "this defconfig states no version, and on Linux 6.17 or later it would build a kernel without a nat table. Give --kernel-version"
        );
    }
    if values.switch("fragment") {
        if let Some(obstacle) = &report.obstacle {
            return Err(Error::Failed(obstacle.clone()));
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
    Family::BOTH.into_iter().flat_map(|family| Feature::ALL.map(|feature| (feature, family)))
}

fn of_config(config: KernelConfig, name: &str, plugins: Vec<(Need, &'static Symbol)>) -> Report {
    let row = |need, symbol, state| {
        let gap = match state {
            State::Present => None,
            State::Missing => Some(Gap::not_built(
                symbol,
                "not enabled in this config, or depends on an option that is not enabled",
            )),
            State::Unknown => Some(Gap::new(
                symbol,
                Absence::Untried,
                "a defconfig does not show whether this is enabled; give the full .config or --kernel-version",
                "",
            )),
        };
        Row { need, symbol, state, gap }
    };
    // `--random-fully` is a matter of the iptables version alone.
    let own = features().filter(|(feature, _)| *feature != Feature::RandomFully).map(
        |(feature, family)| {
            row(
                Need::Proxy(feature, family),
                kconfig::symbol_for(feature, family, &config),
                config.feature_state(feature, family),
            )
        },
    );
    let rows = own
        .chain(plugins.into_iter().map(|(need, symbol)| row(need, symbol, config.state(symbol))))
        .collect();
    Report {
        kernel: format!("{} ({name})", config.describe_version()),
        backend: None,
        obstacle: None,
        rows,
        config,
    }
}

async fn of_running_kernel(settings: &Settings, plugins: Vec<(Need, &'static Symbol)>) -> Report {
    let inspection = Inspection::new(settings, Loading::Modprobe).await;
    let choice = inspection.choose(settings.backend).await;
    let config = KernelConfig::running();
    let own = features().map(|(feature, family)| {
        let probe: Option<&Probe> = choice.as_ref().ok().map(|choice| &choice.probes[family]);
        let gap = probe.and_then(|probe| probe.gaps.get(&feature)).cloned();
        let state = match &gap {
            None if probe.is_some() => State::Present,
            Some(gap) if gap.cause != Absence::Untried => State::Missing,
            _ => State::Unknown,
        };
        Row {
            need: Need::Proxy(feature, family),
            symbol: kconfig::symbol_for(feature, family, &config),
            state,
            gap,
        }
    });
    let theirs = plugins.into_iter().map(|(need, symbol)| {
        let gap = Gap::of_module(symbol, &config).filter(|gap| gap.cause != Absence::NotLoaded);
        // An option that builds no module leaves no file to look for.
        let absent = if symbol.module.is_empty() && config.is_empty() {
            State::Unknown
        } else {
            State::Missing
        };
        Row { need, symbol, state: if gap.is_some() { absent } else { State::Present }, gap }
    });
    let rows = own.chain(theirs).collect();
    let backend = choice.as_ref().ok().map(|choice| {
        let tables = Tables { backend: choice.backend, family: Family::V4 };
        let tool = inspection.firewall.open(tables).describe().tool;
        (choice.backend, format!("{tool}, because {}", choice.grounds))
    });
    Report {
        kernel: modules::release(),
        backend,
        obstacle: choice.err().map(|error| error.to_string()),
        rows,
        config,
    }
}

impl Report {
    /// Judges what Services need in IPv4.
    fn verdict(&self) -> &'static str {
        let lacks = |matters: fn(Feature) -> bool| {
            let missing = self.rows.iter().filter(|row| row.state == State::Missing);
            missing
                .into_iter()
                .any(|row| matches!(row.need, Need::Proxy(feature, Family::V4) if matters(feature)))
        };
        if self.obstacle.is_some() || lacks(Feature::is_essential) {
            "unusable"
        } else if lacks(Feature::is_expected) {
            "degraded"
        } else {
            "full"
        }
    }

    fn fragment(&self) -> String {
        let for_nft =
            matches!(self.backend, Some((Backend::Nft, _))) || !self.config.allows_legacy();
        let mut wanted = Vec::new();
        for row in &self.rows {
            let is_in_config = self.config.state(row.symbol) == State::Present;
            // SCTP rules load without its conntrack, which translates the ports, so no trial shows
            // that gap. Without a config, it is taken to go with xt_sctp.
            if let Need::Proxy(Feature::Sctp, family) = row.need
                && (row.state == State::Missing || !self.config.is_empty())
            {
                let others = kconfig::needs(Feature::Sctp, family, Backend::Legacy).skip(1);
                wanted.extend(others.filter(|symbol| self.config.state(symbol) != State::Present));
            }
            match (&row.need, row.state) {
                (_, State::Present) | (Need::Proxy(Feature::RandomFully, _), _) => {}
                (_, State::Unknown) if is_in_config => {}
                (Need::Proxy(feature, family), _)
                    if for_nft && (feature.is_essential() || *feature == Feature::FilterTable) =>
                {
                    let needs = kconfig::needs(*feature, *family, Backend::Nft);
                    wanted
                        .extend(needs.filter(|symbol| self.config.state(symbol) != State::Present));
                }
                _ => wanted.push(row.symbol),
            }
        }
        self.config.with_dependencies(wanted).iter().map(|symbol| symbol.line() + "\n").collect()
    }
}

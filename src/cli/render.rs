//! `render`: the rules that a fresh node would get, as text for `iptables-restore` or `nft`.

use super::{Error, situation, terminal};
use crate::config::{self, Settings, Values};
use crate::dataplane::Context;
use crate::dataplane::iptables::rules::{Listing, Planner, restore_text};
use crate::dataplane::native::rules::{self, Ledger};
use crate::host::kconfig::{self, KernelConfig};
use crate::host::{Capabilities, Feature, addresses};
use crate::model::{Host, Site};
use crate::net::{Family, PerFamily};

pub fn run(settings: &Settings) -> Result<(), Error> {
    let capabilities = previewed(&settings.values)?;
    if !capabilities.can_serve() {
        return Err(Error::Failed(
            "without a nat table, DNAT or xt_conntrack there are no rules to write".into(),
        ));
    }
    let only = match settings.values.text("family").to_lowercase().as_str() {
        "" => None,
        "ipv4" => Some(Family::V4),
        "ipv6" => Some(Family::V6),
        other => {
            return Err(settings
                .values
                .error("family", config::Error::Not(other.into(), "ipv4 or ipv6".into()))
                .into());
        }
    };
    let cluster = situation::read_source(settings)?;
    cluster.complaints().for_each(|(object, complaint)| log::warn!("{object}: {complaint}"));
    let host = previewed_host(settings, capabilities);

    let in_use =
        |family: Family| family == Family::V4 || cluster.cluster_ips(family).next().is_some();
    let mut text = String::new();
    for family in Family::BOTH
        .into_iter()
        .filter(|family| only.map_or(in_use(*family), |only| only == *family))
    {
        let context =
            Context { site: Site::new(family, settings, cluster.node(), &host), capabilities };
        if settings.prefers_native {
            text += &format!(
                "# {family}, for nft -f\n{}",
                rules::render(family, &Ledger::of(&context, &cluster))
            );
            continue;
        }
        text += &format!(
            "# {family}, for {}-restore --noflush\n",
            family.pick("iptables", "ip6tables")
        );
        text += &restore_text(&Planner::of(context, &cluster).edits_from(&Listing::default()));
    }
    terminal::print(&text)
}

/// This host's addresses, with switches that follow the flags and not this host's sysctls, so
/// that the same input gives the same text.
pub fn previewed_host(settings: &Settings, capabilities: Capabilities) -> Host {
    Host {
        addresses: addresses::read().unwrap_or_default().addresses,
        bridges_filtered: PerFamily([capabilities.has(Feature::BridgeNetfilter); 2]),
        tcp_be_liberal: settings.conntrack.tcp_be_liberal,
        ipvs_footprint: 0,
    }
}

/// The kernel that `--without` describes. It takes the names of modules, symbols and features.
pub fn previewed(values: &Values) -> Result<Capabilities, Error> {
    let config = KernelConfig::default();
    let names_of = |feature: Feature| {
        let symbols =
            Family::BOTH.into_iter().map(|family| kconfig::symbol_for(feature, family, &config));
        let symbols =
            symbols.chain(kconfig::needs(feature, Family::V4, crate::config::Backend::Legacy));
        let symbols = symbols.chain(kconfig::native_needs(feature, Family::V4));
        let names = symbols
            .flat_map(|symbol| [symbol.module.to_owned(), format!("CONFIG_{}", symbol.name)]);
        names.chain([feature.name().to_owned()]).collect::<Vec<_>>()
    };
    let find = |word: &str| {
        let word = word.trim_start_matches('-');
        let matches = |feature: &Feature| {
            names_of(*feature).iter().any(|name| name.eq_ignore_ascii_case(word))
        };
        Feature::ALL.into_iter().find(matches).ok_or_else(|| {
            let short = |feature: Feature| {
                if feature == Feature::RandomFully {
                    feature.name().into()
                } else {
                    names_of(feature).remove(0)
                }
            };
            values.error(
                "without",
                config::Error::Not(
                    word.into(),
                    format!("one of {}", Feature::ALL.map(short).join(", ")),
                ),
            )
        })
    };
    Ok(Capabilities::without(values.list("without").map(find).collect::<Result<Vec<_>, _>>()?))
}

//! `render`: the rules that a fresh node would get, as text for `iptables-restore` or `nft`.

use model::Cluster;
use model::kernel::{Capabilities, Feature};
use model::net::Family;
use model::settings::Backend;
use rules::iptables::{Listing, Planner, restore_text};
use rules::nftables::{self, TablePlanner};
use strum::IntoEnumIterator;

use super::sources::{self, Sources};
use super::subject::Subject;
use super::{Error, terminal};
use crate::config::{Config, Values};
use crate::host::kconfig::{self, KernelConfig};

pub fn run(settings: Config, flags: &Values) -> Result<(), Error> {
    let only = match settings.values.text("family").to_lowercase().as_str() {
        "" => None,
        "ipv4" => Some(Family::V4),
        "ipv6" => Some(Family::V6),
        other => return Err(settings.values.invalid("family", other, "ipv4 or ipv6").into()),
    };
    let Subject { cluster, contexts, is_native } = match sources::names_source(flags) {
        true => Subject::new(sources::list_once(&settings)?, &settings, None, true)?,
        false => Subject::find(&mut Sources::find(flags)?, flags)?.0,
    };
    if !contexts[Family::V4].capabilities.can_serve() {
        return Err(Error::Failed(
            "without a nat table, DNAT or xt_conntrack there are no rules to write".into(),
        ));
    }
    cluster.warnings().for_each(|(object, warning)| log::warn!("{object}: {warning}"));

    let is_wanted = |family: &Family| only.map_or(is_in_use(*family, &cluster), |it| it == *family);
    let mut text = String::new();
    let contexts = Family::BOTH.into_iter().zip(contexts.0);
    for (family, context) in
        contexts.filter(|(it, context)| is_wanted(it) && context.capabilities.can_serve())
    {
        let (tool, rules) = if is_native {
            ("nft -f", nftables::render(family, &TablePlanner::of(&context, &cluster)))
        } else {
            let edits = Planner::of(context, &cluster).edits_from(&Listing::default());
            let tool = family.pick("iptables-restore --noflush", "ip6tables-restore --noflush");
            (tool, restore_text(&edits))
        };
        text += &format!("# {family}, for {tool}\n{rules}");
    }
    terminal::print(&text)
}

/// Whether to show the rules of `family`. Those of IPv6 are left out until a Service needs them.
pub fn is_in_use(family: Family, cluster: &Cluster) -> bool {
    family == Family::V4 || cluster.cluster_ips(family).next().is_some()
}

/// The kernel features that are left after `--without`. That flag takes the names of modules,
/// symbols and features. A name that only the other data plane needs is ignored.
pub fn previewed(values: &Values, is_native: bool) -> Result<Capabilities, Error> {
    let config = KernelConfig::default();
    let names_of = |feature: Feature, is_native: bool| {
        let mut symbols = Vec::new();
        for family in Family::BOTH {
            match is_native {
                true => symbols.extend(kconfig::native_needs(feature, family)),
                false => symbols.push(kconfig::symbol_for(feature, family, &config)),
            }
        }
        symbols.extend(kconfig::needs(feature, Family::V4, Backend::Legacy).filter(|_| !is_native));
        let is_built_in =
            is_native && feature != Feature::NatTable && symbols[0].name == "NF_TABLES";
        let names =
            symbols.iter().flat_map(|it| [it.module.to_owned(), format!("CONFIG_{}", it.name)]);
        names.chain([feature.name().to_owned()]).filter(|_| !is_built_in).collect::<Vec<_>>()
    };
    let find = |word: &str| {
        let word = word.trim_start_matches('-');
        let named = |is_native| {
            let matches = |it: &Feature| {
                names_of(*it, is_native).iter().any(|name| name.eq_ignore_ascii_case(word))
            };
            Feature::iter().find(matches)
        };
        named(is_native).map(Some).or(named(!is_native).map(|_| None)).ok_or_else(|| {
            let short = Feature::iter().map(|feature| match feature {
                Feature::RandomFully => feature.name().into(),
                _ => names_of(feature, false).remove(0),
            });
            values.invalid("without", word, &format!("one of {}", Vec::from_iter(short).join(", ")))
        })
    };
    let missing = values.list("without").map(find).collect::<Result<Vec<_>, _>>()?;
    Ok(Capabilities::without(missing.into_iter().flatten()))
}

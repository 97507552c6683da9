//! Explains why a trial failed on this host, and how to fix that.

use model::firewall::Tables;
use model::kernel::{Absence, Feature, Gap};
use model::settings::Backend;

use crate::host::gap;
use crate::host::kconfig::{self, KernelConfig, Symbol};
use crate::host::modules::{self, Availability};

/// The Kconfig symbol that is most likely missing if `feature` is.
pub(super) fn symbol(tables: Tables, feature: Feature, config: &KernelConfig) -> &'static Symbol {
    let Tables { backend, family } = tables;
    let mut needed = kconfig::needs(feature, family, backend).filter(|s| config.may_have_symbol(s));
    let is_absent = |symbol: &&Symbol| {
        let availability = modules::availability(symbol, config);
        !symbol.module.is_empty()
            && !matches!(availability, Availability::InKernel | Availability::Installed)
    };
    match backend {
        // Several modules make up iptables-nft, and any of them may be the one.
        Backend::Nft if feature.is_essential() => needed.find(is_absent),
        _ => None,
    }
    .unwrap_or(kconfig::symbol_for(feature, family, config))
}

pub(super) fn gap(tables: Tables, feature: Feature, said: &str, config: &KernelConfig) -> Gap {
    use Feature::*;
    if feature == ConntrackEvents {
        return gap::of_conntrack_events(config);
    }
    let (symbol, name) = (symbol(tables, feature, config), feature.name());
    let no_extension =
        |why: &str, fix: &str| gap::of_symbol(symbol, Absence::NoExtension, why, fix);
    if let Some(library) = missing_library(said) {
        let why = format!("iptables cannot load the shared library {library}");
        let fix = format!(
            "install {library}, or reinstall the iptables package; the kernel is not at fault"
        );
        return no_extension(&why, &fix);
    }
    let extensions =
        [Dnat, Masquerade, Reject, Conntrack, Mark, Comment, AddrType, Statistic, Recent, Sctp];
    if extensions.contains(&feature) && modules::lacks_extension(name) {
        let why = format!("iptables lacks its `{name}` extension");
        return no_extension(&why, "install the full iptables package");
    }
    if feature == RandomFully {
        let why = "this iptables lacks the option --random-fully";
        return no_extension(why, "none is needed; iptables 1.6.2 and later have it");
    }
    let line = symbol.line();
    let fix = format!("see `dmesg`, and check that iptables suits this kernel and its {line}");
    gap::of_module(symbol, config).unwrap_or_else(|| gap::refused(symbol, said, &fix))
}

/// The file that the dynamic loader says it could not find, or could not use.
fn missing_library(said: &str) -> Option<&str> {
    let loader_errors = [
        ": cannot open shared object file",
        ": file too short",
        ": invalid ELF header",
        ": version `",
    ];
    let (before, _) = loader_errors.into_iter().find_map(|words| said.split_once(words))?;
    before.rsplit([' ', '/', ':']).next()
}

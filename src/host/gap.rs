//! Explains a missing kernel feature: which module and symbol it is, and how to get it on this host.

use model::kernel::{Absence, Feature, Gap, IPV6_IS_OFF, Probe};
use model::net::Family;
use strum::IntoEnumIterator;

use super::kconfig::{self, KernelConfig, Symbol};
use super::modules::{self, Availability};

/// The result of a probe that found no nat table, and so could try no other feature.
pub fn without_nat(family: Family, gap: Gap) -> Probe {
    let config = KernelConfig::of_running_version();
    let untried = |feature| {
        let symbol = kconfig::symbol_for(feature, family, &config);
        (feature, of_symbol(symbol, Absence::Untried, "it cannot be tried without a nat table", ""))
    };
    let mut probe = Probe::default();
    probe.gaps.extend(Feature::iter().map(untried).chain([(Feature::NatTable, gap)]));
    probe
}

pub fn of_symbol(symbol: &Symbol, cause: Absence, why: &str, fix: &str) -> Gap {
    let module = if symbol.module.is_empty() { symbol.name } else { symbol.module };
    let (module, symbol) = (module.to_owned(), format!("CONFIG_{}", symbol.name));
    Gap { cause, module, symbol, why: why.into(), fix: fix.into() }
}

/// The gap of a nat table that cannot even be tried.
pub fn of_nat(family: Family, cause: Absence, why: &str, fix: &str) -> Gap {
    let symbol = kconfig::symbol_for(Feature::NatTable, family, &KernelConfig::default());
    of_symbol(symbol, cause, why, fix)
}

/// The gap of a family that the running kernel lacks altogether; `None` if it has the family.
pub fn of_family(family: Family) -> Option<Gap> {
    // If `ipv4` is absent too, /proc is not mounted, and says nothing about IPv6.
    let has = |name: &str| std::path::Path::new("/proc/sys/net").join(name).exists();
    let fix = "load the ipv6 module, or boot without ipv6.disable=1";
    (family == Family::V6 && has("ipv4") && !has("ipv6"))
        .then(|| of_nat(family, Absence::NotLoaded, IPV6_IS_OFF, fix))
}

/// Why conntrack announces no flows here.
pub fn of_conntrack_events(config: &KernelConfig) -> Gap {
    let symbol = |feature| kconfig::symbol_for(feature, Family::V4, config);
    let events = symbol(Feature::ConntrackEvents);
    match super::conntrack::makes_events() {
        Ok(None) => not_built(events, "this kernel was built without it"),
        Ok(Some(false)) => {
            let fix = "sysctl -w net.netfilter.nf_conntrack_events=1";
            of_symbol(events, Absence::NotLoaded, "a sysctl has turned them off", fix)
        }
        _ => {
            let netlink = symbol(Feature::ConntrackNetlink);
            let unavailable = || refused(netlink, "it is not available here", "see `dmesg`");
            of_module(netlink, config).unwrap_or_else(unavailable)
        }
    }
}

pub fn too_old_for_native() -> Gap {
    let symbol = kconfig::native_symbol(Feature::NatTable, Family::V4, &KernelConfig::default());
    let why = format!("native nftables needs Linux {} or later", kconfig::NATIVE_SINCE);
    of_symbol(symbol, Absence::TooOld, &why, "use iptables mode, or a newer kernel")
}

pub fn not_built(symbol: &Symbol, why: &str) -> Gap {
    let fix = format!(
        "build {}; `edge-kube-proxy probe --fragment` prints all the kernel config lines needed",
        symbol.line()
    );
    of_symbol(symbol, Absence::NotBuilt, why, &fix)
}

/// Why the running kernel lacks `symbol`; `None` if it seems to have it.
pub fn of_module(symbol: &Symbol, config: &KernelConfig) -> Option<Gap> {
    let (module, directory) = (symbol.module, modules::directory().display().to_string());
    Some(match modules::availability(symbol, config) {
        Availability::InKernel => return None,
        Availability::NotBuilt => not_built(symbol, "this kernel was built without it"),
        Availability::NotFound => not_built(symbol, &format!("not built, or not in {directory}")),
        Availability::NotInstalled => {
            let why = "built as a module, but not installed for the running kernel";
            let fix = format!(
                "put {module}.ko under {directory} and run depmod; after a kernel upgrade, reboot"
            );
            of_symbol(symbol, Absence::NotInstalled, why, &fix)
        }
        Availability::Installed => {
            let fix = format!("modprobe {module}");
            of_symbol(symbol, Absence::NotLoaded, "installed, but not loaded", &fix)
        }
    })
}

/// The gap of a feature whose test rule failed with `error`, though the kernel seems to have it.
pub fn refused(symbol: &Symbol, error: &str, fix: &str) -> Gap {
    let why = format!("the kernel should have it, but a test rule failed: {error}");
    of_symbol(symbol, Absence::Refused, &why, fix)
}

//! Generates the files of `kernel-config/` from the table of symbols. `make update` writes them.

use edge_kube_proxy::host::kconfig::symbols::{self, Symbol};
use edge_kube_proxy::host::kconfig::{
    KernelConfig, NATIVE_SINCE, PLUGINS, Version, needs, plugin_needs, symbol_for,
};
use model::kernel::Feature;
use model::net::Family;
use model::settings::Backend;
use strum::IntoEnumIterator;

/// What owners of a TX2 had to add before a cluster worked, beyond what this proxy needs.
const TX2_EXTRAS: &str = "NETFILTER_XT_MATCH_RECENT NETFILTER_XT_MATCH_MULTIPORT NETFILTER_XT_MATCH_PHYSDEV \
    IP_SET IP_SET_HASH_IP IP_SET_HASH_NET NETFILTER_XT_SET NETFILTER_XT_TARGET_REDIRECT BRIDGE_NETFILTER \
    VETH OPENVSWITCH OPENVSWITCH_VXLAN";

/// For each board: the file's name, its title, the symbols that its vendor's configs may lack, and
/// those among them that some of the vendor's configs build in. The last are written `=y`, because
/// `=m` would take them out of the kernel image.
const BOARDS: [(&str, &str, &[&str], &[&str]); 4] = [
    (
        "jetson-tx2-l4t28",
        "Jetson TX2 on L4T 28 (Linux 4.4).",
        &[TX2_EXTRAS, "VXLAN NETFILTER_XT_MATCH_ADDRTYPE IP6_NF_NAT IP6_NF_TARGET_MASQUERADE"],
        &["VETH", "VXLAN"],
    ),
    ("jetson-tx2-l4t32", "Jetson TX2, Nano and Xavier on L4T 32 (Linux 4.9).", &[TX2_EXTRAS], &[]),
    (
        "jetson-l4t35-l4t36",
        "Jetson Xavier and Orin on L4T 35 and 36 (Linux 5.10, 5.15): iptables-nft and network policy.",
        &[
            "NF_TABLES NF_TABLES_IPV4 NF_TABLES_IPV6 NFT_COMPAT NFT_COUNTER NFT_NAT NETFILTER_XT_MATCH_SCTP \
           NETFILTER_XT_MATCH_PHYSDEV IP_SET IP_SET_HASH_IP IP_SET_HASH_NET NETFILTER_XT_SET IP_NF_RAW \
           NETFILTER_XT_TARGET_NFLOG",
        ],
        &[],
    ),
    (
        "raspberry-pi",
        "Raspberry Pi. Its kernels have all that Services need, except for SCTP.",
        &["NETFILTER_XT_MATCH_SCTP NF_CT_PROTO_SCTP"],
        &[],
    ),
];

fn text(title: &str, symbols: &[&Symbol]) -> String {
    symbols.iter().fold(format!("# {title}\n"), |text, symbol| text + &symbol.line() + "\n")
}

/// Each file's name and text.
pub fn files() -> Vec<(String, String)> {
    let any = KernelConfig::all_off(Version::FIRST, Version::LAST);
    let recent = KernelConfig::all_off(Version(6, 17), Version::LAST);
    let proxy = |family, config: &KernelConfig| {
        Vec::from_iter(Feature::iter().map(|feature| symbol_for(feature, family, config)))
    };
    let nft = || {
        Family::BOTH.into_iter().flat_map(|family| needs(Feature::NatTable, family, Backend::Nft))
    };
    let everything =
        Family::BOTH.into_iter().flat_map(|family| proxy(family, &recent)).chain(nft());
    let sctp = symbols::named("NF_CT_PROTO_SCTP");

    let mut files = Vec::new();
    let mut add = |name: &str, title: &str, mut symbols: Vec<&Symbol>| {
        // IPV6 is on by default, and changing how it is built would force a new kernel image.
        symbols.retain(|symbol| symbol.name != "IPV6");
        files.push((format!("{name}.config"), text(title, &symbols)));
    };
    let any_version =
        "Old and new names stand together; Kconfig drops those that it does not know.";
    let ipv4 = any.with_dependencies(proxy(Family::V4, &any).into_iter().chain(sctp));
    let mut ipv6 = any.with_dependencies(proxy(Family::V6, &any));
    ipv6.retain(|symbol| !ipv4.iter().any(|common| common.name == symbol.name));
    add("proxy", &format!("All that Services use in IPv4.\n# {any_version}"), ipv4);
    add(
        "ipv6",
        "IPv6 Services, on a kernel with CONFIG_IPV6. Merge it together with proxy.config.",
        ipv6,
    );
    add("nft", "iptables-nft. Merge it together with proxy.config.", any.with_dependencies(nft()));
    let native = plugin_needs("nftables").unwrap().chain(symbols::named(
        "NF_CT_NETLINK NF_CONNTRACK_EVENTS NF_CT_PROTO_SCTP BRIDGE_NETFILTER",
    ));
    let title =
        format!("Native nftables, on Linux {NATIVE_SINCE} and later. It needs no other fragment.");
    add(
        "nftables",
        &title,
        KernelConfig::all_off(NATIVE_SINCE, Version::LAST).with_dependencies(native),
    );
    let title = "Linux 6.17 and later, where the legacy tables are off by default: both backends and families.";
    add("linux-6.17", title, recent.with_dependencies(everything));
    for (plugin, list) in PLUGINS {
        add(
            plugin,
            &format!("What {plugin} needs beyond proxy.config."),
            any.with_dependencies(symbols::named(list)),
        );
    }
    for (board, title, lists, built_in) in BOARDS {
        let line = |symbol: &Symbol| match built_in.contains(&symbol.name) {
            true => format!("CONFIG_{}=y\n", symbol.name),
            false => symbol.line() + "\n",
        };
        let lines: String = lists.iter().flat_map(|list| symbols::named(list)).map(line).collect();
        files.push((format!("{board}.config"), format!("# {title}\n{lines}")));
    }
    files
}

//! Which symbols each feature and each network plugin needs.

use model::kernel::Feature;
use model::net::Family;
use model::settings::Backend;

use super::symbols::{self, Symbol};
use super::{KernelConfig, Version};

/// The symbols that each network plugin needs. The lists come from the plugins' own checks and
/// their users' reports, so they may be incomplete.
pub const PLUGINS: [(&str, &str); 4] = [
    (
        "flannel",
        "VETH BRIDGE_NETFILTER VXLAN NETFILTER_XT_MATCH_MULTIPORT NETFILTER_XT_MATCH_COMMENT",
    ),
    (
        "calico",
        "VETH VXLAN NET_IPIP IP_MULTIPLE_TABLES IP_SET_HASH_IP IP_SET_HASH_NET NETFILTER_XT_SET IP_NF_RAW \
         IP_NF_MANGLE IP_NF_MATCH_RPFILTER NETFILTER_XT_MATCH_MULTIPORT NETFILTER_XT_MATCH_COMMENT \
         NETFILTER_XT_MATCH_U32 NETFILTER_XT_MATCH_BPF NETFILTER_XT_TARGET_CT",
    ),
    (
        "weave",
        "VETH BRIDGE_NETFILTER VXLAN OPENVSWITCH OPENVSWITCH_VXLAN IP_SET_HASH_IP IP_SET_HASH_NET \
         IP_SET_LIST_SET NETFILTER_XT_SET NETFILTER_XT_TARGET_NFLOG NETFILTER_XT_MATCH_PHYSDEV \
         NETFILTER_XT_MATCH_MULTIPORT NETFILTER_XT_MATCH_COMMENT",
    ),
    (
        "kube-router",
        "VETH BRIDGE_NETFILTER NET_IPIP IP_SET_HASH_IP IP_SET_HASH_NET NETFILTER_XT_SET \
         NETFILTER_XT_MATCH_PHYSDEV NETFILTER_XT_TARGET_NFLOG NETFILTER_XT_MATCH_LIMIT \
         NETFILTER_XT_MATCH_MULTIPORT NETFILTER_XT_MATCH_COMMENT",
    ),
];

/// All that native nftables needs in both families.
const NATIVE: &str = "NF_TABLES NF_TABLES_IPV4 NF_TABLES_IPV6 NFT_NAT NFT_NUMGEN NFT_CT NFT_MASQ NFT_REJECT NFT_FIB_IPV4 NFT_FIB_IPV6";

/// The symbols that a network plugin needs. The name `nftables` gives those of native nftables
/// rules.
pub fn plugin_needs(plugin: &str) -> Option<impl Iterator<Item = &'static Symbol> + use<>> {
    let mut all = PLUGINS.into_iter().chain([("nftables", NATIVE)]);
    all.find(|(name, _)| *name == plugin).map(|(_, list)| symbols::named(list))
}

/// The symbols that `feature` needs in an iptables backend, with its main symbol first.
/// Masquerading is listed under the name that it has had since Linux 5.2.
pub fn needs(
    feature: Feature,
    family: Family,
    backend: Backend,
) -> impl Iterator<Item = &'static Symbol> + Clone {
    let nft = backend == Backend::Nft;
    symbols::named(match feature {
        Feature::NatTable if !nft => family.pick("IP_NF_NAT", "IP6_NF_NAT"),
        Feature::FilterTable if !nft => family.pick("IP_NF_FILTER", "IP6_NF_FILTER"),
        Feature::NatTable => family.pick(
            "NF_TABLES NF_TABLES_IPV4 NFT_NAT NFT_CHAIN_NAT_IPV4 NFT_COUNTER NFT_COMPAT",
            "NF_TABLES NF_TABLES_IPV6 NFT_NAT NFT_CHAIN_NAT_IPV6 NFT_COUNTER NFT_COMPAT",
        ),
        Feature::FilterTable => {
            family.pick("NF_TABLES_IPV4 NFT_COMPAT", "NF_TABLES_IPV6 NFT_COMPAT")
        }
        Feature::Dnat if nft => "NETFILTER_XT_NAT NFT_COMPAT",
        Feature::Dnat => "NETFILTER_XT_NAT",
        Feature::Conntrack if nft => "NETFILTER_XT_MATCH_CONNTRACK NFT_COMPAT",
        Feature::Conntrack => "NETFILTER_XT_MATCH_CONNTRACK",
        Feature::Masquerade | Feature::RandomFully => "NETFILTER_XT_TARGET_MASQUERADE",
        Feature::Mark => "NETFILTER_XT_MARK",
        Feature::Comment => "NETFILTER_XT_MATCH_COMMENT",
        Feature::AddrType => "NETFILTER_XT_MATCH_ADDRTYPE",
        Feature::Statistic => "NETFILTER_XT_MATCH_STATISTIC",
        Feature::Recent => "NETFILTER_XT_MATCH_RECENT",
        Feature::Reject => family.pick("IP_NF_TARGET_REJECT", "IP6_NF_TARGET_REJECT"),
        Feature::Sctp => "NETFILTER_XT_MATCH_SCTP NF_CT_PROTO_SCTP",
        Feature::BridgeNetfilter => "BRIDGE_NETFILTER",
        Feature::ConntrackNetlink => "NF_CT_NETLINK",
        Feature::ConntrackEvents => "NF_CONNTRACK_EVENTS NF_CT_NETLINK",
    })
}

/// The first kernel that can run the native rules. In older ones, nf_tables cannot reject a packet
/// before routing.
pub const NATIVE_SINCE: Version = Version(5, 10);

/// The symbols that `feature` needs for native nftables rules. Most features are part of nf_tables
/// itself.
pub fn native_needs(
    feature: Feature,
    family: Family,
) -> impl Iterator<Item = &'static Symbol> + Clone {
    symbols::named(match feature {
        Feature::NatTable => {
            family.pick("NF_TABLES NF_TABLES_IPV4 NFT_NAT", "NF_TABLES NF_TABLES_IPV6 NFT_NAT")
        }
        Feature::Dnat => "NFT_NUMGEN NFT_NAT",
        Feature::Conntrack => "NFT_CT",
        Feature::Masquerade => "NFT_MASQ",
        Feature::AddrType => family.pick("NFT_FIB_IPV4", "NFT_FIB_IPV6"),
        Feature::Reject => "NFT_REJECT",
        Feature::Sctp => "NF_CT_PROTO_SCTP",
        Feature::BridgeNetfilter => "BRIDGE_NETFILTER",
        Feature::ConntrackNetlink => "NF_CT_NETLINK",
        Feature::ConntrackEvents => "NF_CONNTRACK_EVENTS NF_CT_NETLINK",
        _ => "NF_TABLES",
    })
}

/// The symbol to name in a message about `feature` on native rules: the first needed one that
/// `config` lacks.
pub fn native_symbol(feature: Feature, family: Family, config: &KernelConfig) -> &'static Symbol {
    native_needs(feature, family)
        .min_by_key(|symbol| config.state(symbol))
        .unwrap_or(&symbols::SYMBOLS[0])
}

/// The symbol to name in a message about `feature` on iptables, as `config`'s kernel version spells
/// it.
pub fn symbol_for(feature: Feature, family: Family, config: &KernelConfig) -> &'static Symbol {
    let modern = needs(feature, family, Backend::Legacy).next().unwrap_or(&symbols::SYMBOLS[0]);
    // In new kernels the old masquerade symbols select the new one, so the old names are right for
    // an unknown version too.
    let may_be_old = config.versions.0 < Version(5, 2) && config.value(modern.name).is_none();
    let old = symbols::find(family.pick("IP_NF_TARGET_MASQUERADE", "IP6_NF_TARGET_MASQUERADE"));
    old.filter(|_| may_be_old && matches!(feature, Feature::Masquerade | Feature::RandomFully))
        .unwrap_or(modern)
}

//! The Kconfig symbols that matter to a node's networking, from Linux 4.4 on.

use super::Version;

#[derive(Debug)]
pub struct Symbol {
    /// The name without its `CONFIG_` prefix.
    pub name: &'static str,
    /// The module that the symbol builds. It is empty if the symbol builds none of its own.
    pub module: &'static str,
    pub(super) is_bool: bool,
    /// The first version that has the symbol, and the first that no longer has it.
    pub(super) versions: (Version, Version),
    /// Dependencies, separated by spaces. `A|B` means either of the two. A dependency is ignored in
    /// kernel versions that do not have it.
    pub(super) depends_on: &'static str,
    pub(super) selected_by: &'static str,
    pub(super) default: DefaultValue,
}

/// The value that a symbol gets when a defconfig does not list it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum DefaultValue {
    Off,
    On,
    /// The symbol is on only if NETFILTER_ADVANCED is off.
    Basic,
    OnBefore(Version),
    OnSince(Version),
    /// The default depends on symbols that are not in this table.
    Unsure,
}

impl Symbol {
    /// The config line that turns it on.
    pub fn line(&self) -> String {
        format!("CONFIG_{}={}", self.name, if self.is_bool { 'y' } else { 'm' })
    }

    const fn since(self, major: u16, minor: u16) -> Symbol {
        Symbol { versions: (Version(major, minor), self.versions.1), ..self }
    }

    const fn before(self, major: u16, minor: u16) -> Symbol {
        Symbol { versions: (self.versions.0, Version(major, minor)), ..self }
    }

    const fn selected_by(self, selected_by: &'static str) -> Symbol {
        Symbol { selected_by, ..self }
    }

    const fn default(self, default: DefaultValue) -> Symbol {
        Symbol { default, ..self }
    }
}

const fn module(name: &'static str, module: &'static str, depends_on: &'static str) -> Symbol {
    let versions = (Version::FIRST, Version::LAST);
    Symbol {
        name,
        module,
        is_bool: false,
        versions,
        depends_on,
        selected_by: "",
        default: DefaultValue::Off,
    }
}

const fn switch(name: &'static str, depends_on: &'static str) -> Symbol {
    Symbol { is_bool: true, ..module(name, "", depends_on) }
}

pub(super) fn find(name: &str) -> Option<&'static Symbol> {
    SYMBOLS.iter().find(|symbol| symbol.name == name)
}

/// The symbols in a space-separated list.
pub fn named(list: &'static str) -> impl Iterator<Item = &'static Symbol> + Clone {
    list.split_whitespace().filter_map(|name| {
        debug_assert!(find(name).is_some(), "{name} is not in the table of symbols");
        find(name)
    })
}

use DefaultValue::{Basic, On, OnBefore, OnSince, Unsure};
const XT: &str = "NETFILTER_XTABLES";
const XT_ADVANCED: &str = "NETFILTER_XTABLES NETFILTER_ADVANCED";

/// Each symbol is listed after its dependencies. Generated fragments keep this order.
#[rustfmt::skip]
pub(super) static SYMBOLS: &[Symbol] = &[
    switch("NET", "").default(Unsure),
    // Some vendors' defconfigs omit INET, because another symbol selects it.
    switch("INET", "NET").default(On),
    module("IPV6", "ipv6", "INET").default(On),
    switch("NETFILTER", "INET"),
    switch("NETFILTER_ADVANCED", "NETFILTER").default(On),
    module("NETFILTER_XTABLES", "x_tables", "NETFILTER").selected_by("IP_NF_IPTABLES IP6_NF_IPTABLES").default(Basic),
    switch("NETFILTER_XTABLES_LEGACY", XT).since(6, 17),
    module("NF_CONNTRACK", "nf_conntrack", "NETFILTER").default(Basic),
    module("NF_CT_NETLINK", "nf_conntrack_netlink", "NF_CONNTRACK").default(Basic),
    switch("NF_CONNTRACK_EVENTS", "NF_CONNTRACK NETFILTER_ADVANCED"),
    switch("NF_CT_PROTO_SCTP", "NF_CONNTRACK NETFILTER_ADVANCED").default(OnSince(Version(4, 10))),
    module("NF_NAT", "nf_nat", "NF_CONNTRACK").since(5, 1).selected_by("IP_NF_NAT IP6_NF_NAT NFT_NAT").default(Basic),

    module("NF_CONNTRACK_IPV4", "nf_conntrack_ipv4", "NF_CONNTRACK").before(4, 19).default(Basic),
    module("IP_NF_IPTABLES", "ip_tables", "NETFILTER").default(Basic),
    module("IP_NF_IPTABLES_LEGACY", "ip_tables", "NETFILTER_XTABLES_LEGACY").since(6, 17).default(Unsure),
    module("IP_NF_FILTER", "iptable_filter", "IP_NF_IPTABLES IP_NF_IPTABLES_LEGACY").default(Basic),
    module("IP_NF_NAT", "iptable_nat", "IP_NF_IPTABLES IP_NF_IPTABLES_LEGACY NF_CONNTRACK NF_CONNTRACK_IPV4").default(Basic),
    module("IP_NF_MANGLE", "iptable_mangle", "IP_NF_IPTABLES IP_NF_IPTABLES_LEGACY").default(Basic),
    module("IP_NF_RAW", "iptable_raw", "IP_NF_IPTABLES IP_NF_IPTABLES_LEGACY"),
    module("IP_NF_TARGET_MASQUERADE", "ipt_MASQUERADE", "IP_NF_NAT").default(Basic),

    module("NF_CONNTRACK_IPV6", "nf_conntrack_ipv6", "IPV6 NF_CONNTRACK").before(4, 19).default(Basic),
    module("IP6_NF_IPTABLES", "ip6_tables", "IPV6 NETFILTER").default(Basic),
    module("IP6_NF_IPTABLES_LEGACY", "ip6_tables", "IPV6 NETFILTER_XTABLES_LEGACY").since(6, 17).default(Unsure),
    module("IP6_NF_FILTER", "ip6table_filter", "IP6_NF_IPTABLES IP6_NF_IPTABLES_LEGACY").default(Basic),
    module("IP6_NF_NAT", "ip6table_nat", "IP6_NF_IPTABLES IP6_NF_IPTABLES_LEGACY NF_CONNTRACK NF_CONNTRACK_IPV6 NETFILTER_ADVANCED"),
    module("IP6_NF_TARGET_MASQUERADE", "ip6t_MASQUERADE", "IP6_NF_NAT"),

    module("NF_TABLES", "nf_tables", "NETFILTER"),
    switch("NF_TABLES_IPV4", "NF_TABLES").selected_by("NF_TABLES_INET"),
    switch("NF_TABLES_IPV6", "NF_TABLES IPV6").selected_by("NF_TABLES_INET"),
    module("NFT_COMPAT", "nft_compat", "NF_TABLES NETFILTER_XTABLES"),
    module("NFT_COUNTER", "nft_counter", "NF_TABLES").before(5, 17),
    module("NFT_NAT", "nft_chain_nat", "NF_TABLES NF_CONNTRACK NF_TABLES_IPV4|NF_TABLES_IPV6"),
    module("NFT_CHAIN_NAT_IPV4", "nft_chain_nat_ipv4", "NF_TABLES_IPV4 NF_CONNTRACK_IPV4").before(5, 1),
    module("NFT_CHAIN_NAT_IPV6", "nft_chain_nat_ipv6", "NF_TABLES_IPV6 NF_CONNTRACK_IPV6").before(5, 1),
    module("NFT_NUMGEN", "nft_numgen", "NF_TABLES").since(4, 9),
    module("NFT_CT", "nft_ct", "NF_TABLES NF_CONNTRACK"),
    module("NFT_MASQ", "nft_masq", "NF_TABLES NF_CONNTRACK NF_NAT"),
    module("NFT_REJECT", "nft_reject", "NF_TABLES").default(Basic),
    module("NFT_FIB_IPV4", "nft_fib_ipv4", "NF_TABLES_IPV4").since(4, 10),
    module("NFT_FIB_IPV6", "nft_fib_ipv6", "NF_TABLES_IPV6").since(4, 10),

    module("NETFILTER_XT_NAT", "xt_nat", "NETFILTER_XTABLES NF_NAT").selected_by("IP_NF_NAT IP6_NF_NAT"),
    module("NETFILTER_XT_TARGET_MASQUERADE", "xt_MASQUERADE", "NETFILTER_XTABLES NF_NAT").since(5, 2)
        .selected_by("IP_NF_TARGET_MASQUERADE IP6_NF_TARGET_MASQUERADE").default(Basic),
    module("IP_NF_TARGET_REJECT", "ipt_REJECT", "IP_NF_IPTABLES IP_NF_FILTER|NFT_COMPAT").default(Basic),
    module("IP6_NF_TARGET_REJECT", "ip6t_REJECT", "IP6_NF_IPTABLES IP6_NF_FILTER|NFT_COMPAT").default(Basic),
    module("NETFILTER_XT_MARK", "xt_mark", XT).selected_by("NETFILTER_XT_MATCH_MARK NETFILTER_XT_TARGET_MARK").default(Basic),
    module("NETFILTER_XT_MATCH_CONNTRACK", "xt_conntrack", "NETFILTER_XTABLES NF_CONNTRACK").default(Basic),
    module("NETFILTER_XT_MATCH_ADDRTYPE", "xt_addrtype", XT).default(Basic),
    module("NETFILTER_XT_MATCH_COMMENT", "xt_comment", XT_ADVANCED),
    module("NETFILTER_XT_MATCH_STATISTIC", "xt_statistic", XT_ADVANCED),
    module("NETFILTER_XT_MATCH_RECENT", "xt_recent", XT_ADVANCED),
    module("NETFILTER_XT_MATCH_SCTP", "xt_sctp", XT_ADVANCED),
    module("BRIDGE", "bridge", "NET"),
    module("BRIDGE_NETFILTER", "br_netfilter", "BRIDGE NETFILTER_ADVANCED").default(OnBefore(Version(5, 10))),

    // Only network plugins need the rest.
    switch("NETDEVICES", "NET").default(Unsure),
    module("VETH", "veth", "NETDEVICES"),
    module("VXLAN", "vxlan", "NETDEVICES INET"),
    module("NET_IPIP", "ipip", "INET"),
    module("OPENVSWITCH", "openvswitch", "INET"),
    module("OPENVSWITCH_VXLAN", "vport-vxlan", "OPENVSWITCH VXLAN").default(On),
    switch("IP_ADVANCED_ROUTER", "INET"),
    switch("IP_MULTIPLE_TABLES", "IP_ADVANCED_ROUTER"),
    module("IP_SET", "ip_set", "NETFILTER"),
    module("IP_SET_HASH_IP", "ip_set_hash_ip", "IP_SET"),
    module("IP_SET_HASH_NET", "ip_set_hash_net", "IP_SET"),
    module("IP_SET_LIST_SET", "ip_set_list_set", "IP_SET"),
    module("NETFILTER_XT_SET", "xt_set", "NETFILTER_XTABLES NETFILTER_ADVANCED IP_SET"),
    module("NETFILTER_XT_MATCH_MULTIPORT", "xt_multiport", XT_ADVANCED),
    module("NETFILTER_XT_MATCH_PHYSDEV", "xt_physdev", "NETFILTER_XTABLES BRIDGE_NETFILTER"),
    module("NETFILTER_XT_MATCH_LIMIT", "xt_limit", XT_ADVANCED),
    module("NETFILTER_XT_MATCH_U32", "xt_u32", XT_ADVANCED),
    module("NETFILTER_XT_MATCH_BPF", "xt_bpf", XT_ADVANCED),
    module("NETFILTER_XT_TARGET_NFLOG", "xt_NFLOG", XT).default(Basic),
    module("NETFILTER_XT_TARGET_REDIRECT", "xt_REDIRECT", "NETFILTER_XTABLES NF_NAT").selected_by("IP_NF_TARGET_REDIRECT"),
    module("NETFILTER_XT_TARGET_CT", "xt_CT", "NETFILTER_ADVANCED NF_CONNTRACK IP_NF_RAW|NFT_COMPAT").selected_by("NETFILTER_XT_TARGET_NOTRACK"),
    module("IP_NF_MATCH_RPFILTER", "ipt_rpfilter", "NETFILTER_ADVANCED IP_NF_IPTABLES IP_NF_RAW|IP_NF_MANGLE|NFT_COMPAT"),
];

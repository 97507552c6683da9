use std::time::Duration;

use model::firewall::Engine;
use model::net::PerFamily;

use super::{LEGACY, NATIVE, scanned};
use crate::engine::Progress::{self, *};
use crate::engine::{Facts, Ipvs, Successor, removable};

/// The stores that may go. A `!` marks one whose removal takes kube-proxy's rules too.
fn may_go(facts: &Facts, successor: Successor) -> String {
    let all = removable(facts, successor).into_iter();
    let names =
        all.map(|(store, it)| format!("{store}{}", if it.spares_kube_proxy { "" } else { "!" }));
    names.collect::<Vec<_>>().join(", ")
}

#[test]
fn while_we_are_active_all_other_rules_go_once_ours_serve_their_family() {
    let both = "ours/ours";
    type Row = (Engine, [Progress; 2], u64, [&'static str; 3], &'static str);
    let table: [Row; 10] = [
        (LEGACY, [Serving; 2], 0, [both, "", ""], ""),
        (LEGACY, [Serving; 2], 0, [both, both, "theirs"], "nft IPv4, native IPv4!, nft IPv6"),
        (NATIVE, [Serving; 2], 0, ["jumps", "/theirs", both], "legacy IPv4!, nft IPv6!"),
        (LEGACY, [Writing; 2], 0, ["", both, ""], ""),
        (LEGACY, [Serving, Writing], 600, ["", both, ""], "nft IPv4"),
        (LEGACY, [Serving, NotBegun], 29, ["", both, ""], "nft IPv4"),
        (LEGACY, [Serving, NotBegun], 30, ["", both, ""], "nft IPv4, nft IPv6"),
        (LEGACY, [Serving, Impossible], 0, [both, "/ours", ""], "legacy IPv6, nft IPv6"),
        (LEGACY, [Serving, Failing], 30, [both, "/ours", ""], "nft IPv6"),
        (LEGACY, [Writing, Impossible], 600, ["", both, ""], ""),
    ];
    for (engine, progress, served_for, engines, wanted) in table {
        let mut facts = scanned(engines);
        facts.served_for = Duration::from_secs(served_for);
        let us = Successor::Us { engine, progress: PerFamily(progress), guards_localnet: true };
        assert_eq!(may_go(&facts, us), wanted, "{progress:?} {engines:?}");
    }
}

#[test]
fn beside_kube_proxy_only_our_rules_go_and_only_once_its_own_serve() {
    for (ipvs, served_for, engines, wanted) in [
        (Ipvs::Inactive, 600, ["", "", "ours/ours"], ""),
        (Ipvs::Inactive, 600, ["jumps", "", "ours/ours"], ""),
        (Ipvs::Inactive, 600, ["theirs/jumps", "", "ours/ours"], "native IPv4"),
        (Ipvs::Inactive, 0, ["theirs/theirs", "theirs", "ours/ours"], "native IPv4, native IPv6"),
        (Ipvs::Inactive, 29, ["theirs/ours", "", ""], ""),
        (Ipvs::Inactive, 30, ["theirs/ours", "", ""], "legacy IPv6"),
        (Ipvs::Inactive, 30, ["theirs/ours canary", "", ""], ""),
        (Ipvs::Inactive, 0, ["ours", "", "ours theirs"], "legacy IPv4, native IPv4"),
        (Ipvs::AddingServices, 600, ["theirs", "ours", ""], ""),
        (Ipvs::Serving, 0, ["", "ours/ours", ""], "nft IPv4, nft IPv6"),
    ] {
        let mut facts = scanned(engines);
        (facts.ipvs, facts.served_for) = (ipvs, Duration::from_secs(served_for));
        assert_eq!(may_go(&facts, Successor::KubeProxy), wanted, "{ipvs:?} {engines:?}");
    }
}

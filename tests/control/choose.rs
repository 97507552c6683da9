use model::firewall::{Engine, Fault, ScanMode, Store};
use model::kernel::{Absence, Feature, Probe};
use model::net::Family;
use model::settings::{Backend, Settings};

use super::{LEGACY, NATIVE, NFT, at, lacking, scan, scanned, settings};
use crate::engine::EngineReason::{self, *};
use crate::engine::{Choice, Chosen, Facts, choose};

/// What the probes of an engine give.
#[derive(Clone, Copy, Debug)]
enum Kernel {
    Works,
    NoTool,
    NoNat,
    NoIpv6,
    Refuses,
    Crashes,
    Locked,
}

use Kernel::*;

impl Kernel {
    fn probe(self, family: Family) -> Result<Probe, Fault> {
        let cause = match (self, family) {
            (Works, _) | (NoIpv6, Family::V4) => return Ok(Probe::default()),
            (Crashes, _) => {
                return Err(Fault::Failed { program: "restore".into(), said: "".into() });
            }
            (Locked, _) => return Err(Fault::Locked),
            (NoTool, _) => Absence::NoTool,
            (NoNat | NoIpv6, _) => Absence::NotBuilt,
            (Refuses, _) => Absence::Refused,
        };
        Ok(lacking(Feature::NatTable, cause))
    }
}

/// An engine with its reason, or as the error the engine that is blocked.
type Decision = Result<(Engine, EngineReason), Engine>;

/// Answers the probes that `choose` asks for. Also returns which engines those were.
fn decide(
    settings: &Settings,
    facts: &mut Facts,
    current: Option<(&Chosen, bool)>,
    kernels: [Kernel; 3],
    now: f64,
) -> (Decision, Vec<Engine>) {
    let mut probed = Vec::new();
    facts.forget_probes();
    loop {
        match choose(settings, facts, current) {
            Choice::Probe(store @ Store { engine, family }) => {
                probed.push(engine);
                facts.probed(store, kernels[engine.index()].probe(family), at(now));
            }
            Choice::Use(chosen) => return (Ok((chosen.engine, chosen.reason)), probed),
            Choice::Blocked(chosen, _) => return (Err(chosen.engine), probed),
            Choice::Scan(_) => panic!("everything has been scanned"),
        }
    }
}

#[test]
fn nothing_is_probed_before_the_scans() {
    for (prefers_native, mode) in [(false, ScanMode::WithTools), (true, ScanMode::WithoutTools)] {
        let settings = Settings { prefers_native, ..settings() };
        assert_eq!(choose(&settings, &Facts::default(), None), Choice::Scan(mode));
    }
}

#[test]
fn stronger_evidence_overrules_weaker_and_only_the_winner_is_probed() {
    for (backend, engines, wanted) in [
        (None, ["", "", ""], (NFT, Plain)),
        (None, ["ours", "", ""], (LEGACY, ProxyRules)),
        (None, ["ours", "/3", ""], (NFT, ForeignRules)),
        (None, ["hint", "9", ""], (LEGACY, Kubelet)),
        (None, ["hint", "hint 9", ""], (NFT, ForeignRules)),
        (Some(Backend::Nft), ["hint 9", "", ""], (NFT, Flag)),
    ] {
        let settings = Settings { backend, ..settings() };
        let decided = decide(&settings, &mut scanned(engines), None, [Works; 3], 0.0);
        assert_eq!(decided, (Ok(wanted), vec![wanted.0]), "{engines:?}");
    }
    let mut facts = scanned(["", "hint 9", ""]);
    facts.sole_nat = Some(Backend::Legacy);
    assert_eq!(decide(&settings(), &mut facts, None, [Works; 3], 0.0).0, Ok((LEGACY, SoleNat)));
}

#[test]
fn at_start_a_failing_engine_is_given_up_after_its_delay() {
    let (other, mode) = (Ok((LEGACY, OtherFails)), Ok((NATIVE, Mode)));
    // The decisions at once, after 5 s and after 30 s. The host's `iptables` command uses nft.
    type Row = (bool, [&'static str; 3], [Kernel; 3], [Decision; 3]);
    let table: [Row; 14] = [
        (false, ["", "", ""], [Works, NoNat, Works], [other; 3]),
        (false, ["", "ours", ""], [Works, NoTool, Works], [other; 3]),
        (false, ["", "ours", ""], [Works, Refuses, Works], [Err(NFT), Err(NFT), other]),
        (false, ["", "", ""], [Works, Crashes, Works], [Err(NFT), other, other]),
        (false, ["", "hint", ""], [Works, Crashes, Works], [Err(NFT), Err(NFT), other]),
        (false, ["", "", ""], [Works, Locked, Works], [Err(NFT); 3]),
        (false, ["", "", ""], [NoTool, NoTool, Works], [Ok((NATIVE, NoIptables)); 3]),
        (false, ["", "", ""], [NoNat, NoNat, NoNat], [Err(LEGACY); 3]),
        (false, ["", "", ""], [Refuses, Refuses, Works], [Err(LEGACY); 3]),
        (true, ["", "", ""], [Works, Works, Works], [mode; 3]),
        (true, ["firewall 1", "", ""], [Works; 3], [Ok((LEGACY, ForeignRules)); 3]),
        (true, ["", "", ""], [Works, Works, NoIpv6], [Ok((NFT, Plain)); 3]),
        (
            true,
            ["", "", ""],
            [Works, Works, Refuses],
            [Err(NATIVE), Ok((NFT, Plain)), Ok((NFT, Plain))],
        ),
        (
            true,
            ["", "", "ours"],
            [Works, Works, Refuses],
            [Err(NATIVE), Err(NATIVE), Ok((NFT, Plain))],
        ),
    ];
    for (prefers_native, engines, kernels, wanted) in table {
        let (settings, mut facts) = (Settings { prefers_native, ..settings() }, scanned(engines));
        let decided =
            [0.0, 5.0, 30.0].map(|now| decide(&settings, &mut facts, None, kernels, now).0);
        assert_eq!(decided, wanted, "{prefers_native} {engines:?} {kernels:?}");
    }
}

#[test]
fn only_a_clear_change_of_the_host_moves_us() {
    let stays = Ok((LEGACY, Plain));
    // The engines when we chose legacy, the engines now, and what nft can do.
    for (then, now, nft, wanted) in [
        (["hint", "", ""], ["", "hint", ""], Works, Ok((NFT, Kubelet))),
        (["hint", "", ""], ["", "hint", ""], NoNat, Err(NFT)),
        (["hint", "", ""], ["", "hint", ""], NoIpv6, Err(NFT)),
        (["hint", "", ""], ["hint", "hint", ""], Works, stays),
        (["hint", "hint", ""], ["", "hint", ""], Works, stays),
        (["hint", "", ""], ["", "9", ""], Works, stays),
        (["2", "", ""], ["2", "6", ""], Works, stays),
        (["2", "", ""], ["2", "7", ""], Works, Ok((NFT, ForeignRules))),
        (["", "", ""], ["", "theirs", ""], Works, stays),
    ] {
        let mut facts = scanned(then);
        facts.chose(LEGACY);
        scan(&mut facts, now);
        let current = Some((&Chosen::new(LEGACY, Plain), true));
        let (decided, probed) =
            decide(&settings(), &mut facts, current, [Crashes, nft, Works], 0.0);
        assert_eq!((decided, probed.is_empty()), (wanted, wanted == stays), "{then:?} {now:?}");
    }
}

#[test]
fn native_rules_are_left_only_for_a_firewall_and_a_backend_that_serves_every_family() {
    for (legacy, kernel, serves_ipv6, wanted) in [
        ("hint 9", Works, true, Ok((NATIVE, Mode))),
        ("hint firewall", Works, true, Ok((LEGACY, Kubelet))),
        ("hint firewall", NoIpv6, true, Err(LEGACY)),
        ("hint firewall", NoIpv6, false, Ok((LEGACY, Kubelet))),
        ("hint firewall", NoTool, false, Err(LEGACY)),
    ] {
        let current = Some((&Chosen::new(NATIVE, Mode), serves_ipv6));
        let decided =
            decide(&settings(), &mut scanned([legacy, "", "ours"]), current, [kernel; 3], 0.0);
        assert_eq!(decided.0, wanted, "{legacy} {kernel:?} {serves_ipv6}");
    }
}

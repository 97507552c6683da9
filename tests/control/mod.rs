//! Table tests of each part of the `control` crate on its own. They are compiled as its unit tests,
//! so that they can reach its private parts. `tests/sim` tests the parts together.

mod choose;
mod freshness;
mod job;
mod ports;
mod removable;
mod role;
mod saving;
mod source;
mod sync;

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use model::firewall::{Engine, Scan, ScanMode, ScanResult};
use model::kernel::{Absence, Feature, Gap, Probe};
use model::net::PerFamily;
use model::settings::*;

use crate::engine::Facts;
use crate::step::Step;

const LEGACY: Engine = Engine::Iptables(Backend::Legacy);
const NFT: Engine = Engine::Iptables(Backend::Nft);
const NATIVE: Engine = Engine::Native;

/// A time, in seconds since the test began.
fn at(seconds: f64) -> Instant {
    #[expect(clippy::disallowed_methods, reason = "an Instant has no other source")]
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    *START + Duration::from_millis((seconds * 1000.0).round() as u64)
}

fn step(seconds: f64) -> Step {
    Step::new(at(seconds))
}

fn settings() -> Settings {
    let zero = Duration::ZERO;
    Settings {
        node_name: "node1".into(),
        from_file: None,
        kubeconfig: None,
        master: None,
        traffic: Traffic {
            node_address: None,
            cluster_cidrs: Vec::new(),
            pod_detection: PodDetection::ClusterCidr,
            masquerade_all: false,
            masquerade_mark: 0x4000,
            serves_external_ips: true,
            follows_node_hints: true,
            node_port_addresses: NodePortAddresses { ranges: Vec::new(), primary: false },
            localhost_node_ports: false,
        },
        min_sync_period: zero,
        sync_period: Duration::from_secs(30),
        healthz_address: Some(([0, 0, 0, 0], 10256).into()),
        metrics_address: Some(([127, 0, 0, 1], 10249).into()),
        bind_hard_fail: false,
        conntrack: ConntrackTuning {
            max_per_core: 0,
            min: 0,
            tcp_established: zero,
            tcp_close_wait: zero,
            tcp_be_liberal: false,
            udp: zero,
            udp_stream: zero,
        },
        oom_score_adj: 0,
        verbosity: 0,
        json_logs: false,
        prefers_native: false,
        backend: None,
        iptables_dir: None,
        state_dir: Some("/state".into()),
        service_routes: true,
        failover: true,
        ipvs_excluded: Vec::new(),
    }
}

/// A probe that found one feature missing.
fn lacking(feature: Feature, cause: Absence) -> Probe {
    let (module, symbol, why, fix) = Default::default();
    Probe { gaps: [(feature, Gap { cause, module, symbol, why, fix })].into() }
}

/// One family's rules, from words: `hint`, `firewall`, `ours`, `theirs` (kube-proxy's, which serve),
/// `jumps` (kube-proxy's, still empty), `canary`, or a number of other programs' rules.
fn rules(words: &str) -> ScanResult {
    let has = |word| words.split(' ').any(|it| it == word);
    let kube_proxy_rules = has("theirs") || has("jumps");
    ScanResult {
        kubelet: has("hint"),
        drops_by_default: has("firewall"),
        foreign_rules: words.split(' ').find_map(|it| it.parse().ok()).unwrap_or(0),
        proxy_rules: has("ours") || kube_proxy_rules,
        own_rules: has("ours"),
        kube_proxy_rules,
        has_had_kube_proxy: has("canary"),
        has_jumps: kube_proxy_rules,
        has_service_rules: has("theirs"),
        ..ScanResult::default()
    }
}

/// Scans legacy, nft and native rules. A `/` parts the words for IPv4 from those for IPv6.
fn scan(facts: &mut Facts, engines: [&str; 3]) {
    for (engine, words) in Engine::ALL.into_iter().zip(engines) {
        let (ipv4, ipv6) = words.split_once('/').unwrap_or((words, ""));
        let families = PerFamily([rules(ipv4), rules(ipv6)]);
        let scan =
            Scan { families, plain: Some(Backend::Nft), hint_stamp: Some(1), ..Scan::default() };
        facts.scanned(engine, ScanMode::WithTools, &scan);
    }
}

fn scanned(engines: [&str; 3]) -> Facts {
    let mut facts = Facts::default();
    scan(&mut facts, engines);
    facts
}

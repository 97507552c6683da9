//! Gathers the facts about this host's firewall for the commands, which ask once where the proxy
//! would retry. They then decide with the proxy's own functions.

use std::time::Instant;

use control::engine::{self, Choice, Chosen, EngineReason, Facts};
use model::firewall::{Engine, Fault, ProbeScope, ScanMode, Store};
use model::kernel::{Absence, Probe};
use model::net::{Family, PerFamily};
use model::settings::Settings;

use crate::dataplane::iptables::system::Loading;
use crate::dataplane::{Firewall, HostFirewall};
use crate::host::gap;

pub struct Inspection<'a> {
    firewall: &'a HostFirewall,
    pub facts: Facts,
}

/// An engine, and what it can do in each family.
pub struct ProbedEngine {
    pub chosen: Chosen,
    pub probes: PerFamily<Probe>,
}

pub fn open(settings: &Settings, loading: Loading) -> HostFirewall {
    HostFirewall::new(settings.iptables_dir.as_deref(), loading)
}

impl Inspection<'_> {
    pub async fn new(firewall: &HostFirewall, mode: ScanMode) -> Inspection<'_> {
        let mut inspection = Inspection { firewall, facts: Facts::for_one_attempt() };
        inspection.scan(mode).await;
        inspection
    }

    pub async fn scan(&mut self, mode: ScanMode) {
        for engine in Engine::ALL {
            match self.firewall.scan(engine, mode).await {
                Ok(scan) => drop(self.facts.scanned(engine, mode, &scan)),
                Err(fault) => {
                    log::debug!("cannot list the {engine} backend: {fault}");
                    self.facts.give_up_scanning(engine);
                }
            }
        }
    }

    /// Probes the engine `in_use`, or else the one that a proxy would choose if it started now. Where
    /// none can serve, that is the one whose gaps are easiest to fill.
    pub async fn probe_engine(
        &mut self,
        settings: &Settings,
        in_use: Option<Engine>,
    ) -> Result<ProbedEngine, Fault> {
        let chosen = match in_use {
            Some(engine) => Chosen::new(engine, EngineReason::ProxyRules),
            None => self.choose(settings).await,
        };
        let [ipv4, ipv6] = Family::BOTH.map(|family| Store { engine: chosen.engine, family });
        let ipv4 = self.probe_once(ipv4).await?;
        let ipv6 = match self.probe_once(ipv6).await {
            // A broken ip6tables costs only IPv6.
            Err(fault) if !fault.is_unrelated_to_backend() && chosen.engine != Engine::Native => {
                let (why, fix) = (fault.to_string(), "install the iptables package");
                gap::without_nat(Family::V6, gap::of_nat(Family::V6, Absence::NoTool, &why, fix))
            }
            outcome => outcome?,
        };
        Ok(ProbedEngine { chosen, probes: PerFamily([ipv4, ipv6]) })
    }

    async fn choose(&mut self, settings: &Settings) -> Chosen {
        loop {
            match engine::choose(settings, &self.facts, None) {
                Choice::Use(chosen) | Choice::Blocked(chosen, _) => return chosen,
                Choice::Scan(mode) => self.scan(mode).await,
                Choice::Probe(store) => {
                    let outcome = self.firewall.probe(store, ProbeScope::First).await;
                    self.facts.probed(store, outcome, Instant::now());
                }
            }
        }
    }

    async fn probe_once(&mut self, store: Store) -> Result<Probe, Fault> {
        match self.facts.probe(store) {
            Some(outcome) => outcome.as_deref().cloned().map_err(Fault::clone),
            None => self.firewall.probe(store, ProbeScope::First).await,
        }
    }
}

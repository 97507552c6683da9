//! This host's firewall, as the one-shot commands see it. They ask once, where the daemon retries.

use control::{EngineReason, Evidence};
use model::firewall::{Engine, Fault, ProbeScope, ScanMode, Store};
use model::kernel::{Absence, Probe};
use model::net::{Family, PerFamily};
use model::settings::{Backend, Settings};

use crate::dataplane::iptables::system::Loading;
use crate::dataplane::{Firewall, HostFirewall};
use crate::host::gap;

pub struct Inspection<'a> {
    pub firewall: &'a HostFirewall,
    pub evidence: Evidence,
}

pub struct Chosen {
    pub engine: Engine,
    pub grounds: EngineReason,
    pub probes: PerFamily<Probe>,
    /// Why the mode's native rules are not used, if so.
    pub objection: Option<String>,
}

pub fn open(settings: &Settings, loading: Loading) -> HostFirewall {
    HostFirewall::new(settings.iptables_dir.as_deref(), loading)
}

fn can_serve(probe: &Probe) -> bool {
    probe.capabilities().can_serve()
}

impl Inspection<'_> {
    pub async fn of(firewall: &HostFirewall, scan_mode: ScanMode) -> Inspection<'_> {
        let mut evidence = Evidence::default();
        for backend in Backend::BOTH {
            match firewall.scan(backend, scan_mode).await {
                Ok(scan) => evidence.learn(backend, &scan),
                Err(fault) => log::debug!("cannot list the {backend} backend: {fault}"),
            }
        }
        Inspection { firewall, evidence }
    }

    /// The engine `in_use`, or else the one that a proxy would choose if it started now.
    pub async fn choose<'a>(
        firewall: &'a HostFirewall,
        settings: &Settings,
        in_use: Option<Engine>,
    ) -> (Inspection<'a>, Result<Chosen, Fault>) {
        let mut objection = None;
        if in_use.map_or(settings.prefers_native, |engine| engine == Engine::Native) {
            let inspection = Inspection::of(firewall, ScanMode::Bare).await;
            let ipv4 = inspection.probe(Engine::Native, Family::V4).await;
            let ipv6 = inspection.probe(Engine::Native, Family::V6).await;
            objection = (inspection.evidence.bars_native())
                .or_else(|| control::objection_to_native(Family::V4, &ipv4))
                .or_else(|| control::objection_to_native(Family::V6, &ipv6));
            if objection.is_none() || in_use.is_some() {
                let (engine, grounds) = (Engine::Native, EngineReason::Mode);
                let chosen = |ipv4| {
                    Ok(Chosen {
                        engine,
                        grounds,
                        probes: PerFamily([ipv4, ipv6?]),
                        objection: None,
                    })
                };
                return (inspection, ipv4.and_then(chosen));
            }
        }
        let inspection = Inspection::of(firewall, ScanMode::Tools).await;
        let chosen = inspection
            .prefer_iptables(in_use.and_then(Engine::backend).or(settings.backend), objection)
            .await;
        (inspection, chosen)
    }

    async fn probe(&self, engine: Engine, family: Family) -> Result<Probe, Fault> {
        self.firewall.probe(Store { engine, family }, ProbeScope::First).await
    }

    /// The favourite backend if it can serve, else the other, else native if neither is there, else
    /// the backend to report on.
    async fn prefer_iptables(
        &self,
        forced: Option<Backend>,
        mut objection: Option<String>,
    ) -> Result<Chosen, Fault> {
        let favourite @ (backend, mut grounds) = self.evidence.favourite(forced);
        let mut engine = Engine::Iptables(backend);
        let mut ipv4 = self.probe(engine, Family::V4).await;
        let is_final = ipv4.as_ref().map_or_else(Fault::is_circumstantial, can_serve);
        if !is_final && forced.is_none() {
            let other = Engine::Iptables(backend.other());
            let second = self.probe(other, Family::V4).await;
            let is_absent =
                [&ipv4, &second].iter().all(|it| it.as_ref().is_ok_and(Probe::is_unequipped));
            let is_better = second.as_ref().is_ok_and(|second| {
                let is_easier = |first| control::other_is_easier_to_mend(favourite, first, second);
                can_serve(second) || ipv4.as_ref().is_ok_and(is_easier)
            });
            if is_better {
                (engine, grounds, ipv4) = (other, EngineReason::OtherFails, second);
            }
            if is_absent
                && let Ok(native) = self.probe(Engine::Native, Family::V4).await
                && can_serve(&native)
            {
                (engine, grounds, ipv4, objection) =
                    (Engine::Native, EngineReason::NoIptables, Ok(native), None);
            }
        }
        let ipv4 = ipv4?;
        let ipv6 = match self.probe(engine, Family::V6).await {
            Err(fault) if fault.is_circumstantial() => return Err(fault),
            Err(fault) => {
                let gap = gap::of_nat(
                    Family::V6,
                    Absence::NoTool,
                    &fault.to_string(),
                    "install the iptables package",
                );
                gap::without_nat(Family::V6, gap)
            }
            Ok(probe) => probe,
        };
        Ok(Chosen { engine, grounds, probes: PerFamily([ipv4, ipv6]), objection })
    }
}

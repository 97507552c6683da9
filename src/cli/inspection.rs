//! This host's firewall, as the one-shot commands see it. They ask once, where the daemon retries.

use crate::config::{Backend, Settings};
use crate::control::{self, Evidence, Grounds};
use crate::dataplane::iptables::Iptables;
use crate::dataplane::iptables::system::{Loading, System};
use crate::dataplane::{Fault, Firewall, ProbeScope, Tables};
use crate::host::{Absence, Gap, Probe};
use crate::net::{Family, PerFamily};

pub struct Inspection {
    pub firewall: Iptables<System>,
    pub evidence: Evidence,
}

pub struct Chosen {
    pub backend: Backend,
    pub grounds: Grounds,
    pub probes: PerFamily<Probe>,
}

pub fn open(settings: &Settings, loading: Loading) -> Iptables<System> {
    Iptables(System::new(settings.iptables_dir.as_deref(), loading).into())
}

impl Inspection {
    pub async fn new(settings: &Settings, loading: Loading) -> Inspection {
        Inspection::of(open(settings, loading)).await
    }

    pub async fn of(firewall: Iptables<System>) -> Inspection {
        let mut evidence = Evidence::default();
        for backend in Backend::BOTH {
            match firewall.survey(backend).await {
                Ok(survey) => evidence.learn(backend, &survey),
                Err(fault) => log::debug!("cannot list the {backend} backend: {fault}"),
            }
        }
        Inspection { firewall, evidence }
    }

    /// The favourite if it can serve, else the other if that can, else the one to report on.
    pub async fn choose(&self, forced: Option<Backend>) -> Result<Chosen, Fault> {
        let probe =
            |backend, family| self.firewall.probe(Tables { backend, family }, ProbeScope::First);
        let can_serve = |probe: &Probe| probe.capabilities().can_serve();
        let favourite @ (mut backend, mut grounds) = self.evidence.favourite(forced);
        let mut ipv4 = probe(backend, Family::V4).await;
        let is_final = match &ipv4 {
            Ok(probe) => can_serve(probe),
            Err(fault) => fault.is_circumstantial(),
        };
        if !is_final && forced.is_none() {
            let second = probe(backend.other(), Family::V4).await;
            let is_better = second.as_ref().is_ok_and(|second| {
                let is_easier = |first| control::other_is_easier_to_mend(favourite, first, second);
                can_serve(second) || ipv4.as_ref().is_ok_and(is_easier)
            });
            if is_better {
                (backend, grounds, ipv4) = (backend.other(), Grounds::OtherFails, second);
            }
        }
        let ipv4 = ipv4?;
        let ipv6 = match probe(backend, Family::V6).await {
            Err(fault) if fault.is_circumstantial() => return Err(fault),
            Err(fault) => {
                let gap = Gap::of_nat(
                    Family::V6,
                    Absence::NoTool,
                    &fault.to_string(),
                    "install the iptables package",
                );
                Probe::without_nat(Family::V6, gap)
            }
            Ok(probe) => probe,
        };
        Ok(Chosen { backend, grounds, probes: PerFamily([ipv4, ipv6]) })
    }
}

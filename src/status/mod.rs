//! What the proxy says of itself: health, metrics, standing problems, and the control socket.

pub mod health;
pub mod health_checks;
pub mod http;
pub mod metrics;
pub mod problems;
pub mod rival;
pub mod socket;

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::config::Backend;
use crate::dataplane::iptables::probe::Probe;
use crate::net::{Family, PerFamily};
use metrics::Counters;
use problems::Problems;

/// Refused credentials count against health only after this long, which a rotation never takes.
const REFUSAL_GRACE: Duration = Duration::from_secs(120);

/// The daemon writes this, and the listeners read it.
#[derive(Default)]
pub struct Status {
    /// Who else is the proxy here, while we stand by.
    pub standby: Option<String>,
    pub backend: Option<Backend>,
    pub families: PerFamily<FamilyStatus>,
    pub origin: Origin,
    /// Since when the objects may be out of date, and how old they already were then.
    pub stale: Option<(Instant, f64)>,
    pub refused_since: Option<Instant>,
    pub credential_expiry: Option<f64>,
    pub node_leaving: bool,
    pub counters: Counters,
    pub problems: Problems,
}

#[derive(Default)]
pub struct FamilyStatus {
    /// `None` until the kernel has been probed.
    pub probe: Option<Probe>,
    pub services: usize,
    /// Whether the last attempt to write the rules succeeded.
    pub in_force: bool,
    /// Seconds since 1970.
    pub last_updated: f64,
    pub last_queued: f64,
}

/// Where the objects in force came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    #[default]
    Nowhere,
    Snapshot {
        /// Whether rules that stand were made in this boot, and so may be newer.
        trusts_rules: bool,
    },
    Live,
}

impl FamilyStatus {
    pub fn can_serve(&self) -> bool {
        self.probe.as_ref().is_some_and(|probe| probe.capabilities().can_serve())
    }
}

impl Status {
    /// Whether the rules are in and being kept. IPv6 counts only where it can work and is used.
    pub fn is_live(&self) -> bool {
        let ipv6 = &self.families[Family::V6];
        self.families[Family::V4].in_force
            && (ipv6.in_force || ipv6.services == 0 || !ipv6.can_serve())
    }

    pub fn is_healthy(&self) -> bool {
        self.is_live() && self.refused_since.is_none_or(|since| since.elapsed() < REFUSAL_GRACE)
    }

    /// Seconds for which the objects have gone unconfirmed; 0 while all watches are open.
    pub fn data_age(&self) -> f64 {
        self.stale.map_or(0.0, |(since, head_start)| head_start + since.elapsed().as_secs_f64())
    }

    /// One line for `systemctl status`.
    pub fn summary(&self) -> String {
        if let Some(rival) = &self.standby {
            return format!("standing by: {rival}");
        }
        let mut line = match self.backend {
            Some(backend) if self.is_live() => {
                let [ipv4, ipv6] = self.families.0.each_ref().map(|family| family.services);
                let ipv6 = if ipv6 > 0 { format!(" and {ipv6} IPv6") } else { String::new() };
                format!("{ipv4} IPv4{ipv6} Services on iptables-{backend}")
            }
            _ if self.origin == Origin::Nowhere => "waiting for the API server".into(),
            _ => "no rules are in force".into(),
        };
        let gaps = self.families[Family::V4].probe.iter().flat_map(Probe::reportable);
        let missing: Vec<_> =
            gaps.filter(|(f, _)| f.is_expected()).map(|(_, gap)| gap.module.as_str()).collect();
        if !missing.is_empty() {
            line += &format!("; degraded without {}", missing.join(", "));
        }
        let reasons =
            self.problems.counts().filter(|(reason, count)| *count > 0 && !reason.is_kernel_gap());
        reasons.fold(line, |line, (reason, _)| format!("{line}; {}", reason.name()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lasting_refusal_fails_health_and_never_liveness() {
        let mut status = Status::default();
        status.families[Family::V4].in_force = true;
        status.refused_since = Some(Instant::now());
        assert!(status.is_healthy());
        status.refused_since = Some(Instant::now() - REFUSAL_GRACE);
        assert!(!status.is_healthy() && status.is_live());
    }
}

//! What the proxy says of itself: health, metrics, current problems, and the socket for `doctor`
//! and `explain`. It reads control, and never steers it.

pub mod health_port;
pub mod http;
pub mod metrics;
pub mod other_proxy;
pub mod problems;
pub mod routes;
pub mod socket;
mod zpages;

use std::cell::{Ref, RefCell};
use std::rc::Rc;
use std::time::Instant;

use control::{Control, FamilyView, Milestone, Note, Origin, Problem, Reason};
use model::firewall::{Description, Engine};
use model::net::Family;

use crate::api::request_counts::RequestCounts;
use crate::clock;
use crate::config::Config;
use health_port::Health;
use metrics::Counters;
use problems::Problems;

const EXPIRY_WARNING_SECONDS: f64 = 30.0 * 86_400.0;

/// What the daemon writes and the listeners read. No borrow lasts across an `await`.
pub struct Shared {
    pub config: Config,
    pub control: RefCell<Control>,
    pub records: RefCell<Records>,
    pub health: Health,
    requests: RequestCounts,
}

/// What control has noted so far.
#[derive(Default)]
pub struct Records {
    pub counters: Counters,
    pub problems: Problems,
    /// For the daemon to post as events on the Node.
    pub unposted: Vec<(Milestone, String)>,
}

/// The proxy at one moment.
pub struct Status<'a> {
    pub config: &'a Config,
    pub control: Ref<'a, Control>,
    pub records: Ref<'a, Records>,
    pub health: &'a Health,
    pub requests: &'a RequestCounts,
    pub now: Instant,
}

impl Shared {
    pub fn new(config: Config, requests: RequestCounts) -> Shared {
        let control = Control::new(Rc::new(config.settings.clone()), Instant::now());
        let (records, health) = Default::default();
        Shared { config, control: control.into(), records, health, requests }
    }

    pub fn status(&self) -> Status<'_> {
        Status {
            config: &self.config,
            control: self.control.borrow(),
            records: self.records.borrow(),
            health: &self.health,
            requests: &self.requests,
            now: Instant::now(),
        }
    }

    /// Derives the problems anew. `config_problem` is one that control does not know of.
    pub fn update_problems(&self, config_problem: Option<Problem>) {
        let control = self.control.borrow();
        let mut problems = control.problems(Instant::now());
        problems.extend(config_problem);
        // This takes the wall clock, which control does not have.
        let soon =
            control.credential_expiry().filter(|at| at - clock::now() < EXPIRY_WARNING_SECONDS);
        problems.extend(soon.map(clock::rfc3339).map(|time| {
            let message =
                format!("the kubeconfig's credential expires at {time}; renew it before then");
            Problem::new(Reason::CredentialExpiring, "the credential's expiry", message)
        }));
        self.records.borrow_mut().problems.update(problems);
    }
}

impl Records {
    pub fn take(&mut self, note: Note, describe: impl FnOnce() -> Description) {
        match note {
            Note::Log(level, message) => log::log!(level, "{message}"),
            Note::Chosen(engine, reason) => {
                let Description { tool, caveat } = describe();
                self.counters.is_native = engine == Engine::Native;
                log::info!("using the {engine} backend, because {reason}: {tool}");
                caveat.into_iter().for_each(|caveat| log::warn!("{caveat}"));
            }
            Note::Changed(milestone, message) => {
                match milestone {
                    Milestone::StandingBy => log::warn!("{message}"),
                    _ => log::info!("{message}"),
                }
                self.unposted.push((milestone, message));
            }
            Note::Measured(family, measurement) => {
                self.counters.families[family].add(measurement, self.counters.is_native)
            }
        }
    }
}

impl Status<'_> {
    pub fn families(&self) -> impl Iterator<Item = (Family, FamilyView)> {
        Family::BOTH.into_iter().map(|family| (family, self.control.family(family, self.now)))
    }

    /// In seconds since 1970, or 0 for never.
    pub fn wall_time(&self, at: Option<Instant>) -> f64 {
        at.map_or(0.0, |at| clock::now() - at.elapsed().as_secs_f64())
    }

    /// One line for `systemctl status`.
    pub fn summary(&self) -> String {
        let control = &self.control;
        if let Some(other_proxy) = control.other_proxy() {
            return format!("standing by: {other_proxy}");
        }
        let mut line = match control.engine() {
            Some(engine) if control.is_live(self.now) => {
                let [ipv4, ipv6] =
                    Family::BOTH.map(|family| control.family(family, self.now).services);
                let ipv6 = if ipv6 > 0 { format!(" and {ipv6} IPv6") } else { String::new() };
                format!("{ipv4} IPv4{ipv6} Services on {}", engine_name(engine))
            }
            _ if control.origin() == Origin::Nowhere => "waiting for the API server".into(),
            _ => "no rules are in force".into(),
        };
        let gaps = control.probe(Family::V4).into_iter().flat_map(|probe| probe.reportable());
        let missing: Vec<_> =
            gaps.filter(|(f, _)| f.is_expected()).map(|(_, gap)| gap.module.as_str()).collect();
        if !missing.is_empty() {
            line += &format!("; degraded, because the kernel lacks {}", missing.join(", "));
        }
        let counts = self.records.problems.counts();
        let reasons = counts.filter(|(reason, count)| *count > 0 && !reason.is_kernel_gap());
        reasons.fold(line, |line, (reason, _)| format!("{line}; {}", reason.describe()))
    }
}

pub fn engine_name(engine: Engine) -> String {
    engine.backend().map_or("native nftables".into(), |backend| format!("iptables-{backend}"))
}

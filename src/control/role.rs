//! Whether we are this node's proxy. Only a live rival makes us stand by; its rules alone may be
//! a restored copy, so they merely start an inquiry, during which we go on serving.

use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::time::Instant;

use log::Level;

use super::step::Step;
use super::{HostAction, Milestone, Note, Search, Timer, timers};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OtherProxy {
    /// Another edge-kube-proxy holds the socket under `/run`.
    Twin,
    Port(SocketAddr),
    Process(u32),
}

impl fmt::Display for OtherProxy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            OtherProxy::Twin => f.write_str("another edge-kube-proxy is running"),
            OtherProxy::Port(address) => write!(f, "another proxy answers on {address}"),
            OtherProxy::Process(pid) => write!(f, "kube-proxy is running as process {pid}"),
        }
    }
}

/// Where something that kube-proxy writes has newly appeared.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Sighting {
    OurTables,
    IdleBackend,
    NftablesMode,
    IpvsMode,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Duty {
    Starting,
    Standby(OtherProxy),
    Active,
    /// Active, with the metrics port left free until then, for a kube-proxy to show itself on.
    Inquiring {
        until: Instant,
        sighting: Sighting,
    },
}

pub(super) enum Handover {
    TookOver,
    SteppedAside(Option<Sighting>),
}

pub(super) struct Roles {
    pub duty: Duty,
    /// When we last took over from a rival.
    pub took_over_at: Option<Instant>,
    seeking: Seeking,
    /// An inquiry's first look takes milliseconds, and no write goes before it.
    pub holds_writes: bool,
}

enum Seeking {
    Since(Instant),
    /// The last search ended then.
    Idle(Option<Instant>),
}

impl Roles {
    pub fn new() -> Roles {
        let seeking = Seeking::Idle(None);
        Roles { duty: Duty::Starting, took_over_at: None, seeking, holds_writes: false }
    }

    pub fn is_active(&self) -> bool {
        matches!(self.duty, Duty::Active | Duty::Inquiring { .. })
    }

    pub fn sight(&mut self, sighting: Sighting, step: &mut Step) {
        let until = step.now + timers::INQUIRY;
        match self.duty {
            Duty::Starting | Duty::Standby(_) => return,
            Duty::Inquiring { .. } => {}
            Duty::Active => step.log(
                Level::Info,
                "rules of kube-proxy have appeared; leaving the metrics port free for 7 s, to see whether a kube-proxy is running and takes it",
            ),
        }
        self.duty = Duty::Inquiring { until, sighting };
        if let Seeking::Idle(last) = &mut self.seeking {
            (*last, self.holds_writes) = (None, true);
        }
    }

    pub fn advance(&mut self, has_squatter: bool, step: &mut Step) {
        let Seeking::Idle(last) = self.seeking else { return };
        let (known, interval) = match self.duty {
            Duty::Active if !has_squatter => return,
            Duty::Active => (None, timers::SEEK_SQUATTER_EVERY),
            Duty::Standby(other_proxy) => (Some(other_proxy), timers::SEEK_EVERY),
            Duty::Starting | Duty::Inquiring { .. } => (None, timers::SEEK_EVERY),
        };
        if last.is_none_or(|last| step.is_due(Timer::Seek, last + interval)) {
            self.seeking = Seeking::Since(step.now);
            let by_process = matches!(self.duty, Duty::Inquiring { .. });
            step.act(HostAction::Seek(Search { known, by_process }));
        }
    }

    pub fn sought(
        &mut self,
        found: io::Result<Option<OtherProxy>>,
        step: &mut Step,
    ) -> Option<Handover> {
        let Seeking::Since(began) = self.seeking else { return None };
        (self.seeking, self.holds_writes) = (Seeking::Idle(Some(step.now)), false);
        let found = found
            .inspect_err(|error| {
                step.log(Level::Debug, format!("cannot look for another proxy: {error}"))
            })
            .ok()?;
        match (self.duty, found) {
            (Duty::Standby(known), Some(other_proxy)) if known == other_proxy => None,
            (was, Some(other_proxy)) => {
                let message = format!("standby: {other_proxy}; writing nothing until it leaves");
                step.note(Note::Changed(Milestone::StandingBy, message));
                self.duty = Duty::Standby(other_proxy);
                match was {
                    Duty::Active => Some(Handover::SteppedAside(None)),
                    Duty::Inquiring { sighting, .. } => {
                        Some(Handover::SteppedAside(Some(sighting)))
                    }
                    Duty::Starting | Duty::Standby(_) => None,
                }
            }
            (Duty::Inquiring { until, .. }, None) if began < until => None,
            (Duty::Inquiring { .. } | Duty::Active, None) => {
                self.duty = Duty::Active;
                None
            }
            (was @ (Duty::Starting | Duty::Standby(_)), None) => {
                if was != Duty::Starting {
                    let message = "no other proxy is running; taking over".into();
                    step.note(Note::Changed(Milestone::TookOver, message));
                    self.took_over_at = Some(step.now);
                }
                self.duty = Duty::Active;
                Some(Handover::TookOver)
            }
        }
    }
}

//! Whether we are this node's proxy, or stand by for another one.
//!
//! Only a running proxy makes us stand by. kube-proxy's rules alone may be a restored copy, so they
//! only start a conflict check: we go on serving, and free the metrics port for it to take.

use std::io;
use std::net::SocketAddr;
use std::time::Instant;

use log::Level;

use crate::job::Job;
use crate::step::Step;
use crate::{HostAction, Milestone, Note, Search, timers};

/// kube-proxy's rules must appear this many times in a row to prove on their own that it runs.
const WRITES_AS_PROOF: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum OtherProxy {
    /// Another edge-kube-proxy holds the socket under `/run`.
    #[strum(to_string = "another edge-kube-proxy is running")]
    Twin,
    #[strum(to_string = "another proxy answers on {0}")]
    Port(SocketAddr),
    #[strum(to_string = "kube-proxy is running as process {0}")]
    Process(u32),
    /// A kube-proxy whose ports and process we cannot see keeps writing its rules.
    #[strum(to_string = "a kube-proxy keeps writing its rules")]
    Rules,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Role {
    #[default]
    Starting,
    Standby(OtherProxy),
    Active,
    /// Active, during a conflict check.
    Checking,
}

impl Role {
    pub fn is_active(self) -> bool {
        matches!(self, Role::Active | Role::Checking)
    }
}

#[derive(Default)]
pub(crate) struct Roles {
    pub role: Role,
    /// When we last took over from another proxy.
    pub took_over_at: Option<Instant>,
    search: Job,
    /// When a conflict check ends, or a standby for [`OtherProxy::Rules`].
    until: Option<Instant>,
    /// How often in a row kube-proxy's rules have appeared while we were active, and when last.
    writes: Option<(u32, Instant)>,
    /// The first search of a conflict check takes milliseconds, and no write goes before it.
    pub holds_writes: bool,
}

impl Roles {
    /// Takes in that something that only kube-proxy writes has newly appeared or changed.
    pub fn kube_proxy_wrote(&mut self, step: &mut Step) {
        let now = step.now;
        if self.role.is_active() {
            self.writes = Some(match self.writes {
                Some((count, at)) if now - at < timers::SAME_WRITE => (count, at),
                Some((count, at)) if now - at < timers::UNRELATED_WRITE => (count + 1, now),
                // Once proven, it may stay silent for long: it writes only after a change.
                Some((count @ WRITES_AS_PROOF.., at)) if now - at < timers::FULL_SYNC => {
                    (count + 1, now)
                }
                _ => (1, now),
            });
        }
        let beyond_proof = self.writes.and_then(|(count, _)| count.checked_sub(WRITES_AS_PROOF));
        match (self.role, beyond_proof) {
            (Role::Active | Role::Checking | Role::Standby(OtherProxy::Rules), Some(count)) => {
                self.until = Some(now + timers::FIRST_SILENCE * (1 << count.min(6)));
                self.stand_by(OtherProxy::Rules, step);
            }
            (Role::Active | Role::Checking, None) => {
                if self.role == Role::Active {
                    step.log(Level::Info, "rules of kube-proxy have appeared; leaving the metrics port free for 7 s, to see whether a kube-proxy is running and takes it");
                }
                (self.role, self.until) = (Role::Checking, Some(now + timers::CONFLICT_CHECK));
                self.holds_writes |= !self.search.is_running();
                self.search.wake();
            }
            _ => {}
        }
    }

    /// A kube-proxy that is known only by its rules must now show that it is still running.
    pub fn cluster_changed(&mut self, now: Instant) {
        if self.role == Role::Standby(OtherProxy::Rules) {
            self.until = self.until.min(Some(now + timers::FOLLOWS_WITHIN));
        }
    }

    /// `is_port_taken` is whether some program holds our health or metrics port.
    pub fn advance(&mut self, is_port_taken: bool, step: &mut Step) {
        let search = match self.role {
            Role::Active if !is_port_taken => return,
            Role::Active => Search { known: None, by_process: false },
            Role::Starting | Role::Checking | Role::Standby(OtherProxy::Rules) => {
                Search { known: None, by_process: true }
            }
            Role::Standby(other) => Search { known: Some(other), by_process: false },
        };
        if self.search.start(step) {
            step.act(HostAction::FindOtherProxy(search));
        }
    }

    pub fn searched(&mut self, found: io::Result<Option<OtherProxy>>, step: &mut Step) {
        let (now, began) = (step.now, self.search.stop(step.now));
        let is_over = self.until.is_none_or(|until| began >= until);
        let is_active = self.role == Role::Active;
        self.holds_writes = false;
        self.search.wait_until(
            now + if is_active { timers::SEARCH_WHILE_PORT_IS_TAKEN } else { timers::SEARCH_EVERY },
        );
        match (self.role, found) {
            (_, Err(error)) => {
                step.log(Level::Debug, format!("cannot look for another proxy: {error}"));
            }
            (_, Ok(Some(other))) => {
                (self.until, self.writes) = (None, None);
                self.search.wait_at_most_until(now + timers::SEARCH_EVERY);
                self.stand_by(other, step);
            }
            (_, Ok(None)) if !is_over => {}
            (Role::Standby(_), Ok(None)) => {
                let message = "no other proxy is running; taking over".into();
                step.note(Note::Changed(Milestone::TookOver, message));
                (self.role, self.took_over_at) = (Role::Active, Some(now));
                // If its rules come back after all, even at once, that counts as one more write.
                self.writes = self.writes.map(|(count, _)| (count, now - timers::SAME_WRITE));
            }
            (_, Ok(None)) => self.role = Role::Active,
        }
    }

    fn stand_by(&mut self, other: OtherProxy, step: &mut Step) {
        if std::mem::replace(&mut self.role, Role::Standby(other)) != self.role {
            let message = format!("standby: {other}; writing nothing until it leaves");
            step.note(Note::Changed(Milestone::StandingBy, message));
        }
    }
}

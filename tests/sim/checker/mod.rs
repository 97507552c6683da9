//! The invariants of `docs/architecture.md`, judged from outside: from the fake kernel's tables,
//! the ports that are open, the answers of health, the problems, and which commits have succeeded.

mod convergence;
mod freshness;
mod harm;
mod health;
mod withdrawal;

use std::time::{Duration, Instant};

use control::{Action, Control, Event, FirewallAction};
use lab::Mode;
use model::Reduction;
use model::firewall::{Damage, Engine, Fault, Store};
use model::net::{Family, PerFamily};
use model::objects::Name;

use crate::World;
use crate::kernel::Place;
use crate::time::seconds;

pub use convergence::fresh_rules;
use withdrawal::KnownEndpoints;

pub const CONVERGENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Checker {
    /// Forgotten when the proxy restarts or stands by.
    term: Term,
    /// The refused Services that the proxy has said serve nobody, and all that are refused.
    without_rules: PerFamily<Vec<Name>>,
    refused: PerFamily<Vec<Name>>,
    /// It is empty unless the last commit that began could meet a refused Service.
    known_endpoints: PerFamily<KnownEndpoints>,
    commit_began: PerFamily<Option<Instant>>,
    /// How long the last successful commit took.
    last_took: Duration,
    /// Whether others have damaged the rules since they were last seen to be right.
    is_damaged: bool,
    /// When damage was last done that no fingerprint shows.
    pub hidden_damage_at: Option<Instant>,
    /// Whether the API server has restarted while the link was cut.
    pub is_restart_hidden: bool,
    freshness: freshness::Freshness,
    /// The store whose removal is under way.
    removing: Option<Store>,
    /// Whether anything has happened that makes the native plane start a process.
    pub may_fork: bool,
    /// How often kube-proxy's rules have been written or restored, and when last.
    pub kube_proxy_writes: Option<(u32, Instant)>,
    /// The longest fault of this storm.
    pub longest_trouble: Duration,
    /// Since when each of these has been so.
    unserved_since: Option<Instant>,
    unanswered_since: Option<Instant>,
    unnoticed_since: Option<Instant>,
    deceived_since: Option<Instant>,
    frozen_since: Option<Instant>,
    pub snapshot_writes: usize,
    pub probes: usize,
    pub commits: usize,
}

/// What belongs to one stretch of time in which the proxy is active.
#[derive(Default)]
struct Term {
    has_committed: PerFamily<bool>,
    /// Since when commits have been tried without success, and how many have failed.
    waiting_since: PerFamily<Option<Instant>>,
    failed_commits: PerFamily<usize>,
    engine: Option<Engine>,
    /// When the probes of native rules began to fail in each family, and when they last did.
    native_failing: PerFamily<Option<(Instant, Instant)>>,
    /// When a family's rules were first committed.
    serves_since: Option<Instant>,
}

impl Checker {
    pub fn started(&mut self) {
        (self.term, self.removing, self.frozen_since, self.refused) = Default::default();
        self.freshness = Default::default();
        (self.unanswered_since, self.unnoticed_since, self.deceived_since) = (None, None, None);
    }

    pub fn damaged(&mut self, is_hidden: bool, now: Instant) {
        self.is_damaged = true;
        self.hidden_damage_at = is_hidden.then_some(now).or(self.hidden_damage_at);
    }

    pub fn trouble_begins(&mut self, length: Duration) {
        self.longest_trouble = self.longest_trouble.max(length);
    }

    pub fn kube_proxy_wrote(&mut self, now: Instant) {
        self.kube_proxy_writes =
            Some((self.kube_proxy_writes.map_or(1, |(count, _)| count + 1), now));
    }

    pub fn saw_event(&mut self, event: &Event, now: Instant) {
        let term = &mut self.term;
        match event {
            Event::Removed(..) => self.removing = None,
            Event::Probed(Store { engine: Engine::Native, family }, outcome) => {
                let has_failed = outcome.as_ref().map_or(true, |it| it.gap_in_rules().is_some());
                let since = term.native_failing[*family].map_or(now, |(since, _)| since);
                term.native_failing[*family] = has_failed.then_some((since, now));
                self.may_fork |= now - since >= seconds(5);
            }
            // During a conflict check the repair may be held back, and waits all the same.
            Event::Audited(family, Ok(audit)) if audit.damage != Damage::None => {
                term.waiting_since[*family].get_or_insert(now);
            }
            Event::Committed(_, Err(error)) if error.fault == Fault::OtherProxy => {}
            Event::Committed(family, Err(_)) => term.failed_commits[*family] += 1,
            Event::Committed(family, Ok(commit)) => {
                self.last_took = self.commit_began[*family].map_or(Duration::ZERO, |at| now - at);
                self.refused[*family] =
                    commit.refused.iter().map(|it| it.service.clone()).collect();
                let refused = commit.refused.iter();
                let refused =
                    refused.filter(|it| !matches!(it.reduction, Reduction::Without { .. }));
                self.without_rules[*family] = refused.map(|it| it.service.clone()).collect();
                (term.has_committed[*family], term.waiting_since[*family]) = (true, None);
                term.failed_commits[*family] = 0;
                term.serves_since.get_or_insert(now);
            }
            _ => {}
        }
    }
}

/// For how long `is_so` has held.
fn lasting(since: &mut Option<Instant>, is_so: bool, now: Instant) -> Duration {
    *since = is_so.then(|| since.unwrap_or(now));
    since.map_or(Duration::ZERO, |since| now - since)
}

impl World {
    pub fn check_action(&self, action: &Action, control: &Control) {
        let now = self.clock.now();
        match action {
            Action::Firewall(FirewallAction::Remove(store, _)) => {
                self.check_removal(*store, control)
            }
            Action::Firewall(FirewallAction::Open(store)) => self.check_move(store.engine),
            _ => {}
        }
        let checker = &mut *self.checker.borrow_mut();
        match action {
            Action::Firewall(FirewallAction::Commit(request, _)) => {
                let family = request.context.node_config.family;
                checker.term.waiting_since[family].get_or_insert(now);
                checker.commit_began[family] = Some(now);
                checker.commits += 1;
                let may_reduce = request.bisect
                    || checker.term.failed_commits[family] > 0
                    || !checker.refused[family].is_empty();
                checker.known_endpoints[family] = match may_reduce {
                    true => KnownEndpoints::of(control.cluster()),
                    false => KnownEndpoints::default(),
                };
            }
            Action::Firewall(FirewallAction::Remove(store, _)) => checker.removing = Some(*store),
            Action::Firewall(FirewallAction::Reset) => {
                (checker.removing, checker.refused, checker.term.failed_commits) =
                    Default::default();
            }
            Action::Firewall(FirewallAction::Open(store)) => {
                checker.term.engine = Some(store.engine)
            }
            Action::Firewall(FirewallAction::Probe(..)) => checker.probes += 1,
            _ => {}
        }
    }

    /// Invariant 2, at the moment when an engine is taken: it suits the mode, or there is cause.
    fn check_move(&self, engine: Engine) {
        let (checker, now) = (&mut *self.checker.borrow_mut(), self.clock.now());
        let has_failed = |failing: &Option<(Instant, Instant)>| {
            failing.is_some_and(|(since, last)| last - since >= seconds(5) && last == now)
        };
        let is_right = match (self.board.mode, engine) {
            (Mode::Iptables, _) => engine != Engine::Native,
            (_, Engine::Native) => checker.term.engine.is_none_or(|before| before == engine),
            (Mode::WithoutIptables, _) => false,
            (Mode::Nftables, _) => {
                checker.may_fork = true;
                checker.term.engine.is_some_and(|before| before != Engine::Native)
                    || self.forward_drops.get()
                    || checker.term.native_failing.0.iter().any(has_failed)
            }
        };
        if !is_right {
            self.violate(format!("2: it moves to {engine} without cause"));
        }
    }

    /// Whether the iptables backend that the proxy should use has nat for this family.
    fn can_serve(&self, family: Family) -> bool {
        !self.board.without_nat.contains(&Place { backend: self.right_backend(), family })
    }
}

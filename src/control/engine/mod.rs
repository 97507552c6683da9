//! The reconcile for engines: it keeps [`Facts`] about the host's firewall, and at every step works
//! out from them which engine to use and which rules to remove.
//!
//! It is level-triggered, as a Kubernetes controller is. Events only update the facts, and the two
//! pure functions [`choose`] and [`removable`] say what should be. So no missed event can leave
//! rules behind.

mod choose;
mod facts;
mod removable;
mod scanner;

use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use log::Level;
use model::firewall::{Engine, Fault, PollResult, ProbeScope, Removal, Scan, ScanMode, Store};
use model::kernel::Probe;
use model::net::{Family, PerFamily};
use model::settings::Settings;

use crate::job::{Backoff, Failure, Job};
use crate::step::Step;
use crate::{FirewallAction, timers};
use scanner::Scanner;

pub use choose::{Choice, Chosen, EngineReason, choose, firewall_objection, preferred_backend};
pub use facts::{Facts, Ipvs, Probed};
pub use removable::{Progress, Successor, is_ours_alone, removable};

/// The state of the reconcile. It starts afresh whenever we take over or stand by.
pub(crate) struct Engines {
    pub facts: Facts,
    /// `None` until an engine is chosen, and on standby.
    pub current: Option<Chosen>,
    /// Indexed by [`Engine::index`].
    scanners: [Scanner; 3],
    scan_mode: ScanMode,
    /// One attempt to choose, with all its probes. It fails with the probe that blocks the choice.
    choosing: Job<(Store, Probed)>,
    /// The store that is being probed for that attempt.
    probing: Option<Store>,
    /// Whether a probe has shown that the engine which the facts call for cannot serve.
    is_move_blocked: bool,
    /// Since when the facts have called for another engine than the current one.
    wants_move_since: Option<Instant>,
    /// When the node's proxy was first seen to serve a family.
    served_since: Option<Instant>,
    /// The removals that are running or have failed.
    removals: HashMap<Store, (Job, Removal)>,
}

impl Default for Engines {
    fn default() -> Engines {
        Engines {
            facts: Facts::default(),
            current: None,
            scanners: Engine::ALL.map(Scanner::new),
            scan_mode: ScanMode::WithoutTools,
            choosing: Job::default(),
            probing: None,
            is_move_blocked: false,
            wants_move_since: None,
            served_since: None,
            removals: HashMap::new(),
        }
    }
}

impl Engines {
    pub fn engine(&self) -> Option<Engine> {
        self.current.as_ref().map(|current| current.engine)
    }

    /// `audited` is the engine whose facts come from the audits of our own rules, and not from scans.
    pub fn poll(&self, audited: Option<Engine>, step: &mut Step) {
        step.act(FirewallAction::Poll { except: audited, mode: self.scan_mode });
    }

    pub fn polled(&mut self, poll: &PollResult, now: Instant) {
        for (scanner, activity) in self.scanners.iter_mut().zip(poll.activity) {
            activity.into_iter().for_each(|activity| scanner.polled(activity, now));
        }
    }

    /// Modules or tools have been installed or removed, so what has failed may work now.
    pub fn wake(&mut self) {
        self.choosing.wake();
        self.scanners.iter_mut().for_each(|scanner| scanner.job.wake());
        self.removals.values_mut().for_each(|(job, _)| job.wake());
    }

    /// With `max_age`, an engine is scanned that often even if no poll shows a change.
    pub fn scan(&mut self, audited: Option<Engine>, max_age: Option<Duration>, step: &mut Step) {
        for engine in Engine::ALL.into_iter().filter(|engine| Some(*engine) != audited) {
            // A scan beside a removal could report rules that have just gone.
            if self.removing().is_none_or(|store| store.engine != engine) {
                self.scanners[engine.index()].advance(self.scan_mode, max_age, &self.facts, step);
            }
        }
    }

    /// Returns whether kube-proxy has written to the engine since its last scan.
    pub fn scanned(
        &mut self,
        engine: Engine,
        outcome: Result<Scan, Fault>,
        audited: Option<Engine>,
        step: &mut Step,
    ) -> bool {
        if Some(engine) == audited {
            // Our first write has overtaken the scan.
            self.scanners[engine.index()] = Scanner::new(engine);
            return false;
        }
        self.scanners[engine.index()].scanned(outcome, &mut self.facts, step)
    }

    /// Whether there is nothing left to watch on standby: all is scanned, and no rules are ours.
    pub fn has_withdrawn(&self) -> bool {
        self.facts.are_scanned(self.scan_mode)
            && self.scanners.iter().all(|scanner| scanner.job.failure().is_none())
            && Store::all().all(|store| !is_ours_alone(&self.facts, store))
    }

    /// Does what [`choose`] asks for. When that is to use another engine, returns its probes.
    pub fn select(
        &mut self,
        settings: &Settings,
        serves_ipv6: bool,
        step: &mut Step,
    ) -> Option<PerFamily<Option<Rc<Probe>>>> {
        if self.probing.is_some() {
            return None;
        }
        let choice = choose(settings, &self.facts, self.current.as_ref().zip(Some(serves_ipv6)));
        if matches!(&choice, Choice::Use(chosen) if Some(chosen.engine) == self.engine()) {
            self.stay();
            return None;
        }
        if !self.is_debounced(step) {
            return None;
        }
        if !self.choosing.is_running() {
            if self.choosing.start(step) {
                self.facts.forget_probes();
                return self.select(settings, serves_ipv6, step);
            }
            return None;
        }
        match choice {
            Choice::Scan(mode) => self.scan_mode = mode,
            Choice::Probe(store) => {
                self.probing = Some(store);
                step.act(FirewallAction::Probe(store, ProbeScope::First));
            }
            Choice::Blocked(Chosen { engine, .. }, family) => {
                self.back_off(Store { engine, family }, step)
            }
            Choice::Use(chosen) => return Some(self.switch_to(chosen)),
        }
        None
    }

    fn stay(&mut self) {
        self.scan_mode = self.engine().map_or(self.scan_mode, Engine::scan_mode);
        (self.choosing, self.is_move_blocked, self.wants_move_since) = Default::default();
        self.facts.forget_failures();
    }

    /// Whether the facts have called for a move for long enough. There is no wait at start, nor when
    /// a firewall is dropping what our native rules translate.
    fn is_debounced(&mut self, step: &mut Step) -> bool {
        let ours = self.engine().and_then(Engine::backend);
        // The scan that showed kubelet's move may have come late, so count from the move itself.
        let hint =
            ours.filter(|ours| !self.facts.has_hint(*ours) && self.facts.has_hint(ours.other()));
        let moved_at =
            hint.and_then(|ours| self.scanners[Engine::from(ours.other()).index()].steady_since());
        let since = *self.wants_move_since.get_or_insert(moved_at.unwrap_or(step.now));
        ours.is_none() || step.is_due(since + timers::MOVE_DEBOUNCE)
    }

    fn back_off(&mut self, blocked: Store, step: &mut Step) {
        let Some(outcome) = self.facts.probe(blocked).cloned() else { return };
        let backoffs = self.facts.probes().map(|it| backoff_after(it.as_deref().ok()));
        let soonest = backoffs.min().unwrap_or(Backoff::Absent);
        self.choosing.fail((blocked, outcome), soonest, step.now);
        self.is_move_blocked = true;
        match self.current {
            // No engine works yet, so retry at least every 30 s.
            None => self.choosing.wait_at_most_until(step.now + timers::LONGEST_PATIENT_RETRY),
            Some(_) => step.log(
                Level::Debug,
                format!("not moving to the {} backend, because it failed a test of the features that Services need", blocked.engine),
            ),
        }
        self.choosing.is_ready(step);
    }

    /// The caller cancels all that is under way.
    fn switch_to(&mut self, chosen: Chosen) -> PerFamily<Option<Rc<Probe>>> {
        let engine = chosen.engine;
        let probe = |family: Family| self.facts.probe(Store { engine, family })?.clone().ok();
        let probes = PerFamily::new(probe);
        for other in Engine::ALL {
            let scanner = &mut self.scanners[other.index()];
            if scanner.job.is_running() || Some(other) == self.current.as_ref().map(|it| it.engine)
            {
                *scanner = Scanner::new(other);
            }
        }
        self.facts.chose(engine);
        (self.served_since, self.removals) = Default::default();
        let has_fallen_back = chosen.reason == EngineReason::OtherFails;
        self.current = Some(chosen);
        self.stay();
        // The preferred backend has only just failed, so old rules need not wait for a move there.
        self.is_move_blocked = has_fallen_back;
        probes
    }

    /// Whether the probe of this store is ours, and not a family syncer's.
    pub fn is_probing(&self, store: Store) -> bool {
        self.probing == Some(store)
    }

    pub fn probed(&mut self, store: Store, outcome: Result<Probe, Fault>, now: Instant) {
        self.probing = None;
        self.facts.probed(store, outcome, now);
    }

    /// While no engine is in use: the probe that says why not.
    pub fn blocked(&self) -> Option<&Failure<(Store, Probed)>> {
        self.choosing.failure().filter(|_| self.current.is_none())
    }

    /// While no engine is in use: a scan that has failed.
    pub fn failed_scan(&self) -> Option<&Failure<Fault>> {
        let failed = self.scanners.iter().find_map(|scanner| scanner.job.failure());
        failed.filter(|_| self.current.is_none())
    }

    /// Starts one of the removals that [`removable`] allows. `is_confirmed` says for each family whether
    /// the successor's rules are known to be in place at this very moment.
    pub fn remove(&mut self, successor: Successor, is_confirmed: PerFamily<bool>, step: &mut Step) {
        let progress = successor.progress(&self.facts);
        let serving = || Family::BOTH.into_iter().filter(|it| progress[*it] == Progress::Serving);
        if serving().next().is_some() {
            self.facts.served_for = step.now - *self.served_since.get_or_insert(step.now);
        }
        let due = removable(&self.facts, successor);
        self.removals
            .retain(|store, (job, _)| job.is_running() || due.iter().any(|it| it.0 == *store));
        // The old rules may be in the very engine that we are about to move to.
        let is_moving = self.wants_move_since.is_some() && !self.is_move_blocked;
        if is_moving || self.removing().is_some() || !self.facts.are_scanned(ScanMode::WithoutTools)
        {
            return;
        }
        for (store, removal) in due {
            let is_safe = match progress[store.family] {
                Progress::Serving => is_confirmed[store.family],
                _ => serving().any(|family| is_confirmed[family]),
            };
            let (job, planned) = self.removals.entry(store).or_insert((Job::default(), removal));
            if is_safe && !self.scanners[store.engine.index()].job.is_running() && job.start(step) {
                *planned = removal;
                return step.act(FirewallAction::Remove(store, removal));
            }
        }
    }

    pub fn removing(&self) -> Option<Store> {
        self.removals.iter().find(|(_, (job, _))| job.is_running()).map(|(store, _)| *store)
    }

    pub fn removed(&mut self, store: Store, outcome: Result<usize, Fault>, step: &mut Step) {
        let (Store { engine, family }, Some((job, removal))) =
            (store, self.removals.get_mut(&store))
        else {
            return;
        };
        match outcome {
            Ok(chains) => {
                if chains > 0 {
                    let message =
                        format!("removed stale {family} proxy rules from the {engine} backend");
                    step.log(Level::Info, message);
                }
                self.facts.removed(store, *removal);
                self.removals.remove(&store);
                // Whatever kept the other rules from going may be over too.
                self.removals.values_mut().for_each(|(job, _)| job.wake());
            }
            Err(fault) => job.fail(fault, Backoff::Patient, step.now),
        }
    }

    pub fn failed_removals(&self) -> impl Iterator<Item = (Store, &Failure<Fault>)> {
        self.removals.iter().filter_map(|(store, (job, _))| Some((*store, job.failure()?)))
    }
}

/// How soon to probe again after a probe that found gaps, or with `None` after one that failed.
pub(crate) fn backoff_after(probe: Option<&Probe>) -> Backoff {
    match probe {
        None => Backoff::Patient,
        Some(probe) if probe.has_unexplained_gap() => Backoff::Refused,
        Some(_) => Backoff::Absent,
    }
}

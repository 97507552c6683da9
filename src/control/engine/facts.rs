//! What is known of the host's three engines: whose rules each holds, and whether it can serve.
//!
//! kubelet's hint is a chain that kubelet creates to show which iptables backend it uses.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use model::firewall::{Engine, Fault, Removal, Scan, ScanMode, ScanResult, Store};
use model::kernel::Probe;
use model::net::{Family, PerFamily};
use model::settings::Backend;

/// What came of a probe.
pub type Probed = Result<Rc<Probe>, Fault>;

#[derive(Default)]
pub struct Facts {
    /// Indexed by [`Engine::index`].
    engines: [EngineFacts; 3],
    /// Before Linux 4.18, the backend whose nat table is the only one that sees packets.
    pub(crate) sole_nat: Option<Backend>,
    /// The backend of the command that is called just `iptables`.
    pub(super) plain: Option<Backend>,
    /// The idle backend, if it has had kubelet's hint ever since we chose and the chosen one had it
    /// too. That hint is a leftover, and must not win while a flush has removed the live one.
    pub(super) stale_hint: Option<Backend>,

    /// The probes of the present attempt to choose, oldest first.
    probes: Vec<(Store, Probed)>,
    /// For each store whose probes keep failing: when the first one failed, and when the last.
    failing: HashMap<Store, (Instant, Instant)>,
    /// Set by the commands that ask only once. They cannot wait to see whether a failure lasts.
    pub(super) cannot_wait: bool,

    /// For how long the node's proxy, be it us or kube-proxy, has served at least one family.
    pub served_for: Duration,
    pub ipvs: Ipvs,
}

#[derive(Default)]
struct EngineFacts {
    rules: PerFamily<ScanResult>,
    /// How it was last scanned; `None` before the first scan.
    mode: Option<ScanMode>,
    /// See [`Scan::hint_stamp`].
    hint_stamp: Option<u64>,
    /// Its scans have failed for so long that we go on without them.
    is_unscannable: bool,
    /// Whether kubelet's hint has been there at any time since we chose.
    had_hint: bool,
}

/// What a kube-proxy in IPVS mode is doing, as far as its interface shows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Ipvs {
    #[default]
    Inactive,
    AddingServices,
    Serving,
}

impl Facts {
    /// For a command that asks only once.
    pub fn for_one_attempt() -> Facts {
        Facts { cannot_wait: true, ..Facts::default() }
    }

    pub fn rules(&self, store: Store) -> ScanResult {
        self.engines[store.engine.index()].rules[store.family]
    }

    /// Whether `sign` shows in either family of the engine.
    pub fn any(&self, engine: impl Into<Engine>, sign: impl Fn(&ScanResult) -> bool) -> bool {
        self.engines[engine.into().index()].rules.0.iter().any(sign)
    }

    pub fn has_hint(&self, backend: Backend) -> bool {
        self.any(backend, |rules| rules.kubelet)
    }

    pub(super) fn had_hint(&self, backend: Backend) -> bool {
        self.engines[Engine::from(backend).index()].had_hint
    }

    pub(crate) fn foreign_rules(&self, backend: Backend) -> usize {
        let families = &self.engines[Engine::from(backend).index()].rules.0;
        families.iter().map(|rules| rules.foreign_rules).sum()
    }

    /// The backend in which a firewall drops all that it has not accepted. Native rules cannot lift
    /// that drop, because an accept only ends the table that it is in.
    pub fn firewall(&self) -> Option<Backend> {
        Backend::BOTH.into_iter().find(|backend| self.any(*backend, |rules| rules.drops_by_default))
    }

    /// How the engine was last scanned, if it has been.
    pub(super) fn scan_mode(&self, engine: Engine) -> Option<ScanMode> {
        self.engines[engine.index()].mode
    }

    /// Whether every engine has been scanned at least this thoroughly, or cannot be.
    pub(super) fn are_scanned(&self, mode: ScanMode) -> bool {
        Engine::ALL.into_iter().zip(&self.engines).all(|(engine, facts)| {
            // Tools add nothing to a scan of the native tables, and none is made while we use them.
            let needed = if engine == Engine::Native { ScanMode::WithoutTools } else { mode };
            facts.mode >= Some(needed) || facts.is_unscannable
        })
    }

    /// Returns whether kube-proxy has written to the engine since its last scan.
    pub fn scanned(&mut self, engine: Engine, mode: ScanMode, scan: &Scan) -> bool {
        let facts = &mut self.engines[engine.index()];
        let last_mode = facts.mode.replace(mode);
        (facts.hint_stamp, facts.is_unscannable) = (scan.hint_stamp, false);
        (self.sole_nat, self.plain) = (scan.sole_nat.or(self.sole_nat), scan.plain.or(self.plain));
        let is_written = Family::BOTH.map(|family| {
            let (store, found) = (Store { engine, family }, scan.families[family]);
            let has_changed = self.rules(store).kube_proxy_digest != found.kube_proxy_digest;
            self.listed(store, found)
                || (found.kube_proxy_rules && has_changed && last_mode == Some(mode))
        });
        last_mode.is_some() && is_written.contains(&true)
    }

    pub fn give_up_scanning(&mut self, engine: Engine) {
        self.engines[engine.index()].is_unscannable = true;
    }

    /// Takes in a listing of one store. Returns whether kube-proxy's rules have newly appeared there.
    pub(crate) fn listed(&mut self, store: Store, found: ScanResult) -> bool {
        let facts = &mut self.engines[store.engine.index()];
        let before = std::mem::replace(&mut facts.rules[store.family], found);
        facts.had_hint |= found.kubelet;
        self.stale_hint = self.stale_hint.filter(|backend| self.has_hint(*backend));
        found.kube_proxy_rules && !before.kube_proxy_rules
    }

    /// A successful commit leaves our rules in the store, and none of kube-proxy's.
    pub(crate) fn written(&mut self, store: Store) {
        let rules = &mut self.engines[store.engine.index()].rules[store.family];
        (rules.proxy_rules, rules.own_rules, rules.kube_proxy_rules) = (true, true, false);
    }

    pub fn removed(&mut self, store: Store, removal: Removal) {
        let rules = &mut self.engines[store.engine.index()].rules[store.family];
        rules.kube_proxy_rules &= removal.spares_kube_proxy;
        (rules.proxy_rules, rules.own_rules) = (rules.kube_proxy_rules, false);
    }

    /// Notes where kubelet's hint is at the moment of choosing.
    pub(crate) fn chose(&mut self, engine: Engine) {
        let [legacy, nft, _] = &self.engines;
        // A hint that moves between the scans of the two backends shows in both. That has not
        // happened if both scans carry the same stamp.
        let has_two_hints = Backend::BOTH.into_iter().all(|backend| self.has_hint(backend))
            && legacy.hint_stamp.is_some()
            && legacy.hint_stamp == nft.hint_stamp;
        self.stale_hint = engine.backend().filter(|_| has_two_hints).map(Backend::other);
        for facts in &mut self.engines {
            facts.had_hint = facts.rules.0.iter().any(|rules| rules.kubelet);
        }
    }

    pub fn probe(&self, store: Store) -> Option<&Probed> {
        self.probe_position(store).map(|position| &self.probes[position].1)
    }

    /// Greater for a later probe.
    pub(super) fn probe_position(&self, store: Store) -> Option<usize> {
        self.probes.iter().rposition(|(probed, _)| *probed == store)
    }

    pub(super) fn probes(&self) -> impl Iterator<Item = &Probed> {
        self.probes.iter().map(|(_, outcome)| outcome)
    }

    pub fn probed(&mut self, store: Store, outcome: Result<Probe, Fault>, now: Instant) {
        if outcome.as_ref().is_ok_and(|probe| probe.gap_in_rules().is_none()) {
            self.failing.remove(&store);
        } else {
            self.failing.entry(store).or_insert((now, now)).1 = now;
        }
        self.probes.push((store, outcome.map(Rc::new)));
    }

    /// Whether the probes of a store have been failing for at least this long.
    pub(super) fn has_failed_for(&self, store: Store, time: Duration) -> bool {
        self.cannot_wait
            || self.failing.get(&store).is_some_and(|(first, last)| *last - *first >= time)
    }

    /// Makes [`choose`](super::choose) ask for each probe again.
    pub(crate) fn forget_probes(&mut self) {
        self.probes.clear();
    }

    /// The same, and a later failure then counts as a new one.
    pub(super) fn forget_failures(&mut self) {
        self.probes.clear();
        self.failing.clear();
    }
}

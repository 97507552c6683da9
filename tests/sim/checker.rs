//! The invariants of `docs/architecture.md`, judged from outside: from the fake kernel's tables,
//! the ports that are open, the answers of health, and which commits have succeeded.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use control::{Action, Control, Event, FirewallAction, HostAction, Origin};
use lab::Mode;
use model::NodeConfig;
use model::firewall::{Context, Engine};
use model::kernel::Capabilities;
use model::net::{Family, PerFamily};
use model::objects::Name;
use model::settings::Backend;
use rules::iptables::{Listing, Planner, restore_text};
use rules::nftables::{Draft, Ledger, NAT_PREROUTING};

use crate::api::{CHECK_PORT, STEADY, cluster_ip, name};
use crate::faults::Trouble;
use crate::kernel::Place;
use crate::table::NativeTable;
use crate::tables::{self, Tables, is_built_in, target};
use crate::time::seconds;
use crate::{World, packets};

pub const CONVERGENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Checker {
    /// Since the proxy last started or took over.
    has_committed: PerFamily<bool>,
    is_on_standby: bool,
    is_native: bool,
    /// The refused Services that the proxy has said have no rules.
    without_rules: PerFamily<Vec<Name>>,
    /// All that are refused.
    refused: PerFamily<Vec<Name>>,
    /// Since when commits have been tried without success.
    waiting_since: PerFamily<Option<Instant>>,
    commit_began: PerFamily<Option<Instant>>,
    /// Of the last commit that succeeded.
    last_took: Duration,
    /// Whether others have damaged the rules since they were last seen to be right.
    is_damaged: bool,
    damaged_at: Option<Instant>,
    /// When the removal of other rules that is under way began.
    removal_began: Option<Instant>,
    /// Whether anything has happened that can take nftables mode to iptables, or to its tools.
    pub may_use_iptables: bool,
    pub may_fork: bool,
    /// When damage was last done that no fingerprint shows.
    pub hidden_damage_at: Option<Instant>,
    /// Since when each of these has been so.
    unserved_since: Option<Instant>,
    unanswered_since: Option<Instant>,
    unnoticed_since: Option<Instant>,
    deceived_since: Option<Instant>,
    pub snapshot_writes: usize,
    pub probes: usize,
    pub commits: usize,
}

impl Checker {
    pub fn started(&mut self) {
        (self.has_committed, self.waiting_since) = Default::default();
        (self.unanswered_since, self.unnoticed_since, self.deceived_since) = (None, None, None);
    }

    pub fn damaged(&mut self, is_hidden: bool, now: Instant) {
        (self.is_damaged, self.damaged_at) = (true, Some(now));
        self.hidden_damage_at = is_hidden.then_some(now).or(self.hidden_damage_at);
    }

    /// Native rules that are kept for a refused Service cannot be repaired, if others have damaged them.
    fn has_no_rules(&self, family: Family, service: &Name) -> bool {
        let may_be_damaged = self.is_native && self.is_damaged && self.removal_began.is_some();
        self.without_rules[family].contains(service)
            || (may_be_damaged && self.refused[family].contains(service))
    }

    /// Whether our own rules were damaged after the last moment at which the proxy could look.
    fn races_a_removal(&self) -> bool {
        self.removal_began.is_some() && self.damaged_at >= self.removal_began
    }

    pub fn saw_action(&mut self, action: &Action, now: Instant) {
        match action {
            Action::Firewall(FirewallAction::Commit(order, _)) => {
                self.waiting_since[order.context.node_config.family].get_or_insert(now);
                self.commit_began[order.context.node_config.family] = Some(now);
                self.commits += 1;
            }
            Action::Firewall(FirewallAction::Remove(..)) => self.removal_began = Some(now),
            Action::Firewall(FirewallAction::Open(store)) => {
                self.is_native = store.engine == Engine::Native
            }
            Action::Firewall(FirewallAction::Probe(..)) => self.probes += 1,
            Action::Host(HostAction::SaveSnapshot(..)) => self.snapshot_writes += 1,
            _ => {}
        }
    }

    pub fn saw_event(&mut self, event: &Event, now: Instant) {
        self.removal_began.take_if(|_| matches!(event, Event::Removed(..)));
        if let Event::Committed(family, Ok(commit)) = event {
            self.last_took = self.commit_began[*family].map_or(Duration::ZERO, |at| now - at);
            self.refused[*family] = commit.refused.iter().map(|it| it.service.clone()).collect();
            let refused = commit.refused.iter().filter(|refusal| !refusal.keeps_old_rules);
            self.without_rules[*family] = refused.map(|refusal| refusal.service.clone()).collect();
            (self.has_committed[*family], self.waiting_since[*family]) = (true, None);
        }
    }
}

/// For how long `is_so` has held.
fn lasting(since: &mut Option<Instant>, is_so: bool, now: Instant) -> Duration {
    *since = is_so.then(|| since.unwrap_or(now));
    since.map_or(Duration::ZERO, |since| now - since)
}

impl World {
    /// Makes a change of the proxy's, and checks that it breaks no Service (invariant 1).
    pub fn harmlessly<E>(
        &self,
        family: Family,
        describe: &dyn Fn() -> String,
        change: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let served = self.served(family);
        change()?;
        let (checker, is_served) = (self.checker.borrow(), self.served(family));
        let rival_serves = self.netfilter.borrow().nftables_mode[family] && checker.is_on_standby;
        // A Service that is already refused and has no rules may lose stale ones of someone else's.
        let is_broken = |index: usize| {
            let is_refused = checker.has_no_rules(family, &name(STEADY[index]));
            served[index] && !is_served[index] && !is_refused
        };
        // Rules of a family that iptables cannot serve would only grow stale.
        let is_given_up =
            checker.removal_began.is_some() && !checker.is_native && !self.can_serve(family);
        if !rival_serves
            && !is_given_up
            && !checker.races_a_removal()
            && (0..STEADY.len()).any(is_broken)
        {
            self.violate(format!("1: this {family} commit broke a Service:\n{}", describe()));
        }
        Ok(())
    }

    /// Whether a steady Service may rightly be unserved while other rules are removed.
    pub fn has_excuse(&self, family: Family) -> bool {
        let checker = self.checker.borrow();
        checker.races_a_removal()
            || STEADY.iter().any(|it| checker.has_no_rules(family, &name(*it)))
            || self.forward_drops.get()
            || (!checker.is_native && !self.can_serve(family))
    }

    /// Makes an iptables commit of the proxy's, and checks invariants 1 and 3.
    pub fn commit_ours(&self, place: Place, block: &str) -> Result<(), String> {
        let before = self.netfilter.borrow().at(place).clone();
        let commit = || self.netfilter.borrow_mut().commit_ours(place, block);
        // Nobody can allow for what another program does between a listing and the write.
        let moves_hooks = block.contains("\n-I ") || block.contains("\n-D ");
        if moves_hooks && self.netfilter.borrow().has_news(place) {
            return commit();
        }
        self.harmlessly(place.family, &|| format!("in {place}:\n{block}"), commit)?;
        let netfilter = self.netfilter.borrow();
        let (old, new) = (foreign_rules(&before), foreign_rules(netfilter.at(place)));
        // A rule that stood before all of our jumps still does, and one behind all of them too.
        let is_kept = |(old, new): (&ForeignRule, &ForeignRule)| {
            let has_hooks = |rule: &ForeignRule| rule.hooks_before + rule.hooks_after > 0;
            let has_passed = (old.hooks_before == 0 && new.hooks_before > 0)
                || (old.hooks_after == 0 && new.hooks_after > 0);
            old.text == new.text && !(has_hooks(old) && has_passed)
        };
        if old.len() != new.len() || !old.iter().zip(&new).all(is_kept) {
            self.violate(format!(
                "3: this commit to {place} moved another program's rule:\n{block}"
            ));
        }
        Ok(())
    }

    /// For each steady Service, whether a client from outside reaches it.
    pub fn served(&self, family: Family) -> [bool; STEADY.len()] {
        let netfilter = self.netfilter.borrow();
        let tables = Backend::BOTH.map(|backend| netfilter.at(Place { backend, family }));
        STEADY.map(|number| {
            let translates =
                |tables: &&Tables| packets::endpoints(tables, cluster_ip(number, family)).is_some();
            (tables.iter().any(translates)
                || packets::is_translated(&netfilter.native[family], cluster_ip(number, family)))
                && tables.into_iter().all(packets::is_forwarded)
        })
    }

    /// Invariants 4 and 5.
    pub fn check_step(&self, control: &Control) {
        let (now, period) = (self.clock.now(), self.settings.sync_period);
        let (checker, rival) = (&mut *self.checker.borrow_mut(), self.kube_proxy.borrow());
        checker.is_on_standby = control.other_proxy().is_some();
        if checker.is_on_standby {
            (checker.has_committed, checker.waiting_since) = Default::default();
        }
        let families = || {
            Family::BOTH.into_iter().filter(|family| {
                control.family(*family, now).services > 0
                    && (control.engine() == Some(Engine::Native) || self.can_serve(*family))
            })
        };
        let waited = families()
            .filter_map(|family| checker.waiting_since[family])
            .map(|since| now - since)
            .max();
        let is_unwritten = !checker.has_committed[Family::V4]
            || control.probe(Family::V6).is_none()
            || families().any(|family| !checker.has_committed[family]);
        // A change may have waited for the commit before, a rest or a probe before its own began.
        let is_late =
            waited.is_some_and(|waited| waited + checker.last_took + seconds(5) >= period * 2);
        let is_lost = checker.is_damaged && waited.is_some();
        match control.is_live(now) {
            true if !checker.has_committed[Family::V4] => {
                self.violate("4: health is 200 before the first rules")
            }
            true if checker.waiting_since[Family::V4]
                .is_some_and(|since| now - since > period * 2) =>
            {
                self.violate("4: health is 200, though a change has waited for two sync periods");
            }
            false if !(is_unwritten || is_late || is_lost) => {
                self.violate("4: health is 503 over a brief failure")
            }
            _ => {}
        }
        let could_know =
            checker.is_damaged && !self.has(Trouble::ListingsFail) && control.is_live(now);
        let is_gone = could_know
            && checker.waiting_since[Family::V4].is_some()
            && !self.has_nat_hooks(control);
        if lasting(&mut checker.unserved_since, is_gone, now) > seconds(15) {
            self.violate("4: health is 200, though the rules are gone and cannot be put back");
        }

        let can_look = !self.has(Trouble::OutOfDescriptors);
        let is_blind = !can_look
            || self.has(Trouble::ListingsFail)
            || !checker.has_committed[Family::V4]
            || waited > Some(seconds(1));
        // A rival that has not written since we last did does no harm, and cannot be seen.
        let has_written = rival
            .as_ref()
            .filter(|_| !is_blind && control.other_proxy().is_none())
            .map(|it| it.wrote_at);
        checker.unnoticed_since =
            has_written.and(checker.unnoticed_since.or(has_written.filter(|at| *at == now)));
        if checker.unnoticed_since.is_some_and(|since| now - since > seconds(15)) {
            self.violate("5: a live kube-proxy has gone unnoticed");
        }
        if lasting(
            &mut checker.deceived_since,
            rival.is_none() && control.other_proxy().is_some() && can_look,
            now,
        ) > seconds(1)
        {
            self.violate("5: it stands by for a kube-proxy that does not run");
        }
        let is_answered =
            self.our_ports.borrow().iter().any(|held| held.is_ipv4() && held.port() == CHECK_PORT)
                || rival.as_ref().is_some_and(|rival| rival.ports.contains(&CHECK_PORT));
        let is_wanted = can_look && control.origin() != Origin::Nowhere;
        if lasting(&mut checker.unanswered_since, is_wanted && !is_answered, now) > CONVERGENCE {
            self.violate("5: nobody answers a health-check port");
        }
    }

    fn has_nat_hooks(&self, control: &Control) -> bool {
        let netfilter = self.netfilter.borrow();
        let backend = match control.engine() {
            None => return true,
            Some(Engine::Native) => {
                return self.served(Family::V4).contains(&true)
                    || netfilter.native[Family::V4].chains.contains_key(NAT_PREROUTING);
            }
            Some(Engine::Iptables(backend)) => backend,
        };
        let nat = netfilter.at(Place { backend, family: Family::V4 }).0.get("nat");
        // While the first write to a new backend fails, the old one's rules serve.
        self.served(Family::V4).contains(&true)
            || nat.is_none_or(|nat| {
                !nat.chains.contains_key("KUBE-SERVICES") || !nat.chains["PREROUTING"].is_empty()
            })
    }

    fn can_serve(&self, family: Family) -> bool {
        !self
            .netfilter
            .borrow()
            .without_nat
            .contains(&Place { backend: self.right_backend(), family })
    }

    /// Invariant 2: the kernel holds what a fresh start would write, and where it would.
    pub fn check_convergence(&self, control: &Control) {
        let (may_use_iptables, may_fork) = {
            let checker = self.checker.borrow();
            (checker.may_use_iptables, checker.may_fork)
        };
        let is_native = control.engine() == Some(Engine::Native);
        let drops = Backend::BOTH.into_iter().any(|backend| {
            let netfilter = self.netfilter.borrow();
            netfilter
                .at(Place { backend, family: Family::V4 })
                .0
                .get("filter")
                .is_some_and(|it| it.forward_drops)
        });
        let is_right = match self.board.mode {
            Mode::Iptables => !is_native,
            Mode::WithoutIptables => is_native,
            Mode::Nftables if is_native => !drops || !self.iptables_serves_all(),
            Mode::Nftables => may_use_iptables,
        };
        if !is_right {
            self.violate(format!("2: it uses {:?}", control.engine()));
        }
        if self.board.mode == Mode::Nftables
            && !may_use_iptables
            && !may_fork
            && self.netfilter.borrow().forks > 0
        {
            self.violate("6: the native plane has started a process");
        }
        if is_native {
            self.check_native_rules()
        } else {
            self.check_iptables_rules()
        }
        if !control.is_healthy(self.clock.now()) {
            self.violate("2: health is not 200");
        }
        self.checker.borrow_mut().is_damaged = false;
    }

    /// A move must not cost a family that is served.
    fn iptables_serves_all(&self) -> bool {
        !self.board.is_dual_stack || self.can_serve(Family::V6)
    }

    fn check_native_rules(&self) {
        let (cluster, netfilter) = (self.server.borrow().cluster(), self.netfilter.borrow());
        for family in Family::BOTH {
            let node_config = NodeConfig::new(family, &self.settings, cluster.node(), &self.host());
            let mut ledger = Ledger::of(
                &Context { node_config, capabilities: Capabilities::default() },
                &cluster,
            );
            let mut fresh = NativeTable::default();
            ledger.learn(fresh.list(ledger.chains()));
            fresh.commit(&Draft::of(&ledger, &ledger.tasks(false)).changes).expect("a fresh start");
            if fresh != netfilter.native[family] {
                self.violate(format!(
                    "2: the native {family} table should be\n{fresh:?}\nbut is\n{:?}",
                    netfilter.native[family]
                ));
            }
            for backend in Backend::BOTH {
                self.check_is_idle(Place { backend, family });
            }
        }
    }

    fn check_is_idle(&self, place: Place) {
        if proxy_rules(self.netfilter.borrow().at(place))
            .keys()
            .any(|(_, chain)| *chain == "KUBE-SERVICES")
        {
            self.violate(format!("2: rules are left in the idle {place}"));
        }
    }

    fn check_iptables_rules(&self) {
        let backend =
            if self.board.has_kubelet { self.right_backend() } else { self.serving_backend() };
        let capabilities = Capabilities::without(self.board.missing.iter().copied());
        for family in Family::BOTH {
            let mut fresh = Tables::default();
            if self.can_serve(family) {
                for block in tables::blocks(&fresh_rules(self, family, capabilities)) {
                    fresh.commit(block).expect("a fresh start");
                }
            }
            let netfilter = self.netfilter.borrow();
            let (wanted, found) =
                (proxy_rules(&fresh), proxy_rules(netfilter.at(Place { backend, family })));
            if let Some(chain) =
                wanted.keys().chain(found.keys()).find(|it| wanted.get(*it) != found.get(*it))
            {
                let (wanted, found) = (wanted.get(chain), found.get(chain));
                self.violate(format!(
                    "2: in {backend} {family}, {chain:?} should be {wanted:#?}, but is {found:#?}"
                ));
            }
            self.check_is_idle(Place { backend: backend.other(), family });
            if netfilter.native[family].chains.contains_key(NAT_PREROUTING) {
                self.violate(format!("2: the native {family} table is left"));
            }
        }
    }
}

pub fn fresh_rules(world: &World, family: Family, capabilities: Capabilities) -> String {
    let cluster = world.server.borrow().cluster();
    let node_config = NodeConfig::new(family, &world.settings, cluster.node(), &world.host());
    restore_text(
        &Planner::of(Context { node_config, capabilities }, &cluster)
            .edits_from(&Listing::default()),
    )
}

/// A proxy's chains, and its jumps in any order and with or without their comments.
fn proxy_rules(tables: &Tables) -> BTreeMap<(&str, &str), Vec<&str>> {
    let mut all = BTreeMap::new();
    for (name, table) in tables.0.iter().filter(|(name, _)| *name != "mangle") {
        for (chain, rules) in &table.chains {
            let mut jumps: Vec<_> = rules.iter().map(|rule| target(rule)).collect();
            jumps.retain(|to| to.starts_with("KUBE-") && *to != "KUBE-FIREWALL");
            jumps.sort();
            if is_built_in(chain) && !jumps.is_empty() {
                all.insert((&**name, &**chain), jumps);
            } else if chain.starts_with("KUBE-") && chain != "KUBE-FIREWALL" {
                all.insert((&**name, &**chain), rules.iter().map(String::as_str).collect());
            }
        }
    }
    all
}

struct ForeignRule<'a> {
    text: (&'a str, &'a str),
    hooks_before: usize,
    hooks_after: usize,
}

fn foreign_rules(tables: &Tables) -> Vec<ForeignRule<'_>> {
    let hooks =
        |rules: &[String]| rules.iter().filter(|rule| target(rule).starts_with("KUBE-")).count();
    let chains = tables.0.values().flat_map(|table| &table.chains);
    let mut found = Vec::new();
    for (chain, rules) in chains.filter(|(chain, _)| !chain.starts_with("KUBE-")) {
        for (at, rule) in
            rules.iter().enumerate().filter(|(_, rule)| !target(rule).starts_with("KUBE-"))
        {
            let (hooks_before, hooks_after) = (hooks(&rules[..at]), hooks(&rules[at..]));
            found.push(ForeignRule { text: (chain, rule), hooks_before, hooks_after });
        }
    }
    found
}

//! Invariants 4, 5 and 7, which are checked at every step: health, other proxies, and problems.

use std::collections::BTreeSet;

use control::{Control, Origin, OtherProxy, Reason};
use lab::Mode;
use model::firewall::{Engine, Store};
use model::net::Family;
use model::settings::Backend;

use super::{CONVERGENCE, Term, lasting};
use crate::World;
use crate::api::CHECK_PORT;
use crate::faults::Trouble;
use crate::kernel::Place;
use crate::time::seconds;

impl World {
    pub fn check_step(&self, control: &Control) {
        if control.other_proxy().is_some() {
            self.checker.borrow_mut().term = Term::default();
        }
        self.check_health(control);
        self.check_freshness(control);
        self.check_other_proxy(control);
    }

    fn check_health(&self, control: &Control) {
        let (now, period) = (self.clock.now(), self.settings.sync_period);
        let checker = &mut *self.checker.borrow_mut();
        let term = &checker.term;
        let families = || {
            Family::BOTH.into_iter().filter(|family| {
                control.family(*family, now).services > 0
                    && (control.engine() == Some(Engine::Native) || self.can_serve(*family))
            })
        };
        let waited = families().filter_map(|it| term.waiting_since[it]).map(|at| now - at).max();
        let is_unwritten = !term.has_committed[Family::V4]
            || control.probe(Family::V6).is_none()
            || families().any(|family| !term.has_committed[family]);
        // A change may have waited for the commit before, a rest or a probe before its own began.
        let is_late = waited.is_some_and(|it| it + checker.last_took + seconds(5) >= period * 2);
        let is_lost = checker.is_damaged && waited.is_some();
        let is_overdue = term.waiting_since[Family::V4].is_some_and(|at| now - at > period * 2);
        match control.is_live(now) {
            true if !term.has_committed[Family::V4] => {
                self.violate("4: health is 200 before the first rules")
            }
            true if is_overdue => {
                self.violate("4: health is 200, though a change has waited for two sync periods")
            }
            false if !(is_unwritten || is_late || is_lost) => {
                self.violate("4: health is 503 over a brief failure")
            }
            _ => {}
        }
        let could_know =
            checker.is_damaged && !self.has(Trouble::ListingsFail) && control.is_live(now);
        let is_gone =
            could_know && term.waiting_since[Family::V4].is_some() && !self.has_nat_hooks(control);
        if lasting(&mut checker.unserved_since, is_gone, now) > seconds(15) {
            self.violate("4: health is 200, though the rules are gone and cannot be put back");
        }
    }

    fn has_nat_hooks(&self, control: &Control) -> bool {
        // While the first write to a new engine fails, the old one's rules serve.
        let serves = |engine| self.translates(Store { engine, family: Family::V4 }).contains(&true);
        let netfilter = self.netfilter.borrow();
        Engine::ALL.into_iter().any(serves)
            || match control.engine() {
                None => true,
                Some(Engine::Native) => netfilter.has_our_chains(Family::V4),
                Some(Engine::Iptables(backend)) => {
                    netfilter.at(Place { backend, family: Family::V4 }).0.get("nat").is_none_or(
                        |nat| {
                            !nat.chains.contains_key("KUBE-SERVICES")
                                || !nat.chains["PREROUTING"].is_empty()
                        },
                    )
                }
            }
    }

    fn check_other_proxy(&self, control: &Control) {
        let (now, kube_proxy) = (self.clock.now(), self.kube_proxy.borrow());
        let checker = &mut *self.checker.borrow_mut();
        let can_search = !self.has(Trouble::OutOfDescriptors);
        let is_stuck =
            checker.term.waiting_since.0.iter().flatten().any(|at| now - *at > seconds(1));
        let is_blind = !can_search
            || self.has(Trouble::ListingsFail)
            || !checker.term.has_committed[Family::V4]
            || is_stuck;
        // A kube-proxy that has not written since we last did does no harm, and cannot be seen.
        let unnoticed = kube_proxy
            .as_ref()
            .filter(|it| !is_blind && control.other_proxy().is_none() && !it.setup.has_other_ports);
        let wrote_at = unnoticed.map(|it| it.wrote_at);
        checker.unnoticed_since =
            wrote_at.and(checker.unnoticed_since.or(wrote_at.filter(|at| *at == now)));
        if checker.unnoticed_since.is_some_and(|since| now - since > seconds(15)) {
            self.violate("5: a live kube-proxy has gone unnoticed");
        }

        // Rules that keep coming back count as a kube-proxy, for a time that doubles with each return.
        let (writes, wrote_at) = checker.kube_proxy_writes.unwrap_or((0, now));
        let allowed = match (control.other_proxy(), writes.checked_sub(4)) {
            (Some(OtherProxy::Rules), Some(returns)) => seconds(35 << returns.min(6)),
            _ => seconds(1),
        };
        let is_deceived = kube_proxy.is_none()
            && control.other_proxy().is_some()
            && can_search
            && wrote_at != now;
        if lasting(&mut checker.deceived_since, is_deceived, now) > allowed {
            self.violate("5: it stands by for a kube-proxy that does not run");
        }

        // Our frozen rules would serve what kube-proxy has withdrawn.
        let is_calm = self.troubles.borrow().iter().all(|(it, _)| *it == Trouble::KubeProxyRuns);
        let is_frozen = is_calm
            && control.other_proxy().is_some()
            && kube_proxy.as_ref().is_some_and(|it| it.steps_left() == 0)
            && Store::all().any(|store| self.has_our_rules(store))
            && self.kube_proxy_serves(Family::V4);
        if lasting(&mut checker.frozen_since, is_frozen, now) > seconds(65) {
            self.violate("5: our rules stay beside those of a running kube-proxy");
        }

        let is_answered =
            self.our_ports.borrow().iter().any(|held| held.is_ipv4() && held.port() == CHECK_PORT)
                || kube_proxy.as_ref().is_some_and(|it| it.ports.contains(&CHECK_PORT));
        let is_wanted = can_search && control.origin() != Origin::Nowhere;
        if lasting(&mut checker.unanswered_since, is_wanted && !is_answered, now) > CONVERGENCE {
            self.violate("5: nobody answers a health-check port");
        }
    }

    /// Whether a store holds rules that we wrote, and that kube-proxy has not taken over.
    pub fn has_our_rules(&self, store: Store) -> bool {
        let netfilter = self.netfilter.borrow();
        let Some(place) = store.tables() else { return netfilter.has_our_chains(store.family) };
        let nat = netfilter.at(place).0.get("nat");
        let is_ours = |rules: &[String]| rules.iter().all(|rule| !rule.contains("cluster IP"));
        nat.and_then(|nat| nat.chains.get("KUBE-SERVICES")).is_some_and(|rules| is_ours(rules))
            && !self.is_kube_proxys(place)
    }

    /// Invariant 7 during faults: failing writes and refused Services are reported, and only then.
    pub fn check_problems(&self, control: &Control) {
        let (checker, problems) = (self.checker.borrow(), control.problems(self.clock.now()));
        for family in Family::BOTH {
            let subject = format!("writing the {family} rules");
            let is_reported =
                problems.iter().any(|it| it.reason == Reason::SyncFailing && it.subject == subject);
            // A first rejection is looked into before it is reported.
            match checker.term.failed_commits[family] {
                0 if is_reported => {
                    self.violate(format!("7: {subject} works, and is reported as failing"))
                }
                2.. if !is_reported => self.violate(format!("7: {subject} fails in silence")),
                _ => {}
            }
        }
        let refused = problems.iter().filter(|it| it.reason == Reason::ServiceRefused).count();
        if refused != checker.refused.0.iter().map(Vec::len).sum::<usize>() {
            self.violate(format!(
                "7: {refused} Services are reported as refused, of {:?}",
                checker.refused
            ));
        }
    }

    /// Invariant 7 at rest: exactly the lasting problems of this node are reported.
    pub fn check_problems_at_rest(&self, control: &Control) {
        let problems = control.problems(self.clock.now());
        let is_native = control.engine() == Some(Engine::Native);
        let backend = control.engine().and_then(Engine::backend);
        let lacks =
            |is_expected| self.board.missing.iter().any(|it| it.is_expected() == is_expected);
        let lacks_ipv6 = backend.is_some_and(|backend| {
            self.board.without_nat.contains(&Place { backend, family: Family::V6 })
        });
        let has_firewall = Backend::BOTH.into_iter().any(|backend| self.drops_by_policy(backend));
        let expected = [
            (Reason::KernelFeatureMissing, !is_native && lacks(true)),
            (Reason::OptionalFeatureMissing, !is_native && (lacks(false) || lacks_ipv6)),
            (Reason::ModeNotInUse, !is_native && self.board.mode == Mode::Nftables),
            (Reason::FirewallInTheWay, is_native && has_firewall),
        ];
        let expected: BTreeSet<_> =
            expected.into_iter().filter_map(|(it, is)| is.then_some(it)).collect();
        let mut found: BTreeSet<_> = problems.iter().map(|problem| problem.reason).collect();
        // Neighbours' rules stay behind in the other backend when the host moves.
        if backend.is_some_and(|ours| self.is_used_by_others(ours.other())) {
            found.remove(&Reason::SplitBackends);
        }
        if found != expected {
            self.violate(format!(
                "7: at rest it should report {expected:?}, but reports {problems:#?}"
            ));
        }
    }

    fn is_used_by_others(&self, backend: Backend) -> bool {
        let saved = self.netfilter.borrow().at(Place { backend, family: Family::V4 }).save()
            + &self.netfilter.borrow().at(Place { backend, family: Family::V6 }).save();
        saved.contains("DROP") || saved.contains("KUBE-IPTABLES-HINT")
    }

    pub(super) fn drops_by_policy(&self, backend: Backend) -> bool {
        let netfilter = self.netfilter.borrow();
        let filter = netfilter.at(Place { backend, family: Family::V4 }).0.get("filter");
        filter.is_some_and(|it| it.forward_drops)
    }
}

//! Invariants 1 and 3: no action of the proxy breaks a Service or moves another program's rule.
//!
//! Each engine is judged on its own, so that stale rules in one cannot hide a fault in another.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use control::Control;
use model::firewall::Store;
use model::net::{Family, Protocol};
use model::settings::Backend;

use crate::api::{STEADY, cluster_ip, name};
use crate::kernel::Place;
use crate::tables::{Tables, target};
use crate::time::seconds;
use crate::{World, packets};

impl World {
    /// Where the rules of one store send a client of a Service. `None` if they may not translate it.
    pub fn endpoints_in(&self, store: Store, number: u8) -> Option<BTreeSet<SocketAddr>> {
        self.endpoints_by(Protocol::Tcp, store, number)
    }

    pub fn endpoints_by(
        &self,
        protocol: Protocol,
        store: Store,
        number: u8,
    ) -> Option<BTreeSet<SocketAddr>> {
        let (netfilter, to) =
            (self.netfilter.borrow(), (protocol, cluster_ip(number, store.family)));
        match store.tables() {
            Some(place) => packets::endpoints(netfilter.at(place), to),
            None => packets::native_endpoints(&netfilter.native[store.family], to),
        }
    }

    /// Whether no FORWARD policy drops Service traffic.
    pub fn is_forwarded(&self, family: Family) -> bool {
        let is_open =
            |backend| packets::is_forwarded(self.netfilter.borrow().at(Place { backend, family }));
        Backend::BOTH.into_iter().all(is_open)
    }

    /// For each steady Service, whether this store translates it.
    pub fn translates(&self, store: Store) -> [bool; STEADY.len()] {
        STEADY.map(|number| self.endpoints_in(store, number).is_some())
    }

    /// Makes a change of the proxy's to a store, and checks that it breaks no Service there.
    pub fn harmlessly<E>(
        &self,
        store: Store,
        describe: &dyn Fn() -> String,
        change: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let (before, was_forwarded) = (self.translates(store), self.is_forwarded(store.family));
        change()?;
        let (checker, after) = (self.checker.borrow(), self.translates(store));
        // A refused Service loses its old endpoints, and stale rules of someone else's.
        let is_broken = |index: usize| {
            before[index]
                && !after[index]
                && !checker.known_endpoints[store.family].may_be_refused(STEADY[index])
                && !checker.without_rules[store.family].contains(&name(STEADY[index]))
        };
        // A removal has been judged when it began.
        if (checker.removing != Some(store) && (0..STEADY.len()).any(is_broken))
            || (was_forwarded && !self.is_forwarded(store.family) && !self.has_new_policy(store))
        {
            self.violate(format!("1: this change to {store} broke a Service:\n{}", describe()));
        }
        Ok(())
    }

    /// Whether FORWARD has come to drop since the proxy listed the store, which it cannot know.
    fn has_new_policy(&self, store: Store) -> bool {
        let drops = |tables: &Tables| tables.0.get("filter").is_some_and(|it| it.forward_drops);
        let netfilter = self.netfilter.borrow();
        store
            .tables()
            .is_some_and(|place| drops(netfilter.at(place)) && !drops(netfilter.as_listed(place)))
    }

    /// Rules that serve may go only when the node's proxy serves their family, or is not going to.
    pub(super) fn check_removal(&self, store: Store, control: &Control) {
        let (checker, family, now) = (self.checker.borrow(), store.family, self.clock.now());
        let kube_proxy = self.kube_proxy.borrow();
        let is_right = match control.engine() {
            Some(engine) => {
                let ours = self.translates(Store { engine, family });
                let is_excused = |service| checker.without_rules[family].contains(&service);
                let is_late = checker.term.serves_since.is_some_and(|at| now - at >= seconds(30));
                let is_given_up = match control.family(family, now).can_serve {
                    true => is_late && checker.term.failed_commits[family] > 1,
                    false => is_late || !self.can_serve(family),
                };
                is_given_up
                    || (0..STEADY.len()).all(|index| ours[index] || is_excused(name(STEADY[index])))
            }
            None => {
                let is_ipv4_only = kube_proxy.as_ref().is_none_or(|it| it.setup.is_ipv4_only);
                let has_none = !self.can_serve(family) || (family == Family::V6 && is_ipv4_only);
                // On standby the rules are scanned only every few seconds, so damage may be unknown.
                self.kube_proxy_serves(family)
                    || !self.translates(store).contains(&true)
                    || has_none
                    || checker.is_damaged && self.has_kube_proxy_marks(family)
                    || self.ipvs_footprint.get() > 1
            }
        };
        if !is_right && (family == Family::V4 || self.board.is_dual_stack) {
            self.violate(format!("1: the {store} rules go before their successor serves"));
        }
    }

    fn has_kube_proxy_marks(&self, family: Family) -> bool {
        Backend::BOTH.into_iter().any(|backend| self.is_kube_proxys(Place { backend, family }))
    }

    pub fn is_kube_proxys(&self, place: Place) -> bool {
        let netfilter = self.netfilter.borrow();
        netfilter
            .at(place)
            .0
            .get("nat")
            .is_some_and(|nat| nat.chains.contains_key("KUBE-PROXY-CANARY"))
    }

    pub fn kube_proxy_serves(&self, family: Family) -> bool {
        let serves = |place: Place| {
            self.is_kube_proxys(place) && !self.translates(place.into()).contains(&false)
        };
        self.netfilter.borrow().has_kube_proxy_chains(family)
            || Backend::BOTH.into_iter().any(|backend| serves(Place { backend, family }))
    }

    /// Makes an iptables commit of the proxy's, and checks both invariants.
    pub fn commit_ours(&self, place: Place, block: &str) -> Result<(), String> {
        let before = self.netfilter.borrow().at(place).clone();
        self.harmlessly(place.into(), &|| block.into(), || {
            self.netfilter.borrow_mut().commit(place, block)
        })?;
        let netfilter = self.netfilter.borrow();
        let (old, new) = (foreign_rules(&before), foreign_rules(netfilter.at(place)));
        let chain_in = |tables: &Tables, rule: &ForeignRule| {
            tables.0.get(rule.table).and_then(|table| table.chains.get(rule.chain)).cloned()
        };
        // A rule that was before all of our jumps still is, and so for one behind them all.
        let is_kept = |(old, new): (&ForeignRule, &ForeignRule)| {
            let has_passed = (old.jumps_before == 0 && new.jumps_before > 0)
                || (old.jumps_after == 0 && new.jumps_after > 0);
            // A jump is put in by its position, which is off if that very chain has changed since the listing.
            let has_raced = chain_in(netfilter.as_listed(place), old) != chain_in(&before, old);
            (old.chain, old.text) == (new.chain, new.text)
                && (!has_passed || old.jumps_before + old.jumps_after == 0 || has_raced)
        };
        if old.len() != new.len() || !old.iter().zip(&new).all(is_kept) {
            self.violate(format!(
                "3: this commit to {place} moved another program's rule:\n{block}"
            ));
        }
        Ok(())
    }
}

struct ForeignRule<'a> {
    table: &'a str,
    chain: &'a str,
    text: &'a str,
    jumps_before: usize,
    jumps_after: usize,
}

fn foreign_rules(tables: &Tables) -> Vec<ForeignRule<'_>> {
    let is_jump = |rule: &&String| target(rule).starts_with("KUBE-");
    let jumps = |rules: &[String]| rules.iter().filter(is_jump).count();
    let mut found = Vec::new();
    for (table, held) in &tables.0 {
        for (chain, rules) in held.chains.iter().filter(|(chain, _)| !chain.starts_with("KUBE-")) {
            for (at, text) in rules.iter().enumerate().filter(|(_, rule)| !is_jump(rule)) {
                let (jumps_before, jumps_after) = (jumps(&rules[..at]), jumps(&rules[at..]));
                found.push(ForeignRule { table, chain, text, jumps_before, jumps_after });
            }
        }
    }
    found
}

//! What goes wrong, and what the neighbours do. The seed chooses which of it happens in a run.

use std::rc::Rc;
use std::time::Instant;

use lab::Mode;
use model::kernel::Feature;
use model::net::Family;
use model::objects::Kind;
use model::settings::Backend;
use rules::nftables::{ElementValue, NAT_PREROUTING};

use crate::World;
use crate::kernel::Place;
use crate::kube_proxy::{self, KubeProxy};
use crate::tables::{is_built_in, target};
use crate::time::{millis, seconds};

/// A fault that lasts for a while.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    RestoresKilled,
    SomeRestoresKilled,
    RestoresHang,
    LockHeld,
    /// As when legacy runs out of memory, and says only which line failed.
    AllRejected,
    /// The kernel seems to have IPv6 nat, and yet refuses it.
    Ipv6NatRejected,
    EndpointRefused,
    ModuleGone(Feature),
    ListingsFail,
    OutOfDescriptors,
    ServerAway,
    /// Packets to and from the API server are lost without a sign.
    LinkCut,
    /// The watch that is open now forwards nothing ever after. Only scripted cases have this.
    WatchStalls(Kind),
    /// Only scripted cases have this.
    NodeForbidden,
    CredentialRefused,
    BusyNeighbour,
    KubeProxyRuns,
}

/// Something that happens at one moment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mishap {
    Lasting(Trouble),
    Flush,
    HookDeleted,
    HookDoubled,
    /// Of equal size, so that no legacy fingerprint shows it.
    EndpointEdited,
    PolicyInserted,
    KubeProxyRulesRestored,
    HostChangesBackend,
    HistoryCompacted,
    ServerRestored,
    AddressChanges,
    ProxyKilled,
}

pub const ALL: [Mishap; 27] = {
    use {Mishap::*, Trouble::*};
    [
        Lasting(RestoresKilled),
        Lasting(SomeRestoresKilled),
        Lasting(RestoresHang),
        Lasting(LockHeld),
        Lasting(AllRejected),
        Lasting(Ipv6NatRejected),
        Lasting(EndpointRefused),
        Lasting(ModuleGone(Feature::Statistic)),
        Lasting(ModuleGone(Feature::Comment)),
        Lasting(ListingsFail),
        Lasting(OutOfDescriptors),
        Lasting(ServerAway),
        Lasting(LinkCut),
        Lasting(CredentialRefused),
        Lasting(BusyNeighbour),
        Lasting(KubeProxyRuns),
        Flush,
        HookDeleted,
        HookDoubled,
        EndpointEdited,
        PolicyInserted,
        KubeProxyRulesRestored,
        HostChangesBackend,
        HistoryCompacted,
        ServerRestored,
        AddressChanges,
        ProxyKilled,
    ]
};

impl World {
    pub fn has(&self, trouble: Trouble) -> bool {
        self.troubles.borrow().iter().any(|(active, _)| *active == trouble)
    }

    /// Lets it happen. A lasting fault ends by `latest`.
    pub fn befall(&self, mishap: Mishap, latest: Instant) {
        let now = self.clock.now();
        let place = Place { backend: self.serving_backend(), family: Family::BOTH[self.below(2)] };
        self.clock.tell("world", || format!("{mishap:?} ({place})"));
        match mishap {
            Mishap::Lasting(trouble) if self.has(trouble) => {}
            Mishap::Lasting(trouble) => {
                let most = [1000, 8000, 90_000, 3_600_000][self.below(4)];
                self.begin(trouble, (now + millis(50 + self.below(most))).min(latest));
            }
            Mishap::Flush | Mishap::HookDeleted | Mishap::HookDoubled | Mishap::EndpointEdited => {
                let is_native = self.netfilter.borrow().has_our_chains(place.family);
                if is_native {
                    self.damage_native(mishap, place.family)
                } else {
                    self.damage(mishap, place)
                }
            }
            Mishap::PolicyInserted
                if self.board.mode == Mode::Nftables
                    && self.board.has_kubelet
                    && self.below(8) == 0 =>
            {
                self.clock.tell("world", || "Docker starts".into());
                self.forward_drops.set(true);
                self.move_host(self.host_backend.get());
            }
            Mishap::PolicyInserted => {
                let rule =
                    format!("*filter\n-I FORWARD -s {} -j DROP\nCOMMIT\n", place.family.loopback());
                let place = Place { backend: self.host_backend.get(), ..place };
                self.netfilter.borrow_mut().commit(place, &rule).expect("a plain rule");
            }
            Mishap::KubeProxyRulesRestored => kube_proxy::write_rules(self, place.backend),
            // Without kubelet there is a margin, within which either backend is right.
            Mishap::HostChangesBackend
                if !self.board.has_kubelet || self.has(Trouble::KubeProxyRuns) => {}
            Mishap::HostChangesBackend => self.move_host(self.host_backend.get().other()),
            Mishap::HistoryCompacted => self.server.borrow_mut().compact(),
            Mishap::ServerRestored
                if now + seconds(3) > latest || self.has(Trouble::ServerAway) => {}
            Mishap::ServerRestored => {
                self.begin(Trouble::ServerAway, now + seconds(3));
                let lost = self.server.replace(self.backup.borrow().clone());
                let mut server = self.server.borrow_mut();
                (server.requests, server.lists) = (lost.requests, lost.lists);
                server.restores = lost.restores + 1;
                self.checker.borrow_mut().is_restart_hidden |= self.has(Trouble::LinkCut);
            }
            Mishap::AddressChanges => self.extra_address.set(!self.extra_address.get()),
            Mishap::ProxyKilled => self.is_proxy_doomed.set(true),
        }
    }

    pub fn begin(&self, trouble: Trouble, until: Instant) {
        self.troubles.borrow_mut().push((trouble, until));
        self.checker.borrow_mut().trouble_begins(until - self.clock.now());
        match trouble {
            Trouble::ModuleGone(feature) => self.set_module(feature, false),
            Trouble::KubeProxyRuns => drop(self.kube_proxy.replace(Some(KubeProxy::draw(self)))),
            _ => {}
        }
    }

    /// Ends the faults whose time is up, and lets the other programs act.
    pub fn go_on(&self) {
        let is_over = |(_, until): &mut (Trouble, Instant)| self.clock.has_come(*until);
        let ended: Vec<_> = self.troubles.borrow_mut().extract_if(.., is_over).collect();
        for (trouble, _) in ended {
            self.clock.tell("world", || format!("{trouble:?} is over"));
            match trouble {
                Trouble::ModuleGone(feature) => self.set_module(feature, true),
                Trouble::KubeProxyRuns => drop(self.kube_proxy.take()),
                _ => {}
            }
        }
        self.kube_proxy.borrow_mut().iter_mut().for_each(|kube_proxy| kube_proxy.go_on(self));
        if self.has(Trouble::BusyNeighbour) && self.clock.has_come(self.neighbour_due.get()) {
            let place = Place { backend: self.host_backend.get(), family: Family::V4 };
            let block = format!(
                "*filter\n:BANNED - [0:0]\n{}COMMIT\n",
                "-A BANNED -j DROP\n".repeat(self.below(3))
            );
            self.netfilter.borrow_mut().commit(place, &block).expect("a plain chain");
            self.neighbour_due.set(self.clock.now() + millis(200));
            self.clock.has_come(self.neighbour_due.get());
        }
    }

    fn set_module(&self, feature: Feature, is_there: bool) {
        let mut netfilter = self.netfilter.borrow_mut();
        netfilter.installed += 1;
        match is_there && !self.board.missing.contains(&feature) {
            true => netfilter.missing.remove(&feature),
            false => netfilter.missing.insert(feature),
        };
    }

    fn damage(&self, mishap: Mishap, place: Place) {
        let (name, pick) = (["nat", "filter"][self.below(2)], self.below(1000));
        let before = self.netfilter.borrow().at(place).save();
        self.netfilter.borrow_mut().tamper(place, |tables| {
            let Some(table) = tables.0.get_mut(name) else { return };
            if mishap == Mishap::Flush {
                table.chains.retain(|chain, _| is_built_in(chain) || pick % 2 == 0);
                return table.chains.values_mut().for_each(|rules| *rules = Rc::default());
            }
            let is_victim = |chain: &str, rule: &str| match mishap {
                Mishap::EndpointEdited => rule.ends_with(":8080"),
                _ => is_built_in(chain) && target(rule).starts_with("KUBE-"),
            };
            let mut victims = Vec::new();
            for (chain, rules) in &table.chains {
                victims.extend(
                    (0..rules.len())
                        .filter(|at| is_victim(chain, &rules[*at]))
                        .map(|at| (chain.clone(), at)),
                );
            }
            let Some((chain, at)) = victims.get(pick % victims.len().max(1)) else { return };
            let rules = Rc::make_mut(table.chains.get_mut(chain).expect("a chain"));
            match mishap {
                Mishap::HookDeleted => drop(rules.remove(*at)),
                Mishap::HookDoubled => rules.insert(*at, rules[*at].clone()),
                _ => rules[*at] = rules[*at].replace(":8080", ":8081"),
            }
        });
        let netfilter = self.netfilter.borrow();
        let cancels_out = netfilter.looks_unchanged(place) && netfilter.at(place).save() != before;
        let is_hidden = mishap == Mishap::EndpointEdited || cancels_out;
        self.checker.borrow_mut().damaged(is_hidden, self.clock.now());
    }

    pub fn damage_native(&self, mishap: Mishap, family: Family) {
        let (netfilter, pick) = (&mut *self.netfilter.borrow_mut(), self.below(1000));
        // kube-proxy would not repair its chains before its next full sync, an hour later.
        if netfilter.has_kube_proxy_chains(family) {
            return;
        }
        let table = &mut netfilter.native[family];
        let (chains, elements) = (table.chains.len(), table.elements.len().max(1));
        match mishap {
            Mishap::Flush if pick % 4 == 0 => *table = Default::default(),
            Mishap::Flush if pick % 2 == 0 => {
                (*table, netfilter.guard_tables[family]) = Default::default()
            }
            Mishap::Flush => table.chains.values_mut().for_each(|chain| chain.rules.clear()),
            Mishap::HookDeleted => drop(table.chains.remove(NAT_PREROUTING)),
            Mishap::HookDoubled => table
                .chains
                .values_mut()
                .nth(pick % chains)
                .expect("a chain")
                .rules
                .extend_from_within(..),
            _ => match table.elements.iter_mut().nth(pick % elements) {
                Some((_, ElementValue::TargetPort(port))) => *port += 1,
                Some((place, _)) => {
                    let place = *place;
                    table.elements.remove(&place);
                }
                None => {}
            },
        }
        netfilter.foreign_changes[family] += 1;
        self.checker.borrow_mut().damaged(false, self.clock.now());
    }

    /// Takes kubelet's hint and Docker's policy to a backend.
    pub fn move_host(&self, to: Backend) {
        self.host_backend.set(to);
        let drops = self.forward_drops.get() && self.right_backend() == to;
        for backend in Backend::BOTH {
            let (place, is_home) = (Place { backend, family: Family::V4 }, backend == to);
            let policy = if is_home && drops { "DROP" } else { "ACCEPT" };
            let hint =
                if is_home && self.board.has_kubelet { "" } else { "-X KUBE-IPTABLES-HINT\n" };
            let mut netfilter = self.netfilter.borrow_mut();
            for block in [
                format!("*filter\n:FORWARD {policy} [0:0]\nCOMMIT\n"),
                format!("*mangle\n:KUBE-IPTABLES-HINT - [0:0]\n{hint}COMMIT\n"),
            ] {
                netfilter.commit(place, &block).expect("plain commands");
            }
        }
    }
}

//! Invariant 2: after the faults, the kernel holds what a fresh start would write, and nothing else.

use std::collections::BTreeMap;

use control::Control;
use lab::Mode;
use model::NodeConfig;
use model::firewall::{Context, Engine, Store};
use model::kernel::Capabilities;
use model::net::Family;
use model::settings::Backend;
use rules::iptables::{Listing, Planner, restore_text};
use rules::nftables::{TABLE, TablePlanner, Transaction, guard_chains};

use crate::World;
use crate::api::SERVICES;
use crate::kernel::Place;
use crate::table::NativeTable;
use crate::tables::{self, Tables, is_built_in, target};

impl World {
    pub fn check_convergence(&self, control: &Control) {
        let Some(engine) = control.engine() else { return self.violate("2: it uses no engine") };
        let has_firewall = Backend::BOTH.into_iter().any(|backend| self.drops_by_policy(backend));
        // A move must not cost a family that is served.
        let can_move = self.board.mode == Mode::Nftables
            && (!self.board.is_dual_stack || self.can_serve(Family::V6));
        if engine == Engine::Native && has_firewall && can_move {
            self.violate("2: it stays on native rules behind a firewall");
        }
        let needs_no_process = self.board.mode == Mode::Nftables && !self.forward_drops.get();
        if needs_no_process && !self.checker.borrow().may_fork && self.netfilter.borrow().forks > 0
        {
            self.violate("6: the native plane has started a process");
        }
        match engine {
            Engine::Native => self.check_native_rules(),
            Engine::Iptables(_) => self.check_iptables_rules(),
        }
        Family::BOTH.into_iter().for_each(|family| self.check_packets(engine, family));
        if !control.is_healthy(self.clock.now()) {
            self.violate("2: health is not 200");
        }
        self.checker.borrow_mut().is_damaged = false;
    }

    /// Clients reach exactly the endpoints that the cluster has now, and no engine but ours
    /// translates anything. This shares no code with the planners.
    fn check_packets(&self, ours: Engine, family: Family) {
        if self.netfilter.borrow().has_kube_proxy_chains(family) {
            self.violate(format!("2: the {family} chains of kube-proxy's nftables mode are left"));
        }
        let is_served = ours == Engine::Native || self.can_serve(family);
        for (number, engine) in
            (1..=SERVICES as u8).flat_map(|number| Engine::ALL.map(|it| (number, it)))
        {
            let wanted = self
                .server
                .borrow()
                .endpoints(number, family)
                .filter(|_| engine == ours && is_served);
            let found = self.endpoints_in(Store { engine, family }, number);
            if found != wanted {
                self.violate(format!(
                    "2: {engine} sends Service {number} to {found:?}, and not to {wanted:?}"
                ));
            }
        }
    }

    fn check_native_rules(&self) {
        let (cluster, netfilter) = (self.server.borrow().cluster(), self.netfilter.borrow());
        for family in Family::BOTH {
            let node_config = NodeConfig::new(family, &self.settings, &cluster, &self.host());
            let mut planner = TablePlanner::of(
                &Context { node_config, capabilities: Capabilities::default() },
                &cluster,
            );
            let mut fresh = NativeTable::default();
            planner.record_listing(fresh.list(TABLE, Some(planner.chains())));
            fresh
                .commit(&Transaction::of(&planner, &planner.tasks()).changes)
                .expect("a fresh start");
            fresh.lead = Some(None);
            if netfilter.guard_tables[family].chains != guard_chains(family) {
                self.violate(format!("2: the {family} guard table is wrong"));
            }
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
            if netfilter.has_our_chains(family) {
                self.violate(format!("2: the native {family} table is left"));
            }
        }
    }
}

pub fn fresh_rules(world: &World, family: Family, capabilities: Capabilities) -> String {
    let cluster = world.server.borrow().cluster();
    let node_config = NodeConfig::new(family, &world.settings, &cluster, &world.host());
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

//! The fake behind the iptables data plane's one port: two backends, commits that land one table
//! at a time, a lock, and modules that may be missing.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Instant;

use edge_kube_proxy::dataplane::Transactions;
use edge_kube_proxy::dataplane::iptables::Kernel;
use edge_kube_proxy::dataplane::iptables::fingerprint::Fingerprint;
use lab::Mode;
use model::firewall::{Description, Fault, Rejection, Scan, ScanMode};
use model::kernel::{Absence, Feature, Gap};
use model::net::{Family, PerFamily};
use model::settings::Backend;
use rules::iptables::trial::Trial;
use rules::iptables::{Edit, restore_text};

use crate::World;
use crate::faults::Trouble;
use crate::table::NativeTable;
use crate::tables::{self, Tables};
use crate::time::{millis, seconds};

pub type Place = model::firewall::Tables;

/// Under [`Trouble::EndpointRefused`], the kernel refuses endpoints with this port, and the affinity
/// rules of the Services, which have this timeout.
pub const REFUSED_PORT: u16 = 6666;
pub const REFUSED_TIMEOUT: u32 = 600;

/// One family's tables in one backend, and what can be seen of them from outside.
pub struct Shelf {
    pub tables: Tables,
    saved: Rc<str>,
    /// The tables as the proxy last listed them.
    listed: Tables,
    fingerprint: Fingerprint,
    /// The one that the proxy last read.
    seen: Option<Fingerprint>,
}

pub struct Netfilter {
    shelves: [PerFamily<Shelf>; 2],
    pub missing: BTreeSet<Feature>,
    pub without_nat: Vec<Place>,
    pub installed: u64,
    pub native: PerFamily<NativeTable>,
    pub guard_tables: PerFamily<NativeTable>,
    /// How often another program has changed each of those.
    pub foreign_changes: PerFamily<u32>,
    /// Processes other than listings.
    pub forks: usize,
    pub listings: usize,
}

impl Netfilter {
    pub fn new() -> Netfilter {
        let shelf = |backend| {
            let fingerprint = match backend {
                Backend::Legacy => Fingerprint::Legacy([(0, 0); 3]),
                Backend::Nft => Fingerprint::Nft(Transactions::default()),
            };
            let mut shelf = Shelf {
                tables: Tables::default(),
                saved: "".into(),
                listed: Tables::default(),
                seen: None,
                fingerprint,
            };
            shelf.changed(&BTreeSet::new());
            shelf
        };
        Netfilter {
            shelves: Backend::BOTH.map(|backend| PerFamily::new(|_| shelf(backend))),
            missing: BTreeSet::new(),
            without_nat: Vec::new(),
            installed: 0,
            native: PerFamily::default(),
            guard_tables: PerFamily::default(),
            foreign_changes: PerFamily::default(),
            forks: 0,
            listings: 0,
        }
    }

    pub fn at(&self, place: Place) -> &Tables {
        &self.shelves[place.backend as usize][place.family].tables
    }

    /// Whether the fingerprint is what the proxy last saw, as after changes that cancel out in size.
    pub fn looks_unchanged(&self, place: Place) -> bool {
        let shelf = &self.shelves[place.backend as usize][place.family];
        shelf.seen == Some(shelf.fingerprint)
    }

    pub fn as_listed(&self, place: Place) -> &Tables {
        &self.shelves[place.backend as usize][place.family].listed
    }

    pub fn commit(&mut self, place: Place, block: &str) -> Result<(), String> {
        let shelf = &mut self.shelves[place.backend as usize][place.family];
        shelf.tables.commit(block).map(|touched| shelf.changed(&touched)).map_err(String::from)
    }

    /// A change that restore text cannot express, to a proxy's chains or hooks.
    pub fn tamper(&mut self, place: Place, change: impl FnOnce(&mut Tables)) {
        let shelf = &mut self.shelves[place.backend as usize][place.family];
        change(&mut shelf.tables);
        shelf.changed(&["KUBE-SERVICES"].into());
    }
}

impl Shelf {
    fn changed(&mut self, chains: &BTreeSet<&str>) {
        self.saved = self.tables.save().into();
        match &mut self.fingerprint {
            Fingerprint::Legacy(sizes) => {
                let bytes = |name| {
                    let chains =
                        self.tables.0.get(name).into_iter().flat_map(|table| table.chains.values());
                    chains.flat_map(|rules| rules.iter()).map(|rule| rule.len() as u32).sum()
                };
                *sizes = ["filter", "nat", "mangle"]
                    .map(|name| (self.tables.entries(name), bytes(name)));
            }
            Fingerprint::Nft(counts) if chains.iter().any(|name| name.starts_with("KUBE-")) => {
                counts.in_our_chains += 1;
            }
            Fingerprint::Nft(counts) if chains.iter().any(|name| tables::is_built_in(name)) => {
                counts.in_shared_chains += 1;
            }
            Fingerprint::Nft(counts) => counts.in_other_chains += 1,
        }
    }
}

fn form(feature: Feature) -> &'static str {
    match feature {
        Feature::Recent => "-m recent",
        Feature::Statistic => "-m statistic",
        Feature::Comment => "-m comment",
        Feature::AddrType => "-m addrtype",
        Feature::Mark => "mark",
        Feature::Reject => "-j REJECT",
        Feature::RandomFully => "--random-fully",
        other => unimplemented!("{other:?} is never missing"),
    }
}

pub struct FakeKernel(pub Rc<World>);

impl FakeKernel {
    /// Runs a restore, which hands each block to `commit` unless something comes between.
    async fn run(
        &self,
        place: Place,
        text: &str,
        mut commit: impl FnMut(&str) -> Result<(), String>,
    ) -> Result<(), Fault> {
        let (world, program) = (&self.0, || "iptables-restore".into());
        world.netfilter.borrow_mut().forks += 1;
        for block in tables::blocks(text).chain([""]) {
            world.clock.sleep(millis(2 + world.below(8))).await;
            if world.has(Trouble::RestoresHang) {
                world.clock.sleep(millis(3500)).await;
                return Err(Fault::Hung { program: program(), after: millis(3500) });
            }
            if world.has(Trouble::RestoresKilled)
                || (world.has(Trouble::SomeRestoresKilled) && world.below(3) == 0)
            {
                return Err(Fault::Aborted { program: program(), said: "signal: 9".into() });
            }
            if block.is_empty() {
                break;
            }
            let gives_up_at = world.clock.now() + seconds(2);
            while place.backend == Backend::Legacy && world.has(Trouble::LockHeld) {
                (world.clock.now() < gives_up_at).then_some(()).ok_or(Fault::Locked)?;
                world.clock.sleep(millis(100)).await;
            }
            let refused = block.lines().find(|line| self.refuses(place, line)).map(String::from);
            let rejection =
                |line| Fault::Rejected(Rejection { said: "line failed".into(), place: Some(line) });
            refused.map_or_else(|| commit(block), Err).map_err(rejection)?;
        }
        Ok(())
    }

    fn refuses(&self, place: Place, line: &str) -> bool {
        let (world, netfilter) = (&self.0, self.0.netfilter.borrow());
        let adds = line.starts_with("-A") || line.starts_with("-I");
        (line == "COMMIT" && world.has(Trouble::AllRejected))
            || (line == "*nat"
                && place == (Place { backend: world.host_backend.get(), family: Family::V6 })
                && world.has(Trouble::Ipv6NatRejected))
            || (line == "*nat" && netfilter.without_nat.contains(&place))
            || (adds && netfilter.missing.iter().any(|feature| line.contains(form(*feature))))
            || (adds
                && world.has(Trouble::EndpointRefused)
                && (line.ends_with(&format!(":{REFUSED_PORT}"))
                    || line.contains(&format!("--seconds {REFUSED_TIMEOUT} "))))
    }
}

impl Kernel for FakeKernel {
    async fn restore(&self, place: Place, edits: &[Edit]) -> Result<(), Fault> {
        self.run(place, &restore_text(edits), |block| self.0.commit_ours(place, block)).await
    }

    async fn remove(&self, place: Place, edits: &[Edit]) -> Result<(), Fault> {
        if place.backend == Backend::Legacy {
            return self.restore(place, edits).await;
        }
        for block in tables::blocks(&restore_text(edits)) {
            self.0.commit_ours(place, block).map_err(Fault::Netlink)?;
            self.0.clock.sleep(millis(2)).await;
        }
        Ok(())
    }

    async fn try_out(&self, place: Place, trial: &Trial) -> Result<(), Fault> {
        let mut throwaway = Tables::default();
        let mut commit = |block: &str| match self.0.board.tries_in_place {
            true => self.0.commit_ours(place, block),
            false => throwaway.commit(block).map(drop).map_err(String::from),
        };
        let outcome = self.run(place, &trial.text, &mut commit).await;
        if self.0.board.tries_in_place && matches!(outcome, Err(Fault::Aborted { .. })) {
            let _an_audit_clears_what_stays = self.run(place, &trial.undo, commit).await;
        }
        outcome
    }

    async fn save(&self, place: Place, each_line: &mut dyn FnMut(&str)) -> Result<(), Fault> {
        let (world, took) = (&self.0, millis(2 + self.0.below(20)));
        world.netfilter.borrow_mut().listings += 1;
        world.clock.sleep(took).await;
        let saved = {
            let shelf =
                &mut world.netfilter.borrow_mut().shelves[place.backend as usize][place.family];
            shelf.listed = shelf.tables.clone();
            shelf.saved.clone()
        };
        world.clock.sleep(took).await;
        if world.has(Trouble::ListingsFail) {
            return Err(Fault::Aborted {
                program: "iptables-save".into(),
                said: "signal: 9".into(),
            });
        }
        saved.lines().for_each(each_line);
        Ok(())
    }

    /// No packet passes these rules, so there is nothing to count.
    async fn save_with_counters(
        &self,
        place: Place,
        each_line: &mut dyn FnMut(&str),
    ) -> Result<(), Fault> {
        self.save(place, each_line).await
    }

    async fn save_without_tools(
        &self,
        place: Place,
        each_line: &mut dyn FnMut(&str),
    ) -> Result<(), Fault> {
        self.save(place, each_line).await
    }

    fn legacy_policies(&self, family: Family) -> [bool; 5] {
        let netfilter = self.0.netfilter.borrow();
        let filter = netfilter.at(Place { backend: Backend::Legacy, family }).0.get("filter");
        [false, false, filter.is_some_and(|filter| filter.forward_drops), false, false]
    }

    fn fingerprint(&self, place: Place) -> Fingerprint {
        let shelf =
            &mut self.0.netfilter.borrow_mut().shelves[place.backend as usize][place.family];
        *shelf.seen.insert(shelf.fingerprint)
    }

    async fn missing_prerequisite(&self, place: Place) -> Result<Option<Gap>, Fault> {
        let gap =
            || Gap { cause: Absence::NoTool, ..self.explain(place, Feature::NatTable, "no tool") };
        Ok((self.0.board.mode == Mode::WithoutIptables).then(gap))
    }

    fn has_feature(&self, _: Family, _: Feature) -> Result<bool, Fault> {
        Ok(true)
    }

    async fn load_module(&self, _: Place, _: Feature) {
        self.0.netfilter.borrow_mut().forks += 1;
        self.0.clock.sleep(millis(3)).await;
    }

    fn explain(&self, place: Place, feature: Feature, said: &str) -> Gap {
        let netfilter = self.0.netfilter.borrow();
        let is_absent =
            netfilter.missing.contains(&feature) || netfilter.without_nat.contains(&place);
        let cause = if is_absent { Absence::NotBuilt } else { Absence::Refused };
        let (module, symbol, fix) = (feature.name().into(), "CONFIG".into(), "build it".into());
        Gap { cause, module, symbol, why: said.into(), fix }
    }

    async fn scan_host(&self, _: Backend, _: ScanMode) -> Result<Scan, Fault> {
        Ok(Scan { plain: Some(self.0.board.plain), ..Scan::default() })
    }

    fn now(&self) -> Instant {
        self.0.clock.now()
    }

    fn installed(&self) -> u64 {
        self.0.netfilter.borrow().installed
    }

    fn describe(&self, _: Place) -> Description {
        Description::default()
    }
}

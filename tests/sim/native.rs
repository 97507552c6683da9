//! The fake behind the native data plane's one port: transactions that are refused, or whose answer
//! is lost, and a socket that may be too small for them.

use std::rc::Rc;
use std::task::Poll;

use edge_kube_proxy::dataplane::native::{Kernel, StickyClient};
use model::firewall::{Engine, Fault, Rejection, Store};
use model::kernel::{Absence, Feature, Gap};
use model::net::Family;
use rules::nftables::*;

use crate::World;
use crate::faults::Trouble;
use crate::kernel::{Netfilter, REFUSED_PORT, REFUSED_TIMEOUT};
use crate::table::NativeTable;
use crate::time::millis;

pub struct FakeNative(pub Rc<World>);

fn rejection(change: &Change) -> Fault {
    Fault::Rejected(Rejection { said: "no memory".into(), place: Some(format!("{change:?}")) })
}

impl Netfilter {
    /// Whether kube-proxy's nftables mode has its chains in the kernel, and so serves.
    pub fn has_kube_proxy_chains(&self, family: Family) -> bool {
        self.native[family].chains.contains_key(KUBE_PROXY_PREROUTING)
    }

    /// One sync of kube-proxy's nftables mode.
    pub fn write_kube_proxy_chains(&mut self, family: Family) {
        const SERVICE: &str = "service-ULMVA6XW-ns1/svc1/tcp/p80";
        let chain = |point: Option<i32>, term: Term| Chain {
            hook: point.map(|point| Hook { is_nat: true, point, priority: -100 }),
            rules: vec![[term].into()],
        };
        let chains = [
            (SERVICE, chain(None, Term::Accept)),
            (SERVICES, chain(None, Term::Jump(SERVICE))),
            (KUBE_PROXY_PREROUTING, chain(Some(0), Term::Jump(SERVICES))),
            ("nat-output", chain(Some(3), Term::Jump(SERVICES))),
        ];
        let mut changes = vec![Change::Table];
        changes.extend(chains.iter().flat_map(|(name, chain)| chain.changes(name)));
        self.native[family].commit(&changes).expect("kube-proxy's chains");
        self.native[family].other_sets.insert("service-ips".into());
        self.foreign_changes[family] += 1;
    }

    fn native_table(&mut self, family: Family, name: &str) -> &mut NativeTable {
        if name == TABLE { &mut self.native[family] } else { &mut self.guard_tables[family] }
    }

    pub fn has_our_chains(&self, family: Family) -> bool {
        self.native[family].chains.contains_key(NAT_PREROUTING)
    }
}

impl FakeNative {
    fn is_flaky(&self) -> bool {
        self.0.has(Trouble::RestoresKilled)
            || (self.0.has(Trouble::SomeRestoresKilled) && self.0.below(3) == 0)
    }

    fn check(&self, changes: &[Change]) -> Result<(), Fault> {
        let is_refused = |change: &&Change| match change {
            _ if self.0.has(Trouble::AllRejected) => true,
            Change::Add(Element(_, value)) | Change::Replace(Element(_, value)) => {
                matches!(
                    value,
                    ElementValue::TargetPort(REFUSED_PORT) | ElementValue::Port(_, REFUSED_PORT)
                ) && self.0.has(Trouble::EndpointRefused)
            }
            Change::Rule(_, rule) => {
                rule.iter().any(|term| matches!(term, Term::UpdateSticky(_, REFUSED_TIMEOUT)))
                    && self.0.has(Trouble::EndpointRefused)
            }
            _ => false,
        };
        changes.iter().find(is_refused).map(rejection).map_or(Ok(()), Err)
    }
}

impl Kernel for FakeNative {
    fn commit(&self, family: Family, table: &str, changes: &[Change]) -> Result<(), Fault> {
        let (world, is_flaky, max_bytes) =
            (&self.0, self.is_flaky(), changes.iter().map(Change::max_bytes).sum());
        if max_bytes > self.limit(max_bytes) {
            world.violate("6: a transaction is too large for the socket");
        }
        if !is_flaky || world.below(2) == 0 {
            self.check(changes)?;
            let commit =
                || world.netfilter.borrow_mut().native_table(family, table).commit(changes);
            world
                .harmlessly(
                    Store { engine: Engine::Native, family },
                    &|| format!("{changes:?}"),
                    commit,
                )
                .map_err(|index| rejection(&changes[index]))?;
            let netfilter = world.netfilter.borrow();
            let services = netfilter.native[family].chains.get(SERVICES);
            if netfilter.has_kube_proxy_chains(family)
                && services.is_none_or(|it| it.rules.is_empty())
            {
                world.violate(format!(
                    "1: kube-proxy's {family} chains lead nowhere after {changes:?}"
                ));
            }
        }
        if is_flaky { Err(Fault::Netlink("no answer".into())) } else { Ok(()) }
    }

    fn limit(&self, _: usize) -> usize {
        self.0.board.room
    }

    async fn pause(&self) {
        self.0.clock.sleep(millis(1 + self.0.below(3))).await;
    }

    async fn let_packets_pass(&self) {
        self.0.clock.sleep(millis(20)).await;
    }

    fn dry_run(&self, _: Family, changes: &[Change]) -> Result<(), Fault> {
        if self.is_flaky() {
            return Err(Fault::Netlink("no answer".into()));
        }
        self.check(changes)?;
        NativeTable::default().commit(changes).map_err(|index| rejection(&changes[index]))
    }

    fn list(
        &self,
        family: Family,
        table: &str,
        known: Option<&Chains>,
    ) -> Result<TableListing, Fault> {
        let netfilter = &mut *self.0.netfilter.borrow_mut();
        netfilter.listings += usize::from(known.is_some() && table == TABLE);
        match self.0.has(Trouble::ListingsFail) {
            true => Err(Fault::Netlink("no memory".into())),
            false => Ok(netfilter.native_table(family, table).list(table, known)),
        }
    }

    fn recent_list(&self, _: &str) -> String {
        String::new()
    }

    fn released_clients(&self, _: Family) -> Result<Vec<StickyClient>, Fault> {
        unreachable!("no earlier release has run")
    }

    fn add_sticky_clients(&self, _: Family, _: &[StickyClient]) -> Result<(), Fault> {
        unreachable!("there are no lists to inherit from")
    }

    fn prune_sticky_clients(&self, _: Family, _: Vec<(u32, u32)>) {}

    fn foreign_changes(&self, family: Family) -> u32 {
        self.0.netfilter.borrow().foreign_changes[family]
    }

    /// Every job is polled whenever anything happens.
    async fn wait_for_events(&self) {
        let mut has_waited = false;
        std::future::poll_fn(|_| {
            if std::mem::replace(&mut has_waited, true) { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    fn routes_localnet(&self) -> bool {
        true
    }

    fn missing_prerequisite(&self, _: Family) -> Result<Option<Gap>, Fault> {
        Ok(None)
    }

    fn has_feature(&self, _: Family, _: Feature) -> Result<bool, Fault> {
        Ok(true)
    }

    fn explain(&self, _: Family, feature: Feature, said: &str) -> Gap {
        let (module, symbol, fix) = (feature.name().into(), "CONFIG".into(), "wait".into());
        Gap { cause: Absence::Refused, module, symbol, why: said.into(), fix }
    }
}

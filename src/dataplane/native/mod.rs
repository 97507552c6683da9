//! The data plane that writes nftables straight over netlink, and starts no process.
//!
//! A Service is elements of a few maps, so an update costs the same however many there are. `rules`
//! is pure. The files beside it reach the host only through [`Kernel`], which `system` implements
//! and the simulator fakes.

mod inheritance;
mod plane;
mod probe;
mod system;

use std::rc::Rc;

use model::firewall::{Fault, ProbeScope, Removal};
use model::kernel::{Feature, Gap, Probe};
use model::net::Family;
use rules::nftables::{Chains, Change, Listing, localnet_guard};

pub use inheritance::StickyClient;
pub use plane::Plane;
pub use system::{System, read::Reader};

/// The one port through which this data plane reaches the host. The kernel answers at once.
#[expect(async_fn_in_trait, reason = "all of it runs on one thread")]
pub trait Kernel {
    /// One transaction. After [`Fault::Rejected`] nothing of it has happened.
    fn commit(&self, family: Family, changes: &[Change]) -> Result<(), Fault>;

    /// The [`Change::weight`] that a transaction can have, made at least `wanted` if we may.
    fn room(&self, wanted: usize) -> usize;

    /// Lets other work go on between two transactions.
    async fn pause(&self);

    /// Whether the kernel would take these changes, in a table that never comes to be.
    fn try_out(&self, family: Family, changes: &[Change]) -> Result<(), Fault>;

    /// Our table, with its chains compared to `known`.
    fn list(&self, family: Family, known: &Chains) -> Result<Listing, Fault>;

    /// Whether our table translates packets.
    fn is_hooked(&self, family: Family) -> Result<bool, Fault>;

    /// The text of one of iptables' lists of recent clients; empty if there is none.
    fn recent_list(&self, name: &str) -> String;

    /// Makes the table and its set of sticky clients if need be, and adds these.
    fn stick(&self, family: Family, clients: &[StickyClient]) -> Result<(), Fault>;

    /// Forgets the clients that stick to any endpoint but those with these sorted ids.
    fn unstick(&self, family: Family, remaining: &[u32]) -> Result<(), Fault>;

    /// Goes up when another program changes our table, or may have.
    fn disturbances(&self, family: Family) -> u32;

    /// Waits until that count is worth reading again.
    async fn stir(&self);

    /// If kube-proxy has a table: a count that goes up when it writes.
    fn kube_proxy_table(&self, family: Family) -> Result<Option<u32>, Fault>;

    /// The same count, without asking whether there is a table.
    fn kube_proxy_writes(&self) -> u32;

    /// Returns how many chains went.
    fn remove_kube_proxy_table(&self, family: Family) -> Result<usize, Fault>;

    /// Whether `route_localnet` is on.
    fn routes_localnet(&self) -> bool;

    /// Why no rule can even be tried, if so.
    fn obstacle(&self, family: Family) -> Result<Option<Gap>, Fault>;

    /// For the features that are no matter of rules.
    fn offers(&self, family: Family, feature: Feature) -> Result<bool, Fault>;

    /// Why a feature is missing and how to get it, given what was said of its trial.
    fn explain(&self, family: Family, feature: Feature, said: &str) -> Gap;
}

pub struct Native<K>(pub Rc<K>);

impl<K: Kernel> Native<K> {
    pub fn open(&self, family: Family) -> Plane<K> {
        Plane::new(self.0.clone(), family)
    }

    pub(super) async fn probe(&self, family: Family, scope: ProbeScope) -> Result<Probe, Fault> {
        probe::run(&*self.0, family, scope).await
    }

    /// Returns how many chains went.
    pub(super) fn remove(&self, family: Family, removal: Removal) -> Result<usize, Fault> {
        let listing = self.0.list(family, &Chains::new())?;
        if !listing.exists {
            return Ok(0);
        }
        let (name, guard) = localnet_guard();
        let keeps_guard = !removal.takes_localnet_guard
            && listing.chains.contains_key(&name)
            && self.0.routes_localnet();
        let mut changes = vec![Change::DeleteTable];
        if keeps_guard {
            changes.extend([Change::Table].into_iter().chain(guard.changes(&name)));
        }
        self.0.commit(family, &changes)?;
        Ok(listing.chains.len() - usize::from(keeps_guard))
    }

    pub(super) fn disturbances(&self) -> u32 {
        Family::BOTH
            .into_iter()
            .fold(0, |sum, family| sum.wrapping_add(self.0.disturbances(family)))
    }

    pub(super) async fn disturbance(&self) {
        let before = self.disturbances();
        while self.disturbances() == before {
            self.0.stir().await;
        }
    }
}

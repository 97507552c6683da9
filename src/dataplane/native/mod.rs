//! The data plane that writes nftables straight over netlink, and starts no process.
//!
//! A Service is a few elements in maps, so an update costs the same however many Services there
//! are. This module reaches the host only through [`Kernel`], which `system` implements and the
//! simulator fakes.

mod inherited;
mod plane;
pub(super) mod probe;
mod refusals;
pub(super) mod removal;
mod system;

use std::net::IpAddr;

use model::firewall::{Activity, Fault, ScanResult};
use model::kernel::{Feature, Gap};
use model::net::Family;
use rules::nftables::{Chains, Change, GUARD_TABLE, TABLE, TableListing};

pub use plane::Plane;
pub use system::{System, read::Reader};

/// The usual limit on a transaction. One of this size delays the health ports, and other programs'
/// commits, by only milliseconds.
const USUAL_LIMIT: usize = 192 * 1024;

/// An element of the set `sticky`. The times are in milliseconds; Kubernetes allows a day at most.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StickyClient {
    pub address: IpAddr,
    /// The id of its endpoint.
    pub id: u32,
    pub timeout: u32,
    pub expires_in: u32,
}

/// All that this data plane needs from the host. The kernel answers at once, so few methods wait.
#[expect(async_fn_in_trait, reason = "all of it runs on one thread")]
pub trait Kernel {
    /// Commits one transaction. After [`Fault::Rejected`] nothing of it has happened.
    fn commit(&self, family: Family, table: &str, changes: &[Change]) -> Result<(), Fault>;

    /// How many bytes a transaction can have. The limit is first raised to `wanted`, if that is
    /// permitted.
    fn limit(&self, wanted: usize) -> usize;

    /// Lets other work go on between two transactions.
    async fn pause(&self);

    /// Waits until no packet is still on its way through the rules of before the last commit.
    async fn let_packets_pass(&self);

    /// Has the kernel check these changes, in a table that is never committed.
    fn dry_run(&self, family: Family, changes: &[Change]) -> Result<(), Fault>;

    /// Lists a table, and compares its chains with `known`. Without those the listing is cheap: it
    /// reads no element, and no rule but those of `services`.
    fn list(
        &self,
        family: Family,
        table: &str,
        known: Option<&Chains>,
    ) -> Result<TableListing, Fault>;

    /// The text of one of iptables' lists of recent clients; empty if there is none.
    fn recent_list(&self, name: &str) -> String;

    /// The sticky clients that a release has left in the guard table.
    fn released_clients(&self, family: Family) -> Result<Vec<StickyClient>, Fault>;

    /// Adds sticky clients, after creating the table and their set if need be.
    fn add_sticky_clients(&self, family: Family, clients: &[StickyClient]) -> Result<(), Fault>;

    /// Begins to forget the clients that stick to any endpoint but these, and to give the others the
    /// timeouts of these. They are the sorted pairs of an id and its timeout in seconds.
    fn prune_sticky_clients(&self, family: Family, endpoints: Vec<(u32, u32)>);

    /// Goes up by one for each change that another program makes to either table. When events are
    /// lost it changes too, but not in its low 16 bits.
    fn foreign_changes(&self, family: Family) -> u32;

    /// Waits for netlink events, after which that count may have changed.
    async fn wait_for_events(&self);

    /// Whether `route_localnet` is on.
    fn routes_localnet(&self) -> bool;

    /// The reason why no rule can even be tried in this family, if there is one.
    fn missing_prerequisite(&self, family: Family) -> Result<Option<Gap>, Fault>;

    /// Whether the host has a feature that no rule can test, such as bridge filtering.
    fn has_feature(&self, family: Family, feature: Feature) -> Result<bool, Fault>;

    /// Why a feature is missing and how to get it, given the kernel's error for its test rule.
    fn explain(&self, family: Family, feature: Feature, said: &str) -> Gap;
}

pub(super) fn scan(kernel: &impl Kernel, family: Family) -> Result<ScanResult, Fault> {
    let count = kernel.foreign_changes(family);
    let guard_table = kernel.list(family, GUARD_TABLE, None)?;
    Ok(kernel.list(family, TABLE, None)?.scan_result(&guard_table, count as u16))
}

pub(super) fn activity(kernel: &impl Kernel) -> Activity {
    let count = Family::BOTH.map(|family| u64::from(kernel.foreign_changes(family))).iter().sum();
    Activity { any: count, by_kubernetes: count }
}

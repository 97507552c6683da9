//! The seam between deciding and writing. Above it a Service is a list of [`PortPlan`]s; below it
//! are rules, tools and tables. Nothing below it retries or waits: `control` decides when.

mod events;
pub mod iptables;
pub mod native;
mod netfilter;

pub use events::{NetlinkEvents, Transactions};
pub use netfilter::{HostFirewall, Netfilter};

use model::PortPlan;
use model::firewall::{
    Audit, Commit, Context, Description, Drift, Engine, Fault, PollResult, ProbeScope, Removal,
    Scan, ScanMode, Stale, Store, SyncError, SyncRequest,
};
use model::kernel::Probe;
use model::objects::Name;
use model::settings::Backend;

/// The rules of one family in one engine. An audit may run beside a commit.
#[expect(async_fn_in_trait, reason = "all of it runs on one thread")]
pub trait DataPlane {
    /// Sets what the next commit is to make of a Service. Without ports it is removed.
    fn stage(&self, context: &Context, service: &Name, ports: &[PortPlan]);

    /// Writes what has been staged. After a setback it must be staged again.
    async fn commit(&self, request: SyncRequest) -> Result<Commit, SyncError>;

    /// Whether someone else may have changed the rules since they were last compared. It is cheap.
    fn drift(&self) -> Drift;

    /// Compares the kernel with what has been committed, and changes nothing. `None` if a commit
    /// has meanwhile done the comparing.
    async fn audit(&self) -> Result<Option<Audit>, Fault>;

    fn describe(&self) -> Description;
}

/// The host's firewall as a whole: what is in it, what it can do, and its data planes.
#[expect(async_fn_in_trait, reason = "all of it runs on one thread")]
pub trait Firewall {
    type Plane: DataPlane;

    fn open(&self, store: Store) -> Self::Plane;

    async fn scan(&self, backend: Backend, scan_mode: ScanMode) -> Result<Scan, Fault>;

    async fn probe(&self, store: Store, scope: ProbeScope) -> Result<Probe, Fault>;

    /// Returns how many chains went.
    async fn remove(&self, stale: Stale, removal: Removal) -> Result<usize, Fault>;

    /// What can be seen without a listing or a process, for a proxy that writes with `ours`.
    fn poll(&self, ours: Option<Engine>) -> PollResult;

    /// Waits until another program has changed our native tables.
    async fn disturbance(&self);
}

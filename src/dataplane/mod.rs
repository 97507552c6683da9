//! The seam between deciding and writing. Above it a Service is a list of [`PortPlan`]s; below it
//! are rules, tools and tables. Nothing below it tries again after a failure: `control` decides when.

mod events;
pub mod iptables;
pub mod native;
mod netfilter;

pub use events::{NetlinkEvents, Transactions};
pub use netfilter::{HostFirewall, Netfilter};

use model::PortPlan;
use model::firewall::{
    Audit, Commit, Context, Description, Drift, Engine, Fault, PollResult, ProbeScope, Removal,
    Scan, ScanMode, Store, SyncError, SyncRequest,
};
use model::kernel::Probe;
use model::objects::Name;

/// The rules of one family in one engine. An audit and a commit never run at the same time.
#[expect(async_fn_in_trait, reason = "all of it runs on one thread")]
pub trait DataPlane {
    /// Sets what the next commit is to make of a Service. Without ports it is removed.
    fn stage(&self, context: &Context, service: &Name, ports: &[PortPlan]);

    /// Writes what has been staged. After a failure it must be staged again.
    async fn commit(&self, request: SyncRequest) -> Result<Commit, SyncError>;

    /// Whether someone else may have changed the rules since they were last compared. It is cheap.
    fn drift(&self) -> Drift;

    /// Compares the kernel with what has been committed, and changes nothing.
    async fn audit(&self) -> Result<Audit, Fault>;

    /// Tells the rules that nobody will keep them current from now on. They go on serving.
    fn leave(&self) {}

    fn describe(&self) -> Description;
}

/// The host's firewall as a whole: what is in it, what it can do, and its data planes.
#[expect(async_fn_in_trait, reason = "all of it runs on one thread")]
pub trait Firewall {
    type Plane: DataPlane;

    fn open(&self, store: Store) -> Self::Plane;

    async fn scan(&self, engine: Engine, mode: ScanMode) -> Result<Scan, Fault>;

    async fn probe(&self, store: Store, scope: ProbeScope) -> Result<Probe, Fault>;

    /// Returns how many chains went.
    async fn remove(&self, store: Store, removal: Removal) -> Result<usize, Fault>;

    /// What can be seen without a listing or a process, of every engine but one.
    fn poll(&self, except: Option<Engine>, mode: ScanMode) -> PollResult;

    /// Waits until another program has changed our native tables.
    async fn foreign_change(&self);
}

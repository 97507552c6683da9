//! The interface between deciding and writing. Callers describe a Service as a list of
//! [`PortPlan`]s, and a data plane turns those into rules. A data plane never retries after a
//! failure, because `control` decides when to do that.

mod events;
pub mod iptables;
pub mod native;
mod netfilter;

pub use events::{NetlinkEvents, Transactions};
pub use netfilter::{HostFirewall, Netfilter};

use model::PortPlan;
use model::firewall::{
    Audit, Commit, Description, Drift, Engine, Fault, PollResult, ProbeScope, Removal, Scan,
    ScanMode, Store, SyncError, SyncRequest,
};
use model::kernel::Probe;
use model::objects::Name;

/// The rules of one family in one engine. An audit and a commit never run at the same time.
#[expect(async_fn_in_trait, reason = "all of it runs on one thread")]
pub trait DataPlane {
    /// Sets the ports that the commit of `request` writes for a Service. With no ports, it is
    /// removed.
    fn stage(&self, request: &SyncRequest, service: &Name, ports: &[PortPlan]);

    /// Writes what has been staged. After a failure, the caller must stage it again.
    async fn commit(&self, request: SyncRequest) -> Result<Commit, SyncError>;

    /// Whether another program may have changed the rules since the last audit. This is cheap.
    fn drift(&self) -> Drift;

    /// Compares the kernel with what has been committed, and changes nothing.
    async fn audit(&self) -> Result<Audit, Fault>;

    /// Called when this process stops updating the rules. They stay in the kernel and keep working.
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

    /// Removes a proxy's rules, and returns how many chains were deleted.
    async fn remove(&self, store: Store, removal: Removal) -> Result<usize, Fault>;

    /// Checks every engine but `except` for changes, without listing rules or starting a process.
    fn poll(&self, except: Option<Engine>, mode: ScanMode) -> PollResult;

    /// Waits until another program has changed our native tables.
    async fn foreign_change(&self);
}

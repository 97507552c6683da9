//! What control is told, and what it asks for. An action that names an event is answered by that
//! event exactly once, unless it is cancelled first.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use model::failover::{Memo, NextHop, PodAddress, Round, RoundResult, Sighting};
use model::firewall::{
    Audit, Commit, Drift, Engine, Fault, PollResult, ProbeScope, Removal, Scan, ScanMode, Store,
    SyncError, SyncRequest,
};
use model::kernel::{Probe, SysctlError};
use model::net::{Family, PerFamily};
use model::objects::{Name, Object};
use model::source::{Failure, Update};
use model::{HealthCheck, Host, IpvsFilter, RouteSource, Sweep};

use crate::{Note, OtherProxy, Unsaved};

#[derive(Debug)]
pub enum Event {
    /// The deadline has come.
    Wake,
    /// The process is to end, once [`Control::has_stopped`](crate::Control::has_stopped) says so.
    Stop,
    Source(Vec<Update>),

    Polled(PollResult, PerFamily<Drift>),
    NativeTableChanged,
    Scanned(Engine, Result<Scan, Fault>),
    Probed(Store, Result<Probe, Fault>),
    Committed(Family, Result<Commit, SyncError>),
    Audited(Family, Result<Audit, Fault>),
    Removed(Store, Result<usize, Fault>),

    /// `None` if no link, address, route or sysctl has changed since the last reading.
    HostRead(io::Result<Option<Host>>),
    Tuned(Vec<SysctlError>),
    LocalhostOpened(Result<(), SysctlError>),
    /// How many routes were ours before, and how many are now.
    Routed(Family, io::Result<(usize, usize)>),
    Swept(Family, io::Result<u64>),
    /// With a description of what was removed, if anything was.
    IpvsPruned(Family, io::Result<Option<String>>),
    OtherProxySearched(io::Result<Option<OtherProxy>>),
    Listening(Listening),
    SnapshotRead(Result<Option<LoadedSnapshot>, String>),
    /// With the number of bytes written.
    SnapshotSaved(Result<u64, String>),

    MemosRead(Vec<Memo>),
    FlowsSighted(Vec<Sighting>),
    /// `None` if this node could not send the probes.
    EndpointProbed(SocketAddr, Option<RoundResult>),
    RoutesChanged,
    RoutesFound(Vec<(IpAddr, NextHop)>),
    PodsRead(Vec<PodAddress>),
}

#[derive(Debug)]
pub enum Action {
    Firewall(FirewallAction),
    Host(HostAction),
    Failover(FailoverAction),
    /// For the log, the events and the metrics. Nothing comes back.
    Note(Note),
    Quit(Fatal),
}

#[derive(Debug)]
pub enum FirewallAction {
    /// [`Event::Polled`], with the activity of every engine but one.
    Poll { except: Option<Engine>, mode: ScanMode },
    /// Waits until another program changes the native table. [`Event::NativeTableChanged`]
    AwaitChange,
    /// [`Event::Scanned`]
    Scan(Engine, ScanMode),
    /// [`Event::Probed`]
    Probe(Store, ProbeScope),
    /// Makes this the store that its family's commits and audits go to.
    Open(Store),
    /// Stages these Services as the cluster has them, and commits. [`Event::Committed`]
    Commit(Box<SyncRequest>, Vec<Name>),
    /// [`Event::Audited`]
    Audit(Family),
    /// [`Event::Removed`]
    Remove(Store, Removal),
    /// Cancels all that is under way, and closes the stores of both families.
    Reset,
}

#[derive(Debug)]
pub enum HostAction {
    /// [`Event::HostRead`]
    Read,
    /// Sets the conntrack sysctls. [`Event::Tuned`]
    Tune,
    /// Sets `route_localnet`. [`Event::LocalhostOpened`]
    OpenLocalhost,
    /// Routes the ClusterIPs that need it, or with no source none. [`Event::Routed`]
    Route(Family, Option<RouteSource>),
    /// [`Event::Swept`]
    Sweep(Family, Arc<Sweep>),
    /// Deletes what kube-proxy's IPVS mode has left and the filter does not keep. [`Event::IpvsPruned`]
    PruneIpvs(Family, Box<IpvsFilter>),
    /// [`Event::OtherProxySearched`]
    FindOtherProxy(Search),
    /// [`Event::Listening`]
    Listen(Listeners),
    /// [`Event::SnapshotRead`]
    ReadSnapshot,
    /// Reads only what failover has kept in the snapshot. [`Event::MemosRead`]
    ReadMemos,
    /// Writes what has changed. The flag says that no further write follows. [`Event::SnapshotSaved`]
    SaveSnapshot(Saved, bool),
    /// Leaves word for the next process of this boot. Nothing comes back.
    MarkUnsaved(Unsaved),
}

#[derive(Debug)]
pub enum FailoverAction {
    /// Starts or ends a stream of [`Event::FlowsSighted`].
    WatchFlows(bool),
    /// [`Event::EndpointProbed`]
    Probe(Round),
    /// [`Event::RoutesChanged`]
    AwaitRouteChange,
    /// [`Event::RoutesFound`]
    LookUpRoutes(Vec<IpAddr>),
    /// Answered by [`Event::PodsRead`] only if this node's pods may have changed.
    PollPods,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Search {
    /// If this one is still running, the search ends there.
    pub known: Option<OtherProxy>,
    /// A kube-proxy process counts too, and not only one that answers on its ports.
    pub by_process: bool,
}

/// Exactly the ports that are to be open.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Listeners {
    pub health: Option<SocketAddr>,
    pub metrics: Option<SocketAddr>,
    pub checks: Vec<HealthCheck>,
    /// Not to be opened; we only want to know whether anyone listens there.
    pub watched: Vec<SocketAddr>,
}

#[derive(Debug, Default)]
pub struct Listening {
    pub failed: Vec<(SocketAddr, ListenError)>,
    /// Those of the watched addresses on which nobody listens.
    pub vacant: Vec<SocketAddr>,
}

#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(
        "the limit of {0} open files leaves no room for another listening socket. Raise that limit (LimitNOFILE in the unit)"
    )]
    NoDescriptors(usize),
}

/// What the snapshot is to hold.
#[derive(Debug)]
pub struct Saved {
    pub objects: Vec<Object>,
    pub memos: Vec<Memo>,
    /// For how long the objects may have been out of date.
    pub age: Duration,
}

/// What a snapshot holds for this node.
#[derive(Debug)]
pub struct LoadedSnapshot {
    pub objects: Vec<Object>,
    pub age: Duration,
    pub is_from_this_boot: bool,
    /// `None` if no rules were written in this boot. Any that exist are then old ones, which a
    /// firewall service has restored.
    pub unsaved: Option<Unsaved>,
}

#[derive(Debug, thiserror::Error)]
pub enum Fatal {
    #[error(transparent)]
    BadSource(Failure),
    #[error("cannot listen on {0}: {1}")]
    CannotListen(SocketAddr, ListenError),
}

impl From<FirewallAction> for Action {
    fn from(action: FirewallAction) -> Action {
        Action::Firewall(action)
    }
}

impl From<HostAction> for Action {
    fn from(action: HostAction) -> Action {
        Action::Host(action)
    }
}

impl From<FailoverAction> for Action {
    fn from(action: FailoverAction) -> Action {
        Action::Failover(action)
    }
}

//! The words in which control and the data planes talk: where rules are kept, what to write, and
//! what came of it.

mod context;
mod fault;

use std::fmt;

pub use context::{Context, LocalAddresses, SnatMode};
pub use fault::{Fault, Rejection};

use crate::Effects;
use crate::kernel::Probe;
use crate::net::{Family, PerFamily};
use crate::objects::Name;
use crate::settings::Backend;

/// What writes the rules.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub enum Engine {
    Iptables(Backend),
    /// nftables, straight over netlink.
    Native,
}

impl Engine {
    pub const ALL: [Engine; 3] =
        [Engine::Iptables(Backend::Legacy), Engine::Iptables(Backend::Nft), Engine::Native];

    pub fn backend(self) -> Option<Backend> {
        if let Engine::Iptables(backend) = self { Some(backend) } else { None }
    }

    /// Its place in [`Engine::ALL`].
    pub fn index(self) -> usize {
        self.backend().map_or(2, |backend| backend as usize)
    }

    /// How a proxy that uses this engine scans the others.
    pub fn scan_mode(self) -> ScanMode {
        if self == Engine::Native { ScanMode::WithoutTools } else { ScanMode::WithTools }
    }

    /// Of kube-proxy's modes, the one that it corresponds to.
    pub fn mode(self) -> &'static str {
        if self == Engine::Native { "nftables" } else { "iptables" }
    }
}

/// As in "the native backend".
impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Engine::Iptables(backend) => backend.fmt(f),
            Engine::Native => f.pad("native"),
        }
    }
}

impl From<Backend> for Engine {
    fn from(backend: Backend) -> Engine {
        Engine::Iptables(backend)
    }
}

/// How iptables' tables are read. The greater mode learns more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum ScanMode {
    /// Straight from the kernel, without starting any process.
    #[default]
    WithoutTools,
    WithTools,
}

/// Where one family's rules are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Store {
    pub engine: Engine,
    pub family: Family,
}

impl Store {
    pub fn all() -> impl Iterator<Item = Store> {
        Family::BOTH
            .into_iter()
            .flat_map(|family| Engine::ALL.map(|engine| Store { engine, family }))
    }

    pub fn tables(self) -> Option<Tables> {
        Some(Tables { backend: self.engine.backend()?, family: self.family })
    }
}

impl From<Tables> for Store {
    fn from(Tables { backend, family }: Tables) -> Store {
        Store { engine: Engine::Iptables(backend), family }
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.engine, self.family)
    }
}

/// One family's tables in one backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tables {
    pub backend: Backend,
    pub family: Family,
}

impl fmt::Display for Tables {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.backend, self.family)
    }
}

/// How to commit.
#[derive(Clone, Debug)]
pub struct SyncRequest {
    pub context: Context,
    /// Every Service has been staged, so any other is gone.
    pub is_whole: bool,
    /// Start from what the kernel holds, not from what was last written.
    pub repair: bool,
    /// First find the Services that the kernel refuses, and set them aside.
    pub bisect: bool,
    /// The objects may be older than the rules that stand. Leave those alone while they are whole.
    pub adopt: bool,
    /// If kube-proxy's chains are in the native table, write nothing and fail with [`Fault::OtherProxy`].
    pub spares_kube_proxy: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Removal {
    /// The rule that guards `route_localnet` goes too.
    pub takes_localnet_guard: bool,
    /// Under a FORWARD policy of DROP, the rules that let Service traffic through stay. That policy
    /// applies whichever backend translates the packet.
    pub spares_forwarding: bool,
    /// kube-proxy may be running, so whatever it uses stays.
    pub spares_kube_proxy: bool,
}

/// What is now in the kernel.
#[derive(Debug, Default)]
pub struct Commit {
    /// For each staged Service, unless it keeps the rules that it had.
    pub effects: Vec<(Name, Effects)>,
    /// All Services that are set aside, not only the new ones.
    pub refused: Vec<Refusal>,
    /// What the comparison found, if the commit started from the kernel.
    pub audit: Option<Audit>,
    /// The rules that stood were left as they are.
    pub is_adopted: bool,
    /// In the filter and nat tables: how many rules are ours, and how many were just written. The
    /// rules and elements of a native table all count as nat.
    pub rules: [usize; 2],
    pub rules_written: [usize; 2],
    pub has_changed: bool,
    /// The change alone was rejected, and then written from a listing.
    pub partial_failed: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub service: Name,
    /// The rule, and what was said of it.
    pub why: String,
    pub keeps_old_rules: bool,
}

/// A commit that failed. Some of its tables may have been written.
#[derive(Debug)]
pub struct SyncError {
    pub fault: Fault,
    /// What the comparison found, if it got that far.
    pub audit: Option<Audit>,
    /// An attempt to write the change alone was among what failed.
    pub partial_failed: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Drift {
    #[default]
    None,
    /// Something changed beside our rules, or where it cannot be told from them.
    Possible,
    Likely,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Audit {
    pub damage: Damage,
    pub scan_result: ScanResult,
}

/// How the kernel differs from what was committed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Damage {
    #[default]
    None,
    /// Only something unused of ours is left over, such as a trial's chains. No one else is to blame.
    Leftovers,
    Altered,
    /// Rules that Services need are missing.
    Gone,
}

/// Who has written to one family's tables in one backend.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ScanResult {
    /// kubelet has marked this backend as the one that it uses.
    pub kubelet: bool,
    /// How many rules belong to other programs.
    pub foreign_rules: usize,
    /// Whether any such rule, or a policy, does more than accept.
    pub does_more_than_accept: bool,
    /// FORWARD drops by policy, and has no rule that may let connections through to pods.
    pub forward_is_closed: bool,
    /// INPUT or FORWARD drops what nothing has accepted. Only a rule in that very chain can let
    /// Service traffic and health checks pass.
    pub drops_by_default: bool,
    pub guards_localnet: bool,
    /// Whether there are rules of any proxy, ours or kube-proxy's.
    pub proxy_rules: bool,
    /// Whether there are rules of ours that kube-proxy has not taken over.
    pub own_rules: bool,
    /// Whether the jumps stand that lead packets into those rules.
    pub has_jumps: bool,
    /// Whether the chain that they lead to holds anything.
    pub has_service_rules: bool,
    /// kube-proxy has written here since we last did, or its rules have been restored.
    pub kube_proxy_rules: bool,
    /// Changes when those do, if they are read by the same means.
    pub kube_proxy_digest: u64,
    /// kube-proxy has run here since the last boot. We never delete its canary in the mangle table.
    pub has_had_kube_proxy: bool,
}

/// What one engine holds, and what else speaks for or against it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scan {
    pub families: PerFamily<ScanResult>,
    /// The engine's activity throughout the scan. If that changed meanwhile, a value that no poll gives.
    pub activity: Activity,
    /// Equal in the scans of both backends only if kubelet changed neither from the start of the
    /// first scan to the end of the second.
    pub hint_stamp: Option<u64>,
    /// Before Linux 4.18, the backend whose nat table is the only one that sees packets.
    pub sole_nat: Option<Backend>,
    /// The backend of the command that is called just `iptables`.
    pub plain: Option<Backend>,
}

/// What can be seen without a listing. The numbers mean nothing, but change when something happens.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PollResult {
    /// Indexed by [`Engine::index`]; `None` for an engine that was not asked about.
    pub activity: [Option<Activity>; 3],
    /// Changes when modules or tools are installed, loaded or removed.
    pub installed: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Activity {
    /// Changes with any write to an engine's tables.
    pub any: u64,
    /// Changes with a write that may be kubelet's or kube-proxy's.
    pub by_kubernetes: u64,
}

#[derive(Clone, Debug)]
pub enum ProbeScope {
    /// Nothing is known yet.
    First,
    /// Everything again, since rules that the last probe allowed have been rejected.
    Recheck,
    /// Only what this probe found missing.
    Gaps(std::rc::Rc<Probe>),
}

/// The tool that a plane writes with, for the log.
#[derive(Clone, Debug, Default)]
pub struct Description {
    pub tool: String,
    pub caveat: Option<&'static str>,
}

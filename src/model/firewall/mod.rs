//! The words in which control and the data planes talk: where rules are kept, what to write, and
//! what came of it.

mod context;
mod fault;

use std::fmt;

pub use context::{Context, Here, SnatMode};
pub use fault::{Fault, Rejection};

use crate::Effects;
use crate::kernel::Probe;
use crate::net::{Family, PerFamily};
use crate::objects::Name;
use crate::settings::Backend;

/// The table of kube-proxy's nftables mode.
pub const KUBE_PROXY_TABLE: &str = "kube-proxy";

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

    /// The backends that it does not write to.
    pub fn idle_backends(self) -> impl Iterator<Item = Backend> {
        Backend::BOTH.into_iter().filter(move |backend| self != Engine::Iptables(*backend))
    }

    /// How its proxy looks at those.
    pub fn scan_mode(self) -> ScanMode {
        if self == Engine::Native { ScanMode::Bare } else { ScanMode::Tools }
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

/// How iptables' tables are read.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ScanMode {
    #[default]
    Tools,
    /// Without any process.
    Bare,
}

/// Where one family's rules are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Store {
    pub engine: Engine,
    pub family: Family,
}

impl Store {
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

/// A proxy's rules that nobody keeps current.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stale {
    In(Store),
    /// The table of kube-proxy's nftables mode.
    NftablesMode(Family),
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
}

#[derive(Clone, Copy, Debug)]
pub struct Removal {
    /// The rule that guards `route_localnet` goes too.
    pub takes_localnet_guard: bool,
    /// Under a FORWARD policy of DROP, the rules that let Service traffic through stay. That policy
    /// applies whichever backend translates the packet.
    pub spares_forwarding: bool,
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
    /// Only the chains of a trial are left over. That is no one else's doing.
    Litter,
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
    pub has_a_say: bool,
    /// FORWARD drops by policy, and has no rule that may let connections through to pods.
    pub forward_is_closed: bool,
    /// INPUT or FORWARD drops what nothing has accepted. Only a rule in that very chain can let
    /// Service traffic and health checks pass.
    pub turns_away: bool,
    pub guards_localnet: bool,
    pub proxy_rules: bool,
    /// Whether the jumps stand that lead packets into those rules.
    pub is_hooked: bool,
    /// Whether the chain that they lead to holds anything.
    pub is_filled: bool,
    /// kube-proxy has written here since we last did, or its rules have been restored.
    pub kube_proxy_rules: bool,
    /// Changes when those do, if they are read by the same means.
    pub kube_proxy_digest: u64,
    pub ipvs_chains: bool,
}

impl ScanResult {
    /// kube-proxy makes its canary, chains and jumps first. Its rules may take minutes more.
    pub fn kube_proxy_serves(self) -> bool {
        self.kube_proxy_rules && self.is_hooked && self.is_filled
    }
}

/// What speaks for and against one backend.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scan {
    pub scan_result: PerFamily<ScanResult>,
    /// [`PollResult::activity`] throughout the listing, or a value that no glance has.
    pub activity: Activity,
    /// On an old kernel, the backend whose nat table is the one that works.
    pub sole_nat: Option<Backend>,
    /// The backend of the command that is called just `iptables`.
    pub plain: Option<Backend>,
    /// Whether kube-proxy's nftables mode has a table. Only a survey of nft tells.
    pub nftables_mode: PerFamily<bool>,
    /// The same for our own native rules.
    pub native: PerFamily<bool>,
}

/// Numbers that mean nothing but that they change when something has happened.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PollResult {
    /// Of each backend that is idle.
    pub activity: [Option<Activity>; 2],
    /// Modules or tools were installed, loaded or removed.
    pub installed: u64,
    /// A write to the tables of kube-proxy's nftables mode.
    pub nftables_mode_writes: u32,
    /// Those tables may have been deleted.
    pub nftables_mode_removals: u32,
    /// Another program's change to our native tables.
    pub native_writes: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Activity {
    /// Any change to a backend's tables.
    pub any: u64,
    /// One that may be the work of kubelet or kube-proxy.
    pub telling: u64,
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

//! The types that control and the data planes share: where rules are kept, what to write, and the
//! result of writing it.

mod context;
mod fault;

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::Display;

pub use context::{Context, LocalAddresses, SnatMode};
pub use fault::{Fault, Rejection};

use crate::kernel::Probe;
use crate::net::{Family, PerFamily};
use crate::objects::Name;
use crate::settings::Backend;
use crate::{Effects, Reduction};

/// What writes the rules. It prints as the word that fits into "the ... backend".
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display,
)]
#[strum(serialize_all = "lowercase")]
pub enum Engine {
    #[strum(transparent)]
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

    /// The engine's index in [`Engine::ALL`].
    pub fn index(self) -> usize {
        self.backend().map_or(2, |backend| backend as usize)
    }

    /// How a proxy that uses this engine scans the others.
    pub fn scan_mode(self) -> ScanMode {
        if self == Engine::Native { ScanMode::WithoutTools } else { ScanMode::WithTools }
    }

    /// The kube-proxy mode that corresponds to this engine.
    pub fn mode(self) -> &'static str {
        if self == Engine::Native { "nftables" } else { "iptables" }
    }
}

impl From<Backend> for Engine {
    fn from(backend: Backend) -> Engine {
        Engine::Iptables(backend)
    }
}

/// How the iptables tables are read. The later variant finds out more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum ScanMode {
    /// Read them from the kernel, without starting any process.
    #[default]
    WithoutTools,
    WithTools,
}

/// Where one family's rules are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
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

/// Tells a data plane how to commit the staged Services.
#[derive(Clone, Debug)]
pub struct SyncRequest {
    pub context: Context,
    /// Every Service has been staged, so the rules of any other Service are stale.
    pub is_whole: bool,
    /// Start from what the kernel holds, not from what was last written.
    pub repair: bool,
    /// First find the Services whose rules the kernel rejects, and reduce them. Every Service must
    /// have been staged, since any may turn out to be one.
    pub bisect: bool,
    /// The objects may be older than the installed rules, so keep those rules if they are intact.
    pub adopt: bool,
    /// If kube-proxy's chains are in the native table, write nothing and fail with [`Fault::OtherProxy`].
    pub spares_kube_proxy: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Removal {
    /// Whether to remove the rule that guards `route_localnet` too.
    pub takes_localnet_guard: bool,
    /// Under a FORWARD policy of DROP, the rules that let Service traffic through stay. That policy
    /// applies whichever backend translates the packet.
    pub spares_forwarding: bool,
    /// kube-proxy may be running, so whatever it uses stays.
    pub spares_kube_proxy: bool,
}

/// The result of a successful commit.
#[derive(Debug, Default)]
pub struct Commit {
    /// The effects of each staged Service, as far as the kernel has accepted it.
    pub effects: Vec<(Name, Effects)>,
    /// All Services whose rules the kernel rejects, including those found by earlier commits.
    pub refused: Vec<Refusal>,
    /// How the kernel's rules differed from ours, if the commit listed them first.
    pub audit: Option<Audit>,
    /// The rules of an earlier run were kept as they are.
    pub is_adopted: bool,
    /// In the filter and nat tables: how many rules are ours, and how many were just written. The
    /// rules and elements of a native table all count as nat.
    pub rules: [usize; 2],
    pub rules_written: [usize; 2],
    pub has_changed: bool,
    /// The partial sync was rejected, so a full sync was done instead.
    pub partial_failed: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub service: Name,
    /// The rejected rule, and the error message.
    pub why: String,
    /// What the kernel has accepted instead.
    pub reduction: Reduction,
}

/// A commit that failed. Some of its tables may have been written.
#[derive(Debug)]
pub struct SyncError {
    pub fault: Fault,
    /// How the kernel's rules differed from ours, if they were listed before the failure.
    pub audit: Option<Audit>,
    /// A partial sync was among the attempts that failed.
    pub partial_failed: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Drift {
    #[default]
    None,
    /// Something has changed in the tables, but perhaps not in our rules.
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
    /// Only unused rules of ours remain, such as a trial's chains. No other program is at fault.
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
    /// Whether another program's rule, or a chain's policy, does more than accept packets.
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
    /// Whether the jumps exist that lead packets into a proxy's rules.
    pub has_jumps: bool,
    /// Whether the chain that those jumps lead to has any rules.
    pub has_service_rules: bool,
    /// kube-proxy has written here since we last did, or its rules have been restored.
    pub kube_proxy_rules: bool,
    /// A hash of kube-proxy's rules. It is comparable only between scans of the same mode.
    pub kube_proxy_digest: u64,
    /// kube-proxy has run here since the last boot. We never delete its canary in the mangle table.
    pub has_had_kube_proxy: bool,
}

/// The rules that one engine holds, and the other evidence for choosing an engine.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scan {
    pub families: PerFamily<ScanResult>,
    /// The engine's activity during the scan. If it changed meanwhile, this matches no poll.
    pub activity: Activity,
    /// Equal in the scans of both backends only if kubelet changed neither from the start of the
    /// first scan to the end of the second.
    pub hint_stamp: Option<u64>,
    /// Before Linux 4.18, the backend whose nat table is the only one that sees packets.
    pub sole_nat: Option<Backend>,
    /// The backend of the command that is called just `iptables`.
    pub plain: Option<Backend>,
}

/// What a poll sees without listing rules. The numbers mean nothing; only their changes do.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PollResult {
    /// Indexed by [`Engine::index`]; `None` for an engine that was not asked about.
    pub activity: [Option<Activity>; 3],
    /// This changes when modules or tools are installed, loaded or removed.
    pub installed: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Activity {
    /// This changes with any write to an engine's tables.
    pub any: u64,
    /// This changes with a write that may be kubelet's or kube-proxy's.
    pub by_kubernetes: u64,
}

#[derive(Clone, Debug)]
pub enum ProbeScope {
    /// Probe every feature for the first time.
    First,
    /// Probe every feature again, since the kernel has rejected rules that the last probe allowed.
    Recheck,
    /// Probe only the features that this earlier probe found missing.
    Gaps(std::rc::Rc<Probe>),
}

/// The tool that a plane writes with, for the log.
#[derive(Clone, Debug, Default)]
pub struct Description {
    pub tool: String,
    pub caveat: Option<&'static str>,
}

//! What control has to tell the operator.

use std::time::Duration;

use model::firewall::Store;
use model::net::Family;
use serde::{Deserialize, Serialize};

use super::EngineReason;

#[derive(Debug)]
pub enum Note {
    Log(log::Level, String),
    /// These tables have been opened; the tool that writes them is worth a line.
    Chosen(Store, EngineReason),
    /// One more failure of something that is being retried: its subject, and the message.
    Failed(Reason, String, String),
    Recovered(Reason, String),
    /// These subjects and messages are now the only problems of the reason.
    Standing(Reason, Vec<(String, String)>),
    Measured(Family, Measurement),
    /// We have become the node's proxy, or stopped being it. For the log and an event.
    Changed(Milestone, String),
}

/// The names are the reasons of Normal events: never change one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Milestone {
    Started,
    TookOver,
    StandingBy,
}

#[derive(Debug)]
pub enum Measurement {
    /// A commit or an audit has found the rules right, or made them so.
    Synced {
        took: Duration,
        from_listing: bool,
        rules_written: [usize; 2],
    },
    /// Changes that were set off at these times, in seconds since 1970, are now in the kernel.
    Programmed(Vec<f64>),
    RestoreFailed {
        was_partial: bool,
    },
    Repaired,
    Swept {
        took: Duration,
        flows: u64,
    },
}

macro_rules! reasons {
    ($($name:ident),* $(,)?) => {
        /// The names are those of events, and values of a metric's label: never change one.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Reason { $($name),* }

        impl Reason {
            pub const ALL: &[Reason] = &[$(Reason::$name),*];

            pub fn name(self) -> &'static str {
                match self { $(Reason::$name => stringify!($name)),* }
            }
        }
    };
}

reasons![
    SyncFailing,
    KernelFeatureMissing,
    OptionalFeatureMissing,
    ServiceRefused,
    InvalidObject,
    SourceFailing,
    CredentialExpiring,
    NodeMissing,
    NodeMismatch,
    ClusterCidrMismatch,
    FamilyUnavailable,
    SplitBackends,
    ModeNotInUse,
    FirewallInTheWay,
    ProxyLeftovers,
    BridgeUnfiltered,
    SysctlRefused,
    LocalhostClosed,
    RulesDisturbed,
    RouteFailed,
    ConntrackFailing,
    PortInUse,
    SnapshotFailing,
    ConfigRejected,
];

impl Reason {
    pub fn is_kernel_gap(self) -> bool {
        matches!(self, Reason::KernelFeatureMissing | Reason::OptionalFeatureMissing)
    }

    /// An outage cannot be reported to the server that is out, and is over once it can be.
    pub fn deserves_event(self) -> bool {
        !matches!(self, Reason::SourceFailing | Reason::OptionalFeatureMissing)
    }
}

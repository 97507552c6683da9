//! The log lines, events and measurements that control produces.

use std::time::Duration;

use model::firewall::Engine;
use model::net::Family;

use crate::engine::EngineReason;

#[derive(Debug)]
pub enum Note {
    Log(log::Level, String),
    /// This engine is now in use. The log line also names the tool that writes to it.
    Chosen(Engine, EngineReason),
    Measured(Family, Measurement),
    /// We have become the node's proxy or stopped being it, or an outage has ended. This is logged and posted as an event.
    Changed(Milestone, String),
}

/// The names are the reasons of Normal events, so never change one.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum Milestone {
    Started,
    TookOver,
    StandingBy,
    OutageEnded,
}

#[derive(Debug)]
pub enum Measurement {
    /// A commit or an audit has found the rules right, or made them so.
    Synced {
        took: Duration,
        from_listing: bool,
        rules_written: [usize; 2],
    },
    /// The changes that were triggered at these times, in seconds since 1970, are now in the
    /// kernel.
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

//! From the model to iptables rules, and from two states of the rules to the text that turns one
//! into the other. Nothing here does I/O.

mod balance;
mod buckets;
mod chain;
mod edit;
mod listing;
mod parse;
mod planner;
pub mod reconcile;
mod rule;
mod ruleset;
mod service;
mod skeleton;
mod tree;
pub mod trial;

pub use balance::shares;
pub use buckets::{COUNTED_BUCKETS, IsInUse};
pub use chain::{Chain, Table};
pub use edit::{Edit, restore_text};
pub use listing::{BUILT_IN, KUBELET_HINTS, Listing};
pub use parse::{ParsedRule, UNREAD};
pub use planner::Planner;
pub use rule::{Match, Rule, Target};
pub use ruleset::Ruleset;
pub use service::{ServiceRules, chains_of, holders};

use model::firewall::Context;

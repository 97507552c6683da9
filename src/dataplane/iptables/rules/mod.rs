//! From the model to iptables rules, and from two states of the rules to the text that turns one
//! into the other. Nothing here does I/O.

mod balance;
mod chain;
mod edit;
mod listing;
mod planner;
pub mod reconcile;
mod rule;
mod ruleset;
mod service;
mod skeleton;
mod spelling;
mod tree;
pub mod trial;

pub use balance::shares;
pub use chain::{Chain, Table};
pub use edit::{Edit, restore_text};
pub use listing::{BUILT_IN, Checksum, KUBELET_MARKS, Listing};
pub use planner::Planner;
pub use rule::{Match, Rule, Target};
pub use ruleset::Ruleset;
pub use service::{ServiceRules, chains_of, holders};
pub use spelling::{Meaning, UNREAD};

use crate::dataplane::Context;
use crate::host::Feature;
use crate::model::Pods;

/// What the rules make of a context.
impl Context {
    pub fn has(&self, feature: Feature) -> bool {
        self.capabilities.has(feature)
    }

    /// How pods are told apart for masquerading. Without a mark that is decided in POSTROUTING,
    /// which cannot see the incoming interface.
    pub fn masquerading_pods(&self) -> Option<Pods> {
        match &self.site.pods {
            Some(Pods::Interface(_)) if !self.has(Feature::Mark) => {
                self.site.cluster_cidr.map(Pods::Source)
            }
            pods => pods.clone(),
        }
    }

    /// Localhost node ports are safe only behind their guard, which is a filter rule.
    pub fn serves_localhost(&self) -> bool {
        self.site.localhost_node_ports && self.has(Feature::FilterTable)
    }
}

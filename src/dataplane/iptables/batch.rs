//! What one commit changes.

use std::collections::BTreeMap;

use model::Effects;
use model::objects::Name;
use rules::iptables::ServiceRules;

#[derive(Default)]
pub(super) struct Batch {
    /// Only the Services whose rules differ from the planner's.
    pub rules: BTreeMap<Name, ServiceRules>,
    pub effects: BTreeMap<Name, Effects>,
}

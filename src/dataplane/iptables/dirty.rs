//! Tells damage by another program from the differences that our own failed writes explain.

use std::collections::BTreeSet;

use model::firewall::Damage;
use rules::iptables::{Edit, Table, trial};

/// Limits the memory used while restores keep failing, since each changed endpoint adds names.
const MAX_NAMES: usize = 4096;

/// The chains that may be in an old state or a new one: those of the commits that failed.
#[derive(Clone, Debug)]
pub(super) enum DirtyChains {
    Chains(BTreeSet<(Table, String)>),
    Any,
}

impl Default for DirtyChains {
    fn default() -> Self {
        DirtyChains::Chains(BTreeSet::new())
    }
}

impl DirtyChains {
    pub fn add(&mut self, edits: &[Edit]) {
        let DirtyChains::Chains(names) = self else { return };
        for edit in edits {
            names.extend(edit.chains().take(MAX_NAMES + 1).map(|(name, _)| (edit.table, name)));
        }
        if names.len() > MAX_NAMES {
            *self = DirtyChains::Any;
        }
    }

    /// The damage that `repairs` would fix, not counting the dirty chains.
    pub fn damage(&self, repairs: &[Edit]) -> Damage {
        let in_table = |edit: &Edit| {
            // Without the filter table's rules, Services still reach their endpoints.
            let of_loss = if edit.table == Table::Nat { Damage::Gone } else { Damage::Altered };
            let of_chain =
                |(name, is_lost): (String, bool)| match self {
                    _ if trial::is_trial_chain(&name) => Damage::Leftovers,
                    DirtyChains::Chains(names) if !names.contains(&(edit.table, name)) => {
                        if is_lost { of_loss } else { Damage::Altered }
                    }
                    _ => Damage::None,
                };
            let of_hooks = [(edit.lacks_hooks, of_loss), (edit.changes_hooks(), Damage::Altered)];
            let of_hooks = of_hooks.into_iter().filter_map(|(is, damage)| is.then_some(damage));
            edit.chains().map(of_chain).chain(of_hooks).max()
        };
        repairs.iter().filter_map(in_table).max().unwrap_or_default()
    }
}

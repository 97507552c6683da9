//! Turns pending work into the changes of one nf_tables transaction.

use std::collections::BTreeMap;

use model::objects::Name;

use super::planner::InstalledChain;
use super::{ChainName, Change, Element, ElementValue, Key, TablePlanner, service};

/// A packet reads the rules and each map at different moments, so it can see a part of a transaction.
/// It would then be led into a chain that is still or already empty, and leave untranslated. So the
/// first three of these are committed one after another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// Adds the chains and sets that nothing leads to yet.
    Add,
    /// Changes where packets go.
    Switch,
    /// Deletes the chains and endpoints that nothing leads to any more.
    Delete,
    /// All of it at once, which is the only way to replace a set that rules refer to.
    All,
}

impl Stage {
    pub(super) fn includes(self, stage: Stage) -> bool {
        self == stage || self == Stage::All
    }
}

/// Work that is never spread over two transactions of one stage, unless it is too large for one.
#[derive(Clone, Debug)]
pub enum Task {
    /// Creates the table and its sets, and repairs the chains that Services use.
    Prepare,
    Service(Name, Vec<Key>),
    /// Deletes elements that a listing showed, and that no Service accounts for.
    Orphan(Key),
    /// Writes the base chains and deletes unused chains. It comes last, so that a new table sees no
    /// packet before it is complete.
    Finish,
}

impl Task {
    pub fn keys(&self) -> &[Key] {
        match self {
            Task::Service(_, keys) => keys,
            Task::Orphan(key) => std::slice::from_ref(key),
            Task::Prepare | Task::Finish => &[],
        }
    }
}

pub struct Transaction<'a> {
    planner: &'a TablePlanner,
    stage: Stage,
    /// They are ordered so that, wherever the list is cut, each frontend is served either the old
    /// way or the new.
    pub changes: Vec<Change<'a>>,
    pub max_bytes: usize,
    pub outcome: ChainStates,
}

/// The state of each chain that a transaction touches, or `None` for a chain that it deletes.
#[derive(Default)]
pub struct ChainStates {
    pub(super) chains: BTreeMap<ChainName, Option<InstalledChain>>,
}

impl ChainStates {
    pub fn touches_affinity(&self) -> bool {
        self.chains.keys().any(|name| service::has_affinity(name))
    }
}

impl<'a> Transaction<'a> {
    pub fn of(planner: &'a TablePlanner, tasks: &'a [Task]) -> Transaction<'a> {
        Transaction::within(planner, Stage::All, tasks, usize::MAX).0
    }

    /// Builds a transaction of as many tasks as fit into `limit` bytes, and at least of the first
    /// task that changes anything. Also returns how many tasks it covers.
    pub fn within(
        planner: &'a TablePlanner,
        stage: Stage,
        tasks: &'a [Task],
        limit: usize,
    ) -> (Transaction<'a>, usize) {
        let (changes, outcome) = Default::default();
        let mut transaction = Transaction { planner, stage, changes, max_bytes: 0, outcome };
        for (count, task) in tasks.iter().enumerate() {
            let (length, max_bytes) = (transaction.changes.len(), transaction.max_bytes);
            match task {
                Task::Prepare if stage.includes(Stage::Add) => transaction.prepare(),
                Task::Finish if stage != Stage::Add => transaction.finish(),
                _ if stage == Stage::Add => transaction.add_chains(task.keys()),
                _ => transaction.sync_keys(task.keys()),
            }
            transaction.max_bytes +=
                transaction.changes[length..].iter().map(Change::max_bytes).sum::<usize>();
            let ends_a_large_one = max_bytes > limit && matches!(task, Task::Finish);
            if transaction.max_bytes > limit && max_bytes > 0 && !ends_a_large_one {
                return Transaction::within(planner, stage, &tasks[..count], usize::MAX);
            }
            // The transaction is nearly full. Stopping here saves building it again after an
            // overrun.
            if (limit - limit / 8..=limit).contains(&transaction.max_bytes)
                && count + 2 < tasks.len()
            {
                return (transaction, count + 1);
            }
        }
        (transaction, tasks.len())
    }

    fn chain(&self, name: &ChainName) -> Option<InstalledChain> {
        let changed = self.outcome.chains.get(name).copied();
        changed.unwrap_or_else(|| self.planner.installed_chains.get(name).copied())
    }

    /// Writes the chain unless it is installed correctly, and adjusts the count of elements that
    /// lead to it. The same goes first for the shared chain that it goes on to.
    fn ensure_chain(&mut self, name: &ChainName, more_users: isize) {
        if let Some(shared) = self.planner.shared_chain_of(name) {
            self.ensure_chain(shared, more_users);
        }
        let mut chain = self.chain(name).unwrap_or_default();
        if let Some((name, known)) =
            self.planner.chains.get_key_value(name).filter(|_| !chain.is_right && more_users >= 0)
        {
            self.changes.extend(known.changes(name));
            (chain.is_right, chain.is_base) = (true, known.hook.is_some());
        } else if more_users == 0 {
            return;
        }
        chain.users = chain.users.saturating_add_signed(more_users);
        self.outcome.chains.insert(name.clone(), Some(chain));
    }

    fn prepare(&mut self) {
        let planner = self.planner;
        for name in &planner.wrong_chains {
            self.changes.extend([Change::Flush(name), Change::DeleteChain(name)]);
        }
        if !planner.wrong_sets.is_empty() {
            self.changes.extend(planner.installed_chains.keys().map(|name| Change::Flush(name)));
        }
        for name in planner.wrong_sets.iter().map(|set| set.name()) {
            self.changes.extend([Change::FlushSet(name), Change::DeleteSet(name)]);
        }
        self.changes.extend(planner.missing_sets.first().map(|_| Change::Table));
        self.changes.extend(planner.missing_sets.iter().map(|set| Change::Set(*set)));
        for (name, chain) in
            planner.installed_chains.iter().filter(|(_, it)| !it.is_right && it.users > 0)
        {
            self.ensure_chain(name, 0);
            // A listing counts no users for a shared chain that is missing.
            let is_missing = |shared: &&ChainName| !planner.installed_chains.contains_key(*shared);
            if let Some(shared) = planner.shared_chain_of(name).filter(is_missing) {
                self.ensure_chain(shared, chain.users.cast_signed());
            }
        }
    }

    fn add_chains(&mut self, keys: &[Key]) {
        let planner = self.planner;
        let entered = keys.iter().filter_map(|key| planner.desired_values(key).last()?.chain());
        entered.for_each(|name| self.ensure_chain(name, 0));
    }

    fn sync_keys(&mut self, keys: &'a [Key]) {
        // Endpoints are added before the element that leads to them, and deleted after it.
        let [mut additions, mut switches, mut deletions] = [const { Vec::new() }; 3];
        for key in keys {
            let Some(pending) = self.planner.pending.get(key) else { continue };
            let (old, new) = (&*pending.installed, self.planner.desired_values(key));
            for value in new {
                let change = match value.in_same_slot(old) {
                    Some(installed) if installed == value => continue,
                    Some(_) => Change::Replace(Element(key, value)),
                    None => Change::Add(Element(key, value)),
                };
                let is_switch = value.chain().is_some() || matches!(key, Key::ClusterIp(_));
                if is_switch { &mut switches } else { &mut additions }.push(change);
            }
            for value in old.iter().filter(|value| value.in_same_slot(new).is_none()) {
                let change = Change::Delete(Element(key, value));
                if value.chain().is_some() {
                    switches.push(change);
                } else if self.stage.includes(Stage::Delete) || !value.is_endpoint() {
                    deletions.push(change);
                }
            }
            let [left, entered] =
                [old, new].map(|values| values.last().and_then(ElementValue::chain));
            if left != entered {
                entered.into_iter().for_each(|name| self.ensure_chain(name, 1));
                if let Some(name) = left.filter(|name| self.chain(name).is_some()) {
                    self.ensure_chain(name, -1);
                }
            }
        }
        self.changes.extend([additions, switches, deletions].into_iter().flatten());
    }

    fn finish(&mut self) {
        let planner = self.planner;
        planner.skeleton.iter().for_each(|name| self.ensure_chain(name, 0));
        // There may be thousands of chains, so only those that could be unused are looked up.
        let installed = &planner.installed_chains;
        let changed = self.outcome.chains.keys().filter_map(|name| installed.get_key_value(name));
        let were_unused = installed.iter().filter(|(_, chain)| chain.users == 0);
        let suspects = were_unused.chain(changed.filter(|(_, chain)| chain.users > 0));
        let is_unused = |name: &&ChainName| {
            // kube-proxy's base chains go in the transaction that hooks ours in.
            let is_due =
                |chain: InstalledChain| chain.is_base || self.stage.includes(Stage::Delete);
            self.chain(name).is_some_and(|chain| chain.users == 0 && is_due(chain))
                && !planner.skeleton.contains(name)
        };
        let unused: Vec<&ChainName> = suspects.map(|(name, _)| name).filter(is_unused).collect();
        // Someone may have made one of them jump to another.
        self.changes.extend(unused.iter().map(|name| Change::Flush(name)));
        for name in unused {
            self.changes.push(Change::DeleteChain(name));
            self.outcome.chains.insert(name.clone(), None);
        }
    }
}

/// Splits changes into transactions of at most `limit` bytes. A chain would serve nothing between
/// its flush and its new rules, so those are separated only if they cannot fit together.
pub fn split_changes<'a, 'b>(changes: &'a [Change<'b>], limit: usize) -> Vec<&'a [Change<'b>]> {
    let bytes_of = |changes: &[Change]| changes.iter().map(Change::max_bytes).sum::<usize>();
    let (mut pieces, mut start, mut end, mut max_bytes) = (Vec::new(), 0, 0, 0);
    for unit in changes.chunk_by(|_, next| matches!(next, Change::Rule(..))) {
        for value in unit.chunks(if bytes_of(unit) > limit { 1 } else { unit.len() }) {
            if max_bytes > 0 && max_bytes + bytes_of(value) > limit {
                pieces.push(&changes[start..end]);
                (start, max_bytes) = (end, 0);
            }
            (end, max_bytes) = (end + value.len(), max_bytes + bytes_of(value));
        }
    }
    pieces.extend((start < end).then(|| &changes[start..]));
    pieces
}

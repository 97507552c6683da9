//! Turns pending work into the changes of one nf_tables transaction.

use std::collections::BTreeMap;

use model::objects::Name;

use super::ledger::StandingChain;
use super::{ChainName, Change, Element, Key, Ledger, Part};

/// Work that is never spread over two transactions, unless it is too large for one.
#[derive(Clone, Debug)]
pub enum Task {
    /// Creates the table and its sets, and repairs the chains that Services use.
    Foundation,
    Service(Name, Vec<Key>),
    /// Deletes elements that a listing showed, and that no Service accounts for.
    Stray(Key),
    /// Writes the base chains and deletes unused chains. It comes last, so that a new table sees no
    /// packet before it is complete.
    Finish,
}

impl Task {
    pub fn keys(&self) -> &[Key] {
        match self {
            Task::Service(_, keys) => keys,
            Task::Stray(key) => std::slice::from_ref(key),
            Task::Foundation | Task::Finish => &[],
        }
    }
}

pub struct Draft<'a> {
    ledger: &'a Ledger,
    /// They are ordered so that, wherever the list is cut, each frontend is served either the old
    /// way or the new.
    pub changes: Vec<Change<'a>>,
    pub weight: usize,
    pub outcome: Outcome,
}

/// The state of each chain that a transaction touches, or `None` for a chain that it deletes.
#[derive(Default)]
pub struct Outcome {
    pub(super) chains: BTreeMap<ChainName, Option<StandingChain>>,
}

impl Outcome {
    pub fn touches_affinity(&self) -> bool {
        self.chains.keys().any(|name| name.contains("-sticky"))
    }
}

impl<'a> Draft<'a> {
    pub fn of(ledger: &'a Ledger, tasks: &'a [Task]) -> Draft<'a> {
        Draft::within(ledger, tasks, usize::MAX).0
    }

    /// Builds a transaction of as many tasks as fit into `limit` bytes, and at least of the first
    /// task that changes anything. Also returns how many tasks it covers.
    pub fn within(ledger: &'a Ledger, tasks: &'a [Task], room: usize) -> (Draft<'a>, usize) {
        let mut draft =
            Draft { ledger, changes: Vec::new(), weight: 0, outcome: Outcome::default() };
        for (count, task) in tasks.iter().enumerate() {
            let (length, weight) = (draft.changes.len(), draft.weight);
            match task {
                Task::Foundation => draft.found(),
                Task::Finish => draft.finish(),
                _ => draft.settle(task.keys()),
            }
            draft.weight += draft.changes[length..].iter().map(Change::weight).sum::<usize>();
            let ends_a_large_one = weight > room && matches!(task, Task::Finish);
            if draft.weight > room && weight > 0 && !ends_a_large_one {
                return (Draft::of(ledger, &tasks[..count]), count);
            }
            // The transaction is nearly full. Stopping here saves building it again after an
            // overrun.
            if (room - room / 8..=room).contains(&draft.weight) && count + 2 < tasks.len() {
                return (draft, count + 1);
            }
        }
        (draft, tasks.len())
    }

    fn chain(&self, name: &ChainName) -> Option<StandingChain> {
        let changed = self.outcome.chains.get(name).copied();
        changed.unwrap_or_else(|| self.ledger.standing_chains.get(name).copied())
    }

    /// Writes the chain unless it is installed correctly, and adjusts the count of elements that
    /// lead to it.
    fn need(&mut self, name: &ChainName, more_users: isize) {
        let mut chain = self.chain(name).unwrap_or(StandingChain { users: 0, is_right: false });
        if let Some((name, known)) =
            self.ledger.chains.get_key_value(name).filter(|_| !chain.is_right && more_users >= 0)
        {
            self.changes.extend(known.changes(name));
            chain.is_right = true;
        } else if more_users == 0 {
            return;
        }
        chain.users = chain.users.saturating_add_signed(more_users);
        self.outcome.chains.insert(name.clone(), Some(chain));
    }

    fn found(&mut self) {
        let ledger = self.ledger;
        for name in &ledger.wrong_chains {
            self.changes.extend([Change::Flush(name), Change::DeleteChain(name)]);
        }
        if !ledger.wrong_sets.is_empty() {
            self.changes.extend(ledger.standing_chains.keys().map(|name| Change::Flush(name)));
        }
        for name in ledger.wrong_sets.iter().map(|set| set.name()) {
            self.changes.extend([Change::FlushSet(name), Change::DeleteSet(name)]);
        }
        self.changes.extend(ledger.missing_sets.first().map(|_| Change::Table));
        self.changes.extend(ledger.missing_sets.iter().map(|set| Change::Set(*set)));
        for (name, _) in
            ledger.standing_chains.iter().filter(|(_, it)| !it.is_right && it.users > 0)
        {
            self.need(name, 0);
        }
    }

    fn settle(&mut self, keys: &'a [Key]) {
        // Endpoints are added before the element that leads to them, and deleted after it.
        let [mut arrivals, mut switches, mut departures] = [const { Vec::new() }; 3];
        for key in keys {
            let Some(pending) = self.ledger.pending.get(key) else { continue };
            let (old, new) = (&*pending.standing, self.ledger.wanted_parts(key));
            let twin = |part: &Part, among: &'a [Part]| {
                among.binary_search_by_key(&part.slot(), Part::slot).ok().map(|at| &among[at])
            };
            for part in new {
                let change = match twin(part, old) {
                    Some(standing) if standing == part => continue,
                    Some(_) => Change::Replace(Element(key, part)),
                    None => Change::Add(Element(key, part)),
                };
                let is_switch = part.chain().is_some() || matches!(key, Key::ClusterIp(_));
                if is_switch { &mut switches } else { &mut arrivals }.push(change);
            }
            for part in old.iter().filter(|part| twin(part, new).is_none()) {
                let change = Change::Delete(Element(key, part));
                if part.chain().is_some() { &mut switches } else { &mut departures }.push(change);
            }
            let [left, entered] = [old, new].map(|parts| parts.last().and_then(Part::chain));
            if left != entered {
                entered.into_iter().for_each(|name| self.need(name, 1));
                left.filter(|name| self.chain(name).is_some())
                    .into_iter()
                    .for_each(|name| self.need(name, -1));
            }
        }
        self.changes.extend([arrivals, switches, departures].into_iter().flatten());
    }

    fn finish(&mut self) {
        let ledger = self.ledger;
        ledger.skeleton.iter().for_each(|name| self.need(name, 0));
        // There may be thousands of chains, so only those that could be unused are looked up.
        let changed = self
            .outcome
            .chains
            .keys()
            .filter_map(|name| ledger.standing_chains.get_key_value(name));
        let were_unused = ledger.standing_chains.iter().filter(|(_, chain)| chain.users == 0);
        let suspects = were_unused.chain(changed.filter(|(_, chain)| chain.users > 0));
        let is_unused = |name: &&ChainName| {
            self.chain(name).is_some_and(|chain| chain.users == 0)
                && !ledger.skeleton.contains(name)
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
pub fn pieces<'a, 'b>(changes: &'a [Change<'b>], room: usize) -> Vec<&'a [Change<'b>]> {
    let weight_of = |changes: &[Change]| changes.iter().map(Change::weight).sum::<usize>();
    let (mut pieces, mut start, mut end, mut weight) = (Vec::new(), 0, 0, 0);
    for unit in changes.chunk_by(|_, next| matches!(next, Change::Rule(..))) {
        for part in unit.chunks(if weight_of(unit) > room { 1 } else { unit.len() }) {
            if weight > 0 && weight + weight_of(part) > room {
                pieces.push(&changes[start..end]);
                (start, weight) = (end, 0);
            }
            (end, weight) = (end + part.len(), weight + weight_of(part));
        }
    }
    pieces.extend((start < end).then(|| &changes[start..]));
    pieces
}

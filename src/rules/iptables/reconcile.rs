//! The edits between a listing of the kernel and what is wanted there. One mechanism serves the
//! first sync, the takeover from kube-proxy, every repair, and `cleanup`.

use std::collections::{BTreeSet, HashSet};
use std::fmt::Write;

use model::Sort;
use model::firewall::Removal;

use super::listing::{ListedChain, OLD_TRIAL, SHARED_WITH_KUBELET, SharedRule, TableListing};
use super::parse::ParsedRule;
use super::skeleton::{self, Hook};
use super::{Chain, Context, Edit, Listing, Rule, Ruleset, Table};

pub(super) fn repairs(context: &Context, wanted: &Ruleset, listing: &Listing) -> Vec<Edit> {
    let hooks = skeleton::hooks(context);
    let repair = |table: Table| {
        let (listed, mut edit) = (listing.table(table), Edit::new(table));

        let mut stale: BTreeSet<&str> = listed.owned.keys().map(AsRef::as_ref).collect();
        for (chain, rules) in wanted.chains(table) {
            let name = chain.to_string();
            let found = listed.owned.get(name.as_str());
            stale.remove(name.as_str());
            let is_trusted = |found: &ListedChain| {
                listing.trusts_unread
                    && found.has_unread_rule
                    && found.length as usize == rules.len()
            };
            if !found.is_some_and(|found| is_trusted(found) || holds(listed, &name, *found, rules))
            {
                edit.write(chain, rules.clone(), found.map(|found| found.length as usize));
            }
        }
        let hooks: Vec<&Hook> = hooks.iter().filter(|hook| hook.table == table).collect();
        if !listed.has_firewall_chain && hooks.iter().any(|hook| hook.chain == "KUBE-FIREWALL") {
            edit.create_shared(Chain::Firewall);
        }
        keep_one_of_each(&hooks, listed, &mut edit);
        remove_old_trials(listed, &mut edit);
        remove(stale, listed, &[], &mut edit);
        edit
    };
    let tables = Table::BOTH.into_iter().filter(|table| skeleton::has_table(context, *table));
    tables.map(repair).filter(|edit| !edit.is_empty()).collect()
}

/// Whether rules from an earlier run look usable: their hooks exist, and no chain was flushed.
pub fn looks_intact(context: &Context, listing: &Listing) -> bool {
    let hooked = |hook: &Hook| {
        !skeleton::has_table(context, hook.table)
            || !copies(hook, listing.table(hook.table)).is_empty()
    };
    let may_be_empty = |name: &str| {
        name.starts_with("KUBE-FW-")
            || ["-MASQ", "NODEPORTS", "CANARY"].iter().any(|part| name.contains(part))
    };
    let mut chains = listing.table(Table::Nat).owned.iter();
    skeleton::hooks(context).iter().all(hooked)
        && chains.all(|(name, chain)| chain.length > 0 || may_be_empty(name))
}

/// Removes all that a proxy wrote. The localnet guard never goes if kubelet has a use for it.
pub fn removal(listing: &Listing, removal: Removal) -> Vec<Edit> {
    let edit_table = |table: Table| {
        let (listed, mut edit) = (listing.table(table), Edit::new(table));
        let mut hooks: Vec<Hook> =
            skeleton::jumps(false).filter(|hook| hook.table == table).collect();
        let mut names: BTreeSet<&str> = listed.owned.keys().map(AsRef::as_ref).collect();
        if table == Table::Filter && removal.spares_forwarding && listing.forward_policy_drops {
            hooks.retain(|hook| hook.rule.jumps_to() != Some(Chain::Forward));
            // Without xt_mark, the chain that accepts leads on into trees.
            names.retain(|name| {
                *name != Chain::Forward.to_string() && !name.starts_with("KUBE-SVC-")
            });
        }
        let takes_guard =
            table == Table::Filter && removal.takes_localnet_guard && guard_is_ours_alone(listing);
        if takes_guard {
            hooks.extend(skeleton::localnet_guard(false).into_iter().skip(1));
            edit.delete(Chain::Firewall.to_string(), 1);
        }
        for hook in &hooks {
            copies(hook, listed).iter().for_each(|copy| edit.delete_rule(hook.chain, &copy.text));
        }
        remove_old_trials(listed, &mut edit);
        remove(names, listed, &hooks, &mut edit);
        edit
    };
    let edits = [Table::Nat, Table::Filter].map(edit_table);
    edits.into_iter().filter(|edit| !edit.is_empty()).collect()
}

/// Whether `KUBE-FIREWALL` holds the localnet guard, and no other program uses that chain.
pub fn guard_is_ours_alone(listing: &Listing) -> bool {
    let (listed, [guard, jumps @ ..]) =
        (listing.table(Table::Filter), skeleton::localnet_guard(false));
    let involved = |rule: &&SharedRule| {
        rule.chain == guard.chain || ParsedRule::of(&rule.text).target == guard.chain
    };
    let ours: usize = jumps.iter().chain([&guard]).map(|hook| copies(hook, listed).len()).sum();
    !copies(&guard, listed).is_empty()
        && listed.shared.iter().filter(involved).count() == ours
        && !listed.referenced.contains(guard.chain)
        && !listing.scan_result().kubelet
}

/// Whether a Service's own chain is listed with exactly these rules.
pub(super) fn is_listed(listing: &Listing, chain: Chain, rules: &[Rule]) -> bool {
    let (listed, name) = (listing.table(Table::Nat), chain.to_string());
    listed.owned.get(name.as_str()).is_some_and(|found| holds(listed, &name, *found, rules))
}

fn holds(listed: &TableListing, name: &str, found: ListedChain, rules: &[Rule]) -> bool {
    let mut text = String::new();
    let digest = rules.iter().fold(0, |digest, rule| {
        text.clear();
        let _infallible = write!(text, "{rule}");
        ParsedRule::of(&text).extend(digest)
    });
    if (found.length as usize, found.digest) == (rules.len(), digest) {
        return true;
    }
    // Kubelets before 1.27 append their own version of these rules, again each minute.
    let in_chain = listed.shared.iter().filter(|rule| rule.chain == name);
    let mut installed = in_chain.map(|rule| ParsedRule::of(&rule.text));
    SHARED_WITH_KUBELET.contains(&name)
        && installed.by_ref().take(rules.len()).fold(0, |digest, rule| rule.extend(digest))
            == digest
        && installed.all(|rule| match rule.target {
            "MASQUERADE" => rule.comment == "kubernetes service traffic requiring SNAT",
            target => target == "MARK" || target == "RETURN",
        })
}

/// The listed rules that do what `hook` does, with or without a comment.
fn copies<'a>(hook: &Hook, listed: &'a TableListing) -> Vec<&'a SharedRule> {
    let text = hook.rule.to_string();
    let ours = ParsedRule::of(&text);
    let is_copy = |rule: &&SharedRule| {
        let theirs = ParsedRule::of(&rule.text);
        // A rule that we cannot fully decode counts if it has our target and comment. Otherwise
        // that hook would be added again at every audit.
        let looks_ours = theirs.has_unread_part
            && !ours.comment.is_empty()
            && (theirs.target, theirs.comment) == (ours.target, ours.comment);
        theirs.effect == ours.effect || looks_ours
    };
    listed.shared.iter().filter(|rule| rule.chain == hook.chain).filter(is_copy).collect()
}

/// Leaves exactly one copy of each hook. Other programs may have put their rules above ours on
/// purpose, so a hook takes the place of the copy that it replaces, or else goes beside our other
/// hooks. It goes to the top only if there are none. A new hook that accepts packets always goes
/// below the rules that enforce NetworkPolicies.
fn keep_one_of_each(hooks: &[&Hook], listed: &TableListing, edit: &mut Edit) {
    let found: Vec<_> = hooks.iter().map(|hook| (*hook, copies(hook, listed))).collect();
    let mut insertions = Vec::new();
    for (hook, copies) in &found {
        let text = hook.rule.to_string();
        // Where we cannot write comments, a copy with one serves as well.
        let comment = ParsedRule::of(&text).comment;
        let is_exact = |copy: &&SharedRule| {
            comment.is_empty() || ParsedRule::of(&copy.text).comment == comment
        };
        let kept = copies.iter().rposition(is_exact);
        if kept.is_none() {
            let siblings = found.iter().filter(|(other, _)| other.chain == hook.chain);
            let beside = siblings.flat_map(|(_, copies)| copies).map(|copy| copy.position).min();
            // The hook goes just below that rule. It then stays below foreign rules even if someone
            // inserts a rule at the top before our write.
            let policies = if hook.accepts() { listed.network_policy_end(hook.chain) } else { 0 };
            let behind =
                copies.last().map_or(beside.unwrap_or(0).max(policies), |copy| copy.position);
            insertions.push((behind + 1, hook));
            edit.lacks_hooks |= copies.is_empty();
        }
        for (_, copy) in copies.iter().enumerate().filter(|(index, _)| kept != Some(*index)) {
            edit.delete_rule(hook.chain, &copy.text);
        }
    }
    // Insert from the bottom up, so that no insertion shifts the position of a later one.
    insertions.order_by_key(|(position, _)| std::cmp::Reverse(*position));
    for (position, hook) in insertions {
        edit.insert_rule(hook.chain, position, &hook.rule);
    }
}

fn remove_old_trials(listed: &TableListing, edit: &mut Edit) {
    for _ in listed.shared.iter().filter(|rule| (&*rule.chain, &*rule.text) == OLD_TRIAL) {
        edit.delete_rule(OLD_TRIAL.0, OLD_TRIAL.1);
    }
}

/// Deletes chains, but only empties one that a foreign rule jumps to: deleting it would fail.
fn remove(names: BTreeSet<&str>, listed: &TableListing, unhooked: &[Hook], edit: &mut Edit) {
    if names.is_empty() {
        return;
    }
    let leaving: Vec<_> = unhooked.iter().flat_map(|hook| copies(hook, listed)).collect();
    let entered: HashSet<&str> = (listed.shared.iter())
        .filter(|rule| !listed.owned.contains_key(rule.chain.as_str()))
        .filter(|rule| !leaving.iter().any(|copy| std::ptr::eq(*copy, *rule)))
        .map(|rule| ParsedRule::of(&rule.text).target)
        .collect();
    for name in names {
        let length = listed.owned[name].length as usize;
        if !listed.referenced.contains(name) && !entered.contains(name) {
            edit.delete(name.to_owned(), length);
        } else if length > 0 && name != "KUBE-MARK-MASQ" {
            edit.empty(name.to_owned(), length);
        }
    }
}

//! The edits between a listing of the kernel and what is wanted there. One mechanism serves the
//! first sync, the takeover from kube-proxy, every repair, and `cleanup`.

use std::collections::BTreeSet;
use std::fmt::Write;

use super::listing::{ListedChain, SHARED_WITH_KUBELET, TableListing};
use super::skeleton::{self, Hook};
use super::spelling::Meaning;
use super::{Chain, Context, Edit, Listing, Rule, Ruleset, Table};

pub(super) fn repairs(context: &Context, wanted: &Ruleset, listing: &Listing) -> Vec<Edit> {
    let hooks = context.hooks();
    let repair = |table: Table| {
        let (listed, mut edit) = (listing.table(table), Edit::new(table));
        edit.is_unlistable = listed.unreadable;
        let mut stale: BTreeSet<&str> = listed.owned.keys().map(AsRef::as_ref).collect();
        for (chain, rules) in wanted.chains(table) {
            let name = chain.to_string();
            let found = listed.owned.get(name.as_str());
            stale.remove(name.as_str());
            if !found.is_some_and(|found| holds(listed, &name, *found, rules)) {
                edit.write(chain, rules.clone(), found.map(|found| found.length));
            }
        }
        let hooks: Vec<&Hook> = hooks.iter().filter(|hook| hook.table == table).collect();
        if !listed.unreadable {
            if !listed.has_firewall_chain && hooks.iter().any(|hook| hook.chain == "KUBE-FIREWALL")
            {
                edit.create_shared(Chain::Firewall);
            }
            hooks.iter().for_each(|hook| keep_one(hook, listed, &mut edit));
        }
        remove(stale, listed, &[], &mut edit);
        edit
    };
    context.tables().map(repair).filter(|edit| !edit.is_empty()).collect()
}

/// For tables that cannot be listed, where hooks cannot be counted: per hook, restore texts to
/// try in turn until one is accepted. The first moves an existing hook; the others add it.
pub fn blind_hooks(context: &Context, listing: &Listing) -> Vec<Vec<String>> {
    let attempts = |Hook { table, chain, rule }: Hook| {
        let insert = format!("-I {chain}{rule}\n");
        let mut commands = vec![format!("-D {chain}{rule}\n{insert}"), insert.clone()];
        commands.extend((chain == "KUBE-FIREWALL").then(|| format!("-N {chain}\n{insert}")));
        commands.iter().map(|commands| format!("*{}\n{commands}COMMIT\n", table.name())).collect()
    };
    context
        .hooks()
        .into_iter()
        .filter(|hook| listing.table(hook.table).unreadable)
        .map(attempts)
        .collect()
}

/// Whether rules that we did not write in this run look whole: hooked in, and not emptied.
pub fn looks_intact(context: &Context, listing: &Listing) -> bool {
    let hooked = |hook: &Hook| {
        context.tables().all(|table| table != hook.table)
            || !copies(hook, listing.table(hook.table)).is_empty()
    };
    let may_be_empty = |name: &str| {
        name.starts_with("KUBE-FW-")
            || ["-MASQ", "NODEPORTS", "CANARY"].iter().any(|part| name.contains(part))
    };
    context.hooks().iter().all(hooked)
        && listing
            .table(Table::Nat)
            .owned
            .iter()
            .all(|(name, chain)| chain.length > 0 || may_be_empty(name))
}

/// Removes all that a proxy wrote. The localnet guard goes only `with_guard`, and only if
/// kubelet has no use for it.
pub fn removal(listing: &Listing, with_guard: bool) -> Vec<Edit> {
    let edit_table = |table: Table| {
        let (listed, mut edit) = (listing.table(table), Edit::new(table));
        let mut hooks: Vec<Hook> =
            skeleton::jumps(false).filter(|hook| hook.table == table).collect();
        let takes_guard = table == Table::Filter && with_guard && guard_is_ours_alone(listing);
        if takes_guard {
            hooks.extend(skeleton::localnet_guard(false).into_iter().skip(1));
            edit.delete(Chain::Firewall.to_string(), 1);
        }
        for hook in &hooks {
            copies(hook, listed).iter().for_each(|rule| edit.delete_rule(hook.chain, rule));
        }
        remove(listed.owned.keys().map(AsRef::as_ref).collect(), listed, &hooks, &mut edit);
        edit
    };
    [Table::Nat, Table::Filter]
        .into_iter()
        .map(edit_table)
        .filter(|edit| !edit.is_empty())
        .collect()
}

/// Whether `KUBE-FIREWALL` holds the localnet guard, and no one else has a stake in it.
pub fn guard_is_ours_alone(listing: &Listing) -> bool {
    let (listed, [guard, jumps @ ..]) =
        (listing.table(Table::Filter), skeleton::localnet_guard(false));
    let involved = |(chain, rule): &&(String, String)| {
        chain == guard.chain || Meaning::of(rule).target == guard.chain
    };
    let ours: usize = jumps.iter().chain([&guard]).map(|hook| copies(hook, listed).len()).sum();
    !copies(&guard, listed).is_empty()
        && listed.shared.iter().filter(involved).count() == ours
        && !listed.pinned.contains(guard.chain)
        && !listing.kubelet_hint
}

fn holds(listed: &TableListing, name: &str, found: ListedChain, rules: &[Rule]) -> bool {
    let mut text = String::new();
    let digest = rules.iter().fold(0, |digest, rule| {
        text.clear();
        let _infallible = write!(text, "{rule}");
        Meaning::of(&text).extend(digest)
    });
    if found == (ListedChain { length: rules.len(), digest }) {
        return true;
    }
    // Kubelets before 1.27 append their own spelling of these rules, again each minute.
    let mut standing =
        listed.shared.iter().filter(|(chain, _)| chain == name).map(|(_, r)| Meaning::of(r));
    SHARED_WITH_KUBELET.contains(&name)
        && standing.by_ref().take(rules.len()).fold(0, |digest, rule| rule.extend(digest)) == digest
        && standing.all(|rule| match rule.target {
            "MASQUERADE" => rule.comment == "kubernetes service traffic requiring SNAT",
            target => target == "MARK" || target == "RETURN",
        })
}

/// The listed rules that do what `hook` does, with or without a comment.
fn copies<'a>(hook: &Hook, listed: &'a TableListing) -> Vec<&'a str> {
    let effect = Meaning::of(&hook.rule.to_string()).effect;
    let in_chain = listed
        .shared
        .iter()
        .filter(|(chain, _)| chain == hook.chain)
        .map(|(_, rule)| rule.as_str());
    in_chain.filter(|rule| Meaning::of(rule).effect == effect).collect()
}

fn keep_one(hook: &Hook, listed: &TableListing, edit: &mut Edit) {
    let (text, mut copies) = (hook.rule.to_string(), copies(hook, listed));
    // Where we cannot write comments, a copy with one serves as well.
    let comment = Meaning::of(&text).comment;
    match copies.iter().position(|copy| comment.is_empty() || Meaning::of(copy).comment == comment)
    {
        Some(exact) => drop(copies.remove(exact)),
        None => edit.insert_rule(hook.chain, &text),
    }
    copies.iter().for_each(|copy| edit.delete_rule(hook.chain, copy));
}

/// Deletes chains, but only empties one that a foreign rule jumps to: deleting it would fail.
fn remove(names: BTreeSet<&str>, listed: &TableListing, unhooked: &[Hook], edit: &mut Edit) {
    let leaving: Vec<&str> = unhooked.iter().flat_map(|hook| copies(hook, listed)).collect();
    let entered: BTreeSet<&str> = (listed.shared.iter())
        .filter(|(chain, rule)| {
            !listed.owned.contains_key(chain.as_str()) && !leaving.contains(&rule.as_str())
        })
        .map(|(_, rule)| Meaning::of(rule).target)
        .collect();
    for name in names {
        let length = listed.owned[name].length;
        if !listed.pinned.contains(name) && !entered.contains(name) {
            edit.delete(name.to_owned(), length);
        } else if length > 0 && name != "KUBE-MARK-MASQ" {
            edit.empty(name.to_owned(), length);
        }
    }
}

//! Which rules nobody keeps current, and may go. The proxy and `cleanup` both decide with
//! [`removable`].
//!
//! Such rules would serve deleted Services and barred clients for ever. But they may go only once
//! their successor serves, or Services would fail in between.

use model::firewall::{Engine, Removal, ScanResult, Store};
use model::net::{Family, PerFamily};
use model::settings::Backend;

use super::facts::{Facts, Ipvs};
use crate::timers;

/// The proxy that serves the node from now on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Successor {
    /// We are active, and no conflict check is under way.
    Us {
        engine: Engine,
        progress: PerFamily<Progress>,
        guards_localnet: bool,
    },
    KubeProxy,
    /// No proxy runs, and `cleanup` is to remove everything.
    Nobody,
}

/// How far a proxy has got with one family.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Progress {
    /// The kernel or the tools lack what the family needs.
    Impossible,
    NotBegun,
    /// Its first write keeps failing.
    Failing,
    /// A first sync can take minutes.
    Writing,
    Serving,
}

impl Successor {
    pub fn progress(&self, facts: &Facts) -> PerFamily<Progress> {
        PerFamily::new(|family| match self {
            Successor::Us { progress, .. } => progress[family],
            Successor::KubeProxy => progress_of_kube_proxy(facts, family),
            Successor::Nobody => Progress::Serving,
        })
    }
}

/// kube-proxy makes its canary, its chains and its jumps first, and fills the chains last.
fn progress_of_kube_proxy(facts: &Facts, family: Family) -> Progress {
    let all = Engine::ALL.map(|engine| facts.rules(Store { engine, family }));
    let has_jumps = |rules: &&ScanResult| rules.kube_proxy_rules && rules.has_jumps;
    match facts.ipvs {
        Ipvs::AddingServices => Progress::Writing,
        Ipvs::Serving => Progress::Serving,
        _ if all.iter().filter(has_jumps).any(|rules| rules.has_service_rules) => Progress::Serving,
        _ if all.iter().any(|rules| has_jumps(&rules)) => Progress::Writing,
        // It always writes IPv4. If that shows nowhere, our last repair has wiped its marks.
        _ => family.pick(Progress::Writing, Progress::NotBegun),
    }
}

pub fn removable(facts: &Facts, successor: Successor) -> Vec<(Store, Removal)> {
    let progress = successor.progress(facts);
    let serves_any = progress.0.contains(&Progress::Serving);
    let is_due = |family: Family| match progress[family] {
        Progress::Serving => true,
        Progress::Writing => false,
        // Frozen rules are worse than none, so they also go where no successor is coming.
        Progress::Impossible => serves_any,
        Progress::NotBegun | Progress::Failing => {
            serves_any && facts.served_for >= timers::OTHER_FAMILY_WITHIN
        }
    };
    let is_unused = |store: &Store| match successor {
        Successor::Us { engine, .. } => {
            let is_written =
                !matches!(progress[store.family], Progress::Impossible | Progress::NotBegun);
            facts.rules(*store).proxy_rules && !(store.engine == engine && is_written)
        }
        Successor::KubeProxy => is_ours_alone(facts, *store),
        // A scan does not show every remnant, such as a lone localnet guard, so every store is cleared.
        Successor::Nobody => true,
    };
    let removal = |store: Store| Removal {
        // `route_localnet` stays on, so some guard must stay too.
        takes_localnet_guard: match successor {
            Successor::Us { guards_localnet, .. } => guards_localnet,
            _ => store.engine == Engine::Native && has_iptables_guard(facts),
        },
        spares_forwarding: successor != Successor::Nobody,
        spares_kube_proxy: match successor {
            // Rules of kube-proxy that have appeared since the scan need a conflict check first.
            Successor::Us { .. } => !facts.rules(store).kube_proxy_rules,
            Successor::KubeProxy => true,
            Successor::Nobody => false,
        },
    };
    let due = Store::all().filter(|store| is_due(store.family)).filter(is_unused);
    due.map(|store| (store, removal(store))).collect()
}

/// Whether a store holds rules of ours that kube-proxy does not use. Our last repair may have wiped
/// its marks from a store that it has taken over, and it writes them again only after a change.
pub fn is_ours_alone(facts: &Facts, store: Store) -> bool {
    let rules = facts.rules(store);
    rules.own_rules
        && !(rules.has_had_kube_proxy && facts.any(store.engine, |it| it.kube_proxy_rules))
}

fn has_iptables_guard(facts: &Facts) -> bool {
    Backend::BOTH.into_iter().any(|backend| facts.any(backend, |rules| rules.guards_localnet))
}

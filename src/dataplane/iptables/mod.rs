//! The data plane that drives `iptables-restore`.
//!
//! The `rules` crate builds the rules. The files here reach the host only through [`Kernel`], which
//! `system` implements and the simulator fakes.

mod bucket_use;
mod dirty;
pub mod fingerprint;
mod plane;
pub(super) mod probe;
mod refusals;
pub mod system;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::rc::Rc;
use std::time::Instant;

use model::firewall::{Activity, Description, Fault, Removal, Scan, ScanMode, Tables};
use model::kernel::{Feature, Gap};
use model::net::{Family, PerFamily};
use model::settings::Backend;
use rules::iptables::trial::Trial;
use rules::iptables::{Edit, Listing, reconcile};

use fingerprint::Fingerprint;

pub use plane::Plane;

/// The only interface through which this data plane reaches the host.
#[expect(async_fn_in_trait, reason = "all of it runs on one thread")]
pub trait Kernel {
    /// Commits each edit in turn, so a fault may leave some of them made.
    async fn restore(&self, tables: Tables, edits: &[Edit]) -> Result<(), Fault>;

    /// Commits edits that only delete, which needs no tool. They must be planned from
    /// [`Kernel::save_without_tools`].
    async fn remove(&self, tables: Tables, edits: &[Edit]) -> Result<(), Fault>;

    /// Succeeds if the kernel accepts a trial's rules. They are never put to use.
    async fn try_out(&self, tables: Tables, trial: &Trial) -> Result<(), Fault>;

    /// Prints every existing table in the format of `iptables-save`.
    async fn save(&self, tables: Tables, each_line: &mut dyn FnMut(&str)) -> Result<(), Fault>;

    /// Does the same, and puts `[packets:bytes]` before each rule.
    async fn save_with_counters(
        &self,
        tables: Tables,
        each_line: &mut dyn FnMut(&str),
    ) -> Result<(), Fault>;

    /// Prints as much of those tables as can be read without starting a process. That is enough for
    /// a scan or a removal.
    async fn save_without_tools(
        &self,
        tables: Tables,
        each_line: &mut dyn FnMut(&str),
    ) -> Result<(), Fault>;

    /// For each of legacy's built-in filter chains, whether it drops by policy.
    fn legacy_policies(&self, family: Family) -> [bool; 5];

    fn fingerprint(&self, tables: Tables) -> Fingerprint;

    /// Returns what is missing if no rule can even be tried, such as the tools.
    async fn missing_prerequisite(&self, tables: Tables) -> Result<Option<Gap>, Fault>;

    /// Whether the host has a feature that cannot be tested with a rule.
    fn has_feature(&self, family: Family, feature: Feature) -> Result<bool, Fault>;

    async fn load_module(&self, tables: Tables, feature: Feature);

    /// Explains why a feature is missing and how to get it, given the error message of its trial.
    fn explain(&self, tables: Tables, feature: Feature, said: &str) -> Gap;

    /// The parts of a scan that do not come from the rules.
    async fn scan_host(&self, backend: Backend, scan_mode: ScanMode) -> Result<Scan, Fault>;

    /// Changes when modules or tools are installed, loaded or removed.
    fn installed(&self) -> u64;

    fn now(&self) -> Instant;

    fn describe(&self, tables: Tables) -> Description;
}

pub struct Iptables<K>(pub Rc<K>);

impl<K: Kernel> Iptables<K> {
    pub async fn list(&self, tables: Tables) -> Result<Listing, Fault> {
        let mut listing = Listing::default();
        self.0.save(tables, &mut |line| listing.read_line(line)).await?;
        Ok(listing)
    }

    async fn list_with_counters(&self, tables: Tables) -> Result<Listing, Fault> {
        let mut listing = Listing::default();
        self.0.save_with_counters(tables, &mut |line| listing.read_line(line)).await?;
        Ok(listing)
    }

    pub async fn list_without_tools(&self, tables: Tables) -> Result<Listing, Fault> {
        let mut listing = Listing::default();
        self.0.save_without_tools(tables, &mut |line| listing.read_line(line)).await?;
        Ok(listing)
    }

    pub(super) fn activity(&self, backend: Backend, scan_mode: ScanMode) -> Activity {
        let fingerprints =
            Family::BOTH.map(|family| self.0.fingerprint(Tables { backend, family }));
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        // A change of policy shows in no legacy fingerprint.
        let policies = (backend == Backend::Legacy)
            .then(|| Family::BOTH.map(|family| self.0.legacy_policies(family)));
        // Beside native rules, changes to other programs' own chains do not matter.
        let any = fingerprints.map(|it| {
            if scan_mode == ScanMode::WithoutTools { it.without_other_chains() } else { it }
        });
        Activity {
            any: hasher.hash_one((any, policies)),
            by_kubernetes: hasher.hash_one(fingerprints.map(Fingerprint::kubernetes_part)),
        }
    }

    pub(super) async fn scan(&self, backend: Backend, scan_mode: ScanMode) -> Result<Scan, Fault> {
        let (activity, hint_stamp) = (self.activity(backend, scan_mode), self.hint_stamp());
        let (host, mut families) =
            (self.0.scan_host(backend, scan_mode).await?, PerFamily::default());
        for family in Family::BOTH {
            let tables = Tables { backend, family };
            let listed = if scan_mode == ScanMode::WithTools {
                self.list(tables).await
            } else {
                Err(Fault::NoTool(tables))
            };
            let listing = match listed {
                Err(Fault::NoTool(_)) => self.list_without_tools(tables).await,
                // A broken ip6tables must not keep IPv4 from being served.
                Err(Fault::Failed { .. }) if family == Family::V6 => {
                    self.list_without_tools(tables).await
                }
                listed => listed,
            };
            families[family] = listing?.scan_result();
        }
        // If the tables changed during the listing, it may show a state that was later undone. The
        // activity is then made to differ from every poll, which causes another scan.
        let (after, steady) =
            (self.activity(backend, scan_mode), |a: u64, b| if a == b { a } else { !a });
        let activity = Activity {
            any: steady(activity.any, after.any),
            by_kubernetes: steady(activity.by_kubernetes, after.by_kubernetes),
        };
        let hint_stamp = Some(hint_stamp).filter(|before| *before == self.hint_stamp());
        Ok(Scan { families, activity, hint_stamp, ..host })
    }

    fn hint_stamp(&self) -> u64 {
        let part =
            |backend, family| self.0.fingerprint(Tables { backend, family }).kubernetes_part();
        let parts = Backend::BOTH.map(|backend| Family::BOTH.map(|family| part(backend, family)));
        BuildHasherDefault::<DefaultHasher>::new().hash_one(parts)
    }

    /// Removes a proxy's rules, and returns how many chains were deleted.
    pub(super) async fn remove(&self, tables: Tables, removal: Removal) -> Result<usize, Fault> {
        let listing = self.list_without_tools(tables).await?;
        if removal.spares_kube_proxy && listing.scan_result().kube_proxy_rules {
            return Ok(0);
        }
        let edits = reconcile::removal(&listing, removal);
        if !edits.is_empty() {
            self.0.remove(tables, &edits).await?;
        }
        Ok(edits.iter().map(Edit::chain_count).sum())
    }
}

//! The data plane that drives `iptables-restore`.
//!
//! `rules` is pure. The files beside it reach the host only through [`Kernel`], which `system`
//! implements and the simulator fakes.

pub mod fingerprint;
mod plane;
mod probe;
mod refusals;
pub mod rules;
pub mod system;
mod unsettled;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::rc::Rc;

use super::{Activity, Description, Fault, Firewall, Glance, ProbeScope, Survey, Tables};
use crate::config::Backend;
use crate::host::{Feature, Gap, Probe};
use crate::net::{Family, PerFamily};
use fingerprint::Fingerprint;
pub use plane::Plane;
use rules::{Edit, Listing, trial::Trial};

/// The one port through which this data plane reaches the host.
#[expect(async_fn_in_trait, reason = "all of it runs on one thread")]
pub trait Kernel {
    /// Commits each edit in turn, so a fault may leave some of them made.
    async fn restore(&self, tables: Tables, edits: &[Edit]) -> Result<(), Fault>;

    /// Whether the kernel takes a trial's rules. They are never put to use.
    async fn try_out(&self, tables: Tables, trial: &Trial) -> Result<(), Fault>;

    /// Every existing table, in the words of `iptables-save`.
    async fn save(&self, tables: Tables, each_line: &mut dyn FnMut(&str)) -> Result<(), Fault>;

    fn fingerprint(&self, tables: Tables) -> Fingerprint;

    /// Why no rule can even be tried, if so.
    async fn obstacle(&self, tables: Tables) -> Result<Option<Gap>, Fault>;

    /// For the features that are no matter of rules.
    fn offers(&self, family: Family, feature: Feature) -> Result<bool, Fault>;

    async fn load_module(&self, tables: Tables, feature: Feature);

    /// Why a feature is missing and how to get it, given what was said of its trial.
    fn explain(&self, tables: Tables, feature: Feature, said: &str) -> Gap;

    /// All of a survey but its traces and activity.
    async fn surroundings(&self, backend: Backend) -> Result<Survey, Fault>;

    /// All of a glance but its activity.
    fn glance(&self) -> Glance;

    fn describe(&self, tables: Tables) -> Description;
}

pub struct Iptables<K>(pub Rc<K>);

impl<K: Kernel> Iptables<K> {
    pub async fn list(&self, tables: Tables) -> Result<Listing, Fault> {
        read_into(&*self.0, tables, Listing::default()).await
    }

    fn activity(&self, backend: Backend) -> Activity {
        let fingerprints =
            Family::BOTH.map(|family| self.0.fingerprint(Tables { backend, family }));
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        Activity {
            any: hasher.hash_one(fingerprints),
            telling: hasher.hash_one(fingerprints.map(Fingerprint::telling_part)),
        }
    }
}

async fn read_into(
    kernel: &impl Kernel,
    tables: Tables,
    mut listing: Listing,
) -> Result<Listing, Fault> {
    kernel.save(tables, &mut |line| listing.read_line(line)).await?;
    Ok(listing)
}

impl<K: Kernel> Firewall for Iptables<K> {
    type Plane = Plane<K>;

    fn open(&self, tables: Tables) -> Plane<K> {
        Plane::new(self.0.clone(), tables)
    }

    async fn survey(&self, backend: Backend) -> Result<Survey, Fault> {
        let activity = self.activity(backend);
        let (surroundings, mut traces) =
            (self.0.surroundings(backend).await?, PerFamily::default());
        for family in Family::BOTH {
            traces[family] = match self.list(Tables { backend, family }).await {
                Ok(listing) => listing.traces(),
                // What cannot be listed cannot be written either, and the probe will say so.
                Err(Fault::NoTool(_)) => continue,
                // A broken ip6tables must not cost IPv4.
                Err(Fault::Failed { .. }) if family == Family::V6 => continue,
                Err(fault) => return Err(fault),
            };
        }
        // The listing may show a change that is later undone, so then no glance must match.
        let (after, steady) = (self.activity(backend), |a: u64, b| if a == b { a } else { !a });
        let activity = Activity {
            any: steady(activity.any, after.any),
            telling: steady(activity.telling, after.telling),
        };
        Ok(Survey { traces, activity, ..surroundings })
    }

    async fn probe(&self, tables: Tables, scope: ProbeScope) -> Result<Probe, Fault> {
        probe::run(&*self.0, tables, scope).await
    }

    fn glance(&self, idle: Option<Backend>) -> Glance {
        Glance {
            activity: idle.map(|backend| self.activity(backend)).unwrap_or_default(),
            ..self.0.glance()
        }
    }
}

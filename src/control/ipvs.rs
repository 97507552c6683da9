//! Decides when to prune what kube-proxy's IPVS mode has left behind in one family. What a Service
//! still serves stays, so pruning is repeated after each change until the link has gone.

use std::io;

use log::Level;
use model::net::Family;
use model::settings::Settings;
use model::{Cluster, IpvsFilter, NodeConfig};

use crate::job::{Backoff, Job};
use crate::problems::{Problem, Reason};
use crate::step::Step;
use crate::{HostAction, timers};

#[derive(Default)]
pub(crate) struct IpvsPruning {
    job: Job<String>,
    /// The cluster's revision at the last run; `None` if another run is needed in any case.
    pruned_for: Option<u64>,
}

impl IpvsPruning {
    /// Call when the host's addresses or the Node have changed.
    pub fn invalidate(&mut self) {
        self.pruned_for = None;
    }

    /// Call only while there are leftovers, and we may remove them.
    pub fn advance(
        &mut self,
        cluster: &Cluster,
        node_config: &NodeConfig,
        settings: &Settings,
        step: &mut Step,
    ) {
        if self.pruned_for != Some(cluster.revision()) && self.job.start(step) {
            self.pruned_for = Some(cluster.revision());
            let filter = Box::new(IpvsFilter::new(cluster, node_config, &settings.ipvs_excluded));
            step.act(HostAction::PruneIpvs(node_config.family, filter));
        }
    }

    pub fn pruned(&mut self, outcome: io::Result<Option<String>>, step: &mut Step) {
        match outcome {
            Ok(removed) => {
                removed.into_iter().for_each(|description| step.log(Level::Info, description));
                self.job.succeed(step.now);
                // A run goes through all Services, so under churn one a second is enough.
                self.job.wait_until(step.now + timers::POLL_EVERY);
            }
            Err(error) => {
                self.pruned_for = None;
                self.job.fail(error.to_string(), Backoff::Patient, step.now);
            }
        }
    }

    pub fn problem(&self, family: Family) -> Option<Problem> {
        let what = format!(
            "cannot remove what kube-proxy's IPVS mode has left for {family}, so a deleted Service may still answer"
        );
        let subject = format!("removing {family} IPVS leftovers");
        Some(self.job.failure()?.problem(Reason::ProxyLeftovers, &subject, &what))
    }
}

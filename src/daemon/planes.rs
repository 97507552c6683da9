//! Carries out control's actions on the firewall. The simulator runs this same code.

use std::rc::Rc;

use control::{Event, FirewallAction};
use model::firewall::{Description, Drift};
use model::net::{Family, PerFamily};
use model::{Cluster, PortPlan};

use super::Jobs;
use crate::dataplane::{DataPlane, Firewall};

pub struct Planes<F: Firewall> {
    firewall: Rc<F>,
    open: PerFamily<Option<Rc<F::Plane>>>,
    pub jobs: Jobs,
}

impl<F: Firewall + 'static> Planes<F> {
    pub fn new(firewall: F) -> Planes<F> {
        Planes { firewall: firewall.into(), open: PerFamily([None, None]), jobs: Jobs::default() }
    }

    pub fn describe(&self) -> Description {
        self.open[Family::V4].as_ref().map(|plane| plane.describe()).unwrap_or_default()
    }

    /// Cancels all jobs. The rules stay in the kernel and keep working.
    pub fn close(&mut self) {
        self.jobs = Jobs::default();
        self.open.0.iter_mut().filter_map(Option::take).for_each(|plane| plane.leave());
    }

    /// Returns the action's result if it is ready at once. Otherwise a job delivers it later.
    pub fn perform(&mut self, action: FirewallAction, cluster: &Cluster) -> Option<Event> {
        let firewall = self.firewall.clone();
        match action {
            FirewallAction::Poll { except, mode } => {
                let drift =
                    |family| self.open[family].as_ref().map_or(Drift::None, |it| it.drift());
                return Some(Event::Polled(firewall.poll(except, mode), PerFamily::new(drift)));
            }
            FirewallAction::AwaitChange => self.jobs.add(async move {
                firewall.foreign_change().await;
                Event::NativeTableChanged
            }),
            FirewallAction::Scan(engine, mode) => self.jobs.add(async move {
                let outcome = firewall.scan(engine, mode).await;
                Event::Scanned(engine, outcome)
            }),
            FirewallAction::Probe(store, scope) => self.jobs.add(async move {
                let outcome = firewall.probe(store, scope).await;
                Event::Probed(store, outcome)
            }),
            FirewallAction::Open(store) => {
                self.open[store.family] = Some(firewall.open(store).into())
            }
            FirewallAction::Commit(request, services) => {
                let (context, family) = (&request.context, request.context.node_config.family);
                let plane = self.open[family].clone()?;
                for name in services {
                    let ports = PortPlan::all(cluster, &name, &context.node_config);
                    plane.stage(&request, &name, &ports);
                }
                self.jobs
                    .add(async move { Event::Committed(family, plane.commit(*request).await) });
            }
            FirewallAction::Audit(family) => {
                let plane = self.open[family].clone()?;
                self.jobs.add(async move { Event::Audited(family, plane.audit().await) });
            }
            FirewallAction::Remove(store, removal) => self.jobs.add(async move {
                let outcome = firewall.remove(store, removal).await;
                Event::Removed(store, outcome)
            }),
            FirewallAction::Reset => self.close(),
        }
        None
    }
}

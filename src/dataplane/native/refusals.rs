//! Keeps track of the Services that the kernel refuses, and of how far each has been reduced.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;

use model::firewall::{Context, Fault, Refusal, Rejection};
use model::objects::Name;
use model::{Effects, PortPlan, Reduction, SavedPlans, Sort};
use rules::nftables::{TablePlanner, Task};

#[derive(Default)]
pub(super) struct Refusals {
    /// As of the last commit that succeeded.
    refused: HashMap<Name, Refusal>,
    /// The Services that the running commit may have to reduce.
    staged: HashMap<Name, Staged>,
}

struct Staged {
    plans: SavedPlans,
    /// The endpoints that the kernel held when it first refused the Service in this commit.
    installed: HashSet<SocketAddr>,
    refusal: Option<Refusal>,
}

impl Refusals {
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.refused.keys()
    }

    /// While bisecting, any Service may turn out to be refused.
    pub fn stage(&mut self, service: &Name, ports: &[PortPlan], is_bisecting: bool) {
        if is_bisecting || self.refused.contains_key(service) {
            let (plans, installed) = (SavedPlans::of(ports), HashSet::new());
            self.staged.insert(service.clone(), Staged { plans, installed, refusal: None });
        }
    }

    /// The first task that writes a Service that has been refused, and that this commit can reduce.
    pub fn first_in(&self, tasks: &[Task]) -> Option<usize> {
        let is_refused = |task: &Task| {
            let Task::Service(name, _) = task else { return false };
            let staged = self.staged.get(name);
            staged.is_some_and(|it| it.refusal.is_some() || self.refused.contains_key(name))
        };
        if self.staged.is_empty() { None } else { tasks.iter().position(is_refused) }
    }

    /// Gives the planner the next reduction of a Service, and returns its effects. If there is
    /// none, the rejection is returned as a fault.
    pub fn reduce(
        &mut self,
        service: &Name,
        rejection: Rejection,
        context: &Context,
        planner: &mut TablePlanner,
    ) -> Result<Effects, Fault> {
        let Some(Staged { plans, installed, refusal }) = self.staged.get_mut(service) else {
            return Err(Fault::Rejected(rejection));
        };
        let refusal = refusal.get_or_insert_with(|| {
            *installed = planner.installed_endpoints(service);
            let place = rejection.place.as_deref().unwrap_or("its rules");
            let why = format!("{place}: {}", rejection.said);
            Refusal { service: service.clone(), why, reduction: Reduction::NONE }
        });
        let reductions = plans.reductions(installed).into_iter();
        let next = reductions.skip_while(|it| *it != refusal.reduction).nth(1);
        refusal.reduction = next.ok_or(Fault::Rejected(rejection))?;
        let plan = |ports: &[PortPlan]| planner.set(context, service, ports);
        Ok(plans.reduce(refusal.reduction, installed, &context.node_config, plan).1)
    }

    /// Returns all Services that are refused now.
    pub fn end_commit(&mut self, has_succeeded: bool) -> Vec<Refusal> {
        for (name, staged) in std::mem::take(&mut self.staged).into_iter().filter(|_| has_succeeded)
        {
            match staged.refusal {
                Some(refusal) => self.refused.insert(name, refusal),
                None => self.refused.remove(&name),
            };
        }
        let mut refused = Vec::from_iter(self.refused.values().cloned());
        refused.order_by(|a, b| a.service.cmp(&b.service));
        refused
    }
}

//! Holds endpoints that became unready only because the control plane had lost this site.
//!
//! When a link comes back, the first thing that the node hears is that its pods are not ready. If the
//! link then fails again, that verdict would stand for the whole of the next outage.

use std::sync::Arc;
use std::time::Instant;

use model::failover::Held;
use model::objects::{Endpoint, Readiness, Slice};
use model::{Cluster, Sort};

use super::{Contact, Inputs};
use crate::step::Step;
use crate::timers;

#[derive(Default)]
pub struct Holding {
    /// Sorted.
    pub held: Vec<Held>,
    /// From the loss of the API server until things have settled after its return.
    outage: Option<Outage>,
}

struct Outage {
    /// What we knew when the API server was last lost. The slices are sorted by their Service.
    slices: Vec<Arc<Slice>>,
    held: Vec<Held>,
    readiness: Option<Readiness>,
    node_lists: u32,
    /// Whether our Node's Ready condition has been Unknown, or has changed.
    was_node_lost: bool,
    /// Since the server's return: when the Node's watch opened, and when we saw the Node Ready.
    node_watched_since: Option<Instant>,
    node_ready_since: Option<Instant>,
    has_heard_of_node: bool,
    /// What `held` was last worked out from.
    made_from: Option<(u64, bool)>,
}

/// The state of the link to the API server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Lost,
    UpSince(Instant),
}

impl Holding {
    pub fn of(held: Vec<Held>) -> Holding {
        Holding { held, outage: None }
    }

    /// Call this when the API server is lost, and at a start from the snapshot.
    pub fn lose_server(&mut self, cluster: &Cluster, contact: Contact) {
        let was_node_lost = match &self.outage {
            Some(earlier) => earlier.was_node_lost,
            None => !self.held.is_empty(),
        };
        self.outage = Some(Outage {
            slices: cluster.slices().cloned().collect(),
            held: self.held.clone(),
            readiness: cluster.node().and_then(|node| node.readiness),
            node_lists: contact.node_lists,
            was_node_lost,
            node_watched_since: None,
            node_ready_since: None,
            has_heard_of_node: false,
            made_from: None,
        });
    }

    pub fn holds(&self, service: &str, endpoint: &Endpoint) -> bool {
        is_among(&self.held, service, endpoint)
    }

    /// Returns whether `held` has changed.
    pub fn advance(
        &mut self,
        cluster: &Cluster,
        link: Link,
        inputs: &Inputs,
        step: &mut Step,
    ) -> bool {
        let contact = inputs.contact;
        let Some(outage) = &mut self.outage else { return false };
        let (readiness, now) = (cluster.node().and_then(|node| node.readiness), step.now);
        outage.was_node_lost |=
            readiness.zip(outage.readiness).is_some_and(|(now, then)| now != then)
                || readiness.is_some_and(|it| it.is_ready.is_none());
        let is_node_ready = readiness.is_some_and(|it| it.is_ready == Some(true));
        let keep = |since: &mut Option<Instant>, is_so: bool| {
            *since = is_so.then(|| since.unwrap_or(now));
        };
        keep(&mut outage.node_watched_since, contact.is_node_watched && link != Link::Lost);
        keep(&mut outage.node_ready_since, is_node_ready && link != Link::Lost);
        let mut has_lasted =
            |since: Option<Instant>, time| since.is_some_and(|at| step.is_due(at + time));
        let up_since = if let Link::UpSince(at) = link { Some(at) } else { None };

        // The slices may arrive before the Node, so endpoints are held until that has had its say.
        outage.has_heard_of_node |= contact.node_lists != outage.node_lists
            || has_lasted(outage.node_watched_since, timers::NODE_CATCHES_UP)
            || (contact.is_node_denied && has_lasted(up_since, timers::NODE_CATCHES_UP));
        let is_link_settled = has_lasted(up_since, timers::HOLD_SETTLES);
        let is_node_gone = contact.is_node_denied || cluster.node().is_none_or(|it| it.is_deleted);
        if is_link_settled
            && (!outage.was_node_lost
                || is_node_gone
                || has_lasted(outage.node_ready_since, timers::HOLD_SETTLES))
        {
            self.outage = None;
            return !std::mem::take(&mut self.held).is_empty();
        }
        if outage.has_heard_of_node && !outage.was_node_lost {
            outage.made_from = None;
            return !std::mem::take(&mut self.held).is_empty();
        }
        // Once we have caught up and our Node is Ready, a pod that becomes unready really is.
        let may_begin =
            !has_lasted(up_since, timers::SLICES_CATCH_UP) || !(is_node_ready || is_link_settled);
        let state = Some((cluster.revision(), may_begin));
        if std::mem::replace(&mut outage.made_from, state) == state {
            return false;
        }
        let mut held = outage.given_up(cluster, inputs.node_name);
        held.retain(|one| may_begin || self.held.binary_search(one).is_ok());
        std::mem::replace(&mut self.held, held) != self.held
    }
}

fn is_among(held: &[Held], service: &str, endpoint: &Endpoint) -> bool {
    let wanted = (service, endpoint.ip, endpoint.pod);
    held.binary_search_by(|it| (&*it.service, it.ip, it.pod).cmp(&wanted)).is_ok()
}

fn endpoints(slices: &[Arc<Slice>]) -> impl Iterator<Item = &Endpoint> {
    slices.iter().flat_map(|slice| &slice.groups).flat_map(|group| &group.endpoints)
}

impl Outage {
    /// The endpoints that were usable when the server was lost, and are not ready now.
    fn given_up(&self, cluster: &Cluster, node_name: &str) -> Vec<Held> {
        let mut held = Vec::new();
        for service in cluster.services().map(|service| &service.name) {
            let new = cluster.slices_of(service);
            if endpoints(new).all(|endpoint| endpoint.ready) {
                continue;
            }
            let old = &self.slices[self.slices.partition_point(|it| it.service < *service)..];
            let old = &old[..old.partition_point(|it| it.service == *service)];
            let mut before = Vec::from_iter(endpoints(old).map(|it| (it.ip, it.pod, it.ready)));
            before.order();
            let was = |it: &Endpoint, ready| before.binary_search(&(it.ip, it.pod, ready)).is_ok();
            let was_usable = |it: &Endpoint| was(it, true) || is_among(&self.held, service, it);
            // A standby has been promoted, so the old primary must get nothing more.
            if endpoints(new).any(|it| it.ready && was(it, false) && !was_usable(it)) {
                continue;
            }
            held.extend(endpoints(new).filter(|it| !it.ready && was_usable(it)).filter_map(|it| {
                let is_local = it.node.as_ref()?.eq_ignore_ascii_case(node_name);
                Some(Held { service: service.clone(), ip: it.ip, pod: it.pod, is_local })
            }));
        }
        held.order();
        held.dedup();
        held
    }
}

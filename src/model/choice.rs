//! Which of a port's endpoints get its traffic.

use crate::failover::Symptom;
use crate::objects::{Endpoint, Hints, Name, Policy};
use crate::{Candidate, Locality, NodeConfig};

/// What failover has found about a candidate. With the default for all, the choice is kube-proxy's.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Standing {
    pub symptom: Option<Symptom>,
    pub is_held: bool,
    pub is_reassigned: bool,
    /// The candidate is not at its endpoint's address, but at the new one of that pod.
    pub is_new_address: bool,
}

/// The traffic goes to the first of these groups that is not empty.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Group {
    Hinted,
    Ready,
    Terminating,
    HeldOrMoved,
    // With none alive, a Service keeps what kube-proxy would choose.
    SilentHinted,
    SilentReady,
    SilentTerminating,
}

impl Candidate<'_> {
    pub fn is_chosen(&self, policy: Policy) -> bool {
        self.is_in_set[policy as usize]
    }

    fn is_listed_as_ready(&self) -> bool {
        self.endpoint.ready && !self.standing.is_new_address
    }

    fn group(&self, policy: Policy, is_hinted: bool) -> Option<Group> {
        let Endpoint { ready, serving, terminating, .. } = *self.endpoint;
        let Standing { symptom, is_held, is_reassigned, is_new_address } = self.standing;
        let either = |alive, silent| Some(if symptom.is_none() { alive } else { silent });
        match policy {
            Policy::Local if self.locality != Locality::Local => None,
            _ if is_reassigned => None,
            _ if is_new_address => (ready || is_held).then_some(Group::HeldOrMoved),
            Policy::Cluster if ready && is_hinted => either(Group::Hinted, Group::SilentHinted),
            _ if ready => either(Group::Ready, Group::SilentReady),
            _ if serving && terminating => either(Group::Terminating, Group::SilentTerminating),
            _ => (is_held && symptom.is_none()).then_some(Group::HeldOrMoved),
        }
    }

    /// Why this endpoint gets no traffic under `policy`, or `None` if it gets some.
    pub fn exclusion_reason(&self, policy: Policy) -> Option<&'static str> {
        let Endpoint { ready, serving, terminating, .. } = *self.endpoint;
        let Standing { symptom, is_held, is_reassigned, is_new_address } = self.standing;
        Some(match (symptom, ready, terminating) {
            _ if self.is_chosen(policy) => return None,
            _ if policy == Policy::Local && self.locality != Locality::Local => "not on this node",
            _ if is_reassigned => "another pod has its address",
            (Some(symptom), ..) => symptom.describe(),
            _ if is_held || is_new_address => "in reserve, while others answer",
            (_, true, _) => "its hints name another node or zone",
            (_, false, true) if serving => "terminating, and others are ready",
            (_, false, true) => "terminating",
            (_, false, false) => "not ready",
        })
    }
}

pub(super) fn choose(candidates: &mut [Candidate], node_config: &NodeConfig) {
    /// Where an endpoint keeps one kind of hint, and the name that stands for us there.
    type Hint<'a> = (fn(&Hints) -> &[Name], Option<&'a Name>);
    fn names<'a>((of, _): Hint, candidate: &Candidate<'a>) -> &'a [Name] {
        candidate.endpoint.hints.as_deref().map_or(&[], of)
    }
    let names_us =
        |hint: Hint, it: &Candidate| hint.1.is_some_and(|us| names(hint, it).contains(us));
    let ready = || candidates.iter().filter(|candidate| candidate.is_listed_as_ready());
    // Node or zone hints count only if every ready endpoint has them, and one of them names us.
    let kinds: [Hint; 2] = [
        (|h| &h.nodes, node_config.follows_node_hints.then_some(&node_config.node_name)),
        (|h| &h.zones, node_config.zone.as_ref()),
    ];
    let hint = kinds.into_iter().find(|hint| {
        ready().all(|it| !names(*hint, it).is_empty()) && ready().any(|it| names_us(*hint, it))
    });

    for policy in [Policy::Cluster, Policy::Local] {
        let group = |it: &Candidate| it.group(policy, hint.is_some_and(|hint| names_us(hint, it)));
        let first = candidates.iter().filter_map(group).min();
        for candidate in &mut *candidates {
            candidate.is_in_set[policy as usize] = first.is_some() && group(candidate) == first;
        }
    }
}

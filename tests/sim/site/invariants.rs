//! Invariant 10: failover rescues clients, and does no harm. It is judged from the fake kernel's rules.

use std::net::SocketAddr;
use std::time::Instant;

use super::{Kind, PORT, Path, Pod, SERVICES, Site};
use crate::World;
use crate::time::{millis, seconds};

impl Site {
    fn is_in_rules(&self, pod: &Pod) -> bool {
        self.rules[pod.service].contains(&SocketAddr::new(pod.ip, PORT))
    }

    fn is_allowed(pod: &Pod) -> bool {
        SERVICES[pod.service].1 != Kind::Local || pod.node == 0
    }

    /// Whether another pod of its Service has been able to serve for so long that it must be in use.
    fn has_successor(&self, pod: &Pod, now: Instant) -> bool {
        let mut others =
            self.pods.iter().filter(|it| it.service == pod.service && Site::is_allowed(it));
        others.any(|it| {
            it.listed == (it.ip, true) && it.failed_at.is_none_or(|at| now - at > seconds(10))
        })
    }

    pub(super) fn check(&mut self, world: &World) {
        let now = world.clock.now();
        for index in 0..self.pods.len() {
            let (is_failing, pod) = (!self.can_serve(&self.pods[index]), &mut self.pods[index]);
            pod.failed_at = is_failing.then_some(now).or(pod.failed_at);
            pod.failing_since = is_failing.then(|| pod.failing_since.unwrap_or(now));
        }
        // A new process must find out again who is dead, and a client of before does not tell it.
        if now - self.started_at < seconds(5) {
            self.network.waiting.clear();
        }
        let mut waiting = std::mem::take(&mut self.network.waiting);
        waiting.retain(|(_, index)| {
            let pod = &self.pods[*index];
            pod.failing_since.is_some() && pod.has_answered_a_probe && self.has_successor(pod, now)
        });
        if let Some((_, index)) = waiting.iter().find(|(began, _)| now - *began > millis(2900)) {
            world.violate(format!(
                "10: a client has waited three seconds for {}",
                self.pods[*index]
            ));
        }
        self.network.waiting = waiting;
        for pod in &self.pods {
            if let Some(fault) = self.fault_in(pod, now) {
                world.violate(format!(
                    "10: {fault}: {pod}; the rules have {:?}",
                    self.rules[pod.service]
                ));
            }
        }
        if let Some((ip, _)) = self.stranger.filter(|(_, since)| now - *since > millis(1500))
            && self.rules.iter().flatten().any(|address| address.ip() == ip)
        {
            world.violate(format!("10: the stranger at {ip} gets traffic"));
        }
    }

    fn fault_in(&self, pod: &Pod, now: Instant) -> Option<&'static str> {
        let (is_used, kind) = (self.is_in_rules(pod), SERVICES[pod.service].1);
        let has_lasted = |since: Instant, time| now - since.max(self.started_at) > seconds(time);
        let is_steady = pod.failed_at.is_none_or(|at| now - at > seconds(10));
        // A watch is reopened within three seconds, and the Node's has a second to catch up.
        let has_heard = self.link_up_since.is_some_and(|since| has_lasted(since, 5))
            && has_lasted(pod.listed_at, 1);
        let is_dead_for = |time| pod.failing_since.is_some_and(|since| has_lasted(since, time));
        let is_alone = SERVICES[pod.service].2.len() == 1;
        Some(match pod.listed {
            _ if !Site::is_allowed(pod) && is_used => "a Local policy leaks to another node",
            _ if !Site::is_allowed(pod) => return None,
            _ if pod.is_given_up && pod.node == 0 && !is_used => "a pod was lost with the link",
            _ if pod.is_given_up => return None,
            (_, false) if has_heard && is_used => {
                "a pod that failed its readiness probe gets traffic"
            }
            (_, false) => return None,
            (ip, _) if ip != pod.ip && is_alone && !is_used && has_lasted(pod.listed_at, 5) => {
                "a pod is not served at its new address"
            }
            (ip, _) if ip != pod.ip => return None,
            _ if pod.listed_at + seconds(6) > now => return None,
            _ if is_steady && !is_used => "a pod that answers is left out",
            _ if self.rules[pod.service].is_empty() => "a Service has lost its last endpoint",
            _ if !is_used || !self.has_successor(pod, now) || !self.has_clients => return None,
            _ if kind == Kind::Idle && self.paths[pod.node] != Path::Good && is_dead_for(8) => {
                "a dead node's idle pod has not been checked"
            }
            _ if pod.has_answered_a_probe && kind != Kind::Idle && is_dead_for(8) => {
                "a dead pod gets traffic"
            }
            _ => return None,
        })
    }
}

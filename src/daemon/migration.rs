//! Watches the backend that we do not use: follows the host if it moves there, and clears stale
//! proxy rules out of it.

use std::time::{Duration, Instant};

use crate::config::Backend;
use crate::dataplane::iptables::evidence::{Evidence, Grounds};
use crate::dataplane::iptables::fingerprint::Sentinel;
use crate::dataplane::iptables::rules::reconcile;
use crate::dataplane::iptables::tool::Error;
use crate::dataplane::iptables::toolbox::Toolbox;
use crate::net::Family;

/// Evidence must point the other way for this long; a firewall reload passes sooner.
const CONFIRMATION: Duration = Duration::from_secs(3);
/// After a move, or a failed attempt at one, we stay at least this long.
const SETTLING: Duration = Duration::from_secs(20);

pub struct Migration {
    idle: Backend,
    sentinel: Sentinel,
    list_at: Instant,
    /// Whether kubelet has been seen on our backend. Then only kubelet can draw us away.
    kubelet_was_here: bool,
    /// Whether the idle backend has had kubelet's hint ever since we chose the other. Such a hint
    /// is a leftover, and must not win while a flush has the live one away.
    idle_hint_is_stale: bool,
    drawn_since: Option<Instant>,
    stay_until: Instant,
}

impl Migration {
    pub fn new(ours: Backend, evidence: &Evidence, has_just_moved: bool) -> Migration {
        let (idle, now) = (ours.other(), Instant::now());
        let stay_until = if has_just_moved { now + SETTLING } else { now };
        // It may have changed since the evidence was gathered.
        let mut sentinel = Sentinel::new(idle);
        sentinel.disturbed.0.fill(true);
        Migration {
            idle,
            sentinel,
            idle_hint_is_stale: evidence.has(idle, |traces| traces.kubelet),
            list_at: now,
            kubelet_was_here: false,
            drawn_since: None,
            stay_until,
        }
    }

    /// Lists the idle backend again if it has changed. True if kube-proxy has appeared there.
    pub async fn observe(&mut self, toolbox: &Toolbox, evidence: &mut Evidence) -> bool {
        let had_kube_proxy = evidence.has(self.idle, |traces| traces.kube_proxy_rules);
        evidence.note_sole_nat();
        self.sentinel.look();
        let started = Instant::now();
        if started >= self.list_at && self.sentinel.disturbed.0.contains(&true) {
            for family in Family::BOTH {
                self.sentinel.forget(family);
                evidence.refresh(toolbox, self.idle, family).await;
            }
            self.list_at = started + started.elapsed() * 50;
        }
        !had_kube_proxy && evidence.has(self.idle, |traces| traces.kube_proxy_rules)
    }

    /// The reason to move now, if there is one.
    pub fn is_due(&mut self, evidence: &Evidence) -> Option<Grounds> {
        let ours = self.idle.other();
        self.kubelet_was_here |= evidence.has(ours, |traces| traces.kubelet);
        self.idle_hint_is_stale &= evidence.has(self.idle, |traces| traces.kubelet);
        let rules = |backend| evidence.count(backend, |traces| traces.foreign_rules);
        let (favourite, reason) = evidence.favourite();
        let is_drawn = favourite == self.idle
            && match reason {
                Grounds::Kubelet => !self.idle_hint_is_stale,
                // A margin, so that counts that cross back and forth do not toss us about.
                Grounds::ForeignRules => {
                    let kubelet_allows = !self.kubelet_was_here
                        || Backend::BOTH
                            .into_iter()
                            .all(|backend| evidence.has(backend, |t| t.kubelet));
                    kubelet_allows && rules(self.idle) > 2 * rules(ours) + 2
                }
                _ => false,
            };
        self.drawn_since = is_drawn.then(|| self.drawn_since.unwrap_or_else(Instant::now));
        if self.drawn_since?.elapsed() < CONFIRMATION || Instant::now() < self.stay_until {
            return None;
        }
        self.stay_until = Instant::now() + SETTLING;
        Some(reason)
    }

    /// Removes a proxy's rules from the idle backend. Call it only once ours are in force.
    pub async fn clear(
        &self,
        toolbox: &Toolbox,
        evidence: &mut Evidence,
        family: Family,
        with_guard: bool,
    ) -> Result<(), Error> {
        let traces = &mut evidence.traces[self.idle as usize][family];
        let Some(tool) = toolbox.get(self.idle, family).filter(|_| traces.proxy_rules) else {
            return Ok(());
        };
        let edits = reconcile::removal(&tool.list().await?, with_guard);
        if !edits.is_empty() {
            tool.apply(&edits).await?;
            log::info!("removed stale {family} proxy rules from the {} backend", self.idle);
        }
        (traces.proxy_rules, traces.kube_proxy_rules) = (false, false);
        Ok(())
    }
}

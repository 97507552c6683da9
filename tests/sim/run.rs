//! One node's life: a few storms of faults, after each of which it must converge and come to rest.

use std::rc::Rc;
use std::time::Duration;

use control::OtherProxy;

use crate::checker::CONVERGENCE;
use crate::faults::{self, Mishap};
use crate::kube_proxy::METRICS_PORT;
use crate::proxy::Proxy;
use crate::time::{millis, seconds};
use crate::watcher::PING_AFTER;
use crate::world::World;

pub struct Run {
    pub world: Rc<World>,
    pub proxy: Proxy,
    pub mishaps: usize,
}

impl Run {
    pub fn start(world: &Rc<World>) -> Run {
        Run { proxy: Proxy::start(world), world: world.clone(), mishaps: 0 }
    }

    pub fn play(seed: u64, keeps_timeline: bool) -> Run {
        let world = World::new(seed, None, keeps_timeline);
        let mut run = Run::start(&world);
        let rarity = 2 + world.below(6);
        let mix: Vec<Mishap> =
            faults::ALL.into_iter().filter(|_| world.below(rarity) == 0).collect();
        // Half of the nodes boot into their first storm.
        run.pass(seconds(10 * world.below(2)));
        for _ in 0..4 {
            if world.violation.borrow().is_some() {
                break;
            }
            run.storm(&mix);
            run.converge();
            run.rest();
        }
        run
    }

    pub fn pass(&mut self, time: Duration) {
        let (world, until) = (&self.world, self.world.clock.now() + time);
        while world.violation.borrow().is_none() {
            if world.is_proxy_doomed.take() {
                self.proxy = Proxy::start(world);
            }
            world.go_on();
            self.proxy.go_on();
            if world.clock.has_come(until) {
                return;
            }
            world.clock.jump_to_next_alarm();
        }
    }

    /// What the node has cost so far: processes, and requests to the API server.
    fn costs(&self) -> [usize; 2] {
        let netfilter = self.world.netfilter.borrow();
        [netfilter.forks + netfilter.listings, self.world.server.borrow().requests]
    }

    fn storm(&mut self, mix: &[Mishap]) {
        let world = self.world.clone();
        // Now and then faults last long enough for every backoff to reach its limit.
        let length = 5 + world.below(if world.below(16) == 0 { 2400 } else { 175 });
        let (ends, before) = (world.clock.now() + seconds(length), self.costs());
        let (pace, mut changes) = (length * [10, 50, 200][world.below(3)], 0);
        world.backup.replace(world.server.borrow().clone());
        while world.clock.now() < ends && world.violation.borrow().is_none() {
            if mix.is_empty() || world.below(3) > 0 {
                world.server.borrow_mut().change_one(&world);
            } else {
                world.befall(mix[world.below(mix.len())], ends);
                self.mishaps += 1;
            }
            changes += 1;
            self.pass(millis(1 + world.below(pace)).min(ends - world.clock.now()));
        }
        // Invariant 6: each change may cost a probe or a search by halving, but time alone little.
        let [processes, requests] = [0, 1].map(|kind| self.costs()[kind] - before[kind]);
        if processes > 100 + 40 * changes + 15 * length || requests > 20 + 15 * changes + 4 * length
        {
            world.violate(format!("6: {length} s with {changes} changes took {processes} processes and {requests} requests"));
        }
    }

    pub fn converge(&mut self) {
        let world = self.world.clone();
        if world.violation.borrow().is_some() {
            return;
        }
        world.clock.tell("world", || "all faults are over".into());
        if std::mem::take(&mut world.checker.borrow_mut().is_restart_hidden) {
            self.pass(PING_AFTER);
        }
        // Work that has failed for over three minutes is retried less often, up to every 30 s.
        let longest = std::mem::take(&mut world.checker.borrow_mut().longest_trouble);
        let stood_by = self.proxy.control.other_proxy() == Some(OtherProxy::Rules);
        self.pass(CONVERGENCE + (longest / 60).min(seconds(30)).saturating_sub(seconds(3)));
        self.outlast_kube_proxys_rules(stood_by);
        let hidden_damage_at = world.checker.borrow_mut().hidden_damage_at.take();
        if hidden_damage_at.is_some() {
            self.pass(world.settings.sync_period.saturating_sub(CONVERGENCE));
        }
        world.check_convergence(&self.proxy.control);
    }

    /// Rules of kube-proxy that have just appeared start a conflict check, and those that kept coming
    /// back a standby. The checker bounds the standby, and the check must end here.
    fn outlast_kube_proxys_rules(&mut self, stood_by: bool) {
        let world = self.world.clone();
        let Some((_, wrote_at)) = world.checker.borrow().kube_proxy_writes else { return };
        let mut has_waited = stood_by || world.clock.now() - wrote_at < seconds(10);
        while self.proxy.control.other_proxy() == Some(OtherProxy::Rules)
            && world.violation.borrow().is_none()
        {
            self.pass(seconds(1));
            has_waited = true;
        }
        let is_checking = world.our_ports.borrow().iter().all(|held| held.port() != METRICS_PORT);
        if is_checking || has_waited {
            self.pass(seconds(if is_checking { 7 + 2 } else { 4 }));
        }
    }

    /// Invariant 6. The snapshot and the first probes for what is missing may still follow.
    pub fn rest(&mut self) {
        let world = self.world.clone();
        self.pass(seconds(70));
        let counts = || {
            let (checker, netfilter) = (world.checker.borrow(), world.netfilter.borrow());
            [checker.commits, checker.snapshot_writes, checker.probes, netfilter.listings]
        };
        let (before, length) = (counts(), seconds(60 + world.below(1200)));
        self.pass(length);
        let [commits, snapshots, probes, listings] =
            [0, 1, 2, 3].map(|kind| counts()[kind] - before[kind]);
        let has_gaps = !world.board.missing.is_empty() || !world.board.without_nat.is_empty();
        world.check_problems_at_rest(&self.proxy.control);
        // The choice of engine and both families may probe, at intervals that double from over a minute.
        let most_probes = if has_gaps { 3 * 5 } else { 0 };
        let audits =
            2 * (2 + length.as_secs() * 11 / 10 / world.settings.sync_period.as_secs()) as usize;
        if commits + snapshots > 0 || probes > most_probes || listings > audits + 2 * probes {
            world.violate(format!(
                "6: {length:?} at rest took {commits} commits, {snapshots} snapshots, {probes} probes and {listings} listings"
            ));
        }
    }
}

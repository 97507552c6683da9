//! What goes wrong at the site, one thing after another. The seed draws the episodes, whether the API
//! server is away meanwhile, and whether the proxy is killed.

use std::cell::RefMut;
use std::rc::Rc;
use std::time::Duration;

use lab::Mode;
use model::net::Family;
use model::objects::{Node, Object, Readiness};

use super::{Condition, Kind, NODES, Path, SERVICES, Site, pod_ip};
use crate::faults::Trouble;
use crate::run::Run;
use crate::time::{millis, seconds};
use crate::world::{Board, World};

type Episode = fn(&mut Run);

const EPISODES: [(&str, Episode); 11] = [
    ("a node dies", |run| run.lose_path(Path::Dead)),
    ("a route is withdrawn", |run| run.lose_path(Path::NoRoute)),
    ("a path is slow and lossy", |run| run.lose_path(Path::Slow)),
    ("a path flaps", Run::flap),
    ("a pod falls ill", Run::fall_ill),
    ("a new policy hides a pod from this node", Run::hide_pod),
    ("a pod fails its readiness probe", Run::fail_readiness),
    ("this node is cut off", Run::cut_off),
    ("the link returns for a moment", Run::return_briefly),
    ("a pod gets a new address", Run::move_pod),
    ("all is quiet", Run::be_quiet),
];

pub fn play(seed: u64, keeps_timeline: bool) -> Rc<World> {
    let mode = [Mode::Iptables, Mode::Nftables][seed as usize % 2];
    let world = World::new(seed, Some(Board::plain(mode)), keeps_timeline);
    let site = Site::new(Family::BOTH[seed as usize / 2 % 2], world.clock.now());
    site.publish(&world);
    world.site.replace(Some(site));
    let mut run = Run::start(&world);
    run.set_node_ready(Some(true));
    run.live(seconds(10));
    for _ in 0..8 {
        let (name, episode) = EPISODES[world.below(EPISODES.len())];
        if world.violation.borrow().is_none() {
            world.clock.tell("world", || name.into());
            episode(&mut run);
            run.live(seconds(12));
        }
    }
    world
}

impl Run {
    fn site(&self) -> RefMut<'_, Site> {
        RefMut::map(self.world.site.borrow_mut(), |site| site.as_mut().expect("a site"))
    }

    /// Lets time pass, with clients and under the invariants.
    fn live(&mut self, time: Duration) {
        let world = self.world.clone();
        for _ in (0..time.as_millis() / 100).take_while(|_| world.violation.borrow().is_none()) {
            let (mut site, now) = (self.site(), world.clock.now());
            let is_away = world.has(Trouble::ServerAway) || world.has(Trouble::LinkCut);
            site.link_up_since = (!is_away).then(|| site.link_up_since.unwrap_or(now));
            site.announce_routes(now);
            site.send_flows(&world);
            site.check(&world);
            drop(site);
            self.pass(millis(100));
        }
    }

    fn lose_server(&self, trouble: Trouble, time: Duration) {
        self.world.begin(trouble, self.world.clock.now() + time);
    }

    /// The same as `live`, and halfway the proxy may be killed.
    fn live_dangerously(&mut self, time: Duration) {
        self.live(time / 2);
        self.world.is_proxy_doomed.set(self.world.below(3) == 0);
        self.live(time / 2);
    }

    /// With the API server there, a fault ends before the control plane would report it.
    fn last_a_while(&mut self) {
        let is_server_away = self.world.below(2) == 0;
        let time = seconds(14 + self.world.below(if is_server_away { 150 } else { 26 }));
        if is_server_away {
            self.lose_server(Trouble::ServerAway, time);
        }
        self.live_dangerously(time);
    }

    fn lose_path(&mut self, path: Path) {
        let node = 1 + self.world.below(NODES.len() - 1);
        self.site().paths[node] = path;
        self.last_a_while();
        self.site().paths[node] = Path::Good;
    }

    fn flap(&mut self) {
        let (node, before) = (1 + self.world.below(NODES.len() - 1), self.site().rule_changes);
        for _ in 0..5 {
            for (path, least) in [(Path::Dead, 2500), (Path::Good, 500)] {
                self.site().paths[node] = path;
                self.live(millis(least + self.world.below(3000)));
            }
        }
        let changes =
            self.site().rule_changes.iter().zip(before).map(|(now, then)| now - then).max();
        if changes > Some(1) {
            self.world.violate(format!(
                "10: a flapping path changed a Service's rules {changes:?} times"
            ));
        }
    }

    fn draw_pod(&self, is_meant: impl Fn(&super::Pod) -> bool) -> usize {
        let site = self.site();
        let meant =
            Vec::from_iter((0..site.pods.len()).filter(|index| is_meant(&site.pods[*index])));
        meant[self.world.below(meant.len())]
    }

    fn fall_ill(&mut self) {
        let index = self.draw_pod(|pod| SERVICES[pod.service].1 != Kind::OneWayUdp);
        let illnesses = [Condition::Dead, Condition::PortClosed, Condition::BacklogFull];
        self.site().pods[index].condition = illnesses[self.world.below(3)];
        self.last_a_while();
        self.site().pods[index].condition = Condition::Working;
    }

    /// No client of its own gets through at first, so only the retry with real traffic can tell.
    fn hide_pod(&mut self) {
        let index = self.draw_pod(|pod| pod.node != 0 && SERVICES[pod.service].1 == Kind::Plain);
        self.site().pods[index].condition = Condition::Dead;
        self.live(seconds(5));
        let mut site = self.site();
        site.pods[index].condition = Condition::Guarded;
        site.pods[index].failed_at = Some(self.world.clock.now() + seconds(50));
        drop(site);
        self.live(seconds(90));
        self.site().pods[index].condition = Condition::Working;
        // Its flows lead to a probe again within 30 s.
        self.live(seconds(25));
    }

    /// Lists the pods of `indexes` at their real addresses.
    fn list(&self, indexes: impl IntoIterator<Item = usize>, is_ready: bool) {
        let mut site = self.site();
        for index in indexes {
            let pod = &mut site.pods[index];
            (pod.listed, pod.listed_at) = ((pod.ip, is_ready), self.world.clock.now());
        }
        site.publish(&self.world);
    }

    fn set_node_ready(&self, is_ready: Option<bool>) {
        let mut server = self.world.server.borrow_mut();
        let readiness = Some(Readiness { is_ready, since: self.world.clock.elapsed().as_secs() });
        let node = Node { readiness, ..server.cluster().node().expect("a Node").clone() };
        server.apply(Object::Node(node.into()));
    }

    fn fail_readiness(&mut self) {
        let index = self.draw_pod(|_| true);
        if self.world.below(2) == 0 {
            self.lose_server(Trouble::ServerAway, seconds(20));
            self.live(seconds(19));
        }
        self.list([index], false);
        self.live(seconds(15));
        self.list([index], true);
    }

    fn cut_off_for(&mut self, time: Duration) {
        self.site().paths[1..].fill(Path::Dead);
        self.lose_server(Trouble::LinkCut, time);
    }

    fn cut_off(&mut self) {
        let time = seconds(30 + self.world.below(300));
        self.cut_off_for(time);
        self.live_dangerously(time);
        self.site().paths.fill(Path::Good);
    }

    fn return_briefly(&mut self) {
        let all = 0..self.site().pods.len();
        self.cut_off_for(seconds(70));
        self.live(seconds(45));
        self.set_node_ready(None);
        self.site().pods.iter_mut().for_each(|pod| pod.is_given_up = true);
        self.list(all.clone(), false);
        self.live(seconds(25));
        for _ in 0..1 + self.world.below(2) {
            self.site().paths.fill(Path::Good);
            self.live(millis(500 + self.world.below(6000)));
            self.cut_off_for(seconds(70));
            self.live_dangerously(seconds(70));
        }
        self.site().paths.fill(Path::Good);
        self.set_node_ready(Some(true));
        self.live(seconds(5));
        // One pod may have really failed meanwhile. Its hold must end.
        let failed = (self.world.below(2) == 0).then(|| self.draw_pod(|_| true));
        self.list(all.filter(|index| Some(*index) != failed), true);
        if let Some(index) = failed {
            let pod = &mut self.site().pods[index];
            (pod.listed_at, pod.is_given_up) = (self.world.clock.now() + seconds(60), false);
        }
        self.live(seconds(6));
        self.site().pods.iter_mut().for_each(|pod| pod.is_given_up = false);
        self.live(seconds(if failed.is_some() { 60 } else { 0 }));
        self.list(failed, true);
    }

    fn move_pod(&mut self) {
        let index = self.draw_pod(|pod| pod.node == 0);
        self.lose_server([Trouble::ServerAway, Trouble::LinkCut][self.world.below(2)], seconds(40));
        self.live(seconds(1 + self.world.below(10)));
        let (mut site, now) = (self.site(), self.world.clock.now());
        let mut free = (100..250).map(|host| pod_ip(site.family, 0, host));
        let new = free.find(|ip| site.pods.iter().all(|pod| pod.ip != *ip)).expect("an address");
        let old = std::mem::replace(&mut site.pods[index].ip, new);
        (site.pods[index].listed_at, site.pods[index].has_answered_a_probe) = (now, false);
        site.stranger = (self.world.below(2) == 0).then_some((old, now));
        drop(site);
        self.live_dangerously(seconds(45));
        self.list([index], true);
        self.live(seconds(6));
        self.site().stranger = None;
    }

    fn be_quiet(&mut self) {
        self.site().has_clients = false;
        self.live(seconds(4));
        let before = self.site().network.rounds;
        self.live(seconds(60));
        if self.site().network.rounds != before {
            self.world.violate("10: probes were sent at rest");
        }
        self.site().has_clients = true;
    }
}

//! Scripted cases: coincidences that random storms draw too rarely, and things that must not
//! happen however long one waits. The checker's invariants hold throughout each of them.

use std::rc::Rc;
use std::time::Duration;

use control::{OtherProxy, Reason};
use lab::Mode;
use model::firewall::{Engine, Store};
use model::net::Family::{self, V4, V6};
use model::objects::Kind;
use model::settings::Backend::{self, Legacy, Nft};

use crate::api::STEADY;
use crate::faults::{Mishap, Trouble};
use crate::kernel::Place;
use crate::kube_proxy::{self, KubeProxy, Setup};
use crate::run::Run;
use crate::time::{millis, seconds};
use crate::world::{Board, World};

/// Each case is played with this many seeds, which draw the delays and the objects.
const SEEDS: u64 = 12;

macro_rules! cases {
    ($($case:ident on $mode:ident),* $(,)?) => {
        const CASES: &[(&str, Mode, fn(&mut Run))] = &[$((stringify!($case), Mode::$mode, $case)),*];
    };
}

cases![
    ipv6_is_refused_for_a_moment_during_a_move on Iptables,
    old_ipv6_rules_go_when_the_new_backend_keeps_refusing_ipv6 on Iptables,
    the_hint_changes_backend_four_times_around_a_start on Iptables,
    a_leftover_hint_does_not_draw_us_away on Iptables,
    a_hint_that_is_away_for_a_second_does_not_move_us on Iptables,
    lost_adopted_rules_fail_health_while_commits_fail on Nftables,
    a_fault_that_ends_between_two_probes_does_not_cost_native_rules on Nftables,
    a_start_among_failing_restores_stays_on_its_backend on Iptables,
    a_firewall_that_appears_moves_us_off_native_rules on Nftables,
    a_firewall_that_we_cannot_pass_is_reported_without_a_break on WithoutIptables,
    the_table_of_a_stopped_kube_proxy_goes on Iptables,
    our_frozen_rules_go_after_a_restart_into_standby on Nftables,
    our_ipv6_rules_go_beside_an_ipv4_only_kube_proxy on Iptables,
    ipv4_rules_that_we_repaired_last_stay_beside_kube_proxy on Iptables,
    our_rules_outlast_a_first_sync_of_minutes on Nftables,
    our_rules_outlast_ipvs_mode_adding_its_services on Iptables,
    ipvs_is_pruned_after_the_conflict_check_and_after_each_change on Iptables,
    the_rules_of_a_starting_kube_proxy_stay_during_the_conflict_check on Iptables,
    rules_that_keep_coming_back_prove_a_hidden_kube_proxy on Iptables,
    rules_that_are_restored_three_times_prove_nothing on Iptables,
    a_service_that_was_refused_for_hours_is_retried_within_30_seconds on Iptables,
    refused_services_follow_removals on Iptables,
    natively_refused_services_follow_removals on Nftables,
    no_sync_failure_outlives_a_step_back_to_standby on Iptables,
    a_restore_during_a_cut_of_any_length_is_followed on Iptables,
    a_restore_is_followed_by_a_kind_whose_watch_has_stalled on Iptables,
    a_cut_alone_is_noticed_within_30_seconds_and_costs_no_list on Iptables,
    a_stalled_watch_of_any_kind_is_noticed_within_five_minutes on Iptables,
    a_forbidden_node_holds_up_no_service on Iptables,
];

pub fn names() -> impl Iterator<Item = &'static str> {
    CASES.iter().map(|(name, ..)| *name)
}

/// Returns the world of the first seed that fails, or else of the last.
pub fn play(name: &str, keeps_timeline: bool) -> Rc<World> {
    let (_, mode, case) = CASES.iter().find(|(known, ..)| *known == name).expect("a known case");
    let play_seed = |seed| {
        let world = World::new(seed, Some(Board::plain(*mode)), keeps_timeline);
        world.move_host(Legacy);
        let mut run = Run::start(&world);
        run.pass(seconds(3));
        case(&mut run);
        world
    };
    let mut failed = (0..SEEDS).map(play_seed).filter(|world| world.violation.borrow().is_some());
    failed.next().unwrap_or_else(|| play_seed(SEEDS))
}

impl Run {
    #[track_caller]
    fn expect(&self, is_so: bool, what: &str) {
        if !is_so {
            self.world
                .violate(format!("of {}: expected that {what}", std::panic::Location::caller()));
        }
    }

    /// Lets time pass, and expects `is_so` to hold throughout.
    #[track_caller]
    fn expect_for(&mut self, time: Duration, what: &str, is_so: impl Fn(&Run) -> bool) {
        for _ in 0..time.as_millis() / 100 {
            self.pass(millis(100));
            self.expect(is_so(self), what);
        }
    }

    /// Lets time pass until `is_so` holds, and expects that within `time`.
    #[track_caller]
    fn expect_within(&mut self, time: Duration, what: &str, is_so: impl Fn(&Run) -> bool) {
        let deadline = self.world.clock.now() + time;
        while !is_so(self)
            && self.world.clock.now() < deadline
            && self.world.violation.borrow().is_none()
        {
            self.pass(millis(10));
        }
        self.expect(is_so(self), what);
    }

    fn begin(&self, trouble: Trouble, length: Duration) {
        self.world.begin(trouble, self.world.clock.now() + length);
    }

    fn restart(&self) {
        self.world.is_proxy_doomed.set(true);
    }

    fn start_kube_proxy(&self, setup: Setup) {
        self.world.kube_proxy.replace(Some(KubeProxy::start(setup, &self.world)));
    }

    /// Runs a kube-proxy through its first sync while our proxy is not running.
    fn start_kube_proxy_alone(&self, setup: Setup) {
        self.world.our_ports.take();
        self.start_kube_proxy(setup);
        while self.kube_proxy_steps_left() > 0 {
            self.world.kube_proxy.borrow_mut().iter_mut().for_each(|it| it.step(&self.world));
        }
        self.world.go_on();
        self.restart();
    }

    fn kube_proxy_steps_left(&self) -> usize {
        self.world.kube_proxy.borrow().as_ref().map_or(0, KubeProxy::steps_left)
    }

    fn stall_kube_proxy(&self, time: Duration) {
        self.world
            .kube_proxy
            .borrow_mut()
            .iter_mut()
            .for_each(|it| it.stall(self.world.clock.now() + time));
    }

    fn change_endpoints(&self) {
        self.world.server.borrow_mut().write(STEADY[1], &self.world);
    }

    /// Changes some objects, and later restores the server to before that. It then goes on until it
    /// has passed the proxy's version, so that it would resume any watch.
    fn restore_after(&mut self, meanwhile: impl FnOnce(&mut Run)) {
        let world = self.world.clone();
        world.backup.replace(world.server.borrow().clone());
        (3..9).for_each(|number| world.server.borrow_mut().write(number, &world));
        self.pass(millis(1000 + world.below(30_000)));
        meanwhile(self);
        world.befall(Mishap::ServerRestored, world.clock.now() + seconds(3));
        (0..10).for_each(|_| self.change_endpoints());
    }

    fn is_stale(&self) -> bool {
        !self.proxy.control.data_age(self.world.clock.now()).is_zero()
    }

    fn set_hint(&self, backend: Backend, is_there: bool) {
        let deletion = if is_there { "" } else { "-X KUBE-IPTABLES-HINT\n" };
        let block = format!("*mangle\n:KUBE-IPTABLES-HINT - [0:0]\n{deletion}COMMIT\n");
        self.world
            .netfilter
            .borrow_mut()
            .commit(Place { backend, family: V4 }, &block)
            .expect("plain commands");
    }

    fn has_ours(&self, engine: impl Into<Engine>, family: Family) -> bool {
        self.world.has_our_rules(Store { engine: engine.into(), family })
    }

    fn uses(&self, engine: impl Into<Engine>) -> bool {
        self.proxy.control.engine() == Some(engine.into())
    }

    fn stands_by(&self) -> bool {
        self.proxy.control.other_proxy().is_some()
    }

    fn reports(&self, reason: Reason) -> bool {
        self.proxy.control.problems(self.world.clock.now()).iter().any(|it| it.reason == reason)
    }
}

fn ipv6_is_refused_for_a_moment_during_a_move(run: &mut Run) {
    run.world.move_host(Nft);
    run.begin(Trouble::Ipv6NatRejected, seconds(10));
    run.restart();
    run.expect_within(seconds(3), "IPv4 moves", |run| !run.has_ours(Legacy, V4));
    run.expect_for(seconds(7), "the old IPv6 rules stay", |run| run.has_ours(Legacy, V6));
    run.pass(seconds(3));
    run.converge();
}

fn old_ipv6_rules_go_when_the_new_backend_keeps_refusing_ipv6(run: &mut Run) {
    run.world.move_host(Nft);
    run.begin(Trouble::Ipv6NatRejected, seconds(600));
    run.restart();
    run.expect_for(seconds(29), "the old IPv6 rules stay", |run| run.has_ours(Legacy, V6));
    run.expect_within(seconds(5), "the old IPv6 rules go", |run| !run.has_ours(Legacy, V6));
}

/// A hint that moves between the scans of the two backends shows in both, as a leftover would.
fn the_hint_changes_backend_four_times_around_a_start(run: &mut Run) {
    for gap in [2, 5, 10, 20, 40, 250] {
        run.restart();
        for _ in 0..4 {
            run.pass(millis(1 + run.world.below(2 * gap)));
            run.world.move_host(run.world.host_backend.get().other());
        }
        run.converge();
        run.world.move_host(run.world.host_backend.get().other());
        run.converge();
    }
}

fn a_leftover_hint_does_not_draw_us_away(run: &mut Run) {
    run.set_hint(Nft, true);
    run.restart();
    run.expect_within(seconds(1), "it starts", |run| {
        !run.world.is_proxy_doomed.get() && run.uses(Legacy)
    });
    run.set_hint(Legacy, false);
    run.expect_for(seconds(120), "it stays", |run| run.uses(Legacy));
    run.expect(run.reports(Reason::SplitBackends), "the split is reported");
}

fn a_hint_that_is_away_for_a_second_does_not_move_us(run: &mut Run) {
    run.pass(millis(run.world.below(1000)));
    run.world.move_host(Nft);
    run.expect_for(millis(900), "it stays", |run| run.uses(Legacy));
    run.world.move_host(Legacy);
    run.expect_for(seconds(30), "it stays", |run| run.uses(Legacy));
}

fn lost_adopted_rules_fail_health_while_commits_fail(run: &mut Run) {
    let is_live = |run: &Run| run.proxy.control.is_live(run.world.clock.now());
    run.begin(Trouble::ServerAway, seconds(45));
    run.restart();
    run.pass(seconds(3));
    run.expect(is_live(run), "the rules are adopted");
    run.begin(Trouble::AllRejected, seconds(40));
    Family::BOTH
        .into_iter()
        .for_each(|family| run.world.damage_native(Mishap::HookDeleted, family));
    run.expect_within(seconds(3), "health fails", |run| !is_live(run));
    run.expect_for(seconds(35), "health goes on failing", |run| !is_live(run));
    run.pass(seconds(7));
    run.converge();
}

fn a_fault_that_ends_between_two_probes_does_not_cost_native_rules(run: &mut Run) {
    for length in (30_000..36_000).step_by(250) {
        run.begin(Trouble::AllRejected, millis(length));
        run.restart();
        run.pass(millis(length) + seconds(4));
        run.expect(run.uses(Engine::Native), "it stays on native rules");
    }
}

fn a_start_among_failing_restores_stays_on_its_backend(run: &mut Run) {
    run.begin(Trouble::RestoresKilled, seconds(25));
    run.restart();
    let has_stayed = |run: &Run| {
        run.has_ours(Legacy, V4)
            && !run.has_ours(Nft, V4)
            && !run.reports(Reason::KernelFeatureMissing)
    };
    run.expect_for(seconds(25), "its rules stay, and nothing is taken to be missing", has_stayed);
    run.converge();
}

fn a_firewall_that_appears_moves_us_off_native_rules(run: &mut Run) {
    run.expect(run.uses(Engine::Native), "it starts on native rules");
    run.world.forward_drops.set(true);
    run.world.move_host(Legacy);
    run.expect_within(seconds(4), "it moves", |run| run.uses(Legacy));
    run.converge();
}

fn a_firewall_that_we_cannot_pass_is_reported_without_a_break(run: &mut Run) {
    run.world.forward_drops.set(true);
    run.world.move_host(Legacy);
    let is_reported = |run: &Run| run.uses(Engine::Native) && run.reports(Reason::FirewallInTheWay);
    run.expect_within(seconds(3), "the firewall is reported", is_reported);
    run.expect_for(seconds(300), "the firewall stays reported", is_reported);
}

fn the_table_of_a_stopped_kube_proxy_goes(run: &mut Run) {
    run.start_kube_proxy_alone(Setup { in_nftables_mode: true, ..Setup::default() });
    run.world.kube_proxy.take();
    run.pass(seconds(3));
    run.world.check_convergence(&run.proxy.control);
}

fn our_frozen_rules_go_after_a_restart_into_standby(run: &mut Run) {
    run.start_kube_proxy_alone(Setup::default());
    let are_gone =
        |run: &Run| !run.has_ours(Engine::Native, V4) && !run.has_ours(Engine::Native, V6);
    run.expect_within(seconds(3), "our rules go on standby", |run| {
        run.stands_by() && are_gone(run)
    });
}

fn our_ipv6_rules_go_beside_an_ipv4_only_kube_proxy(run: &mut Run) {
    run.start_kube_proxy_alone(Setup { is_ipv4_only: true, ..Setup::default() });
    run.expect_for(seconds(29), "our IPv6 rules stay", |run| run.has_ours(Legacy, V6));
    run.expect_within(seconds(5), "our IPv6 rules go", |run| !run.has_ours(Legacy, V6));
    run.expect(run.world.kube_proxy_serves(V4), "kube-proxy's rules stay");
}

/// Our repair wipes kube-proxy's marks, and it does not write again until something changes.
fn ipv4_rules_that_we_repaired_last_stay_beside_kube_proxy(run: &mut Run) {
    run.start_kube_proxy(Setup::default());
    while run.kube_proxy_steps_left() > 2 {
        run.world.kube_proxy.borrow_mut().iter_mut().for_each(|it| it.step(&run.world));
    }
    run.stall_kube_proxy(seconds(3));
    run.expect_within(seconds(3), "we repair the rules", |run| run.has_ours(Legacy, V4));
    run.expect_within(seconds(10), "it stands by", Run::stands_by);
    run.expect_for(seconds(120), "the IPv4 rules stay", |run| run.has_ours(Legacy, V4));
}

/// kube-proxy writes its jumps, and much later its rules, for one family after the other.
fn our_rules_outlast_a_first_sync_of_minutes(run: &mut Run) {
    run.start_kube_proxy(Setup::default());
    for (family, steps_left) in [(V4, 3), (V6, 1)] {
        while run.kube_proxy_steps_left() > steps_left {
            run.world.kube_proxy.borrow_mut().iter_mut().for_each(|it| it.step(&run.world));
        }
        run.stall_kube_proxy(seconds(300));
        run.expect_for(seconds(290), "our rules stay", |run| run.has_ours(Engine::Native, family));
        run.expect(run.stands_by(), "it stands by");
    }
    run.expect_within(seconds(15), "our rules go", |run| !run.has_ours(Engine::Native, V6));
}

fn our_rules_outlast_ipvs_mode_adding_its_services(run: &mut Run) {
    run.start_kube_proxy(Setup::default());
    run.stall_kube_proxy(seconds(600));
    for _ in 0..60 {
        run.world.ipvs_footprint.update(|count| count + 1);
        run.expect_for(millis(900), "our rules stay", |run| run.has_ours(Legacy, V4));
    }
    run.expect_within(seconds(4), "our rules go", |run| {
        run.stands_by() && !run.has_ours(Legacy, V4)
    });
}

fn ipvs_is_pruned_after_the_conflict_check_and_after_each_change(run: &mut Run) {
    let leave_stale = |run: &Run| run.world.has_stale_ipvs.0.iter().for_each(|it| it.set(true));
    let stale = |run: &Run| run.world.has_stale_ipvs.0.iter().filter(|it| it.get()).count();
    run.world.ipvs_footprint.set(3);
    leave_stale(run);
    run.expect_for(seconds(6), "IPVS is left alone", |run| stale(run) == 2);
    run.expect_within(seconds(4), "it is pruned", |run| stale(run) == 0);
    run.pass(seconds(3));
    leave_stale(run);
    run.expect_for(seconds(60), "nothing is pruned at rest", |run| stale(run) == 2);

    run.begin(Trouble::OutOfDescriptors, seconds(20));
    run.change_endpoints();
    run.expect_within(seconds(19), "the failure is reported", |run| {
        run.reports(Reason::ProxyLeftovers)
    });
    run.expect_within(seconds(25), "a retry succeeds", |run| {
        stale(run) == 0 && !run.reports(Reason::ProxyLeftovers)
    });
}

fn the_rules_of_a_starting_kube_proxy_stay_during_the_conflict_check(run: &mut Run) {
    run.start_kube_proxy(Setup { in_nftables_mode: true, ..Setup::default() });
    run.expect_for(seconds(20), "its rules stay", |run| run.world.kube_proxy_serves(V4));
    run.expect(run.stands_by() && !run.has_ours(Legacy, V4), "it has the node");
}

fn rules_that_keep_coming_back_prove_a_hidden_kube_proxy(run: &mut Run) {
    let is_by_rules = |run: &Run| run.proxy.control.other_proxy() == Some(OtherProxy::Rules);
    let in_nftables_mode = run.world.below(2) == 0;
    run.start_kube_proxy(Setup { in_nftables_mode, has_other_ports: true, ..Setup::default() });
    for round in 0..30 {
        run.pass(seconds(12));
        run.change_endpoints();
        run.expect(round < 5 || is_by_rules(run), "it stands by");
    }
    run.world.kube_proxy.take();
    run.pass(seconds(2));
    run.change_endpoints();
    run.expect_within(seconds(12), "it takes over", |run| !run.stands_by());
    run.converge();
}

fn rules_that_are_restored_three_times_prove_nothing(run: &mut Run) {
    for _ in 0..3 {
        kube_proxy::write_rules(&run.world, Legacy);
        run.expect_for(seconds(20), "it stays active", |run| !run.stands_by());
        run.converge();
    }
}

fn a_service_that_was_refused_for_hours_is_retried_within_30_seconds(run: &mut Run) {
    let length = seconds(2 * 3600 + run.world.below(600));
    run.begin(Trouble::EndpointRefused, length);
    while !run.reports(Reason::ServiceRefused) && run.world.violation.borrow().is_none() {
        run.change_endpoints();
        run.pass(seconds(2));
    }
    run.pass(length - seconds(300));
    run.expect(run.reports(Reason::ServiceRefused), "the refusal is reported");
    run.world.troubles.take();
    run.expect_within(seconds(31), "it is served", |run| !run.reports(Reason::ServiceRefused));
}

/// The checker judges each commit.
fn refused_services_follow_removals(run: &mut Run) {
    run.begin(Trouble::EndpointRefused, seconds(600));
    let mut refused_rounds = 0;
    while refused_rounds < 10 && run.world.has(Trouble::EndpointRefused) {
        run.change_endpoints();
        if run.world.below(5) == 0 {
            run.restart();
        }
        run.pass(seconds(1));
        refused_rounds += usize::from(run.reports(Reason::ServiceRefused));
    }
    run.expect(refused_rounds == 10, "Services are refused");
    run.world.troubles.take();
    run.converge();
}

fn natively_refused_services_follow_removals(run: &mut Run) {
    refused_services_follow_removals(run);
}

fn no_sync_failure_outlives_a_step_back_to_standby(run: &mut Run) {
    run.begin(Trouble::RestoresKilled, seconds(600));
    run.restart();
    run.pass(seconds(3));
    run.expect(run.reports(Reason::SyncFailing), "the failing probe is reported");
    run.start_kube_proxy(Setup { in_nftables_mode: true, is_visible: true, ..Setup::default() });
    run.expect_within(seconds(10), "it stands by", Run::stands_by);
    run.expect(!run.reports(Reason::SyncFailing), "no failure is reported on standby");
}

fn a_restore_during_a_cut_of_any_length_is_followed(run: &mut Run) {
    let length = seconds([4, 20, 28, 120][run.world.below(4)]);
    run.restore_after(|run| run.begin(Trouble::LinkCut, length));
    run.pass(length);
    run.converge();
}

fn a_restore_is_followed_by_a_kind_whose_watch_has_stalled(run: &mut Run) {
    run.restore_after(|run| run.begin(Trouble::WatchStalls(Kind::Service), millis(100)));
    run.pass(seconds(3));
    run.converge();
}

fn a_cut_alone_is_noticed_within_30_seconds_and_costs_no_list(run: &mut Run) {
    run.pass(seconds(run.world.below(60)));
    let lists = run.world.server.borrow().lists;
    run.begin(Trouble::LinkCut, seconds(120));
    run.change_endpoints();
    run.expect_within(seconds(30), "it is noticed", |run| run.reports(Reason::SourceFailing));
    run.expect_for(seconds(90), "the data is stale", Run::is_stale);
    run.expect_within(seconds(35), "the data is fresh", |run| !run.is_stale());
    run.converge();
    run.expect(run.world.server.borrow().lists == lists, "nothing is listed");
}

fn a_stalled_watch_of_any_kind_is_noticed_within_five_minutes(run: &mut Run) {
    run.begin(Trouble::WatchStalls(Kind::WATCHED[run.world.below(3)]), millis(100));
    run.change_endpoints();
    run.expect_within(seconds(300), "it is noticed", Run::is_stale);
    run.converge();
}

fn a_forbidden_node_holds_up_no_service(run: &mut Run) {
    let has_node = |run: &Run| run.proxy.control.cluster().node().is_some();
    run.begin(Trouble::NodeForbidden, seconds(300));
    run.change_endpoints();
    run.restart();
    run.pass(seconds(3));
    run.expect(has_node(run), "the Node comes from the snapshot");
    run.expect_for(seconds(280), "the failure is reported", |run| {
        run.is_stale() && run.reports(Reason::SourceFailing) && !run.reports(Reason::NodeMissing)
    });
    run.change_endpoints();
    run.converge();
    run.expect_within(seconds(80), "the Node is watched", |run| !run.is_stale());
}

use std::time::Duration;

use model::objects::Kind::{self, Node, Service, Slice};
use model::source::{Cause, ROLE_FIX, Update};

use super::{at, settings, step};
use crate::source::Source;
use crate::{Action, HostAction, Origin};

fn listed(kinds: &[Kind]) -> Vec<Update> {
    let of = |&kind| [Update::ListBegins(kind), Update::ListEnds(kind), Update::Watching(kind)];
    kinds.iter().flat_map(of).collect()
}

fn forbidden(kind: Kind) -> Vec<Update> {
    vec![Update::Failed(kind, Cause::Forbidden.because("403"))]
}

fn after(source: &mut Source, now: f64, updates: Vec<Update>) {
    let step = &mut step(now);
    updates.into_iter().for_each(|update| source.accept(update, step));
    source.advance(step);
    if matches!(step.actions[..], [Action::Host(HostAction::ReadSnapshot)]) {
        source.recall_deleted_node(None);
    }
}

#[test]
fn the_age_is_that_of_the_stalest_kind_and_only_services_can_lock_us_out() {
    let mut source = Source::new(&settings(), at(0.0));
    // A time, the updates then, the age, that of the Services alone, and whether health fails.
    for (now, updates, age, of_services, is_locked_out) in [
        (1.0, listed(&[Service, Slice]), 1, 0, false),
        (2.0, listed(&[Node]), 0, 0, false),
        (100.0, vec![Update::Stale(Slice, Duration::from_secs(29))], 29, 29, false),
        (110.0, forbidden(Node), 39, 39, false),
        (120.0, vec![Update::Watching(Slice)], 10, 0, false),
        (300.0, forbidden(Service), 190, 0, false),
        (420.0, listed(&[Node]), 120, 120, true),
        // A list makes the objects current for a moment, even if no watch follows.
        (430.0, vec![Update::ListBegins(Service), Update::ListEnds(Service)], 0, 0, true),
        (440.0, vec![], 10, 10, true),
        (450.0, vec![Update::Watching(Service)], 0, 0, false),
    ] {
        after(&mut source, now, updates);
        let ages = [source.age(at(now)), source.age_of_services(at(now))].map(|it| it.as_secs());
        assert_eq!(
            (ages, source.is_locked_out(at(now))),
            ([age, of_services], is_locked_out),
            "at {now}"
        );
    }
}

#[test]
fn the_first_services_wait_two_seconds_for_the_node() {
    for (node, live_at) in [(listed(&[Node]), 2.0), (forbidden(Node), 3.0), (vec![], 3.0)] {
        let mut source = Source::new(&settings(), at(0.0));
        let rows = [(1.0, listed(&[Service, Slice])), (2.0, node), (2.9, vec![]), (3.0, vec![])];
        for (now, updates) in rows {
            after(&mut source, now, updates);
            assert_eq!(source.origin == Origin::Live, now >= live_at, "at {now}");
        }
    }
}

#[test]
fn without_a_node_the_first_services_wait_two_seconds_for_a_slow_disk() {
    let mut source = Source::new(&settings(), at(0.0));
    let first = &mut step(0.1);
    listed(&Kind::WATCHED).into_iter().for_each(|update| source.accept(update, first));
    source.advance(first);
    assert!(matches!(first.actions[..], [Action::Host(HostAction::ReadSnapshot)]));
    for (now, origin) in [(2.0, Origin::Nowhere), (2.2, Origin::Live)] {
        after(&mut source, now, vec![]);
        assert_eq!(source.origin, origin, "at {now}");
    }
}

#[test]
fn a_server_that_has_been_away_gets_a_minute_before_the_role_is_blamed() {
    let away = vec![Update::Failed(Service, Cause::Unreachable.because("refused"))];
    for (before, blamed_from) in [(vec![], 110.0), (away, 160.0)] {
        let mut source = Source::new(&settings(), at(0.0));
        after(&mut source, 1.0, listed(&Kind::WATCHED));
        after(&mut source, 99.0, before);
        for now in [100.0, 109.0, 110.0, 159.0, 160.0] {
            after(&mut source, now, forbidden(Service));
            let mut problems = Vec::new();
            source.problems(&settings(), at(now), &mut problems);
            assert_eq!(problems[0].message.contains(ROLE_FIX), now >= blamed_from, "at {now}");
        }
    }
}

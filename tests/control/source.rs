use model::objects::{Kind, Node, Object};
use model::source::{Cause, Update};

use super::{at, settings, step};
use crate::source::Source;
use crate::{Action, HostAction, Reason};

fn lists() -> Vec<Update> {
    let of = |kind| [Update::ListBegins(kind), Update::ListEnds(kind), Update::Watching(kind)];
    Kind::WATCHED.into_iter().flat_map(of).chain(node("here")).collect()
}

fn node(zone: &str) -> Vec<Update> {
    let node = Node { name: "node1".into(), zone: Some(zone.into()), ..Node::default() };
    vec![Update::Changed(Object::Node(node.into()).into_item())]
}

fn failure() -> Vec<Update> {
    vec![Update::Failed(Kind::Service, Cause::Unreachable.because("away"))]
}

/// Each row is a time, the updates then, what must be done with the snapshot, and whether the source
/// must be reported as failing.
#[track_caller]
fn play(rows: Vec<(f64, Vec<Update>, &str, bool)>) {
    let settings = settings();
    let mut source = Source::new(&settings, at(0.0));
    for (now, updates, wanted, is_failing) in rows {
        let (step, mut problems) = (&mut step(now), Vec::new());
        updates.into_iter().for_each(|update| source.accept(update, step));
        source.advance(step);
        let done = match &step.actions[..] {
            [] => "",
            [Action::Host(HostAction::ReadSnapshot)] => "read",
            other => panic!("{other:?}"),
        };
        source.problems(&settings, step.now, &mut problems);
        let is_reported = problems.iter().any(|it| it.reason == Reason::SourceFailing);
        assert_eq!((done, is_reported), (wanted, is_failing), "at {now}");
    }
}

#[test]
fn the_snapshot_is_read_once_if_the_server_is_silent_slow_or_failing() {
    play(vec![(0.6, vec![], "", false), (0.7, vec![], "read", false), (20.0, vec![], "", false)]);
    let begins = vec![Update::ListBegins(Kind::Service)];
    play(vec![(0.5, begins, "", false), (9.9, vec![], "", false), (10.0, vec![], "read", false)]);
    play(vec![
        (0.1, failure(), "read", true),
        (0.2, failure(), "", true),
        (5.0, lists(), "", false),
    ]);
}

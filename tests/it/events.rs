//! How Events are folded, bounded and dated.

use std::time::{Duration, Instant};

use edge_kube_proxy::api::client::Client;
use edge_kube_proxy::api::event_series::EventType::{Normal, Warning};
use edge_kube_proxy::api::event_series::{Next, Series, SeriesTable};
use edge_kube_proxy::api::events::Recorder;
use edge_kube_proxy::api::kubeconfig::Location;
use edge_kube_proxy::clock;
use lab::*;
use model::source::Cause;
use serde_json::{Value, json};

/// A table in virtual time, with every write that it has asked for and the second of that write.
struct Run {
    table: SeriesTable,
    start: Instant,
    now: Instant,
    writes: Vec<(u64, Series)>,
}

impl Run {
    fn new() -> Run {
        let start = Instant::now();
        Run { table: SeriesTable::default(), start, now: start, writes: Vec::new() }
    }

    fn warn(&mut self, reason: &str, message: &str) {
        self.table.record(Warning, reason, message, self.now);
    }

    /// Lets time pass, in which every write has this outcome.
    fn pass(&mut self, seconds: u64, outcome: Result<(), Cause>) {
        let end = self.now + Duration::from_secs(seconds);
        loop {
            match self.table.next(self.now) {
                Next::Write(series) => {
                    self.table.wrote(&series, outcome, self.now);
                    self.writes.push(((self.now - self.start).as_secs(), series));
                }
                Next::WaitUntil(at) if at <= end => self.now = at,
                _ => break,
            }
        }
        self.now = end;
    }
}

#[test]
fn a_flapping_problem_is_one_event_and_hides_no_other() {
    let mut run = Run::new();
    for _ in 0..40 {
        run.warn("Flapping", "again");
        run.pass(1, Ok(()));
    }
    assert!(run.writes.len() == 25 && run.writes.iter().all(|(_, it)| it.id == 1));
    run.warn("Other", "new");
    run.table.record(Normal, "TookOver", "now", run.now);
    run.pass(86_400, Ok(()));
    let later = run.writes[25..].iter().map(|(second, it)| (*second, &*it.reason, it.count));
    assert_eq!(
        Vec::from_iter(later),
        [(40, "TookOver", 1), (300, "Other", 1), (600, "Flapping", 40)]
    );
    let flapping = &run.writes[27].1;
    assert_eq!((flapping.first, (flapping.last - run.start).as_secs()), (run.start, 39));
}

#[test]
fn many_messages_of_one_reason_are_combined_until_they_pause() {
    let mut run = Run::new();
    (0..1000).for_each(|number| run.warn("Invalid", &number.to_string()));
    run.pass(601, Ok(()));
    run.warn("Invalid", "later");
    run.pass(0, Ok(()));
    let last = run.writes[8..].iter().map(|(_, it)| (&*it.message, it.count));
    let combined = ("(combined from similar events): 999", 991);
    assert_eq!(Vec::from_iter(last), [("8", 1), combined, ("later", 1)]);
}

#[test]
fn a_refused_event_is_given_up() {
    for (cause, seconds) in [
        (Cause::Forbidden, &[0][..]),
        (Cause::Status(422, None), &[0]),
        (Cause::Status(500, None), &[0, 5, 15]),
        (Cause::BadReply, &[0, 5, 15]),
        (Cause::Status(429, Some(60)), &[0, 60, 120]),
    ] {
        let mut run = Run::new();
        run.warn("Any", "thing");
        run.pass(86_400, Err(cause));
        assert_eq!(Vec::from_iter(run.writes.iter().map(|it| it.0)), seconds, "{cause:?}");
    }
}

#[test]
fn an_event_waits_an_hour_for_a_server_that_is_away() {
    for (outage, delivered) in [(3500, 1), (3700, 0)] {
        let mut run = Run::new();
        run.warn("Any", "thing");
        run.pass(outage, Err(Cause::Unreachable));
        assert!(std::mem::take(&mut run.writes).len() < 125);
        run.pass(86_400, Ok(()));
        assert_eq!(run.writes.len(), delivered);
    }
}

#[test]
fn the_server_holds_one_event_with_its_count_and_its_true_times() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    let path = "/api/v1/namespaces/default/events";
    let comes_to_count = |count: u32| {
        let list =
            || lab.api().request("GET", &format!("{path}?fieldSelector=reason=Flap"), &Value::Null);
        eventually("the count", || list()["items"][0]["count"] == count);
        let [event] = &list()["items"].as_array().unwrap().clone()[..] else {
            panic!("{}", list())
        };
        event.clone()
    };
    sh(&format!("mv {KUBECONFIG} {DIR}/later"));
    let client = Client::new(Location { kubeconfig: Some(KUBECONFIG.into()), master: None });
    let (recorder, before) = (Recorder::new(client, "node1"), clock::now());
    let flap = || recorder.post(Warning, "Flap", "again");
    (0..40).for_each(|_| flap());
    let after = clock::now();
    eventually("a later second", || clock::now() > after + 2.0);
    sh(&format!("mv {DIR}/later {KUBECONFIG}"));
    let event = comes_to_count(40);
    for field in ["firstTimestamp", "lastTimestamp"] {
        let time = clock::parse_rfc3339(event[field].as_str().unwrap()).unwrap();
        assert!(before - 1.5 < time && time < after + 0.5, "{event}");
    }

    flap();
    assert_eq!(comes_to_count(41)["metadata"]["uid"], event["metadata"]["uid"]);
    lab.api().request("DELETE", path, &json!({}));
    flap();
    comes_to_count(42);
}

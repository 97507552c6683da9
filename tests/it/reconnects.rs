//! What a watcher asks for after each outcome, and how often under each lasting fault, in virtual
//! time.

use std::time::{Duration, Instant};

use control::watch::Reconnects;
use model::source::Server::{self, Other, Same, Unknown};
use model::source::{Cause, Outcome, Request, Restarts};

type Answer = Result<Outcome, Cause>;

const GONE: Answer = Err(Cause::Unreachable);
const BAD_GATEWAY: Answer = Err(Cause::Status(502, None));

fn at(version: &str) -> Answer {
    Ok(Outcome::At(version.into()))
}

fn broken(version: &str) -> Answer {
    Ok(Outcome::Broken(version.into()))
}

fn closed(version: &str, silent_seconds: u64) -> Answer {
    Ok(Outcome::Closed(version.into(), Duration::from_secs(silent_seconds)))
}

fn watch(version: &str, least: Server) -> Request {
    Request::Watch(version.into(), least)
}

struct Watcher(Reconnects, Instant);

impl Watcher {
    /// One that has listed at version 1.
    fn new(restarts: &Restarts) -> Watcher {
        let mut watcher = Watcher(Reconnects::new(restarts.clone()), Instant::now());
        assert_eq!(watcher.after([(0, at("1"))]), watch("1", Other));
        watcher
    }

    /// Answers each request after so many seconds, and returns the request that follows.
    fn after(&mut self, answers: impl IntoIterator<Item = (u64, Answer)>) -> Request {
        let Watcher(machine, now) = self;
        for (seconds, answer) in answers {
            machine.begin();
            let ended = *now + Duration::from_secs(seconds);
            *now = ended + machine.step(*now, ended, answer.map_err(|it| it.because("")), 0.5);
        }
        machine.begin().0.clone()
    }
}

#[test]
fn each_outcome_leads_to_the_right_request_for_this_kind_and_the_others() {
    let healthy = || (270, at("2"));
    let busy = || (0, Err(Cause::Status(429, None)));
    // The answers, the request that follows, and whether the other kinds must list too.
    let rows = [
        (vec![healthy()], watch("2", Unknown), false),
        (vec![healthy(), busy(), busy(), busy()], watch("2", Unknown), false),
        (vec![(35, closed("2", 35))], watch("2", Unknown), false),
        (vec![(20, closed("2", 20)), (50, closed("3", 20))], watch("3", Other), false),
        (vec![(20, closed("2", 20)), (50, closed("3", 12))], watch("3", Unknown), false),
        (vec![(20, closed("2", 20)), healthy(), (20, closed("3", 20))], watch("3", Unknown), false),
        (vec![(20, closed("2", 20)), (20, closed("3", 20)), (0, GONE)], watch("3", Same), false),
        (
            vec![
                (20, closed("2", 20)),
                (0, Ok(Outcome::Restarted)),
                (0, at("3")),
                (20, closed("3", 20)),
            ],
            watch("3", Other),
            true,
        ),
        (vec![(29, broken("2"))], watch("2", Same), false),
        (vec![(29, broken("2")), (30, GONE), (30, GONE), busy()], watch("2", Same), false),
        (vec![(29, broken("2")), (0, Ok(Outcome::Restarted))], Request::List, true),
        (vec![healthy(), (0, BAD_GATEWAY)], watch("2", Same), false),
        (vec![healthy(), (0, BAD_GATEWAY), (0, BAD_GATEWAY)], Request::List, true),
        (vec![healthy(), (0, Err(Cause::Unanswered)), (0, BAD_GATEWAY)], Request::List, true),
        (vec![healthy(), (0, Ok(Outcome::Expired))], Request::List, false),
        (vec![healthy(), (0, Err(Cause::BadReply))], Request::List, false),
        (vec![(0, closed("1", 0)), (0, broken("1")), (0, at("1"))], watch("1", Unknown), false),
        (vec![(0, Err(Cause::Forbidden)); 5], Request::List, false),
        (vec![(0, Err(Cause::Refused)); 9], watch("1", Same), false),
        // A kind whose watches never work says nothing about the server.
        (vec![(0, BAD_GATEWAY), (0, BAD_GATEWAY)], Request::List, false),
    ];
    for (answers, wanted, do_all_list) in rows {
        let restarts = Restarts::default();
        let [mut watcher, mut other] = [(); 2].map(|()| Watcher::new(&restarts));
        assert_eq!(watcher.after(answers.clone()), wanted, "{answers:?}");
        assert_eq!(other.after([]) == Request::List, do_all_list, "{answers:?}");
    }
}

#[test]
fn a_restart_that_every_kind_notices_costs_each_one_list() {
    let restarts = Restarts::default();
    let mut watchers = [(); 3].map(|()| Watcher::new(&restarts));
    watchers.iter_mut().for_each(|it| drop(it.after([(29, broken("2"))])));
    for Watcher(machine, now) in &mut watchers {
        machine.step(*now, *now, Ok(Outcome::Restarted), 0.5);
        assert_eq!(*machine.begin().0, Request::List);
        machine.step(*now, *now, Ok(Outcome::At("1".into())), 0.5);
    }
    assert_eq!(watchers.map(|mut it| it.after([])), [(); 3].map(|()| watch("1", Other)));
}

#[test]
fn lists_are_paged_only_while_they_outlast_a_time_limit() {
    let mut watcher = Watcher::new(&Restarts::default());
    let (expired, cut) = ((100, Ok(Outcome::Expired)), Err(Cause::Truncated));
    assert_eq!(watcher.after([expired.clone(), (31, cut.clone())]), Request::List);
    assert_eq!(watcher.after([(61, cut)]), Request::ListInPages);
    assert_eq!(watcher.after([(0, GONE)]), Request::ListInPages);
    assert_eq!(watcher.after([(200, at("2")), expired]), Request::List);
    assert_eq!(watcher.after(vec![(30, Err(Cause::Truncated)); 3]), Request::List);
    assert_eq!(watcher.after([(30, Err(Cause::Truncated))]), Request::ListInPages);
}

#[test]
fn a_list_without_a_version_is_repeated_after_each_watch() {
    let mut watcher = Watcher(Reconnects::new(Restarts::default()), Instant::now());
    for end in [at(""), closed("", 35), broken(""), GONE] {
        assert_eq!(watcher.after([(0, at(""))]), watch("", Other));
        assert_eq!(watcher.after([(100, end)]), Request::List);
    }
}

/// The requests of ten minutes, where `answer` takes 50 ms to say what becomes of each.
fn play(answer: impl Fn(&Request) -> Answer) -> Vec<(Duration, Request)> {
    let (mut machine, start) = (Reconnects::new(Restarts::default()), Instant::now());
    let (mut elapsed, mut requests) = (Duration::ZERO, Vec::new());
    while elapsed < Duration::from_secs(600) {
        let (request, _) = machine.begin();
        requests.push((elapsed, request.clone()));
        let outcome = answer(request).map_err(|cause| cause.because(""));
        let (began, took) = (start + elapsed, Duration::from_millis(50));
        elapsed +=
            took + machine.step(began, began + took, outcome, (requests.len() % 3) as f64 / 2.0);
    }
    requests
}

fn late_gaps(requests: &[(Duration, Request)], wanted: impl Fn(&Request) -> bool) -> Vec<u64> {
    let late = requests.iter().filter(|(at, request)| at.as_secs() > 30 && wanted(request));
    let times: Vec<_> = late.map(|(at, _)| *at).collect();
    times.windows(2).map(|pair| (pair[1] - pair[0]).as_secs()).collect()
}

#[test]
fn what_retrying_cannot_cure_is_tried_every_30_to_60_seconds() {
    let of_lists =
        [Cause::Refused, Cause::Forbidden, Cause::Untrusted, Cause::Truncated, Cause::BadReply];
    let of_watches = [
        Err(Cause::Forbidden),
        Err(Cause::Unanswered),
        BAD_GATEWAY,
        at("1"),
        broken("1"),
        closed("1", 0),
        Ok(Outcome::Expired),
    ];
    let watch_only = |outcome: Answer| {
        play(|request| if *request == Request::List { at("1") } else { outcome.clone() })
    };
    for requests in
        of_lists.map(|cause| play(|_| Err(cause))).into_iter().chain(of_watches.map(watch_only))
    {
        let gaps = late_gaps(&requests, |request| !matches!(request, Request::Watch(..)));
        assert!(gaps.len() > 8 && gaps.iter().all(|gap| (30..=60).contains(gap)), "{requests:?}");
        assert!(requests.len() < 50, "{requests:?}");
    }
}

#[test]
fn an_outage_is_retried_within_seconds_and_costs_no_list() {
    let requests = play(|request| if *request == Request::List { at("1") } else { GONE });
    assert_eq!(requests.iter().filter(|(_, request)| *request == Request::List).count(), 1);
    assert!(late_gaps(&requests, |_| true).iter().all(|gap| *gap <= 3));
}

#[test]
fn a_server_that_is_down_behind_a_balancer_is_retried_within_seconds() {
    for answer in [BAD_GATEWAY, Err(Cause::Unanswered)] {
        let has_listed = std::cell::Cell::new(false);
        let requests = play(|_| if has_listed.replace(true) { answer.clone() } else { at("1") });
        assert!(late_gaps(&requests, |_| true).iter().all(|gap| *gap <= 3), "{requests:?}");
    }
}

#[test]
fn a_node_that_cannot_be_listed_is_polled_within_30_seconds() {
    let gaps = late_gaps(&play(|_| Ok(Outcome::Polled)), |_| true);
    assert!(gaps.len() > 15 && gaps.iter().all(|gap| (20..=30).contains(gap)), "{gaps:?}");
}

#[test]
fn retry_after_is_honoured() {
    for code in [429, 503] {
        let gaps = late_gaps(&play(|_| Err(Cause::Status(code, Some(70)))), |_| true);
        assert!(gaps.len() > 3 && gaps.iter().all(|gap| (70..=105).contains(gap)), "{gaps:?}");
    }
}

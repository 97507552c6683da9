//! How often a watcher asks under each lasting fault, in virtual time.

use std::time::{Duration, Instant};

use control::watch::Reconnects;
use model::source::{Cause, Outcome, Request};

/// The requests of ten minutes, where `answer` takes 50 ms to say what becomes of each.
fn play(answer: impl Fn(&Request) -> Result<Outcome, Cause>) -> Vec<(Duration, Request)> {
    let (mut machine, start, mut requests) = (Reconnects::default(), Instant::now(), Vec::new());
    let mut elapsed = Duration::ZERO;
    while elapsed < Duration::from_secs(600) {
        requests.push((elapsed, machine.request().clone()));
        let outcome = answer(machine.request()).map_err(|cause| cause.because(""));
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
    let version = || Outcome::At("1".into());
    let of_lists =
        [Cause::Refused, Cause::Forbidden, Cause::Untrusted, Cause::Truncated, Cause::BadReply];
    let of_watches = [
        Err(Cause::Forbidden),
        Err(Cause::Unreachable),
        Err(Cause::Status(502, None)),
        Ok(version()),
        Ok(Outcome::Broken("1".into())),
        Ok(Outcome::Expired),
    ];
    let watch_only = |outcome: Result<Outcome, Cause>| {
        play(
            |request| {
                if matches!(request, Request::Watch(_)) { outcome.clone() } else { Ok(version()) }
            },
        )
    };
    for requests in
        of_lists.map(|cause| play(|_| Err(cause))).into_iter().chain(of_watches.map(watch_only))
    {
        let gaps = late_gaps(&requests, |request| *request == Request::List);
        assert!(gaps.len() > 8 && gaps.iter().all(|gap| (30..=60).contains(gap)), "{requests:?}");
        assert!(requests.len() < 50, "{requests:?}");
    }
}

#[test]
fn an_outage_is_retried_within_seconds_and_costs_no_list() {
    let requests = play(|request| match request {
        Request::List => Ok(Outcome::At("1".into())),
        _ => Err(Cause::Unreachable),
    });
    assert_eq!(requests.iter().filter(|(_, request)| *request == Request::List).count(), 1);
    assert!(late_gaps(&requests, |_| true).iter().all(|gap| *gap <= 3));
}

#[test]
fn retry_after_is_honoured() {
    for code in [429, 503] {
        let gaps = late_gaps(&play(|_| Err(Cause::Status(code, Some(70)))), |_| true);
        assert!(gaps.len() > 3 && gaps.iter().all(|gap| (70..=105).contains(gap)), "{gaps:?}");
    }
}

use super::{at, step};
use crate::job::{Backoff, Job};

/// Lets the job start, fail at once, and returns how many seconds it then waits.
fn fail(job: &mut Job<()>, backoff: Backoff, now: f64) -> f64 {
    assert!(job.start(&mut step(now)));
    job.fail((), backoff, at(now));
    let mut step = step(now);
    assert!(!job.is_ready(&mut step));
    (step.deadline.unwrap() - at(now)).as_millis() as f64 / 1000.0
}

#[test]
fn each_backoff_grows_to_its_limit() {
    for (backoff, first, after_a_day) in [
        (Backoff::Urgent, [0.1, 0.2, 0.4, 0.8, 1.6, 3.0, 3.0], 3.0),
        (Backoff::Patient, [0.1, 0.2, 0.4, 0.8, 1.6, 3.0, 3.0], 30.0),
        (Backoff::Refused, [2.0, 2.0, 2.0, 2.0, 2.0, 3.0, 3.0], 30.0),
        (Backoff::Absent, [2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0], 6.0 * 3600.0),
    ] {
        let (mut job, mut now, mut waits) = (Job::default(), 0.0, Vec::new());
        while now < 86_400.0 {
            waits.push(fail(&mut job, backoff, now));
            now += waits[waits.len() - 1] + 0.002;
        }
        assert_eq!((&waits[..7], waits[waits.len() - 1]), (&first[..], after_a_day), "{backoff:?}");
        assert_eq!(job.failure().unwrap().attempts as usize, waits.len());
    }
}

#[test]
fn a_change_of_facts_ends_the_wait_and_a_success_ends_the_failure() {
    let mut job = Job::default();
    assert_eq!([0.0, 2.0, 6.0].map(|now| fail(&mut job, Backoff::Absent, now)), [2.0, 4.0, 8.0]);
    job.wake();
    assert_eq!(fail(&mut job, Backoff::Absent, 7.0), 2.0);
    assert_eq!(job.failure().map(|it| (it.attempts, it.since)), Some((4, at(0.0))));

    assert!(job.start(&mut step(9.0)));
    job.wake();
    assert!(!job.start(&mut step(9.5)), "it is running");
    assert_eq!(job.succeed(at(10.0)), at(9.0));
    assert!(job.failure().is_none() && job.is_ready(&mut step(10.0)));
}

#[test]
fn an_attempt_that_hung_is_retried_almost_at_once() {
    let mut job = Job::default();
    job.start(&mut step(0.0));
    job.fail((), Backoff::Refused, at(5.0));
    assert!(!job.is_ready(&mut step(5.05)) && job.is_ready(&mut step(5.1)));
}

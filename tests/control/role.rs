use super::step;
use crate::role::Role::{self, *};
use crate::role::{OtherProxy, Roles};

const PROCESS: OtherProxy = OtherProxy::Process(7);
const BY_RULES: Role = Standby(OtherProxy::Rules);

#[derive(Clone, Copy, Debug)]
enum Input {
    Finds(Option<OtherProxy>),
    SearchFails,
    KubeProxyWrites,
    ClusterChanges,
}

use Input::*;

/// Each row is a time, what happens then, and the role that must follow.
#[track_caller]
fn play(rows: &[(f64, Input, Role)]) {
    let mut roles = Roles::default();
    for &(now, input, wanted) in rows {
        let step = &mut step(now);
        match input {
            Finds(_) | SearchFails => {
                roles.advance(true, step);
                assert_eq!(step.actions.len(), 1, "no search began at {now}");
                let found = if let Finds(found) = input {
                    Ok(found)
                } else {
                    Err(std::io::ErrorKind::OutOfMemory.into())
                };
                roles.searched(found, step);
            }
            KubeProxyWrites => roles.kube_proxy_wrote(step),
            ClusterChanges => roles.cluster_changed(step.now),
        }
        assert_eq!(roles.role, wanted, "after {input:?} at {now}");
    }
}

#[test]
fn we_stand_by_exactly_while_another_proxy_is_found() {
    play(&[
        (0.0, SearchFails, Starting),
        (0.4, Finds(Some(PROCESS)), Standby(PROCESS)),
        (0.5, KubeProxyWrites, Standby(PROCESS)),
        (0.8, SearchFails, Standby(PROCESS)),
        (1.2, Finds(None), Active),
        (1.6, Finds(Some(OtherProxy::Twin)), Standby(OtherProxy::Twin)),
        (2.0, Finds(None), Active),
    ]);
}

#[test]
fn a_conflict_check_lasts_for_seven_seconds_after_the_last_write() {
    play(&[
        (0.0, Finds(None), Active),
        (10.0, KubeProxyWrites, Checking),
        (10.0, Finds(None), Checking),
        (12.0, KubeProxyWrites, Checking),
        (18.5, Finds(None), Checking),
        (19.0, SearchFails, Checking),
        (19.4, Finds(None), Active),
        (200.0, KubeProxyWrites, Checking),
        (200.0, Finds(Some(PROCESS)), Standby(PROCESS)),
    ]);
}

#[test]
fn writes_prove_nothing_if_they_come_in_one_burst_or_far_apart() {
    for gap in [0.5, 91.0] {
        let writes = (1..10).map(|count| (f64::from(count) * gap, KubeProxyWrites, Checking));
        play(&Vec::from_iter([(0.0, Finds(None), Active)].into_iter().chain(writes)));
    }
}

#[test]
fn rules_that_keep_coming_back_are_a_proxy_until_they_fall_silent() {
    play(&[
        (0.0, Finds(None), Active),
        (30.0, KubeProxyWrites, Checking),
        (60.0, KubeProxyWrites, Checking),
        (90.0, KubeProxyWrites, Checking),
        (120.0, KubeProxyWrites, BY_RULES),
        (149.0, Finds(None), BY_RULES),
        (150.0, Finds(None), Active),
        // It was still there, so the next silence must last twice as long.
        (160.0, KubeProxyWrites, BY_RULES),
        (219.0, Finds(None), BY_RULES),
        (219.5, KubeProxyWrites, BY_RULES),
        (230.0, ClusterChanges, BY_RULES),
        (239.0, Finds(None), BY_RULES),
        (240.0, Finds(None), Active),
    ]);
}

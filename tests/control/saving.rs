use std::time::Duration;

use model::Cluster;
use model::objects::{Object, Service};

use super::step;
use crate::saving::Saving;
use crate::{Action, HostAction, Saved};

/// Each row is a time, what happens then, and whether a write must begin. It ends at once.
#[track_caller]
fn play(rows: &[(f64, &str, bool)]) {
    let (mut saving, mut cluster) = (Saving::default(), Cluster::default());
    for (row, &(now, words, is_wanted)) in rows.iter().enumerate() {
        let name = if words.contains("add") { row.to_string().into() } else { "web".into() };
        if words.contains("add") || words.contains("edit") {
            let service =
                Service { name, affinity_seconds: Some(row as u32), ..Service::default() };
            cluster.put(Object::Service(service.into()).into_item());
        }
        let (step, age) = (&mut step(now), Duration::ZERO);
        let state = || Saved { objects: Vec::new(), memos: Vec::new(), age };
        saving.advance(&cluster, words.contains("stop"), state, step);
        let has_begun = matches!(step.actions[..], [Action::Host(HostAction::SaveSnapshot(..))]);
        if has_begun {
            saving.saved(if words.contains("full") { Err("full".into()) } else { Ok(1) }, step.now);
        }
        assert_eq!(has_begun, is_wanted, "at {now}");
        assert_eq!(saving.lacks_withdrawals_of(&cluster), words.contains("behind"), "at {now}");
    }
}

#[test]
fn an_addition_waits_for_a_minute_and_a_withdrawal_for_four_seconds() {
    play(&[
        (0.0, "edit", true),
        (10.0, "add", false),
        (60.0, "", true),
        (61.0, "edit, behind", false),
        (63.9, "edit, behind", false),
        (64.0, "", true),
        (70.0, "edit", true),
        (129.9, "", false),
    ]);
}

#[test]
fn a_failed_write_is_repeated_and_the_last_one_does_not_wait() {
    play(&[
        (0.0, "edit", true),
        (10.0, "edit, full, behind", true),
        (13.9, "behind", false),
        (14.0, "", true),
        (14.1, "stop", true),
        (99.0, "stop", false),
    ]);
}

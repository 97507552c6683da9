//! When the snapshot is written, and when it is used.

use std::time::{Duration, Instant};

use tokio::task::JoinHandle;

use super::Shared;
use crate::api::client::Client;
use crate::api::snapshot::{self, Snapshot};
use crate::clock;
use crate::status::Origin;
use crate::status::problems::Reason;

/// SD cards wear.
const WRITE_INTERVAL: Duration = Duration::from_secs(60);
/// A disk that hangs must not hold up a shutdown.
const EXIT_WAIT: Duration = Duration::from_secs(3);
const SUBJECT: &str = "the snapshot";
/// Holds the id of a boot that has had fresh data, which a snapshot on a read-only disk cannot say.
/// It is outside our folder in /run, since systemd removes that at each stop.
const FRESH_BOOT: &str = "/run/edge-kube-proxy.boot";

pub struct Checkpoint {
    /// `None` if the objects come from a file, which is its own snapshot.
    client: Option<Client>,
    /// The cluster's revision that the file on disk holds.
    saved: Option<u64>,
    not_before: Instant,
    writing: Option<JoinHandle<Result<(), String>>>,
}

impl Checkpoint {
    pub fn new(client: Option<Client>) -> Checkpoint {
        Checkpoint { client, saved: None, not_before: Instant::now(), writing: None }
    }

    pub async fn tick(&mut self, shared: &Shared) {
        if self.writing.as_ref().is_some_and(JoinHandle::is_finished) {
            self.finish(shared).await;
        }
        if self.writing.is_none() && Instant::now() >= self.not_before {
            self.begin(shared);
        }
    }

    pub async fn save_on_exit(&mut self, shared: &Shared) {
        let save = async {
            self.finish(shared).await;
            self.begin(shared);
            self.finish(shared).await;
        };
        if tokio::time::timeout(EXIT_WAIT, save).await.is_err() {
            log::warn!("the disk is slow; leaving without a new snapshot");
        }
    }

    fn begin(&mut self, shared: &Shared) {
        let (Some(client), Some(dir)) = (self.client.clone(), shared.settings.state_dir.clone())
        else {
            return;
        };
        let (cluster, status) = (shared.cluster.borrow(), shared.status());
        if status.origin != Origin::Live || self.saved == Some(cluster.revision()) {
            return;
        }
        (self.saved, self.not_before) = (Some(cluster.revision()), Instant::now() + WRITE_INTERVAL);
        let (objects, node, age) =
            (cluster.objects(), shared.settings.node_name.clone(), status.data_age());
        self.writing = Some(tokio::task::spawn_blocking(move || {
            let _best_effort = std::fs::write(FRESH_BOOT, snapshot::boot_id());
            let cluster = client.check().map_err(|failure| failure.message)?.cluster_identity();
            let mut snapshot = Snapshot::new(cluster, &node, objects);
            snapshot.header.written_at = snapshot.header.written_at.saturating_sub(age as u64);
            snapshot
                .save(&dir)
                .map_err(|error| format!("{}: {error}", snapshot::path_in(&dir).display()))
        }));
    }

    async fn finish(&mut self, shared: &Shared) {
        let Some(writing) = self.writing.take() else { return };
        match writing.await.unwrap_or_else(|error| Err(error.to_string())) {
            Ok(()) => {
                shared.status().counters.snapshot_writes += 1;
                shared.problems().recover(Reason::SnapshotFailing, SUBJECT);
            }
            Err(cause) => {
                self.saved = None;
                let message = format!(
                    "cannot write the snapshot: {cause}; a boot without the API server needs it"
                );
                shared.problems().fail(Reason::SnapshotFailing, SUBJECT, message);
            }
        }
    }
}

/// Fills the cluster from the snapshot, if there is one that fits.
pub fn restore(shared: &Shared, client: &Client) {
    let Some(dir) = &shared.settings.state_dir else { return };
    // A kubeconfig that is not there yet names no other cluster.
    let cluster = client.check().ok().map(|access| access.cluster_identity());
    let snapshot = match Snapshot::load_for(dir, cluster.as_deref(), &shared.settings.node_name) {
        Ok(Some(snapshot)) => snapshot,
        Ok(None) => return,
        Err(cause) => {
            return shared.problems().fail(
                Reason::SnapshotFailing,
                SUBJECT,
                format!("{cause}; not using it"),
            );
        }
    };
    let (age, same_boot) = (snapshot.age(), snapshot.is_from_this_boot());
    let caveat = if same_boot { "" } else { ", without this node's pods, since it has rebooted" };
    log::warn!(
        "the API server does not answer; serving from a snapshot {} old{caveat}",
        clock::roughly(age)
    );
    snapshot
        .objects
        .into_iter()
        .for_each(|object| shared.cluster.borrow_mut().put(object.into_item()));
    // After a reboot, rules may also stand because a firewall service has restored old ones.
    let trusts_rules =
        same_boot || std::fs::read_to_string(FRESH_BOOT).is_ok_and(|id| id == snapshot::boot_id());
    let mut status = shared.status();
    (status.origin, status.stale) =
        (Origin::Snapshot { trusts_rules }, Some((Instant::now(), age)));
    shared.wake.notify_one();
}

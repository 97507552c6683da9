//! Reads and writes the snapshot, on a thread of its own: an SD card can stall for seconds.

use std::path::PathBuf;
use std::time::Duration;

use control::LoadedSnapshot;
use model::objects::Object;
use model::settings::Settings;

use crate::api::client::Client;
use crate::api::snapshot::{self, LoadError, SaveError, Snapshot};
use crate::threads::Worker;

/// This file holds the boot id once we have had fresh objects, which a snapshot on a read-only disk
/// cannot record. It is outside our folder in /run, since systemd removes that at each stop.
const FRESH_BOOT: &str = "/run/edge-kube-proxy.boot";

#[derive(Clone)]
pub struct Disk {
    worker: Worker,
    dir: PathBuf,
    client: Client,
    node_name: String,
}

impl Disk {
    /// Returns `None` if no snapshot is kept.
    pub fn start(settings: &Settings, client: Option<Client>) -> std::io::Result<Option<Disk>> {
        let Some((dir, client)) = settings.state_dir.clone().zip(client) else { return Ok(None) };
        let node_name = settings.node_name.clone();
        Ok(Some(Disk { worker: Worker::start("disk")?, dir, client, node_name }))
    }

    pub fn read(&self) -> impl Future<Output = Result<Option<LoadedSnapshot>, LoadError>> + use<> {
        let Disk { worker, dir, client, node_name } = self.clone();
        worker.run(move || {
            // While the kubeconfig is missing, the snapshot is assumed to be of the right cluster.
            let cluster = client.check().ok().map(|access| access.cluster_identity());
            Ok(Snapshot::load_for(&dir, cluster.as_deref(), &node_name)?.map(|snapshot| {
                let is_from_this_boot = snapshot.is_from_this_boot();
                // Rules that exist after a reboot may be old ones that a firewall service has
                // restored.
                let had_fresh_data =
                    std::fs::read_to_string(FRESH_BOOT).is_ok_and(|id| id == snapshot::boot_id());
                LoadedSnapshot {
                    age: Duration::from_secs_f64(snapshot.age()),
                    objects: snapshot.objects,
                    is_from_this_boot,
                    trusts_rules: is_from_this_boot || had_fresh_data,
                }
            }))
        })
    }

    pub fn save(
        &self,
        objects: Vec<Object>,
        age: Duration,
    ) -> impl Future<Output = Result<(), SaveError>> + use<> {
        let Disk { worker, dir, client, node_name } = self.clone();
        worker.run(move || {
            let _best_effort = std::fs::write(FRESH_BOOT, snapshot::boot_id());
            let mut snapshot =
                Snapshot::new(client.check()?.cluster_identity(), &node_name, objects);
            snapshot.header.written_at = snapshot.header.written_at.saturating_sub(age.as_secs());
            snapshot
                .save(&dir)
                .map_err(|cause| SaveError::Disk { path: snapshot::path_in(&dir), cause })
        })
    }
}

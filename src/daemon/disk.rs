//! Reads and writes the snapshot, on a thread of its own: an SD card can stall for seconds.

use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use control::{LoadedSnapshot, Saved, Unsaved};
use model::failover::Memo;
use model::settings::Settings;

use crate::api::client::Client;
use crate::api::snapshot::{self, LoadError, Part, SaveError, Snapshot, Store};
use crate::threads::Worker;

/// Tells the next process of this boot what the rules have that the snapshot lacks, which a read-only
/// disk could not. It is outside our folder in /run, since systemd removes that at each stop.
const MARKER: &str = "/run/edge-kube-proxy.boot";

pub struct Disk {
    worker: Worker,
    client: Client,
    settings: Arc<Settings>,
    store: Arc<Mutex<Store>>,
    boot_id: Rc<str>,
}

impl Disk {
    /// Returns `None` if no snapshot is kept.
    pub fn start(settings: &Settings, client: Option<Client>) -> std::io::Result<Option<Disk>> {
        let Some((dir, client)) = settings.state_dir.clone().zip(client) else { return Ok(None) };
        Ok(Some(Disk {
            worker: Worker::start("disk")?,
            client,
            settings: settings.clone().into(),
            store: Mutex::new(Store::new(dir)).into(),
            boot_id: snapshot::boot_id().into(),
        }))
    }

    pub fn mark(&self, unsaved: Unsaved) {
        let _best_effort = std::fs::write(MARKER, format!("{} {unsaved}", self.boot_id));
    }

    fn read_marker(&self) -> Option<Unsaved> {
        let text = std::fs::read_to_string(MARKER).ok()?;
        Some(text.strip_prefix(&*self.boot_id)?.trim().parse().unwrap_or_default())
    }

    pub fn read(&self) -> impl Future<Output = Result<Option<LoadedSnapshot>, LoadError>> + use<> {
        let (client, settings, marked) =
            (self.client.clone(), self.settings.clone(), self.read_marker());
        self.worker.run(move || {
            let Some(dir) = &settings.state_dir else { return Ok(None) };
            // While the kubeconfig is missing, the snapshot is assumed to be of the right cluster.
            let access = client.check().ok();
            Ok(Snapshot::load_for(dir, access.as_ref(), &settings, Part::Whole)?.map(|snapshot| {
                let is_from_this_boot = snapshot.is_from_this_boot();
                LoadedSnapshot {
                    age: Duration::from_secs_f64(snapshot.age()),
                    objects: snapshot.objects,
                    is_from_this_boot,
                    unsaved: marked.or(is_from_this_boot.then_some(Unsaved::Additions)),
                }
            }))
        })
    }

    /// A snapshot that cannot be used is reported only once its objects are needed.
    pub fn read_memos(&self) -> impl Future<Output = Vec<Memo>> + use<> {
        let (client, settings) = (self.client.clone(), self.settings.clone());
        self.worker.run(move || {
            let load = |dir| {
                Snapshot::load_for(dir, client.check().ok().as_ref(), &settings, Part::Memos)
                    .ok()?
            };
            settings.state_dir.as_deref().and_then(load).map(|it| it.memos).unwrap_or_default()
        })
    }

    /// Returns how many bytes were written.
    pub fn save(
        &self,
        Saved { objects, memos, age }: Saved,
        is_last: bool,
    ) -> impl Future<Output = Result<u64, SaveError>> + use<> {
        let (client, settings, store) =
            (self.client.clone(), self.settings.clone(), self.store.clone());
        self.worker.run(move || {
            let mut store = store.lock().unwrap_or_else(PoisonError::into_inner);
            // The kubeconfig names the objects' cluster only while it is being watched.
            let cluster = match (client.check(), store.cluster()) {
                (Ok(access), known) if known.is_none() || age.is_zero() => {
                    snapshot::cluster_identity(&access)
                }
                (_, Some(known)) => known.into(),
                (access, None) => snapshot::cluster_identity(&access?),
            };
            let mut snapshot =
                Snapshot { memos, ..Snapshot::new(cluster, &settings.node_name, objects) };
            snapshot.header.current_at = snapshot.header.current_at.saturating_sub(age.as_secs());
            snapshot.header.versions = *client.versions();
            store.save(snapshot, is_last)
        })
    }
}

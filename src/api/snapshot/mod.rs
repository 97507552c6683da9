//! The last complete state, kept on disk for a boot without an API server.

mod format;
mod store;

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use control::timers::POD_ADDRESSES_LAST;
use model::failover::Memo;
use model::objects::{Endpoint, Object};
use model::settings::Settings;
use model::source::Versions;
use ring::digest;
use serde::{Deserialize, Serialize};

use super::certificates;
use super::kubeconfig::Access;
use crate::document::MIB;

pub use store::{SaveError, Store};

const MAX_BYTES: u64 = 256 * MIB;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
    pub format: u32,
    /// What [`cluster_identity`] returned.
    pub cluster: String,
    pub node: String,
    pub boot_id: String,
    /// When the objects were last known to be current, in seconds since 1970.
    #[serde(rename = "written_at")]
    pub current_at: u64,
    /// The objects are no newer than this.
    pub versions: Versions,
}

#[derive(Debug, PartialEq)]
pub struct Snapshot {
    pub header: Header,
    /// In the order of [`model::Cluster::objects`].
    pub objects: Vec<Object>,
    /// Sorted.
    pub memos: Vec<Memo>,
}

/// What to read of a snapshot.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Whole,
    /// The objects are skipped, which saves nearly all of the time and memory.
    Memos,
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("snapshot {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("snapshot {}: it belongs to another cluster or node", .0.display())]
    Foreign(PathBuf),
}

fn path_in(state_dir: &Path) -> PathBuf {
    state_dir.join("snapshot")
}

pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}

/// The server's URL, a hash of the whole CA bundle, and one of each certificate in it. A certificate
/// is hashed as PEM, so that it has the hash of a bundle that holds nothing else.
pub fn cluster_identity(access: &Access) -> String {
    let hash = |bytes: &[u8]| BASE64.encode(digest::digest(&digest::SHA256, bytes.trim_ascii()));
    let bundle = access.authority.as_ref();
    let mut identity = format!("{} {}", access.server, hash(bundle.map_or(&[], |it| &it.bytes)));
    for der in bundle.and_then(|it| certificates::read_all(it).ok()).unwrap_or_default() {
        let lines: String = der.chunks(48).map(|chunk| BASE64.encode(chunk) + "\n").collect();
        let pem = format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----");
        identity += &format!(" {}", hash(pem.as_bytes()));
    }
    identity
}

/// One authority in common is enough, since a rotation adds the new one before it removes the old.
fn is_same_cluster(one: &str, other: &str) -> bool {
    let (mut ones, mut others) = (one.split(' '), other.split(' '));
    ones.next() == others.next() && ones.any(|hash| others.clone().any(|it| it == hash))
}

impl Snapshot {
    pub fn new(cluster: String, node: &str, objects: Vec<Object>) -> Snapshot {
        let (node, current_at) = (node.to_owned(), crate::clock::now() as u64);
        let (format, versions) = (format::VERSION, Versions::default());
        let header = Header { format, cluster, node, boot_id: boot_id(), current_at, versions };
        Snapshot { header, objects, memos: Vec::new() }
    }

    pub fn age(&self) -> f64 {
        (crate::clock::now() - self.header.current_at as f64).max(0.0)
    }

    pub fn is_from_this_boot(&self) -> bool {
        self.header.boot_id == boot_id()
    }

    fn open(path: &Path, part: Part) -> io::Result<Snapshot> {
        Snapshot::read_part(&mut BufReader::new(File::open(path)?.take(MAX_BYTES)), part)
    }

    /// Loads the snapshot, or returns `None` if there is no file. Pods that may have lost their
    /// addresses are left out. Without `access`, a snapshot of any cluster is accepted.
    pub fn load_for(
        state_dir: &Path,
        access: Option<&Access>,
        settings: &Settings,
        part: Part,
    ) -> Result<Option<Snapshot>, LoadError> {
        let path = path_in(state_dir);
        let mut snapshot = match Snapshot::open(&path, part) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(|cause| LoadError::Unreadable { path: path.clone(), cause })?,
        };
        let is_ours = |access| is_same_cluster(&cluster_identity(access), &snapshot.header.cluster);
        if !access.is_none_or(is_ours) || settings.node_name != snapshot.header.node {
            return Err(LoadError::Foreign(path));
        }
        snapshot.drop_outdated_pods(settings);
        Ok(Some(snapshot))
    }

    /// Removes the endpoints whose addresses other pods may hold by now: this node's pods after a
    /// reboot, and all others after a week. Endpoints that are no pods stay, and so do those at the
    /// node's own addresses, such as a local API server.
    fn drop_outdated_pods(&mut self, settings: &Settings) {
        let has_rebooted = !self.is_from_this_boot();
        let is_old = self.age() > POD_ADDRESSES_LAST.as_secs_f64();
        let node = self.objects.iter().find_map(|object| match object {
            Object::Node(node) => Some(node.clone()),
            _ => None,
        });
        let node = node.unwrap_or_default();
        let is_in = |ranges: &[ipnet::IpNet], ip: IpAddr| ranges.iter().any(|it| it.contains(&ip));
        let is_outdated = |endpoint: &Endpoint| match &endpoint.node {
            _ if node.addresses.contains(&endpoint.ip) => false,
            Some(name) if name.eq_ignore_ascii_case(&settings.node_name) => has_rebooted,
            _ if is_in(&node.pod_cidrs, endpoint.ip) => has_rebooted,
            None if endpoint.pod.is_none() => {
                is_old && is_in(&settings.traffic.cluster_cidrs, endpoint.ip)
            }
            _ => is_old,
        };
        self.memos.retain(|memo| match memo {
            Memo::Held(held) => !(is_old || (held.is_local && has_rebooted)),
            Memo::Answered { .. } => !is_old,
        });
        for object in &mut self.objects {
            let Object::Slice(slice) = object else { continue };
            for group in &mut Arc::make_mut(slice).groups {
                let kept = group.endpoints.iter().filter(|endpoint| !is_outdated(endpoint));
                group.endpoints = kept.cloned().collect();
            }
        }
    }
}

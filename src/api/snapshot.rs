//! The last complete state, kept on disk for a boot without an API server.
//!
//! Format 1 is lines of JSON: a [`Header`], one [`Object`] per line, and a last line with the
//! SHA-256 of all before it. Every later release must read it; `tests/data/snapshot-v1` checks that.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use model::objects::Object;
use ring::digest;
use serde::{Deserialize, Serialize};

use super::stream::MAX_OBJECT_BYTES;
use crate::document::MIB;

const FORMAT: u32 = 1;
const NEED: &str = "it is needed only to serve Services after a boot without the API server";
const MAX_BYTES: u64 = 256 * MIB;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
    pub format: u32,
    /// The server's URL and a hash of its certificate authority.
    pub cluster: String,
    pub node: String,
    pub boot_id: String,
    /// Seconds since 1970.
    pub written_at: u64,
}

#[derive(Debug, PartialEq)]
pub struct Snapshot {
    pub header: Header,
    pub objects: Vec<Object>,
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("snapshot {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("snapshot {}: it belongs to another cluster or node", .0.display())]
    Foreign(PathBuf),
}

#[derive(Debug, thiserror::Error)]
pub enum SaveError {
    #[error("cannot write the snapshot: {}: {cause}; {NEED}", path.display())]
    Disk { path: PathBuf, cause: io::Error },
    /// The kubeconfig could not be read, so the snapshot cannot record which cluster it belongs to.
    #[error("cannot write the snapshot: {0}; {NEED}")]
    NoCluster(#[from] model::source::Failure),
}

pub fn path_in(state_dir: &Path) -> PathBuf {
    state_dir.join("snapshot")
}

pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}

impl Snapshot {
    pub fn new(cluster: String, node: &str, objects: Vec<Object>) -> Snapshot {
        let (node, written_at) = (node.to_owned(), crate::clock::now() as u64);
        let header = Header { format: FORMAT, cluster, node, boot_id: boot_id(), written_at };
        Snapshot { header, objects }
    }

    /// Replaces the file in one step, so that a crash or a full disk leaves the old one whole.
    pub fn save(&self, state_dir: &Path) -> io::Result<()> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(state_dir)?;
        let temporary = state_dir.join("snapshot.new");
        let _left_by_a_crash = fs::remove_file(&temporary);
        let file = File::options().write(true).create_new(true).mode(0o600).open(&temporary)?;
        let saved = (self.write(&mut BufWriter::new(&file)))
            .and_then(|()| file.sync_all())
            .and_then(|()| fs::rename(&temporary, path_in(state_dir)));
        if saved.is_err() {
            let _best_effort = fs::remove_file(&temporary);
        }
        saved.and_then(|()| File::open(state_dir)?.sync_all())
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut checksum = digest::Context::new(&digest::SHA256);
        let mut line = serde_json::to_vec(&self.header)?;
        let mut objects = self.objects.iter();
        loop {
            line.push(b'\n');
            checksum.update(&line);
            out.write_all(&line)?;
            line.clear();
            let Some(object) = objects.next() else { break };
            serde_json::to_writer(&mut line, object)?;
        }
        out.write_all(trailer(checksum).as_bytes())?;
        out.flush()
    }

    pub fn age(&self) -> f64 {
        (crate::clock::now() - self.header.written_at as f64).max(0.0)
    }

    pub fn is_from_this_boot(&self) -> bool {
        self.header.boot_id == boot_id()
    }

    /// Loads the snapshot, or returns `None` if there is no file. After a reboot, this node's own
    /// pods are left out. If `cluster` is `None`, a snapshot of any cluster is accepted.
    pub fn load_for(
        state_dir: &Path,
        cluster: Option<&str>,
        node: &str,
    ) -> Result<Option<Snapshot>, LoadError> {
        let path = path_in(state_dir);
        let read = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file.and_then(|file| Snapshot::read(&mut BufReader::new(file.take(MAX_BYTES)))),
        };
        let mut snapshot =
            read.map_err(|cause| LoadError::Unreadable { path: path.clone(), cause })?;
        if cluster.is_some_and(|cluster| cluster != snapshot.header.cluster)
            || node != snapshot.header.node
        {
            return Err(LoadError::Foreign(path));
        }
        if !snapshot.is_from_this_boot() {
            snapshot.drop_local_pods();
        }
        Ok(Some(snapshot))
    }

    pub fn read(input: &mut dyn BufRead) -> io::Result<Snapshot> {
        let damaged = |how: &str| io::Error::other(format!("damaged: {how}"));
        let mut checksum = digest::Context::new(&digest::SHA256);
        let mut next_line = || {
            let mut line = Vec::new();
            let length = input.take(MAX_OBJECT_BYTES as u64).read_until(b'\n', &mut line)?;
            if length == 0 { Err(damaged("it is cut short")) } else { Ok(line) }
        };
        let (mut line, mut objects) = (next_line()?, Vec::new());
        let header @ Header { format, .. } =
            serde_json::from_slice(&line).map_err(|_| damaged("its header is not valid"))?;
        if format != FORMAT {
            let why =
                format!("this version of edge-kube-proxy cannot read snapshot format {format}");
            return Err(io::Error::other(why));
        }
        loop {
            checksum.update(&line);
            line = next_line()?;
            if line.starts_with(br#"{"sha256":"#) {
                break;
            }
            let object = serde_json::from_slice(&line);
            objects.push(object.map_err(|_| damaged("a line is not a valid object"))?);
        }
        let is_whole = line.trim_ascii() == trailer(checksum).trim().as_bytes();
        if is_whole { Ok(Snapshot { header, objects }) } else { Err(damaged("wrong checksum")) }
    }

    /// Removes the endpoints of this node's pods. After a reboot they have new addresses, and
    /// another pod may hold an old one. Endpoints at the node's own addresses, such as a local API
    /// server, are kept.
    fn drop_local_pods(&mut self) {
        let node = self.objects.iter().find_map(|object| match object {
            Object::Node(node) => Some(node.clone()),
            _ => None,
        });
        let node = node.unwrap_or_default();
        for object in &mut self.objects {
            let Object::Slice(slice) = object else { continue };
            for group in &mut std::sync::Arc::make_mut(slice).groups {
                let mut endpoints = std::mem::take(&mut group.endpoints).into_vec();
                endpoints.retain(|endpoint| {
                    let is_local = endpoint.node.as_deref() == Some(&self.header.node)
                        || node.pod_cidrs.iter().any(|pods| pods.contains(&endpoint.ip));
                    !is_local || node.addresses.contains(&endpoint.ip)
                });
                group.endpoints = endpoints.into();
            }
        }
    }
}

fn trailer(checksum: digest::Context) -> String {
    let hex: String = checksum.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{{\"sha256\":\"{hex}\"}}\n")
}

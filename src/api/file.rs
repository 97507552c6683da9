//! `--from-file`: reads objects from a file or a folder of files, and again whenever they change.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use model::Sort;
use model::objects::{Kind, Name, Object, Slice};
use model::source::{Cause, Content, Failure, Item, Update};

use super::resource::BadKind;
use super::snapshot::{Header, Snapshot};
use super::wire::{self, Parser};
use super::{Resource, stream};
use crate::document::{self, MAX_OBJECTS_BYTES, MIB};

const MAX_OBJECTS: usize = 100_000;
const MAX_ADDRESSES: usize = 500_000;
const POLL_EVERY: Duration = Duration::from_millis(500);
/// A changed file must stay unchanged for this long before it is used, because it may be half
/// written.
const SETTLE_FOR: Duration = Duration::from_millis(100);

/// This bounds the recursion. Real files seldom have even one List inside another.
const MAX_LIST_NESTING: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Document(#[from] document::Error),
    #[error("document {0}: {1}")]
    InDocument(usize, Box<Error>),
    #[error("not a Kubernetes object: it has no `kind`")]
    NoKind,
    #[error(transparent)]
    BadKind(#[from] BadKind),
    #[error("not a list: it has no `items`")]
    NoItems,
    #[error("`items` is not a list")]
    BadItems,
    #[error("its lists are nested deeper than {MAX_LIST_NESTING} levels")]
    ListsTooDeep,
    #[error(
        "there are over {MAX_OBJECTS} objects, or over {MAX_ADDRESSES} addresses and ports in them"
    )]
    TooMany,
    #[error("cannot read it as a snapshot: {0}")]
    Snapshot(std::io::Error),
    #[error("this is an error reply from an API server, not an object: {0}")]
    ServerError(String),
}

/// The inode, size and change time of each file at a path. It differs whenever their contents may
/// have changed.
#[derive(PartialEq)]
pub struct FileStamp(Vec<(PathBuf, Option<[i64; 4]>)>);

impl FileStamp {
    pub fn of(path: &Path) -> FileStamp {
        let stamp = |file: PathBuf| {
            let metadata = file.metadata().ok();
            (file, metadata.map(|m| [m.ino() as i64, m.len() as i64, m.ctime(), m.ctime_nsec()]))
        };
        FileStamp(files_at(path).unwrap_or_default().into_iter().map(stamp).collect())
    }
}

/// Sends the objects at `path`, and sends them again after each change.
pub fn follow(path: &Path, node_name: &str, mut send: impl FnMut(Update)) -> ! {
    let mut send_all = |items: Result<Vec<Item>, Failure>| match items {
        Ok(items) => as_lists(items).for_each(&mut send),
        Err(failure) => send(Update::Failed(Kind::Service, failure)),
    };
    let mut stamp = FileStamp::of(path);
    send_all(read(path, node_name));
    loop {
        std::thread::sleep(POLL_EVERY);
        let seen = FileStamp::of(path);
        if seen == stamp {
            continue;
        }
        std::thread::sleep(SETTLE_FOR);
        let items = read(path, node_name);
        if FileStamp::of(path) != seen {
            continue;
        }
        stamp = seen;
        send_all(items);
    }
}

/// The updates that make `items` the complete state.
pub fn as_lists(items: Vec<Item>) -> impl Iterator<Item = Update> {
    (Kind::ALL.into_iter().map(Update::ListBegins))
        .chain(items.into_iter().map(Update::Listed))
        .chain(Kind::ALL.into_iter().map(Update::ListEnds))
        .chain(Kind::WATCHED.into_iter().map(Update::Watching))
}

pub fn read(path: &Path, node_name: &str) -> Result<Vec<Item>, Failure> {
    let named = |file: &Path, cause: &dyn ToString| {
        Cause::BadFile.because(format!("{}: {}", file.display(), cause.to_string()))
    };
    let files = files_at(path).map_err(|error| named(path, &error))?;
    let sizes = files.iter().filter_map(|file| Some(file.metadata().ok()?.len()));
    if sizes.sum::<u64>() > MAX_OBJECTS_BYTES {
        return Err(named(
            path,
            &format!("larger than the limit of {} MiB", MAX_OBJECTS_BYTES / MIB),
        ));
    }
    let mut reader = Reader::new(node_name);
    for file in &files {
        let text =
            document::read_text(file, MAX_OBJECTS_BYTES).map_err(|error| named(file, &error))?;
        reader.add(&text).map_err(|cause| named(file, &cause))?;
    }
    // An empty file far more often comes from a failed `kubectl get > file` than from a wish to
    // remove every Service.
    if let Some(file) = files.first().filter(|_| reader.documents == 0) {
        let cause = "the file is empty; to serve nothing, write a List with no items";
        return Err(named(file, &cause));
    }
    Ok(reader.finish())
}

fn snapshot_header(text: &str) -> Option<Header> {
    let line = text.trim_start().lines().next().filter(|line| line.starts_with(r#"{"format":"#))?;
    serde_json::from_str(line).ok().filter(|header: &Header| !header.node.is_empty())
}

/// The node that wrote the file, if that is a snapshot.
pub fn node_of_snapshot(path: &Path) -> Option<String> {
    // A pipe can be read only once.
    let (file, mut start) = (path.is_file().then(|| std::fs::File::open(path))?.ok()?, Vec::new());
    file.take(64 * 1024).read_to_end(&mut start).ok()?;
    Some(snapshot_header(&document::decode(&start))?.node)
}

fn files_at(path: &Path) -> std::io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in path.read_dir()? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        let is_manifest = [".yaml", ".yml", ".json"].iter().any(|ending| name.ends_with(ending));
        if is_manifest && !name.starts_with('.') && !entry.path().is_dir() {
            files.push(entry.path());
        }
    }
    files.order();
    Ok(files)
}

/// Collects the objects of one or more files.
#[derive(Default)]
pub struct Reader<'a> {
    node_name: &'a str,
    parser: Parser,
    documents: usize,
    addresses: usize,
    items: Vec<Item>,
    from_endpoints: Vec<Item>,
}

impl<'a> Reader<'a> {
    pub fn new(node_name: &'a str) -> Self {
        Reader { node_name, ..Reader::default() }
    }

    pub fn add(&mut self, text: &str) -> Result<(), Error> {
        if snapshot_header(text).is_some() {
            // Its checksums are of lines that end as they were written.
            let lines = text.trim().replace("\r\n", "\n");
            let objects = Snapshot::read(&mut lines.as_bytes()).map_err(Error::Snapshot)?.objects;
            let is_wanted = |it: &Item| it.kind != Kind::Node || *it.name == *self.node_name;
            self.items.extend(objects.into_iter().map(Object::into_item).filter(is_wanted));
            self.documents += 1;
            return Ok(());
        }
        for (index, json) in document::to_json(text)?.into_iter().enumerate() {
            self.documents += 1;
            // `jq .items` prints a bare array.
            let json = match json.first() {
                Some(b'[') => [br#"{"kind":"List","items":"#, &json[..], b"}"].concat().into(),
                _ => json,
            };
            self.add_object(&json, "", 0)
                .map_err(|cause| Error::InDocument(index + 1, cause.into()))?;
        }
        Ok(())
    }

    fn add_object(&mut self, json: &[u8], implied_kind: &str, depth: usize) -> Result<(), Error> {
        let text = |field| {
            let value = stream::field(json, field).unwrap_or_default();
            serde_json::from_slice::<String>(value).unwrap_or_default()
        };
        let kind = text("kind");
        let kind = if kind.is_empty() { implied_kind } else { kind.trim() };
        if kind.is_empty() {
            return Err(Error::NoKind);
        }
        // Treat anything with `items` as a list, so that a typo in a list's kind cannot hide its
        // objects.
        match stream::field(json, "items") {
            Some(_) if depth == MAX_LIST_NESTING => return Err(Error::ListsTooDeep),
            Some(b"null") => return Ok(()),
            Some(items) => {
                let item_kind = kind.strip_suffix("List").unwrap_or_default();
                let mut items = stream::elements(items).ok_or(Error::BadItems)?;
                return items.try_for_each(|item| self.add_object(item, item_kind, depth + 1));
            }
            None if kind == "List" => return Err(Error::NoItems),
            None if kind == "Status" => return Err(Error::ServerError(text("message"))),
            None => {}
        }
        // Other API groups have kinds of these names too, such as Knative's Service.
        let version = text("apiVersion");
        let group = version.split_once('/').map(|(group, _)| group);
        let is_service_cidr = group == Some("networking.k8s.io") && kind == "ServiceCIDR";
        if group.is_some_and(|group| group != "discovery.k8s.io") && !is_service_cidr {
            return Ok(());
        }
        let Some(resource) = Resource::named(kind)? else {
            return Ok(());
        };
        let item = match stream::exceeded_limit(json.len()) {
            Some(limit) => wire::unreadable(resource, json, limit),
            None => self.parser.parse(resource, json),
        };
        self.addresses += addresses_in(&item);
        if self.addresses > MAX_ADDRESSES
            || self.items.len() + self.from_endpoints.len() == MAX_OBJECTS
        {
            return Err(Error::TooMany);
        }
        match resource {
            Resource::Nodes if !item.name.eq_ignore_ascii_case(self.node_name) => {}
            Resource::Endpoints => self.from_endpoints.push(item),
            _ => self.items.push(item),
        }
        Ok(())
    }

    /// Returns all objects. A dump of a cluster has both Endpoints and EndpointSlices for each
    /// Service. Only the slices are then kept, because they hold more detail.
    pub fn finish(mut self) -> Vec<Item> {
        let service_of = |item: &Item| Some(slice_in(item)?.service.clone());
        let sliced: HashSet<Name> = self.items.iter().filter_map(service_of).collect();
        self.from_endpoints
            .retain(|item| service_of(item).is_none_or(|name| !sliced.contains(&name)));
        self.items.append(&mut self.from_endpoints);
        note_unmatched_ports(&mut self.items);
        note_missing_services(&mut self.items);
        let mut seen = BTreeSet::new();
        let repeated = |item: &&mut Item| !seen.insert((item.kind, item.name.clone()));
        for item in self.items.iter_mut().filter(repeated) {
            let warning = "this object is defined more than once; using the last definition";
            item.warning.get_or_insert(warning.into());
        }
        self.items
    }
}

/// How many addresses and ports an object has.
fn addresses_in(item: &Item) -> usize {
    match &item.content {
        Content::Object(Object::Slice(slice)) => {
            slice.groups.iter().map(|group| 1 + group.endpoints.len() + group.ports.len()).sum()
        }
        Content::Object(Object::Service(service)) => {
            let ranges = service.source_ranges.as_ref().map_or(0, |ranges| ranges.len());
            service.ports.len()
                + service.external_ips.len()
                + service.load_balancer_ips.len()
                + ranges
        }
        _ => 0,
    }
}

fn slice_in(item: &Item) -> Option<&Slice> {
    if let Content::Object(Object::Slice(slice)) = &item.content { Some(slice) } else { None }
}

/// Warns of each Service port whose name matches none of its endpoints' ports. No controller keeps
/// these names in step in a file, and a typo would look like a Service without pods.
fn note_unmatched_ports(items: &mut [Item]) {
    let mut offered: BTreeMap<Name, HashSet<_>> = BTreeMap::new();
    for slice in items.iter().filter_map(slice_in) {
        for port in slice.groups.iter().flat_map(|group| &group.ports) {
            let ports = offered.entry(slice.service.clone()).or_default();
            ports.insert((port.name.clone(), port.protocol));
        }
    }
    for item in items {
        let Content::Object(Object::Service(service)) = &item.content else { continue };
        let Some(offered) = offered.get(&item.name) else { continue };
        let mut wanted = service.ports.iter().map(|port| (port.name.clone(), port.protocol));
        if let Some((name, protocol)) = wanted.find(|port| !offered.contains(port)) {
            let warning = format!("none of its endpoints has a {protocol} port named {name:?}");
            item.warning.get_or_insert(warning);
        }
    }
}

/// Warns of each slice whose Service is not in the input. That most likely means a typo in a name
/// or a namespace, which leaves the intended Service without endpoints.
fn note_missing_services(items: &mut [Item]) {
    let services = items.iter().filter(|item| item.kind == Kind::Service);
    let services: HashSet<Name> = services.map(|item| item.name.clone()).collect();
    for item in items {
        if let Some(slice) = slice_in(item).filter(|slice| !services.contains(&slice.service)) {
            let warning = format!("not used: there is no Service {}", slice.service);
            item.warning.get_or_insert(warning);
        }
    }
}

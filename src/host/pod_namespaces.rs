//! Finds the network namespaces that a veth pair connects to ours, as those of pods are.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use ipnet::IpNet;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::addresses;
use super::links::{self, Link};
use super::netlink::{self, Attributes, Netlink, u32_at};

// From linux/net_namespace.h.
const GET_NAMESPACE_ID: u16 = 90;
const NAMESPACE_ID: u16 = 1;
const NAMESPACE_FILE: u16 = 3;
const HEADER: usize = 4;

pub struct PodNamespace {
    /// A file under `/run/netns`, or `/proc/PID/ns/net` of a process in the namespace.
    pub path: PathBuf,
    namespace: File,
    /// The addresses on the pod's end of the veth pair.
    pub addresses: Vec<IpNet>,
    /// The node's end of the veth pair, and the bridge that it is a port of.
    pub port: Link,
    pub bridge: Option<Link>,
    pub inner_link: Link,
}

/// Fails if there is such a namespace, but we may not enter it.
pub fn find() -> io::Result<Vec<PodNamespace>> {
    let (links, mut netlink) = (links::read()?, Netlink::routing()?);
    let entries = |dir: &str| std::fs::read_dir(dir).into_iter().flatten().flatten();
    let named = entries("/run/netns").map(|entry| entry.path());
    let of_processes = entries("/proc").map(|entry| entry.path().join("ns/net"));
    let (mut seen, mut pod_namespaces) = (BTreeSet::new(), Vec::new());
    for path in named.chain(of_processes) {
        // A namespace shows as a plain file, and opening anything else might block.
        let is_new =
            path.metadata().is_ok_and(|it| it.is_file() && seen.insert((it.dev(), it.ino())));
        let Some(namespace) = is_new.then(|| File::open(&path).ok()).flatten() else { continue };
        let id = id_of(&mut netlink, &namespace);
        let leads_there = |link: &&Link| link.peer.is_some_and(|(peer, _)| Some(peer) == id);
        let Some(port) = links.iter().find(leads_there).cloned() else { continue };
        let (inner_links, host) = enter(&namespace, || Ok((links::read()?, addresses::read()?)))?;
        let is_peer = |index| port.peer.is_some_and(|(_, peer)| peer == index);
        let Some(inner_link) = inner_links.into_iter().find(|link| is_peer(link.index)) else {
            continue;
        };
        let addresses = host.addresses.iter().filter(|address| is_peer(address.interface));
        pod_namespaces.push(PodNamespace {
            path,
            namespace,
            addresses: addresses.map(|address| address.net).collect(),
            bridge: links.iter().find(|link| Some(link.index) == port.master).cloned(),
            port,
            inner_link,
        });
    }
    Ok(pod_namespaces)
}

fn id_of(netlink: &mut Netlink, namespace: &File) -> Option<u32> {
    let (mut message, mut id) = (vec![0; HEADER], None);
    netlink::push_attribute(&mut message, NAMESPACE_FILE, &namespace.as_raw_fd().to_ne_bytes());
    let mut note = |reply: &[u8]| {
        id = Attributes::after(HEADER, reply).get(NAMESPACE_ID).and_then(|id| u32_at(id, 0));
    };
    netlink.request(GET_NAMESPACE_ID, 0, &message, &mut note).ok().and(id)
}

impl PodNamespace {
    pub fn ips(&self) -> Vec<IpAddr> {
        self.addresses.iter().map(IpNet::addr).collect()
    }

    /// A socket that `work` opens stays in the pod's namespace.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        enter(&self.namespace, work)
    }
}

/// Runs `work` on a new thread, so that the calling thread can never be left in the namespace.
fn enter<T: Send>(namespace: &File, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let inside = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            work()
        };
        let thread = std::thread::Builder::new().spawn_scoped(scope, inside)?;
        thread.join().unwrap_or(Err(io::ErrorKind::Other.into()))
    })
}

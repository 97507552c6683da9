//! Finds another proxy on this node, by its health and metrics ports or as a process. Any user can
//! open a port or name a process, so only root's sockets and privileged processes count.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use control::OtherProxy;
use model::net::Family;
use model::settings::Settings;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::http;
use crate::config::{self, Values};
use crate::host::ProcessStatus;
use crate::host::tcp_listeners::{self, TcpListener};

const KUBE_PROXY: &str = "kube-proxy";
const DEADLINE: Duration = Duration::from_secs(1);

/// A path that only a proxy serves, and how to recognise the body of its answer.
type Route = (&'static str, fn(&str) -> bool);

const HEALTH: Route = ("/healthz", |body| body.contains("lastUpdated"));
const MODE: Route = ("/proxyMode", |body| ["iptables", "ipvs", "nftables"].contains(&body.trim()));

/// The proxy that answered last, with the inode of its listening socket.
pub type LastAnswer = Cell<Option<(u64, OtherProxy)>>;

/// Where another proxy may answer: root's sockets on our own ports or on kube-proxy's usual ones,
/// at any local address.
pub struct Candidates(Vec<(SocketAddr, u64, Route)>);

impl Candidates {
    /// `own` are the addresses on which we listen ourselves.
    pub fn read(settings: &Settings, own: &[SocketAddr]) -> io::Result<Candidates> {
        let mut routes = Vec::new();
        for (configured, usual, route) in
            [(settings.healthz_address, 10256, HEALTH), (settings.metrics_address, 10249, MODE)]
        {
            let configured = configured.map(|it| it.port()).filter(|port| *port != usual);
            routes.extend(configured.into_iter().chain([usual]).map(|port| (port, route)));
        }
        let ports: Vec<u16> = routes.iter().map(|(port, _)| *port).collect();
        let listeners = tcp_listeners::read(&ports)?;
        let mut candidates = Vec::new();
        for (port, route) in routes {
            let addresses = addresses_of_root(&listeners, port, own);
            candidates.extend(addresses.map(|(address, inode)| (address, inode, route)));
        }
        Ok(Candidates(candidates))
    }

    /// Some other program that merely holds a port is no proxy. A proxy that has answered once is
    /// not asked again while its socket is open, so being busy cannot make it seem gone.
    pub async fn find(&self, last: &LastAnswer) -> io::Result<Option<OtherProxy>> {
        let is_open = |inode| self.0.iter().any(|(_, open, _)| *open == inode);
        if let Some((_, proxy)) = last.get().filter(|(inode, _)| is_open(*inode)) {
            return Ok(Some(proxy));
        }
        for &(address, inode, (path, is_proxy)) in &self.0 {
            let reply = match timeout(DEADLINE, get(address, path)).await {
                Ok(Ok(reply)) => reply,
                Ok(Err(error)) if is_shortage(&error) => return Err(error),
                _ => continue,
            };
            if let Some((head, _)) = reply.split_once("\r\n\r\n").filter(|it| is_proxy(it.1)) {
                let is_twin = head.lines().any(|line| line == http::SERVER_HEADER);
                let proxy = if is_twin { OtherProxy::Twin } else { OtherProxy::Port(address) };
                last.set(Some((inode, proxy)));
                return Ok(Some(proxy));
            }
        }
        Ok(None)
    }
}

/// The addresses at which a connection to `port` reaches a socket of root's other than our `own`,
/// each with that socket's inode.
fn addresses_of_root(
    listeners: &[TcpListener],
    port: u16,
    own: &[SocketAddr],
) -> impl Iterator<Item = (SocketAddr, u64)> {
    // We serve the IPv4 wildcard address through the IPv6 one.
    let is_own = move |at: SocketAddr| {
        let is_same = |ip: std::net::IpAddr| {
            ip.to_canonical() == at.ip() || (ip.is_unspecified() && at.ip().is_unspecified())
        };
        own.iter().any(|own| own.port() == port && is_same(own.ip()))
    };
    let on_port = move || listeners.iter().filter(move |it| it.address.port() == port);
    let bound =
        on_port().map(|it| it.address.ip()).filter(|ip| !ip.is_unspecified()).filter(|ip| {
            // These two are tried in any case, since they stand for the wildcard addresses.
            *ip != Family::of(*ip).loopback()
        });
    Family::BOTH.map(Family::loopback).into_iter().chain(bound).filter_map(move |ip| {
        // The kernel hands a connection to the socket with the most specific address.
        let by_precedence = [ip, Family::of(ip).unspecified(), Family::V6.unspecified()];
        let bound_to = |ip| on_port().find(|it| it.address.ip() == ip);
        let listener = by_precedence.into_iter().find_map(bound_to)?;
        (listener.uid == 0 && !is_own(listener.address))
            .then_some((SocketAddr::new(ip, port), listener.inode))
    })
}

/// Searches once, by port and then by process, for a command that listens on no port itself.
pub async fn find(settings: &Settings) -> io::Result<Option<OtherProxy>> {
    let by_port = Candidates::read(settings, &[])?.find(&LastAnswer::default()).await?;
    Ok(by_port.or_else(|| kube_proxy_process().map(OtherProxy::Process)))
}

/// The running kube-proxy's settings, if it serves `/configz` on its usual metrics port or on ours.
pub async fn configz(settings: &Settings) -> Option<Result<Values, config::Error>> {
    for (address, ..) in Candidates::read(settings, &[]).ok()?.0 {
        let Ok(Ok(reply)) = timeout(DEADLINE * 3, get(address, "/configz")).await else { continue };
        let (head, body) = reply.split_once("\r\n\r\n").unwrap_or_default();
        if let Ok(configz) = serde_json::from_str(body)
            && !head.lines().any(|line| line == http::SERVER_HEADER)
        {
            return Some(config::kube_proxy::from_configz(&configz));
        }
    }
    None
}

/// Whether the kube-proxy that was found as this process still runs.
pub fn is_still_running(pid: u32) -> io::Result<bool> {
    is_proxy_process(pid, KUBE_PROXY)
        .or_else(|error| if is_shortage(&error) { Err(error) } else { Ok(false) })
}

/// Whether we ran out of descriptors or memory. Such an error says nothing of who else is there.
pub(super) fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS))
}

/// A kube-proxy in our network namespace, even one whose ports have been moved.
pub fn kube_proxy_process() -> Option<u32> {
    processes_named(KUBE_PROXY).next()
}

/// The other processes of this name that could be a proxy for our network namespace.
pub(super) fn processes_named(name: &str) -> impl Iterator<Item = u32> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|pid| *pid != std::process::id() && is_proxy_process(*pid, name).unwrap_or(false))
}

/// This reads only files that anyone may read. The links `exe` and `ns/*` would take
/// CAP_SYS_PTRACE, which the systemd unit lacks.
fn is_proxy_process(pid: u32, name: &str) -> io::Result<bool> {
    let pid = pid.to_string();
    if std::fs::read(format!("/proc/{pid}/comm"))?.trim_ascii_end() != name.as_bytes() {
        return Ok(false);
    }
    // Each network namespace has files of its own under `net`.
    let network = |of: &str| std::fs::metadata(format!("/proc/{of}/net/dev")).map(|it| it.ino());
    // Any user has all capabilities in a user namespace of their own, but cannot give it our map.
    let users = |of: &str| match std::fs::read(format!("/proc/{of}/uid_map")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        map => map,
    };
    let status = ProcessStatus::read(&pid)?;
    Ok(network(&pid)? == network("self")?
        && users(&pid)? == users("self")?
        && status.has_net_admin()
        // Any user can start a setuid program under any name, through a link.
        && !status.is_setuid()
        // Both proxies always have several threads, unlike a shell script or a `sleep`.
        && status.threads() > 1)
}

async fn get(address: SocketAddr, path: &str) -> io::Result<String> {
    let mut stream = TcpStream::connect(address).await?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
    let mut reply = String::new();
    stream.take(64 * 1024).read_to_string(&mut reply).await.map(|_| reply)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_addresses_that_reach_another_socket_of_roots_are_asked() {
        type Case<'a> = (&'a [(&'a str, u32)], &'a [&'a str], &'a [&'a str]);
        let cases: [Case; 9] = [
            (&[("[::]:1", 0)], &[], &["127.0.0.1:1", "[::1]:1"]),
            (&[("0.0.0.0:1", 0)], &[], &["127.0.0.1:1"]),
            (&[("[::]:1", 1000)], &[], &[]),
            (&[("[::]:2", 0)], &[], &[]),
            (&[("[::]:1", 0)], &["0.0.0.0:1"], &[]),
            (&[("127.0.0.1:1", 0), ("192.0.2.1:1", 0)], &["127.0.0.1:1"], &["192.0.2.1:1"]),
            (&[("127.0.0.1:1", 1000), ("192.0.2.1:1", 0)], &[], &["192.0.2.1:1"]),
            // An IPv6-only wildcard socket can share its port with an IPv4 socket.
            (&[("[::]:1", 0), ("127.0.0.1:1", 1000)], &[], &["[::1]:1"]),
            (&[("[::]:1", 1000), ("127.0.0.1:1", 0)], &[], &["127.0.0.1:1"]),
        ];
        let parse = |text: &&str| text.parse::<SocketAddr>().unwrap();
        for (open, own, expected) in cases {
            let listener =
                |(at, uid): &(&str, u32)| TcpListener { address: parse(at), uid: *uid, inode: 1 };
            let listeners: Vec<_> = open.iter().map(listener).collect();
            let own: Vec<_> = own.iter().map(parse).collect();
            let asked: Vec<_> = addresses_of_root(&listeners, 1, &own).map(|it| it.0).collect();
            assert_eq!(asked, expected.iter().map(parse).collect::<Vec<_>>(), "{open:?}");
        }
    }
}

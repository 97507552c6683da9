//! Finds another proxy on this node, by its health and metrics ports or as a process.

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

const KUBE_PROXY: &str = "kube-proxy";
const DEADLINE: Duration = Duration::from_secs(1);

/// A path that only a proxy answers, and how to know its answer.
type Question = (&'static str, fn(&str) -> bool);

/// Where a rival would answer: at our own ports, or at kube-proxy's usual ones.
pub struct Addresses(Vec<(SocketAddr, Question)>);

impl Addresses {
    /// `held` are the ports on which we listen ourselves.
    pub fn of(settings: &Settings, held: &[u16]) -> Addresses {
        let health: Question = ("/healthz", |body| body.contains("lastUpdated"));
        let mode: Question =
            ("/proxyMode", |body| ["iptables", "ipvs", "nftables"].contains(&body.trim()));
        let mut addresses = Vec::new();
        for (ours, usual_port, question) in
            [(settings.healthz_address, 10256, health), (settings.metrics_address, 10249, mode)]
        {
            let usual = Family::BOTH.map(|family| SocketAddr::new(family.loopback(), usual_port));
            let ours = ours.map(reachable).filter(|ours| !usual.contains(ours));
            let others = ours.into_iter().chain(usual).filter(|at| !held.contains(&at.port()));
            addresses.extend(others.map(|address| (address, question)));
        }
        Addresses(addresses)
    }

    /// Some other program that merely holds a port is no rival.
    pub async fn find(&self) -> io::Result<Option<OtherProxy>> {
        for (address, (path, is_proxy)) in &self.0 {
            match timeout(DEADLINE, get(*address, path)).await {
                Ok(Ok(reply))
                    if reply.split_once("\r\n\r\n").is_some_and(|(_, body)| is_proxy(body)) =>
                {
                    return Ok(Some(OtherProxy::Port(*address)));
                }
                Ok(Err(error)) if is_shortage(&error) => return Err(error),
                _ => {}
            }
        }
        Ok(None)
    }
}

/// A proxy that is too busy to answer is still there; only a closed port says that it left.
pub async fn is_still_there(other_proxy: OtherProxy) -> io::Result<bool> {
    match other_proxy {
        OtherProxy::Twin => Ok(false),
        OtherProxy::Process(pid) => is_here(pid, KUBE_PROXY)
            .or_else(|error| if is_shortage(&error) { Err(error) } else { Ok(false) }),
        OtherProxy::Port(address) => match timeout(DEADLINE, TcpStream::connect(address)).await {
            Ok(Err(error)) if is_shortage(&error) => Err(error),
            connected => Ok(!matches!(connected, Ok(Err(_)))),
        },
    }
}

/// Such an error says nothing of who else is there.
pub(super) fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS))
}

/// A kube-proxy in our network namespace, even one whose ports have been moved.
pub fn kube_proxy_process() -> Option<u32> {
    processes_named(KUBE_PROXY).next()
}

/// Other processes, in our network namespace.
pub(super) fn processes_named(name: &str) -> impl Iterator<Item = u32> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|pid| *pid != std::process::id() && is_here(*pid, name).unwrap_or(false))
}

fn is_here(pid: u32, name: &str) -> io::Result<bool> {
    // Each namespace has files of its own here. Unlike `ns/net`, anyone may look at them.
    let namespace = |of: &str| std::fs::metadata(format!("/proc/{of}/net/dev")).map(|it| it.ino());
    Ok(std::fs::read(format!("/proc/{pid}/comm"))?.trim_ascii_end() == name.as_bytes()
        && namespace(&pid.to_string())? == namespace("self")?)
}

fn reachable(address: SocketAddr) -> SocketAddr {
    let loopback = SocketAddr::new(Family::of(address.ip()).loopback(), address.port());
    if address.ip().is_unspecified() { loopback } else { address }
}

async fn get(address: SocketAddr, path: &str) -> io::Result<String> {
    let mut stream = TcpStream::connect(address).await?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
    let mut reply = String::new();
    stream.take(4096).read_to_string(&mut reply).await.map(|_| reply)
}

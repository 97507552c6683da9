//! Finds another proxy on this node by its health and metrics ports.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::config::Settings;
use crate::net::Family;

const DEADLINE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rival(SocketAddr);

impl Rival {
    /// Looks at our own ports and at kube-proxy's usual ones. Some other program that merely
    /// holds a port is no rival.
    pub async fn find(settings: &Settings) -> Option<Rival> {
        let is_health = |body: &str| body.contains("lastUpdated");
        let is_mode = |body: &str| ["iptables", "ipvs", "nftables"].contains(&body.trim());
        let ports = [
            (settings.healthz_address, 10256, "/healthz", is_health as fn(&str) -> bool),
            (settings.metrics_address, 10249, "/proxyMode", is_mode),
        ];
        for (ours, usual_port, path, is_proxy) in ports {
            let usual = Family::BOTH.map(|family| SocketAddr::new(family.loopback(), usual_port));
            for address in
                ours.map(reachable).into_iter().filter(|ours| !usual.contains(ours)).chain(usual)
            {
                if let Ok(Ok(reply)) = timeout(DEADLINE, get(address, path)).await
                    && reply.split_once("\r\n\r\n").is_some_and(|(_, body)| is_proxy(body))
                {
                    return Some(Rival(address));
                }
            }
        }
        None
    }

    /// A proxy that is too busy to answer is still there; only a closed port says that it left.
    pub async fn is_still_there(self) -> bool {
        !matches!(timeout(DEADLINE, TcpStream::connect(self.0)).await, Ok(Err(_)))
    }
}

impl fmt::Display for Rival {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "another proxy answers on {}", self.0)
    }
}

/// A kube-proxy in our network namespace, even one whose ports are turned off.
pub fn kube_proxy_process() -> Option<u32> {
    let ours = std::fs::read_link("/proc/self/ns/net").ok()?;
    std::fs::read_dir("/proc").ok()?.flatten().find_map(|entry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let is_kube_proxy = std::fs::read(entry.path().join("comm")).ok()? == b"kube-proxy\n";
        (is_kube_proxy && std::fs::read_link(entry.path().join("ns/net")).ok()? == ours)
            .then_some(pid)
    })
}

fn reachable(address: SocketAddr) -> SocketAddr {
    let loopback = SocketAddr::new(Family::of(address.ip()).loopback(), address.port());
    if address.ip().is_unspecified() { loopback } else { address }
}

async fn get(address: SocketAddr, path: &str) -> std::io::Result<String> {
    let mut stream = TcpStream::connect(address).await?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
    let mut reply = String::new();
    stream.take(4096).read_to_string(&mut reply).await.map(|_| reply)
}

//! Who is measured, and the node that each gets to itself.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use lab::api_server::Lease;
use lab::traffic::Trip;
use lab::*;
use serde_json::Value;

/// A contender that needs longer than this for one step "did not finish".
const LIMIT: Duration = Duration::from_secs(300);

pub struct Stage {
    pub binary: String,
    pub api: Lease,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Contender {
    pub name: &'static str,
    pub kind: Kind,
    pub backend: Backend,
    pub mode: Mode,
    /// For kube-proxy.
    pub flags: &'static [&'static str],
}

impl Contender {
    /// In pairs, with ours first.
    pub const ALL: [Contender; 6] = [
        Contender::new("ours, legacy", Kind::Ours, Backend::Legacy, Mode::Iptables),
        Contender::new("kube-proxy, legacy", Kind::KubeProxy, Backend::Legacy, Mode::Iptables),
        Contender::new("ours, nft", Kind::Ours, Backend::Nft, Mode::Iptables),
        Contender::new("kube-proxy, nft", Kind::KubeProxy, Backend::Nft, Mode::Iptables),
        Contender::new("ours, native", Kind::Ours, Backend::Nft, Mode::Nftables),
        Contender::new("kube-proxy, nftables mode", Kind::KubeProxy, Backend::Nft, Mode::Nftables),
    ];
    pub const NATIVE: usize = 4;

    const fn new(name: &'static str, kind: Kind, backend: Backend, mode: Mode) -> Contender {
        Contender { name, kind, backend, mode, flags: &[] }
    }

    pub fn is_ours(&self) -> bool {
        self.kind == Kind::Ours
    }

    pub fn writes_iptables(&self) -> bool {
        self.mode == Mode::Iptables
    }

    /// The lab turns kube-proxy's rate limit off; this turns it on again. We have none.
    pub fn with_defaults(self) -> Contender {
        Contender {
            flags: if self.is_ours() { &[] } else { &["--iptables-min-sync-period=1s"] },
            ..self
        }
    }

    /// Runs `work` on a node with empty tables, where every endpoint's address answers.
    pub fn on_fresh_node<T: Send>(self, stage: &Stage, work: impl FnOnce(&Lab) -> T + Send) -> T {
        self.keeping_fresh_node(stage, work).0
    }

    /// The same, and the node stays as `work` leaves it.
    pub fn keeping_fresh_node<T: Send>(
        self,
        stage: &Stage,
        work: impl FnOnce(&Lab) -> T + Send,
    ) -> (T, Lab) {
        let on_own_thread = || {
            let lab =
                Lab::build(&stage.binary, self.backend, Some(stage.api.share())).in_mode(self.mode);
            lab.serve_bulk_endpoints();
            (work(&lab), lab)
        };
        std::thread::scope(|scope| scope.spawn(on_own_thread).join().expect("a measurement failed"))
    }

    pub fn launch(self, lab: &Lab) -> Proxy {
        lab.launch(self.kind, self.flags)
    }
}

/// A node like a contender's, on which no proxy ever runs.
pub fn bare_node() -> Lab {
    let build = || {
        let lab = Lab::with_file("", Backend::Nft);
        lab.serve_bulk_endpoints();
        lab
    };
    std::thread::spawn(build).join().expect("a second lab")
}

/// From pod a to a Service that `objects::bulk` made.
pub fn trip(lab: &Lab, service: &[Value]) -> Trip {
    let address = address(service);
    lab.from(A)
        .to(Frontend { ips: [address.ip(); 2], port: address.port() })
        .within(Duration::from_millis(2))
}

pub fn address(service: &[Value]) -> SocketAddr {
    SocketAddr::new(
        service[0]["spec"]["clusterIP"]
            .as_str()
            .and_then(|ip| ip.parse().ok())
            .expect("a ClusterIP"),
        80,
    )
}

/// Milliseconds from `since` until `done`, or `None` after five minutes.
pub fn time_until(since: Instant, mut done: impl FnMut() -> bool) -> Option<f64> {
    while !done() {
        if since.elapsed() > LIMIT {
            return None;
        }
        std::thread::sleep(Duration::from_micros(300).max(since.elapsed() / 200));
    }
    Some(since.elapsed().as_secs_f64() * 1000.0)
}

/// Until every Service answers. A first load goes live at once, so twenty of them stand for all.
pub fn time_until_served(lab: &Lab, services: &[Vec<Value>], since: Instant) -> Option<f64> {
    let sample = || services.iter().step_by(services.len().div_ceil(20));
    time_until(since, || sample().all(|service| trip(lab, service).once(Way::TCP4).pod().is_some()))
}

/// Moves one slice's endpoints to the pods' other port, or back, and times the first packet there.
pub fn time_update(lab: &Lab, service: &[Value], moved: bool) -> Option<f64> {
    let started = Instant::now();
    write_update(lab.api(), service, moved);
    time_until_updated(lab, service, moved, started)
}

pub fn write_update(api: &api_server::ApiServer, service: &[Value], moved: bool) {
    let mut slice = service[1].clone();
    slice["ports"][0]["port"] = (8080 + u16::from(moved)).into();
    api.put(&slice);
}

pub fn time_until_updated(
    lab: &Lab,
    service: &[Value],
    moved: bool,
    since: Instant,
) -> Option<f64> {
    let (trip, tries) = (trip(lab, service), service.len() - 1);
    let wanted = if moved { "node22" } else { "node2" };
    time_until(since, || (0..tries).any(|_| trip.once(Way::TCP4).pod() == Some(wanted)))
}

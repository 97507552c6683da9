//! A small cluster in private namespaces, shared by the tests, the demo and the benchmark.
//!
//! ```text
//!                       outside 192.0.2.100          API server 198.18.0.1
//!                      ┌───────┴───────┐                  │
//!      node2 192.0.2.2 ┘               └ node1 192.0.2.1 ─┘    the proxy runs here
//!      pods x, y  10.244.2.0/24          pods a, b, c  10.244.1.0/24
//! ```
//!
//! Everything has an IPv6 twin. Nothing has an uplink. A [`Lab`] moves its thread into node1,
//! with a `/run` of its own, so whatever that thread starts is on the node and leaves no file.

pub mod api_server;
pub mod balancer;
pub mod cluster;
pub mod firewalls;
pub mod native;
mod network;
pub mod objects;
pub mod pki;
mod pods;
pub mod process;
mod proxy;
pub mod random;
mod slow_path;
pub mod steady;
pub mod sys;
pub mod tools;
pub mod traffic;
pub mod wrappers;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

pub use network::{A, B, C, Host, NODE1, NODE2, OUTSIDE, X, Y};
pub use objects::{Endpoint, Service};
pub use process::{Output, sh};
pub use proxy::{
    AS_UNDER_THE_UNIT, Backend, Kind, Mode, NO_TOOLS, Proxy, http_get, local_get, try_http_get,
};
pub use traffic::{Answer, Frontend, Way};

use api_server::{ApiServer, Lease};
use network::Network;

pub const DIR: &str = "/run/lab";
pub const OBJECTS_FILE: &str = "/run/lab/objects.json";
pub const KUBECONFIG: &str = "/run/lab/kubeconfig";
pub const CLUSTER_CIDR: &str = "--cluster-cidr=10.244.0.0/16,fd00:244::/48";

/// Tests wait this long for what normally takes a second. How long it really takes is the
/// benchmark's business.
pub const TIMEOUT: Duration = Duration::from_secs(40);

pub struct Lab {
    /// Our binary.
    pub binary: String,
    pub backend: Backend,
    pub mode: Mode,
    network: Network,
    api: Option<Lease>,
    /// Without an API server, what the file holds.
    file: RefCell<BTreeMap<String, Value>>,
    barriers: Cell<u16>,
    _pods: pods::Servers,
}

impl Lab {
    /// A lab with a real API server.
    pub fn new(binary: &str, backend: Backend) -> Lab {
        Lab::build(binary, backend, Some(ApiServer::lease()))
    }

    /// A lab whose objects are in a file.
    pub fn with_file(binary: &str, backend: Backend) -> Lab {
        Lab::build(binary, backend, None)
    }

    pub fn build(binary: &str, backend: Backend, api: Option<Lease>) -> Lab {
        sys::isolate_thread();
        let network = Network::build();
        backend.make_default();
        if let Some(api) = &api {
            api.connect_to(network.namespace(NODE1));
        }
        let _pods = pods::Servers::start(&network);
        let (file, barriers) = Default::default();
        let lab = Lab {
            binary: binary.into(),
            backend,
            mode: Mode::Iptables,
            network,
            api,
            file,
            barriers,
            _pods,
        };
        lab.put(&objects::node(NODE1));
        lab
    }

    pub fn in_mode(mut self, mode: Mode) -> Lab {
        self.mode = mode;
        self
    }

    pub fn api(&self) -> &ApiServer {
        self.api.as_ref().expect("this lab has no API server")
    }

    pub fn has_api(&self) -> bool {
        self.api.is_some()
    }

    /// Creates or replaces any object.
    pub fn put(&self, object: &Value) {
        self.put_all([object.clone()]);
    }

    /// The same for many. A file is written only once.
    pub fn put_all(&self, objects: impl IntoIterator<Item = Value>) {
        let objects = objects.into_iter();
        match &self.api {
            Some(api) => objects.for_each(|object| api.put(&object)),
            None => {
                self.edit_file(|file| file.extend(objects.map(|it| (api_server::path_of(&it), it))))
            }
        }
    }

    pub fn remove(&self, object: &Value) {
        match &self.api {
            Some(api) => api.remove(object),
            None => self.edit_file(|file| drop(file.remove(&api_server::path_of(object)))),
        }
    }

    fn edit_file(&self, edit: impl FnOnce(&mut BTreeMap<String, Value>)) {
        edit(&mut self.file.borrow_mut());
        let list =
            json!({"kind": "List", "items": self.file.borrow().values().collect::<Vec<_>>()});
        replace_file(OBJECTS_FILE, list.to_string());
    }

    /// Writes a Service and its slices, without waiting for a proxy.
    pub fn write(&self, service: &Service) {
        self.put_all(service.objects());
    }

    /// Writes a Service, and waits until the proxy has programmed it.
    pub fn deploy(&self, service: Service) -> Service {
        self.write(&service);
        self.settle();
        service
    }

    /// Removes a Service and its slices, without waiting for a proxy.
    pub fn erase(&self, service: &Service) {
        service.objects().iter().for_each(|object| self.remove(object));
    }

    pub fn delete(&self, service: &Service) {
        self.erase(service);
        self.settle();
    }

    /// Waits until the proxy has programmed every Service and slice written so far: a new port
    /// on a Service of the lab's own is written last, and must answer in both families.
    pub fn settle(&self) {
        self.settle_in(&[Way::TCP4, Way::TCP6]);
    }

    pub fn settle_in(&self, ways: &[Way]) {
        self.barriers.set(self.barriers.get() + 1);
        let barrier = Service::new("barrier", 250).only_port(1000 + self.barriers.get()).on([C]);
        self.write(&barrier);
        for way in ways {
            let trip = self.from(NODE1).to(barrier.cluster_ip()).within(Duration::from_millis(20));
            // On a busy machine, kube-proxy takes over a minute to load a thousand Services.
            within(5 * TIMEOUT, "the proxy to catch up", || trip.once(*way).pod().is_some());
        }
    }

    /// Has node2 answer at every address that [`objects::bulk`] gives to an endpoint.
    pub fn serve_bulk_endpoints(&self) {
        sh("ip route add 10.244.0.0/16 via 192.0.2.2");
        self.on(NODE2, || sh("ip route add local 10.244.0.0/16 dev lo table main"));
    }

    /// Unplugs a node or a pod at the far end of its link, so that it goes silent without a sign.
    pub fn unplug(&self, host: Host) {
        self.at_switch_of(host, "nomaster");
    }

    pub fn plug_in(&self, host: Host) {
        self.at_switch_of(host, if host.node() == host { "master lan" } else { "master cni0" });
    }

    fn at_switch_of(&self, host: Host, setting: &str) {
        let switch = if host.node() == host { OUTSIDE } else { host.node() };
        self.on(switch, || sh(&format!("ip link set veth-{} {setting}", host.name)));
    }

    /// Puts the pods' namespaces under `/run/netns`, as a container runtime does.
    pub fn show_pods(&self, pods: &[Host]) {
        for pod in pods {
            let (from, to) =
                (self.network.namespace(*pod).path(), format!("/run/netns/{}", pod.name));
            sh(&format!("mkdir -p /run/netns; touch {to}; mount --bind {from} {to}"));
        }
    }

    /// Runs `work` inside a host's network namespace.
    pub fn on<T>(&self, host: Host, work: impl FnOnce() -> T) -> T {
        self.network.namespace(host).enter(work)
    }

    pub fn from(&self, host: Host) -> traffic::Client {
        traffic::Client::new(host, self.network.namespace(host).clone())
    }

    /// Runs one of our commands on the node.
    pub fn command(&self, arguments: &[&str]) -> Output {
        process::run(
            std::process::Command::new(&self.binary).args(arguments).env("PATH", proxy::path()),
        )
    }
}

/// Waits for `condition`, and fails the test if it never holds.
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    within(TIMEOUT, what, condition);
}

#[track_caller]
fn within(patience: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + patience;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Replaces a file in one step.
pub fn replace_file(path: &str, contents: impl AsRef<[u8]>) {
    let draft = format!("{path}.draft");
    std::fs::write(&draft, contents).and_then(|()| std::fs::rename(&draft, path)).expect(path);
}

/// A failed test shows what the proxies logged.
impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for entry in std::fs::read_dir(DIR).into_iter().flatten().flatten() {
                if entry.path().extension().is_some_and(|ending| ending == "log") {
                    eprintln!(
                        "--- {}\n{}",
                        entry.path().display(),
                        process::tail(&entry.path(), 25)
                    );
                }
            }
        }
    }
}

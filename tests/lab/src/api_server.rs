//! A real etcd and kube-apiserver in a namespace of their own. Starting them takes seconds, so
//! tests lease them from a pool, and get them emptied.

use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};

use crate::process::Process;
use crate::sys::{self, Namespace};
use crate::{DIR, KUBECONFIG, eventually, pki, sh, tools};

pub const URL: &str = "https://198.18.0.1:6443";
/// The user of this token has the role `system:node-proxier` and no other.
pub const PROXY_TOKEN: &str = "proxy-s3cret";
pub const ADMIN_TOKEN: &str = "admin-s3cret";
pub const POWERLESS_TOKEN: &str = "nobody-s3cret";
/// The cluster's fields for [`pki::kubeconfig`].
pub const CLUSTER: &str = "server: 'https://198.18.0.1:6443', certificate-authority: ca.crt";

static POOL: Mutex<Vec<Arc<ApiServer>>> = Mutex::new(Vec::new());

/// What the keeper's thread owns. The processes die with that thread, and their files with its
/// mount namespace.
struct Keeper {
    program: PathBuf,
    is_old: bool,
    etcd: Option<Process>,
    server: Option<Process>,
}

type Task = Box<dyn FnOnce(&mut Keeper) + Send>;

pub struct ApiServer {
    tasks: Sender<Task>,
    pub namespace: Namespace,
    agent: ureq::Agent,
}

/// A server that goes back to the pool, unless a test has done it harm.
pub struct Lease {
    server: Arc<ApiServer>,
    reusable: bool,
}

impl ApiServer {
    pub fn lease() -> Lease {
        let pooled = POOL.lock().expect("the pool").pop();
        let server = pooled
            .unwrap_or_else(|| ApiServer::start(tools::require("kube-apiserver"), false).into());
        Lease { server, reusable: true }
    }

    /// A server for one test alone.
    pub fn private() -> Lease {
        let server = ApiServer::start(tools::require("kube-apiserver"), false);
        Lease { server: server.into(), reusable: false }
    }

    /// The same from an older `program`, which gets only flags that 1.17 knows.
    pub fn old(program: PathBuf) -> Lease {
        Lease { server: ApiServer::start(program, true).into(), reusable: false }
    }

    fn start(program: PathBuf, is_old: bool) -> ApiServer {
        let (tasks, inbox) = mpsc::channel::<Task>();
        std::thread::spawn(move || {
            sys::isolate_thread();
            let mut keeper = Keeper { program, is_old, etcd: None, server: None };
            inbox.iter().for_each(|task| task(&mut keeper));
        });
        #[expect(deprecated, reason = "the product uses ring too")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = ureq::tls::TlsConfig::builder()
            .disable_verification(true)
            .unversioned_rustls_crypto_provider(provider);
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .proxy(None);
        let agent =
            config.timeout_recv_response(Some(Duration::from_secs(120))).build().new_agent();
        let mut server = ApiServer { tasks, namespace: Namespace::current(), agent };
        server.namespace = server.keeper(|_| {
            std::fs::write(
                format!("{DIR}/tokens.csv"),
                format!("{ADMIN_TOKEN},admin,1,system:masters\n{PROXY_TOKEN},system:kube-proxy,2\n{POWERLESS_TOKEN},nobody,3\n"),
            )
            .expect("the token file");
            sh(&format!("ip addr add 198.18.0.1/32 dev lo; openssl {} >{DIR}/accounts.key", pki::P256));
            new_certificates();
            Namespace::current()
        });
        server.revive();
        server
    }

    fn keeper<T: Send + 'static>(&self, task: impl FnOnce(&mut Keeper) -> T + Send + 'static) -> T {
        let (reply, result) = mpsc::channel();
        self.tasks
            .send(Box::new(move |keeper| drop(reply.send(task(keeper)))))
            .expect("the keeper");
        result.recv().expect("the API server's keeper failed")
    }

    /// Runs a script beside the server, among its files.
    pub fn sh(&self, script: &str) -> String {
        let script = format!("cd {DIR}; {script}");
        self.keeper(move |_| sh(&script))
    }

    /// Links the calling thread's lab to this server, and gives it the CA and a kubeconfig.
    pub(crate) fn connect_to(&self, node: &Namespace) {
        self.sh(&format!(
            "ip link delete api0 2>/dev/null || true; ip link add api0 type veth peer name api0 netns {}
             ip link set api0 up; ip route add 198.18.0.2 dev api0",
            node.path()
        ));
        sh("ip addr add 198.18.0.2/24 dev api0; ip link set api0 up");
        self.hand_out_authority();
        crate::replace_file(KUBECONFIG, pki::kubeconfig(CLUSTER, &format!("token: {PROXY_TOKEN}")));
    }

    pub fn hand_out_authority(&self) {
        for name in ["ca.crt", "ca.key"] {
            crate::replace_file(&format!("{DIR}/{name}"), self.sh(&format!("cat {name}")));
        }
    }

    /// Takes effect at the next start.
    pub fn replace_authority(&self) {
        self.keeper(|_| new_certificates());
    }

    /// SIGKILL for the server and for etcd.
    pub fn kill(&self) {
        self.keeper(|keeper| (keeper.server, keeper.etcd) = (None, None));
    }

    /// SIGKILL for etcd alone. The server goes on serving what it has cached.
    pub fn kill_etcd(&self) {
        self.keeper(|keeper| keeper.etcd = None);
    }

    /// Stops the server's process or lets it go on. Its kernel acknowledges packets meanwhile.
    pub fn stall(&self, is_stalled: bool) {
        let signal = if is_stalled { libc::SIGSTOP } else { libc::SIGCONT };
        self.keeper(move |keeper| {
            keeper.server.iter().for_each(|it| sys::signal(it.pid(), signal))
        });
    }

    /// Starts both, and returns once the proxy's role is in place.
    pub fn revive(&self) {
        self.keeper(Keeper::start);
        eventually("the API server", || {
            let failure = self.keeper(|keeper| {
                let server = keeper.server.as_mut()?;
                server.exit_code().map(|_| crate::process::tail(&server.log_path, 20))
            });
            assert!(failure.is_none(), "kube-apiserver ended: {failure:?}");
            std::thread::sleep(Duration::from_millis(50));
            self.try_request(
                "GET",
                "/api/v1/namespaces/default/services/kubernetes",
                ADMIN_TOKEN,
                &Value::Null,
            )
            .is_ok()
                && self
                    .try_request("GET", "/api/v1/nodes?limit=1", PROXY_TOKEN, &Value::Null)
                    .is_ok()
                && self.try_request("GET", "/readyz", ADMIN_TOKEN, &Value::Null).is_ok()
        });
    }

    pub fn try_request(
        &self,
        method: &str,
        path: &str,
        token: &str,
        body: &Value,
    ) -> Result<Value, String> {
        let request = ureq::http::Request::builder()
            .method(method)
            .uri(format!("https://127.0.0.1:6443{path}"))
            .header("authorization", format!("Bearer {token}"))
            .header("content-type", "application/json")
            .body(if body.is_null() { String::new() } else { body.to_string() })
            .expect("a request");
        let mut response =
            self.namespace.enter(|| self.agent.run(request)).map_err(|error| error.to_string())?;
        let text = response
            .body_mut()
            .with_config()
            .limit(u64::MAX)
            .read_to_string()
            .map_err(|error| error.to_string())?;
        if response.status().is_success() {
            Ok(serde_json::from_str(&text).unwrap_or_default())
        } else {
            Err(text)
        }
    }

    /// The events of a collection from now on, a line each.
    pub fn watch(&self, collection: &str) -> impl Iterator<Item = String> + use<> {
        let list = self.request("GET", &format!("{collection}?limit=1"), &Value::Null);
        let version = list["metadata"]["resourceVersion"].as_str().expect("a version");
        let request = self
            .agent
            .get(format!("https://127.0.0.1:6443{collection}?watch=1&resourceVersion={version}"));
        let request = request.header("authorization", format!("Bearer {ADMIN_TOKEN}"));
        let body = self.namespace.enter(|| request.call()).expect("a watch").into_body();
        std::io::BufRead::lines(std::io::BufReader::new(body.into_reader())).map_while(Result::ok)
    }

    #[track_caller]
    pub fn request(&self, method: &str, path: &str, body: &Value) -> Value {
        self.try_request(method, path, ADMIN_TOKEN, body)
            .unwrap_or_else(|error| panic!("{method} {path}: {error}"))
    }

    pub fn remove(&self, object: &Value) {
        self.request("DELETE", &path_of(object), &json!({}));
    }

    /// Creates or replaces an object, and its status if it has one.
    pub fn put(&self, object: &Value) {
        let path = path_of(object);
        match self.try_request("PUT", &path, ADMIN_TOKEN, object) {
            Err(error) if error.contains("NotFound") => self.create(object),
            result => drop(result.unwrap_or_else(|error| panic!("{path}: {error}"))),
        }
        if !object["status"].is_null() {
            self.request("PUT", &format!("{path}/status"), object);
        }
    }

    pub fn create(&self, object: &Value) {
        let path = path_of(object);
        let collection = path.rsplit_once('/').expect("a path").0;
        eventually(&format!("the addresses of {path}"), || {
            match self.try_request("POST", collection, ADMIN_TOKEN, object) {
                // The allocator is briefly unready after a start, and its repair loop can claim a
                // deleted Service's address again.
                Err(error) if error.contains("failed to allocate IP") => {
                    for ip in object["spec"]["clusterIPs"]
                        .as_array()
                        .into_iter()
                        .flatten()
                        .filter_map(Value::as_str)
                    {
                        let claim = format!("/apis/networking.k8s.io/v1/ipaddresses/{ip}");
                        let _maybe_the_other =
                            self.try_request("DELETE", &claim, ADMIN_TOKEN, &json!({}));
                    }
                    false
                }
                result => result.map(|_| true).unwrap_or_else(|error| panic!("{path}: {error}")),
            }
        });
    }

    fn empty(&self) {
        for namespace in ["default", "kube-system"] {
            for (group, plural) in [
                ("api/v1", "services"),
                ("apis/discovery.k8s.io/v1", "endpointslices"),
                ("api/v1", "events"),
            ] {
                let others = "fieldSelector=metadata.name!=kubernetes";
                self.request(
                    "DELETE",
                    &format!("/{group}/namespaces/{namespace}/{plural}?{others}"),
                    &json!({}),
                );
            }
        }
        self.request("DELETE", "/api/v1/nodes", &json!({}));
    }
}

impl Keeper {
    fn start(&mut self) {
        let mut etcd = Command::new(tools::require("etcd"));
        etcd.current_dir(DIR).env("ETCD_UNSUPPORTED_ARCH", "arm64");
        etcd.args(["--data-dir=etcd", "--heartbeat-interval=20", "--election-timeout=100"]);
        self.etcd = Some(Process::start(&mut etcd, "etcd"));
        eventually("etcd", || std::net::TcpStream::connect("127.0.0.1:2379").is_ok());

        let mut server = Command::new(&self.program);
        server.current_dir(DIR).args([
            "--etcd-servers=http://127.0.0.1:2379",
            "--advertise-address=198.18.0.1",
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--client-ca-file=ca.crt",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-key-file=accounts.key",
        ]);
        match self.is_old {
            true => server.args(["--service-cluster-ip-range=10.96.0.0/16", "--insecure-port=0"]),
            false => server.args([
                "--service-cluster-ip-range=10.96.0.0/16,fd00:96::/112",
                "--service-account-signing-key-file=accounts.key",
                "--service-account-issuer=https://lab",
                "--enable-priority-and-fairness=false",
                "--allow-privileged=true",
                "--kubelet-preferred-address-types=InternalIP",
            ]),
        };
        self.server = Some(Process::start(&mut server, "kube-apiserver"));
    }
}

fn new_certificates() {
    pki::authority("ca");
    let names = "subjectAltName=IP:198.18.0.1,IP:127.0.0.1,IP:10.96.0.1,DNS:kubernetes";
    pki::certificate("server", "ca", pki::P256, "/CN=kube-apiserver", names, 365);
}

/// Both ways, on the link between the calling thread's node and the server.
pub fn wire_bytes() -> f64 {
    let table = std::fs::read_to_string("/proc/thread-self/net/dev").expect("interface counters");
    let line = table
        .lines()
        .find_map(|line| line.trim().strip_prefix("api0:"))
        .expect("the link to the API server");
    line.split_whitespace().step_by(8).filter_map(|bytes| bytes.parse::<f64>().ok()).sum()
}

pub fn path_of(object: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let (version, kind) = (text(&object["apiVersion"]), text(&object["kind"]).to_lowercase());
    let group = if version == "v1" { "api" } else { "apis" };
    let namespace = object["metadata"]["namespace"]
        .as_str()
        .map_or(String::new(), |name| format!("namespaces/{name}/"));
    format!(
        "/{group}/{version}/{namespace}{}s/{}",
        kind.trim_end_matches('s'),
        text(&object["metadata"]["name"])
    )
}

impl Deref for Lease {
    type Target = ApiServer;
    fn deref(&self) -> &ApiServer {
        &self.server
    }
}

impl Lease {
    /// For another lab on the same server, which keeps its objects.
    pub fn share(&self) -> Lease {
        Lease { server: self.server.clone(), reusable: false }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.reusable && !std::thread::panicking() {
            self.server.empty();
            POOL.lock().expect("the pool").push(self.server.clone());
        }
    }
}

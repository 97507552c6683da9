//! Two nodes with systemd, containerd and kubelet, around the lab's API server.
//!
//! ```text
//!   API server 198.18.0.1 ── the calling thread 192.0.2.100 ─┬─ node1 192.0.2.1  pods 10.244.1.0/24
//!                            (controllers, outside client)   └─ node2 192.0.2.2  pods 10.244.2.0/24
//! ```
//!
//! The scripts in `tests/cluster` fence all of it in; `lan.sh` must have started this process.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::api_server::{ADMIN_TOKEN, ApiServer, Lease, URL};
use crate::process::{self, Output, Process};
use crate::sys::{self, Namespace};
use crate::{Backend, DIR, Host, NODE1, NODE2, eventually, pki, replace_file, sh, tools};

/// Pods take far longer to come and go than rules do.
const TIMEOUT: Duration = Duration::from_secs(180);

pub struct Cluster {
    pub nodes: [Node; 2],
    pub api: Lease,
    _controllers: [Process; 2],
}

pub struct Node {
    pub host: Host,
    number: u8,
    backend: Backend,

    script: PathBuf,
    parts: PathBuf,
    /// `unshare`, whose child is the node's systemd.
    running: Option<Process>,
}

impl Cluster {
    /// `scripts` is the folder `tests/cluster`, and `parts` what its `parts.sh` printed.
    pub fn start(scripts: &Path, parts: &Path) -> Cluster {
        assert!(std::env::var_os("HIERARCHIES").is_some(), "run this with `make test-cluster`");
        sys::isolate_thread();
        let api = ApiServer::private();
        api.connect_to(&Namespace::current());
        api.sh("ip route add default via 198.18.0.2");
        sh("ip link add lan type bridge; ip addr add 192.0.2.100/24 dev lan; ip link set lan up
            ip route add 10.244.1.0/24 via 192.0.2.1; ip route add 10.244.2.0/24 via 192.0.2.2
            ip route add 203.0.113.0/24 via 192.0.2.1; echo 1 >/proc/sys/net/ipv4/ip_forward");
        let server =
            format!("server: '{URL}', certificate-authority-data: {}", pki::base64("ca.crt"));
        let admin = pki::kubeconfig(&server, &format!("token: {ADMIN_TOKEN}"));
        replace_file(&format!("{DIR}/admin"), admin);
        replace_file(&format!("{DIR}/accounts.key"), api.sh("cat accounts.key"));
        let control = |name: &str, flags: &[&str]| {
            let mut command = Command::new(tools::require(name));
            command.current_dir(DIR).args(flags);
            command.args(["--kubeconfig=admin", "--leader-elect=false", "--secure-port=0"]);
            Process::start(&mut command, name)
        };
        let manager = ["--service-account-private-key-file=accounts.key", "--root-ca-file=ca.crt"];
        let _controllers =
            [control("kube-controller-manager", &manager), control("kube-scheduler", &[])];

        let nodes = [(NODE1, 1, Backend::Legacy), (NODE2, 2, Backend::Nft)];
        let nodes = nodes.map(|(host, number, backend)| {
            api.create(&json!({
                "apiVersion": "v1", "kind": "Node", "metadata": {"name": host.name},
                "spec": {"podCIDR": format!("10.244.{number}.0/24")},
            }));
            let (script, parts) = (scripts.join("node.sh"), parts.to_owned());
            let mut node = Node { host, number, backend, script, parts, running: None };
            node.boot();
            node
        });
        nodes.iter().for_each(Node::provision);
        Cluster { nodes, api, _controllers }
    }

    /// Runs a script where `kubectl` has an admin's rights.
    #[track_caller]
    pub fn admin(&self, script: &str) -> String {
        self.nodes[0].sh(script)
    }
}

impl Node {
    pub fn boot(&mut self) {
        let (name, own, other) = (self.host.name, self.number, 3 - self.number);
        let network = Namespace::create();
        sh(&format!(
            "ip link add {name} type veth peer name eth0 netns {}; ip link set {name} master lan up
             ip neigh flush dev lan",
            network.path()
        ));

        let mut command = Command::new(&self.script);
        command.args([name, self.backend.name()]).arg(&self.parts).arg(tools::kubernetes());
        self.running = Some(network.enter(|| {
            sh(&format!(
                "ip link set lo up; ip link set eth0 address 02:00:00:00:00:0{own} up
                 ip addr add 192.0.2.{own}/24 dev eth0; ip route add default via 192.0.2.100
                 ip route add 10.244.{other}.0/24 via 192.0.2.{other}
                 echo 1 >/proc/sys/net/ipv4/ip_forward"
            ));
            Process::start(&mut command, name)
        }));
        eventually(&format!("{name} to boot"), || {
            let process = self.running.as_mut().expect("a process");
            assert_eq!(process.exit_code(), None, "{}", process.log());
            // Before the node has its own root, a command would run in the machine's.
            self.init().is_some_and(|pid| {
                Path::new(&format!("/proc/{pid}/root/run/containerd/containerd.sock")).exists()
            })
        });
    }

    /// As a power cut: no process gets to save anything, and the kernel's rules are gone.
    pub fn cut_power(&mut self) {
        let init = format!("/proc/{}", self.init().expect("a running node"));
        self.running = None;
        eventually("the node to stop", || !Path::new(&init).exists());
        sh(&format!("ip link delete {} 2>/dev/null || true", self.host.name));
    }

    fn provision(&self) {
        let pods = [[json!({"subnet": format!("10.244.{}.0/24", self.number)})]];
        let network = json!({"cniVersion": "1.0.0", "name": "lab", "plugins": [
            {"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
             "ipam": {"type": "host-local", "ranges": pods}},
            {"type": "portmap", "capabilities": {"portMappings": true}},
        ]});
        self.sh(&format!(
            "for image in /opt/parts/*.tar; do ctr -n k8s.io images import $image; done
             mkdir -p /etc/cni/net.d; echo '{network}' >/etc/cni/net.d/lab.conflist"
        ));
    }

    fn init(&self) -> Option<u32> {
        let pid = self.running.as_ref()?.pid();
        let parent = format!("PPid:\t{pid}\n");
        let is_child = |child: &u32| {
            std::fs::read_to_string(format!("/proc/{child}/status")).is_ok_and(|status| {
                status.contains(&parent) && status.starts_with("Name:\tsystemd")
            })
        };
        let pids = std::fs::read_dir("/proc").ok()?.flatten();
        pids.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).find(is_child)
    }

    /// Runs a shell script as the node's root, in its home folder.
    pub fn run(&self, script: &str) -> Output {
        let init = self.init().expect("a running node").to_string();
        let mut command = Command::new(tools::require("nsenter"));
        command.args(["--all", "--target", &init, "/bin/sh", "-ec"]);
        command.arg(format!("mkdir -p $HOME; cd; {script}")).env_clear();
        command.env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
        process::run(command.env("HOME", "/var/home").env("KUBECONFIG", "/opt/lab/admin"))
    }

    /// The same for one that must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let Output { code, stdout, stderr } = self.run(script);
        assert_eq!(code, 0, "on {}: {script}\n{stdout}{stderr}", self.host.name);
        stdout
    }

    /// Waits until a script succeeds.
    #[track_caller]
    pub fn comes_to_pass(&self, script: &str) {
        let deadline = Instant::now() + TIMEOUT;
        while self.run(script).code != 0 {
            if Instant::now() > deadline {
                return drop(self.sh(script));
            }
            std::thread::sleep(Duration::from_millis(500));
        }
    }

    /// The network namespace of the pod that has this address.
    pub fn pod_network(&self, ip: &str) -> Namespace {
        let path = self.sh(&format!(
            "for pod in /run/netns/*; do
             if nsenter --net=$pod ip addr | grep -q ' {ip}/'; then echo $pod; fi; done"
        ));
        Namespace::open(&format!("/proc/{}/root{}", self.init().expect("a node"), path.trim()))
    }
}

/// A failed test shows the state of the pods, and what the nodes logged.
impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() && self.init().is_some() {
            let state = "kubectl get pods -A -o wide --request-timeout=5s || true
                tail -n 15 /var/log/*.log /var/log/pods/*proxy*/*/*.log | cut -c 1-400";
            eprintln!("--- {}\n{}", self.host.name, self.run(state).stdout);
        }
    }
}

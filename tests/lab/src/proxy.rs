//! Runs our proxy or kube-proxy on node1, and looks at what it has done.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::{Deref, DerefMut};
use std::process::Command;
use std::time::Duration;

use crate::process::Process;
use crate::{
    A, B, C, CLUSTER_CIDR, DIR, Endpoint, KUBECONFIG, Lab, NODE1, OBJECTS_FILE, Service, Way,
    eventually, native, objects, sh, tools,
};

pub const NO_TOOLS: &str = "--iptables-dir=/run/lab/no-tools";

/// Runs a command with the capabilities of the shipped unit, which allow no new namespace.
pub const AS_UNDER_THE_UNIT: [&str; 2] =
    ["setpriv", "--bounding-set=-all,+net_admin,+net_raw,+sys_module"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Ours,
    KubeProxy,
}

/// What proxies and commands are told about the lab.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Iptables,
    Nftables,
    /// The default mode, where ours finds no iptables and kube-proxy does.
    WithoutIptables,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backend {
    Legacy,
    Nft,
}

impl Backend {
    pub const BOTH: [Backend; 2] = [Backend::Legacy, Backend::Nft];

    pub fn name(self) -> &'static str {
        ["legacy", "nft"][self as usize]
    }

    pub fn other(self) -> Backend {
        Backend::BOTH[1 - self as usize]
    }

    /// Makes plain `iptables` this backend, on the lab's PATH.
    pub fn make_default(self) {
        let real = tools::require(&format!("xtables-{}-multi", self.name()));
        sh(&format!(
            "mkdir -p {DIR}/bin; for tool in iptables ip6tables; do for job in '' -save -restore; do
             ln -sf {} {DIR}/bin/$tool$job; done; done",
            real.display()
        ));
    }

    /// Both families' tables, as saved.
    pub fn save(self) -> String {
        sh(&format!("iptables-{0}-save; ip6tables-{0}-save", self.name()))
    }

    pub fn has_proxy_rules(self) -> bool {
        self.save().contains("KUBE-SERVICES")
    }

    /// `-N` makes kubelet's hint, and `-X` deletes it.
    pub fn hint(self, action: &str) {
        sh(&format!("iptables-{} -w -t mangle {action} KUBE-IPTABLES-HINT", self.name()));
    }

    /// The chains and rules of nat and filter, in an order that does not depend on history.
    pub fn rules(self) -> Vec<String> {
        let mut chains: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for tool in ["iptables", "ip6tables"] {
            let mut table = "";
            for line in sh(&format!("{tool}-{}-save", self.name())).lines() {
                table = line.strip_prefix('*').unwrap_or(table);
                let chain = line
                    .trim_start_matches("-A ")
                    .trim_start_matches(':')
                    .split(' ')
                    .next()
                    .unwrap_or_default();
                if line.starts_with("-A") || line.starts_with(":KUBE") {
                    // A chain's line ends in its counters.
                    let text = if line.starts_with(':') { chain } else { line };
                    chains
                        .entry(format!("{tool} {table} {chain}"))
                        .or_default()
                        .push(format!("{tool} {table} {text}"));
                }
            }
        }
        // A repaired jump returns at the top of its built-in chain.
        chains
            .iter_mut()
            .filter(|(name, _)| !name.contains("KUBE-"))
            .for_each(|(_, rules)| rules.sort());
        chains.into_values().flatten().collect()
    }

    /// Empties nat and filter, as a firewall's reload does.
    pub fn flush(self) {
        for tool in ["iptables", "ip6tables"] {
            sh(&format!(
                "printf '*nat\\nCOMMIT\\n*filter\\nCOMMIT\\n' | {tool}-{}-restore -w",
                self.name()
            ));
        }
    }
}

pub(crate) fn path() -> String {
    format!("{DIR}/bin:{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default())
}

pub struct Proxy(Process);

impl Lab {
    /// Starts a proxy, and waits until it serves.
    pub fn start(&self, kind: Kind, flags: &[&str]) -> Proxy {
        let proxy = self.launch(kind, flags);
        self.settle();
        if kind == Kind::Ours {
            proxy.comes_to_answer(200);
        }
        proxy
    }

    /// For tests of hints. On a busy machine kube-proxy 1.34 can miss the zone that its Node has
    /// at start, and then ignores hints until the zone changes. So here it does change.
    pub fn start_and_enter_zone(&self, kind: Kind, flags: &[&str]) -> Proxy {
        let mut unplaced = objects::node(NODE1);
        unplaced["metadata"]["labels"]["topology.kubernetes.io/zone"] = "nowhere".into();
        self.put(&unplaced);
        let hinted = [Endpoint::from(B).for_zone("here"), Endpoint::from(C).for_zone("there")];
        let witness = Service::new("witness", 249).on(hinted);
        self.write(&witness);
        let proxy = self.start(kind, flags);
        self.put(&objects::node(NODE1));
        for way in [Way::TCP4, Way::TCP6] {
            let trip = self.from(A).to(witness.cluster_ip());
            eventually("the zone to count", || {
                trip.sample(way, 30).iter().all(|answer| answer.pod() == Some(B.name))
            });
        }
        proxy
    }

    /// Starts a proxy without waiting. A flag in `flags` overrides the lab's own.
    pub fn launch(&self, kind: Kind, flags: &[&str]) -> Proxy {
        Proxy::spawn(self.proxy_command(kind).args(flags))
    }

    /// Starts our proxy through another program, such as `prlimit`.
    pub fn launch_under(&self, program: &[&str], flags: &[&str]) -> Proxy {
        let (usual, mut command) = (self.proxy_command(Kind::Ours), Command::new(program[0]));
        command.args(&program[1..]).arg(&self.binary).args(usual.get_args()).args(flags);
        Proxy::spawn(command.env_clear().env("PATH", path()))
    }

    pub fn proxy_command(&self, kind: Kind) -> Command {
        match kind {
            Kind::Ours => self.proxy_command_as(kind, self.binary.as_ref()),
            Kind::KubeProxy => self.proxy_command_as(kind, &tools::require("kube-proxy")),
        }
    }

    /// The same with another binary of that kind.
    pub fn proxy_command_as(&self, kind: Kind, binary: &std::path::Path) -> Command {
        let mut command = Command::new(binary);
        match kind {
            Kind::Ours => command
                .arg(format!("--state-dir={DIR}/state"))
                .args((self.mode == Mode::WithoutIptables).then_some(NO_TOOLS)),
            Kind::KubeProxy => command.arg("--iptables-min-sync-period=0s"),
        };
        // No one may raise the conntrack limit from inside a namespace.
        command
            .args(self.flags())
            .arg("--conntrack-max-per-core=0")
            .env_clear()
            .env("PATH", path());
        command
    }

    /// What a proxy or a command must be told about this lab.
    pub fn flags(&self) -> [String; 4] {
        let source = if self.has_api() {
            format!("--kubeconfig={KUBECONFIG}")
        } else {
            format!("--from-file={OBJECTS_FILE}")
        };
        let mode = if self.mode == Mode::Nftables { "nftables" } else { "iptables" };
        [
            source,
            "--hostname-override=node1".into(),
            CLUSTER_CIDR.into(),
            format!("--proxy-mode={mode}"),
        ]
    }

    /// Our proxy's rules, wherever this lab has it write them.
    pub fn rules(&self) -> Vec<String> {
        if self.mode == Mode::Iptables { self.backend.rules() } else { native::rules() }
    }

    /// As a firewall's reload does.
    pub fn flush(&self) {
        if self.mode == Mode::Iptables {
            self.backend.flush()
        } else {
            drop(sh("nft flush ruleset"))
        }
    }

    /// Waits until our proxy has twice found and repaired damage to its IPv6 rules. By then it has
    /// acted on all that happened before, so a test can check that it left IPv4 alone.
    #[track_caller]
    pub fn wait_for_two_polls(&self, proxy: &Proxy) {
        let repairs = || proxy.metric("edge_kube_proxy_repairs_total{ip_family=\"IPv6\"}");
        for _ in 0..2 {
            let before = repairs();
            match self.mode {
                Mode::Iptables => sh("ip6tables -w -t nat -F PREROUTING"),
                _ => sh(&format!("nft flush chain ip6 {} edge-prerouting", native::TABLE)),
            };
            eventually("the repair of the IPv6 rules", || repairs() > before);
        }
    }

    /// Waits for the kernel to hold exactly the rules of a fresh start, and returns them. Packets
    /// may flow a moment earlier, before needless filter rules are gone.
    #[track_caller]
    pub fn comes_to_hold_fresh_rules(&self) -> Vec<String> {
        let fresh = self.fresh_rules(&[]);
        eventually("the rules of a fresh start", || self.rules() == fresh);
        fresh
    }

    /// The rules that a fresh start would write, as they list once a kernel holds them.
    pub fn fresh_rules(&self, flags: &[&str]) -> Vec<String> {
        let own = self.flags();
        for family in ["ipv4", "ipv6"] {
            let arguments: Vec<&str> = ["render", "--family", family]
                .into_iter()
                .chain(own.iter().map(String::as_str))
                .collect();
            std::fs::write(
                format!("{DIR}/{family}.rules"),
                self.command(&[&arguments, flags].concat()).ok(),
            )
            .expect("a file");
        }
        crate::sys::Namespace::create().enter(|| {
            if self.mode == Mode::Nftables {
                sh(&format!("nft -f {DIR}/ipv4.rules; nft -f {DIR}/ipv6.rules"));
                return native::rules();
            }
            let name = self.backend.name();
            sh(&format!("iptables-{name}-restore -w -n <{DIR}/ipv4.rules; ip6tables-{name}-restore -w -n <{DIR}/ipv6.rules"));
            self.backend.rules()
        })
    }
}

impl Proxy {
    pub fn spawn(command: &mut Command) -> Proxy {
        Proxy(Process::start(command, "proxy"))
    }

    /// The status code of `/healthz`, or 0 if nothing answers.
    pub fn health(&self) -> u16 {
        local_get(10256, "/healthz").0
    }

    pub fn mode(&self) -> String {
        local_get(10249, "/proxyMode").2
    }

    /// The body of `/metrics`. Fails the test if the port does not answer.
    #[track_caller]
    pub fn metrics(&self) -> String {
        let (code, _, body) = local_get(10249, "/metrics");
        assert_eq!(code, 200, "the metrics port does not answer");
        body
    }

    /// The sum of the samples whose line starts with `prefix`. Fails the test if there is none.
    #[track_caller]
    pub fn metric(&self, prefix: &str) -> f64 {
        let Some(sum) = sum_of_samples(&self.metrics(), prefix) else {
            panic!("no metric starts with {prefix}")
        };
        sum
    }

    /// The same for a wait during which the port may be closed. `None` compares as less than any
    /// `Some`, so wait for `==`, `>` or `>=`.
    pub fn try_metric(&self, prefix: &str) -> Option<f64> {
        sum_of_samples(&local_get(10249, "/metrics").2, prefix)
    }

    /// How many series a metric has. Fails the test if the proxy declares no such metric.
    #[track_caller]
    pub fn series(&self, name: &str) -> usize {
        let metrics = self.metrics();
        assert!(metrics.contains(&format!("# TYPE {name} ")), "there is no metric {name}");
        metrics.lines().filter(|line| line.starts_with(name)).count()
    }

    /// Waits until so many endpoints have answered a probe, so that failover would miss them.
    #[track_caller]
    pub fn comes_to_have_probed(&self, count: usize) {
        let name = "edge_kube_proxy_failover_probed_endpoints{answered=\"true\"}";
        eventually("the first probes", || self.metric(name) >= count as f64);
    }

    /// Waits until so many endpoints are `left_out`, `held`, `reassigned` or `moved`.
    #[track_caller]
    pub fn comes_to_have(&self, count: usize, state: &str) {
        let name = format!("edge_kube_proxy_failover_endpoints{{state=\"{state}\"}}");
        eventually(&format!("{count} endpoints to be {state}"), || {
            self.try_metric(&name) == Some(count as f64)
        });
    }

    pub fn times_logged(&self, text: &str) -> usize {
        self.log().matches(text).count()
    }

    #[track_caller]
    pub fn comes_to_log(&self, text: &str) {
        eventually(&format!("{text:?} in the log"), || self.log().contains(text));
    }

    #[track_caller]
    pub fn comes_to_answer(&self, code: u16) {
        eventually(&format!("/healthz to answer {code}"), || self.health() == code);
    }

    /// A number from `/proc/PID/status`, such as `VmRSS` in KiB or `Threads`.
    pub fn status(&self, field: &str) -> u64 {
        let text =
            std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap_or_default();
        let value = text.lines().find_map(|line| {
            line.strip_prefix(field)?.strip_prefix(':')?.split_whitespace().next()
        });
        value
            .and_then(|value| value.parse().ok())
            .unwrap_or_else(|| panic!("no {field}: has the proxy ended?"))
    }

    pub fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.pid())).expect("a running proxy").count()
    }
}

fn sum_of_samples(metrics: &str, prefix: &str) -> Option<f64> {
    let value = |line: &str| line.strip_prefix(prefix)?.rsplit(' ').next()?.parse::<f64>().ok();
    metrics.lines().filter_map(value).reduce(|sum, value| sum + value)
}

impl Deref for Proxy {
    type Target = Process;
    fn deref(&self) -> &Process {
        &self.0
    }
}

impl DerefMut for Proxy {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.0
    }
}

/// [`http_get`] from a port on this host.
pub fn local_get(port: u16, path: &str) -> (u16, String, String) {
    http_get(([127, 0, 0, 1], port).into(), path)
}

/// The status code, head and body; the code is 0 if nothing answers.
pub fn http_get(address: SocketAddr, path: &str) -> (u16, String, String) {
    try_http_get(address, path).unwrap_or_default()
}

/// The same, with the reason if there was no reply.
pub fn try_http_get(address: SocketAddr, path: &str) -> io::Result<(u16, String, String)> {
    let mut reply = String::new();
    let mut stream = TcpStream::connect_timeout(&address, Duration::from_secs(1))?;
    stream.set_read_timeout(Some(Duration::from_secs(10)))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    // A server that leaves a request unread ends its reply with a reset.
    let ending = stream.read_to_string(&mut reply);
    let Some((head, body)) = reply.split_once("\r\n\r\n") else {
        return Err(ending.err().unwrap_or(io::ErrorKind::UnexpectedEof.into()));
    };
    let status = head.split(' ').nth(1).and_then(|code| code.parse().ok());
    Ok((status.unwrap_or(0), head.into(), body.into()))
}

#[test]
fn a_missing_metric_is_not_zero() {
    let metrics = "# TYPE syncs counter\nsyncs{family=\"4\"} 2\nsyncs{family=\"6\"} 3\nrepairs 0\n";
    let sums = ["syncs", "repairs", "failures"].map(|prefix| sum_of_samples(metrics, prefix));
    assert_eq!(sums, [Some(5.0), Some(0.0), None]);
}

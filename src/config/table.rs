//! The table of all flags and config file fields.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ValueType {
    Switch,
    Integer,
    Number,
    Duration,
    /// Free text. The word is the value's placeholder in the help.
    Text(&'static str),
    /// A list. A flag takes it with commas or by being repeated, and a file as a sequence.
    List(&'static str),
    /// Feature gates. A flag takes them as `name=true,...`, and a file as a mapping.
    Gates,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// Works as in kube-proxy.
    Upstream,
    /// kube-proxy does not have it.
    Own,
    /// An option of the named commands.
    For(&'static [&'static str]),
    /// kube-proxy has it. It is accepted here, and has no effect.
    Ignored,
    /// Only older versions of kube-proxy have it. It is accepted here, and has no effect.
    Removed,
}

#[derive(Debug)]
pub struct Setting {
    /// The flag's name without its dashes. It is empty if only a file can set this.
    pub flag: &'static str,
    /// The path in a KubeProxyConfiguration. Empty if only a flag can set it.
    pub field: &'static str,
    pub kind: ValueType,
    pub default: &'static str,
    pub help: &'static str,
    pub role: Role,
    /// Whether a zero in the config file is taken literally. For other settings, zero means the
    /// default.
    pub keeps_zero: bool,
    /// Whether the flag overrides the config file. With `--config`, every other flag that has a
    /// field is ignored.
    pub overrides_file: bool,
}

impl Setting {
    /// The name under which [`super::Values`] keeps it.
    pub fn key(&self) -> &'static str {
        if self.flag.is_empty() { self.field } else { self.flag }
    }

    pub fn is_ignored(&self) -> bool {
        matches!(self.role, Role::Ignored | Role::Removed)
    }

    /// The flag with a placeholder for its value, such as `--config FILE`.
    pub fn usage(&self) -> String {
        let value = match self.kind {
            Switch => return format!("--{}", self.flag),
            Integer | Number => "N",
            Duration => "TIME",
            Gates => "GATES",
            Text(word) | List(word) => word,
        };
        format!("--{} {value}", self.flag)
    }

    const fn keeps_zero(self) -> Self {
        Setting { keeps_zero: true, ..self }
    }

    const fn overrides_file(self) -> Self {
        Setting { overrides_file: true, ..self }
    }
}

pub fn find(key: &str) -> Option<&'static Setting> {
    SETTINGS.iter().find(|setting| setting.key() == key)
}

type Str = &'static str;

const fn upstream(flag: Str, field: Str, kind: ValueType, default: Str, help: Str) -> Setting {
    let role = Role::Upstream;
    Setting { flag, field, kind, default, help, role, keeps_zero: false, overrides_file: false }
}

const fn own(flag: Str, kind: ValueType, default: Str, help: Str) -> Setting {
    Setting { role: Role::Own, ..upstream(flag, "", kind, default, help) }
}

const fn option(commands: &'static [Str], flag: Str, kind: ValueType, help: Str) -> Setting {
    Setting { role: Role::For(commands), ..upstream(flag, "", kind, "", help) }
}

const fn ignored(flag: Str, field: Str, kind: ValueType, default: Str) -> Setting {
    Setting { role: Role::Ignored, ..upstream(flag, field, kind, default, "") }
}

const fn removed(flag: Str, field: Str, kind: ValueType) -> Setting {
    Setting { role: Role::Removed, ..upstream(flag, field, kind, "", "") }
}

use ValueType::{Duration, Gates, Integer, List, Number, Switch, Text};
const ANY: ValueType = Text("VALUE");

#[rustfmt::skip]
pub static SETTINGS: &[Setting] = &[
    own("from-file", Text("PATH"), "",
        "Read Services, their endpoints and the Node from this file, folder or snapshot, not from an API server."),
    own("iptables-backend", Text("NAME"), "auto",
        "Which iptables backend to use: legacy, nft, or auto to follow the host."),
    own("iptables-dir", Text("DIR"), "",
        "The folder of the iptables tools. By default they are looked for in PATH, the sbin folders, then the bundles of k3s and k0s."),
    own("state-dir", Text("DIR"), "/var/lib/edge-kube-proxy",
        "Where to save a snapshot of the cluster's Services, for a boot without an API server. An empty value turns snapshots off."),
    own("service-routes", Switch, "true",
        "Add a route for each ClusterIP that no route covers."),
    own("failover", Switch, "true",
        "Leave out endpoints that stop answering, and keep Services working through an outage of the API server. If false, endpoints are chosen exactly as kube-proxy chooses them."),
    own("set", List("FIELD=VALUE"), "",
        "Use this value for a field of the --config file, whatever the file says; for example mode=nftables."),

    upstream("config", "", Text("FILE"), "",
        "A KubeProxyConfiguration file. Most flags that it has a field for are then ignored. The proxy restarts itself when the file changes."),
    upstream("kubeconfig", "clientConnection.kubeconfig", Text("FILE"), "",
        "How to reach the API server. Without this and --master, the pod's service account is used.").overrides_file(),
    upstream("master", "", Text("URL"), "",
        "The API server's address, in place of the kubeconfig's."),
    upstream("hostname-override", "hostnameOverride", Text("NAME"), "",
        "The name of this Node, if it is not the host name.").overrides_file(),
    upstream("bind-address", "bindAddress", Text("IP"), "0.0.0.0",
        "The node's primary IP address, overriding the one in the Node object. Despite the name, nothing listens on it."),
    upstream("cluster-cidr", "clusterCIDR", Text("CIDRS"), "",
        "The pod network, one range per family. ClusterIP traffic from elsewhere is masqueraded."),
    upstream("detect-local-mode", "detectLocalMode", Text("MODE"), "ClusterCIDR",
        "How to recognise pod traffic: ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix."),
    upstream("pod-bridge-interface", "detectLocal.bridgeInterface", Text("NAME"), "",
        "The bridge that pods are attached to, for --detect-local-mode=BridgeInterface."),
    upstream("pod-interface-name-prefix", "detectLocal.interfaceNamePrefix", Text("PREFIX"), "",
        "The prefix of the pods' interface names, for --detect-local-mode=InterfaceNamePrefix."),
    upstream("masquerade-all", "iptables.masqueradeAll", Switch, "false",
        "Masquerade all ClusterIP traffic."),
    upstream("iptables-masquerade-bit", "iptables.masqueradeBit", Integer, "14",
        "The packet mark bit that asks for masquerading, 0 to 31.").keeps_zero(),
    upstream("nodeport-addresses", "nodePortAddresses", List("CIDRS"), "",
        "Serve node ports only on addresses in these ranges. Any of them may be `primary` (the Node's own addresses), `localhost` or `all`."),
    upstream("iptables-localhost-nodeports", "iptables.localhostNodePorts", Switch, "true",
        "Serve IPv4 node ports on 127.0.0.1 too.").keeps_zero(),
    upstream("iptables-min-sync-period", "iptables.minSyncPeriod", Duration, "0s",
        "The least time between two writes of the rules."),
    upstream("iptables-sync-period", "iptables.syncPeriod", Duration, "30s",
        "How often to check all rules in the kernel against the desired ones. /healthz and /livez fail once a change has waited for two such periods."),
    upstream("proxy-mode", "mode", Text("MODE"), "iptables",
        "iptables or nftables. Where this node cannot serve the mode, the other one is used. ipvs is accepted with a warning, and means iptables."),
    upstream("feature-gates", "featureGates", Gates, "",
        "With AllowServiceExternalIPs=false, no Service's externalIPs are served. With PreferSameTrafficDistribution=false, hints for nodes are not followed. Other gates have no effect."),
    upstream("healthz-bind-address", "healthzBindAddress", Text("IP:PORT"), "0.0.0.0:10256",
        "Where to serve /healthz and /livez. An empty flag value turns it off."),
    upstream("metrics-bind-address", "metricsBindAddress", Text("IP:PORT"), "127.0.0.1:10249",
        "Where to serve /metrics, /proxyMode, /configz, /statusz and /flagz. An empty flag value turns it off."),
    upstream("healthz-port", "", Integer, "10256",
        "The port to use if --healthz-bind-address has none. 0 turns the health server off."),
    upstream("metrics-port", "", Integer, "10249",
        "The port to use if --metrics-bind-address has none. 0 turns the metrics server off."),
    upstream("bind-address-hard-fail", "bindAddressHardFail", Switch, "false",
        "Exit if the health or metrics port cannot be bound, rather than retry."),
    upstream("conntrack-max-per-core", "conntrack.maxPerCore", Integer, "32768",
        "Connections to track per CPU, which sets nf_conntrack_max. 0 leaves that limit alone; it is never lowered.").keeps_zero(),
    upstream("conntrack-min", "conntrack.min", Integer, "131072",
        "The lowest value to set nf_conntrack_max to, however few CPUs there are.").keeps_zero(),
    upstream("conntrack-tcp-timeout-established", "conntrack.tcpEstablishedTimeout", Duration, "24h0m0s",
        "How long an idle TCP connection is tracked. 0 leaves it alone.").keeps_zero(),
    upstream("conntrack-tcp-timeout-close-wait", "conntrack.tcpCloseWaitTimeout", Duration, "1h0m0s",
        "How long a half-closed TCP connection is tracked. 0 leaves it alone.").keeps_zero(),
    upstream("conntrack-tcp-be-liberal", "conntrack.tcpBeLiberal", Switch, "false",
        "Stop conntrack from marking out-of-window TCP packets as INVALID."),
    upstream("conntrack-udp-timeout", "conntrack.udpTimeout", Duration, "0s",
        "How long an unanswered UDP flow is tracked. 0 leaves it alone."),
    upstream("conntrack-udp-timeout-stream", "conntrack.udpStreamTimeout", Duration, "0s",
        "How long an answered UDP flow is tracked. 0 leaves it alone."),
    upstream("oom-score-adj", "oomScoreAdj", Integer, "-999",
        "This process's OOM score adjustment, -1000 to 1000.").keeps_zero(),
    upstream("v", "logging.verbosity", Integer, "0",
        "Log verbosity: 2 also logs each sync, and 5 the input of each iptables-restore.").overrides_file(),
    upstream("logging-format", "logging.format", Text("FORMAT"), "text",
        "The log format: text or json.").overrides_file(),
    upstream("init-only", "", Switch, "false",
        "Set the sysctls and exit."),
    upstream("write-config-to", "", Text("FILE"), "",
        "Write the configuration in effect to this file and exit."),
    upstream("cleanup", "", Switch, "false",
        "The same as the cleanup command."),
    upstream("cleanup-iptables", "", Switch, "false",
        "An older name of --cleanup."),
    upstream("cleanup-ipvs", "", Switch, "true",
        "Whether a cleanup also removes what kube-proxy's IPVS mode has left."),
    upstream("ipvs-exclude-cidrs", "ipvs.excludeCIDRs", List("CIDRS"), "",
        "Never delete IPVS virtual servers in these ranges, when removing what kube-proxy's IPVS mode has left."),

    option(&["status", "doctor", "explain", "probe"], "json", Switch,
        "Print JSON."),
    option(&["setup", "cleanup"], "dry-run", Switch,
        "Show what would be done, and change nothing."),
    option(&["setup"], "force", Switch,
        "Find all settings anew, and replace the saved ones even if they were edited by hand."),
    option(&["setup"], "disable-kube-proxy", Switch,
        "On a k3s or RKE2 server, turn kube-proxy off for the whole cluster, from the server's next restart."),
    option(&["status"], "services", Switch,
        "List every Service, with the endpoints to which this node sends it."),
    option(&["probe"], "fragment", Switch,
        "Print the kernel config lines that this kernel lacks."),
    option(&["probe"], "kernel-config", Text("FILE"),
        "Check a .config, config.gz or defconfig instead of the running kernel. Needs no root."),
    option(&["probe"], "kernel-version", Text("X.Y"),
        "The Linux version that a defconfig is for, since the file does not say."),
    option(&["probe"], "for", List("PLUGINS"),
        "Also check what these need: the network plugins flannel, calico, weave and kube-router, or nftables."),
    option(&["doctor"], "wait", Duration,
        "Repeat the checks until Services work, no other proxy runs and the API server answers. Fail if that takes longer than this."),
    option(&["doctor"], "all", Switch,
        "Try every Service, at each of its endpoints and addresses."),
    option(&["doctor"], "baseline", Text("FILE"),
        "The output of an earlier run with --json. Only what has got worse since then is an error."),
    option(&["render", "explain"], "without", List("MODULES"),
        "Show the result for a kernel that lacks these modules, such as xt_recent,xt_statistic."),
    option(&["render"], "family", Text("NAME"),
        "Print the rules of one IP family only: ipv4 or ipv6."),

    ignored("kube-api-qps", "clientConnection.qps", Number, "5"),
    ignored("kube-api-burst", "clientConnection.burst", Integer, "10"),
    ignored("kube-api-content-type", "clientConnection.contentType", ANY, "application/vnd.kubernetes.protobuf"),
    ignored("", "clientConnection.acceptContentTypes", ANY, ""),
    ignored("config-sync-period", "configSyncPeriod", Duration, "15m0s"),
    ignored("profiling", "enableProfiling", Switch, "false"),
    ignored("show-hidden-metrics-for-version", "showHiddenMetricsForVersion", ANY, ""),
    ignored("boot-id-file", "", ANY, ""),
    ignored("machine-id-file", "", ANY, ""),
    ignored("vmodule", "", ANY, ""),
    ignored("log-flush-frequency", "logging.flushFrequency", Duration, "5s"),
    ignored("log-json-split-stream", "logging.options.json.splitStream", Switch, "false"),
    ignored("log-json-info-buffer-size", "logging.options.json.infoBufferSize", ANY, "0"),
    ignored("log-text-split-stream", "logging.options.text.splitStream", Switch, "false"),
    ignored("log-text-info-buffer-size", "logging.options.text.infoBufferSize", ANY, "0"),
    ignored("ipvs-min-sync-period", "ipvs.minSyncPeriod", Duration, "0s"),
    ignored("ipvs-sync-period", "ipvs.syncPeriod", Duration, "0s"),
    ignored("ipvs-scheduler", "ipvs.scheduler", ANY, ""),
    ignored("ipvs-strict-arp", "ipvs.strictARP", Switch, "false"),
    ignored("ipvs-tcp-timeout", "ipvs.tcpTimeout", Duration, "0s"),
    ignored("ipvs-tcpfin-timeout", "ipvs.tcpFinTimeout", Duration, "0s"),
    ignored("ipvs-udp-timeout", "ipvs.udpTimeout", Duration, "0s"),
    // With `mode: nftables`, these four are used in place of the iptables settings of the same
    // names.
    ignored("", "nftables.masqueradeAll", Switch, "false"),
    ignored("", "nftables.masqueradeBit", Integer, "14").keeps_zero(),
    ignored("", "nftables.minSyncPeriod", Duration, "0s"),
    ignored("", "nftables.syncPeriod", Duration, "0s"),
    ignored("", "winkernel.enableDSR", Switch, "false"),
    ignored("", "winkernel.forwardHealthCheckVip", Switch, "false"),
    ignored("", "winkernel.networkName", ANY, ""),
    ignored("", "winkernel.rootHnsEndpointName", ANY, ""),
    ignored("", "winkernel.sourceVip", ANY, ""),
    ignored("proxy-port-range", "portRange", ANY, ""),

    removed("", "windowsRunAsService", Switch),
    removed("conntrack-max", "conntrack.max", Integer),
    removed("resource-container", "resourceContainer", ANY),
    removed("udp-timeout", "udpIdleTimeout", Duration),
    removed("logtostderr", "", Switch),
    removed("alsologtostderr", "", Switch),
    removed("log-dir", "", ANY),
    removed("log-file", "", ANY),
    removed("log-file-max-size", "", Integer),
    removed("log-backtrace-at", "", ANY),
    removed("stderrthreshold", "", ANY),
    removed("add-dir-header", "", Switch),
    removed("one-output", "", Switch),
    removed("skip-headers", "", Switch),
    removed("skip-log-headers", "", Switch),
];

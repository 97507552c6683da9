//! Flags and the KubeProxyConfiguration file.

use std::time::Duration;

use edge_kube_proxy::config::{Command, Config, Error, Invocation, combine, duration};
use model::settings::NodePortAddresses;

const HEAD: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

fn read(flags: &str, file: Option<&str>) -> Result<(Config, Vec<String>), Error> {
    let config = file.map(|_| "--config=proxy.yaml");
    let flags = Invocation::parse(flags.split_whitespace().chain(config))?.flags;
    combine(&flags, file.map(|body| format!("{HEAD}{body}")).as_deref())
}

#[test]
fn flags_are_spelled_as_go_accepts_them() {
    for flags in ["--v=2", "--v 2", "-v2", "-v 2", "-v=2"] {
        assert_eq!(read(flags, None).unwrap().0.verbosity, 2, "{flags}");
    }
    let flags = "--masquerade_all --iptables-localhost-nodeports=false --oom-score-adj -5 \
                 --nodeport-addresses=10.0.0.0/8 --nodeport-addresses fd00::/8";
    let settings = read(flags, None).unwrap().0;
    assert!(settings.traffic.masquerade_all && !settings.traffic.localhost_node_ports);
    assert_eq!(settings.oom_score_adj, -5);
    let ranges = vec!["10.0.0.0/8".parse().unwrap(), "fd00::/8".parse().unwrap()];
    assert_eq!(settings.traffic.node_port_addresses, NodePortAddresses { ranges, primary: false });
}

#[test]
fn mistakes_name_their_flag_or_field() {
    for (flags, file, expected) in [
        ("--kubeconfg=x", None, "unknown flag --kubeconfg; did you mean --kubeconfig?"),
        ("-kubeconfig=x", None, "unknown flag -kubeconfig; did you mean --kubeconfig?"),
        ("docter", None, "did you mean doctor?"),
        ("--json", None, "--json applies only to: status, doctor, explain, probe"),
        ("--cluster-cidr=10.0.0.0", None, "--cluster-cidr: \"10.0.0.0\" is not a range"),
        ("--iptables-masquerade-bit=32", None, "32 is not between 0 and 31"),
        ("--detect-local-mode=BridgeInterface", None, "--pod-bridge-interface: must be set"),
        (
            "--detect-local-mode=BridgeInterface --pod-bridge-interface=a\"b",
            None,
            "not an interface",
        ),
        ("", Some("clusterCIDR: nonsense"), "proxy.yaml: clusterCIDR: \"nonsense\""),
        ("", Some("iptables: {syncPeriod: 5}"), "proxy.yaml: iptables.syncPeriod: \"5\""),
        ("", Some("iptables: 5"), "proxy.yaml: iptables: expected a mapping"),
    ] {
        let error = read(flags, file).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn feature_gates_count_as_a_flag_and_in_a_file() {
    let file = "featureGates: {AllowServiceExternalIPs: false, Other: true}";
    let flag = "--feature-gates=Other=true,AllowServiceExternalIPs=false";
    for (flags, file) in [(flag, None), ("", Some(file))] {
        let (settings, warnings) = read(flags, file).unwrap();
        assert!(!settings.traffic.serves_external_ips && settings.traffic.follows_node_hints);
        assert_eq!(warnings, ["these feature gates have no effect here: Other"]);
    }
    assert!(read("--feature-gates=AllowServiceExternalIPs=maybe", None).is_err());
}

#[test]
fn meaningless_flags_share_one_warning() {
    let flags = "--conntrack-max=0 --logtostderr --ipvs-scheduler rr";
    let warnings = read(flags, None).unwrap().1;
    assert_eq!(warnings.len(), 1);
    assert!(warnings[0].ends_with("--ipvs-scheduler, --conntrack-max, --logtostderr"));
}

#[test]
fn only_a_wish_to_clean_up_cleans_up() {
    for (flags, command) in [
        ("--cleanup", Command::Cleanup),
        ("--cleanup-iptables", Command::Cleanup),
        ("--cleanup-iptables=false", Command::Run),
        ("--cleanup-ipvs", Command::Run),
        ("--cleanup --write-config-to=file", Command::Run),
    ] {
        assert_eq!(Invocation::parse(flags.split(' ')).unwrap().command, command, "{flags}");
    }
    let settings = read("", Some("ipvs: {excludeCIDRs: [192.0.2.0/24]}")).unwrap().0;
    assert_eq!(settings.ipvs_excluded, ["192.0.2.0/24".parse().unwrap()]);
}

#[test]
fn the_file_replaces_flags_except_the_name_the_kubeconfig_and_logging() {
    let flags = "--cluster-cidr=10.0.0.0/8 --hostname-override=Jetson-01 --kubeconfig=mine --v=3 \
                 --state-dir=/s --masquerade-all";
    let file = "hostnameOverride: other\nclientConnection: {kubeconfig: pods}\nclusterCidr: x\n";
    let (settings, warnings) = read(flags, Some(file)).unwrap();
    assert!(settings.traffic.cluster_cidrs.is_empty() && !settings.traffic.masquerade_all);
    assert_eq!(settings.node_name, "jetson-01");
    assert_eq!(settings.kubeconfig, Some("mine".into()));
    assert_eq!((settings.verbosity, settings.state_dir.clone()), (3, Some("/s".into())));
    assert_eq!(
        warnings[0],
        "ignoring these flags, because the config file proxy.yaml takes precedence: --cluster-cidr, --masquerade-all"
    );
    assert!(warnings[1].ends_with("\"clusterCidr\"; did you mean clusterCIDR?"));
}

#[test]
fn zero_in_a_file_means_the_default_except_where_upstream_keeps_it() {
    let file = "healthzBindAddress: \"\"\nbindAddress: '::'\noomScoreAdj: 0\n\
                iptables: {syncPeriod: 0s, masqueradeBit: 0, localhostNodePorts: null}\n\
                conntrack: {maxPerCore: 0, min: null, tcpEstablishedTimeout: 0s}\n";
    let settings = read("", Some(file)).unwrap().0;
    assert_eq!(settings.healthz_address, "[::]:10256".parse().ok());
    assert_eq!(settings.metrics_address, "[::1]:10249".parse().ok());
    assert_eq!(settings.sync_period, Duration::from_secs(30));
    assert_eq!((settings.traffic.masquerade_mark, settings.oom_score_adj), (1, 0));
    assert!(settings.traffic.localhost_node_ports);
    assert_eq!((settings.conntrack.max_per_core, settings.conntrack.min), (0, 131_072));
    assert!(settings.conntrack.tcp_established.is_zero());
}

#[test]
fn nftables_mode_keeps_its_own_settings() {
    let (settings, warnings) =
        read("", Some("mode: nftables\nnftables: {masqueradeBit: 3}")).unwrap();
    assert_eq!(settings.traffic.masquerade_mark, 8);
    assert!(settings.traffic.node_port_addresses.primary);
    assert!(settings.prefers_native && warnings.is_empty());
}

#[test]
fn listeners_take_a_bare_address_and_can_be_turned_off() {
    let settings =
        read("--healthz-bind-address=127.0.0.1 --metrics-bind-address=", None).unwrap().0;
    assert_eq!(settings.healthz_address, "127.0.0.1:10256".parse().ok());
    assert_eq!(settings.metrics_address, None);
    assert_eq!(read("--healthz-port=0", None).unwrap().0.healthz_address, None);
}

#[test]
fn a_written_config_reads_back_the_same() {
    let flags =
        "--cluster-cidr=10.1.0.0/16,fd00::/48 --nodeport-addresses=primary --conntrack-min=0";
    let written = read(flags, None).unwrap().0;
    let config = Invocation::parse(["--config=f"]).unwrap().flags;
    let (again, warnings) = combine(&config, Some(&written.to_yaml())).unwrap();
    assert_eq!(again.configuration(), written.configuration());
    assert!(warnings.is_empty(), "{warnings:?}");
}

#[test]
fn durations_follow_go() {
    for (text, spelled) in
        [("0", "0s"), ("1.5h", "1h30m0s"), ("90s", "1m30s"), (".25s", "250ms"), ("1000µs", "1ms")]
    {
        assert_eq!(duration::format(duration::parse(text).unwrap()), spelled);
    }
    for bad in ["", "5", "1d", "s", "-1s", "1..2s", "9999999999h"] {
        assert!(duration::parse(bad).is_err(), "{bad}");
    }
}

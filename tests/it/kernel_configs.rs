//! Judging a kernel by its config, and the fragments in `kernel-config/`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use serde_json::Value;

use crate::{assert_matches_file, checkout, fragments, run};

const BASE: &str = "CONFIG_NET=y\nCONFIG_INET=y\nCONFIG_NETFILTER=y\nCONFIG_NF_CONNTRACK=m\nCONFIG_IP_NF_IPTABLES=m\n\
    CONFIG_IP_NF_FILTER=m\nCONFIG_IP_NF_NAT=m\nCONFIG_NETFILTER_XT_MATCH_CONNTRACK=m\nCONFIG_NETFILTER_XT_TARGET_MARK=m\n";

fn probe(name: &str, config: impl AsRef<[u8]>, flags: &[&str]) -> lab::Output {
    let path = format!("{}/{name}", env!("CARGO_TARGET_TMPDIR"));
    std::fs::write(&path, config).unwrap();
    run(&[&["probe", "--kernel-config", &path], flags].concat())
}

fn in_state(report: &Value, family: &str, state: &str) -> BTreeSet<String> {
    let features = report["features"].as_array().unwrap().iter();
    let matching =
        features.filter(|feature| feature["family"] == family && feature["state"] == state);
    matching.map(|feature| feature["module"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn the_fragments_are_in_step_with_the_table() {
    let files = fragments::files();
    files
        .iter()
        .for_each(|(name, text)| assert_matches_file(&format!("kernel-config/{name}"), text));
    assert_eq!(checkout("kernel-config").read_dir().unwrap().count(), files.len());
}

#[test]
fn a_defconfig_is_resolved_and_never_wrongly_called_lacking() {
    let config = format!("{BASE}CONFIG_BRIDGE=y\n");
    let report = probe("undated_defconfig", &config, &["--json"]).json();
    assert!(
        ["xt_mark", "xt_nat"]
            .iter()
            .all(|selected| in_state(&report, "IPv4", "present").contains(*selected))
    );
    assert_eq!(
        in_state(&report, "IPv4", "unknown"),
        ["br_netfilter".to_owned()].into(),
        "its default depends on the version"
    );

    assert!(probe("undated_defconfig", &config, &[]).stderr.contains("Give --kernel-version"));
    for void in [config.replace("CONFIG_NETFILTER=y", ""), format!("{config}CONFIG_ARCH_CIX=y")] {
        assert_eq!(
            probe("undated_defconfig", void, &[]).code,
            1,
            "its nat table's dependencies are off"
        );
    }
    let real_time = probe(
        "undated_defconfig",
        format!("{config}CONFIG_PREEMPT_RT=y"),
        &["--fragment", "--kernel-version=6.18"],
    );
    assert!(
        real_time.stdout.contains("NFT_COMPAT") && !real_time.stdout.contains("LEGACY"),
        "{real_time:?}"
    );

    let mut gzipped = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzipped.write_all(format!("\u{feff}{}", config.replace('\n', "\r\n")).as_bytes()).unwrap();
    assert_eq!(
        probe("undated.gz", gzipped.finish().unwrap(), &["--json"]).json()["features"],
        report["features"]
    );
}

#[test]
fn a_fragment_uses_the_names_of_its_version_and_mends_the_config() {
    for (version, has, lacks) in [
        ("4.4", "NF_CONNTRACK_IPV4=m", "XT_TARGET_MASQUERADE"),
        ("4.19", "IP_NF_TARGET_MASQUERADE=m", "NF_CONNTRACK_IPV4"),
        ("5.10", "NETFILTER_XT_TARGET_MASQUERADE=m", "LEGACY"),
        ("6.18", "NETFILTER_XTABLES_LEGACY=y", "IP_NF_TARGET_MASQUERADE"),
    ] {
        let config = format!("# Linux/arm64 {version}.1 Kernel Configuration\n{BASE}");
        let fragment = probe("dated", &config, &["--fragment", "--for=weave"]).stdout;
        assert!(
            fragment.contains(has)
                && fragment.contains("OPENVSWITCH=m")
                && !fragment.contains(lacks),
            "{version}: {fragment}"
        );
        assert!(!fragment.contains("CONFIG_NETFILTER=y"), "it has that already");
        assert_eq!(
            probe("dated", config + &fragment, &["--fragment", "--for=weave"]).ok(),
            "",
            "{version}"
        );
    }
}

#[test]
fn what_was_asked_for_counts_in_the_verdict() {
    let config = own_config("jetson");
    assert_eq!(probe("plugin", &config, &["--json"]).json()["verdict"], "full");
    let output = probe("plugin", &config, &["--for=calico"]);
    assert!(output.code == 1 && output.stdout.contains("is needed for calico."), "{output:?}");
    assert_eq!(probe("plugin", &config, &["--for=calico", "--json"]).json()["verdict"], "unusable");

    let mended = config.clone() + &probe("plugin", &config, &["--for=calico", "--fragment"]).ok();
    assert!(probe("plugin", &mended, &["--for=calico"]).ok().contains("full: Services work.\n"));
    assert_eq!(probe("plugin", own_config("tx2"), &["--for=nftables"]).code, 1);
}

#[test]
fn a_fragment_adds_conntrack_for_sctp_wherever_that_is_off() {
    let title = "# Linux/arm64 5.10.1 Kernel Configuration\n";
    let (full, matching) = (format!("{title}{BASE}"), "CONFIG_NETFILTER_XT_MATCH_SCTP=m\n");
    for (config, version, is_added) in [
        (full.clone(), "5.10", true),
        (format!("{full}{matching}"), "5.10", true),
        (format!("{full}CONFIG_NETFILTER_ADVANCED=y\nCONFIG_NF_CT_PROTO_SCTP=m\n"), "4.4", false),
        // In a defconfig it is on by default since 4.10, and before that it follows SCTP itself.
        (BASE.into(), "5.10", false),
        (format!("{BASE}# CONFIG_NF_CT_PROTO_SCTP is not set\n"), "5.10", true),
        (BASE.into(), "4.4", true),
        (format!("{BASE}CONFIG_IP_SCTP=m\n"), "4.4", false),
    ] {
        let fragment = probe("sctp", &config, &["--fragment", "--kernel-version", version]).stdout;
        assert_eq!(fragment.contains("NF_CT_PROTO_SCTP=y"), is_added, "{version}: {config}");
    }
}

/// Symbols that every one of [`OWN_CONFIGS`] has.
const COMMON: &str = "NET INET IPV6 NETFILTER NETFILTER_ADVANCED NETFILTER_XTABLES NF_CONNTRACK \
    NF_CONNTRACK_IPV4 NF_CONNTRACK_IPV6 IP_NF_IPTABLES IP_NF_FILTER IP6_NF_IPTABLES IP6_NF_FILTER \
    IP6_NF_TARGET_REJECT XT_MATCH_CONNTRACK BRIDGE";
const NAT4: &str = "NF_NAT IP_NF_NAT IP_NF_TARGET_MASQUERADE XT_NAT XT_TARGET_MASQUERADE";
const NAT6: &str = "IP6_NF_NAT IP6_NF_TARGET_MASQUERADE";
const DOCKER: &str = "XT_MATCH_ADDRTYPE BRIDGE_NETFILTER";
const ANDROID: &str = "XT_MARK XT_MATCH_COMMENT XT_MATCH_STATISTIC IP_NF_TARGET_REJECT NF_CT_NETLINK \
    NF_CONNTRACK_EVENTS";
const NFTABLES: &str = "NF_TABLES NF_TABLES_IPV4 NF_TABLES_IPV6 NFT_NAT NFT_NUMGEN NFT_CT NFT_MASQ \
    NFT_REJECT NFT_FIB_IPV4 NFT_FIB_IPV6";

/// Small kernels written by hand: a board in `tests/vm/boards`, a version, and the symbols that are
/// on. `XT_` is short for `NETFILTER_XT_`.
const OWN_CONFIGS: [(&str, &str, &[&str]); 10] = [
    ("tx2", "4.4.38", &[NAT4, DOCKER, ANDROID]),
    ("tx2-l4t28.1", "4.4.38", &[NAT4, ANDROID, "BRIDGE_NETFILTER"]),
    ("nano", "4.9.253", &[NAT4, NAT6, DOCKER, ANDROID]),
    ("jetson", "5.10.104", &[NAT4, NAT6, DOCKER, ANDROID, "XT_MATCH_RECENT"]),
    ("pi", "6.6.20", &[NAT4, NAT6, DOCKER, ANDROID, NFTABLES, "XT_MATCH_RECENT"]),
    ("rk3588", "5.10.110", &[NAT4, DOCKER, "XT_MARK"]),
    ("imx8", "5.15.71", &[NAT4, NAT6, "XT_MATCH_ADDRTYPE IP_NF_TARGET_REJECT"]),
    ("coral", "4.14.98", &[NAT4, NAT6, DOCKER, "IP_NF_TARGET_REJECT"]),
    ("mainline", "6.1.0", &[NAT4, NAT6, DOCKER, "XT_MARK IP_NF_TARGET_REJECT"]),
    ("no-nat", "4.19.111", &[DOCKER, ANDROID]),
];

fn own_config(board: &str) -> String {
    let (_, version, groups) = OWN_CONFIGS.iter().find(|(name, ..)| *name == board).unwrap();
    let symbols = groups.iter().chain([&COMMON]).flat_map(|group| group.split(' '));
    let lines =
        symbols.map(|name| format!("CONFIG_{name}=y\n").replace("G_XT_", "G_NETFILTER_XT_"));
    format!("# Linux/arm64 {version} Kernel Configuration\n{}", String::from_iter(lines))
}

/// The vendors' own configs, from `KERNEL_CONFIGS` or from beside the checkout. They are not ours
/// to ship, so no test may depend on them alone.
fn vendor_configs() -> Vec<(String, Vec<u8>)> {
    let beside = Some(checkout("../shared/kernel-configs")).filter(|folder| folder.exists());
    let Some(folder) = std::env::var_os("KERNEL_CONFIGS").map(Into::into).or(beside) else {
        return Vec::new();
    };
    let configs: Vec<_> = (folder.read_dir().unwrap().flatten())
        .map(|file| (file.file_name().into_string().unwrap(), std::fs::read(file.path()).unwrap()))
        .filter(|(name, _)| name.ends_with("config"))
        .collect();
    assert!(!configs.is_empty(), "{} holds no config", folder.display());
    configs
}

/// Each fragment is held against some symbols that its boards build in, and against their vendors'
/// configs where those are at hand.
#[test]
fn a_board_fragment_takes_nothing_out_of_the_kernel_image() {
    let (fragments, configs) = (BTreeMap::from_iter(fragments::files()), vendor_configs());
    for (board, prefixes, known) in [
        ("jetson-tx2-l4t28", &["jetson-tx2-l4t28"][..], "NF_CONNTRACK_IPV6 VETH VXLAN"),
        ("jetson-tx2-l4t32", &["jetson-l4t32", "jetson-nano"], "VXLAN"),
        ("jetson-l4t35-l4t36", &["jetson-l4t35", "jetson-l4t36"], "VXLAN"),
        ("raspberry-pi", &["rpi-"], "BRIDGE_NETFILTER"),
    ] {
        let mut built_in: BTreeSet<_> = known.split(' ').map(|s| format!("CONFIG_{s}")).collect();
        for (name, config) in &configs {
            if prefixes.iter().any(|prefix| name.starts_with(prefix)) {
                let text = String::from_utf8_lossy(config);
                built_in.extend(text.lines().filter_map(|l| l.strip_suffix("=y")).map(Into::into));
            }
        }
        for line in fragments[&format!("{board}.config")].lines() {
            let is_demoted = line.strip_suffix("=m").is_some_and(|name| built_in.contains(name));
            assert!(!is_demoted, "{board}: {line}");
        }
    }
}

/// A verdict, and the modules that are lacking.
type Judgement = (String, BTreeSet<String>);

fn boards() -> BTreeMap<String, Judgement> {
    let list = std::fs::read_to_string(checkout("tests/vm/boards")).unwrap();
    let board = |line: &str| {
        let mut words = line.split_whitespace().map(String::from);
        let (name, verdict) = (words.next().unwrap(), words.next().unwrap());
        (name, (verdict, words.filter(|module| module != "nf_tables").collect()))
    };
    let lines = list.lines().filter(|line| !line.starts_with('#') && !line.contains("nft_compat"));
    lines.map(board).collect()
}

/// Judges a config in the terms of `tests/vm/boards`, and checks that its fragment mends it.
fn judge_as_board(name: &str, config: &[u8]) -> Judgement {
    let output = probe(name, config, &["--json"]);
    let report = output.json();
    let verdict = report["verdict"].as_str().unwrap().to_owned();
    let mut lacking = in_state(&report, "IPv4", "missing");
    lacking
        .retain(|module| module != "xt_sctp" && (verdict != "unusable" || module == "iptable_nat"));
    // A VM can lose only modules.
    lacking.remove("NF_CONNTRACK_EVENTS");
    lacking.extend(in_state(&report, "IPv6", "missing").take("ip6table_nat"));
    assert_eq!(output.code, i32::from(verdict == "unusable"), "{name}");
    assert_eq!(
        probe("defconfig", config, &["--json"]).json()["verdict"],
        *verdict,
        "{name}, renamed"
    );

    let mended = [config, b"\n", probe(name, config, &["--fragment"]).stdout.as_bytes()].concat();
    assert_eq!(probe(name, mended, &["--json"]).json()["verdict"], "full", "{name}");
    (verdict, lacking)
}

#[test]
fn every_kernel_is_one_of_the_boards_in_the_vm() {
    let (boards, mut seen) = (boards(), BTreeSet::new());
    for (board, ..) in OWN_CONFIGS {
        let judgement = judge_as_board("own.config", own_config(board).as_bytes());
        assert_eq!(judgement, boards[board], "{board}");
        seen.insert(judgement);
    }
    let expected = BTreeSet::from_iter(boards.into_values());
    assert_eq!(seen, expected, "a board has no config of ours");

    let vendors = vendor_configs();
    if !vendors.is_empty() {
        let seen = vendors.iter().map(|(name, config)| judge_as_board(name, config));
        assert_eq!(BTreeSet::from_iter(seen), expected);
    }
}

#[test]
fn a_config_is_judged_for_native_nftables_too() {
    let blank =
        |version: &str| format!("# Linux/arm64 {version} Kernel Configuration\nCONFIG_IPV6=y\n");
    let native = &BTreeMap::from_iter(fragments::files())["nftables.config"];
    let judge = |config: &str, flags: &[&str]| {
        let report = probe("some.config", config, &[&["--json"], flags].concat()).json();
        ["verdict", "mode", "mode_fallback"]
            .map(|field| report[field].as_str().unwrap_or("").to_owned())
    };
    let nftables = ["--proxy-mode=nftables"];
    assert_eq!(judge(&(blank("6.17.0") + native), &[]), ["full", "nftables", ""]);
    assert_eq!(judge(&(blank("5.4.0") + native), &[])[0], "unusable");

    let iptables = own_config("jetson");
    assert_eq!(
        judge(&iptables, &nftables),
        ["full", "iptables", "this config lacks CONFIG_NF_TABLES=m"]
    );
    let mended =
        iptables.clone() + &probe("some.config", &iptables, &["--fragment", nftables[0]]).stdout;
    assert_eq!(judge(&mended, &nftables), ["full", "nftables", ""]);
    assert_eq!(judge(&mended, &[]), ["full", "iptables", ""]);

    let fragment =
        |version| probe("some.config", blank(version), &["--fragment", nftables[0]]).stdout;
    assert!(fragment("6.17.0").contains("NFT_NUMGEN") && !fragment("6.17.0").contains("IP_NF_"));
    assert!(fragment("4.9.0").contains("IP_NF_NAT") && !fragment("4.9.0").contains("NFT_"));

    for (board, ..) in OWN_CONFIGS.iter().filter(|(board, ..)| *board != "no-nat") {
        let expected = if *board == "pi" { "nftables" } else { "iptables" };
        assert_eq!(judge(&own_config(board), &nftables)[1], expected, "{board}");
    }
    for (name, config) in vendor_configs().iter().filter(|(name, _)| name.starts_with("jetson")) {
        let report = probe(&format!("native-{name}"), config, &["--json", nftables[0]]).json();
        assert_eq!(report["mode"], "iptables", "{name}");
    }
}

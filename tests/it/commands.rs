//! Flags, config files and `--from-file`, as an operator meets them.

use lab::*;

use crate::run;

const CONFIG: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

#[test]
fn bad_usage_exits_2_with_the_name_and_the_cause() {
    for (arguments, warning) in [
        (&["--cluster-cdir=x"][..], "unknown flag --cluster-cdir; did you mean --cluster-cidr?"),
        (&["--v"], "missing argument for option '--v'"),
        (&[], "give --kubeconfig, --master or --from-file"),
        (&["--set=mode=nftables"], "--set: works only with --config"),
        (
            &["--config=tests/data/kubeadm-config.conf", "--set=mood=x"],
            "\"mood=x\" is not FIELD=VALUE",
        ),
        (&["completions", "csh"], "\"csh\" is not bash, zsh or fish"),
        (&["--config=absent.yaml"], "absent.yaml: No such file"),
        (&["--config=/dev/zero"], "/dev/zero: larger than the limit of 1 MiB"),
        (&["--config=tests/data/cluster.yaml"], "tests/data/cluster.yaml: kind is \"Node\""),
        (&["--kubeconfig=tests/data"], "tests/data: Is a directory"),
        (&["--kubeconfig=LICENSE"], "LICENSE: "),
        (&["--from-file=absent.yaml"], "absent.yaml: No such file"),
        (&["render", "--from-file=/dev/null"], "/dev/null: the file is empty"),
        (&["render", "--from-file=/dev/zero"], "/dev/zero: larger than the limit of 48 MiB"),
        (
            &["render", "--from-file=tests/data/cluster.yaml", "--without=xt_nonsense"],
            "not one of iptable_nat",
        ),
        (&["probe", "--kernel-config=Cargo.toml"], "Cargo.toml: not a Linux kernel config"),
    ] {
        let refusal = run(arguments);
        assert!(
            refusal.code == 2 && refusal.stderr.contains(warning) && refusal.stdout.is_empty(),
            "{refusal:?}"
        );
    }
}

#[test]
fn help_and_version_need_nothing() {
    assert_eq!(
        run(&["--version"]).ok(),
        format!("edge-kube-proxy {}\n", env!("CARGO_PKG_VERSION"))
    );
    assert_eq!(run(&["version"]).ok(), run(&["--version"]).ok());
    assert!(run(&["-h"]).ok().lines().all(|line| line.len() <= 100));
    assert!(run(&["probe", "--help"]).ok().contains("--kernel-config FILE"));
}

#[test]
fn every_flag_of_kube_proxy_is_accepted_and_its_defaults_are_ours() {
    let _lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    let kube_proxy = tools::require("kube-proxy");
    let (theirs, ours) = (sh(&format!("{} --help", kube_proxy.display())), run(&["--help"]).ok());
    let flags = theirs.lines().filter_map(|line| line.strip_prefix("      --")?.split(' ').next());
    let flags: Vec<&str> = flags.filter(|flag| *flag != "version").collect();
    let known = |flag: &&&str| {
        ours.split([' ', ',', '\n']).any(|word| word.strip_prefix("--") == Some(**flag))
    };
    assert!(
        flags.len() > 50 && flags.iter().all(|flag| known(&flag)),
        "{:?}",
        flags.iter().find(|flag| !known(flag))
    );

    // Each must read what the other writes, and find nothing to warn about.
    sh(&format!("{} --write-config-to={DIR}/theirs.yaml", kube_proxy.display()));
    run(&["--write-config-to=/run/lab/defaults.yaml", "--iptables-min-sync-period=1s"]).ok();
    let again = run(&["--config=/run/lab/theirs.yaml", "--write-config-to=/run/lab/again.yaml"]);
    assert_eq!((again.code, again.stderr.as_str()), (0, ""));
    sh(&format!("cd {DIR}; diff defaults.yaml again.yaml"));
    let remarks = sh(&format!(
        "{} --config={DIR}/again.yaml --write-config-to={DIR}/back.yaml 2>&1",
        kube_proxy.display()
    ));
    assert!(!remarks.contains("strict"), "{remarks}");
}

#[test]
fn kubeadms_config_is_used_as_it_is() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    let proxy = lab.start(
        Kind::Ours,
        &["--config", crate::checkout("tests/data/kubeadm-config.conf").to_str().unwrap()],
    );
    let web = lab.deploy(Service::new("web", 10).on([X]));
    lab.from(OUTSIDE).to(web.cluster_ip()).by(Way::IPV4).is_masqueraded();
    assert_eq!(proxy.times_logged("unknown field"), 0);
}

#[test]
fn sysctls_are_set_by_a_run_and_by_init_only() {
    let lab = Lab::with_file(crate::BINARY, Backend::Nft);
    let read = |name: &str| sh(&format!("cat /proc/sys/net/netfilter/nf_conntrack_{name}"));
    lab.command(&["--init-only", "--conntrack-max-per-core=0", "--conntrack-udp-timeout=41s"]).ok();
    assert_eq!([read("udp_timeout"), read("tcp_timeout_established")], ["41\n", "86400\n"]);
    assert_eq!(lab.backend.rules(), [""; 0]);

    let proxy = lab.start(Kind::Ours, &["--conntrack-tcp-be-liberal", "--oom-score-adj=77"]);
    assert_eq!(read("tcp_be_liberal"), "1\n");
    assert!(!lab.backend.save().contains("INVALID"));
    assert_eq!(sh(&format!("cat /proc/{}/oom_score_adj", proxy.pid())), "77\n");
}

#[test]
fn a_changed_config_takes_effect_and_a_broken_one_is_ignored() {
    let lab = Lab::with_file(crate::BINARY, Backend::Legacy);
    replace_file("/run/lab/config", format!("{CONFIG}clusterCIDR: 10.244.0.0/16"));
    let mut proxy = lab.start(Kind::Ours, &["--config=/run/lab/config"]);
    let web = lab.deploy(Service::new("web", 10).on([X]));
    let trip = lab.from(A).to(web.cluster_ip()).by([Way::TCP4]);
    let load = trip.clone().keep_busy();

    replace_file("/run/lab/config", format!("{CONFIG}clusterCIDR: [oops"));
    proxy.comes_to_log("ignoring the changed config: /run/lab/config: not valid YAML");
    trip.keeps_its_address();
    replace_file("/run/lab/config", format!("{CONFIG}iptables: {{masqueradeAll: true}}"));
    eventually("the new config", || {
        trip.once(Way::TCP4) == Answer::From { pod: "x".into(), saw: NODE1.ip(false) }
    });
    assert_eq!(proxy.exit_code(), None);
    load.lost_nothing();
}

#[test]
fn a_folder_is_followed_and_a_broken_edit_keeps_the_rules() {
    let lab = Lab::with_file(crate::BINARY, Backend::Nft);
    sh(&format!(
        "mkdir {DIR}/folder; cp {} {DIR}/folder; echo junk >{DIR}/folder/README",
        crate::checkout("tests/data/cluster.yaml").display()
    ));
    let proxy = lab.launch(Kind::Ours, &["--from-file=/run/lab/folder"]);
    proxy.comes_to_answer(200);
    let trip = |number| lab.from(A).to(Service::new("any", number).cluster_ip()).by([Way::TCP4]);
    trip(10).reaches([B, X, Y]);

    let more = serde_json::to_string(&Service::new("more", 20).on([C]).objects()).unwrap();
    replace_file("/run/lab/folder/more.json", &more);
    trip(20).comes_to_reach(C);
    replace_file("/run/lab/folder/more.json", &more[..50]);
    proxy.comes_to_log("/run/lab/folder/more.json: not valid JSON");
    trip(20).reaches([C]);
    sh("rm /run/lab/folder/more.json");
    proxy.comes_to_log("recovered");
    eventually("the Service to go", || !lab.backend.save().contains("10.96.0.20"));
}

//! `setup`, on nodes that have only the files of each distribution. The cluster test runs it under systemd.

use lab::*;

const SETTINGS: &str = "/etc/default/edge-kube-proxy";
const SAME_SETTINGS: &str = "Our settings serve the same";
/// The command is laid out as k3s's installer writes it.
const K3S_UNIT: &str = "[Service]\nExecStart=/usr/local/bin/k3s \\\n    ROLE \\\n\t'--data-dir' \\\n\t'/run/lab/data' \\\n\t'--kube-proxy-arg=masquerade-all=true' \\\n";

/// Empties `/etc` and `/var/lib` but for our package's file, and stands in for systemctl. It also makes
/// a certificate of kubelet's, `kubelet.crt`.
fn install_package() {
    sh(&format!(
        "cd {DIR}; openssl req -x509 -newkey ed25519 -nodes -keyout /dev/null -out kubelet.crt \\
             -subj /O=system:nodes/CN=system:node:node1 2>&1
         mount -t tmpfs none /etc; mount -t tmpfs none /var/lib; mkdir -p /etc/default /etc/systemd/system
         cp {} {SETTINGS}
         printf '#!/bin/sh\\necho \"$*\" >>{DIR}/calls\\n' >bin/systemctl; chmod +x bin/systemctl; : >calls",
        crate::checkout("cross/package/environment/kubeadm").display()
    ));
}

fn install_k3s(unit: &str, role: &str) {
    install_package();
    replace_file(&format!("/etc/systemd/system/{unit}.service"), K3S_UNIT.replace("ROLE", role));
    sh(&format!(
        r#"cd {DIR}; mkdir -p data/agent/etc/flannel /etc/rancher/k3s; cp kubelet.crt data/agent/client-kubelet.crt
           printf 'clusters: [{{name: c, cluster: {{server: "https://127.0.0.1:6444"}}}}]
contexts: [{{name: x, context: {{cluster: c}}}}]\ncurrent-context: x' >data/agent/kubeproxy.kubeconfig
           echo '{{"Network": "10.52.0.0/16", "IPv6Network": "::/0"}}' >data/agent/etc/flannel/net-conf.json
           printf 'debug: true' >/etc/rancher/k3s/config.yaml"#
    ));
}

fn saved() -> String {
    sh(&format!(". {SETTINGS}; printf %s \"$EDGE_KUBE_PROXY_ARGS\""))
}

/// Every file under `/etc`, with its inode.
fn files() -> String {
    sh("find /etc -type f -printf '%p %i %m %s\\n' | sort")
}

#[test]
fn a_k3s_agent_is_set_up_once_and_an_edit_is_kept() {
    let lab = Lab::with_file(crate::BINARY, Backend::Nft);
    install_k3s("k3s-agent", "agent");
    let before = files();
    let shown = lab.command(&["setup", "--dry-run"]).ok();
    assert!(
        shown.starts_with("k3s agent")
            && shown.contains("the name in /run/lab/data/agent/client-kubelet.crt"),
        "{shown}"
    );
    assert_eq!((files(), sh("cat /run/lab/calls")), (before, String::new()));

    lab.command(&["setup", "--failover=false"]).ok();
    assert_eq!(
        saved(),
        "--failover=false --kubeconfig=/run/lab/data/agent/kubeproxy.kubeconfig --hostname-override=node1 \
         --cluster-cidr=10.52.0.0/16 --masquerade-all=true --healthz-bind-address=127.0.0.1 --conntrack-max-per-core=0 \
         --conntrack-tcp-timeout-established=0s --conntrack-tcp-timeout-close-wait=0s"
    );
    let after = files();
    assert!(lab.command(&["setup"]).ok().contains("No file needs a change"));
    let calls = sh("cat /run/lab/calls").replace(" edge-kube-proxy\n", " ");
    assert_eq!((files(), &*calls), (after, "enable restart enable start "));
    assert!(lab.command(&["setup", "--disable-kube-proxy"]).stderr.contains("runs k3s agent"));

    for edit in ["s/false/true/", "1i # Mine."] {
        let edited = sh(&format!("sed -i '{edit}' {SETTINGS}; cat {SETTINGS}"));
        let refusal = lab.command(&["setup"]);
        assert!(refusal.code == 1 && refusal.stderr.contains("--force"), "{refusal:?}");
        assert_eq!(sh(&format!("cat {SETTINGS}")), edited);
        lab.command(&["setup", "--force", "--failover=false"]).ok();
        assert_eq!(sh(&format!("cat {SETTINGS}.old")), edited);
    }
}

#[test]
fn a_k3s_server_turns_kube_proxy_off_in_a_file_of_its_own_and_only_when_asked() {
    let lab = Lab::with_file(crate::BINARY, Backend::Nft);
    install_k3s("k3s", "server");
    sh("cd /etc/rancher/k3s; mkdir config.yaml.d; echo '# Empty.' >config.yaml.d/a.yaml
        printf '\\357\\273\\277cluster-cidr: 10.62.0.0/16,fd00:62::/56\\r\\n' >config.yaml.d/b.yaml");
    assert!(lab.command(&["setup"]).ok().contains("setup --disable-kube-proxy"));
    assert!(
        saved().contains(" --cluster-cidr=10.62.0.0/16,fd00:62::/56 ") && !files().contains("zz-"),
        "{}",
        saved()
    );
    sh("cd /run/lab/bin; mv systemctl working; ln -s /bin/false systemctl");
    assert!(lab.command(&["setup", "--disable-kube-proxy"]).code == 1 && !files().contains("zz-"));
    sh("cd /run/lab/bin; mv working systemctl");
    lab.command(&["setup", "--disable-kube-proxy"]).ok();
    let config = sh("cd /etc/rancher/k3s; cat config.yaml; tail -n 1 config.yaml.d/zz-*");
    assert_eq!(config, "debug: truedisable-kube-proxy: true\n");
    assert!(!lab.command(&["setup"]).ok().contains("setup --disable-kube-proxy"));
}

#[test]
fn settings_that_the_service_could_not_use_are_refused() {
    let lab = Lab::with_file(crate::BINARY, Backend::Nft);
    install_k3s("k3s-agent", "agent");
    sh("cd /run/lab; mount -t tmpfs none /var/tmp; cp data/agent/kubeproxy.kubeconfig /var/tmp/k
        printf 'apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration' >c");
    let before = files();
    for (flags, said) in [
        (&["--kubeconfig=/var/tmp/k"][..], "/var/tmp/k: the service could not read it"),
        (&["--config=/run/lab/c", "--proxy-mode=nftables"], "set mode in that file"),
    ] {
        let refusal = lab.command(&[&["setup"], flags].concat());
        assert!(refusal.stderr.contains(said) && files() == before, "{refusal:?}");
    }
}

#[test]
fn what_cannot_be_found_is_asked_for_by_its_flag() {
    let lab = Lab::with_file(crate::BINARY, Backend::Nft);
    install_package();
    let (before, refusal) = (files(), lab.command(&["setup"]));
    let names = |flag| refusal.stderr.contains(flag);
    assert!(
        refusal.code == 2
            && ["--kubeconfig", "--hostname-override", "--cluster-cidr"].into_iter().all(names),
        "{refusal:?}"
    );
    let given = ["setup", "--hostname-override=a", "--cluster-cidr=10.0.0.0/8"];
    assert!(
        lab.command(&[&given[..], &["--kubeconfig=/absent"]].concat())
            .stderr
            .contains("/absent: no such file")
    );
    assert!(
        lab.command(&[&given[..], &["--from-file=/a b"]].concat()).stderr.contains("has a space")
    );
    assert_eq!(files(), before);
}

#[test]
fn a_running_kube_proxys_settings_are_taken_over_and_doctor_compares_them() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    let theirs = ["--masquerade-all", "--nodeport-addresses=192.0.2.0/24,fd00:1::/64"];
    let mut kube_proxy = lab.start(Kind::KubeProxy, &theirs);
    let ranges = serde_json::json!({"loadBalancerSourceRanges": ["192.0.2.0/24"]});
    lab.deploy(Service::new("half-open", 10).with_load_balancer("VIP").spec(ranges).on([X]));
    let proxy = lab.launch(Kind::Ours, &[]);
    proxy.comes_to_log("standby");
    let report = lab.command(&["doctor"]);
    let said = [
        "with --masquerade-all=true",
        "with --nodeport-addresses=192.0.2.0/24",
        "family: default/half-open",
    ];
    assert!(report.code == 1 && said.iter().all(|it| report.stdout.contains(it)), "{report:?}");
    assert!(!report.stdout.contains(SAME_SETTINGS), "{report:?}");
    drop(proxy);

    install_package();
    lab.command(&["setup", "--kubeconfig", KUBECONFIG]).ok();
    let flags = saved();
    assert!(flags.contains(CLUSTER_CIDR) && flags.contains("--hostname-override=node1"), "{flags}");
    let proxy = lab.launch(Kind::Ours, &Vec::from_iter(flags.split(' ')));
    proxy.comes_to_log("standby");
    let report = lab.command(&["doctor"]).ok();
    assert!(report.contains("default/half-open") && report.contains(SAME_SETTINGS), "{report}");
    assert!(lab.command(&["setup"]).ok().contains("kubectl label node node1"));
    kube_proxy.stop();
    proxy.comes_to_log("rules are in force");
    let shown = lab.command(&["setup"]).ok();
    assert!(shown.contains("No file needs a change") && !shown.contains("kubectl"), "{shown}");
}

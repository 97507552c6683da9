//! Our rules go only once kube-proxy's serve. It makes its canary, its chains and its jumps first.
//! The rules come last, on a large cluster much later, and then it does the same for IPv6.

use lab::wrappers::Wrappers;
use lab::*;

on_both_backends!(Lab::new:
    native_rules_outlast_a_slow_first_sync,
    rules_in_the_other_backend_outlast_a_slow_first_sync,
    cleanup_waits_for_a_slow_first_sync,
);

const NFTABLES: &str = "--proxy-mode=nftables";
const TOOLS: [&str; 2] = ["iptables", "ip6tables"];

/// A kube-proxy whose restores wait until they are let through.
struct SlowKubeProxy {
    tools: Wrappers,
    _process: Proxy,
}

impl SlowKubeProxy {
    fn start(lab: &Lab) -> SlowKubeProxy {
        let tools = Wrappers::install(lab.backend);
        tools.set(
            "always",
            r#"until [ "$1" = --version ] || [ -e "$here/${tool%-*}-may-go" ]; do
               kill -0 $PPID || exit 1; sleep 0.1; done"#,
        );
        // With `nft` it would delete a native table at once.
        let mut command = lab.proxy_command(Kind::KubeProxy);
        let _process = Proxy::spawn(native::hide_nft(tools.put_before(&mut command)));
        SlowKubeProxy { tools, _process }
    }

    fn comes_to_hook(&self, tool: &str) {
        eventually("its jumps", || sh(&format!("{tool}-save")).contains("-j KUBE-POSTROUTING"));
    }

    fn let_through(&self, tool: &str) {
        self.tools.set(&format!("{tool}-may-go"), "");
        eventually("its rules", || sh(&format!("{tool}-save")).contains("cluster IP"));
    }
}

fn has_native_rules(tool: &str) -> bool {
    let family = tool.trim_end_matches("tables");
    sh(&format!("nft list table {family} {} || true", native::TABLE)).contains("edge-prerouting")
}

fn native_rules_outlast_a_slow_first_sync(lab: &Lab) {
    outlast_a_slow_first_sync(lab, NFTABLES, has_native_rules);
}

fn rules_in_the_other_backend_outlast_a_slow_first_sync(lab: &Lab) {
    let ours = lab.backend.other().name();
    outlast_a_slow_first_sync(lab, &format!("--iptables-backend={ours}"), |tool| {
        sh(&format!("{tool}-{ours}-save")).contains("KUBE-SERVICES")
    });
}

fn outlast_a_slow_first_sync(lab: &Lab, flag: &str, has_our_rules: impl Fn(&str) -> bool) {
    let ours = lab.start(Kind::Ours, &[flag]);
    let web = lab.deploy(Service::new("web", 10).on([X]));
    let load = lab.from(A).to(web.cluster_ip()).keep_busy();
    let kube_proxy = SlowKubeProxy::start(lab);
    ours.comes_to_log("standby: ");
    if flag == NFTABLES {
        eventually("our lead to get its timeout", native::lead_runs_out);
    }
    for tool in TOOLS {
        kube_proxy.comes_to_hook(tool);
        // The simulator has a first sync that takes minutes.
        assert!(has_our_rules(tool), "ours went before kube-proxy had written with {tool}");
        kube_proxy.let_through(tool);
        eventually("our rules to go", || !has_our_rules(tool));
    }
    load.lost_nothing();
}

fn cleanup_waits_for_a_slow_first_sync(lab: &Lab) {
    let web = Service::new("web", 10).on([X]);
    lab.write(&web);
    lab.start(Kind::Ours, &[NFTABLES]).stop();
    let load = lab.from(A).to(web.cluster_ip()).keep_busy();
    let kube_proxy = SlowKubeProxy::start(lab);
    for (tool, family) in TOOLS.into_iter().zip(["IPv4", "IPv6"]) {
        kube_proxy.comes_to_hook(tool);
        let output = lab.command(&["cleanup"]);
        let waits = format!("kube-proxy has not written its {family} rules");
        assert!(output.code == 1 && output.stderr.contains(&waits), "{output:?}");
        assert!(has_native_rules(tool));
        kube_proxy.let_through(tool);
    }
    lab.command(&["cleanup"]).ok();
    assert_eq!(native::list(), "");
    load.lost_nothing();
}

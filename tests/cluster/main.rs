//! `make test-cluster`: an operator follows `docs/install.md` in a cluster with real kubelets,
//! while clients count what they lose.
//!
//! Usage: `cluster PARTS`, through `lan.sh`. It installs what `make dist image` left in `dist/`.

mod load;
mod manual;
mod outages;

use std::path::Path;
use std::time::{Duration, Instant};

use lab::cluster::{Cluster, Node};
use lab::sys::Namespace;
use lab::*;

use load::{Client, dns, health_check, web_page};
use manual::Manual;

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");
const ADD_KUBE_PROXY: &str = "kubeadm init phase addon kube-proxy --kubeconfig $KUBECONFIG \
    --config /opt/checkout/tests/cluster/kubeadm.yaml
    kubectl -n kube-system rollout status daemonset/kube-proxy --timeout=180s";
/// What kubelet, systemd or a proxy would change if the fence had a hole.
const MACHINE_SETTINGS: &str = "cd /proc/sys; cat vm/overcommit_memory vm/panic_on_oom kernel/panic \
    kernel/panic_on_oops kernel/keys/root_max* fs/file-max fs/nr_open net/netfilter/nf_conntrack_max";
/// A pod's replacement takes seconds. A gap this long means that nobody has opened the port again.
const LONGEST_HEALTH_GAP: Duration = Duration::from_secs(30);

const METRICS: &str = "busybox wget -qO- http://127.0.0.1:10249/metrics";
const IS_NATIVE: &str = "busybox wget -qO- http://127.0.0.1:10249/metrics | grep 'backend=\"native\"' && busybox wget -qO- http://127.0.0.1:10256/livez";
/// Each with what `doctor` must name. The first would move native rules to iptables.
const FAULTS: [(&str, &str); 2] = [
    ("iptables -I FORWARD -j DROP", "rule 1 of the chain FORWARD"),
    ("ip link set cni0 down", "cni0"),
];

struct Run {
    cluster: Cluster,
    manual: Manual,
    load: Option<Load>,
    began: Instant,
}

struct Load {
    /// None of these may lose a request.
    lossless: Vec<Client>,
    /// These go unanswered for a moment when a proxy's pod or a DNS pod is replaced.
    patient: Vec<Client>,
}

fn main() {
    let parts = std::env::args().nth(1).expect("usage: cluster PARTS");
    let settings = std::process::Command::new("sh").args(["-c", MACHINE_SETTINGS]).output();
    let text = std::fs::read_to_string(format!("{CHECKOUT}/docs/install.md")).expect("the manual");
    let began = Instant::now();
    let cluster = Cluster::start(&Path::new(CHECKOUT).join("tests/cluster"), parts.as_ref());
    let mut run = Run { cluster, manual: Manual::read(&text), load: None, began };
    run.set_up();
    run.with_the_unit();
    run.in_kube_proxys_daemon_set();
    run.in_its_own_daemon_set();
    run.with_native_rules();
    run.manual.assert_all_followed();
    assert_eq!(sh(MACHINE_SETTINGS).as_bytes(), settings.expect("a shell").stdout);
    println!("PASS");
}

impl Run {
    fn set_up(&mut self) {
        let arch = std::env::consts::ARCH;
        std::fs::copy(tools::require("helm"), format!("{DIR}/helm")).expect("a copy of helm");
        for node in &self.cluster.nodes {
            node.sh(&format!(
                "cp /opt/checkout/dist/*-{arch}.tar.gz /opt/checkout/dist/*-image*.tar .
                 tar xf edge-kube-proxy-*-{arch}.tar.gz; cp -r edge-kube-proxy-*/cross/package/daemonset.yaml edge-kube-proxy-*/cross/package/chart .
                 ln -s /opt/lab/helm /usr/local/bin"
            ));
        }
        self.cluster.admin(ADD_KUBE_PROXY);
        self.cluster.admin(
            r#"kubectl wait --for=condition=Ready nodes --all --timeout=180s
            kubectl apply -f /opt/checkout/tests/cluster/workloads.yaml
            kubectl patch service edge --subresource=status \
                -p '{"status": {"loadBalancer": {"ingress": [{"ip": "203.0.113.21"}]}}}'"#,
        );
        self.start_load();
        self.checked("the cluster runs with kube-proxy");
    }

    fn with_the_unit(&mut self) {
        let (manual, [node1, node2]) = (&self.manual, &self.cluster.nodes);
        for node in [node1, node2] {
            node.sh("sudo edge-kube-proxy-*/install.sh");
            manual.follow(node, "edge-kube-proxy-kubeconfig NODE");
            let report = manual.follow(node, "setup --kubeconfig");
            assert!(
                report.contains("another proxy answers") && !report.contains("Not tested"),
                "{report}"
            );
        }
        manual.follow(node1, "patch daemonset");
        // The rollout ends before kube-proxy's new pods serve.
        for node in [node1, node2] {
            node.comes_to_pass("edge-kube-proxy status | grep 'another proxy answers'");
        }
        self.checked("unit: installed, and standing by");
        for node in [node1, node2] {
            assert_all_is_well(&manual.follow(node, "edge-kube-proxy=true"));
        }
        assert!(node1.sh("edge-kube-proxy setup").contains("No file needs a change"));
        assert!(node1.sh("edge-kube-proxy status").contains("active, serving 4 Services"));
        node2.sh("edge-kube-proxy doctor --all");
        self.checked("unit: switched");
        self.replace_pods("unit");
        self.lose_the_other_node("unit");
        self.move_a_pod_without_the_link("unit");
        // A request that met these faults would leave an unanswered flow in the kernel for two
        // minutes, and that would swallow the next one from the same port.
        self.load = None;
        doctor_names_what_cuts_pods_off(&self.cluster.nodes[1], &FAULTS);
        self.start_load();

        self.reapply_the_addon_and_patch_it();
        let events =
            "kubectl get events --field-selector source=edge-kube-proxy,involvedObject.name=node2";
        for reason in ["Started", "StandingBy", "TookOver"] {
            self.cluster.nodes[0].comes_to_pass(&format!("{events} | grep 'Normal *{reason}'"));
        }
        self.checked("unit: kubeadm has put kube-proxy back, and it is taken off again");

        self.reboot_without_the_api_server();
        self.reboot("unit");
        for node in &self.cluster.nodes {
            self.manual.follow(node, "systemctl disable");
        }
        self.comes_to_run_kube_proxy();
        self.checked("unit: rolled back");
    }

    fn in_kube_proxys_daemon_set(&mut self) {
        let (manual, [node1, node2]) = (&self.manual, &self.cluster.nodes);
        for node in [node1, node2] {
            manual.follow(node, "images import");
        }
        let report = manual.follow(node1, "set image daemonset");
        assert!(report.contains("No findings") && report.contains("Not tested"), "{report}");
        for node in [node1, node2] {
            let report = node.sh("edge-kube-proxy doctor --wait 60s");
            assert_all_is_well(&report);
            assert!(report.contains("in a pod"), "{report}");
        }
        // This pod is privileged.
        let mounts =
            node1.sh("cat /proc/$(grep -lx edge-kube-proxy /proc/*/comm | cut -d/ -f3)/mounts");
        for path in
            ["/proc/sys/kernel proc", "/proc/sys/vm proc", "/proc/sys/fs proc", "/sys sysfs"]
        {
            assert!(mounts.contains(&format!(" {path} ro,")), "{mounts}");
        }
        self.checked("set image: switched");
        manual.follow(node1, "rollout undo");
        self.comes_to_run_kube_proxy();
        self.checked("set image: rolled back");
    }

    fn in_its_own_daemon_set(&mut self) {
        let (manual, [node1, node2]) = (&self.manual, &self.cluster.nodes);
        manual.follow(node1, "apply -f daemonset.yaml");
        node1.sh("kubectl delete -f daemonset.yaml");
        manual.follow(node1, "helm install");
        for node in [node1, node2] {
            let report = manual.follow(node, "edge-kube-proxy=pod");
            assert!(report.contains("No findings"), "{report}");
            assert_all_is_well(&node.sh("edge-kube-proxy doctor"));
        }
        self.checked("DaemonSet: switched");
        self.replace_pods("DaemonSet");
        self.lose_the_link("DaemonSet");
        self.cluster.admin(
            "kubectl -n kube-system rollout restart daemonset/edge-kube-proxy
             kubectl -n kube-system rollout status daemonset/edge-kube-proxy --timeout=180s",
        );
        self.checked("DaemonSet: its own pods are replaced");

        self.reapply_the_addon_and_patch_it();
        self.checked("DaemonSet: kubeadm has put kube-proxy back, and it is taken off again");

        self.cluster.nodes[0].sh("rm /var/lib/edge-kube-proxy/snapshot*");
        self.reboot("DaemonSet");
        let node1 = &self.cluster.nodes[0];
        node1.comes_to_pass("ls /var/lib/edge-kube-proxy/snapshot*");
        assert_eq!(node1.sh("cat /proc/sys/net/ipv4/conf/all/route_localnet"), "1\n");
        for node in &self.cluster.nodes {
            self.manual.follow(node, "wait --for=delete");
        }
        self.comes_to_run_kube_proxy();
        self.checked("DaemonSet: rolled back");
    }

    fn with_native_rules(&mut self) {
        let (manual, [node1, node2]) = (&self.manual, &self.cluster.nodes);
        let comes_to_be_native = |node: &Node| {
            node.comes_to_pass(&format!("{IS_NATIVE} && ! iptables-save | grep KUBE-SERVICES"));
            assert_all_is_well(&node.sh("edge-kube-proxy doctor --wait 60s"));
        };
        for node in [node1, node2] {
            manual.follow(node, "--proxy-mode=nftables");
            manual.follow(node, "edge-kube-proxy=true");
            comes_to_be_native(node);
        }
        self.checked("native: switched");
        self.replace_pods("native");
        self.load = None;
        doctor_names_what_cuts_pods_off(node2, &FAULTS[1..]);
        self.reboot("native");
        comes_to_be_native(&self.cluster.nodes[0]);
        for node in &self.cluster.nodes {
            assert_all_is_well(&self.manual.follow(node, "--proxy-mode=iptables"));
            self.manual.follow(node, "systemctl disable");
        }
        self.comes_to_run_kube_proxy();
        self.checked("native: rolled back");

        let (manual, [node1, node2]) = (&self.manual, &self.cluster.nodes);
        for node in [node1, node2] {
            manual.follow(node, "image-nftables.tar");
        }
        manual.follow(node1, "0.1.0-nftables");
        // node1 has rules in legacy, which that image removes without any tool.
        comes_to_be_native(node1);
        comes_to_be_native(node2);
        self.checked("the bare image: switched");
        self.replace_pods("the bare image");
        manual.follow(node1, "set image daemonset");
        for node in [node1, node2] {
            assert_all_is_well(&node.sh("edge-kube-proxy doctor --wait 60s"));
        }
        self.cluster.admin(ADD_KUBE_PROXY);
        self.comes_to_run_kube_proxy();
        self.checked("the bare image: rolled back");
    }

    fn reapply_the_addon_and_patch_it(&self) {
        let (manual, [node1, node2]) = (&self.manual, &self.cluster.nodes);
        self.cluster.admin(ADD_KUBE_PROXY);
        for node in [node1, node2] {
            node.comes_to_pass("edge-kube-proxy doctor | grep 'another proxy answers'");
        }
        manual.follow(node1, "patch daemonset");
        for node in [node1, node2] {
            assert_all_is_well(&node.sh("edge-kube-proxy doctor --wait 60s"));
        }
    }

    fn replace_pods(&self, route: &str) {
        self.cluster.admin(
            "old=$(kubectl get pods -l app=web -o name) dns=$(kubectl -n kube-system get pods -l app=dns -o name)
             kubectl rollout restart deployment/web; kubectl -n kube-system rollout restart deployment/dns
             kubectl wait --for=delete --timeout=180s $old
             kubectl -n kube-system wait --for=delete --timeout=180s $dns",
        );
        self.checked(&format!("{route}: the web and DNS pods are replaced"));
    }

    fn reboot_without_the_api_server(&mut self) {
        // A stop writes the snapshot, which otherwise may lack the last minute's additions.
        self.cluster.nodes[0].sh("systemctl restart edge-kube-proxy");
        self.checked("unit: restarted");
        self.load = None;
        self.cluster.api.kill();
        let node1 = &mut self.cluster.nodes[0];
        node1.cut_power();
        node1.boot();
        let mut other_nodes_pod = web_page("192.0.2.1:30020");
        eventually("the snapshot's rules", || other_nodes_pod().is_ok());
        assert!(
            (0..30).all(|_| other_nodes_pod().is_ok()),
            "a pod from before the reboot got a request"
        );
        let report = node1.sh("edge-kube-proxy doctor");
        assert!(report.contains("Services work on this node, with these warnings"), "{report}");
        self.cluster.api.revive();
        self.start_load();
        let log = self.cluster.nodes[0].sh("cat /var/log/edge-kube-proxy.log");
        // A starting server may name the role too, in its own message.
        assert!(!log.contains(model::source::ROLE_FIX), "{log}");
        self.checked("unit: rebooted without the API server");
    }

    fn reboot(&mut self, route: &str) {
        self.load = None;
        self.cluster.nodes[0].cut_power();
        self.cluster.nodes[0].boot();
        self.start_load();
        assert_all_is_well(&self.cluster.nodes[0].sh("edge-kube-proxy doctor --wait 60s"));
        self.checked(&format!("{route}: rebooted"));
    }

    fn comes_to_run_kube_proxy(&self) {
        for node in &self.cluster.nodes {
            node.comes_to_pass(
                "iptables-save | grep 'cluster IP' && ! grep -x edge-kube-proxy /proc/*/comm",
            );
            // If ours still held its port, kube-proxy tries again only after 5 s.
            node.comes_to_pass(
                "busybox wget -qO- http://127.0.0.1:10256/healthz | grep -v 0001-01-01",
            );
        }
    }

    /// Waits until every pod answers at the address that the API server has for it.
    fn start_load(&mut self) {
        let node1 = &self.cluster.nodes[0];
        node1.comes_to_pass(
            r#"ips=$(kubectl get endpointslices -A -l 'kubernetes.io/service-name in (web, edge, kube-dns)' \
                -o 'jsonpath={..endpoints[?(@.conditions.ready==true)].addresses[0]}')
            [ $(echo $ips | wc -w) = 5 ]
            for ip in $ips; do
                busybox nc -w 1 $ip 8080 </dev/null || busybox nc -w 1 $ip 53 </dev/null
            done"#,
        );
        for node in &self.cluster.nodes {
            node.comes_to_pass(
                &format!("{IS_NATIVE} || [ $(iptables-save | grep -c -e '-j DNAT .*:8080$' -e '-j DNAT .*:53$') -ge 5 ]"),
            );
            node.comes_to_pass(&format!("! {METRICS} | grep '^edge.*failover_endpoints.* [1-9]'"));
        }
        let pod =
            node1.pod_network(&node1.sh("kubectl get pod edge -o 'jsonpath={.status.podIP}'"));
        let outside = Namespace::current();
        let load = Load {
            lossless: vec![
                Client::start("node1's node port", &outside, web_page("192.0.2.1:30020")),
                Client::start("node2's node port", &outside, web_page("192.0.2.2:30020")),
                Client::start("the Local load balancer", &outside, web_page("203.0.113.21:80")),
                Client::start("the hostPort", &outside, web_page("192.0.2.1:8088")),
                Client::start("a ClusterIP, from a pod", &pod, web_page("10.96.0.20:80")),
                Client::start("DNS, from a pod", &pod, dns(false)),
            ],
            patient: vec![
                Client::start("DNS, from one port", &pod, dns(true)),
                Client::start(
                    "node1's health check",
                    &outside,
                    health_check("192.0.2.1:31021", 200, 1),
                ),
                Client::start(
                    "node2's health check",
                    &outside,
                    health_check("192.0.2.2:31021", 503, 0),
                ),
            ],
        };
        // kube-proxy writes once a second, so it may be that far behind the endpoints.
        std::thread::sleep(Duration::from_secs(2));
        load.forget_losses();
        self.load = Some(load);
    }

    /// Judges what the clients have met since the last step.
    #[track_caller]
    fn checked(&self, step: &str) {
        let Load { lossless, patient } = self.load.as_ref().expect("clients");
        let (mut asked, mut gaps) = (0, String::new());
        for client in lossless {
            let tally = client.take_tally();
            let (name, lost) = (client.name, &tally.failures);
            assert!(lost.is_empty(), "{step}: of {} requests to {name}: {lost:#?}", tally.asked);
            asked += tally.asked;
        }
        for client in patient {
            let (name, gap) = (client.name, client.take_tally().longest_gap);
            assert!(gap < LONGEST_HEALTH_GAP, "{step}: {name} failed for {gap:?}");
            if gap > Duration::from_millis(10) {
                gaps += &format!("; {name} failed for {gap:.1?}");
            }
        }
        self.say(&format!("{step}: none of {asked} requests lost{gaps}"));
    }

    fn say(&self, text: &str) {
        println!("{:4} s  {text}", self.began.elapsed().as_secs());
    }
}

impl Load {
    fn forget_losses(&self) {
        // A request that is on its way may still fail.
        for _ in 0..2 {
            for client in self.lossless.iter().chain(&self.patient) {
                client.take_tally();
            }
        }
    }
}

/// On the host, `doctor` must have entered a pod too.
#[track_caller]
fn assert_all_is_well(report: &str) {
    assert!(report.contains("No findings") && !report.contains("Not tested"), "{report}");
}

/// `tests/it/pods.rs` has every kind of fault; here the pods are containerd's.
fn doctor_names_what_cuts_pods_off(node: &Node, faults: &[(&str, &str)]) {
    for (fault, named) in faults {
        node.sh(fault);
        let report = node.run("edge-kube-proxy doctor --json");
        let finding = &report.json()["findings"][0];
        let text = |field: &str| finding[field].as_str().unwrap_or_default();
        assert!(report.code == 1 && text("problem").contains(named), "{report:?}");
        node.sh(text("fix"));
        // Failover takes a few seconds to put back what the fault has cut off.
        node.comes_to_pass("edge-kube-proxy doctor | grep 'No findings'");
        assert_all_is_well(&node.sh("edge-kube-proxy doctor --wait 60s"));
    }
}

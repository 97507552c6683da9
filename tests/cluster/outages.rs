//! The failures of `docs/failover.md`, with real kubelets and controllers. Times are printed, and only
//! losses are judged.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use lab::cluster::Node;
use lab::steady::Steady;
use lab::sys::Namespace;
use lab::*;

use crate::load::ask_dns;
use crate::{METRICS, Run};

const WEB: &str = "10.96.0.20:80";
/// How long the clients go on after a fault has been dealt with.
const AFTERMATH: Duration = Duration::from_secs(4);

fn connect(from: &Namespace, address: &str, patience: Duration) -> io::Result<TcpStream> {
    let address: SocketAddr = address.parse().expect("an address");
    from.enter(|| TcpStream::connect_timeout(&address, patience))
}

fn fetch(from: &Namespace, address: &str) -> bool {
    let (patience, mut reply) = (Duration::from_millis(500), String::new());
    let mut ask = |mut stream: TcpStream| {
        stream.set_read_timeout(Some(patience))?;
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
        stream.read_to_string(&mut reply)
    };
    connect(from, address, patience).and_then(&mut ask).is_ok() && reply.contains(" 200 ")
}

/// Clients in a pod of node1.
struct Clients {
    web: Steady,
    dns: Steady,
}

impl Clients {
    fn start(pod: &Namespace) -> Clients {
        let (one, other) = (pod.clone(), pod.clone());
        Clients {
            // A connection that is already established when the plug is pulled cannot be saved.
            web: Steady::start(move || connect(&one, WEB, TIMEOUT).is_ok()),
            dns: Steady::start(move || other.enter(|| ask_dns(0)).is_ok()),
        }
    }

    /// No connection may have failed, and no DNS query at the end.
    #[track_caller]
    fn finish(self, run: &Run, step: &str) {
        std::thread::sleep(AFTERMATH);
        let (web, dns) = (self.web.finish(), self.dns.finish());
        let report = format!("{step}: connections: {web}; DNS queries: {dns}");
        assert!(
            web.failed() == 0 && dns.0.iter().rev().take(20).all(|it| it.is_answered),
            "{report}"
        );
        run.say(&report);
    }
}

fn comes_to_have(node: &Node, count: &str, state: &str) {
    node.comes_to_pass(&format!(
        "{METRICS} | grep '^edge.*failover_endpoints.*{state}.* {count}$'"
    ));
}

impl Run {
    /// Stops the usual clients once node1 has probed both pods of both Services, and returns a pod.
    fn prepare_outage(&mut self) -> Namespace {
        let node1 = &self.cluster.nodes[0];
        node1.comes_to_pass(&format!("{METRICS} | grep '^edge.*probed_endpoints.*true.* 5$'"));
        self.load = None;
        node1.pod_network(&node1.sh("kubectl get pod edge -o 'jsonpath={.status.podIP}'"))
    }

    pub fn lose_the_other_node(&mut self, route: &str) {
        let clients = Clients::start(&self.prepare_outage());
        // A dying network namespace resets connections, which a board without power does not.
        sh("ip link set node2 nomaster");
        self.cluster.nodes[1].cut_power();
        comes_to_have(&self.cluster.nodes[0], "2", "left_out");
        clients.finish(self, &format!("{route}: the other node loses power"));
        self.cluster.nodes[1].boot();
        self.start_load();
    }

    pub fn lose_the_link(&mut self, route: &str) {
        let pod = self.prepare_outage();
        let (clients, [node1, node2]) = (Clients::start(&pod), &self.cluster.nodes);
        sh("ip link set node1 nomaster");
        comes_to_have(node1, "2", "left_out");
        node2.comes_to_pass(
            r#"[ $(kubectl get endpointslices -A -l 'kubernetes.io/service-name in (web, kube-dns)' \
                -o 'jsonpath={..endpoints[?(@.conditions.ready==false)].addresses[0]}' | wc -w) = 2 ]"#,
        );
        clients.finish(self, &format!("{route}: this node is cut off"));

        // The link must fail again before kubelet has put things right, so kubelet is held up.
        let clients = Clients::start(&pod);
        node1.sh("systemctl kill --kill-who=main --signal=STOP kubelet");
        sh("ip link set node1 master lan");
        comes_to_have(node1, "[2-9]", "held");
        sh("ip link set node1 nomaster");
        node1.sh("systemctl kill --kill-who=main --signal=CONT kubelet");
        clients.finish(self, &format!("{route}: the link returns for a moment"));

        self.give_the_web_pod_a_new_address(&pod, route);
    }

    pub fn move_a_pod_without_the_link(&mut self, route: &str) {
        let pod = self.prepare_outage();
        sh("ip link set node1 nomaster");
        self.give_the_web_pod_a_new_address(&pod, route);
    }

    /// Call this while node1 is cut off. It ends the outage.
    fn give_the_web_pod_a_new_address(&mut self, client: &Namespace, route: &str) {
        let node1 = &self.cluster.nodes[0];
        // libcni's results for the web pod. Those of a sandbox that has ended may still be there.
        let files = r#"for file in $(grep -l 'K8S_POD_NAME","web-' /var/lib/cni/results/lab-*); do
            if [ -e "$(grep -o '/var/run/netns/[a-z0-9-]*' $file | head -n 1)" ]; then echo $file; fi; done"#;
        let old = node1.sh(files);
        let sandbox = old.trim().split('-').nth(1).expect("a sandbox");
        node1.sh(&format!("ctr -n k8s.io tasks kill --signal KILL {sandbox}"));
        node1.comes_to_pass(&format!("{files} | grep -v {sandbox}"));
        let text = node1.sh(&format!("cat $({files} | grep -v {sandbox})"));
        let cached: serde_json::Value = serde_json::from_str(&text).expect("libcni's result");
        let address = cached["result"]["ips"][0]["address"].as_str().expect("an address");
        eventually("the pod to answer", || fetch(client, &address.replace("/24", ":8080")));
        let began = Instant::now();
        eventually("the Service to answer", || (0..10).all(|_| fetch(client, WEB)));
        self.say(&format!(
            "{route}: a pod has a new address: served again after {:.1?}",
            began.elapsed()
        ));
        sh("ip link set node1 master lan");
        self.start_load();
    }
}

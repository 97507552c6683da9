//! The hosts, and the links between them.

use std::net::IpAddr;

use crate::sh;
use crate::sys::Namespace;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Host {
    pub name: &'static str,
    /// The node that a pod is on, or 0 for a host on the LAN.
    node: u8,
    number: u8,
}

pub const OUTSIDE: Host = Host { name: "outside", node: 0, number: 100 };
pub const NODE1: Host = Host { name: "node1", node: 0, number: 1 };
pub const NODE2: Host = Host { name: "node2", node: 0, number: 2 };
pub const A: Host = Host { name: "a", node: 1, number: 11 };
pub const B: Host = Host { name: "b", node: 1, number: 12 };
pub const C: Host = Host { name: "c", node: 1, number: 13 };
pub const X: Host = Host { name: "x", node: 2, number: 11 };
pub const Y: Host = Host { name: "y", node: 2, number: 12 };
pub(crate) const HOSTS: [Host; 8] = [OUTSIDE, NODE1, NODE2, A, B, C, X, Y];

/// Without one of its own, a bridge would change its address when a host is unplugged.
const BRIDGE_MAC: &str = "02:00:00:00:01:01";

impl Host {
    pub fn ip(self, ipv6: bool) -> IpAddr {
        let Host { node, number, .. } = self;
        let text = match (node, ipv6) {
            (0, false) => format!("192.0.2.{number}"),
            (0, true) => format!("fd00:1::{number}"),
            (_, false) => format!("10.244.{node}.{number}"),
            (_, true) => format!("fd00:244:0:{node}::{number}"),
        };
        text.parse().expect("an address")
    }

    /// The node that it runs on. A node runs on itself.
    pub fn node(self) -> Host {
        [self, NODE1, NODE2][usize::from(self.node)]
    }

    /// A node's address on its pods' bridge.
    pub fn gateway(self) -> Host {
        Host { node: self.node().number, number: 1, ..self }
    }

    /// The outside host also has the 64 addresses from `.128`, to play many clients.
    pub fn alias(self, index: u8) -> Host {
        Host { number: 128 + index, ..self }
    }

    fn addresses_on(self, device: &str) -> String {
        let (v4, v6) = (self.ip(false), self.ip(true));
        format!(
            "addr add {v4}/24 dev {device}\naddr add {v6}/64 dev {device} nodad\nlink set {device} up\n"
        )
    }

    fn routes(self, v4: &str, v6: &str) -> String {
        format!("route add {v4} via {}\nroute add {v6} via {}\n", self.ip(false), self.ip(true))
    }
}

pub(crate) struct Network(Vec<Namespace>);

impl Network {
    /// The calling thread's namespace becomes node1.
    pub fn build() -> Network {
        let make = |host| if host == NODE1 { Namespace::current() } else { Namespace::create() };
        let network = Network(HOSTS.map(make).into());
        for host in HOSTS {
            network.namespace(host).enter(|| tune(host == NODE1 || host == NODE2));
        }
        for host in HOSTS {
            let script = network.script(host);
            network
                .namespace(host)
                .enter(|| sh(&format!("ip -batch - <<END\nlink set lo up\n{script}END")));
        }
        // This bridge only plays the LAN.
        network.namespace(OUTSIDE).enter(|| {
            for name in ["iptables", "ip6tables"] {
                let _no_br_netfilter =
                    std::fs::write(format!("/proc/sys/net/bridge/bridge-nf-call-{name}"), "0");
            }
        });
        network
    }

    pub fn namespace(&self, host: Host) -> &Namespace {
        &self.0[HOSTS.iter().position(|known| known.name == host.name).expect("a host")]
    }

    fn script(&self, host: Host) -> String {
        let attach = |peer: &Host, bridge: &str| {
            let (name, namespace) = (peer.name, self.namespace(*peer).path());
            format!(
                "link add veth-{name} type veth peer name eth0 netns {namespace}\nlink set veth-{name} master {bridge} up\n"
            )
        };
        if host == OUTSIDE {
            let aliases = (0..64).map(|index| host.alias(index).addresses_on("lan"));
            let nodes = [NODE1, NODE2].iter().map(|node| attach(node, "lan")).collect::<String>();
            // Service addresses, and replies to pods that were not masqueraded, go to node1.
            let own = format!(
                "link add lan address {BRIDGE_MAC} type bridge\n{nodes}{}",
                aliases.collect::<String>()
            );
            return own + &host.addresses_on("lan") + &NODE1.routes("0.0.0.0/0", "::/0");
        }
        if host.node != 0 {
            return host.addresses_on("eth0") + &host.gateway().routes("0.0.0.0/0", "::/0");
        }
        let mut script = host.addresses_on("eth0")
            + &format!("link add cni0 address {BRIDGE_MAC} type bridge\n");
        for pod in HOSTS.iter().filter(|pod| pod.node == host.number) {
            script += &format!(
                "{}link set veth-{} type bridge_slave hairpin on\n",
                attach(pod, "cni0"),
                pod.name
            );
        }
        let other = if host == NODE1 { NODE2 } else { NODE1 };
        let pods =
            (format!("10.244.{}.0/24", other.number), format!("fd00:244:0:{}::/64", other.number));
        script
            + &host.gateway().addresses_on("cni0")
            + &other.routes(&pods.0, &pods.1)
            + &OUTSIDE.routes("0.0.0.0/0", "::/0")
    }
}

fn tune(is_router: bool) {
    let forwarding = if is_router { "1" } else { "0" };
    let set = |name: &str, value: &str| {
        std::fs::write(format!("/proc/sys/net/{name}"), value).expect(name)
    };
    set("ipv4/ip_forward", forwarding);
    set("ipv6/conf/all/forwarding", forwarding);
    // Every refusal must be answered, and every address be usable at once.
    set("ipv4/icmp_ratemask", "0");
    set("ipv6/icmp/ratemask", "\n");
    for scope in ["all", "default"] {
        for name in [
            "ipv4/conf/?/send_redirects",
            "ipv4/conf/?/rp_filter",
            "ipv6/conf/?/accept_dad",
            "ipv6/conf/?/accept_redirects",
        ] {
            set(&name.replace('?', scope), "0");
        }
    }
}

//! Beside Debian's real firewalls, through a start, a reload and a stop of each. Services recover
//! by themselves, and what the firewall's own policy forbids stays forbidden.

use std::time::Duration;

use lab::firewalls::Firewalls;
use lab::*;

on_both_backends!(Lab::with_file:
    ufw_blocks_pods_until_it_is_told_to_route_them,
    firewalld_lets_services_through_and_nothing_else,
    nftables_flushes_everything_and_its_drops_are_final,
);

/// A node whose proxy serves one Service. No audit comes to its help.
struct Node<'a> {
    lab: &'a Lab,
    proxy: Proxy,
    web: Service,
    endpoint: Host,
    rules: Vec<String>,
}

impl Node<'_> {
    fn start(lab: &Lab) -> Node<'_> {
        let proxy = lab.start(Kind::Ours, &["--iptables-sync-period=1h"]);
        let web = lab.deploy(Service::new("web", 10).with_node_port().on([X]));
        Node { lab, proxy, web, endpoint: X, rules: lab.comes_to_hold_fresh_rules() }
    }

    /// Our rules return, once each and with no change to prompt them, and then a change gets in.
    #[track_caller]
    fn recovers(&mut self) {
        eventually("our rules to be whole", || {
            let held = self.lab.backend.rules();
            held.iter().filter(|rule| rule.contains("KUBE-")).eq(&self.rules)
        });
        self.endpoint = if self.endpoint == X { Y } else { X };
        self.lab.write(&self.web.clone().on([self.endpoint]));
        self.lab.from(NODE1).to(self.web.cluster_ip()).comes_to_reach(self.endpoint);
        self.rules = self.lab.fresh_rules(&[]);
        self.proxy.comes_to_answer(200);
    }

    #[track_caller]
    fn serves(&self, client: Host) {
        self.lab.from(client).to(self.front_for(client)).reaches([self.endpoint]);
    }

    #[track_caller]
    fn does_not_serve(&self, client: Host) {
        self.lab.from(client).to(self.front_for(client)).gets_no_answer();
    }

    fn front_for(&self, client: Host) -> Frontend {
        if client == OUTSIDE { self.web.node_port() } else { self.web.cluster_ip() }
    }

    /// A port of the node and a pod's own address, which are no Services, are open to outsiders.
    #[track_caller]
    fn is_open(&self) {
        for host in [NODE1, A] {
            self.lab.from(OUTSIDE).to(Frontend::at(host, 8080)).reaches([host]);
        }
    }

    #[track_caller]
    fn is_closed(&self) {
        for host in [NODE1, A] {
            let trip = self.lab.from(OUTSIDE).to(Frontend::at(host, 8080));
            for way in Way::ALL {
                let answer = trip.clone().within(Duration::from_millis(100)).once(way);
                assert_eq!(answer.pod(), None, "{} is open by {way:?}", host.name);
            }
        }
    }

    #[track_caller]
    fn is_as_without_a_firewall(&mut self) {
        self.recovers();
        self.serves(A);
        self.serves(OUTSIDE);
        self.is_open();
    }
}

/// ufw drops what is forwarded. As with kube-proxy, only masqueraded Service traffic is accepted
/// before that, so node ports work and a pod's connections do not.
fn ufw_blocks_pods_until_it_is_told_to_route_them(lab: &Lab) {
    let Some(debian) = Firewalls::mount(lab) else { return };
    let mut node = Node::start(lab);
    debian.run("ufw --force enable");
    node.recovers();
    node.does_not_serve(A);
    node.serves(OUTSIDE);
    node.is_closed();

    debian.run("ufw route allow in on cni0; ufw reload");
    node.recovers();
    node.serves(A);
    node.serves(OUTSIDE);
    node.is_closed();

    debian.run("ufw disable");
    node.is_as_without_a_firewall();
}

/// firewalld accepts whatever was translated, and empties the iptables tables at each step.
fn firewalld_lets_services_through_and_nothing_else(lab: &Lab) {
    let Some(debian) = Firewalls::mount(lab) else { return };
    let mut node = Node::start(lab);
    let _bus = debian.start_bus();
    let mut firewalld = debian.start("firewalld", "--nofork --nopid");
    eventually("firewalld to run", || debian.try_run("firewall-cmd --state").code == 0);
    for step in ["true", "firewall-cmd --reload"] {
        debian.run(step);
        node.recovers();
        node.serves(A);
        node.serves(OUTSIDE);
        node.is_closed();
    }

    assert_eq!(firewalld.stop(), 0);
    node.is_as_without_a_firewall();
}

/// These are the commands of nftables.service. Debian's file begins with `flush ruleset`, which
/// takes the nft backend's tables with it, and no accept of ours outweighs a drop in another table.
fn nftables_flushes_everything_and_its_drops_are_final(lab: &Lab) {
    let Some(debian) = Firewalls::mount(lab) else { return };
    let mut node = Node::start(lab);
    debian.run("nft -f /etc/nftables.conf");
    node.is_as_without_a_firewall();

    debian.run(
        "for chain in input forward; do
             echo add rule inet filter $chain iifname eth0 ct state new drop
         done >>/etc/nftables.conf
         nft -f /etc/nftables.conf",
    );
    node.recovers();
    node.serves(A);
    node.does_not_serve(OUTSIDE);
    node.is_closed();

    debian.run("nft flush ruleset");
    node.is_as_without_a_firewall();
}

//! The addresses and ports that failover may probe, from the slices and the container runtime's records.

use std::net::IpAddr;

use model::Cluster;
use model::failover::PodAddress;
use model::net::{Family, Protocol};
use model::objects::{Endpoint, Name};

use super::holding::Holding;

/// An address and port, in 20 bytes where a `SocketAddr` takes 32.
pub type Address = (IpAddr, u16);

pub struct Target<'a> {
    pub address: Address,
    pub protocol: Protocol,
    pub service: &'a Name,
    pub endpoint: &'a Endpoint,
    pub is_local: bool,
    pub role: Role,
}

/// Why an address is of interest. Of several reasons, the one that is listed last here counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// The endpoint gets no traffic, so it is not probed. What is known of it is kept.
    Unready,
    Serving,
    /// It is where a local pod has moved to, and gets traffic only while it answers.
    NewAddress,
    /// For these two there is another reason to doubt the address, so silence counts even if it has
    /// never answered a probe.
    Held,
    OldAddress,
}

pub struct Targets<'a> {
    pub cluster: &'a Cluster,
    pub node_name: &'a str,
    pub holding: &'a Holding,
    pub pod_addresses: &'a [PodAddress],
}

impl<'a> Targets<'a> {
    /// Endpoints without a node, such as those of the Service `kubernetes`, are left alone.
    fn endpoints(
        &self,
        each: &mut dyn FnMut(&'a Name, &'a model::objects::Group, &'a Endpoint, bool),
    ) {
        for slice in self.cluster.slices() {
            for group in &slice.groups {
                for endpoint in &group.endpoints {
                    let Some(node) = &endpoint.node else { continue };
                    each(
                        &slice.service,
                        group,
                        endpoint,
                        node.eq_ignore_ascii_case(self.node_name),
                    );
                }
            }
        }
    }

    pub fn for_each(&self, each: &mut dyn FnMut(Target<'a>)) {
        self.endpoints(&mut |service, group, endpoint, is_local| {
            let is_held = self.holding.holds(service, endpoint);
            let (new_address, is_reassigned) =
                if is_local { self.locate(endpoint) } else { (None, false) };
            let role = match new_address {
                _ if !(endpoint.ready || endpoint.serving || is_held) => Role::Unready,
                Some(_) => Role::OldAddress,
                None if is_held => Role::Held,
                None => Role::Serving,
            };
            let listed = (!is_reassigned).then_some((endpoint.ip, role));
            let moved = new_address.filter(|_| endpoint.ready || is_held);
            for (ip, role) in listed.into_iter().chain(moved.map(|ip| (ip, Role::NewAddress))) {
                for port in group.ports.iter().filter(|port| port.protocol != Protocol::Sctp) {
                    let (address, protocol) = ((ip, port.port), port.protocol);
                    each(Target { address, protocol, service, endpoint, is_local, role });
                }
            }
        });
    }

    /// The endpoints in use whose addresses belong to other pods now.
    pub fn for_each_reassigned(&self, each: &mut dyn FnMut(&'a Name, &'a Endpoint)) {
        if self.pod_addresses.is_empty() {
            return;
        }
        self.endpoints(&mut |service, _, endpoint, is_local| {
            let is_used =
                || endpoint.ready || endpoint.serving || self.holding.holds(service, endpoint);
            if is_local && is_used() && self.locate(endpoint).1 {
                each(service, endpoint);
            }
        });
    }

    /// Where a local endpoint's pod has moved to, and whether another pod has the endpoint's address.
    fn locate(&self, endpoint: &Endpoint) -> (Option<IpAddr>, bool) {
        let (all, pod @ Some(_)) = (self.pod_addresses, endpoint.pod) else { return (None, false) };
        let own = || all.iter().filter(move |it| it.pod == pod);
        if own().any(|it| it.ip == endpoint.ip) {
            return (None, false);
        }
        // A pod without a UID may be the endpoint's own, unless that has a record too.
        let is_another =
            |it: &PodAddress| it.pod != pod && (it.pod.is_some() || own().next().is_some());
        let is_anothers = |ip| all.iter().any(|it| it.ip == ip && is_another(it));
        let family = Family::of(endpoint.ip);
        let new = own().find(|it| it.is_primary && family.holds(it.ip) && !is_anothers(it.ip));
        (new.map(|it| it.ip), is_anothers(endpoint.ip))
    }
}

//! Invariant 8: a Service that the kernel refuses leads to no endpoint that it has lost.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use control::{Control, Event};
use model::Cluster;
use model::firewall::{Engine, Store};

use crate::World;
use crate::api::{SERVICES, name};
use crate::kernel::REFUSED_PORT;

/// For each Service, the endpoints that the proxy knew when it began a commit.
#[derive(Default)]
pub struct KnownEndpoints(Vec<(u8, BTreeSet<SocketAddr>)>);

impl KnownEndpoints {
    pub fn of(cluster: &Cluster) -> KnownEndpoints {
        let of_service = |number| {
            let mut known = BTreeSet::new();
            for group in cluster.slices_of(&name(number)).iter().flat_map(|slice| &slice.groups) {
                let port = group.ports[0].port;
                known.extend(group.endpoints.iter().map(|it| SocketAddr::new(it.ip, port)));
            }
            (number, known)
        };
        KnownEndpoints((1..=SERVICES as u8).map(of_service).collect())
    }

    /// Whether the kernel may leave the proxy no way to serve this Service.
    pub fn may_be_refused(&self, service: u8) -> bool {
        let known = self.0.iter().filter(|(number, _)| *number == service);
        known.flat_map(|(_, endpoints)| endpoints).any(|it| it.port() == REFUSED_PORT)
    }
}

impl World {
    pub fn check_withdrawals(&self, event: &Event, control: &Control) {
        let (Event::Committed(family, Ok(commit)), Some(engine)) = (event, control.engine()) else {
            return;
        };
        let checker = self.checker.borrow();
        // Another program may have written since the proxy last listed the rules.
        let is_in_doubt = checker.is_damaged || checker.kube_proxy_writes.is_some();
        if commit.is_adopted || (is_in_doubt && engine != Engine::Native) {
            return;
        }
        for (number, known) in &checker.known_endpoints[*family].0 {
            let is_refused = commit.refused.iter().any(|it| it.service == name(*number));
            let reached = self.endpoints_in(Store { engine, family: *family }, *number);
            if let Some(reached) = reached.filter(|it| is_refused && !it.is_subset(known)) {
                self.violate(format!(
                    "8: the refused Service {number} leads to {reached:?}, but has only {known:?}"
                ));
            }
        }
    }
}

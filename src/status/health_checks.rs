//! Health-check node ports, which tell a load balancer whether this node has ready endpoints.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;

use serde_json::Value;

use super::Status;
use super::http::{Handler, Response, Server, Task};
use crate::api::{Name, split_name};
use crate::model::HealthCheck;

struct Listener {
    service: Name,
    local_endpoints: Rc<Cell<usize>>,
    _task: Task,
}

#[derive(Default)]
pub struct HealthChecks {
    listeners: BTreeMap<SocketAddr, Listener>,
}

impl HealthChecks {
    /// Serves exactly `wanted`. Returns the subject and message for each port that is taken.
    pub async fn update(
        &mut self,
        wanted: Vec<HealthCheck>,
        server: &Server,
        status: &Rc<RefCell<Status>>,
    ) -> Vec<(String, String)> {
        let by_address: BTreeMap<_, _> =
            wanted.into_iter().map(|check| (check.address, check)).collect();
        let count = self.listeners.len();
        self.listeners.retain(|at, open| {
            by_address.get(at).is_some_and(|check| check.service == open.service)
        });
        if self.listeners.len() < count {
            // A socket closes only once its task has run, and its port may be wanted again.
            tokio::task::yield_now().await;
        }
        let mut failures = Vec::new();
        for (address, HealthCheck { service, local_endpoints, .. }) in by_address {
            if let Some(open) = self.listeners.get(&address) {
                open.local_endpoints.set(local_endpoints);
                continue;
            }
            let local_endpoints = Rc::new(Cell::new(local_endpoints));
            let handler: Handler = {
                let (service, count, status) =
                    (service.clone(), local_endpoints.clone(), status.clone());
                Rc::new(move |_| answer(&service, count.get(), &status.borrow()))
            };
            match server.listen(address, true, handler) {
                Ok(_task) => drop(
                    self.listeners.insert(address, Listener { service, local_endpoints, _task }),
                ),
                Err(error) => {
                    let message = format!(
                        "Service {service}: cannot serve its health check on {address}: {error}"
                    );
                    failures.push((address.to_string(), message));
                }
            }
        }
        failures
    }
}

fn answer(service: &str, local_endpoints: usize, status: &Status) -> Response {
    let (namespace, name) = split_name(service);
    let (namespace, name, healthy) = (Value::from(namespace), Value::from(name), status.is_live());
    let body = format!(
        "{{\n\t\"service\": {{\n\t\t\"namespace\": {namespace},\n\t\t\"name\": {name}\n\t}},\n\
         \t\"localEndpoints\": {local_endpoints},\n\t\"serviceProxyHealthy\": {healthy}\n}}"
    );
    Response {
        headers: format!("X-Load-Balancing-Endpoint-Weight: {local_endpoints}\r\n"),
        ..Response::json(healthy && local_endpoints > 0, body)
    }
}

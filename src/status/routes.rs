//! The routes of the metrics port and the health-check ports, with kube-proxy's bodies.

use model::HealthCheck;
use model::firewall::Engine;
use model::objects::split_name;
use serde_json::{Value, json};

use super::http::Response;
use super::{Shared, metrics, zpages};

pub fn on_metrics_port(path: &str, shared: &Shared) -> Response {
    let status = shared.status();
    match path {
        "/metrics" => Response {
            content_type: "text/plain; version=0.0.4; charset=utf-8",
            ..Response::text(200, metrics::exposition(&status))
        },
        // As in kube-proxy, `/healthz` on this port says only that the process answers.
        "/healthz" => Response::text(200, "ok"),
        "/proxyMode" => {
            // Until an engine is chosen, and on standby, report the mode that will be tried first.
            let first =
                if status.control.settings().prefers_native { "nftables" } else { "iptables" };
            Response::text(200, status.control.engine().map_or(first, Engine::mode))
        }
        "/statusz" => Response::text(200, zpages::statusz(&status)),
        "/flagz" => Response::text(200, zpages::flagz(&status)),
        "/configz" => Response::json(
            true,
            json!({"kubeproxy.config.k8s.io": status.config.configuration()}).to_string(),
        ),
        _ => Response::not_found(),
    }
}

/// Tells a load balancer whether this node has ready endpoints of a Service.
pub fn on_check_port(check: &HealthCheck, shared: &Shared) -> Response {
    let (status, local_endpoints) = (shared.status(), check.local_endpoints);
    let (namespace, name) = split_name(&check.service);
    let (namespace, name) = (Value::from(namespace), Value::from(name));
    let healthy = status.control.passes_health_checks(status.now);
    let body = format!(
        "{{\n\t\"service\": {{\n\t\t\"namespace\": {namespace},\n\t\t\"name\": {name}\n\t}},\n\
         \t\"localEndpoints\": {local_endpoints},\n\t\"serviceProxyHealthy\": {healthy}\n}}"
    );
    Response {
        headers: format!("X-Load-Balancing-Endpoint-Weight: {local_endpoints}\r\n"),
        ..Response::json(healthy && local_endpoints > 0, body)
    }
}

//! The routes of the health, metrics and health-check ports, with kube-proxy's bodies.

use model::HealthCheck;
use model::firewall::Engine;
use model::net::Family;
use model::objects::split_name;
use serde_json::{Value, json};

use super::http::Response;
use super::{Shared, metrics, zpages};
use crate::clock;

pub fn on_health_port(path: &str, shared: &Shared) -> Response {
    let status = shared.status();
    let is_leaving = status.control.cluster().node().is_some_and(|node| node.leaving);
    let (route, healthy, eligible) = match path {
        "/healthz" => (0, status.control.is_healthy(status.now), Some(!is_leaving)),
        "/livez" => (1, status.control.is_live(status.now), None),
        _ => return Response::not_found(),
    };
    let passes = healthy && eligible != Some(false);

    // Go's zero time, which kube-proxy shows before its first sync.
    let time = |at: Option<_>| match at {
        Some(_) => clock::rfc3339(status.wall_time(at)),
        None => "0001-01-01T00:00:00Z".into(),
    };
    let last_updated = status.families().filter_map(|(_, state)| state.last_updated).max();
    let mut body = json!({
        "lastUpdated": time(last_updated), "currentTime": clock::rfc3339(clock::now()), "healthy": healthy,
    });
    if let Some(eligible) = eligible {
        body["nodeEligible"] = eligible.into();
    }
    for (family, state) in
        status.families().filter(|(f, state)| *f == Family::V4 || state.can_serve)
    {
        body["status"][family.to_string()] =
            json!({"lastUpdated": time(state.last_updated), "healthy": state.in_force});
    }
    drop(status);
    shared.records.borrow_mut().counters.health_answers[route][usize::from(!passes)] += 1;
    Response::json(passes, body.to_string())
}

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

//! The routes of the health and metrics ports, with kube-proxy's bodies.

use serde_json::json;

use super::http::Response;
use super::{Status, metrics};
use crate::clock;
use crate::config::Settings;
use crate::net::Family;

pub fn on_health_port(path: &str, status: &mut Status) -> Response {
    let (route, healthy, eligible) = match path {
        "/healthz" => (0, status.is_healthy(), Some(!status.node_leaving)),
        "/livez" => (1, status.is_live(), None),
        _ => return Response::not_found(),
    };
    let passes = healthy && eligible != Some(false);
    status.counters.health_answers[route][usize::from(!passes)] += 1;

    // Go's zero time, which kube-proxy shows before its first sync.
    let time = |at: f64| if at > 0.0 { clock::rfc3339(at) } else { "0001-01-01T00:00:00Z".into() };
    let last_updated =
        status.families.0.iter().map(|family| family.last_updated).fold(0.0, f64::max);
    let mut body = json!({
        "lastUpdated": time(last_updated), "currentTime": clock::rfc3339(clock::now()), "healthy": healthy,
    });
    if let Some(eligible) = eligible {
        body["nodeEligible"] = eligible.into();
    }
    for (family, state) in
        status.families.iter().filter(|(f, state)| *f == Family::V4 || state.can_serve())
    {
        body["status"][family.to_string()] =
            json!({"lastUpdated": time(state.last_updated), "healthy": state.in_force});
    }
    Response::json(passes, body.to_string())
}

pub fn on_metrics_port(path: &str, status: &Status, settings: &Settings) -> Response {
    match path {
        "/metrics" => Response {
            content_type: "text/plain; version=0.0.4; charset=utf-8",
            ..Response::text(200, metrics::exposition(status))
        },
        // As upstream, this one says only that the process answers.
        "/healthz" => Response::text(200, "ok"),
        "/proxyMode" => Response::text(200, "iptables"),
        "/configz" => Response::json(
            true,
            json!({"kubeproxy.config.k8s.io": settings.configuration()}).to_string(),
        ),
        _ => Response::not_found(),
    }
}

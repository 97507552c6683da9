//! `status`: what the running proxy is doing, on one screen. It sends no packet.

use std::net::SocketAddr;

use control::{Origin, Reason};
use model::net::{Family, PerFamily, Protocol};
use model::{Cluster, NodeConfig, PortPlan, Sort, roughly};
use serde::Serialize;
use serde_json::{Value, json};

use super::Error;
use super::render::is_in_use;
use super::sources::Sources;
use super::terminal::{self, Cell, Colour};
use crate::config::Values;
use crate::host::addresses;
use crate::status::engine_name;
use crate::status::socket::ProxyState;

/// So many lines under one heading, and endpoints on one line, keep the output on one screen.
const MAX_SHOWN: usize = 4;

pub fn run(flags: &Values) -> Result<(), Error> {
    let mut sources = Sources::find(flags)?;
    let cluster = sources.take_running_cluster().unwrap_or_default().0;
    let Some(proxy) = &sources.running else {
        return Err(Error::Failed(match crate::host::may_configure_network() {
            true => {
                "no edge-kube-proxy is running here; see `systemctl status edge-kube-proxy`".into()
            }
            false => "only root can ask the proxy; run `sudo edge-kube-proxy status`".into(),
        }));
    };
    let host = addresses::read().unwrap_or_default();
    let configs =
        PerFamily::new(|family| NodeConfig::new(family, &sources.settings, &cluster, &host));
    let ports = flags.switch("services").then(|| {
        let plans = configs.0.iter().flat_map(|node_config| cluster.ports(node_config));
        let mut ports = Vec::from_iter(plans.map(|plan| Port::of(&plan)));
        ports.order_by(|a, b| a.service.cmp(&b.service));
        ports
    });
    let overview = Overview { sources: &sources, proxy, cluster: &cluster };
    match (flags.switch("json"), ports) {
        (true, ports) => {
            let mut json = overview.json();
            ports.into_iter().for_each(|ports| json["ports"] = json!(ports));
            terminal::print_json(&json)?
        }
        (false, Some(ports)) => terminal::print(&table_of(&ports))?,
        (false, None) => terminal::print(&overview.text())?,
    }
    if proxy.is_unhealthy && !proxy.is_starting { Err(Error::Verdict) } else { Ok(()) }
}

struct Overview<'a> {
    sources: &'a Sources,
    proxy: &'a ProxyState,
    cluster: &'a Cluster,
}

#[derive(Serialize)]
struct Fallback {
    family: Family,
    missing: &'static str,
    instead: &'static str,
    cost: &'static str,
}

impl Overview<'_> {
    fn role(&self) -> &'static str {
        match self.proxy {
            ProxyState { standby: Some(_), .. } => "standby",
            ProxyState { is_starting: true, .. } => "starting",
            _ => "active",
        }
    }

    fn source(&self) -> &'static str {
        if self.sources.settings.from_file.is_some() { "file" } else { "API server" }
    }

    fn is_connected(&self) -> bool {
        let is_failing = self.proxy.problems().any(|(reason, _)| reason == Reason::SourceFailing);
        self.proxy.origin == Origin::Live && !is_failing
    }

    /// A feature that both families lack is listed once.
    fn fallbacks(&self) -> Vec<Fallback> {
        let mut fallbacks: Vec<Fallback> = Vec::new();
        for family in Family::BOTH.into_iter().filter(|it| is_in_use(*it, self.cluster)) {
            let capabilities = self.proxy.capabilities[family];
            // Without an essential feature, the others were not probed.
            let most = if capabilities.can_serve() { usize::MAX } else { 1 };
            for feature in capabilities.missing().take(most) {
                let (missing, instead, cost) = (feature.name(), feature.instead(), feature.cost());
                let cost =
                    if feature.is_essential() { "its Services are not served" } else { cost };
                if fallbacks.iter().all(|it| it.missing != missing) {
                    fallbacks.push(Fallback { family, missing, instead, cost });
                }
            }
        }
        fallbacks
    }

    /// Those of the kernel are listed as fallbacks.
    fn problems(&self) -> impl Iterator<Item = (Reason, &str)> {
        self.proxy.problems().filter(|(reason, _)| !reason.is_kernel_gap())
    }

    fn json(&self) -> Value {
        let proxy = self.proxy;
        let problems =
            self.problems().map(|(reason, text)| json!({"reason": reason, "message": text}));
        let endpoints = proxy.findings.iter().map(|it| {
            let since = crate::clock::rfc3339(it.since);
            json!({"address": it.finding.ip, "state": it.kind, "message": it.description, "since": since})
        });
        json!({
            "node": self.sources.settings.node_name, "version": env!("CARGO_PKG_VERSION"), "pid": proxy.pid,
            "uptime_seconds": proxy.uptime as u64, "role": self.role(), "other_proxy": proxy.standby,
            "healthy": !proxy.is_unhealthy, "services": self.cluster.services().len(),
            "engine": proxy.engine.map(|it| it.to_string()), "engine_reason": proxy.engine_reason,
            "source": self.source(), "connected": self.is_connected(),
            "from_snapshot": matches!(proxy.origin, Origin::Snapshot { .. }),
            "data_age_seconds": (proxy.origin != Origin::Nowhere).then_some(proxy.data_age),
            "fallbacks": self.fallbacks(), "endpoints": Vec::from_iter(endpoints),
            "problems": Vec::from_iter(problems),
        })
    }

    fn text(&self) -> String {
        let (proxy, count) = (self.proxy, self.cluster.services().len());
        let node = format!(
            "{}, with edge-kube-proxy {} running for {} as process {}",
            self.sources.settings.node_name,
            env!("CARGO_PKG_VERSION"),
            roughly(proxy.uptime),
            proxy.pid
        );
        let role = match &proxy.standby {
            Some(other) => (Colour::Yellow, format!("standby, because {other}")),
            None if proxy.is_starting => (Colour::Yellow, "starting".into()),
            None if proxy.is_unhealthy => {
                (Colour::Red, "active, but its rules are not in force".into())
            }
            None => (
                Colour::Green,
                format!("active, serving {count} Service{}", if count == 1 { "" } else { "s" }),
            ),
        };
        let engine = match proxy.engine.zip(proxy.engine_reason.as_ref()) {
            Some((engine, reason)) => format!("{}, because {reason}", engine_name(engine)),
            None => "none is in use".into(),
        };
        let fallbacks =
            self.fallbacks().into_iter().map(|Fallback { family, missing, instead, cost }| {
                format!("{missing} is missing in {family}. Used instead: {instead}. Cost: {cost}.")
            });
        let endpoints = proxy.findings.iter().map(|it| it.description.clone());
        let problems = self.problems().map(|(_, message)| message.to_owned());
        let sections = [
            ("Node", vec![(Colour::Plain, node)]),
            ("Role", vec![role]),
            ("Engine", vec![(Colour::Plain, engine)]),
            ("Link", vec![self.link()]),
            ("Fallbacks", shortened(fallbacks.collect(), "none")),
            ("Endpoints", shortened(endpoints.collect(), "none is left out or held")),
            ("Problems", shortened(problems.collect(), "none")),
        ];
        let mut rows = Vec::new();
        for (mut heading, lines) in sections {
            rows.extend(
                lines
                    .into_iter()
                    .map(|it| vec![(Colour::Bold, std::mem::take(&mut heading).into()), it]),
            );
        }
        terminal::table(&rows)
    }

    fn link(&self) -> Cell {
        let (source, age) = (self.source(), roughly(self.proxy.data_age));
        let problem = match self.proxy.origin {
            Origin::Live if self.is_connected() && self.proxy.data_age == 0.0 => {
                return (
                    Colour::Green,
                    format!("the {source} is being followed, and the data is current"),
                );
            }
            Origin::Live if self.is_connected() => {
                format!("reconnecting to the {source}; the data is {age} old")
            }
            Origin::Live => format!("the {source} cannot be read; the data is {age} old"),
            Origin::Snapshot { .. } => {
                format!("the {source} cannot be read; the data is from a snapshot, {age} old")
            }
            Origin::Nowhere => format!("waiting for the {source}; there is no data yet"),
        };
        (Colour::Yellow, problem)
    }
}

fn shortened(mut lines: Vec<String>, if_empty: &str) -> Vec<Cell> {
    if lines.len() > MAX_SHOWN {
        let more = lines.drain(MAX_SHOWN - 1..).len();
        lines.push(format!("and {more} more; --json shows all"));
    }
    let none = lines.is_empty().then(|| (Colour::Plain, if_empty.into()));
    lines.into_iter().map(|line| (Colour::Yellow, line)).chain(none).collect()
}

/// One port of a Service in one family. The field names are those of `--json`.
#[derive(Serialize)]
struct Port {
    service: String,
    port: String,
    protocol: Protocol,
    address: SocketAddr,
    node_port: Option<u16>,
    /// Where this node sends connections to the ClusterIP.
    endpoints: Vec<SocketAddr>,
    unused_endpoints: Vec<UnusedEndpoint>,
}

#[derive(Serialize)]
struct UnusedEndpoint {
    address: SocketAddr,
    why: &'static str,
}

impl Port {
    fn of(plan: &PortPlan) -> Port {
        let policy = plan.service.internal_policy;
        let unused = plan.candidates.iter().filter_map(|it| {
            Some(UnusedEndpoint { address: it.address, why: it.exclusion_reason(policy)? })
        });
        Port {
            service: plan.service.name.to_string(),
            port: plan.port.name.to_string(),
            protocol: plan.port.protocol,
            address: SocketAddr::new(plan.cluster_ip, plan.port.port),
            node_port: plan.port.node_port,
            endpoints: plan.chosen(policy).map(|it| it.address).collect(),
            unused_endpoints: unused.collect(),
        }
    }
}

fn table_of(ports: &[Port]) -> String {
    let row = |port: &Port| {
        let shown =
            Vec::from_iter(port.endpoints.iter().take(MAX_SHOWN).map(SocketAddr::to_string));
        let (colour, mut endpoints) = match port.endpoints.len() - shown.len() {
            _ if shown.is_empty() => (Colour::Red, "none".into()),
            0 => (Colour::Plain, shown.join(" ")),
            more => (Colour::Plain, format!("{} and {more} more", shown.join(" "))),
        };
        if !port.unused_endpoints.is_empty() {
            endpoints += &format!(" ({} not used)", port.unused_endpoints.len());
        }
        let node_port = port.node_port.map_or("-".into(), |port| port.to_string());
        let plain =
            [port.service.clone(), format!("{}/{}", port.address, port.protocol), node_port];
        plain.map(|text| (Colour::Plain, text)).into_iter().chain([(colour, endpoints)]).collect()
    };
    let head = ["SERVICE", "ADDRESS", "NODE PORT", "ENDPOINTS"].map(|it| (Colour::Bold, it.into()));
    terminal::table(&Vec::from_iter([head.into()].into_iter().chain(ports.iter().map(row))))
}

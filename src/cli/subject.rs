//! The rules that `explain` and `render` describe: those of the running proxy, or a preview.

use model::firewall::{Context, Engine};
use model::kernel::{Capabilities, Feature};
use model::net::PerFamily;
use model::objects::split_name;
use model::{Cluster, Host, NodeConfig};

use super::sources::Sources;
use super::{Error, render};
use crate::config::{Config, Values};
use crate::host::addresses;
use crate::status::socket::ProxyState;

pub struct Subject {
    pub cluster: Cluster,
    pub contexts: PerFamily<Context>,
    pub is_native: bool,
}

impl Subject {
    /// Takes the objects of the running proxy, or else of the snapshot, or else of the API server.
    /// Also returns a description of where they are from.
    pub fn find(sources: &mut Sources, flags: &Values) -> Result<(Subject, String), Error> {
        let known = sources
            .take_running_cluster()
            .or_else(|| sources.snapshot().filter(|_| !flags.is_given("kubeconfig")));
        let (cluster, from) = known.map_or_else(|| sources.source(), Ok)?;
        let running = sources.running.as_ref().filter(|_| !is_preview(flags));
        Ok((Subject::new(cluster, &sources.settings, running, is_preview(flags))?, from))
    }

    pub fn new(
        cluster: Cluster,
        settings: &Config,
        running: Option<&ProxyState>,
        is_preview: bool,
    ) -> Result<Subject, Error> {
        let engine = running.and_then(|proxy| proxy.engine);
        let is_native = engine.map_or(settings.prefers_native, |it| it == Engine::Native);
        let previewed = render::previewed(&settings.values, is_native)?;
        let host = addresses::read().unwrap_or_default();
        let host = if is_preview { previewed_host(host, settings, previewed) } else { host };
        let contexts = PerFamily::new(|family| Context {
            node_config: NodeConfig::new(family, settings, &cluster, &host),
            capabilities: running.map_or(previewed, |proxy| proxy.capabilities[family]),
        });
        Ok(Subject { cluster, contexts, is_native })
    }
}

/// A bare name stands for the Service in the namespace `default`, or else for those in all others.
pub fn services_named(name: &str, cluster: &Cluster) -> Vec<String> {
    let full = if name.contains('/') { name.into() } else { format!("default/{name}") };
    let elsewhere = cluster.services().filter(|it| split_name(&it.name).1 == name);
    let elsewhere = Vec::from_iter(elsewhere.map(|service| service.name.to_string()));
    if cluster.service(&full).is_some() || elsewhere.is_empty() { vec![full] } else { elsewhere }
}

pub fn is_preview(flags: &Values) -> bool {
    flags.is_given("from-file") || flags.is_given("without")
}

/// The sysctl values come from the flags and not from this host, so that the same input gives the same
/// text.
fn previewed_host(host: Host, settings: &Config, capabilities: Capabilities) -> Host {
    Host {
        bridges_filtered: PerFamily([capabilities.has(Feature::BridgeNetfilter); 2]),
        tcp_be_liberal: settings.conntrack.tcp_be_liberal,
        ipvs_footprint: 0,
        ..host
    }
}

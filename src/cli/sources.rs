//! Where the commands get their settings and objects: from the flags, the running
//! proxy, or the installed environment file and the snapshot.

use std::sync::mpsc;
use std::time::Duration;

use control::Origin;
use model::objects::{Kind, Object};
use model::source::{Cause, Content, Failure, Item, ROLE_FIX};
use model::{Cluster, ListBuffer};

use super::{Error, environment};
use crate::api::client::Client;
use crate::api::file;
use crate::api::kubeconfig::Location;
use crate::api::snapshot::{Part, Snapshot};
use crate::api::watch::Watcher;
use crate::config::{self, Config, Values};
use crate::status::socket::{self, ProxyState};
use crate::threads;

/// How long to wait for the Node once the Services are listed.
const LATE_NODE: Duration = Duration::from_secs(5);

pub struct Sources {
    pub settings: Config,
    /// A description of where the settings came from.
    pub settings_from: String,
    pub running: Option<ProxyState>,
    /// The running proxy's objects, unless the flags name another source.
    objects: Option<Vec<Object>>,
    /// False if the settings name files that only the proxy's pod has.
    pub has_own_source: bool,
}

/// A cluster, with a description of where it came from and how old it is.
pub type LoadedCluster = (Cluster, String);

impl Sources {
    pub fn find(flags: &Values) -> Result<Sources, Error> {
        let asked = socket::ask().map_err(|error| {
            Error::Failed(format!("the running proxy does not answer: {error}"))
        })?;
        let (running, objects) = asked.unzip();
        let names_source = names_source(flags);
        let over = |mut values: Values| {
            values.overlay(flags);
            values
        };
        let (settings, settings_from) =
            match (&running, environment::read().ok().and_then(|it| environment::flags_in(&it))) {
                (Some(proxy), _) if !names_source => {
                    let mut settings = Config::new(over(proxy.values.clone()), &mut Vec::new())?;
                    if proxy.is_in_other_mount_ns {
                        (settings.settings.iptables_dir, settings.settings.state_dir) =
                            (flags.path("iptables-dir"), None);
                    } else {
                        let _paths_may_be_absolute = std::env::set_current_dir(&proxy.directory);
                    }
                    let place = if proxy.is_in_pod || proxy.is_in_other_mount_ns {
                        ", in a pod"
                    } else {
                        ""
                    };
                    (settings, format!("the running proxy (pid {}{place})", proxy.pid))
                }
                (None, Some(installed)) if !names_source => {
                    (config::load(&over(installed?))?.0, environment::PATH.into())
                }
                _ => (config::load(flags)?.0, "the command line".into()),
            };
        let has_objects = running.as_ref().is_some_and(|proxy| proxy.origin != Origin::Nowhere);
        Ok(Sources {
            has_own_source: names_source
                || running.as_ref().is_none_or(|it| !it.is_in_other_mount_ns),
            settings,
            settings_from,
            running,
            objects: objects.filter(|_| has_objects && !names_source),
        })
    }

    pub fn take_running_cluster(&mut self) -> Option<LoadedCluster> {
        let mut cluster = Cluster::of(self.objects.take()?.into_iter().map(Object::into_item));
        let proxy = self.running.as_ref()?;
        cluster.set_findings(proxy.findings.iter().map(|it| it.finding.clone()).collect());
        let age = match proxy.data_age {
            0.0 => "current".into(),
            age => format!("{} old", model::roughly(age)),
        };
        Some((cluster, format!("the running proxy, {age}")))
    }

    pub fn snapshot(&self) -> Option<LoadedCluster> {
        let dir = self.settings.state_dir.as_ref().filter(|_| self.settings.from_file.is_none())?;
        let access = Location::of(&self.settings).read().ok();
        let loaded = Snapshot::load_for(dir, access.as_ref(), &self.settings, Part::Whole);
        let snapshot = loaded.inspect_err(|cause| log::warn!("{cause}")).ok()??;
        let from = format!("the snapshot, {} old", model::roughly(snapshot.age()));
        Some((Cluster::of(snapshot.objects.into_iter().map(Object::into_item)), from))
    }

    pub fn source(&self) -> Result<LoadedCluster, Failure> {
        let file = self.settings.from_file.as_ref();
        let from = file.map_or("the API server".into(), |path| path.display().to_string());
        Ok((list_once(&self.settings)?, from))
    }
}

/// Whether the flags say where the objects are, so that those of a running proxy do not apply.
pub fn names_source(flags: &Values) -> bool {
    ["from-file", "kubeconfig", "master", "config"].iter().any(|flag| flags.is_given(flag))
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Error {
        match failure.cause {
            Cause::BadFile | Cause::NoKubeconfig => Error::Usage(failure.message),
            Cause::Forbidden => {
                Error::Failed(format!("{failure}; unless the server has just started, {ROLE_FIX}"))
            }
            _ => Error::Failed(failure.message),
        }
    }
}

/// If the Node cannot be read, the cluster has a warning about it in its place.
pub fn list_once(settings: &Config) -> Result<Cluster, Failure> {
    if let Some(path) = &settings.from_file {
        return file::read(path, &settings.node_name).map(Cluster::of);
    }
    let client = Client::new(Location::of(settings));
    let (name, (sender, node)) = (&settings.node_name, mpsc::channel());
    let (node_client, node_name) = (client.clone(), name.clone());
    let _no_thread_is_no_answer = threads::spawn("node", move || {
        let mut updates = Vec::new();
        let listed =
            Watcher::new(&node_client, Kind::Node, &node_name, |it| updates.push(it)).list(false);
        let _too_late = sender.send(listed.map(|_| updates).map_err(|failure| failure.message));
    });
    let (mut list_buffer, mut cluster) = (ListBuffer::default(), Cluster::default());
    let mut accept = |update| list_buffer.accept(update, &mut cluster);
    for kind in [Kind::Service, Kind::Slice] {
        Watcher::new(&client, kind, name, &mut accept).list(false)?;
    }
    if settings.prefers_native {
        let _old_server = Watcher::new(&client, Kind::ServiceCidr, name, &mut accept).list(false);
    }
    match node.recv_timeout(LATE_NODE).unwrap_or(Err("listing nodes takes too long".into())) {
        Ok(updates) => updates.into_iter().for_each(accept),
        Err(cause) => {
            list_buffer.go_on_without_node(&mut cluster);
            let (kind, warning) = (Kind::Node, Some(format!("not read: {cause}")));
            cluster.put(Item {
                kind,
                name: name.as_str().into(),
                content: Content::Unreadable,
                warning,
            });
        }
    }
    Ok(cluster)
}

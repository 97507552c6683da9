//! The running proxy: one loop that syncs when objects change, and looks around once a second.

mod checkpoint;
mod culprit;
mod firewall;

mod migration;
mod network;
mod presence;
mod reload;
mod source;
mod systemd;
mod writer;

use std::cell::{RefCell, RefMut};
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

use crate::api::events::Recorder;
use crate::config::{Settings, Values};
use crate::host::sysctl;
use crate::model::{Changes, Cluster};
use crate::net::Family;
use crate::status::problems::{Problems, Reason};
use crate::status::{Origin, Status};
use checkpoint::Checkpoint;
use firewall::{Firewall, KubeProxyIsBack};
use network::Network;
use presence::Presence;
use reload::ConfigFile;

const TICK: Duration = Duration::from_secs(1);
const STANDBY_TICK: Duration = Duration::from_millis(400);
/// Under churn the proxy rests as long as it worked, but no longer than this.
const LONGEST_REST: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub enum Error {
    Configuration(String),
    Failed(String),
}

/// Why the loop ended. The rules stay either way.
pub enum Ending {
    Signal,
    /// The config file has changed, and the process should start afresh.
    Reload,
}

/// What the loop and the tasks beside it both use. No borrow lasts across an `await`.
pub struct Shared {
    settings: Settings,
    cluster: RefCell<Cluster>,
    status: Rc<RefCell<Status>>,
    /// Signalled when the cluster has changed.
    wake: Notify,
}

impl Shared {
    fn status(&self) -> RefMut<'_, Status> {
        self.status.borrow_mut()
    }

    fn problems(&self) -> RefMut<'_, Problems> {
        RefMut::map(self.status(), |status| &mut status.problems)
    }
}

/// Runs until a signal. `flags` are those of the command line, for judging a changed config file.
pub async fn run(settings: Settings, flags: Values) -> Result<Ending, Error> {
    let failed = |error: std::io::Error| Error::Failed(format!("cannot start: {error}"));
    let mut terminate = signal(SignalKind::terminate()).map_err(failed)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(failed)?;
    log::info!(
        "edge-kube-proxy {} starts on node {}",
        env!("CARGO_PKG_VERSION"),
        settings.node_name
    );
    if let Err(refusal) = sysctl::set(sysctl::OOM_SCORE, settings.oom_score_adj.into()) {
        log::warn!("{refusal}; going on without it");
    }

    let (cluster, status, wake) = Default::default();
    let shared = Rc::new(Shared { settings, cluster, status, wake });
    let client = source::start(&shared)?;
    let mut daemon = Daemon {
        recorder: client.clone().map(|client| Recorder::new(client, &shared.settings.node_name)),
        checkpoint: Checkpoint::new(client),
        config_file: ConfigFile::new(flags),
        presence: Presence::new(&shared),
        network: Network::new().map_err(failed)?,
        firewall: None,
        set_up_at: Instant::now(),
        rest_until: Instant::now(),
        synced_origin: Origin::Nowhere,
        shared: shared.clone(),
    };
    let ending = tokio::select! {
        ending = daemon.serve() => ending?,
        never = systemd::keep_informed(&shared) => match never {},
        _ = terminate.recv() => Ending::Signal,
        _ = interrupt.recv() => Ending::Signal,
    };
    daemon.checkpoint.save_on_exit(&shared).await;
    log::info!("stopping; the rules stay in place");
    Ok(ending)
}

struct Daemon {
    shared: Rc<Shared>,
    presence: Presence,
    network: Network,
    /// `None` while we stand by, or while no backend can serve.
    firewall: Option<Firewall>,
    checkpoint: Checkpoint,
    config_file: Option<ConfigFile>,
    recorder: Option<Recorder>,
    set_up_at: Instant,
    rest_until: Instant,
    synced_origin: Origin,
}

impl Daemon {
    async fn serve(&mut self) -> Result<Ending, Error> {
        let mut tick_at = Instant::now();
        loop {
            if Instant::now() >= tick_at {
                if self
                    .config_file
                    .as_mut()
                    .is_some_and(|file| file.has_usable_change(&self.shared))
                {
                    return Ok(Ending::Reload);
                }
                let started = Instant::now();
                self.tick().await?;
                tick_at = started + if self.presence.is_active() { TICK } else { STANDBY_TICK };
            }
            if self.next_sync().is_some_and(|due| due <= Instant::now()) {
                self.sync().await;
            }
            self.post_events();
            let wake_at = self.next_sync().map_or(tick_at, |due| due.min(tick_at));
            tokio::select! {
                () = self.shared.wake.notified() => {}
                () = tokio::time::sleep_until(wake_at.into()) => {}
            }
        }
    }

    async fn tick(&mut self) -> Result<(), Error> {
        let shared = &self.shared;
        self.checkpoint.tick(shared).await;
        source::check_credential(shared);
        self.presence.tick(shared).await?;
        if self.firewall.is_none() && shared.status().origin != Origin::Nowhere {
            // A standby may last for months, and a takeover plans every Service anyway.
            take_changes(shared);
            self.network.start_over();
        }
        if !self.presence.is_active() {
            return Ok(());
        }
        if self.firewall.is_none() && Instant::now() >= self.set_up_at {
            match Firewall::set_up(shared).await {
                Ok(firewall) => self.firewall = Some(firewall),
                Err(pause) => self.set_up_at = Instant::now() + pause,
            }
        }
        let Some(firewall) = &mut self.firewall else { return Ok(()) };
        self.network.tick(shared);
        if let Err(KubeProxyIsBack) = firewall.tick(shared).await {
            self.step_aside();
        }
        Ok(())
    }

    /// When there is something to sync, the time to do it.
    fn next_sync(&self) -> Option<Instant> {
        let (firewall, origin) = (self.firewall.as_ref()?, self.shared.status().origin);
        if origin == Origin::Nowhere {
            return None;
        }
        let has_news = origin != self.synced_origin
            || firewall.needs_plan()
            || self.network.has_changed()
            || !self.shared.cluster.borrow().changes().is_empty();
        has_news.then_some(self.rest_until).into_iter().chain(firewall.next_duty()).min()
    }

    async fn sync(&mut self) {
        let (shared, started) = (self.shared.clone(), Instant::now());
        let Some(firewall) = &mut self.firewall else { return };
        let outcome = async {
            firewall.audit(&shared).await?;
            if started < self.rest_until {
                return firewall.write(&shared, &[]).await;
            }
            self.synced_origin = shared.status().origin;
            let changes = take_changes(&shared);
            let sites = self.network.sites(&shared, &changes);
            firewall.plan(&shared, &changes, sites);
            firewall.write(&shared, &changes.triggered_at).await?;
            // The first change after a quiet time goes out at once. Only churn earns a rest.
            let churning = !shared.cluster.borrow().changes().is_empty();
            let rest = if churning { started.elapsed().min(LONGEST_REST) } else { Duration::ZERO };
            self.rest_until =
                (Instant::now() + rest).max(started + shared.settings.min_sync_period);
            Ok(())
        };
        if let Err(KubeProxyIsBack) = outcome.await {
            return self.step_aside();
        }
        self.network.update_routes(&shared);
        self.presence.serve_health_checks(firewall.health_checks(), &shared).await;
        if !firewall.can_serve() {
            self.firewall = None;
        }
    }

    fn step_aside(&mut self) {
        self.firewall = None;
        self.presence.step_aside(&self.shared);
    }

    fn post_events(&mut self) {
        for (reason, message) in std::mem::take(&mut self.shared.problems().unposted) {
            self.recorder.iter_mut().for_each(|recorder| recorder.warn(reason.name(), &message));
        }
    }
}

/// Takes the cluster's changes, and brings what is reported about its objects up to date.
fn take_changes(shared: &Shared) -> Changes {
    let (mut cluster, mut status) = (shared.cluster.borrow_mut(), shared.status());
    let changes = cluster.take_changes();
    let counters = &mut status.counters;
    counters.service_changes += changes.service_count;
    counters.endpoint_changes += changes.slice_count;
    (counters.pending_service_changes, counters.pending_endpoint_changes) = (0, 0);
    if changes.service_count > 0 {
        for family in Family::BOTH {
            status.families[family].services = cluster.cluster_ips(family).count();
        }
    }
    if changes.complaints {
        let complaints = cluster
            .complaints()
            .map(|(object, text)| (object.clone(), format!("{object}: {text}")));
        status.problems.set(Reason::InvalidObject, complaints);
    }
    let name = &shared.settings.node_name;
    let missing = (cluster.node().is_none() && shared.settings.from_file.is_none()).then(|| {
        let advice = "Local traffic policies need the right name; check --hostname-override";
        (
            format!("Node {name}"),
            format!("there is no Node named {name:?}; serving without it. {advice}"),
        )
    });
    status.problems.set(Reason::NodeMissing, missing);
    changes
}

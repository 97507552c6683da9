//! The running proxy. It turns what happens outside into events for `control`, and carries out the
//! actions that come back. It decides nothing itself.

mod disk;
mod failover;
mod jobs;
mod listeners;
mod network;
mod planes;
mod reload;
mod source;
mod systemd;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::time::{Duration, Instant};

use control::{Action, Event, Fatal, HostAction, Milestone, Problem, Reason};
use model::source::Update;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::Receiver;

use crate::api::events::{EventType, Recorder};
use crate::config::{Config, Values};
use crate::dataplane::HostFirewall;
use crate::dataplane::iptables::system::Loading;
use crate::host::{conntrack, ipvs, routes, sysctl};
use crate::status::Shared;
use crate::threads::Worker;
use disk::Disk;
use failover::Failover;
use listeners::Sockets;
use network::Network;

pub use jobs::Jobs;
pub use planes::Planes;

/// A disk or a tool that hangs must not hold up a shutdown.
const EXIT_WAIT: Duration = Duration::from_secs(3);

/// The OOM score that kubelet gives a critical pod. It is low enough, and the pod cannot lower it.
const CRITICAL_POD_SCORE: i64 = -997;
/// Events wait at start, so that they do not slow down the first lists and the first sync.
const EVENT_DELAY: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Fatal(#[from] Fatal),
    #[error("cannot start: {0}")]
    CannotStart(#[from] std::io::Error),
}

/// Why the event loop ended. The rules stay in the kernel in both cases.
pub enum Ending {
    Signal,
    /// The config file has changed, and the process should start afresh.
    Reload,
}

/// Runs the proxy until a signal or a config change. `flags` are those of the command line.
pub async fn run(settings: Config, flags: Values) -> Result<Ending, Error> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let version = env!("CARGO_PKG_VERSION");
    let greeting = format!("edge-kube-proxy {version} starts on node {}", settings.node_name);
    log::info!("{greeting}");
    if let Err(refusal) = sysctl::set(sysctl::OOM_SCORE, settings.oom_score_adj.into())
        && sysctl::read(sysctl::OOM_SCORE).is_none_or(|score| score > CRITICAL_POD_SCORE)
    {
        log::warn!("{refusal}; continuing without this setting");
    }
    let mut daemon = Daemon::start(settings, flags)?;
    let shared = daemon.shared.clone();
    shared.records.borrow_mut().unposted.push((Milestone::Started, greeting));
    let ending = tokio::select! {
        ending = daemon.serve() => ending.inspect_err(|_| daemon.planes.close())?,
        never = systemd::keep_informed(&shared) => match never {},
        _ = terminate.recv() => Ending::Signal,
        _ = interrupt.recv() => Ending::Signal,
    };
    daemon.stop().await;
    log::info!("stopping; the rules stay in place");
    Ok(ending)
}

struct Daemon {
    shared: Rc<Shared>,
    updates: Receiver<Update>,
    config_changes: Receiver<reload::ConfigCheck>,
    /// Why the last change to the config file was not applied, if so.
    config_problem: Option<Problem>,
    planes: Planes<HostFirewall>,
    /// The running jobs that do not concern the firewall.
    jobs: Jobs,
    sockets: Sockets,
    network: Network,
    disk: Option<Disk>,
    /// The thread for sweeps, routes and other long work, which would stall the health ports.
    sweeper: Worker,
    /// `None` with `--failover=false`.
    failover: Option<Failover>,
    failover_events: Receiver<Event>,
    recorder: Option<Recorder>,
}

impl Daemon {
    fn start(settings: Config, flags: Values) -> Result<Daemon, Error> {
        let (updates, client) = source::start(&settings)?;
        let requests = client.as_ref().map(|client| client.requests.clone()).unwrap_or_default();
        let shared = Rc::new(Shared::new(settings.clone(), requests));
        let firewall = HostFirewall::new(settings.iptables_dir.as_deref(), Loading::Modprobe);
        let (sockets, (sender, failover_events)) =
            (Sockets::new(shared.clone())?, failover::channel());
        let failover =
            settings.failover.then(|| Failover::start(sender, sockets.last_spare_descriptor()));
        Ok(Daemon {
            failover: failover.transpose()?,
            failover_events,
            updates,
            config_changes: reload::follow(flags, &settings)?,
            config_problem: None,
            planes: Planes::new(firewall),
            jobs: Jobs::default(),
            sockets,
            network: Network::open()?,
            disk: Disk::start(&settings, client.clone())?,
            sweeper: Worker::start("flows")?,
            recorder: client.map(|client| Recorder::new(client, &settings.node_name)),
            shared,
        })
    }

    async fn serve(&mut self) -> Result<Ending, Error> {
        let started = Instant::now();
        loop {
            let deadline = self.shared.control.borrow().deadline();
            let event = tokio::select! {
                event = poll_fn(|context| self.planes.jobs.poll(context)) => event,
                event = poll_fn(|context| self.jobs.poll(context)) => event,
                Some(event) = self.failover_events.recv() => event,
                Some(first) = self.updates.recv() => {
                    let more = std::iter::from_fn(|| self.updates.try_recv().ok());
                    Event::Source([first].into_iter().chain(more).take(source::CHANNEL_LENGTH).collect())
                }
                Some(check) = self.config_changes.recv() => {
                    if let Ok(Some(path)) = &check {
                        log::info!("{} has changed; restarting to apply it", path.display());
                        return Ok(Ending::Reload);
                    }
                    self.config_problem = check.err().map(|error| {
                        let message = format!("ignoring the changed config: {error}");
                        Problem::new(Reason::ConfigRejected, "the config file", message)
                    });
                    Event::Wake
                }
                () = tokio::time::sleep_until(deadline.into()) => Event::Wake,
            };
            self.dispatch(event)?;
            self.shared.update_problems(self.config_problem.clone());
            if started.elapsed() >= EVENT_DELAY {
                self.post_events();
            }
        }
    }

    /// Feeds an event to control, and then each immediate answer to the actions that it returns.
    fn dispatch(&mut self, first: Event) -> Result<(), Error> {
        let mut events = VecDeque::from([first]);
        while let Some(event) = events.pop_front() {
            let actions = self.shared.control.borrow_mut().step(Instant::now(), event);
            self.shared.health.publish(&self.shared.control.borrow(), Instant::now());
            for action in actions {
                match action {
                    Action::Firewall(action) => {
                        let control = self.shared.control.borrow();
                        events.extend(self.planes.perform(action, control.cluster()));
                    }
                    Action::Host(action) => events.extend(self.perform(action)),
                    Action::Failover(action) => {
                        let (name, jobs) = (&self.shared.config.node_name, &mut self.jobs);
                        if let Some(failover) = &mut self.failover {
                            failover.perform(action, name, &self.sweeper, jobs);
                        }
                    }
                    Action::Note(note) => {
                        self.shared.records.borrow_mut().take(note, || self.planes.describe())
                    }
                    Action::Quit(fatal) => return Err(fatal.into()),
                }
            }
        }
        Ok(())
    }

    /// Returns the action's result if it is ready at once. Otherwise a job delivers it later.
    fn perform(&mut self, action: HostAction) -> Option<Event> {
        let control = self.shared.control.borrow();
        match action {
            HostAction::Read => return Some(Event::HostRead(self.network.read())),
            HostAction::Tune => {
                return Some(Event::Tuned(sysctl::tune_conntrack(&control.settings().conntrack)));
            }
            HostAction::OpenLocalhost => {
                return Some(Event::LocalhostOpened(sysctl::set(sysctl::ROUTE_LOCALNET, 1)));
            }
            HostAction::Route(family, from) => {
                let routing = self.sweeper.run(self.network.route(family, from, control.cluster()));
                self.jobs.add_as(routing, move |counts| Event::Routed(family, counts));
            }
            HostAction::Listen(listeners) => {
                return Some(Event::Listening(self.sockets.listen(listeners)));
            }
            HostAction::Sweep(family, sweep) => {
                let protocol = sweep.protocol;
                let is_stale = move |flow| sweep.is_stale(flow, &routes::is_local);
                let delete = move || conntrack::delete_flows(family, protocol, is_stale);
                self.jobs
                    .add_as(self.sweeper.run(delete), move |count| Event::Swept(family, count));
            }
            HostAction::PruneIpvs(family, filter) => {
                let pruning = self.sweeper.run(move || ipvs::prune(&filter));
                self.jobs.add_as(pruning, move |removed| Event::IpvsPruned(family, removed));
            }
            HostAction::FindOtherProxy(search) => {
                self.jobs.add_as(self.sockets.find_other_proxy(search), Event::OtherProxySearched)
            }
            HostAction::ReadSnapshot => self.jobs.add_as(self.disk.as_ref()?.read(), |read| {
                Event::SnapshotRead(read.map_err(|error| error.to_string()))
            }),
            HostAction::ReadMemos => {
                self.jobs.add_as(self.disk.as_ref()?.read_memos(), Event::MemosRead)
            }
            HostAction::MarkUnsaved(unsaved) => self.disk.as_ref()?.mark(unsaved),
            HostAction::SaveSnapshot(state, is_last) => {
                self.jobs.add_as(self.disk.as_ref()?.save(state, is_last), |saved| {
                    Event::SnapshotSaved(saved.map_err(|error| error.to_string()))
                });
            }
        }
        None
    }

    fn post_events(&self) {
        let (records, recorder) = (&mut *self.shared.records.borrow_mut(), &self.recorder);
        for (milestone, message) in records.unposted.drain(..) {
            recorder.iter().for_each(|it| it.post(EventType::Normal, milestone, &message));
        }
        for (reason, message) in records.problems.unposted.drain(..) {
            recorder.iter().for_each(|it| it.post(EventType::Warning, reason, &message));
        }
    }

    /// Lets control finish, and then kills our child processes, so that none outlives us.
    async fn stop(&mut self) {
        let finish = async {
            let mut event = Event::Stop;
            while self.dispatch(event).is_ok() && !self.shared.control.borrow().has_stopped() {
                let deadline = self.shared.control.borrow().deadline();
                event = tokio::select! {
                    event = poll_fn(|context| self.planes.jobs.poll(context)) => event,
                    event = poll_fn(|context| self.jobs.poll(context)) => event,
                    () = tokio::time::sleep_until(deadline.into()) => Event::Wake,
                };
            }
        };
        if tokio::time::timeout(EXIT_WAIT, finish).await.is_err() {
            log::warn!("the disk or the kernel is taking too long; exiting without waiting for it");
        }
        self.planes.close();
        self.shared.update_problems(self.config_problem.clone());
    }
}

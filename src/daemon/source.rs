//! Starts the threads that read objects, and the task that takes in what they send.

use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::{self, Receiver};

use super::{Error, Shared, checkpoint};
use crate::api::client::Client;
use crate::api::kubeconfig::Location;
use crate::api::watch::Watcher;
use crate::api::{self, Cause, Kind, Update, file};
use crate::clock;
use crate::host::sys;
use crate::model::Intake;
use crate::status::Origin;
use crate::status::problems::Reason;

const CHANNEL_LENGTH: usize = 128;
/// How long the server may stay silent at start before the snapshot is used.
const FIRST_ANSWER_WAIT: Duration = Duration::from_millis(700);
/// The same once it has begun to answer, should it then crawl.
const FIRST_LIST_WAIT: Duration = Duration::from_secs(10);
const EXPIRY_WARNING_SECONDS: f64 = 30.0 * 86_400.0;

/// Returns the client, unless the objects come from a file.
pub fn start(shared: &Rc<Shared>) -> Result<Option<Client>, Error> {
    let (sender, updates) = mpsc::channel(CHANNEL_LENGTH);
    // The receiver goes only when the process does.
    let send = move |update| drop(sender.blocking_send(update));
    let name = shared.settings.node_name.clone();
    let no_thread = |error| Error::Failed(format!("cannot start a thread: {error}"));
    let mut receiver = Receiving::new(shared);

    if let Some(path) = shared.settings.from_file.clone() {
        let stamp = file::Stamp::of(&path);
        let items =
            file::read(&path, &name).map_err(|failure| Error::Configuration(failure.message))?;
        file::as_lists(items).for_each(|update| receiver.accept(update));
        receiver.publish();
        api::spawn_thread("file", move || file::follow(&path, &name, stamp, send))
            .map_err(no_thread)?;
        tokio::task::spawn_local(receiver.run(updates, None));
        return Ok(None);
    }

    let client = Client::new(Location::of(&shared.settings));
    match client.check() {
        Ok(access) => log::info!("watching the API server at {}", access.server),
        Err(failure) if failure.cause == Cause::NoKubeconfig => {}
        Err(failure) => return Err(Error::Configuration(failure.message)),
    }
    if !sys::has_randomness() {
        log::warn!("the kernel has not gathered enough entropy for TLS yet; waiting for it");
    }
    for kind in Kind::ALL {
        let watcher = Watcher::new(client.clone(), kind, &name, send.clone());
        api::spawn_thread(&kind.to_string(), move || watcher.run()).map_err(no_thread)?;
    }
    tokio::task::spawn_local(receiver.run(updates, Some(client.clone())));
    Ok(Some(client))
}

struct Receiving {
    shared: Rc<Shared>,
    intake: Intake,
    /// Both are indexed by [`Kind`].
    watching: [bool; 3],
    refused: [bool; 3],
    started: Instant,
    /// When to give up waiting for the first lists, and load the snapshot.
    fall_back_at: Option<Instant>,
}

impl Receiving {
    fn new(shared: &Rc<Shared>) -> Receiving {
        let (started, (intake, watching, refused)) = (Instant::now(), Default::default());
        shared.status().stale = Some((started, 0.0));
        let fall_back_at = Some(started + FIRST_ANSWER_WAIT);
        Receiving { shared: shared.clone(), intake, watching, refused, started, fall_back_at }
    }

    async fn run(mut self, mut updates: Receiver<Update>, client: Option<Client>) {
        loop {
            let deadline = self.fall_back_at.filter(|_| !self.intake.is_complete());
            let next = match deadline {
                Some(deadline) => {
                    tokio::time::timeout_at(deadline.into(), updates.recv()).await.ok()
                }
                None => Some(updates.recv().await),
            };
            match next {
                Some(Some(update)) => self.accept(update),
                Some(None) => return,
                None => {
                    self.fall_back_at = None;
                    client.iter().for_each(|client| checkpoint::restore(&self.shared, client));
                }
            }
            for update in std::iter::from_fn(|| updates.try_recv().ok()).take(CHANNEL_LENGTH) {
                self.accept(update);
            }
            self.publish();
        }
    }

    fn accept(&mut self, update: Update) {
        let subject = if self.shared.settings.from_file.is_some() {
            "reading the file"
        } else {
            "the API server"
        };
        let mut status = self.shared.status();
        match &update {
            Update::ListBegins(_) => {
                self.fall_back_at.iter_mut().for_each(|at| *at = self.started + FIRST_LIST_WAIT);
            }
            Update::Failed(kind, failure) => {
                self.fall_back_at.iter_mut().for_each(|at| *at = self.started);
                self.watching[*kind as usize] = false;
                self.refused[*kind as usize] = failure.cause == Cause::Refused;
                status.stale.get_or_insert((Instant::now(), 0.0));
                status.counters.source_failures += 1;
                status.problems.fail(
                    Reason::SourceFailing,
                    subject,
                    format!("{failure}; any rules in place stay"),
                );
            }
            Update::Watching(kind) => {
                (self.watching[*kind as usize], self.refused[*kind as usize]) = (true, false);
                if self.watching == [true; 3] {
                    status.stale = None;
                    status.problems.recover(Reason::SourceFailing, subject);
                }
            }
            Update::CredentialExpiry(expiry) => status.credential_expiry = *expiry,
            _ => {}
        }
        let is_refused = self.refused.contains(&true);
        status.refused_since =
            is_refused.then(|| status.refused_since.unwrap_or_else(Instant::now));
        self.intake.accept(update, &mut self.shared.cluster.borrow_mut());
    }

    /// Tells the loop, if there is anything for it to do.
    fn publish(&self) {
        let (cluster, mut status) = (self.shared.cluster.borrow(), self.shared.status());
        let (changes, origin) = (cluster.changes(), status.origin);
        if self.intake.is_complete() {
            status.origin = Origin::Live;
        }
        if changes.is_empty() && status.origin == origin {
            return;
        }
        status.node_leaving = cluster.node().is_some_and(|node| node.leaving);
        status.counters.pending_service_changes = changes.service_count;
        status.counters.pending_endpoint_changes = changes.slice_count;
        for family in status
            .families
            .0
            .iter_mut()
            .filter(|family| family.probe.is_none() || family.can_serve())
        {
            family.last_queued = clock::now();
        }
        self.shared.wake.notify_one();
    }
}

pub fn check_credential(shared: &Shared) {
    let expiry = shared.status().credential_expiry;
    let soon =
        expiry.filter(|expiry| expiry - clock::now() < EXPIRY_WARNING_SECONDS).map(|expiry| {
            let message = format!(
                "the kubeconfig's credential expires at {}; see that it is renewed",
                clock::rfc3339(expiry)
            );
            ("the credential's expiry".into(), message)
        });
    shared.problems().set(Reason::CredentialExpiring, soon);
}

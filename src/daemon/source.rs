//! Starts the threads that read objects.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use control::watch::Reconnects;
use control::{Fatal, timers};
use model::objects::Kind;
use model::settings::Settings;
use model::source::{Cause, Restarts, Update, Versions};
use tokio::sync::mpsc::{self, Receiver};

use super::Error;
use crate::api::client::Client;
use crate::api::kubeconfig::Location;
use crate::api::snapshot::{Part, Snapshot};
use crate::api::watch::{self, Watcher};
use crate::api::{credentials, file};
use crate::host::addresses::{self, Monitor};
use crate::host::sys;
use crate::{clock, threads};

pub const CHANNEL_LENGTH: usize = 128;
const READ_CREDENTIAL_EVERY: Duration = Duration::from_secs(3);

/// Returns the channel of updates, and the API client unless the objects come from a file.
pub fn start(settings: &Settings) -> Result<(Receiver<Update>, Option<Client>), Error> {
    let (sender, updates) = mpsc::channel(CHANNEL_LENGTH);
    // Sending fails only while the process exits.
    let send = move |update| drop(sender.blocking_send(update));
    let name = settings.node_name.clone();
    if let Some(path) = settings.from_file.clone() {
        threads::spawn("file", move || file::follow(&path, &name, send))?;
        return Ok((updates, None));
    }

    let client = Client::new(Location::of(settings));
    match client.check() {
        Ok(access) => log::info!("watching the API server at {}", access.server),
        Err(failure) if failure.cause == Cause::NoKubeconfig => {}
        Err(failure) => return Err(Fatal::BadSource(failure).into()),
    }
    if !sys::has_randomness() {
        log::warn!("the kernel has not gathered enough entropy for TLS yet; waiting for it");
    }
    let restarts = Restarts::default();
    let saved = Arc::new(LazyLock::new({
        let (client, settings) = (client.clone(), settings.clone());
        move || saved_versions(&client, &settings).unwrap_or_default()
    }));
    for kind in Kind::WATCHED {
        let (mut watcher, saved) =
            (Watcher::new(&client, kind, &name, send.clone()), saved.clone());
        watcher.saved_version = Box::new(move || saved[kind as usize]);
        let (client, reconnects) = (client.clone(), Reconnects::new(restarts.clone()));
        threads::spawn(&kind.to_string(), move || keep_current(watcher, reconnects, &client))?;
    }
    if settings.prefers_native {
        let (client, send) = (client.clone(), send.clone());
        threads::spawn("servicecidrs", move || keep_listing_service_cidrs(&client, send))?;
    }
    let reader = client.clone();
    threads::spawn("credential", move || follow_expiry(&reader, send))?;
    Ok((updates, Some(client)))
}

/// A lagging cache of the API server must not take the rules back behind the snapshot.
fn saved_versions(client: &Client, settings: &Settings) -> Option<Versions> {
    let (dir, access) = (settings.state_dir.as_ref()?, client.check().ok()?);
    Some(Snapshot::load_for(dir, Some(&access), settings, Part::Memos).ok()??.header.versions)
}

/// Each list has a connection of its own, so none is kept open in between. A failure is no problem to
/// report, since a server before 1.33 has no such resource.
fn keep_listing_service_cidrs(client: &Client, send: impl Fn(Update)) -> ! {
    let mut wait = timers::SERVICE_CIDRS_FIRST_RETRY;
    loop {
        if let Err(failure) = Watcher::new(client, Kind::ServiceCidr, "", &send).list(false) {
            log::debug!("{failure}");
        } else {
            wait = timers::SERVICE_CIDRS_EVERY;
        }
        std::thread::sleep(wait);
        wait = (wait * 2).min(timers::SERVICE_CIDRS_EVERY);
    }
}

/// Reports each change of the credential's expiry. The watches would notice it only minutes later,
/// when they make their next request.
fn follow_expiry(client: &Client, send: impl Fn(Update)) -> ! {
    let mut reported = None;
    loop {
        let expiry = client.files().map_or(reported, |it| credentials::expiry(&it.credential));
        if std::mem::replace(&mut reported, expiry) != expiry {
            send(Update::CredentialExpiry(expiry));
        }
        std::thread::sleep(READ_CREDENTIAL_EVERY);
    }
}

fn keep_current(
    mut watcher: Watcher<impl FnMut(Update)>,
    mut reconnects: Reconnects,
    client: &Client,
) -> ! {
    loop {
        // The credential files are noted before the request, so that no change during it is missed.
        let (began, files) = (Instant::now(), client.files());
        let (request, restarts) = reconnects.begin();
        let outcome = watcher.perform(request, restarts);
        let is_cut_off = outcome.as_ref().is_err_and(|it| it.cause == Cause::Unreachable);
        let wait = reconnects.step(began, Instant::now(), outcome, watch::random());
        if !wait.is_zero() {
            sleep_until_change(wait, is_cut_off, || client.files() != files);
        }
    }
}

/// Sleeps for `wait`, or until something changes that may have been the cause of a failure.
fn sleep_until_change(wait: Duration, is_cut_off: bool, have_files_changed: impl Fn() -> bool) {
    let (began, time, mut monitor) = (Instant::now(), clock::now(), Monitor::open().ok());
    // Pods' links and routes change often. They end the wait only if the server is unreachable.
    let uplink = || addresses::read().map(|host| (host.addresses, host.uplinks)).ok();
    let before = (!is_cut_off).then(uplink);
    while let Some(left) = wait.checked_sub(began.elapsed()) {
        std::thread::sleep(left.min(Duration::from_millis(250)));
        let has_new_route = monitor.as_mut().is_some_and(Monitor::saw_change)
            && before.as_ref().is_none_or(|before| *before != uplink());
        let is_clock_set = (clock::now() - time - began.elapsed().as_secs_f64()).abs() > 5.0;
        if has_new_route || is_clock_set || have_files_changed() {
            return;
        }
    }
}

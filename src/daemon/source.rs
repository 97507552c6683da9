//! Starts the threads that read objects.

use std::time::{Duration, Instant};

use tokio::sync::mpsc::{self, Receiver};

use super::Error;
use crate::api::client::Client;
use crate::api::kubeconfig::Location;
use crate::api::watch::{self, Watcher};
use crate::api::{Cause, Kind, Update, file};
use crate::config::Settings;
use crate::control::watch::Reconnects;
use crate::host::addresses::Monitor;
use crate::host::sys;
use crate::{clock, threads};

pub const CHANNEL_LENGTH: usize = 128;

/// Returns what they send, and the client, unless the objects come from a file.
pub fn start(settings: &Settings) -> Result<(Receiver<Update>, Option<Client>), Error> {
    let (sender, updates) = mpsc::channel(CHANNEL_LENGTH);
    // The receiver goes only when the process does.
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
        Err(failure) => return Err(Error::BadSource(failure)),
    }
    if !sys::has_randomness() {
        log::warn!("the kernel has not gathered enough entropy for TLS yet; waiting for it");
    }
    for kind in Kind::ALL {
        let watcher = Watcher::new(client.clone(), kind, &name, send.clone());
        let client = client.clone();
        threads::spawn(&kind.to_string(), move || keep_current(watcher, &client))?;
    }
    Ok((updates, Some(client)))
}

fn keep_current(mut watcher: Watcher<impl FnMut(Update)>, client: &Client) -> ! {
    let mut reconnects = Reconnects::default();
    loop {
        // From before the request, so that no change during it is missed.
        let (began, files) = (Instant::now(), client.files());
        let outcome = watcher.perform(reconnects.request());
        let is_cut_off = outcome.as_ref().is_err_and(|it| it.cause == Cause::Unreachable);
        let wait = reconnects.step(began, Instant::now(), outcome, watch::random());
        match is_cut_off {
            true => wait_for_a_route(wait),
            false => wait_for_files_or_clock(wait, || client.files() != files),
        }
    }
}

/// Sleeps for `wait`, unless `has_changed`, which is asked at each `interval`, says so before.
fn sleep_unless(wait: Duration, interval: Duration, mut has_changed: impl FnMut() -> bool) {
    let end = Instant::now() + wait;
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        std::thread::sleep(left.min(interval));
        if has_changed() {
            return;
        }
    }
}

fn wait_for_a_route(wait: Duration) {
    let mut monitor = Monitor::open().ok();
    sleep_unless(wait, Duration::from_millis(200), || {
        monitor.as_mut().is_some_and(Monitor::saw_change)
    });
}

/// A clock that is set makes certificates valid.
fn wait_for_files_or_clock(wait: Duration, have_files_changed: impl Fn() -> bool) {
    let (began, time) = (Instant::now(), clock::now());
    let is_clock_set = || (clock::now() - time - began.elapsed().as_secs_f64()).abs() > 5.0;
    sleep_unless(wait, Duration::from_millis(500), || is_clock_set() || have_files_changed());
}

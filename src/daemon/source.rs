//! Starts the threads that read objects.

use std::time::Instant;

use tokio::sync::mpsc::{self, Receiver};

use super::Error;
use crate::api::client::Client;
use crate::api::kubeconfig::Location;
use crate::api::watch::{self, Watcher};
use crate::api::{Cause, Kind, Update, file};
use crate::config::Settings;
use crate::control::watch::Reconnects;
use crate::host::sys;
use crate::threads;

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
        threads::spawn(&kind.to_string(), move || keep_current(watcher))?;
    }
    Ok((updates, Some(client)))
}

fn keep_current(mut watcher: Watcher<impl FnMut(Update)>) -> ! {
    let mut reconnects = Reconnects::default();
    loop {
        let began = Instant::now();
        let outcome = watcher.perform(reconnects.request());
        std::thread::sleep(reconnects.step(began, Instant::now(), outcome, watch::random()));
    }
}

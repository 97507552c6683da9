//! Follows the `--config` file, on a thread of its own.

use std::path::PathBuf;
use std::time::Duration;

use model::source::Cause;
use tokio::sync::mpsc::{self, Receiver};

use crate::api::client::Client;
use crate::api::file::{self, FileStamp};
use crate::api::kubeconfig::Location;
use crate::config::{self, Config, Values};
use crate::threads;

/// A changed file is checked once it has stayed the same for this long.
const POLL_EVERY: Duration = Duration::from_secs(1);

/// Holds the file's path if its settings have changed, and a restart with them would succeed.
pub type ConfigCheck = Result<Option<PathBuf>, String>;

/// Starts watching the config file. `flags` are those of the command line.
pub fn follow(flags: Values, settings: &Config) -> std::io::Result<Receiver<ConfigCheck>> {
    let (sender, checks) = mpsc::channel(1);
    // A pipe, as from `<(...)`, cannot be read twice.
    let Some(path) = flags.path("config").filter(|path| path.is_file()) else {
        return Ok(checks);
    };
    let in_effect = settings.values.clone();
    threads::spawn("config", move || {
        let (mut last_seen, mut is_unchecked) = (FileStamp::of(&path), true);
        loop {
            std::thread::sleep(POLL_EVERY);
            let seen = FileStamp::of(&path);
            if seen != last_seen {
                (last_seen, is_unchecked) = (seen, true);
            } else if std::mem::take(&mut is_unchecked) {
                let check = differs_usably(&flags, &in_effect).map(|is| is.then(|| path.clone()));
                let _process_is_ending = sender.blocking_send(check);
            }
        }
    })?;
    Ok(checks)
}

fn differs_usably(flags: &Values, in_effect: &Values) -> Result<bool, String> {
    let (settings, _) = config::load(flags).map_err(|error| error.to_string())?;
    if settings.values == *in_effect {
        return Ok(false);
    }
    let source = match &settings.from_file {
        Some(path) => file::read(path, &settings.node_name).map(drop),
        None => Client::new(Location::of(&settings)).check().map(drop),
    };
    match source {
        Err(failure) if failure.cause != Cause::NoKubeconfig => Err(failure.message),
        _ => Ok(true),
    }
}

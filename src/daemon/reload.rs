//! Follows the `--config` file.

use std::path::PathBuf;

use super::Shared;
use crate::api::Cause;
use crate::api::client::Client;
use crate::api::file::{self, Stamp};
use crate::api::kubeconfig::Location;
use crate::config::{self, Values};
use crate::status::problems::Reason;

pub struct ConfigFile {
    path: PathBuf,
    flags: Values,
    last_seen: Stamp,
    /// Set when the file has changed, and cleared once it has then rested for a tick.
    unjudged: bool,
}

impl ConfigFile {
    pub fn new(flags: Values) -> Option<ConfigFile> {
        // A pipe, as from `<(...)`, cannot be read twice.
        let path = flags.path("config").filter(|path| path.is_file())?;
        Some(ConfigFile { last_seen: Stamp::of(&path), path, flags, unjudged: true })
    }

    /// Whether the file now holds other settings, with which a fresh start would succeed.
    pub fn has_usable_change(&mut self, shared: &Shared) -> bool {
        let seen = Stamp::of(&self.path);
        if seen != self.last_seen {
            (self.last_seen, self.unjudged) = (seen, true);
            return false;
        }
        if !std::mem::take(&mut self.unjudged) {
            return false;
        }
        let verdict = config::load(&self.flags).map_err(|error| error.to_string()).and_then(
            |(settings, _)| {
                let differs = settings.values != shared.settings.values;
                let source = differs.then(|| match &settings.from_file {
                    Some(path) => file::read(path, &settings.node_name).map(drop),
                    None => Client::new(Location::of(&settings)).check().map(drop),
                });
                match source {
                    Some(Err(failure)) if failure.cause != Cause::NoKubeconfig => {
                        Err(failure.message)
                    }
                    _ => Ok(differs),
                }
            },
        );
        let rejection =
            verdict.as_ref().err().map(|cause| format!("ignoring the changed config: {cause}"));
        shared
            .problems()
            .set(Reason::ConfigRejected, rejection.map(|text| ("the config file".into(), text)));
        if verdict == Ok(true) {
            log::info!("{} has changed; starting afresh with it", self.path.display());
        }
        verdict == Ok(true)
    }
}

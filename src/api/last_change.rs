//! Detects that the API server was restored from a backup while it was unreachable.
//!
//! After a restore, the server uses the same resourceVersions again for other changes. A resumed
//! watch would then succeed, and silently miss those changes.

use super::resource::escape;
use super::wire::metadata_field;

/// The latest change that the proxy has seen. A server that has this change also has all earlier
/// ones.
pub struct LastChange {
    namespace: String,
    name: String,
    version: u64,
    was_deleted: bool,
}

fn version_of(object: &[u8]) -> Option<u64> {
    metadata_field(object, "resourceVersion").parse().ok()
}

impl LastChange {
    /// Records `object` in `latest`, if its resourceVersion is higher than the recorded one.
    pub fn record(latest: &mut Option<LastChange>, object: &[u8], was_deleted: bool) {
        let is_later = |version: &u64| latest.as_ref().is_none_or(|known| *version > known.version);
        if let Some(version) = version_of(object).filter(is_later) {
            let [namespace, name] =
                ["namespace", "name"].map(|field| metadata_field(object, field));
            *latest = Some(LastChange { namespace, name, version, was_deleted });
        }
    }

    /// A field selector for the object that changed last. If there is none, the selector matches
    /// next to nothing.
    pub fn selector(last_change: Option<&LastChange>) -> String {
        escape(&match last_change {
            Some(LastChange { namespace, name, .. }) if !namespace.is_empty() => {
                format!("metadata.name={name},metadata.namespace={namespace}")
            }
            Some(last_change) => format!("metadata.name={}", last_change.name),
            None => "metadata.name=none".into(),
        })
    }

    /// The resourceVersion of `object`, if it is the object that changed last.
    pub fn version_in(&self, object: &[u8]) -> Option<u64> {
        version_of(object).filter(|_| metadata_field(object, "name") == self.name)
    }

    /// Whether the server still has this change. `found` is the server's resourceVersion of the
    /// object. If the object has changed again, that version proves nothing, and the server is
    /// trusted only if it has not been restarted.
    pub fn is_confirmed(&self, found: Option<u64>, has_kept_running: bool) -> bool {
        match found {
            Some(version) if version <= self.version => version == self.version,
            Some(_) => has_kept_running,
            None => self.was_deleted && has_kept_running,
        }
    }
}

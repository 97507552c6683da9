//! Tells a server that has merely been out of reach from one whose data has been restored from a
//! backup. A watch would go on in silence on the second, from a version that now means another time.

use super::resource::escape;
use super::wire::metadata_field;

/// The latest change that we know of. A server that has it has all that came before.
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
    /// Makes `object` the last_change, if it is later than the present one.
    pub fn record(latest: &mut Option<LastChange>, object: &[u8], was_deleted: bool) {
        let is_later = |version: &u64| latest.as_ref().is_none_or(|known| *version > known.version);
        if let Some(version) = version_of(object).filter(is_later) {
            let [namespace, name] =
                ["namespace", "name"].map(|field| metadata_field(object, field));
            *latest = Some(LastChange { namespace, name, version, was_deleted });
        }
    }

    /// A field selector for its object or, without a last_change, for next to nothing.
    pub fn selector(last_change: Option<&LastChange>) -> String {
        escape(&match last_change {
            Some(LastChange { namespace, name, .. }) if !namespace.is_empty() => {
                format!("metadata.name={name},metadata.namespace={namespace}")
            }
            Some(last_change) => format!("metadata.name={}", last_change.name),
            None => "metadata.name=none".into(),
        })
    }

    /// The version of `object`, if it is the last_change's.
    pub fn version_in(&self, object: &[u8]) -> Option<u64> {
        version_of(object).filter(|_| metadata_field(object, "name") == self.name)
    }

    /// `found` is the version that the server has of its object. If that object has changed since,
    /// it proves nothing, and only a server that has been running all along is trusted.
    pub fn is_confirmed(&self, found: Option<u64>, has_kept_running: bool) -> bool {
        match found {
            Some(version) if version <= self.version => version == self.version,
            Some(_) => has_kept_running,
            None => self.was_deleted && has_kept_running,
        }
    }
}

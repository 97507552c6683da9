//! What the API server or a file reports, and what is asked of the server.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use crate::objects::{Kind, Name, Object};

/// What a source tells its consumer.
#[derive(Debug, PartialEq)]
pub enum Update {
    /// Starts a list, and discards an unfinished one of the same kind.
    ListBegins(Kind),
    /// One object of a list. It must not take effect before the list ends.
    Listed(Item),
    /// The objects of this kind are now exactly those listed.
    ListEnds(Kind),
    Changed(Item),
    Deleted(Kind, Name),
    /// The watch of this kind is open, or a poll has stood in for it, so its objects are current.
    Watching(Kind),
    /// The watch of this kind is lost, and changes may have been missed for this long.
    Stale(Kind, Duration),
    Failed(Kind, Failure),
    /// When the kubeconfig's credential expires, in seconds since 1970.
    CredentialExpiry(Option<f64>),
}

/// One object as it was read.
#[derive(Clone, Debug, PartialEq)]
pub struct Item {
    pub kind: Kind,
    pub name: Name,
    pub content: Content,
    /// Says which part of the object was skipped, or why the object is unreadable.
    pub warning: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Object(Object),
    /// The object needs no rules, as with a headless Service.
    Ignored,
    /// The object is one that an API server would not accept. Its previous version, if there is one, stays in use.
    Unreadable,
}

/// Why a source could not be read. The message names the server or file, and never a secret.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub cause: Cause,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    /// The kubeconfig does not exist yet.
    NoKubeconfig,
    /// The kubeconfig, a file that it names, or the `--from-file` input is unusable.
    BadFile,
    /// There is no connection, or it has died.
    Unreachable,
    /// A request was sent, and no reply began.
    Unanswered,
    /// The server's certificate does not verify.
    Untrusted,
    /// By this node's clock, the server's certificate is not valid yet, or no longer.
    OutOfDate,
    /// The server refuses our credentials.
    Refused,
    /// The server denies a permission. It also does so while it starts and loads its roles.
    Forbidden,
    /// The server answered with this error code, and perhaps a `Retry-After` in seconds.
    Status(u16, Option<u16>),
    /// A list broke off midway.
    Truncated,
    BadReply,
}

/// [`Cause::Forbidden`] must last this long before a role is taken to be missing.
pub const ROLES_LOAD_WITHIN: Duration = Duration::from_secs(10);
pub const ROLE_FIX: &str = "bind this user to the role system:node-proxier";
/// A watch that lasted this long was healthy, whatever ended it.
pub const HEALTHY_WATCH: Duration = Duration::from_secs(1);
/// A connection is given up once nothing has come back over it for this long.
pub const DEAD_PATH_WITHIN: Duration = Duration::from_secs(28);

impl Cause {
    pub fn is_refusal(self) -> bool {
        matches!(self, Cause::Refused | Cause::Forbidden)
    }

    pub fn because(self, message: impl ToString) -> Failure {
        Failure { cause: self, message: message.to_string() }
    }
}

/// The resource version that the objects of each watched [`Kind`] have reached, or 0.
pub type Versions = [u64; 3];

#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    List,
    /// A list in pages, for a link that is too slow to carry it within the server's time limit.
    ListInPages,
    /// Watch from this resource version, unless the server is less certain than this to be the one
    /// that gave it. The version is empty if the list had none.
    Watch(String, Server),
}

/// How the server that answers compares with the one that answered before, from worst to best.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Server {
    /// It is another process: the server has restarted, or a balancer has picked another.
    Other,
    /// The connection is new, and there is no way to tell.
    Unknown,
    #[default]
    Same,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// We have every change up to this resource version, and a watch can resume from it.
    At(String),
    /// The peer closed the connection after this resource version, and after this long a silence.
    Closed(String, Duration),
    /// The connection died, stalled or was reset after this resource version.
    Broken(String),
    /// The server cannot resume from our resource version, so we must list again.
    Expired,
    /// The server may have restarted. If its etcd was restored, it uses the same resource versions
    /// for other changes, and a resumed watch would miss them in silence.
    Restarted,
    /// The Node cannot be listed, and was read by its name instead.
    Polled,
}

/// Tells all watchers when one of them suspects that the server has restarted. Each has a clone.
#[derive(Clone, Default)]
pub struct Restarts {
    suspected: Arc<AtomicU32>,
    /// How many were suspected when this watcher's last list began.
    listed_after: u32,
}

impl Restarts {
    /// Several watchers that suspect the same restart count it once.
    pub fn suspect(&self) {
        self.suspected.fetch_max(self.listed_after + 1, Ordering::Relaxed);
    }

    /// Whether a restart has been suspected since this watcher's last list began.
    pub fn is_unlisted(&self) -> bool {
        self.suspected.load(Ordering::Relaxed) != self.listed_after
    }

    pub fn list_begins(&mut self) {
        self.listed_after = self.suspected.load(Ordering::Relaxed);
    }
}

//! What the API server or a file reports, and what is asked of the server.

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
    /// The watch of this kind is open, so its objects are current.
    Watching(Kind),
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
    Unreachable,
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
pub const ROLES_LOAD_WITHIN: std::time::Duration = std::time::Duration::from_secs(10);
pub const ROLE_FIX: &str = "bind this user to the role system:node-proxier";

impl Cause {
    pub fn is_refusal(self) -> bool {
        matches!(self, Cause::Refused | Cause::Forbidden)
    }

    pub fn because(self, message: impl ToString) -> Failure {
        Failure { cause: self, message: message.to_string() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    List,
    /// Watch from this resource version.
    Watch(String),
    /// After a failure, check that the server has not lost anything up to this resource version.
    Verify(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// We have every change up to this resource version, and a watch can resume from it.
    At(String),
    /// The connection broke after this resource version.
    Broken(String),
    /// The server cannot resume from our resource version, so we must list again.
    Expired,
}

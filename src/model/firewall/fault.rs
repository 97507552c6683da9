//! Why a data plane could not do something. Every fault is treated as temporary. Even a
//! [`Rejection`] proves a rule wrong only if a known-good rule is accepted just after it.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use super::Tables;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Fault {
    #[error("another program holds the xtables lock (/run/xtables.lock); waiting for it")]
    Locked,
    #[error("cannot take the xtables lock: {0}")]
    CannotLock(String),
    #[error(
        "no permission to change the firewall; run as root, with CAP_NET_ADMIN and CAP_NET_RAW"
    )]
    NoPermission,
    #[error("the iptables tools for {0} are not installed")]
    NoTool(Tables),
    #[error("cannot run {}: {cause}", program.display())]
    CannotRun { program: PathBuf, cause: String },
    #[error("{} hung for {after:.0?} and was killed", program.display())]
    Hung { program: PathBuf, after: Duration },
    /// The program was killed by someone else, or ran out of memory or file descriptors.
    #[error("{} could not finish: {said}", program.display())]
    Aborted { program: PathBuf, said: String },
    /// The program crashed, or printed an error that we do not recognise.
    #[error("{} failed: {said}", program.display())]
    Failed { program: PathBuf, said: String },
    #[error("cannot talk to nf_tables: {0}")]
    Netlink(String),
    #[error("cannot read the legacy tables: {0}")]
    CannotRead(String),
    #[error("kube-proxy has written to the table")]
    OtherProxy,
    #[error("cannot replace a legacy table: {0}")]
    CannotWrite(String),
    #[error("{0}")]
    Rejected(Rejection),
    #[error("the kernel currently rejects even the simplest rule: {0}")]
    RejectsEverything(Rejection),
}

impl Fault {
    /// Whether the cause is a passing condition or our privileges, and not the backend itself.
    pub fn is_unrelated_to_backend(&self) -> bool {
        use Fault::*;
        matches!(self, Locked | NoPermission | Hung { .. } | Aborted { .. } | RejectsEverything(_))
    }
}

/// Converts the error of a netlink socket.
impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Fault {
        match error.kind() {
            io::ErrorKind::PermissionDenied => Fault::NoPermission,
            _ => Fault::Netlink(error.to_string()),
        }
    }
}

/// The tool or the kernel rejected some rules.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rejection {
    pub said: String,
    /// A description of the line that the error message named.
    pub place: Option<String>,
}

impl std::fmt::Display for Rejection {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.said)?;
        self.place.as_ref().map_or(Ok(()), |place| write!(f, " ({place})"))
    }
}

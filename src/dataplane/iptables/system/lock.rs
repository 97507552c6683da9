//! The xtables lock, for versions of `iptables-restore` (before 1.6.2) that do not take it.

use std::fs::{File, TryLockError};
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::time::{Duration, Instant};

/// iptables 1.6 locks a file, and 1.4 an abstract socket. A container may bring either.
pub struct XtablesLock {
    _file: File,
    _socket: UnixListener,
}

/// `None` if it is still held after `patience`.
pub async fn acquire(patience: Duration) -> io::Result<Option<XtablesLock>> {
    let path = std::env::var_os("XTABLES_LOCKFILE").unwrap_or("/run/xtables.lock".into());
    let started = Instant::now();
    while started.elapsed() < patience {
        let file = File::options().append(true).create(true).mode(0o600).open(&path)?;
        match file.try_lock() {
            Ok(()) => match UnixListener::bind_addr(&SocketAddr::from_abstract_name("xtables")?) {
                Ok(socket) => return Ok(Some(XtablesLock { _file: file, _socket: socket })),
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => drop(file),
                Err(error) => return Err(error),
            },
            Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Error(error)) => return Err(error),
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(None)
}

//! The xtables lock, which keeps two programs from replacing a legacy table at the same time.

use std::fs::{File, TryLockError};
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::time::{Duration, Instant};

use model::firewall::Fault;
use tokio::sync::{Mutex, MutexGuard};

/// How long one attempt waits for another program to release the lock. Control then tries again.
pub const WAIT: Duration = Duration::from_secs(2);

/// Queues this process's own users of the lock, so that a held lock always means another program.
/// Otherwise one IP family would time out during the other's long restore, and plan all its rules
/// anew for each retry. On a slow core that starves the restore that it waits for.
pub async fn our_turn() -> MutexGuard<'static, ()> {
    static QUEUE: Mutex<()> = Mutex::const_new(());
    QUEUE.lock().await
}

/// iptables 1.6 locks a file, and 1.4 an abstract socket. A container may bring either.
pub struct XtablesLock {
    _file: File,
    _socket: UnixListener,
    _turn: MutexGuard<'static, ()>,
}

/// Takes the lock for a write that no iptables tool takes it for.
pub async fn acquire() -> Result<XtablesLock, Fault> {
    let (_turn, started) = (our_turn().await, Instant::now());
    loop {
        match try_acquire() {
            Ok(Some((_file, _socket))) => return Ok(XtablesLock { _file, _socket, _turn }),
            Ok(None) if started.elapsed() >= WAIT => return Err(Fault::Locked),
            Ok(None) => tokio::time::sleep(Duration::from_millis(50)).await,
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                return Err(Fault::NoPermission);
            }
            Err(error) => return Err(Fault::CannotLock(error.to_string())),
        }
    }
}

/// `None` if another program holds the file or the socket.
fn try_acquire() -> io::Result<Option<(File, UnixListener)>> {
    let path = std::env::var_os("XTABLES_LOCKFILE").unwrap_or("/run/xtables.lock".into());
    let file = File::options().append(true).create(true).mode(0o600).open(&path)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => return Ok(None),
        Err(TryLockError::Error(error)) => return Err(error),
    }
    match UnixListener::bind_addr(&SocketAddr::from_abstract_name("xtables")?) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
        socket => Ok(Some((file, socket?))),
    }
}

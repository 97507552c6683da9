//! The xtables lock, which keeps two programs from replacing a legacy table at the same time.

use std::fs::File;
use std::io::{self, ErrorKind};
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
pub async fn wait_in_queue() -> MutexGuard<'static, ()> {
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
    let (_turn, started) = (wait_in_queue().await, Instant::now());
    loop {
        let error = match try_acquire() {
            Ok((_file, _socket)) => return Ok(XtablesLock { _file, _socket, _turn }),
            Err(error) => error,
        };
        // These errors mean that another program holds the file or the socket.
        let is_held = matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::AddrInUse);
        match error.kind() {
            ErrorKind::PermissionDenied => return Err(Fault::NoPermission),
            _ if !is_held => return Err(Fault::CannotLock(error.to_string())),
            _ if started.elapsed() >= WAIT => return Err(Fault::Locked),
            _ => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

fn try_acquire() -> io::Result<(File, UnixListener)> {
    let path = std::env::var_os("XTABLES_LOCKFILE").unwrap_or("/run/xtables.lock".into());
    let file = File::options().append(true).create(true).mode(0o600).open(&path)?;
    file.try_lock()?;
    Ok((file, UnixListener::bind_addr(&SocketAddr::from_abstract_name("xtables")?)?))
}

//! State that all connections to the API server share.
//!
//! TCP keepalives are most of an idle node's traffic, so only the primary connection sends them
//! often. When it dies, the other connections are closed too.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};

/// After this long without data, a connection sends a keepalive each second, and is closed if none
/// is answered within [`KEEPALIVE_TIMEOUT`]. The secondary connections send theirs only to keep
/// their entries in NAT routers alive.
const PRIMARY_KEEPALIVE_AFTER: Duration = Duration::from_secs(14);
const SECONDARY_KEEPALIVE_AFTER: Duration = Duration::from_secs(200);
const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Primary,
    Secondary,
}

#[derive(Clone, Default)]
pub struct Link {
    sockets: Arc<Mutex<Vec<Weak<TcpStream>>>>,
    full_handshakes: Arc<AtomicU32>,
}

impl Link {
    pub fn register(&self, socket: &Arc<TcpStream>, role: Role) -> io::Result<()> {
        let silence =
            if role == Role::Primary { PRIMARY_KEEPALIVE_AFTER } else { SECONDARY_KEEPALIVE_AFTER };
        let keepalive =
            TcpKeepalive::new().with_time(silence).with_interval(Duration::from_secs(1));
        SockRef::from(&**socket).set_tcp_keepalive(&keepalive)?;
        SockRef::from(&**socket).set_tcp_user_timeout(Some(silence + KEEPALIVE_TIMEOUT))?;
        let mut sockets = self.sockets.lock().unwrap_or_else(PoisonError::into_inner);
        sockets.retain(|socket| socket.strong_count() > 0);
        sockets.push(Arc::downgrade(socket));
        Ok(())
    }

    /// How many TLS handshakes were not resumptions. A server resumes only the sessions of its own
    /// process, so it has not been restarted while this number stays the same.
    pub fn full_handshakes(&self) -> u32 {
        self.full_handshakes.load(Ordering::Relaxed)
    }

    pub fn count_handshake(&self, was_resumed: bool) {
        self.full_handshakes.fetch_add(u32::from(!was_resumed), Ordering::Relaxed);
    }

    /// Ends every connection, so that each watcher notices and connects again.
    pub fn close_all(&self) {
        let sockets =
            std::mem::take(&mut *self.sockets.lock().unwrap_or_else(PoisonError::into_inner));
        for socket in sockets.iter().filter_map(Weak::upgrade) {
            // Close with a reset, so that the kernel does not go on retransmitting over a dead
            // link.
            let _ = SockRef::from(&*socket).set_linger(Some(Duration::ZERO));
            let _already_gone = socket.shutdown(Shutdown::Read);
        }
    }
}

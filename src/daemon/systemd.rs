//! systemd's notify protocol: readiness, a status line, and the watchdog.

use std::convert::Infallible;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};

use crate::logging::printable;
use crate::status::Shared;

/// Sends the status and watchdog pings. It runs in the event loop's task, so the pings stop if that
/// loop blocks. A loop that only waits is healthy, since each wait has a deadline.
pub async fn keep_informed(shared: &Shared) -> Infallible {
    let Some((socket, address)) = connect() else { return std::future::pending().await };
    let watchdog = std::env::var("WATCHDOG_USEC").ok().and_then(|micros| micros.parse().ok());
    let feed_every = watchdog.map_or(Duration::MAX, |micros| Duration::from_micros(micros) / 3);
    let pause = feed_every.clamp(Duration::from_millis(50), Duration::from_secs(1));
    while shared.status().control.is_checking_source() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let (mut told, mut fed) = (String::new(), Instant::now());
    loop {
        let summary = printable(&shared.status().summary());
        if summary != told || fed.elapsed() + pause > feed_every {
            // We report ready at once, because a boot must not wait for an API server that may be
            // down.
            let message = format!("READY=1\nWATCHDOG=1\nSTATUS={summary}\n");
            if socket.send_to_addr(message.as_bytes(), &address).is_ok() {
                (told, fed) = (summary, Instant::now());
            }
        }
        tokio::time::sleep(pause).await;
    }
}

fn connect() -> Option<(UnixDatagram, SocketAddr)> {
    let name = std::env::var("NOTIFY_SOCKET").ok()?;
    let address = match name.strip_prefix('@') {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(name),
    };
    let socket = UnixDatagram::unbound().ok()?;
    socket.set_nonblocking(true).ok()?;
    Some((socket, address.ok()?))
}

//! Probes an endpoint by TCP, without ever completing a handshake: servers such as MySQL count aborted
//! connections, and ban the client that makes them.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use model::failover::{NextHop, Reply, Round, RoundResult};
use socket2::{Domain, Socket, Type};
use tokio::time::{Instant, sleep_until, timeout_at};

/// tcpmux, which nothing listens on.
const CLOSED_PORT: u16 = 1;

type Attempt = Pin<Box<dyn Future<Output = io::Result<(Reply, Duration)>> + Send>>;

/// Fails if this node cannot send the probes, which says nothing about the endpoint. It takes no file
/// descriptor above `last_descriptor`.
pub async fn run(
    round: Round,
    next_hop: NextHop,
    last_descriptor: usize,
) -> io::Result<RoundResult> {
    let Round { to, tries, window, wants_accept } = round;
    let mut best = RoundResult { reply: Reply::NoRoute, round_trip: Duration::ZERO, next_hop };
    if next_hop == NextHop::default() {
        return Ok(best);
    }
    let (began, mut attempts) = (Instant::now(), Vec::<Attempt>::new());
    for index in 0..tries {
        let at = began + window * index / 6;
        attempts.push(Box::pin(attempt(to, at, false, last_descriptor)));
        if index > 0 && to.port() != CLOSED_PORT {
            let closed = SocketAddr::new(to.ip(), CLOSED_PORT);
            attempts.push(Box::pin(attempt(closed, at, true, last_descriptor)));
        }
    }
    best.reply = Reply::Silence;
    // A round that finds no life lasts its whole window, so that a client's flow can still show some.
    while let Ok(outcome) = timeout_at(began + window, first_of(&mut attempts)).await {
        let (reply, round_trip) = outcome?;
        if reply > best.reply {
            best = RoundResult { reply, round_trip, next_hop };
        }
        if reply == Reply::Accepted || (reply == Reply::Reset && !wants_accept) {
            break;
        }
    }
    Ok(best)
}

async fn first_of(attempts: &mut Vec<Attempt>) -> io::Result<(Reply, Duration)> {
    poll_fn(|context| {
        for index in 0..attempts.len() {
            if let Poll::Ready(outcome) = attempts[index].as_mut().poll(context) {
                drop(attempts.remove(index));
                return Poll::Ready(outcome);
            }
        }
        Poll::Pending
    })
    .await
}

async fn attempt(
    to: SocketAddr,
    at: Instant,
    is_closed_port: bool,
    last_descriptor: usize,
) -> io::Result<(Reply, Duration)> {
    sleep_until(at).await;
    let socket = Socket::new(Domain::for_address(to), Type::STREAM.nonblocking(), None)?;
    if socket.as_raw_fd() as usize > last_descriptor {
        return Err(io::Error::from_raw_os_error(libc::EMFILE));
    }
    // The kernel then holds the handshake's last ACK back for 200 ms, and our close sends a reset first.
    socket.set_tcp_quickack(false)?;
    socket.set_linger(Some(Duration::ZERO))?;
    let sent = Instant::now();
    let outcome = tokio::net::TcpSocket::from_std_stream(socket.into()).connect(to).await.map(drop);
    let reply = match outcome.as_ref().map_err(io::Error::raw_os_error) {
        Ok(()) | Err(Some(libc::ECONNREFUSED)) if is_closed_port => Reply::Busy,
        Ok(()) => Reply::Accepted,
        Err(Some(libc::ECONNREFUSED)) => Reply::Reset,
        Err(Some(libc::EADDRNOTAVAIL | libc::ENOBUFS | libc::ENOMEM) | None) => {
            return outcome.map(|()| (Reply::Silence, Duration::ZERO));
        }
        Err(_) => Reply::Unreachable,
    };
    Ok((reply, sent.elapsed()))
}

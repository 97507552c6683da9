//! Opens a TCP connection, over a link that may be very slow or may come back at any moment.
//!
//! One attempt cannot suit both, because the kernel repeats its SYN less and less often. So the
//! first attempt at each address stays open to the end, and short ones are made beside it.

use std::collections::VecDeque;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{Domain, Socket, Type};

/// client-go waits this long too.
const TIMEOUT: Duration = Duration::from_secs(30);
/// A short attempt ends before its SYN would be repeated, and is followed by a pause.
const SHORT_ATTEMPT: Timespec = Timespec { tv_sec: 0, tv_nsec: 900_000_000 };
const PAUSE: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };

type Attempt = (SocketAddr, Socket);
type Finished = (SocketAddr, io::Result<Socket>);

pub fn connect(addresses: impl IntoIterator<Item = SocketAddr>) -> io::Result<TcpStream> {
    let (began, mut queue) = (Instant::now(), VecDeque::from_iter(addresses));
    let mut attempts = Vec::new();
    let mut last_error = io::Error::other("the host name resolves to no address");
    while let Some(&next) = queue.front() {
        if began.elapsed() >= TIMEOUT {
            return Err(io::Error::from_raw_os_error(libc::ETIMEDOUT));
        }
        queue.rotate_left(1);
        match try_once(next, &mut attempts) {
            None => {}
            Some((_, Ok(socket))) => return socket.set_nonblocking(false).map(|()| socket.into()),
            Some((failed, Err(error))) => {
                queue.retain(|address| *address != failed);
                attempts.retain(|(address, _)| *address != failed);
                last_error = error;
            }
        }
    }
    Err(last_error)
}

/// Adds an attempt at `address`, and waits a while for any attempt to finish.
fn try_once(address: SocketAddr, attempts: &mut Vec<Attempt>) -> Option<Finished> {
    let is_short = attempts.iter().any(|(tried, _)| *tried == address);
    match begin(address) {
        Ok(socket) => attempts.push((address, socket)),
        Err(error) => return Some((address, Err(error))),
    }
    take_finished(attempts, SHORT_ATTEMPT).or_else(|| {
        attempts.pop_if(|_| is_short);
        take_finished(attempts, PAUSE)
    })
}

fn begin(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

fn take_finished(attempts: &mut Vec<Attempt>, within: Timespec) -> Option<Finished> {
    let mut polled: Vec<_> =
        attempts.iter().map(|(_, socket)| PollFd::new(socket, PollFlags::OUT)).collect();
    poll(&mut polled, Some(&within)).ok()?;
    let finished = polled.iter().position(|it| !it.revents().is_empty())?;
    let (address, socket) = attempts.remove(finished);
    Some((address, socket.take_error().and_then(|error| error.map_or(Ok(socket), Err))))
}

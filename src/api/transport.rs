//! The transport that ureq sends its requests over. ureq's own cannot notice a dead path, cannot
//! override the server name, and panics on some client certificates that Go accepts.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use model::source::{DEAD_PATH_WITHIN, Restarts, Server};
use rustls::{ClientConnection, StreamOwned};
use socket2::{SockRef, TcpKeepalive};
use ureq::http::Uri;
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, Transport,
};

use super::connect::connect;
use super::handshake::{Handshakes, Tls};
use super::peer::Peer;
use super::proxy::Proxy;
use super::resolver;

/// How long to wait for each answer during a handshake, and for a write.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// A silent connection is pinged this often. That is below the idle limits of NAT routers and load
/// balancers, which suit kube-proxy's ping of every 30 s.
const PING_AFTER: Duration = Duration::from_secs(22);
/// A connection that cannot be pinged sends a TCP keepalive after this long, and then each second.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(20);
/// A read wakes up this often, since the kernel's longer timers are late by up to an eighth.
const TICK: Duration = Duration::from_secs(1);
/// How long an unused connection is kept. That is longer than any backoff between two requests, and
/// shorter than the API server's own idle timeout.
const KEEP_IDLE: Duration = Duration::from_secs(80);
/// YurtHub caches and filters objects for a client only if its user agent starts with `kube-proxy`.
const USER_AGENT: &str = concat!("kube-proxy/v1.34.3 edge-kube-proxy/", env!("CARGO_PKG_VERSION"));
const BUFFER_BYTES: usize = 16 * 1024;

/// How to reach the server.
#[derive(Clone)]
pub struct Route {
    pub server: Peer,
    pub tls: Option<Tls>,
    pub proxy: Option<Proxy>,
    pub proxy_tls: Option<Tls>,
}

/// When to give a request up.
#[derive(Clone, Default)]
pub struct Patience {
    /// The longest wait for the reply to begin.
    pub answer: Duration,
    /// The longest silence after that.
    pub silence: Duration,
    /// A watch is also given up when another watcher suspects a restart.
    pub restarts: Option<Restarts>,
}

/// What a channel shares with its connection, which ureq owns.
#[derive(Clone, Default)]
pub struct Line(Arc<Mutex<LineState>>);

#[derive(Default)]
pub struct LineState {
    pub patience: Patience,
    /// The least that any new connection has proved, since the channel last asked.
    pub server: Server,
}

impl Line {
    pub fn lock(&self) -> MutexGuard<'_, LineState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

trait Stream: Read + Write + Send + Sync {
    /// Sends something that the peer's application never sees. Returns false if there is no way to.
    fn ping(&mut self) -> io::Result<bool>;
}

impl Stream for TcpStream {
    fn ping(&mut self) -> io::Result<bool> {
        Ok(false)
    }
}

impl Stream for StreamOwned<ClientConnection, Box<dyn Stream>> {
    /// A load balancer counts the KeyUpdate of TLS 1.3 as traffic, but not a TCP keepalive.
    fn ping(&mut self) -> io::Result<bool> {
        let is_queued = self.conn.refresh_traffic_keys().is_ok();
        self.flush().map(|()| is_queued)
    }
}

struct Dialer {
    server: Peer,
    tls: Option<Handshakes>,
    proxy: Option<Proxy>,
    proxy_tls: Option<Handshakes>,
    line: Line,
}

impl Route {
    pub fn into_agent(self, line: Line) -> ureq::Agent {
        let config = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .max_redirects_will_error(false)
            .proxy(None)
            .max_idle_age(KEEP_IDLE)
            .user_agent(USER_AGENT)
            .accept("application/json")
            .build();
        let Route { server, tls, proxy, proxy_tls } = self;
        let [tls, proxy_tls] = [tls, proxy_tls].map(|tls| tls.as_ref().map(Handshakes::new));
        ureq::Agent::with_parts(
            config,
            Dialer { server, tls, proxy, proxy_tls, line },
            ResolveLater,
        )
    }
}

impl Dialer {
    fn dial(&self) -> io::Result<Connection> {
        let Peer { host, port } = self.proxy.as_ref().map_or(&self.server, |proxy| &proxy.peer);
        let socket = connect(resolver::resolve(host, *port)?)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
        socket.set_write_timeout(Some(HANDSHAKE_TIMEOUT))?;
        let keepalive = TcpKeepalive::new().with_time(KEEPALIVE_AFTER).with_interval(TICK);
        SockRef::from(&socket).set_tcp_keepalive(&keepalive)?;
        let mut stream: Box<dyn Stream> = Box::new(socket.try_clone()?);
        if let Some(proxy) = &self.proxy {
            (stream, _) = secure(stream, self.proxy_tls.as_ref())?;
            proxy.tunnel(&mut stream, &self.server)?;
        }
        let (stream, server) = secure(stream, self.tls.as_ref())?;
        socket.set_read_timeout(Some(TICK))?;
        let mut line = self.line.lock();
        line.server = line.server.min(server);
        Ok(Connection {
            stream,
            socket,
            buffers: LazyBuffers::new(BUFFER_BYTES, BUFFER_BYTES),
            line: self.line.clone(),
            awaits_answer: false,
            is_tls: self.tls.is_some(),
        })
    }
}

fn secure(
    mut stream: Box<dyn Stream>,
    tls: Option<&Handshakes>,
) -> io::Result<(Box<dyn Stream>, Server)> {
    let Some(tls) = tls else { return Ok((stream, Server::Unknown)) };
    let (session, server) = tls.perform(&mut stream)?;
    Ok((Box::new(StreamOwned::new(session, stream)), server))
}

impl Connector for Dialer {
    type Out = Connection;

    /// Fails with [`ureq::Error::Other`], which tells the caller that no request was sent.
    fn connect(
        &self,
        _: &ConnectionDetails,
        _: Option<()>,
    ) -> Result<Option<Connection>, ureq::Error> {
        self.dial().map(Some).map_err(|error| ureq::Error::Other(reword(error).into()))
    }
}

struct Connection {
    stream: Box<dyn Stream>,
    socket: TcpStream,
    buffers: LazyBuffers,
    line: Line,
    awaits_answer: bool,
    is_tls: bool,
}

impl Connection {
    fn read(&mut self) -> io::Result<usize> {
        let Patience { answer, silence, restarts } = self.line.lock().patience.clone();
        let (began, limit) = (Instant::now(), if self.awaits_answer { answer } else { silence });
        let mut pinged_at = began;
        loop {
            if restarts.as_ref().is_some_and(Restarts::is_unlisted) {
                return Err(io::Error::other("the server may have restarted"));
            }
            match self.stream.read(self.buffers.input_append_buf()) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error)
                    if error.kind() == io::ErrorKind::WouldBlock && began.elapsed() < limit => {}
                result => return result,
            }
            if pinged_at.elapsed() >= PING_AFTER {
                pinged_at = Instant::now();
                self.ping()?;
            }
        }
    }

    /// The kernel ends the connection unless the ping is acknowledged in time. A peer may put its
    /// own KeyUpdate off, so that is not waited for.
    fn ping(&mut self) -> io::Result<()> {
        if self.stream.ping()? {
            let socket = SockRef::from(&self.socket);
            socket.set_keepalive(false)?;
            socket.set_tcp_user_timeout(Some(DEAD_PATH_WITHIN - PING_AFTER))?;
        }
        Ok(())
    }
}

impl Transport for Connection {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, _: NextTimeout) -> Result<(), ureq::Error> {
        SockRef::from(&self.socket).set_tcp_user_timeout(Some(DEAD_PATH_WITHIN))?;
        self.awaits_answer = true;
        self.stream.write_all(&self.buffers.output()[..amount]).map_err(reword)?;
        Ok(self.stream.flush().map_err(reword)?)
    }

    fn await_input(&mut self, _: NextTimeout) -> Result<bool, ureq::Error> {
        let amount = self.read().map_err(reword)?;
        self.awaits_answer = false;
        self.buffers.input_appended(amount);
        Ok(amount > 0)
    }

    /// Whether an unused connection can be reused. If it has anything to read, the server is
    /// closing it.
    fn is_open(&mut self) -> bool {
        let quiet = self.socket.set_nonblocking(true).and_then(|()| self.socket.peek(&mut [0]));
        quiet.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
            && self.socket.set_nonblocking(false).is_ok()
    }

    fn is_tls(&self) -> bool {
        self.is_tls
    }
}

/// Rewords the errors that would mislead, such as "Resource temporarily unavailable" for a timeout.
fn reword(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::WouldBlock => {
            io::Error::new(io::ErrorKind::TimedOut, "the server went silent")
        }
        // ureq would take a reset for an orderly close, but it may come from a restarted server.
        io::ErrorKind::ConnectionReset => io::Error::new(io::ErrorKind::BrokenPipe, error),
        kind @ io::ErrorKind::UnexpectedEof => {
            io::Error::new(kind, "the server closed the connection")
        }
        _ => error,
    }
}

/// A resolver that returns a dummy address. [`Dialer`] resolves names itself, because behind a
/// proxy the server's name may not resolve on this node.
#[derive(Debug)]
struct ResolveLater;

impl Resolver for ResolveLater {
    fn resolve(
        &self,
        _: &Uri,
        _: &ureq::config::Config,
        _: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let mut unused = self.empty();
        unused.push(SocketAddr::from(([0; 4], 0)));
        Ok(unused)
    }
}

impl fmt::Debug for Dialer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Dialer({})", self.server)
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.socket.fmt(f)
    }
}

//! The TCP and TLS transport that ureq sends its requests over. ureq's own has no TCP keepalive,
//! cannot override the server name, and panics on some client certificates that Go accepts.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, HandshakeKind, StreamOwned};

use ureq::http::Uri;
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, Transport,
};

use super::link::{Link, Role};
use super::peer::Peer;
use super::proxy::Proxy;
use super::resolver;
use super::verifier::Verifier;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// How long to wait for the handshake, and for the first byte of a reply. The primary connection's
/// keepalives detect a dead link sooner.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
/// Only a watch has an idle timeout above this, so a longer timeout identifies a watch.
const LONG_SILENCE_SECONDS: u32 = 60;
/// How long an unused connection is kept. That is longer than any backoff between two requests, and
/// shorter than the API server's own idle timeout.
const KEEP_IDLE: Duration = Duration::from_secs(80);
/// YurtHub caches and filters objects for a client only if its user agent starts with `kube-proxy`.
const USER_AGENT: &str = concat!("kube-proxy/v1.34.3 edge-kube-proxy/", env!("CARGO_PKG_VERSION"));
const BUFFER_BYTES: usize = 16 * 1024;

#[derive(Clone)]
pub struct Tls {
    pub config: Arc<ClientConfig>,
    pub name: ServerName<'static>,
    pub verifier: Arc<Verifier>,
}

#[derive(Clone)]
pub struct Dialer {
    pub server: Peer,
    pub tls: Option<Tls>,
    pub proxy: Option<Proxy>,
    pub proxy_tls: Option<Tls>,
    pub link: Link,
    pub role: Role,
    /// The read timeout once a reply has begun, in seconds. Each request sets its own.
    pub idle_seconds: Arc<AtomicU32>,
}

trait Stream: Read + Write + Send + Sync {}
impl<T: Read + Write + Send + Sync> Stream for T {}

impl Dialer {
    pub fn into_agent(self) -> ureq::Agent {
        let config = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .max_redirects_will_error(false)
            .proxy(None)
            .max_idle_age(KEEP_IDLE)
            .user_agent(USER_AGENT)
            .accept("application/json")
            .build();
        ureq::Agent::with_parts(config, self, ResolveLater)
    }

    fn dial(&self) -> io::Result<Connection> {
        let socket =
            Arc::new(connect(self.proxy.as_ref().map_or(&self.server, |proxy| &proxy.peer))?);
        self.link.register(&socket, self.role)?;
        let mut stream: Box<dyn Stream> = Box::new(socket.try_clone()?);
        if let Some(proxy) = &self.proxy {
            stream = secure(stream, self.proxy_tls.as_ref(), &self.link)?;
            proxy.tunnel(&mut stream, &self.server)?;
        }
        Ok(Connection {
            stream: secure(stream, self.tls.as_ref(), &self.link)?,
            socket,
            buffers: LazyBuffers::new(BUFFER_BYTES, BUFFER_BYTES),
            idle_seconds: self.idle_seconds.clone(),
            primary_of: (self.role == Role::Primary).then(|| self.link.clone()),
            awaiting_answer: false,
            is_tls: self.tls.is_some(),
        })
    }
}

fn connect(peer: &Peer) -> io::Result<TcpStream> {
    let mut last = Err(io::Error::other("the host name resolves to no address"));
    for address in resolver::resolve(&peer.host, peer.port)? {
        last = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT);
        if last.is_ok() {
            break;
        }
    }
    let socket = last?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    socket.set_write_timeout(Some(ANSWER_TIMEOUT))?;
    Ok(socket)
}

fn secure(
    mut stream: Box<dyn Stream>,
    tls: Option<&Tls>,
    link: &Link,
) -> io::Result<Box<dyn Stream>> {
    let Some(tls) = tls else { return Ok(stream) };
    let mut session =
        ClientConnection::new(tls.config.clone(), tls.name.clone()).map_err(io::Error::other)?;
    session.complete_io(&mut stream)?;
    let was_resumed = session.handshake_kind() == Some(HandshakeKind::Resumed);
    link.count_handshake(was_resumed);
    if was_resumed {
        let chain = session.peer_certificates().unwrap_or_default();
        tls.verifier.verify_again(chain, &tls.name).map_err(io::Error::other)?;
    }
    Ok(Box::new(StreamOwned::new(session, stream)))
}

impl Connector for Dialer {
    type Out = Connection;

    fn connect(
        &self,
        _: &ConnectionDetails,
        _: Option<()>,
    ) -> Result<Option<Connection>, ureq::Error> {
        Ok(Some(self.dial().map_err(describe_timeout)?))
    }
}

pub struct Connection {
    stream: Box<dyn Stream>,
    socket: Arc<TcpStream>,
    buffers: LazyBuffers,
    idle_seconds: Arc<AtomicU32>,
    /// Set only on the primary connection, which closes the link's other connections when it fails.
    primary_of: Option<Link>,
    awaiting_answer: bool,
    is_tls: bool,
}

impl Transport for Connection {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, _: NextTimeout) -> Result<(), ureq::Error> {
        self.socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        self.awaiting_answer = true;
        self.stream.write_all(&self.buffers.output()[..amount]).map_err(describe_timeout)?;
        Ok(self.stream.flush().map_err(describe_timeout)?)
    }

    fn await_input(&mut self, _: NextTimeout) -> Result<bool, ureq::Error> {
        let amount = loop {
            match self.stream.read(self.buffers.input_append_buf()) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => {
                    let is_link_down = match error.kind() {
                        // The server closed this connection on purpose, so the link works.
                        io::ErrorKind::UnexpectedEof => false,
                        // A list that times out may just be slow. A watch that the server failed to
                        // end on time means that the link has stalled.
                        io::ErrorKind::WouldBlock => {
                            !self.awaiting_answer
                                && self.idle_seconds.load(Ordering::Relaxed) > LONG_SILENCE_SECONDS
                        }
                        _ => true,
                    };
                    self.primary_of.iter().filter(|_| is_link_down).for_each(Link::close_all);
                    return Err(describe_timeout(error).into());
                }
                Ok(amount) => break amount,
            }
        };
        if std::mem::take(&mut self.awaiting_answer) {
            let seconds = self.idle_seconds.load(Ordering::Relaxed);
            self.socket.set_read_timeout(Some(Duration::from_secs(seconds.into())))?;
        }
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

/// Rewords a socket's timeout, whose own message is "Resource temporarily unavailable".
fn describe_timeout(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::WouldBlock => {
            io::Error::new(io::ErrorKind::TimedOut, "the server went silent")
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

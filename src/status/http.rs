//! A small HTTP server for the health and metrics ports. It serves one request per connection, and
//! limits the time, memory and connections that clients can use.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::rc::{Rc, Weak};
use std::task::Poll;
use std::time::Duration;

use flate2::Compression;
use flate2::read::GzEncoder;
use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::timeout;

const MAX_HEAD_BYTES: usize = 8 * 1024;
const DEADLINE: Duration = Duration::from_secs(5);
/// The limit on open connections, across all listeners of one [`Server`]. At the limit, a new connection
/// closes the oldest, which can only be idle or slow.
pub const MAX_CONNECTIONS: usize = 64;
/// A shorter body is sent as it is, even to a client that accepts gzip.
const GZIP_FROM_BYTES: usize = 4096;
/// By this line of our replies, a second edge-kube-proxy tells us from kube-proxy.
pub const SERVER_HEADER: &str = "Server: edge-kube-proxy";

pub struct Response {
    pub code: u16,
    pub content_type: &'static str,
    /// Whole header lines, each ending in CRLF.
    pub headers: String,
    pub body: String,
}

impl Response {
    pub fn text(code: u16, body: impl Into<String>) -> Response {
        let content_type = "text/plain; charset=utf-8";
        Response { code, content_type, headers: String::new(), body: body.into() }
    }

    pub fn json(healthy: bool, body: String) -> Response {
        let code = if healthy { 200 } else { 503 };
        Response { content_type: "application/json", ..Response::text(code, body) }
    }

    pub fn not_found() -> Response {
        Response::text(404, "404 page not found\n")
    }

    fn into_bytes(self, Request { wants_body, accepts_gzip, .. }: &Request) -> io::Result<Vec<u8>> {
        let Response { code, content_type, mut headers, body } = self;
        let mut body = body.into_bytes();
        if *accepts_gzip && body.len() >= GZIP_FROM_BYTES {
            let plain = std::mem::take(&mut body);
            GzEncoder::new(&plain[..], Compression::default()).read_to_end(&mut body)?;
            headers += "Content-Encoding: gzip\r\nVary: Accept-Encoding\r\n";
        }
        let status = ureq::http::StatusCode::from_u16(code).unwrap_or_default();
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nX-Content-Type-Options: nosniff\r\n\
             {SERVER_HEADER}\r\n{headers}Content-Length: {}\r\nConnection: close\r\n\r\n",
            body.len()
        );
        Ok([head.as_bytes(), if *wants_body { &body } else { &[] }].concat())
    }
}

/// Answers a request for a path.
pub type Handler = Rc<dyn Fn(&str) -> Response>;

/// A spawned task, which is aborted when this handle is dropped.
pub struct Task(pub JoinHandle<()>);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// A listening port. Dropping this closes the socket immediately, so the port can be bound again
/// right away.
pub struct Listener {
    _socket: Rc<TcpListener>,
    _task: Task,
}

#[derive(Clone, Default)]
pub struct Server {
    connections: Rc<RefCell<VecDeque<Task>>>,
}

impl Server {
    /// Starts serving on a socket that [`listen`] has opened.
    pub fn serve(&self, socket: Socket, handler: Handler) -> io::Result<Listener> {
        let _socket = Rc::new(TcpListener::from_std(socket.into())?);
        let _task = Task(spawn_local(self.clone().accept(Rc::downgrade(&_socket), handler)));
        Ok(Listener { _socket, _task })
    }

    async fn accept(self, listener: Weak<TcpListener>, handler: Handler) {
        loop {
            let next = std::future::poll_fn(|context| {
                listener.upgrade().map_or(Poll::Pending, |listener| listener.poll_accept(context))
            });
            let Ok((stream, _)) = next.await else {
                // The process has most likely run out of file descriptors, so close the oldest
                // connection.
                self.connections.borrow_mut().pop_front();
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let handler = handler.clone();
            let task = Task(spawn_local(async move {
                let _client_left = timeout(2 * DEADLINE, serve_connection(stream, handler)).await;
            }));
            self.track(task);
            // Yield, so that the new connection is answered before a flood of others can evict it.
            tokio::task::yield_now().await;
        }
    }

    fn track(&self, task: Task) {
        let mut connections = self.connections.borrow_mut();
        connections.retain(|task| !task.0.is_finished());
        if connections.len() == MAX_CONNECTIONS {
            connections.pop_front();
        }
        connections.push_back(task);
    }
}

/// Whether nothing listens on `address`. The test binds without listening, so it cannot make
/// another program's bind fail.
pub fn is_vacant(address: SocketAddr) -> bool {
    bind(address, true).is_ok()
}

/// As in Go, a wildcard address accepts both IP families, unless `one_family` is set.
pub fn listen(address: SocketAddr, one_family: bool) -> io::Result<Socket> {
    let open = |address, one_family| {
        let socket = bind(address, one_family)?;
        socket.listen(1024).map(|()| socket)
    };
    let both = SocketAddr::new(std::net::Ipv6Addr::UNSPECIFIED.into(), address.port());
    match (address.ip().is_unspecified() && !one_family).then(|| open(both, false)) {
        Some(Err(error)) if error.kind() == io::ErrorKind::AddrInUse => Err(error),
        Some(Ok(socket)) => Ok(socket),
        _ => open(address, true),
    }
}

fn bind(address: SocketAddr, one_family: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(one_family)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into()).map(|()| socket)
}

async fn serve_connection(mut stream: TcpStream, handler: Handler) -> io::Result<()> {
    let plain = Request { path: String::new(), wants_body: true, accepts_gzip: false };
    let (response, request) = match timeout(DEADLINE, read_head(&mut stream)).await {
        Err(_) => (Response::text(408, "the request took longer than 5 s\n"), plain),
        Ok(head) => match head? {
            Head::Complete(request) => (handler(&request.path), request),
            Head::Rejected(code, why) => (Response::text(code, why), plain),
            Head::Partial => return Ok(()),
        },
    };
    stream.write_all(&response.into_bytes(&request)?).await?;
    stream.shutdown().await?;
    // Drain the input first. Closing a socket with unread input resets the connection, and the
    // client could lose the response.
    let (mut rest, mut sink) = (stream.take(1 << 20), tokio::io::sink());
    timeout(Duration::from_secs(1), tokio::io::copy(&mut rest, &mut sink)).await?.map(drop)
}

#[derive(Debug, PartialEq)]
pub struct Request {
    path: String,
    wants_body: bool,
    accepts_gzip: bool,
}

#[derive(Debug, PartialEq)]
pub enum Head {
    Complete(Request),
    Rejected(u16, &'static str),
    Partial,
}

async fn read_head(stream: &mut TcpStream) -> io::Result<Head> {
    let mut bytes = Vec::with_capacity(512);
    loop {
        let room = (MAX_HEAD_BYTES - bytes.len()) as u64;
        let ended = (&mut *stream).take(room).read_buf(&mut bytes).await? == 0;
        let head = parse_head(&bytes);
        if ended || head != Head::Partial {
            return Ok(head);
        }
    }
}

pub fn parse_head(bytes: &[u8]) -> Head {
    let too_large = Head::Rejected(431, "the request head is larger than 8 KiB\n");
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut request = httparse::Request::new(&mut headers);
    match request.parse(bytes) {
        Ok(httparse::Status::Complete(_)) => {
            let path = request.path.and_then(|target| target.split('?').next()).unwrap_or_default();
            let accepted =
                request.headers.iter().filter(|it| it.name.eq_ignore_ascii_case("accept-encoding"));
            let mut codings =
                accepted.flat_map(|it| str::from_utf8(it.value).unwrap_or_default().split(','));
            let (wants_body, accepts_gzip) = (request.method != Some("HEAD"), codings.any(is_gzip));
            Head::Complete(Request { path: path.into(), wants_body, accepts_gzip })
        }
        Ok(httparse::Status::Partial) if bytes.len() < MAX_HEAD_BYTES => Head::Partial,
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => too_large,
        Err(_) => Head::Rejected(400, "not an HTTP request\n"),
    }
}

/// Reads one entry of `Accept-Encoding`, such as `gzip;q=0.5`. A weight of 0 refuses the coding.
fn is_gzip(entry: &str) -> bool {
    let (name, weight) = entry.split_once(';').unwrap_or((entry, ""));
    let weight = weight.trim().strip_prefix("q=").and_then(|it| it.parse::<f32>().ok());
    name.trim().eq_ignore_ascii_case("gzip") && weight != Some(0.0)
}

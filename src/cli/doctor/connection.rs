//! One real connection, from this node or from inside a pod.

use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use model::net::{Family, Protocol};
use model::objects::ServicePort;
use socket2::{Domain, Socket, Type};

use crate::host::pod_namespaces::PodNamespace;
use crate::threads;

pub const TIMEOUT: Duration = Duration::from_secs(1);
/// Asks for the A record of `kubernetes.default.svc.cluster.local`. Any answer will do.
const DNS_QUERY: &[u8] =
    b"ek\x01\0\0\x01\0\0\0\0\0\0\x0akubernetes\x07default\x03svc\x07cluster\x05local\0\0\x01\0\x01";

#[derive(Clone, Copy, PartialEq)]
pub enum Request {
    Connect,
    Dns,
    /// An empty UDP datagram. A server need not answer it, so only a refusal counts.
    Datagram,
}

impl Request {
    pub fn for_port(port: &ServicePort) -> Option<Request> {
        match (port.protocol, port.port) {
            (Protocol::Tcp, _) => Some(Request::Connect),
            (Protocol::Udp, 53) => Some(Request::Dns),
            (Protocol::Udp, _) => Some(Request::Datagram),
            (Protocol::Sctp, _) => None,
        }
    }
}

/// A pod's namespace, and its address in one family.
#[derive(Clone, Copy)]
pub struct Pod<'a> {
    pub pod_namespace: &'a PodNamespace,
    pub ip: IpAddr,
}

#[derive(Clone, Copy)]
pub struct Connection<'a> {
    pub request: Request,
    /// `None` means that the node itself connects.
    pub from: Option<Pod<'a>>,
    pub to: SocketAddr,
}

/// A socket whose own address is known before it sends anything.
pub struct BoundSocket<'a>(Socket, Connection<'a>);

impl<'a> Connection<'a> {
    pub fn prepare(self) -> io::Result<BoundSocket<'a>> {
        let kind = if self.request == Request::Connect { Type::STREAM } else { Type::DGRAM };
        let open = || Socket::new(Domain::for_address(self.to), kind, None);
        let socket = self.from.map_or_else(open, |pod| pod.pod_namespace.enter(open))?;
        let source = self.from.map_or(Family::of(self.to.ip()).unspecified(), |pod| pod.ip);
        socket.bind(&SocketAddr::new(source, 0).into())?;
        Ok(BoundSocket(socket, self))
    }

    /// Tries to connect. A failure is tried once more, since a single packet may be lost.
    pub fn attempt(self) -> io::Result<()> {
        let once = || self.prepare()?.run(TIMEOUT);
        match once() {
            Err(error) if !self.is_inconclusive(&error) => once(),
            outcome => outcome,
        }
    }

    pub fn is_inconclusive(self, error: &io::Error) -> bool {
        self.request == Request::Datagram && error.kind() == ErrorKind::TimedOut
    }

    /// Tries all connections at the same time, since each failure takes seconds.
    pub fn attempt_all(connections: &[Connection<'a>]) -> Vec<io::Result<()>> {
        threads::each_at_once(connections, |connection| connection.attempt())
    }
}

impl BoundSocket<'_> {
    pub fn client(&self) -> Option<SocketAddr> {
        self.0.local_addr().ok()?.as_socket()
    }

    pub fn run(self, timeout: Duration) -> io::Result<()> {
        let BoundSocket(mut socket, Connection { request, to, .. }) = self;
        if request == Request::Connect {
            return socket.connect_timeout(&to.into(), timeout);
        }
        socket.set_read_timeout(Some(timeout))?;
        socket.connect(&to.into())?;
        socket.send(if request == Request::Dns { DNS_QUERY } else { &[] })?;
        match socket.read(&mut [0; 512]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(ErrorKind::TimedOut.into()),
            answer => answer.map(drop),
        }
    }
}

/// Describes a failed connection, in words that can follow "it".
pub fn describe_error(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::ConnectionRefused => "refuses the connection".into(),
        ErrorKind::TimedOut => "does not answer".into(),
        _ => format!("cannot be reached ({error})"),
    }
}

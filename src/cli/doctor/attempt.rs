//! One real connection, from this node or from inside a pod.

use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use model::net::{Family, Protocol};
use model::objects::ServicePort;
use socket2::{Domain, Socket, Type};

use crate::host::pod_namespaces::PodNamespace;

pub const TIMEOUT: Duration = Duration::from_secs(1);
/// Asks for the A record of `kubernetes.default.svc.cluster.local`. Any answer will do.
const DNS_QUERY: &[u8] =
    b"ek\x01\0\0\x01\0\0\0\0\0\0\x0akubernetes\x07default\x03svc\x07cluster\x05local\0\0\x01\0\x01";

#[derive(Clone, Copy, PartialEq)]
pub enum Question {
    Connect,
    Dns,
    /// An empty one, which a server need not answer. Only a refusal says anything.
    Datagram,
}

impl Question {
    pub fn for_port(port: &ServicePort) -> Option<Question> {
        match (port.protocol, port.port) {
            (Protocol::Tcp, _) => Some(Question::Connect),
            (Protocol::Udp, 53) => Some(Question::Dns),
            (Protocol::Udp, _) => Some(Question::Datagram),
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
pub struct Trip<'a> {
    pub question: Question,
    /// `None` is the node itself.
    pub from: Option<Pod<'a>>,
    pub to: SocketAddr,
}

/// A socket whose own address is known before it sends anything.
pub struct Attempt<'a>(Socket, Trip<'a>);

impl<'a> Trip<'a> {
    pub fn prepare(self) -> io::Result<Attempt<'a>> {
        let kind = if self.question == Question::Connect { Type::STREAM } else { Type::DGRAM };
        let open = || Socket::new(Domain::for_address(self.to), kind, None);
        let socket = self.from.map_or_else(open, |pod| pod.pod_namespace.enter(open))?;
        let source = self.from.map_or(Family::of(self.to.ip()).unspecified(), |pod| pod.ip);
        socket.bind(&SocketAddr::new(source, 0).into())?;
        Ok(Attempt(socket, self))
    }

    /// One lost packet is no finding, so a failure is tried again.
    pub fn take(self) -> io::Result<()> {
        let once = || self.prepare()?.run(TIMEOUT);
        match once() {
            Err(error) if !self.is_inconclusive(&error) => once(),
            outcome => outcome,
        }
    }

    pub fn is_inconclusive(self, error: &io::Error) -> bool {
        self.question == Question::Datagram && error.kind() == ErrorKind::TimedOut
    }

    /// All at the same time, since each failure takes seconds.
    pub fn take_all(trips: &[Trip]) -> Vec<io::Result<()>> {
        std::thread::scope(|scope| {
            let start = |&trip| {
                (trip, std::thread::Builder::new().spawn_scoped(scope, move || Trip::take(trip)))
            };
            let threads: Vec<_> = trips.iter().map(start).collect();
            let joined =
                threads.into_iter().map(|(trip, it)| (trip, it.ok().and_then(|it| it.join().ok())));
            joined.map(|(trip, outcome)| outcome.unwrap_or_else(|| trip.take())).collect()
        })
    }
}

impl Attempt<'_> {
    pub fn client(&self) -> Option<SocketAddr> {
        self.0.local_addr().ok()?.as_socket()
    }

    pub fn run(self, timeout: Duration) -> io::Result<()> {
        let Attempt(mut socket, Trip { question, to, .. }) = self;
        if question == Question::Connect {
            return socket.connect_timeout(&to.into(), timeout);
        }
        socket.set_read_timeout(Some(timeout))?;
        socket.connect(&to.into())?;
        socket.send(if question == Question::Dns { DNS_QUERY } else { &[] })?;
        match socket.read(&mut [0; 512]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(ErrorKind::TimedOut.into()),
            answer => answer.map(drop),
        }
    }
}

/// What became of a trip, to follow "it".
pub fn in_words(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::ConnectionRefused => "refuses the connection".into(),
        ErrorKind::TimedOut => "does not answer".into(),
        _ => format!("cannot be reached ({error})"),
    }
}

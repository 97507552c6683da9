//! Real connections, and assertions on where they end up:
//! `lab.from(A).to(web.cluster_ip()).reaches([B, X])`.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use socket2::{Domain, Socket, Type};

use crate::sys::Namespace;
use crate::{Host, OUTSIDE};

/// Enough that five equal endpoints are all seen, but for once in ten million times.
const SAMPLES: usize = 80;
/// The kernel answers within microseconds, so this much silence is a drop.
const SILENCE: Duration = Duration::from_millis(150);
const SLOW_ANSWER: Duration = Duration::from_secs(5);

/// A family and a protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Way {
    pub ipv6: bool,
    pub udp: bool,
}

impl Way {
    pub const TCP4: Way = Way { ipv6: false, udp: false };
    pub const TCP6: Way = Way { ipv6: true, udp: false };
    pub const UDP4: Way = Way { ipv6: false, udp: true };
    pub const UDP6: Way = Way { ipv6: true, udp: true };
    pub const ALL: [Way; 4] = [Way::TCP4, Way::TCP6, Way::UDP4, Way::UDP6];
    pub const TCP: [Way; 2] = [Way::TCP4, Way::TCP6];
    pub const UDP: [Way; 2] = [Way::UDP4, Way::UDP6];
    pub const IPV4: [Way; 2] = [Way::TCP4, Way::UDP4];
    pub const IPV6: [Way; 2] = [Way::TCP6, Way::UDP6];
}

/// Where a client sends: a port at an IPv4 address and at its IPv6 twin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frontend {
    pub ips: [IpAddr; 2],
    pub port: u16,
}

impl Frontend {
    pub fn new(v4: &str, v6: &str, port: u16) -> Frontend {
        Frontend { ips: [v4, v6].map(|text| text.parse().expect("an address")), port }
    }

    pub fn at(host: Host, port: u16) -> Frontend {
        Frontend { ips: [host.ip(false), host.ip(true)], port }
    }

    pub fn address(self, way: Way) -> SocketAddr {
        SocketAddr::new(self.ips[usize::from(way.ipv6)], self.port)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Answer {
    From { pod: String, saw: IpAddr },
    Refused,
    Silence,
    Unreachable,
}

impl Answer {
    pub fn pod(&self) -> Option<&str> {
        if let Answer::From { pod, .. } = self { Some(pod) } else { None }
    }

    fn of(error: io::Error) -> Answer {
        match error.kind() {
            ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset => Answer::Refused,
            ErrorKind::TimedOut | ErrorKind::WouldBlock => Answer::Silence,
            ErrorKind::NetworkUnreachable | ErrorKind::HostUnreachable => Answer::Unreachable,
            // What a local sender of UDP gets when its own firewall drops or rejects the packet.
            ErrorKind::PermissionDenied => Answer::Refused,
            _ => panic!("unexpected: {error}"),
        }
    }
}

#[derive(Clone)]
pub struct Client {
    host: Host,
    namespace: Namespace,
}

impl Client {
    pub(crate) fn new(host: Host, namespace: Namespace) -> Client {
        Client { host, namespace }
    }

    pub fn to(self, frontend: Frontend) -> Trip {
        Trip {
            client: self,
            frontend,
            ways: Way::ALL.into(),
            silence: None,
            source_port: SourcePort::Any,
        }
    }
}

#[derive(Clone)]
pub struct Trip {
    client: Client,
    frontend: Frontend,
    ways: Vec<Way>,
    silence: Option<Duration>,
    source_port: SourcePort,
}

#[derive(Clone, Copy, PartialEq)]
enum SourcePort {
    Any,
    Scattered,
    Fixed(u16),
}

impl Trip {
    pub fn by(self, ways: impl Into<Vec<Way>>) -> Trip {
        Trip { ways: ways.into(), ..self }
    }

    pub fn within(self, silence: Duration) -> Trip {
        Trip { silence: Some(silence), ..self }
    }

    /// Takes source ports from all over the ephemeral range, as many clients would.
    pub fn from_many_ports(self) -> Trip {
        Trip { source_port: SourcePort::Scattered, ..self }
    }

    /// Always connects from this port, as an NFS client does.
    pub fn from_port(self, port: u16) -> Trip {
        Trip { source_port: SourcePort::Fixed(port), ..self }
    }

    pub fn open(&self, way: Way) -> Result<Connection, Answer> {
        let make = || {
            Socket::new(
                if way.ipv6 { Domain::IPV6 } else { Domain::IPV4 },
                if way.udp { Type::DGRAM } else { Type::STREAM },
                None,
            )
        };
        let socket = self.client.namespace.enter(make).expect("a socket");
        if way.ipv6 {
            socket.set_only_v6(true).expect("an option");
        }
        let source = match self.client.host.name == OUTSIDE.name {
            true => self.client.host.ip(way.ipv6),
            false => {
                if way.ipv6 {
                    [0u16; 8].into()
                } else {
                    [0u8; 4].into()
                }
            }
        };
        // A UDP port that is used again would meet its old conntrack entry, so take them in turn.
        let chooses_port = way.udp || self.source_port != SourcePort::Any;
        let next_port = || match self.source_port {
            SourcePort::Fixed(port) => port,
            _ if chooses_port => self.client.namespace.next_port(),
            _ => 0,
        };
        if chooses_port || !source.is_unspecified() {
            // A child that another test is starting holds a copy of our last socket until it execs.
            let pause = || std::thread::sleep(Duration::from_millis(10));
            let bind = |_| {
                socket
                    .bind(&SocketAddr::new(source, next_port()).into())
                    .inspect_err(|_| pause())
                    .is_ok()
            };
            let bound = (0..100).any(bind);
            assert!(bound, "cannot bind to {source}");
        }
        let timeout = self.silence.unwrap_or(SLOW_ANSWER);
        socket.connect_timeout(&self.frontend.address(way).into(), timeout).map_err(Answer::of)?;
        socket
            .set_read_timeout(Some(if way.udp { timeout } else { SLOW_ANSWER }))
            .expect("a timeout");
        // Closing with a reset leaves no TIME_WAIT behind, so tests can open very many.
        socket.set_linger(Some(Duration::ZERO)).expect("linger");
        Ok(Connection { socket, greeted: !way.udp })
    }

    pub fn once(&self, way: Way) -> Answer {
        self.open(way).map_or_else(|answer| answer, |mut connection| connection.ask())
    }

    /// Every kind of answer among `count` connections. The first failure ends it.
    pub fn sample(&self, way: Way, count: usize) -> BTreeSet<Answer> {
        let mut answers = BTreeSet::new();
        for _ in 0..count {
            answers.insert(self.once(way));
            if answers.iter().any(|answer| answer.pod().is_none()) {
                break;
            }
        }
        answers
    }

    fn describe(&self, way: Way) -> String {
        format!(
            "{} to {} {}",
            self.client.host.name,
            if way.udp { "UDP" } else { "TCP" },
            self.frontend.address(way)
        )
    }

    /// Connections reach each of these hosts, and nothing else.
    #[track_caller]
    pub fn reaches<const N: usize>(&self, hosts: [Host; N]) -> &Trip {
        self.reaches_names(&hosts.map(|host| host.name))
    }

    #[track_caller]
    pub fn reaches_names(&self, names: &[&str]) -> &Trip {
        for way in &self.ways {
            let answers = self.sample(*way, if names.len() == 1 { 20 } else { SAMPLES });
            let pods: BTreeSet<_> = answers.iter().map(Answer::pod).collect();
            assert_eq!(
                pods,
                names.iter().copied().map(Some).collect(),
                "{}: {answers:?}",
                self.describe(*way)
            );
        }
        self
    }

    /// The endpoints see the client's own address.
    #[track_caller]
    pub fn keeps_its_address(&self) {
        self.is_seen_as(&[self.client.host]);
    }

    /// The endpoints see one of node1's addresses.
    #[track_caller]
    pub fn is_masqueraded(&self) {
        self.is_seen_as(&[crate::NODE1, crate::NODE1.gateway()]);
    }

    #[track_caller]
    fn is_seen_as(&self, hosts: &[Host]) {
        for way in &self.ways {
            for answer in self.sample(*way, 20) {
                let is_right = matches!(&answer, Answer::From { saw, .. } if hosts.iter().any(|h| h.ip(way.ipv6) == *saw));
                assert!(is_right, "{}: {answer:?}", self.describe(*way));
            }
        }
    }

    #[track_caller]
    pub fn is_refused(&self) {
        self.ways.iter().for_each(|way| {
            assert_eq!(self.once(*way), Answer::Refused, "{}", self.describe(*way))
        });
    }

    #[track_caller]
    pub fn gets_no_answer(&self) {
        let brief = self.clone().within(SILENCE);
        self.ways.iter().for_each(|way| {
            assert_eq!(brief.once(*way), Answer::Silence, "{}", self.describe(*way))
        });
    }

    /// Waits until every way leads to `host`.
    #[track_caller]
    pub fn comes_to_reach(&self, host: Host) {
        let brief = self.clone().within(SILENCE);
        for way in &self.ways {
            crate::eventually(&self.describe(*way), || brief.once(*way).pod() == Some(host.name));
        }
    }

    /// Waits until connections reach each of these hosts, and nothing else.
    #[track_caller]
    pub fn comes_to_reach_only<const N: usize>(&self, hosts: [Host; N]) {
        let (brief, wanted) = (self.clone().within(SILENCE), hosts.map(|host| Some(host.name)));
        for way in &self.ways {
            crate::eventually(&self.describe(*way), || {
                let answers = brief.sample(*way, SAMPLES);
                BTreeSet::from_iter(answers.iter().map(Answer::pod)) == wanted.into()
            });
        }
    }

    /// Makes so many connections of each way at once, and returns a way to wait for their answers.
    pub fn begin_many(&self, count: usize) -> impl FnOnce() -> BTreeSet<Option<String>> + use<> {
        let begin = |way: Way| {
            let trip = self.clone();
            std::thread::spawn(move || trip.once(way).pod().map(String::from))
        };
        let threads = Vec::from_iter(self.ways.repeat(count).into_iter().map(begin));
        || threads.into_iter().map(|thread| thread.join().expect("a client")).collect()
    }

    /// Opens TCP connections without pause, and keeps one open throughout, until stopped.
    pub fn keep_busy(self) -> Load {
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let mut lasting = self.open(Way::TCP4).expect("a first connection");
        // Shorter than the first retransmission, so that one lost SYN counts.
        let trip = self.within(Duration::from_millis(900));
        let thread = std::thread::spawn(move || {
            let (mut count, mut lost) = (0, Vec::new());
            while !stopped.load(Ordering::Relaxed) {
                let mut note = |way: Way, which: &str, answer: Answer| {
                    count += 1;
                    if answer.pod().is_none() {
                        let (at, trip) = (time_of_day(), trip.describe(way));
                        lost.push(format!("{at} {answer:?} on {which} connection of {trip}"));
                    }
                };
                note(Way::TCP4, "the lasting", lasting.ask());
                for way in trip.ways.iter().filter(|way| !way.udp) {
                    note(*way, "a new", trip.once(*way));
                }
                std::thread::sleep(Duration::from_millis(2));
            }
            (count, lost)
        });
        Load { stop, thread: Some(thread) }
    }
}

/// In UTC, to be found in the proxies' logs.
fn time_of_day() -> String {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let [hours, minutes, seconds] =
        [now.as_secs() / 3600 % 24, now.as_secs() / 60 % 60, now.as_secs() % 60];
    format!("{hours:02}:{minutes:02}:{seconds:02}.{:03}", now.subsec_millis())
}

/// How long one blocking `connect` takes from the calling thread's namespace, if it succeeds.
pub fn time_connect(address: SocketAddr) -> Option<Duration> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None).expect("a socket");
    socket
        .set_linger(Some(Duration::ZERO))
        .and(socket.set_write_timeout(Some(SILENCE)))
        .expect("options");
    let (address, started) = (address.into(), std::time::Instant::now());
    socket.connect(&address).ok().map(|()| started.elapsed())
}

pub struct Connection {
    socket: Socket,
    greeted: bool,
}

impl Connection {
    pub fn ask(&mut self) -> Answer {
        let mut reply = [0; 128];
        let sent =
            if std::mem::take(&mut self.greeted) { Ok(()) } else { self.socket.write_all(b"?") };
        match sent.and_then(|()| self.socket.read(&mut reply)) {
            Ok(length) => match String::from_utf8_lossy(&reply[..length]).trim().split_once(' ') {
                Some((pod, saw)) => {
                    Answer::From { pod: pod.into(), saw: saw.parse().expect("an address") }
                }
                None => Answer::Refused,
            },
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Answer::Refused,
            Err(error) => Answer::of(error),
        }
    }
}

pub struct Load {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<(usize, Vec<String>)>>,
}

impl Load {
    /// Stops, and returns how many requests were made.
    #[track_caller]
    pub fn lost_nothing(mut self) -> usize {
        self.stop.store(true, Ordering::Relaxed);
        let (count, lost) =
            self.thread.take().expect("a thread").join().expect("the client's thread");
        assert!(
            count > 0 && lost.is_empty(),
            "lost {} of {count}: {:#?}",
            lost.len(),
            &lost[..lost.len().min(5)]
        );
        count
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}

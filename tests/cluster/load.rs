//! Clients that ask without pause while the cluster changes under them.

use std::error::Error;
use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use lab::sys::Namespace;
use lab::{eventually, try_http_get};

/// Asks for the A record of `a`.
const DNS_QUERY: &[u8] = b"ek\x01\0\0\x01\0\0\0\0\0\0\x01a\0\0\x01\0\x01";

/// What was wrong with an answer, if anything.
type Outcome = Result<(), Box<dyn Error>>;

pub struct Client {
    pub name: &'static str,
    tally: Arc<Mutex<Tally>>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
pub struct Tally {
    pub asked: usize,
    /// When each request failed, in UTC as the logs have it, and how.
    pub failures: Vec<String>,
    /// The longest time that went by without a right answer.
    pub longest_gap: Duration,
    is_answered: bool,
}

impl Client {
    /// Returns once it has been answered, and counts from then on.
    pub fn start(
        name: &'static str,
        from: &Namespace,
        mut ask: impl FnMut() -> Outcome + Send + 'static,
    ) -> Client {
        let (tally, stop) = (Arc::<Mutex<Tally>>::default(), Arc::<AtomicBool>::default());
        let (counts, stopped, from) = (tally.clone(), stop.clone(), from.clone());
        let keep_asking = move || {
            let mut answered_at = Instant::now();
            while !stopped.load(Ordering::Relaxed) {
                let outcome = ask();
                let is_answered = outcome.is_ok();
                let mut tally = counts.lock().expect("a tally");
                (tally.asked, tally.is_answered) = (tally.asked + 1, is_answered);
                tally
                    .failures
                    .extend(outcome.err().map(|error| format!("{}: {error}", time_of_day())));
                if is_answered {
                    answered_at = Instant::now();
                }
                tally.longest_gap = tally.longest_gap.max(answered_at.elapsed());
                drop(tally);
                std::thread::sleep(Duration::from_millis(50));
            }
        };
        let thread = Some(std::thread::spawn(move || from.enter(keep_asking)));
        let client = Client { name, tally, stop, thread };
        client.take_tally();
        client
    }

    /// Waits for a right answer, and starts a new count.
    pub fn take_tally(&self) -> Tally {
        eventually(self.name, || self.tally.lock().expect("a tally").is_answered);
        std::mem::take(&mut self.tally.lock().expect("a tally"))
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}

fn time_of_day() -> String {
    let seconds = SystemTime::UNIX_EPOCH.elapsed().expect("a clock").as_secs_f64() % 86_400.0;
    let minutes = seconds as u32 / 60;
    format!("{:02}:{:02}:{:06.3}", minutes / 60, minutes % 60, seconds % 60.0)
}

pub fn web_page(address: &str) -> impl FnMut() -> Outcome + Send + use<> {
    let address: SocketAddr = address.parse().expect("an address");
    move || match try_http_get(address, "/")? {
        (200, ..) => Ok(()),
        other => Err(format!("{other:?}").into()),
    }
}

/// A health-check port gives this status, and counts so many local endpoints.
pub fn health_check(
    address: &str,
    status: u16,
    count: u8,
) -> impl FnMut() -> Outcome + Send + use<> {
    let address: SocketAddr = address.parse().expect("an address");
    move || {
        let (code, _, body) = try_http_get(address, "/healthz")?;
        let body: serde_json::Value = serde_json::from_str(&body).unwrap_or_default();
        let is_right = code == status && body["localEndpoints"] == count;
        if is_right { Ok(()) } else { Err(format!("{code} {body}").into()) }
    }
}

/// Asks cluster DNS, from the same port every time or else from a new one.
pub fn dns(keeps_port: bool) -> impl FnMut() -> Outcome + Send {
    let mut port = 20_000;
    move || {
        port = if keeps_port { 19_999 } else { 20_000 + (port + 1) % 10_000 };
        ask_dns(port)
    }
}

pub fn ask_dns(from_port: u16) -> Outcome {
    let socket = UdpSocket::bind(("0.0.0.0", from_port)).expect("a port");
    socket.set_read_timeout(Some(Duration::from_secs(2))).expect("a timeout");
    let asked = socket.connect("10.96.0.10:53").and_then(|()| socket.send(DNS_QUERY));
    Ok(asked.and_then(|_| socket.recv(&mut [0; 512])).map(drop)?)
}

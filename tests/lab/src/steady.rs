//! A client that begins a request every 50 ms, however long the earlier ones take, as many users would.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

const PAUSE: Duration = Duration::from_millis(50);

pub struct Steady {
    stop: Arc<AtomicBool>,
    thread: JoinHandle<Vec<Request>>,
}

pub struct Request {
    /// Counted from the client's start.
    pub began: Duration,
    pub took: Duration,
    pub is_answered: bool,
}

pub struct Requests(pub Vec<Request>);

impl Steady {
    /// `ask` says whether it was answered.
    pub fn start(ask: impl Fn() -> bool + Send + Sync + 'static) -> Steady {
        let (stop, ask, start) = (Arc::<AtomicBool>::default(), Arc::new(ask), Instant::now());
        let stopped = stop.clone();
        let thread = thread::spawn(move || {
            let mut requests = Vec::new();
            while !stopped.load(Ordering::Relaxed) {
                let (ask, began) = (ask.clone(), start.elapsed());
                requests.push(thread::spawn(move || {
                    let is_answered = ask();
                    Request { began, took: start.elapsed() - began, is_answered }
                }));
                thread::sleep(PAUSE);
            }
            requests.into_iter().map(|request| request.join().expect("a request")).collect()
        });
        Steady { stop, thread }
    }

    /// Waits for the requests that have begun.
    pub fn finish(self) -> Requests {
        self.stop.store(true, Ordering::Relaxed);
        Requests(self.thread.join().expect("the client"))
    }
}

impl Requests {
    pub fn failed(&self) -> usize {
        self.0.iter().filter(|request| !request.is_answered).count()
    }

    pub fn longest_wait(&self) -> Duration {
        self.0.iter().filter(|it| it.is_answered).map(|it| it.took).max().unwrap_or_default()
    }

    /// When the last request began that failed.
    pub fn last_failure(&self) -> Duration {
        self.0.iter().rfind(|it| !it.is_answered).map(|it| it.began).unwrap_or_default()
    }
}

impl fmt::Display for Requests {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} of {} failed", self.failed(), self.0.len())?;
        match self.failed() {
            0 => write!(f, ", and the slowest took {:.1} s", self.longest_wait().as_secs_f64()),
            _ => write!(f, ", the last at {:.1} s", self.last_failure().as_secs_f64()),
        }
    }
}

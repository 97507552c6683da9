//! Posts Events on this Node, so that `kubectl get events` shows which proxy serves it and what
//! needs fixing.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use model::source::{Cause, Failure};
use serde_json::json;

use super::client::Client;
pub use super::event_series::EventType;
use super::event_series::{Next, Series, SeriesTable};
use super::wire::shorten;
use crate::{clock, threads};

const EVENTS: &str = "/api/v1/namespaces/default/events";
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
pub struct Recorder {
    table: Arc<Mutex<SeriesTable>>,
    has_changed: Arc<Condvar>,
}

impl Recorder {
    /// Starts the thread that writes.
    pub fn new(client: Client, node_name: &str) -> Recorder {
        let (recorder, node_name) = (Recorder::default(), node_name.to_owned());
        let in_thread = recorder.clone();
        if let Err(error) = threads::spawn("events", move || in_thread.run(&client, &node_name)) {
            log::debug!("cannot post events: {error}");
        }
        recorder
    }

    pub fn post(&self, event_type: EventType, reason: impl ToString, message: &str) {
        let (reason, message) = (reason.to_string(), shorten(message, 950));
        self.table().record(event_type, &reason, message, Instant::now());
        self.has_changed.notify_one();
    }

    fn table(&self) -> MutexGuard<'_, SeriesTable> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self, client: &Client, node_name: &str) -> ! {
        // We choose the names, so that a write which is repeated after a lost reply adds no Event.
        let process = RandomState::new().hash_one(node_name);
        loop {
            let table = self.table();
            match table.next(Instant::now()) {
                Next::Idle => drop(self.has_changed.wait(table)),
                Next::WaitUntil(at) => {
                    drop(self.has_changed.wait_timeout(table, at - Instant::now()))
                }
                Next::Write(series) => {
                    drop(table);
                    let name = format!("edge-kube-proxy-{process:016x}-{}", series.id);
                    let outcome = write(client, node_name, &name, &series)
                        .inspect_err(|failure| log::debug!("cannot post an event: {failure}"));
                    self.table().wrote(&series, outcome.map_err(|it| it.cause), Instant::now());
                }
            }
        }
    }
}

fn write(client: &Client, node_name: &str, name: &str, series: &Series) -> Result<(), Failure> {
    // Count back from now, because the clock may have been set since the Event happened.
    let date = |at: Instant| clock::rfc3339(clock::now() - at.elapsed().as_secs_f64());
    let event = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": name},
        // kubectl finds a Node's events under a uid equal to its name, as kubelet writes them.
        "involvedObject": {"kind": "Node", "name": node_name, "uid": node_name},
        "source": {"component": "edge-kube-proxy", "host": node_name},
        "type": format!("{:?}", series.event_type),
        "reason": series.reason,
        "message": series.message,
        "count": series.count,
        "firstTimestamp": date(series.first),
        "lastTimestamp": date(series.last),
    });
    let session = client.session(IDLE_TIMEOUT)?;
    let create = || session.post(EVENTS, &event);
    let update = || session.patch(&format!("{EVENTS}/{name}"), &event);
    match if series.is_on_server { update() } else { create() } {
        // The server has expired the Event.
        Err(Failure { cause: Cause::Status(404, _), .. }) if series.is_on_server => create(),
        Err(Failure { cause: Cause::Status(409, _), .. }) => update(),
        outcome => outcome,
    }
}

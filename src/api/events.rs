//! Posts Events on this Node, so that `kubectl get events` shows which proxy serves it and what
//! needs fixing.

use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use model::source::{Cause, Failure};
use serde_json::json;

use super::client::Client;
use super::wire::shorten;
use crate::{clock, threads};

/// While the server is unreachable, this many Events are queued. Further ones appear only in the
/// log.
const QUEUE_LENGTH: usize = 32;
const RETRY_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub enum EventType {
    Normal,
    Warning,
}

struct Event {
    event_type: EventType,
    reason: String,
    message: String,
}

pub struct Recorder {
    client: Client,
    node_name: String,
    /// The queue of the thread that posts. It is `None` until that thread has been started.
    queue: Option<SyncSender<Event>>,
}

impl Recorder {
    pub fn new(client: Client, node_name: &str) -> Recorder {
        Recorder { client, node_name: node_name.to_owned(), queue: None }
    }

    pub fn post(&mut self, event_type: EventType, reason: String, message: &str) {
        if self.queue.is_none() {
            let (queue, events) = mpsc::sync_channel(QUEUE_LENGTH);
            let (client, node_name) = (self.client.clone(), self.node_name.clone());
            let post_all =
                move || events.iter().for_each(|event| deliver(&client, &node_name, &event));
            let started = threads::spawn("events", post_all);
            self.queue = started
                .inspect_err(|error| log::debug!("cannot post events: {error}"))
                .ok()
                .map(|()| queue);
        }
        let event = Event { event_type, reason, message: shorten(message, 1000).into() };
        let _dropped_if_full = self.queue.as_ref().map(|queue| queue.try_send(event));
    }
}

fn deliver(client: &Client, node_name: &str, event: &Event) {
    while let Err(failure) = post(client, node_name, event) {
        log::debug!("cannot post an event: {failure}");
        if matches!(failure.cause, Cause::Refused | Cause::Forbidden | Cause::Status(..429, _)) {
            return;
        }
        std::thread::sleep(RETRY_AFTER);
    }
}

fn post(client: &Client, node_name: &str, event: &Event) -> Result<(), Failure> {
    let now = clock::rfc3339(clock::now());
    let object = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": "edge-kube-proxy-"},
        // kubectl finds a Node's events under a uid equal to its name, as kubelet writes them.
        "involvedObject": {"kind": "Node", "name": node_name, "uid": node_name},
        "source": {"component": "edge-kube-proxy", "host": node_name},
        "type": format!("{:?}", event.event_type),
        "reason": event.reason,
        "message": event.message,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    });
    client.session(RETRY_AFTER)?.post("/api/v1/namespaces/default/events", &object)
}

//! Warning events on our Node, so that `kubectl describe node` shows what needs fixing.

use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use serde_json::json;

use super::client::Client;
use super::wire::shorten;
use super::{Cause, Failure};
use crate::clock;

/// Events beyond this many are dropped while the server is away; the log still has them.
const QUEUE_LENGTH: usize = 32;
const RETRY_AFTER: Duration = Duration::from_secs(5);

struct Event {
    reason: &'static str,
    message: String,
}

pub struct Recorder {
    queue: SyncSender<Event>,
    /// The posting thread's part, kept here until the first event: a healthy node needs no thread.
    unstarted: Option<(Client, String, Receiver<Event>)>,
}

impl Recorder {
    pub fn new(client: Client, node_name: &str) -> Recorder {
        let (queue, events) = mpsc::sync_channel(QUEUE_LENGTH);
        Recorder { queue, unstarted: Some((client, node_name.to_owned(), events)) }
    }

    pub fn warn(&mut self, reason: &'static str, message: &str) {
        let _dropped_if_full =
            self.queue.try_send(Event { reason, message: shorten(message, 1000).into() });
        if let Some((client, node_name, events)) = self.unstarted.take() {
            let post_all =
                move || events.iter().for_each(|event| deliver(&client, &node_name, &event));
            if let Err(error) = super::spawn_thread("events", post_all) {
                log::warn!("cannot post events: {error}");
            }
        }
    }
}

fn deliver(client: &Client, node_name: &str, event: &Event) {
    while let Err(failure) = post(client, node_name, event) {
        log::debug!("cannot post an event: {failure}");
        if matches!(failure.cause, Cause::Refused | Cause::Status(..429, _)) {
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
        "type": "Warning",
        "reason": event.reason,
        "message": event.message,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    });
    client.session(RETRY_AFTER)?.post("/api/v1/namespaces/default/events", &object)
}

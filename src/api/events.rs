//! Posts Events on this Node, so that `kubectl get events` shows which proxy serves it and what
//! needs fixing.

use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use model::source::{Cause, Failure};
use serde_json::{Value, json};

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

pub struct Recorder {
    node_name: String,
    queue: SyncSender<Value>,
}

impl Recorder {
    /// Starts the thread that posts.
    pub fn new(client: Client, node_name: &str) -> Recorder {
        let (queue, events) = mpsc::sync_channel(QUEUE_LENGTH);
        let post_all = move || events.iter().for_each(|event| deliver(&client, event));
        if let Err(error) = threads::spawn("events", post_all) {
            log::debug!("cannot post events: {error}");
        }
        Recorder { node_name: node_name.to_owned(), queue }
    }

    pub fn post(&self, event_type: EventType, reason: impl ToString, message: &str) {
        let _dropped_if_full = self.queue.try_send(json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": "edge-kube-proxy-"},
            // kubectl finds a Node's events under a uid equal to its name, as kubelet writes them.
            "involvedObject": {"kind": "Node", "name": self.node_name, "uid": self.node_name},
            "source": {"component": "edge-kube-proxy", "host": self.node_name},
            "type": format!("{event_type:?}"),
            "reason": reason.to_string(),
            "message": shorten(message, 1000),
            "count": 1,
        }));
    }
}

fn deliver(client: &Client, mut event: Value) {
    while let Err(failure) = post(client, &mut event) {
        log::debug!("cannot post an event: {failure}");
        if matches!(failure.cause, Cause::Refused | Cause::Forbidden | Cause::Status(..429, _)) {
            return;
        }
        std::thread::sleep(RETRY_AFTER);
    }
}

fn post(client: &Client, event: &mut Value) -> Result<(), Failure> {
    event["firstTimestamp"] = clock::rfc3339(clock::now()).into();
    event["lastTimestamp"] = event["firstTimestamp"].clone();
    client.session(RETRY_AFTER)?.post("/api/v1/namespaces/default/events", event)
}

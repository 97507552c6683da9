//! The requests that keep one kind of object current. The `control` crate decides which request
//! comes next, and `list.rs` has the lists.

use std::hash::{BuildHasher, RandomState};
use std::io::ErrorKind;
use std::ops::Range;
use std::time::{Duration, Instant};

use model::objects::Kind;
use model::source::{
    Cause, Content, DEAD_PATH_WITHIN, Failure, HEALTHY_WATCH, Item, Outcome, Request, Restarts,
    Server, Update,
};
use serde_json::Value;

use super::Resource;
use super::client::{Body, Channel, Client};
use super::resource::escape;
use super::stream::{self, RawJson, Splitter};
use super::transport::Patience;
use super::wire::{self, Parser};

/// The server allows itself 60 s to answer.
pub(super) const LONGEST_ANSWER: Duration = Duration::from_secs(65);
/// The `timeoutSeconds` of a watch is drawn from this range. A server may send nothing during a
/// watch, but it must end the watch on time, so a longer silence means that it has stalled.
const WATCH_SECONDS: Range<f64> = 260.0..280.0;
const WATCH_GRACE: Duration = Duration::from_secs(10);

pub struct Watcher<S> {
    pub(super) channel: Channel,
    pub(super) kind: Kind,
    pub(super) node_name: String,
    pub(super) resource: Resource,
    /// Returns the version that an earlier process had reached, or 0. It is rarely needed.
    pub saved_version: Box<dyn Fn() -> u64 + Send>,
    parser: Parser,
    pub(super) send: S,
}

impl<S: FnMut(Update)> Watcher<S> {
    pub fn new(client: &Client, kind: Kind, node_name: &str, send: S) -> Self {
        Watcher {
            channel: client.channel(),
            kind,
            node_name: node_name.to_owned(),
            resource: Resource::of(kind),
            saved_version: Box::new(|| 0),
            parser: Parser::default(),
            send,
        }
    }

    pub fn perform(&mut self, request: &Request, restarts: &Restarts) -> Result<Outcome, Failure> {
        let outcome = match request {
            Request::List => self.list(false),
            Request::ListInPages => self.list(true),
            Request::Watch(from, least) => {
                self.watch(from, *least, restarts).map_err(|it| self.failed_at("watching", it))
            }
        };
        match &outcome {
            Ok(Outcome::Expired) => (self.send)(Update::Stale(self.kind, Duration::ZERO)),
            Ok(Outcome::Restarted) => {
                log::info!("the API server may have restarted; listing {} again", self.resource);
                (self.send)(Update::Stale(self.kind, Duration::ZERO));
            }
            Ok(_) => {}
            Err(failure) => {
                if matches!(failure.cause, Cause::Untrusted | Cause::OutOfDate) {
                    self.channel.reset_tls();
                }
                (self.send)(Update::Failed(self.kind, failure.clone()));
            }
        }
        outcome
    }

    /// Names the resource in a failure that may concern it alone.
    pub(super) fn failed_at(&self, verb: &str, failure: Failure) -> Failure {
        use Cause::{BadReply, Forbidden, Status, Truncated, Unanswered};
        match failure.cause {
            Forbidden | Status(..) | Unanswered | Truncated | BadReply => {
                failure.cause.because(format!("{verb} {} at {failure}", self.resource))
            }
            _ => failure,
        }
    }

    pub(super) fn reach(&self, version: &str) {
        if let Some(reached) = self.channel.client.versions().get_mut(self.kind as usize) {
            *reached = version.parse().unwrap_or(0);
        }
    }

    pub(super) fn known_version(&self) -> u64 {
        let reached = self.channel.client.versions().get(self.kind as usize).copied().unwrap_or(0);
        if reached == 0 { (self.saved_version)() } else { reached }
    }

    /// Parses one object. An invalid object is reported as unreadable, and the others are still
    /// used. Text that is not JSON fails the whole reply, because it is unknown which object it
    /// held.
    pub(super) fn read_object(&mut self, raw: &RawJson) -> Result<Item, stream::Error> {
        if let Some(limit) = raw.exceeded_limit {
            return Ok(wire::unreadable(self.resource, raw.json, limit));
        }
        let item = self.parser.parse(self.resource, raw.json);
        if item.content == Content::Unreadable {
            serde_json::from_slice::<serde::de::IgnoredAny>(raw.json)
                .map_err(|error| stream::Error::Malformed(format!("not valid JSON: {error}")))?;
        }
        Ok(item)
    }

    fn watch(
        &mut self,
        from: &str,
        least: Server,
        restarts: &Restarts,
    ) -> Result<Outcome, Failure> {
        let Range { start, end } = WATCH_SECONDS;
        let length = Duration::from_secs((start + (end - start) * random()) as u64);
        let silence = length + WATCH_GRACE;
        let session = self.channel.session(Patience {
            answer: LONGEST_ANSWER,
            silence,
            restarts: Some(restarts.clone()),
        })?;
        let url = format!(
            "{}&watch=true&allowWatchBookmarks=true{}{}&timeoutSeconds={}",
            self.resource.url(&self.node_name),
            if from.is_empty() { "" } else { "&resourceVersion=" },
            escape(from),
            length.as_secs(),
        );
        let body = match session.get(&url) {
            _ if restarts.is_unlisted() => return Ok(Outcome::Restarted),
            Err(Failure { cause: Cause::Status(410, _), .. }) => None,
            body => Some(body?),
        };
        if self.channel.compare_server() < least {
            return Ok(Outcome::Restarted);
        }
        let Some(body) = body else { return Ok(Outcome::Expired) };
        (self.send)(Update::Watching(self.kind));
        let (began, mut version) = (Instant::now(), from.to_owned());
        let (end, silent_for) = self.follow(body, &mut version);
        let bad_reply = |cause: String| Err(session.named(Cause::BadReply.because(cause)));
        let outcome = match end {
            _ if restarts.is_unlisted() => Outcome::Restarted,
            Ok(None) => Outcome::At(version),
            Ok(Some(status)) if is_expired(&status) => Outcome::Expired,
            Ok(Some(status)) => {
                return bad_reply(format!("error {} {}", status["code"], status["reason"]));
            }
            Err(stream::Error::Malformed(cause)) => return bad_reply(cause),
            Err(stream::Error::Io(error)) if error.kind() != ErrorKind::UnexpectedEof => {
                // Unless the server has stalled, the path was known to work until lately.
                let most = if silent_for < silence { DEAD_PATH_WITHIN } else { silent_for };
                (self.send)(Update::Stale(self.kind, silent_for.min(most)));
                // A reset shows that the path works, so the next request may succeed at once.
                if error.kind() != ErrorKind::BrokenPipe {
                    let failure = session.named(Cause::Unreachable.because(error));
                    (self.send)(Update::Failed(self.kind, failure));
                }
                Outcome::Broken(version)
            }
            Err(_) => Outcome::Closed(version, silent_for),
        };
        // A watch that ends at once is followed by a wait, during which changes are missed.
        if began.elapsed() <= HEALTHY_WATCH {
            (self.send)(Update::Stale(self.kind, Duration::ZERO));
        }
        Ok(outcome)
    }

    /// Passes events on until the watch ends. Returns the Status of an error event, if that ended
    /// it, and how long it had been silent.
    fn follow(
        &mut self,
        body: Body,
        version: &mut String,
    ) -> (Result<Option<Value>, stream::Error>, Duration) {
        let mut events = Splitter::new(body);
        loop {
            let silent_since = Instant::now();
            let end = match events.next_object() {
                Ok(Some(event)) => match self.read_event(&event, version) {
                    Ok(None) => continue,
                    end => end,
                },
                end => end.map(|_| None),
            };
            return (end, silent_since.elapsed());
        }
    }

    /// Passes one event on, or returns the Status of an error event.
    fn read_event(
        &mut self,
        event: &RawJson,
        version: &mut String,
    ) -> Result<Option<Value>, stream::Error> {
        let field = |name| {
            stream::field(event.json, name)
                .ok_or_else(|| stream::Error::Malformed(format!("an event has no `{name}`")))
        };
        let object = RawJson { json: field("object")?, exceeded_limit: event.exceeded_limit };
        let update = match field("type")? {
            b"\"ADDED\"" | b"\"MODIFIED\"" => Some(Update::Changed(self.read_object(&object)?)),
            b"\"DELETED\"" => Some(Update::Deleted(self.kind, self.read_object(&object)?.name)),
            b"\"ERROR\"" => {
                return Ok(Some(serde_json::from_slice(object.json).unwrap_or_default()));
            }
            // For a bookmark or an unknown event type, only the resourceVersion is used.
            _ => None,
        };
        let seen = wire::metadata_field(object.json, "resourceVersion");
        // A server whose lists have no version cannot resume a watch from that of an object.
        if !seen.is_empty() && !version.is_empty() {
            self.reach(&seen);
            *version = seen;
        }
        update.into_iter().for_each(&mut self.send);
        Ok(None)
    }
}

/// Whether an error event says that our version is one the server cannot watch from.
fn is_expired(status: &Value) -> bool {
    let too_large =
        status["message"].as_str().is_some_and(|m| m.contains("Too large resource version"));
    status["code"] == 410 || too_large
}

/// A random number between 0 and 1.
pub fn random() -> f64 {
    (RandomState::new().hash_one(()) >> 11) as f64 / (1u64 << 53) as f64
}

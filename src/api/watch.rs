//! The list and watch requests that keep one kind of object current. The `control` crate decides
//! which request comes next.

use std::hash::{BuildHasher, RandomState};
use std::io::Read;
use std::ops::Range;
use std::time::Duration;

use model::objects::Kind;
use model::source::{Cause, Content, Failure, Item, Outcome, Request, Update};
use serde_json::Value;

use super::Resource;
use super::client::{Channel, Client, Session};
use super::last_change::LastChange;
use super::link::Role;
use super::resource::escape;
use super::stream::{self, ListMetadata, RawJson, Splitter};
use super::wire::{self, Parser};
use crate::document::MIB;

const PAGE_SIZE: usize = 500;
/// A list that exceeds any of these limits is refused, because it may never end.
const MAX_LIST_OBJECTS: usize = 100_000;
const MAX_LIST_BYTES: u64 = 512 * MIB;
const MAX_PAGES: usize = 2_000;
const LIST_IDLE_TIMEOUT: Duration = Duration::from_secs(20);
/// The `timeoutSeconds` of a watch is drawn from one of these ranges. A server may send nothing
/// during a watch, but it must end the watch on time, so a longer silence means that it has
/// stalled. Each new watch costs over a kilobyte, so only the primary connection's watches are
/// short.
const PRIMARY_WATCH_SECONDS: Range<f64> = 260.0..285.0;
const SECONDARY_WATCH_SECONDS: Range<f64> = 1500.0..1780.0;
const WATCH_GRACE: Duration = Duration::from_secs(10);
/// EndpointSlices use the primary connection. Their changes matter most, and they change most
/// often, which saves keepalives.
const PRIMARY_KIND: Kind = Kind::Slice;

pub struct Watcher<S> {
    channel: Channel,
    kind: Kind,
    node_name: String,
    resource: Resource,
    parser: Parser,
    last_change: Option<LastChange>,
    /// The link's count of full TLS handshakes when the server last answered. It is `None` after a
    /// 5xx reply, which may be a load balancer's way to say that the server is down.
    full_handshakes: Option<u32>,
    send: S,
}

impl<S: FnMut(Update)> Watcher<S> {
    pub fn new(client: Client, kind: Kind, node_name: &str, send: S) -> Self {
        let (node_name, resource) = (node_name.to_owned(), Resource::of(kind));
        let channel =
            client.channel(if kind == PRIMARY_KIND { Role::Primary } else { Role::Secondary });
        Watcher {
            channel,
            kind,
            node_name,
            resource,
            parser: Parser::default(),
            last_change: None,
            full_handshakes: None,
            send,
        }
    }

    pub fn perform(&mut self, request: &Request) -> Result<Outcome, Failure> {
        let outcome = match request {
            Request::List => self.list().map(Outcome::At),
            Request::Watch(version) => self.watch(version),
            Request::Verify(version) => self.verify(version),
        };
        outcome.inspect_err(|failure| {
            match failure.cause {
                Cause::Untrusted | Cause::OutOfDate => self.channel.reset_tls(),
                Cause::Status(500.., _) => self.full_handshakes = None,
                _ => {}
            }
            (self.send)(Update::Failed(self.kind, failure.clone()));
        })
    }

    /// Sends one complete list, and returns its version.
    pub fn list(&mut self) -> Result<String, Failure> {
        let session = self.channel.session(LIST_IDLE_TIMEOUT)?;
        // Try EndpointSlices again, because the server may have been upgraded since the last list.
        self.resource = Resource::of(self.kind);
        let mut page_size = Some(PAGE_SIZE);
        loop {
            match self.list_pages(&session, page_size) {
                Err(failure)
                    if self.resource == Resource::EndpointSlices
                        && lacks_slices(&session, &failure) =>
                {
                    log::debug!("the server has no EndpointSlice v1; reading Endpoints");
                    self.resource = Resource::Endpoints;
                }
                // The `continue` token expired between two pages, so list again without paging.
                Err(Failure { cause: Cause::Status(410, _), .. }) if page_size.is_some() => {
                    page_size = None;
                }
                result => return result,
            }
        }
    }

    fn list_pages(
        &mut self,
        session: &Session,
        page_size: Option<usize>,
    ) -> Result<String, Failure> {
        // No resourceVersion is sent: the server's cache may be stale, and ignores `limit`.
        let limit = page_size.map_or(String::new(), |size| format!("&limit={size}"));
        let first_page = self.resource.url(&self.node_name) + &limit;
        let resource = self.resource;
        let malformed = |cause: &dyn std::fmt::Display| {
            session.named(Cause::BadReply.because(format!("listing {resource}: {cause}")))
        };
        let (mut url, mut objects, mut bytes_left) = (first_page.clone(), 0, MAX_LIST_BYTES);
        for page in 0..MAX_PAGES {
            // A failure on a later page wastes the earlier ones, so report it as a truncated list,
            // which backs off for longer.
            let wasted = |failure: Failure| match failure.cause {
                Cause::Unreachable | Cause::Status(500.., None) if page > 0 => {
                    Failure { cause: Cause::Truncated, ..failure }
                }
                _ => failure,
            };
            let mut body = session.get(&url).map_err(wasted)?.take(bytes_left);
            if page == 0 {
                self.last_change = None;
                (self.send)(Update::ListBegins(self.kind));
            }
            let metadata = Splitter::new(&mut body).list(&mut |raw| {
                objects += 1;
                if objects > MAX_LIST_OBJECTS {
                    return Err(stream::Error::Malformed(format!(
                        "over {MAX_LIST_OBJECTS} objects"
                    )));
                }
                let item = self.read_object(&raw)?;
                LastChange::record(&mut self.last_change, raw.json, false);
                (self.send)(Update::Listed(item));
                Ok(())
            });
            if metadata.is_ok() {
                finish(&mut body);
            }
            bytes_left = body.limit();
            match metadata {
                Ok(ListMetadata { r#continue: Some(token), .. }) if !token.is_empty() => {
                    url = format!("{first_page}&continue={}", escape(&token));
                }
                Ok(ListMetadata { resource_version, .. }) => {
                    let version =
                        resource_version.ok_or_else(|| malformed(&"no resourceVersion"))?;
                    (self.send)(Update::ListEnds(self.kind));
                    return Ok(version);
                }
                Err(_) if bytes_left == 0 => return Err(malformed(&"larger than 512 MiB")),
                Err(error @ stream::Error::Malformed(_)) => return Err(malformed(&error)),
                Err(cut) => return Err(Failure { cause: Cause::Truncated, ..malformed(&cut) }),
            }
        }
        Err(malformed(&format!("over {MAX_PAGES} pages")))
    }

    /// Parses one object. An invalid object is reported as unreadable, and the others are still
    /// used. Text that is not JSON fails the whole reply, because it is unknown which object it
    /// held.
    fn read_object(&mut self, raw: &RawJson) -> Result<Item, stream::Error> {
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

    fn verify(&mut self, version: &str) -> Result<Outcome, Failure> {
        let session = self.channel.session(LIST_IDLE_TIMEOUT)?;
        // Use only a field selector. With the list's label selector, YurtHub would cache this
        // answer as the whole list.
        let selector = LastChange::selector(self.last_change.as_ref());
        let url = format!("{}?fieldSelector={selector}&limit=1", self.resource.path());
        let (mut body, mut found) = (session.get(&url)?.take(MAX_LIST_BYTES), None);
        let list = Splitter::new(&mut body).list(&mut |raw| {
            found = found.or_else(|| self.last_change.as_ref()?.version_in(raw.json));
            Ok(())
        });
        let current = match list {
            Ok(list) => list.resource_version.and_then(|text| text.parse::<u64>().ok()),
            Err(stream::Error::Malformed(_)) => return Ok(Outcome::Expired),
            Err(cut) => return Err(session.named(Cause::Unreachable.because(cut))),
        };
        finish(&mut body);
        let has_kept_running = self.full_handshakes == Some(self.channel.link().full_handshakes());
        let has_our_history =
            current.zip(version.parse().ok()).is_some_and(|(theirs, ours)| theirs >= ours)
                && self
                    .last_change
                    .as_ref()
                    .is_none_or(|last_change| last_change.is_confirmed(found, has_kept_running));
        if !has_our_history {
            log::info!(
                "the API server may have been restored from a backup; listing {} again",
                self.resource
            );
        }
        Ok(if has_our_history { Outcome::At(version.to_owned()) } else { Outcome::Expired })
    }

    fn watch(&mut self, from: &str) -> Result<Outcome, Failure> {
        let Range { start, end } =
            if self.kind == PRIMARY_KIND { PRIMARY_WATCH_SECONDS } else { SECONDARY_WATCH_SECONDS };
        let length = Duration::from_secs_f64(start + (end - start) * random());
        let session = self.channel.session(length + WATCH_GRACE)?;
        let url = format!(
            "{}&watch=true&allowWatchBookmarks=true&resourceVersion={}&timeoutSeconds={}",
            self.resource.url(&self.node_name),
            escape(from),
            length.as_secs(),
        );
        let mut events = match session.get(&url) {
            Err(Failure { cause: Cause::Status(410, _), .. }) => return Ok(Outcome::Expired),
            body => Splitter::new(body?),
        };
        (self.send)(Update::Watching(self.kind));
        let mut version = from.to_owned();
        let cause = loop {
            self.full_handshakes = Some(self.channel.link().full_handshakes());
            let handled = match events.next_object() {
                Ok(Some(event)) => self.read_event(&event, &mut version),
                Ok(None) => return Ok(Outcome::At(version)),
                Err(error) => Err(error),
            };
            match handled {
                Ok(None) => {}
                Ok(Some(status)) if is_expired(&status) => return Ok(Outcome::Expired),
                Ok(Some(status)) => break format!("error {} {}", status["code"], status["reason"]),
                Err(stream::Error::Malformed(cause)) => break cause,
                Err(cut) => {
                    log::debug!("the watch of {} broke: {cut}", self.resource);
                    return Ok(Outcome::Broken(version));
                }
            }
        };
        Err(session.named(Cause::BadReply.because(format!("watching {}: {cause}", self.resource))))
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
        if let Some(update) = update {
            LastChange::record(
                &mut self.last_change,
                object.json,
                matches!(update, Update::Deleted(..)),
            );
            (self.send)(update);
        }
        let seen = wire::metadata_field(object.json, "resourceVersion");
        if !seen.is_empty() {
            *version = seen;
        }
        Ok(None)
    }
}

/// Reads a body to its end, which lets ureq reuse the connection for the next request.
fn finish(body: &mut impl Read) {
    let _closed_instead = body.read(&mut [0; 64]).and(body.read(&mut [0]));
}

/// Whether a failed list means that the server has no EndpointSlice v1. An old server answers 403
/// and not 404, because its proxy role does not cover that resource.
fn lacks_slices(session: &Session, failure: &Failure) -> bool {
    let is_absent = |failure: &Failure| matches!(failure.cause, Cause::Status(404, _));
    is_absent(failure)
        || (failure.cause == Cause::Forbidden
            && session.get("/apis/discovery.k8s.io/v1").is_err_and(|failure| is_absent(&failure)))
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

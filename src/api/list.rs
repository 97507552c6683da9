//! Lists one kind of object.
//!
//! A list is asked for in one piece and with kube-proxy's selector, because YurtHub replaces its
//! offline cache with whatever a list returns. The reply is streamed, so its size costs no memory.

use std::io::{ErrorKind, Read};
use std::time::{Duration, Instant};

use model::objects::Kind;
use model::source::{Cause, Failure, Outcome, Update};

use super::Resource;
use super::client::{Body, Session};
use super::resource::escape;
use super::stream::{self, ListMetadata, Splitter};
use super::transport::Patience;
use super::watch::{LONGEST_ANSWER, Watcher};
use crate::document::MIB;

const PAGE_SIZE: usize = 500;
/// A list that exceeds any of these limits is refused, because it may never end.
const MAX_OBJECTS: usize = 100_000;
const MAX_BYTES: u64 = 512 * MIB;
const MAX_PAGES: usize = 2_000;
/// If etcd is down, the server takes a minute to say so. Its cache is asked after this long.
const PROMPT_ANSWER: Duration = Duration::from_secs(10);
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
/// A page is asked for again for this long, which is how long its `continue` token is good for.
const REPEAT_PAGE_FOR: Duration = Duration::from_secs(300);

/// Where the server is to take the objects from.
#[derive(Clone, Copy, PartialEq)]
enum ServedBy {
    /// etcd's own state. It wins over all that we know, so a restored backup does too.
    Etcd { is_paged: bool },
    /// The server's cache, which may lag.
    Cache,
}

impl<S: FnMut(Update)> Watcher<S> {
    /// Sends one complete list.
    pub fn list(&mut self, is_paged: bool) -> Result<Outcome, Failure> {
        let listed = self.list_freshest(is_paged).map_err(|it| self.failed_at("listing", it));
        let cause = listed.as_ref().err().map(|failure| failure.cause);
        match cause {
            Some(Cause::Status(429, _)) => {}
            // SuperEdge's proxy serves a Node only by its name, and a role may allow no more.
            Some(Cause::Status(..) | Cause::Forbidden | Cause::Unanswered | Cause::BadReply)
                if self.kind == Kind::Node && self.get_node().is_some() =>
            {
                return Ok(Outcome::Polled);
            }
            _ => {}
        }
        self.channel.compare_server();
        listed.map(Outcome::At)
    }

    /// Lists the latest objects, or else the cached ones, and returns their version.
    fn list_freshest(&mut self, is_paged: bool) -> Result<String, Failure> {
        let (began, latest) = (Instant::now(), ServedBy::Etcd { is_paged });
        let answer = if is_paged { LONGEST_ANSWER } else { PROMPT_ANSWER };
        let failure = match self.list_from(latest, answer) {
            Ok(version) => return Ok(version),
            Err(failure) => failure,
        };
        let is_late = failure.cause == Cause::Unanswered && began.elapsed() >= answer;
        if !is_late
            && !matches!(failure.cause, Cause::Status(500 | 504, _) | Cause::Status(503, None))
        {
            return Err(failure);
        }
        log::debug!("{failure}; listing {} from the server's cache", self.resource);
        match self.list_from(ServedBy::Cache, LONGEST_ANSWER) {
            // The server may only be slow.
            Err(failure) if is_late && failure.cause == Cause::BadReply => {
                self.list_from(latest, LONGEST_ANSWER)
            }
            cached => cached,
        }
    }

    fn list_from(&mut self, served_by: ServedBy, answer: Duration) -> Result<String, Failure> {
        let session =
            self.channel.session(Patience { answer, silence: LONGEST_SILENCE, restarts: None })?;
        // Try EndpointSlices again, because the server may have been upgraded since the last list.
        self.resource = Resource::of(self.kind);
        let version = match self.read_pages(&session, served_by) {
            Err(failure)
                if self.resource == Resource::EndpointSlices
                    && lacks_slices(&session, &failure) =>
            {
                log::debug!("the server has no EndpointSlice v1; reading Endpoints");
                self.resource = Resource::Endpoints;
                self.read_pages(&session, served_by)?
            }
            result => result?,
        };
        let known = if served_by == ServedBy::Cache { self.known_version() } else { 0 };
        if version.parse().unwrap_or(0) < known {
            return Err(session.named(Cause::BadReply.because(format!(
                "etcd does not answer, and the server's cache is at version {version}, older than \
                 the {known} that this node has seen"
            ))));
        }
        self.reach(&version);
        (self.send)(Update::ListEnds(self.kind));
        Ok(version)
    }

    fn read_pages(&mut self, session: &Session, served_by: ServedBy) -> Result<String, Failure> {
        let url = self.resource.url(&self.node_name)
            + &match served_by {
                ServedBy::Etcd { is_paged: false } => String::new(),
                ServedBy::Etcd { is_paged: true } => format!("&limit={PAGE_SIZE}"),
                ServedBy::Cache => "&resourceVersion=0".into(),
            };
        let malformed =
            |cause: &dyn ToString| session.named(Cause::BadReply.because(cause.to_string()));
        let (mut body, mut objects) = (session.get(&url)?.take(MAX_BYTES), 0);
        (self.send)(Update::ListBegins(self.kind));
        for _ in 0..MAX_PAGES {
            let metadata = Splitter::new(&mut body).list(&mut |raw| {
                objects += 1;
                if objects > MAX_OBJECTS {
                    return Err(stream::Error::Malformed(format!("over {MAX_OBJECTS} objects")));
                }
                let item = self.read_object(&raw)?;
                (self.send)(Update::Listed(item));
                Ok(())
            });
            let ListMetadata { resource_version, r#continue } = match metadata {
                Ok(metadata) => metadata,
                Err(_) if body.limit() == 0 => return Err(malformed(&"larger than 512 MiB")),
                Err(error @ stream::Error::Malformed(_)) => return Err(malformed(&error)),
                // Pages would not help over a link that has died.
                Err(stream::Error::Io(error)) if error.kind() == ErrorKind::TimedOut => {
                    return Err(session.named(Cause::Unreachable.because(error)));
                }
                Err(cut) => return Err(session.named(Cause::Truncated.because(cut))),
            };
            finish(&mut body);
            let Some(token) = r#continue.filter(|token| !token.is_empty()) else {
                // SuperEdge's proxy gives no version, and gives no items before it has synced.
                let version = resource_version.unwrap_or_default();
                return match version.is_empty() && objects == 0 {
                    true => Err(malformed(&"the list has neither a resourceVersion nor any item")),
                    false => Ok(version),
                };
            };
            // The token holds the version, and the server refuses to be given both.
            let url = url.trim_end_matches("&resourceVersion=0");
            body = next_page(session, &format!("{url}&continue={}", escape(&token)))?
                .take(body.limit());
        }
        Err(malformed(&format!("over {MAX_PAGES} pages")))
    }

    /// Reads the Node by its name, and sends it as a list of one.
    fn get_node(&mut self) -> Option<()> {
        let patience =
            Patience { answer: LONGEST_ANSWER, silence: LONGEST_SILENCE, restarts: None };
        let path = format!("{}/{}", self.resource.path(), escape(&self.node_name));
        let mut body = self.channel.session(patience).ok()?.get(&path).ok()?;
        let item = self.read_object(&Splitter::new(&mut body).next_object().ok()??).ok()?;
        finish(&mut body);
        (*item.name == self.node_name).then(|| {
            let kind = self.kind;
            [
                Update::ListBegins(kind),
                Update::Listed(item),
                Update::ListEnds(kind),
                Update::Watching(kind),
            ]
            .into_iter()
            .for_each(&mut self.send)
        })
    }
}

/// Asks for a page after the first, and asks again while the server is busy.
fn next_page(session: &Session, url: &str) -> Result<Body, Failure> {
    let began = Instant::now();
    loop {
        let failure = match session.get(url) {
            Ok(body) => return Ok(body),
            Err(failure) => failure,
        };
        let wait = match failure.cause {
            Cause::Status(429 | 500.., Some(seconds)) => Duration::from_secs(seconds.max(1).into()),
            Cause::Status(429, None) => Duration::from_secs(1),
            _ => REPEAT_PAGE_FOR,
        };
        if began.elapsed() + wait >= REPEAT_PAGE_FOR {
            // The earlier pages are wasted, and a truncated list backs off for longer.
            return Err(Failure { cause: Cause::Truncated, ..failure });
        }
        std::thread::sleep(wait);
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

//! Watchers that the real reconnect machine drives, over a fake connection that pings.

use std::time::{Duration, Instant};

use control::watch::Reconnects;
use model::objects::Kind;
use model::source::*;

use crate::World;
use crate::faults::Trouble;
use crate::time::{millis, seconds};

pub const PING_AFTER: Duration = Duration::from_secs(22);

pub struct FakeWatcher {
    kind: Kind,
    reconnects: Reconnects,
    /// When the next request is made, or when the open watch is to end.
    due: Instant,
    /// Since when the request has waited for a connection.
    connecting_since: Option<Instant>,
    open: Option<OpenWatch>,
    /// The server's process that answered last, by the number of restores before it.
    process: usize,
    is_refused: bool,
}

struct OpenWatch {
    since: Instant,
    /// When the last packet came back.
    heard_at: Instant,
    /// The version up to which it has told.
    told: usize,
    /// Whether a balancer acknowledges its packets, and forwards none.
    is_stalled: bool,
    restarts: Restarts,
}

impl FakeWatcher {
    pub fn new(kind: Kind, restarts: &Restarts, now: Instant) -> FakeWatcher {
        FakeWatcher {
            kind,
            reconnects: Reconnects::new(restarts.clone()),
            due: now + millis(20),
            connecting_since: None,
            open: None,
            process: 0,
            is_refused: false,
        }
    }

    pub fn advance(&mut self, world: &World, updates: &mut Vec<Update>) {
        let now = world.clock.now();
        // A new credential file ends the wait.
        if self.is_refused && !world.has(Trouble::CredentialRefused) {
            (self.is_refused, self.due) = (false, self.due.min(now + millis(500)));
        }
        let (began, outcome) = match &self.open {
            Some(watch) => (watch.since, self.follow(world, updates).map(Ok)),
            None if world.clock.has_come(self.due) => {
                (*self.connecting_since.get_or_insert(now), self.request(world, updates))
            }
            None => return,
        };
        if let Some(outcome) = outcome {
            match &outcome {
                Err(failure) => updates.push(Update::Failed(self.kind, failure.clone())),
                Ok(Outcome::Expired | Outcome::Restarted | Outcome::Broken(_)) => {
                    updates.push(Update::Stale(self.kind, Duration::ZERO))
                }
                Ok(_) => {}
            }
            let wait = self.reconnects.step(began, now, outcome, world.below(1000) as f64 / 1000.0);
            (self.open, self.connecting_since) = (None, None);
            self.due = now + wait + millis(5 + world.below(30));
        }
        world.clock.has_come(self.due);
    }

    /// `None` while it connects, and once a watch is open.
    fn request(
        &mut self,
        world: &World,
        updates: &mut Vec<Update>,
    ) -> Option<Result<Outcome, Failure>> {
        let (mut server, kind, now) = (world.server.borrow_mut(), self.kind, world.clock.now());
        let (request, restarts) = self.reconnects.begin();
        server.requests += 1;
        if world.has(Trouble::LinkCut) {
            self.due = now + seconds(3);
            let has_timed_out = self.connecting_since.is_some_and(|at| now - at >= seconds(30));
            return has_timed_out.then(|| Err(Cause::Unreachable.because("timed out")));
        }
        if world.has(Trouble::ServerAway) {
            return Some(Err(Cause::Unreachable.because("connection refused")));
        }
        if world.has(Trouble::CredentialRefused) {
            self.is_refused = true;
            return Some(Err(Cause::Refused.because("401")));
        }
        if kind == Kind::Node && world.has(Trouble::NodeForbidden) {
            return Some(Err(Cause::Forbidden.because("403")));
        }
        let is_same = std::mem::replace(&mut self.process, server.restores) == server.restores;
        let Request::Watch(from, least) = request else {
            server.lists += 1;
            let items = server.objects.values().filter(|item| item.kind == kind).cloned();
            updates.push(Update::ListBegins(kind));
            updates.extend(items.map(Update::Listed).chain([Update::ListEnds(kind)]));
            return Some(Ok(Outcome::At(server.version().to_string())));
        };
        let told = from.parse().expect("a version");
        if (if is_same { Server::Same } else { Server::Other }) < *least {
            return Some(Ok(Outcome::Restarted));
        }
        if told < server.compacted_to {
            return Some(Ok(Outcome::Expired));
        }
        updates.push(Update::Watching(kind));
        let restarts = restarts.clone();
        self.open =
            Some(OpenWatch { since: now, heard_at: now, told, is_stalled: false, restarts });
        self.due = now + seconds(260 + world.below(20));
        drop(server);
        self.follow(world, updates).map(Ok)
    }

    fn follow(&mut self, world: &World, updates: &mut Vec<Update>) -> Option<Outcome> {
        let (server, watch, now) = (world.server.borrow(), self.open.as_mut()?, world.clock.now());
        let (kind, version, silence) = (self.kind, watch.told.to_string(), now - watch.heard_at);
        if watch.restarts.is_unlisted() {
            return Some(Outcome::Restarted);
        }
        watch.is_stalled |= world.has(Trouble::WatchStalls(kind));
        if watch.is_stalled || world.has(Trouble::LinkCut) {
            let limit = match watch.is_stalled {
                true => self.due + seconds(10),
                false => watch.heard_at + DEAD_PATH_WITHIN,
            };
            return world.clock.has_come(limit).then(|| {
                let failure = Cause::Unreachable.because("timed out");
                updates.extend([Update::Stale(kind, silence), Update::Failed(kind, failure)]);
                Outcome::Broken(version)
            });
        }
        if world.has(Trouble::ServerAway) || world.has(Trouble::CredentialRefused) {
            return Some(Outcome::Closed(version, silence));
        }
        // The server has restarted during a cut. Its reset or its old FIN answers the next ping.
        if self.process != server.restores {
            let ends = [Outcome::Broken(version.clone()), Outcome::Closed(version, silence)];
            return (silence >= PING_AFTER).then(|| ends[world.below(2)].clone());
        }
        // A watch from the server's future waits in silence.
        for item in server.history.iter().skip(watch.told).filter(|item| item.kind == kind) {
            watch.heard_at = now;
            updates.push(match item.content {
                Content::Ignored => Update::Deleted(item.kind, item.name.clone()),
                _ => Update::Changed(item.clone()),
            });
        }
        watch.told = server.version().max(watch.told);
        if silence >= PING_AFTER {
            watch.heard_at = now;
        }
        (now >= self.due).then(|| Outcome::At(watch.told.to_string()))
    }
}

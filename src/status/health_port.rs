//! The health port, which has a thread of its own. Planning the rules of thousands of Services keeps
//! the event loop busy for seconds on a small board, and kubelet waits only one for an answer.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use control::{Control, FamilyView};
use model::net::{Family, PerFamily};
use serde_json::json;
use socket2::Socket;
use tokio::sync::{mpsc, oneshot};

use super::http::{self, Response, Server};
use crate::{clock, threads};

/// The event loop runs every second, so after this long it is stuck.
const STUCK_AFTER: Duration = Duration::from_secs(60);

/// What the event loop last said of its health. Its clones share that.
#[derive(Clone, Default)]
pub struct Health(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    verdict: Option<Verdict>,
    answers: [[u64; 2]; 2],
}

struct Verdict {
    at: Instant,
    is_live: bool,
    is_healthy: bool,
    is_node_leaving: bool,
    families: PerFamily<FamilyView>,
}

impl Health {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn publish(&self, control: &Control, now: Instant) {
        self.state().verdict = Some(Verdict {
            at: now,
            is_live: control.is_live(now),
            is_healthy: control.is_healthy(now),
            is_node_leaving: control.cluster().node().is_some_and(|node| node.leaving),
            families: PerFamily::new(|family| control.family(family, now)),
        });
    }

    /// For `/healthz` and `/livez`: how often each has answered 200 and 503.
    pub fn answers(&self) -> [[u64; 2]; 2] {
        self.state().answers
    }

    /// The bodies are kube-proxy's.
    fn answer(&self, path: &str) -> Response {
        let State { verdict: Some(verdict), answers } = &mut *self.state() else {
            return Response::text(503, "starting\n");
        };
        let (route, healthy, eligible) = match path {
            "/healthz" => (0, verdict.is_healthy, Some(!verdict.is_node_leaving)),
            "/livez" => (1, verdict.is_live, None),
            _ => return Response::not_found(),
        };
        let healthy = healthy && verdict.at.elapsed() < STUCK_AFTER;
        let passes = healthy && eligible != Some(false);
        answers[route][usize::from(!passes)] += 1;

        // Go's zero time, which kube-proxy shows before its first sync.
        let time = |at: Option<Instant>| match at {
            Some(at) => clock::rfc3339(clock::now() - at.elapsed().as_secs_f64()),
            None => "0001-01-01T00:00:00Z".into(),
        };
        let last_updated = verdict.families.0.iter().filter_map(|view| view.last_updated).max();
        let mut body = json!({
            "lastUpdated": time(last_updated), "currentTime": clock::rfc3339(clock::now()), "healthy": healthy,
        });
        if let Some(eligible) = eligible {
            body["nodeEligible"] = eligible.into();
        }
        for (family, view) in
            verdict.families.iter().filter(|(f, view)| *f == Family::V4 || view.can_serve)
        {
            body["status"][family.to_string()] =
                json!({"lastUpdated": time(view.last_updated), "healthy": view.in_force});
        }
        Response::json(passes, body.to_string())
    }
}

/// Takes each socket to serve, and a channel that closes when it is to be given up.
pub struct HealthServer(mpsc::UnboundedSender<(Socket, oneshot::Receiver<()>)>);

/// The open port. Dropping this frees the port at once, though the thread closes its socket later.
pub struct OpenPort {
    socket: Socket,
    _closed: oneshot::Sender<()>,
}

impl Drop for OpenPort {
    fn drop(&mut self) {
        let _closed_soon_anyway = self.socket.shutdown(Shutdown::Both);
    }
}

impl HealthServer {
    pub fn start(health: Health) -> io::Result<HealthServer> {
        let (sender, mut sockets) = mpsc::unbounded_channel::<(Socket, oneshot::Receiver<()>)>();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let serve = async move || {
            let (server, handler) =
                (Server::default(), Rc::new(move |path: &str| health.answer(path)));
            while let Some((socket, closed)) = sockets.recv().await {
                let listener = server.serve(socket, handler.clone());
                let _listener = listener
                    .inspect_err(|error| log::error!("cannot serve the health port: {error}"));
                let _never_sent = closed.await;
            }
        };
        threads::spawn("health", move || tokio::task::LocalSet::new().block_on(&runtime, serve()))?;
        Ok(HealthServer(sender))
    }

    pub fn listen(&self, address: SocketAddr) -> io::Result<OpenPort> {
        let (socket, (_closed, closed)) = (http::listen(address, false)?, oneshot::channel());
        let _thread_outlives_us = self.0.send((socket.try_clone()?, closed));
        Ok(OpenPort { socket, _closed })
    }
}

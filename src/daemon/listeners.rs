//! Opens and closes the ports that control asks for, and the socket for `doctor` and `explain`.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;

use control::{ListenError, Listeners, Listening, OtherProxy, Search};
use model::HealthCheck;

use crate::host::sys;
use crate::status::health_port::{HealthServer, OpenPort};
use crate::status::http::{self, Handler, Listener, Server};
use crate::status::socket::{self, ProxyState};
use crate::status::{Shared, other_proxy, routes};

/// This many file descriptors allow a health check on every port of both families.
const WANTED_DESCRIPTORS: u64 = 1 << 17;
/// Health checks and probes never get these descriptors, since rule writes and API watches need them.
const RESERVED_DESCRIPTORS: usize = 96 + 2 * http::MAX_CONNECTIONS;

pub struct Sockets {
    shared: Rc<Shared>,
    server: Server,
    descriptor_limit: usize,
    health_server: HealthServer,
    health: Option<(SocketAddr, OpenPort)>,
    metrics: Option<(SocketAddr, Listener)>,
    checks: HashMap<SocketAddr, (Rc<RefCell<HealthCheck>>, Listener)>,
    /// The socket for `doctor` and `explain`. It is `Some(None)` if it could not be opened.
    own_socket: Option<Option<socket::Opened>>,
    last_answer: Rc<other_proxy::LastAnswer>,
}

impl Sockets {
    pub fn new(shared: Rc<Shared>) -> io::Result<Sockets> {
        Ok(Sockets {
            descriptor_limit: sys::raise_descriptor_limit(WANTED_DESCRIPTORS),
            health_server: HealthServer::start(shared.health.clone())?,
            shared,
            server: Server::default(),
            health: None,
            metrics: None,
            checks: HashMap::new(),
            own_socket: None,
            last_answer: Rc::default(),
        })
    }

    /// Health checks and probes may take the file descriptors up to this one.
    pub fn last_spare_descriptor(&self) -> usize {
        self.descriptor_limit - RESERVED_DESCRIPTORS.min(self.descriptor_limit * 3 / 4)
    }

    pub fn listen(&mut self, wanted: Listeners) -> Listening {
        let serve_metrics = |address| {
            let shared = self.shared.clone();
            let handler: Handler = Rc::new(move |path| routes::on_metrics_port(path, &shared));
            self.server.serve(http::listen(address, false)?, handler)
        };
        let mut failed = Vec::new();
        failed
            .extend(keep_open(&mut self.health, wanted.health, |at| self.health_server.listen(at)));
        failed.extend(keep_open(&mut self.metrics, wanted.metrics, serve_metrics));
        let addresses: HashSet<_> = wanted.checks.iter().map(|it| it.address).collect();
        self.checks.retain(|address, _| addresses.contains(address));
        for check @ HealthCheck { address, .. } in wanted.checks {
            failed.extend(self.serve(check).err().map(|error| (address, error)));
        }
        let vacant = wanted.watched.into_iter().filter(|address| http::is_vacant(*address));
        Listening { failed, vacant: vacant.collect() }
    }

    fn serve(&mut self, check: HealthCheck) -> Result<(), ListenError> {
        let address = check.address;
        if let Some((answer, _)) = self.checks.get(&address) {
            answer.replace(check);
            return Ok(());
        }
        if self.checks.len() >= self.last_spare_descriptor() {
            return Err(ListenError::NoDescriptors(self.descriptor_limit));
        }
        let (check, shared) = (Rc::new(RefCell::new(check)), self.shared.clone());
        let answer = check.clone();
        let handler: Handler = Rc::new(move |_| routes::on_check_port(&answer.borrow(), &shared));
        self.checks
            .insert(address, (check, self.server.serve(http::listen(address, true)?, handler)?));
        Ok(())
    }

    pub fn find_other_proxy(
        &mut self,
        search: Search,
    ) -> impl Future<Output = io::Result<Option<OtherProxy>>> + use<> {
        let twin = self.claim_socket().map(|is_ours| (!is_ours).then_some(OtherProxy::Twin));
        let own: Vec<_> =
            self.health.iter().map(|it| it.0).chain(self.metrics.iter().map(|it| it.0)).collect();
        let candidates =
            other_proxy::Candidates::read(self.shared.control.borrow().settings(), &own);
        let last_answer = self.last_answer.clone();
        async move {
            if let Some(twin) = twin? {
                return Ok(Some(twin));
            }
            // A proxy that answers on a port is stronger evidence than a process with the right
            // name.
            Ok(match (candidates?.find(&last_answer).await?, search.known) {
                (Some(by_port), _) => Some(by_port),
                (_, Some(OtherProxy::Process(pid))) if other_proxy::is_still_running(pid)? => {
                    search.known
                }
                _ if search.by_process => {
                    other_proxy::kube_proxy_process().map(OtherProxy::Process)
                }
                _ => None,
            })
        }
    }

    /// Opens the socket for `doctor` and `explain`. Returns false if another edge-kube-proxy has
    /// it.
    fn claim_socket(&mut self) -> io::Result<bool> {
        if self.own_socket.is_none() && !socket::is_taken()? {
            let shared = self.shared.clone();
            let describe = move || {
                let status = shared.status();
                (ProxyState::new(&status), status.control.cluster().objects())
            };
            let opened = socket::listen(describe).inspect_err(|error| {
                log::warn!("cannot open the socket for doctor and explain under /run: {error}");
            });
            self.own_socket = Some(opened.ok());
        }
        Ok(self.own_socket.is_some())
    }
}

/// Makes `port` the one that is `wanted`, and returns why it could not be opened.
fn keep_open<T>(
    port: &mut Option<(SocketAddr, T)>,
    wanted: Option<SocketAddr>,
    open: impl FnOnce(SocketAddr) -> io::Result<T>,
) -> Option<(SocketAddr, ListenError)> {
    port.take_if(|(at, _)| Some(*at) != wanted);
    let address = wanted.filter(|_| port.is_none())?;
    open(address).map(|opened| *port = Some((address, opened))).err().map(|it| (address, it.into()))
}

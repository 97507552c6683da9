//! Authenticated requests to the API server.

use std::io::{BufRead, BufReader, Read};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use model::source::{Cause, Failure, Server, Versions};
use rustls::pki_types::ServerName;
use serde_json::Value;
use ureq::http::{Request, Response, Uri};

use super::credentials::{self, ExecCredential};
use super::handshake::Tls;
use super::kubeconfig::{Access, Credential, Exec, Location};
use super::peer::Peer;
use super::proxy::{Proxy, Scheme};
use super::request_counts::RequestCounts;
use super::transport::{Line, Patience, Route};
use super::wire::shorten;
use super::{AccessError, tls};
use crate::clock;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_ERROR_BODY: u64 = 16 * 1024;

/// A client of the API server. Its clones share the TLS settings, the credential from an `exec`
/// plugin, and the resource versions that have been seen.
#[derive(Clone)]
pub struct Client {
    location: Location,
    issued: Arc<Mutex<Option<ExecCredential>>>,
    /// The cached route, with the settings that it was built from.
    route: Arc<Mutex<Option<(Access, Route)>>>,
    versions: Arc<Mutex<Versions>>,
    pub requests: RequestCounts,
}

/// Makes one thread's requests. It reuses one connection for as long as the TLS settings stay the
/// same.
pub struct Channel {
    pub(super) client: Client,
    agent: Option<(Access, ureq::Agent)>,
    line: Line,
}

/// Makes requests with the credentials that the files held when the session was created.
pub struct Session {
    client: Client,
    agent: ureq::Agent,
    server: String,
    in_cluster: bool,
    authorization: Option<String>,
    impersonation: Vec<(String, String)>,
    compress: bool,
    credential_expiry: Option<f64>,
}

pub type Body = Box<dyn BufRead + Send>;

impl Client {
    pub fn new(location: Location) -> Client {
        let (issued, route, versions, requests) = Default::default();
        Client { location, issued, route, versions, requests }
    }

    pub fn versions(&self) -> MutexGuard<'_, Versions> {
        self.versions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads and checks every file, without running a plugin or connecting.
    pub fn check(&self) -> Result<Access, Failure> {
        let access = self.location.read()?;
        route(&access)?;
        Ok(access)
    }

    /// Reads the kubeconfig and the files that it names, so that the caller can notice a change.
    pub fn files(&self) -> Result<Access, Failure> {
        self.location.read()
    }

    pub fn channel(&self) -> Channel {
        Channel { client: self.clone(), agent: None, line: Line::default() }
    }

    /// Creates a session on a connection of its own, which closes when the session is dropped.
    /// Once a reply has begun, it times out after this much `silence`.
    pub fn session(&self, silence: Duration) -> Result<Session, Failure> {
        self.channel().session(Patience { answer: ANSWER_TIMEOUT, silence, restarts: None })
    }

    fn run_plugin(&self, exec: &Exec) -> Result<Credential, Failure> {
        let mut issued = self.issued.lock().unwrap_or_else(PoisonError::into_inner);
        let current = issued.take().filter(|issued| {
            issued.by == *exec && issued.expires_at.is_none_or(|expiry| clock::now() < expiry)
        });
        let fresh = current.map_or_else(|| credentials::issue(exec), Ok);
        let fresh = fresh.map_err(|cause| Cause::Unreachable.because(cause))?;
        Ok(issued.insert(fresh).credential.clone())
    }

    fn route_for(&self, access: &Access) -> Result<Route, AccessError> {
        let mut kept = self.route.lock().unwrap_or_else(PoisonError::into_inner);
        let current = match kept.take().filter(|(made_from, _)| made_from == access) {
            Some(current) => current,
            None => (access.clone(), route(access)?),
        };
        Ok(kept.insert(current).1.clone())
    }
}

impl Channel {
    /// Reads the credential files again, and creates a session.
    pub(super) fn session(&mut self, patience: Patience) -> Result<Session, Failure> {
        let mut access = self.client.location.read()?;
        // Take the expiry before running the plugin. A plugin renews its credential itself, so that
        // expiry needs no warning.
        let credential_expiry = credentials::expiry(&access.credential);
        let has_credential = access.credential != Credential::default();
        if let Some(exec) = access.exec.as_ref().filter(|_| !has_credential) {
            access.credential = self.client.run_plugin(exec)?;
        }
        // Leave the token out of the comparison below, because a new token needs no new connection.
        let authorization = access.credential.authorization.take();
        let route = self.client.route_for(&access)?;
        let is_secure = route.tls.is_some();
        self.line.lock().patience = patience;
        self.agent.take_if(|(made_from, _)| *made_from != access);
        let (_, agent) =
            self.agent.get_or_insert_with(|| (access.clone(), route.into_agent(self.line.clone())));
        Ok(Session {
            client: self.client.clone(),
            // Never send the token over plain HTTP.
            authorization: authorization.filter(|_| is_secure),
            // A server at a loopback address may be a balancer in front of a slow link, as on k3s.
            compress: !access.disable_compression,
            agent: agent.clone(),
            server: access.server,
            impersonation: access.impersonation,
            in_cluster: access.in_cluster,
            credential_expiry,
        })
    }

    /// How the server that has answered last compares with the one at the previous call.
    pub fn compare_server(&self) -> Server {
        std::mem::take(&mut self.line.lock().server)
    }

    /// Forgets the TLS sessions and the host's CA bundle, so that the next attempt after a failed
    /// handshake starts clean.
    pub fn reset_tls(&mut self) {
        self.agent = None;
        *self.client.route.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

fn route(access: &Access) -> Result<Route, AccessError> {
    let secure = access.server.starts_with("https:");
    let server = (access.server.parse::<Uri>().ok())
        .and_then(|uri| Peer::of(&uri, if secure { 443 } else { 80 }))
        .ok_or_else(|| AccessError::BadServer(access.server.clone()))?;
    let tls_for = |access: &Access, name: &str| -> Result<Tls, AccessError> {
        let invalid = |_| AccessError::BadServerName(name.into());
        let name = ServerName::try_from(name.to_owned()).map_err(invalid)?;
        let (config, verifier) = tls::client_config(access)?;
        Ok(Tls { config, name, verifier })
    };
    let environment = |name: &str| std::env::var(name).ok();
    let proxy = Proxy::choose(access.proxy_url.as_deref(), &server, secure, environment)?;
    let name = access.server_name.as_ref().unwrap_or(&server.host);
    Ok(Route {
        tls: secure.then(|| tls_for(access, name)).transpose()?,
        proxy_tls: (proxy.as_ref().filter(|proxy| proxy.scheme == Scheme::Https))
            .map(|proxy| tls_for(&proxy_trust(access), &proxy.peer.host))
            .transpose()?,
        server,
        proxy,
    })
}

/// The TLS settings for an HTTPS proxy. Its certificate may be signed by the cluster's authority,
/// or by one that the host trusts.
fn proxy_trust(access: &Access) -> Access {
    let mut authority = access.authority.clone();
    if let (Some(cluster), Ok(host)) = (&mut authority, tls::system_bundle()) {
        cluster.bytes.extend([b'\n'].into_iter().chain(host.bytes));
    }
    Access { authority, skip_verification: access.skip_verification, ..Access::default() }
}

impl Session {
    pub fn get(&self, path: &str) -> Result<Body, Failure> {
        let response = self.send("GET", path, ())?;
        let gzipped =
            response.headers().get("content-encoding").is_some_and(|value| value == "gzip");
        let body = response.into_body().into_reader();
        Ok(match gzipped {
            true => Box::new(BufReader::new(flate2::read::MultiGzDecoder::new(body))),
            false => Box::new(BufReader::new(body)),
        })
    }

    pub fn post(&self, path: &str, object: &Value) -> Result<(), Failure> {
        self.send("POST", path, object.to_string()).map(drop)
    }

    pub fn patch(&self, path: &str, fields: &Value) -> Result<(), Failure> {
        self.send("PATCH", path, fields.to_string()).map(drop)
    }

    /// The server's clock, in seconds since 1970.
    pub fn server_time(&self) -> Option<f64> {
        let response = self.send("GET", "/version", ()).ok()?;
        clock::parse_http_date(response.headers().get("date")?.to_str().ok()?)
    }

    fn send(
        &self,
        method: &'static str,
        path: &str,
        body: impl ureq::AsSendBody,
    ) -> Result<Response<ureq::Body>, Failure> {
        let mut request = Request::builder().method(method).uri(format!("{}{path}", self.server));
        if let Some(authorization) = &self.authorization {
            request = request.header("authorization", authorization);
        }
        for (name, value) in &self.impersonation {
            request = request.header(name, value.as_bytes());
        }
        let (began, is_watch) = (Instant::now(), path.contains("&watch="));
        if method == "POST" {
            request = request.header("content-type", "application/json");
        } else if method == "PATCH" {
            request = request.header("content-type", "application/merge-patch+json");
        } else if self.compress && !is_watch {
            request = request.header("accept-encoding", "gzip");
        }
        let result = match request.body(body) {
            Ok(request) => self.agent.run(request).map_err(|error| self.transport_failure(error)),
            Err(error) => Err(Cause::BadReply.because(error)),
        };
        let code = result.as_ref().ok().map(|response| response.status().as_u16());
        self.client.requests.add(&self.server, method, code, (!is_watch).then(|| began.elapsed()));
        let result = result.and_then(|response| match response.status().is_success() {
            true => Ok(response),
            false => Err(self.status_failure(response)),
        });
        result.map_err(|failure| self.named(failure))
    }

    /// Puts the server's address before a failure's message.
    pub fn named(&self, failure: Failure) -> Failure {
        failure.cause.because(format!("{}: {failure}", self.server))
    }

    fn transport_failure(&self, error: ureq::Error) -> Failure {
        let (error, was_sent): (&(dyn std::error::Error + 'static), _) = match &error {
            ureq::Error::Io(error) => (error, true),
            ureq::Error::Other(error) => (&**error, false),
            _ => return Cause::BadReply.because(format!("the reply is not valid HTTP: {error}")),
        };
        let inner = error.downcast_ref().and_then(std::io::Error::get_ref);
        match inner.and_then(|inner| inner.downcast_ref()) {
            Some(handshake) => tls::explain(handshake),
            None if was_sent => Cause::Unanswered.because(error),
            None if self.in_cluster => Cause::Unreachable.because(format!(
                "{error}. If that is a ClusterIP, it works only once this proxy has written its \
                 rules; give --kubeconfig with the API server's real address"
            )),
            None => Cause::Unreachable.because(error),
        }
    }

    fn status_failure(&self, response: Response<ureq::Body>) -> Failure {
        let status = response.status();
        let header = response.headers().get("retry-after");
        let retry_after = header.and_then(|value| {
            let text = value.to_str().ok()?;
            let seconds =
                text.parse().ok().or_else(|| Some(clock::parse_http_date(text)? - clock::now()));
            seconds.map(|seconds: f64| seconds.ceil() as u16)
        });
        let mut body = Vec::new();
        let _partial_is_fine =
            response.into_body().into_reader().take(MAX_ERROR_BODY).read_to_end(&mut body);
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let mut detail = body["message"].as_str().unwrap_or_default().to_owned();
        // The server, or a proxy in front of it, may echo the request with its token.
        if let Some((_, secret)) = self.authorization.as_ref().and_then(|it| it.split_once(' ')) {
            detail = detail.replace(secret, "[credential]");
        }
        let detail = shorten(&detail, 400);
        match status.as_u16() {
            401 => {
                *self.client.issued.lock().unwrap_or_else(PoisonError::into_inner) = None;
                let expired = self.credential_expiry.filter(|expiry| *expiry < clock::now());
                let why = expired.map_or("are refused".into(), |at| {
                    format!("expired at {}", clock::rfc3339(at))
                });
                Cause::Refused
                    .because(format!("{status}: the kubeconfig's credentials {why}; renew them"))
            }
            403 => Cause::Forbidden.because(format!("{status}: {detail}")),
            code => {
                Cause::Status(code, retry_after).because(format!("{status} {detail}").trim_end())
            }
        }
    }
}

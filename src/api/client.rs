//! Authenticated requests to the API server.

use std::io::{BufRead, BufReader, Read};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rustls::pki_types::ServerName;
use serde_json::Value;
use ureq::http::{Request, Response, Uri};

use super::credentials::{self, Issued};
use super::kubeconfig::{Access, Credential, Location};
use super::peer::Peer;
use super::proxy::{Proxy, Scheme};
use super::transport::{Dialer, Tls};
use super::wire::shorten;
use super::{AccessError, Cause, Failure, tls};
use crate::clock;

const MAX_ERROR_BODY: u64 = 16 * 1024;

/// The way to the API server. Clones share what an `exec` plugin printed.
#[derive(Clone)]
pub struct Client {
    location: Location,
    issued: Arc<Mutex<Option<Issued>>>,
}

/// Requests with the credentials of one moment, over one connection where possible.
pub struct Session {
    client: Client,
    agent: ureq::Agent,
    server: String,
    in_cluster: bool,
    authorization: Option<String>,
    compress: bool,
    pub credential_expiry: Option<f64>,
}

pub type Body = Box<dyn BufRead + Send>;

impl Client {
    pub fn new(location: Location) -> Client {
        Client { location, issued: Arc::default() }
    }

    /// Reads and checks every file, without running a plugin or connecting.
    pub fn check(&self) -> Result<Access, Failure> {
        let access = self.location.read()?;
        dialer(&access, Duration::ZERO)?;
        Ok(access)
    }

    pub fn session(&self, idle_timeout: Duration) -> Result<Session, Failure> {
        let mut access = self.location.read()?;
        // A plugin renews its own credential, so its expiry is nothing to warn about.
        let credential_expiry = credentials::expiry(&access.credential);
        if let Some(exec) =
            access.exec.as_ref().filter(|_| access.credential == Credential::default())
        {
            let mut issued = self.issued.lock().unwrap_or_else(PoisonError::into_inner);
            let current = issued.take().filter(|issued| {
                issued.by == *exec && issued.expires_at.is_none_or(|expiry| clock::now() < expiry)
            });
            let fresh = current.map_or_else(|| credentials::issue(exec), Ok);
            let fresh = fresh.map_err(|cause| Cause::Unreachable.because(cause))?;
            access.credential = issued.insert(fresh).credential.clone();
        }
        let dialer = dialer(&access, idle_timeout)?;
        Ok(Session {
            client: self.clone(),
            // Credentials never travel in the clear.
            authorization: access.credential.authorization.filter(|_| dialer.tls.is_some()),
            compress: !access.disable_compression && !dialer.server.is_loopback(),
            agent: dialer.into_agent(),
            server: access.server,
            in_cluster: access.in_cluster,
            credential_expiry,
        })
    }
}

fn dialer(access: &Access, idle_timeout: Duration) -> Result<Dialer, AccessError> {
    let secure = access.server.starts_with("https:");
    let server = (access.server.parse::<Uri>().ok())
        .and_then(|uri| Peer::of(&uri, if secure { 443 } else { 80 }))
        .ok_or_else(|| AccessError::BadServer(access.server.clone()))?;
    let tls_for = |access: &Access, name: &str| -> Result<Tls, AccessError> {
        let invalid = |_| AccessError::BadServerName(name.into());
        let name = ServerName::try_from(name.to_owned()).map_err(invalid)?;
        Ok(Tls { config: tls::client_config(access)?, name })
    };
    let environment = |name: &str| std::env::var(name).ok();
    let proxy = Proxy::choose(access.proxy_url.as_deref(), &server, secure, environment)?;
    let name = access.server_name.as_ref().unwrap_or(&server.host);
    Ok(Dialer {
        tls: secure.then(|| tls_for(access, name)).transpose()?,
        proxy_tls: (proxy.as_ref().filter(|proxy| proxy.scheme == Scheme::Https))
            .map(|proxy| tls_for(&proxy_trust(access), &proxy.peer.host))
            .transpose()?,
        server,
        proxy,
        idle_timeout,
    })
}

/// A proxy's certificate may come from the cluster's authority or from one that the host trusts.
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

    /// The server's clock, in seconds since 1970.
    pub fn server_time(&self) -> Option<f64> {
        let response = self.send("GET", "/version", ()).ok()?;
        parse_http_date(response.headers().get("date")?.to_str().ok()?)
    }

    fn send(
        &self,
        method: &str,
        path: &str,
        body: impl ureq::AsSendBody,
    ) -> Result<Response<ureq::Body>, Failure> {
        let mut request = Request::builder().method(method).uri(format!("{}{path}", self.server));
        if let Some(authorization) = &self.authorization {
            request = request.header("authorization", authorization);
        }
        if method == "POST" {
            request = request.header("content-type", "application/json");
        } else if self.compress && !path.contains("&watch=") {
            request = request.header("accept-encoding", "gzip");
        }
        let result = match request.body(body) {
            Ok(request) => self.agent.run(request).map_err(|error| self.unanswered(error)),
            Err(error) => Err(Cause::BadReply.because(error)),
        };
        let result = result.and_then(|response| match response.status().is_success() {
            true => Ok(response),
            false => Err(self.refusal(response)),
        });
        result.map_err(|failure| self.named(failure))
    }

    /// Puts the server's address before a failure's message.
    pub fn named(&self, failure: Failure) -> Failure {
        failure.cause.because(format!("{}: {failure}", self.server))
    }

    fn unanswered(&self, error: ureq::Error) -> Failure {
        let ureq::Error::Io(error) = error else {
            return Cause::BadReply.because(format!("the reply is not valid HTTP: {error}"));
        };
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(handshake) => tls::explain(handshake),
            None if self.in_cluster => Cause::Unreachable.because(format!(
                "{error}. If that is a ClusterIP, it works only once this proxy has written its \
                 rules; give --kubeconfig with the API server's real address"
            )),
            None => Cause::Unreachable.because(error),
        }
    }

    fn refusal(&self, response: Response<ureq::Body>) -> Failure {
        let status = response.status();
        let header = response.headers().get("retry-after");
        let retry_after = header.and_then(|value| value.to_str().ok()?.parse().ok());
        let mut body = Vec::new();
        let _partial_is_fine =
            response.into_body().into_reader().take(MAX_ERROR_BODY).read_to_end(&mut body);
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let mut detail = body["message"].as_str().unwrap_or_default().to_owned();
        // A server or a proxy before it may echo the request.
        if let Some((_, secret)) =
            self.authorization.as_ref().and_then(|value| value.split_once(' '))
        {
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

/// `Fri, 02 Jan 2026 03:04:05 GMT`
fn parse_http_date(text: &str) -> Option<f64> {
    let [_, day, month, year, time, _] = text.split(' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let month = "JanFebMarAprMayJunJulAugSepOctNovDec".find(month)? / 3 + 1;
    clock::parse_rfc3339(&format!("{year}-{month:02}-{day}T{time}Z"))
}

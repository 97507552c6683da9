//! Runs a kubeconfig's `exec` plugin, and finds out when a credential expires.

use std::io::{ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::Value;

use super::kubeconfig::{Credential, Exec, Pem, bearer};
use super::x509::Certificate;
use super::{AccessError, certificates};
use crate::clock;
use crate::document::MIB;

const EXEC_DEADLINE: Duration = Duration::from_secs(30);

/// The credential that an `exec` plugin printed, and the plugin that it came from.
#[derive(Clone)]
pub struct ExecCredential {
    pub by: Exec,
    pub credential: Credential,
    pub expires_at: Option<f64>,
}

pub fn issue(exec: &Exec) -> Result<ExecCredential, AccessError> {
    let origin = format!("exec plugin {}", exec.command.display());
    let named = |cause: AccessError| cause.within(&origin);
    let output = run(exec).map_err(|error| match (error.kind(), &exec.install_hint) {
        (ErrorKind::NotFound, Some(hint)) => named(AccessError::NotInstalled(hint.clone())),
        _ => named(error.into()),
    })?;
    // Discard the parser's error, because its message could quote the token.
    let reply: Value = serde_json::from_slice(&output).unwrap_or_default();
    let field = |name: &str| reply["status"][name].as_str().filter(|text| !text.is_empty());
    let pem = |name| field(name).map(|text| Pem { origin: origin.clone(), bytes: text.into() });
    let credential = Credential {
        authorization: field("token").map(bearer).transpose().map_err(named)?,
        certificate: pem("clientCertificateData"),
        key: pem("clientKeyData"),
    };
    if credential == Credential::default() {
        return Err(named(AccessError::NoExecCredential));
    }
    let expires_at = field("expirationTimestamp").and_then(clock::parse_rfc3339);
    Ok(ExecCredential { by: exec.clone(), credential, expires_at })
}

fn run(exec: &Exec) -> std::io::Result<Vec<u8>> {
    // Use a socket for the output, because a read from a pipe cannot time out.
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(EXEC_DEADLINE))?;
    let deadline = Instant::now() + EXEC_DEADLINE;
    let mut child = Command::new(&exec.command)
        .args(&exec.arguments)
        .envs(exec.environment.iter().cloned())
        .env("KUBERNETES_EXEC_INFO", &exec.request)
        .stdin(Stdio::null())
        .stdout(OwnedFd::from(theirs))
        .spawn()?;
    let mut output = Vec::new();
    let complete = ours.take(MIB).read_to_end(&mut output).is_ok();
    while complete && Instant::now() < deadline {
        match child.try_wait()? {
            Some(status) if status.success() => return Ok(output),
            Some(status) => return Err(std::io::Error::other(status.to_string())),
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    }
    child.kill().and_then(|()| child.wait())?;
    Err(std::io::Error::other(format!("no answer within {EXEC_DEADLINE:?}")))
}

/// When the client certificate expires. Without a certificate, this is the `exp` claim of the
/// token, if the token is a JWT.
pub fn expiry(credential: &Credential) -> Option<f64> {
    if let Some(pem) = &credential.certificate {
        let chain = certificates::read_all(pem).ok()?;
        return Some(Certificate::parse(chain.first()?)?.not_after);
    }
    let claims = credential.authorization.as_ref()?.split('.').nth(1)?;
    serde_json::from_slice::<Value>(&URL_SAFE_NO_PAD.decode(claims).ok()?).ok()?["exp"].as_f64()
}

//! Why a kubeconfig, or something that it names, cannot be used. No variant holds a secret.

use std::fmt::Display;
use std::io;

use model::source::{Cause, Failure};

use crate::document;

#[derive(Debug, thiserror::Error)]
pub enum AccessError {
    /// An error, with the name of the file, flag or plugin that caused it.
    #[error("{0}: {1}")]
    In(String, Box<AccessError>),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Document(#[from] document::Error),

    #[error("no API server is configured: give --kubeconfig, --master or --from-file")]
    NothingConfigured,
    #[error(
        "{0}. Without --kubeconfig the pod's service account is used, at {1}, a ClusterIP that \
         works only once this proxy has written its rules"
    )]
    NoServiceAccount(Box<AccessError>, String),
    #[error("not a usable kubeconfig: it has no current-context")]
    NoContext,
    #[error("there is no {0} named {1:?}")]
    NoEntry(&'static str, String),
    #[error("the cluster entry has no server address")]
    NoServer,
    #[error("server {0:?} is not an http or https URL")]
    BadServer(String),
    #[error("{0:?} is not a valid TLS server name")]
    BadServerName(String),
    /// The message names the setting and not its value, because the URL may hold a password.
    #[error("{0} is not an http, https or socks5 URL")]
    BadProxy(&'static str),
    #[error("{0} is neither true nor false")]
    NotASwitch(&'static str),
    #[error("{0} holds a list or a mapping, and not a single value")]
    NotText(&'static str),
    #[error("{0} holds something other than names of one line each")]
    NotNames(&'static str),
    #[error("as-user-extra is not a mapping from keys to lists")]
    ExtraNotAMapping,
    #[error("as-uid, as-groups and as-user-extra need `as`, which names the user to act as")]
    ImpersonationWithoutUser,
    #[error("a token and a username are both set; remove one of them")]
    TokenAndUsername,
    #[error("{0} and {0}-data are both set")]
    FileAndData(&'static str),
    #[error("{0}-data is not base64")]
    NotBase64(&'static str),
    #[error("insecure-skip-tls-verify cannot be combined with a certificate authority")]
    InsecureWithAuthority,
    #[error("auth-provider is not supported; use exec, a token or a certificate")]
    AuthProvider,
    #[error("the token is empty, or is not one line of ASCII")]
    BadToken,
    #[error("the `exec` entry has no `command`")]
    NoExecCommand,
    #[error("the `exec` entry has `interactiveMode: Always`, but a proxy has no terminal")]
    InteractiveExec,
    /// Holds the `installHint` of the `exec` entry.
    #[error("no such program. {0}")]
    NotInstalled(String),
    #[error("the command printed no ExecCredential with a token or a certificate")]
    NoExecCredential,

    #[error("no certificate-authority is given, and the host has no CA bundle")]
    NoAuthority,
    #[error("holds no PEM certificate")]
    NoCertificate,
    #[error("holds no usable certificate")]
    NoUsableCertificate,
    #[error("the PEM text is damaged")]
    DamagedPem,
    #[error("the certificate is damaged")]
    DamagedCertificate,
    #[error("a client key needs a certificate")]
    KeyWithoutCertificate,
    #[error("holds no unencrypted PEM private key")]
    NoKey,
    #[error(
        "the private key is damaged, or is not RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519"
    )]
    BadKey,
    #[error("not the key of the certificate in {0}")]
    WrongKey(String),
    #[error(transparent)]
    Tls(#[from] rustls::Error),
}

impl AccessError {
    pub(super) fn within(self, place: impl Display) -> AccessError {
        AccessError::In(place.to_string(), self.into())
    }
}

impl From<AccessError> for Failure {
    fn from(error: AccessError) -> Failure {
        Cause::BadFile.because(error)
    }
}

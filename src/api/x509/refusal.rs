//! Why a server's certificate is not trusted, and how an operator can fix that.

use crate::api::tls::SUPPORTED_KEYS;
use crate::clock::rfc3339;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("the server's certificate is not signed by the kubeconfig's certificate-authority")]
    UnknownAuthority,
    #[error(
        "the server's certificate is not signed by the kubeconfig's certificate-authority, or that \
         has an RSA key of under 2048 bits"
    )]
    BadSignature,
    #[error(
        "the server's certificate is not signed by the kubeconfig's certificate-authority in a way \
         that this client can check. An authority needs a key that is {SUPPORTED_KEYS}, and must \
         sign with SHA-256 or SHA-384"
    )]
    UnsupportedSignature,
    #[error("{0} {1}")]
    Flawed(Role, Flaw),
    /// Holds the name that we expect, and the hosts that the certificate names.
    #[error("the server's certificate {}", wrong_name(.0, .1))]
    WrongName(String, Vec<String>),
    #[error(
        "the server's certificates require a policy that they do not all list, or map policies in \
         a way that this client cannot check"
    )]
    NoCommonPolicy,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum Role {
    #[strum(to_string = "the server's certificate")]
    Server,
    #[strum(to_string = "an intermediate certificate of the server")]
    Intermediate,
    #[strum(to_string = "the certificate-authority")]
    Authority,
}

#[derive(Debug, thiserror::Error)]
pub enum Flaw {
    #[error("is malformed")]
    Malformed,
    #[error("has a negative serial number; issue it anew")]
    NegativeSerial,
    #[error("has a critical extension that this client does not understand")]
    CriticalExtension,
    #[error("starts at {}, but this node's clock says {}; set the clock", rfc3339(*.not_before), rfc3339(*.now))]
    NotValidYet { not_before: f64, now: f64 },
    #[error("expired at {}, and this node's clock says {}; renew the one or set the other", rfc3339(*.not_after), rfc3339(*.now))]
    Expired { not_after: f64, now: f64 },
    #[error("is not meant for servers; issue it with the usage serverAuth")]
    NotForServers,
    #[error("may not sign certificates; issue it with basicConstraints CA:TRUE")]
    NotACa,
    #[error("may not sign certificates; issue it with the key usage keyCertSign")]
    MayNotSign,
    #[error("has a pathlen that allows fewer intermediate certificates than the server uses")]
    PathTooLong,
    #[error("has name constraints that forbid {0}, which a certificate of the server names")]
    ForbidsName(String),
}

impl Refusal {
    /// Whether setting this node's clock may be the cure.
    pub fn is_about_dates(&self) -> bool {
        matches!(self, Refusal::Flawed(_, Flaw::NotValidYet { .. } | Flaw::Expired { .. }))
    }

    /// When several paths fail, the refusal of the one that got furthest is reported.
    pub(super) fn rank(&self) -> u8 {
        match self {
            Refusal::UnknownAuthority => 0,
            Refusal::UnsupportedSignature => 1,
            Refusal::BadSignature => 2,
            Refusal::Flawed(..) => 3,
            Refusal::WrongName(..) | Refusal::NoCommonPolicy => 4,
        }
    }
}

fn wrong_name(expected: &str, presented: &[String]) -> String {
    if presented.is_empty() {
        return "names no host or address; issue it with a subjectAltName".into();
    }
    let names = crate::api::wire::shorten(&presented.join(", "), 400).to_string();
    format!(
        "is for {names}, and not for {expected}; use one of those names, or set tls-server-name"
    )
}

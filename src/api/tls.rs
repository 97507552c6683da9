//! TLS settings that accept the same servers as Go's client, and plain messages for failed
//! handshakes.

use std::path::Path;
use std::sync::Arc;

use model::source::{Cause, Failure};
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{PrivateKeyDer, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, Error};

use super::kubeconfig::{self, Access, Pem};
use super::verifier::{Trust, Verifier};
use super::{AccessError, certificates};
use crate::clock;

const SUPPORTED_KEYS: &str = "RSA of at least 2048 bits, P-256, P-384 or Ed25519";
const SYSTEM_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];

pub fn client_config(access: &Access) -> Result<Arc<ClientConfig>, AccessError> {
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but is small and portable"
    )]
    let provider = Arc::new(crypto::ring::default_provider());
    let trust = match &access.authority {
        _ if access.skip_verification => None,
        Some(authority) => Some(Trust::new(authority)?),
        None => Some(Trust::new(&system_bundle()?)?),
    };
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier { trust, provider: provider.clone() }));
    let mut config = match (&access.credential.certificate, &access.credential.key) {
        (Some(certificate), key) => {
            let identity = identity(certificate, key.as_ref().unwrap_or(certificate), &provider)?;
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity)))
        }
        (None, Some(key)) => return Err(AccessError::KeyWithoutCertificate.within(&key.origin)),
        (None, None) => builder.with_no_client_auth(),
    };
    // A small session cache is enough for one server. Resuming saves traffic, because no
    // certificates are sent.
    config.resumption = rustls::client::Resumption::in_memory_sessions(16);
    Ok(Arc::new(config))
}

pub fn system_bundle() -> Result<Pem, AccessError> {
    let chosen = std::env::var("SSL_CERT_FILE").ok();
    (chosen.iter().map(String::as_str).chain(SYSTEM_BUNDLES))
        .find_map(|path| kubeconfig::read_pem(Path::new(path)).ok())
        .ok_or(AccessError::NoAuthority)
}

fn identity(
    certificate: &Pem,
    key: &Pem,
    provider: &CryptoProvider,
) -> Result<CertifiedKey, AccessError> {
    let chain = certificates::read_all(certificate)?;
    let der = PrivateKeyDer::from_pem_slice(&key.bytes)
        .map_err(|_| AccessError::NoKey.within(&key.origin))?;
    let signer = provider
        .key_provider
        .load_private_key(der)
        .map_err(|_| AccessError::BadKey.within(&key.origin))?;
    let info = certificates::inspect(&chain[0])
        .ok_or_else(|| AccessError::DamagedCertificate.within(&certificate.origin))?;
    if signer.public_key().is_some_and(|public| public.as_ref() != info.public_key) {
        return Err(AccessError::WrongKey(certificate.origin.clone()).within(&key.origin));
    }
    // `CertifiedKey::from_der` would check the key for us, but it refuses X.509 v1 certificates.
    Ok(CertifiedKey::new(chain, signer))
}

/// Describes a failed handshake, and how an operator can fix it.
pub fn explain(error: &Error) -> Failure {
    use rustls::AlertDescription::{
        BadCertificate, CertificateExpired, CertificateRequired, HandshakeFailure, ProtocolVersion,
        UnknownCA,
    };
    let date = |time: &UnixTime| clock::rfc3339(time.as_secs() as f64);
    let problem = match error {
        Error::InvalidCertificate(problem) => problem,
        Error::AlertReceived(
            BadCertificate | CertificateExpired | CertificateRequired | UnknownCA,
        ) => {
            return Cause::Refused.because(format!("the client certificate was refused ({error})"));
        }
        Error::AlertReceived(HandshakeFailure | ProtocolVersion) | Error::PeerIncompatible(_) => {
            return Cause::Untrusted.because(format!(
                "the server and this client have no form of TLS in common ({error}). The server needs TLS 1.2 \
                 or later, a cipher with ECDHE and AES-GCM or ChaCha20, and a key that is {SUPPORTED_KEYS}"
            ));
        }
        _ => return Cause::Unreachable.because(format!("TLS failed: {error}")),
    };
    let cause = match problem {
        CertificateError::NotValidYetContext { .. } | CertificateError::ExpiredContext { .. } => {
            Cause::OutOfDate
        }
        _ => Cause::Untrusted,
    };
    cause.because(match problem {
        CertificateError::NotValidYetContext { time, not_before } => format!(
            "this node's clock says {}, before the server's certificate starts ({}); set the clock",
            date(time),
            date(not_before),
        ),
        CertificateError::ExpiredContext { time, not_after } => format!(
            "the server's certificate expired at {}, and this node's clock says {}; \
             renew the one or set the other",
            date(not_after),
            date(time),
        ),
        CertificateError::UnknownIssuer => {
            "the server's certificate is not signed by the kubeconfig's certificate-authority".into()
        }
        CertificateError::BadSignature => "the server's certificate is not signed by the kubeconfig's \
            certificate-authority, or it or its authority has an RSA key of under 2048 bits".into(),
        CertificateError::UnsupportedSignatureAlgorithmContext { .. }
        | CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => format!(
            "the server's certificate is signed in a way that this client cannot check. Its authority needs \
             a key that is {SUPPORTED_KEYS}, and must sign with SHA-256 or SHA-384"
        ),
        CertificateError::ApplicationVerificationFailure => format!(
            "the server has no certificate that this client can use; its key must be {SUPPORTED_KEYS}"
        ),
        CertificateError::InvalidPurposeContext { .. } => {
            "the server's certificate, or one between it and its authority, is not meant for servers; issue it with the usage serverAuth".into()
        }
        CertificateError::NotValidForNameContext { presented, .. } if presented.is_empty() => {
            "the server's certificate names no host or address; issue it with a subjectAltName".into()
        }
        CertificateError::NotValidForNameContext { .. } => {
            format!("{problem}; use one of those names, or set tls-server-name")
        }
        other => format!("the server's certificate, or one between it and its authority, has a form that this client cannot use: {other}"),
    })
}

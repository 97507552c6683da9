//! TLS settings that accept the same servers as Go's client, and plain messages for failed
//! handshakes.

use std::path::Path;
use std::sync::Arc;

use model::source::{Cause, Failure};
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, Error};

use super::kubeconfig::{self, Access, Pem};
use super::verifier::Verifier;
use super::x509::{Certificate, Refusal};
use super::{AccessError, certificates};

pub const SUPPORTED_KEYS: &str = "RSA of at least 2048 bits, P-256, P-384 or Ed25519";
const SYSTEM_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];

pub fn client_config(access: &Access) -> Result<(Arc<ClientConfig>, Arc<Verifier>), AccessError> {
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but is small and portable"
    )]
    let provider = Arc::new(crypto::ring::default_provider());
    let authorities = match &access.authority {
        _ if access.skip_verification => None,
        Some(authority) => Some(read_authorities(authority)?),
        None => Some(read_authorities(&system_bundle()?)?),
    };
    let algorithms = provider.signature_verification_algorithms;
    let verifier = Arc::new(Verifier { authorities, algorithms });
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(verifier.clone());
    let config = match (&access.credential.certificate, &access.credential.key) {
        (Some(certificate), key) => {
            let identity = identity(certificate, key.as_ref().unwrap_or(certificate), &provider)?;
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity)))
        }
        (None, Some(key)) => return Err(AccessError::KeyWithoutCertificate.within(&key.origin)),
        (None, None) => builder.with_no_client_auth(),
    };
    Ok((Arc::new(config), verifier))
}

fn read_authorities(pem: &Pem) -> Result<Vec<CertificateDer<'static>>, AccessError> {
    let all = certificates::read_all(pem)?;
    match all.iter().any(|der| Certificate::parse(der).is_some()) {
        true => Ok(all),
        false => Err(AccessError::NoUsableCertificate.within(&pem.origin)),
    }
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
    let info = Certificate::parse(&chain[0])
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
    if let CertificateError::Other(other) = problem
        && let Some(refusal) = other.0.downcast_ref::<Refusal>()
    {
        let cause = if refusal.is_about_dates() { Cause::OutOfDate } else { Cause::Untrusted };
        return cause.because(refusal);
    }
    Cause::Untrusted.because(match problem {
        CertificateError::BadSignature => "the server does not hold the key of its certificate, \
            or that is an RSA key of under 2048 bits"
            .into(),
        CertificateError::ApplicationVerificationFailure => format!(
            "the server has no certificate that this client can use; its key must be {SUPPORTED_KEYS}"
        ),
        other => format!("the server's certificate has a form that this client cannot use: {other}"),
    })
}

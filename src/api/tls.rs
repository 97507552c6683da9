//! TLS settings that accept what Go's client accepts, and explain what they refuse.

use std::path::Path;
use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, SignatureScheme};

use super::kubeconfig::{self, Access, Pem};
use super::{AccessError, Cause, Failure, certificates};
use crate::clock;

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
        Some(authority) => Some(Trust::new(authority, &provider)?),
        None => Some(Trust::new(&system_bundle()?, &provider)?),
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
        (None, Some(key)) => {
            return Err(AccessError::KeyWithoutCertificate.within(&key.origin));
        }
        (None, None) => builder.with_no_client_auth(),
    };
    config.resumption = rustls::client::Resumption::disabled();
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
    let facts = certificates::inspect(&chain[0])
        .ok_or_else(|| AccessError::DamagedCertificate.within(&certificate.origin))?;
    if signer.public_key().is_some_and(|public| public.as_ref() != facts.public_key) {
        return Err(AccessError::WrongKey(certificate.origin.clone()).within(&key.origin));
    }
    // The checked constructor would refuse X.509 v1.
    Ok(CertifiedKey::new(chain, signer))
}

#[derive(Debug)]
struct Trust {
    certificates: Vec<CertificateDer<'static>>,
    chains: Arc<WebPkiServerVerifier>,
}

impl Trust {
    fn new(authority: &Pem, provider: &Arc<CryptoProvider>) -> Result<Trust, AccessError> {
        let certificates = certificates::read_all(authority)?;
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        let chains = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone())
            .build()
            .map_err(|_| AccessError::NoUsableCertificate.within(&authority.origin))?;
        Ok(Trust { certificates, chains })
    }
}

#[derive(Debug)]
struct Verifier {
    /// `None` for `insecure-skip-tls-verify`.
    trust: Option<Trust>,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match &self.trust {
            None => Ok(ServerCertVerified::assertion()),
            // Go accepts a server whose very certificate is given as the authority.
            Some(trust) if trust.certificates.contains(leaf) => verify_pinned(leaf, name, now),
            Some(trust) => trust.chains.verify_server_cert(leaf, intermediates, name, ocsp, now),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        crypto::verify_tls12_signature(message, leaf, signed, algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        crypto::verify_tls13_signature(message, leaf, signed, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}

fn verify_pinned(
    leaf: &CertificateDer,
    name: &ServerName,
    time: UnixTime,
) -> Result<ServerCertVerified, Error> {
    rustls::client::verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
    let facts = certificates::inspect(leaf).ok_or(CertificateError::BadEncoding)?;
    let at =
        |seconds: f64| UnixTime::since_unix_epoch(std::time::Duration::from_secs(seconds as u64));
    let (not_before, not_after) = (at(facts.not_before), at(facts.not_after));
    if time < not_before {
        return Err(CertificateError::NotValidYetContext { time, not_before }.into());
    }
    if time > not_after {
        return Err(CertificateError::ExpiredContext { time, not_after }.into());
    }
    Ok(ServerCertVerified::assertion())
}

/// A failed handshake in an operator's terms.
pub fn explain(error: &Error) -> Failure {
    use rustls::AlertDescription::{
        BadCertificate, CertificateExpired, CertificateRequired, UnknownCA,
    };
    let date = |time: &UnixTime| clock::rfc3339(time.as_secs() as f64);
    let problem = match error {
        Error::InvalidCertificate(problem) => problem,
        Error::AlertReceived(
            BadCertificate | CertificateExpired | CertificateRequired | UnknownCA,
        ) => {
            return Cause::Refused.because(format!("the client certificate was refused ({error})"));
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
        CertificateError::UnknownIssuer | CertificateError::BadSignature => {
            "the server's certificate is not signed by the kubeconfig's certificate-authority"
                .into()
        }
        CertificateError::NotValidForNameContext { .. } => {
            format!("{problem}; use one of those names, or set tls-server-name")
        }
        other => format!("the server's certificate is unusable: {other}"),
    })
}

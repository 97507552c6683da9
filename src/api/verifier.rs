//! Verifies the server's certificate as Go does. webpki does the work, but by itself it refuses
//! some server certificates that common tools make and that Go accepts.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::{
    AlgorithmIdentifier, CertificateDer, InvalidSignature, ServerName,
    SignatureVerificationAlgorithm, UnixTime,
};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use super::kubeconfig::Pem;
use super::{AccessError, certificates};

const INTERNAL_NAME: &[u8] = b"apiserver-loopback-client";

#[derive(Debug)]
pub struct Verifier {
    /// `None` for `insecure-skip-tls-verify`.
    pub trust: Option<Trust>,
    pub provider: Arc<CryptoProvider>,
}

#[derive(Debug)]
pub struct Trust {
    certificates: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
}

impl Trust {
    pub fn new(authority: &Pem) -> Result<Trust, AccessError> {
        let (certificates, mut roots) =
            (certificates::read_all(authority)?, RootCertStore::empty());
        roots.add_parsable_certificates(certificates.iter().cloned());
        match roots.is_empty() {
            true => Err(AccessError::NoUsableCertificate.within(&authority.origin)),
            false => Ok(Trust { certificates, roots }),
        }
    }
}

/// webpki is given an edited copy of the server's certificate, the stand-in. This wrapper checks
/// the authority's signature against the original, which is what the authority signed.
#[derive(Debug)]
struct OnOriginal<'a> {
    algorithm: &'a dyn SignatureVerificationAlgorithm,
    stand_in: &'a [u8],
    original: &'a [u8],
}

impl SignatureVerificationAlgorithm for OnOriginal<'_> {
    fn verify_signature(
        &self,
        key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        let message = if message == self.stand_in { self.original } else { message };
        self.algorithm.verify_signature(key, message, signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.signature_alg_id()
    }
}

fn info<'a>(certificate: &'a [u8]) -> Result<certificates::CertificateInfo<'a>, Error> {
    Ok(certificates::inspect(certificate).ok_or(CertificateError::BadEncoding)?)
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(trust) = &self.trust else { return Ok(ServerCertVerified::assertion()) };
        // kube-apiserver falls back to its loopback certificate when the client supports none of
        // its real certificates' key types.
        if leaf.windows(INTERNAL_NAME.len()).any(|part| part == INTERNAL_NAME) {
            return Err(CertificateError::ApplicationVerificationFailure.into());
        }
        let info = info(leaf)?;
        if !info.has_extensions() {
            let (expected, presented) = (name.to_owned(), Vec::new());
            return Err(CertificateError::NotValidForNameContext { expected, presented }.into());
        }
        // webpki still checks the chain, the dates, the purpose and the name constraints of the
        // edited copy.
        let stand_in = CertificateDer::from(certificates::without_harmless_extensions(leaf));
        let parsed = ParsedCertificate::try_from(&stand_in)?;
        // Go accepts a server whose own certificate is listed as the authority.
        if trust.certificates.contains(leaf) {
            verify_dates(leaf, now)?;
        } else {
            let (stand_in, original) = (self::info(&stand_in)?.signed_part, info.signed_part);
            let all = self.provider.signature_verification_algorithms.all.iter();
            let all: Vec<_> =
                all.map(|it| OnOriginal { algorithm: *it, stand_in, original }).collect();
            let all: Vec<_> =
                all.iter().map(|it| it as &dyn SignatureVerificationAlgorithm).collect();
            rustls::client::verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &trust.roots,
                intermediates,
                now,
                &all,
            )?;
        }
        rustls::client::verify_server_name(&parsed, name).map(|()| ServerCertVerified::assertion())
    }

    /// Verifies with the raw public key, because rustls' own function refuses X.509 v1
    /// certificates.
    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let (kind, key) = info(leaf)?.bare_key().ok_or(CertificateError::BadEncoding)?;
        let schemes = self.provider.signature_verification_algorithms.mapping.iter();
        let mut algorithms =
            schemes.filter(|(scheme, _)| *scheme == signed.scheme).flat_map(|it| it.1);
        let algorithm = algorithms.find(|algorithm| *algorithm.public_key_alg_id() == *kind);
        algorithm
            .and_then(|algorithm| algorithm.verify_signature(key, message, signed.signature()).ok())
            .map(|()| HandshakeSignatureValid::assertion())
            .ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let (key, algorithms) =
            (info(leaf)?.public_key, &self.provider.signature_verification_algorithms);
        crypto::verify_tls13_signature_with_raw_key(message, &key.into(), signed, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}

pub fn verify_dates(certificate: &[u8], time: UnixTime) -> Result<(), Error> {
    let info = info(certificate)?;
    let at =
        |seconds: f64| UnixTime::since_unix_epoch(std::time::Duration::from_secs(seconds as u64));
    let (not_before, not_after) = (at(info.not_before), at(info.not_after));
    if time < not_before {
        return Err(CertificateError::NotValidYetContext { time, not_before }.into());
    }
    if time > not_after {
        return Err(CertificateError::ExpiredContext { time, not_after }.into());
    }
    Ok(())
}

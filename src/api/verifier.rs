//! Connects rustls to [`x509`], which decides whether the server's certificate is trusted.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, Error, OtherError, SignatureScheme};

use super::x509::{self, Certificate};

const INTERNAL_NAME: &[u8] = b"apiserver-loopback-client";

#[derive(Debug)]
pub struct Verifier {
    /// `None` for `insecure-skip-tls-verify`.
    pub authorities: Option<Vec<CertificateDer<'static>>>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    /// Verifies the certificates of a resumed session. rustls does not, although any of them or
    /// their authority may have expired since the first handshake.
    pub fn verify_again(&self, chain: &[CertificateDer], name: &ServerName) -> Result<(), Error> {
        let (leaf, intermediates) = chain.split_first().ok_or(Error::NoCertificatesPresented)?;
        self.verify_server_cert(leaf, intermediates, name, &[], UnixTime::now()).map(drop)
    }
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
        let Some(authorities) = &self.authorities else {
            return Ok(ServerCertVerified::assertion());
        };
        let (host, now) = (name.to_str(), now.as_secs() as f64);
        match x509::verify(leaf, intermediates, authorities, &host, now, self.algorithms.all) {
            Ok(()) => Ok(ServerCertVerified::assertion()),
            // kube-apiserver falls back to its loopback certificate when the client supports none
            // of its real certificates' key types. That gets a message of its own.
            Err(_) if leaf.windows(INTERNAL_NAME.len()).any(|part| part == INTERNAL_NAME) => {
                Err(CertificateError::ApplicationVerificationFailure.into())
            }
            Err(refusal) => Err(CertificateError::Other(OtherError(Arc::new(refusal))).into()),
        }
    }

    /// Verifies with the raw public key, because rustls' own function refuses X.509 v1
    /// certificates.
    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let Certificate { key_algorithm, bare_key, .. } = parse(leaf)?;
        let schemes = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let algorithm =
            schemes.flat_map(|it| it.1).find(|it| *it.public_key_alg_id() == *key_algorithm);
        algorithm
            .and_then(|it| it.verify_signature(bare_key, message, signed.signature()).ok())
            .map(|()| HandshakeSignatureValid::assertion())
            .ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = parse(leaf)?.public_key.into();
        crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn parse(leaf: &[u8]) -> Result<Certificate<'_>, CertificateError> {
    Certificate::parse(leaf).ok_or(CertificateError::BadEncoding)
}

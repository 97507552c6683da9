//! Reads the certificates in a PEM text.

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::AccessError;
use super::kubeconfig::Pem;

/// A text without any certificate is an error.
pub fn read_all(pem: &Pem) -> Result<Vec<CertificateDer<'static>>, AccessError> {
    match CertificateDer::pem_slice_iter(&pem.bytes).collect::<Result<Vec<_>, _>>() {
        Ok(all) if !all.is_empty() => Ok(all),
        Ok(_) => Err(AccessError::NoCertificate.within(&pem.origin)),
        Err(_) => Err(AccessError::DamagedPem.within(&pem.origin)),
    }
}

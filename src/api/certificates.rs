//! Reads the dates and public key of a certificate. rustls cannot tell them for X.509 v1, which
//! MicroK8s issues to its proxy. Nothing here verifies a signature.

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::AccessError;
use super::kubeconfig::Pem;
use crate::clock;

const VERSION_TAG: u8 = 0xa0;
const UTC_TIME_TAG: u8 = 0x17;

pub struct Facts<'a> {
    pub not_before: f64,
    pub not_after: f64,
    /// The DER of the SubjectPublicKeyInfo.
    pub public_key: &'a [u8],
}

/// The certificates of a PEM text that holds at least one.
pub fn read_all(pem: &Pem) -> Result<Vec<CertificateDer<'static>>, AccessError> {
    match CertificateDer::pem_slice_iter(&pem.bytes).collect::<Result<Vec<_>, _>>() {
        Ok(all) if !all.is_empty() => Ok(all),
        Ok(_) => Err(AccessError::NoCertificate.within(&pem.origin)),
        Err(_) => Err(AccessError::DamagedPem.within(&pem.origin)),
    }
}

pub fn inspect(mut der: &[u8]) -> Option<Facts<'_>> {
    let mut certificate = take(&mut der)?.content;
    let mut fields = take(&mut certificate)?.content;
    if fields.first() == Some(&VERSION_TAG) {
        take(&mut fields)?;
    }
    let [_serial, _algorithm, _issuer, validity, _subject, key] =
        [(); 6].map(|()| take(&mut fields));
    let mut dates = validity?.content;
    let (not_before, not_after) = (time(take(&mut dates)?)?, time(take(&mut dates)?)?);
    Some(Facts { not_before, not_after, public_key: key?.whole })
}

struct Element<'a> {
    whole: &'a [u8],
    content: &'a [u8],
}

/// Removes one tag, length and content from the front of `input`.
fn take<'a>(input: &mut &'a [u8]) -> Option<Element<'a>> {
    let (header, length) = match *input.get(1)? {
        short @ ..=0x7f => (2, usize::from(short)),
        long @ 0x81..=0x83 => {
            let digits = input.get(2..2 + usize::from(long & 3))?;
            (2 + digits.len(), digits.iter().fold(0, |sum, digit| sum << 8 | usize::from(*digit)))
        }
        _ => return None,
    };
    let whole = input.split_off(..header + length)?;
    Some(Element { whole, content: &whole[header..] })
}

fn time(element: Element) -> Option<f64> {
    let digits = std::str::from_utf8(element.content).ok()?;
    let number = |at: usize, width: usize| digits.get(at..at + width)?.parse::<u16>().ok();
    let (year, at) = match element.whole[0] {
        UTC_TIME_TAG => (number(0, 2).map(|year| year + if year < 50 { 2000 } else { 1900 })?, 2),
        _ => (number(0, 4)?, 4),
    };
    let [month, day, hour, minute, second] = [0, 2, 4, 6, 8].map(|offset| number(at + offset, 2));
    clock::from_civil([year, month?, day?, hour?, minute?, second?])
}

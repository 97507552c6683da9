//! Reads the fields of a certificate that rustls does not expose. It also reads X.509 v1, which
//! rustls refuses and which MicroK8s issues to its proxy. Nothing here verifies a signature.

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::AccessError;
use super::kubeconfig::Pem;
use crate::clock;

const VERSION_TAG: u8 = 0xa0;
const EXTENSIONS_TAG: u8 = 0xa3;
const BOOLEAN_TAG: u8 = 0x01;
const UTC_TIME_TAG: u8 = 0x17;
// The object identifiers 2.5.29.19, 2.5.29.37 and 2.5.29.37.0.
const BASIC_CONSTRAINTS: &[u8] = &[0x55, 0x1d, 19];
const KEY_PURPOSES: &[u8] = &[0x55, 0x1d, 37];
const ANY_PURPOSE: &[u8] = &[0x55, 0x1d, 37, 0];
/// The last byte of 2.5.29.127, an object identifier that no extension has.
const UNASSIGNED: u8 = 127;

pub struct CertificateInfo<'a> {
    pub not_before: f64,
    pub not_after: f64,
    /// The DER of the SubjectPublicKeyInfo.
    pub public_key: &'a [u8],
    /// The TBSCertificate, which is the part that the authority signed.
    pub signed_part: &'a [u8],
    extensions: &'a [u8],
}

impl<'a> CertificateInfo<'a> {
    pub fn has_extensions(&self) -> bool {
        !self.extensions.is_empty()
    }

    /// The public key's algorithm identifier, and the key itself.
    pub fn bare_key(&self) -> Option<(&'a [u8], &'a [u8])> {
        let mut parts = elements(elements(self.public_key).next()?.content);
        Some((parts.next()?.content, parts.next()?.content.strip_prefix(&[0])?))
    }
}

/// Returns a copy of a certificate in which two extensions are marked unknown and not critical: the
/// basic constraints, and an extended key usage that allows any purpose. webpki refuses a server
/// certificate with `CA:TRUE` or that usage, although neither restricts a server.
pub fn without_harmless_extensions(der: &[u8]) -> Vec<u8> {
    let mut copy = der.to_vec();
    let mut set_last = |part: &[u8], byte: u8| {
        if let Some(last) = part.last() {
            copy[std::ptr::from_ref(last).addr() - der.as_ptr().addr()] = byte;
        }
    };
    for extension in elements(inspect(der).map_or(&[][..], |info| info.extensions)) {
        let parts: Vec<_> = elements(extension.content).collect();
        let [name, flags @ .., value] = &parts[..] else { continue };
        let mut purposes = elements(value.content).flat_map(|list| elements(list.content));
        let allows_any =
            name.content == KEY_PURPOSES && purposes.any(|it| it.content == ANY_PURPOSE);
        if name.content == BASIC_CONSTRAINTS || allows_any {
            set_last(name.content, UNASSIGNED);
            let critical = flags.iter().filter(|flag| flag.whole[0] == BOOLEAN_TAG);
            critical.for_each(|flag| set_last(flag.content, 0));
        }
    }
    copy
}

/// Parses all certificates in a PEM text. A text without any is an error.
pub fn read_all(pem: &Pem) -> Result<Vec<CertificateDer<'static>>, AccessError> {
    match CertificateDer::pem_slice_iter(&pem.bytes).collect::<Result<Vec<_>, _>>() {
        Ok(all) if !all.is_empty() => Ok(all),
        Ok(_) => Err(AccessError::NoCertificate.within(&pem.origin)),
        Err(_) => Err(AccessError::DamagedPem.within(&pem.origin)),
    }
}

pub fn inspect(mut der: &[u8]) -> Option<CertificateInfo<'_>> {
    let mut certificate = take(&mut der)?.content;
    let Element { whole: signed_part, content: mut fields } = take(&mut certificate)?;
    if fields.first() == Some(&VERSION_TAG) {
        take(&mut fields)?;
    }
    let [_serial, _algorithm, _issuer, validity, _subject, key] =
        [(); 6].map(|()| take(&mut fields));
    let mut dates = validity?.content;
    let (not_before, not_after) = (time(take(&mut dates)?)?, time(take(&mut dates)?)?);
    let extensions = elements(fields).find(|element| element.whole[0] == EXTENSIONS_TAG);
    let extensions =
        extensions.and_then(|it| elements(it.content).next()).map_or(&[][..], |it| it.content);
    Some(CertificateInfo { not_before, not_after, public_key: key?.whole, signed_part, extensions })
}

struct Element<'a> {
    whole: &'a [u8],
    content: &'a [u8],
}

fn elements(mut input: &[u8]) -> impl Iterator<Item = Element<'_>> {
    std::iter::from_fn(move || take(&mut input))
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

/// Reads `YYYYMMDDhhmmssZ`. A UTCTime omits the century, and means a year from 1950 to 2049.
fn time(element: Element) -> Option<f64> {
    let mut digits = std::str::from_utf8(element.content).ok()?.to_owned();
    if element.whole[0] == UTC_TIME_TAG {
        digits.insert_str(0, if digits.as_str() < "50" { "20" } else { "19" });
    }
    let [year, month, day, hour, minute, second] =
        [0..4, 4..6, 6..8, 8..10, 10..12, 12..14].map(|at| digits.get(at).unwrap_or_default());
    clock::parse_rfc3339(&format!("{year}-{month}-{day}T{hour}:{minute}:{second}Z"))
}

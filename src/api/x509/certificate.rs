//! The fields of a certificate (RFC 5280, 4.1). It may be X.509 v1, which MicroK8s issues.

use super::der::{self, Reader, SEQUENCE};
use crate::clock;

pub struct Certificate<'a> {
    pub(super) is_v3: bool,
    pub(super) has_negative_serial: bool,
    pub(super) issuer: &'a [u8],
    pub(super) subject: &'a [u8],
    pub not_before: f64,
    pub not_after: f64,
    /// The DER of the SubjectPublicKeyInfo, which holds the next two fields.
    pub public_key: &'a [u8],
    pub key_algorithm: &'a [u8],
    pub bare_key: &'a [u8],
    /// The content of the sequence of extensions.
    pub(super) extensions: &'a [u8],
    /// The TBSCertificate, which holds all the fields above.
    pub(super) signed_part: &'a [u8],
    pub(super) signature_algorithm: &'a [u8],
    pub(super) signature: &'a [u8],
}

impl Certificate<'_> {
    pub fn common_name(&self) -> Option<&str> {
        const COMMON_NAME: &[u8] = &[0x55, 4, 3];
        let sets = Reader(self.subject).list()?;
        sets.iter().flat_map(|set| Reader(set.content).list().unwrap_or_default()).find_map(
            |pair| {
                let mut pair = Reader(pair.content);
                pair.take(der::OID).filter(|oid| *oid == COMMON_NAME)?;
                str::from_utf8(pair.any()?.content).ok()
            },
        )
    }

    pub fn parse(bytes: &[u8]) -> Option<Certificate<'_>> {
        let mut outer = Reader::sequence(bytes)?;
        let signed = outer.element(SEQUENCE)?;
        let (signature_algorithm, signature) = (outer.take(SEQUENCE)?, outer.bytes()?);

        let mut fields = Reader(signed.content);
        let is_v3 = match fields.optional(der::nested_field(0))? {
            None | Some([der::INTEGER, 1, 0 | 1]) => false,
            Some([der::INTEGER, 1, 2]) => true,
            Some(_) => return None,
        };
        let has_negative_serial = *fields.take(der::INTEGER)?.first()? >= 0x80;
        fields.take(SEQUENCE).filter(|algorithm| *algorithm == signature_algorithm)?;
        let issuer = fields.take(SEQUENCE)?;
        let mut validity = Reader(fields.take(SEQUENCE)?);
        let subject = fields.take(SEQUENCE)?;
        let public_key = fields.element(SEQUENCE)?;
        let _unique_ids = (fields.optional(der::field(1))?, fields.optional(der::field(2))?);
        let extensions = match fields.optional(der::nested_field(3))? {
            Some(list) if is_v3 => Reader::sequence(list)?.0,
            _ => &[],
        };
        let mut key = Reader(public_key.content);
        Some(Certificate {
            is_v3,
            has_negative_serial,
            issuer,
            subject,
            not_before: time(&mut validity)?,
            not_after: time(&mut validity)?,
            public_key: public_key.whole,
            key_algorithm: key.take(SEQUENCE)?,
            bare_key: key.bytes()?,
            extensions,
            signed_part: signed.whole,
            signature_algorithm,
            signature,
        })
    }
}

/// Reads `YYYYMMDDhhmmssZ`. A UTCTime omits the century, and means a year from 1950 to 2049.
fn time(validity: &mut Reader) -> Option<f64> {
    let element = validity.any()?;
    let text = std::str::from_utf8(element.content).ok()?;
    let century = match element.tag {
        der::UTC_TIME if text < "50" => "20",
        der::UTC_TIME => "19",
        der::GENERALIZED_TIME => "",
        _ => return None,
    };
    let text = format!("{century}{text}");
    let [year, month, day, hour, minute, second, zone] =
        [0..4, 4..6, 6..8, 8..10, 10..12, 12..14, 14..text.len()]
            .map(|at| text.get(at).unwrap_or_default());
    // Go also reads an offset such as `+0100` in place of the `Z`.
    let zone = zone.split_at_checked(3).map_or(zone.into(), |(hh, mm)| format!("{hh}:{mm}"));
    clock::parse_rfc3339(&format!("{year}-{month}-{day}T{hour}:{minute}:{second}{zone}"))
}

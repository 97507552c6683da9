//! What a certificate's extensions say (RFC 5280, 4.2), as Go's `processExtensions` reads them.

use super::der::{self, Element, OID, Reader, SEQUENCE};
use super::{Flaw, names};

const SUBJECT_KEY_ID: &[u8] = &[0x55, 0x1d, 14];
const KEY_USAGE: &[u8] = &[0x55, 0x1d, 15];
const SUBJECT_ALT_NAME: &[u8] = &[0x55, 0x1d, 17];
const BASIC_CONSTRAINTS: &[u8] = &[0x55, 0x1d, 19];
const NAME_CONSTRAINTS: &[u8] = &[0x55, 0x1d, 30];
const CRL_DISTRIBUTION_POINTS: &[u8] = &[0x55, 0x1d, 31];
const POLICIES: &[u8] = &[0x55, 0x1d, 32];
const POLICY_MAPPINGS: &[u8] = &[0x55, 0x1d, 33];
const AUTHORITY_KEY_ID: &[u8] = &[0x55, 0x1d, 35];
const POLICY_CONSTRAINTS: &[u8] = &[0x55, 0x1d, 36];
const EXTENDED_KEY_USAGE: &[u8] = &[0x55, 0x1d, 37];
const INHIBIT_ANY_POLICY: &[u8] = &[0x55, 0x1d, 54];

const ANY_PURPOSE: &[u8] = &[0x55, 0x1d, 37, 0];
const SERVER_AUTH: &[u8] = &[0x2b, 6, 1, 5, 5, 7, 3, 1];
pub const ANY_POLICY: &[u8] = &[0x55, 0x1d, 32, 0];
/// The bit `keyCertSign`, in the first byte of a key usage.
const SIGNS_CERTIFICATES: u8 = 0x04;

#[derive(Default)]
pub struct Extensions<'a> {
    /// `None` without basic constraints.
    pub is_ca: Option<bool>,
    pub max_intermediates: Option<usize>,
    pub forbids_signing: bool,
    pub forbids_servers: bool,
    pub names: Vec<Element<'a>>,
    pub permitted: Vec<Element<'a>>,
    pub excluded: Vec<Element<'a>>,
    pub policies: Vec<Element<'a>>,
    /// A path needs a policy if this many certificates are below this one.
    pub requires_policy_after: Option<usize>,
    pub maps_policies: bool,
    pub maps_any_policy: bool,
    pub inhibits_any_policy: bool,
}

impl<'a> Extensions<'a> {
    pub fn parse(list: &'a [u8]) -> Result<Extensions<'a>, Flaw> {
        let (mut list, mut all, mut seen) = (Reader(list), Extensions::default(), Vec::new());
        while !list.is_empty() {
            let (id, is_critical, value) = split(&mut list).ok_or(Flaw::Malformed)?;
            let is_understood = all.read(id, value).ok_or(Flaw::Malformed)?;
            if seen.contains(&id) {
                return Err(Flaw::Malformed);
            } else if is_critical && !is_understood {
                return Err(Flaw::CriticalExtension);
            }
            seen.push(id);
        }
        Ok(all)
    }

    /// Takes in one extension, and says whether it is understood well enough to be critical.
    fn read(&mut self, id: &[u8], value: &'a [u8]) -> Option<bool> {
        let sequence = || Reader::sequence(value);
        match id {
            BASIC_CONSTRAINTS => {
                let mut fields = sequence()?;
                self.is_ca = Some(fields.flag()?);
                self.max_intermediates = fields.count(der::INTEGER)?;
            }
            KEY_USAGE => {
                let (_unused_bits, usage) = Reader(value).take(der::BIT_STRING)?.split_first()?;
                self.forbids_signing =
                    usage.iter().any(|byte| *byte != 0) && usage[0] & SIGNS_CERTIFICATES == 0;
            }
            EXTENDED_KEY_USAGE => {
                let purposes = identifiers(sequence()?.list()?)?;
                let fits = |it: &Element| [SERVER_AUTH, ANY_PURPOSE].contains(&it.content);
                self.forbids_servers = !purposes.is_empty() && !purposes.iter().any(fits);
            }
            SUBJECT_ALT_NAME => {
                self.names = sequence()?.list()?;
                self.names.retain(names::is_of_known_kind);
                let is_valid = self.names.iter().all(names::is_valid_name);
                return is_valid.then_some(!self.names.is_empty());
            }
            NAME_CONSTRAINTS => {
                let mut fields = sequence()?;
                let mut subtrees = |number| {
                    Reader(fields.optional(der::nested_field(number))?.unwrap_or_default()).heads()
                };
                (self.permitted, self.excluded) = (subtrees(0)?, subtrees(1)?);
                let all = || self.permitted.iter().chain(&self.excluded);
                let is_valid =
                    fields.is_empty() && all().count() > 0 && all().all(names::is_valid_constraint);
                return is_valid.then(|| all().all(names::is_of_known_kind));
            }
            POLICIES => self.policies = identifiers(sequence()?.heads()?)?,
            POLICY_CONSTRAINTS => self.requires_policy_after = sequence()?.count(der::field(0))?,
            POLICY_MAPPINGS => {
                self.maps_policies = true;
                for mapping in sequence()?.list()? {
                    let pair = identifiers(Reader::sequence(mapping.whole)?.list()?)?;
                    self.maps_any_policy |= pair.iter().any(|it| it.content == ANY_POLICY);
                }
            }
            INHIBIT_ANY_POLICY => {
                self.inhibits_any_policy = true;
                Reader(value).take(der::INTEGER)?;
            }
            // Go does not check for revocation either.
            CRL_DISTRIBUTION_POINTS => _ = sequence()?,
            // These two only help to find an issuer, and may not be critical.
            SUBJECT_KEY_ID => return Reader(value).take(der::OCTET_STRING).map(|_| false),
            AUTHORITY_KEY_ID => return sequence().map(|_| false),
            _ => return Some(false),
        }
        Some(true)
    }
}

/// Reads the next extension's identifier, whether it is critical, and its value.
fn split<'a>(list: &mut Reader<'a>) -> Option<(&'a [u8], bool, &'a [u8])> {
    let mut fields = Reader(list.take(SEQUENCE)?);
    Some((fields.take(OID)?, fields.flag()?, fields.take(der::OCTET_STRING)?))
}

fn identifiers(elements: Vec<Element>) -> Option<Vec<Element>> {
    elements.iter().all(|element| element.tag == OID).then_some(elements)
}

//! Finds a path of signatures from the server's certificate to an authority, and checks every
//! certificate on it, the authority included. This is Go's `Certificate.Verify`.

use rustls::pki_types::{CertificateDer, SignatureVerificationAlgorithm};

use super::der::Element;
use super::extensions::{ANY_POLICY, Extensions};
use super::{Certificate, Flaw, Refusal, Role, names};

/// Go's limit, which bounds the work that a server can cause.
const MAX_ISSUERS_TRIED: usize = 100;

type Algorithms<'a> = &'a [&'a dyn SignatureVerificationAlgorithm];

/// Succeeds if `leaf` is valid for `host` at `now`, which is in seconds since 1970. It must be one
/// of the `authorities`, or be signed by one, directly or through some of the `intermediates`.
pub fn verify(
    leaf: &[u8],
    intermediates: &[CertificateDer],
    authorities: &[CertificateDer],
    host: &str,
    now: f64,
    algorithms: Algorithms,
) -> Result<(), Refusal> {
    let is_pinned = authorities.iter().any(|authority| **authority == *leaf);
    let malformed = |role| Refusal::Flawed(role, Flaw::Malformed);
    let leaf = Certificate::parse(leaf).ok_or(malformed(Role::Server))?;
    let mut issuers = Vec::new();
    for authority in authorities {
        issuers.extend(Certificate::parse(authority).map(|it| (Role::Authority, it)));
    }
    for intermediate in intermediates {
        let role = Role::Intermediate;
        issuers.push((role, Certificate::parse(intermediate).ok_or(malformed(role))?));
    }
    let mut path = vec![(Role::Server, &leaf)];
    if is_pinned {
        return check_path(&path, host, now);
    }
    Search { issuers: &issuers, host, now, algorithms, tried: 0 }.complete(&mut path)
}

struct Search<'a> {
    issuers: &'a [(Role, Certificate<'a>)],
    host: &'a str,
    now: f64,
    algorithms: Algorithms<'a>,
    tried: usize,
}

impl<'a> Search<'a> {
    /// Tries each way to continue `path` up to an authority, until one passes [`check_path`]. A
    /// bundle may hold both an expired authority and its renewal.
    fn complete(&mut self, path: &mut Vec<(Role, &'a Certificate<'a>)>) -> Result<(), Refusal> {
        let mut refusal = Refusal::UnknownAuthority;
        let Some(&(role, child)) = path.last() else { return Err(refusal) };
        if role == Role::Authority {
            return check_path(path, self.host, self.now);
        }
        for (role, issuer) in self.issuers.iter().filter(|(_, it)| it.subject == child.issuer) {
            self.tried += 1;
            if self.tried > MAX_ISSUERS_TRIED {
                break;
            }
            if path.iter().any(|(_, earlier)| is_same_party(earlier, issuer)) {
                continue;
            }
            path.push((*role, issuer));
            let signed = check_signature(child, issuer, self.algorithms);
            match signed.and_then(|()| self.complete(path)) {
                Ok(()) => return Ok(()),
                Err(found) if found.rank() > refusal.rank() => refusal = found,
                Err(_) => {}
            }
            path.pop();
        }
        Err(refusal)
    }
}

/// Go's `alreadyInChain`, which keeps a path from going round in circles.
fn is_same_party(one: &Certificate, other: &Certificate) -> bool {
    let names = |it: &Certificate| {
        let names = Extensions::parse(it.extensions).unwrap_or_default().names;
        names.iter().flat_map(|name| name.whole).copied().collect::<Vec<u8>>()
    };
    (one.subject, one.public_key) == (other.subject, other.public_key) && names(one) == names(other)
}

fn check_signature(
    child: &Certificate,
    issuer: &Certificate,
    algorithms: Algorithms,
) -> Result<(), Refusal> {
    let algorithm = algorithms.iter().find(|it| {
        *it.signature_alg_id() == *child.signature_algorithm
            && *it.public_key_alg_id() == *issuer.key_algorithm
    });
    (algorithm.ok_or(Refusal::UnsupportedSignature)?)
        .verify_signature(issuer.bare_key, child.signed_part, child.signature)
        .map_err(|_| Refusal::BadSignature)
}

/// Checks a path whose signatures are good. It starts at the server's certificate, and ends at one
/// that the kubeconfig lists.
fn check_path(path: &[(Role, &Certificate)], host: &str, now: f64) -> Result<(), Refusal> {
    let mut below = Vec::new();
    for &(role, certificate) in path {
        let checked = check_certificate(role, certificate, &below, now);
        below.push(checked.map_err(|flaw| Refusal::Flawed(role, flaw))?);
    }
    let [server, ..] = &below[..] else { return Err(Refusal::UnknownAuthority) };
    if !server.names.iter().any(|name| names::matches_host(name, host)) {
        return Err(Refusal::WrongName(host.into(), names::hosts(&server.names)));
    }
    // The policies of the last certificate, which is trusted, do not count.
    if !has_required_policy(&below[..below.len() - 1]) {
        return Err(Refusal::NoCommonPolicy);
    }
    Ok(())
}

/// `below` holds the extensions of the certificates that this one vouches for, the server's first.
fn check_certificate<'a>(
    role: Role,
    certificate: &Certificate<'a>,
    below: &[Extensions],
    now: f64,
) -> Result<Extensions<'a>, Flaw> {
    let &Certificate { not_before, not_after, .. } = certificate;
    let own = Extensions::parse(certificate.extensions)?;
    let require = |holds: bool, flaw: Flaw| if holds { Ok(()) } else { Err(flaw) };
    require(!certificate.has_negative_serial, Flaw::NegativeSerial)?;
    require(now >= not_before, Flaw::NotValidYet { not_before, now })?;
    require(now <= not_after, Flaw::Expired { not_after, now })?;
    require(!own.forbids_servers, Flaw::NotForServers)?;
    if role == Role::Server {
        return Ok(own);
    }
    // X.509 v1 has no way to say CA:TRUE, so such a certificate may sign only if it is listed.
    require(own.is_ca.unwrap_or(role == Role::Authority && !certificate.is_v3), Flaw::NotACa)?;
    require(!own.forbids_signing, Flaw::MayNotSign)?;
    let intermediates = below.len() - 1;
    require(own.max_intermediates.is_none_or(|most| intermediates <= most), Flaw::PathTooLong)?;
    let mut vouched_for = below.iter().flat_map(|it| &it.names);
    match vouched_for.find(|name| !names::is_allowed(name, &own.permitted, &own.excluded)) {
        Some(name) => Err(Flaw::ForbidsName(names::describe(name))),
        None => Ok(own),
    }
}

/// Policies matter only if a certificate requires one. Go then follows mappings from one policy to
/// another. This is stricter: all certificates must share a policy, and none may map any.
fn has_required_policy(path: &[Extensions]) -> bool {
    let Some((server, issuers)) = path.split_first() else { return true };
    let is_required = (path.iter().enumerate())
        .any(|(below, it)| it.requires_policy_after.is_some_and(|after| below >= after));
    let allows_any = !issuers.iter().any(|it| it.inhibits_any_policy);
    let is_shared = |policy: &Element| {
        let accepts = |listed: &Element| match listed.content {
            ANY_POLICY => allows_any,
            listed => listed == policy.content,
        };
        path.iter().all(|it| it.policies.iter().any(accepts))
    };
    let is_met =
        !issuers.iter().any(|it| it.maps_policies) && server.policies.iter().any(is_shared);
    !issuers.iter().any(|it| it.maps_any_policy) && (!is_required || is_met)
}

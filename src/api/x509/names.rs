//! Compares a certificate's alternative names with the server's name, and with an authority's name
//! constraints. Each name and each constraint is a GeneralName, whose tag gives its kind.

use std::net::IpAddr;

use super::der::{Element, field};
use crate::api::url::Url;

const EMAIL: u8 = field(1);
const DNS: u8 = field(2);
const URI: u8 = field(6);
const IP: u8 = field(7);

pub fn is_of_known_kind(name: &Element) -> bool {
    matches!(name.tag, EMAIL | DNS | URI | IP)
}

pub fn is_valid_name(name: &Element) -> bool {
    if name.tag == IP { ip(name).is_some() } else { name.content.is_ascii() }
}

pub fn is_valid_constraint(constraint: &Element) -> bool {
    let domain = match constraint.tag {
        IP => {
            let mask = &constraint.content[constraint.content.len() / 2..];
            let bits = mask.iter().flat_map(|byte| (0..8).rev().map(move |bit| byte >> bit & 1));
            return matches!(constraint.content.len(), 8 | 32) && bits.is_sorted_by(|a, b| a >= b);
        }
        _ if !is_of_known_kind(constraint) => return true,
        _ if !constraint.content.is_ascii() => return false,
        URI if text(constraint).parse::<IpAddr>().is_ok() => return false,
        EMAIL => text(constraint).rsplit('@').next().unwrap_or_default(),
        _ => text(constraint),
    };
    constraint.content.is_empty() || is_domain(domain.strip_prefix('.').unwrap_or(domain))
}

/// Whether `name` stands for `host`, which is a DNS name or an address. As in Go's
/// `VerifyHostname`, the subject's common name never does.
pub fn matches_host(name: &Element, host: &str) -> bool {
    if let Ok(address) = host.parse::<IpAddr>() {
        return ip(name).is_some_and(|ip| ip.to_canonical() == address.to_canonical());
    }
    let (pattern, relative) = (text(name), host.strip_suffix('.').unwrap_or(host));
    name.tag == DNS
        && (pattern.eq_ignore_ascii_case(host)
            || pattern.eq_ignore_ascii_case(relative)
            || wildcard_covers(pattern, relative))
}

/// Whether an authority with these constraints may vouch for `name`. Each kind of name is bound
/// only by the constraints of its kind.
pub fn is_allowed(name: &Element, permitted: &[Element], excluded: &[Element]) -> bool {
    let is_bound = |constraints: &[Element]| constraints.iter().any(|it| it.tag == name.tag);
    if !permitted.iter().chain(excluded).any(is_of_known_kind) {
        return true;
    }
    let domain = match name.tag {
        IP => None,
        URI if !is_bound(permitted) && !is_bound(excluded) => return true,
        _ => match domain_of(name) {
            Some(domain) => Some(domain),
            // A name that cannot be compared might be an excluded one.
            None => return false,
        },
    };
    let covers = |constraint: &Element| match domain {
        _ if constraint.tag != name.tag => false,
        None => is_in_range(name.content, constraint.content),
        Some(domain) => match text(constraint).rsplit_once('@').filter(|_| name.tag == EMAIL) {
            Some((user, host)) => {
                text(name) == format!("{user}@{domain}") && domain.eq_ignore_ascii_case(host)
            }
            None => is_in_domain(domain, text(constraint)),
        },
    };
    // A wildcard also stands for each excluded name that it covers.
    let reaches =
        |it: &Element| (name.tag, it.tag) == (DNS, DNS) && wildcard_covers(text(name), text(it));
    !excluded.iter().any(|constraint| covers(constraint) || reaches(constraint))
        && (!is_bound(permitted) || permitted.iter().any(covers))
}

/// The host names and addresses among `names`, for a message.
pub fn hosts(names: &[Element]) -> Vec<String> {
    names.iter().filter(|name| matches!(name.tag, DNS | IP)).map(describe).collect()
}

pub fn describe(name: &Element) -> String {
    ip(name).map_or_else(|| name.content.escape_ascii().to_string(), |ip| ip.to_string())
}

fn domain_of<'a>(name: &Element<'a>) -> Option<&'a str> {
    let domain = match name.tag {
        EMAIL => {
            let (user, domain) = text(name).split_once('@')?;
            // A quoted user name has several spellings, which a constraint would miss.
            (is_domain(user) && !user.contains(['"', '\\'])).then_some(domain)?
        }
        URI => {
            let host = Url::parse(text(name)).filter(|url| url.scheme.is_some())?.host;
            (host.parse::<IpAddr>().is_err() && !host.contains('%')).then_some(host)?
        }
        _ => text(name),
    };
    is_domain(domain).then_some(domain)
}

fn is_domain(text: &str) -> bool {
    text.split('.').all(|label| !label.is_empty() && label.bytes().all(|it| it.is_ascii_graphic()))
}

/// An empty constraint covers every domain, and one that starts with a dot only those below it.
fn is_in_domain(domain: &str, constraint: &str) -> bool {
    let (domain, constraint) = (domain.to_ascii_lowercase(), constraint.to_ascii_lowercase());
    domain.strip_suffix(&constraint).is_some_and(|rest| {
        constraint.is_empty()
            || constraint.starts_with('.')
            || rest.is_empty()
            || rest.ends_with('.')
    })
}

/// A range is an address followed by its mask.
fn is_in_range(address: &[u8], range: &[u8]) -> bool {
    let (network, mask) = range.split_at(range.len() / 2);
    address.len() == network.len()
        && address.iter().zip(network).zip(mask).all(|((a, b), mask)| a & mask == b & mask)
}

/// A wildcard stands for exactly one label, the first.
fn wildcard_covers(pattern: &str, host: &str) -> bool {
    let parents = pattern.strip_prefix("*.").zip(host.split_once('.'));
    parents.is_some_and(|(ours, (label, theirs))| {
        !label.is_empty() && ours.eq_ignore_ascii_case(theirs)
    })
}

fn text<'a>(name: &Element<'a>) -> &'a str {
    std::str::from_utf8(name.content).unwrap_or_default()
}

fn ip(name: &Element) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(name.content).map(IpAddr::from);
    let v6 = <[u8; 16]>::try_from(name.content).map(IpAddr::from);
    v4.or(v6).ok().filter(|_| name.tag == IP)
}

//! Parses a rule into a form that can be compared. `iptables-save` reorders options, adds defaults
//! and rounds probabilities, so its text cannot be compared with ours directly.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;

/// Marks a part of a listed rule that could not be decoded.
pub const UNREAD: &str = "--unread";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ParsedRule<'a> {
    /// A hash of all that decides the rule's effect.
    pub effect: u64,
    pub comment: &'a str,
    pub target: &'a str,
    /// Where DNAT sends the packet.
    pub destination: &'a str,
    pub has_unread_part: bool,
}

impl<'a> ParsedRule<'a> {
    /// Reads the part of a rule after `-A CHAIN`.
    pub fn of(rule: &'a str) -> ParsedRule<'a> {
        let mut parsed = ParsedRule::default();
        for (is_negated, option, value) in options(rule) {
            let mut hasher = DefaultHasher::new();
            (is_negated, option).hash(&mut hasher);
            match (option, value) {
                ("--comment", _) => {
                    parsed.comment = value.trim_matches('"');
                    continue;
                }
                // Some versions accept `--random-fully` but do not list it.
                ("-m" | "--rsource" | "--random-fully", _) => continue,
                ("--mask", "255.255.255.255" | "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff") => {
                    continue;
                }
                ("--reject-with", "icmp-port-unreachable" | "icmp6-port-unreachable") => continue,
                ("--probability", _) => {
                    let kernel_units = value.parse().unwrap_or(0.0) * f64::from(1u32 << 31);
                    (kernel_units.round() as u64).hash(&mut hasher);
                }
                // Without /etc/protocols, some versions print numbers.
                ("-p", "6") => "tcp".hash(&mut hasher),
                ("-p", "17") => "udp".hash(&mut hasher),
                ("-p", "132") => "sctp".hash(&mut hasher),
                ("-s" | "-d" | "--ctorigdst", _) => hash_range(value, &mut hasher),
                _ => value.hash(&mut hasher),
            }
            match option {
                "-j" | "-g" => parsed.target = value,
                "--to-destination" => parsed.destination = value,
                UNREAD => parsed.has_unread_part = true,
                _ => {}
            }
            parsed.effect = parsed.effect.wrapping_add(hasher.finish());
        }
        parsed
    }

    /// Adds this rule to the digest of the rules before it in a chain.
    pub fn extend(&self, digest: u64) -> u64 {
        let mut hasher = DefaultHasher::new();
        (digest, self.effect, self.comment).hash(&mut hasher);
        hasher.finish()
    }
}

fn hash_range(text: &str, hasher: &mut DefaultHasher) {
    let whole = if text.contains(':') { "/128" } else { "/32" };
    for part in text.strip_suffix(whole).unwrap_or(text).split('/') {
        // C libraries differ in how they shorten IPv6 addresses.
        match part.contains(':').then(|| part.parse::<IpAddr>()) {
            Some(Ok(address)) => address.hash(hasher),
            _ => part.hash(hasher),
        }
    }
}

/// Each option of a rule: whether it is negated, its name, and its first value.
pub(super) fn options(rule: &str) -> impl Iterator<Item = (bool, &str, &str)> {
    let mut words = words(rule).peekable();
    std::iter::from_fn(move || {
        let is_negated = words.next_if_eq(&"!").is_some();
        let option = words.next()?;
        let value = words.next_if(|word| option == "--comment" || !word.starts_with(['-', '!']));
        Some((is_negated, option, value.unwrap_or_default()))
    })
}

/// Splits at spaces outside double quotes.
fn words(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        text = text.trim_ascii_start();
        let (mut quoted, mut escaped) = (false, false);
        let end = text.bytes().position(|byte| {
            quoted ^= byte == b'"' && !escaped;
            escaped = byte == b'\\' && !escaped;
            byte == b' ' && !quoted
        });
        let word;
        (word, text) = text.split_at(end.unwrap_or(text.len()));
        Some(word).filter(|word| !word.is_empty())
    })
}

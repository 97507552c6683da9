//! Turns an nf_tables rule back into iptables' words. It knows the forms that our own rules take
//! in each version of iptables-nft. Of any other rule it learns the target and the comment, and
//! marks the rest as unread, so no neighbour's rule can make it fail.

use std::borrow::Cow;
use std::fmt::Write;

use libc::{NFT_PAYLOAD_NETWORK_HEADER, NFT_PAYLOAD_TRANSPORT_HEADER};
use model::net::Family;
use rules::iptables::UNREAD;

use super::extensions;
use crate::host::netlink::Attributes;
use crate::host::nftables::RULE_EXPRESSIONS;

// From linux/netfilter/nf_tables.h.
const RULE_USER_DATA: u16 = 7;
const AT_MOST: u32 = 3;

#[derive(Debug, Default)]
pub struct Decoded {
    /// As it follows `-A CHAIN`.
    pub text: String,
    pub packets: u64,
    /// Whether it has a part that is neither one of iptables' extensions nor known to us.
    pub is_native: bool,
}

/// What the register holds that the next expression will compare.
#[derive(Clone, Copy)]
enum Loaded {
    Address(&'static str),
    Protocol,
    Port(&'static str),
    Interface,
    Mark,
}

struct Decoder<'a> {
    family: Family,
    loaded: Option<Loaded>,
    mask: Option<&'a [u8]>,
    rule: Decoded,
}

impl Decoded {
    pub fn of(family: Family, rule: Attributes) -> Decoded {
        let mut decoder = Decoder { family, loaded: None, mask: None, rule: Decoded::default() };
        for expression in rule.list(RULE_EXPRESSIONS) {
            let name = expression.text(1).unwrap_or_default();
            if expression.nested(2).and_then(|data| decoder.read(name, data)).is_none() {
                decoder.rule.is_native |= name != "match" && name != "target";
                decoder.append(format_args!("{UNREAD}"));
            }
        }
        // Some versions keep the comment here: a type, a length and the text.
        if let Some([0, length, text @ ..]) = rule.get(RULE_USER_DATA) {
            let comment = extensions::comment(text.get(..usize::from(*length)).unwrap_or(text));
            decoder.append(format_args!("{comment}"));
        }
        decoder.rule
    }
}

/// A name from the kernel, made safe to stand as one word of a line.
pub fn word(name: &str) -> Cow<'_, str> {
    let is_odd = |character: char| !character.is_ascii_graphic() || "\"\\".contains(character);
    if name.contains(is_odd) { name.replace(is_odd, "?").into() } else { name.into() }
}

impl<'a> Decoder<'a> {
    fn append(&mut self, words: std::fmt::Arguments) {
        let _infallible = write!(self.rule.text, " {words}");
    }

    /// `None` if the expression is not understood.
    fn read(&mut self, name: &str, data: Attributes<'a>) -> Option<()> {
        let value = |kind| data.nested(kind)?.get(1);
        match name {
            "payload" | "meta" => {
                (self.loaded, self.mask) = (self.load(name, data), None);
                self.loaded?;
            }
            // A mask, with nothing to add.
            "bitwise" if value(5)?.iter().all(|byte| *byte == 0) => self.mask = Some(value(4)?),
            // A range of ports from 0.
            "cmp" if data.number(2)? == AT_MOST => self.compare("", &[0, 0], Some(value(3)?))?,
            "cmp" => self.compare(negation(data)?, value(3)?, None)?,
            "range" => self.compare(negation(data)?, value(3)?, Some(value(4)?))?,
            "counter" => self.rule.packets = data.number64(2)?,
            "immediate" => {
                let verdict = data.nested(2)?.nested(2)?;
                match (verdict.number(1)? as i32, verdict.text(2).map(word)) {
                    (libc::NF_DROP, _) => self.append(format_args!("-j DROP")),
                    (libc::NF_ACCEPT, _) => self.append(format_args!("-j ACCEPT")),
                    (libc::NFT_JUMP, chain) => self.append(format_args!("-j {}", chain?)),
                    (libc::NFT_GOTO, chain) => self.append(format_args!("-g {}", chain?)),
                    (libc::NFT_RETURN, _) => self.append(format_args!("-j RETURN")),
                    _ => return None,
                }
            }
            "match" | "target" => {
                let (extension, revision, info) = (data.text(1)?, data.number(2)?, data.get(3)?);
                let words = if name == "match" {
                    extensions::of_match(self.family, extension, revision, info)?
                } else {
                    self.append(format_args!("-j {}", word(extension)));
                    extensions::of_target(self.family, extension, revision, info)?
                };
                self.rule.text.extend([" ", &words].into_iter().filter(|_| !words.is_empty()));
            }
            _ => return None,
        }
        Some(())
    }

    fn load(&self, name: &str, data: Attributes) -> Option<Loaded> {
        // Without a register to load into, the expression changes the packet.
        data.get(1)?;
        let pick = |v4, v6| Some(self.family.pick(v4, v6));
        Some(match (name, data.number(2)? as i32, data.number(3)) {
            ("meta", libc::NFT_META_MARK, _) => Loaded::Mark,
            ("meta", libc::NFT_META_IIFNAME, _) => Loaded::Interface,
            ("meta", libc::NFT_META_L4PROTO, _) => Loaded::Protocol,
            ("payload", NFT_PAYLOAD_NETWORK_HEADER, at) if at == pick(12, 8) => {
                Loaded::Address("-s")
            }
            ("payload", NFT_PAYLOAD_NETWORK_HEADER, at) if at == pick(16, 24) => {
                Loaded::Address("-d")
            }
            ("payload", NFT_PAYLOAD_NETWORK_HEADER, at) if at == pick(9, 6) => Loaded::Protocol,
            ("payload", NFT_PAYLOAD_TRANSPORT_HEADER, Some(0)) => Loaded::Port("--sport"),
            ("payload", NFT_PAYLOAD_TRANSPORT_HEADER, Some(2)) => Loaded::Port("--dport"),
            _ => return None,
        })
    }

    fn compare(&mut self, not: &str, value: &[u8], last: Option<&[u8]>) -> Option<()> {
        let port = |bytes: &[u8]| bytes.try_into().ok().map(u16::from_be_bytes);
        let mark = |bytes: &[u8]| bytes.try_into().ok().map(u32::from_ne_bytes);
        let words = match (self.loaded.take()?, self.mask, last) {
            (Loaded::Port(option), None, _) => {
                extensions::ports(option, port(value)?, port(last.unwrap_or(value))?)
            }
            (_, _, Some(_)) => return None,
            // A prefix of whole bytes is compared by loading only those.
            (Loaded::Address(option), mask, _) => {
                let mask = mask.or([0xff; 16].get(..value.len()))?;
                format!("{option} {}", extensions::range(self.family, value, mask))
            }
            (Loaded::Mark, mask, _) => {
                format!("--mark {:#x}/{:#x}", mark(value)?, mask.map_or(Some(u32::MAX), mark)?)
            }
            (_, Some(_), _) => return None,
            (Loaded::Protocol, ..) => match value {
                [6] => "-p tcp".into(),
                [17] => "-p udp".into(),
                [132] => "-p sctp".into(),
                [other] => format!("-p {other}"),
                _ => return None,
            },
            // A name that is compared without its final zero is a prefix.
            (Loaded::Interface, ..) => {
                let name = extensions::c_text(value);
                format!("-i {}{}", word(&name), if value.contains(&0) { "" } else { "+" })
            }
        };
        self.append(format_args!("{not}{words}"));
        Some(())
    }
}

fn negation(comparison: Attributes) -> Option<&'static str> {
    ["", "! "].get(comparison.number(2)? as usize).copied()
}

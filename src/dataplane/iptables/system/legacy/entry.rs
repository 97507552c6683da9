//! One entry of a legacy table: `struct ipt_entry` or `struct ip6t_entry`, with its matches and
//! its target. The layout is the same on x86-64 and on 64-bit and 32-bit ARM.

use model::net::Family;
use rules::iptables::UNREAD;

use crate::host::netlink::{u16_at, u32_at};
use crate::host::xtables::{extensions, word};

/// A match or a target starts with its length, name and revision.
const EXTENSION_HEAD: usize = 32;
const DROP: i32 = -1;
const ACCEPT: i32 = -2;

pub(super) struct Entry<'a> {
    /// Its offset in the table.
    pub at: usize,
    pub bytes: &'a [u8],
    /// The offset of the target's settings in `bytes`.
    pub verdict_at: usize,
    /// The source, the destination and their masks.
    addresses: &'a [u8],
    /// The interfaces and their masks.
    interfaces: &'a [u8],
    protocol: u16,
    /// A bit for each of the fields above that is negated.
    inverted: u8,
    is_goto: bool,
    matches: &'a [u8],
    target: Extension<'a>,
}

struct Extension<'a> {
    name: String,
    revision: u32,
    settings: &'a [u8],
}

fn name_in(bytes: &[u8]) -> String {
    word(&extensions::c_text(bytes)).into()
}

impl<'a> Extension<'a> {
    /// Splits the first match or target off `bytes`.
    fn first_of(bytes: &'a [u8]) -> Option<(Extension<'a>, &'a [u8])> {
        let (own, rest) = bytes.split_at_checked(u16_at(bytes, 0)?.into())?;
        let ([_, _, name @ .., revision], settings) = own.split_first_chunk::<EXTENSION_HEAD>()?;
        Some((Extension { name: name_in(name), revision: (*revision).into(), settings }, rest))
    }
}

impl<'a> Entry<'a> {
    pub fn at(family: Family, table: &'a [u8], at: usize) -> Option<Entry<'a>> {
        let (bytes, lengths_at) = (table.get(at..)?, family.pick(88, 140));
        let target_at = usize::from(u16_at(bytes, lengths_at)?);
        let length = usize::from(u16_at(bytes, lengths_at + 2)?);
        Some(Entry {
            at,
            bytes: bytes.get(..length)?,
            verdict_at: target_at + EXTENSION_HEAD,
            addresses: bytes.get(..family.pick(16, 64))?,
            interfaces: bytes.get(family.pick(16..80, 64..128))?,
            protocol: u16_at(bytes, family.pick(80, 128))?,
            inverted: *bytes.get(family.pick(83, 132))?,
            is_goto: bytes.get(family.pick(82, 131))? & family.pick(2, 4) != 0,
            matches: bytes.get(family.pick(112, 168)..target_at)?,
            target: Extension::first_of(bytes.get(target_at..length)?)?.0,
        })
    }

    /// A built-in verdict, or else the offset that it jumps to.
    pub fn verdict(&self) -> Option<i32> {
        u32_at(self.target.settings, 0).filter(|_| self.target.name.is_empty()).map(|it| it as i32)
    }

    /// The name of the user-defined chain that starts here. The table's last entry is named ERROR.
    pub fn heads_chain(&self) -> Option<String> {
        (self.target.name == "ERROR").then(|| name_in(self.target.settings))
    }

    /// The rule as it follows `-A CHAIN`. `chain_at` names the chain that holds an offset.
    pub fn text<'n>(&self, family: Family, chain_at: impl Fn(usize) -> &'n str) -> String {
        let target = match self.verdict() {
            None => self.target.name.as_str(),
            Some(DROP) => "DROP",
            Some(ACCEPT) => "ACCEPT",
            // A rule without a target is stored as a jump to the next entry.
            Some(to @ 0..) if to as usize == self.end() => return self.conditions(family),
            Some(to @ 0..) => chain_at(to as usize),
            Some(_) => "RETURN",
        };
        format!("{} {} {target}", self.conditions(family), if self.is_goto { "-g" } else { "-j" })
    }

    pub fn end(&self) -> usize {
        self.at + self.bytes.len()
    }

    pub fn policy(&self) -> &'static str {
        if self.verdict() == Some(DROP) { "DROP" } else { "ACCEPT" }
    }

    fn conditions(&self, family: Family) -> String {
        let (mut text, mut rest) = (String::new(), self.matches);
        let parts: Vec<_> = self.addresses.chunks(self.addresses.len() / 4).collect();
        for (option, bit, value, mask) in
            [("-s", 8, parts[0], parts[2]), ("-d", 16, parts[1], parts[3])]
        {
            let not = if self.inverted & bit == 0 { "" } else { " !" };
            if mask.iter().any(|byte| *byte != 0) {
                text += &format!("{not} {option} {}", extensions::range(family, value, mask));
            }
        }
        if self.protocol != 0 {
            let not = if self.inverted & 64 == 0 { "" } else { " !" };
            text += &format!("{not} -p {}", self.protocol);
        }
        if self.interfaces.iter().any(|byte| *byte != 0) {
            text += &format!(" {UNREAD}");
        }
        while let Some((Extension { name, revision, settings }, more)) = Extension::first_of(rest) {
            let words = extensions::of_match(family, &name, revision, settings);
            text += &format!(" -m {name} {}", words.as_deref().unwrap_or(UNREAD));
            rest = more;
        }
        text
    }
}

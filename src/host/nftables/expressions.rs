//! The expressions of one rule, which load, compare and act on registers.
//!
//! Each is encoded as the kernel lists it, so that [`Expressions::is_listed_as`] can compare the
//! two.

use super::RULE_EXPRESSIONS;
use crate::host::netlink::{self, Attributes, Fill};

/// One of the sixteen registers of four bytes. A longer value runs on into the next ones.
#[derive(Clone, Copy)]
pub struct Register(pub u32);

impl Register {
    /// The register's number in netlink. Every fourth register also has an older number, and the
    /// kernel lists it by that.
    pub fn register(self) -> u32 {
        if self.0.is_multiple_of(4) { 1 + self.0 / 4 } else { 8 + self.0 }
    }

    pub fn after(self, bytes: usize) -> Register {
        Register(self.0 + bytes.div_ceil(4) as u32)
    }
}

#[derive(Clone, Copy)]
pub enum Meta {
    Priority = 2,
    Mark = 3,
    InputIndex = 4,
    InputName = 6,
    Trace = 12,
    Protocol = 16,
}

#[derive(Clone, Copy)]
pub enum Verdict<'a> {
    Drop,
    Accept,
    Jump(&'a str),
    Goto(&'a str),
}

impl Verdict<'_> {
    /// Appends the verdict as the attribute `kind`.
    pub fn write(self, message: &mut Vec<u8>, kind: u16) {
        let (code, chain) = match self {
            Verdict::Drop => (libc::NF_DROP, None),
            Verdict::Accept => (libc::NF_ACCEPT, None),
            Verdict::Jump(chain) => (libc::NFT_JUMP, Some(chain)),
            Verdict::Goto(chain) => (libc::NFT_GOTO, Some(chain)),
        };
        netlink::push_nested(message, kind, &|data| {
            netlink::push_nested(data, 2, &|verdict| {
                netlink::push_number(verdict, 1, code as u32);
                chain.into_iter().for_each(|chain| netlink::push_text(verdict, 2, chain));
            });
        });
    }
}

/// Appends raw register data, which `fill` writes, as the attribute `kind`.
pub fn push_data(message: &mut Vec<u8>, kind: u16, fill: Fill) {
    netlink::push_nested(message, kind, &|data| netlink::push_filled(data, 1, fill));
}

#[derive(Default)]
pub struct Expressions(Vec<u8>);

impl Expressions {
    /// Adds an expression with these numeric attributes, and whatever `more` appends.
    pub fn push_with(&mut self, name: &str, numbers: &[(u16, u32)], more: Fill) {
        netlink::push_nested(&mut self.0, 1, &|expression| {
            netlink::push_text(expression, 1, name);
            netlink::push_nested(expression, 2, &|settings| {
                numbers.iter().for_each(|(kind, it)| netlink::push_number(settings, *kind, *it));
                more(settings);
            });
        });
    }

    pub fn push(&mut self, name: &str, numbers: &[(u16, u32)]) {
        self.push_with(name, numbers, &|_| {});
    }

    /// Adds an expression that also has attributes of raw register data.
    fn push_with_data(&mut self, name: &str, numbers: &[(u16, u32)], values: &[(u16, &[u8])]) {
        self.push_with(name, numbers, &|settings| {
            for (kind, value) in values {
                push_data(settings, *kind, &|data| data.extend_from_slice(value));
            }
        });
    }

    /// `header` is an `NFT_PAYLOAD_` number.
    pub fn load(&mut self, header: i32, offset: u32, length: usize, to: Register) {
        let place = [(1, to.register()), (2, header as u32), (3, offset), (4, length as u32)];
        self.push("payload", &place);
    }

    pub fn load_meta(&mut self, key: Meta, to: Register) {
        self.push("meta", &[(1, to.register()), (2, key as u32)]);
    }

    pub fn set_meta(&mut self, key: Meta, from: Register) {
        self.push("meta", &[(2, key as u32), (3, from.register())]);
    }

    pub fn put(&mut self, value: &[u8], to: Register) {
        self.push_with_data("immediate", &[(1, to.register())], &[(2, value)]);
    }

    /// Keeps the bits of `mask`, and then flips those of `flip`.
    pub fn mask(&mut self, register: Register, mask: &[u8], flip: &[u8]) {
        let numbers = [(1, register.register()), (2, register.register()), (3, mask.len() as u32)];
        self.push_with_data("bitwise", &numbers, &[(4, mask), (5, flip)]);
    }

    pub fn compare(&mut self, register: Register, is_equal: bool, value: &[u8]) {
        let numbers = [(1, register.register()), (2, (!is_equal).into())];
        self.push_with_data("cmp", &numbers, &[(3, value)]);
    }

    pub fn between(&mut self, register: Register, first: &[u8], last: &[u8]) {
        self.push_with_data("range", &[(1, register.register()), (2, 0)], &[(3, first), (4, last)]);
    }

    /// Ends the rule unless the set has the key. A map's value goes to the register `to`, where
    /// 0 takes a verdict.
    pub fn look_up(&mut self, set: &str, key: Register, to: Option<u32>) {
        self.push_with("lookup", &[(2, key.register()), (5, 0)], &|settings| {
            netlink::push_text(settings, 1, set);
            to.into_iter().for_each(|register| netlink::push_number(settings, 3, register));
        });
    }

    pub fn verdict(&mut self, verdict: Verdict) {
        self.push_with("immediate", &[(1, 0)], &|settings| verdict.write(settings, 2));
    }

    pub fn write(&self, rule: &mut Vec<u8>) {
        netlink::push_attribute(rule, RULE_EXPRESSIONS | netlink::NESTED, &self.0);
    }

    /// Whether a listed rule has these expressions. It may have further attributes, since the
    /// kernel also lists those that we left at their default.
    pub fn is_listed_as(&self, rule: Attributes) -> bool {
        let ours = || Attributes::after(0, &self.0).iter().map(|(_, it)| Attributes::after(0, it));
        let listed = || rule.list(RULE_EXPRESSIONS);
        ours().count() == listed().count()
            && ours().zip(listed()).all(|(ours, listed)| ours.are_among(listed))
    }
}

//! Encodes changes and rules as netlink messages.

use std::net::IpAddr;

use ipnet::IpNet;
use model::net::{Family, Protocol};
use rules::nftables::{Change, Element, Field, FieldValue, Flow, Pick, Rule, Set, Term};

use crate::host::netlink::{self, Fill, octets, push_nested, push_number, push_text};
use crate::host::nftables::*;

// From linux/netfilter/nf_tables.h.
pub(super) const SET_NAME: u16 = 2;
const SET_FLAGS: u16 = 3;
pub(super) const SET_VALUE_LENGTH: u16 = 7;
const SET_DESCRIPTION: u16 = 9;
const SET_ID: u16 = 10;
pub(super) const ELEMENTS: u16 = 3;
pub(super) const ELEMENT_KEY: u16 = 1;
pub(super) const ELEMENT_VALUE: u16 = 2;
pub(super) const ELEMENT_TIMEOUT: u16 = 4;
pub(super) const ELEMENT_EXPIRATION: u16 = 5;
const RANDOM_FULLY: u32 = 16;

/// Each message is labelled with the index of its change.
pub(super) fn batch(table: Table, family: Family, changes: &[Change]) -> Batch {
    let mut batch = Batch::default();
    for (index, change) in (0..).zip(changes) {
        let before = batch.bytes();
        batch.label = index;
        add(&mut batch, table, family, change);
        debug_assert!(
            batch.bytes() - before <= change.max_bytes(),
            "{change:?} is larger than its bound"
        );
    }
    batch
}

fn add(batch: &mut Batch, table: Table, family: Family, change: &Change) {
    let mut add = |kind, fill: Fill| batch.add(kind, table, fill);
    let mut add_element = |kind, element: Element| {
        // Each field of a key fills whole registers.
        let key = |message: &mut Vec<u8>| {
            for field in element.key() {
                push_field(message, field);
                netlink::pad(message);
            }
        };
        let value = |message: &mut Vec<u8>| match element.value().filter(|_| kind == NEW_ELEMENT) {
            Some(FieldValue::Goto(chain)) => Verdict::Goto(chain).write(message, ELEMENT_VALUE),
            Some(value) => push_data(message, ELEMENT_VALUE, &|it| push_field(it, value)),
            None => {}
        };
        add(kind, &|message| push_element(message, element.set(), &key, &value));
    };
    match *change {
        Change::Add(element) => add_element(NEW_ELEMENT, element),
        Change::Delete(element) => add_element(DELETE_ELEMENT, element),
        Change::Replace(element) => {
            [DELETE_ELEMENT, NEW_ELEMENT].into_iter().for_each(|kind| add_element(kind, element))
        }
        Change::Table => add(NEW_TABLE, &|_| {}),
        Change::WakeTable => add(NEW_TABLE, &|message| push_number(message, TABLE_FLAGS, 0)),
        Change::DeleteTable => add(DELETE_TABLE, &|_| {}),
        Change::DeleteEmptyTable => {
            batch.add_with(DELETE_TABLE, libc::NLM_F_NONREC, table, &|_| {})
        }
        Change::FlushSet(name) => {
            add(DELETE_ELEMENT, &|message| push_text(message, SET_NAME, name))
        }
        Change::DeleteSet(name) => add(DELETE_SET, &|message| push_text(message, SET_NAME, name)),
        Change::Lead(seconds) => {
            add(DELETE_ELEMENT, &|message| push_text(message, SET_NAME, Set::Lead.name()));
            let timeout = |element: &mut Vec<u8>| {
                seconds.into_iter().for_each(|it| push_seconds(element, ELEMENT_TIMEOUT, it));
            };
            for protocol in Protocol::ALL {
                let key = |message: &mut Vec<u8>| message.push(protocol.number());
                add(NEW_ELEMENT, &|message| push_element(message, Set::Lead, &key, &timeout));
            }
        }
        Change::ExpectNoChain(name) => {
            let chain = |message: &mut Vec<u8>| push_text(message, CHAIN_NAME, name);
            batch.add_with(NEW_CHAIN, libc::NLM_F_CREATE | libc::NLM_F_EXCL, table, &chain);
            batch.add(DELETE_CHAIN, table, &chain);
        }
        Change::Set(set) => add(NEW_SET, &|message| {
            push_text(message, SET_NAME, set.name());
            push_number(message, SET_ID, 1 + set as u32);
            declaration(family, set)
                .into_iter()
                .for_each(|(kind, number)| push_number(message, kind, number));
            if set == Set::Sticky {
                push_nested(message, SET_DESCRIPTION, &|it| push_number(it, 1, Set::MOST_STICKY));
            }
        }),
        Change::Chain(name, hook) => add(NEW_CHAIN, &|message| {
            push_text(message, CHAIN_NAME, name);
            hook.into_iter().for_each(|hook| write_hook(hook, message));
        }),
        Change::Flush(name) => add(DELETE_RULE, &|message| push_text(message, RULE_CHAIN, name)),
        Change::DeleteChain(name) => {
            add(DELETE_CHAIN, &|message| push_text(message, CHAIN_NAME, name))
        }
        Change::Rule(name, rule) => add(NEW_RULE, &|message| {
            push_text(message, RULE_CHAIN, name);
            expressions(family, rule).write(message);
        }),
    }
}

fn push_seconds(message: &mut Vec<u8>, kind: u16, seconds: u32) {
    netlink::push_attribute(message, kind, &(u64::from(seconds) * 1000).to_be_bytes());
}

pub(super) fn push_element(message: &mut Vec<u8>, set: Set, key: Fill, more: Fill) {
    push_text(message, SET_NAME, set.name());
    push_nested(message, ELEMENTS, &|list| {
        push_nested(list, 1, &|element| {
            push_data(element, ELEMENT_KEY, key);
            more(element);
        });
    });
}

fn push_field(message: &mut Vec<u8>, field_value: FieldValue) {
    match field_value {
        FieldValue::Address(IpAddr::V4(ip)) => message.extend_from_slice(&ip.octets()),
        FieldValue::Address(IpAddr::V6(ip)) => message.extend_from_slice(&ip.octets()),
        FieldValue::Protocol(protocol) => message.push(protocol.number()),
        FieldValue::Port(port) => message.extend_from_slice(&port.to_be_bytes()),
        FieldValue::Index(index) => message.extend_from_slice(&index.to_ne_bytes()),
        FieldValue::Goto(_) => {}
    }
}

/// The number by which `nft` knows the field's type, and the field's length in bytes.
pub(super) fn type_and_length(family: Family, field: Field) -> (u32, usize) {
    match field {
        Field::Address => family.pick((7, 4), (8, 16)),
        Field::Protocol => (12, 1),
        Field::Port => (13, 2),
        Field::Id => (19, 4),
        Field::Index => (23, 4),
        Field::Verdict => (libc::NFT_DATA_VERDICT, 16),
    }
}

/// The netlink attributes that declare a set's flags and types.
pub(super) fn declaration(family: Family, set: Set) -> Vec<(u16, u32)> {
    let (_, key, value) = set.shape();
    let fields = key.iter().map(|field| type_and_length(family, *field));
    let (kind, length) = fields.fold((0, 0), |(kinds, sum), (kind, length)| {
        // Each field of a concatenation fills whole registers.
        (kinds << 6 | kind, sum + length.next_multiple_of(if key.len() > 1 { 4 } else { 1 }))
    });
    let flags = match value {
        Some(_) => libc::NFT_SET_MAP,
        None if set == Set::Sticky => libc::NFT_SET_TIMEOUT | libc::NFT_SET_EVAL,
        None if set == Set::Lead => libc::NFT_SET_TIMEOUT,
        None => 0,
    };
    let mut numbers = vec![(SET_FLAGS, flags as u32), (4, kind), (5, length as u32)];
    if let Some((kind, length)) = value.map(|field| type_and_length(family, field)) {
        numbers.extend([(6, kind), (SET_VALUE_LENGTH, length as u32)]);
    }
    numbers
}

pub(super) fn expressions(family: Family, rule: &Rule) -> Expressions {
    let mut writer = Writer { family, expressions: Expressions::default() };
    rule.iter().for_each(|term| writer.write(term));
    writer.expressions
}

/// A lookup key starts in this register. The longest key ends before `ADDRESS`.
const KEY: Register = Register(0);
const ADDRESS: Register = Register(8);
const PORT: Register = Register(12);
const RANDOM: Register = Register(14);
const PRIORITY: Register = Register(15);

struct Writer {
    family: Family,
    expressions: Expressions,
}

impl Writer {
    fn write(&mut self, term: &Term) {
        const LOOPBACK_INDEX: u32 = 1;
        const LOCAL_ROUTE: u32 = 2;
        let (family, expressions, key) = (self.family, &mut self.expressions, KEY.register());
        match *term {
            Term::Source(range, is_equal) => self.match_range(true, range, is_equal),
            Term::Destination(range, is_equal) => self.match_range(false, range, is_equal),
            Term::SourceBetween(first, last) => {
                self.load_address(true, family.bits(), KEY);
                self.expressions.between(KEY, &octets(first), &octets(last));
            }
            Term::Interface(ref name, is_equal) => {
                let mut whole = name.as_bytes().to_vec();
                whole.resize(libc::IFNAMSIZ, 0);
                expressions.load_meta(Meta::InputName, KEY);
                let compared = name.strip_suffix('+').map_or(&whole[..], str::as_bytes);
                expressions.compare(KEY, is_equal, compared);
            }
            Term::FromLoopback => {
                expressions.load_meta(Meta::InputIndex, KEY);
                expressions.compare(KEY, true, &LOOPBACK_INDEX.to_ne_bytes());
            }
            Term::LocalSource | Term::LocalDestination => {
                // The type of the route to the source, or to the destination.
                let side = if *term == Term::LocalSource { 1 } else { 2 };
                expressions.push("fib", &[(1, key), (2, 3), (3, side)]);
                expressions.compare(KEY, true, &LOCAL_ROUTE.to_ne_bytes());
            }
            Term::Protocol(protocol) => {
                expressions.load_meta(Meta::Protocol, KEY);
                expressions.compare(KEY, true, &[protocol.number()]);
            }
            Term::Flow(flow) => {
                let (what, bits) = match flow {
                    Flow::Invalid => (libc::NFT_CT_STATE, 1),
                    Flow::New => (libc::NFT_CT_STATE, 8),
                    Flow::Established => (libc::NFT_CT_STATE, 2 | 4),
                    Flow::Translated => (libc::NFT_CT_STATUS, 32),
                };
                expressions.push("ct", &[(1, key), (2, what as u32)]);
                self.match_any_of(bits);
            }
            Term::Marked(mark) => {
                expressions.load_meta(Meta::Mark, KEY);
                self.match_any_of(mark);
            }
            Term::OneIn(count) => {
                self.load_random(0, count, KEY);
                self.expressions.compare(KEY, true, &[0; 4]);
            }
            Term::ToClusterIp => {
                self.load_address(false, family.bits(), KEY);
                self.expressions.look_up(Set::ClusterIps.name(), KEY, None);
            }
            Term::HasLead => {
                expressions.load_meta(Meta::Protocol, KEY);
                expressions.look_up(Set::Lead.name(), KEY, None);
            }
            Term::Hairpin(bits) => {
                let next = self.load_address(true, bits, KEY);
                self.load_address(false, family.bits(), next);
                self.expressions.look_up(Set::Hairpins.name(), KEY, None);
            }
            Term::IsSticky(id) => {
                self.load_client(id);
                self.expressions.look_up(Set::Sticky.name(), KEY, None);
            }
            Term::UpdateSticky(id, seconds) => {
                self.load_client(id);
                let update = [(3, libc::NFT_DYNSET_OP_UPDATE as u32), (4, key)];
                self.expressions.push_with("dynset", &update, &|settings| {
                    push_text(settings, 1, Set::Sticky.name());
                    push_seconds(settings, 6, seconds);
                });
            }
            Term::SetMark(mark) | Term::FlipMark(mark) => {
                let kept = if *term == Term::SetMark(mark) { !mark } else { u32::MAX };
                self.load_mark(kept, mark, KEY);
                self.expressions.set_meta(Meta::Mark, KEY);
            }
            Term::ToService => {
                let next = self.load_address(false, family.bits(), KEY);
                self.load_transport(next);
                self.expressions.look_up(Set::Services.name(), KEY, Some(0));
            }
            Term::ToPort(map) => {
                self.load_transport(KEY);
                self.expressions.look_up(map.name(), KEY, Some(0));
            }
            Term::Pick(pick) => self.pick(pick),
            Term::Dnat(to) => {
                expressions.put(&octets(to.ip()), ADDRESS);
                expressions.put(&to.port().to_be_bytes(), PORT);
                self.translate(libc::NFT_NAT_DNAT, (5, PORT.register()));
            }
            Term::Snat(to) => {
                const HAS_ADDRESS: u32 = 1;
                expressions.put(&octets(to), ADDRESS);
                self.translate(libc::NFT_NAT_SNAT, (7, HAS_ADDRESS | RANDOM_FULLY));
            }
            Term::Masquerade => expressions.push("masq", &[(1, RANDOM_FULLY)]),
            // It answers with ICMP's "port unreachable".
            Term::Reject => expressions.push_with("reject", &[(1, 0)], &|settings| {
                netlink::push_attribute(settings, 2, &[family.pick(3, 4)]);
            }),
            Term::Drop => expressions.verdict(Verdict::Drop),
            Term::Accept => expressions.verdict(Verdict::Accept),
            Term::Jump(chain) => expressions.verdict(Verdict::Jump(chain)),
            Term::Goto(ref chain) => expressions.verdict(Verdict::Goto(chain)),
        }
    }

    /// Loads the first `bits` bits of the source or destination address. Returns the next free
    /// register.
    fn load_address(&mut self, is_source: bool, bits: u8, to: Register) -> Register {
        let mask = octets(self.family.mask(bits));
        let offset = self.family.pick(12, 8) + if is_source { 0 } else { mask.len() as u32 };
        self.expressions.load(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, mask.len(), to);
        if bits < self.family.bits() {
            self.expressions.mask(to, &mask, &vec![0; mask.len()]);
        }
        to.after(mask.len())
    }

    fn load_transport(&mut self, to: Register) {
        self.expressions.load_meta(Meta::Protocol, to);
        self.expressions.load(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2, to.after(1));
    }

    fn load_mark(&mut self, kept: u32, flipped: u32, to: Register) {
        self.expressions.load_meta(Meta::Mark, to);
        self.expressions.mask(to, &kept.to_ne_bytes(), &flipped.to_ne_bytes());
    }

    /// `nft` cannot print a constant as part of a key, so the id is written as `mark & 0 | id`.
    fn load_client(&mut self, id: u32) {
        let next = self.load_address(true, self.family.bits(), KEY);
        self.load_mark(0, id, next);
    }

    fn match_range(&mut self, is_source: bool, range: IpNet, is_equal: bool) {
        self.load_address(is_source, range.prefix_len(), KEY);
        self.expressions.compare(KEY, is_equal, &octets(range.network()));
    }

    fn match_any_of(&mut self, bits: u32) {
        self.expressions.mask(KEY, &bits.to_ne_bytes(), &[0; 4]);
        self.expressions.compare(KEY, false, &[0; 4]);
    }

    fn load_random(&mut self, first: u32, count: u32, to: Register) {
        let random = libc::NFT_NG_RANDOM as u32;
        self.expressions.push("numgen", &[(1, to.register()), (2, count), (3, random), (4, first)]);
    }

    fn pick(&mut self, Pick { first, count, is_node_port, has_one_port }: Pick) {
        let transport =
            self.load_address(false, if is_node_port { 0 } else { self.family.bits() }, KEY);
        self.load_transport(transport);
        self.expressions.load_meta(Meta::Priority, PRIORITY);
        self.load_random(first, count, RANDOM);
        self.expressions.set_meta(Meta::Priority, RANDOM);
        self.expressions.load_meta(Meta::Priority, transport.after(8));
        self.expressions.set_meta(Meta::Priority, PRIORITY);
        let ports = if has_one_port { Set::TargetPorts } else { Set::EndpointPorts };
        self.expressions.look_up(Set::Endpoints.name(), KEY, Some(ADDRESS.register()));
        self.expressions.look_up(ports.name(), KEY, Some(PORT.register()));
        self.translate(libc::NFT_NAT_DNAT, (5, PORT.register()));
    }

    fn translate(&mut self, direction: i32, more: (u16, u32)) {
        let family = netlink::family_code(self.family).into();
        self.expressions
            .push("nat", &[(1, direction as u32), (2, family), (3, ADDRESS.register()), more]);
    }
}

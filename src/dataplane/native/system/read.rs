//! Reads our table back. Rules are compared as they stream in, and never held.

use std::io;

use model::net::{Family, Protocol};
use rules::nftables::{
    Chains, Datum, Element, Field, ListedChain, Listing, Set, TABLE as OUR_TABLE,
};

use super::write::{self, ELEMENT_KEY, ELEMENT_VALUE, ELEMENTS, SET_FLAGS, SET_NAME};
use crate::host::netlink::{self, Attributes, Netlink};
use crate::host::nftables::*;

// From linux/netfilter/nf_tables.h.
const CHAIN_FLAGS: u16 = 10;
/// A chain that is part of another's rule.
const IS_BOUND: u32 = 4;
const SET_TIMEOUT: u16 = 11;

pub(super) fn list(netlink: &mut Netlink, family: Family, known: &Chains) -> io::Result<Listing> {
    let (table, mut reader) = (Table::new(family, OUR_TABLE), Reader::new(family, known));
    table.dump(netlink, GET_TABLE, None, &mut |table| reader.table(table))?;
    if !reader.listing.exists {
        return Ok(reader.listing);
    }
    table.dump(netlink, GET_CHAIN, None, &mut |chain| reader.chain(chain))?;
    table.dump(netlink, GET_SET, None, &mut |set| reader.set(set))?;
    // One dump of all rules would start over for each datagram, and count its way to where it was.
    for chain in reader.listing.chains.keys().cloned().collect::<Vec<_>>() {
        table.dump(netlink, GET_RULE, Some((RULE_CHAIN, &chain)), &mut |rule| reader.rule(rule))?;
    }
    for set in reader.listing.sets.clone().into_iter().filter(|set| *set != Set::Sticky) {
        table.dump(netlink, GET_ELEMENT, Some((SET_NAME, set.name())), &mut |list| {
            reader.elements(set, list)
        })?;
    }
    Ok(reader.listing)
}

/// The keys of the sticky clients whose endpoint's id is wanted.
pub(super) fn sticky_keys(
    netlink: &mut Netlink,
    family: Family,
    is_wanted: &dyn Fn(u32) -> bool,
) -> io::Result<Vec<Vec<u8>>> {
    let (mut keys, set) = (Vec::new(), Some((SET_NAME, Set::Sticky.name())));
    Table::new(family, OUR_TABLE).dump(netlink, GET_ELEMENT, set, &mut |list| {
        let all = elements_in(list).filter_map(|element| element.nested(ELEMENT_KEY)?.get(1));
        let has_id =
            |key: &&[u8]| key.last_chunk().is_some_and(|id| is_wanted(u32::from_ne_bytes(*id)));
        keys.extend(all.filter(has_id).map(<[u8]>::to_vec));
    })?;
    Ok(keys)
}

fn elements_in(list: Attributes) -> impl Iterator<Item = Attributes> {
    list.nested(ELEMENTS)
        .into_iter()
        .flat_map(Attributes::iter)
        .map(|(_, it)| Attributes::after(0, it))
}

/// Takes in the kernel's replies, one object at a time.
pub struct Reader<'a> {
    family: Family,
    known: &'a Chains,
    pub listing: Listing,
    /// Of the chain whose rules are being read.
    is_right_so_far: bool,
}

impl<'a> Reader<'a> {
    pub fn new(family: Family, known: &'a Chains) -> Reader<'a> {
        Reader { family, known, listing: Listing::default(), is_right_so_far: false }
    }

    pub fn table(&mut self, table: Attributes) {
        self.listing.exists = true;
        // It is dormant, for one.
        self.listing.is_spoilt |= table.number(TABLE_FLAGS).is_some_and(|flags| flags != 0);
    }

    pub fn chain(&mut self, chain: Attributes) {
        let drops = chain.number(CHAIN_POLICY) == Some(libc::NF_DROP as u32);
        let is_bound = chain.number(CHAIN_FLAGS).is_some_and(|flags| flags & IS_BOUND != 0);
        match chain
            .text(CHAIN_NAME)
            .filter(|name| !(is_bound || (drops && self.known.contains_key(*name))))
        {
            Some(name) => {
                let is_right = self.known.get(name).is_some_and(|known| known.rules.is_empty());
                self.listing.chains.insert(
                    name.into(),
                    ListedChain { hook: read_hook(chain), length: 0, is_right },
                );
            }
            None => self.listing.is_spoilt = true,
        }
    }

    pub fn set(&mut self, listed: Attributes) {
        let number = |kind| listed.number(kind).unwrap_or_default();
        let is_it = |set: &Set| {
            listed.text(SET_NAME) == Some(set.name())
                && number(SET_TIMEOUT) == 0
                && write::declaration(self.family, *set)
                    .into_iter()
                    .all(|(kind, ours)| number(kind) == ours)
        };
        match Set::ALL.into_iter().find(is_it) {
            Some(set) => drop(self.listing.sets.insert(set)),
            // An anonymous one goes with its rule.
            None => {
                self.listing.is_spoilt |= number(SET_FLAGS) & libc::NFT_SET_ANONYMOUS as u32 == 0
            }
        }
    }

    /// Those of one chain come in their order.
    pub fn rule(&mut self, rule: Attributes) {
        let name = rule.text(RULE_CHAIN).unwrap_or_default();
        let Some(listed) = self.listing.chains.get_mut(name) else { return };
        let wanted = self.known.get(name).map_or(&[][..], |known| &known.rules);
        let is_next = wanted
            .get(listed.length)
            .is_some_and(|it| write::program(self.family, it).is_listed_as(rule));
        self.is_right_so_far = (listed.length == 0 || self.is_right_so_far) && is_next;
        listed.length += 1;
        listed.is_right = self.is_right_so_far && listed.length == wanted.len();
    }

    pub fn elements(&mut self, set: Set, list: Attributes) {
        for element in elements_in(list) {
            match self
                .data_of(set, element)
                .and_then(|data| Element::from_data(self.family, set, &data))
            {
                Some(element) => self.listing.elements.push(element),
                None => self.listing.is_spoilt = true,
            }
        }
    }

    fn data_of<'b>(&self, set: Set, element: Attributes<'b>) -> Option<Vec<Datum<'b>>> {
        let ((_, fields, value), mut data) = (set.shape(), Vec::new());
        let mut key = element.nested(ELEMENT_KEY)?.get(1)?;
        for field in fields {
            let (bytes, rest) =
                key.split_at_checked(write::measure(self.family, *field).1.next_multiple_of(4))?;
            data.push(datum(*field, bytes)?);
            key = rest;
        }
        data.extend(match value {
            Some(Field::Verdict) => {
                // Any other verdict stands as a way to nowhere, and so is replaced.
                let verdict = element.nested(ELEMENT_VALUE)?.nested(2)?;
                let chain =
                    verdict.text(2).filter(|_| verdict.number(1) == Some(libc::NFT_GOTO as u32));
                Some(Datum::Goto(chain.unwrap_or_default()))
            }
            Some(field) => Some(datum(field, element.nested(ELEMENT_VALUE)?.get(1)?)?),
            None => None,
        });
        Some(data)
    }
}

fn datum(field: Field, bytes: &[u8]) -> Option<Datum<'static>> {
    Some(match field {
        Field::Address => Datum::Address(netlink::ip_from(bytes)?),
        Field::Protocol => Datum::Protocol(
            Protocol::ALL.into_iter().find(|it| bytes.first() == Some(&it.number()))?,
        ),
        Field::Port => Datum::Port(u16::from_be_bytes(*bytes.first_chunk()?)),
        Field::Index | Field::Id => Datum::Index(netlink::u32_at(bytes, 0)?),
        Field::Verdict => return None,
    })
}

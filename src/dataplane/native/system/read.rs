//! Lists a native table. Rules are compared as they stream in, and are never stored.

use std::io;

use model::net::{Family, Protocol};
use rules::nftables::{
    Chains, Element, Field, FieldValue, ListedChain, SERVICES, Set, TableListing,
};
use strum::IntoEnumIterator;

use super::write::{
    self, ELEMENT_EXPIRATION, ELEMENT_KEY, ELEMENT_VALUE, ELEMENTS, SET_NAME, SET_VALUE_LENGTH,
};
use crate::host::netlink::{self, Attributes, Netlink};
use crate::host::nftables::*;

// From linux/netfilter/nf_tables.h.
const DORMANT: u32 = 1;
const SET_TIMEOUT: u16 = 11;

pub(super) fn list(
    netlink: &mut Netlink,
    family: Family,
    table: &str,
    known: Option<&Chains>,
) -> io::Result<TableListing> {
    let no_chains = Chains::new();
    let mut reader = Reader::new(family, table, known.unwrap_or(&no_chains));
    let table = Table::new(family, table);
    table.dump(netlink, GET_TABLE, None, &mut |table| reader.table(table))?;
    if !reader.listing.exists {
        return Ok(reader.listing);
    }
    table.dump(netlink, GET_CHAIN, None, &mut |chain| reader.chain(chain))?;
    table.dump(netlink, GET_SET, None, &mut |set| reader.set(set))?;
    // The kernel resumes a dump by counting from its start, so one dump of all rules would take
    // quadratic time.
    let chains =
        reader.listing.chains.keys().filter(|name| known.is_some() || &***name == SERVICES);
    for chain in chains.cloned().collect::<Vec<_>>() {
        table.dump(netlink, GET_RULE, Some((RULE_CHAIN, &chain)), &mut |rule| reader.rule(rule))?;
    }
    let sets = reader.listing.sets.clone().into_iter();
    for set in sets.filter(|set| known.is_some() && *set != Set::Sticky) {
        table.dump(netlink, GET_ELEMENT, Some((SET_NAME, set.name())), &mut |list| {
            reader.elements(set, list)
        })?;
    }
    Ok(reader.listing)
}

/// Takes in the kernel's replies, one object at a time.
pub struct Reader<'a> {
    family: Family,
    table: &'a str,
    known: &'a Chains,
    pub listing: TableListing,
    /// Whether all rules so far were right, in the chain that is being read.
    is_right_so_far: bool,
}

impl<'a> Reader<'a> {
    pub fn new(family: Family, table: &'a str, known: &'a Chains) -> Reader<'a> {
        Reader { family, table, known, listing: TableListing::default(), is_right_so_far: false }
    }

    pub fn table(&mut self, table: Attributes) {
        self.listing.exists = true;
        self.listing.is_dormant = table.number(TABLE_FLAGS).is_some_and(|it| it & DORMANT != 0);
    }

    pub fn chain(&mut self, chain: Attributes) {
        let Some(name) = chain.text(CHAIN_NAME) else { return };
        let listed = ListedChain {
            hook: read_hook(chain),
            drops: chain.number(CHAIN_POLICY) == Some(libc::NF_DROP as u32),
            length: 0,
            is_right: self.known.get(name).is_some_and(|known| known.rules.is_empty()),
        };
        self.listing.add_chain(self.table, name, listed);
    }

    pub fn set(&mut self, listed: Attributes) {
        let name = listed.text(SET_NAME).unwrap_or_default();
        let Some(set) = Set::iter().find(|set| set.name() == name) else {
            return self.listing.add_other_set(name);
        };
        let number = |kind| listed.number(kind).unwrap_or_default();
        // A verdict is listed with the size of the kernel's own struct, which holds a pointer.
        let is_compared = |(kind, _): &(u16, u32)| {
            *kind != SET_VALUE_LENGTH || set.shape().2 != Some(Field::Verdict)
        };
        let mut declaration = write::declaration(self.family, set).into_iter().filter(is_compared);
        match listed.get(SET_TIMEOUT).is_none() && declaration.all(|(kind, it)| number(kind) == it)
        {
            true => self.listing.sets.insert(set),
            false => self.listing.wrong_sets.insert(set),
        };
    }

    /// The rules of one chain must be given in their order.
    pub fn rule(&mut self, rule: Attributes) {
        let name = rule.text(RULE_CHAIN).unwrap_or_default();
        if let (SERVICES, Some(handle)) = (name, rule.number64(RULE_HANDLE)) {
            self.listing.services_handle = handle;
        }
        let Some(listed) = self.listing.chains.get_mut(name) else { return };
        let wanted = self.known.get(name).map_or(&[][..], |known| &known.rules);
        let is_next = wanted
            .get(listed.length)
            .is_some_and(|it| write::expressions(self.family, it).is_listed_as(rule));
        self.is_right_so_far = (listed.length == 0 || self.is_right_so_far) && is_next;
        listed.length += 1;
        listed.is_right = self.is_right_so_far && listed.length == wanted.len();
    }

    pub fn elements(&mut self, set: Set, reply: Attributes) {
        if set == Set::Lead {
            let lasting = reply.list(ELEMENTS).filter(|it| it.get(ELEMENT_EXPIRATION).is_none());
            let protocols = lasting.filter_map(|it| protocol(it.nested(ELEMENT_KEY)?.get(1)?));
            return self.listing.lead.extend(protocols);
        }
        for element in reply.list(ELEMENTS) {
            let data = self.data_of(set, element);
            match data.and_then(|data| Element::from_data(self.family, set, &data)) {
                Some(element) => self.listing.elements.push(element),
                None => drop(self.listing.wrong_sets.insert(set)),
            }
        }
    }

    fn data_of<'b>(&self, set: Set, element: Attributes<'b>) -> Option<Vec<FieldValue<'b>>> {
        let ((_, fields, value), mut data) = (set.shape(), Vec::new());
        let mut key = element.nested(ELEMENT_KEY)?.get(1)?;
        for field in fields {
            let (_, length) = write::type_and_length(self.family, *field);
            let (bytes, rest) = key.split_at_checked(length.next_multiple_of(4))?;
            data.push(field_value(*field, bytes)?);
            key = rest;
        }
        data.extend(match value {
            Some(Field::Verdict) => {
                // Any verdict but `goto` is read as a `goto` without a chain, and so gets replaced.
                let verdict = element.nested(ELEMENT_VALUE)?.nested(2)?;
                let chain =
                    verdict.text(2).filter(|_| verdict.number(1) == Some(libc::NFT_GOTO as u32));
                Some(FieldValue::Goto(chain.unwrap_or_default()))
            }
            Some(field) => Some(field_value(field, element.nested(ELEMENT_VALUE)?.get(1)?)?),
            None => None,
        });
        Some(data)
    }
}

fn protocol(bytes: &[u8]) -> Option<Protocol> {
    Protocol::ALL.into_iter().find(|it| bytes.first() == Some(&it.number()))
}

fn field_value(field: Field, bytes: &[u8]) -> Option<FieldValue<'static>> {
    Some(match field {
        Field::Address => FieldValue::Address(netlink::ip_from(bytes)?),
        Field::Protocol => FieldValue::Protocol(protocol(bytes)?),
        Field::Port => FieldValue::Port(u16::from_be_bytes(*bytes.first_chunk()?)),
        Field::Index | Field::Id => FieldValue::Index(netlink::u32_at(bytes, 0)?),
        Field::Verdict => return None,
    })
}

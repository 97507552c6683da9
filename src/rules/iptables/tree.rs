//! A prefix tree of chains, so that a new connection passes a few dozen rules and not one for
//! every Service.
//!
//! Its shape depends only on the set of keys, never on history, and a change rebuilds only the
//! branches that hold a changed key.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::rc::Rc;

use ipnet::IpNet;
use model::Precedence;
use model::net::{self, Family, Protocol};
use model::objects::Name;

use super::chain::Hash;
use super::{Chain, Match, Rule, Ruleset, Table};

/// A chain with more keys than this is split.
const LEAF_KEYS: usize = 16;
/// A split aims for children with this many keys, and makes at most 2^`MAX_SPLIT_BITS` of them.
const CHILD_KEYS: usize = 10;
const MAX_SPLIT_BITS: u32 = 4;
/// nft allows 15 nested chains. Two may lie above a tree's branches and six below.
const MAX_DEPTH: u8 = 7;

/// A tree is known by its table and root.
pub type TreeId = (Table, Chain);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// The address's high and low halves. A `u128` would double the key's alignment and size.
    address: [u64; 2],
    /// The protocol, above the 16 bits of the port.
    port: u32,
}

/// A rule that a Service wants in a tree. Claims with the same key are written in this type's
/// order.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    pub tree: TreeId,
    pub key: Key,
    pub precedence: Precedence,
    pub owner: Name,
    pub rule: Rule,
}

/// The smallest aligned block of keys that holds all keys of a branch.
type Span = (Key, Key);

struct Branch {
    depth: u8,
    children: Vec<Span>,
}

pub struct Tree {
    id: TreeId,
    family: Family,
    claims: BTreeMap<Key, Vec<Rc<Claim>>>,
    changed: BTreeSet<Key>,
    /// Rules that follow the tree's own in its root chain. `None` until the root is first built.
    tail: Option<Vec<Rule>>,
    top: Vec<Span>,
    branches: BTreeMap<Span, Branch>,
}

impl Key {
    const FIRST: Key = Key { address: [0; 2], port: 0 };
    const LAST: Key = Key { address: [u64::MAX; 2], port: u32::MAX };

    pub fn new(address: Option<IpAddr>, protocol: Protocol, port: u16) -> Key {
        Key::from_bits(address.map_or(0, net::bits_of), (protocol as u32) << 16 | u32::from(port))
    }

    fn from_bits(address: u128, port: u32) -> Key {
        Key { address: [(address >> 64) as u64, address as u64], port }
    }

    fn address(self) -> u128 {
        u128::from(self.address[0]) << 64 | u128::from(self.address[1])
    }

    /// The aligned block around this key in which the low `bits` of the address, or else of the
    /// port, take any value.
    fn block(self, by_address: bool, bits: u32) -> Span {
        let (address, free) = (self.address(), u128::MAX.checked_shr(128 - bits).unwrap_or(0));
        match by_address {
            true => (Key::from_bits(address & !free, 0), Key::from_bits(address | free, u32::MAX)),
            false => (
                Key { port: self.port & !(free as u32), ..self },
                Key { port: self.port | free as u32, ..self },
            ),
        }
    }
}

/// Whether two keys differ in address, and how many low bits it takes to tell them apart.
fn difference((first, last): Span) -> (bool, u32) {
    match first.address() ^ last.address() {
        0 => (false, u32::BITS - (first.port ^ last.port).leading_zeros()),
        bits => (true, u128::BITS - bits.leading_zeros()),
    }
}

fn range((first, last): Span) -> RangeInclusive<Key> {
    first..=last
}

impl Tree {
    pub fn new(id: TreeId, family: Family) -> Tree {
        let (claims, changed, top, branches) = Default::default();
        Tree { id, family, claims, changed, tail: None, top, branches }
    }

    pub fn insert(&mut self, claim: Rc<Claim>) {
        self.changed.insert(claim.key);
        let claims = self.claims.entry(claim.key).or_insert_with(|| Vec::with_capacity(1));
        claims.insert(claims.partition_point(|other| *other < claim), claim);
    }

    pub fn remove(&mut self, claim: &Rc<Claim>) {
        let Some(claims) = self.claims.get_mut(&claim.key) else { return };
        if let Ok(at) = claims.binary_search(claim) {
            claims.remove(at);
            self.changed.insert(claim.key);
        }
        if claims.is_empty() {
            self.claims.remove(&claim.key);
        }
    }

    /// Updates this tree's chains in `ruleset`. If `tail` is `None`, they are all removed.
    pub fn refresh(&mut self, tail: Option<&[Rule]>, ruleset: &mut Ruleset) {
        if self.changed.is_empty() && self.tail.as_deref() == tail {
            return;
        }
        self.tail = tail.map(<[Rule]>::to_vec);
        let mut pass =
            Pass { ruleset, kept: BTreeSet::new(), orphans: std::mem::take(&mut self.top) };
        let root = tail.map(|tail| {
            let (rules, top) = self.lay_out((Key::FIRST, Key::LAST), 0, &mut pass);
            self.top = top;
            rules.into_iter().chain(tail.iter().cloned()).collect()
        });
        pass.ruleset.set(self.id.0, self.id.1, root);
        while let Some(span) = pass.orphans.pop() {
            if !pass.kept.contains(&span)
                && let Some(branch) = self.branches.remove(&span)
            {
                pass.ruleset.set(self.id.0, self.chain(span), None);
                pass.orphans.extend(branch.children);
            }
        }
        self.changed.clear();
    }

    /// The rules of the chain that holds the keys `within`, and the branches that they jump to.
    fn lay_out(&mut self, within: Span, depth: u8, pass: &mut Pass) -> (Vec<Rule>, Vec<Span>) {
        let count = self.count(within, CHILD_KEYS << MAX_SPLIT_BITS);
        let Some(extent) = self.extent(within).filter(|_| count > LEAF_KEYS && depth < MAX_DEPTH)
        else {
            return (self.leaf_rules(within), Vec::new());
        };
        let (by_address, bits) = difference(extent);
        let wanted = count.div_ceil(CHILD_KEYS).next_power_of_two().ilog2().min(MAX_SPLIT_BITS);
        // One jump cannot match two protocols, so different protocols always get different
        // children.
        let child_bits = if !by_address && bits > 16 { 16 } else { bits.saturating_sub(wanted) };

        let (mut rules, mut children) = (Vec::new(), Vec::new());
        let mut next = Some(extent.0);
        while let Some(first) = next {
            let block = first.block(by_address, child_bits);
            match self.extent(block).filter(|_| self.count(block, 3) == 3) {
                Some(extent) => {
                    let (spans_addresses, bits) = difference(extent);
                    let span = first.block(spans_addresses, bits);
                    self.build_branch(span, depth + 1, pass);
                    rules.push(Rule::jump(self.selector(span, by_address), self.chain(span)));
                    children.push(span);
                }
                // A chain of its own would cost more than these one or two rules.
                None => rules.extend(self.leaf_rules(block)),
            }
            let rest = self.claims.range(block.1..).map(|(key, _)| *key);
            next = rest.take_while(|key| *key <= extent.1).find(|key| *key > block.1);
        }
        (rules, children)
    }

    fn build_branch(&mut self, span: Span, depth: u8, pass: &mut Pass) {
        pass.kept.insert(span);
        let untouched = self.changed.range(range(span)).next().is_none();
        if untouched && self.branches.get(&span).is_some_and(|branch| branch.depth == depth) {
            return;
        }
        let (rules, children) = self.lay_out(span, depth, pass);
        pass.ruleset.set(self.id.0, self.chain(span), Some(rules.into()));
        if let Some(old) = self.branches.insert(span, Branch { depth, children }) {
            pass.orphans.extend(old.children);
        }
    }

    fn count(&self, within: Span, at_most: usize) -> usize {
        self.claims.range(range(within)).take(at_most).count()
    }

    /// The lowest and highest key `within`.
    fn extent(&self, within: Span) -> Option<Span> {
        let keys = || self.claims.range(range(within)).map(|(key, _)| *key);
        keys().next().zip(keys().next_back())
    }

    fn leaf_rules(&self, within: Span) -> Vec<Rule> {
        let claims = self.claims.range(range(within)).flat_map(|(_, claims)| claims);
        let mut rules: Vec<Rule> = claims.map(|claim| claim.rule.clone()).collect();
        rules.dedup();
        rules
    }

    /// The matches of the jump into `span`, from a chain that is split by address or else by port.
    fn selector(&self, span: Span, by_address: bool) -> Vec<Match> {
        // Packets pass these two trees after DNAT, so the rules ask conntrack for the original
        // destination.
        let original = matches!(self.id.1, Chain::MasqAddresses | Chain::MasqNodePorts);
        if by_address {
            let free_bits = (span.0.address() ^ span.1.address()).count_ones() as u8;
            let start = self.family.address(span.0.address());
            let net = IpNet::new_assert(start, self.family.bits() - free_bits);
            let destination =
                if original { Match::OriginalDestination } else { Match::Destination };
            return vec![destination(net)];
        }
        let protocol = Protocol::ALL[(span.0.port >> 16) as usize];
        let (first, last) = (span.0.port as u16, span.1.port as u16);
        let ports = match original {
            true => Match::OriginalPorts(first, last),
            false => Match::Ports(protocol, first, last),
        };
        vec![Match::Protocol(protocol), ports]
    }

    fn chain(&self, (first, last): Span) -> Chain {
        let [first, last] = [first, last].map(|key| format!("{} {}", key.address(), key.port));
        Chain::Branch(Hash::of(format!("{} {first} {last}", self.id.1).as_bytes()))
    }
}

/// The bookkeeping of one refresh.
struct Pass<'a> {
    ruleset: &'a mut Ruleset,
    kept: BTreeSet<Span>,
    /// Former children of rebuilt branches. Those not kept are deleted at the end.
    orphans: Vec<Span>,
}

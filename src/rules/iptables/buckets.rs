//! Keeps sticky clients on their endpoints on a kernel without xt_recent.
//!
//! A hash gives each bucket of client addresses to an endpoint, so a new endpoint would take some
//! from the others. A bucket that is in use is therefore held where the kernel has it, by a rule
//! before the hashed ones. A chain of its own counts each bucket's connections. It does not depend
//! on the endpoints, so its counters outlast every update and every restart.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use model::net::{self, Family, Protocol};

use super::chain::BUCKET_USE_PREFIX;
use super::parse::{ParsedRule, options};
use super::ruleset::Rules;
use super::{Chain, Match, Rule, Target};

/// How many buckets are counted. Where a port has more, those with the same low bits count as one.
pub const COUNTED_BUCKETS: usize = 64;
const COUNTED_MASK: u8 = COUNTED_BUCKETS as u8 - 1;

/// Says whether a bucket, of the named chain of counters, has had a connection within so many
/// seconds.
pub type IsInUse<'a> = &'a dyn Fn(&str, usize, u32) -> bool;

pub(super) fn counting_rules(family: Family) -> Rules {
    let count = |bits| Match::SourceBits { family, bits, mask: COUNTED_MASK };
    (0..=COUNTED_MASK).map(|bits| Rule::new([count(bits)], Target::Return)).collect()
}

/// A chain that picks an endpoint by bucket.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct BucketChain {
    pub chain: Chain,
    pub counters: Chain,
    pub family: Family,
    pub protocol: Protocol,
    pub seconds: u32,
    /// For each endpoint, its address, the name that a chain of its own would have, and the target
    /// that leads to it.
    pub endpoints: Box<[(SocketAddr, Chain, Target)]>,
    /// The chain's rules while no bucket is held, and where those that pick begin.
    pub hashed: Rules,
    pub first_pick: usize,
}

/// What a listing shows of the buckets.
#[derive(Debug, Default)]
pub struct ListedBuckets {
    /// For each chain of counters, the packets of each rule. It is empty in a listing without them.
    pub packets: HashMap<String, Vec<u64>>,
    /// For each chain that jumps to one of those, the rules after that jump.
    picks: HashMap<String, Vec<ListedPick>>,
}

#[derive(Debug)]
struct ListedPick {
    bits: u8,
    mask: u8,
    /// The address of a DNAT rule, or else the name of the chain that the rule jumps to.
    leads_to: String,
}

impl ListedBuckets {
    pub(super) fn read_rule(
        &mut self,
        chain: &str,
        (rule, parsed): (&str, &ParsedRule),
        packets: Option<u64>,
    ) {
        if chain.starts_with(BUCKET_USE_PREFIX) {
            self.packets.entry(chain.into()).or_default().extend(packets);
        } else if parsed.target.starts_with(BUCKET_USE_PREFIX) {
            self.picks.insert(chain.into(), Vec::new());
        } else if let Some(picks) = self.picks.get_mut(chain) {
            let source = options(rule).find(|(_, option, _)| *option == "-s");
            let (bits, mask) = source.and_then(|(.., it)| it.split_once('/')).unwrap_or_default();
            let low_bits = |text: &str| text.parse::<IpAddr>().map_or(0, net::bits_of) as u8;
            let leads_to =
                if parsed.destination.is_empty() { parsed.target } else { parsed.destination };
            let (bits, mask) = (low_bits(bits), low_bits(mask));
            picks.push(ListedPick { bits, mask, leads_to: leads_to.into() });
        }
    }
}

impl BucketChain {
    /// The chain's rules, which hold each bucket that is in use on the endpoint that it is listed
    /// with, if that still gets traffic.
    pub fn rules(&self, listed: &ListedBuckets, is_in_use: IsInUse) -> Rules {
        let Some(picks) = listed.picks.get(&self.chain.to_string()) else {
            return self.hashed.clone();
        };
        let (counters, mut held) = (self.counters.to_string(), Vec::new());
        for low_bits in
            (0..=COUNTED_MASK).filter(|it| is_in_use(&counters, *it as usize, self.seconds))
        {
            let buckets = [0, 1, 2, 3].map(|high_bits| high_bits << 6 | low_bits);
            let targets = buckets.map(|bucket| {
                let pick = picks.iter().find(|pick| bucket & pick.mask == pick.bits)?;
                self.target_of(pick).filter(|target| Some(*target) != self.hashed_target(bucket))
            });
            if targets.iter().all(|target| *target == targets[0]) {
                held.extend(targets[0].map(|target| self.hold(low_bits, COUNTED_MASK, target)));
            } else {
                let each = buckets.into_iter().zip(targets);
                held.extend(each.filter_map(|(bits, to)| Some(self.hold(bits, u8::MAX, to?))));
            }
        }
        if held.is_empty() {
            return self.hashed.clone();
        }
        let (head, picks) = self.hashed.split_at(self.first_pick);
        [head, &held, picks].concat().into()
    }

    fn target_of(&self, pick: &ListedPick) -> Option<Target> {
        let address = pick.leads_to.parse::<SocketAddr>();
        let is_picked = |(endpoint, chain, _): &&(SocketAddr, Chain, Target)| match &address {
            Ok(address) => address == endpoint,
            Err(_) => pick.leads_to == chain.to_string(),
        };
        self.endpoints.iter().find(is_picked).map(|(.., target)| *target)
    }

    fn hashed_target(&self, bucket: u8) -> Option<Target> {
        let takes = |part: &Match| match part {
            Match::SourceBits { bits, mask, .. } => bucket & mask == *bits,
            _ => true,
        };
        let mut picks = self.hashed[self.first_pick..].iter();
        picks.find(|rule| rule.matches.iter().all(takes)).map(|rule| rule.target)
    }

    fn hold(&self, bits: u8, mask: u8, target: Target) -> Rule {
        let source = Match::SourceBits { family: self.family, bits, mask };
        Rule::to_endpoint(vec![source], self.protocol, target)
    }
}

//! How a Service's chain divides connections among its endpoints, on any kernel.

use std::net::SocketAddr;
use std::ops::Range;

use model::PortPlan;
use model::kernel::Feature;
use model::net::{self, Protocol};

use super::chain::Hash;
use super::{Context, Match};

/// Linux's ephemeral ports, which most clients use.
const BUSY_PORTS: Range<usize> = 32_768..61_000;
/// The ephemeral ports are cut into at least this many ranges.
const MIN_PORT_RANGES: usize = 24;
/// More endpoints than this are put into groups, of this size on average.
const MAX_UNGROUPED: usize = 256;
const GROUP_SIZE: u64 = 32;

/// One rule of the chain: what it matches, and the index of its endpoint. The last matches all.
pub(super) type Pick = (Vec<Match>, usize);

pub(super) fn picks(context: &Context, plan: &PortPlan, endpoints: &[SocketAddr]) -> Vec<Pick> {
    let count = endpoints.len();
    if count < 2 {
        return (0..count).map(|only| (Vec::new(), only)).collect();
    }
    if plan.service.affinity_seconds.is_some() && !context.has(Feature::Recent) {
        by_source_address(context, endpoints)
    } else if context.has(Feature::Statistic) {
        (0..count).map(|index| (chance(index..index + 1, count), index)).collect()
    } else {
        by_source_port(plan.port.protocol, count)
    }
}

/// The match that gives `members` their share of the connections to `count` endpoints. Each rule
/// sees only the connections that earlier rules did not take.
pub(super) fn chance(members: Range<usize>, count: usize) -> Vec<Match> {
    let left = count - members.start;
    Vec::from_iter(
        (members.len() < left).then_some(Match::Chance(members.len() as u32, left as u32)),
    )
}

/// Splits `endpoints` into groups that get a chain each, so that a connection does not pass
/// thousands of rules, and an update does not rewrite them all. An endpoint's own hash decides
/// whether a group starts at it, so adding or removing one leaves the other groups alone. A Service
/// with affinity has no groups, because it must check every endpoint anyway.
pub(super) fn groups(
    context: &Context,
    plan: &PortPlan,
    endpoints: &[SocketAddr],
) -> Vec<Range<usize>> {
    let is_random = context.has(Feature::Statistic) && plan.service.affinity_seconds.is_none();
    if endpoints.len() <= MAX_UNGROUPED || !is_random {
        return Vec::new();
    }
    let hash =
        |at: &SocketAddr| scramble(scramble(net::bits_of(at.ip()) as u64) ^ u64::from(at.port()));
    let mut end = 0;
    let next_run = |run: &[SocketAddr]| {
        end += run.len();
        end - run.len()..end
    };
    endpoints.chunk_by(|_, next| hash(next) % GROUP_SIZE != 0).map(next_run).collect()
}

/// The share of all clients that each of `endpoints` gets.
pub fn shares(context: &Context, plan: &PortPlan, endpoints: &[SocketAddr]) -> Vec<f64> {
    let (mut shares, mut rest) = (vec![0.0; endpoints.len()], 1.0);
    for (matches, index) in picks(context, plan, endpoints) {
        let share = match matches.last() {
            Some(Match::Chance(part, whole)) => rest * f64::from(*part) / f64::from(*whole),
            Some(Match::SourceBits { mask, .. }) => 1.0 / (f64::from(*mask) + 1.0),
            Some(Match::SourcePorts(_, first, _)) if usize::from(*first) < BUSY_PORTS.start => 0.0,
            Some(Match::SourcePorts(_, first, last)) => {
                f64::from(last - first + 1) / BUSY_PORTS.len() as f64
            }
            _ => rest,
        };
        shares[index] += share;
        rest -= share;
    }
    shares
}

/// Buckets of clients by the low bits of their address. Each bucket goes to the endpoint that
/// hashes highest with it, so when one endpoint comes or goes, the others keep their clients.
fn by_source_address(context: &Context, endpoints: &[SocketAddr]) -> Vec<Pick> {
    let mask: u8 = if endpoints.len() <= 16 { 63 } else { 255 };
    let seeds: Vec<u64> =
        endpoints.iter().map(|e| Hash::of(e.to_string().as_bytes()).bits() as u64).collect();
    let owner = |bucket: u8| {
        let weight = |index: &usize| scramble(seeds[*index] ^ scramble(bucket.into()));
        (0..endpoints.len()).max_by_key(weight).unwrap_or_default()
    };
    let family = context.node_config.family;
    let picks =
        (0..=mask).map(|bits| (vec![Match::SourceBits { family, bits, mask }], owner(bits)));
    with_default(picks, owner(0))
}

/// The finaliser of SplitMix64. It must never change: a new release would move every client.
fn scramble(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// Assigns ranges of source ports to the endpoints in turn.
fn by_source_port(protocol: Protocol, count: usize) -> Vec<Pick> {
    let deal = |ports: Range<usize>, ranges: usize| {
        let edge = move |range: usize| ports.start + ports.len() * range / ranges;
        (0..ranges).map(move |range| (edge(range), edge(range + 1), range % count))
    };
    let ranges = deal(BUSY_PORTS, MIN_PORT_RANGES.next_multiple_of(count))
        .chain(deal(0..BUSY_PORTS.start, count));
    let picks = ranges.filter(|(start, end, _)| start < end).map(|(start, end, index)| {
        let ports = Match::SourcePorts(protocol, start as u16, (end - 1) as u16);
        (vec![Match::Protocol(protocol), ports], index)
    });
    with_default(picks, count - 1)
}

/// The default endpoint needs no matches, because its rule comes last and takes what is left.
fn with_default(picks: impl Iterator<Item = Pick>, default: usize) -> Vec<Pick> {
    picks.filter(|(_, index)| *index != default).chain([(Vec::new(), default)]).collect()
}

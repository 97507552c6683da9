//! Lists, adds and prunes the elements of the set `sticky`.
//!
//! The kernel takes seconds to list a full set, so pruning has a thread of its own, and no commit
//! waits for it.

use std::io;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use model::net::Family;
use rules::nftables::{Set, TABLE};

use super::write::{
    ELEMENT_EXPIRATION, ELEMENT_KEY, ELEMENT_TIMEOUT, ELEMENTS, SET_NAME, push_element,
};
use crate::dataplane::native::StickyClient;
use crate::host::netlink::{self, Attributes, Netlink};
use crate::host::nftables::{Batch, DELETE_ELEMENT, GET_ELEMENT, NEW_ELEMENT, Table};
use crate::threads;

/// A batch of this many clients fits the smallest usual socket buffer, at three messages each.
const CLIENTS_PER_BATCH: usize = 400;
/// A listing skips elements while the kernel resizes the set, or collects expired ones. So it is
/// repeated until two in a row show nothing left to do, at most this often.
const MAX_PASSES: usize = 6;
/// The kernel counts time in ticks of up to this length.
const TICK: Duration = Duration::from_millis(10);

pub(super) struct Pruner(mpsc::Sender<Request>);

/// The endpoints with affinity at one moment: their ids and their timeouts in seconds, sorted.
struct Request {
    family: Family,
    endpoints: Vec<(u32, u32)>,
    at: Instant,
}

impl Pruner {
    /// `writer` is the socket for the deletions.
    pub fn start(mut writer: Netlink) -> io::Result<Pruner> {
        let (sender, inbox) = mpsc::channel::<Request>();
        threads::spawn("sticky", move || {
            while let Ok(first) = inbox.recv() {
                let requests = Vec::from_iter([first].into_iter().chain(inbox.try_iter()));
                for family in Family::BOTH {
                    let requests = Vec::from_iter(requests.iter().filter(|it| it.family == family));
                    if let Err(error) = prune(&mut writer, family, &requests) {
                        log::debug!("sticky {family} clients are left to time out: {error}");
                    }
                }
            }
        })?;
        Ok(Pruner(sender))
    }

    pub fn request(&self, family: Family, endpoints: Vec<(u32, u32)>) {
        let _thread_outlives_us = self.0.send(Request { family, endpoints, at: Instant::now() });
    }
}

impl Request {
    fn timeout_of(&self, id: u32) -> Option<u32> {
        let at = self.endpoints.binary_search_by_key(&id, |(id, _)| *id).ok()?;
        Some(self.endpoints[at].1 * 1000)
    }

    /// A client that was seen after the request sticks to an endpoint that has come since.
    fn forgets(&self, client: &StickyClient, listed_at: Instant) -> bool {
        let idle = Duration::from_millis(client.timeout.saturating_sub(client.expires_in).into());
        self.timeout_of(client.id).is_none() && listed_at + TICK <= self.at + idle
    }
}

/// What is to become of a client. `None` stands for its deletion.
fn pruned(client: StickyClient, listed_at: Instant, requests: &[&Request]) -> Option<StickyClient> {
    if requests.iter().any(|request| request.forgets(&client, listed_at)) {
        return None;
    }
    match requests.last().and_then(|request| request.timeout_of(client.id)) {
        Some(timeout) => with_timeout(client, timeout),
        None => Some(client),
    }
}

/// A connection renews an element by the rule's timeout, but the element goes on stating the one that
/// it was added with. So only the time that is left can show whether the new rule has renewed it.
fn with_timeout(client: StickyClient, timeout: u32) -> Option<StickyClient> {
    let left = client.expires_in;
    let may_be_renewed = left <= timeout && (left > client.timeout || timeout <= client.timeout);
    let expires_in = match may_be_renewed {
        true => left,
        false => timeout.checked_sub(client.timeout.saturating_sub(left)).filter(|it| *it > 0)?,
    };
    Some(StickyClient { timeout, expires_in, ..client })
}

fn prune(writer: &mut Netlink, family: Family, requests: &[&Request]) -> io::Result<()> {
    let table = Table::new(family, TABLE);
    let (mut clean_passes, mut listed) = (0, Ok(()));
    for _ in (0..MAX_PASSES).filter(|_| !requests.is_empty()) {
        let mut edits = Vec::new();
        listed = list(&mut Netlink::netfilter()?, table, &mut |client, listed_at| {
            let new = pruned(client, listed_at, requests);
            edits.extend((new != Some(client)).then(|| (new.unwrap_or(client), new.is_some())));
        });
        clean_passes = if listed.is_ok() && edits.is_empty() { clean_passes + 1 } else { 0 };
        if clean_passes == 2 {
            break;
        }
        for some in edits.chunks(CLIENTS_PER_BATCH) {
            let mut batch = Batch::default();
            for (client, is_kept) in some {
                // It is added first, or one that has timed out meanwhile would fail the batch.
                push(&mut batch, table, NEW_ELEMENT, client);
                push(&mut batch, table, DELETE_ELEMENT, client);
                if *is_kept {
                    push(&mut batch, table, NEW_ELEMENT, client);
                }
            }
            // If the kernel refuses the batch, the next pass finds its clients again.
            let _refusal = batch.send(writer, true)?;
        }
    }
    listed
}

/// Calls `each` with every client, and about when the kernel read it.
pub(super) fn list(
    netlink: &mut Netlink,
    table: Table,
    each: &mut dyn FnMut(StickyClient, Instant),
) -> io::Result<()> {
    let client = |element: Attributes| {
        let (address, id) = element.nested(ELEMENT_KEY)?.get(1)?.split_last_chunk()?;
        let millis = |kind| u32::try_from(element.number64(kind)?).ok();
        Some(StickyClient {
            address: netlink::ip_from(address)?,
            id: u32::from_ne_bytes(*id),
            timeout: millis(ELEMENT_TIMEOUT)?,
            expires_in: millis(ELEMENT_EXPIRATION)?,
        })
    };
    let mut asked_at = Instant::now();
    table.dump(netlink, GET_ELEMENT, Some((SET_NAME, Set::Sticky.name())), &mut |reply| {
        reply.list(ELEMENTS).filter_map(client).for_each(|client| each(client, asked_at));
        asked_at = Instant::now();
    })
}

pub(super) fn add(netlink: &mut Netlink, table: Table, clients: &[StickyClient]) -> io::Result<()> {
    clients.chunks(CLIENTS_PER_BATCH).try_for_each(|some| {
        let mut batch = Batch::default();
        some.iter().for_each(|client| push(&mut batch, table, NEW_ELEMENT, client));
        batch.commit(netlink)
    })
}

fn push(batch: &mut Batch, table: Table, kind: u16, client: &StickyClient) {
    let StickyClient { address, id, timeout, expires_in } = *client;
    let key =
        |key: &mut Vec<u8>| key.extend(netlink::octets(address).iter().chain(&id.to_ne_bytes()));
    let times = |element: &mut Vec<u8>| {
        let times = [(ELEMENT_TIMEOUT, timeout), (ELEMENT_EXPIRATION, expires_in.min(timeout))];
        for (attribute, millis) in times.into_iter().filter(|_| kind == NEW_ELEMENT) {
            netlink::push_attribute(element, attribute, &u64::from(millis).to_be_bytes());
        }
    };
    batch.add(kind, table, &|message| push_element(message, Set::Sticky, &key, &times));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn client(id: u32, timeout: u32, expires_in: u32) -> StickyClient {
        StickyClient { address: [192, 0, 2, 1].into(), id, timeout, expires_in }
    }

    #[test]
    fn a_new_timeout_counts_from_the_last_connection() {
        for (old, left, new, expected) in [
            (100, 70, 100, Some(70)),
            (100, 70, 500, Some(470)),
            (100, 480, 500, Some(480)),
            (500, 470, 100, Some(70)),
            (500, 300, 100, None),
            (500, 95, 100, Some(95)),
        ] {
            let expected = expected.map(|left| client(1, new, left));
            assert_eq!(with_timeout(client(1, old, left), new), expected, "{old} {left} {new}");
        }
    }

    #[test]
    fn only_clients_from_before_their_endpoints_removal_are_forgotten() {
        let (at, family, second) = (Instant::now(), Family::V4, Duration::from_secs(1));
        let removed = Request { family, endpoints: vec![(1, 60)], at };
        let returned = Request { family, endpoints: vec![(1, 60), (2, 60)], at: at + second };
        for (id, idle_seconds, stays) in [(1, 9, true), (2, 9, false), (2, 3, true), (3, 1, true)] {
            let client = client(id, 60_000, 60_000 - idle_seconds * 1000);
            let after = pruned(client, at + 5 * second, &[&removed, &returned]);
            assert_eq!(after, stays.then_some(client), "{client:?}");
        }
    }
}

//! Remembers when each bucket of sticky clients was last used, from the counters in the listings.

use std::collections::HashMap;
use std::time::Instant;

use rules::iptables::{COUNTED_BUCKETS, Listing};

#[derive(Default)]
pub(super) struct BucketUse {
    /// For each chain of counters, its buckets.
    chains: HashMap<String, Box<[Bucket; COUNTED_BUCKETS]>>,
    listed_at: Option<Instant>,
}

#[derive(Clone, Copy, Default)]
struct Bucket {
    packets: u64,
    /// When a listing last showed a new count. After a restart, every bucket that has had a packet
    /// counts as just used.
    used_at: Option<Instant>,
}

impl BucketUse {
    pub fn note(&mut self, listing: &Listing, now: Instant) {
        let counters = &listing.buckets.packets;
        self.listed_at = Some(now);
        self.chains.retain(|chain, _| counters.contains_key(chain));
        for (chain, counts) in counters {
            let unused = || Box::new([Bucket::default(); COUNTED_BUCKETS]);
            let buckets = self.chains.entry(chain.clone()).or_insert_with(unused);
            for (bucket, &packets) in buckets.iter_mut().zip(counts) {
                // Another program may have set the counters back to zero.
                if packets != bucket.packets && packets > 0 {
                    bucket.used_at = Some(now);
                }
                bucket.packets = packets;
            }
        }
    }

    /// As of the last listing.
    pub fn is_in_use(&self, chain: &str, bucket: usize, seconds: u32) -> bool {
        let used_at = self.chains.get(chain).and_then(|buckets| buckets[bucket].used_at);
        used_at.zip(self.listed_at).is_some_and(|(at, now)| (now - at).as_secs() < seconds.into())
    }
}

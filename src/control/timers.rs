//! Everything that the proxy waits for, and for how long.

use std::time::{Duration, Instant};

use model::kernel::Probe;

/// Why control wants to be woken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// Look at the fingerprints and the host's addresses.
    Poll,
    /// Look for another proxy.
    Seek,
    /// Try again for ports that are taken, or that a rival may have left.
    Listen,
    /// Stop waiting for the first objects.
    FirstObjects,
    /// The snapshot may be written again.
    Checkpoint,
    /// Choose a backend, or move to the other.
    Choose,
    /// List the idle backend.
    Scan,
    /// Remove rules that are no longer in use.
    Clear,
    /// Probe again for what is missing.
    Probe,
    /// The rest after a write is over, or the other family has had its turn.
    Write,
    /// Try a write again that has failed.
    Retry,
    /// Try the refused Services again.
    RetryRefused,
    /// Compare the kernel with the rules.
    Audit,
    /// Clear stale TCP flows, or try a sweep again.
    Sweep,
    /// Try again to set the sysctls.
    Tune,
}

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub const LOOK_EVERY: Duration = seconds(1);
pub const SEEK_EVERY: Duration = millis(400);
/// While some program holds a port of ours, it may yet turn out to be a proxy.
pub const SEEK_SQUATTER_EVERY: Duration = seconds(5);
/// kube-proxy tries for its ports every five seconds, so it needs this long to show itself.
pub const INQUIRY: Duration = seconds(7);
/// On standby, a health-check port is left this long for the rival to open.
pub const VACANCY: Duration = seconds(2);
/// After a takeover the rival's rules still serve, so health checks pass this long without ours.
pub const TAKEOVER_GRACE: Duration = seconds(10);

/// How long the source may stay silent at start before we go on without it.
pub const FIRST_ANSWER: Duration = millis(700);
/// The same once it has begun to answer, should it then crawl.
pub const FIRST_LIST: Duration = seconds(10);
/// Refused credentials count against health only after this long, which a rotation never takes.
pub const CREDENTIAL_GRACE: Duration = seconds(120);
/// SD cards wear.
pub const CHECKPOINT_EVERY: Duration = seconds(60);

/// Evidence must point the other way for this long; a firewall's reload passes sooner.
pub const CONFIRMATION: Duration = seconds(2);
/// How long a backend may fail at start before the other is tried: if its tools are broken and
/// little speaks for it, and otherwise.
pub const BRIEF_LOYALTY: Duration = seconds(5);
pub const LOYALTY: Duration = seconds(30);

pub const FIRST_RETRY: Duration = millis(100);
/// With a look each second and the work itself, a fault is made good within five seconds.
pub const LONGEST_RETRY: Duration = seconds(3);
const LONGEST_REST: Duration = seconds(3);
/// A rest that only saves CPU is never longer than this.
const LONGEST_THRIFTY_REST: Duration = millis(295);
/// At each degree of churn, writing gets one part in so many of the time.
const SHARES: [u32; 3] = [2, 8, 12];
pub const MOST_CHURN: usize = SHARES.len();
pub const CHURN_ENDS_AFTER: Duration = millis(500);
/// The families take turns at the tools, unless one takes longer than this.
pub const TURN: Duration = seconds(1);
/// A rejected write waits this long for the probe's verdict.
pub const DIAGNOSIS: Duration = seconds(10);
/// Repairs count as one trouble until the rules have been left alone for this long.
pub const CALM: Duration = seconds(20);
/// A sweep walks the kernel's whole table, so changes are gathered for this long.
pub const TCP_SWEEP_DELAY: Duration = seconds(2);
/// Checking the settings against the cluster takes a look at every endpoint.
pub const DOUBT_EVERY: Duration = seconds(20);
pub const TUNE_RETRY: Duration = seconds(30);

const FIRST_REPROBE: Duration = seconds(2);
const LONGEST_REPROBE: Duration = seconds(6 * 3600);

/// After `failures` in a row of something that must not be left undone.
pub fn backoff(failures: u32) -> Duration {
    (FIRST_RETRY * (1 << failures.saturating_sub(1).min(8))).min(LONGEST_RETRY)
}

/// After a commit that took `work`. The first change after a quiet time goes out at once, and only
/// churn earns a rest.  The families share one part.
pub fn rest_after(work: Duration, families: u32, churn: usize) -> Duration {
    let Some(share) = SHARES.iter().take(churn).next_back() else { return Duration::ZERO };
    let for_share = |one_in: u32| work * (one_in * families - 1);
    for_share(*share).min(LONGEST_THRIFTY_REST).max(for_share(SHARES[0])).min(LONGEST_REST)
}

/// After a listing that a neighbour's write prompted, and that found nothing. Such listings get a
/// hundredth of our time, but at least a fifth where that would delay a repair by seconds.
pub fn pause_after_listing(took: Duration) -> Duration {
    (took * 100).min(LONGEST_RETRY).max(took * 4)
}

/// Paces the attempts at something that may never work, such as a missing feature.
#[derive(Clone, Copy, Debug)]
pub struct Patience {
    /// When it first failed.
    pub since: Instant,
    /// When there was last a reason to hope.
    renewed: Instant,
    attempts: u32,
}

impl Patience {
    pub fn new(now: Instant) -> Patience {
        Patience { since: now, renewed: now, attempts: 0 }
    }

    pub fn renew(&mut self, now: Instant) {
        (self.renewed, self.attempts) = (now, 0);
    }

    /// For a fault that may end at any moment: seconds at first, and a sixtieth of its age later.
    pub fn after_fault(&mut self, now: Instant) -> Instant {
        self.attempts += 1;
        now + backoff(self.attempts).max((now - self.renewed) / 60).min(LONGEST_REPROBE)
    }

    /// After a probe that found gaps, or that failed. The arrival of a module or a tool is
    /// noticed, so where one is plainly absent the waits double.
    pub fn after_probe(&mut self, probe: Option<&Probe>, began: Instant, now: Instant) -> Instant {
        match probe {
            // One that hung has done its waiting.
            None => self.after_fault(began).max(now + FIRST_RETRY),
            Some(probe) if probe.is_in_doubt() => self.after_fault(now).max(now + FIRST_REPROBE),
            Some(_) => now + (now - self.renewed).clamp(FIRST_REPROBE, LONGEST_REPROBE),
        }
    }
}

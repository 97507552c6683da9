//! Every interval that the proxy waits for.

use std::time::Duration;

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// How often the firewall and the host's addresses are checked for changes. That takes no process.
pub const POLL_EVERY: Duration = seconds(1);

/// How often we search for another proxy, on standby and during a conflict check.
pub const SEARCH_EVERY: Duration = millis(400);
/// The same while we are active and some program holds one of our ports. It may yet be a proxy.
pub const SEARCH_WHILE_PORT_IS_TAKEN: Duration = seconds(5);
/// kube-proxy tries to bind its ports every five seconds, so it needs this long to show itself.
pub const CONFLICT_CHECK: Duration = seconds(7);
/// Writes of kube-proxy's rules that lie closer together than this count as one.
pub const SAME_WRITE: Duration = seconds(5);
/// Writes that lie further apart than this are taken to be unrelated.
pub const UNRELATED_WRITE: Duration = seconds(90);
/// kube-proxy writes all its rules at least this often.
pub const FULL_SYNC: Duration = seconds(3600);
/// A kube-proxy that shows only by its rules is taken to have left when it has not written for
/// this long. The time doubles whenever that turns out to be wrong.
pub const FIRST_SILENCE: Duration = seconds(30);
/// It is also taken to have left when it has not followed a change in the cluster for this long.
pub const FOLLOWS_WITHIN: Duration = seconds(10);
/// A kube-proxy that has opened no port this long after its start will open none.
pub const KUBE_PROXY_STARTS: Duration = seconds(90);
/// On standby, a health-check port is left this long for the other proxy to open.
pub const PORT_VACANCY: Duration = seconds(2);
/// After a takeover the other proxy's rules still serve, so health checks pass this long without ours.
pub const TAKEOVER_GRACE: Duration = seconds(10);

/// At start, the snapshot is read if the API server has not begun to answer within this time.
pub const FIRST_ANSWER: Duration = millis(700);
/// The same if it has begun to answer, but has not finished the lists.
pub const FIRST_LIST: Duration = seconds(10);
/// The first Services wait this long for the Node. Halfway, it is taken from the snapshot.
pub const LATE_NODE: Duration = seconds(2);
/// `doctor` gives a new process this long to finish its start, and only then judges it.
pub const STARTS_WITHIN: Duration = seconds(5);
/// A server that has been away may forbid everything for this long, as k3s does on a slow board.
pub const SERVER_STARTS_WITHIN: Duration = seconds(60);
/// Refused credentials count against health only after this long, which a rotation never takes.
pub const CREDENTIAL_GRACE: Duration = seconds(120);
/// Changes are saved no more often than this, because SD cards wear out.
pub const SNAPSHOT_EVERY: Duration = seconds(60);
/// The same for withdrawals, which must reach the disk within five seconds.
pub const URGENT_SNAPSHOT_EVERY: Duration = seconds(4);
/// In a snapshot that is older than this, other pods are likely to hold the pods' addresses by now.
pub const POD_ADDRESSES_LAST: Duration = seconds(7 * 86_400);

/// A round of probes lasts this long, or four round trips if that is longer. Older kernels repeat a
/// client's SYN after one, three and seven seconds, so the rules must be right before the third.
pub const ROUND: Duration = seconds(1);
/// The same where no client is waiting, so that a slow path can show itself.
pub const LONG_ROUND: Duration = seconds(2);
pub const ROUND_EVERY: Duration = seconds(1);
/// An endpoint that has never answered a probe gets one no more often than this.
pub const GREETING_EVERY: Duration = seconds(30);
/// An endpoint that was left out must answer for this long, so that it is back within ten seconds.
pub const RECOVERY: Duration = seconds(6);
/// The control plane reports a dead node within this time. If it has not, real traffic tries the
/// endpoint again. The wait doubles each time.
pub const FIRST_TRAFFIC_RETRY: Duration = seconds(60);
pub const LAST_TRAFFIC_RETRY: Duration = seconds(300);
/// The least pauses between two surveys of all endpoints: after a verdict, after a flow to an endpoint
/// that is new to us, and after a change of the cluster.
pub const URGENT_SURVEY_EVERY: Duration = millis(20);
pub const NEWCOMER_SURVEY_EVERY: Duration = millis(250);
pub const SURVEY_EVERY: Duration = seconds(1);
/// Objects that have been out of date for this long count as an outage, even without a failure.
pub const SERVER_LOST_AFTER: Duration = seconds(3);
/// How long a reopened watch may take to deliver what it has missed.
pub const NODE_CATCHES_UP: Duration = seconds(1);
pub const SLICES_CATCH_UP: Duration = seconds(5);
/// Endpoints stay held until the link has been up, and our Node Ready, for this long.
pub const HOLD_SETTLES: Duration = seconds(60);

/// The facts must call for the other backend this long before we move. A firewall's reload is quicker.
pub const MOVE_DEBOUNCE: Duration = seconds(2);
/// At start, how long the preferred engine may fail before the next one is tried: the short delay
/// if little speaks for that engine, and the long one otherwise.
pub const SHORT_FALLBACK_DELAY: Duration = seconds(5);
pub const LONG_FALLBACK_DELAY: Duration = seconds(30);
/// A proxy that has not begun to write one family this long after serving the other never will.
pub const OTHER_FAMILY_WITHIN: Duration = seconds(30);
/// kube-proxy's IPVS mode adds one Service after another. It is done once it has paused this long.
pub const IPVS_SETTLES: Duration = seconds(2);

pub const FIRST_RETRY: Duration = millis(100);
/// With a poll each second and the work itself, a fault is then repaired within five seconds.
pub const LONGEST_URGENT_RETRY: Duration = seconds(3);
pub const LONGEST_PATIENT_RETRY: Duration = seconds(30);
pub const FIRST_REPROBE: Duration = seconds(2);
pub const LONGEST_REPROBE: Duration = seconds(6 * 3600);

/// While changes keep coming, each write is followed by a rest as long as itself, but at most this.
pub const LONGEST_REST: Duration = seconds(3);
/// The two families take turns to write, unless one write takes longer than this.
pub const TURN: Duration = seconds(1);
/// After a rejected write, the retry waits up to this long for a new probe of the kernel.
pub const DIAGNOSIS: Duration = seconds(10);
/// Repairs are reported as one problem until the rules have been left alone for this long.
pub const CALM: Duration = seconds(20);
/// A sweep walks the whole conntrack table, so changes are gathered for this long first.
pub const TCP_SWEEP_DELAY: Duration = seconds(2);
/// Checking the settings against the cluster reads every endpoint, so it is done only this often.
pub const CONFIG_CHECK_EVERY: Duration = seconds(20);
pub const SYSCTL_RETRY: Duration = seconds(30);

/// The least pause after a listing that took this long, so that listings take a fifth of the time
/// at most.
pub fn short_pause_after(listing: Duration) -> Duration {
    listing * 4
}

/// The pause before a listing that only a neighbour's write calls for. Such listings get a hundredth
/// of the time, unless that would delay a repair by more than three seconds.
pub fn long_pause_after(listing: Duration) -> Duration {
    (listing * 100).min(LONGEST_URGENT_RETRY).max(short_pause_after(listing))
}

/// How often the ServiceCIDRs are listed. Until the first list succeeds, the wait doubles up to that.
pub const SERVICE_CIDRS_EVERY: Duration = Duration::from_secs(900);
pub const SERVICE_CIDRS_FIRST_RETRY: Duration = Duration::from_secs(2);

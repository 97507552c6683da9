//! Prometheus metrics: kube-proxy's under their own names and buckets, the standard process
//! metrics, and this proxy's own.

mod process;
mod table;

use std::fmt::{Display, Write};

use control::Measurement;
use model::net::PerFamily;

use super::Status;
use crate::clock;
use crate::histogram::{Buckets, Histogram, ProgrammingBuckets};

pub use table::METRICS;

#[derive(Default)]
pub struct Counters {
    pub families: PerFamily<FamilyCounters>,
    /// Whether a failed write is counted in the nftables metric, and not in the iptables ones.
    pub is_native: bool,
}

#[derive(Default)]
pub struct FamilyCounters {
    pub syncs: Histogram,
    pub full_syncs: Histogram,
    pub partial_syncs: Histogram,
    pub conntrack_cleanups: Histogram,
    pub programming: Histogram<ProgrammingBuckets>,
    /// Indexed by `Table`.
    pub rules_last_written: [usize; 2],
    pub restore_failures: u64,
    pub partial_restore_failures: u64,
    pub native_failures: u64,
    pub flows_deleted: u64,
    pub repairs: u64,
}

impl FamilyCounters {
    pub fn add(&mut self, measurement: Measurement, is_native: bool) {
        match measurement {
            Measurement::Synced { took, from_listing, rules_written } => {
                let kind =
                    if from_listing { &mut self.full_syncs } else { &mut self.partial_syncs };
                kind.observe(took.as_secs_f64());
                self.syncs.observe(took.as_secs_f64());
                self.rules_last_written = rules_written;
            }
            Measurement::Programmed(triggered_at) => {
                let now = clock::now();
                triggered_at.iter().for_each(|at| self.programming.observe((now - at).max(0.0)));
            }
            Measurement::RestoreFailed { .. } if is_native => self.native_failures += 1,
            Measurement::RestoreFailed { was_partial } => {
                self.restore_failures += 1;
                self.partial_restore_failures += u64::from(was_partial);
            }
            Measurement::Repaired => self.repairs += 1,
            Measurement::Swept { took, flows } => {
                self.flows_deleted += flows;
                self.conntrack_cleanups.observe(took.as_secs_f64());
            }
        }
    }
}

/// Writes the samples of one metric.
pub struct Samples<'a> {
    out: &'a mut String,
    name: &'static str,
}

impl Samples<'_> {
    /// Writes one sample. Label values are not escaped, so they must never hold a quote, a
    /// backslash or a line break.
    fn add(&mut self, labels: &[(&str, &dyn Display)], value: impl Display) {
        self.add_with_suffix("", labels, &value);
    }

    fn add_histogram(
        &mut self,
        labels: &[(&str, &dyn Display)],
        histogram: &Histogram<impl Buckets>,
    ) {
        let mut bucket = |bound: &dyn Display, count: u64| {
            self.add_with_suffix("_bucket", &[labels, &[("le", bound)]].concat(), &count)
        };
        histogram.buckets().for_each(|(bound, count)| bucket(&bound, count));
        bucket(&"+Inf", histogram.count);
        self.add_with_suffix("_sum", labels, &histogram.sum);
        self.add_with_suffix("_count", labels, &histogram.count);
    }

    fn add_with_suffix(
        &mut self,
        suffix: &str,
        labels: &[(&str, &dyn Display)],
        value: &dyn Display,
    ) {
        let pairs: Vec<_> =
            labels.iter().map(|(name, value)| format!("{name}=\"{value}\"")).collect();
        let labels =
            if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) };
        let _infallible = writeln!(self.out, "{}{suffix}{labels} {value}", self.name);
    }
}

pub fn exposition(status: &Status) -> String {
    let mut out = String::new();
    for (name, kind, help, write) in METRICS {
        let _infallible = writeln!(out, "# HELP {name} {help}\n# TYPE {name} {kind}");
        write(&mut Samples { out: &mut out, name }, status);
    }
    out
}

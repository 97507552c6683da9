//! Histograms with kube-proxy's two sets of buckets.

use model::net::Family;

use super::Samples;

/// With `LONG`, the buckets are those of network programming latency. Without it, they are those of
/// sync duration.
#[derive(Default)]
pub struct Histogram<const LONG: bool = false> {
    /// For each bucket, the number of observations up to its bound. It is empty before the first
    /// observation.
    cumulative: Vec<u64>,
    count: u64,
    sum: f64,
}

impl<const LONG: bool> Histogram<LONG> {
    fn bounds() -> Vec<f64> {
        if LONG {
            let whole = (1..60).chain((60..120).step_by(5)).chain((120..=300).step_by(30));
            [0.0, 0.25, 0.5].into_iter().chain(whole.map(f64::from)).collect()
        } else {
            (0..15).map(|doublings| f64::from(1 << doublings) / 1000.0).collect()
        }
    }

    pub fn observe(&mut self, seconds: f64) {
        let bounds = Self::bounds();
        self.cumulative.resize(bounds.len(), 0);
        for (count, bound) in self.cumulative.iter_mut().zip(bounds) {
            *count += u64::from(seconds <= bound);
        }
        self.count += 1;
        self.sum += seconds;
    }

    pub(super) fn write(&self, samples: &mut Samples, family: Family) {
        let counts = self.cumulative.iter().chain(std::iter::repeat(&0));
        for (bound, count) in Self::bounds().iter().zip(counts) {
            samples.add_with_suffix("_bucket", &[("ip_family", &family), ("le", bound)], count);
        }
        samples.add_with_suffix("_bucket", &[("ip_family", &family), ("le", &"+Inf")], &self.count);
        samples.add_with_suffix("_sum", &[("ip_family", &family)], &self.sum);
        samples.add_with_suffix("_count", &[("ip_family", &family)], &self.count);
    }
}

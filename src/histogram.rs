//! Histograms of durations, with the buckets that kube-proxy has for the same metrics.

use std::marker::PhantomData;

/// The upper bounds of a histogram's buckets, in seconds.
pub trait Buckets: Default {
    fn bounds() -> Vec<f64>;
}

#[derive(Default)]
pub struct SyncBuckets;
#[derive(Default)]
pub struct ProgrammingBuckets;
#[derive(Default)]
pub struct RequestBuckets;

impl Buckets for SyncBuckets {
    fn bounds() -> Vec<f64> {
        (0..15).map(|doublings| f64::from(1 << doublings) / 1000.0).collect()
    }
}

impl Buckets for ProgrammingBuckets {
    fn bounds() -> Vec<f64> {
        let whole = (1..60).chain((60..120).step_by(5)).chain((120..=300).step_by(30));
        [0.0, 0.25, 0.5].into_iter().chain(whole.map(f64::from)).collect()
    }
}

impl Buckets for RequestBuckets {
    fn bounds() -> Vec<f64> {
        vec![0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0]
    }
}

#[derive(Default)]
pub struct Histogram<B = SyncBuckets> {
    /// For each bucket, the number of observations up to its bound. It is empty before the first
    /// observation.
    cumulative: Vec<u64>,
    pub count: u64,
    pub sum: f64,
    buckets: PhantomData<B>,
}

impl<B: Buckets> Histogram<B> {
    pub fn observe(&mut self, seconds: f64) {
        let bounds = B::bounds();
        self.cumulative.resize(bounds.len(), 0);
        for (count, bound) in self.cumulative.iter_mut().zip(bounds) {
            *count += u64::from(seconds <= bound);
        }
        self.count += 1;
        self.sum += seconds;
    }

    /// Each bound, with the number of observations up to it.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        B::bounds().into_iter().zip(self.cumulative.iter().copied().chain(std::iter::repeat(0)))
    }
}

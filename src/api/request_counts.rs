//! Counts the requests to the API server, as client-go's metrics do.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ureq::http::Uri;

use crate::histogram::{Histogram, RequestBuckets};

type ByHostAndMethod = BTreeMap<(String, &'static str), Requests>;

/// Its clones share the counts.
#[derive(Clone, Default)]
pub struct RequestCounts(Arc<Mutex<ByHostAndMethod>>);

#[derive(Default)]
pub struct Requests {
    /// `None` stands for the requests that got no answer.
    pub by_code: BTreeMap<Option<u16>, u64>,
    pub durations: Histogram<RequestBuckets>,
}

impl RequestCounts {
    pub fn lock(&self) -> MutexGuard<'_, ByHostAndMethod> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn add(
        &self,
        server: &str,
        method: &'static str,
        code: Option<u16>,
        took: Option<Duration>,
    ) {
        let uri = server.parse::<Uri>().unwrap_or_default();
        let authority = uri.authority().map_or("", |it| it.as_str());
        // A password may come before the host.
        let host = authority.rsplit('@').next().unwrap_or_default().to_owned();
        let mut counts = self.lock();
        let requests = counts.entry((host, method)).or_default();
        *requests.by_code.entry(code).or_default() += 1;
        took.into_iter().for_each(|took| requests.durations.observe(took.as_secs_f64()));
    }
}

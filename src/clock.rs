//! Wall-clock times, as seconds since 1970. They are for reports and expiry dates. Timers use
//! `Instant`, which does not jump when the clock is set.

use std::time::{SystemTime, UNIX_EPOCH};

use time::OffsetDateTime;
use time::format_description::well_known::{Rfc2822, Rfc3339};

/// The current time.
pub fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0.0, |since| since.as_secs_f64())
}

/// Formats a time as `2026-01-02T03:04:05Z`.
pub fn rfc3339(seconds: f64) -> String {
    let time = OffsetDateTime::from_unix_timestamp(seconds as i64).ok();
    let text = time.and_then(|time| time.format(&Rfc3339).ok());
    text.unwrap_or_else(|| "a time outside the years 0 to 9999".into())
}

/// Parses a time such as `2026-01-02T03:04:05.6+01:00`.
pub fn parse_rfc3339(text: &str) -> Option<f64> {
    OffsetDateTime::parse(text, &Rfc3339).ok().map(seconds_since_1970)
}

/// Parses a time such as `Fri, 02 Jan 2026 03:04:05 GMT`.
pub fn parse_http_date(text: &str) -> Option<f64> {
    OffsetDateTime::parse(text, &Rfc2822).ok().map(seconds_since_1970)
}

fn seconds_since_1970(time: OffsetDateTime) -> f64 {
    time.unix_timestamp() as f64 + f64::from(time.nanosecond()) / 1e9
}

//! Wall-clock times, as seconds since 1970. They are for reports and expiry dates. Timers use
//! `Instant`, which does not jump when the clock is set.

use std::time::{SystemTime, UNIX_EPOCH};

use time::format_description::well_known::{Rfc2822, Rfc3339};
use time::{Date, OffsetDateTime};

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

/// The time that a year, month, day, hour, minute and second in UTC stand for.
pub fn from_utc(year: u16, [month, day, hour, minute, second]: [u8; 5]) -> Option<f64> {
    let date = Date::from_calendar_date(year.into(), month.try_into().ok()?, day).ok()?;
    Some(seconds_since_1970(date.with_hms(hour, minute, second).ok()?.assume_utc()))
}

fn seconds_since_1970(time: OffsetDateTime) -> f64 {
    time.unix_timestamp() as f64 + f64::from(time.nanosecond()) / 1e9
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_dates_convert_both_ways() {
        for (seconds, text) in [
            (0.0, "1970-01-01T00:00:00Z"),
            (951_868_799.0, "2000-02-29T23:59:59Z"),
            (1_798_761_600.0, "2027-01-01T00:00:00Z"),
        ] {
            assert_eq!(rfc3339(seconds), text);
            assert_eq!(parse_rfc3339(text), Some(seconds));
        }
        assert_eq!(parse_rfc3339("1970-01-01T02:00:00.5+02:00"), Some(0.5));
        assert_eq!(parse_rfc3339("yesterday, at about noon"), None);
        assert_eq!(parse_http_date("Tue, 29 Feb 2000 23:59:59 GMT"), Some(951_868_799.0));
        assert_eq!(from_utc(2000, [2, 29, 23, 59, 59]), Some(951_868_799.0));
        assert_eq!(from_utc(2001, [2, 29, 0, 0, 0]), None);
    }

    #[test]
    fn a_token_may_claim_any_expiry() {
        assert_eq!(rfc3339(253_402_300_799.0), "9999-12-31T23:59:59Z");
        for seconds in [1e300, -1e300, -1e11] {
            assert_eq!(rfc3339(seconds), "a time outside the years 0 to 9999");
        }
    }
}

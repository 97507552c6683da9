//! Wall-clock times, as text and as seconds.

use edge_kube_proxy::clock::{from_utc, parse_http_date, parse_rfc3339, rfc3339};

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

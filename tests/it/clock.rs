//! Wall-clock times, as text and as seconds.

use edge_kube_proxy::api::x509::Certificate;
use edge_kube_proxy::clock::{parse_http_date, parse_rfc3339, rfc3339};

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
}

#[test]
fn a_certificate_has_two_forms_of_date() {
    let element = |tag: u8, content: &[u8]| [&[tag, content.len() as u8], content].concat();
    let no_key = b"\x30\0\x03\x01\0";
    for (tag, date, expected) in [
        (0x17, "000229235959Z", Some("2000-02-29T23:59:59Z")),
        (0x17, "491231235959Z", Some("2049-12-31T23:59:59Z")),
        (0x17, "500101000000Z", Some("1950-01-01T00:00:00Z")),
        (0x18, "99991231235959Z", Some("9999-12-31T23:59:59Z")),
        (0x17, "010229000000Z", None),
        (0x17, "0102", None),
        (0x17, "300101013000+0130", Some("2030-01-01T00:00:00Z")),
    ] {
        let validity = element(0x30, &element(tag, date.as_bytes()).repeat(2));
        let fields =
            [&b"\x02\x01\x01\x30\0\x30\0"[..], &validity, b"\x30\0", &element(0x30, no_key)]
                .concat();
        let der = element(0x30, &[&element(0x30, &fields)[..], no_key].concat());
        let read = Certificate::parse(&der).map(|info| rfc3339(info.not_after));
        assert_eq!(read.as_deref(), expected, "{date}");
    }
}

#[test]
fn a_token_may_claim_any_expiry() {
    assert_eq!(rfc3339(253_402_300_799.0), "9999-12-31T23:59:59Z");
    for seconds in [1e300, -1e300, -1e11] {
        assert_eq!(rfc3339(seconds), "a time outside the years 0 to 9999");
    }
}

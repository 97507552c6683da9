//! Wall-clock times, for reports only. Timers use `Instant`, which a clock step cannot move.

use std::time::{SystemTime, UNIX_EPOCH};

const DAY: i64 = 86_400;

/// Seconds since 1970.
pub fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0.0, |since| since.as_secs_f64())
}

/// `2026-01-02T03:04:05Z`
pub fn rfc3339(seconds: f64) -> String {
    let (days, time) = ((seconds as i64).div_euclid(DAY), (seconds as i64).rem_euclid(DAY));
    let mut year = 1970 + days.div_euclid(366);
    while days_before(year + 1, 1) <= days {
        year += 1;
    }
    let month = (1..=12).rfind(|month| days_before(year, *month) <= days).unwrap_or(1);
    let day = days - days_before(year, month) + 1;
    let (hour, minute, second) = (time / 3600, time / 60 % 60, time % 60);
    format!("{year:04}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}Z")
}

pub fn parse_rfc3339(text: &str) -> Option<f64> {
    let field = |at: usize, width: usize| text.get(at..at + width)?.parse::<u16>().ok();
    let zone_at = 19 + text.get(19..)?.find(['Z', 'z', '+', '-'])?;
    let offset = match text.as_bytes()[zone_at] {
        b'Z' | b'z' => 0.0,
        sign => {
            let (hours, minutes) = (field(zone_at + 1, 2)?, field(zone_at + 4, 2)?);
            f64::from(hours * 60 + minutes) * if sign == b'+' { 60.0 } else { -60.0 }
        }
    };
    let date = [field(0, 4)?, field(5, 2)?, field(8, 2)?, field(11, 2)?, field(14, 2)?, 0];
    let seconds: f64 = text.get(17..zone_at)?.parse().ok()?;
    (0.0..61.0).contains(&seconds).then_some(from_civil(date)? + seconds - offset)
}

/// Seconds since 1970 of a UTC year, month, day, hour, minute and second.
pub fn from_civil(fields: [u16; 6]) -> Option<f64> {
    let [year, month, day, hour, minute, second] = fields.map(i64::from);
    (1..=12).contains(&month).then(|| {
        ((days_before(year, month) + day - 1) * DAY + hour * 3600 + minute * 60 + second) as f64
    })
}

/// Days from 1970 to the first of a month. Years are counted from March, which puts the leap
/// day last.
fn days_before(year: i64, month: i64) -> i64 {
    let (year, month) = if month > 2 { (year, month - 3) } else { (year - 1, month + 9) };
    let leap_days = year.div_euclid(4) - year.div_euclid(100) + year.div_euclid(400);
    year * 365 + leap_days + (153 * month + 2) / 5 - 719_468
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
    }
}

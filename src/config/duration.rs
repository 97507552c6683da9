//! Parses and formats durations as Go does, such as `1h30m` and `250ms`.

use std::time::Duration;

use super::Error;

pub fn parse(text: &str) -> Result<Duration, Error> {
    let invalid = || Error::not(text, "a duration such as 30s, 1m30s or 250ms");
    let mut rest = text.strip_prefix(['+', '-']).unwrap_or(text);
    if rest == "0" {
        return Ok(Duration::ZERO);
    }
    let in_number = |character: char| character.is_ascii_digit() || character == '.';
    let mut nanoseconds = 0.0;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !in_number(c)).ok_or_else(invalid)?);
        let (unit, tail) = tail.split_at(tail.find(in_number).unwrap_or(tail.len()));
        let scale = match unit {
            "ns" => 1.0,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1e3,
            "ms" => 1e6,
            "s" => 1e9,
            "m" => 60e9,
            "h" => 3600e9,
            _ => return Err(invalid()),
        };
        nanoseconds += number.parse::<f64>().map_err(|_| invalid())? * scale;
        rest = tail;
        if rest.is_empty() {
            break;
        }
    }
    if nanoseconds > i64::MAX as f64 {
        return Err(Error::TooLong(text.into()));
    }
    if text.starts_with('-') && nanoseconds > 0.0 {
        return Err(Error::Negative(text.into()));
    }
    Ok(Duration::from_nanos(nanoseconds.round() as u64))
}

pub fn format(duration: Duration) -> String {
    let (hours, minutes) = (duration.as_secs() / 3600, duration.as_secs() / 60 % 60);
    let nanoseconds = (duration.as_nanos() % 60_000_000_000) as f64;
    let seconds = nanoseconds / 1e9;
    match (hours, minutes) {
        (0, 0) if seconds > 0.0 && seconds < 1.0 => format!("{}ms", nanoseconds / 1e6),
        (0, 0) => format!("{seconds}s"),
        (0, _) => format!("{minutes}m{seconds}s"),
        _ => format!("{hours}h{minutes}m{seconds}s"),
    }
}

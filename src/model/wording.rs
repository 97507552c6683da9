//! Formats durations for messages.

/// A span of time in its largest natural unit: `40 s`, `12 min`, `3 h`, `9 days`.
pub fn roughly(seconds: f64) -> String {
    match seconds.max(0.0) as u64 {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

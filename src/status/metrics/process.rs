//! Facts about this process, from `/proc`.

use std::fs;

/// `/proc` counts time in hundredths of a second on every architecture that we build for.
const TICKS_PER_SECOND: f64 = 100.0;

/// A field of `/proc/self/stat`, numbered as in proc(5).
fn stat(number: usize) -> f64 {
    let text = fs::read_to_string("/proc/self/stat").unwrap_or_default();
    let after_name = text.rsplit(") ").next().unwrap_or_default();
    after_name.split(' ').nth(number - 3).and_then(|field| field.parse().ok()).unwrap_or(0.0)
}

/// The number that follows `label` at the start of a line.
fn labelled(path: &str, label: &str) -> f64 {
    let text = fs::read_to_string(path).unwrap_or_default();
    let value = text.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next());
    value.and_then(|value| value.parse().ok()).unwrap_or(0.0)
}

pub fn cpu_seconds() -> f64 {
    (stat(14) + stat(15)) / TICKS_PER_SECOND
}

pub fn children_cpu_seconds() -> f64 {
    (stat(16) + stat(17)) / TICKS_PER_SECOND
}

pub fn resident_bytes() -> f64 {
    labelled("/proc/self/status", "VmRSS:") * 1024.0
}

pub fn virtual_bytes() -> f64 {
    stat(23)
}

pub fn start_time() -> f64 {
    labelled("/proc/stat", "btime") + stat(22) / TICKS_PER_SECOND
}

pub fn open_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").map_or(0, Iterator::count)
}

pub fn descriptor_limit() -> f64 {
    labelled("/proc/self/limits", "Max open files")
}

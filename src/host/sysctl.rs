//! Reads and sets sysctls. If the kernel refuses one, that is reported, and the proxy goes on.

use std::fs;
use std::io::{ErrorKind, Write};

use model::kernel::SysctlError;
use model::net::Family;
use model::settings::ConntrackTuning;

pub const ROUTE_LOCALNET: &str = "/proc/sys/net/ipv4/conf/all/route_localnet";
pub const TCP_BE_LIBERAL: &str = "/proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal";
pub const CONNTRACK_MAX: &str = "/proc/sys/net/netfilter/nf_conntrack_max";
pub const CONNTRACK_COUNT: &str = "/proc/sys/net/netfilter/nf_conntrack_count";
pub const OOM_SCORE: &str = "/proc/self/oom_score_adj";
const HASH_SIZE: &str = "/sys/module/nf_conntrack/parameters/hashsize";
/// Where a pod, whose own `/proc/sys` is read-only, may have the host's mounted.
const HOST_VIEW: &str = "/host";
/// kube-proxy's cap on the limit that it derives from the number of CPUs.
const MAX_DERIVED_FLOWS: u64 = 1 << 20;

pub fn bridge_filter(family: Family) -> &'static str {
    family.pick(
        "/proc/sys/net/bridge/bridge-nf-call-iptables",
        "/proc/sys/net/bridge/bridge-nf-call-ip6tables",
    )
}

pub fn forwarding(family: Family) -> &'static str {
    family.pick("/proc/sys/net/ipv4/ip_forward", "/proc/sys/net/ipv6/conf/all/forwarding")
}

/// The name of a path under `/proc/sys`, as the `sysctl` command spells it.
pub fn dotted(path: &str) -> String {
    path.strip_prefix("/proc/sys/").map_or(path.to_owned(), |name| name.replace('/', "."))
}

pub fn read(path: &str) -> Option<i64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// Writes only a value that differs, so a read-only file with the right value is no failure.
pub fn set(path: &str, value: i64) -> Result<(), SysctlError> {
    if read(path) == Some(value) {
        return Ok(());
    }
    let open = |path: &str| fs::File::options().write(true).truncate(true).open(path);
    let file = open(path).or_else(|error| match error.kind() {
        ErrorKind::ReadOnlyFilesystem => open(&format!("{HOST_VIEW}{path}")).map_err(|_| error),
        _ => Err(error),
    });
    file.and_then(|mut file| file.write_all(format!("{value}\n").as_bytes()))
        .map_err(|cause| SysctlError { name: dotted(path), value, cause })?;
    log::debug!("set {} to {value}", dotted(path));
    Ok(())
}

/// The limit is the whole machine's, so it must not depend on our own CPU quota or affinity.
fn machine_cpus() -> u64 {
    let online = fs::read_to_string("/sys/devices/system/cpu/online").unwrap_or_default();
    let ours = || std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u64);
    count_cpus(&online).unwrap_or_else(ours)
}

/// Counts a list such as `0,3-5`.
fn count_cpus(list: &str) -> Option<u64> {
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(u64::from(last.parse::<u32>().ok()?.checked_sub(first.parse().ok()?)?) + 1)
    };
    list.trim().split(',').map(count).sum()
}

/// The conntrack settings that differ from what `tuning` asks for, and their wanted values.
pub fn conntrack_changes(tuning: &ConntrackTuning) -> Vec<(String, i64)> {
    let mut changes = Vec::new();
    if tuning.max_per_core > 0 {
        let flows =
            (tuning.max_per_core * machine_cpus()).min(MAX_DERIVED_FLOWS).max(tuning.min) as i64;
        for (path, least) in [(CONNTRACK_MAX, flows), (HASH_SIZE, flows / 4)] {
            // A higher value stays, since someone chose it. Only root may read the hash size.
            if read(path).map_or(path == CONNTRACK_MAX, |now| now < least) {
                changes.push((path.to_owned(), least));
            }
        }
        // The hash size affects only speed, so a pod that may not set it does not try.
        changes.retain(|(path, _)| {
            path != HASH_SIZE
                || !super::is_in_pod()
                || fs::File::options().write(true).open(path).is_ok()
        });
    }
    for (name, value) in [
        ("tcp_timeout_established", tuning.tcp_established.as_secs()),
        ("tcp_timeout_close_wait", tuning.tcp_close_wait.as_secs()),
        ("tcp_be_liberal", tuning.tcp_be_liberal.into()),
        ("udp_timeout", tuning.udp.as_secs()),
        ("udp_timeout_stream", tuning.udp_stream.as_secs()),
    ] {
        let path = format!("/proc/sys/net/netfilter/nf_conntrack_{name}");
        if value > 0 && read(&path) != Some(value as i64) {
            changes.push((path, value as i64));
        }
    }
    changes
}

pub fn tune_conntrack(tuning: &ConntrackTuning) -> Vec<SysctlError> {
    let mut refusals = Vec::new();
    for (path, value) in conntrack_changes(tuning) {
        // A container that may not raise the limit must not resize the whole host's hash table.
        if path != HASH_SIZE || refusals.is_empty() {
            refusals.extend(set(&path, value).err());
        }
    }
    refusals
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_cpus_is_counted() {
        let counts = ["0\n", "0-3\n", "0,3-5\n", "", "5-3"].map(count_cpus);
        assert_eq!(counts, [Some(1), Some(4), Some(4), None, None]);
    }
}

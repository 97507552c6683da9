//! What `/proc/PID/status` says of a process.

use std::io;

const CAP_NET_ADMIN: u64 = 1 << 12;

pub struct ProcessStatus(String);

impl ProcessStatus {
    /// `process` is a process's number, or `self`.
    pub fn read(process: &str) -> io::Result<ProcessStatus> {
        // The file holds the process's name, which can be any bytes.
        let bytes = std::fs::read(format!("/proc/{process}/status"))?;
        Ok(ProcessStatus(String::from_utf8_lossy(&bytes).into_owned()))
    }

    /// Whether it has that capability in its own user namespace.
    pub fn has_net_admin(&self) -> bool {
        u64::from_str_radix(self.field("CapEff:"), 16).is_ok_and(|bits| bits & CAP_NET_ADMIN != 0)
    }

    /// Whether its effective user differs from its real one.
    pub fn is_setuid(&self) -> bool {
        let mut ids = self.field("Uid:").split_whitespace();
        ids.next() != ids.next()
    }

    /// Whether root has started it.
    pub fn is_roots(&self) -> bool {
        self.field("Uid:").split_whitespace().next() == Some("0")
    }

    pub fn threads(&self) -> usize {
        self.field("Threads:").parse().unwrap_or_default()
    }

    fn field(&self, label: &str) -> &str {
        self.0.lines().find_map(|line| line.strip_prefix(label)).unwrap_or_default().trim()
    }
}

//! Reads iptables' rules as the kernel stores them, so that no iptables tool is needed.

mod decode;
pub mod extensions;

pub use decode::{Decoded, word};

pub const IPTABLES_TABLES: [&str; 5] = ["filter", "nat", "mangle", "raw", "security"];

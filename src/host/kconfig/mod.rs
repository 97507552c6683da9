//! Kernel build options: which ones each feature needs, whether a config has them, and which lines
//! would add them. The probe, its messages and the files in `kernel-config/` all come from the
//! table in `symbols.rs`.

mod config;
mod needs;
pub mod symbols;

use std::fmt;

pub use config::{KernelConfig, State};
pub use needs::{
    NATIVE_SINCE, PLUGINS, native_needs, native_symbol, needs, plugin_needs, symbol_for,
};
pub use symbols::Symbol;

/// A kernel's major and minor number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u16, pub u16);

impl Version {
    pub const FIRST: Version = Version(0, 0);
    pub const LAST: Version = Version(u16::MAX, 0);

    /// Parses the start of a release name such as `4.9.140-tegra`.
    pub fn parse(text: &str) -> Option<Version> {
        let (major, rest) = text.split_once('.')?;
        let minor = rest.split(|c: char| !c.is_ascii_digit()).next()?;
        Some(Version(major.parse().ok()?, minor.parse().ok()?))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

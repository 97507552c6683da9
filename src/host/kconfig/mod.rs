//! Kernel build options: which one gives each feature, whether a config has it, and the lines
//! that would add it. One table, in [`symbols`], drives the probe, its messages and the fragments.

mod config;
pub mod fragments;
mod needs;
mod symbols;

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
    const FIRST: Version = Version(0, 0);
    const LAST: Version = Version(u16::MAX, 0);

    /// Reads the start of `4.9.140-tegra`.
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

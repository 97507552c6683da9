//! What a kernel can do, and what it lacks.

mod features;
mod gap;

pub use features::{Capabilities, Feature};
pub use gap::{Absence, Gap, IPV6_IS_OFF, Probe};

/// A sysctl that could not be set.
#[derive(Debug, thiserror::Error)]
#[error("cannot set {name} to {value}: {cause}")]
pub struct SysctlError {
    pub name: String,
    pub value: i64,
    pub cause: std::io::Error,
}

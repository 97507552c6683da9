//! The data plane that drives `iptables-restore`.

pub mod evidence;
pub mod fingerprint;
pub mod leftovers;
mod lock;
pub mod probe;
pub mod rules;
pub mod tool;
pub mod toolbox;

//! What gets the model into the kernel.

pub mod iptables;

//! Builds the rules of both data planes from the model, and works out the edits between two states
//! of them. Nothing here does I/O.

pub mod iptables;
pub mod nftables;

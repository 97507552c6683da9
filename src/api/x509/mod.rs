//! Decides whether a server's certificate is trusted, by the rules of Go's `crypto/x509`, which
//! kubectl and kube-proxy use.
//!
//! webpki cannot give those verdicts. It takes only the name, key and name constraints from an
//! authority, so it trusts one that has expired. It also refuses a server certificate with
//! `CA:TRUE`, which `openssl req -x509` makes. So the rules are written out here, and only the
//! signatures are left to ring.
//!
//! Start at [`verify`]. Nothing here reads a clock or does I/O.

mod certificate;
mod chain;
mod der;
mod extensions;
mod names;
mod refusal;

pub use certificate::Certificate;
pub use chain::verify;
pub use refusal::{Flaw, Refusal, Role};

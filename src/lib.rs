//! A small replacement for kube-proxy. `docs/architecture.md` is the tour.
//!
//! The crates `model`, `rules` and `control` are pure. This one does the I/O, and each of its modules
//! imports only from those before it: `config`, `api`, `host`, `dataplane`, `status`, `daemon`, `cli`.
//! This library exists so that tests and fuzzers can reach the parts; its API is not stable.

pub mod api;
pub mod cli;
pub mod clock;
pub mod config;
pub mod daemon;
pub mod dataplane;
pub mod document;
mod histogram;
pub mod host;
pub mod logging;
pub mod status;
mod threads;

//! A small replacement for kube-proxy. `docs/architecture.md` is the tour.
//!
//! Data flows one way, and each module imports only from those before it:
//! `config`, `api`, `model`, `host`, `dataplane`, `control`, `status`, `daemon`, `cli`.
//! This library exists so that tests and fuzzers can reach the parts; its API is not stable.

pub mod api;
pub mod cli;
pub mod clock;
pub mod config;
pub mod control;
pub mod daemon;
pub mod dataplane;
pub mod document;
pub mod host;
pub mod logging;
pub mod model;
pub mod net;
pub mod status;
mod threads;

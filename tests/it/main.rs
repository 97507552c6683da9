//! Tests of the whole program, against real iptables, packets and an API server. `make test` and
//! `make test-full` share them out; `tests/lab` says what the lab looks like.

/// Makes a test of each function on both backends.
macro_rules! on_both_backends {
    ($make:path: $($name:ident),+ $(,)?) => {$(
        mod $name {
            use lab::Lab;
            #[test]
            fn legacy() { super::$name(&$make(crate::BINARY, lab::Backend::Legacy)) }
            #[test]
            fn nft() { super::$name(&$make(crate::BINARY, lab::Backend::Nft)) }
        }
    )+};
}

/// The same, and with native rules too.
macro_rules! on_every_engine {
    ($make:path: $($name:ident),+ $(,)?) => {$(
        mod $name {
            use lab::{Backend, Lab, Mode};
            #[test]
            fn legacy() { super::$name(&$make(crate::BINARY, Backend::Legacy)) }
            #[test]
            fn nft() { super::$name(&$make(crate::BINARY, Backend::Nft)) }
            #[test]
            fn native() { super::$name(&$make(crate::BINARY, Backend::Nft).in_mode(Mode::Nftables)) }
        }
    )+};
}

/// Makes a test of each function for both proxies, on both backends and in nftables mode, and for
/// ours on a host without iptables.
macro_rules! on_both_proxies {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            use lab::{Backend, Kind, Lab, Mode};
            fn run(kind: Kind, backend: Backend, mode: Mode) {
                super::$name(&Lab::new(crate::BINARY, backend).in_mode(mode), kind)
            }
            #[test]
            fn ours_legacy() { run(Kind::Ours, Backend::Legacy, Mode::Iptables) }
            #[test]
            fn ours_nft() { run(Kind::Ours, Backend::Nft, Mode::Iptables) }
            #[test]
            fn ours_native() { run(Kind::Ours, Backend::Nft, Mode::Nftables) }
            #[test]
            fn ours_native_without_iptables() { run(Kind::Ours, Backend::Legacy, Mode::WithoutIptables) }
            #[test]
            fn kube_proxy_legacy() { run(Kind::KubeProxy, Backend::Legacy, Mode::Iptables) }
            #[test]
            fn kube_proxy_nft() { run(Kind::KubeProxy, Backend::Nft, Mode::Iptables) }
            #[test]
            fn kube_proxy_nftables_mode() { run(Kind::KubeProxy, Backend::Nft, Mode::Nftables) }
        }
    )+};
}

mod arm;
mod backends;
mod bad_input;
mod certificates;
mod chart;
mod clock;
mod commands;
mod config;
mod credentials;
mod detection;
mod differential;
mod docs;
mod doctor;
mod document;
mod events;
mod failover;
mod fake;
mod fallbacks;
mod firewalls;
mod fragments;
mod from_file;
mod fuzz;
mod host;
mod install;
mod iptables;
mod ipvs;
mod ipvs_filter;
mod kernel_configs;
mod kubeconfig;
mod leftovers;
mod link;
mod lists;
mod model;
mod moves;
mod native;
mod neighbours;
mod other_proxies;
mod outages;
mod packets;
mod pods;
mod problem_log;
mod reconnects;
mod recovery;
mod resolver;
mod rollback;
mod rules;
mod setup;
mod snapshot;
mod soak;
mod status;
mod stream;
mod stress;
mod swap;
mod upgrade;
mod wire;
mod withdrawal;
mod x509;

/// The binary under test. `make test` builds the static one that is shipped, and names it in this
/// variable. Nothing else selects it, so a plain `cargo test` never runs an old build.
const BINARY: &str = match option_env!("LAB_BINARY") {
    Some(path) if !path.is_empty() => path,
    _ => DYNAMIC_BINARY,
};
/// Cargo's own binary, for the tests that need `LD_PRELOAD`, which a static binary ignores.
const DYNAMIC_BINARY: &str = env!("CARGO_BIN_EXE_edge-kube-proxy");

/// A path in the checkout.
fn checkout(path: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Runs our binary outside any lab, for commands that need no privilege.
fn run(arguments: &[&str]) -> lab::Output {
    lab::process::run(std::process::Command::new(BINARY).args(arguments).current_dir(checkout("")))
}

/// Compares `text` with a file in the checkout. `UPDATE=1` rewrites the file instead.
#[track_caller]
fn assert_matches_file(path: &str, text: &str) {
    if std::env::var_os("UPDATE").is_some() {
        std::fs::write(checkout(path), text).unwrap();
    }
    let stored = std::fs::read_to_string(checkout(path)).unwrap_or_default();
    let first_difference = stored.lines().zip(text.lines()).find(|(old, new)| old != new);
    assert!(stored == text, "{path} is out of date ({first_difference:?}); see `make update`");
}

//! Finds the real programs that the lab runs. `tests/setup.sh` installs them.

use std::env;
use std::path::PathBuf;

pub fn cache() -> PathBuf {
    let home_cache = || PathBuf::from(env::var_os("HOME").unwrap_or_default()).join(".cache");
    let general = || env::var_os("XDG_CACHE_HOME").map_or_else(home_cache, PathBuf::from);
    env::var_os("EDGE_KUBE_PROXY_CACHE")
        .map_or_else(|| general().join("edge-kube-proxy"), PathBuf::from)
}

/// Where `tests/setup.sh` puts the programs of Kubernetes.
pub fn kubernetes() -> PathBuf {
    cache().join("kubernetes-1.34.3/bin")
}

pub fn find(name: &str) -> Option<PathBuf> {
    let assets = env::var_os("KUBEBUILDER_ASSETS").map(PathBuf::from);
    let others = ["etcd/usr/bin", "prometheus/usr/bin", "helm/bin"].map(|dir| cache().join(dir));
    let installed = [kubernetes()].into_iter().chain(others);
    let dirs =
        env::split_paths(&crate::proxy::path()).chain(assets).chain(installed).collect::<Vec<_>>();
    dirs.into_iter().map(|dir| dir.join(name)).find(|path| path.is_file())
}

#[track_caller]
pub fn require(name: &str) -> PathBuf {
    find(name).unwrap_or_else(|| panic!("{name} is not installed; run tests/setup.sh"))
}

/// libfaketime, for `LD_PRELOAD`.
#[track_caller]
pub fn faketime() -> Option<PathBuf> {
    let library = crate::sh("ls /usr/lib/*/faketime/libfaketimeMT.so.1 || true");
    optional("libfaketime", Some(library.trim().into()))
}

/// The path of a file that not every machine can get, if it exists. See [`has`].
#[track_caller]
pub fn optional(what: &str, path: Option<PathBuf>) -> Option<PathBuf> {
    let path = path.filter(|path| path.exists());
    has(what, path.is_some());
    path
}

/// For a test that needs what not every machine can get. Under CI its absence is a failure.
#[track_caller]
pub fn has(what: &str, is_there: bool) -> bool {
    if !is_there {
        assert!(
            env::var("CI").as_deref() != Ok("true"),
            "{what} is missing; `make test` or `make test-full` provides it"
        );
        eprintln!("skipped: {what} is missing");
    }
    is_there
}

/// In an ordinary user's namespace, iptables-nft cannot enlarge its socket's buffer, and so cannot
/// write more than a few hundred rules at once. Under CI that is a failure.
#[track_caller]
pub fn can_write_many_rules(lab: &crate::Lab) -> bool {
    let uses_tool = lab.backend == crate::Backend::Nft && lab.mode != crate::Mode::Nftables;
    let users = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let is_possible = !uses_tool || users.trim_end().ends_with(&u32::MAX.to_string());
    has("a large buffer, which takes root,", is_possible)
}

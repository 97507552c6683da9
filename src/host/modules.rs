//! What is known of the running kernel's modules. This only explains a failure: whether a
//! feature works is decided by trying it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::kconfig::{KernelConfig, Symbol, Version};
use super::process::{Job, find_program};

pub const EXTENSION_DIRS: [&str; 7] = [
    "/usr/lib/aarch64-linux-gnu/xtables",
    "/usr/lib/arm-linux-gnueabihf/xtables",
    "/usr/lib/x86_64-linux-gnu/xtables",
    "/usr/lib64/xtables",
    "/usr/lib/xtables",
    "/usr/local/lib/xtables",
    "/lib/xtables",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Availability {
    /// Built in, or loaded.
    InKernel,
    /// On disk, but not loaded.
    Installed,
    /// The config builds it as a module, but the file is not there.
    NotInstalled,
    NotBuilt,
    /// It is not on disk, and there is no config to say whether it was built.
    NotFound,
}

pub fn release() -> String {
    fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default().trim().to_owned()
}

/// Whether the running kernel is known to be older than `version`.
pub fn kernel_is_older_than(version: Version) -> bool {
    Version::parse(&release()).is_some_and(|running| running < version)
}

pub fn directory() -> PathBuf {
    Path::new("/lib/modules").join(release())
}

pub fn availability(symbol: &Symbol, config: &KernelConfig) -> Availability {
    let module = symbol.module.replace('-', "_");
    let listed_in = |index: &str| {
        let text = fs::read_to_string(directory().join(index)).unwrap_or_default();
        let mut paths = text.lines().map(|line| line.split(':').next().unwrap_or_default());
        let stem =
            |path: &str| Some(path.rsplit('/').next()?.split_once(".ko")?.0.replace('-', "_"));
        paths.find(|path| stem(path).as_ref() == Some(&module)).map(|path| directory().join(path))
    };
    let loaded = !module.is_empty() && Path::new("/sys/module").join(&module).exists();
    match config.value(symbol.name) {
        _ if loaded || listed_in("modules.builtin").is_some() => Availability::InKernel,
        Some('y') => Availability::InKernel,
        _ if listed_in("modules.dep").is_some_and(|file| file.exists()) => Availability::Installed,
        Some('m') => Availability::NotInstalled,
        _ if config.is_empty() => Availability::NotFound,
        _ => Availability::NotBuilt,
    }
}

/// Runs `modprobe`, if that is installed. The next probe shows whether it has helped.
pub async fn load(module: &str) {
    let Some(program) = &find_program("modprobe").filter(|_| !module.is_empty()) else { return };
    let (arguments, deadline) = (&["-q", module], Duration::from_secs(10));
    let job = Job { program, arguments, deadline, idle_limit: deadline, isolated: false };
    if let Err(error) = job.run(&mut std::iter::empty(), &mut |_| {}).await {
        log::debug!("modprobe {module}: {error}");
    }
}

/// Whether iptables' folder of extensions is there, yet lacks the one called `name`.
pub fn lacks_extension(name: &str) -> bool {
    let dirs: Vec<PathBuf> = match std::env::var_os("XTABLES_LIBDIR") {
        Some(list) => std::env::split_paths(&list).collect(),
        None => EXTENSION_DIRS.map(PathBuf::from).to_vec(),
    };
    let holds = |name: &str| {
        let mut files = dirs
            .iter()
            .flat_map(|dir| ["xt", "ipt", "ip6t"].map(|p| dir.join(format!("lib{p}_{name}.so"))));
        files.any(|file| file.exists())
    };
    holds("standard") && !holds(name)
}

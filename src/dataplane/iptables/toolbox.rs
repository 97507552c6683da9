//! Finds the iptables tools of both backends.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::fingerprint;
use super::tool::Iptables;
use crate::config::Backend;
use crate::net::Family;

const FALLBACK_DIRS: [&str; 5] = [
    "/usr/local/sbin",
    "/usr/sbin",
    "/sbin",
    "/var/lib/rancher/k3s/data/current/bin/aux",
    "/var/lib/rancher/k3s/data/current/bin",
];

pub struct Toolbox {
    tools: Vec<Rc<Iptables>>,
    /// The backend of the command that is called just `iptables`.
    pub plain: Option<Backend>,
    /// Where we looked, for an error message.
    pub searched: String,
}

impl Toolbox {
    pub async fn discover(only_in: Option<&Path>) -> Toolbox {
        let dirs = only_in.map_or_else(search_path, |dir| vec![dir.to_owned()]);
        let searched =
            only_in.map_or("PATH or the sbin folders".into(), |dir| dir.display().to_string());
        let mut toolbox = Toolbox { tools: Vec::new(), plain: None, searched };
        for dir in &dirs {
            for family in Family::BOTH {
                for named in [Some(Backend::Legacy), Some(Backend::Nft), None] {
                    toolbox.consider(dir, family, named).await;
                }
            }
        }
        toolbox
    }

    /// Takes the pair of tools in `dir` whose names state this backend, or none, if it is new.
    async fn consider(&mut self, dir: &Path, family: Family, named: Option<Backend>) {
        let is_first_plain = named.is_none() && family == Family::V4 && self.plain.is_none();
        let lacks = |backend| self.get(backend, family).is_none();
        if !is_first_plain && !named.map_or(Backend::BOTH.into_iter().any(lacks), lacks) {
            return;
        }
        let infix = named.map_or(String::new(), |backend| format!("-{backend}"));
        let stem = family.pick("iptables", "ip6tables");
        let [restore, save] =
            ["restore", "save"].map(|job| dir.join(format!("{stem}{infix}-{job}")));
        if !is_executable(&restore) || !is_executable(&save) {
            return;
        }
        let tool = Iptables::identify(family, named, restore, save).await;
        if is_first_plain {
            self.plain = Some(tool.backend);
        }
        if self.get(tool.backend, family).is_none() {
            self.tools.push(Rc::new(tool));
        }
    }

    pub fn get(&self, backend: Backend, family: Family) -> Option<&Rc<Iptables>> {
        self.tools.iter().find(|tool| tool.backend == backend && tool.family == family)
    }

    /// The tools that it is safe to run: without nf_tables, iptables-nft 1.8.3 loops for ever.
    pub fn usable(&self, backend: Backend, family: Family) -> Option<&Rc<Iptables>> {
        self.get(backend, family)
            .filter(|_| backend == Backend::Legacy || fingerprint::nft_generation().is_ok())
    }
}

fn search_path() -> Vec<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    // As root we do not run what happens to lie in the working directory.
    let on_path = std::env::split_paths(&path).filter(|dir| dir.is_absolute());
    on_path.chain(FALLBACK_DIRS.map(PathBuf::from)).collect()
}

pub fn find_program(name: &str) -> Option<PathBuf> {
    search_path().into_iter().map(|dir| dir.join(name)).find(|path| is_executable(path))
}

fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|facts| facts.is_file() && facts.permissions().mode() & 0o111 != 0)
}

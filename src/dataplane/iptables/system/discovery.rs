//! Finds the iptables tools of both backends.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use model::firewall::{Fault, Tables};
use model::net::Family;
use model::settings::Backend;

use super::tool::Tool;
use crate::host::process::is_executable;

#[derive(Default)]
pub(super) struct InstalledTools {
    tools: Vec<Rc<Tool>>,
    /// The stamp that the folders had at the time of the search. `None` before the first search.
    stamp: Option<u64>,
    /// The backend of the command that is called just `iptables`.
    pub plain: Option<Backend>,
    /// The tools that failed when asked for their version, with the backend in their name if there
    /// is one.
    unidentified: Vec<(Option<Backend>, Family, Fault)>,
}

impl InstalledTools {
    pub async fn discover(dirs: &[PathBuf], stamp: u64) -> InstalledTools {
        let mut installed_tools = InstalledTools { stamp: Some(stamp), ..Default::default() };
        for dir in dirs {
            for family in Family::BOTH {
                for named in [Some(Backend::Legacy), Some(Backend::Nft), None] {
                    installed_tools.consider(dir, family, named).await;
                }
            }
        }
        installed_tools
    }

    /// Adds the restore and save tools in `dir` that are named for this backend, or for none,
    /// unless an earlier pair does the same job.
    async fn consider(&mut self, dir: &Path, family: Family, named: Option<Backend>) {
        let is_first_plain = named.is_none() && family == Family::V4 && self.plain.is_none();
        let lacks = |backend| self.get(Tables { backend, family }).is_err();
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
        let tool = match Tool::identify(family, named, restore, save).await {
            Ok(tool) => tool,
            Err(fault) => return self.unidentified.push((named, family, fault)),
        };
        if is_first_plain {
            self.plain = Some(tool.tables.backend);
        }
        if self.get(tool.tables).is_err() {
            self.tools.push(Rc::new(tool));
        }
    }

    pub fn get(&self, tables: Tables) -> Result<Rc<Tool>, Fault> {
        let may_be_it = |(named, family, _): &&(Option<Backend>, Family, Fault)| {
            *family == tables.family && named.is_none_or(|backend| backend == tables.backend)
        };
        let why_not = || self.unidentified.iter().find(may_be_it).map(|(.., fault)| fault.clone());
        let tool = self.tools.iter().find(|tool| tool.tables == tables);
        tool.cloned().ok_or_else(|| why_not().unwrap_or(Fault::NoTool(tables)))
    }

    /// Whether another search would find the same, now that the folders have this stamp.
    pub fn is_current(&self, stamp: u64) -> bool {
        self.stamp == Some(stamp) && self.unidentified.is_empty()
    }
}

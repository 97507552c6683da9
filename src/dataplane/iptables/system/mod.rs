//! The host's iptables: runs its tools, and reads the kernel directly where that is possible.

mod discovery;
mod explain;
mod failure;
pub mod legacy;
mod lock;
pub mod nft;
mod tool;

use std::cell::{Cell, OnceCell, RefCell};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Instant;

use model::firewall::{Description, Fault, Scan, ScanMode, Tables};
use model::kernel::{Absence, Feature, Gap};
use model::net::{Family, PerFamily};
use model::settings::Backend;
use rules::iptables::trial::Trial;
use rules::iptables::{Edit, Table};

use super::Kernel;
use super::fingerprint::Fingerprint;
use crate::dataplane::NetlinkEvents;
use crate::host::kconfig::{KernelConfig, Version};
use crate::host::{gap, modules, nftables, process};
use discovery::InstalledTools;
use tool::Tool;

/// Before this version only the first nat table to register sees any packet, even if empty.
const SHARED_NAT_HOOKS: Version = Version(4, 18);

/// `iptables-nft-restore` starts over if anyone commits while it prepares its own commit. Beside a
/// busy neighbour a long one would never end, so it is cut into pieces of this size.
const PIECE_LINES: usize = 400;

const HOOKS_PER_NAMESPACE: Version = Version(4, 13);

/// Whether to run `modprobe` for what fails. Loading br_netfilter changes how a host behaves.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Loading {
    Modprobe,
    #[default]
    Never,
}

#[derive(Default)]
pub struct System {
    only_in: Option<PathBuf>,
    loading: Loading,
    installed_tools: RefCell<InstalledTools>,
    /// Lets the scans of both backends, which run at the same time, share one search for the tools.
    searching: tokio::sync::Mutex<()>,
    may_isolate: Cell<bool>,
    /// Whether the last restore hung, in each family.
    has_hung: RefCell<PerFamily<bool>>,
    /// Whether `iptables-nft-restore` can be trusted with `-S`, in each family.
    is_listable: RefCell<PerFamily<bool>>,
    /// Whether the last large restore had `-S` and failed. Some versions cannot list rules that we
    /// can decode.
    listing_has_failed: RefCell<PerFamily<bool>>,
    events: Rc<RefCell<NetlinkEvents>>,
    sole_nat: Cell<Option<Backend>>,
    config: OnceCell<KernelConfig>,
}

impl System {
    /// `only_in` is the one folder in which to look for the tools.
    pub fn new(
        only_in: Option<&Path>,
        loading: Loading,
        events: Rc<RefCell<NetlinkEvents>>,
    ) -> System {
        let only_in = only_in.map(Path::to_owned);
        System { only_in, loading, events, may_isolate: true.into(), ..System::default() }
    }

    fn dirs(&self) -> Vec<PathBuf> {
        self.only_in.clone().map_or_else(process::search_path, |dir| vec![dir])
    }

    /// Where the tools were looked for, in words.
    pub fn searched(&self) -> String {
        let only_in = self.only_in.as_ref().map(|dir| dir.display().to_string());
        only_in.unwrap_or("PATH or the sbin folders".into())
    }

    fn tools_stamp(&self) -> u64 {
        stamp(self.dirs().into_iter().chain(["/etc/alternatives".into()]))
    }

    /// Searches for the tools, unless nothing has changed since the last time.
    pub async fn find_tools(&self) {
        let _turn = self.searching.lock().await;
        let stamp = self.tools_stamp();
        if !self.installed_tools.borrow().is_current(stamp) {
            self.installed_tools.replace(InstalledTools::discover(&self.dirs(), stamp).await);
        }
    }

    fn tool(&self, tables: Tables) -> Result<Rc<Tool>, Fault> {
        self.installed_tools.borrow().get(tables)
    }

    /// Returns the tool. If it was missing or could not be identified, this searches again first.
    async fn needed_tool(&self, tables: Tables) -> Result<Rc<Tool>, Fault> {
        if !self.has_tool(tables) {
            self.find_tools().await;
        }
        self.tool(tables)
    }

    /// The name of the `iptables` command for these tables, as this host has it.
    pub fn command(&self, tables: Tables) -> String {
        self.tool(tables)
            .map_or(tables.family.pick("iptables", "ip6tables").into(), |tool| tool.command())
    }

    pub fn has_tool(&self, tables: Tables) -> bool {
        self.tool(tables).is_ok()
    }

    /// Whether this process may configure the firewall of its network namespace.
    pub fn is_privileged(&self) -> bool {
        crate::host::may_configure_network()
            && self.events.borrow_mut().is_available() != Err(Fault::NoPermission)
    }

    /// With `with_counters`, each rule starts with `[packets:bytes]`.
    pub async fn print(
        &self,
        tables: Tables,
        with_counters: bool,
        each_line: &mut dyn FnMut(&str),
    ) -> Result<(), Fault> {
        let family = tables.family;
        match tables.backend {
            Backend::Legacy if legacy::tables(family).is_ok_and(|names| names.is_empty()) => Ok(()),
            Backend::Legacy => self.needed_tool(tables).await?.save(with_counters, each_line).await,
            Backend::Nft if !self.events.borrow_mut().is_available()? => Ok(()),
            Backend::Nft => {
                let has_native_rules = nft::list(family, with_counters, each_line).await?;
                self.is_listable.borrow_mut()[family] = !has_native_rules;
                Ok(())
            }
        }
    }

    /// Deletes single rules over netlink, by their handle. `-D` would make iptables parse the rules
    /// above them, which fails on a native rule, and in 1.8.2 on some of our own.
    async fn restore_nft(&self, tool: &Tool, edits: &[Edit]) -> Result<(), Fault> {
        let family = tool.tables.family;
        let remove_rules = |with_additions: bool| {
            let mut edits = edits.iter().filter(|edit| edit.adds_hooks() == with_additions);
            edits.try_for_each(|edit| nft::remove_rules(family, edit))
        };
        // A jump must be deleted before its chain, but only after the jump that replaces it is
        // added.
        remove_rules(false)?;
        let written: Vec<_> =
            edits.iter().filter(|edit| edit.adds_hooks() || edit.chain_count() > 0).collect();
        let has_busy_neighbour = self.events.borrow_mut().has_busy_neighbour();
        if has_busy_neighbour
            && written.iter().any(|edit| edit.chain_count() + edit.rules_written() > PIECE_LINES)
        {
            for piece in written.iter().flat_map(|edit| edit.in_pieces(PIECE_LINES)) {
                self.feed_nft(tool, &[&piece]).await?;
            }
        } else if !written.is_empty() {
            self.feed_nft(tool, &written).await?;
        }
        if edits.iter().any(|edit| edit.table == Table::Nat) {
            self.sole_nat(true);
        }
        remove_rules(true)
    }

    async fn feed_nft(&self, tool: &Tool, edits: &[&Edit]) -> Result<(), Fault> {
        let family = tool.tables.family;
        let may_list = self.is_listable.borrow()[family]
            && !self.listing_has_failed.borrow()[family]
            && tool.version >= Some([1, 8, 5]);
        let text = || edits.iter().flat_map(move |edit| edit.text_without_removals(may_list));
        let rules = edits.iter().map(|edit| edit.rules_written()).sum();
        let outcome = tool.restore(&|| Box::new(text()), rules).await;
        if edits.iter().any(|edit| edit.is_large()) {
            self.listing_has_failed.borrow_mut()[family] = may_list && outcome.is_err();
        }
        outcome
    }

    /// An old kernel warns if a module registers its hooks while a namespace is being torn down. So
    /// these modules are loaded before any trial creates a namespace.
    async fn load_hooking_modules(&self, backend: Backend) {
        const TABLES: [&str; 4] =
            ["iptable_filter", "iptable_nat", "ip6table_filter", "ip6table_nat"];
        if self.may_isolate.get() && modules::kernel_is_older_than(HOOKS_PER_NAMESPACE) {
            let tables = TABLES.into_iter().filter(|_| backend == Backend::Legacy);
            // The trial would load the tables' modules anyway, so [`Loading`] does not apply to
            // them.
            let bridges = (self.loading == Loading::Modprobe).then_some("br_netfilter");
            for module in tables.chain(bridges) {
                if !Path::new("/sys/module").join(module).exists() {
                    modules::load(module).await;
                }
            }
        }
    }

    fn config(&self) -> &KernelConfig {
        self.config.get_or_init(KernelConfig::running)
    }

    /// Before Linux 4.18, the backend whose nat table was registered first, possibly by us.
    fn sole_nat(&self, has_nft_nat: bool) -> Option<Backend> {
        if self.sole_nat.get().is_none() && modules::kernel_is_older_than(SHARED_NAT_HOOKS) {
            let first = legacy::has_nat().then_some(Backend::Legacy);
            self.sole_nat.set(first.or(has_nft_nat.then_some(Backend::Nft)));
        }
        self.sole_nat.get()
    }
}

impl Kernel for System {
    async fn restore(&self, tables: Tables, edits: &[Edit]) -> Result<(), Fault> {
        let tool = self.needed_tool(tables).await?;
        let outcome = match tables.backend {
            Backend::Legacy => {
                let rules = edits.iter().map(Edit::rules_written).sum();
                tool.restore(&|| Box::new(edits.iter().flat_map(Edit::text)), rules).await
            }
            Backend::Nft => self.restore_nft(&tool, edits).await,
        };
        self.has_hung.borrow_mut()[tables.family] = matches!(outcome, Err(Fault::Hung { .. }));
        outcome
    }

    async fn remove(&self, tables: Tables, edits: &[Edit]) -> Result<(), Fault> {
        for edit in edits {
            match tables.backend {
                Backend::Nft => nft::remove(tables.family, edit).await?,
                Backend::Legacy => {
                    let _lock = lock::acquire().await?;
                    legacy::remove(tables.family, edit)
                        .map_err(|error| Fault::CannotWrite(error.to_string()))?;
                }
            }
        }
        Ok(())
    }

    async fn try_out(&self, tables: Tables, trial: &Trial) -> Result<(), Fault> {
        let tool = self.needed_tool(tables).await?;
        if self.may_isolate.get() {
            match tool.try_out(trial, true).await {
                Err(Fault::CannotRun { .. }) => {}
                outcome => return outcome,
            }
        }
        let outcome = tool.try_out(trial, false).await;
        // If the tool starts without a new namespace, then we are not allowed to create one.
        self.may_isolate
            .set(self.may_isolate.get() && matches!(outcome, Err(Fault::CannotRun { .. })));
        outcome
    }

    async fn save(&self, tables: Tables, each_line: &mut dyn FnMut(&str)) -> Result<(), Fault> {
        self.print(tables, false, each_line).await
    }

    async fn save_with_counters(
        &self,
        tables: Tables,
        each_line: &mut dyn FnMut(&str),
    ) -> Result<(), Fault> {
        self.print(tables, true, each_line).await
    }

    async fn save_without_tools(
        &self,
        tables: Tables,
        each_line: &mut dyn FnMut(&str),
    ) -> Result<(), Fault> {
        match tables.backend {
            Backend::Legacy => legacy::print(tables.family, each_line)
                .map_err(|error| Fault::CannotRead(error.to_string())),
            Backend::Nft => self.save(tables, each_line).await,
        }
    }

    fn legacy_policies(&self, family: Family) -> [bool; 5] {
        legacy::dropping_policies(family).unwrap_or_default()
    }

    fn fingerprint(&self, tables: Tables) -> Fingerprint {
        match tables.backend {
            Backend::Legacy => legacy::fingerprint(tables.family),
            Backend::Nft => {
                Fingerprint::Nft(self.events.borrow_mut().counts().tables[tables.family])
            }
        }
    }

    async fn missing_prerequisite(&self, tables: Tables) -> Result<Option<Gap>, Fault> {
        let Tables { backend, family } = tables;
        if !self.is_privileged() {
            return Err(Fault::NoPermission);
        }
        if let Some(gap) = gap::of_family(family) {
            return Ok(Some(gap));
        }
        self.find_tools().await;
        let tool = match self.tool(tables) {
            Err(Fault::NoTool(_)) => {
                let stem = family.pick("iptables", "ip6tables");
                let why = format!("there is no {backend} {stem}-restore in {}", self.searched());
                let fix = "install the iptables package";
                return Ok(Some(gap::of_nat(family, Absence::NoTool, &why, fix)));
            }
            tool => tool?,
        };
        self.load_hooking_modules(backend).await;
        if self.has_hung.borrow()[family] {
            tool.measure_startup().await?;
        }
        // Without nf_tables, iptables-nft 1.8.3 loops for ever.
        let lacks_nft =
            backend == Backend::Nft && !self.events.borrow_mut().recheck_availability()?;
        Ok(lacks_nft
            .then(|| self.explain(tables, Feature::NatTable, "the kernel has no nf_tables")))
    }

    fn has_feature(&self, family: Family, feature: Feature) -> Result<bool, Fault> {
        Ok(crate::host::has_feature(family, feature)?)
    }

    async fn load_module(&self, tables: Tables, feature: Feature) {
        if self.loading == Loading::Modprobe {
            modules::load(explain::symbol(tables, feature, self.config()).module).await;
        }
    }

    fn explain(&self, tables: Tables, feature: Feature, said: &str) -> Gap {
        explain::gap(tables, feature, said, self.config())
    }

    async fn scan_host(&self, backend: Backend, scan_mode: ScanMode) -> Result<Scan, Fault> {
        if scan_mode == ScanMode::WithTools {
            self.find_tools().await;
        }
        let has_nft = backend == Backend::Nft && self.events.borrow_mut().is_available()?;
        let sole_nat = self.sole_nat(has_nft && nftables::has_table("nat")?);
        Ok(Scan { sole_nat, plain: self.installed_tools.borrow().plain, ..Scan::default() })
    }

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn installed(&self) -> u64 {
        // sysfs counts a folder's subfolders in its links, and each loaded module has one.
        let modules = ["/sys/module".into(), modules::directory().join("modules.dep")];
        let extensions = modules::EXTENSION_DIRS.map(PathBuf::from);
        self.tools_stamp() ^ stamp(modules.into_iter().chain(extensions))
    }

    fn describe(&self, tables: Tables) -> Description {
        let no_tool = Description { tool: "no tools".into(), caveat: None };
        self.tool(tables).map_or(no_tool, |tool| tool.describe())
    }
}

/// A hash that changes when one of these files does, or the entries of one of these folders.
fn stamp(paths: impl Iterator<Item = PathBuf>) -> u64 {
    let mut hasher = DefaultHasher::new();
    for facts in paths.filter_map(|path| path.metadata().ok()) {
        (facts.ino(), facts.nlink(), facts.mtime(), facts.mtime_nsec()).hash(&mut hasher);
    }
    hasher.finish()
}

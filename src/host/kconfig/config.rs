//! Reads a `.config` or a defconfig, and works out which features a kernel built from it has.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use model::kernel::Feature;
use model::net::Family;
use model::settings::Backend;

use super::symbols::{self, DefaultValue, SYMBOLS, Symbol};
use super::{NATIVE_SINCE, Version, native_needs, needs, symbol_for};
use crate::document::{self, MIB};
use crate::host::modules;

const MAX_BYTES: u64 = 8 * MIB;
const LEGACY_IS_OPTIONAL: Version = Version(6, 17);

/// A defconfig does not state its kernel version. Each of these symbols exists only in a range of
/// versions, so its presence narrows the version down.
const VERSION_MARKERS: [(&str, Version, Version); 7] = [
    ("NF_CONNTRACK_IPV4", Version::FIRST, Version(4, 18)),
    ("INET_LRO", Version::FIRST, Version(4, 5)),
    ("CC_STACKPROTECTOR_STRONG", Version::FIRST, Version(4, 17)),
    ("NF_TABLES_SET", Version(4, 18), Version(5, 6)),
    ("NETFILTER_XTABLES_LEGACY", Version(6, 17), Version::LAST),
    ("ARCH_AXIADO", Version(6, 17), Version::LAST),
    ("ARCH_CIX", Version(6, 17), Version::LAST),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Missing,
    Unknown,
    Present,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    File(io::Error),
    #[error("damaged gzip: {0}")]
    Gzip(io::Error),
    #[error("unpacks to more than the limit of 8 MiB")]
    TooLarge,
    #[error("not a Linux kernel config: it has no line such as CONFIG_NET=y")]
    NotAConfig,
}

#[derive(Clone, Debug)]
pub struct KernelConfig {
    /// `y`, `m` or `n`, for the symbols that this module knows of.
    values: BTreeMap<String, char>,
    /// Whether this is a full `.config`, in which an unlisted symbol is off. In a defconfig, an
    /// unlisted symbol has its default.
    is_complete: bool,
    /// The earliest and the latest kernel version that this config may be for.
    pub(super) versions: (Version, Version),
    is_version_from_file_name: bool,
}

impl Default for KernelConfig {
    fn default() -> Self {
        let (values, versions) = (BTreeMap::new(), (Version::FIRST, Version::LAST));
        KernelConfig { values, is_complete: false, versions, is_version_from_file_name: false }
    }
}

impl KernelConfig {
    /// The running kernel's config, or an empty one if it cannot be found.
    pub fn running() -> KernelConfig {
        let release = modules::release();
        let places = [
            PathBuf::from("/proc/config.gz"),
            PathBuf::from(format!("/boot/config-{release}")),
            modules::directory().join("build/.config"),
        ];
        let found =
            places.iter().find_map(|path| KernelConfig::read(path, Version::parse(&release)).ok());
        found.unwrap_or_else(KernelConfig::of_running_version)
    }

    pub fn of_running_version() -> KernelConfig {
        Version::parse(&modules::release())
            .map_or_else(KernelConfig::default, |v| KernelConfig::all_off(v, v))
    }

    /// A config with every symbol off, for any version from `first` to `last`.
    pub fn all_off(first: Version, last: Version) -> KernelConfig {
        KernelConfig { is_complete: true, versions: (first, last), ..KernelConfig::default() }
    }

    pub fn read(path: &Path, version: Option<Version>) -> Result<KernelConfig, ReadError> {
        let file_name = path.file_name().unwrap_or_default().to_string_lossy();
        let bytes = document::read_bytes(path, MAX_BYTES).map_err(ReadError::File)?;
        KernelConfig::parse(bytes, &file_name, version)
    }

    pub fn parse(
        mut bytes: Vec<u8>,
        file_name: &str,
        version: Option<Version>,
    ) -> Result<KernelConfig, ReadError> {
        if bytes.starts_with(&[0x1f, 0x8b]) {
            let mut plain = Vec::new();
            let mut gzip = flate2::read::MultiGzDecoder::new(&bytes[..]).take(MAX_BYTES);
            if gzip.read_to_end(&mut plain).map_err(ReadError::Gzip)? as u64 == MAX_BYTES {
                return Err(ReadError::TooLarge);
            }
            bytes = plain;
        }
        let (mut config, mut stated) = (KernelConfig::default(), None);
        let mut is_bootloader = false;
        for line in document::decode(&bytes).split(['\n', '\r']).map(str::trim) {
            if let Some(title) = line.strip_suffix(" Kernel Configuration") {
                stated = title.rsplit(' ').next().and_then(Version::parse);
                config.is_complete = true;
            } else if let Some((name, value)) = assignment(line) {
                is_bootloader |= name.starts_with("CMD_");
                if is_known(name) {
                    config.values.insert(name.to_owned(), value);
                }
            }
        }
        if !config.is_complete && (config.values.is_empty() || is_bootloader) {
            return Err(ReadError::NotAConfig);
        }
        config.infer_version(version.or(stated), file_name);
        Ok(config)
    }

    fn infer_version(&mut self, stated: Option<Version>, file_name: &str) {
        let (mut first, mut last) = self.versions;
        for (_, from, to) in
            VERSION_MARKERS.iter().filter(|(name, ..)| self.values.contains_key(*name))
        {
            (first, last) = (first.max(*from), last.min(*to));
        }
        let in_name = file_name.split(['-', '_']).filter_map(Version::parse);
        let guess = in_name
            .filter(|version| (3..=9).contains(&version.0))
            .find(|v| (first..=last).contains(v));
        // A JetPack version in a file's name looks like a kernel version, but is not one.
        let guess =
            guess.filter(|_| stated.is_none() && !file_name.to_lowercase().contains("jetpack"));
        self.is_version_from_file_name = guess.is_some();
        self.versions =
            stated.or(guess).map_or((first.min(last), last), |version| (version, version));
    }

    /// Describes the kernel version, or the range of versions, that this config is for.
    pub fn describe_version(&self) -> String {
        match self.versions {
            (version, _) if self.is_version_from_file_name => {
                format!("{version}, going by the file's name")
            }
            (Version::FIRST, Version::LAST) => "of unknown version".into(),
            (Version::FIRST, last) => format!("{last} or older"),
            (first, Version::LAST) => format!("{first} or newer"),
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first} to {last}"),
        }
    }

    /// Whether the version is unknown, and the nat table's state would differ on Linux 6.17 or
    /// later.
    pub fn depends_on_version(&self) -> bool {
        let recent = KernelConfig { versions: (LEGACY_IS_OPTIONAL, Version::LAST), ..self.clone() };
        let nat = |config: &KernelConfig| config.feature_state(Feature::NatTable, Family::V4);
        self.versions.1 == Version::LAST && nat(&recent) != nat(self)
    }

    /// Whether the legacy iptables tables can be built. Since Linux 6.17, a real-time kernel cannot
    /// have them.
    pub fn allows_legacy(&self) -> bool {
        self.versions.0 < LEGACY_IS_OPTIONAL || self.value("PREEMPT_RT") != Some('y')
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// A symbol's value as the file gives it: `y`, `m` or `n`.
    pub fn value(&self, name: &str) -> Option<char> {
        self.values.get(name).copied()
    }

    /// Whether `symbol` exists in some version that this config may be for.
    pub fn may_have_symbol(&self, symbol: &Symbol) -> bool {
        symbol.versions.0 <= self.versions.1 && self.versions.0 < symbol.versions.1
    }

    fn surely_has_symbol(&self, symbol: &Symbol) -> bool {
        let (since, before) = symbol.versions;
        since <= self.versions.0 && (before == Version::LAST || self.versions.1 < before)
    }

    /// Resolves a symbol as Kconfig does. It is on if another symbol selects it, or if it is set
    /// and its dependencies are met.
    pub fn state(&self, symbol: &Symbol) -> State {
        let by_name = |name: &str| match symbols::find(name) {
            Some(other) => self.state(other),
            None if matches!(self.value(name), Some('y' | 'm')) => State::Present,
            None => State::Missing,
        };
        let selected =
            symbol.selected_by.split_whitespace().map(by_name).max().unwrap_or(State::Missing);
        let own = match self.value(symbol.name) {
            Some('n') => return selected,
            // A symbol that the file turns on counts as on, unless a dependency is known to be off.
            Some(_) => State::Present,
            None if self.is_complete => return selected,
            None => self.default_state(symbol),
        };
        let is_off = |name: &str| {
            symbols::find(name).is_some_and(|needed| {
                self.surely_has_symbol(needed) && self.state(needed) == State::Missing
            })
        };
        let unmet = own != State::Missing
            && symbol.depends_on.split_whitespace().any(|any| any.split('|').all(is_off));
        selected.max(if unmet { State::Missing } else { own })
    }

    fn default_state(&self, symbol: &Symbol) -> State {
        // Since Linux 6.17, the legacy filter tables default to the value of their parent symbol.
        let follows_legacy = symbol.name.ends_with("_NF_FILTER")
            && self.value("NETFILTER_XTABLES_LEGACY") == Some('y');
        let follows_sctp =
            symbol.name.ends_with("_SCTP") && matches!(self.value("IP_SCTP"), Some('y' | 'm'));
        match symbol.default {
            DefaultValue::On => State::Present,
            DefaultValue::Basic if self.value("NETFILTER_ADVANCED") == Some('n') => State::Present,
            DefaultValue::OnBefore(version) if self.versions.1 < version => State::Present,
            DefaultValue::OnBefore(version) if self.versions.0 < version => State::Unknown,
            DefaultValue::OnSince(version) if self.versions.0 >= version => State::Present,
            DefaultValue::Unsure => State::Unknown,
            _ if follows_sctp => State::Present,
            DefaultValue::OnSince(version) if self.versions.1 >= version => State::Unknown,
            _ if follows_legacy => State::Unknown,
            _ => State::Missing,
        }
    }

    /// Whether the kernel would have `feature` in at least one of the two iptables backends.
    pub fn feature_state(&self, feature: Feature, family: Family) -> State {
        let through_nft =
            needs(feature, family, Backend::Nft).filter(|symbol| self.surely_has_symbol(symbol));
        let through_nft =
            through_nft.map(|symbol| self.state(symbol)).min().unwrap_or(State::Missing);
        self.state(symbol_for(feature, family, self)).max(through_nft)
    }

    /// Whether the kernel would have `feature` for native nftables rules.
    pub fn native_state(&self, feature: Feature, family: Family) -> State {
        let by_age = match self.versions {
            (_, last) if last < NATIVE_SINCE => State::Missing,
            (first, _) if first < NATIVE_SINCE => State::Unknown,
            _ => State::Present,
        };
        native_needs(feature, family).map(|symbol| self.state(symbol)).fold(by_age, State::min)
    }

    pub fn is_too_old_for_native(&self) -> bool {
        self.versions.1 < NATIVE_SINCE
    }

    /// The `wanted` symbols, plus their dependencies that this config lacks, in the table's order.
    pub fn with_dependencies(
        &self,
        wanted: impl IntoIterator<Item = &'static Symbol>,
    ) -> Vec<&'static Symbol> {
        let mut names: Vec<&str> = wanted.into_iter().map(|symbol| symbol.name).collect();
        let available = SYMBOLS.iter().filter(|symbol| self.may_have_symbol(symbol));
        // One backward pass finds every dependency, because the table lists each symbol after its
        // dependencies.
        for symbol in available.clone().rev() {
            if !names.contains(&symbol.name) {
                continue;
            }
            for choices in symbol.depends_on.split_whitespace() {
                let met = |name| {
                    names.contains(&name)
                        || symbols::find(name).is_some_and(|s| self.state(s) == State::Present)
                };
                if !choices.split('|').any(met) {
                    names.extend(choices.split('|').next());
                }
            }
        }
        available.filter(|symbol| names.contains(&symbol.name)).collect()
    }
}

/// The name and value in `CONFIG_X=m` or `# CONFIG_X is not set`.
fn assignment(line: &str) -> Option<(&str, char)> {
    if let Some(comment) = line.strip_prefix('#') {
        let name = comment.trim().strip_prefix("CONFIG_")?.strip_suffix("is not set")?;
        return Some((name.trim(), 'n'));
    }
    let (name, value) = line.strip_prefix("CONFIG_")?.split_once('=')?;
    let value = value.trim_start_matches([' ', '\t', '"']).chars().next()?.to_ascii_lowercase();
    "ymn".contains(value).then_some((name.trim(), value))
}

fn is_known(name: &str) -> bool {
    let is_selector =
        |symbol: &Symbol| symbol.selected_by.split(' ').any(|selector| selector == name);
    // IP_SCTP and PREEMPT_RT affect other symbols. The last three identify a file as a kernel
    // defconfig even if it has no networking options.
    SYMBOLS.iter().any(|symbol| symbol.name == name || is_selector(symbol))
        || VERSION_MARKERS.iter().any(|(marker, ..)| *marker == name)
        || ["IP_SCTP", "PREEMPT_RT", "SYSVIPC", "MODULES", "BLK_DEV_INITRD"].contains(&name)
}

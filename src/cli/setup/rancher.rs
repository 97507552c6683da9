//! k3s and RKE2, which keep their files alike. Both erase their flags from `/proc`, so those are read
//! from the unit and the config files.

use std::collections::BTreeMap;
use std::fs::DirEntry;
use std::path::{Path, PathBuf};

use model::Sort;
use serde_json::Value;

use super::distribution::{kube_proxy_flags, set_pod_range};
use super::files::File;
use super::found::Found;
use super::{about, read_if_present};
use crate::cli::Error;
use crate::document;
use crate::host::ProcessStatus;

const UNIT_FOLDERS: [&str; 4] = [
    "/etc/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
];
const DISABLE: &str = "disable-kube-proxy";

/// The values of each option.
type Options = BTreeMap<String, Vec<String>>;

pub struct Rancher {
    pub name: &'static str,
    pub is_server: bool,
    pub data: PathBuf,
    /// The folder `config.yaml.d`.
    drop_ins: PathBuf,
    options: Options,
}

impl Rancher {
    /// Also returns what shows that it is installed.
    pub fn find(name: &'static str) -> Result<Option<(Rancher, String)>, Error> {
        let usual_data = Path::new("/var/lib/rancher").join(name);
        // RKE2 installs both of its units on every node, and they hold no flags.
        let units = ["k3s", "k3s-agent"].into_iter().filter(|_| name == "k3s");
        let mut paths =
            units.flat_map(|unit| UNIT_FOLDERS.map(|folder| format!("{folder}/{unit}.service")));
        let (unit, running) = (paths.find(|path| Path::new(path).exists()), data_of_process(name));
        let evidence = match (&unit, &running) {
            (Some(path), _) => format!("{path} exists"),
            (None, Some(data)) => format!("it runs from {}", data.display()),
            (None, None) if usual_data.join("agent").exists() => {
                format!("{} exists", usual_data.display())
            }
            (None, None) => return Ok(None),
        };
        let (words, of_unit) = unit.as_deref().map(read_unit).transpose()?.unwrap_or_default();
        let last = |options: &Options, name: &str| options.get(name)?.last().map(PathBuf::from);
        let config =
            last(&of_unit, "config").unwrap_or(format!("/etc/rancher/{name}/config.yaml").into());
        let drop_ins = config.with_added_extension("d");
        let mut options = read_config(&config, &drop_ins)?;
        options.extend(of_unit);
        let data = running.or(last(&options, "data-dir")).unwrap_or(usual_data);
        let is_server = words.get(1).map_or(data.join("server").exists(), |role| role == "server");
        Ok(Some((Rancher { name, is_server, data, drop_ins, options }, evidence)))
    }

    fn option(&self, name: &str) -> impl Iterator<Item = &str> {
        self.options.get(name).into_iter().flatten().map(String::as_str)
    }

    pub fn find_kube_proxys_settings(&self, found: &mut Found) -> Result<(), Error> {
        let (flannel, place) = (
            self.data.join("agent/etc/flannel/net-conf.json"),
            format!("{}'s flags or config", self.name),
        );
        if let Some(text) = read_if_present(&flannel)? {
            let network = document::to_mapping(&text).map_err(|error| about(&flannel, error))?;
            // Without IPv6, k3s writes the range of all addresses for it.
            let ranges =
                ["Network", "IPv6Network"].into_iter().filter_map(|it| network[it].as_str());
            set_pod_range(
                found,
                ranges.filter(|it| !it.ends_with("/0")),
                &flannel.to_string_lossy(),
            )?;
        }
        set_pod_range(found, self.option("cluster-cidr"), &place)?;
        let words =
            self.option("kube-proxy-arg").map(|it| format!("--{}", it.trim_start_matches('-')));
        found.take(&kube_proxy_flags(words, &place)?, &format!("kube-proxy-arg in {place}"))
    }

    /// A file of its own cannot break `config.yaml`, and is easy to take away again.
    pub fn file_that_disables_kube_proxy(&self) -> File {
        let text = format!(
            "# edge-kube-proxy serves the Services. Delete this file to have kube-proxy back.\n{DISABLE}: true\n"
        );
        File { path: self.drop_ins.join("zz-edge-kube-proxy.yaml"), text, is_secret: false }
    }

    pub fn disables_kube_proxy(&self) -> bool {
        self.option(DISABLE).last().and_then(document::parse_switch) == Some(true)
    }

    pub fn remaining_steps(&self, turns_off: bool) -> Vec<String> {
        let (name, server) = (self.name, if self.name == "k3s" { "k3s" } else { "rke2-server" });
        let is_off = turns_off || self.disables_kube_proxy();
        let turn_off = "Once setup has run on every node, run this on each server: sudo edge-kube-proxy setup --disable-kube-proxy";
        let restart = format!(
            "If kube-proxy still runs, restart each server and then each agent: sudo systemctl restart {server} (or {name}-agent)"
        );
        (!is_off).then(|| turn_off.into()).into_iter().chain([restart]).collect()
    }
}

/// The program runs from `DATA/data/HASH/bin`. Any user could run one of that name beside a kubeconfig of
/// their own, so only root's processes count.
fn data_of_process(name: &str) -> Option<PathBuf> {
    let is_roots = |entry: &DirEntry| {
        ProcessStatus::read(&entry.file_name().to_string_lossy()).is_ok_and(|it| it.is_roots())
    };
    let processes = std::fs::read_dir("/proc").ok()?.flatten().filter(is_roots);
    let programs = processes.filter_map(|it| it.path().join("exe").read_link().ok());
    let own = programs
        .filter(|it| it.file_name().is_some_and(|file| file.to_string_lossy().starts_with(name)));
    own.filter_map(|it| Some(it.ancestors().nth(4)?.to_owned()))
        .find(|data| data.join("agent").is_dir())
}

/// The words of the unit's command, and the options in those and in its environment file.
fn read_unit(path: &str) -> Result<(Vec<String>, Options), Error> {
    let unquoted = |text: &str| text.trim().replace(['"', '\''], "");
    let mut options = Options::new();
    for line in read_if_present(format!("{path}.env"))?.unwrap_or_default().lines() {
        for (variable, option) in [("K3S_DATA_DIR=", "data-dir"), ("K3S_CONFIG_FILE=", "config")] {
            options
                .extend(line.strip_prefix(variable).map(|it| (option.into(), vec![unquoted(it)])));
        }
    }
    let text = read_if_present(path)?.unwrap_or_default().replace('\r', "").replace("\\\n", " ");
    let command = text.lines().filter_map(|line| line.strip_prefix("ExecStart=")).next_back();
    let words = Vec::from_iter(command.unwrap_or_default().split_whitespace().map(unquoted));
    for (at, word) in words.iter().enumerate().filter(|(_, word)| word.starts_with('-')) {
        let flag = word.trim_start_matches('-');
        let takes_next = |next: &&String| !next.starts_with('-') || flag.ends_with("-arg");
        let next = words.get(at + 1).filter(takes_next).map_or("true", String::as_str);
        let (name, value) = flag.split_once('=').unwrap_or((flag, next));
        let name = [("d", "data-dir"), ("c", "config")]
            .iter()
            .find(|it| it.0 == name)
            .map_or(name, |it| it.1);
        options.entry(name.into()).or_default().push(value.into());
    }
    Ok((words, options))
}

/// A later file replaces an option, or adds to it if its name ends in `+`.
fn read_config(config: &Path, drop_ins: &Path) -> Result<Options, Error> {
    let mut paths =
        Vec::from_iter(drop_ins.read_dir().into_iter().flatten().flatten().map(|it| it.path()));
    paths.retain(|path| path.extension().is_some_and(|it| it == "yaml" || it == "yml"));
    paths.order();
    let mut options = Options::new();
    for path in [config.to_owned()].into_iter().chain(paths) {
        let fields = match document::to_mapping(&read_if_present(&path)?.unwrap_or_default()) {
            Err(document::Error::Empty) => continue,
            fields => fields.map_err(|error| about(&path, error))?,
        };
        for (name, value) in fields.as_object().into_iter().flatten() {
            let values = options.entry(name.trim_end_matches('+').into()).or_default();
            values.retain(|_| name.ends_with('+'));
            let text = |it: &Value| it.as_str().map_or(it.to_string(), String::from);
            values.extend(
                value
                    .as_array()
                    .map_or(std::slice::from_ref(value), Vec::as_slice)
                    .iter()
                    .map(text),
            );
        }
    }
    Ok(options)
}

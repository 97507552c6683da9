//! The flags that this node needs, each with where it was found.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, absolute};

use serde_json::Value;

use super::distribution::Distribution;
use super::files::File;
use super::{about, read_if_present};
use crate::api::kubeconfig::Location;
use crate::cli::Error;
use crate::config::table::{Role, SETTINGS, Setting, ValueType};
use crate::config::{self, Config, Values, kube_proxy};
use crate::document;
use crate::status::other_proxy;

/// Where a kubeconfig from `edge-kube-proxy-kubeconfig` is kept.
const KUBECONFIG: &str = "/etc/edge-kube-proxy/kubeconfig";

#[derive(Default)]
pub struct Found {
    pub values: Values,
    reasons: BTreeMap<&'static str, String>,
    /// The copy of a kubeconfig that an admin has made for this node.
    pub kubeconfig: Option<File>,
    /// Whether all of kube-proxy's settings are known, so that having no pod range is one of them.
    is_whole: bool,
}

/// What `edge-kube-proxy-kubeconfig` adds to a kubeconfig.
struct Issued {
    text: String,
    node: String,
    kube_proxy_config: Option<String>,
}

impl Issued {
    fn read(path: &Path) -> Result<Option<Issued>, Error> {
        let Some(text) = read_if_present(path)? else { return Ok(None) };
        let kubeconfig = document::to_mapping(&text).map_err(|error| about(path, error))?;
        let mut extensions = kubeconfig["extensions"].as_array().into_iter().flatten();
        let ours = extensions
            .find(|it| it["name"] == "edge-kube-proxy")
            .map_or(&Value::Null, |it| &it["extension"]);
        let field = |name| ours[name].as_str().filter(|it| !it.trim().is_empty()).map(String::from);
        Ok(field("node").map(|node| Issued {
            node,
            kube_proxy_config: field("kube-proxy-config"),
            text,
        }))
    }
}

impl Found {
    /// The flags that an `earlier` run has saved stand in for all that could be found, since kube-proxy
    /// may be gone by now. The command line wins over both.
    pub async fn gather(
        distribution: &Distribution,
        earlier: Option<&Values>,
        settings: &Config,
        flags: &Values,
    ) -> Result<Found, Error> {
        let mut found = Found::default();
        let path = flags.path("kubeconfig").unwrap_or(KUBECONFIG.into());
        let issued = Issued::read(&path)?;
        if let Some(earlier) = earlier {
            found.take(earlier, "saved by an earlier run; --force looks again")?;
            found.is_whole = true;
        } else {
            // A config file would override these.
            if !flags.is_given("config") {
                found.find_kube_proxys_settings(distribution, issued.as_ref(), settings).await?;
            }
            if let Some(Issued { node, .. }) = &issued {
                found.set(
                    "hostname-override",
                    node,
                    &format!("the Node that {} was made for", path.display()),
                )?;
            }
            distribution.find_node_name(&mut found)?;
            match distribution.kubeconfig() {
                Some(own) => found.set(
                    "kubeconfig",
                    &own.to_string_lossy(),
                    "the distribution keeps it for kube-proxy",
                )?,
                None if Path::new(KUBECONFIG).exists() => {
                    found.set("kubeconfig", KUBECONFIG, "it exists")?
                }
                None => {}
            }
        }
        found.take(flags, "given on the command line")?;
        if let Some(Issued { text, node, .. }) = issued.filter(|_| flags.is_given("kubeconfig")) {
            let name = found.values.text("hostname-override");
            if !node.eq_ignore_ascii_case(name) {
                return Err(about(
                    &path,
                    format!("it was made for the Node {node}, but this is {name}"),
                ));
            }
            found.set("kubeconfig", KUBECONFIG, &format!("a copy of {}", path.display()))?;
            found.kubeconfig = Some(File { path: KUBECONFIG.into(), text, is_secret: true });
        }
        Ok(found)
    }

    async fn find_kube_proxys_settings(
        &mut self,
        distribution: &Distribution,
        issued: Option<&Issued>,
        settings: &Config,
    ) -> Result<(), Error> {
        let running = other_proxy::configz(settings).await.and_then(Result::ok);
        let (values, why) = match (running, issued.and_then(|it| it.kube_proxy_config.as_ref())) {
            (Some(values), _) => (values, "the running kube-proxy has it"),
            (None, Some(text)) => {
                let values = kube_proxy::from_config_file(text)
                    .map_err(|it| it.within("the kubeconfig's kube-proxy-config"));
                (values?, "kube-proxy's ConfigMap has it")
            }
            (None, None) => return distribution.find_kube_proxys_settings(self),
        };
        self.is_whole = true;
        let is_needed =
            |it: &&Setting| values.is_given(it.flag) && values.text(it.flag) != it.default;
        SETTINGS
            .iter()
            .filter(is_needed)
            .try_for_each(|it| self.set(it.flag, values.text(it.flag), why))
    }

    pub fn set(&mut self, flag: &'static str, text: &str, why: &str) -> Result<(), Error> {
        self.values.give(flag, text).map_err(|error| error.within(why))?;
        self.reasons.insert(flag, why.into());
        Ok(())
    }

    /// Takes all flags of the proxy that `values` has.
    pub fn take(&mut self, values: &Values, why: &str) -> Result<(), Error> {
        let of_proxy = SETTINGS.iter().filter(|it| matches!(it.role, Role::Own | Role::Upstream));
        for setting in of_proxy.filter(|it| values.is_given(it.flag)) {
            // The service has another working directory.
            let is_path = matches!(setting.kind, ValueType::Text("FILE" | "PATH" | "DIR"));
            let path =
                values.path(setting.flag).filter(|_| is_path).and_then(|it| absolute(it).ok());
            let text =
                path.as_ref().map_or(values.text(setting.flag).into(), |it| it.to_string_lossy());
            self.set(setting.flag, &text, why)?;
        }
        Ok(())
    }

    /// Each flag with its value, and where that was found.
    pub fn flags(&self) -> impl Iterator<Item = (String, &str)> {
        SETTINGS.iter().filter_map(|setting| {
            let why = self.reasons.get(setting.flag)?;
            Some((format!("--{}={}", setting.flag, self.values.text(setting.flag)), why.as_str()))
        })
    }

    /// Asks for what is missing, and checks that the proxy could start with the rest.
    pub fn check(&self, given: &Values) -> Result<(), Error> {
        let has_any = |flags: &[&str]| flags.iter().any(|flag| self.values.is_given(flag));
        let needs = [
            (
                has_any(&["kubeconfig", "master", "from-file"]),
                "credentials: run `edge-kube-proxy-kubeconfig NODE > kubeconfig` where kubectl has an admin's rights, and give --kubeconfig=kubeconfig",
            ),
            (
                has_any(&["hostname-override"]),
                "the name of this Node: give --hostname-override=NAME",
            ),
            (
                self.is_whole || has_any(&["cluster-cidr", "config", "detect-local-mode"]),
                "the range of all pods: give --cluster-cidr=RANGE",
            ),
        ];
        let missing =
            Vec::from_iter(needs.iter().filter(|(is_met, _)| !is_met).map(|(_, what)| *what));
        if !missing.is_empty() {
            return Err(Error::Usage(format!("cannot find {}", missing.join("; nor "))));
        }
        let (config, _) = config::load(&self.values)?;
        let mut of_file = SETTINGS.iter().filter(|it| !it.overrides_file && !it.field.is_empty());
        if let Some(setting) = of_file.find(|it| given.is_given(it.flag) && has_any(&["config"])) {
            return Err(Error::Usage(format!(
                "--{} would have no effect, because {} takes precedence; set {} in that file",
                setting.flag,
                self.values.text("config"),
                setting.field
            )));
        }
        match &self.kubeconfig {
            Some(File { path, text, .. }) => drop(
                crate::api::kubeconfig::parse(text, path, None)
                    .map_err(|it| about("--kubeconfig", it))?,
            ),
            None if config.from_file.is_none() => drop(Location::of(&config).read()?),
            None => {}
        }
        match self.values.path("kubeconfig").filter(|_| self.kubeconfig.is_none()) {
            Some(path) if !is_open_to_the_service(&path) => Err(about(
                path,
                format!("the service could not read it there; copy it to {KUBECONFIG} as root"),
            )),
            _ => Ok(()),
        }
    }
}

/// The unit has its own `/tmp`, and lacks the capability with which root reads other users' files.
fn is_open_to_the_service(path: &Path) -> bool {
    let Ok(path) = path.canonicalize() else { return false };
    let is_open = |it: &Path| {
        let for_others = if it.is_dir() { 0o001 } else { 0o004 };
        it.metadata().is_ok_and(|it| it.uid() == 0 || it.mode() & for_others != 0)
    };
    !path.starts_with("/tmp") && !path.starts_with("/var/tmp") && path.ancestors().all(is_open)
}

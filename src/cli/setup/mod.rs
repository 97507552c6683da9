//! `setup`: finds this node's settings, saves them in the environment file, and starts the service.

mod distribution;
mod files;
mod found;
mod rancher;

use std::path::Path;

use super::terminal::{self, Colour};
use super::{Error, environment};
use crate::config::{Config, Values};
use crate::host::systemctl;
use crate::status::socket;
pub use distribution::Distribution;
use distribution::GATE;
use files::{File, Saved};
use found::Found;

const UNIT: &str = "edge-kube-proxy";

pub async fn run(settings: &Config, flags: &Values) -> Result<(), Error> {
    let (is_dry_run, is_forced) = (flags.switch("dry-run"), flags.switch("force"));
    if !is_dry_run && !rustix::process::geteuid().is_root() {
        return Err(Error::Failed("this takes root; run `sudo edge-kube-proxy setup`".into()));
    }
    let (distribution, evidence) = Distribution::find()?;
    let saved = Saved::read()?;
    let earlier =
        if let (Saved::BySetup(values), false) = (&saved, is_forced) { Some(values) } else { None };
    let found = Found::gather(&distribution, earlier, settings, flags).await?;
    let head = [(Colour::Bold, distribution.to_string()), (Colour::Dim, evidence)].into();
    let rows =
        found.flags().map(|(flag, why)| vec![(Colour::Plain, flag), (Colour::Dim, why.into())]);
    terminal::print(&(terminal::table(&Vec::from_iter([head].into_iter().chain(rows))) + "\n"))?;
    found.check(flags)?;

    let arguments = Vec::from_iter(found.flags().map(|(flag, _)| flag));
    let mut files =
        Vec::from_iter(found.kubeconfig.into_iter().chain([File::environment(&arguments)?]));
    files.retain(File::differs);
    let has_new_settings = !files.is_empty();
    if matches!(saved, Saved::Edited) && !is_forced {
        return Err(Error::Failed(format!(
            "{} has been edited, so nothing was changed. Keep it and run `systemctl enable --now {UNIT}`, or give --force to replace it with the flags above",
            environment::PATH
        )));
    }
    if matches!(saved, Saved::Edited) {
        files.insert(0, File::backup()?);
    }
    let turns_off = flags.switch("disable-kube-proxy");
    let was_serving = matches!(socket::ask(), Ok(Some((proxy, _))) if proxy.standby.is_none());
    let off_switch = turns_off.then(|| distribution.file_that_disables_kube_proxy());
    let off_switch = off_switch.transpose()?.filter(File::differs);

    if files.is_empty() && off_switch.is_none() {
        terminal::print("No file needs a change.\n")?;
    }
    files.iter().try_for_each(|file| write(file, is_dry_run))?;
    if !is_dry_run {
        start(has_new_settings).await?;
        terminal::print("The service is enabled and running. It stands by if kube-proxy runs.\n")?;
    }
    // This comes last, so that a service that fails to start cannot leave the node without a proxy.
    off_switch.iter().try_for_each(|file| write(file, is_dry_run))?;
    if was_serving && !turns_off && !distribution.is_set_to_run_kube_proxy() {
        return terminal::print(&format!(
            "\nedge-kube-proxy serves this node already. To check it: {GATE}\n"
        ));
    }
    let steps = distribution.remaining_steps(found.values.text("hostname-override"), turns_off);
    let numbered = (1..).zip(steps).map(|(number, step)| format!("{number}. {step}\n"));
    terminal::print(&format!("\nWhat is left to do:\n{}", String::from_iter(numbered)))
}

fn write(file: &File, is_dry_run: bool) -> Result<(), Error> {
    if !is_dry_run {
        file.write()?;
    }
    let verb = if is_dry_run { "Would write" } else { "Wrote" };
    terminal::print(&format!("{verb} {}.\n", file.path.display()))
}

async fn start(has_new_settings: bool) -> Result<(), Error> {
    for verb in ["enable", if has_new_settings { "restart" } else { "start" }] {
        systemctl::run(&[verb, UNIT]).await.map_err(|error| {
            Error::Failed(format!(
                "the settings are saved, but `systemctl {verb} {UNIT}` failed: {error}"
            ))
        })?;
    }
    Ok(())
}

/// It is `None` if the file does not exist.
fn read_if_present(path: impl AsRef<Path>) -> Result<Option<String>, Error> {
    match crate::document::read_text(path.as_ref(), crate::document::MIB) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        text => text.map(Some).map_err(|error| about(path, error)),
    }
}

fn about(path: impl AsRef<Path>, cause: impl ToString) -> Error {
    Error::Failed(format!("{}: {}", path.as_ref().display(), cause.to_string()))
}

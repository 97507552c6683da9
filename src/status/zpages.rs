//! `/statusz` and `/flagz`, laid out as kube-proxy's are.

use model::Sort;

use super::Status;
use crate::clock;
use crate::config::table::{Role, SETTINGS};

const WARNING: &str = "Warning: This page is for people to read, and its format may change.";

pub fn statusz(status: &Status) -> String {
    let started = status.control.started();
    let up = (status.now - started).as_secs();
    format!(
        "\nkube-proxy statusz\n{WARNING}\n\nStarted: {}\nUp: {} hr {:02} min {:02} sec\n\
         Binary version: edge-kube-proxy {}\nState: {}\n\
         Paths: /configz /flagz /healthz /metrics /proxyMode\n",
        clock::rfc3339(status.wall_time(Some(started))),
        up / 3600,
        up / 60 % 60,
        up % 60,
        env!("CARGO_PKG_VERSION"),
        crate::logging::printable(&status.summary()),
    )
}

/// The values are those in effect, so a config file's count too.
pub fn flagz(status: &Status) -> String {
    let of_proxy = SETTINGS.iter().filter(|it| !matches!(it.role, Role::For(_) | Role::Removed));
    let mut flags = Vec::from_iter(of_proxy.map(|it| it.flag).filter(|flag| !flag.is_empty()));
    flags.order();
    let line = |flag| {
        let value = status.config.values.text(flag);
        // A URL may hold a password.
        let value =
            if flag == "master" { value.rsplit('@').next().unwrap_or(value) } else { value };
        format!("{flag}={}\n", crate::logging::printable(value))
    };
    format!("\nkube-proxy flagz\n{WARNING}\n\n{}", String::from_iter(flags.into_iter().map(line)))
}
